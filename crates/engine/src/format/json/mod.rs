//! JSON, plain or behind the Schema Registry's framing.
//!
//! Numbers keep their digits. A field that appears twice has its first place and its last value. A record may hold
//! values that are [unreadable](crate::record::Unreadable).

mod mask;
mod read;
mod scan;
mod write;

pub use read::{parse, parse_record};

use super::{Codec, is_binary};
use crate::record::{Body, Decoded, Encoding, Value, ValueError};

/// The `json` format.
#[derive(Clone, Copy, Debug)]
pub struct Json;

impl Encoding for Json {
    fn name(&self) -> &str {
        "json"
    }

    fn to_value(&self, bytes: &[u8]) -> Result<Value, ValueError> {
        parse_record(document(bytes)).map_err(|error| with_hint(error, bytes))
    }
}

impl Codec for Json {
    fn project(&self, bytes: &[u8], decoded: &mut Decoded, scratch: &mut Vec<u8>) -> Result<(), ValueError> {
        read::project(document(bytes), decoded, scratch).map_err(|error| with_hint(error, bytes))
    }

    fn write(&self, body: &Body<'_>, out: &mut Vec<u8>) -> Result<(), ValueError> {
        write::body(body, 0, out)
    }
}

/// What follows the registry's zero byte and schema id, or a byte-order mark. No JSON starts with either.
fn document(bytes: &[u8]) -> &[u8] {
    match bytes {
        [0, _, _, _, _, rest @ ..] | [0xef, 0xbb, 0xbf, rest @ ..] => rest,
        _ => bytes,
    }
}

#[cold]
fn with_hint(error: ValueError, bytes: &[u8]) -> ValueError {
    let hint = match (bytes, document(bytes).trim_ascii_start()) {
        ([0, _, _, _, _, ..], [b'{', b'"', ..]) => return error,
        ([0, _, _, _, _, ..], _) => "it has the Schema Registry's framing, so its `format` may be `avro` or `protobuf`",
        _ if is_binary(bytes) => "if the data is binary, set the source's `format`",
        _ => return error,
    };
    ValueError::new(format!("{error}; {hint}"))
}
