//! One row of delimited text.
//!
//! The `csv` crate never refuses its input: an unclosed quote swallows the rows after it, and a space before a quote
//! splits the cell. Both would be silent misreads, so rows are cut here.

use std::borrow::Cow;

use super::error::{FileFault, excerpt};
use super::line_ends::LineEnds;
use super::window::TextWindow;

/// A row's cells. Spaces around a cell are dropped, and all that is inside quotes is kept.
pub(super) struct Row<'a> {
    pub cells: Vec<Cow<'a, str>>,
    /// With the line end.
    pub length_bytes: usize,
    /// The positions of the cells that are in quotes.
    pub quoted: Vec<usize>,
}

/// Why text does not start with a whole row. Each index is that of a cell's opening quote.
pub(super) enum RowError {
    /// The text ends before the row does, and more can be read.
    Incomplete,
    UnclosedQuote(usize),
    TextAfterQuote(usize),
}

impl<'a> Row<'a> {
    /// Reads the row that starts `from` bytes into what is left of `window`.
    pub fn parse(window: &'a TextWindow, from: usize, delimiter: u8) -> Result<Self, RowError> {
        let text = &window.rest()[from..];
        let splitter = CellSplitter { text, delimiter, ends: window.line_ends(), is_last: window.is_last() };
        let (mut cells, mut quoted) = (Vec::new(), Vec::new());
        let mut start = if text.starts_with('\u{feff}') { '\u{feff}'.len_utf8() } else { 0 };
        loop {
            start = splitter.skip_padding(start);
            let (cell, end) = match text[start..].starts_with('"').then(|| splitter.quoted_cell(start)) {
                None => splitter.bare_cell(start),
                // Many programs write tab-separated text with no quoting at all.
                Some(Err(RowError::UnclosedQuote(_) | RowError::TextAfterQuote(_))) if delimiter == b'\t' => {
                    splitter.bare_cell(start)
                }
                Some(cell) => {
                    quoted.push(cells.len());
                    cell?
                }
            };
            cells.push(cell);
            let rest = &text.as_bytes()[end..];
            if rest.first() == Some(&delimiter) {
                start = end + 1;
                continue;
            }
            let length_bytes = end + splitter.ends.length(rest).unwrap_or(0);
            // A `\n` may yet follow a `\r`.
            if length_bytes == text.len() && !text.ends_with('\n') && !splitter.is_last {
                return Err(RowError::Incomplete);
            }
            return Ok(Self { cells, length_bytes, quoted });
        }
    }

    /// The cells as the names of columns.
    pub fn names(&self) -> Vec<String> {
        let name = |(at, cell): (usize, &Cow<str>)| match self.quoted.binary_search(&at) {
            Ok(_) => cell.to_string(),
            Err(_) => cell.trim().to_owned(),
        };
        self.cells.iter().enumerate().map(name).collect()
    }

    /// How many cells hold something.
    pub fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }
}

/// Consumes the next row that is not blank, and gives it with its line to `read`. Writers quote the empty cells of
/// a real row, so such a row of `columns` cells is not blank.
pub(super) fn next_row<T>(
    window: &mut TextWindow,
    delimiter: u8,
    columns: usize,
    read: impl FnOnce(u64, &Row) -> Result<T, FileFault>,
) -> Result<Option<T>, FileFault> {
    while !(window.rest().is_empty() && window.is_last()) {
        let (open, cause) = match Row::parse(window, 0, delimiter) {
            Ok(row) if row.filled() == 0 && (row.quoted.is_empty() || row.cells.len() != columns) => {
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
        return Err(FileFault::at(window.line_at(open), message));
    }
    Ok(None)
}

/// Finds cells in text that starts with a row. Each comes with the index of what ends it.
struct CellSplitter<'a> {
    text: &'a str,
    delimiter: u8,
    ends: LineEnds,
    /// Nothing follows `text`.
    is_last: bool,
}

impl<'a> CellSplitter<'a> {
    fn skip_padding(&self, from: usize) -> usize {
        from + self.text.as_bytes()[from..].iter().take_while(|&&byte| byte == b' ' && byte != self.delimiter).count()
    }

    fn bare_cell(&self, start: usize) -> (Cow<'a, str>, usize) {
        let rest = &self.text[start..];
        let (cell, after) = rest.split_at(self.ends.find_or(self.delimiter, rest.as_bytes()).unwrap_or(rest.len()));
        let ends_line = after.as_bytes().first() != Some(&self.delimiter);
        let trimmed = if ends_line { cell.trim_end_matches('\r') } else { cell }.trim_end_matches(' ');
        (Cow::Borrowed(trimmed), start + cell.len())
    }

    fn quoted_cell(&self, open: usize) -> Result<(Cow<'a, str>, usize), RowError> {
        let bytes = self.text.as_bytes();
        let mut close = open + 1;
        loop {
            match memchr::memchr(b'"', &bytes[close..]) {
                Some(length) if bytes.get(close + length + 1) == Some(&b'"') => close += length + 2,
                Some(length) => break close += length,
                None if self.is_last => return Err(RowError::UnclosedQuote(open)),
                None => return Err(RowError::Incomplete),
            }
        }
        let end = self.skip_padding(close + 1);
        if bytes.get(end).is_some_and(|&byte| byte != self.delimiter) && self.ends.length(&bytes[end..]).is_none() {
            return Err(RowError::TextAfterQuote(open));
        }
        let inner = &self.text[open + 1..close];
        Ok((if inner.contains('"') { Cow::Owned(inner.replace("\"\"", "\"")) } else { Cow::Borrowed(inner) }, end))
    }
}
