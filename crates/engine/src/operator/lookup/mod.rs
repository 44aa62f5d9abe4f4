//! `lookup`: adds a table's row to each record.
//!
//! An event sees the [`Latest`] row, or through [`Versioned`] the row as it was at the event's time. Rows are kept up
//! to date with both sides: by [`ByOwnKey`], by [`InFile`], or by the three steps of a [`foreign`] key. Each step's
//! cost for a record depends only on the matches that it emits.

mod cell;
mod file;
pub mod foreign;
mod held;
mod latest;
mod own_key;
mod swap;
mod versioned;
mod versions;
mod waiting;

use smol_str::SmolStr;

pub use file::InFile;
pub use latest::{Latest, Rows};
pub use own_key::ByOwnKey;
pub use swap::Swap;
pub use versioned::Versioned;

use super::{Context, Fault, KeyExpr, Needs, Port, Record};
use crate::record::{Body, Value, ValueError};
use crate::state::MAX_KEY_BYTES;

/// Takes the records that look rows up.
pub const RECORDS: Port = Port(0);
/// Takes the changes of the rows that are looked up.
pub const TABLE: Port = Port(1);

/// A compiled `lookup`.
#[derive(Clone)]
pub struct Spec {
    pub key: Key,
    /// `as`.
    pub field: SmolStr,
    /// `kind: left`.
    pub keeps_misses: bool,
}

/// Where a record's lookup key is.
#[derive(Clone)]
pub enum Key {
    Own,
    Computed(KeyExpr),
    /// In the place of its own, which [`Swap`] has put into the attachment.
    Swapped,
}

impl Spec {
    fn needs(&self, after: Needs) -> Needs {
        if let Key::Computed(key) = &self.key { after.reading(key.expr.reads()) } else { after }
    }

    /// The key to look up, unless no row can have it, and the record as it is to go on.
    #[inline]
    fn key_of<'a, 'r: 'a>(
        &self,
        record: &Record<'r>,
        buffer: &'a mut Vec<u8>,
        cx: &Context<'_>,
    ) -> Result<(Option<&'a [u8]>, Record<'r>), ValueError> {
        // A value that cannot take the field fails whether or not its row is there.
        record.value.join(&self.field, &Body::Null)?;
        let (key, record) = match &self.key {
            Key::Own => (record.key, *record),
            Key::Computed(key) => (key.write(&cx.env(record), buffer)?.then_some(&buffer[..]), *record),
            Key::Swapped => (record.key, Record { key: record.attachment.get(1..), attachment: &[], ..*record }),
        };
        Ok((key.filter(|key| key.len() <= MAX_KEY_BYTES), record))
    }

    /// Calls `then` with `value` and `row` as one value, or with null for a miss that is dropped. Counts a miss.
    #[inline]
    fn join<T>(
        &self,
        value: &Body<'_>,
        row: Option<&Value>,
        cx: &mut Context<'_>,
        then: impl FnOnce(Body<'_>, &mut Context<'_>) -> T,
    ) -> T {
        if row.is_none() {
            cx.count_miss();
        }
        match row.or(self.keeps_misses.then_some(&Value::Null)) {
            Some(row) => then(Body::Joined { base: value, name: &self.field, other: &Body::Owned(row) }, cx),
            None => then(Body::Null, cx),
        }
    }

    #[inline]
    fn emit_event(&self, event: &Record<'_>, row: Option<&Value>, cx: &mut Context<'_>) -> Result<(), Fault> {
        self.join(&event.value, row, cx, |value, cx| match value {
            Body::Null => Ok(()),
            _ => cx.emit(&Record { value, ..*event }),
        })
    }
}
