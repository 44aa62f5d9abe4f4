//! Records as CSV for a spreadsheet: a header row, and text that is not taken for a formula.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

use anabranch::{OutputRecord, Row};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use tempfile::SpooledTempFile;

use super::failure::{Failure, Outcome};
use super::logging;
use super::output::Output;

/// What a spreadsheet can show.
const MAX_COLUMNS: usize = 16_384;
/// A spreadsheet rounds a longer number.
const MAX_EXACT_DIGITS: usize = 15;
/// Rows beyond this much wait in a temporary file.
const HELD_IN_MEMORY_BYTES: usize = 32 << 20;

/// A table with one row for each record, and one column for each field of their values.
///
/// Any record may have a new field, so rows are held until [`Self::print`], whose first call settles the header.
pub struct Sheet {
    /// In the order of their first appearance.
    columns: Vec<Column>,
    positions: HashMap<Column, usize>,
    /// How many of the columns the header has, once it is printed.
    width: Option<usize>,
    only_values: bool,
    /// For each row, its number of cells and its length, and then its text.
    held: BufWriter<SpooledTempFile>,
    held_rows: u64,
    is_ascii: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Column {
    /// A part of the record, such as `key`.
    Own(String),
    /// A field of its value.
    Field(String),
}

impl Sheet {
    pub fn of_records(only_values: bool) -> Self {
        Self::new(&["topic", "partition", "offset", "time", "key"], only_values)
    }

    pub fn of_rows(only_values: bool) -> Self {
        Self::new(&["key"], only_values)
    }

    fn new(own: &[&str], only_values: bool) -> Self {
        let columns: Vec<_> = own.iter().filter(|_| !only_values).map(|name| Column::Own((*name).into())).collect();
        let positions = columns.iter().cloned().zip(0..).collect();
        let held = BufWriter::new(SpooledTempFile::new(HELD_IN_MEMORY_BYTES));
        Self { columns, positions, width: None, only_values, held, held_rows: 0, is_ascii: true }
    }

    pub fn add_record(&mut self, record: &OutputRecord) -> Outcome {
        let mut json = Vec::new();
        record.write_json(&mut json);
        self.add(&String::from_utf8_lossy(&json))
    }

    pub fn add_row(&mut self, row: &Row) -> Outcome {
        self.add(&serde_json::to_string(row)?)
    }

    /// Prints the rows that are held, under the header if this is the first call.
    pub fn print(&mut self, output: &mut Output) -> Outcome {
        let width = match self.width {
            Some(width) => width,
            None if self.columns.is_empty() => return Ok(()),
            None => {
                self.print_header(output)?;
                *self.width.insert(self.columns.len())
            }
        };
        self.held.rewind().map_err(cannot_hold)?;
        let (mut held, mut line) = (BufReader::new(self.held.get_mut()), Vec::new());
        for _ in 0..std::mem::take(&mut self.held_rows) {
            let cells = read_row(&mut held, &mut line).map_err(cannot_hold)?;
            line.resize(line.len() + width - cells.max(1), b',');
            // A blank line would be passed over.
            output.data(if line.is_empty() { b"\"\"" } else { &line })?;
        }
        self.held.rewind().map_err(cannot_hold)
    }

    fn print_header(&self, output: &mut Output) -> Outcome {
        let title = |column: &Column| match column {
            Column::Field(name) if self.positions.contains_key(&Column::Own(name.clone())) => format!("value.{name}"),
            Column::Own(name) | Column::Field(name) => name.clone(),
        };
        let header = Vec::from_iter(self.columns.iter().map(|column| quoted(&as_text(&title(column))))).join(",");
        // Without the mark, Excel does not read the file as UTF-8.
        let mark = if self.is_ascii && header.is_ascii() || output.is_terminal() { "" } else { "\u{feff}" };
        output.data(format!("{mark}{header}").as_bytes())
    }

    /// `json` is a record as it is printed without `--csv`.
    fn add(&mut self, json: &str) -> Outcome {
        let mut cells = Vec::new();
        for (name, part) in fields(json)? {
            match (name.as_str(), part.get()) {
                ("value", object) if let Ok(fields) = fields(object) => {
                    for (name, field) in fields {
                        self.place(Column::Field(name), &cell(field), &mut cells)?;
                    }
                }
                ("value", "null") | ("headers", "{}") | ("value_exact", _) | ("value_encoding", "\"text\"") => {}
                ("value", _) => self.place(Column::Own(name), &cell(part), &mut cells)?,
                _ if self.only_values => {}
                ("time", millis) if let Ok(Ok(time)) = millis.parse().map(jiff::Timestamp::from_millisecond) => {
                    self.place(Column::Own(name), &time.to_string(), &mut cells)?;
                }
                _ => self.place(Column::Own(name), &cell(part), &mut cells)?,
            }
        }
        let line = cells.join(",");
        self.is_ascii &= line.is_ascii();
        self.held_rows += 1;
        let parts = [&cells.len().to_ne_bytes()[..], &line.len().to_ne_bytes(), line.as_bytes()];
        parts.iter().try_for_each(|part| self.held.write_all(part)).map_err(cannot_hold)
    }

    fn place(&mut self, column: Column, text: &str, cells: &mut Vec<String>) -> Outcome {
        let position = match self.positions.get(&column) {
            Some(position) => *position,
            None => self.add_column(column)?,
        };
        if self.width.is_none_or(|width| position < width) {
            cells.resize(cells.len().max(position + 1), String::new());
            cells[position] = quoted(text);
        }
        Ok(())
    }

    fn add_column(&mut self, column: Column) -> Outcome<usize> {
        let position = self.columns.len();
        if position == MAX_COLUMNS {
            return Err(Failure::failed(format!("the values have over {MAX_COLUMNS} fields, too many for --csv")));
        }
        if self.width.is_some() {
            let (Column::Own(name) | Column::Field(name)) = &column;
            logging::warning(format!("`{name}` first appeared after the header was printed, so it is left out"));
        }
        self.positions.insert(column.clone(), position);
        self.columns.push(column);
        Ok(position)
    }
}

/// Puts the next row into `line`, and gives its number of cells.
fn read_row(held: &mut impl Read, line: &mut Vec<u8>) -> io::Result<usize> {
    let (mut cells, mut length) = ([0; size_of::<usize>()], [0; size_of::<usize>()]);
    held.read_exact(&mut cells)?;
    held.read_exact(&mut length)?;
    line.resize(usize::from_ne_bytes(length), 0);
    held.read_exact(line).map(|()| usize::from_ne_bytes(cells))
}

fn cannot_hold(error: io::Error) -> Failure {
    Failure::failed(format!("cannot keep the rows in a temporary file: {error}"))
}

/// A number keeps its digits, and a list or map is its JSON.
fn cell(json: &RawValue) -> Cow<'_, str> {
    match json.get() {
        "null" => "".into(),
        string if string.starts_with('"') => {
            as_text(&serde_json::from_str(string).unwrap_or_else(|_| string.to_owned())).into()
        }
        other => other.into(),
    }
}

/// With an apostrophe before what a spreadsheet would run as a formula, or would change as a number, such as `007`.
fn as_text(text: &str) -> String {
    const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '\u{ff1d}', '\u{ff0b}', '\u{ff0d}', '\u{ff20}'];
    let is_formula = text.starts_with(['\t', '\r', '\n']) || text.trim_start().starts_with(FORMULA_STARTS);
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let loses_digits = is_digits(text) && (text.len() > MAX_EXACT_DIGITS || text.len() > 1 && text.starts_with('0'));
    let is_power = text.split_once(['e', 'E']).is_some_and(|(base, power)| is_digits(base) && is_digits(power));
    if is_formula || loses_digits || is_power { format!("'{text}") } else { text.to_owned() }
}

/// Some spreadsheets also cut cells at `;` and tabs, and some trim them.
fn quoted(text: &str) -> String {
    match text.contains([',', ';', '\t', '"', '\r', '\n']) || text.trim() != text {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text.to_owned(),
    }
}

/// The fields of a JSON object, in order, and with their numbers as they are written.
fn fields(json: &str) -> serde_json::Result<Vec<(String, &RawValue)>> {
    serde_json::Deserializer::from_str(json).deserialize_map(Fields)
}

struct Fields;

impl<'de> Visitor<'de> for Fields {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
