//! What a user can say about a data file.

use std::path::Path;
use std::str::FromStr;

use crate::format::Notation;

/// How a data file holds its records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileFormat {
    /// The items of one JSON array, or JSON values one after another.
    Json,
    /// JSON values one after another, where an array on one line is one record.
    JsonLines,
    /// A table with a header. Each row becomes a JSON object of text cells. The delimiter is detected.
    Csv,
    /// The same, but tabs win when several delimiters fit.
    Tsv,
    /// Each line that is not blank.
    Text,
}

impl FileFormat {
    /// The format that a file's extension names, in any case and before a `.gz` or `.zst`.
    pub fn of_file(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        let name = name.strip_suffix(".gz").or(name.strip_suffix(".zst")).unwrap_or(&name);
        Path::new(name).extension()?.to_str()?.parse().ok()
    }
}

impl FromStr for FileFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "json" => Ok(Self::Json),
            "jsonl" | "ndjson" => Ok(Self::JsonLines),
            "csv" => Ok(Self::Csv),
            "tsv" | "tab" => Ok(Self::Tsv),
            "text" | "txt" | "log" => Ok(Self::Text),
            _ => Err("the formats are json, jsonl, csv, tsv and text".to_owned()),
        }
    }
}

/// A character encoding, parsed from a label such as `windows-1252` or `shift_jis`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding(pub(super) &'static encoding_rs::Encoding);

impl FromStr for Encoding {
    type Err = String;

    fn from_str(label: &str) -> Result<Self, String> {
        encoding_rs::Encoding::for_label_no_replacement(label.as_bytes())
            .map(Self)
            .ok_or_else(|| "unknown encoding; examples are utf-8, utf-16le, windows-1252 and shift_jis".to_owned())
    }
}

/// What stands between a number's whole part and its fraction. The other of the two may separate thousands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecimalMark {
    /// `1,250.5`
    Point,
    /// `1.250,5`
    Comma,
}

impl DecimalMark {
    pub(super) fn character(self) -> char {
        if self == Self::Comma { ',' } else { '.' }
    }

    pub(super) fn notation(self) -> Notation {
        if self == Self::Comma { Notation::Comma } else { Notation::Point }
    }
}

/// How to read a data file. By default everything is worked out from its name and content.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// Overrides the extension. With neither, the file is taken for JSON.
    pub format: Option<FileFormat>,
    /// Each JSON value describes a whole record, as `anabranch consume` prints it.
    pub records: bool,
    /// For a file with no byte-order mark that is not UTF-8.
    pub encoding: Option<Encoding>,
    /// Lines to pass over at the top.
    pub skip_lines: u64,
    /// The ASCII character between a table's cells.
    pub delimiter: Option<u8>,
    /// The column names of a table that has no header.
    pub columns: Option<Vec<String>>,
    /// The decimal mark of numbers in text. Unless a schema reads them, the numbers of a table are rewritten plainly:
    /// `1.250,5` becomes the text `1250.5`.
    pub decimal_mark: Option<DecimalMark>,
    /// A table's empty cells are null, and not empty text.
    pub empty_is_null: bool,
    /// These are the options of a file table, which messages name in place of flags.
    #[doc(hidden)]
    pub is_fixed: bool,
}
