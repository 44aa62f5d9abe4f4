//! Reaching into maps and lists: `a.b`, `a[b]`, their optional forms, and `has`.

use std::borrow::Cow;

use cel::common::ast::{Expr as Syntax, IdedExpr, LiteralValue};
use smol_str::SmolStr;

use super::compile::{CompileResult, Compiler};
use super::error::suggestion;
use super::names::{SOURCE_FIELDS, header};
use super::node::{EvalResult, ExprNode, Frame, missing};
use super::syntax::{identifier, print};
use super::{Binding, EvalError};
use crate::record::Value;

/// What is asked about a field or item.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// `a.b`
    Required,
    /// `a.?b`
    Optional,
    /// `has(a.b)`
    Presence,
}

impl<'a> Compiler<'a> {
    pub fn index(&mut self, container: &'a IdedExpr, key: &'a IdedExpr, mode: Mode) -> CompileResult {
        match &key.expr {
            Syntax::Literal(LiteralValue::String(name)) => self.select(container, name.inner(), mode),
            _ => Ok(access(self.node(container)?, self.node(key)?, mode, print(container, None))),
        }
    }

    /// Compiles `container.name`. For `value`, `headers` and `source` it reads the one field, without building a map.
    pub fn select(&mut self, container: &'a IdedExpr, name: &str, mode: Mode) -> CompileResult {
        let field = SmolStr::new(name);
        match identifier(container).filter(|root| !self.is_local(root)) {
            Some("value") if self.use_binding("value").is_some() => {
                self.reads.add(name);
                return Ok(match mode {
                    Mode::Required => ExprNode::Field(field),
                    Mode::Optional => ExprNode::optional(move |frame| Ok(frame.field(&field)?.map(Cow::into_owned))),
                    Mode::Presence => ExprNode::bool(move |frame| frame.has_field(&field)),
                });
            }
            Some("headers") if self.use_binding("headers").is_some() => return Ok(select_header(field, mode)),
            Some("source") if mode == Mode::Required && self.scope.has(Binding::Source) => {
                self.use_binding("source");
                let Some((_, read)) = SOURCE_FIELDS.into_iter().find(|(known, _)| *known == name) else {
                    let known = "it has `topic`, `partition` and `offset`";
                    return Err(self.error(container, format!("unknown name `source.{name}`: {known}")));
                };
                return Ok(ExprNode::any(move |frame| Ok(read(frame.env))));
            }
            Some("vars") if mode == Mode::Required && self.scope.vars.get(name).is_none() => {
                let near = suggestion(name, self.scope.vars.fields().iter().map(|var| var.0.as_str()));
                return Err(self.error(container, format!("unknown variable `vars.{name}`{near}")));
            }
            _ => {}
        }
        Ok(access(self.node(container)?, ExprNode::Constant(Value::Text(field)), mode, print(container, None)))
    }
}

/// If several headers have the name, the last one wins.
fn select_header(name: SmolStr, mode: Mode) -> ExprNode {
    let absent = EvalError::missing(format!("missing header `{name}`"));
    let find = move |frame: &Frame<'_>| {
        let mut found = None;
        for (other, value) in frame.env.headers.iter() {
            frame.env.budget.spend(1)?;
            found = if other == name.as_bytes() { Some(value) } else { found };
        }
        frame.env.budget.spend_bytes(found.flatten().map_or(0, <[u8]>::len))?;
        Ok(found.map(header))
    };
    match mode {
        Mode::Required => ExprNode::any(move |frame| find(frame)?.ok_or_else(|| absent.clone())),
        Mode::Optional => ExprNode::optional(find),
        Mode::Presence => ExprNode::bool(move |frame| Ok(find(frame)?.is_some())),
    }
}

/// `place` is the container as it was written, for messages. Reaching into an optional gives an optional.
fn access(container: ExprNode, key: ExprNode, mode: Mode, place: String) -> ExprNode {
    if mode == Mode::Required && !matches!(container, ExprNode::Optional(_)) {
        return ExprNode::any(move |frame| {
            let (container, key) = (container.borrow(frame)?, key.borrow(frame)?);
            frame.env.budget.spend_bytes(key.weight())?;
            match &*container {
                Value::Optional(inner) => {
                    let found = find_inside(inner.as_deref(), &key, mode, &place)?;
                    Ok(Value::Optional(found.map(Into::into)))
                }
                container => match find(container, &key)? {
                    Some(found) => read(found, &key, &place),
                    None => Err(missing(&place, container, &key)),
                },
            }
        });
    }
    let look = move |frame: &Frame<'_>| {
        let container = match &container {
            ExprNode::Optional(_) => container.unwrap_optional(frame)?.map(Cow::Owned),
            _ => Some(container.borrow(frame)?),
        };
        let container = match container.as_deref() {
            Some(Value::Optional(inner)) => inner.as_deref(),
            plain => plain,
        };
        let key = key.borrow(frame)?;
        frame.env.budget.spend_bytes(key.weight())?;
        find_inside(container, &key, mode, &place)
    };
    if mode == Mode::Presence {
        ExprNode::bool(move |frame| Ok(look(frame)?.is_some()))
    } else {
        ExprNode::optional(look)
    }
}

fn find_inside(container: Option<&Value>, key: &Value, mode: Mode, place: &str) -> EvalResult<Option<Value>> {
    match container {
        Some(container @ (Value::Map(_) | Value::List(_))) => match find(container, key)? {
            Some(found) if mode != Mode::Presence => read(found, key, place).map(Some),
            found => Ok(found.cloned()),
        },
        Some(scalar) if mode == Mode::Required => Err(missing(place, scalar, key)),
        _ => Ok(None),
    }
}

/// Clones `found`, or fails if it is unreadable. `place` and `key` say where it was found, for the message.
#[inline]
fn read(found: &Value, key: &Value, place: &str) -> EvalResult {
    match found {
        Value::Unreadable(unreadable) => Err(unreadable.refusal(&format!("`{place}[{key}]`"))),
        _ => Ok(found.clone()),
    }
}

/// The field or item at `key`, if there is one.
pub(super) fn find<'v>(container: &'v Value, key: &Value) -> EvalResult<Option<&'v Value>> {
    match (container, key) {
        (Value::Map(map), Value::Text(name)) => Ok(map.get(name)),
        (Value::Map(map), _) => {
            Ok(new_key(&key.to_whole().map_or_else(|| key.clone(), Value::Int)).ok().and_then(|name| map.get(&name)))
        }
        (Value::List(items), _) => match key.to_whole() {
            Some(index) => Ok(usize::try_from(index).ok().and_then(|index| items.get(index))),
            None => Err(EvalError::new(format!("a list's index must be a whole number, not {}", key.type_name()))),
        },
        _ => Ok(None),
    }
}

/// The name under which a map holds `key`. As in JSON, every name is text.
pub(super) fn new_key(key: &Value) -> EvalResult<SmolStr> {
    match key {
        Value::Text(name) => Ok(name.clone()),
        Value::Int(int) => Ok(itoa::Buffer::new().format(*int).into()),
        Value::Bool(flag) => Ok(SmolStr::new_static(if *flag { "true" } else { "false" })),
        _ => Err(EvalError::new(format!("a map's key must be a string, int or bool, not {}", key.type_name()))),
    }
}
