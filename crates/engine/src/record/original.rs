//! The bytes that a value was read from, after it has crossed a repartition or been stored.

use smol_str::SmolStr;

use super::{Body, Decoded, Encoding, FieldSlot, Raw, Value, ValueError};

/// A run of a record's bytes that belongs to one top-level field.
#[derive(Clone, Debug)]
pub struct FieldSpan {
    /// `None` for a field that the schema lacks.
    pub field: Option<SmolStr>,
    pub length: usize,
}

/// A value that was read back from a state or a repartition topic, with the original bytes of its unchanged fields.
///
/// Reading it needs no schema, so it stays valid when an edit changes the schema.
#[derive(Debug)]
pub struct OriginalRecord {
    encoding: SmolStr,
    /// The record's bytes without the `edited` fields, which a step may have dropped for being secret or large.
    bytes: Box<[u8]>,
    field_spans: Option<Vec<FieldSpan>>,
    edited: Vec<SmolStr>,
    /// Its `whole` is the value, with the edits.
    decoded: Decoded,
}

impl OriginalRecord {
    pub fn new(
        value: Value,
        encoding: &str,
        bytes: &[u8],
        field_spans: Option<Vec<FieldSpan>>,
        edited: Vec<SmolStr>,
    ) -> Self {
        let decoded = Decoded { whole: Some(value), ..Decoded::default() };
        Self { encoding: encoding.into(), bytes: bytes.into(), field_spans, edited, decoded }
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
    pub fn edits(&self) -> Vec<FieldSlot> {
        let now = |name| if let Value::Map(map) = self.value() { map.get(name).cloned() } else { None };
        self.edited.iter().map(|name| (name.clone(), now(name))).collect()
    }

    /// Roughly the memory that it takes beside its value.
    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.bytes.len() + self.field_spans.as_deref().map_or(0, size_of_val)
    }
}

impl Encoding for OriginalRecord {
    fn name(&self) -> &str {
        &self.encoding
    }

    fn to_value(&self, _: &[u8]) -> Result<Value, ValueError> {
        Ok(self.value().clone())
    }

    fn field_spans(&self, _: &[u8]) -> Option<Vec<FieldSpan>> {
        self.field_spans.clone()
    }
}

/// The input record that a body was derived from, and the fields that steps have changed since.
pub struct Provenance<'a> {
    pub raw: Raw<'a>,
    /// The top-level fields that steps have set or removed.
    pub edited: Vec<SmolStr>,
    /// The edited fields whose old bytes have already been removed from `raw`.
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
