//! The one reader of data files: JSON Lines, JSON arrays, CSV, TSV, text lines, and what `consume` prints.
//!
//! A file is streamed, so memory is bounded by its largest record. It is read as people save it: packed with gzip or
//! zstd, with a byte-order mark, any line ends or blank lines. Such a file gives the same records as the
//! clean one. Where it could mean two things, the reader stops with the line and the cause; what it skipped or doubts,
//! it tells in a warning. JSON on one line keeps its bytes, and a table's cells are text.
//!
//! ```
//! use anabranch::input::{ReadOptions, Reader};
//!
//! let saved = "\u{feff}id;city\r\n7;Lyon\r\n";
//! let mut reader = Reader::new("cities.csv", saved.as_bytes(), &ReadOptions::default())?;
//! let record = reader.next().transpose()?.expect("one row");
//! assert_eq!(record.value.as_deref(), Some(&br#"{"id":"7","city":"Lyon"}"#[..]));
//! # Ok::<(), anabranch::input::InputError>(())
//! ```

pub use anabranch_engine::input::{
    Content, DecimalMark, Encoding, FileFormat, InputError, InputRecord, OutputRecord, ReadOptions, Reader, Stamp,
};
