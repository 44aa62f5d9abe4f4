//! Decoded values by key, evicted by second chance.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::{Blob, Stored};
use crate::record::same_name;

/// What an entry costs beside its key and value: itself, its place in the table, and the allocator's rounding.
const ENTRY_OVERHEAD_BYTES: usize = size_of::<Entry>() + 40;
/// How many keys are warmed at once.
pub const WARM_KEYS: usize = 64;
const MAX_WARM_KEY_BYTES: usize = 64;
const WARM_DEPTH: u8 = 3;

/// A key's place in the cache. It is valid until the next trim or, if its value was changed, until it is released or
/// the epoch ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(u32);

pub struct Entry {
    pub key: Blob,
    /// None when the key is known to have no value.
    pub value: Option<Box<dyn Stored>>,
    /// Changed in the open epoch, and so not to be evicted.
    pub changed: bool,
    /// Whether the key had a value before the open epoch.
    pub existed: bool,
    /// It came and went in the open epoch, and nobody holds its slot.
    pub is_spent: bool,
    /// The number of the listing that has this key.
    pub listed_for: u32,
    pub size_bytes: u32,
    used: bool,
}

impl Entry {
    /// Whether a change of it goes to the changelog. That of a key that came and went does not.
    pub fn is_logged(&self) -> bool {
        self.existed || self.value.is_some()
    }
}

/// The table is never iterated, so its random seed shows nowhere.
#[derive(Default)]
pub struct Cache {
    /// With each key's hash, so that growing reads no entry: that would stop the worker for tens of milliseconds.
    table: HashTable<(Slot, u32)>,
    hasher: RandomState,
    entries: Vec<Option<Entry>>,
    free: Vec<Slot>,
    hand: usize,
    size_bytes: usize,
}

impl Cache {
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    #[inline]
    pub fn find(&self, key: &[u8]) -> Option<Slot> {
        let hash = self.hash(key);
        let is_it = |(slot, other): &(Slot, u32)| *other == hash && same_name(&self.entry(*slot).key, key);
        self.table.find(spread(hash), is_it).map(|(slot, _)| *slot)
    }

    #[inline]
    fn hash(&self, key: &[u8]) -> u32 {
        self.hasher.hash_one(key) as u32
    }

    /// Brings the entries of some keys into the processor's cache.
    ///
    /// One lookup is a chain of waits for memory. In short loops over several keys, those waits overlap.
    pub fn warm<'k>(&self, prefix: &[u8], keys: impl Iterator<Item = &'k [u8]>) {
        // All are written before any is read, since reading what has just been written in pieces is slow.
        let (mut stored, mut lengths, mut count) = ([[0; MAX_WARM_KEY_BYTES]; WARM_KEYS], [0; WARM_KEYS], 0);
        for key in keys.filter(|key| prefix.len() + key.len() <= MAX_WARM_KEY_BYTES).take(WARM_KEYS) {
            lengths[count] = prefix.len() + key.len();
            stored[count][..prefix.len()].copy_from_slice(prefix);
            stored[count][prefix.len()..lengths[count]].copy_from_slice(key);
            count += 1;
        }
        let hashes: [_; WARM_KEYS] = std::array::from_fn(|at| self.hash(&stored[at][..lengths[at]]));
        let (mut slots, mut values) = ([None; WARM_KEYS], [None; WARM_KEYS]);
        for (hash, slot) in hashes[..count].iter().zip(&mut slots) {
            *slot = self.table.find(spread(*hash), |(_, other)| other == hash);
        }
        for (slot, value) in slots.iter().zip(&mut values) {
            *value = slot.and_then(|(slot, _)| self.entry(*slot).value.as_deref());
        }
        for depth in 0..WARM_DEPTH {
            std::hint::black_box(values.iter().flatten().fold(0, |all, value| all ^ value.touch(depth)));
        }
    }

    #[inline]
    pub fn entry(&self, slot: Slot) -> &Entry {
        self.entries[slot.0 as usize].as_ref().expect("a slot is not kept past its eviction")
    }

    /// Also counts as a use.
    #[inline]
    pub fn entry_mut(&mut self, slot: Slot) -> &mut Entry {
        let entry = self.entries[slot.0 as usize].as_mut().expect("a slot is not kept past its eviction");
        entry.used = true;
        entry
    }

    /// Adds a key that is not cached.
    pub fn insert(&mut self, key: &[u8], value: Option<Box<dyn Stored>>) -> Slot {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.entries.push(None);
            Slot(self.entries.len() as u32 - 1)
        });
        let existed = value.is_some();
        let entry = Entry {
            key: key.into(),
            value,
            changed: false,
            existed,
            is_spent: false,
            listed_for: 0,
            size_bytes: 0,
            used: true,
        };
        self.entries[slot.0 as usize] = Some(entry);
        let hash = self.hash(key);
        self.table.insert_unique(spread(hash), (slot, hash), |(_, hash)| spread(*hash));
        self.measure(slot);
        slot
    }

    /// Accounts for a value that may have changed size.
    pub fn measure(&mut self, slot: Slot) {
        let entry = self.entry_mut(slot);
        let now = ENTRY_OVERHEAD_BYTES + entry.key.len() + entry.value.as_ref().map_or(0, |value| value.size_bytes());
        let before = std::mem::replace(&mut entry.size_bytes, now as u32);
        self.size_bytes = self.size_bytes + now - before as usize;
    }

    pub fn remove(&mut self, slot: Slot) {
        let Some(entry) = self.entries[slot.0 as usize].take() else { return };
        if let Ok(found) = self.table.find_entry(spread(self.hash(&entry.key)), |(other, _)| *other == slot) {
            found.remove();
        }
        self.size_bytes -= entry.size_bytes as usize;
        self.free.push(slot);
    }

    /// Evicts unchanged entries until `limit_bytes` is met, or none is left.
    pub fn trim(&mut self, limit_bytes: usize) {
        for _ in 0..2 * self.entries.len() {
            if self.size_bytes <= limit_bytes {
                break;
            }
            self.hand = (self.hand + 1) % self.entries.len();
            match &mut self.entries[self.hand] {
                Some(entry) if entry.used => entry.used = false,
                Some(entry) if !entry.changed => self.remove(Slot(self.hand as u32)),
                _ => {}
            }
        }
        if self.table.is_empty() {
            *self = Self::default();
        }
    }
}

/// The table places by the lowest bits, and tells neighbours apart by the highest.
#[inline]
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}
