//! Reading Avro in one validating pass.

use smol_str::{SmolStr, ToSmolStr};

use super::{Field, Schema, Type, Unit};
use crate::format::decimal;
use crate::format::wire::{Cursor, ValueBudget, WireError, WireResult, check_utf8, descend, utf8, widen};
use crate::record::{Decoded, Duration, FieldSlot, FieldSpan, Timestamp, Value, ValueError};

/// A value takes far more memory than its bytes, so a larger record is checked before any of it is built.
const MAX_UNCHECKED_BYTES: usize = 16 << 10;

impl Schema {
    /// Decodes all of `bytes`.
    pub fn read(&self, bytes: &[u8]) -> Result<Value, ValueError> {
        self.check_if_large(bytes)?;
        self.reading(bytes, |reader| reader.value(&self.root, 0))
    }

    /// Fills the slots of `decoded` if the schema is a record, and decodes everything otherwise.
    pub fn project(&self, bytes: &[u8], decoded: &mut Decoded) -> Result<(), ValueError> {
        match self.root {
            Type::Record(index) => {
                self.check_if_large(bytes)?;
                self.reading(bytes, |reader| reader.fill(&self.records[index].fields, &mut decoded.slots))
            }
            _ => self.read(bytes).map(|value| decoded.whole = Some(value)),
        }
    }

    /// Whether `bytes` can be read.
    pub fn accepts(&self, bytes: &[u8]) -> bool {
        self.check(bytes).is_ok()
    }

    /// Why `bytes` cannot be read, if they cannot.
    pub fn check(&self, bytes: &[u8]) -> Result<(), ValueError> {
        self.reading(bytes, |reader| reader.skip(&self.root, 0))
    }

    #[inline]
    fn check_if_large(&self, bytes: &[u8]) -> Result<(), ValueError> {
        if bytes.len() > MAX_UNCHECKED_BYTES { self.check(bytes) } else { Ok(()) }
    }

    /// Decodes the value that `input` starts with.
    pub(super) fn next_value(&self, kind: &Type, input: &mut Cursor<'_>) -> WireResult<Value> {
        let mut reader = Reader::new(self, input.0);
        let value = reader.value(kind, 0)?;
        input.take((input.0.len() - reader.input.0.len()) as u64).map(|_| value)
    }

    /// The bytes of each of `fields`, which `input` starts with.
    pub(super) fn next_fields<'b>(&self, fields: &[Field], input: &mut Cursor<'b>) -> WireResult<Vec<&'b [u8]>> {
        self.split(fields, &[], input)
    }

    /// The span of each field of a record, or `None` if the schema is of another type.
    pub fn field_spans(&self, bytes: &[u8]) -> Option<Vec<FieldSpan>> {
        let Type::Record(index) = self.root else { return None };
        let fields = &self.records[index].fields;
        let each = fields.iter().zip(self.next_fields(fields, &mut Cursor(bytes)).ok()?);
        Some(each.map(|(field, own)| FieldSpan { field: Some(field.name.clone()), length: own.len() }).collect())
    }

    /// Like [`Self::next_fields`], for a record from which the bytes of the fields `cut` have been removed.
    pub(super) fn split<'b>(
        &self,
        fields: &[Field],
        cut: &[SmolStr],
        input: &mut Cursor<'b>,
    ) -> WireResult<Vec<&'b [u8]>> {
        let mut reader = Reader::new(self, input.0);
        let each = fields.iter().map(|field| {
            if !cut.contains(&field.name) {
                reader.skip(&field.kind, 0)?;
            }
            input.take((input.0.len() - reader.input.0.len()) as u64)
        });
        each.collect()
    }

    #[inline]
    fn reading<'a, T>(
        &'a self,
        bytes: &'a [u8],
        read: impl FnOnce(&mut Reader<'a>) -> WireResult<T>,
    ) -> Result<T, ValueError> {
        let mut reader = Reader::new(self, bytes);
        let outcome =
            read(&mut reader).and_then(|read| reader.input.0.is_empty().then_some(read).ok_or(WireError::Trailing));
        outcome.map_err(|damage| damage.describe("Avro", reader.damaged))
    }
}

struct Reader<'a> {
    schema: &'a Schema,
    input: Cursor<'a>,
    value_budget: ValueBudget,
    /// The innermost field that could not be read.
    damaged: Option<&'a str>,
}

impl<'a> Reader<'a> {
    #[inline]
    fn new(schema: &'a Schema, bytes: &'a [u8]) -> Self {
        Self { schema, input: Cursor(bytes), value_budget: ValueBudget::of(bytes), damaged: None }
    }

    fn fill(&mut self, fields: &'a [Field], slots: &mut [FieldSlot]) -> WireResult<()> {
        self.each_field(fields, |reader, field| match slots.iter_mut().find(|slot| slot.0 == field.name) {
            Some(slot) => reader.value(&field.kind, 1).map(|value| slot.1 = Some(value)),
            None => reader.skip(&field.kind, 1),
        })
    }

    /// Decodes a value that is inside `level` lists and maps.
    fn value(&mut self, kind: &'a Type, level: usize) -> WireResult<Value> {
        Ok(match kind {
            Type::Null => Value::Null,
            Type::Boolean => Value::Bool(self.boolean()?),
            Type::Int | Type::Long => Value::Int(self.integer(matches!(kind, Type::Long))?),
            Type::Float => widen(f32::from_le_bytes(self.input.array()?)),
            Type::Double => Value::Double(f64::from_le_bytes(self.input.array()?)),
            Type::Bytes(size) => Value::Bytes(self.bytes(*size)?.into()),
            Type::String => Value::text(utf8(self.bytes(None)?)?),
            Type::Enum { symbols, .. } => Value::Text(self.input.one_of(symbols)?.clone()),
            Type::Decimal { size, scale, .. } => decimal::read(self.digits(*size)?, *scale),
            Type::Uuid => Value::Text(uuid::Uuid::from_bytes(self.input.array()?).to_smolstr()),
            Type::Instant(unit) => self.time(*unit, |nanos| Timestamp::from_nanos(nanos).map(Value::Timestamp))?,
            Type::Time(unit) => self.time(*unit, |nanos| Duration::from_nanos(nanos).map(Value::Duration))?,
            Type::Union(branches) => return self.input.one_of(branches).and_then(|branch| self.value(branch, level)),
            Type::Array(item) => {
                let (level, mut items) = (descend(level)?, Vec::new());
                self.each_item(|reader| reader.value(item, level).map(|value| items.push(value)))?;
                Value::List(items.into())
            }
            Type::Map(item) => {
                let (level, mut entries) = (descend(level)?, Vec::new());
                self.each_item(|reader| {
                    let name = SmolStr::new(utf8(reader.bytes(None)?)?);
                    reader.value(item, level).map(|value| entries.push((name, value)))
                })?;
                Value::Map(entries.into())
            }
            Type::Record(index) => {
                let (level, fields) = (descend(level)?, &self.schema.records[*index].fields);
                let mut values = Vec::with_capacity(fields.len());
                self.each_field(fields, |reader, field| {
                    reader.value(&field.kind, level).map(|value| values.push((field.name.clone(), value)))
                })?;
                Value::Map(values.into())
            }
        })
    }

    /// Checks what [`Self::value`] would.
    fn skip(&mut self, kind: &'a Type, level: usize) -> WireResult<()> {
        match kind {
            Type::Null => Ok(()),
            Type::Boolean => self.boolean().map(drop),
            Type::Int | Type::Long => self.integer(matches!(kind, Type::Long)).map(drop),
            Type::Float => self.input.take(4).map(drop),
            Type::Double => self.input.take(8).map(drop),
            Type::Bytes(size) => self.bytes(*size).map(drop),
            Type::String => check_utf8(self.bytes(None)?),
            Type::Enum { symbols, .. } => self.input.one_of(symbols).map(drop),
            Type::Decimal { size, .. } => self.digits(*size).map(drop),
            Type::Uuid => self.input.take(16).map(drop),
            Type::Instant(unit) | Type::Time(unit) => self.integer(unit.is_long).map(drop),
            Type::Union(branches) => self.input.one_of(branches).and_then(|branch| self.skip(branch, level)),
            Type::Array(item) => descend(level).and_then(|level| self.each_item(|reader| reader.skip(item, level))),
            Type::Map(item) => {
                let level = descend(level)?;
                self.each_item(|reader| check_utf8(reader.bytes(None)?).and_then(|()| reader.skip(item, level)))
            }
            Type::Record(index) => {
                let level = descend(level)?;
                self.each_field(&self.schema.records[*index].fields, |reader, field| reader.skip(&field.kind, level))
            }
        }
    }

    #[inline]
    fn each_field(
        &mut self,
        fields: &'a [Field],
        mut read: impl FnMut(&mut Self, &'a Field) -> WireResult<()>,
    ) -> WireResult<()> {
        self.value_budget.spend(fields.len() as u64)?;
        fields
            .iter()
            .try_for_each(|field| read(self, field).inspect_err(|_| _ = self.damaged.get_or_insert(&field.name)))
    }

    fn each_item(&mut self, mut read: impl FnMut(&mut Self) -> WireResult<()>) -> WireResult<()> {
        while let count @ 1.. = self.input.block_count()? {
            self.value_budget.spend(count)?;
            (0..count).try_for_each(|_| read(self))?;
        }
        Ok(())
    }

    #[inline]
    fn boolean(&mut self) -> WireResult<bool> {
        match self.input.array()? {
            [byte @ (0 | 1)] => Ok(byte == 1),
            _ => Err(WireError::Boolean),
        }
    }

    #[inline]
    fn integer(&mut self, is_long: bool) -> WireResult<i64> {
        let number = self.input.zigzag()?;
        if is_long || i32::try_from(number).is_ok() { Ok(number) } else { Err(WireError::Integer) }
    }

    #[inline]
    fn bytes(&mut self, size: Option<u32>) -> WireResult<&'a [u8]> {
        let length = match size {
            Some(size) => size.into(),
            None => self.input.zigzag()?.try_into().map_err(|_| WireError::Length)?,
        };
        self.input.take(length)
    }

    fn digits(&mut self, size: Option<u32>) -> WireResult<&'a [u8]> {
        Some(self.bytes(size)?).filter(|bytes| bytes.len() <= decimal::MAX_BYTES).ok_or(WireError::Length)
    }

    /// A time that is out of range, such as the highest `long` for "never", stays a number.
    fn time(&mut self, unit: Unit, convert: fn(i128) -> Result<Value, ValueError>) -> WireResult<Value> {
        let count = self.integer(unit.is_long)?;
        Ok(convert(i128::from(count) * i128::from(unit.nanos)).unwrap_or(Value::Int(count)))
    }
}

impl Cursor<'_> {
    /// A union's branch or an enum's symbol.
    #[inline]
    pub(super) fn one_of<'c, T>(&mut self, choices: &'c [T]) -> WireResult<&'c T> {
        usize::try_from(self.zigzag()?).ok().and_then(|index| choices.get(index)).ok_or(WireError::Index)
    }

    /// How many items the next block has; after the last, none. A negative count is followed by the block's size, which
    /// a validating reader has no use for.
    #[inline]
    pub(super) fn block_count(&mut self) -> WireResult<u64> {
        let count = self.zigzag()?;
        if count < 0 {
            self.zigzag()?;
        }
        Ok(count.unsigned_abs())
    }
}
