//! Sources and tables, and the formats of their records.

use std::path::PathBuf;

use serde::Serialize;

use super::canonical::{is_default, is_located_default};
use super::{At, Expression, Located, Shape};
use anabranch_types::{Millis, Name, Topic};

pub(super) const DEFAULT_IDLE_AFTER: Millis = 30_000;
pub(super) const DEFAULT_MAX_AHEAD: Millis = 60_000;
pub(super) const DEFAULT_GENERATE_EVERY: Millis = 1000;
pub(super) const DEFAULT_GENERATE_PARTITIONS: u32 = 1;
pub(super) const DEFAULT_DELIMITER: u8 = b',';

/// An entry of `sources` or of `tables`.
#[derive(Clone, Debug, Serialize)]
pub struct Source {
    pub name: Name,
    #[serde(skip)]
    pub at: At,
    pub kind: SourceKind,
    pub origin: Located<Origin>,
    /// If the file gives none, the position is that of the source's name. The same goes for `key_format`.
    #[serde(skip_serializing_if = "is_located_default")]
    pub format: Located<Format>,
    #[serde(skip_serializing_if = "is_located_default")]
    pub key_format: Located<KeyFormat>,
    /// Replaces the record's key. A table from a file always has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Expression>,
    /// The event time. With `None`, it is the record's timestamp.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<Expression>,
    /// Only with `time`. With `None`, numbers are milliseconds, and implausible ones are errors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_unit: Option<TimeUnit>,
    #[serde(skip_serializing_if = "is_default")]
    pub start: Start,
    #[serde(skip_serializing_if = "is_default")]
    pub repartition: bool,
    #[serde(skip_serializing_if = "is_default_idle_after")]
    pub idle_after: Millis,
    #[serde(skip_serializing_if = "is_default")]
    pub advance_when_idle: bool,
    #[serde(skip_serializing_if = "is_default_max_ahead")]
    pub max_ahead: Millis,
    /// Only for a table from a file.
    #[serde(skip_serializing_if = "is_default")]
    pub file_options: FileOptions,
}

/// How to read a table's file. The options are named after the flags of `produce`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct FileOptions {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoding: Option<Located<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub skip_lines: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delimiter: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub columns: Option<Vec<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub decimal_comma: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub decimal_point: bool,
    /// `empty: null`.
    #[serde(skip_serializing_if = "is_default")]
    pub empty_is_null: bool,
}

impl FileOptions {
    /// Whether any option is given that only applies to a CSV file.
    pub fn has_any_for_cells(&self) -> bool {
        self.delimiter.is_some()
            || self.columns.is_some()
            || self.decimal_comma
            || self.decimal_point
            || self.empty_is_null
    }
}

/// Whether a [`Source`] gives events or rows, with the options that only that kind has.
#[derive(Clone, Debug, Serialize)]
pub enum SourceKind {
    /// From `sources`.
    Events {
        #[serde(skip_serializing_if = "is_default")]
        tombstones: Tombstones,
    },
    /// From `tables`. A table from a file is always global.
    Table {
        #[serde(skip_serializing_if = "Option::is_none")]
        envelope: Option<Envelope>,
        #[serde(skip_serializing_if = "is_default")]
        global: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        ttl: Option<Millis>,
    },
}

/// Where records come from.
#[derive(Clone, Debug, Serialize)]
pub enum Origin {
    /// At least one topic, each once.
    Topics(Vec<Located<Topic>>),
    Generate(Generator),
    /// Tables only. Relative to the topology file; whether `..` leaves the watched folder is not checked here.
    File(PathBuf),
}

/// Generated records, for demos and tests.
#[derive(Clone, Debug, Serialize)]
pub struct Generator {
    /// The time between records: one second by default, and never zero.
    #[serde(skip_serializing_if = "is_default_every")]
    pub every: Millis,
    /// At least 1.
    #[serde(skip_serializing_if = "is_default_partitions")]
    pub partitions: u32,
    /// How many records to generate. With `None`, the generator never ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Expression>,
    pub value: Shape,
}

/// How values are encoded. Paths are relative to the topology file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub enum Format {
    #[default]
    Json,
    Text,
    Bytes,
    /// At least one column, each once.
    Csv {
        columns: Vec<String>,
        #[serde(skip_serializing_if = "is_default_delimiter")]
        delimiter: u8,
    },
    /// Without a `schema` file, schemas come from the Schema Registry.
    Avro {
        #[serde(skip_serializing_if = "Option::is_none")]
        schema: Option<PathBuf>,
    },
    /// Without a `schema` file, schemas come from the Schema Registry. A `schema` always has a `message`.
    Protobuf {
        #[serde(skip_serializing_if = "Option::is_none")]
        schema: Option<PathBuf>,
        #[serde(skip_serializing_if = "Option::is_none")]
        message: Option<String>,
    },
}

impl Format {
    /// The word that the file uses for it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Json => "json",
            Self::Text => "text",
            Self::Bytes => "bytes",
            Self::Csv { .. } => "csv",
            Self::Avro { .. } => "avro",
            Self::Protobuf { .. } => "protobuf",
        }
    }
}

/// How keys are encoded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub enum KeyFormat {
    #[default]
    Text,
    Long,
    Int,
    Bytes,
    /// Never `Format::Text` or `Format::Bytes`.
    Encoded(Format),
}

impl KeyFormat {
    /// The word that the file uses for it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Long => "long",
            Self::Int => "int",
            Self::Bytes => "bytes",
            Self::Encoded(format) => format.name(),
        }
    }
}

/// The unit of an event time that is a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum TimeUnit {
    Seconds,
    Millis,
    Micros,
    Nanos,
}

/// Where a topology with no progress begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum Start {
    #[default]
    Earliest,
    Latest,
    Time(Millis),
}

/// What a source does with a record whose value is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum Tombstones {
    #[default]
    Skip,
    Keep,
}

/// A wrapper around each change of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Envelope {
    Debezium,
}

fn is_default_idle_after(idle_after: &Millis) -> bool {
    *idle_after == DEFAULT_IDLE_AFTER
}

fn is_default_max_ahead(max_ahead: &Millis) -> bool {
    *max_ahead == DEFAULT_MAX_AHEAD
}

fn is_default_every(every: &Millis) -> bool {
    *every == DEFAULT_GENERATE_EVERY
}

fn is_default_partitions(partitions: &u32) -> bool {
    *partitions == DEFAULT_GENERATE_PARTITIONS
}

fn is_default_delimiter(delimiter: &u8) -> bool {
    *delimiter == DEFAULT_DELIMITER
}
