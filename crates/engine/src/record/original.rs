//! The bytes that a value was read from, after it has crossed a repartition or been stored.

use smol_str::SmolStr;

use super::{Body, Decoded, Encoding, Raw, Slot, Value, ValueError};

/// A run of a record's bytes that belongs to one top-level field.
#[derive(Clone, Debug)]
pub struct Piece {
    /// `None` for a field that the schema lacks.
    pub field: Option<SmolStr>,
    pub length: usize,
}

/// A value, and as much of its record as no step has changed. It needs no schema to be read, so it outlives an edit.
#[derive(Debug)]
pub struct Original {
    encoding: SmolStr,
    /// The old values of the `edited` fields are not in them, since a step may have dropped one as secret or large.
    bytes: Box<[u8]>,
    pieces: Option<Vec<Piece>>,
    edited: Vec<SmolStr>,
    /// Its `whole` is the value, with the edits.
    decoded: Decoded,
}

impl Original {
    pub fn new(value: Value, encoding: &str, bytes: &[u8], pieces: Option<Vec<Piece>>, edited: Vec<SmolStr>) -> Self {
        let decoded = Decoded { whole: Some(value), ..Decoded::default() };
        Self { encoding: encoding.into(), bytes: bytes.into(), pieces, edited, decoded }
    }

    pub fn value(&self) -> &Value {
        self.decoded.whole.as_ref().unwrap_or(&Value::Null)
    }

    pub fn body(&self) -> Body<'_> {
        if self.edited.is_empty() { Body::Raw(self.raw()) } else { Body::Edited(self) }
    }

    /// Its bytes are a whole record only if no field is edited.
    pub fn raw(&self) -> Raw<'_> {
        Raw { bytes: &self.bytes, encoding: self, decoded: &self.decoded }
    }

    /// Each edited field, with what it is now.
    pub fn edits(&self) -> Vec<Slot> {
        let now = |name| if let Value::Map(map) = self.value() { map.get(name).cloned() } else { None };
        self.edited.iter().map(|name| (name.clone(), now(name))).collect()
    }

    /// Roughly the memory that it takes beside its value.
    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.bytes.len() + self.pieces.as_deref().map_or(0, size_of_val)
    }
}

impl Encoding for Original {
    fn name(&self) -> &str {
        &self.encoding
    }

    fn to_value(&self, _: &[u8]) -> Result<Value, ValueError> {
        Ok(self.value().clone())
    }

    fn pieces(&self, _: &[u8]) -> Option<Vec<Piece>> {
        self.pieces.clone()
    }
}

/// The record that a body is, or that it only adds fields to or takes some from.
pub struct Provenance<'a> {
    pub raw: Raw<'a>,
    /// The top-level fields that steps have set or removed.
    pub edited: Vec<SmolStr>,
    /// Those of them whose old values are no longer in `raw`.
    pub cut: &'a [SmolStr],
}

impl Provenance<'_> {
    pub fn is_edited(&self, field: &str) -> bool {
        self.edited.iter().any(|name| name == field)
    }

    fn with<'n>(mut self, names: impl Iterator<Item = &'n SmolStr>) -> Self {
        for name in names {
            if !self.is_edited(name) {
                self.edited.push(name.clone());
            }
        }
        self
    }
}

impl<'a> Body<'a> {
    /// `None` for a value that a step has made anew.
    pub fn provenance(&self) -> Option<Provenance<'a>> {
        match *self {
            Self::Raw(raw) => Some(Provenance { raw, edited: Vec::new(), cut: &[] }),
            Self::Edited(original) => {
                Some(Provenance { raw: original.raw(), edited: original.edited.clone(), cut: &original.edited })
            }
            Self::Patched { base, edits } => Some(base.provenance()?.with(edits.iter().map(|edit| &edit.0))),
            Self::Joined { base, name, .. } => Some(base.provenance()?.with([name].into_iter())),
            Self::Null | Self::Object(_) | Self::Owned(_) => None,
        }
    }
}
