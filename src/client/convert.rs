//! Between a topic's own formats and the JSON and text that people read and write.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::{InputRecord, OutputRecord};
use anabranch_engine::definition::{Format, KeyFormat as DeclaredKey};
use anabranch_engine::format::{
    self, Codec, Coercion, Framed, KeyFormat, Notation, RegistryAccess, SchemaOrigin, Schemas,
};
use anabranch_engine::input::{Content, Reader, encode_key, encode_value};
use anabranch_engine::plan::{TopicEncoding, codec, key_codec, text_of};
use anabranch_engine::record::{SchemaRequest, ValueError};
use anabranch_runtime::registry::{self, RegistryError, SchemaRegistry};
use anabranch_types::Millis;

/// The formats of a topic. One that is not given is found through the registry, if there is one.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TopicFormats {
    /// What a topology would have as `key_format`, or a schema's file: `key.avsc`, `key.proto:Message`.
    pub key: Option<String>,
    /// The same for its `format`.
    pub value: Option<String>,
    /// Where schemas are fetched and registered.
    pub registry: Option<SchemaRegistry>,
}

/// Why a record was not converted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConvertError {
    /// The format that was named cannot be used.
    #[error("{0}")]
    Format(String),
    /// This record does not fit the format. Others may.
    #[error("{0}")]
    Record(String),
    /// A schema could not be fetched.
    #[error(transparent)]
    Registry(#[from] RegistryError),
}

/// Converts the records of one topic. A call blocks while it fetches a schema, which it does once for each.
///
/// ```
/// use anabranch::InputRecord;
/// use anabranch::client::{Converter, TopicFormats};
///
/// let mut formats = TopicFormats::default();
/// (formats.key, formats.value) = (Some("int".into()), Some("{csv: {columns: [id, city]}}".into()));
/// let value = br#"{"id": 7, "city": "Lyon"}"#.to_vec();
/// let mut record = InputRecord { key: Some(b"7".to_vec()), value: Some(value), ..InputRecord::default() };
/// Converter::new("cities", &formats)?.encode(&mut record)?;
/// assert_eq!((record.key, record.value), (Some(vec![0, 0, 0, 7]), Some(b"7,Lyon".to_vec())));
/// # Ok::<(), anabranch::client::ConvertError>(())
/// ```
pub struct Converter {
    topic: String,
    /// The topic's formats, bound to the current `schemas`.
    encoding: TopicEncoding,
    schemas: Schemas,
    registry: Option<SchemaRegistry>,
    /// No format was named, so what the registry has no schema for is left as it is.
    finds_key: bool,
    finds_value: bool,
    content: Content,
    began: Instant,
}

impl Converter {
    /// Reads the schema files that `formats` names.
    pub fn new(topic: &str, formats: &TopicFormats) -> Result<Self, ConvertError> {
        let found = || Arc::new(Framed::new(SchemaOrigin::Registry { kind: None, message: None })) as Arc<dyn Codec>;
        let (key, value) = match &formats.registry {
            Some(_) => (KeyFormat::Encoded(found()), found()),
            None => (KeyFormat::Plain, Arc::new(format::Bytes) as _),
        };
        let named_key = |text: &String| {
            let declared =
                schema_file(text).map_or_else(|| DeclaredKey::parse(text), |file| Ok(DeclaredKey::Encoded(file)));
            key_codec(&declared?, true, &mut read_schema)
        };
        let named_value =
            |text: &String| codec(&schema_file(text).map_or_else(|| Format::parse(text), Ok)?, true, &mut read_schema);
        let invalid = |what| move |cause| ConvertError::Format(format!("invalid {what} format: {cause}"));
        let encoding = TopicEncoding {
            key: formats.key.as_ref().map_or(Ok(key), named_key).map_err(invalid("key"))?,
            value: formats.value.as_ref().map_or(Ok(value), named_value).map_err(invalid("value"))?,
        };
        let access = if formats.registry.is_some() { RegistryAccess::Full } else { RegistryAccess::None };
        let finds = |named: &Option<String>| named.is_none() && formats.registry.is_some();
        let converter = Self::of(topic, &encoding, access, formats.registry.clone());
        Ok(Self { finds_key: finds(&formats.key), finds_value: finds(&formats.value), ..converter })
    }

    pub(crate) fn of(
        topic: &str,
        encoding: &TopicEncoding,
        access: RegistryAccess,
        registry: Option<SchemaRegistry>,
    ) -> Self {
        let mut schemas = Schemas::new(access);
        schemas.coercion = Coercion::Loose(Notation::Usual);
        let encoding = encoding.bound(&schemas, topic);
        let (topic, content, began) = (topic.to_owned(), Content::Records, Instant::now());
        Self { topic, encoding, schemas, registry, finds_key: false, finds_value: false, content, began }
    }

    /// Says what the values to [`encode`](Self::encode) are. The default is [`Content::Records`].
    #[must_use]
    pub fn taking(self, content: Content) -> Self {
        self.taking_in(content, Notation::Usual)
    }

    /// Like [`taking`](Self::taking), for the records of `reader`, which also tells how their numbers are written.
    pub fn taking_from(mut self, reader: &mut Reader) -> Result<Self, ConvertError> {
        let has_types = self.converts_values() && !self.encoding.value.name().starts_with("csv");
        if reader.content() == Content::Cells && has_types && (!self.finds_value || self.has_subject("value")?) {
            reader.leave_numbers_to_schema();
        }
        Ok(self.taking_in(reader.content(), reader.notation()))
    }

    fn taking_in(mut self, content: Content, notation: Notation) -> Self {
        self.schemas.coercion =
            if content == Content::Cells { Coercion::Cells(notation) } else { Coercion::Loose(notation) };
        Self { encoding: self.encoding.bound(&self.schemas, &self.topic), content, ..self }
    }

    /// Turns a key that is text, and a value that is JSON or text, into the topic's formats. Of
    /// [`Content::Records`], what is in those formats already stays. Text is taken for a number or a boolean where the
    /// schema has one.
    pub fn encode(&mut self, record: &mut InputRecord) -> Result<(), ConvertError> {
        let (content, coercion) = (self.content, self.schemas.coercion);
        if let Some(key) = &mut record.key
            && self.converts_keys()?
            && let Some(wire) = self.attempt(|encoding| encode_key(&encoding.key, key, content, coercion))?
        {
            *key = wire;
        }
        if let Some(value) = &record.value
            && self.converts_values()
            && (!self.finds_value || self.has_subject("value")?)
        {
            record.value = self.attempt(|encoding| encode_value(&*encoding.value, value, content))?;
        }
        Ok(())
    }

    /// Turns the key into text and the value into JSON. One that gives a [`ConvertError::Record`] stays as it is.
    pub fn decode(&mut self, record: &mut OutputRecord) -> Result<(), ConvertError> {
        let mut outcome = Ok(());
        if let Some(key) = record.key.as_deref()
            && (!self.finds_key || key.starts_with(&[0]))
            && self.converts_keys()?
        {
            let text = self.attempt(|encoding| Ok(encoding.key.decode(Some(key), &mut Vec::new())?.map(Vec::from)));
            outcome = text.map(|text| record.key = text);
        }
        if let Some(value) = &mut record.value
            && self.encoding.value.has_structure()
            && (self.converts_values() && !self.finds_value || value.starts_with(&[0]))
        {
            *value = self.attempt(|encoding| {
                let mut json = Vec::new();
                encoding.value.to_value(value)?.to_printable().write_json(&mut json).map(|()| json)
            })?;
        }
        outcome
    }

    fn converts_values(&self) -> bool {
        self.encoding.value.has_structure() && self.encoding.value.name() != "json"
    }

    /// A `long` starts with a zero too, so a key is taken to be framed only if its topic has a subject for keys.
    fn converts_keys(&mut self) -> Result<bool, ConvertError> {
        Ok(!matches!(self.encoding.key, KeyFormat::Plain) && (!self.finds_key || self.has_subject("key")?))
    }

    fn has_subject(&mut self, part: &str) -> Result<bool, ConvertError> {
        let subject = format!("{}-{part}", self.topic);
        let request = SchemaRequest::Latest { subject, kind: None, message: None, may_be_absent: true };
        if self.schemas.about_subject(&request).is_none() {
            self.fetch(&request)?;
        }
        Ok(matches!(self.schemas.about_subject(&request), Some(Some(_))))
    }

    /// Runs `convert`. Whenever it needs a schema, this fetches the schema and runs it again.
    fn attempt<T>(&mut self, convert: impl Fn(&TopicEncoding) -> Result<T, ValueError>) -> Result<T, ConvertError> {
        self.expire();
        let outcome = loop {
            match convert(&self.encoding) {
                Err(ref error) if let Some(request) = error.needed_schema() => self.fetch(request)?,
                outcome => break outcome,
            }
        };
        outcome.map_err(|error| {
            // If an id has just turned out to be unknown, this starts the time for which that is remembered.
            self.expire();
            ConvertError::Record(error.to_string())
        })
    }

    fn fetch(&mut self, request: &SchemaRequest) -> Result<(), RegistryError> {
        self.schemas.trim();
        self.schemas.learn(request.clone(), registry::fetch(self.registry.as_ref(), request)?);
        self.encoding = self.encoding.bound(&self.schemas, &self.topic);
        Ok(())
    }

    fn expire(&mut self) {
        if self.schemas.expire(self.began.elapsed().as_millis() as Millis) {
            self.encoding = self.encoding.bound(&self.schemas, &self.topic);
        }
    }
}

/// The format that a schema's file stands for.
fn schema_file(text: &str) -> Option<Format> {
    let lowercase = text.to_ascii_lowercase();
    match lowercase.rfind(".proto:").filter(|_| !text.starts_with('{')) {
        Some(extension) => {
            let (file, message) = text.split_at(extension + ".proto".len());
            Some(Format::Protobuf { schema: Some(file.into()), message: Some(message[1..].into()) })
        }
        None if lowercase.ends_with(".proto") => Some(Format::Protobuf { schema: Some(text.into()), message: None }),
        None => [".avsc", ".json"]
            .iter()
            .any(|end| lowercase.ends_with(end))
            .then(|| Format::Avro { schema: Some(text.into()) }),
    }
}

fn read_schema(path: &Path) -> Result<String, String> {
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    text_of(path, &bytes)
}
