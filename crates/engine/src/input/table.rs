//! CSV and TSV: each row becomes a JSON object of text cells.

use super::dialect;
use super::error::{FileFault, excerpt};
use super::header::Header;
use super::numbers::Numbers;
use super::options::{DecimalMark, FileFormat, ReadOptions};
use super::row::{Row, next_row};
use super::totals::Totals;
use super::window::TextWindow;
use crate::record::write_json_string;

/// A table whose header has been read.
pub(super) struct Table {
    header: Header,
    pub numbers: Numbers,
    totals: Totals,
    empty_is_null: bool,
}

impl Table {
    pub fn open(
        window: &mut TextWindow,
        format: FileFormat,
        options: &ReadOptions,
        warnings: &mut Vec<FileFault>,
    ) -> Result<Self, FileFault> {
        refuse_other_content(window)?;
        let named = options.delimiter.or(take_excel_hint(window));
        if options.columns.is_none() {
            refuse_control_characters(window, named)?;
        }
        let delimiter = match named {
            Some(delimiter) if delimiter.is_ascii() && !b"\"\r\n".contains(&delimiter) => delimiter,
            Some(_) => {
                return Err(FileFault::whole("the delimiter must be an ASCII character, and no quote or line end"));
            }
            None if format == FileFormat::Tsv => dialect::find_delimiter(window, Some(b'\t'))?,
            None => {
                dialect::find_delimiter(window, (options.decimal_mark == Some(DecimalMark::Comma)).then_some(b';'))?
            }
        };
        let header = Header::take(window, delimiter, options.columns.as_deref(), warnings)?;
        let numbers = Numbers::of(window, delimiter, header.columns.len(), options.decimal_mark);
        let totals = Totals::new(header.columns.len(), numbers.notation);
        Ok(Self { header, numbers, totals, empty_is_null: options.empty_is_null })
    }

    /// The next row as JSON, and the line it starts on.
    pub fn next(
        &mut self,
        window: &mut TextWindow,
        warnings: &mut Vec<FileFault>,
    ) -> Result<Option<(u64, Vec<u8>)>, FileFault> {
        warnings.extend(self.numbers.doubt.take());
        loop {
            let read = next_row(window, self.header.delimiter, self.header.columns.len(), |line, row| {
                if self.header.cells.len() > 1 && row.cells == self.header.cells {
                    warnings.push(FileFault::at(line, "skipped a repeat of the header"));
                    return Ok(None);
                }
                warnings.extend(self.totals.add(row, line));
                Ok(Some((line, self.to_json(row, line)?)))
            })?;
            match read {
                Some(None) => {}
                Some(record) => return Ok(record),
                None => {
                    warnings.extend(self.totals.finish());
                    return Ok(None);
                }
            }
        }
    }

    fn to_json(&self, row: &Row, line: u64) -> Result<Vec<u8>, FileFault> {
        let columns = &self.header.columns;
        let named = columns.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let mut extra = row.cells.iter().skip(columns.len());
        if row.cells.len() < named || extra.any(|cell| !cell.is_empty()) {
            return Err(self.header.wrong_width(line, row.cells.len(), named));
        }
        let mut json = Vec::with_capacity(2 * row.length_bytes);
        for (index, (name, cell)) in columns.iter().zip(&row.cells).enumerate() {
            if !name.is_empty() {
                json.push(if json.is_empty() { b'{' } else { b',' });
                write_json_string(name, &mut json);
                json.push(b':');
                match cell.is_empty() && self.empty_is_null {
                    true => json.extend_from_slice(b"null"),
                    false => write_json_string(&self.numbers.rewrite(index, cell), &mut json),
                }
            } else if !cell.is_empty() {
                let header = self.header.line.map_or_else(String::new, |line| format!(" on line {line}"));
                let cause =
                    format!("column {} holds `{}` but has no name in the header{header}", index + 1, excerpt(cell));
                let advice = |option| format!("name it, or use `{option}` if the header is further down");
                return Err(FileFault::at(line, cause).advising(advice("--skip-lines"), advice("skip_lines")));
            }
        }
        json.push(b'}');
        Ok(json)
    }
}

/// Consumes a first line such as `sep=;`, which tells Excel the delimiter.
fn take_excel_hint(window: &mut TextWindow) -> Option<u8> {
    let [b's', b'e', b'p', b'=', delimiter, rest @ ..] = window.rest().as_bytes() else { return None };
    let (delimiter, length) = (*delimiter, "sep=;".len() + window.line_ends().length(rest)?);
    window.consume(length);
    Some(delimiter)
}

/// Anything can be read as a table of one column, so what is plainly something else is refused first.
fn refuse_other_content(window: &TextWindow) -> Result<(), FileFault> {
    let text = window.rest().trim_start();
    let start: String = text.chars().filter(|c| !c.is_whitespace()).take(9).collect::<String>().to_ascii_lowercase();
    let line = window.line_at(window.rest().len() - text.len());
    let message = if start.starts_with("{\"") || start.starts_with("[{") {
        let fault = FileFault::at(line, "this is JSON, not a table");
        return Err(fault.advising("use `--format json`", "its name must end in .json or .jsonl"));
    } else if start.starts_with("```") {
        "this is a Markdown code fence; remove it"
    } else if ["<!doctype", "<html", "<?xml"].iter().any(|tag| start.starts_with(tag)) {
        "this is HTML or XML, not a table"
    } else {
        return Ok(());
    };
    Err(FileFault::at(line, message))
}

/// Refuses a header with control characters. They may be its delimiters, as in the files that Hive writes.
fn refuse_control_characters(window: &TextWindow, delimiter: Option<u8>) -> Result<(), FileFault> {
    let first = window.rest().lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
    if first.bytes().all(|byte| byte >= b' ' || byte.is_ascii_whitespace() || Some(byte) == delimiter) {
        return Ok(());
    }
    let fault = FileFault::at(window.line(), "the header holds control characters");
    Err(fault.advising("if they separate cells, give `--delimiter`", "if they separate cells, give `delimiter`"))
}
