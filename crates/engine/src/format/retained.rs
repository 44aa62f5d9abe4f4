//! A record's value as it is stored in a state or a repartition topic.
//!
//! It keeps the original bytes of whatever no step has changed, so that the value can still be written out byte for
//! byte. The stored form is the [`binary`] form of the value, which may follow a [`WireKey`] and the original bytes. If
//! those bytes can be read without a schema, they replace the value, and only its edited fields are stored as well.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smol_str::SmolStr;

use super::{Bytes, Codec, Decoder, Json, Projection, Text};
use crate::record::binary::{self, ORIGINAL};
use crate::record::{Body, Encoding, Field, FieldSlot, FieldSpan, Map, OriginalRecord, Value, ValueError, WireKey};

/// Longer JSON always keeps its bytes. The binary form of a list of decimals is larger than its JSON, so a long record
/// may fit into the changelog only as bytes.
const MAX_DROPPED_JSON_BYTES: usize = 16 << 10;

/// A value that a step retains in order to emit it later, with its original bytes and those of its key.
#[derive(Clone, Debug, Default)]
pub struct RetainedValue {
    value: Value,
    wire: Option<Arc<Wire>>,
}

#[derive(Debug)]
struct Wire {
    key: Option<Box<WireKey>>,
    original: Option<OriginalRecord>,
}

impl From<Value> for RetainedValue {
    fn from(value: Value) -> Self {
        Self { value, wire: None }
    }
}

impl RetainedValue {
    #[inline]
    fn new(value: Value, key: Option<Box<WireKey>>, original: Option<OriginalRecord>) -> Self {
        Self { value, wire: (key.is_some() || original.is_some()).then(|| Arc::new(Wire { key, original })) }
    }

    /// Copies `body`, and the key that it came with.
    pub fn of(body: &Body<'_>, key: Option<&WireKey>) -> Result<Self, ValueError> {
        let value = body.to_value()?;
        if body.encoded_bytes() <= MAX_DROPPED_JSON_BYTES && is_written_as_read(body, &value) {
            return Ok(Self::new(value, key.cloned().map(Box::new), None));
        }
        let original = Unchanged::of(body)?
            .map(|kept| OriginalRecord::new(value.clone(), kept.encoding, &kept.bytes, kept.field_spans, kept.edited));
        Ok(Self::new(value, key.cloned().map(Box::new), original))
    }

    /// Like [`RetainedValue::of`], for the row of a table. Tables can be large, so this leaves out the original bytes wherever
    /// the value and the key's text say as much.
    pub fn of_row(body: &Body<'_>, key: Option<&WireKey>) -> Result<Self, ValueError> {
        let key = key.filter(|key| !key.follows_from_text());
        match body.provenance() {
            Some(from) if schemaless(from.raw.encoding.name()).is_none() => Self::of(body, key),
            _ => Ok(Self::new(body.to_value()?, key.cloned().map(Box::new), None)),
        }
    }

    /// The same with only the value and the key, which may take half the room.
    pub fn without_original(&self) -> Self {
        Self::new(self.value.clone(), self.wire_key().cloned().map(Box::new), None)
    }

    #[inline]
    pub fn value(&self) -> &Value {
        &self.value
    }

    #[inline]
    pub fn body(&self) -> Body<'_> {
        match self.original() {
            Some(original) => original.body(),
            None if self.value.is_null() => Body::Null,
            None => Body::Owned(&self.value),
        }
    }

    #[inline]
    pub fn wire_key(&self) -> Option<&WireKey> {
        self.wire.as_ref()?.key.as_deref()
    }

    #[inline]
    fn original(&self) -> Option<&OriginalRecord> {
        self.wire.as_ref()?.original.as_ref()
    }

    /// Roughly what its key and original bytes take.
    pub fn wire_bytes(&self) -> usize {
        self.wire_key().map_or(0, WireKey::memory_bytes) + self.original().map_or(0, OriginalRecord::memory_bytes)
    }

    /// Roughly the memory that it holds beside itself.
    pub fn memory_bytes(&self) -> usize {
        self.value.memory_bytes() + self.wire_bytes()
    }

    /// Appends the stored form of `body` and `key`.
    #[inline]
    pub fn write(body: &Body<'_>, key: Option<&WireKey>, out: &mut Vec<u8>) -> Result<(), ValueError> {
        WireKey::write(key, out);
        match Unchanged::of(body)? {
            Some(unchanged) => unchanged.write(body, out),
            None => body.to_value().map(|value| binary::write(&value, out)),
        }
    }

    /// Reads what [`RetainedValue::write`] wrote from the front of `input`.
    #[inline]
    pub fn read(input: &mut &[u8]) -> Result<Self, ValueError> {
        let key = WireKey::read(input).ok_or_else(binary::damaged)?;
        let [ORIGINAL, rest @ ..] = *input else { return Ok(Self::new(binary::read(input)?, key, None)) };
        *input = rest;
        let original = read_original(input).ok_or_else(binary::damaged)?;
        Ok(Self::new(original.value().clone(), key, Some(original)))
    }
}

/// Reads stored values for a step that only passes them on. Unchanged JSON is decoded no further than later steps need.
#[derive(Clone)]
pub struct RetainedValueReader {
    json: Decoder,
    bytes: Vec<u8>,
    is_json: bool,
    /// The key, and unless `is_json` the value.
    kept: RetainedValue,
}

impl RetainedValueReader {
    pub fn new(projection: &Projection) -> Self {
        let json = Decoder::new(Arc::new(Json), projection);
        Self { json, bytes: Vec::new(), is_json: false, kept: RetainedValue::default() }
    }

    /// Copies the stored form in `input`, so that the state which holds it is free to change.
    pub fn load(&mut self, mut input: &[u8]) -> Result<(), ValueError> {
        let mut rest = input;
        let key = WireKey::read(&mut rest).ok_or_else(binary::damaged)?;
        let json = unchanged_json(rest);
        self.is_json = json.is_some();
        self.kept = match json {
            Some(json) => {
                json.clone_into(&mut self.bytes);
                RetainedValue::new(Value::Null, key, None)
            }
            None => RetainedValue::read(&mut input)?,
        };
        Ok(())
    }

    /// What was loaded last.
    pub fn get(&mut self) -> Result<(Body<'_>, Option<&WireKey>), ValueError> {
        let body = if self.is_json { self.json.decode(Some(&self.bytes))? } else { self.kept.body() };
        Ok((body, self.kept.wire_key()))
    }
}

/// Whether `body` is JSON that writing its `value` gives again, as it does for most JSON that programs make. Its bytes
/// then need no room of their own.
fn is_written_as_read(body: &Body<'_>, value: &Value) -> bool {
    let Body::Raw(raw) = body else { return false };
    raw.encoding.name() == Json.name() && {
        let mut written = Vec::with_capacity(raw.bytes.len());
        value.write_json(&mut written).is_ok() && written == raw.bytes
    }
}

/// The bytes in a stored form that has no key, if they are JSON of which no field was edited.
fn unchanged_json(stored: &[u8]) -> Option<&[u8]> {
    let mut rest = stored.strip_prefix(&[ORIGINAL])?;
    let bytes = binary::read_bytes(&mut rest)?;
    let (encoding, edited_fields): (&str, usize) = postcard::from_bytes(rest).ok()?;
    (encoding == Json.name() && edited_fields == 0).then_some(bytes)
}

/// The format called `name`, if its bytes can be read with no schema.
fn schemaless(name: &str) -> Option<&'static dyn Codec> {
    [&Json as &dyn Codec, &Text, &Bytes].into_iter().find(|codec| codec.name() == name)
}

/// What is left of the record that a body was made from.
struct Unchanged<'a> {
    encoding: &'a str,
    bytes: Cow<'a, [u8]>,
    field_spans: Option<Vec<FieldSpan>>,
    edited: Vec<SmolStr>,
}

/// For each span, the position of its field in the value, and its length.
type StoredSpans = Option<Vec<(Option<usize>, usize)>>;

impl<'a> Unchanged<'a> {
    fn of(body: &Body<'a>) -> Result<Option<Self>, ValueError> {
        let Some(from) = body.provenance() else { return Ok(None) };
        let (encoding, bytes) = (from.raw.encoding.name(), from.raw.bytes);
        let field_spans = from.raw.encoding.field_spans(bytes);
        let (bytes, field_spans) = match field_spans {
            _ if from.edited.is_empty() => (bytes.into(), field_spans),
            Some(mut field_spans) => {
                let (framing, mut rest) =
                    bytes.split_at(bytes.len() - field_spans.iter().map(|span| span.length).sum::<usize>());
                let mut left = framing.to_vec();
                field_spans.retain(|span| {
                    let is_kept = span.field.as_ref().is_none_or(|field| !from.is_edited(field));
                    let own = rest.split_off(..span.length).unwrap_or_default();
                    left.extend_from_slice(if is_kept { own } else { &[] });
                    is_kept
                });
                (left.into(), Some(field_spans))
            }
            None if encoding == Json.name() => {
                // Each field that was set gets a null here, to keep its position. Its value is stored separately,
                // because JSON would lose types such as timestamps.
                let places = present(body, &from.edited)?.into_iter().map(|(name, _)| (name, Some(Value::Null)));
                let (edits, mut json): (Vec<FieldSlot>, _) = (places.collect(), Vec::new());
                Json.write(&Body::Patched { base: body, edits: &edits }, &mut json)?;
                (json.into(), None)
            }
            None => return Ok(None),
        };
        Ok(Some(Self { encoding, bytes, field_spans, edited: from.edited }))
    }

    fn write(&self, body: &Body<'_>, out: &mut Vec<u8>) -> Result<(), ValueError> {
        let value = match schemaless(self.encoding) {
            Some(_) if self.edited.is_empty() => Value::Null,
            Some(_) => Value::Map(present(body, &self.edited)?.into()).within_limits()?,
            None => body.to_value()?,
        };
        let (fields, mut last) = (fields_of(&value), 0);
        let mut position = |name: &SmolStr| {
            // Spans mostly come in the order of the fields.
            last = (last..fields.len()).chain(0..last).find(|at| fields[*at].0 == *name)?;
            Some(last)
        };
        let field_spans: StoredSpans = (self.field_spans.as_ref()).map(|field_spans| {
            field_spans.iter().map(|span| (span.field.as_ref().and_then(&mut position), span.length)).collect()
        });
        out.push(ORIGINAL);
        binary::write_bytes(&self.bytes, out);
        binary::put(&(self.encoding, &self.edited, field_spans), out);
        binary::write(&value, out);
        Ok(())
    }
}

/// Those of the fields `names` that `body` has.
fn present(body: &Body<'_>, names: &[SmolStr]) -> Result<Vec<Field>, ValueError> {
    let mut fields = Vec::with_capacity(names.len());
    for name in names {
        fields.extend(body.field(name)?.map(|value| (name.clone(), value.into_owned())));
    }
    Ok(fields)
}

fn fields_of(value: &Value) -> &[Field] {
    if let Value::Map(map) = value { map.fields() } else { &[] }
}

fn read_original(input: &mut &[u8]) -> Option<OriginalRecord> {
    let bytes = binary::read_bytes(input)?;
    let (encoding, edited, field_spans): (&str, Vec<SmolStr>, StoredSpans);
    ((encoding, edited, field_spans), *input) = postcard::take_from_bytes(input).ok()?;
    let mut value = binary::read(input).ok()?;
    if let Some(codec) = schemaless(encoding) {
        let (whole, edits) = (codec.to_value(bytes).ok()?, fields_of(&value));
        value = match edits {
            [] => whole,
            _ => Value::Map(Map::from([fields_of(&whole), edits].concat())),
        };
    }
    // The spans must lie within the bytes.
    field_spans.iter().flatten().try_fold(bytes.len(), |left, (_, length)| left.checked_sub(*length))?;
    let name = |at: usize| fields_of(&value).get(at).map(|field| field.0.clone());
    let field_spans = field_spans.map(|field_spans| {
        field_spans.into_iter().map(|(at, length)| FieldSpan { field: at.and_then(name), length }).collect()
    });
    Some(OriginalRecord::new(value, encoding, bytes, field_spans, edited))
}

/// With no key and no original bytes, this is the form that a [`Value`] has.
impl Serialize for RetainedValue {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut bytes = Vec::new();
        if Self::write(&self.body(), self.wire_key(), &mut bytes).is_err() {
            // Storing cannot fail, and the value alone can always be written.
            bytes.clear();
            WireKey::write(self.wire_key(), &mut bytes);
            binary::write(&self.value, &mut bytes);
        }
        serializer.serialize_bytes(&bytes)
    }
}

impl<'de> Deserialize<'de> for RetainedValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::read(&mut &*bytes::Bytes::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_json_is_stored_in_about_the_room_of_its_bytes() {
        let json = format!(r#"{{"a":[{}0.5]}}"#, "0.5,".repeat(100_000));
        let mut decoder = Decoder::new(Arc::new(Json), &Projection::whole());
        let retained = RetainedValue::of(&decoder.decode(Some(json.as_bytes())).unwrap(), None).unwrap();
        let stored_bytes = |retained: &RetainedValue| postcard::to_stdvec(retained).unwrap().len();
        assert!(stored_bytes(&retained) < json.len() + 100);
        assert!(stored_bytes(&retained.without_original()) > json.len() + 100_000 - 100);
    }
}
