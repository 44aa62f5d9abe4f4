//! Reads a table from a `file` into the plan. Whatever is wrong with a row is a mistake at load.

use std::path::Path;
use std::sync::Arc;

use super::builder::Builder;
use super::table::Shared;
use super::{Result, files};
use crate::definition::{Format, Located, Source, SourceKind};
use crate::expr::{self, Budget};
use crate::input::{FileFormat, ReadOptions, Reader};
use crate::model::{Offset, digest_of};
use crate::operator::table::{FileTable, RowReader};
use crate::record::batch::{WireHeaders, WireRecord};

/// A packed file can hold far more than its size.
const MAX_UNPACKED_BYTES: usize = 128 << 20;

impl Builder<'_> {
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
        // That is what an export leaves when it fails.
        if content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content).trim_ascii().is_empty() {
            let advice = "a table with no rows is a header alone, or `[]` in a .json file";
            return Err(self.error(at, format!("{name} is empty; {advice}")));
        }
        let (options, mut rows) = self.file_readers(table)?;
        let mut reader =
            Reader::new(&name, &content[..], &options).map_err(|error| self.error(at, error.to_string()))?;
        let mut loaded = FileTable::new(digest_of(&(table, &self.definition.vars, content)));
        let (mut unpacked_bytes, mut offset) = (0, Offset(0));
        while let Some(record) = reader.next().transpose().map_err(|error| self.error(at, error.to_string()))? {
            let refuse =
                |cause: &dyn ToString| self.error(at, format!("{name}:{}: {}", reader.line(), cause.to_string()));
            let value = record.value.as_deref();
            unpacked_bytes += 1 + value.map_or(0, <[u8]>::len);
            if unpacked_bytes > MAX_UNPACKED_BYTES {
                let limit = MAX_UNPACKED_BYTES >> 20;
                return Err(refuse(&format!("the rows are larger than the limit of {limit} MiB; put them in a topic")));
            }
            let wire = WireRecord { offset, timestamp: 0, key: None, value, headers: WireHeaders::default() };
            let source = expr::Source { topic: &name, partition: 0, offset: offset.0 };
            if let Some(change) = rows.read(&wire, source, &Budget::default()).map_err(|error| refuse(&error))? {
                loaded.add(&change, table.time.is_some()).map_err(|error| refuse(&error))?;
            }
            offset = offset.next();
        }
        let warnings = reader.take_warnings().into_iter();
        self.warnings.extend(warnings.map(|warning| self.definition.diagnostic(at, warning.to_string())));
        self.shared.insert(table.name.clone(), Shared::File(Arc::new(loaded.finish())));
        Ok(())
    }

    /// How to cut the file into records, and how to make rows of those.
    fn file_readers(&self, table: &Source) -> Result<(ReadOptions, RowReader)> {
        let mut options = ReadOptions { is_fixed: true, ..ReadOptions::default() };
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
        let encoding = self.encoding(&table.key_format, &Located { value, at: table.format.at }, false)?;
        Ok((options, self.row_reader(table, &encoding)?))
    }
}
