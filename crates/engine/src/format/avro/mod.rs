//! Avro's binary encoding, read straight into values.
//!
//! A record or a map is a map, an enum is its symbol, and a union is the value of its branch. Logical types become
//! decimals, timestamps, durations and text.

mod parse;
mod read;
mod resolve;
#[cfg(test)]
mod tests;
mod write;

use std::sync::Arc;

pub use parse::without_comments;
use smol_str::SmolStr;

use crate::record::Value;

const NANOS_PER_DAY: i64 = 86_400_000_000_000;

/// A parsed schema. Equal ones read the same bytes as the same values; names, aliases and defaults are compared too.
#[derive(Debug, PartialEq)]
pub struct Schema {
    root: Type,
    /// Types name them by position, since a record may contain itself.
    records: Vec<Record>,
}

#[derive(Debug, PartialEq)]
struct Record {
    name: Name,
    fields: Vec<Field>,
}

/// What a record or an enum is matched by in another version of the schema.
#[derive(Debug, PartialEq)]
struct Name {
    /// With its namespace.
    full: String,
    aliases: Vec<SmolStr>,
}

#[derive(Clone, Debug, PartialEq)]
enum Type {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    /// With a size, a `fixed`.
    Bytes(Option<u32>),
    String,
    Enum {
        name: Arc<Name>,
        symbols: Arc<[SmolStr]>,
        default: Option<usize>,
    },
    Array(Box<Type>),
    Map(Box<Type>),
    Union(Vec<Type>),
    Record(usize),
    Decimal {
        size: Option<u32>,
        precision: u32,
        scale: u32,
    },
    /// A `fixed` of 16 bytes. As a string, a UUID is just that.
    Uuid,
    /// A timestamp or a date.
    Instant(Unit),
    /// Since midnight.
    Time(Unit),
}

/// What a logical type counts, and whether in a `long` or an `int`.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Unit {
    nanos: i64,
    is_long: bool,
}

#[derive(Debug, PartialEq)]
struct Field {
    name: SmolStr,
    aliases: Vec<SmolStr>,
    kind: Type,
    /// As the schema's JSON has it, where bytes are text of one character each.
    default: Option<Value>,
}
