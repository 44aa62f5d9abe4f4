//! Notices the rows that a report adds to its data: totals, subtotals and a closing note.

use super::error::{FileFault, excerpt};
use super::row::Row;
use crate::format::{Notation, plain_number};

/// The first or last word of a total's label.
const LABELS: [&str; 18] = [
    "total",
    "totals",
    "subtotal",
    "subtotals",
    "sum",
    "average",
    "summe",
    "gesamt",
    "gesamtsumme",
    "somme",
    "totale",
    "totaal",
    "suma",
    "summa",
    "итого",
    "合計",
    "合计",
    "总计",
];
const MAX_LABEL_BYTES: usize = 48;

/// Follows the rows of one table.
pub(super) struct Totals {
    columns: Vec<Column>,
    mark: char,
    rows: u64,
    /// The warning to give if the latest row turns out to be the last.
    if_last: Option<FileFault>,
    has_warned: bool,
}

#[derive(Clone, Default)]
struct Column {
    sum: f64,
    /// How many of its numbers were not zero.
    terms: u64,
    first: f64,
    has_text: bool,
    has_gap: bool,
}

impl Totals {
    pub fn new(columns: usize, notation: Notation) -> Self {
        let mark = if notation == Notation::Comma { ',' } else { '.' };
        Self { columns: vec![Column::default(); columns], mark, rows: 0, if_last: None, has_warned: false }
    }

    /// Takes the next row, and gives a warning if it is a total wherever it stands.
    pub fn add(&mut self, row: &Row, line: u64) -> Option<FileFault> {
        let (mut new_gaps, mut most_terms, mut label, mut is_series) = (0, 0, None, false);
        for (column, cell) in self.columns.iter_mut().zip(&row.cells) {
            if cell.is_empty() {
                new_gaps += usize::from(!std::mem::replace(&mut column.has_gap, true));
            } else if let Some(number) = (!column.has_text).then(|| number(cell, self.mark)).flatten() {
                if (number - column.sum).abs() <= column.sum.abs() * 1e-9 {
                    most_terms = most_terms.max(column.terms);
                    is_series |= column.terms == 2 && column.sum == 3.0 * column.first;
                }
                if column.terms == 0 {
                    column.first = number;
                }
                (column.sum, column.terms) = (column.sum + number, column.terms + u64::from(number != 0.0));
            } else {
                column.has_text |= column.terms == 0;
                label = label.or(Some(cell));
            }
        }
        self.rows += 1;
        self.if_last = None;
        let has_label = label.is_some_and(|label| is_label(label));
        // Ids run 1, 2, 3, so the sum of two such rows is no sign by itself.
        let adds_up = most_terms > 2 || most_terms == 2 && (new_gaps > 0 || has_label || !is_series);
        let warning = |what: &str| FileFault::at(line, format!("{what}, and was read as a record like the others"));
        if has_label && (adds_up || new_gaps > 0) && self.rows > 1 && !self.has_warned {
            self.has_warned = true;
            return Some(warning("this row looks like a total"));
        }
        if has_label || adds_up {
            self.if_last = Some(warning("the last row looks like a total"));
        } else if let Some(note) = label.filter(|_| new_gaps > 1 && self.rows > 1 && row.filled() == 1) {
            self.if_last = Some(warning(&format!("the last row has only `{}`, as a note would", excerpt(note))));
        }
        None
    }

    /// The warning about the last row, if it needs one.
    pub fn finish(&mut self) -> Option<FileFault> {
        self.if_last.take()
    }
}

fn number(cell: &str, mark: char) -> Option<f64> {
    let directly = (mark == '.').then(|| cell.parse().ok()).flatten();
    directly.or_else(|| plain_number(cell, mark).or_else(|| plain_number(cell, ','))?.parse().ok())
}

fn is_label(cell: &str) -> bool {
    let mut words = cell.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty());
    let is_known = |word: &str| match word.is_ascii() {
        true => LABELS.iter().any(|label| label.eq_ignore_ascii_case(word)),
        false => LABELS.contains(&word.to_lowercase().as_str()),
    };
    cell.len() <= MAX_LABEL_BYTES && [words.next(), words.next_back()].into_iter().flatten().any(is_known)
}
