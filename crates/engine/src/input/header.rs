//! The names of a table's columns, from its header or from the user.

use std::collections::BTreeSet;

use super::dialect::{self, Sample};
use super::error::{FileFault, excerpt};
use super::row::next_row;
use super::window::TextWindow;

const NAME_BY_FLAG: &str = "name the columns, as in `--columns id,name`";
const NAME_BY_OPTION: &str = "name the columns, as in `columns: [id, name]`";

/// A table's columns.
pub(super) struct Header {
    pub delimiter: u8,
    /// A column with no name must stay empty.
    pub columns: Vec<String>,
    /// The header as the file has it, if it has one.
    pub cells: Vec<String>,
    /// `None` when the user named the columns.
    pub line: Option<u64>,
}

impl Header {
    /// Consumes all that is above the first record.
    pub fn take(
        window: &mut TextWindow,
        delimiter: u8,
        named: Option<&[String]>,
        warnings: &mut Vec<FileFault>,
    ) -> Result<Self, FileFault> {
        let mut header = Self { delimiter, columns: named.unwrap_or_default().to_vec(), cells: Vec::new(), line: None };
        match named {
            Some(_) => header.pass(window, warnings)?,
            None => header.read(window, warnings)?,
        }
        let mut seen = BTreeSet::new();
        if let Some(name) = header.columns.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            return Err(FileFault::at(header.line.unwrap_or(1), format!("two columns are named `{}`", excerpt(name))));
        }
        Ok(header)
    }

    /// With named columns, a first row that has those names is a header all the same.
    fn pass(&mut self, window: &mut TextWindow, warnings: &mut Vec<FileFault>) -> Result<(), FileFault> {
        let sample = Sample::take(window, self.delimiter);
        let Some((start, row)) = sample.first() else { return Ok(()) };
        let mut found: Vec<_> = row.cells.iter().map(|cell| cell.trim().to_lowercase()).collect();
        let mut named: Vec<_> = self.columns.iter().map(|name| name.to_lowercase()).collect();
        let (line, end) = (window.line_at(*start), start + row.length_bytes);
        if found == named {
            warnings.push(FileFault::at(line, "skipped this line as a header, since it has the names of the columns"));
            self.cells = row.cells.iter().map(ToString::to_string).collect();
            window.consume(end);
            return Ok(());
        }
        found.sort();
        named.sort();
        if found != named {
            return Ok(());
        }
        let cause = format!("this header has the columns in another order than `{}`", self.columns.join(","));
        Err(FileFault::at(line, cause).advising("leave `--columns` out to go by it", "leave `columns` out to go by it"))
    }

    fn read(&mut self, window: &mut TextWindow, warnings: &mut Vec<FileFault>) -> Result<(), FileFault> {
        let start = Sample::take(window, self.delimiter).find_header(window, warnings)?;
        window.consume(start);
        let sample = Sample::take(window, self.delimiter);
        let repeated = sample.name_among_values().map(excerpt);
        let second_line = sample.second_header().map(|start| window.line_at(start));
        let header = next_row(window, self.delimiter, 0, |line, row| Ok((line, row.names())))?;
        let Some((line, mut names)) = header else { return Ok(()) };
        if let Some(second_line) = second_line {
            let doubt = format!(
                "this row has words where the others have numbers, as units or a header would; it was read as a \
                 record, and line {line} as the header"
            );
            let advice = |option| format!("if line {line} is a title, use `{option} {}`", second_line - 1);
            warnings.push(FileFault::at(second_line, doubt).advising(advice("--skip-lines"), advice("skip_lines:")));
        }

        let is_data =
            |(index, name): &(usize, &String)| dialect::is_data(name) || *index == 0 && dialect::is_number(name);
        if let Some((_, name)) = names.iter().enumerate().find(is_data) {
            let fault = FileFault::at(line, format!("expected a header, but `{}` looks like data", excerpt(name)));
            let flags = format!("{NAME_BY_FLAG} (and add `--skip-lines {line}` if this line is no record)");
            return Err(fault.advising(
                flags,
                format!("{NAME_BY_OPTION} (and add `skip_lines: {line}` if this line is no record)"),
            ));
        }
        if let Some(name) = repeated {
            let doubt = format!("this line was read as the header, but `{name}` is also a value in its column");
            let advice = |how| format!("if the table has no header, {how}");
            warnings.push(FileFault::at(line, doubt).advising(advice(NAME_BY_FLAG), advice(NAME_BY_OPTION)));
        }
        self.cells.clone_from(&names);
        // Data frames are saved with their row labels in a first column that has no name.
        if names[0].is_empty() && names[1..].iter().all(|name| !name.is_empty()) {
            names[0] = "_1".to_owned();
        }
        (self.columns, self.line) = (names, Some(line));
        Ok(())
    }

    pub fn wrong_width(&self, line: u64, cells: usize, columns: usize) -> FileFault {
        let found = if cells == 1 { "this row has 1 cell".to_owned() } else { format!("this row has {cells} cells") };
        let Some(header_line) = self.line else {
            return FileFault::at(line, format!("{found}, but {columns} columns were named"));
        };
        let cause = format!("{found}, but the header on line {header_line} has {columns}");
        if cells < columns {
            return FileFault::at(line, cause);
        }
        let fault =
            FileFault::at(line, format!("{cause}; quote any cell that holds `{}`", self.delimiter.escape_ascii()));
        fault.advising(
            "use `--skip-lines` if the header is further down",
            "use `skip_lines` if the header is further down",
        )
    }
}
