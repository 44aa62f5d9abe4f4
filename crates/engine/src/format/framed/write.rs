//! Choosing the schema to write with.

use std::sync::Arc;

use super::{FRAMING_BYTES, Framed, SchemaOrigin, context_in, unframe};
use crate::format::local::Payload;
use crate::format::protobuf::{self, MessageId};
use crate::format::{RegisteredSchema, RegistryAccess, Schema, Schemas};
use crate::record::{Body, Encoding, Provenance, Raw, SchemaKind, SchemaRequest, ValueError};

/// The schema that an output is written with, or the request that must be answered first.
#[derive(Debug)]
pub enum OutputSchema {
    /// `framing` is empty where there is no registry to give an id.
    Ready {
        framing: Vec<u8>,
        schema: Arc<Schema>,
        message: Option<MessageId>,
    },
    Awaited(SchemaRequest),
    /// The subject has no schema. Unchanged records keep their own, and any other has to wait for this.
    Absent(SchemaRequest),
}

impl OutputSchema {
    pub fn new(origin: &SchemaOrigin, schemas: &Schemas, subject: &str) -> Self {
        let (kind, name) = match origin {
            SchemaOrigin::Registry { kind, message } => (*kind, message),
            SchemaOrigin::LocalSchema(local) if schemas.access != RegistryAccess::Full => {
                return Self::Ready { framing: Vec::new(), schema: local.schema.clone(), message: local.message };
            }
            SchemaOrigin::LocalSchema(local) => {
                let request = SchemaRequest::Register { subject: subject.into(), schema: local.text.clone() };
                return match schemas.about_subject(&request) {
                    Some(Some(registered)) => Self::framed(registered.id, &local.schema, local.message),
                    _ => Self::Awaited(request),
                };
            }
        };
        let [required, optional] = [false, true].map(|may_be_absent| SchemaRequest::Latest {
            subject: subject.into(),
            kind,
            message: name.clone(),
            may_be_absent,
        });
        match schemas.about_subject(&required).or(schemas.about_subject(&optional)) {
            None => Self::Awaited(optional),
            Some(None) => Self::Absent(required),
            Some(Some(RegisteredSchema { id, schema, .. })) => match &**schema {
                Schema::Protobuf(file) => match file.find(name.as_deref()) {
                    Ok(message) => Self::framed(*id, schema, Some(message)),
                    Err(_) => Self::Awaited(required),
                },
                _ => Self::framed(*id, schema, None),
            },
        }
    }

    fn framed(id: u32, schema: &Arc<Schema>, message: Option<MessageId>) -> Self {
        let mut framing = [&[0][..], &id.to_be_bytes()].concat();
        if let (Schema::Protobuf(file), Some(message)) = (&**schema, message) {
            file.write_indexes(message, &mut framing);
        }
        Self::Ready { framing, schema: schema.clone(), message }
    }
}

/// Whether all of `schemas` are in the context of `subject`. One that has no schema yet is in the default context.
pub fn shares_ids(schemas: &Schemas, subject: &str) -> bool {
    let own = schemas.registered().find(|(under, _)| *under == subject).and_then(|(_, own)| own.context.as_ref());
    schemas.registered().all(|(_, other)| other.context.as_ref() == own)
}

impl Framed {
    pub(super) fn write_body(&self, body: &Body<'_>, out: &mut Vec<u8>) -> Result<(), ValueError> {
        let (framing, schema, message) = match &self.target {
            OutputSchema::Awaited(request) | OutputSchema::Absent(request) => {
                return Err(ValueError::needs_schema(request.clone()));
            }
            OutputSchema::Ready { framing, schema, message } => (framing, schema, *message),
        };
        let value = body.to_value()?;
        let from = body.provenance();
        let is_written = |from: &Provenance<'_>| self.is_written(from.raw.encoding.name(), from.raw.bytes);
        match (Payload::of(schema, message), &from) {
            (Payload::Protobuf(file, first), from) if self.picks_message() => {
                let own = from.as_ref().map_or(Ok(None), |from| self.message_of(&from.raw, file))?;
                if let Some(other) = own.is_none().then(|| file.lookalike(first, &value)).flatten() {
                    let (other, first) = (file.short_name(other), file.short_name(first));
                    return Err(ValueError::new(format!(
                        "the value has the fields of `{other}`, but would be written as `{first}`, the schema's first \
                         message; choose one with `{{protobuf: {{message: NAME}}}}`"
                    )));
                }
                let message = own.unwrap_or(first);
                out.extend_from_slice(&framing[..FRAMING_BYTES]);
                file.write_indexes(message, out);
                match from.as_ref().filter(|from| own.is_some() && is_written(from)) {
                    Some(from) => file.rewrite(message, &value, from, out),
                    None => file.write(message, &value, self.coercion, out),
                }
            }
            // A record that was read with this same local schema has the right field numbers, whatever its id.
            (Payload::Protobuf(file, message), Some(from))
                if is_written(from)
                    || matches!(self.origin, SchemaOrigin::LocalSchema(_))
                        && from.raw.encoding.name() == self.name() =>
            {
                out.extend_from_slice(framing);
                file.rewrite(message, &value, from, out)
            }
            (Payload::Avro(schema), Some(from)) if is_written(from) => {
                out.extend_from_slice(framing);
                schema.rewrite(&value, &from.raw.bytes[framing.len()..], from, out)
            }
            (payload, _) => {
                out.extend_from_slice(framing);
                payload.write(&value, self.coercion, out)
            }
        }
    }

    /// Whether each record may be another message of a Protobuf schema, since the format names none.
    fn picks_message(&self) -> bool {
        matches!(self.origin, SchemaOrigin::Registry { message: None, .. })
    }

    /// The message of `file` that has the name of the one that `raw` was written as.
    fn message_of(&self, raw: &Raw<'_>, file: &protobuf::Schema) -> Result<Option<MessageId>, ValueError> {
        let name = raw.encoding.name();
        let framed = unframe(raw.bytes).filter(|_| name.starts_with(SchemaKind::Protobuf.name()));
        let Some((id, rest)) = framed else { return Ok(None) };
        match self.sources.get(&id).map(|schema| &**schema) {
            Some(Schema::Protobuf(theirs)) => {
                Ok(theirs.follow_indexes(rest).and_then(|(message, _)| file.named(theirs.full_name(message))))
            }
            // After a repartition, this task has yet to fetch the schema.
            None if !self.unknown_ids.contains(&id) => {
                Err(ValueError::needs_schema(SchemaRequest::Id { id, subject: context_in(name).into() }))
            }
            _ => Ok(None),
        }
    }

    /// Whether `bytes`, in the encoding called `name`, are already what this would write.
    #[inline]
    pub(super) fn is_written(&self, name: &str, bytes: &[u8]) -> bool {
        match &self.target {
            OutputSchema::Awaited(_) => false,
            _ if !self.shares_ids => false,
            OutputSchema::Absent(_) => name == self.name(),
            OutputSchema::Ready { framing, schema, .. } if framing.is_empty() => {
                let reads_framing = schema.kind() == SchemaKind::Protobuf || self.access == RegistryAccess::ReadOnly;
                name == self.name() && !(reads_framing && bytes.starts_with(&[0]))
            }
            OutputSchema::Ready { framing, schema, .. } => {
                let framing = if self.picks_message() { &framing[..FRAMING_BYTES] } else { framing };
                name.starts_with(schema.kind().name())
                    && bytes.starts_with(framing)
                    && context_in(name) == context_in(&self.name)
            }
        }
    }
}
