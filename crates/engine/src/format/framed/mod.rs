//! The formats that have a schema, with the registry's framing: a zero byte, the schema's id and, for Protobuf, the
//! indexes of the message.
//!
//! A schema that is not at hand gives an error that [names](ValueError::needed_schema) it. Nothing here does I/O.

mod read;
#[cfg(test)]
mod tests;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::local::LocalSchema;
use super::{Codec, Coercion, Json, RegistryAccess, Schema, Schemas};
use crate::record::{Body, Decoded, Encoding, FieldSpan, SchemaKind, Value, ValueError};
use read::{ReadStrategy, WriterSchema};
use write::{OutputSchema, shares_ids};

/// The zero byte and the id.
const FRAMING_BYTES: usize = 5;

/// Where a format's schemas come from.
#[derive(Clone, Debug)]
pub enum SchemaOrigin {
    /// With no `kind`, whichever the registry has. `message` picks the one to write.
    Registry {
        kind: Option<SchemaKind>,
        message: Option<String>,
    },
    LocalSchema(Arc<LocalSchema>),
}

/// The codec for `avro` or `protobuf` in a topic.
#[derive(Debug)]
pub struct Framed {
    origin: SchemaOrigin,
    /// The encoding's name. It ends in `@` and the registry's context, unless that is the default one. A record that
    /// has crossed a repartition has nothing else to say which context its id is from.
    name: String,
    access: RegistryAccess,
    coercion: Coercion,
    subject: String,
    /// The schemas that the subject's records were written with, by id.
    writers: BTreeMap<u32, WriterSchema>,
    /// The schemas of the input records that may be written with this codec, from any subject.
    sources: BTreeMap<u32, Arc<Schema>>,
    /// The ids that the registry does not have, whatever their subject.
    unknown_ids: BTreeSet<u32>,
    /// Whether the id of a record that was read means the same where it is written.
    shares_ids: bool,
    target: OutputSchema,
}

impl Framed {
    /// The format as it is with no registry, until it is [bound](Codec::bind).
    pub fn new(origin: SchemaOrigin) -> Self {
        Self::bound(origin, &Schemas::default(), "")
    }

    fn bound(origin: SchemaOrigin, schemas: &Schemas, subject: &str) -> Self {
        // Where two contexts have one id, a record is more likely from the input's than from the output's.
        let (own, others): (Vec<_>, Vec<_>) = schemas.registered().partition(|(under, _)| *under == subject);
        let name = match &origin {
            SchemaOrigin::Registry { kind, .. } => kind.map_or("registry", SchemaKind::name),
            SchemaOrigin::LocalSchema(local) => local.name(),
        };
        let context = own.iter().find_map(|(_, known)| known.context.as_ref());
        Self {
            name: context.map_or_else(|| name.to_owned(), |context| format!("{name}@{context}")),
            unknown_ids: schemas.unknown_ids().collect(),
            subject: subject.to_owned(),
            sources: own.iter().chain(&others).map(|(_, known)| (known.id, known.schema.clone())).collect(),
            shares_ids: shares_ids(schemas, subject),
            access: schemas.access,
            coercion: schemas.coercion,
            writers: schemas.ids(subject).map(|(id, schema)| (id, WriterSchema::new(schema, &origin))).collect(),
            target: OutputSchema::new(&origin, schemas, subject),
            origin,
        }
    }
}

/// The context in the name of an encoding, which is empty for the default one.
#[inline]
fn context_in(name: &str) -> &str {
    name.split_once('@').map_or("", |(_, context)| context)
}

/// The schema id of bytes that may be framed, and what follows it.
#[inline]
fn unframe(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (&[0, id @ ..], rest) = bytes.split_first_chunk::<FRAMING_BYTES>()? else { return None };
    Some((u32::from_be_bytes(id), rest))
}

impl Encoding for Framed {
    fn name(&self) -> &str {
        &self.name
    }

    fn to_value(&self, bytes: &[u8]) -> Result<Value, ValueError> {
        match self.locate(bytes)? {
            ReadStrategy::Direct(payload, bytes) => payload.read(bytes),
            ReadStrategy::Resolved(value) => Ok(value),
        }
    }

    fn field_spans(&self, bytes: &[u8]) -> Option<Vec<FieldSpan>> {
        let ReadStrategy::Direct(payload, bytes) = self.locate(bytes).ok()? else { return None };
        payload.field_spans(bytes)
    }
}

impl Codec for Framed {
    fn project(&self, bytes: &[u8], decoded: &mut Decoded, _: &mut Vec<u8>) -> Result<(), ValueError> {
        match self.locate(bytes)? {
            ReadStrategy::Direct(payload, bytes) => return payload.project(bytes, decoded),
            ReadStrategy::Resolved(value) => decoded.whole = Some(value),
        }
        Ok(())
    }

    fn write(&self, body: &Body<'_>, out: &mut Vec<u8>) -> Result<(), ValueError> {
        self.write_body(body, out)
    }

    fn keeps(&self, encoding: &str, bytes: &[u8]) -> bool {
        self.is_written(encoding, bytes)
    }

    fn bind(&self, schemas: &Schemas, subject: &str) -> Option<Arc<dyn Codec>> {
        Some(match (&self.origin, schemas.access) {
            (SchemaOrigin::Registry { .. }, RegistryAccess::Pretend) => Arc::new(Json),
            (origin, _) => Arc::new(Self::bound(origin.clone(), schemas, subject)),
        })
    }
}
