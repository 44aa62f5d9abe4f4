//! Keys and times that expressions compute for the records of a file.

use std::sync::Arc;

use super::records::InputRecord;
use crate::expr::{Binding, Env, EvalBudget, Expr, ExpressionError, Scope};
use crate::format::{Decoder, Json, Projection, Text};
use crate::record::TimeUnit;
use anabranch_types::batch::HeadersBuf;

/// Gives each record its key and time, by the rules of a source's `key` and `time`. The default changes nothing.
///
/// The expressions see `value` and, if the file has them, `key`, `timestamp` and `headers`. A tombstone that has a
/// key is left alone.
#[derive(Debug, Default)]
pub struct Stamp {
    key: Option<Expr>,
    time: Option<(Expr, Option<TimeUnit>)>,
    /// For values that are JSON, and for those that are text.
    decoders: Option<(Decoder, Decoder)>,
}

impl Stamp {
    /// Computes each key with this expression.
    pub fn with_key(self, expression: &str) -> Result<Self, ExpressionError> {
        Ok(Self { key: Some(compile(expression)?), decoders: None, ..self })
    }

    /// Computes each time with this expression. A number counts `unit`: `s`, `ms` (the default), `us` or `ns`.
    pub fn with_time(self, expression: &str, unit: Option<&str>) -> Result<Self, ExpressionError> {
        let unit = match unit {
            None => None,
            Some("s") => Some(TimeUnit::Seconds),
            Some("ms") => Some(TimeUnit::Millis),
            Some("us") => Some(TimeUnit::Micros),
            Some("ns") => Some(TimeUnit::Nanos),
            Some(other) => return Err(ExpressionError::Failed(format!("`{other}` is not one of s, ms, us and ns"))),
        };
        Ok(Self { time: Some((compile(expression)?, unit)), decoders: None, ..self })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.key.is_none() && self.time.is_none()
    }

    pub(super) fn apply(&mut self, record: &mut InputRecord, is_text: bool) -> Result<(), String> {
        if self.is_empty() || (record.value.is_none() && record.key.is_some()) {
            return Ok(());
        }
        let (json, text) = self.decoders.get_or_insert_with(|| {
            let mut reads = Projection::default();
            self.key.iter().chain(self.time.iter().map(|(time, _)| time)).for_each(|expr| reads.merge(expr.reads()));
            (Decoder::new(Arc::new(Json), &reads), Decoder::new(Arc::new(Text), &reads))
        });
        let value = if is_text { text } else { json }.decode(record.value.as_deref());
        let value = value.map_err(|error| format!("cannot compute a key or time from this value: {error}"))?;
        let mut headers = HeadersBuf::default();
        record.headers.iter().for_each(|(name, value)| headers.push(name.as_bytes(), value.as_deref()));
        let budget = EvalBudget::default();
        let (key, timestamp) = (record.key.as_deref(), record.time.unwrap_or(0));
        let env = Env { key, value: &value, timestamp, headers: headers.as_wire(), ..Env::new(&budget) };

        if let Some((expr, unit)) = &self.time {
            record.time = Some(time_of(expr, *unit, &env).map_err(|cause| format!("the time `{expr:?}`: {cause}"))?);
        }
        if let Some(expr) = &self.key {
            let mut key = Vec::new();
            let written = expr.eval(&env).and_then(|value| value.write_key(&mut key));
            record.key = written.map_err(|cause| format!("the key `{expr:?}`: {cause}"))?.then_some(key);
        }
        Ok(())
    }
}

fn compile(text: &str) -> Result<Expr, ExpressionError> {
    Expr::compile(text, &Scope::default().with(Binding::RECORD)).map_err(|error| {
        let column = text[..text.floor_char_boundary(error.offset)].chars().count() + 1;
        ExpressionError::Invalid { column, message: error.message }
    })
}

fn time_of(expr: &Expr, unit: Option<TimeUnit>, env: &Env) -> Result<i64, String> {
    let value = expr.eval(env).map_err(|error| error.to_string())?;
    value.to_event_time(unit).map_err(|error| error.to_string().replace("`time_unit` on the source", "`--time-unit`"))
}
