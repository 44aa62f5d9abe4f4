//! Writing values as Avro.

use std::borrow::Cow;

use smol_str::SmolStr;

use super::{Field, NANOS_PER_DAY, Name, Record, Schema, Type, Unit};
use crate::format::coercion::{self, Coercion, CoercionResult, SchemaMismatch};
use crate::format::wire::{Cursor, widen};
use crate::record::{
    MAX_RECORD_BYTES, MAX_RECORD_LEVELS, Map, Provenance, Value, ValueError, spells_date, too_deep, too_large,
};
use anabranch_types::varint;

/// Unions of records inside one another can be tried in exponentially many ways.
const MAX_FAILED_BRANCHES: usize = 1 << 20;

/// Defaults that take no bytes can hold exponentially many more. A record may have this many beyond one for each byte.
const MAX_SPARE_DEFAULTS: usize = 1 << 18;

/// The times, in milliseconds, that a count in text may stand for: from 2001 to 2286. Other digits are more likely a
/// date such as 20250301, a spreadsheet's serial number, or in another unit.
const LIKELY_MILLIS: std::ops::Range<f64> = 1e12..1e13;

impl Schema {
    /// Appends `value`. A field that it lacks gets the schema's default, or else null if that is allowed.
    pub fn write(&self, value: &Value, coercion: Coercion, out: &mut Vec<u8>) -> Result<(), ValueError> {
        Writer::new(self, coercion, out).value(&self.root, value, 0).map_err(|mismatch| mismatch.describe("Avro"))
    }

    /// Likewise for a `value` that was made from the record `original` of this schema. The fields that were not edited
    /// keep their bytes, and with them the branches of their unions.
    pub fn rewrite(
        &self,
        value: &Value,
        original: &[u8],
        from: &Provenance<'_>,
        out: &mut Vec<u8>,
    ) -> Result<(), ValueError> {
        let (Type::Record(index), Value::Map(map)) = (&self.root, value) else {
            return self.write(value, Coercion::Strict, out);
        };
        let fields = &self.records[*index].fields;
        let read =
            self.split(fields, from.cut, &mut Cursor(original)).map_err(|damage| damage.describe("Avro", None))?;
        let kept = |at: usize| (!from.is_edited(&fields[at].name)).then_some(read[at]);
        Writer::new(self, Coercion::Strict, out)
            .record(fields, map, kept, 1)
            .map_err(|mismatch| mismatch.describe("Avro"))
    }
}

pub(super) struct Writer<'a> {
    schema: &'a Schema,
    coercion: Coercion,
    pub out: &'a mut Vec<u8>,
    /// The current value is a default from the schema, where bytes are written as one character each.
    is_default: bool,
    failed_branches: usize,
    defaults: usize,
}

impl<'a> Writer<'a> {
    pub fn new(schema: &'a Schema, coercion: Coercion, out: &'a mut Vec<u8>) -> Self {
        Self { schema, coercion, out, is_default: false, failed_branches: 0, defaults: 0 }
    }

    pub fn value(&mut self, kind: &Type, value: &Value, level: usize) -> CoercionResult<()> {
        let (value, coercion) = (coercion::plain(value), self.coercion);
        match kind {
            Type::Null if coercion.is_null(value) => {}
            Type::Null => return Err(SchemaMismatch::expected("null", value)),
            Type::Boolean => self.out.push(coercion.boolean(value)?.into()),
            Type::Int | Type::Long => self.integer(value, matches!(kind, Type::Long))?,
            Type::Float => self.out.extend(coercion.float(value)?.to_le_bytes()),
            Type::Double => self.out.extend(coercion.double(value)?.to_le_bytes()),
            Type::String => self.bytes(coercion.text(value)?.as_bytes(), None)?,
            Type::Bytes(size) => self.bytes(&self.bytes_of(value)?, *size)?,
            Type::Decimal { size, .. } if self.is_default && matches!(value, Value::Text(_)) => {
                self.bytes(&self.bytes_of(value)?, *size)?;
            }
            Type::Uuid if self.is_default => self.bytes(&self.bytes_of(value)?, Some(16))?,
            Type::Uuid => {
                let uuid = uuid::Uuid::try_parse(&coercion.text(value)?)
                    .map_err(|_| SchemaMismatch::new("the text is not a UUID"))?;
                self.out.extend(uuid.as_bytes());
            }
            Type::Decimal { size, precision, scale } => {
                let digits = coercion.decimal(value)?.write(*scale, *precision).map_err(SchemaMismatch::new)?;
                let padding = size.map_or(0, |size| (size as usize).min(MAX_RECORD_BYTES).saturating_sub(digits.len()));
                let sign = if digits[0] < 0x80 { 0 } else { 0xff };
                self.bytes(&[vec![sign; padding], digits].concat(), *size)?;
            }
            Type::Instant(unit) | Type::Time(unit) if coercion.is_number(value) => {
                let millis = coercion.double(value)? * unit.nanos as f64 / 1e6;
                let is_likely = matches!(kind, Type::Instant(_)) && unit.is_long && LIKELY_MILLIS.contains(&millis);
                let may_be_date = !self.is_default && coercion != Coercion::Evolved;
                let is_date =
                    may_be_date && matches!(kind, Type::Instant(_)) && value.to_whole().is_some_and(spells_date);
                if is_date || matches!(value, Value::Text(_)) && !is_likely {
                    let example = if matches!(kind, Type::Time(_)) { "10:15:00" } else { "2025-03-01T00:00:00Z" };
                    return Err(SchemaMismatch::new(format_args!(
                        "digits alone could mean several times; write it like {example}"
                    )));
                }
                self.integer(value, unit.is_long)?;
            }
            Type::Instant(unit) if unit.nanos == NANOS_PER_DAY => self.time(coercion::date(value)?.nanos(), *unit)?,
            Type::Instant(unit) => self.time(coercion::timestamp(value)?.nanos(), *unit)?,
            Type::Time(unit) => self.time(coercion::time_of_day(value)?.nanos.into(), *unit)?,
            Type::Enum { symbols, default, .. } => {
                let text = coercion.text(value)?;
                let index = coercion
                    .symbol(&text, symbols.iter().map(SmolStr::as_str))
                    .or(default.filter(|_| coercion == Coercion::Evolved));
                let index =
                    index.ok_or_else(|| SchemaMismatch::new(format_args!("expected one of {}", symbols.join(", "))))?;
                varint::put_signed(index as i64, self.out);
            }
            Type::Array(item) => self.block(coercion::list(value)?, |writer, index, value| {
                writer.value(item, value, level + 1).map_err(|mismatch| mismatch.in_item(index))
            })?,
            Type::Map(item) => self.block(coercion::map(value)?.fields(), |writer, _, (name, value)| {
                writer.bytes(name.as_bytes(), None)?;
                writer.value(item, value, level + 1).map_err(|mismatch| mismatch.in_field(name))
            })?,
            Type::Union(branches) => self.union(branches, value, level)?,
            Type::Record(index) => {
                self.record(&self.schema.records[*index].fields, coercion::map(value)?, |_| None, level + 1)?
            }
        }
        Ok(())
    }

    /// `kept` gives the bytes of a field, by its position, if they are at hand.
    fn record<'k>(
        &mut self,
        fields: &[Field],
        map: &Map,
        kept: impl Fn(usize) -> Option<&'k [u8]>,
        level: usize,
    ) -> CoercionResult<()> {
        // Defaults can make a record larger and deeper than its value.
        if level > MAX_RECORD_LEVELS || self.out.len() > MAX_RECORD_BYTES {
            return Err(SchemaMismatch::new(if level > MAX_RECORD_LEVELS { too_deep() } else { too_large() }));
        }
        let renamed = self.coercion.renamed(map, fields.iter().map(|field| field.name.as_str()));
        let (map, mut found) = (renamed.as_ref().unwrap_or(map), 0);
        for (at, field) in fields.iter().enumerate() {
            let own = map.get(&field.name);
            found += usize::from(own.is_some());
            let given = own.or_else(|| map.get(alias_in(map, field, fields)?));
            match (kept(at), given) {
                (Some(bytes), _) => self.out.extend_from_slice(bytes),
                (None, Some(value)) => {
                    self.value(&field.kind, value, level).map_err(|mismatch| mismatch.in_field(&field.name))?
                }
                (None, None) => self.absent(field, level).map_err(|mismatch| mismatch.in_field(&field.name))?,
            }
        }
        if found < map.fields().len() {
            let aliases: Vec<_> = fields.iter().filter_map(|field| alias_in(map, field, fields)).collect();
            let is_known = |name: &SmolStr| aliases.contains(&name) || fields.iter().any(|field| field.name == *name);
            if let Some((name, _)) = map.fields().iter().find(|(name, _)| !is_known(name)) {
                return Err(SchemaMismatch::unknown_field(name, self.coercion));
            }
        }
        Ok(())
    }

    /// Writes a field that has no value.
    pub fn absent(&mut self, field: &Field, level: usize) -> CoercionResult<()> {
        self.defaults += 1;
        if self.defaults > self.out.len() + MAX_SPARE_DEFAULTS {
            return Err(SchemaMismatch::new(too_large()));
        }
        match &field.default {
            Some(default) => {
                // What is forgiven in the input must not steer a default to another branch.
                let outer = (self.is_default, self.coercion);
                (self.is_default, self.coercion) = (true, Coercion::Strict);
                let written = self.value(&field.kind, default, level);
                (self.is_default, self.coercion) = outer;
                written
            }
            None if is_nullable(&field.kind) => self.value(&field.kind, &Value::Null, level),
            None => Err(SchemaMismatch::new("it is missing, and has no default")),
        }
    }

    /// Takes the first branch that fits, trying those of the value's own type before those that would convert it. A
    /// default has no type of its own, so the schema's order decides.
    fn union(&mut self, branches: &[Type], value: &Value, level: usize) -> CoercionResult<()> {
        if let Value::Map(map) = value
            && !self.is_default
            && branches.iter().filter(|kind| matches!(kind, Type::Record(_))).count() > 1
            && self.one_record(branches, map, level)?
        {
            return Ok(());
        }
        let (start, mut first_mismatch) = (self.out.len(), None);
        let is_in_order = self.is_default && !value.is_null();
        let ranked = |wanted| {
            branches
                .iter()
                .enumerate()
                .filter(move |(_, kind)| wanted == if is_in_order { 0 } else { rank(kind, value) })
        };
        for (index, branch) in (0..=3).flat_map(ranked) {
            if matches!(branch, Type::Null) && !self.coercion.is_null(value) {
                continue;
            }
            self.check_effort()?;
            varint::put_signed(index as i64, self.out);
            let Err(mismatch) = self.value(branch, value, level) else { return Ok(()) };
            self.out.truncate(start);
            self.failed_branches += 1;
            first_mismatch.get_or_insert(mismatch);
        }
        Err(first_mismatch.unwrap_or_else(|| SchemaMismatch::expected("null", value)))
    }

    /// Writes the record of a union that `map` fits, and returns whether there is one. Its name is not in the value, so
    /// one with just these fields goes before one that needs defaults, and a tie is refused.
    fn one_record(&mut self, branches: &[Type], map: &Map, level: usize) -> CoercionResult<bool> {
        let (schema, start, mut first_mismatch) = (self.schema, self.out.len(), None);
        for is_exact in [true, false] {
            let mut chosen: Option<(&str, Vec<u8>)> = None;
            for (index, branch) in branches.iter().enumerate() {
                let Type::Record(record) = branch else { continue };
                let Record { name: Name { full: name, .. }, fields } = &schema.records[*record];
                if (fields.len() == map.fields().len()) != is_exact {
                    continue;
                }
                self.check_effort()?;
                varint::put_signed(index as i64, self.out);
                let written = self.record(fields, map, |_| None, level + 1);
                let bytes = self.out.split_off(start);
                match (written, &chosen) {
                    (Ok(()), None) => chosen = Some((name, bytes)),
                    (Ok(()), Some((other, _))) => {
                        return Err(SchemaMismatch::new(format_args!(
                            "it could be the union's `{other}` as well as its `{name}`"
                        )));
                    }
                    (Err(mismatch), _) => {
                        self.failed_branches += 1;
                        first_mismatch.get_or_insert(mismatch);
                    }
                }
            }
            if let Some((_, bytes)) = chosen {
                self.out.extend(bytes);
                return Ok(true);
            }
        }
        let has_map = branches.iter().any(|kind| matches!(kind, Type::Map(_)));
        first_mismatch.filter(|_| !has_map).map_or(Ok(false), Err)
    }

    fn check_effort(&self) -> CoercionResult<()> {
        let is_spent = self.failed_branches > MAX_FAILED_BRANCHES;
        if is_spent { Err(SchemaMismatch::new("too many branches of unions would have to be tried")) } else { Ok(()) }
    }

    fn block<T>(
        &mut self,
        items: &[T],
        write: impl Fn(&mut Self, usize, &T) -> CoercionResult<()>,
    ) -> CoercionResult<()> {
        if !items.is_empty() {
            varint::put_signed(items.len() as i64, self.out);
        }
        items.iter().enumerate().try_for_each(|(index, item)| write(self, index, item))?;
        self.out.push(0);
        Ok(())
    }

    fn integer(&mut self, value: &Value, is_long: bool) -> CoercionResult<()> {
        let number = if is_long {
            self.coercion.integer(value, "long")?
        } else {
            self.coercion.integer::<i32>(value, "int")?.into()
        };
        varint::put_signed(number, self.out);
        Ok(())
    }

    /// What is finer than the unit is cut off, as Java does.
    pub fn time(&mut self, nanos: i128, unit: Unit) -> CoercionResult<()> {
        let count = i64::try_from(nanos.div_euclid(unit.nanos.into()));
        self.integer(&Value::Int(count.map_err(|_| SchemaMismatch::new("the time is out of range"))?), unit.is_long)
    }

    fn bytes_of<'v>(&self, value: &'v Value) -> CoercionResult<Cow<'v, [u8]>> {
        match value {
            Value::Text(text) if self.is_default => Ok(text.chars().map(|byte| byte as u8).collect()),
            _ => self.coercion.bytes(value),
        }
    }

    fn bytes(&mut self, bytes: &[u8], size: Option<u32>) -> CoercionResult<()> {
        match size {
            None => varint::put_signed(bytes.len() as i64, self.out),
            Some(size) if size as usize == bytes.len() => {}
            Some(size) => return Err(SchemaMismatch::new(format_args!("expected {size} bytes, not {}", bytes.len()))),
        }
        self.out.extend_from_slice(bytes);
        Ok(())
    }
}

/// The alias that stands in for `field` where `map` lacks its name. The name of another of `fields` never does.
fn alias_in<'f>(map: &Map, field: &'f Field, fields: &[Field]) -> Option<&'f SmolStr> {
    let is_free = |alias: &SmolStr| fields.iter().all(|other| other.name != *alias);
    let alias = field.aliases.iter().find(|alias| map.get(alias).is_some() && is_free(alias))?;
    map.get(&field.name).is_none().then_some(alias)
}

fn is_nullable(kind: &Type) -> bool {
    matches!(kind, Type::Null) || matches!(kind, Type::Union(branches) if branches.contains(&Type::Null))
}

/// The order in which a union's branches are tried, lowest first. A `float` that keeps a number's digits goes after a
/// `double`, and before the integers.
fn rank(kind: &Type, value: &Value) -> u8 {
    let fits_float = |number: f64| widen(number as f32).to_double() == Some(number);
    match (kind, value) {
        _ if is_own_type(kind, value) => 0,
        (Type::Float, Value::Double(_) | Value::Number(_)) if value.to_double().is_some_and(fits_float) => 1,
        // In a file, `1` is a boolean only if no other branch takes it.
        (Type::Boolean, _) => 3,
        _ => 2,
    }
}

fn is_own_type(kind: &Type, value: &Value) -> bool {
    match (kind, value) {
        (Type::Instant(unit), Value::Timestamp(time)) => {
            unit.nanos < NANOS_PER_DAY || time.nanos() % i128::from(NANOS_PER_DAY) == 0
        }
        (Type::Double, Value::Number(_)) if value.is_long_decimal() => false,
        (Type::Null, Value::Null)
        | (Type::Boolean, Value::Bool(_))
        | (Type::Int | Type::Long, Value::Int(_))
        | (Type::Double, Value::Double(_) | Value::Number(_))
        | (Type::Decimal { .. }, Value::Decimal(_) | Value::Number(_))
        | (Type::String | Type::Enum { .. } | Type::Uuid, Value::Text(_))
        | (Type::Bytes(_), Value::Bytes(_))
        | (Type::Time(_), Value::Duration(_))
        | (Type::Array(_), Value::List(_))
        | (Type::Record(_) | Type::Map(_), Value::Map(_)) => true,
        _ => false,
    }
}
