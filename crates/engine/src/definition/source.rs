//! Sources and tables, and the formats of their records.

use std::path::PathBuf;

use serde::Serialize;

use super::{At, Expression, Located, Shape};
use anabranch_types::{Millis, Name, Topic};

/// An entry of `sources` or of `tables`.
#[derive(Clone, Debug, Serialize)]
pub struct Source {
    pub name: Name,
    #[serde(skip)]
    pub at: At,
    pub kind: SourceKind,
    pub origin: Located<Origin>,
    /// A default has the place of the source's name, here and in `key_format`.
    pub format: Located<Format>,
    pub key_format: Located<KeyFormat>,
    /// Replaces the record's key. A table from a file always has one.
    pub key: Option<Expression>,
    /// Event time; with none, the record's timestamp.
    pub time: Option<Expression>,
    /// Only with `time`. With none, numbers are milliseconds, and implausible ones are errors.
    pub time_unit: Option<TimeUnit>,
    pub start: Start,
    pub repartition: bool,
    pub idle_after: Millis,
    pub advance_when_idle: bool,
    pub max_ahead: Millis,
    /// Only for a table from a file. Left out where there are none, so that they change no other revision.
    #[serde(skip_serializing_if = "FileOptions::is_default")]
    pub file_options: FileOptions,
}

/// How to read a table's file. They are named after the flags of `produce`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct FileOptions {
    pub encoding: Option<Located<String>>,
    pub skip_lines: u64,
    pub delimiter: Option<u8>,
    pub columns: Option<Vec<String>>,
    pub decimal_comma: bool,
    pub decimal_point: bool,
    /// `empty: null`.
    pub empty_is_null: bool,
}

impl FileOptions {
    fn is_default(&self) -> bool {
        self.encoding.is_none() && self.skip_lines == 0 && !self.has_any_for_cells()
    }

    /// Whether any is given that only a CSV file can have.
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
    Events { tombstones: Tombstones },
    /// From `tables`. One from a file is always global.
    Table { envelope: Option<Envelope>, global: bool, ttl: Option<Millis> },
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

/// Made-up records.
#[derive(Clone, Debug, Serialize)]
pub struct Generator {
    /// The time between records: one second by default, and never zero.
    pub every: Millis,
    /// At least 1.
    pub partitions: u32,
    /// With none, it never ends.
    pub count: Option<u64>,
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
        delimiter: u8,
    },
    /// With no schema, through the Schema Registry.
    Avro {
        schema: Option<PathBuf>,
    },
    /// With no schema, through the Schema Registry. A schema always comes with a message.
    Protobuf {
        schema: Option<PathBuf>,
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
