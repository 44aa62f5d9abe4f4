//! What a bare name stands for.

use cel::common::ast::IdedExpr;

use super::compile::{CompileResult, Compiler};
use super::error::suggestion;
use super::node::{EvalResult, ExprNode};
use super::syntax::text_hint;
use super::{Binding, CompileError, Env, EvalError};
use crate::format::Projection;
use crate::record::{Timestamp, Value, level_guard};

impl Compiler<'_> {
    pub fn is_local(&self, name: &str) -> bool {
        self.locals.contains(&name)
    }

    /// The binding that `name` refers to here, now noted as used.
    pub fn use_binding(&mut self, name: &str) -> Option<Binding> {
        let (_, binding) = Binding::NAMES.into_iter().find(|(known, _)| *known == name)?;
        (self.scope.has(binding) && !self.is_local(name)).then(|| {
            self.uses.push(binding);
            self.non_constants += 1;
            binding
        })
    }

    pub fn name(&mut self, at: &IdedExpr, name: &str) -> CompileResult {
        if let Some(depth) = self.locals.iter().rev().position(|local| *local == name) {
            self.non_constants += 1;
            return Ok(ExprNode::Local(depth));
        }
        if name == "vars" {
            return Ok(ExprNode::Constant(Value::Map(self.scope.vars.clone())));
        }
        let time = |millis| Timestamp::from_millis(millis).map(Value::Timestamp);
        Ok(match self.use_binding(name).ok_or_else(|| self.unknown_name(at, name))? {
            Binding::Key if self.scope.has_binary_keys() => {
                ExprNode::any(|frame| Ok(frame.env.key.map_or(Value::Null, Value::text_or_bytes)))
            }
            Binding::Key => ExprNode::any(|frame| frame.env.key.map_or(Ok(Value::Null), key)),
            Binding::Value => {
                self.reads.merge(&Projection::whole());
                ExprNode::any(|frame| whole_value(frame.env))
            }
            Binding::Timestamp => ExprNode::any(move |frame| match frame.env.timestamp {
                anabranch_types::NO_TIMESTAMP => Err(super::EvalError::new(anabranch_types::NO_TIMESTAMP_MESSAGE)),
                timestamp => time(timestamp),
            }),
            Binding::Headers => ExprNode::any(|frame| headers(frame.env)),
            Binding::Source => ExprNode::any(|frame| {
                Ok(Value::Map(SOURCE_FIELDS.iter().map(|(name, read)| ((*name).into(), read(frame.env))).collect()))
            }),
            Binding::State => ExprNode::any(|frame| Ok(frame.env.state.clone())),
            Binding::Sequence => ExprNode::any(|frame| Ok(Value::Int(frame.env.sequence))),
            Binding::WindowStart => ExprNode::any(move |frame| time(frame.env.window_start)),
            Binding::WindowEnd => ExprNode::any(move |frame| time(frame.env.window_end)),
        })
    }

    fn unknown_name(&self, at: &IdedExpr, name: &str) -> CompileError {
        let Some((_, binding)) = Binding::NAMES.into_iter().find(|(known, _)| *known == name) else {
            let bound = Binding::NAMES.into_iter().filter(|(_, binding)| self.scope.has(*binding));
            let known = bound.map(|(name, _)| name).chain(self.locals.iter().copied());
            let mut hint = suggestion(name, known.chain(["vars", "true", "false", "null"]));
            if self.scope.vars.get(name).is_some() {
                hint = format!("; did you mean `vars.{name}`?");
            } else if hint.is_empty() && self.scope.has(Binding::Value) {
                hint = format!("; a field is `value.{name}`");
            }
            let mut quote = text_hint(name);
            if hint.ends_with('?') {
                quote = quote.replacen("; if", " If", 1);
            }
            return self.error(at, format!("unknown name `{name}`{hint}{quote}"));
        };
        let reason = match binding {
            _ if self.aggregate_input.is_some_and(|input| input.has(binding)) => {
                "in `fields` it can be read only inside an aggregate call, such as `last(..)`"
            }
            Binding::Source => "it is known only until the first repartition or aggregate",
            Binding::State => "it belongs to `fold`",
            Binding::Sequence => "it belongs to `generate`",
            Binding::WindowStart | Binding::WindowEnd => {
                "it belongs to the `fields` of a windowed aggregate, and after that it is a field of `value`"
            }
            _ => "there is no record to take it from",
        };
        self.error(at, format!("`{name}` is not available here: {reason}"))
    }
}

type Read = fn(&Env<'_>) -> Value;

pub(super) const SOURCE_FIELDS: [(&str, Read); 3] = [
    ("topic", |env| Value::text(env.source.topic)),
    ("partition", |env| Value::Int(env.source.partition.into())),
    ("offset", |env| Value::Int(env.source.offset)),
];

fn key(bytes: &[u8]) -> EvalResult {
    let text = std::str::from_utf8(bytes);
    text.map(Value::text).map_err(|_| binary_key())
}

/// The error of a step that reads a key that is not text, where the source has not said that it may be.
#[cold]
pub fn binary_key() -> EvalError {
    EvalError::new(if level_guard::has_lossless_values() {
        "the key is not UTF-8 text; set `key_format: bytes` on the source, or the format that its keys are written in"
    } else {
        "the key is not UTF-8 text; steps can read such a key with `key_format: bytes` once every instance is upgraded"
    })
}

fn whole_value(env: &Env<'_>) -> EvalResult {
    let value = env.value.to_value()?;
    if let Value::Unreadable(unreadable) = &value {
        return Err(unreadable.refusal("`value`"));
    }
    if !env.value.is_decoded() {
        env.budget.spend_walk(&value)?;
    }
    Ok(value)
}

pub(super) fn header(value: Option<&[u8]>) -> Value {
    value.map_or(Value::Null, Value::text_or_bytes)
}

fn headers(env: &Env<'_>) -> EvalResult {
    let fields = env.headers.iter().map(|(name, value)| (String::from_utf8_lossy(name).into(), header(value)));
    let headers = Value::Map(fields.collect());
    env.budget.spend_walk(&headers)?;
    Ok(headers)
}
