//! Tracks the changelog offset of the committed layers, and decides when they are written to disk.

use super::State;
use crate::state::layer::{Change, Layer};
use crate::state::{Blob, StateError};
use anabranch_types::{Millis, Offset};

/// Committed changes wait for the disk until they take this much, or a third of the state's memory.
pub(super) const MAX_UNWRITTEN_BYTES: usize = 16 << 20;
/// Or until they stand for this many changelog records, which a restart after a crash has to read.
const MAX_UNWRITTEN_RECORDS: u64 = 500_000;
/// The disk's copy is updated at least this often. Otherwise, after a crash, the copy of a state that rarely changes
/// would look too old to resume from.
const MAX_UNWRITTEN_MS: Millis = 600_000;

impl State {
    /// The sealed epoch is durable, and the changelog now ends at `end`.
    pub fn commit(&mut self, end: Offset) -> Result<(), StateError> {
        self.sealed.drain_into(&mut self.unwritten);
        self.advance_to(end)
    }

    /// Applies a change read from the changelog. The state must have no uncommitted changes, and the caller must call
    /// [`Self::advance_to`] afterwards.
    pub fn restore(&mut self, key: &[u8], value: Option<&[u8]>) {
        if let Some(slot) = self.cache.find(key) {
            self.cache.remove(slot);
        }
        let key = Blob::from(key);
        if self.unwritten.apply(key.clone(), Change::of(value.map(Blob::from), false)) {
            self.dirty_keys.add(key);
        }
    }

    /// Notes that the committed layers reflect the changelog up to `offset`, and writes them if enough is waiting.
    pub fn advance_to(&mut self, offset: Offset) -> Result<(), StateError> {
        self.offset = Some(offset);
        if let Some((_, time)) = self.observed_end.take_if(|(end, _)| *end <= offset) {
            self.caught_up_at = self.caught_up_at.max(time);
        }
        let is_old = self.caught_up_at.saturating_sub(self.persistent.caught_up_at()) >= MAX_UNWRITTEN_MS;
        let is_full = self.unwritten_bytes() >= self.write_bytes.min(self.memory_bytes / 3);
        let is_far =
            self.persistent.offset().is_none_or(|written| written.distance_to(offset) >= MAX_UNWRITTEN_RECORDS);
        if is_full || is_old || is_far { self.write() } else { Ok(()) }
    }

    /// Puts all that is committed on disk.
    pub fn write(&mut self) -> Result<(), StateError> {
        let is_new = (self.offset, self.caught_up_at) != (self.persistent.offset(), self.persistent.caught_up_at());
        let Some(offset) = self.offset.filter(|_| is_new) else { return Ok(()) };
        self.persistent.write(self.unwritten.iter(), offset, self.caught_up_at)?;
        self.unwritten = Layer::default();
        self.rebuild_dirty_keys();
        Ok(())
    }

    /// How far along its changelog the committed state is. None before anything was committed or restored.
    pub fn offset(&self) -> Option<Offset> {
        self.offset
    }

    /// Notes that the changelog ended at `end` at `time`.
    pub fn observe_end(&mut self, end: Offset, time: Millis) -> Result<(), StateError> {
        // An empty copy has nothing that a tombstone could delete.
        let Some(offset) = self.offset else {
            (self.caught_up_at, self.observed_end) = (time, None);
            return Ok(());
        };
        // Keep the earlier observation. A copy that always lags a little would never reach an end that kept moving.
        if self.observed_end.is_none_or(|(earlier, _)| end <= earlier) {
            self.observed_end = Some((end, time));
        }
        self.advance_to(offset)
    }

    /// The last time at which this copy is known to have been caught up with its changelog. None if it is empty.
    pub fn caught_up_at(&self) -> Option<Millis> {
        self.offset.map(|_| self.caught_up_at)
    }

    /// Whether opening the state found, and wiped, a copy that was built from another changelog topic.
    pub fn was_from_other_changelog(&self) -> bool {
        self.persistent.was_from_other_changelog()
    }

    /// Empties every layer.
    pub fn wipe(&mut self) -> Result<(), StateError> {
        self.discard_open();
        (self.sealed, self.unwritten, self.dirty_keys, self.offset) = Default::default();
        self.persistent.wipe()
    }

    /// Has committed changes written once they take `bytes`, if not sooner.
    pub fn set_write_bytes(&mut self, bytes: usize) {
        self.write_bytes = bytes.min(MAX_UNWRITTEN_BYTES);
    }
}
