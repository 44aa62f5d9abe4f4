//! The rows of a CSV or TSV file, read from its window of text.

use std::borrow::Cow;

use super::error::{FileFault, excerpt};
use super::window::TextWindow;
use crate::format::csv::{RowError, RowReader};

/// A row's cells. Spaces around a cell are dropped, and all that is inside quotes is kept.
pub(super) struct Row<'a> {
    pub cells: Vec<Cow<'a, str>>,
    /// With the line end.
    pub length_bytes: usize,
    /// The positions of the cells that are in quotes.
    pub quoted: Vec<usize>,
}

impl<'a> Row<'a> {
    /// Reads the row that starts `from` bytes into what is left of `window`.
    pub fn parse(window: &'a TextWindow, from: usize, delimiter: u8) -> Result<Self, RowError> {
        let (text, line_ends, is_last) = (&window.rest()[from..], window.line_ends(), window.is_last());
        let reader = RowReader { text, delimiter, line_ends, is_last, is_lenient: true };
        let (mut cells, mut quoted) = (Vec::new(), Vec::new());
        let length_bytes = reader.read(|cell| {
            if cell.is_quoted {
                quoted.push(cells.len());
            }
            cells.push(cell.text);
        })?;
        Ok(Self { cells, length_bytes, quoted })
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
