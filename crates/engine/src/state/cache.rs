//! The cache of decoded values, with second-chance (CLOCK) eviction.
//!
//! It also holds the values that the open epoch has changed, and never evicts those.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::{Blob, Stored};
use crate::record::same_name;

/// What an entry costs beside its key and value: itself, its place in the table, and the allocator's rounding.
const ENTRY_OVERHEAD_BYTES: usize = size_of::<CacheEntry>() + 40;
/// How many keys are warmed at once.
pub const WARM_KEYS: usize = 64;
const MAX_WARM_KEY_BYTES: usize = 64;
/// Fewer unused places than this are not worth freeing.
const MIN_SHRINK_ENTRIES: usize = 16 << 10;
const WARM_DEPTH: u8 = 3;

/// A handle to a cached key, which saves looking the key up again. It is valid until the next trim. If its value was
/// changed, it is valid until it is released or the epoch ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSlot(u32);

pub struct CacheEntry {
    pub key: Blob,
    /// None when the key is known to have no value.
    pub value: Option<Box<dyn Stored>>,
    /// Changed in the open epoch, and so not to be evicted.
    pub changed: bool,
    /// Whether the key had a value before the open epoch.
    pub existed: bool,
    /// The key was created and deleted within the open epoch, and its slot was released, so the entry can be dropped.
    pub is_discardable: bool,
    /// The generation of the state's dirty keys that this key was last added to.
    pub dirty_generation: u32,
    pub size_bytes: u32,
    /// Used since the clock hand last passed, which gives the entry its second chance.
    used: bool,
}

impl CacheEntry {
    /// Whether a change of this entry goes to the changelog. A key that was created and deleted in one epoch does not.
    pub fn is_logged(&self) -> bool {
        self.existed || self.value.is_some()
    }
}

/// A hash table over a slab of entries. The table is never iterated, so its random seed cannot affect any result.
#[derive(Default)]
pub struct Cache {
    /// Holds each key's hash too, so that growing the table reads no entry. That would stop the worker for tens of
    /// milliseconds.
    table: HashTable<(CacheSlot, u32)>,
    hasher: RandomState,
    entries: Vec<Option<CacheEntry>>,
    free: Vec<CacheSlot>,
    clock_hand: usize,
    size_bytes: usize,
}

impl Cache {
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    #[inline]
    pub fn find(&self, key: &[u8]) -> Option<CacheSlot> {
        let hash = self.hash(key);
        let is_it = |(slot, other): &(CacheSlot, u32)| *other == hash && same_name(&self.entry(*slot).key, key);
        self.table.find(spread(hash), is_it).map(|(slot, _)| *slot)
    }

    #[inline]
    fn hash(&self, key: &[u8]) -> u32 {
        self.hasher.hash_one(key) as u32
    }

    /// Prefetches the entries of some keys into the processor's cache.
    ///
    /// One lookup is a chain of cache misses. Doing each stage for several keys in a short loop lets the misses
    /// overlap.
    pub fn warm<'k>(&self, prefix: &[u8], keys: impl Iterator<Item = &'k [u8]>) {
        // Assemble all keys before hashing any, because the processor is slow to read bytes just written in pieces.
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
    pub fn entry(&self, slot: CacheSlot) -> &CacheEntry {
        self.entries[slot.0 as usize].as_ref().expect("a slot is not kept past its eviction")
    }

    /// Also counts as a use.
    #[inline]
    pub fn entry_mut(&mut self, slot: CacheSlot) -> &mut CacheEntry {
        let entry = self.entries[slot.0 as usize].as_mut().expect("a slot is not kept past its eviction");
        entry.used = true;
        entry
    }

    /// Adds a key that is not cached.
    pub fn insert(&mut self, key: &[u8], value: Option<Box<dyn Stored>>) -> CacheSlot {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.entries.push(None);
            CacheSlot(self.entries.len() as u32 - 1)
        });
        let existed = value.is_some();
        let entry = CacheEntry {
            key: key.into(),
            value,
            changed: false,
            existed,
            is_discardable: false,
            dirty_generation: 0,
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
    pub fn measure(&mut self, slot: CacheSlot) {
        let entry = self.entry_mut(slot);
        let now = ENTRY_OVERHEAD_BYTES + entry.key.len() + entry.value.as_ref().map_or(0, |value| value.size_bytes());
        let before = std::mem::replace(&mut entry.size_bytes, now as u32);
        self.size_bytes = self.size_bytes + now - before as usize;
    }

    pub fn remove(&mut self, slot: CacheSlot) {
        let Some(entry) = self.entries[slot.0 as usize].take() else { return };
        if let Ok(found) = self.table.find_entry(spread(self.hash(&entry.key)), |(other, _)| *other == slot) {
            found.remove();
        }
        self.size_bytes -= entry.size_bytes as usize;
        self.free.push(slot);
    }

    /// Evicts unchanged entries until `limit_bytes` is met, or none is left.
    pub fn trim(&mut self, limit_bytes: usize) {
        // Two turns of the clock hand are enough: the first clears every `used` flag.
        for _ in 0..2 * self.entries.len() {
            if self.size_bytes <= limit_bytes {
                break;
            }
            self.clock_hand = (self.clock_hand + 1) % self.entries.len();
            match &mut self.entries[self.clock_hand] {
                Some(entry) if entry.used => entry.used = false,
                Some(entry) if !entry.changed => self.remove(CacheSlot(self.clock_hand as u32)),
                _ => {}
            }
        }
        if self.table.is_empty() {
            *self = Self::default();
        }
    }

    /// Frees the slab's unused places if they are most of it, as after a cut in the state's memory. No entry may be
    /// changed, since every slot moves.
    pub fn shrink_if_sparse(&mut self) {
        if self.free.len() <= self.table.len().max(MIN_SHRINK_ENTRIES) {
            return;
        }
        self.entries.retain(Option::is_some);
        self.entries.shrink_to_fit();
        (self.table, self.free, self.clock_hand) = (HashTable::with_capacity(self.entries.len()), Vec::new(), 0);
        for slot in (0..self.entries.len() as u32).map(CacheSlot) {
            let hash = self.hash(&self.entry(slot).key);
            self.table.insert_unique(spread(hash), (slot, hash), |(_, hash)| spread(*hash));
        }
    }
}

/// Widens a hash to 64 bits. The table picks a bucket by the lowest bits, and compares entries by the highest.
#[inline]
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}
