//! Bringing a record that was written with one schema into the shape of another, as Avro's schema resolution does.
//!
//! The two schemas decide, not the values: records, enums and fields are matched by name or alias, and a scalar is
//! only ever promoted.

use std::mem::discriminant;

use super::write::Writer;
use super::{Name, Record, Schema, Type};
use crate::format::coercion::{Coercion, CoercionResult, SchemaMismatch};
use crate::format::wire::{Cursor, WireError};
use crate::record::{MAX_RECORD_BYTES, ValueError, too_large};
use anabranch_types::varint;

impl Schema {
    /// What this schema would have written for `bytes`, which `theirs` [accepts](Self::accepts).
    pub fn resolve(&self, theirs: &Self, bytes: &[u8]) -> Result<Vec<u8>, ValueError> {
        let mut out = Vec::new();
        let writer = Writer::new(self, Coercion::Evolved, &mut out);
        let mut resolver = Resolver { theirs, ours: self, input: Cursor(bytes), writer };
        resolver.value(&theirs.root, &self.root).map_err(|mismatch| mismatch.describe("Avro"))?;
        Ok(out)
    }

    /// What an error calls `kind`.
    fn label(&self, kind: &Type) -> String {
        let word = match kind {
            Type::Record(index) => return format!("`{}`", self.records[*index].name.full),
            Type::Enum { name, .. } => return format!("`{}`", name.full),
            Type::Bytes(Some(size)) => return format!("fixed({size})"),
            Type::Union(branches) => {
                return format!("[{}]", Vec::from_iter(branches.iter().map(|kind| self.label(kind))).join(", "));
            }
            Type::Null => "null",
            Type::Boolean => "boolean",
            Type::Int => "int",
            Type::Long => "long",
            Type::Float => "float",
            Type::Double => "double",
            Type::Bytes(None) => "bytes",
            Type::String => "string",
            Type::Array(_) => "array",
            Type::Map(_) => "map",
            Type::Decimal { .. } => "decimal",
            Type::Uuid => "uuid",
            Type::Instant(unit) if unit.is_long => "timestamp",
            Type::Instant(_) => "date",
            Type::Time(unit) if unit.is_long => "time-micros",
            Type::Time(_) => "time-millis",
        };
        word.into()
    }
}

struct Resolver<'a> {
    theirs: &'a Schema,
    ours: &'a Schema,
    input: Cursor<'a>,
    /// One for the whole record, so that its limits hold for all of it.
    writer: Writer<'a>,
}

impl Resolver<'_> {
    fn value(&mut self, from: &Type, to: &Type) -> CoercionResult<()> {
        // Defaults can make a record far larger than it was.
        if self.writer.out.len() > MAX_RECORD_BYTES {
            return Err(SchemaMismatch::new(too_large()));
        }
        match (from, to) {
            (Type::Union(branches), _) => {
                let branch = self.input.one_of(branches)?;
                self.value(branch, to)
            }
            (_, Type::Union(branches)) => {
                let matching = branches.iter().enumerate().filter_map(|(at, to)| Some((self.distance(from, to)?, at)));
                let (_, index) = matching.min().ok_or_else(|| self.mismatch(from, to))?;
                varint::put_signed(index as i64, self.writer.out);
                self.value(from, &branches[index])
            }
            _ if self.distance(from, to).is_none() => Err(self.mismatch(from, to)),
            (Type::Record(from), Type::Record(to)) => self.record(&self.theirs.records[*from], &self.ours.records[*to]),
            (Type::Array(from), Type::Array(to)) => self.items(|resolver| resolver.value(from, to)),
            (Type::Map(from), Type::Map(to)) => self.items(|resolver| {
                resolver.scalar(&Type::String, &Type::String)?;
                resolver.value(from, to)
            }),
            // By its count, since a time that is out of range has no value that tells its unit.
            (Type::Instant(from), Type::Instant(to)) | (Type::Time(from), Type::Time(to)) => {
                let nanos = i128::from(self.input.zigzag()?) * i128::from(from.nanos);
                self.writer.time(nanos, *to)
            }
            // A logical type that only one side has is its underlying type.
            _ if is_logical(from) != is_logical(to) => self.scalar(&underlying(from), &underlying(to)),
            _ => self.scalar(from, to),
        }
    }

    fn record(&mut self, from: &Record, to: &Record) -> CoercionResult<()> {
        let written = self.theirs.next_fields(&from.fields, &mut self.input)?;
        let after = self.input;
        for field in &to.fields {
            let mut names = std::iter::once(&field.name).chain(&field.aliases);
            let resolved = match names.find_map(|name| from.fields.iter().position(|theirs| theirs.name == *name)) {
                Some(at) => {
                    self.input = Cursor(written[at]);
                    self.value(&from.fields[at].kind, &field.kind)
                }
                None => self.writer.absent(field, 0),
            };
            resolved.map_err(|mismatch| mismatch.in_field(&field.name))?;
        }
        self.input = after;
        Ok(())
    }

    fn items(&mut self, resolve: impl Fn(&mut Self) -> CoercionResult<()>) -> CoercionResult<()> {
        let mut index = 0;
        while let count @ 1.. = self.input.block_count()? {
            varint::put_signed(count as i64, self.writer.out);
            for _ in 0..count {
                resolve(self).map_err(|mismatch| mismatch.in_item(index))?;
                index += 1;
            }
        }
        self.writer.out.push(0);
        Ok(())
    }

    fn scalar(&mut self, from: &Type, to: &Type) -> CoercionResult<()> {
        let value = self.theirs.next_value(from, &mut self.input)?;
        self.writer.value(to, &value, 0)
    }

    /// How unlike `from` the type `to` is, or `None` if it cannot read it. Neither is a union.
    fn distance(&self, from: &Type, to: &Type) -> Option<u8> {
        match (from, to) {
            (Type::Record(from), Type::Record(to)) => {
                self.ours.records[*to].name.distance(&self.theirs.records[*from].name)
            }
            (Type::Enum { name: from, .. }, Type::Enum { name: to, .. }) => to.distance(from),
            (Type::Array(_), Type::Array(_)) | (Type::Map(_), Type::Map(_)) => Some(0),
            _ if from == to => Some(0),
            (Type::Decimal { .. }, Type::Decimal { .. }) => Some(1),
            (Type::String, Type::Bytes(None)) | (Type::Bytes(None), Type::String) => Some(3),
            _ => {
                let (plain_from, plain_to) = (underlying(from), underlying(to));
                let is_same = plain_from == plain_to;
                let distance = match is_logical(from) && is_logical(to) {
                    true => (discriminant(from) == discriminant(to)).then_some(1)?,
                    false => 2 + u8::from(!is_same),
                };
                (is_same || is_promotion(&plain_from, &plain_to)).then_some(distance)
            }
        }
    }

    #[cold]
    fn mismatch(&self, from: &Type, to: &Type) -> SchemaMismatch {
        let is_named = matches!(from, Type::Record(_) | Type::Enum { .. });
        let advice = if is_named { "; if it was renamed, list that name in the type's `aliases`" } else { "" };
        SchemaMismatch::new(format_args!("expected {}, not {}{advice}", self.ours.label(to), self.theirs.label(from)))
    }
}

impl Name {
    /// Namespaces need not match, as the specification asks, but the same full name is closer.
    fn distance(&self, written: &Self) -> Option<u8> {
        let is_same = |own: &str| own.rsplit('.').next() == written.full.rsplit('.').next();
        let answers = is_same(&self.full) || self.aliases.iter().any(|alias| is_same(alias));
        answers.then(|| u8::from(self.full != written.full))
    }
}

fn is_logical(kind: &Type) -> bool {
    matches!(kind, Type::Instant(_) | Type::Time(_) | Type::Decimal { .. } | Type::Uuid)
}

fn underlying(kind: &Type) -> Type {
    match kind {
        Type::Instant(unit) | Type::Time(unit) if unit.is_long => Type::Long,
        Type::Instant(_) | Type::Time(_) => Type::Int,
        Type::Decimal { size, .. } => Type::Bytes(*size),
        Type::Uuid => Type::Bytes(Some(16)),
        plain => plain.clone(),
    }
}

fn is_promotion(from: &Type, to: &Type) -> bool {
    use Type::{Double, Float, Int, Long};
    matches!((from, to), (Int, Long | Float | Double) | (Long, Float | Double) | (Float, Double))
}

impl From<WireError> for SchemaMismatch {
    fn from(damage: WireError) -> Self {
        Self::new(damage.describe("Avro", None))
    }
}
