//! The formats with no structure: `text` and `bytes`.

use super::Codec;
use crate::record::{Body, Encoding, Value, ValueError};

/// A value is one string of UTF-8. Any other value is written as its JSON.
#[derive(Clone, Copy, Debug)]
pub struct Text;

impl Encoding for Text {
    fn name(&self) -> &str {
        "text"
    }

    fn to_value(&self, bytes: &[u8]) -> Result<Value, ValueError> {
        utf8(bytes).map(Value::text)
    }
}

impl Codec for Text {
    fn has_structure(&self) -> bool {
        false
    }

    fn write(&self, body: &Body<'_>, out: &mut Vec<u8>) -> Result<(), ValueError> {
        let start = out.len();
        Bytes.write(body, out)?;
        utf8(&out[start..]).map(drop)
    }
}

pub(super) fn utf8(bytes: &[u8]) -> Result<&str, ValueError> {
    simdutf8::compat::from_utf8(bytes).map_err(|error| {
        let position = error.valid_up_to() + 1;
        ValueError::new(format!("invalid UTF-8 at byte {position}; for binary data use `format: bytes`"))
    })
}

/// Whether `bytes` are no text that a person would have written.
pub fn is_binary(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_err() || bytes.iter().any(|byte| *byte < b' ' && !byte.is_ascii_whitespace())
}

/// A value is its bytes. Text is written as its UTF-8, and any other value as its JSON.
#[derive(Clone, Copy, Debug)]
pub struct Bytes;

impl Encoding for Bytes {
    fn name(&self) -> &str {
        "bytes"
    }

    fn to_value(&self, bytes: &[u8]) -> Result<Value, ValueError> {
        Ok(Value::Bytes(bytes.into()))
    }
}

impl Codec for Bytes {
    fn has_structure(&self) -> bool {
        false
    }

    fn write(&self, body: &Body<'_>, out: &mut Vec<u8>) -> Result<(), ValueError> {
        match body.to_value()? {
            Value::Bytes(bytes) => out.extend_from_slice(&bytes),
            other => other.write_text(out)?,
        }
        Ok(())
    }
}
