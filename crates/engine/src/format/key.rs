//! Keys on the wire, and as the text that steps see.

use std::sync::Arc;

use super::{Codec, Schemas, json};
use crate::record::{Body, Value, ValueError, WireKey, excerpt};

#[derive(Clone, Debug)]
pub enum KeyFormat {
    /// `text` and `bytes`: the key is its wire bytes.
    Plain,
    Long,
    Int,
    /// The text is that of the decoded value, by the rule for computed keys.
    Encoded(Arc<dyn Codec>),
}

impl KeyFormat {
    /// Lets the format use `schemas`, for the keys of `topic`.
    pub fn bind(&mut self, schemas: &Schemas, topic: &str) {
        if let Self::Encoded(codec) = self
            && let Some(bound) = codec.bind(schemas, &format!("{topic}-key"))
        {
            *codec = bound;
        }
    }

    /// The text of a key that was read.
    #[inline]
    pub fn decode<'a>(&self, wire: Option<&'a [u8]>, buffer: &'a mut Vec<u8>) -> Result<Option<&'a [u8]>, ValueError> {
        let Some(wire) = wire else { return Ok(None) };
        let length = |format, bytes| {
            ValueError::new(format!("the key has {} bytes, and `key_format: {format}` needs {bytes}", wire.len()))
        };
        let value = match self {
            Self::Plain => return Ok(Some(wire)),
            Self::Long => Value::Int(i64::from_be_bytes(wire.try_into().map_err(|_| length("long", 8))?)),
            Self::Int => Value::Int(i32::from_be_bytes(wire.try_into().map_err(|_| length("int", 4))?).into()),
            Self::Encoded(codec) => codec.to_value(wire).map_err(|error| error.within("in the key"))?,
        };
        buffer.clear();
        Ok(value.write_key(buffer)?.then_some(buffer))
    }

    /// Copies the wire bytes of a key into `space`, so that an output can write them again. Plain keys need no copy.
    #[inline]
    pub fn remember<'a>(&self, wire: Option<&[u8]>, space: &'a mut WireKey) -> Option<&'a WireKey> {
        // Most keys are plain, and this way they cost no call.
        if matches!(self, Self::Plain) { None } else { self.remember_encoded(wire, space) }
    }

    #[inline(never)]
    fn remember_encoded<'a>(&self, wire: Option<&[u8]>, space: &'a mut WireKey) -> Option<&'a WireKey> {
        let format = match self {
            Self::Plain => return None,
            Self::Long => "long",
            Self::Int => "int",
            Self::Encoded(codec) => codec.name(),
        };
        if space.format != format {
            space.format = format.into();
        }
        wire?.clone_into(&mut space.bytes);
        Some(space)
    }

    /// Like [`Self::encode`], but reuses the bytes of a key that was `read` in this same format.
    #[inline]
    pub fn encode_read<'a>(
        &self,
        key: Option<&'a [u8]>,
        read: Option<&'a WireKey>,
        buffer: &'a mut Vec<u8>,
    ) -> Result<Option<&'a [u8]>, ValueError> {
        match (self, read) {
            (Self::Encoded(codec), Some(read)) if codec.keeps(&read.format, &read.bytes) => Ok(Some(&read.bytes)),
            _ => self.encode(key, buffer),
        }
    }

    /// The bytes to write for a key.
    #[inline]
    pub fn encode<'a>(&self, key: Option<&'a [u8]>, buffer: &'a mut Vec<u8>) -> Result<Option<&'a [u8]>, ValueError> {
        let Some(key) = key.filter(|_| !matches!(self, Self::Plain)) else { return Ok(key) };
        let text = String::from_utf8_lossy(key);
        let mismatch =
            |format| ValueError::new(format!("the key {} does not fit `key_format: {format}`", excerpt(&text)));
        // pandas writes the ids of a column that has gaps like `7.0`.
        let whole = || text.strip_suffix(".0").unwrap_or(&text);
        buffer.clear();
        match self {
            Self::Plain => buffer.extend_from_slice(key),
            Self::Long => buffer.extend(whole().parse::<i64>().map_err(|_| mismatch("long"))?.to_be_bytes()),
            Self::Int => buffer.extend(whole().parse::<i32>().map_err(|_| mismatch("int"))?.to_be_bytes()),
            Self::Encoded(codec) => write(&**codec, key, buffer).map_err(|error| error.within("in the key"))?,
        }
        Ok(Some(buffer))
    }

    /// Whether a key that a user gives is the format's own JSON, as `"c2"` is, and not the text that steps see.
    pub fn is_own_json(&self, key: &[u8]) -> bool {
        matches!(self, Self::Encoded(codec) if codec.name() == "json") && json::parse(key).is_ok()
    }
}

/// Writes a key's text with `codec`. The text `7` could be a number or a string, so this tries it as JSON first.
fn write(codec: &dyn Codec, key: &[u8], out: &mut Vec<u8>) -> Result<(), ValueError> {
    let parsed = json::parse(key).ok().filter(|value| !matches!(value, Value::Text(_) | Value::Null));
    let mismatch = match parsed.map(|value| codec.write(&Body::Owned(&value), out)) {
        Some(Ok(())) => return Ok(()),
        Some(Err(mismatch)) => Some(mismatch),
        None => None,
    };
    out.clear();
    codec.write(&Body::Owned(&Value::text_or_bytes(key)), out).map_err(|error| mismatch.unwrap_or(error))
}
