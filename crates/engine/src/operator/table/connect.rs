//! Reads what Kafka Connect's converters write: the `schema` wrapper with its logical types, and keys as text.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::unchanged::is_placeholder;
use crate::format::{decimal, json};
use crate::record::{Duration, Number, Timestamp, Value, ValueError};

const STRUCT: &[u8] = b"Struct{";

const MICROSECOND: i128 = 1000;
const MILLISECOND: i128 = 1000 * MICROSECOND;
const DAY: i128 = 86_400_000 * MILLISECOND;

/// The field `name` of `value`, or null.
pub fn field<'a>(value: &'a Value, name: &str) -> &'a Value {
    match value {
        Value::Map(map) => map.get(name).unwrap_or(&Value::Null),
        _ => &Value::Null,
    }
}

pub fn text(value: &Value) -> Option<&str> {
    if let Value::Text(text) = value { Some(text) } else { None }
}

/// The schema and the payload. With no wrapper, the schema is null.
pub fn unwrap(value: &Value) -> (&Value, &Value) {
    match value {
        Value::Map(map) if map.fields().iter().all(|(name, _)| name == "schema" || name == "payload") => {
            (field(value, "schema"), map.get("payload").unwrap_or(value))
        }
        _ => (&Value::Null, value),
    }
}

/// The schema of the field `name` of a struct, or null. It is looked for first at the position `likely`.
pub fn schema_of<'a>(schema: &'a Value, name: &str, likely: usize) -> &'a Value {
    let Value::List(fields) = field(schema, "fields") else { return &Value::Null };
    let mut candidates = fields.get(likely).into_iter().chain(fields.iter());
    candidates.find(|candidate| text(field(candidate, "field")) == Some(name)).unwrap_or(&Value::Null)
}

/// `value` with the decimals, timestamps and durations that `schema` says it has.
pub fn typed(value: &Value, schema: &Value) -> Result<Value, ValueError> {
    if schema.is_null() || value.is_null() || is_placeholder(value) {
        return Ok(value.clone());
    }
    if let Some(name) = text(field(schema, "name"))
        && let Some(logical) = logical(name, value, schema)?
    {
        return Ok(logical);
    }
    Ok(match value {
        Value::List(items) => {
            Value::List(items.iter().map(|item| typed(item, field(schema, "items"))).collect::<Result<_, _>>()?)
        }
        Value::Map(map) => {
            let (is_map, mut fields) = (text(field(schema, "type")) == Some("map"), Vec::new());
            for (at, (name, item)) in map.fields().iter().enumerate() {
                let schema = if is_map { field(schema, "values") } else { schema_of(schema, name, at) };
                fields
                    .push((name.clone(), typed(item, schema).map_err(|error| error.within(&format!("in `{name}`")))?));
            }
            Value::Map(fields.into())
        }
        _ => value.clone(),
    })
}

/// Converts a value of the logical type `name`, or gives None if that type is unknown. As in Avro, a time that no
/// timestamp can hold, such as `infinity`, stays as it is.
fn logical(name: &str, value: &Value, schema: &Value) -> Result<Option<Value>, ValueError> {
    let nanos = |unit: i128| Some(i128::from(value.to_whole()?) * unit);
    let instant = |unit| Timestamp::from_nanos(nanos(unit)?).ok().map(Value::Timestamp);
    let span = |unit| Duration::from_nanos(nanos(unit)?).ok().map(Value::Duration);
    let parsed = |text: &str| Timestamp::parse(text).ok().map(Value::Timestamp);
    let prefixes = ["org.apache.kafka.connect.data.", "io.debezium.time.", "io.debezium.data."];
    Ok(match prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or_default() {
        "Decimal" => Some(read_decimal(value, field(field(schema, "parameters"), "scale"))?),
        "VariableScaleDecimal" => Some(read_decimal(field(value, "value"), field(value, "scale"))?),
        "Date" => instant(DAY),
        "Timestamp" => instant(MILLISECOND),
        "MicroTimestamp" => instant(MICROSECOND),
        "NanoTimestamp" => instant(1),
        "ZonedTimestamp" | "IsoTimestamp" => text(value).and_then(parsed),
        "IsoDate" => text(value).and_then(|date| parsed(&format!("{}T00:00:00Z", date.trim_end_matches('Z')))),
        "Time" => span(MILLISECOND),
        "MicroTime" | "MicroDuration" => span(MICROSECOND),
        "NanoTime" | "NanoDuration" => span(1),
        _ => None,
    })
}

/// `digits` is base64 or, under the converter's `decimal.format=NUMERIC`, the number itself.
fn read_decimal(digits: &Value, scale: &Value) -> Result<Value, ValueError> {
    let Some(base64) = text(digits) else {
        return Ok(digits.to_decimal().map_or_else(|| digits.clone(), Value::Decimal));
    };
    let bytes = BASE64_STANDARD.decode(base64).ok().filter(|bytes| (1..=decimal::MAX_BYTES).contains(&bytes.len()));
    let bytes = bytes
        .ok_or_else(|| ValueError::new(format!("a decimal must be the base64 of 1 to {} bytes", decimal::MAX_BYTES)))?;
    let places = text(scale).map_or_else(|| scale.to_whole(), |scale| scale.parse().ok());
    let places = places.filter(|places| places.unsigned_abs() <= decimal::MAX_SCALE.into());
    let places = places.ok_or_else(|| ValueError::new(format!("a decimal cannot have the scale {scale}")))?;
    let number = decimal::read(&bytes, places.max(0) as u32);
    if places >= 0 || number.to_whole() == Some(0) {
        return Ok(number);
    }
    // A negative scale, as in Oracle's `NUMBER(5,-2)`, stands for trailing zeros.
    Ok(Number::parse_any_decimal(&format!("{number}{}", "0".repeat(places.unsigned_abs() as usize)))
        .unwrap_or_default())
}

/// A way in which a converter wraps a key, so that it is not the text that an expression gives for the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wrapping {
    /// `Struct{id=1}`, from `StringConverter`.
    Struct,
    /// `"c2"`, from `JsonConverter`.
    Quotes,
    /// `{"schema":…,"payload":…}`, from `JsonConverter` with schemas.
    Schema,
    /// `{"id":1}`, from `JsonConverter` without schemas.
    Object,
}

impl Wrapping {
    #[inline]
    pub fn of(key: &[u8]) -> Option<Self> {
        match key {
            [b'"', ..] => json::parse(key).is_ok().then_some(Self::Quotes),
            [b'{', ..] => match json::parse(key).ok()? {
                Value::Map(map) if map.fields().len() == 1 => Some(Self::Object),
                Value::Map(map) if map.get("schema").and(map.get("payload")).is_some() => Some(Self::Schema),
                _ => None,
            },
            _ => (key.starts_with(STRUCT) && key.ends_with(b"}")).then_some(Self::Struct),
        }
    }

    /// What to set on the source or table that has such keys.
    pub fn advice(self) -> &'static str {
        match self {
            Self::Quotes => "`key_format: json`",
            Self::Struct | Self::Schema | Self::Object => "`key`, as in `key: value.id`",
        }
    }
}

/// The object for `Struct{NAME=VALUE}`. That text has no types or escapes, so with several fields it cannot be read.
pub fn parse_struct(key: &[u8]) -> Option<Value> {
    let inside = str::from_utf8(key.strip_prefix(STRUCT)?.strip_suffix(b"}")?).ok()?;
    let (name, value) = inside.split_once('=')?;
    if value.split_once(',').is_some_and(|(_, rest)| rest.contains('=')) {
        return None;
    }
    let number = value.parse::<i64>().ok().filter(|number| number.to_string() == value);
    Some(Value::Map(vec![(name.into(), number.map_or_else(|| Value::text(value), Value::Int))].into()))
}
