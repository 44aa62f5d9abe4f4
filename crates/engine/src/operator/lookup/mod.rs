//! `lookup`: adds a table's row to each record.
//!
//! A lookup from events is a stream-table join. An event sees the [`Latest`] row or, through [`Versioned`], the row as
//! it was at the event's time.
//!
//! A lookup from rows is a table-table join, whose result is kept up to date with both sides. That is done by
//! [`ByOwnKey`], by [`InFile`], or by the three operators of a [`foreign`] key. The rows that look up are called
//! *left*, and the rows that are looked up *right*.
//!
//! The cost of a record depends only on the matches that it emits.

mod file;
pub mod foreign;
mod held;
mod latest;
mod own_key;
mod slot;
mod swap;
mod versioned;
mod versions;
mod waiting;

use smol_str::SmolStr;

pub use file::InFile;
pub use latest::{Latest, RowSource};
pub use own_key::ByOwnKey;
pub use swap::SwapKey;
pub use versioned::Versioned;

use super::{KeyExpr, Needs, OperatorContext, OperatorError, Port, Record};
use crate::record::{Body, Value, ValueError};
use crate::state::MAX_KEY_BYTES;

/// The port for the records that look rows up.
pub const RECORDS: Port = Port(0);
/// The port for the changes of the rows that are looked up.
pub const TABLE: Port = Port(1);

/// A compiled `lookup`.
#[derive(Clone)]
pub struct LookupSpec {
    pub key: LookupKey,
    /// The option `as`: the field that gets the row.
    pub field: SmolStr,
    /// The option `kind: left`: a record with no row goes on, with null in the field.
    pub keeps_misses: bool,
}

/// Where a record's lookup key is.
#[derive(Clone)]
pub enum LookupKey {
    Own,
    Computed(KeyExpr),
    /// It is the record's key, because [`SwapKey`] has moved the original key into the attachment.
    Swapped,
}

impl LookupSpec {
    fn needs(&self, after: Needs) -> Needs {
        if let LookupKey::Computed(key) = &self.key { after.reading(key.expr.reads()) } else { after }
    }

    /// Returns the key to look up, or None if no row can have it, and the record under its original key.
    #[inline]
    fn key_of<'a, 'r: 'a>(
        &self,
        record: &Record<'r>,
        buffer: &'a mut Vec<u8>,
        cx: &OperatorContext<'_>,
    ) -> Result<(Option<&'a [u8]>, Record<'r>), ValueError> {
        // A value that cannot take the field fails whether or not its row is there.
        record.value.join(&self.field, &Body::Null)?;
        let (key, record) = match &self.key {
            LookupKey::Own => (record.key, *record),
            LookupKey::Computed(key) => (key.write(&cx.env(record), buffer)?.then_some(&buffer[..]), *record),
            LookupKey::Swapped => (record.key, Record { key: record.attachment.get(1..), attachment: &[], ..*record }),
        };
        Ok((key.filter(|key| key.len() <= MAX_KEY_BYTES), record))
    }

    /// Calls `then` with `value` and `row` as one value, or with null for a miss that is dropped. Counts a miss.
    #[inline]
    fn join<T>(
        &self,
        value: &Body<'_>,
        row: Option<&Value>,
        cx: &mut OperatorContext<'_>,
        then: impl FnOnce(Body<'_>, &mut OperatorContext<'_>) -> T,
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
    fn emit_event(
        &self,
        event: &Record<'_>,
        row: Option<&Value>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        self.join(&event.value, row, cx, |value, cx| match value {
            Body::Null => Ok(()),
            _ => cx.emit(&Record { value, ..*event }),
        })
    }
}
