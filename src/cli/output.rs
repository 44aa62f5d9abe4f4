//! Standard output.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Stdout, Write};

use anabranch::OutputRecord;
use clap::builder::styling::Style;
use serde::Serialize;

use super::failure::{Failure, Outcome};
use super::terminal::{has_colour, printable, printable_line};

const BUFFER_BYTES: usize = 64 << 10;

/// Buffered standard output. End with [`Self::flush`], or a failed write goes unnoticed.
pub struct Output {
    stream: BufWriter<Stdout>,
    is_terminal: bool,
    colour: bool,
    scratch: Vec<u8>,
}

impl Output {
    pub fn new() -> Self {
        let stdout = io::stdout();
        let (is_terminal, colour) = (stdout.is_terminal(), has_colour(&stdout));
        Self { stream: BufWriter::with_capacity(BUFFER_BYTES, stdout), is_terminal, colour, scratch: Vec::new() }
    }

    pub fn is_terminal(&self) -> bool {
        self.is_terminal
    }

    /// A line for people. It is escaped even in a pipe, which often ends in a pager or a build log.
    pub fn line(&mut self, text: impl Display) -> Outcome {
        self.write_line(printable(&text.to_string()).as_bytes())
    }

    /// A line for people that starts with a word in colour.
    pub fn labelled(&mut self, style: Style, label: &str, text: impl Display) -> Outcome {
        let style = if self.colour { style } else { Style::new() };
        self.write_line(format!("{style}{label}{style:#}{}", printable(&text.to_string())).as_bytes())
    }

    /// A line for programs: exact in a pipe, and escaped on a terminal.
    pub fn data(&mut self, line: &[u8]) -> Outcome {
        match self.is_terminal {
            true => self.line(String::from_utf8_lossy(line)),
            false => self.write_line(line),
        }
    }

    pub fn json(&mut self, value: &impl Serialize) -> Outcome {
        self.data(&serde_json::to_vec(value)?)
    }

    /// A record as one JSON object, or only its value.
    pub fn record(&mut self, record: &OutputRecord, only_value: bool) -> Outcome {
        let mut line = std::mem::take(&mut self.scratch);
        line.clear();
        if only_value {
            record.write_value(&mut line)
        } else {
            record.write_json(&mut line)
        }
        let outcome = self.data(&line);
        self.scratch = line;
        outcome
    }

    /// Rows in aligned columns under their titles.
    pub fn table<const COLUMNS: usize>(&mut self, titles: [&str; COLUMNS], rows: &[[String; COLUMNS]]) -> Outcome {
        let titles = titles.map(str::to_owned).to_vec();
        self.columns(&Vec::from_iter(std::iter::once(titles).chain(rows.iter().map(|row| row.to_vec()))), COLUMNS)
    }

    /// Rows of equal length. The first `left` columns are aligned left, and the others right, as figures are.
    pub fn columns(&mut self, rows: &[Vec<String>], left: usize) -> Outcome {
        let rows = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(row.iter().map(|cell| printable_line(cell)))));
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).map(width));
        for row in &rows {
            let mut line = String::new();
            for (column, (cell, width)) in row.iter().zip(&widths).enumerate() {
                line += &if column < left { format!("{cell:width$}  ") } else { format!("{cell:>width$}  ") };
            }
            self.line(line.trim_end())?;
        }
        Ok(())
    }

    /// Begins a terminal's screen anew.
    pub fn clear(&mut self) -> Outcome {
        self.stream.write_all(b"\x1b[H\x1b[J").map_err(unwritable)
    }

    pub fn flush(&mut self) -> Outcome {
        self.stream.flush().map_err(unwritable)
    }

    fn write_line(&mut self, line: &[u8]) -> Outcome {
        self.stream.write_all(line).and_then(|()| self.stream.write_all(b"\n")).map_err(unwritable)
    }
}

fn unwritable(error: io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::PipeClosed,
        _ => Failure::failed(format!("cannot write to standard output: {error}")),
    }
}
