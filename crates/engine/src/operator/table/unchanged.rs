//! Debezium's placeholder for a large column that an update did not change, and that PostgreSQL therefore did not send.

use crate::record::Value;

const PLACEHOLDER: &str = "__debezium_unavailable_value";
/// For `bytea` in JSON, and for `hstore` as text.
const OTHER_TEXTS: [&str; 2] =
    ["X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==", r#"{"__debezium_unavailable_value":"__debezium_unavailable_value"}"#];
/// The only item of a `uuid[]`: the name-based UUID of the placeholder.
const UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";

/// Whether `column` is the placeholder, which takes a different form for each type of column.
pub fn is_placeholder(column: &Value) -> bool {
    match column {
        Value::Text(text) => text == PLACEHOLDER || OTHER_TEXTS.contains(&text.as_str()),
        Value::Bytes(bytes) => **bytes == *PLACEHOLDER.as_bytes(),
        Value::List(items) => match &items[..] {
            [Value::Text(only)] if only == UUID => true,
            [only] => is_placeholder(only),
            _ => items.iter().map(Value::to_whole).eq(PLACEHOLDER.bytes().map(|byte| Some(byte.into()))),
        },
        Value::Map(map) => matches!(map.fields(), [(name, value)] if name == PLACEHOLDER && is_placeholder(value)),
        _ => false,
    }
}

pub fn has_placeholder(row: &Value) -> bool {
    matches!(row, Value::Map(map) if map.fields().iter().any(|(_, column)| is_placeholder(column)))
}

/// `row`, with each placeholder replaced by what `earlier` has in that column. With nothing there, it stays.
pub fn fill(row: Value, earlier: &Value) -> Value {
    let (Value::Map(columns), Value::Map(earlier)) = (&row, earlier) else { return row };
    let filled = columns.fields().iter().map(|(name, column)| {
        // A column that was left out is large, so null is not its value.
        let known = earlier.get(name).filter(|known| is_placeholder(column) && !known.is_null());
        (name.clone(), known.unwrap_or(column).clone())
    });
    Value::Map(filled.collect())
}
