//! Seals or discards the changes of the open epoch.

use std::mem::take;

use super::State;
use crate::state::cache::{Cache, CacheSlot};
use crate::state::layer::Change;
use crate::state::{Blob, Stored};

/// An epoch may change this much, however little memory the state has.
const MIN_OPEN_BYTES: usize = 64 << 10;

/// A state's open epoch and its cache, while somebody else works on the state.
pub struct OpenEpoch {
    cache: Cache,
    changed: Vec<CacheSlot>,
    bytes: usize,
    discardable: usize,
}

impl State {
    /// Leaves the state as it was at the last seal. It must not be sealed or committed until the epoch is back.
    pub fn take_open_epoch(&mut self) -> OpenEpoch {
        self.dirty_keys.sort();
        OpenEpoch {
            cache: take(&mut self.cache),
            changed: take(&mut self.open),
            bytes: take(&mut self.open_bytes),
            discardable: take(&mut self.discardable),
        }
    }

    /// Forgets what has changed since [`Self::take_open_epoch`], and goes on with the epoch that was taken.
    pub fn replace_open_epoch(&mut self, OpenEpoch { cache, changed, bytes, discardable }: OpenEpoch) {
        (self.cache, self.open, self.open_bytes, self.discardable) = (cache, changed, bytes, discardable);
        self.dirty_keys.forget_unsorted();
    }

    /// Promises not to use `slot` again. If its key was created and deleted in this epoch, a trim may then drop it.
    pub fn release(&mut self, slot: CacheSlot) {
        let entry = self.cache.entry_mut(slot);
        entry.is_discardable = entry.changed && !entry.existed && entry.value.is_none();
        self.discardable += usize::from(entry.is_discardable);
    }

    pub(super) fn drop_discardable(&mut self) {
        let Self { cache, open, open_bytes, .. } = self;
        let count = open.len();
        open.retain(|slot| {
            let is_discardable = cache.entry(*slot).is_discardable;
            is_discardable.then(|| cache.remove(*slot)).is_none()
        });
        // It is only an estimate, which must stay above 0 for as long as anything has changed.
        (*open_bytes, self.discardable) = ((*open_bytes / count.max(1)).max(1) * open.len(), 0);
    }

    /// Roughly the memory that the open epoch pins; 0 if it changed nothing.
    pub fn open_bytes(&self) -> usize {
        self.open_bytes
    }

    /// Whether the open epoch, which cannot be evicted, leaves the cache room.
    pub fn has_room(&self) -> bool {
        self.open_bytes < MIN_OPEN_BYTES.max(self.memory_bytes / 8 * 5)
    }

    /// Encodes the open epoch's changes, in the order of first change. A key that was created and deleted is left out.
    pub fn encode_open(&self) -> Vec<(Blob, Option<Blob>)> {
        let mut buffer = Vec::new();
        let entries = self.open.iter().map(|slot| self.cache.entry(*slot));
        let mut encode = |value: &dyn Stored| {
            buffer.clear();
            value.encode(&mut buffer);
            Blob::from(&buffer[..])
        };
        entries
            .filter(|entry| entry.is_logged())
            .map(|entry| (entry.key.clone(), entry.value.as_deref().map(&mut encode)))
            .collect()
    }

    /// Ends the open epoch, given what `encode_open` returned. The epoch before must have been committed.
    pub fn seal(&mut self, changes: Vec<(Blob, Option<Blob>)>) {
        self.sealed.reserve(changes.len());
        let mut changes = changes.into_iter();
        for slot in take(&mut self.open) {
            let entry = self.cache.entry_mut(slot);
            // `encode_open` went through the same entries in the same order, so the two line up.
            if entry.is_logged()
                && let Some((key, value)) = changes.next()
            {
                self.sealed.apply(key, Change::of(value, !entry.existed));
            }
            (entry.changed, entry.existed) = (false, entry.value.is_some());
            if entry.existed { self.cache.measure(slot) } else { self.cache.remove(slot) }
        }
        self.open_bytes = 0;
        // `dirty_keys` is normally rebuilt by a write to disk. Keys that are created and deleted within an epoch never
        // cause a write, so without this they would pile up there.
        if self.sealed.size_bytes() == 0
            && self.dirty_keys.size_bytes() > MIN_OPEN_BYTES + 2 * self.unwritten.size_bytes()
        {
            self.rebuild_dirty_keys();
        }
        self.trim();
    }

    /// Forgets the open epoch, and every decoded value with it.
    pub fn discard_open(&mut self) {
        self.cache = Cache::default();
        self.open = Vec::new();
        self.open_bytes = 0;
    }
}
