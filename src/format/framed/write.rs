//! Choosing the schema to write with.

use std::sync::Arc;

use super::{FRAMING_BYTES, Framed, Origin, unframe};
use crate::format::local::Payload;
use crate::format::protobuf::{self, MessageId};
use crate::format::{Access, Registered, Schema, Schemas};
use crate::record::{Body, Encoding, Raw, SchemaKind, SchemaRequest, ValueError};

#[derive(Debug)]
pub enum Target {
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

impl Target {
    pub fn new(origin: &Origin, schemas: &Schemas, subject: &str) -> Self {
        let (kind, name) = match origin {
            Origin::Registry { kind, message } => (*kind, message),
            Origin::Local(local) if schemas.access != Access::Full => {
                return Self::Ready { framing: Vec::new(), schema: local.schema.clone(), message: local.message };
            }
            Origin::Local(local) => {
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
            Some(Some(Registered { id, schema, .. })) => match &**schema {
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
            Target::Awaited(request) | Target::Absent(request) => return Err(ValueError::awaiting(request.clone())),
            Target::Ready { framing, schema, message } => (framing, schema, *message),
        };
        let value = body.to_value()?;
        match (Payload::of(schema, message), original(body)) {
            (Payload::Protobuf(file, first), raw) if self.picks_message() => {
                let own = raw.and_then(|raw| self.message_of(raw, file));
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
                file.write(message, &value, self.fit, out)
            }
            (Payload::Avro(schema), Some(raw)) if self.is_written(raw) => {
                out.extend_from_slice(framing);
                schema.rewrite(&value, (&raw.bytes[framing.len()..], |name: &str| is_edited(body, name)), out)
            }
            (payload, _) => {
                out.extend_from_slice(framing);
                payload.write(&value, self.fit, out)
            }
        }
    }

    /// Whether each record may be another message of a Protobuf schema, since the format names none.
    fn picks_message(&self) -> bool {
        matches!(self.origin, Origin::Registry { message: None, .. })
    }

    /// The message of `file` that has the name of the one that `raw` was written as.
    fn message_of(&self, raw: &Raw<'_>, file: &protobuf::Schema) -> Option<MessageId> {
        let (id, rest) = unframe(raw.bytes).filter(|_| raw.encoding.name().starts_with(SchemaKind::Protobuf.name()))?;
        let Schema::Protobuf(theirs) = &**self.sources.get(&id)? else { return None };
        file.named(theirs.full_name(theirs.follow_indexes(rest)?.0))
    }

    /// Whether `raw` is already what this would write.
    #[inline]
    pub(super) fn is_written(&self, raw: &Raw<'_>) -> bool {
        let name = raw.encoding.name();
        match &self.target {
            Target::Awaited(_) => false,
            _ if !self.shares_ids => false,
            Target::Absent(_) => name == self.name(),
            Target::Ready { framing, schema, .. } if framing.is_empty() => {
                let reads_framing = schema.kind() == SchemaKind::Protobuf || self.access == Access::ReadOnly;
                name == self.name() && !(reads_framing && raw.bytes.starts_with(&[0]))
            }
            Target::Ready { framing, schema, .. } => {
                let framing = if self.picks_message() { &framing[..FRAMING_BYTES] } else { framing };
                name.starts_with(schema.kind().name()) && raw.bytes.starts_with(framing)
            }
        }
    }
}

/// The record that `body` is, or that it only adds fields to or takes some from.
fn original<'b, 'a>(body: &'b Body<'a>) -> Option<&'b Raw<'a>> {
    match body {
        Body::Raw(raw) => Some(raw),
        Body::Patched { base, .. } | Body::Joined { base, .. } => original(base),
        _ => None,
    }
}

fn is_edited(body: &Body<'_>, field: &str) -> bool {
    match body {
        Body::Patched { base, edits } => edits.iter().any(|edit| edit.0 == field) || is_edited(base, field),
        Body::Joined { base, name, .. } => *name == field || is_edited(base, field),
        _ => false,
    }
}
