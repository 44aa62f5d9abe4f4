//! Sorts the fields of objects that are used as keys, so that `{a: 1, b: 2}` and `{b: 2, a: 1}` are the same key.

use std::sync::Arc;

use smol_str::SmolStr;

use crate::expr::{Env, Expr};
use crate::format::json;
use crate::record::{Field, Value, ValueError};

/// The order in which an object's fields are written into a key.
#[derive(Clone, Debug, PartialEq)]
pub enum FieldOrder {
    /// The object's own order. This is for a key that is only written out, or that must match a producer's keys.
    AsGiven,
    /// Sorted by name, at every level. The listed fields of the outermost object go first, in the order that they have
    /// in the topology's file.
    Sorted(Arc<[SmolStr]>),
}

impl FieldOrder {
    pub fn of(expr: &Expr) -> Self {
        Self::Sorted(expr.literal_fields().into())
    }

    /// As [`Value::write_key`].
    #[inline]
    pub fn write(&self, value: &Value, out: &mut Vec<u8>) -> Result<bool, ValueError> {
        match self {
            Self::Sorted(first) if value.levels() > 0 && !is_sorted(value, first) => {
                sorted(value, first).write_key(out)
            }
            _ => value.write_key(out),
        }
    }

    /// If `key` is an object with its fields in a different order, returns the key with its fields in this order.
    pub fn rewrite(&self, key: &[u8]) -> Option<Vec<u8>> {
        let value = matches!(key, [b'{' | b'[', ..]).then(|| json::parse(key).ok())??;
        let (mut given, mut ordered) = (Vec::new(), Vec::new());
        value.write_key(&mut given).and_then(|_| self.write(&value, &mut ordered)).ok()?;
        // If writing the parsed value does not give the same bytes, the key is a user's text that only looks like an
        // object.
        (given == key && ordered != key).then_some(ordered)
    }
}

/// An expression that gives a key.
#[derive(Clone)]
pub struct KeyExpr {
    pub expr: Expr,
    pub order: FieldOrder,
}

impl KeyExpr {
    pub fn new(expr: Expr) -> Self {
        Self { order: FieldOrder::of(&expr), expr }
    }

    /// Keeps the fields in the order in which the expression gives them. This suits a key that no step groups by.
    pub fn as_given(expr: Expr) -> Self {
        Self { order: FieldOrder::AsGiven, expr }
    }

    /// Writes the key over `out`, and says whether there is one.
    #[inline]
    pub fn write(&self, env: &Env<'_>, out: &mut Vec<u8>) -> Result<bool, ValueError> {
        out.clear();
        self.order.write(&self.expr.eval(env)?, out)
    }
}

fn rank<'a>((name, _): &'a Field, first: &[SmolStr]) -> (usize, &'a str) {
    (first.iter().position(|listed| listed == name).unwrap_or(first.len()), name)
}

fn is_sorted(value: &Value, first: &[SmolStr]) -> bool {
    match value {
        Value::Map(map) => {
            map.fields().is_sorted_by_key(|field| rank(field, first))
                && map.fields().iter().all(|(_, item)| is_sorted(item, &[]))
        }
        Value::List(items) => items.iter().all(|item| is_sorted(item, &[])),
        Value::Optional(Some(inner)) => is_sorted(inner, first),
        _ => true,
    }
}

fn sorted(value: &Value, first: &[SmolStr]) -> Value {
    match value {
        Value::Map(map) => {
            let mut fields: Vec<_> =
                map.fields().iter().map(|(name, item)| (name.clone(), sorted(item, &[]))).collect();
            fields.sort_unstable_by(|a, b| rank(a, first).cmp(&rank(b, first)));
            Value::Map(fields.into())
        }
        Value::List(items) => Value::List(items.iter().map(|item| sorted(item, &[])).collect()),
        Value::Optional(Some(inner)) => sorted(inner, first),
        _ => value.clone(),
    }
}
