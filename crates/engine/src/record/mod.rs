//! The values and keys of records.
//!
//! A [`Value`] owns its data. A [`Body`] is a borrowed view of a record's value, which lets steps read and change a few
//! fields without decoding or copying the rest. A number that no expression has computed keeps its exact digits in
//! both, and in the [`binary`] form in which values are stored.

#[cfg(test)]
pub mod arbitrary;
mod arithmetic;
pub mod binary;
mod body;
mod bytes;
mod collection;
mod compare;
mod digits;
mod error;
pub mod level_guard;
mod number;
mod original;
mod patch;
mod schema;
#[cfg(test)]
mod tests;
mod text;
mod time;
mod unreadable;
mod value;
mod wire_key;

pub use self::bytes::Bytes;
pub use arithmetic::{inexact, overflow};
pub use body::{Body, Decoded, Encoding, FieldSlot, PredictedPrefix, Raw};
pub use collection::{Field, List, Map, same_name};
pub use digits::ExactNumber;
pub use error::{ValueError, excerpt};
pub use number::{Number, parse_decimal};
pub use original::{FieldSpan, OriginalRecord, Provenance};
pub use patch::{Patch, Path};
pub use schema::{SchemaFile, SchemaKind, SchemaRequest, SchemaText};
pub use text::{write_json_object, write_json_string};
pub use time::{Duration, TimeUnit, Timestamp, Zone, find_zone, spells_date};
pub use unreadable::Unreadable;
pub use value::{MAX_RECORD_BYTES, MAX_RECORD_LEVELS, Value, too_deep, too_large};
pub use wire_key::WireKey;
