//! A row as a table stores it, and how to find one in the table's state.

use serde::{Deserialize, Serialize};

use super::ROWS;
use super::change::RowStore;
use crate::format::RetainedValue;
use crate::operator::stored::{StoredBytes, check_size};
use crate::operator::{OperatorContext, Record};
use crate::record::{Value, ValueError, binary};
use crate::state::{CacheSlot, MAX_KEY_BYTES, State, StateError, Stored};
use anabranch_types::{Millis, Name};

/// How many of a row's fields are prefetched into the CPU cache ahead of a lookup.
const TOUCHED_FIELDS: usize = 16;

#[derive(Serialize, Deserialize)]
pub struct StoredRow {
    pub time: Millis,
    /// The time that its timer is set for, which is never after `time`.
    pub timer: Option<Millis>,
    pub hidden_in: Vec<Name>,
    pub kept: RetainedValue,
}

impl Stored for StoredRow {
    fn encode(&self, out: &mut Vec<u8>) {
        binary::put(self, out);
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.kept.memory_bytes()
    }

    fn touch(&self, depth: u8) -> usize {
        match (depth, self.kept.value()) {
            (1, Value::Map(map)) => map.fields().len() ^ self.kept.value().levels(),
            (2, Value::Map(map)) => map.fields().iter().take(TOUCHED_FIELDS).filter(|field| field.1.is_null()).count(),
            _ => self.hidden_in.len(),
        }
    }
}

/// The key of a row, if it can be one.
pub fn check_key(key: Option<&[u8]>) -> Result<&[u8], ValueError> {
    match key {
        None => Err(ValueError::new("a row needs a key, and this record has none; `key` on the table can compute one")),
        Some(key) if key.len() > MAX_KEY_BYTES => {
            Err(ValueError::new(format!("the row's key is longer than the limit of {} KiB", MAX_KEY_BYTES >> 10)))
        }
        Some(key) => Ok(key),
    }
}

/// The key and the whole value of a change, if a step can keep them.
pub fn storable<'a>(record: &Record<'a>, cx: &OperatorContext<'_>) -> Result<(&'a [u8], Value), ValueError> {
    let (key, value) = (check_key(record.key)?, record.value.to_value()?);
    check_size(key.len(), &value, cx).map(|()| (key, value))
}

/// The slot of the row `key`. Its key in the state is left in `buffer`.
#[inline]
pub fn find(key: &[u8], buffer: &mut Vec<u8>, state: &mut State) -> Result<CacheSlot, StateError> {
    buffer.clear();
    buffer.push(ROWS);
    buffer.extend_from_slice(key);
    find_stored(buffer, state)
}

#[inline]
pub fn find_stored(stored_key: &[u8], state: &mut State) -> Result<CacheSlot, StateError> {
    state.find(stored_key, |bytes| postcard::from_bytes::<StoredRow>(bytes).ok())
}

/// The value of the row `key` in a table's state.
#[inline]
pub fn find_value(key: &[u8], buffer: &mut Vec<u8>, state: &mut State) -> Result<Option<Value>, StateError> {
    let slot = find(key, buffer, state)?;
    Ok(state.get::<StoredRow>(slot).map(|row| row.kept.value().clone()))
}

impl RowStore for State {
    type Error = StateError;

    fn row(&mut self, key: &[u8]) -> Result<Option<Value>, StateError> {
        find_value(key, &mut Vec::new(), self)
    }

    fn entry(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>, StateError> {
        let slot = self.find(key, StoredBytes::decode)?;
        Ok(self.get::<StoredBytes>(slot).map(|entry| entry.0.clone()))
    }

    fn set_entry(&mut self, key: &[u8], value: Option<Vec<u8>>) -> Result<(), StateError> {
        let slot = self.find(key, StoredBytes::decode)?;
        match value {
            // What stays the same is kept out of the changelog.
            _ if self.get::<StoredBytes>(slot).map(|entry| &entry.0) == value.as_ref() => {}
            Some(value) => self.put(slot, StoredBytes(value)),
            None => drop(self.take::<StoredBytes>(slot)),
        }
        Ok(())
    }
}
