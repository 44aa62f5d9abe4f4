//! A record's value on its way through the steps, borrowed and decoded no further than they need.

use std::borrow::Cow;
use std::fmt;

use smol_str::SmolStr;

use super::collection::find_named;
use super::{Field, FieldSpan, OriginalRecord, Value, ValueError};

/// A top-level field and its value, or `None` where the record does not have it.
pub type FieldSlot = (SmolStr, Option<Value>);

/// What a [`Raw`] body needs from the format that it came in.
pub trait Encoding: fmt::Debug + Send + Sync {
    /// Equal for two encodings only if the bytes of one may be passed on as the other.
    fn name(&self) -> &str;

    /// Decodes all of `bytes`.
    fn to_value(&self, bytes: &[u8]) -> Result<Value, ValueError>;

    /// Says which field each run of `bytes` belongs to, after any framing. `None` if the format is not a plain
    /// concatenation of its fields.
    fn field_spans(&self, _bytes: &[u8]) -> Option<Vec<FieldSpan>> {
        None
    }
}

/// Bytes that are known to be valid, with the parts of them that have been decoded. A `Decoder` makes these.
#[derive(Clone, Copy, Debug)]
pub struct Raw<'a> {
    pub bytes: &'a [u8],
    pub encoding: &'a dyn Encoding,
    pub decoded: &'a Decoded,
}

/// What was decoded from a record. It is reused from one record to the next.
#[derive(Clone, Debug, Default)]
pub struct Decoded {
    /// All of the value. When this is `None`, the value is an object and `slots` is filled in.
    pub whole: Option<Value>,
    /// The fields that were asked for.
    pub slots: Vec<FieldSlot>,
    /// For each field of the previous record, the text before its value. Only the JSON scanner uses these.
    pub predictions: Vec<PredictedPrefix>,
}

/// The text between two values of an object, such as `,"price":`. The records of a topic tend to repeat it, and one
/// comparison then stands in for reading a name.
#[derive(Clone, Copy, Debug)]
pub struct PredictedPrefix {
    /// The text, little-endian, under a `mask` of its `length`. Text of more than 16 bytes matches nothing.
    pub bytes: u128,
    pub mask: u128,
    pub length: usize,
    /// Where the value goes in [`Decoded::slots`], or beyond them if it is not wanted.
    pub slot: usize,
}

/// A record's value.
#[derive(Clone, Copy, Debug, Default)]
pub enum Body<'a> {
    /// A tombstone; on rows, a delete.
    #[default]
    Null,
    /// As it was read.
    Raw(Raw<'a>),
    /// An object with fields replaced, added or removed, each named once. A [`Patch`](super::Patch) makes these.
    Patched { base: &'a Body<'a>, edits: &'a [FieldSlot] },
    /// An object with another body as its field `name`. [`Body::join`] makes these.
    Joined { base: &'a Body<'a>, name: &'a SmolStr, other: &'a Body<'a> },
    /// An object that was patched or joined, and has then been read back from a repartition topic or a state.
    Edited(&'a OriginalRecord),
    /// An object in a buffer that its step reuses. Each field is named once.
    Object(&'a [Field]),
    /// Any value. Ask [`Body::is_null`] rather than matching on `Null`, since this may be null too.
    Owned(&'a Value),
}

impl<'a> Body<'a> {
    /// Whether this is written as a tombstone.
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null | Self::Owned(Value::Null))
    }

    /// This object with `other` as its field `name`. Anything but an object is refused.
    pub fn join(&'a self, name: &'a SmolStr, other: &'a Body<'a>) -> Result<Self, ValueError> {
        self.expect_object(name)?;
        Ok(Self::Joined { base: self, name, other })
    }

    /// The type of this value, unless it is an object.
    pub fn non_object_type(&self) -> Option<&'static str> {
        match self {
            Self::Null => Some("null"),
            Self::Raw(Raw { decoded: Decoded { whole: Some(value), .. }, .. }) | &Self::Owned(value) => {
                (!matches!(value, Value::Map(_))).then(|| value.type_name())
            }
            _ => None,
        }
    }

    pub(super) fn expect_object(&self, field: &str) -> Result<(), ValueError> {
        self.non_object_type().map_or(Ok(()), |found| {
            Err(ValueError::new(format!("cannot change the field `{field}`: the value is {found}, not an object")))
        })
    }

    /// A top-level field, or `None` if it is missing or this is no object.
    ///
    /// A field that was not projected is still found, by decoding the record again.
    #[inline]
    pub fn field(&self, name: &str) -> Result<Option<Cow<'a, Value>>, ValueError> {
        match self.decoded_field(name) {
            Some(found) => Ok(found.map(Cow::Borrowed)),
            None => Ok(self.decode_field(name)?.map(Cow::Owned)),
        }
    }

    /// As [`Body::field`], but `None` where the answer would take decoding.
    #[inline(always)]
    pub fn decoded_field(&self, name: &str) -> Option<Option<&'a Value>> {
        match self {
            Self::Raw(Raw { decoded: Decoded { whole: None, slots, .. }, .. }) => {
                find_named(slots, name).map(Option::as_ref)
            }
            _ => self.layered_field(name),
        }
    }

    fn layered_field(&self, name: &str) -> Option<Option<&'a Value>> {
        let in_slots = |slots: &'a [FieldSlot]| find_named(slots, name).map(Option::as_ref);
        let mut body = self;
        loop {
            body = match *body {
                Self::Raw(Raw { decoded: Decoded { whole: None, slots, .. }, .. }) => return in_slots(slots),
                Self::Raw(Raw { decoded: Decoded { whole: Some(value), .. }, .. }) | Self::Owned(value) => {
                    return Some(if let Value::Map(map) = value { map.get(name) } else { None });
                }
                Self::Edited(original) => return Self::Owned(original.value()).layered_field(name),
                Self::Object(fields) => return Some(find_named(fields, name)),
                Self::Null => return Some(None),
                Self::Patched { base, edits } => match in_slots(edits) {
                    None => base,
                    found => return found,
                },
                Self::Joined { base, name: joined, .. } if joined != name => base,
                Self::Joined { other: &Self::Owned(value), .. } => return Some(Some(value)),
                Self::Joined { .. } => return None,
            }
        }
    }

    #[cold]
    fn decode_field(&self, name: &str) -> Result<Option<Value>, ValueError> {
        match self {
            Self::Joined { name: joined, other, .. } if *joined == name => other.to_value().map(Some),
            Self::Joined { base, .. } | Self::Patched { base, .. } => base.decode_field(name),
            _ => Ok(if let Value::Map(map) = self.to_value()? { map.get(name).cloned() } else { None }),
        }
    }

    /// How many bytes reading a field that was not projected may have to decode.
    pub fn encoded_bytes(&self) -> usize {
        match self {
            Self::Raw(raw) => raw.bytes.len(),
            Self::Patched { base, .. } => base.encoded_bytes(),
            Self::Joined { base, other, .. } => base.encoded_bytes() + other.encoded_bytes(),
            _ => 0,
        }
    }

    /// Whether [`Body::to_value`] has nothing to decode or build.
    pub fn is_decoded(&self) -> bool {
        matches!(
            self,
            Self::Null
                | Self::Owned(_)
                | Self::Edited(_)
                | Self::Raw(Raw { decoded: Decoded { whole: Some(_), .. }, .. })
        )
    }

    /// All of this as a value of its own.
    pub fn to_value(self) -> Result<Value, ValueError> {
        match self {
            Self::Null => Ok(Value::Null),
            Self::Raw(Raw { decoded: Decoded { whole: Some(value), .. }, .. }) | Self::Owned(value) => {
                Ok(value.clone())
            }
            Self::Edited(original) => Ok(original.value().clone()),
            Self::Raw(raw) => raw.encoding.to_value(raw.bytes),
            Self::Object(fields) => Value::Map(fields.to_vec().into()).within_limits(),
            Self::Patched { base, edits } => base.edited(edits),
            Self::Joined { base, name, other } => base.edited(&[(name.clone(), Some(other.to_value()?))]),
        }
    }

    fn edited(&self, edits: &[FieldSlot]) -> Result<Value, ValueError> {
        let base = self.to_value()?;
        let fields = if let Value::Map(map) = &base { map.fields() } else { &[] };
        let mut edited = fields.to_vec();
        for (name, edit) in edits {
            match (edited.iter().position(|field| field.0 == *name), edit) {
                (Some(at), Some(value)) => edited[at].1 = value.clone(),
                (Some(at), None) => drop(edited.remove(at)),
                (None, Some(value)) => edited.push((name.clone(), value.clone())),
                (None, None) => {}
            }
        }
        Value::Map(edited.into()).within_limits()
    }
}
