//! Finding the schema to read a record with.

use std::sync::Arc;

use super::{Framed, SchemaOrigin, unframe};
use crate::format::local::{LocalSchema, Payload};
use crate::format::protobuf::{self, MessageId};
use crate::format::{RegistryAccess, Schema};
use crate::record::{SchemaRequest, Value, ValueError};

/// No registry has this many schemas, so bytes that claim such an id are more likely not framed at all.
const MAX_LIKELY_ID: u32 = 1 << 24;

/// What is known about the schema that a record's id names: its writer schema, in Avro's terms.
#[derive(Debug)]
pub enum WriterSchema {
    /// The registry does not have it.
    Unknown,
    /// It reads as the local schema does.
    LocalSchema,
    Other(Arc<Schema>),
}

impl WriterSchema {
    pub fn new(schema: Option<&Arc<Schema>>, origin: &SchemaOrigin) -> Self {
        let Some(schema) = schema else { return Self::Unknown };
        match (&**schema, origin) {
            (Schema::Avro(theirs), SchemaOrigin::LocalSchema(local)) if matches!(&*local.schema, Schema::Avro(ours) if ours == theirs) => {
                Self::LocalSchema
            }
            _ => Self::Other(schema.clone()),
        }
    }
}

/// How to read one record.
pub enum ReadStrategy<'a> {
    /// These bytes are read with this schema.
    Direct(Payload<'a>, &'a [u8]),
    /// It was written with another schema than the local one, and has been brought into that one's shape.
    Resolved(Value),
}

impl Framed {
    #[inline]
    pub(super) fn locate<'a>(&'a self, bytes: &'a [u8]) -> Result<ReadStrategy<'a>, ValueError> {
        let kind = match &self.origin {
            SchemaOrigin::LocalSchema(local) => return self.locate_local(local, bytes),
            SchemaOrigin::Registry { kind, .. } => *kind,
        };
        let (id, rest) = unframe(bytes).ok_or_else(|| not_framed(bytes))?;
        let WriterSchema::Other(schema) = self.writer(id)? else { return Err(unknown(id)) };
        match &**schema {
            schema if kind.is_some_and(|kind| kind != schema.kind()) => Err(other_kind(id, schema)),
            Schema::Protobuf(schema) => {
                let (message, rest) = schema.follow_indexes(rest).ok_or_else(|| no_message(id))?;
                Ok(ReadStrategy::Direct(Payload::Protobuf(schema, message), rest))
            }
            schema => Ok(ReadStrategy::Direct(Payload::of(schema, None), rest)),
        }
    }

    fn locate_local<'a>(&'a self, local: &'a LocalSchema, bytes: &'a [u8]) -> Result<ReadStrategy<'a>, ValueError> {
        let (payload, Some((id, rest))) = (local.payload(), unframe(bytes)) else {
            return Ok(ReadStrategy::Direct(local.payload(), bytes));
        };
        let ours = match payload {
            Payload::Avro(ours) => ours,
            // No message starts with a zero.
            Payload::Protobuf(file, message) => {
                return Ok(ReadStrategy::Direct(payload, self.after_indexes(file, message, id, rest)?));
            }
            Payload::Json => return Ok(ReadStrategy::Direct(payload, rest)),
        };
        // Avro with no framing may well start with a zero.
        let has_registry = self.has_registry();
        if (!has_registry || id >= MAX_LIKELY_ID) && ours.accepts(bytes) {
            return Ok(ReadStrategy::Direct(payload, bytes));
        }
        if !has_registry {
            let hint = "if it has the Schema Registry's framing, set --schema-registry";
            return ours
                .read(bytes)
                .map(ReadStrategy::Resolved)
                .map_err(|error| ValueError::new(format!("{error}; {hint}")));
        }

        // Try the record as framed. If that fails, it may still be valid without framing.
        let framed = match self.writer(id)? {
            WriterSchema::LocalSchema if ours.accepts(rest) => return Ok(ReadStrategy::Direct(payload, rest)),
            WriterSchema::LocalSchema => ours.read(rest),
            WriterSchema::Unknown => Err(unknown(id)),
            WriterSchema::Other(schema) => match &**schema {
                Schema::Avro(theirs) => match theirs.check(rest) {
                    Ok(()) => {
                        let resolved = ours.resolve(theirs, rest).map_err(|error| error.within(&unreadable(id)))?;
                        return ours.read(&resolved).map(ReadStrategy::Resolved);
                    }
                    Err(damage) => Err(damage),
                },
                other => Err(other_kind(id, other)),
            },
        };
        if ours.accepts(bytes) { Ok(ReadStrategy::Direct(payload, bytes)) } else { framed.map(ReadStrategy::Resolved) }
    }

    /// What follows the indexes at the start of `bytes`, if they name `message`. Another type could well be read as it.
    fn after_indexes<'a>(
        &self,
        file: &protobuf::Schema,
        message: MessageId,
        id: u32,
        bytes: &'a [u8],
    ) -> Result<&'a [u8], ValueError> {
        let ours = file.short_name(message);
        if !self.has_registry() {
            let found = file.follow_indexes(bytes).filter(|(found, _)| *found == message);
            return found.map(|(_, rest)| rest).ok_or_else(|| other_indexes(ours));
        }
        let WriterSchema::Other(schema) = self.writer(id)? else { return Err(unknown(id)) };
        let Schema::Protobuf(theirs) = &**schema else { return Err(other_kind(id, schema)) };
        let (found, rest) = theirs.follow_indexes(bytes).ok_or_else(|| no_message(id))?;
        match theirs.short_name(found) {
            name if name == ours => Ok(rest),
            name => Err(ValueError::new(format!("the record is a `{name}` of schema {id}, not a `{ours}`"))),
        }
    }

    fn has_registry(&self) -> bool {
        matches!(self.access, RegistryAccess::Full | RegistryAccess::ReadOnly)
    }

    #[inline]
    fn writer(&self, id: u32) -> Result<&WriterSchema, ValueError> {
        self.writers.get(&id).ok_or_else(|| self.needs_schema(id))
    }

    #[cold]
    fn needs_schema(&self, id: u32) -> ValueError {
        ValueError::needs_schema(SchemaRequest::Id { id, subject: self.subject.clone() })
    }
}

#[cold]
fn unreadable(id: u32) -> String {
    format!("the record has schema {id}, which the local schema cannot read")
}

#[cold]
fn other_indexes(message: &str) -> ValueError {
    ValueError::new(format!(
        "the record's message indexes do not name `{message}` in the local schema; if its writer's file has the messages \
         in another order, set --schema-registry"
    ))
}

#[cold]
fn not_framed(bytes: &[u8]) -> ValueError {
    let hint = match bytes.trim_ascii_start() {
        [b'{' | b'[', ..] => "it looks like JSON",
        _ => "for data without it, name a `schema` file in the format",
    };
    ValueError::new(format!("the record lacks the Schema Registry's framing, a zero byte and a schema id; {hint}"))
}

#[cold]
fn unknown(id: u32) -> ValueError {
    ValueError::new(format!("the record names schema {id}, which the Schema Registry does not have"))
}

#[cold]
fn other_kind(id: u32, schema: &Schema) -> ValueError {
    ValueError::new(format!("the record has schema {id}, which is for the format `{}`", schema.kind().name()))
}

#[cold]
fn no_message(id: u32) -> ValueError {
    ValueError::new(format!("the record's message indexes name no message of schema {id}"))
}
