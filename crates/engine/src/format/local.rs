//! A schema from a file, and the format that uses it with no framing.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::protobuf::{self, MessageId};
use super::{Codec, Coercion, Schema, avro};
use crate::record::{Body, Decoded, Encoding, FieldSpan, SchemaFile, SchemaKind, SchemaText, Value, ValueError};

/// The most files in one schema.
pub const MAX_SCHEMA_FILES: usize = 256;

/// A schema and, for Protobuf, one of its messages: all that it takes to read or write the bytes after any framing.
#[derive(Clone, Copy)]
pub(super) enum Payload<'a> {
    Avro(&'a avro::Schema),
    Protobuf(&'a protobuf::Schema, MessageId),
    Json,
}

impl<'a> Payload<'a> {
    /// A Protobuf schema comes with its `message`.
    pub fn of(schema: &'a Schema, message: Option<MessageId>) -> Self {
        match schema {
            Schema::Avro(schema) => Self::Avro(schema),
            Schema::Protobuf(schema) => Self::Protobuf(schema, message.unwrap_or_default()),
            Schema::Json => Self::Json,
        }
    }

    pub fn read(self, bytes: &[u8]) -> Result<Value, ValueError> {
        match self {
            Self::Avro(schema) => schema.read(bytes),
            Self::Protobuf(schema, message) => schema.read(message, bytes),
            Self::Json => super::json::parse_record(bytes),
        }
    }

    #[inline]
    pub fn project(self, bytes: &[u8], decoded: &mut Decoded) -> Result<(), ValueError> {
        match self {
            Self::Avro(schema) => schema.project(bytes, decoded),
            Self::Protobuf(schema, message) => schema.project(message, bytes, decoded),
            Self::Json => self.read(bytes).map(|value| decoded.whole = Some(value)),
        }
    }

    /// See [`Encoding::field_spans`].
    pub fn field_spans(self, bytes: &[u8]) -> Option<Vec<FieldSpan>> {
        match self {
            Self::Avro(schema) => schema.field_spans(bytes),
            Self::Protobuf(schema, message) => schema.field_spans(message, bytes),
            Self::Json => None,
        }
    }

    pub fn write(self, value: &Value, coercion: Coercion, out: &mut Vec<u8>) -> Result<(), ValueError> {
        match self {
            Self::Avro(schema) => schema.write(value, coercion, out),
            Self::Protobuf(schema, message) => schema.write(message, value, coercion, out),
            Self::Json => value.write_json(out),
        }
    }
}

/// A schema from a file. As a codec, it knows nothing of the registry.
#[derive(Clone, Debug)]
pub struct LocalSchema {
    name: String,
    pub(super) text: Arc<SchemaText>,
    pub(super) schema: Arc<Schema>,
    pub(super) message: Option<MessageId>,
}

impl LocalSchema {
    /// Reads the schema in the file `name`. `read` gives the text of that file, and of those that it imports.
    pub fn load(
        kind: SchemaKind,
        name: &str,
        message: Option<&str>,
        read: &mut dyn FnMut(&str) -> Result<String, String>,
    ) -> Result<Self, String> {
        let mut text = SchemaText { kind, files: Vec::new() };
        gather(name, &mut text, &mut Vec::new(), read)?;
        let schema = Schema::parse(&text)?;
        let message = match &schema {
            Schema::Protobuf(schema) => Some(schema.find(message).map_err(|cause| format!("{name}: {cause}"))?),
            _ => None,
        };
        let chosen = if let (Schema::Protobuf(file), Some(id)) = (&schema, message) { file.full_name(id) } else { "" };
        let digest =
            text.files.iter().fold(Sha256::new_with_prefix(chosen), |digest, file| digest.chain_update(&file.text));
        // The name is stored with each retained record, so it has only a part of the digest.
        let name = format!("{} {}", kind.name(), BASE64_STANDARD.encode(&digest.finalize()[..9]));
        Ok(Self { name, text: Arc::new(text), schema: Arc::new(schema), message })
    }

    pub(super) fn payload(&self) -> Payload<'_> {
        Payload::of(&self.schema, self.message)
    }
}

/// Adds the file `name` to `text`, after its imports. `open` has the files that are being gathered.
fn gather(
    name: &str,
    text: &mut SchemaText,
    open: &mut Vec<String>,
    read: &mut dyn FnMut(&str) -> Result<String, String>,
) -> Result<(), String> {
    if text.files.iter().any(|file| file.name == name) {
        return Ok(());
    }
    if open.iter().any(|importer| importer == name) {
        return Err(format!("{name} imports itself: {} -> {name}", open.join(" -> ")));
    }
    if text.files.len() + open.len() >= MAX_SCHEMA_FILES {
        return Err(format!("the schema has more than the limit of {MAX_SCHEMA_FILES} files"));
    }
    let own = read(name)?;
    // Not every registry takes comments.
    let own = if text.kind == SchemaKind::Avro { avro::without_comments(name, &own)? } else { own };
    let references = if text.kind == SchemaKind::Protobuf { protobuf::imports_of(name, &own)? } else { Vec::new() };
    open.push(name.to_owned());
    references.iter().try_for_each(|import| gather(import, text, open, read))?;
    open.pop();
    text.files.push(SchemaFile { name: name.to_owned(), text: own, references });
    Ok(())
}

impl Encoding for LocalSchema {
    fn name(&self) -> &str {
        &self.name
    }

    fn to_value(&self, bytes: &[u8]) -> Result<Value, ValueError> {
        self.payload().read(bytes)
    }

    fn field_spans(&self, bytes: &[u8]) -> Option<Vec<FieldSpan>> {
        self.payload().field_spans(bytes)
    }
}

impl Codec for LocalSchema {
    fn project(&self, bytes: &[u8], decoded: &mut Decoded, _: &mut Vec<u8>) -> Result<(), ValueError> {
        self.payload().project(bytes, decoded)
    }

    fn write(&self, body: &Body<'_>, out: &mut Vec<u8>) -> Result<(), ValueError> {
        self.payload().write(&body.to_value()?, Coercion::Strict, out)
    }
}
