//! The flags that say how to read a data file, and the reading of one.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::Path;

use anabranch::InputRecord;
use anabranch::client::{ConvertError, Converter};
use anabranch::input::{DecimalMark, Encoding, FileFormat, ReadOptions, Reader};

use super::failure::{Failure, Outcome};
use super::logging;
use super::progress::Progress;

#[derive(clap::Args)]
#[command(next_help_heading = "How to read the data")]
pub struct ReadArgs {
    /// json (an array, or values one after another), jsonl, csv, tsv or text [default: by extension, else json]
    #[arg(long, env = "ANABRANCH_FORMAT")]
    format: Option<FileFormat>,
    /// Read whole records, with key, time and headers, as `consume` prints them
    #[arg(long, env = "ANABRANCH_RECORDS")]
    records: bool,
    /// The character between a table's cells, or `tab` [default: whichever of , ; | and tab fits]
    #[arg(long, env = "ANABRANCH_DELIMITER", value_name = "CHAR", value_parser = delimiter)]
    delimiter: Option<u8>,
    /// The column names of a table that has no header
    #[arg(long, env = "ANABRANCH_COLUMNS", value_name = "NAME,..", value_delimiter = ',')]
    columns: Option<Vec<String>>,
    /// Pass over this many lines at the top
    #[arg(long, env = "ANABRANCH_SKIP_LINES", value_name = "N", default_value_t = 0)]
    skip_lines: u64,
    /// The encoding of a file that is not UTF-8 and has no byte-order mark, such as windows-1252 or utf-16le
    #[arg(long, env = "ANABRANCH_ENCODING", value_name = "NAME")]
    encoding: Option<Encoding>,
    /// Numbers in text are written like 1.250,5
    #[arg(long, env = "ANABRANCH_DECIMAL_COMMA")]
    decimal_comma: bool,
    /// Numbers in text are written like 1,250.5
    #[arg(long, env = "ANABRANCH_DECIMAL_POINT")]
    decimal_point: bool,
}

impl ReadArgs {
    /// Opens `path`, or standard input for `-`. The file's bytes count towards `progress`.
    pub fn open(&self, path: &Path, progress: &Progress) -> Outcome<Reader<'static>> {
        let (options, name) = (self.options()?, name_of(path));
        if is_standard_input(path) {
            if io::stdin().is_terminal() {
                logging::note("reading from the terminal; end with Ctrl-D");
            }
            return Ok(Reader::new(&name, io::stdin(), &options)?);
        }
        let file = File::open(path).and_then(|file| progress.track(file));
        Ok(Reader::new(&name, file.map_err(|error| Failure::unreadable(path, &error))?, &options)?)
    }

    fn options(&self) -> Outcome<ReadOptions> {
        if self.records && matches!(self.format, Some(FileFormat::Csv | FileFormat::Tsv | FileFormat::Text)) {
            return Err(Failure::usage("--records reads JSON, so --format cannot be csv, tsv or text"));
        }
        let mut options = ReadOptions::default();
        options.format = self.format;
        options.records = self.records;
        options.delimiter = self.delimiter;
        options.columns = self.columns.as_ref().map(|names| names.iter().map(|name| name.trim().to_owned()).collect());
        options.skip_lines = self.skip_lines;
        options.encoding = self.encoding;
        options.decimal_mark = match (self.decimal_comma, self.decimal_point) {
            (true, true) => return Err(Failure::usage("give --decimal-comma or --decimal-point, not both")),
            (true, false) => Some(DecimalMark::Comma),
            (false, true) => Some(DecimalMark::Point),
            (false, false) => None,
        };
        Ok(options)
    }
}

pub fn is_standard_input(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// How messages name a data file.
pub fn name_of(path: &Path) -> String {
    if is_standard_input(path) { "standard input".to_owned() } else { path.display().to_string() }
}

/// Records that follow one another in a file.
pub struct Batch {
    pub records: Vec<InputRecord>,
    /// The line on which each starts.
    pub lines: Vec<u64>,
    pub is_last: bool,
}

impl Batch {
    /// Reads until the records take `wanted_bytes` of memory, and prints the reader's warnings.
    pub fn read(reader: &mut Reader, wanted_bytes: usize, progress: &Progress) -> Outcome<Self> {
        let length = |bytes: &Option<Vec<u8>>| bytes.as_ref().map_or(0, Vec::len);
        let (mut records, mut lines, mut bytes) = (Vec::new(), Vec::new(), 0);
        while bytes < wanted_bytes
            && let Some(record) = reader.next()
        {
            // What was skipped often explains an error.
            let record = record.inspect_err(|_| progress.show_warnings(reader))?;
            let header_bytes: usize = record.headers.iter().map(|(name, value)| name.len() + length(value)).sum();
            bytes += size_of::<InputRecord>() + length(&record.key) + length(&record.value) + header_bytes;
            records.push(record);
            lines.push(reader.line());
        }
        progress.show_warnings(reader);
        Ok(Self { records, lines, is_last: bytes < wanted_bytes })
    }

    /// Puts the records, which are from `file`, into their topic's formats.
    pub fn encode(&mut self, converter: &mut Converter, file: &str) -> Outcome {
        self.records.iter_mut().zip(&self.lines).try_for_each(|(record, line)| match converter.encode(record) {
            Err(ConvertError::Record(cause)) => Err(Failure::failed(format!("{file}:{line}: {cause}"))),
            outcome => Ok(outcome?),
        })
    }
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        &[byte] if !b"\"\r\n".contains(&byte) => Ok(byte),
        _ => Err("write one ASCII character other than a quote, or `tab`"),
    }
}
