//! What a step shows of its state to interactive queries: where its rows are stored, and how to read one.

use std::ops::Range;

use super::OperatorError;
use crate::record::{Timestamp, Value};
use crate::state::State;
use anabranch_types::Millis;

/// Finds the bytes of the record's key within a stored key.
pub type KeyFinder = fn(&[u8]) -> Range<usize>;

/// A read-only view of the rows in a step's state.
pub trait QueryableState {
    /// The tags of the stored keys that are rows. If there are several, they must be consecutive numbers.
    fn tags(&self) -> &[u8];

    /// How to find the record's key in a stored key. With None, the record's key is all that follows the tag.
    fn key_range(&self) -> Option<KeyFinder> {
        None
    }

    /// Whether the rows belong to windows, and so have a `start`.
    fn has_windows(&self) -> bool {
        false
    }

    /// The row under `stored`, if there is one.
    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, OperatorError>;
}

/// One row as a query shows it.
pub struct StateRow {
    pub value: Value,
    /// The start of the row's window. A query then shows the key as `KEY@START`.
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
