//! A data file as an iterator of records.

use std::io::Read;

use super::envelope;
use super::error::{FileFault, InputError};
use super::json::{JsonValues, is_json};
use super::options::{DecimalMark, FileFormat, ReadOptions};
use super::records::InputRecord;
use super::stamp::Stamp;
use super::table::Table;
use super::window::{TextWindow, too_large};
use crate::format::Notation;
use crate::record::MAX_RECORD_BYTES;

/// Warnings beyond these are dropped, so that a file with one on every line cannot fill the memory.
const MAX_WARNINGS: usize = 20;

/// The records of one data file, in order. It ends after its first error.
pub struct Reader<'a> {
    file: String,
    has_flags: bool,
    content: Content,
    notation: Notation,
    window: TextWindow<'a>,
    parser: Parser,
    stamp: Stamp,
    line: u64,
    warnings: Vec<FileFault>,
}

/// What the values of a file's records are, which decides how they are put into a topic's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Content {
    /// JSON values.
    Json,
    /// A table's rows, as JSON objects of text. An empty cell may stand for null.
    Cells,
    /// Lines of text. Each is a string, or a row of a CSV topic.
    Lines,
    /// What `consume` printed: JSON, text, or bytes that are in the topic's format already.
    Records,
}

enum Parser {
    Values(JsonValues),
    Envelopes(JsonValues),
    Table(Box<Table>),
    Lines,
    Ended,
}

impl<'a> Reader<'a> {
    /// Starts to read `source`. The name `file` appears in messages, and its extension gives the default format.
    pub fn new(file: &str, source: impl Read + Send + 'a, options: &ReadOptions) -> Result<Self, InputError> {
        Self::open(file, Box::new(source), options).map_err(|fault| fault.in_file(file, !options.is_fixed))
    }

    /// Has `stamp` compute each record's key and time.
    #[must_use]
    pub fn stamped(self, stamp: Stamp) -> Self {
        Self { stamp, ..self }
    }

    /// What its values are.
    pub fn content(&self) -> Content {
        self.content
    }

    /// The line on which the latest record started.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// What was skipped, or read but looks wrong, since the last call.
    pub fn take_warnings(&mut self) -> Vec<InputError> {
        self.warnings.drain(..).map(|fault| fault.in_file(&self.file, self.has_flags)).collect()
    }

    /// How the numbers in its text are written.
    #[doc(hidden)]
    pub fn notation(&self) -> Notation {
        self.notation
    }

    /// Keeps a table's cells as they are, for a schema that knows which of them are numbers.
    #[doc(hidden)]
    pub fn leave_numbers_to_schema(&mut self) {
        if let Parser::Table(table) = &mut self.parser {
            table.numbers.leave_to_schema();
        }
    }

    fn open(file: &str, source: Box<dyn Read + Send + 'a>, options: &ReadOptions) -> Result<Self, FileFault> {
        let mut window = TextWindow::open(source, options.encoding.map(|encoding| encoding.0))?;
        while window.line() <= options.skip_lines && window.next_line()?.is_some() {}

        // What `consume` printed is JSON, whatever the file it was saved to is called.
        let by_name = FileFormat::of_file(file).filter(|_| !options.records);
        let describes_table = options.delimiter.is_some() || options.columns.is_some();
        let format = match options.format.or(by_name) {
            None | Some(FileFormat::Text) if describes_table && options.format.is_none() => FileFormat::Csv,
            format => format.unwrap_or(FileFormat::Json),
        };
        let mut warnings = Vec::new();
        let parser = match format {
            FileFormat::Json | FileFormat::JsonLines => {
                let values = JsonValues::open(&mut window, format, options.format.is_some())?;
                if options.records { Parser::Envelopes(values) } else { Parser::Values(values) }
            }
            _ if options.records => return Err(FileFault::whole("`--records` reads JSON, not a table or text lines")),
            FileFormat::Csv | FileFormat::Tsv => {
                Parser::Table(Table::open(&mut window, format, options, &mut warnings)?.into())
            }
            FileFormat::Text => Parser::Lines,
        };
        let content = match format {
            _ if options.records => Content::Records,
            FileFormat::Json | FileFormat::JsonLines => Content::Json,
            FileFormat::Csv | FileFormat::Tsv => Content::Cells,
            FileFormat::Text => Content::Lines,
        };
        let notation = match &parser {
            Parser::Table(table) => table.numbers.notation,
            _ => options.decimal_mark.map_or(Notation::Usual, DecimalMark::notation),
        };
        let (file, has_flags) = (file.to_owned(), !options.is_fixed);
        Ok(Self { file, has_flags, content, notation, window, parser, stamp: Stamp::default(), line: 0, warnings })
    }

    fn read(&mut self) -> Result<Option<InputRecord>, FileFault> {
        let of_value = |value| InputRecord { value, ..InputRecord::default() };
        let window = &mut self.window;
        let read = match &mut self.parser {
            Parser::Values(values) => {
                values.next(window)?.map(|(line, json)| (line, of_value((json != "null").then(|| json.into_bytes()))))
            }
            Parser::Envelopes(values) => match values.next(window)? {
                Some((line, json)) => Some((line, envelope::parse(&json).map_err(|cause| FileFault::at(line, cause))?)),
                None => None,
            },
            Parser::Table(table) => {
                table.next(window, &mut self.warnings)?.map(|(line, json)| (line, of_value(Some(json))))
            }
            Parser::Lines => next_text(window)?.map(|(line, text)| (line, of_value(Some(text)))),
            Parser::Ended => None,
        };
        self.warnings.truncate(MAX_WARNINGS);
        let Some((line, mut record)) = read else { return Ok(None) };
        if record.value.as_ref().is_some_and(|value| value.len() > MAX_RECORD_BYTES) {
            return Err(too_large(line));
        }
        let is_text = match self.parser {
            Parser::Envelopes(_) if !self.stamp.is_empty() => {
                !record.value.as_deref().is_some_and(|value| str::from_utf8(value).is_ok_and(is_json))
            }
            _ => matches!(self.parser, Parser::Lines),
        };
        self.stamp.apply(&mut record, is_text).map_err(|cause| FileFault::at(line, cause))?;
        self.line = line;
        Ok(Some(record))
    }
}

impl Iterator for Reader<'_> {
    type Item = Result<InputRecord, InputError>;

    fn next(&mut self) -> Option<Self::Item> {
        let read = self.read();
        if matches!(read, Ok(None)) && self.line == 0 && !matches!(self.parser, Parser::Ended) {
            self.warnings.push(FileFault::whole("there are no records in it"));
        }
        if !matches!(read, Ok(Some(_))) {
            self.parser = Parser::Ended;
        }
        read.map_err(|fault| fault.in_file(&self.file, self.has_flags)).transpose()
    }
}

/// The next line that is not blank, and its number.
fn next_text(window: &mut TextWindow) -> Result<Option<(u64, Vec<u8>)>, FileFault> {
    loop {
        let line = window.line();
        match window.next_line()?.map(|text| text.trim_start_matches('\u{feff}')) {
            Some(text) if text.trim_ascii().is_empty() => {}
            text => return Ok(text.map(|text| (line, text.as_bytes().to_vec()))),
        }
    }
}
