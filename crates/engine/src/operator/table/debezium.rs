//! `envelope: debezium`: extracts the row and its key from a Debezium change event.

use super::connect::{self, Wrapping, field, text};
use super::unchanged;
use crate::format::json;
use crate::record::{Value, ValueError};
use anabranch_types::Millis;

/// What a change event says.
pub enum DebeziumEvent {
    /// `before` may be null.
    Put { before: Value, after: Value, is_update: bool },
    /// `before` may be null or hold only the primary key. `time` is that of the delete, if the event tells.
    Delete { before: Value, time: Option<Millis> },
    /// Follows a delete, and after compaction is all that is left of it.
    Tombstone,
}

/// Whether `value` has the fields that every change event has.
pub fn looks_like_change(value: &Value) -> bool {
    let change = connect::unwrap(value).1;
    text(field(change, "op")).is_some() && ["before", "after"].iter().any(|row| !field(change, row).is_null())
}

pub fn event(value: &Value) -> Result<DebeziumEvent, ValueError> {
    let (schema, change) = connect::unwrap(value);
    let event = event_with(change, |name, position| {
        let typed = connect::typed(field(change, name), connect::schema_of(schema, name, position));
        typed.map_err(|error| error.within(&format!("in `{name}`")))
    })?;
    Ok(match event {
        DebeziumEvent::Put { before, after, is_update } if unchanged::has_placeholder(&after) => {
            DebeziumEvent::Put { after: unchanged::fill(after, &before), before, is_update }
        }
        event => event,
    })
}

/// Like [`event`], with the rows as they are written: no logical types are read, and no placeholders are filled.
pub fn untyped_event(value: &Value) -> Result<DebeziumEvent, ValueError> {
    let change = connect::unwrap(value).1;
    event_with(change, |name, _| Ok(field(change, name).clone()))
}

/// `row` reads the row with this name and position from `change`.
fn event_with(
    change: &Value,
    row: impl Fn(&str, usize) -> Result<Value, ValueError>,
) -> Result<DebeziumEvent, ValueError> {
    if change.is_null() {
        return Ok(DebeziumEvent::Tombstone);
    }
    let (op, before, after) = (text(field(change, "op")), row("before", 0)?, row("after", 1)?);
    if op == Some("d") || op.is_none() && after.is_null() && !before.is_null() {
        let time = field(field(change, "source"), "ts_ms").to_whole().or_else(|| field(change, "ts_ms").to_whole());
        return Ok(DebeziumEvent::Delete { before, time });
    }
    if !after.is_null() {
        return Ok(DebeziumEvent::Put { before, after, is_update: !matches!(op, Some("c" | "r")) });
    }
    Err(ValueError::new(match op {
        Some("t") => "the change truncates the whole table, which a row cannot express",
        _ => {
            "this is not a Debezium change: it has no `after`, and is no delete; if the topic holds plain rows, \
             remove `envelope`"
        }
    }))
}

/// What [`parse_key`] would give without logical types, if the key's schema may name one.
pub fn parse_untyped_key(text: &[u8]) -> Option<Value> {
    let has = |part: &str| str::from_utf8(text).is_ok_and(|text| text.contains(part));
    (has("io.debezium.") || has(".connect.data.")).then(|| parse_object_key(text))?
}

/// What a key that is a JSON object holds inside Kafka Connect's wrapper, with no logical types.
pub fn parse_object_key(text: &[u8]) -> Option<Value> {
    let object = text.trim_ascii_start().starts_with(b"{").then(|| json::parse(text))?.ok()?;
    Some(connect::unwrap(&object).1.clone())
}

/// What a record's key stands for, mostly an object with the columns of the primary key. None if that is `text` itself.
///
/// `is_decoded` says that a `key_format` has made the text, so that any quotes are the key's own.
pub fn parse_key(text: &[u8], is_decoded: bool) -> Result<Option<Value>, ValueError> {
    if text.trim_ascii_start().starts_with(b"{") {
        let Ok(object) = json::parse(text) else { return Ok(None) };
        let (schema, key) = connect::unwrap(&object);
        return connect::typed(key, schema).map(Some).map_err(|error| error.within("in the key"));
    }
    Ok(match Wrapping::of(text) {
        Some(Wrapping::Struct) => connect::parse_struct(text),
        Some(Wrapping::Quotes) if !is_decoded => json::parse(text).ok(),
        _ => None,
    })
}

/// Writes what [`parse_key`] gave as a row's key, and says whether it is one. One column becomes its value.
pub fn write_key(key: &Value, out: &mut Vec<u8>) -> Result<bool, ValueError> {
    match key {
        Value::Map(map) if map.fields().len() == 1 => map.fields()[0].1.write_key(out),
        _ => key.write_key(out),
    }
}

/// The row's key for one that is a `Struct{…}` or a JSON string.
pub fn unwrapped_key(text: &[u8]) -> Option<Vec<u8>> {
    Wrapping::of(text).filter(|wrapping| matches!(wrapping, Wrapping::Struct | Wrapping::Quotes))?;
    id_in(text)
}

/// The row's key for one that is wrapped in any way.
pub fn id_in(text: &[u8]) -> Option<Vec<u8>> {
    let mut key = Vec::new();
    write_key(&parse_key(text, false).ok()??, &mut key).ok()?.then_some(key)
}

/// Whether a column of `before` may be made up. PostgreSQL by default sends only the primary key of the old row, and
/// Debezium fills each other column with null or, if it cannot be null, with the zero of its type.
pub fn may_be_filler(column: &Value) -> bool {
    match column {
        Value::Null | Value::Bool(false) => true,
        Value::Text(text) => text.is_empty(),
        Value::Bytes(bytes) => bytes.is_empty(),
        Value::Timestamp(time) => time.nanos() == 0,
        _ => column.to_double() == Some(0.0),
    }
}
