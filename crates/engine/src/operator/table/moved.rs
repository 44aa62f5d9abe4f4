//! Forwards the unchanged large columns of a row whose key an update has changed.
//!
//! Debezium leaves such columns out of the update, so the row's old task sends them to its new task. The row may have
//! moved again by the time they arrive. So a row that moves while it still lacks columns leaves a forwarding note under
//! its old key.

use serde::{Deserialize, Serialize};

use super::change::RowStore;
use super::connect::field;
use super::unchanged::is_placeholder;
use crate::operator::handover::encode;
use crate::record::Value;
use crate::state::{State, StateError};

/// The tag of a forwarding note. A digest of the primary key and of the key that the row has left follows.
const MOVED: u8 = 4;

#[derive(Serialize, Deserialize)]
struct ForwardingNote {
    new_key: Vec<u8>,
    /// The columns that have not been forwarded yet.
    missing: Vec<String>,
}

fn entry(primary_key: &[u8], key: &[u8]) -> Vec<u8> {
    [&[MOVED][..], &anabranch_types::digest_of(&(primary_key, key)).to_be_bytes()].concat()
}

/// Notes that `row` has gone from `key` to `new_key`, if it still lacked columns.
pub fn note(primary_key: &[u8], key: &[u8], row: &Value, new_key: &[u8], state: &mut State) -> Result<(), StateError> {
    let Value::Map(row) = row else { return Ok(()) };
    let missing = row.fields().iter().filter(|(_, column)| is_placeholder(column)).map(|(name, _)| name.to_string());
    let note = ForwardingNote { new_key: new_key.to_vec(), missing: missing.collect() };
    if note.missing.is_empty() { Ok(()) } else { state.set_entry(&entry(primary_key, key), Some(encode(&note))) }
}

/// Those of `columns` that the row lacked when it left `key`, and where they must go. Each is passed on only once,
/// since a row may have come back to a key.
pub fn follow(
    primary_key: &[u8],
    key: &[u8],
    columns: &Value,
    state: &mut State,
) -> Result<Option<(Vec<u8>, Value)>, StateError> {
    let entry = entry(primary_key, key);
    let note = state.entry(&entry)?.and_then(|bytes| postcard::from_bytes::<ForwardingNote>(&bytes).ok());
    let Some(ForwardingNote { new_key, missing }) = note else { return Ok(None) };
    let is_known = |name: &String| !field(columns, name).is_null() && !is_placeholder(field(columns, name));
    let (known, missing): (Vec<_>, Vec<_>) = missing.into_iter().partition(is_known);
    if known.is_empty() {
        return Ok(None);
    }
    let rest = ForwardingNote { new_key, missing };
    state.set_entry(&entry, (!rest.missing.is_empty()).then(|| encode(&rest)))?;
    let known = known.iter().map(|name| (name.as_str().into(), field(columns, name).clone()));
    Ok(Some((rest.new_key, Value::Map(known.collect()))))
}
