//! Makes the codecs for the formats that a definition names, and loads their schema files.

use std::path::Path;
use std::sync::Arc;

use super::planner::Planner;
use super::{Result, files};
use crate::definition::{self, Format, Located};
use crate::format::{self, Codec, Csv, Framed, KeyFormat, LocalSchema, SchemaOrigin, Schemas};
use crate::record::SchemaKind;

/// Gives the text of a schema file, or a message that names it.
pub type ReadFile<'a> = &'a mut dyn FnMut(&Path) -> std::result::Result<String, String>;

/// How the keys and the values of a topic are encoded.
#[derive(Clone, Debug)]
pub struct TopicEncoding {
    pub key: KeyFormat,
    pub value: Arc<dyn Codec>,
}

impl TopicEncoding {
    /// A copy that takes the registry's schemas from `schemas`, for the records of `topic`.
    pub fn bound(&self, schemas: &Schemas, topic: &str) -> Self {
        let mut bound = self.clone();
        bound.key.bind(schemas, topic);
        format::bind(&mut bound.value, schemas, topic);
        bound
    }
}

impl Planner<'_> {
    /// `has_topic` is false for generators and files. Their records are never in a topic, so they use no registry.
    pub fn encoding(
        &self,
        key: &Located<definition::KeyFormat>,
        value: &Located<Format>,
        has_topic: bool,
    ) -> Result<TopicEncoding> {
        let read = &mut |path: &Path| files::text_of(path, files::content(self.definition, path)?);
        Ok(TopicEncoding {
            key: key_codec(key, has_topic, read).map_err(|message| self.error(&key.at, message))?,
            value: codec(value, has_topic, read).map_err(|message| self.error(&value.at, message))?,
        })
    }
}

/// The codec for a `key_format`. The other arguments are as for [`codec`].
pub fn key_codec(
    format: &definition::KeyFormat,
    has_topic: bool,
    read: ReadFile<'_>,
) -> std::result::Result<KeyFormat, String> {
    Ok(match format {
        definition::KeyFormat::Text | definition::KeyFormat::Bytes => KeyFormat::Plain,
        definition::KeyFormat::Long => KeyFormat::Long,
        definition::KeyFormat::Int => KeyFormat::Int,
        definition::KeyFormat::Encoded(format) => KeyFormat::Encoded(codec(format, has_topic, read)?),
    })
}

/// The codec for a `format`. With `has_topic`, Avro and Protobuf use the Schema Registry's framing.
pub fn codec(format: &Format, has_topic: bool, read: ReadFile<'_>) -> std::result::Result<Arc<dyn Codec>, String> {
    let (kind, path, message) = match format {
        Format::Json => return Ok(Arc::new(format::Json)),
        Format::Text => return Ok(Arc::new(format::Text)),
        Format::Bytes => return Ok(Arc::new(format::Bytes)),
        Format::Csv { columns, delimiter } => return Ok(Arc::new(Csv::new(columns, *delimiter))),
        Format::Avro { schema } => (SchemaKind::Avro, schema, None),
        Format::Protobuf { schema, message } => (SchemaKind::Protobuf, schema, message.clone()),
    };
    format::require(kind)?;
    let local = path.as_ref().map(|path| load(kind, path, message.as_deref(), read)).transpose()?;
    Ok(match (local, has_topic) {
        (Some(local), true) => Arc::new(Framed::new(SchemaOrigin::LocalSchema(Arc::new(local)))),
        (Some(local), false) => Arc::new(local),
        (None, true) => Arc::new(Framed::new(SchemaOrigin::Registry { kind: Some(kind), message })),
        // With neither a schema file nor a registry there is no schema, so the records are held as JSON.
        (None, false) => Arc::new(format::Json),
    })
}

/// Loads a schema file. Its imports are looked for beside it, and then in each folder above it that `path` names.
fn load(
    kind: SchemaKind,
    path: &Path,
    message: Option<&str>,
    read: ReadFile<'_>,
) -> std::result::Result<LocalSchema, String> {
    let own = path.file_name().unwrap_or_default().to_string_lossy();
    let mut find = |name: &str| {
        let mut attempts = path.ancestors().skip(1).map(|folder| read(&folder.join(name)));
        match attempts.next().unwrap_or_else(|| Err(format!("{} is not a file", path.display()))) {
            Err(nearest) if name != own => attempts.find(|text| text.is_ok()).unwrap_or(Err(nearest)),
            found => found,
        }
    };
    LocalSchema::load(kind, &own, message, &mut find)
}
