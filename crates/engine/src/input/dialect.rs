//! Works out, from a table's first rows, which delimiter it uses and where its header is.

use super::error::{FileFault, excerpt};
use super::row::Row;
use super::window::TextWindow;

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
const SAMPLE_ROWS: usize = 100;

/// A table's first rows, as one delimiter cuts them.
pub(super) struct Sample<'a> {
    /// Each row that is not blank, with the index at which it starts.
    rows: Vec<(usize, Row<'a>)>,
    /// The most common number of cells, and how many rows have it.
    usual: (usize, usize),
    delimiter: u8,
}

impl<'a> Sample<'a> {
    pub fn take(window: &'a TextWindow, delimiter: u8) -> Self {
        let text = window.rest();
        let (mut rows, mut start) = (Vec::new(), 0);
        while start < text.len() && rows.len() < SAMPLE_ROWS {
            let Ok(row) = Row::parse(window, start, delimiter) else { break };
            let next = start + row.length_bytes;
            if row.filled() > 0 {
                rows.push((start, row));
            }
            start = next;
        }
        let widths = || rows.iter().map(|(_, row)| row.cells.len());
        let counted =
            widths().filter(|&width| width > 1).map(|width| (width, widths().filter(|&w| w == width).count()));
        let usual = counted.max_by_key(|&(width, count)| (count, width)).unwrap_or((1, 0));
        Self { rows, usual, delimiter }
    }

    /// The first row, and the index at which it starts.
    pub fn first(&self) -> Option<&(usize, Row<'a>)> {
        self.rows.first()
    }

    /// The cells of a column that hold something, each with the index at which its row starts.
    pub fn column(&self, column: usize) -> impl Iterator<Item = (usize, &str)> {
        let cells = self.rows.iter().filter_map(move |(start, row)| Some((*start, row.cells.get(column)?.as_ref())));
        cells.filter(|(_, cell): &(usize, &str)| !cell.is_empty())
    }

    /// The index at which the header starts: after any title and comments, which are skipped with a warning.
    pub fn find_header(&self, window: &TextWindow, warnings: &mut Vec<FileFault>) -> Result<usize, FileFault> {
        let is_comment = |row: &Row| row.cells[0].starts_with('#') && row.cells.len() != self.usual.0;
        let is_title = |row: &Row| row.filled() == 1 && !row.cells[0].is_empty();
        let found = self.rows.iter().position(|(_, row)| !is_comment(row) && !is_title(row));
        // With no such row, the table has one column.
        let Some(index) = found.filter(|&index| index > 0) else {
            return self.check_header(0, window, warnings).map(|()| 0);
        };
        let ((start, header), (above_start, above)) = (&self.rows[index], &self.rows[index - 1]);
        let (first_start, first) = &self.rows[0];
        let (line, header_line) = (window.line_at(*first_start), window.line_at(*start));
        let title = excerpt(&first.cells[0]);

        // One column whose cells hold the delimiter looks the same, unless the title is set apart or the table is wide.
        let set_apart = above.cells[0].starts_with('#') || above_start + above.length_bytes < *start;
        let table_follows = self.rows[index..].iter().all(|(_, row)| row.cells.len() > 1);
        // Lists inside a cell are often joined with `|`.
        let is_wide = header.filled() > 2 && self.delimiter != b'|';
        if !table_follows || !(set_apart || is_wide) {
            let cause = format!("cannot tell whether `{title}` is a title or the name of the only column");
            return Err(with_skip_advice(FileFault::at(line, cause), header_line, "quote the cell on that line"));
        }
        self.check_header(index, window, warnings)?;
        warnings
            .push(FileFault::at(line, format!("skipped `{title}` as a title; the header is on line {header_line}")));
        Ok(*start)
    }

    /// Refuses the row at `index` as the header if it could as well be a title or a comment above the real one, and
    /// warns if that is less likely.
    fn check_header(&self, index: usize, window: &TextWindow, warnings: &mut Vec<FileFault>) -> Result<(), FileFault> {
        let Some([(start, row), (next_start, next), rest @ ..]) = self.rows.get(index..) else { return Ok(()) };
        if is_number(&next.cells[0]) || next.cells.iter().any(|cell| is_data(cell)) {
            return Ok(());
        }
        let text_of = |start: usize, row: &Row| &window.rest()[start..start + row.length_bytes];
        let is_comment = row.cells[0].starts_with("# ") && row.quoted.is_empty();
        let is_set_apart = start + row.length_bytes < *next_start
            && rest.first().is_some_and(|(third_start, _)| next_start + next.length_bytes == *third_start);
        // Prose has a space after a comma, and the rows of a table have one everywhere or nowhere.
        let spaced = format!("{} ", char::from(self.delimiter));
        let is_prose = row.quoted.is_empty()
            && text_of(*start, row).trim_end().contains(&spaced)
            && !(next.quoted.is_empty() && text_of(*next_start, next).contains(&spaced));
        let has_phrase = row.cells.iter().any(|cell| cell.contains(' '));

        let (line, next_line) = (window.line_at(*start), window.line_at(*next_start));
        let shown = excerpt(text_of(*start, row));
        let mend = if is_comment {
            "quote its first cell"
        } else if is_set_apart {
            "remove the blank line below it"
        } else if is_prose && has_phrase && next.filled() == next.cells.len() && !rest.is_empty() {
            "remove the spaces between its cells"
        } else {
            if is_prose || row.cells[0].ends_with(':') {
                let doubt = FileFault::at(line, format!("`{shown}` was read as the header, but could be a title"));
                warnings.push(with_skip_advice(doubt, next_line, "ignore this"));
            }
            return Ok(());
        };
        let fault = FileFault::at(line, format!("cannot tell whether `{shown}` is the header or a title"));
        Err(with_skip_advice(fault, next_line, mend))
    }

    /// A cell of the first row that another row has in the same column, as a value would and a name would not.
    pub fn name_among_values(&self) -> Option<&str> {
        let [(_, header), data @ ..] = &self.rows[..] else { return None };
        let rows = data.iter().map(|(_, row)| &row.cells).filter(|&cells| *cells != header.cells);
        let mut pairs = rows.flat_map(|cells| header.cells.iter().zip(cells));
        pairs.find(|(name, cell)| !name.is_empty() && name == cell).map(|(name, _)| name.as_ref())
    }

    /// Where the row under the header starts, if it has words in every column that otherwise holds numbers.
    pub fn second_header(&self) -> Option<usize> {
        let [_, (start, second), data @ ..] = &self.rows[..] else { return None };
        let numeric = |&column: &usize| {
            let mut filled = data.iter().filter_map(|(_, row)| row.cells.get(column)).filter(|cell| !cell.is_empty());
            filled.next().is_some_and(|cell| is_number(cell)) && filled.all(|cell| is_number(cell))
        };
        let mut cells = (0..second.cells.len()).filter(numeric).map(|column| &second.cells[column]).peekable();
        let no_number = cells.peek().is_some() && cells.clone().all(|cell| !is_number(cell));
        (no_number && cells.any(|cell| !cell.is_empty())).then_some(*start)
    }
}

fn with_skip_advice(fault: FileFault, header_line: u64, otherwise: &str) -> FileFault {
    let lines = header_line - 1;
    let advice = |option| format!("use `{option} {lines}` if the header is on line {header_line}, or else {otherwise}");
    fault.advising(advice("--skip-lines"), advice("skip_lines:"))
}

/// The delimiter under which most rows have the same number of cells. `preferred` wins a tie.
pub(super) fn find_delimiter(window: &TextWindow, preferred: Option<u8>) -> Result<u8, FileFault> {
    let samples = DELIMITERS.map(|delimiter| (delimiter, Sample::take(window, delimiter)));
    let fit = |sample: &Sample| sample.usual.1;
    let best_fit = samples.iter().map(|(_, sample)| fit(sample)).max().unwrap_or(0);
    let best: Vec<u8> = samples.iter().filter(|(_, sample)| fit(sample) == best_fit).map(|(byte, _)| *byte).collect();
    match (&best[..], preferred) {
        (_, Some(preferred)) if best.contains(&preferred) => Ok(preferred),
        _ if best_fit == 0 => Ok(b','),
        (&[first, second, ..], _) => {
            let [first, second] = [first, second].map(|byte| byte.escape_ascii());
            let fault = FileFault::at(window.line(), format!("both `{first}` and `{second}` could separate the cells"));
            Err(fault.advising("choose with `--delimiter`", "choose with `delimiter`"))
        }
        _ => Ok(best[0]),
    }
}

/// Whether a cell cannot be the name of a column. Years do head columns, though not the first.
pub(super) fn is_data(cell: &str) -> bool {
    is_number(cell) && !cell.parse().is_ok_and(|year: u32| (1900..2100).contains(&year))
}

/// Whether a cell is a number, a date or a time of day.
pub(super) fn is_number(cell: &str) -> bool {
    let digits = cell.trim_start_matches(['-', '+']);
    digits.starts_with(|c: char| c.is_ascii_digit())
        && digits.bytes().all(|byte| byte.is_ascii_digit() || b".,-+:/ TZ".contains(&byte))
}
