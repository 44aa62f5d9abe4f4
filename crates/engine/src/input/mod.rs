//! The one reader of data files, which the root crate's `input` module describes and makes public.

mod dialect;
mod encode;
mod envelope;
mod error;
mod header;
mod json;
mod numbers;
mod options;
mod reader;
mod records;
mod row;
mod sniff;
mod stamp;
mod table;
#[cfg(test)]
mod tests;
mod totals;
mod window;

pub use encode::{encode_key, encode_value};
pub use error::InputError;
pub use options::{DecimalMark, Encoding, FileFormat, ReadOptions};
pub use reader::{Content, Reader};
pub use records::{InputRecord, OutputRecord, output_record};
pub use stamp::Stamp;
