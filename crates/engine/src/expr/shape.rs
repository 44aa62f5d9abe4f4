//! Expressions arranged in maps and lists.

use smol_str::SmolStr;

use super::{Env, EvalError, Expr};
use crate::format::Projection;
use crate::record::{Body, Field, Value};

/// An expression, a literal, or a map or list of shapes.
#[derive(Clone, Debug)]
pub enum Shape {
    Literal(Value),
    Expr(Expr),
    List(Vec<Shape>),
    /// Each field is named once.
    Object(Vec<(SmolStr, Shape)>),
}

/// Space for the results of [`Shape::eval_into`] of one shape, reused from one record to the next.
#[derive(Clone, Debug, Default)]
pub struct Scratch {
    fields: Vec<Field>,
    value: Value,
}

impl Shape {
    /// The value for one record.
    pub fn eval(&self, env: &Env<'_>) -> Result<Value, EvalError> {
        match self {
            Self::Literal(value) => Ok(value.clone()),
            Self::Expr(expr) => expr.eval(env),
            Self::List(items) => {
                Value::List(items.iter().map(|item| item.eval(env)).collect::<Result<_, _>>()?).within_limits()
            }
            Self::Object(fields) => {
                let fields = fields.iter().map(|(name, shape)| Ok((name.clone(), shape.eval(env)?)));
                Value::Map(fields.collect::<Result<_, EvalError>>()?).within_limits()
            }
        }
    }

    /// As [`Shape::eval`], but an object is built in `scratch` and so needs no allocation.
    pub fn eval_into<'s>(&self, env: &Env<'_>, scratch: &'s mut Scratch) -> Result<Body<'s>, EvalError> {
        let Self::Object(fields) = self else {
            scratch.value = self.eval(env)?;
            return Ok(if scratch.value.is_null() { Body::Null } else { Body::Owned(&scratch.value) });
        };
        if scratch.fields.len() != fields.len() {
            scratch.fields = fields.iter().map(|(name, _)| (name.clone(), Value::Null)).collect();
        }
        let mut weight = 0;
        for ((_, shape), (_, value)) in fields.iter().zip(&mut scratch.fields) {
            match shape {
                Self::Expr(expr) => match expr.peek(env) {
                    Some(field) => value.assign(field),
                    None => *value = expr.eval(env)?,
                },
                _ => *value = shape.eval(env)?,
            }
            weight += value.weight();
        }
        if weight > crate::record::MAX_RECORD_BYTES {
            return Err(crate::record::too_large());
        }
        Ok(Body::Object(&scratch.fields))
    }

    /// The parts of `value` that it reads.
    pub fn reads(&self) -> Projection {
        let mut reads = Projection::default();
        match self {
            Self::Literal(_) => {}
            Self::Expr(expr) => reads.merge(expr.reads()),
            Self::List(items) => items.iter().for_each(|item| reads.merge(&item.reads())),
            Self::Object(fields) => fields.iter().for_each(|(_, shape)| reads.merge(&shape.reads())),
        }
        reads
    }
}
