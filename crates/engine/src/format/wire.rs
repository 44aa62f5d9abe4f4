//! What Avro and Protobuf share on the wire: a cursor over a record, and bounds on what a record may claim.

use crate::record::{Field, MAX_RECORD_BYTES, MAX_RECORD_LEVELS, Value, ValueError, too_deep, too_large};
use anabranch_types::varint::{self, VarintError};

/// Why bytes are not a record. One byte wide, so that results on the hot path stay small.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WireError {
    CutOff,
    Trailing,
    Integer,
    Length,
    Utf8,
    Boolean,
    Index,
    Tag,
    WireType,
    Required,
    TooDeep,
    TooLarge,
}

pub type WireResult<T> = Result<T, WireError>;

impl WireError {
    #[cold]
    pub fn describe(self, format: &str, field: Option<&str>) -> ValueError {
        let cause = match self {
            Self::CutOff => "the record ends too soon",
            Self::Trailing => "there are bytes after the end of the value",
            Self::Integer => "an integer is too large for its type",
            Self::Length => "a length is out of range",
            Self::Utf8 => "the text is not UTF-8",
            Self::Boolean => "a boolean is neither 0 nor 1",
            Self::Index => "the schema has no such union branch or enum symbol",
            Self::Tag => "a field's tag is not valid",
            Self::WireType => "it was written with another type than the schema has",
            Self::Required => "it is required, and missing",
            Self::TooDeep => return too_deep(),
            Self::TooLarge => return too_large(),
        };
        let place = field.map(|name| format!(" in field `{name}`")).unwrap_or_default();
        ValueError::new(format!("invalid {format}{place}: {cause}"))
    }
}

/// The bytes that are left to read.
#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    pub fn varint(&mut self) -> WireResult<u64> {
        varint::take_exact(&mut self.0).map_err(|error| match error {
            VarintError::CutOff => WireError::CutOff,
            VarintError::TooLong(_) => WireError::Integer,
        })
    }

    #[inline]
    pub fn zigzag(&mut self) -> WireResult<i64> {
        self.varint().map(varint::unzigzag)
    }

    #[inline]
    pub fn take(&mut self, length: u64) -> WireResult<&'a [u8]> {
        let length = usize::try_from(length).map_err(|_| WireError::CutOff)?;
        self.0.split_off(..length).ok_or(WireError::CutOff)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> WireResult<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk().ok_or(WireError::CutOff)?;
        self.0 = rest;
        Ok(*first)
    }
}

/// How many more values a record may decode to.
///
/// Nulls and defaults take no bytes, so a few bytes could stand for billions of them. A record may have one value for
/// each of its bytes and, beyond those, as many as fit in the record limit, with room for their lists to grow.
pub struct ValueBudget(u64);

impl ValueBudget {
    pub fn of(bytes: &[u8]) -> Self {
        Self((bytes.len() + MAX_RECORD_BYTES / (2 * size_of::<Field>())) as u64)
    }

    #[inline]
    pub fn spend(&mut self, values: u64) -> WireResult<()> {
        self.0 = self.0.checked_sub(values).ok_or(WireError::TooLarge)?;
        Ok(())
    }
}

/// The level inside a list or map that is at `level`.
#[inline]
pub fn descend(level: usize) -> WireResult<usize> {
    if level < MAX_RECORD_LEVELS { Ok(level + 1) } else { Err(WireError::TooDeep) }
}

#[inline]
pub fn utf8(bytes: &[u8]) -> WireResult<&str> {
    simdutf8::basic::from_utf8(bytes).map_err(|_| WireError::Utf8)
}

/// Like [`utf8`], and quicker on the short ASCII that most text is.
#[inline]
pub fn check_utf8(bytes: &[u8]) -> WireResult<()> {
    if bytes.is_ascii() { Ok(()) } else { utf8(bytes).map(drop) }
}

/// The double with the float's shortest digits, so that 0.1 stays 0.1.
pub fn widen(float: f32) -> Value {
    Value::Double(zmij::Buffer::new().format(float).parse().unwrap_or(float.into()))
}
