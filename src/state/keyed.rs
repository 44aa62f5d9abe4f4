//! One step's state in one partition, through all its layers.

use std::any::Any;

use super::cache::{Cache, Slot, WARM_KEYS};
use super::layer::{Change, Layer, Listing};
use super::store::Shelf;
use super::{Blob, StateError, StateId, Store, Stored};
use crate::model::{Millis, Offset, TopicId};

const DEFAULT_MEMORY_BYTES: usize = 16 << 20;
/// An epoch may change this much, however little memory the state has.
const MIN_OPEN_BYTES: usize = 64 << 10;
/// Committed changes wait for the disk until they take this much, or a third of the state's memory.
const MAX_UNWRITTEN_BYTES: usize = 16 << 20;
/// Or until they stand for this many changelog records, which a restart after a crash has to read.
const MAX_UNWRITTEN_RECORDS: u64 = 500_000;
/// The disk's copy is brought up to date this often, or a crash would find a quiet state too old to go on from.
const MAX_UNWRITTEN_MS: Millis = 600_000;
/// More than a core's own cache holds. Small in tests, so that they warm too.
const LARGE_CACHE_BYTES: usize = if cfg!(test) { 2 << 10 } else { 256 << 10 };

/// An ordered map from bytes to values. A key's first byte, which must be below 255, tells its owner the value's type.
pub struct State {
    cache: Cache,
    /// The open epoch: what changed, in the order of first change.
    open: Vec<Slot>,
    open_bytes: usize,
    /// Roughly how many of those were released.
    spent: usize,
    sealed: Layer,
    /// Committed, and not yet on disk.
    unwritten: Layer,
    /// The changelog offset that the committed layers reflect.
    offset: Option<Offset>,
    /// Whatever they lack was written after this time.
    followed_at: Millis,
    /// Where the changelog ended at a later time, which counts once they get there.
    sighted: Option<(Offset, Millis)>,
    /// Every key whose value may differ from the disk's.
    listing: Listing,
    /// Numbers the next disk write, from 1.
    next_write: u32,
    shelf: Shelf,
    memory_bytes: usize,
    write_bytes: usize,
}

/// Holds a state's uncommitted layers aside until it is dropped.
pub struct Committed<'a> {
    pub state: &'a mut State,
    cache: Cache,
    sealed: Layer,
}

impl Committed<'_> {
    fn swap(&mut self) {
        std::mem::swap(&mut self.state.cache, &mut self.cache);
        std::mem::swap(&mut self.state.sealed, &mut self.sealed);
    }
}

impl Drop for Committed<'_> {
    fn drop(&mut self) {
        self.swap();
    }
}

impl State {
    /// Opens the local copy, which is empty unless it came from the topic `changelog`.
    pub fn open(store: &Store, id: StateId, changelog: TopicId) -> Result<Self, StateError> {
        let shelf = Shelf::open(store, id, changelog)?;
        Ok(Self {
            cache: Cache::default(),
            open: Vec::new(),
            open_bytes: 0,
            spent: 0,
            sealed: Layer::default(),
            unwritten: Layer::default(),
            offset: shelf.offset(),
            followed_at: shelf.followed_at(),
            sighted: None,
            listing: Listing::default(),
            next_write: 1,
            shelf,
            memory_bytes: DEFAULT_MEMORY_BYTES,
            write_bytes: MAX_UNWRITTEN_BYTES,
        })
    }

    /// Brings `key` into the cache, whether or not it has a value. `decode` gives None for bytes that it cannot read.
    pub fn find<T: Stored>(&mut self, key: &[u8], decode: impl FnOnce(&[u8]) -> Option<T>) -> Result<Slot, StateError> {
        if let Some(slot) = self.cache.find(key) {
            self.cache.entry_mut(slot);
            return Ok(slot);
        }
        let encoded = match self.encoded(key) {
            Some(change) => change.value().cloned(),
            None => self.shelf.get(key)?,
        };
        let value = match encoded {
            Some(bytes) => Some(Box::new(decode(&bytes).ok_or_else(|| self.shelf.condemn())?) as Box<dyn Stored>),
            None => None,
        };
        Ok(self.cache.insert(key, value))
    }

    /// Whether it caches so much that [`Self::warm`] pays.
    pub fn is_large(&self) -> bool {
        self.cache.size_bytes() >= LARGE_CACHE_BYTES
    }

    /// Makes the next `find` of `prefix` and each of `keys` quicker, and changes nothing.
    pub fn warm<'k>(&self, prefix: &[u8], keys: impl Iterator<Item = &'k [u8]>) {
        self.cache.warm(prefix, keys);
    }

    pub fn key(&self, slot: Slot) -> &Blob {
        &self.cache.entry(slot).key
    }

    pub fn get<T: Stored>(&self, slot: Slot) -> Option<&T> {
        (self.cache.entry(slot).value.as_deref()? as &dyn Any).downcast_ref()
    }

    /// The value, which from now on counts as changed.
    pub fn get_mut<T: Stored>(&mut self, slot: Slot) -> Option<&mut T> {
        (self.change(slot).as_deref_mut()? as &mut dyn Any).downcast_mut()
    }

    /// The value, which is made if there is none. From now on it counts as changed.
    #[inline]
    pub fn get_or_put<T: Stored>(&mut self, slot: Slot, make: impl FnOnce() -> T) -> &mut T {
        if self.cache.entry(slot).value.is_none() {
            self.put(slot, make());
        }
        self.get_mut(slot).expect("a key's first byte fixes its value's type")
    }

    pub fn put<T: Stored>(&mut self, slot: Slot, value: T) {
        self.open_bytes += value.size_bytes();
        *self.change(slot) = Some(Box::new(value));
        self.cache.measure(slot);
    }

    /// Deletes the value, and returns it.
    pub fn take<T: Stored>(&mut self, slot: Slot) -> Option<Box<T>> {
        (self.change(slot).take()? as Box<dyn Any>).downcast().ok()
    }

    /// Promises not to use `slot` again. If its key came and went in this epoch, a trim may then forget that.
    pub fn release(&mut self, slot: Slot) {
        let entry = self.cache.entry_mut(slot);
        entry.is_spent = entry.changed && !entry.existed && entry.value.is_none();
        self.spent += usize::from(entry.is_spent);
    }

    fn forget_spent(&mut self) {
        let Self { cache, open, open_bytes, .. } = self;
        let count = open.len();
        open.retain(|slot| {
            let is_spent = cache.entry(*slot).is_spent;
            is_spent.then(|| cache.remove(*slot)).is_none()
        });
        // It is only an estimate, which must stay above 0 for as long as anything has changed.
        (*open_bytes, self.spent) = ((*open_bytes / count.max(1)).max(1) * open.len(), 0);
    }

    #[inline]
    fn change(&mut self, slot: Slot) -> &mut Option<Box<dyn Stored>> {
        let entry = self.cache.entry_mut(slot);
        entry.is_spent = false;
        if !entry.changed {
            entry.changed = true;
            self.open.push(slot);
            self.open_bytes += entry.size_bytes as usize;
            if entry.listed_for != self.next_write {
                entry.listed_for = self.next_write;
                self.listing.add(entry.key.clone());
            }
        }
        &mut entry.value
    }

    /// The first `limit` keys in `from..to` that have a value, in order.
    ///
    /// Deleted keys cost time until the disk compacts them, so a caller that deletes as it goes must move `from` on.
    pub fn keys(&mut self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<Blob>, StateError> {
        self.listing.sort();
        let (mut from, to) = (Blob::from(from), Blob::from(to));
        let mut found = Vec::new();
        while found.len() < limit && from < to {
            let page = self.shelf.keys(&from, &to, limit)?;
            let until = match page.last() {
                Some(last) if page.len() == limit => Blob::fused(last, &[0]),
                _ => to.clone(),
            };
            self.sift(self.listing.range(&from, &until), false, limit, &mut found);
            self.sift(page.iter(), true, limit, &mut found);
            found.sort();
            found.dedup();
            from = until;
        }
        found.truncate(limit);
        Ok(found)
    }

    /// Adds to `found` the first `limit` of `keys` that have a value, given whether the disk is known to have them.
    fn sift<'k>(
        &self,
        keys: impl Iterator<Item = &'k Blob> + Clone,
        on_disk: bool,
        limit: usize,
        found: &mut Vec<Blob>,
    ) {
        let (warms, mut ahead) = (self.is_large() && limit >= WARM_KEYS, keys.clone().map(|key| &**key));
        let has_value = |(at, key): &(usize, &Blob)| {
            if warms && at % WARM_KEYS == 0 {
                self.cache.warm(&[], ahead.by_ref().take(WARM_KEYS));
            }
            match self.cache.find(key) {
                Some(slot) => self.cache.entry(slot).value.is_some(),
                None => self.encoded(key).map_or(on_disk, |change| change.value().is_some()),
            }
        };
        found.extend(keys.enumerate().filter(has_value).take(limit).map(|(_, key)| key.clone()));
    }

    /// What the layers between the cache and the disk say of `key`, if anything.
    #[inline]
    fn encoded(&self, key: &[u8]) -> Option<&Change> {
        self.sealed.get(key).or_else(|| self.unwritten.get(key))
    }

    /// The state without its open and sealed epochs, to read from. Slots do not carry over in either direction.
    pub fn committed(&mut self) -> Committed<'_> {
        let mut view = Committed { state: self, cache: Cache::default(), sealed: Layer::default() };
        view.swap();
        view
    }

    /// Roughly the memory that its cache and the changes that wait for the disk take.
    pub fn used_bytes(&self) -> usize {
        self.cache.size_bytes() + self.unwritten_bytes()
    }

    fn unwritten_bytes(&self) -> usize {
        self.unwritten.size_bytes() + self.listing.size_bytes()
    }

    /// Roughly the memory that the open epoch pins; 0 if it changed nothing.
    pub fn open_bytes(&self) -> usize {
        self.open_bytes
    }

    /// Whether the open epoch, which cannot be evicted, leaves the cache room.
    pub fn has_room(&self) -> bool {
        self.open_bytes < MIN_OPEN_BYTES.max(self.memory_bytes / 8 * 5)
    }

    /// Encodes the open epoch's changes, in the order of first change. A key that came and went is left out.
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
        for slot in std::mem::take(&mut self.open) {
            let entry = self.cache.entry_mut(slot);
            if entry.is_logged()
                && let Some((key, value)) = changes.next()
            {
                self.sealed.apply(key, Change::of(value, !entry.existed));
            }
            (entry.changed, entry.existed) = (false, entry.value.is_some());
            if entry.existed { self.cache.measure(slot) } else { self.cache.remove(slot) }
        }
        self.open_bytes = 0;
        self.trim();
    }

    /// Forgets the open epoch, and every decoded value with it.
    pub fn discard_open(&mut self) {
        self.cache = Cache::default();
        self.open = Vec::new();
        self.open_bytes = 0;
    }

    /// The sealed epoch is durable, and the changelog now ends at `end`.
    pub fn commit(&mut self, end: Offset) -> Result<(), StateError> {
        self.sealed.sink_into(&mut self.unwritten);
        self.reach(end)
    }

    /// Applies a change read from the changelog. Only for a state with no epoch of its own; `reach` must follow.
    pub fn restore(&mut self, key: &[u8], value: Option<&[u8]>) {
        if let Some(slot) = self.cache.find(key) {
            self.cache.remove(slot);
        }
        let key = Blob::from(key);
        if self.unwritten.apply(key.clone(), Change::of(value.map(Blob::from), false)) {
            self.listing.add(key);
        }
    }

    /// Notes that the committed layers reflect the changelog up to `offset`, and writes them if enough is waiting.
    pub fn reach(&mut self, offset: Offset) -> Result<(), StateError> {
        self.offset = Some(offset);
        if let Some((_, time)) = self.sighted.take_if(|(end, _)| *end <= offset) {
            self.followed_at = self.followed_at.max(time);
        }
        let is_old = self.followed_at.saturating_sub(self.shelf.followed_at()) >= MAX_UNWRITTEN_MS;
        let is_full = self.unwritten_bytes() >= self.write_bytes.min(self.memory_bytes / 3);
        let is_far = self.shelf.offset().is_none_or(|written| written.distance_to(offset) >= MAX_UNWRITTEN_RECORDS);
        if is_full || is_old || is_far { self.write() } else { Ok(()) }
    }

    /// Puts all that is committed on disk.
    pub fn write(&mut self) -> Result<(), StateError> {
        let is_new = (self.offset, self.followed_at) != (self.shelf.offset(), self.shelf.followed_at());
        let Some(offset) = self.offset.filter(|_| is_new) else { return Ok(()) };
        self.shelf.write(self.unwritten.iter(), offset, self.followed_at)?;
        self.unwritten = Layer::default();
        self.next_write = self.next_write.checked_add(1).unwrap_or(1);
        let open = self.open.iter().map(|slot| &self.cache.entry(*slot).key);
        self.listing = self.sealed.iter().map(|(key, _)| key).chain(open).cloned().collect();
        Ok(())
    }

    /// How far along its changelog the committed state is. None before anything was committed or restored.
    pub fn offset(&self) -> Option<Offset> {
        self.offset
    }

    /// Notes that at `time` the changelog had no record from `end` on.
    pub fn sight_end(&mut self, end: Offset, time: Millis) -> Result<(), StateError> {
        // An empty copy has nothing that a tombstone could delete.
        let Some(offset) = self.offset else {
            (self.followed_at, self.sighted) = (time, None);
            return Ok(());
        };
        // One that is always behind must not chase a moving end.
        if self.sighted.is_none_or(|(earlier, _)| end <= earlier) {
            self.sighted = Some((end, time));
        }
        self.reach(offset)
    }

    /// The last time at which the changelog is known to have had nothing that this copy lacks. None if it is empty.
    pub fn followed_at(&self) -> Option<Millis> {
        self.offset.map(|_| self.followed_at)
    }

    /// Whether opening it found, and wiped, a copy of another topic.
    pub fn was_foreign(&self) -> bool {
        self.shelf.was_foreign()
    }

    /// Empties every layer.
    pub fn wipe(&mut self) -> Result<(), StateError> {
        self.discard_open();
        (self.sealed, self.unwritten, self.listing, self.offset) = Default::default();
        self.shelf.wipe()
    }

    /// Sets the memory for the cache and for changes that wait for the disk. The open epoch is the caller's to bound.
    pub fn set_memory_bytes(&mut self, bytes: usize) {
        self.memory_bytes = bytes;
        self.trim();
    }

    /// Has committed changes written once they take `bytes`, if not sooner.
    pub fn set_write_bytes(&mut self, bytes: usize) {
        self.write_bytes = bytes.min(MAX_UNWRITTEN_BYTES);
    }

    /// Evicts down to the memory limit. Slots of unchanged values are void afterwards.
    pub fn trim(&mut self) {
        if self.spent > self.open.len() / 4 {
            self.forget_spent();
        }
        // The open epoch cannot be evicted, and going round it in search of room would cost its size each time.
        let limit_bytes = self.memory_bytes.saturating_sub(self.unwritten_bytes()).max(self.open_bytes / 4 * 5);
        if self.cache.size_bytes() > limit_bytes {
            self.cache.trim(limit_bytes);
        }
    }

    #[cfg(test)]
    pub(super) fn cached_bytes(&self) -> usize {
        self.cache.size_bytes()
    }
}
