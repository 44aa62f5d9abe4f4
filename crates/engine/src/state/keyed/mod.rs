//! One step's state in one partition, through all its layers.

mod changelog;
mod epoch;
mod scan;

use std::any::Any;

use super::cache::{Cache, CacheSlot};
use super::layer::{Change, DirtyKeys, Layer};
use super::persistent::PersistentStore;
use super::{Blob, StateError, StateId, Store, Stored};
use anabranch_types::{Millis, Offset, TopicId};
use changelog::MAX_UNWRITTEN_BYTES;

const DEFAULT_MEMORY_BYTES: usize = 16 << 20;
/// More than a core's own cache holds.
const LARGE_CACHE_BYTES: usize = 256 << 10;

/// An ordered map from bytes to values. A key's first byte, which must be below 255, tells its owner the value's type.
pub struct State {
    cache: Cache,
    /// The open epoch: what changed, in the order of first change.
    open: Vec<CacheSlot>,
    open_bytes: usize,
    /// Roughly how many entries of the open epoch are discardable.
    discardable: usize,
    /// The changes of the epoch that is being committed.
    sealed: Layer,
    /// Committed, and not yet on disk.
    unwritten: Layer,
    /// The changelog offset that the committed layers reflect.
    offset: Option<Offset>,
    /// Every changelog record that the committed layers lack was written after this time. A copy that is older than the
    /// changelog's tombstone retention may have missed a delete.
    caught_up_at: Millis,
    /// An end offset of the changelog, and when it was observed. That time becomes `caught_up_at` once the state
    /// reaches the offset.
    observed_end: Option<(Offset, Millis)>,
    /// Every key whose value may differ from the disk's.
    dirty_keys: DirtyKeys,
    /// Counts the rebuilds of `dirty_keys`, from 1. A cache entry that has this number is already in `dirty_keys`.
    dirty_generation: u32,
    persistent: PersistentStore,
    memory_bytes: usize,
    write_bytes: usize,
}

impl State {
    /// Opens the local copy, which is empty unless it came from the topic `changelog`.
    pub fn open(store: &Store, id: StateId, changelog: TopicId) -> Result<Self, StateError> {
        let persistent = PersistentStore::open(store, id, changelog)?;
        Ok(Self {
            cache: Cache::default(),
            open: Vec::new(),
            open_bytes: 0,
            discardable: 0,
            sealed: Layer::default(),
            unwritten: Layer::default(),
            offset: persistent.offset(),
            caught_up_at: persistent.caught_up_at(),
            observed_end: None,
            dirty_keys: DirtyKeys::default(),
            dirty_generation: 1,
            persistent,
            memory_bytes: DEFAULT_MEMORY_BYTES,
            write_bytes: MAX_UNWRITTEN_BYTES,
        })
    }

    /// Brings `key` into the cache, whether or not it has a value. `decode` gives None for bytes that it cannot read.
    pub fn find<T: Stored>(
        &mut self,
        key: &[u8],
        decode: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Result<CacheSlot, StateError> {
        if let Some(slot) = self.cache.find(key) {
            // Mark the entry as used, for eviction.
            self.cache.entry_mut(slot);
            return Ok(slot);
        }
        let encoded = match self.encoded(key) {
            Some(change) => change.value().cloned(),
            None => self.persistent.get(key)?,
        };
        let value = match encoded {
            Some(bytes) => {
                Some(Box::new(decode(&bytes).ok_or_else(|| self.persistent.wipe_undecodable())?) as Box<dyn Stored>)
            }
            None => None,
        };
        Ok(self.cache.insert(key, value))
    }

    /// Whether the cache is large enough for [`Self::warm`] to pay off.
    pub fn is_large(&self) -> bool {
        self.cache.size_bytes() >= LARGE_CACHE_BYTES
    }

    /// Makes the next `find` of `prefix` and each of `keys` quicker, and changes nothing.
    pub fn warm<'k>(&self, prefix: &[u8], keys: impl Iterator<Item = &'k [u8]>) {
        self.cache.warm(prefix, keys);
    }

    pub fn key(&self, slot: CacheSlot) -> &Blob {
        &self.cache.entry(slot).key
    }

    pub fn get<T: Stored>(&self, slot: CacheSlot) -> Option<&T> {
        (self.cache.entry(slot).value.as_deref()? as &dyn Any).downcast_ref()
    }

    /// The value, which from now on counts as changed.
    pub fn get_mut<T: Stored>(&mut self, slot: CacheSlot) -> Option<&mut T> {
        (self.change(slot).as_deref_mut()? as &mut dyn Any).downcast_mut()
    }

    /// The value, which is made if there is none. From now on it counts as changed.
    #[inline]
    pub fn get_or_put<T: Stored>(&mut self, slot: CacheSlot, make: impl FnOnce() -> T) -> &mut T {
        if self.cache.entry(slot).value.is_none() {
            self.put(slot, make());
        }
        self.get_mut(slot).expect("a key's first byte fixes its value's type")
    }

    pub fn put<T: Stored>(&mut self, slot: CacheSlot, value: T) {
        self.open_bytes += value.size_bytes();
        *self.change(slot) = Some(Box::new(value));
        self.cache.measure(slot);
    }

    /// Sets or deletes the value of `key`. Unlike [`Self::find`] and [`Self::put`], this never reads the disk.
    pub fn overwrite<T: Stored>(&mut self, key: &[u8], value: Option<T>) {
        let slot = self.cache.find(key).unwrap_or_else(|| {
            let slot = self.cache.insert(key, None);
            // A lower layer may have the key, so a delete must leave a tombstone.
            self.cache.entry_mut(slot).existed = true;
            slot
        });
        match value {
            Some(value) => self.put(slot, value),
            None => *self.change(slot) = None,
        }
    }

    /// Deletes the value, and returns it.
    pub fn take<T: Stored>(&mut self, slot: CacheSlot) -> Option<Box<T>> {
        (self.change(slot).take()? as Box<dyn Any>).downcast().ok()
    }

    /// Marks the entry as changed in the open epoch, and returns its value.
    #[inline]
    fn change(&mut self, slot: CacheSlot) -> &mut Option<Box<dyn Stored>> {
        let entry = self.cache.entry_mut(slot);
        entry.is_discardable = false;
        if !entry.changed {
            entry.changed = true;
            self.open.push(slot);
            self.open_bytes += entry.size_bytes as usize;
            if entry.dirty_generation != self.dirty_generation {
                entry.dirty_generation = self.dirty_generation;
                self.dirty_keys.add(entry.key.clone());
            }
        }
        &mut entry.value
    }

    /// Rebuilds `dirty_keys` from the layers above the disk, which drops the keys that have been written since.
    fn rebuild_dirty_keys(&mut self) {
        self.dirty_generation = self.dirty_generation.checked_add(1).unwrap_or(1);
        let open = self.open.iter().map(|slot| &self.cache.entry(*slot).key);
        let encoded = self.sealed.iter().chain(self.unwritten.iter()).map(|(key, _)| key);
        self.dirty_keys = encoded.chain(open).cloned().collect();
    }

    /// What the layers between the cache and the disk say of `key`, if anything.
    #[inline]
    fn encoded(&self, key: &[u8]) -> Option<&Change> {
        self.sealed.get(key).or_else(|| self.unwritten.get(key))
    }

    /// Roughly the memory that its cache and the changes that wait for the disk take.
    pub fn used_bytes(&self) -> usize {
        self.cache.size_bytes() + self.unwritten_bytes()
    }

    fn unwritten_bytes(&self) -> usize {
        self.unwritten.size_bytes() + self.dirty_keys.size_bytes()
    }

    /// Sets the memory for the cache and for changes that wait for the disk. The open epoch is the caller's to bound.
    pub fn set_memory_bytes(&mut self, bytes: usize) {
        self.memory_bytes = bytes;
        self.trim();
        if self.open.is_empty() {
            self.cache.shrink_if_sparse();
        }
    }

    /// Evicts down to the memory limit. Slots of unchanged values are invalid afterwards.
    pub fn trim(&mut self) {
        if self.discardable > self.open.len() / 4 {
            self.drop_discardable();
        }
        // The open epoch cannot be evicted. With a limit below its size, every trim would scan all of it in vain.
        let limit_bytes = self.memory_bytes.saturating_sub(self.unwritten_bytes()).max(self.open_bytes / 4 * 5);
        if self.cache.size_bytes() > limit_bytes {
            self.cache.trim(limit_bytes);
        }
    }
}
