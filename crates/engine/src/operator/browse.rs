//! What a step shows of its state to queries: where its rows are, and what one looks like.

use std::ops::Range;

use super::Fault;
use crate::record::{Timestamp, Value};
use crate::state::State;
use anabranch_types::Millis;

/// Gives the place of the record's key in a stored key.
pub type KeyFinder = fn(&[u8]) -> Range<usize>;

/// The rows in a step's state.
pub trait Browse {
    /// The first bytes of the stored keys that are rows: one number, or several in a run.
    fn tags(&self) -> &[u8];

    /// With none, the record's key is all that follows the tag.
    fn key_range(&self) -> Option<KeyFinder> {
        None
    }

    /// Whether its rows have a `start`.
    fn has_windows(&self) -> bool {
        false
    }

    /// The row under `stored`, if there is one.
    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, Fault>;
}

pub struct StateRow {
    pub value: Value,
    /// The start of its window, with which its key is `KEY@START`.
    pub start: Option<Millis>,
}

impl From<Value> for StateRow {
    fn from(value: Value) -> Self {
        Self { value, start: None }
    }
}

pub fn object<const FIELDS: usize>(fields: [(&str, Value); FIELDS]) -> Value {
    Value::Map(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

pub fn instant(time: Millis) -> Value {
    Timestamp::from_millis(time).map_or(Value::Int(time), Value::Timestamp)
}
