//! What a record adds to an aggregate: its group, its windows and a summary. This is computed before any repartition,
//! so the group's task evaluates no expression on the record.

use super::codec::{put, take};
use super::summary::{MIN_SPLIT_ENTRIES, Summary};
use super::window::WindowRange;
use super::{AggregateSpec, Grouping};
use crate::operator::keyed::{absent_group, no_key, null_group};
use crate::operator::{OperatorContext, OperatorError, Record};
use crate::record::{Value, ValueError};
use crate::state::MAX_KEY_BYTES;

/// Any changelog has room for several summaries of this size.
const MAX_UNMEASURED_BYTES: usize = 4 << 10;
/// More than the accumulator of one integer takes.
const MAX_PLAIN_BYTES: usize = 128;

/// A summary of records that have the same group and the same windows. Its buffers are reused for each record.
#[derive(Clone)]
pub struct Contribution {
    pub key: Vec<u8>,
    pub span: WindowRange,
    pub summary: Summary,
}

impl Contribution {
    pub fn new(spec: &AggregateSpec) -> Self {
        Self { key: Vec::new(), span: WindowRange::default(), summary: Summary::empty(&spec.calls) }
    }

    /// Overwrites this with the contribution of `record`. If the record is late by its own watermark, reports that and
    /// returns false.
    #[inline]
    pub fn read(
        &mut self,
        spec: &AggregateSpec,
        record: &Record<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<bool, OperatorError> {
        self.read_group(spec, record, cx)?;
        let wire_key = record.wire_key.filter(|key| !key.follows_from_text() && spec.grouping.is_own_key());
        self.summary.wire_key = wire_key.map(|key| key.clone().into());
        if let Some(window) = &spec.window {
            let Some(span) = window.accepting(record.time, record.watermark)? else {
                return cx.late(record, 1).map(|()| false);
            };
            self.span = span;
        }
        let is_plain = self.summary.read(&spec.calls, &cx.env(record))?;
        let summary_bytes = if is_plain { spec.calls.len() * MAX_PLAIN_BYTES } else { self.summary.size_bytes() };
        if self.key.len() + summary_bytes > MAX_UNMEASURED_BYTES {
            self.check_room(spec, cx)?;
        }
        Ok(true)
    }

    /// Fails if the group could not store this contribution, so that the error policy gets the record at fault.
    #[cold]
    fn check_room(&self, spec: &AggregateSpec, cx: &OperatorContext<'_>) -> Result<(), ValueError> {
        let mut encoded = Vec::new();
        self.summary.encode(&spec.calls, &mut encoded);
        let together = if spec.keeps_several() { MIN_SPLIT_ENTRIES } else { 1 };
        cx.check_room_for(self.key.len() + encoded.len() * together)
    }

    fn read_group(
        &mut self,
        spec: &AggregateSpec,
        record: &Record<'_>,
        cx: &OperatorContext<'_>,
    ) -> Result<(), ValueError> {
        let Self { key, summary: Summary { by, .. }, .. } = self;
        key.clear();
        by.clear();
        let has_key = match &spec.grouping {
            Grouping::Key => record.key.inspect(|own| key.extend_from_slice(own)).is_some(),
            Grouping::Expression(expr) => {
                let env = cx.env(record);
                match expr.peek(&env) {
                    Some(field) => spec.order.write(field, key)?,
                    None => spec.order.write(&expr.eval(&env).map_err(absent_group)?, key)?,
                }
            }
            Grouping::Fields(fields) => {
                let env = cx.env(record);
                for (_, expr) in fields {
                    by.push(expr.eval(&env).map_err(absent_group)?);
                }
                match &by[..] {
                    [] => Value::text("all").write_key(key)?,
                    [only] => spec.order.write(only, key)?,
                    several => {
                        let names = fields.iter().map(|(name, _)| name.clone());
                        spec.order.write(&Value::Map(names.zip(several.iter().cloned()).collect()), key)?
                    }
                }
            }
        };
        match (has_key, &spec.grouping) {
            (false, Grouping::Key) => Err(no_key()),
            (false, _) => Err(null_group()),
            _ if key.len() > MAX_KEY_BYTES => {
                Err(ValueError::new(format!("the group's key is longer than the limit of {} KiB", MAX_KEY_BYTES >> 10)))
            }
            _ => Ok(()),
        }
    }

    /// Writes the attachment of a repartition record, whose key is the group's. `own_key` is for a dead letter.
    pub fn encode(&self, spec: &AggregateSpec, own_key: Option<&[u8]>, out: &mut Vec<u8>) {
        out.clear();
        put(&(self.span.first, self.span.last - self.span.first, own_key), out);
        self.summary.encode(&spec.calls, out);
    }

    /// Overwrites this with what a repartition record carries. Returns that record under its original key.
    pub fn decode<'a>(&mut self, spec: &AggregateSpec, record: &Record<'a>) -> Option<Record<'a>> {
        let mut input = record.attachment;
        let (first, length, own_key): (i64, i64, Option<&[u8]>) = take(&mut input)?;
        self.span = WindowRange { first, last: first.checked_add(length)? };
        self.summary.decode(&spec.calls, &mut input)?;
        self.key.clear();
        self.key.extend_from_slice(record.key.filter(|key| key.len() <= MAX_KEY_BYTES)?);
        Some(Record { key: own_key, ..*record })
    }
}
