//! Sources and tables.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use super::millis;

/// Where a source or a table gets its records.
#[derive(Clone, Debug)]
#[must_use]
pub struct Source(pub(super) Value);

/// Made-up records, for demos.
#[derive(Clone, Debug)]
#[must_use]
pub struct Generator(Value);

/// How values are written in a topic. The formats with options have a function that makes them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// The default.
    Json,
    /// UTF-8 text.
    Text,
    /// Any bytes.
    Bytes,
    /// One line of CSV.
    #[non_exhaustive]
    Csv {
        /// The names of its cells.
        columns: Vec<String>,
        /// One ASCII character.
        delimiter: char,
    },
    /// Avro.
    #[non_exhaustive]
    Avro {
        /// The path of a [file](super::TopologyBuilder::file) with the schema. With none, it is in the registry.
        #[serde(skip_serializing_if = "Option::is_none")]
        schema: Option<String>,
    },
    /// Protobuf.
    #[non_exhaustive]
    Protobuf {
        /// The path of a [file](super::TopologyBuilder::file) with the schema. With none, it is in the registry.
        #[serde(skip_serializing_if = "Option::is_none")]
        schema: Option<String>,
        /// The name of the message, which a schema from a file needs.
        #[serde(skip_serializing_if = "Option::is_none")]
        message: Option<String>,
    },
}

/// How keys are written in a topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KeyFormat {
    /// The default.
    Text,
    /// Eight bytes, as Kafka's `LongSerializer` writes them.
    Long,
    /// Four bytes, as Kafka's `IntegerSerializer` writes them.
    Int,
    /// Any bytes.
    Bytes,
    /// As a value would be.
    #[serde(untagged)]
    Encoded(Format),
}

/// What a number from [`Source::time`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum TimeUnit {
    /// Seconds.
    #[serde(rename = "s")]
    Seconds,
    /// Milliseconds, the default.
    #[serde(rename = "ms")]
    Millis,
    /// Microseconds.
    #[serde(rename = "us")]
    Micros,
    /// Nanoseconds.
    #[serde(rename = "ns")]
    Nanos,
}

/// Where a topology with no progress begins to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Start {
    /// At the oldest record, the default.
    Earliest,
    /// After the newest record.
    Latest,
    /// At this time, in milliseconds since the Unix epoch.
    #[serde(untagged)]
    Time(i64),
}

impl Format {
    /// CSV with these columns, and one ASCII character between its cells.
    pub fn csv(columns: impl IntoIterator<Item = impl Into<String>>, delimiter: char) -> Self {
        Self::Csv { columns: columns.into_iter().map(Into::into).collect(), delimiter }
    }

    /// Avro, with the schema in a [file](super::TopologyBuilder::file) or else in the registry.
    pub fn avro(schema: Option<&str>) -> Self {
        Self::Avro { schema: schema.map(Into::into) }
    }

    /// Protobuf, with the schema in a [file](super::TopologyBuilder::file), which needs the name of the `message`, or
    /// else in the registry.
    pub fn protobuf(schema: Option<&str>, message: Option<&str>) -> Self {
        Self::Protobuf { schema: schema.map(Into::into), message: message.map(Into::into) }
    }
}

impl Source {
    /// Reads one topic.
    pub fn topic(topic: &str) -> Self {
        Self::topics([topic])
    }

    /// Reads several topics as one.
    pub fn topics(topics: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(json!({"topic": topics.into_iter().map(Into::into).collect::<Vec<String>>()}))
    }

    /// For a table: reads the rows, each with the key that the expression gives, from what
    /// [`TopologyBuilder::file`](super::TopologyBuilder::file) has for `path`.
    pub fn file(path: &str, key: &str) -> Self {
        Self(json!({"file": path, "key": key}))
    }

    /// Makes its own records.
    pub fn generate(generator: Generator) -> Self {
        Self(json!({"generate": generator.0}))
    }

    options! {
        /// How values are read.
        format(format: Format) => "format": json!(format);
        /// How keys are read.
        key_format(format: KeyFormat) => "key_format": json!(format);
        /// An expression that replaces the record's key.
        key(expression: &str) => "key": expression;
        /// An expression for the event time, in place of the record's timestamp.
        time(expression: &str) => "time": expression;
        /// What a number from [`time`](Self::time) counts.
        time_unit(unit: TimeUnit) => "time_unit": json!(unit);
        /// Where to begin if there is no progress.
        start(start: Start) => "start": json!(start);
        /// For a source: passes null values on.
        keep_tombstones() => "tombstones": "keep";
        /// Says that the topic is not partitioned by murmur2 of its keys, or has another partition count than what it
        /// is joined with.
        repartition() => "repartition": true;
        /// How long a partition may be silent before it stops holding the watermark back.
        idle_after(silence: Duration) => "idle_after": millis(silence);
        /// Moves the watermark with the wall clock while every partition is idle.
        advance_when_idle() => "advance_when_idle": true;
        /// How far past the wall clock a record may move the watermark.
        max_ahead(lead: Duration) => "max_ahead": millis(lead);
        /// For a table: reads Debezium's change events.
        debezium() => "envelope": "debezium";
        /// For a table: has every instance hold all of it.
        global() => "global": true;
        /// For a table: deletes a row once the watermark is this far past its time.
        ttl(age: Duration) => "ttl": millis(age);
        /// For a table from a file with no byte-order mark: its encoding, such as `windows-1252`.
        encoding(label: &str) => "encoding": label;
        /// For a table from a file: how many lines to pass over at the top.
        skip_lines(count: u32) => "skip_lines": count;
        /// For a table from a file: the ASCII character between its cells.
        delimiter(delimiter: char) => "delimiter": json!(delimiter);
        /// For a table from a file with no header: the names of its columns.
        columns(names: &[&str]) => "columns": json!(names);
        /// For a table from a file: reads `1.250,5` as `1250.5`.
        decimal_comma() => "decimal_comma": true;
        /// For a table from a file: reads `1,250.5` as `1250.5`.
        decimal_point() => "decimal_point": true;
        /// For a table from a file: makes each empty cell null.
        empty_null() => "empty": "null";
    }
}

impl Generator {
    /// Records whose value is the shape `value`, which sees `sequence` and `random()`.
    pub fn new(value: impl Into<Value>) -> Self {
        Self(json!({"value": value.into()}))
    }

    options! {
        /// The time between two records.
        every(pause: Duration) => "every": millis(pause);
        /// An expression for the key.
        key(expression: &str) => "key": expression;
        /// How many partitions to spread the records over.
        partitions(count: u32) => "partitions": count;
        /// Ends after this many records.
        count(count: u64) => "count": count;
    }
}
