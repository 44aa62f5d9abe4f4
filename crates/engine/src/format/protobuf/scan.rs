//! The fields of a message as they lie on the wire, and the check that they fit its schema.

use super::{Coding, Field, Kind, Label, Message, Schema};
use crate::format::wire::{Cursor, ValueBudget, WireError, WireResult, check_utf8, descend};

pub const VARINT: u8 = 0;
pub const FIXED_64: u8 = 1;
pub const DELIMITED: u8 = 2;
pub const GROUP_START: u8 = 3;
pub const GROUP_END: u8 = 4;
pub const FIXED_32: u8 = 5;

/// One occurrence of a field.
#[derive(Clone, Copy)]
pub struct WireField<'a> {
    pub number: u32,
    pub wire_type: u8,
    /// The content, if it is a number.
    pub bits: u64,
    /// The content, if it is anything else.
    pub bytes: &'a [u8],
}

impl Kind {
    pub(super) fn wire_type(&self) -> u8 {
        match self {
            Self::Double | Self::Integer { coding: Coding::Fixed, is_long: true, .. } => FIXED_64,
            Self::Float | Self::Integer { coding: Coding::Fixed, .. } => FIXED_32,
            Self::Integer { .. } | Self::Bool | Self::Enum(_) => VARINT,
            Self::String | Self::Bytes | Self::Message(_) => DELIMITED,
            Self::Group(_) => GROUP_START,
        }
    }
}

/// The entries of bytes that have been checked.
pub fn entries(bytes: &[u8]) -> impl Iterator<Item = WireField<'_>> + Clone {
    let mut input = Cursor(bytes);
    std::iter::from_fn(move || entry(&mut input).ok())
}

/// The number of each of those entries, and all of its bytes.
pub fn spans(bytes: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    let mut input = Cursor(bytes);
    std::iter::from_fn(move || {
        let start = input.0;
        entry(&mut input).ok().map(|entry| (entry.number, &start[..start.len() - input.0.len()]))
    })
}

/// Reads a number of this wire type.
#[inline]
pub fn bits(input: &mut Cursor<'_>, wire_type: u8) -> WireResult<u64> {
    match wire_type {
        VARINT => input.varint(),
        FIXED_64 => input.array().map(u64::from_le_bytes),
        FIXED_32 => input.array().map(|bytes| u32::from_le_bytes(bytes).into()),
        _ => Err(WireError::WireType),
    }
}

#[inline]
fn entry<'a>(input: &mut Cursor<'a>) -> WireResult<WireField<'a>> {
    let mut entry = flat_entry(input)?;
    match entry.wire_type {
        GROUP_START => entry.bytes = group(input, entry.number)?,
        GROUP_END => return Err(WireError::Tag),
        _ => {}
    }
    Ok(entry)
}

/// The start and the end of a group are entries of their own here.
#[inline]
fn flat_entry<'a>(input: &mut Cursor<'a>) -> WireResult<WireField<'a>> {
    let tag = u32::try_from(input.varint()?).map_err(|_| WireError::Tag)?;
    let entry = WireField { number: tag >> 3, wire_type: tag as u8 & 7, bits: 0, bytes: &[] };
    match entry.wire_type {
        _ if entry.number == 0 => Err(WireError::Tag),
        VARINT | FIXED_64 | FIXED_32 => Ok(WireField { bits: bits(input, entry.wire_type)?, ..entry }),
        DELIMITED => Ok(WireField { bytes: input.varint().and_then(|length| input.take(length))?, ..entry }),
        GROUP_START | GROUP_END => Ok(entry),
        _ => Err(WireError::Tag),
    }
}

#[cold]
fn group<'a>(input: &mut Cursor<'a>, number: u32) -> WireResult<&'a [u8]> {
    let (start, mut open) = (input.0, 0);
    loop {
        let inside = &start[..start.len() - input.0.len()];
        let entry = flat_entry(input)?;
        match entry.wire_type {
            GROUP_START => open = descend(open)?,
            GROUP_END if open > 0 => open -= 1,
            GROUP_END => return if entry.number == number { Ok(inside) } else { Err(WireError::Tag) },
            _ => {}
        }
    }
}

/// Validates without allocating. What it has accepted can be decoded without failing.
pub struct Validator<'a> {
    pub schema: &'a Schema,
    pub value_budget: ValueBudget,
    /// The innermost field that could not be read.
    pub damaged: Option<&'a str>,
}

impl<'a> Validator<'a> {
    /// Checks a message that is inside `level` lists and maps. Fields that the schema lacks are passed over.
    pub(super) fn message(&mut self, message: &'a Message, bytes: &[u8], level: usize) -> WireResult<()> {
        let (level, mut input) = (descend(level)?, Cursor(bytes));
        self.value_budget.spend(message.fields.len() as u64)?;
        while !input.0.is_empty() {
            let entry = entry(&mut input)?;
            if let Some(position) = message.position(entry.number) {
                let field = &message.fields[position];
                self.field(field, entry, level).inspect_err(|_| _ = self.damaged.get_or_insert(&field.name))?;
            }
        }
        if message.checks_missing_fields { self.missing(message, bytes, level) } else { Ok(()) }
    }

    fn missing(&mut self, message: &'a Message, bytes: &[u8], level: usize) -> WireResult<()> {
        for field in &message.fields {
            let is_missing = || entries(bytes).all(|entry| entry.number != field.number);
            match (field.label, &field.kind) {
                (Label::Required, _) if is_missing() => {
                    self.damaged = Some(&field.name);
                    return Err(WireError::Required);
                }
                // It is built as an empty message, which counts against the limits.
                (Label::MapValue, Kind::Message(id)) if is_missing() => {
                    self.message(self.schema.message(*id), &[], level)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    #[inline]
    fn field(&mut self, field: &'a Field, entry: WireField<'_>, level: usize) -> WireResult<()> {
        let (wire_type, is_list) = (field.kind.wire_type(), matches!(field.label, Label::Repeated { .. }));
        let level = if is_list { descend(level)? } else { level };
        match field.kind {
            // Repeated numbers may come packed, whatever the schema says.
            _ if entry.wire_type != wire_type && entry.wire_type == DELIMITED && is_list => {
                let mut packed = Cursor(entry.bytes);
                while !packed.0.is_empty() {
                    bits(&mut packed, wire_type)?;
                }
                Ok(())
            }
            _ if entry.wire_type != wire_type => Err(WireError::WireType),
            Kind::String => check_utf8(entry.bytes),
            Kind::Message(id) | Kind::Group(id) => self.message(self.schema.message(id), entry.bytes, level),
            _ => Ok(()),
        }
    }
}
