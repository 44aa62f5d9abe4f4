//! The formats of records: from bytes to a [`Body`], and back.
//!
//! - A [`Decoder`] builds only the fields in its [`Projection`], but validates the whole record. So a projection never
//!   changes a result.
//! - A body that no step has changed is written byte for byte, if the output has the format of the input.
//! - Nothing here does I/O. If a record needs a schema from the registry, the error
//!   [says which](ValueError::needed_schema).
//!   The caller fetches the schema and tries the record again.

#[cfg_attr(not(feature = "avro"), path = "absent/avro.rs")]
mod avro;
mod coercion;
pub(crate) mod csv;
pub mod decimal;
mod framed;
pub mod json;
mod key;
mod line_ends;
mod local;
mod notation;
mod plain;
mod projection;
#[cfg_attr(not(feature = "protobuf"), path = "absent/protobuf.rs")]
mod protobuf;
mod retained;
#[cfg(test)]
pub mod samples;
mod schemas;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;

pub use self::csv::Csv;
pub use coercion::Coercion;
pub use framed::{Framed, SchemaOrigin};
pub use json::Json;
pub use key::KeyFormat;
pub(crate) use line_ends::LineEnds;
pub use local::{LocalSchema, MAX_SCHEMA_FILES};
pub use notation::{Notation, has_two_readings, plain_number};
pub use plain::{Bytes, Text, is_binary};
pub use projection::Projection;
pub use retained::{RetainedValue, RetainedValueReader};
pub use schemas::{Answer, RegisteredSchema, RegistryAccess, Schema, Schemas, require};

use crate::record::{Body, Decoded, Encoding, MAX_RECORD_BYTES, Raw, Value, ValueError, too_large};

/// A format of record values. Steps use it through a [`Decoder`] and [`encode`].
pub trait Codec: Encoding {
    /// Validates `bytes`, and decodes either the fields that `decoded` has slots for, or the whole value into its
    /// `whole`. Both are empty on entry.
    ///
    /// A format that cannot do better than decoding everything need not implement this.
    fn project(&self, bytes: &[u8], decoded: &mut Decoded, _scratch: &mut Vec<u8>) -> Result<(), ValueError> {
        decoded.whole = Some(self.to_value(bytes)?);
        Ok(())
    }

    /// Appends `body`, which is not null.
    fn write(&self, body: &Body<'_>, out: &mut Vec<u8>) -> Result<(), ValueError>;

    /// False if every value is just text or bytes.
    fn has_structure(&self) -> bool {
        true
    }

    /// Whether `bytes`, which were read with the encoding named `encoding`, can be written in this format unchanged.
    fn keeps(&self, encoding: &str, _bytes: &[u8]) -> bool {
        encoding == self.name()
    }

    /// A copy of this codec that uses `schemas` under the registry's `subject`. `None` if it has no use for them.
    fn bind(&self, _schemas: &Schemas, _subject: &str) -> Option<Arc<dyn Codec>> {
        None
    }
}

/// Lets `codec` use `schemas`, for the values of `topic`.
pub fn bind(codec: &mut Arc<dyn Codec>, schemas: &Schemas, topic: &str) {
    if let Some(bound) = codec.bind(schemas, &format!("{topic}-value")) {
        *codec = bound;
    }
}

/// Decodes one record after another into space that it reuses.
#[derive(Clone, Debug)]
pub struct Decoder {
    codec: Arc<dyn Codec>,
    whole: bool,
    decoded: Decoded,
    scratch: Vec<u8>,
}

impl Decoder {
    /// A decoder that makes the fields of `projection` quick to read: `Decoder::new(Arc::new(Json), &projection)`.
    pub fn new(codec: Arc<dyn Codec>, projection: &Projection) -> Self {
        let slots = projection.fields().map(|name| (name.clone(), None)).collect();
        Self {
            codec,
            whole: projection.is_whole(),
            decoded: Decoded { slots, ..Decoded::default() },
            scratch: Vec::new(),
        }
    }

    /// Lets it use `schemas`, for the values of `topic`.
    pub fn bind(&mut self, schemas: &Schemas, topic: &str) {
        bind(&mut self.codec, schemas, topic);
    }

    /// Validates a record's value. A tombstone gives [`Body::Null`], and so does a format's own null.
    pub fn decode<'a>(&'a mut self, bytes: Option<&'a [u8]>) -> Result<Body<'a>, ValueError> {
        let Some(bytes) = bytes else { return Ok(Body::Null) };
        if bytes.len() > MAX_RECORD_BYTES {
            return Err(too_large());
        }
        if self.whole {
            self.decoded.whole = Some(self.codec.to_value(bytes)?);
        } else {
            self.decoded.whole = None;
            self.decoded.slots.iter_mut().for_each(|slot| slot.1 = None);
            self.codec.project(bytes, &mut self.decoded, &mut self.scratch)?;
        }
        Ok(match self.decoded.whole {
            Some(Value::Null) => Body::Null,
            _ => Body::Raw(Raw { bytes, encoding: &*self.codec, decoded: &self.decoded }),
        })
    }
}

/// The bytes of `body` in the format of `codec`, or `None` for a tombstone.
///
/// They are the body's own if it is unchanged, and otherwise written over `buffer`.
pub fn encode<'a>(codec: &dyn Codec, body: &Body<'a>, buffer: &'a mut Vec<u8>) -> Result<Option<&'a [u8]>, ValueError> {
    match body {
        _ if body.is_null() => Ok(None),
        Body::Raw(raw) if codec.keeps(raw.encoding.name(), raw.bytes) => Ok(Some(raw.bytes)),
        _ => {
            buffer.clear();
            codec.write(body, buffer)?;
            if buffer.len() > MAX_RECORD_BYTES { Err(too_large()) } else { Ok(Some(buffer)) }
        }
    }
}
