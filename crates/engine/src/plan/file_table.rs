//! Loads a table from a `file` into the plan, so that a bad row rejects the topology instead of failing a task.
//!
//! Plans that load the same file in the same way share one copy of its rows.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::planner::Planner;
use super::table::ReplicatedTable;
use super::{Result, files};
use crate::definition::wording::advice;
use crate::definition::{FileOptions, Format, Located, Source, SourceKind};
use crate::expr::{self, EvalBudget, Expr};
use crate::format::json;
use crate::input::{Content, DecimalMark, FileFormat, ReadOptions, Reader};
use crate::operator::table::{FileTable, FileTableBuilder, RowReader};
use crate::operator::{FieldOrder, SourceSpec};
use crate::record::Value;
use anabranch_types::batch::{WireHeaders, WireRecord};
use anabranch_types::{Millis, Offset, digest_of};

/// Limits the rows after decompression, since a small compressed file can expand without bound.
const MAX_UNPACKED_BYTES: usize = 128 << 20;

/// A table, and the warnings that reading it gave.
type CachedTable = (Weak<FileTable>, Vec<String>);

/// The tables that the plans of this process hold, by digest. The references are weak, so a table is freed with its
/// last plan.
static TABLE_CACHE: Mutex<BTreeMap<u64, CachedTable>> = Mutex::new(BTreeMap::new());

impl Planner<'_> {
    pub fn file_table(&mut self, table: &Source, path: &Path) -> Result<()> {
        let at = &table.origin.at;
        if matches!(table.kind, SourceKind::Table { ttl: Some(_), .. }) {
            return Err(self.error(at, "a table from a `file` has no clock, and so cannot have a `ttl`"));
        }
        if self.definition.flows.is_empty() {
            return Err(self.error(at, "a table from a `file` can only be looked up, and there is no flow to do that"));
        }
        let content = files::content(self.definition, path).map_err(|message| self.error(at, message))?;
        let name = path.display().to_string();
        // A failed export leaves an empty file, which must not silently empty the table.
        if content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content).trim_ascii().is_empty() {
            let advice = "a table with no rows is a header alone, or `[]` in a .json file";
            return Err(self.error(at, format!("{name} is empty; {advice}")));
        }
        let (options, rows) = self.file_readers(table, &name)?;
        let order = rows.spec.key.as_ref().map_or(FieldOrder::AsGiven, |key| key.order.clone());
        let digest = self.replicated_table_digest(digest(table, &rows.spec, &name, content));
        // The digest does not cover what a Rust function does, so a table that may call one is never shared.
        let calls_rust = |expr: &Expr| self.extensions.functions.keys().any(|name| expr.canonical().contains(name));
        let is_shared = !expressions(&rows.spec).any(calls_rust);

        let known =
            TABLE_CACHE.lock().get(&digest).and_then(|(table, warnings)| Some((table.upgrade()?, warnings.clone())));
        let (loaded, warnings) = match known.filter(|_| is_shared) {
            Some(known) => known,
            None => load(&name, content, &options, rows, digest).map_err(|message| self.error(at, message))?,
        };
        if is_shared {
            let mut all = TABLE_CACHE.lock();
            all.retain(|_, (table, _)| table.strong_count() > 0);
            all.insert(digest, (Arc::downgrade(&loaded), warnings.clone()));
        }
        self.warnings.extend(warnings.into_iter().map(|warning| self.definition.diagnostic(at, warning)));
        self.shared.insert(table.name.clone(), ReplicatedTable::File(loaded, order));
        Ok(())
    }

    /// Returns the options that split the file into records, and the reader that turns those records into rows.
    fn file_readers(&self, table: &Source, name: &str) -> Result<(ReadOptions, RowReader)> {
        let given = &table.file_options;
        let encoding =
            given.encoding.as_ref().map(|label| label.parse().map_err(|cause: String| self.error(&label.at, cause)));
        let mut options = ReadOptions {
            encoding: encoding.transpose()?,
            skip_lines: given.skip_lines,
            delimiter: given.delimiter,
            columns: given.columns.clone(),
            decimal_mark: given
                .decimal_comma
                .then_some(DecimalMark::Comma)
                .or(given.decimal_point.then_some(DecimalMark::Point)),
            empty_is_null: given.empty_is_null,
            is_fixed: true,
            ..ReadOptions::default()
        };
        let value = match &table.format.value {
            Format::Json => Format::Json,
            Format::Text => {
                options.format = Some(FileFormat::Text);
                Format::Text
            }
            Format::Csv { columns, delimiter } => {
                options.format = Some(FileFormat::Csv);
                (options.columns, options.delimiter) = (Some(columns.clone()), Some(*delimiter));
                Format::Json
            }
            other => {
                let message =
                    format!("a `file` holds CSV, JSON or text, and cannot have the format `{}`", other.name());
                return Err(self.error(&table.format.at, message));
            }
        };

        // Options such as `delimiter` only apply to CSV, so they either select that format or are a mistake.
        match options.format.or(FileFormat::of_file(name)) {
            _ if !given.has_any_for_cells() => {}
            Some(FileFormat::Csv | FileFormat::Tsv) => {}
            // Exports are often called .txt or .dat.
            None | Some(FileFormat::Text) if value == Format::Json => options.format = Some(FileFormat::Csv),
            _ => {
                let keys = "`delimiter`, `columns`, `decimal_comma`, `decimal_point` and `empty`";
                return Err(self.error(&table.origin.at, format!("{name} is not read as CSV, which {keys} are for")));
            }
        }
        let encoding = self.encoding(&table.key_format, &Located { value, at: table.format.at }, false)?;
        Ok((options, self.row_reader(table, &encoding)?))
    }
}

fn expressions(spec: &SourceSpec) -> impl Iterator<Item = &Expr> {
    spec.key.iter().map(|key| &key.expr).chain(&spec.time)
}

/// A digest of everything that the rows depend on. The table's name is left out, since it changes no row.
///
/// A lookup stores this digest, and joins all its rows again when the digest changes. So the encoding is frozen, and
/// does not follow the definition's types. A new option must go in only when it is not at its default.
fn digest(table: &Source, spec: &SourceSpec, name: &str, content: &[u8]) -> u64 {
    #[derive(Serialize)]
    enum FrozenFormat<'a> {
        Json,
        Text,
        Other,
        Csv(&'a [String], u8),
    }
    let format = match &table.format.value {
        Format::Json => FrozenFormat::Json,
        Format::Text => FrozenFormat::Text,
        Format::Csv { columns, delimiter } => FrozenFormat::Csv(columns, *delimiter),
        _ => FrozenFormat::Other,
    };
    let envelope = if let SourceKind::Table { envelope, .. } = table.kind { envelope } else { None };
    // A table from a file is always a table (variant 1), is always global, and has no `ttl`.
    let kind = (1_u8, envelope, true, None::<Millis>);
    let FileOptions { encoding, skip_lines, delimiter, columns, decimal_comma, decimal_point, empty_is_null } =
        &table.file_options;
    let file_options = (encoding, skip_lines, delimiter, columns, decimal_comma, decimal_point, empty_is_null);
    let expressions: Vec<_> = expressions(spec).map(Expr::canonical).collect();
    digest_of(&(kind, format, file_options, table.time_unit, expressions, name, &Sha256::digest(content)[..]))
}

/// Reads every row of the file. Returns the table and the reader's warnings.
fn load(
    name: &str,
    content: &[u8],
    options: &ReadOptions,
    mut rows: RowReader,
    digest: u64,
) -> std::result::Result<(Arc<FileTable>, Vec<String>), String> {
    let (mut reader, spec) =
        (Reader::new(name, content, options).map_err(|error| error.to_string())?, rows.spec.clone());
    let mut table = FileTableBuilder::new(digest, reader.content() == Content::Cells, spec.time.is_some());
    let (mut unpacked_bytes, mut offset) = (0, Offset(0));
    while let Some(record) = reader.next().transpose().map_err(|error| error.to_string())? {
        let (value, line) = (record.value.as_deref(), reader.line());
        unpacked_bytes += 1 + value.map_or(0, <[u8]>::len);
        if unpacked_bytes > MAX_UNPACKED_BYTES {
            let limit = MAX_UNPACKED_BYTES >> 20;
            return Err(format!(
                "{name}:{line}: the rows are larger than the limit of {limit} MiB; put them in a topic"
            ));
        }
        let wire = WireRecord { offset, timestamp: 0, key: None, value, headers: WireHeaders::default() };
        let source = expr::Source { topic: name, partition: 0, offset: offset.0 };
        let added = rows
            .read(&wire, source, &EvalBudget::default())
            .and_then(|change| change.map_or(Ok(()), |change| table.add(&change)));
        added.map_err(|error| format!("{name}:{line}: {error}{}", column_hint(&error.to_string(), value, &spec)))?;
        offset = offset.next();
    }
    Ok((Arc::new(table.finish()), reader.take_warnings().iter().map(ToString::to_string).collect()))
}

/// Suggests a similar column of `row`, if `error` is about a column that the row does not have.
fn column_hint(error: &str, row: Option<&[u8]>, spec: &SourceSpec) -> String {
    let Some(Ok(Value::Map(row))) = row.map(json::parse) else { return String::new() };
    let mut wanted = expressions(spec).flat_map(|expr| expr.reads().fields());
    let absent = wanted.find(|name| row.get(name).is_none() && error.contains(&format!("`{name}`")));
    absent.map_or_else(String::new, |name| advice(name, row.fields().iter().map(|(column, _)| column.as_str())))
}
