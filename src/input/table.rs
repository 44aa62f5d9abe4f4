//! CSV and TSV: each row becomes a JSON object of text cells.

use std::collections::BTreeSet;

use super::dialect::{self, Sample};
use super::error::{Fault, excerpt};
use super::options::{FileFormat, ReadOptions};
use super::row::{Row, RowError};
use super::window::Window;
use crate::record::write_json_string;

const NAME_BY_FLAG: &str = "name the columns, as in `--columns id,name`";
const NAME_BY_FORMAT: &str = "a table with no header needs `format: {csv: {columns: [id, name]}}`";

/// A table whose header has been read.
pub(super) struct Table {
    delimiter: u8,
    /// A column with no name must stay empty.
    columns: Vec<String>,
    /// As the file has it, if it has one.
    header: Vec<String>,
    /// `None` when the user named the columns.
    header_line: Option<u64>,
    /// The line of the latest row, if that row is labelled as a total.
    total_line: Option<u64>,
    empty_is_null: bool,
}

impl Table {
    pub fn open(
        window: &mut Window,
        format: FileFormat,
        options: &ReadOptions,
        warnings: &mut Vec<Fault>,
    ) -> Result<Self, Fault> {
        refuse_other_content(window)?;
        let named = options.delimiter.or(take_excel_hint(window));
        if options.columns.is_none() {
            refuse_control_characters(window, named)?;
        }
        let delimiter = match named {
            Some(delimiter) if delimiter.is_ascii() && !b"\"\r\n".contains(&delimiter) => delimiter,
            Some(_) => return Err(Fault::whole("the delimiter must be an ASCII character, and no quote or line end")),
            None => dialect::find_delimiter(window, (format == FileFormat::Tsv).then_some(b'\t'))?,
        };
        let mut table = Self {
            delimiter,
            columns: Vec::new(),
            header: Vec::new(),
            header_line: None,
            total_line: None,
            empty_is_null: options.empty_is_null,
        };
        match &options.columns {
            Some(columns) => {
                table.columns = columns.clone();
                table.pass_header(window, warnings)?;
            }
            None => table.read_header(window, warnings)?,
        }
        let mut seen = BTreeSet::new();
        if let Some(name) = table.columns.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            let line = table.header_line.unwrap_or(1);
            return Err(Fault::at(line, format!("two columns are named `{}`", excerpt(name))));
        }
        Ok(table)
    }

    /// The next row as JSON, and the line it starts on.
    pub fn next(&mut self, window: &mut Window, warnings: &mut Vec<Fault>) -> Result<Option<(u64, Vec<u8>)>, Fault> {
        loop {
            let read = next_row(window, self.delimiter, self.columns.len(), |line, row| {
                if self.header.len() > 1 && row.cells == self.header {
                    warnings.push(Fault::at(line, "skipped a repeat of the header"));
                    return Ok(None);
                }
                let is_total = ["total", "totals", "grand total"].iter().any(|w| row.cells[0].eq_ignore_ascii_case(w));
                self.total_line = is_total.then_some(line);
                Ok(Some((line, self.to_json(row, line)?)))
            })?;
            match read {
                Some(None) => {}
                Some(record) => return Ok(record),
                None => {
                    let message = "the last row looks like a total, and was read as a record like the others";
                    warnings.extend(self.total_line.take().map(|line| Fault::at(line, message)));
                    return Ok(None);
                }
            }
        }
    }

    /// With named columns, a first row that has those names is a header all the same.
    fn pass_header(&mut self, window: &mut Window, warnings: &mut Vec<Fault>) -> Result<(), Fault> {
        let sample = Sample::take(window, self.delimiter);
        let Some((start, row)) = sample.first() else { return Ok(()) };
        let mut found: Vec<_> = row.cells.iter().map(|cell| cell.trim().to_lowercase()).collect();
        let mut named: Vec<_> = self.columns.iter().map(|name| name.to_lowercase()).collect();
        let (line, end) = (window.line_at(*start), start + row.length_bytes);
        if found == named {
            warnings.push(Fault::at(line, "skipped this line as a header, since it has the names of the columns"));
            self.header = row.cells.iter().map(ToString::to_string).collect();
            window.consume(end);
            return Ok(());
        }
        found.sort();
        named.sort();
        if found != named {
            return Ok(());
        }
        let cause = format!("this header has the columns in another order than `{}`", self.columns.join(","));
        Err(Fault::at(line, cause).advising("leave `--columns` out to go by it", "leave the `format` out to go by it"))
    }

    fn read_header(&mut self, window: &mut Window, warnings: &mut Vec<Fault>) -> Result<(), Fault> {
        let start = Sample::take(window, self.delimiter).find_header(window, warnings)?;
        window.consume(start);
        let sample = Sample::take(window, self.delimiter);
        let repeated = sample.name_among_values().map(excerpt);
        if let Some(start) = sample.second_header() {
            let message = "this row has words where the others have numbers, as units or a second header would; \
                it was read as a record";
            warnings.push(Fault::at(window.line_at(start), message));
        }
        let header = next_row(window, self.delimiter, 0, |line, row| {
            Ok((line, row.cells.iter().map(|name| name.trim().to_owned()).collect::<Vec<_>>()))
        })?;
        let Some((line, mut names)) = header else { return Ok(()) };

        let is_data =
            |(index, name): &(usize, &String)| dialect::is_data(name) || *index == 0 && dialect::is_number(name);
        if let Some((_, name)) = names.iter().enumerate().find(is_data) {
            let fault = Fault::at(line, format!("expected a header, but `{}` looks like data", excerpt(name)));
            let flags = format!("{NAME_BY_FLAG} (and add `--skip-lines {line}` if this line is no record)");
            return Err(fault.advising(flags, NAME_BY_FORMAT));
        }
        if let Some(name) = repeated {
            let doubt = format!("this line was read as the header, but `{name}` is also a value in its column");
            warnings.push(
                Fault::at(line, doubt).advising(format!("if the table has no header, {NAME_BY_FLAG}"), NAME_BY_FORMAT),
            );
        }
        self.header.clone_from(&names);
        // Data frames are saved with their row labels in a first column that has no name.
        if names[0].is_empty() && names[1..].iter().all(|name| !name.is_empty()) {
            names[0] = "_1".to_owned();
        }
        (self.columns, self.header_line) = (names, Some(line));
        Ok(())
    }

    fn to_json(&self, row: &Row, line: u64) -> Result<Vec<u8>, Fault> {
        let named = self.columns.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let mut extra = row.cells.iter().skip(self.columns.len());
        if row.cells.len() < named || extra.any(|cell| !cell.is_empty()) {
            return Err(self.wrong_width(line, row.cells.len(), named));
        }
        let mut json = Vec::with_capacity(2 * row.length_bytes);
        for (index, (name, cell)) in self.columns.iter().zip(&row.cells).enumerate() {
            if !name.is_empty() {
                json.push(if json.is_empty() { b'{' } else { b',' });
                write_json_string(name, &mut json);
                json.push(b':');
                match cell.is_empty() && self.empty_is_null {
                    true => json.extend_from_slice(b"null"),
                    false => write_json_string(cell, &mut json),
                }
            } else if !cell.is_empty() {
                let cause = format!("column {} holds `{}` but has no name in the header", index + 1, excerpt(cell));
                let flags = "name it, or use `--skip-lines` if the header is further down";
                return Err(Fault::at(line, cause).advising(flags, "name it, or remove any line above the header"));
            }
        }
        json.push(b'}');
        Ok(json)
    }

    fn wrong_width(&self, line: u64, cells: usize, columns: usize) -> Fault {
        let found = if cells == 1 { "this row has 1 cell".to_owned() } else { format!("this row has {cells} cells") };
        let Some(header_line) = self.header_line else {
            return Fault::at(line, format!("{found}, but {columns} columns were named"));
        };
        let cause = format!("{found}, but the header on line {header_line} has {columns}");
        if cells < columns {
            return Fault::at(line, cause);
        }
        let fault = Fault::at(line, format!("{cause}; quote any cell that holds `{}`", self.delimiter.escape_ascii()));
        fault.advising("use `--skip-lines` if the header is further down", "remove any line above the header")
    }
}

/// Consumes the next row that is not blank, and gives it with its line to `read`. Writers quote the empty cells of
/// a real row, so such a row of `columns` cells is not blank.
fn next_row<T>(
    window: &mut Window,
    delimiter: u8,
    columns: usize,
    read: impl FnOnce(u64, &Row) -> Result<T, Fault>,
) -> Result<Option<T>, Fault> {
    while !(window.rest().is_empty() && window.is_last()) {
        let (open, cause) = match Row::parse(window.rest(), delimiter, window.is_last()) {
            Ok(row) if row.filled() == 0 && !(row.has_quotes && row.cells.len() == columns) => {
                window.consume(row.length_bytes);
                continue;
            }
            Ok(row) => {
                let result = read(window.line(), &row)?;
                window.consume(row.length_bytes);
                return Ok(Some(result));
            }
            Err(RowError::Incomplete) => {
                window.grow()?;
                continue;
            }
            Err(RowError::UnclosedQuote(open)) => (open, "is never closed"),
            Err(RowError::TextAfterQuote(open)) => (open, "does not close at the end of a cell"),
        };
        let cell = excerpt(&window.rest()[open..]);
        let message = format!("the quote at `{cell}` {cause}; inside a quoted cell, write a quote as `\"\"`");
        return Err(Fault::at(window.line_at(open), message));
    }
    Ok(None)
}

/// Consumes a first line such as `sep=;`, which tells Excel the delimiter.
fn take_excel_hint(window: &mut Window) -> Option<u8> {
    let &[b's', b'e', b'p', b'=', delimiter, b'\n', ..] = window.rest().as_bytes() else { return None };
    window.consume("sep=;\n".len());
    Some(delimiter)
}

/// Anything can be read as a table of one column, so what is plainly something else is refused first.
fn refuse_other_content(window: &Window) -> Result<(), Fault> {
    let text = window.rest().trim_start();
    let start: String = text.chars().filter(|c| !c.is_whitespace()).take(9).collect::<String>().to_ascii_lowercase();
    let line = window.line_at(window.rest().len() - text.len());
    let message = if start.starts_with("{\"") || start.starts_with("[{") {
        let fault = Fault::at(line, "this is JSON, not a table");
        return Err(fault.advising("use `--format json`", "its name must end in .json or .jsonl"));
    } else if start.starts_with("```") {
        "this is a Markdown code fence; remove it"
    } else if ["<!doctype", "<html", "<?xml"].iter().any(|tag| start.starts_with(tag)) {
        "this is HTML or XML, not a table"
    } else {
        return Ok(());
    };
    Err(Fault::at(line, message))
}

/// They may separate the cells, as in what Hive writes.
fn refuse_control_characters(window: &Window, delimiter: Option<u8>) -> Result<(), Fault> {
    let first = window.rest().lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
    if first.bytes().all(|byte| byte >= b' ' || byte.is_ascii_whitespace() || Some(byte) == delimiter) {
        return Ok(());
    }
    let fault = Fault::at(window.line(), "the header holds control characters");
    Err(fault.advising("if they separate cells, give `--delimiter`", "if they separate cells, give `delimiter`"))
}
