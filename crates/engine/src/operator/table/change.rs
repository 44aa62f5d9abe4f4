//! A change to a table, and what it does to the existing rows.
//!
//! Most changes replace or delete the row with their key. A Debezium change can depend on the existing rows: a
//! tombstone deletes only a row that is there, a placeholder takes the stored value, and an update may move a row to
//! another key.
//!
//! If the table computes its `key`, neither a tombstone nor an update without `before` names the row's old key. So the
//! table remembers each row's **owner**: the record key, or **primary key**, that the row came with.

use serde::{Deserialize, Serialize};

use super::unchanged;
use crate::record::{Body, Value, binary};
use anabranch_types::Millis;

/// The tag of a row's [`Owner`]. The row's key follows.
const OWNERS: u8 = 2;
/// The tag of the reverse index. A primary key follows, and the value is the key of its row.
const ROW_KEYS: u8 = 3;

/// A new value for a row or, with null, its delete.
pub struct TableChange<'a> {
    pub key: &'a [u8],
    pub value: Body<'a>,
    pub time: Millis,
    /// False for a delete that has nothing for `time` to read. It has the record's timestamp, which moves no watermark.
    pub has_event_time: bool,
    pub detail: ChangeDetail<'a>,
    /// The key that the row has in state from before logical types were read, if that is another.
    pub untyped_key: Option<&'a [u8]>,
}

/// What a change says beside its key and value. It travels as the record's attachment, also through a repartition.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ChangeDetail<'a> {
    #[serde(borrow)]
    pub action: Action<'a>,
    #[serde(borrow)]
    pub owner: Option<Owner<'a>>,
    /// For a delete whose `time` is that of its record or of the row that it removes: an estimate of when the delete
    /// happened.
    pub deleted_at: Option<Millis>,
    /// The new key of the row that is removed, if the row under that key has placeholders that need the old row's
    /// columns.
    pub needed_by: Option<&'a [u8]>,
}

/// What a change does. Variants are encoded by position, so their order must not change.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Action<'a> {
    /// Replaces the row, or with null deletes it.
    #[default]
    Replace,
    /// Replaces the row, but for the columns with a placeholder. The row may have had another key.
    Update(#[serde(borrow)] OldKey<'a>),
    /// Deletes the row, if it is there.
    Remove,
    /// Deletes the owner's row, whatever its key. With `spares_key`, not if that is the change's key.
    RemoveOwned { spares_key: bool },
    /// Forgets which row is the owner's, since a delete has named it.
    Forget,
}

/// The key that a row had before an update.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum OldKey<'a> {
    Same,
    Other(&'a [u8]),
    Unknown,
}

/// The record that a row came from.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Owner<'a> {
    pub primary_key: &'a [u8],
    pub partition: u32,
    pub timestamp: Millis,
}

impl<'a> ChangeDetail<'a> {
    /// An attachment of up to this length is `deleted_at` alone.
    pub const PLAIN_BYTES: usize = size_of::<Millis>();

    /// Whether the change does the same whatever rows there are.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.action == Action::Replace && self.owner.is_none()
    }

    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.clear();
        if self.is_plain() {
            self.deleted_at.iter().for_each(|time| out.extend(time.to_be_bytes()));
        } else {
            binary::put(self, out);
            // The length tells the two encodings apart, so this one is padded.
            out.resize(out.len().max(Self::PLAIN_BYTES + 1), 0);
        }
    }

    pub fn decode(attachment: &'a [u8]) -> Option<Self> {
        if attachment.len() > Self::PLAIN_BYTES {
            return postcard::from_bytes(attachment).ok();
        }
        Some(Self { deleted_at: attachment.try_into().ok().map(Millis::from_be_bytes), ..Self::default() })
    }
}

/// The rows of a table or of one of its partitions, and the entries that say who owns them.
pub trait RowStore {
    type Error;

    fn row(&mut self, key: &[u8]) -> Result<Option<Value>, Self::Error>;

    fn entry(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>, Self::Error>;

    fn set_entry(&mut self, key: &[u8], value: Option<Vec<u8>>) -> Result<(), Self::Error>;
}

/// What the caller must do to the rows, in this order.
#[derive(Default)]
pub struct ChangeEffect {
    /// A row to delete, with its key.
    pub deleted: Option<(Vec<u8>, Value)>,
    /// The value for the change's own key.
    pub value: Option<Value>,
}

/// Works out what a change does, and keeps the store's entries up to date.
pub fn resolve<S: RowStore>(
    key: &[u8],
    value: Value,
    detail: &ChangeDetail<'_>,
    store: &mut S,
) -> Result<ChangeEffect, S::Error> {
    // First find and release the row that the change removes, if there is one.
    let primary_key = detail.owner.map(|owner| owner.primary_key);
    let mut owned_key = || primary_key.map_or(Ok(None), |primary_key| store.entry(&tagged(ROW_KEYS, primary_key)));
    let old_key = match detail.action {
        Action::Replace | Action::Forget | Action::Update(OldKey::Same) => None,
        Action::Update(OldKey::Other(old)) => Some(old.to_vec()),
        Action::Update(OldKey::Unknown) | Action::RemoveOwned { spares_key: true } => {
            owned_key()?.filter(|old| old != key)
        }
        Action::RemoveOwned { spares_key: false } => owned_key()?,
        Action::Remove => Some(key.to_vec()),
    };
    let old_row = match &old_key {
        Some(old_key) if release(old_key, primary_key, store)? => store.row(old_key)?,
        _ => None,
    };
    let deleted = old_key.zip(old_row.clone());

    // Then work out the value for the change's own key. Placeholders are filled from the removed row, or else from the
    // row under this key.
    let value = match (detail.action, primary_key) {
        (Action::Forget, Some(primary_key)) => store.set_entry(&tagged(ROW_KEYS, primary_key), None).map(|()| None)?,
        (Action::Forget | Action::Remove | Action::RemoveOwned { .. }, _) => None,
        _ if value.is_null() => release(key, primary_key, store)?.then_some(value),
        _ if !claim(key, detail.owner, store)? => None,
        _ if unchanged::has_placeholder(&value) && detail.action != Action::Replace => {
            let earlier = if old_row.is_some() { old_row } else { store.row(key)? };
            Some(unchanged::fill(value, &earlier.unwrap_or_default()))
        }
        _ => Some(value),
    };
    Ok(ChangeEffect { deleted, value })
}

/// Records `owner` as the owner of the row `key`, and returns whether it did.
///
/// A key can pass from one primary key to another, and their partitions are read in any order. So between partitions,
/// the record with the later timestamp wins.
fn claim<S: RowStore>(key: &[u8], owner: Option<Owner<'_>>, store: &mut S) -> Result<bool, S::Error> {
    let Some(owner) = owner else { return Ok(true) };
    let stored = store.entry(&tagged(OWNERS, key))?;
    let earlier = stored.as_deref().and_then(decode_owner);
    if earlier.is_some_and(|earlier| earlier.partition != owner.partition && earlier.timestamp > owner.timestamp) {
        return Ok(false);
    }
    let mut encoded = Vec::new();
    binary::put(&owner, &mut encoded);
    store.set_entry(&tagged(OWNERS, key), Some(encoded))?;
    store.set_entry(&tagged(ROW_KEYS, owner.primary_key), Some(key.to_vec())).map(|()| true)
}

/// Removes the entries of the row `key`. Returns false if it has an owner other than `primary_key`, and so must stay.
pub fn release<S: RowStore>(key: &[u8], primary_key: Option<&[u8]>, store: &mut S) -> Result<bool, S::Error> {
    let stored = store.entry(&tagged(OWNERS, key))?;
    let owner = stored.as_deref().and_then(decode_owner).map(|owner| owner.primary_key);
    if let Some(entry) = primary_key.or(owner).map(|primary_key| tagged(ROW_KEYS, primary_key))
        && store.entry(&entry)?.is_some_and(|owned| owned == key)
    {
        store.set_entry(&entry, None)?;
    }
    if owner.is_some() && primary_key.is_some() && owner != primary_key {
        return Ok(false);
    }
    store.set_entry(&tagged(OWNERS, key), None).map(|()| true)
}

/// Whether the row `key` came with a primary key other than this one.
pub fn has_other_owner<S: RowStore>(key: &[u8], primary_key: &[u8], store: &mut S) -> Result<bool, S::Error> {
    let stored = store.entry(&tagged(OWNERS, key))?;
    Ok(stored.as_deref().and_then(decode_owner).is_some_and(|owner| owner.primary_key != primary_key))
}

fn decode_owner(bytes: &[u8]) -> Option<Owner<'_>> {
    postcard::from_bytes(bytes).ok()
}

fn tagged(tag: u8, key: &[u8]) -> Vec<u8> {
    [&[tag], key].concat()
}
