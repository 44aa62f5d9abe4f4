//! A record's value as it crosses a repartition or waits in a step's state, with the bytes that no step has changed.
//!
//! The stored form is the [`binary`] form of the value. A [`WireKey`] and the original bytes may come before it. Bytes
//! that need no schema stand in for the value, and only its edited fields follow them.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smol_str::SmolStr;

use super::{Bytes, Codec, Decoder, Json, Projection, Text};
use crate::record::binary::{self, ORIGINAL};
use crate::record::{Body, Encoding, Field, Map, Original, Piece, Slot, Value, ValueError, WireKey};

/// A value that a step holds, to emit it later.
#[derive(Clone, Debug, Default)]
pub struct Kept {
    value: Value,
    wire: Option<Arc<Wire>>,
}

#[derive(Debug)]
struct Wire {
    key: Option<Box<WireKey>>,
    original: Option<Original>,
}

impl From<Value> for Kept {
    fn from(value: Value) -> Self {
        Self { value, wire: None }
    }
}

impl Kept {
    #[inline]
    fn new(value: Value, key: Option<Box<WireKey>>, original: Option<Original>) -> Self {
        Self { value, wire: (key.is_some() || original.is_some()).then(|| Arc::new(Wire { key, original })) }
    }

    /// Keeps `body`, and the key that it came with.
    pub fn of(body: &Body<'_>, key: Option<&WireKey>) -> Result<Self, ValueError> {
        let value = body.to_value()?;
        let original = Unchanged::of(body)?
            .map(|kept| Original::new(value.clone(), kept.encoding, &kept.bytes, kept.pieces, kept.edited));
        Ok(Self::new(value, key.cloned().map(Box::new), original))
    }

    /// As [`Kept::of`], for the row of a table. A table may be large, and lookups read only its values, so this keeps
    /// only the bytes that say more than the value and the key's text do.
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
    fn original(&self) -> Option<&Original> {
        self.wire.as_ref()?.original.as_ref()
    }

    /// Roughly what its key and original bytes take.
    pub fn wire_bytes(&self) -> usize {
        self.wire_key().map_or(0, WireKey::memory_bytes) + self.original().map_or(0, Original::memory_bytes)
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

    /// Takes one from the front of `input`.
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
pub struct KeptReader {
    json: Decoder,
    bytes: Vec<u8>,
    is_json: bool,
    /// The key, and unless `is_json` the value.
    kept: Kept,
}

impl KeptReader {
    pub fn new(projection: &Projection) -> Self {
        let json = Decoder::new(Arc::new(Json), projection);
        Self { json, bytes: Vec::new(), is_json: false, kept: Kept::default() }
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
                Kept::new(Value::Null, key, None)
            }
            None => Kept::read(&mut input)?,
        };
        Ok(())
    }

    /// What was loaded last.
    pub fn get(&mut self) -> Result<(Body<'_>, Option<&WireKey>), ValueError> {
        let body = if self.is_json { self.json.decode(Some(&self.bytes))? } else { self.kept.body() };
        Ok((body, self.kept.wire_key()))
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
    pieces: Option<Vec<Piece>>,
    edited: Vec<SmolStr>,
}

/// For each piece, the position of its field in the value, and its length.
type StoredPieces = Option<Vec<(Option<usize>, usize)>>;

impl<'a> Unchanged<'a> {
    fn of(body: &Body<'a>) -> Result<Option<Self>, ValueError> {
        let Some(from) = body.provenance() else { return Ok(None) };
        let (encoding, bytes) = (from.raw.encoding.name(), from.raw.bytes);
        let pieces = from.raw.encoding.pieces(bytes);
        let (bytes, pieces) = match pieces {
            _ if from.edited.is_empty() => (bytes.into(), pieces),
            Some(mut pieces) => {
                let (framing, mut rest) =
                    bytes.split_at(bytes.len() - pieces.iter().map(|piece| piece.length).sum::<usize>());
                let mut left = framing.to_vec();
                pieces.retain(|piece| {
                    let is_kept = piece.field.as_ref().is_none_or(|field| !from.is_edited(field));
                    let own = rest.split_off(..piece.length).unwrap_or_default();
                    left.extend_from_slice(if is_kept { own } else { &[] });
                    is_kept
                });
                (left.into(), Some(pieces))
            }
            None if encoding == Json.name() => {
                // A null holds the place of each field that was set, whose value JSON might not give back.
                let places = present(body, &from.edited)?.into_iter().map(|(name, _)| (name, Some(Value::Null)));
                let (edits, mut json): (Vec<Slot>, _) = (places.collect(), Vec::new());
                Json.write(&Body::Patched { base: body, edits: &edits }, &mut json)?;
                (json.into(), None)
            }
            None => return Ok(None),
        };
        Ok(Some(Self { encoding, bytes, pieces, edited: from.edited }))
    }

    fn write(&self, body: &Body<'_>, out: &mut Vec<u8>) -> Result<(), ValueError> {
        let value = match schemaless(self.encoding) {
            Some(_) if self.edited.is_empty() => Value::Null,
            Some(_) => Value::Map(present(body, &self.edited)?.into()).within_limits()?,
            None => body.to_value()?,
        };
        let (fields, mut last) = (fields_of(&value), 0);
        let mut position = |name: &SmolStr| {
            // Pieces mostly come in the order of the fields.
            last = (last..fields.len()).chain(0..last).find(|at| fields[*at].0 == *name)?;
            Some(last)
        };
        let pieces: StoredPieces = (self.pieces.as_ref()).map(|pieces| {
            pieces.iter().map(|piece| (piece.field.as_ref().and_then(&mut position), piece.length)).collect()
        });
        out.push(ORIGINAL);
        binary::write_bytes(&self.bytes, out);
        binary::put(&(self.encoding, &self.edited, pieces), out);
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

fn read_original(input: &mut &[u8]) -> Option<Original> {
    let bytes = binary::read_bytes(input)?;
    let (encoding, edited, pieces): (&str, Vec<SmolStr>, StoredPieces);
    ((encoding, edited, pieces), *input) = postcard::take_from_bytes(input).ok()?;
    let mut value = binary::read(input).ok()?;
    if let Some(codec) = schemaless(encoding) {
        let (whole, edits) = (codec.to_value(bytes).ok()?, fields_of(&value));
        value = match edits {
            [] => whole,
            _ => Value::Map(Map::from([fields_of(&whole), edits].concat())),
        };
    }
    // The pieces must lie within the bytes.
    pieces.iter().flatten().try_fold(bytes.len(), |left, (_, length)| left.checked_sub(*length))?;
    let name = |at: usize| fields_of(&value).get(at).map(|field| field.0.clone());
    let pieces = pieces
        .map(|pieces| pieces.into_iter().map(|(at, length)| Piece { field: at.and_then(name), length }).collect());
    Some(Original::new(value, encoding, bytes, pieces, edited))
}

/// With no key and no original bytes, this is the form that a [`Value`] has.
impl Serialize for Kept {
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

impl<'de> Deserialize<'de> for Kept {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::read(&mut &*bytes::Bytes::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
