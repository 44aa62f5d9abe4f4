//! Puts what a data file holds into a topic's formats.

use super::Content;
use crate::format::{self, Codec, Coercion, KeyFormat, is_binary, json};
use crate::record::{Body, Value, ValueError};

/// `None` if the key is to stay as it is.
pub fn encode_key(
    format: &KeyFormat,
    key: &[u8],
    content: Content,
    coercion: Coercion,
) -> Result<Option<Vec<u8>>, ValueError> {
    let is_encoded = || fits(format.decode(Some(key), &mut Vec::new()));
    if content == Content::Records && format.is_own_json(key) || is_binary(key) && is_encoded()? {
        return Ok(None);
    }
    let mut buffer = Vec::new();
    let written = match (format, str::from_utf8(key)) {
        (KeyFormat::Long | KeyFormat::Int, Ok(text)) if content == Content::Cells => {
            let number = coercion.integer::<i64>(&Value::text(text), "a whole number");
            let digits = number.map_err(|mismatch| ValueError::new(format!("in the key: {}", mismatch.cause())))?;
            format.encode(Some(digits.to_string().as_bytes()), &mut buffer).map(|wire| wire.map(Vec::from))
        }
        _ => format.encode(Some(key), &mut buffer).map(|wire| wire.map(Vec::from)),
    };
    match written {
        // Such as a CSV row, or Protobuf whose bytes are all printable.
        Err(error) if content == Content::Records && error.needed_schema().is_none() && is_encoded()? => Ok(None),
        written => written,
    }
}

pub fn encode_value(codec: &dyn Codec, bytes: &[u8], content: Content) -> Result<Option<Vec<u8>>, ValueError> {
    let as_it_is = || codec.to_value(bytes).map(|_| Some(bytes.to_vec()));
    let value = match content {
        Content::Json | Content::Cells => json::parse_record(bytes)?,
        Content::Lines if codec.name().starts_with("csv") => return as_it_is(),
        Content::Lines => Value::text(String::from_utf8_lossy(bytes)),
        Content::Records => match json::parse(bytes) {
            // A CSV row of one cell can be JSON too.
            Ok(value) if codec.name().starts_with("csv") && !matches!(value, Value::Map(_)) => return as_it_is(),
            Ok(value) => value,
            Err(_) if is_binary(bytes) || fits(codec.to_value(bytes))? => return as_it_is(),
            Err(_) => Value::text(String::from_utf8_lossy(bytes)),
        },
    };
    Ok(format::encode(codec, &Body::Owned(&value), &mut Vec::new())?.map(Vec::from))
}

/// Whether something was read. It is too soon to tell if a schema is awaited.
fn fits<T>(read: Result<T, ValueError>) -> Result<bool, ValueError> {
    match read {
        Err(error) if error.needed_schema().is_some() => Err(error),
        read => Ok(read.is_ok()),
    }
}
