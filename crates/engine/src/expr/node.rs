//! The compiled form: closures, and a few leaves that their parents read without a call or a copy.

use std::borrow::Cow;

use smol_str::SmolStr;

use super::{Env, EvalError};
use crate::record::{Value, excerpt};

pub(super) type EvalResult<T = Value> = Result<T, EvalError>;
pub(super) type Closure<T> = Box<dyn Fn(&Frame<'_>) -> EvalResult<T> + Send + Sync>;

/// The record, and the variables that macros have bound. They are a list on the stack, innermost first.
pub(super) struct Frame<'a> {
    pub env: &'a Env<'a>,
    local: Option<(&'a Value, &'a Frame<'a>)>,
}

impl<'a> Frame<'a> {
    pub fn new(env: &'a Env<'a>) -> Self {
        Self { env, local: None }
    }

    /// This frame with one more variable.
    pub fn bind(&'a self, value: &'a Value) -> Self {
        Self { env: self.env, local: Some((value, self)) }
    }

    /// A top-level field of `value`.
    #[inline]
    pub fn field(&self, name: &str) -> EvalResult<Option<Cow<'a, Value>>> {
        match self.env.value.decoded_field(name) {
            None | Some(Some(Value::Unreadable(_))) => self.decode_field(name),
            Some(found) => Ok(found.map(Cow::Borrowed)),
        }
    }

    /// Whether `value` has this field, readable or not.
    pub fn has_field(&self, name: &str) -> EvalResult<bool> {
        match self.env.value.decoded_field(name) {
            Some(found) => Ok(found.is_some()),
            None => Ok(self.find_field(name)?.is_some()),
        }
    }

    #[cold]
    fn decode_field(&self, name: &str) -> EvalResult<Option<Cow<'a, Value>>> {
        let found = self.find_field(name)?;
        match found.as_deref() {
            Some(Value::Unreadable(unreadable)) => Err(unreadable.refusal(&format!("`value.{name}`"))),
            _ => Ok(found),
        }
    }

    #[cold]
    fn find_field(&self, name: &str) -> EvalResult<Option<Cow<'a, Value>>> {
        self.env.budget.spend_bytes(self.env.value.encoded_bytes())?;
        self.env.value.field(name)
    }

    fn local(&self, depth: usize) -> &'a Value {
        let mut locals = std::iter::successors(self.local, |(_, outer)| outer.local);
        locals.nth(depth).expect("the compiler counts the variables that macros bind").0
    }
}

pub(super) enum ExprNode {
    Constant(Value),
    /// A top-level field of `value`.
    Field(SmolStr),
    /// A macro's variable, by how many were bound after it.
    Local(usize),
    Any(Closure<Value>),
    Bool(Closure<bool>),
    /// An optional, which is put on the heap only if it is used as a value.
    Optional(Closure<Option<Value>>),
}

impl ExprNode {
    pub fn any(run: impl Fn(&Frame<'_>) -> EvalResult + Send + Sync + 'static) -> Self {
        Self::Any(Box::new(run))
    }

    pub fn bool(run: impl Fn(&Frame<'_>) -> EvalResult<bool> + Send + Sync + 'static) -> Self {
        Self::Bool(Box::new(run))
    }

    pub fn optional(run: impl Fn(&Frame<'_>) -> EvalResult<Option<Value>> + Send + Sync + 'static) -> Self {
        Self::Optional(Box::new(run))
    }

    pub fn constant(&self) -> Option<&Value> {
        if let Self::Constant(value) = self { Some(value) } else { None }
    }

    #[inline]
    pub fn eval(&self, frame: &Frame<'_>) -> EvalResult {
        match self {
            Self::Any(run) => run(frame),
            _ => self.borrow(frame).map(Cow::into_owned),
        }
    }

    /// Evaluates without cloning what already exists.
    #[inline]
    pub fn borrow<'a>(&'a self, frame: &Frame<'a>) -> EvalResult<Cow<'a, Value>> {
        match self {
            Self::Constant(value) => Ok(Cow::Borrowed(value)),
            Self::Field(name) => frame.field(name)?.ok_or_else(|| missing_from_value(frame.env, name)),
            Self::Local(depth) => match frame.local(*depth) {
                Value::Unreadable(unreadable) => Err(unreadable.refusal("an item")),
                local => Ok(Cow::Borrowed(local)),
            },
            Self::Any(run) => run(frame).map(Cow::Owned),
            Self::Bool(run) => run(frame).map(|flag| Cow::Owned(Value::Bool(flag))),
            Self::Optional(run) => Value::Optional(run(frame)?.map(Into::into)).within_limits().map(Cow::Owned),
        }
    }

    /// Evaluates a condition.
    #[inline]
    pub fn test(&self, frame: &Frame<'_>) -> EvalResult<bool> {
        match self {
            Self::Bool(run) => run(frame),
            _ => match &*self.borrow(frame)? {
                Value::Bool(flag) => Ok(*flag),
                other => Err(EvalError::new(format!("a condition must be true or false, not {}", other.type_name()))),
            },
        }
    }

    /// Evaluates an optional to what it holds.
    pub fn unwrap_optional(&self, frame: &Frame<'_>) -> EvalResult<Option<Value>> {
        match self {
            Self::Optional(run) => run(frame),
            _ => match &*self.borrow(frame)? {
                Value::Optional(inner) => Ok(inner.as_deref().cloned()),
                other => Err(EvalError::new(format!("expected an optional such as `a.?b`, not {}", other.type_name()))),
            },
        }
    }
}

#[cold]
fn missing_from_value(env: &Env<'_>, name: &str) -> EvalError {
    // Listing the fields that are there would decode the record again, which `coalesce` should not pay for.
    match env.value.non_object_type() {
        None => EvalError::missing(format!("missing field `{name}` in `value`")),
        Some(found) => no_fields("value", found, name),
    }
}

/// The error for a `key` that `container`, which is written as `place`, does not have.
#[cold]
pub(super) fn missing(place: &str, container: &Value, key: &Value) -> EvalError {
    const MAX_NAME_BYTES: usize = 60;
    const MAX_COMPARED_FIELDS: usize = 100;
    let name = match key {
        Value::Text(name) if name.len() <= MAX_NAME_BYTES => name.to_string(),
        Value::Text(name) => excerpt(name),
        _ => key.to_string(),
    };
    match container {
        Value::List(items) => {
            EvalError::missing(format!("index {name} is out of range: the size of `{place}` is {}", items.len()))
        }
        Value::Map(map) => {
            // Anything more than a change of case would take too long to find for `coalesce`, which discards it.
            let near = map.fields().iter().take(MAX_COMPARED_FIELDS).find(|(own, _)| own.eq_ignore_ascii_case(&name));
            let hint = near.map_or_else(String::new, |(near, _)| format!("; did you mean `{near}`?"));
            EvalError::missing(format!("missing field `{name}` in `{place}`{hint}"))
        }
        other => no_fields(place, other.type_name(), &name),
    }
}

fn no_fields(place: &str, found: &str, name: &str) -> EvalError {
    let message = format!("missing field `{name}`: `{place}` is {found}, not a map");
    if found == "null" { EvalError::missing(message) } else { EvalError::new(message) }
}
