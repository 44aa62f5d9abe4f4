//! Messages that stand for a value of the expression language.

use crate::format::coercion::{self, Coercion, CoercionResult, SchemaMismatch};
use crate::format::decimal;
use crate::record::{Duration, Field, Map, Number, Timestamp, Value};

const NANOS_PER_SECOND: i128 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WellKnown {
    Timestamp,
    Duration,
    Date,
    /// It is read as a map, and is also written from text.
    TimeOfDay,
    /// A message that is its one field, which has this name.
    Wrapper(&'static str),
    /// Any JSON value.
    Json,
    /// Confluent's: digits as bytes, a precision and a scale.
    BinaryDecimal,
    /// Google's: text.
    TextDecimal,
}

impl WellKnown {
    pub fn of(full_name: &str) -> Option<Self> {
        Some(match full_name.rsplit_once('.')? {
            ("google.protobuf", "Timestamp") => Self::Timestamp,
            ("google.protobuf", "Duration") => Self::Duration,
            ("google.protobuf", "Value") => Self::Json,
            ("google.protobuf", "Struct") => Self::Wrapper("fields"),
            ("google.protobuf", "ListValue") => Self::Wrapper("values"),
            ("google.protobuf", name) => {
                const WRAPPED: [&str; 9] =
                    ["Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes"];
                WRAPPED.contains(&name.strip_suffix("Value")?).then_some(Self::Wrapper("value"))?
            }
            ("google.type", "Date") => Self::Date,
            ("google.type", "TimeOfDay") => Self::TimeOfDay,
            ("google.type", "Decimal") => Self::TextDecimal,
            ("confluent.type", "Decimal") => Self::BinaryDecimal,
            _ => return None,
        })
    }

    /// What a message with these fields stands for. One that is out of range stays a message.
    pub fn to_value(self, fields: &[Field]) -> Option<Value> {
        let int = |at: usize| fields.get(at)?.1.to_whole();
        let nanos = || Some(i128::from(int(0)?) * NANOS_PER_SECOND + i128::from(int(1)?));
        match (self, &fields.first()?.1) {
            (Self::Timestamp, _) => Timestamp::from_nanos(nanos()?).ok().map(Value::Timestamp),
            (Self::Duration, _) => Duration::from_nanos(nanos()?).ok().map(Value::Duration),
            (Self::Date, _) => {
                let (year, month, day) = (int(0)?.try_into().ok()?, int(1)?.try_into().ok()?, int(2)?.try_into().ok()?);
                Timestamp::from_local(jiff::civil::Date::new(year, month, day).ok()?.into(), 0)
                    .ok()
                    .map(Value::Timestamp)
            }
            (Self::Wrapper(_), only) => Some(only.clone()),
            // The first member is the one for null. A whole number is an integer, as it is in JSON.
            (Self::Json, _) => Some(match fields[1..].iter().map(|field| &field.1).find(|member| !member.is_null()) {
                Some(number @ Value::Double(_)) => number.to_whole().map_or_else(|| number.clone(), Value::Int),
                member => member.cloned().unwrap_or_default(),
            }),
            (Self::BinaryDecimal, Value::Bytes(digits)) if digits.len() <= decimal::MAX_BYTES => {
                let scale = int(2)?;
                let places = scale.unsigned_abs().try_into().ok().filter(|places| *places <= decimal::MAX_SCALE)?;
                match scale {
                    0.. => Some(decimal::read(digits, places)),
                    _ => Number::parse_any_decimal(&format!("{}e{places}", decimal::read(digits, 0))),
                }
            }
            (Self::TextDecimal, Value::Text(text)) => {
                Number::parse_any_decimal(if text.is_empty() { "0" } else { text })
            }
            (Self::TimeOfDay | Self::BinaryDecimal | Self::TextDecimal, _) => None,
        }
    }

    /// The fields of the message that stands for `value`.
    pub fn to_fields(self, value: &Value, coercion: Coercion) -> CoercionResult<Map> {
        let int = |number: i128| Value::Int(number as i64);
        let fields = match (self, value) {
            // It would be read back as zero.
            (Self::Wrapper(_), Value::Null) => return Err(SchemaMismatch::expected("a value", value)),
            (Self::Wrapper(name), _) => vec![(name, value.clone())],
            (Self::Json, Value::Null) => vec![("null_value", Value::Int(0))],
            (Self::Json, Value::Bool(_)) => vec![("bool_value", value.clone())],
            (Self::Json, Value::Map(_)) => vec![("struct_value", value.clone())],
            (Self::Json, Value::List(_)) => vec![("list_value", value.clone())],
            (Self::Json, _) if value.to_double().is_some() => vec![("number_value", value.clone())],
            (Self::Json, _) => vec![("string_value", text_of(value)?)],
            (_, Value::Map(fields)) => return Ok(fields.clone()),
            (Self::Timestamp, _) => {
                let nanos = coercion::timestamp(value)?.nanos();
                vec![
                    ("seconds", int(nanos.div_euclid(NANOS_PER_SECOND))),
                    ("nanos", int(nanos.rem_euclid(NANOS_PER_SECOND))),
                ]
            }
            (Self::Duration, _) => {
                let nanos = i128::from(coercion::duration(value)?.nanos);
                vec![("seconds", int(nanos / NANOS_PER_SECOND)), ("nanos", int(nanos % NANOS_PER_SECOND))]
            }
            (Self::Date, _) => {
                let date = coercion::date(value)?.to_local(0);
                vec![
                    ("year", int(date.year().into())),
                    ("month", int(date.month().into())),
                    ("day", int(date.day().into())),
                ]
            }
            (Self::TimeOfDay, _) => {
                let nanos = i128::from(coercion::time_of_day(value)?.nanos);
                let seconds = nanos / NANOS_PER_SECOND;
                vec![
                    ("hours", int(seconds / 3600)),
                    ("minutes", int(seconds / 60 % 60)),
                    ("seconds", int(seconds % 60)),
                    ("nanos", int(nanos % NANOS_PER_SECOND)),
                ]
            }
            (Self::BinaryDecimal, _) => {
                let digits = coercion.decimal(value)?;
                let scale = digits.scale();
                let bytes = digits.write(scale, u32::MAX).map_err(SchemaMismatch::new)?;
                vec![("value", Value::Bytes(bytes.into())), ("scale", int(scale.into()))]
            }
            (Self::TextDecimal, _) => {
                vec![("value", coercion.decimal(value).and_then(|_| text_of(&*coercion.number(value)?))?)]
            }
        };
        Ok(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }
}

fn text_of(value: &Value) -> CoercionResult<Value> {
    let mut text = Vec::new();
    value.write_text(&mut text).map_err(SchemaMismatch::new)?;
    Ok(Value::text(String::from_utf8_lossy(&text)))
}
