//! The entries of `sources` and `tables`, and formats.

use super::names::distinct;
use super::{Item, Options};
use crate::definition::diagnostic::Result;
use crate::definition::source::{
    DEFAULT_DELIMITER, DEFAULT_GENERATE_EVERY, DEFAULT_GENERATE_PARTITIONS, DEFAULT_IDLE_AFTER, DEFAULT_MAX_AHEAD,
};
use crate::definition::{
    Envelope, FileOptions, Format, Generator, KeyFormat, Located, Origin, Source, SourceKind, Start, TimeUnit,
    Tombstones,
};

const KEYS: &[&str] = &[
    "topic",
    "format",
    "time",
    "generate",
    "file",
    "key_format",
    "key",
    "envelope",
    "time_unit",
    "start",
    "tombstones",
    "repartition",
    "global",
    "ttl",
    "idle_after",
    "advance_when_idle",
    "max_ahead",
];
/// Only for a table from a `file`.
const FILE_KEYS: &[&str] =
    &["encoding", "skip_lines", "delimiter", "columns", "decimal_comma", "decimal_point", "empty"];
/// Each partition is a task, so a typo of a few digits must not create millions of tasks.
pub const PARTITION_LIMIT: u32 = 10_000;

pub fn source(item: Item<'_>) -> Result<Source> {
    let options = item.options(KEYS)?;
    options.refuse(
        &["file", "envelope", "global", "ttl"],
        "is only for tables; move this entry to `tables`, or remove it",
    )?;
    let tombstones = options.choice("tombstones", &[("skip", Tombstones::Skip), ("keep", Tombstones::Keep)])?;
    let origin = options.exactly_one(&["topic", "generate"])?;
    common(item, &options, origin, SourceKind::Events { tombstones })
}

pub fn table(item: Item<'_>) -> Result<Source> {
    let has_file = item.entries("a map").is_ok_and(|entries| entries.iter().any(|entry| entry.key == "file"));
    let options = item.options(&[KEYS, if has_file { FILE_KEYS } else { &[] }].concat())?;
    options.refuse(&["tombstones"], "is only for sources; in a table a null value always deletes its row")?;
    let origin = options.exactly_one(&["topic", "file", "generate"])?;
    let is_file = origin.key == "file";
    let global = options.optional("global", Item::flag)?.unwrap_or(is_file);
    if is_file && !global {
        options.refuse(&["global"], "cannot be turned off for a table from a `file`")?;
    }
    if is_file && options.get("key").is_none() {
        return Err(item.key_at.mistake("a table from a `file` needs `key`, such as `key: value.id`"));
    }
    if global && options.flag("repartition")? {
        options.refuse(&["repartition"], "makes no sense for a global table, of which every instance holds all")?;
    }
    if global && options.flag("advance_when_idle")? {
        let reason = "makes no sense for a global table, whose copies would each expire rows at their own time";
        options.refuse(&["advance_when_idle"], reason)?;
    }
    if global && !is_file && options.optional("start", start)? == Some(Start::Latest) {
        let reason = "cannot be `latest` for a global table, which each instance reads anew whenever it starts";
        options.refuse(&["start"], &format!("{reason}; give a time"))?;
    }
    let envelope = options.optional("envelope", |item| item.choice(&[("debezium", Envelope::Debezium)]))?;
    let ttl = options.optional("ttl", Item::positive_duration)?;
    common(item, &options, origin, SourceKind::Table { envelope, global, ttl })
}

/// Reads the options that sources and tables share.
fn common(item: Item<'_>, options: &Options<'_>, origin: Item<'_>, kind: SourceKind) -> Result<Source> {
    const UNITS: &[(&str, TimeUnit)] =
        &[("s", TimeUnit::Seconds), ("ms", TimeUnit::Millis), ("us", TimeUnit::Micros), ("ns", TimeUnit::Nanos)];
    if origin.key != "topic" {
        options.refuse(&["start"], "only applies to a `topic`")?;
    }
    if options.get("time").is_none() {
        options.refuse(&["time_unit"], "needs `time`; a record's own timestamp is always in milliseconds")?;
    }
    let (format, key_format) = formats(options)?;
    Ok(Source {
        name: item.key_name()?,
        at: item.key_at,
        kind,
        origin: Located { value: read_origin(origin)?, at: origin.key_at },
        format,
        key_format,
        key: options.expression("key")?,
        time: options.optional("time", Item::expression)?,
        time_unit: options.optional("time_unit", |item| item.choice(UNITS))?,
        start: options.optional("start", start)?.unwrap_or_default(),
        repartition: options.flag("repartition")?,
        idle_after: options.optional("idle_after", Item::duration)?.unwrap_or(DEFAULT_IDLE_AFTER),
        advance_when_idle: options.flag("advance_when_idle")?,
        max_ahead: options.optional("max_ahead", Item::duration)?.unwrap_or(DEFAULT_MAX_AHEAD),
        file_options: file_options(options)?,
    })
}

fn file_options(options: &Options<'_>) -> Result<FileOptions> {
    if options.flag("decimal_comma")? && options.flag("decimal_point")? {
        options.refuse(&["decimal_point"], "contradicts `decimal_comma`; give one of them")?;
    }
    if options.get("format").is_some_and(Item::is_map) {
        options.refuse(&["delimiter", "columns"], "cannot be given beside a `format` that has its own")?;
    }
    // YAML's null is the value here, and not a sign that the key is absent.
    let empty =
        |item: Item<'_>| if item.node.is_null() { Ok(true) } else { item.choice(&[("null", true), ("text", false)]) };
    Ok(FileOptions {
        encoding: options.optional("encoding", |item| Ok(item.locate(item.text()?)))?,
        skip_lines: options.optional("skip_lines", |item| item.whole_number(0..=u64::from(u32::MAX)))?.unwrap_or(0),
        delimiter: options.optional("delimiter", delimiter)?,
        columns: options.optional("columns", columns)?,
        decimal_comma: options.flag("decimal_comma")?,
        decimal_point: options.flag("decimal_point")?,
        empty_is_null: options.given("empty").map_or(Ok(false), empty)?,
    })
}

fn columns(item: Item<'_>) -> Result<Vec<String>> {
    let columns = item.one_or_more(|column| Ok(column.locate(column.text()?)))?;
    distinct("column", columns.iter().map(|column| (column.as_str(), column.at)))?;
    Ok(columns.into_iter().map(|column| column.value).collect())
}

fn delimiter(item: Item<'_>) -> Result<u8> {
    match item.text()?.as_bytes() {
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err(item.expected("one ASCII character, such as \";\" or \"\\t\"")),
    }
}

fn read_origin(item: Item<'_>) -> Result<Origin> {
    match item.key {
        "topic" => {
            let topics = item.one_or_more(Item::topic)?;
            distinct("topic", topics.iter().map(|topic| (topic.as_str(), topic.at)))?;
            Ok(Origin::Topics(topics))
        }
        "file" => Ok(Origin::File(item.path()?)),
        _ => {
            let options = item.options(&["every", "key", "value", "partitions", "count"])?;
            Ok(Origin::Generate(Generator {
                every: options.optional("every", Item::positive_duration)?.unwrap_or(DEFAULT_GENERATE_EVERY),
                partitions: options
                    .optional("partitions", |item| item.whole_number(1..=PARTITION_LIMIT))?
                    .unwrap_or(DEFAULT_GENERATE_PARTITIONS),
                count: options.optional("count", |item| item.whole_number(0..=i64::MAX.unsigned_abs()))?,
                key: options.expression("key")?,
                value: options.require("value")?.shape()?,
            }))
        }
    }
}

fn start(item: Item<'_>) -> Result<Start> {
    if item.text()?.starts_with(|character: char| character.is_ascii_digit() || character == '-') {
        return Ok(Start::Time(item.time()?));
    }
    item.choice(&[("earliest", Start::Earliest), ("latest", Start::Latest)])
}

/// The `format` and `key_format` of a source or an output.
pub fn formats(options: &Options<'_>) -> Result<(Located<Format>, Located<KeyFormat>)> {
    let value = options.optional("format", |item| Ok(item.locate(format(item)?)))?;
    let key = options.optional("key_format", |item| Ok(item.locate(key_format(item)?)))?;
    let at = options.at();
    Ok((value.unwrap_or(Located { value: Format::Json, at }), key.unwrap_or(Located { value: KeyFormat::Text, at })))
}

pub fn format(item: Item<'_>) -> Result<Format> {
    if item.is_map() {
        const KINDS: &[&str] = &["csv", "avro", "protobuf"];
        return format_with_options(item.options(KINDS)?.exactly_one(KINDS)?);
    }
    let format = item.choice(&[
        ("json", Some(Format::Json)),
        ("text", Some(Format::Text)),
        ("bytes", Some(Format::Bytes)),
        ("csv", None),
        ("avro", Some(Format::Avro { schema: None })),
        ("protobuf", Some(Format::Protobuf { schema: None, message: None })),
    ])?;
    format.ok_or_else(|| item.mistake("`csv` needs its columns: write `{csv: {columns: [a, b]}}`"))
}

fn format_with_options(item: Item<'_>) -> Result<Format> {
    match item.key {
        "csv" => {
            let options = item.options(&["columns", "delimiter"])?;
            let (columns, delimiter) =
                (columns(options.require("columns")?)?, options.optional("delimiter", delimiter)?);
            Ok(Format::Csv { columns, delimiter: delimiter.unwrap_or(DEFAULT_DELIMITER) })
        }
        "avro" => Ok(Format::Avro { schema: item.options(&["schema"])?.optional("schema", Item::path)? }),
        _ => {
            let options = item.options(&["schema", "message"])?;
            let schema = options.optional("schema", Item::path)?;
            if schema.is_some() {
                options.require("message")?.text()?;
            }
            Ok(Format::Protobuf { schema, message: options.optional("message", Item::text)? })
        }
    }
}

pub fn key_format(item: Item<'_>) -> Result<KeyFormat> {
    let words = [
        ("text", Some(KeyFormat::Text)),
        ("long", Some(KeyFormat::Long)),
        ("int", Some(KeyFormat::Int)),
        ("bytes", Some(KeyFormat::Bytes)),
        ("json", None),
        ("csv", None),
        ("avro", None),
        ("protobuf", None),
    ];
    let plain = if item.is_map() { None } else { item.choice(&words)? };
    plain.map_or_else(|| format(item).map(KeyFormat::Encoded), Ok)
}
