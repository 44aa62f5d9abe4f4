//! Splits a row of delimited text into cells, for records of the `csv` format and for data files.
//!
//! The `csv` and `csv-core` crates never refuse their input: an unclosed quote swallows the rows after it, and a space
//! before a quote splits the cell. Both would be silent misreads, so this reader is our own.

use std::borrow::Cow;

use crate::format::LineEnds;

/// Reads the row that `text` starts with. Cells are quoted as in RFC 4180.
pub struct RowReader<'a> {
    pub text: &'a str,
    /// ASCII, and neither a quote nor a line end.
    pub delimiter: u8,
    pub line_ends: LineEnds,
    /// Nothing follows `text`.
    pub is_last: bool,
    /// For files, which people also write by hand: spaces around a cell are dropped, and in tab-separated text a stray
    /// quote is data.
    pub is_lenient: bool,
}

pub struct Cell<'a> {
    pub text: Cow<'a, str>,
    pub is_quoted: bool,
}

/// Why text does not start with a whole row. Each index is that of a cell's opening quote.
pub enum RowError {
    /// The text ends before the row does, and more can be read.
    Incomplete,
    UnclosedQuote(usize),
    TextAfterQuote(usize),
}

impl<'a> RowReader<'a> {
    /// Gives each cell to `visit`. Returns the length of the row in bytes, with its line end.
    #[inline]
    pub fn read(&self, mut visit: impl FnMut(Cell<'a>)) -> Result<usize, RowError> {
        let text = self.text;
        let mut start = if text.starts_with('\u{feff}') { '\u{feff}'.len_utf8() } else { 0 };
        loop {
            let (cell, end) = self.cell(self.skip_padding(start))?;
            visit(cell);
            let rest = &text.as_bytes()[end..];
            if rest.first() == Some(&self.delimiter) {
                start = end + 1;
                continue;
            }
            let length_bytes = end + self.line_ends.length(rest).unwrap_or(0);
            // More of the last cell may yet follow, or the `\n` after a `\r`.
            if length_bytes == text.len() && !text.ends_with('\n') && !self.is_last {
                return Err(RowError::Incomplete);
            }
            return Ok(length_bytes);
        }
    }

    /// The cell at `start`, and the index of the delimiter or line end that follows it.
    #[inline]
    fn cell(&self, start: usize) -> Result<(Cell<'a>, usize), RowError> {
        if self.text.as_bytes().get(start) != Some(&b'"') {
            return Ok(self.bare_cell(start));
        }
        match self.quoted_cell(start) {
            // Many programs write tab-separated text with no quoting at all.
            Err(RowError::UnclosedQuote(_) | RowError::TextAfterQuote(_))
                if self.is_lenient && self.delimiter == b'\t' =>
            {
                Ok(self.bare_cell(start))
            }
            outcome => outcome,
        }
    }

    #[inline]
    fn bare_cell(&self, start: usize) -> (Cell<'a>, usize) {
        let rest = &self.text[start..];
        let length = self.line_ends.find_or(self.delimiter, rest.as_bytes()).unwrap_or(rest.len());
        let mut text = &rest[..length];
        if rest.as_bytes().get(length) != Some(&self.delimiter) {
            text = text.trim_end_matches('\r');
        }
        if self.is_lenient {
            text = text.trim_end_matches(' ');
        }
        (Cell { text: text.into(), is_quoted: false }, start + length)
    }

    fn quoted_cell(&self, open: usize) -> Result<(Cell<'a>, usize), RowError> {
        let bytes = self.text.as_bytes();
        let mut close = open + 1;
        loop {
            match memchr::memchr(b'"', &bytes[close..]) {
                // Two quotes stand for one, and do not close the cell.
                Some(length) if bytes.get(close + length + 1) == Some(&b'"') => close += length + 2,
                Some(length) => break close += length,
                None if self.is_last => return Err(RowError::UnclosedQuote(open)),
                None => return Err(RowError::Incomplete),
            }
        }
        let end = self.skip_padding(close + 1);
        let is_followed = bytes.get(end).is_some_and(|&byte| byte != self.delimiter);
        if is_followed && self.line_ends.length(&bytes[end..]).is_none() {
            return Err(RowError::TextAfterQuote(open));
        }
        let inner = &self.text[open + 1..close];
        let text = if inner.contains('"') { inner.replace("\"\"", "\"").into() } else { inner.into() };
        Ok((Cell { text, is_quoted: true }, end))
    }

    #[inline]
    fn skip_padding(&self, from: usize) -> usize {
        if !self.is_lenient || self.delimiter == b' ' {
            return from;
        }
        from + self.text.as_bytes()[from..].iter().take_while(|&&byte| byte == b' ').count()
    }
}
