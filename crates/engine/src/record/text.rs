//! Values as text: compact JSON, and keys.

use std::fmt;
use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::{ExactNumber, Field, Value, ValueError, level_guard};

impl Value {
    /// Appends compact JSON. Bytes become base64, and timestamps and durations text. NaN and infinity are refused,
    /// unless they were read from JSON.
    pub fn write_json(&self, out: &mut Vec<u8>) -> Result<(), ValueError> {
        self.write::<false>(out)
    }

    /// Appends this value as a key, and says whether it is one: null writes nothing and gives `false`.
    ///
    /// Text stays as it is, and so does whatever JSON would write as text. Anything else is its compact JSON, with
    /// each number in its plainest form, so that `7`, `7.0` and `"7"` are one key.
    pub fn write_key(&self, out: &mut Vec<u8>) -> Result<bool, ValueError> {
        match self {
            Self::Null | Self::Optional(None) => Ok(false),
            Self::Optional(Some(inner)) => inner.write_key(out),
            Self::Bytes(bytes) if bytes.is_verbatim() => {
                level_guard::require_lossless_values();
                out.extend_from_slice(bytes);
                Ok(true)
            }
            _ => self.write_unquoted::<true>(out).map(|()| true),
        }
    }

    /// Appends what [`Value::write_json`] would, except that text has no quotes or escapes.
    pub fn write_text(&self, out: &mut Vec<u8>) -> Result<(), ValueError> {
        self.write_unquoted::<false>(out)
    }

    fn write_unquoted<const KEY: bool>(&self, out: &mut Vec<u8>) -> Result<(), ValueError> {
        match self {
            Self::Text(text) => out.extend_from_slice(text.as_bytes()),
            Self::Bytes(bytes) => out.extend_from_slice(BASE64_STANDARD.encode(bytes).as_bytes()),
            Self::Timestamp(time) => append(out, time),
            Self::Duration(span) => append(out, span),
            Self::Unreadable(unreadable) if self.to_non_finite().is_none() => {
                return Err(unreadable.refusal("the text"));
            }
            _ => return self.write::<KEY>(out),
        }
        Ok(())
    }

    fn write<const KEY: bool>(&self, out: &mut Vec<u8>) -> Result<(), ValueError> {
        match self {
            Self::Null | Self::Optional(None) => out.extend_from_slice(b"null"),
            Self::Optional(Some(inner)) => inner.write::<KEY>(out)?,
            Self::Bool(flag) => out.extend_from_slice(if *flag { b"true" } else { b"false" }),
            Self::Int(int) => out.extend_from_slice(itoa::Buffer::new().format(*int).as_bytes()),
            Self::Double(double) if !double.is_finite() => {
                return Err(ValueError::new(format!("JSON cannot hold the number {double}")));
            }
            Self::Double(double) if KEY => match self.to_whole() {
                Some(whole) => Self::Int(whole).write::<KEY>(out)?,
                None => append(out, double),
            },
            Self::Double(double) => out.extend_from_slice(zmij::Buffer::new().format_finite(*double).as_bytes()),
            Self::Number(number) if KEY => match number.to_decimal() {
                Some(decimal) => append(out, decimal.normalize()),
                None if self.is_long_decimal() => {
                    level_guard::require_lossless_values();
                    ExactNumber::of(self).into_iter().for_each(|exact| exact.write(out));
                }
                None if number.is_integer() || !number.to_double().is_finite() => number.write(out),
                None => Self::Double(number.to_double()).write::<KEY>(out)?,
            },
            Self::Number(number) => number.write(out),
            Self::Decimal(decimal) => append(out, if KEY { decimal.normalize() } else { *decimal }),
            Self::Text(text) => write_json_string(text, out),
            Self::Unreadable(unreadable) if KEY => return Err(unreadable.refusal("it for a key")),
            Self::Unreadable(unreadable) => out.extend_from_slice(unreadable.0.as_bytes()),
            Self::Bytes(_) | Self::Timestamp(_) | Self::Duration(_) => {
                out.push(b'"');
                self.write_unquoted::<KEY>(out)?;
                out.push(b'"');
            }
            Self::List(items) => {
                out.push(b'[');
                for (at, item) in items.iter().enumerate() {
                    if at > 0 {
                        out.push(b',');
                    }
                    item.write::<KEY>(out)?;
                }
                out.push(b']');
            }
            Self::Map(map) => write_object::<KEY>(map.fields(), out)?,
        }
        Ok(())
    }
}

/// Appends `fields` as a JSON object.
pub fn write_json_object(fields: &[Field], out: &mut Vec<u8>) -> Result<(), ValueError> {
    write_object::<false>(fields, out)
}

fn write_object<const KEY: bool>(fields: &[Field], out: &mut Vec<u8>) -> Result<(), ValueError> {
    out.push(b'{');
    for (at, (name, value)) in fields.iter().enumerate() {
        if at > 0 {
            out.push(b',');
        }
        write_json_string(name, out);
        out.push(b':');
        value.write::<KEY>(out).map_err(|error| ValueError::new(format!("field `{name}`: {error}")))?;
    }
    out.push(b'}');
    Ok(())
}

/// Appends `text` as a JSON string.
#[inline]
pub fn write_json_string(text: &str, out: &mut Vec<u8>) {
    // No early exit, so that the compiler checks many bytes at a time.
    let has_escape =
        |bytes: &[u8]| bytes.iter().fold(false, |any, &byte| any | (byte < b' ') | (byte == b'"') | (byte == b'\\'));
    let bytes = text.as_bytes();
    // Two pieces that overlap cover a short text, with no loop.
    let is_escaped = match bytes.len() {
        length @ 4..=8 => has_escape(&bytes[..4]) | has_escape(&bytes[length - 4..]),
        length @ 9..=16 => has_escape(&bytes[..8]) | has_escape(&bytes[length - 8..]),
        _ => has_escape(bytes),
    };
    if is_escaped {
        serde_json::to_writer(out, text).expect("writing to a vector cannot fail");
    } else {
        out.reserve(text.len() + 2);
        out.push(b'"');
        out.extend_from_slice(text.as_bytes());
        out.push(b'"');
    }
}

fn append(out: &mut Vec<u8>, item: impl fmt::Display) {
    write!(out, "{item}").expect("writing to a vector cannot fail");
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut json = Vec::new();
        match (self.write_json(&mut json), self) {
            (Ok(()), _) => f.write_str(&String::from_utf8_lossy(&json)),
            (Err(_), Self::Double(double)) => write!(f, "{double}"),
            (Err(error), _) => write!(f, "<{error}>"),
        }
    }
}
