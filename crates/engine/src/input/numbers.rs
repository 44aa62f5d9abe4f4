//! What a table's first rows show about its numbers, and those numbers in plain notation.

use std::borrow::Cow;
use std::net::Ipv4Addr;

use super::dialect::Sample;
use super::error::{FileFault, excerpt};
use super::options::DecimalMark;
use super::window::TextWindow;
use crate::format::{Notation, has_two_readings, plain_number};

/// How the numbers of one table are written.
pub(super) struct Numbers {
    pub notation: Notation,
    /// The declared mark, and whether each column holds numbers. `None` if all cells stay as they are.
    rewriting: Option<(char, Vec<bool>)>,
    /// A warning about a number that an expression could misread.
    pub doubt: Option<FileFault>,
}

impl Numbers {
    /// `window` starts below the header.
    pub fn of(window: &TextWindow, delimiter: u8, columns: usize, declared: Option<DecimalMark>) -> Self {
        let sample = Sample::take(window, delimiter);
        if let Some(declared) = declared {
            let mark = declared.character();
            let verdicts: Vec<_> = (0..columns).map(|column| judge(&sample, column, mark)).collect();
            let doubt = verdicts.iter().find_map(|(holds_numbers, misfit)| {
                let (start, cell) = misfit.as_ref()?;
                let outcome = if *holds_numbers { "it stays as it is" } else { "its whole column stays as it is" };
                let cause = format!("`{}` is no number with `{mark}` as the decimal mark, so {outcome}", excerpt(cell));
                Some(FileFault::at(window.line_at(*start), cause))
            });
            let rewriting = Some((mark, verdicts.into_iter().map(|(holds_numbers, _)| holds_numbers).collect()));
            return Self { notation: declared.notation(), rewriting, doubt };
        }
        // Spreadsheets write `;` between cells where the comma is taken for numbers.
        if delimiter != b';' {
            return Self { notation: Notation::Usual, rewriting: None, doubt: None };
        }
        // `30.5` settles what `1.250` in the same column is.
        let needs_point = |cell: &str| plain_number(cell, '.').is_some() && plain_number(cell, ',').is_none();
        let doubtful = |column| sample.column(column).find(|(_, cell)| has_two_readings(cell));
        let (settled, open): (Vec<_>, Vec<_>) = (0..columns)
            .filter_map(|column| Some((column, doubtful(column)?)))
            .partition(|(column, _)| sample.column(*column).any(|(_, cell)| needs_point(cell)));
        let notation = if open.is_empty() && !settled.is_empty() { Notation::Usual } else { Notation::Doubtful };
        let doubt = open.first().map(|(_, (start, cell))| {
            let cause = format!("`{}` stays text, and its mark could separate thousands", excerpt(cell));
            FileFault::at(window.line_at(*start), cause).advising(
                "if it is a number, give `--decimal-comma` or `--decimal-point`",
                "if it is a number, give `decimal_comma: true` or `decimal_point: true`",
            )
        });
        Self { notation, rewriting: None, doubt }
    }

    /// Leaves the cells to a schema, which knows which of them are numbers.
    pub fn leave_to_schema(&mut self) {
        (self.rewriting, self.doubt) = (None, None);
    }

    /// A cell as a record has it.
    pub fn rewrite<'a>(&self, column: usize, cell: &'a str) -> Cow<'a, str> {
        match &self.rewriting {
            Some((mark, holds_numbers)) if holds_numbers[column] && !may_be_code(cell) => {
                plain_number(cell, *mark).map_or(cell.into(), Cow::Owned)
            }
            _ => cell.into(),
        }
    }
}

/// Whether a column holds numbers with the decimal `mark`. If most of its cells do, this also returns the first cell
/// that has digits but is not such a number, with the start of its row.
fn judge(sample: &Sample, column: usize, mark: char) -> (bool, Option<(usize, String)>) {
    let cells = || sample.column(column);
    let others = || cells().filter(|(_, cell)| plain_number(cell, mark).is_none());
    if 2 * others().count() > cells().count() || cells().all(|(_, cell)| cell.parse::<Ipv4Addr>().is_ok()) {
        return (false, None);
    }
    let misfit = others().find(|(_, cell)| cell.contains(|c: char| c.is_ascii_digit()));
    // The version `2.100` reads as a number too. Its neighbour `1.10` gives it away, unless the column has decimals.
    let holds_numbers =
        misfit.is_none() || cells().any(|(_, cell)| cell.contains(mark) && plain_number(cell, mark).is_some());
    (holds_numbers, misfit.map(|(start, cell)| (start, cell.to_owned())))
}

/// Such as `007` or `+33123`, which must keep every character.
fn may_be_code(cell: &str) -> bool {
    cell.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'+')
}
