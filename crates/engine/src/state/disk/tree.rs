//! The LSM tree of one state: its SSTables, oldest first, and their recovery after a crash.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::cursor::{Cursor, MergingCursor};
use super::files::{FileNumber, Files, is_damage};
use super::merge::{self, Merge};
use super::page::KeyHash;
use super::sstable::{Checkpoint, SsTable, WriteRange};
use super::writer::SsTableWriter;
use crate::state::{Blob, StateId};

/// How long merges pause after one has failed. A merge that found the disk full would fill it again, and other writes
/// could fail meanwhile.
const PAUSE_OF_LARGE_MERGES: Duration = Duration::from_secs(300);
const PAUSE_OF_SMALL_MERGES: Duration = Duration::from_secs(2);

/// The SSTables of one state. It is shared by the state's owner, who reads and writes, and the merge threads.
pub struct LsmTree {
    pub id: StateId,
    pub(super) files: Arc<Files>,
    /// Held throughout a read, so that no file is deleted under one.
    inner: Mutex<TreeState>,
    /// The checkpoint and the size in bytes. They have their own lock, so that reading them never waits for the disk.
    summary: Mutex<(Option<Checkpoint>, u64)>,
}

#[derive(Default)]
struct TreeState {
    sstables: Vec<Arc<SsTable>>,
    /// The files that are the inputs of merges under way.
    merging: Vec<FileNumber>,
    /// When a merge last failed, and its size. Merges of half that size or more pause.
    failure: Option<(Instant, u64)>,
    /// Damage that a merge found. The next read or write reports it.
    damage: Option<String>,
}

/// The SSTables of a cleared tree. The oldest is deleted first: without it, recovery discards the others.
#[must_use]
pub struct ObsoleteFiles(Arc<Files>, Vec<Arc<SsTable>>);

impl ObsoleteFiles {
    pub fn delete(self) -> io::Result<()> {
        self.1.iter().try_for_each(|sstable| sstable.remove(&self.0))
    }
}

impl TreeState {
    fn choose_merge(&self, mut sizes: Range<u64>) -> Option<&[Arc<SsTable>]> {
        sizes.end = sizes.end.min(match self.failure.map(|(at, bytes)| (at.elapsed(), bytes / 2)) {
            Some((age, half)) if age < PAUSE_OF_SMALL_MERGES => half,
            Some((age, half)) if age < PAUSE_OF_LARGE_MERGES => half.max(merge::LARGE_MERGE_BYTES),
            _ => u64::MAX,
        });
        self.sstables.split(|sstable| self.merging.contains(&sstable.file)).find_map(|free| merge::choose(free, &sizes))
    }

    fn last_write(&self) -> Option<FileNumber> {
        self.sstables.last().map(|sstable| sstable.footer.writes.last)
    }
}

impl LsmTree {
    pub fn empty(files: &Arc<Files>, id: StateId) -> Self {
        Self { id, files: files.clone(), inner: Mutex::default(), summary: Mutex::default() }
    }

    /// Keeps the SSTables in `found` that form an unbroken chain from the state's first write, and deletes the rest.
    pub(super) fn recover(files: &Arc<Files>, id: StateId, mut found: Vec<SsTable>) -> io::Result<Self> {
        // Where several SSTables could come next, take the one that reaches furthest. That prefers a finished merge to
        // its inputs, and a tree that was begun after a wipe to the one before.
        found.sort_by_key(|sstable| sstable.footer.writes.last);
        let (tree, mut inner, mut after) = (Self::empty(files, id), TreeState::default(), None);
        while let Some(at) = found.iter().rposition(|sstable| sstable.footer.writes.after == after) {
            after = Some(found[at].footer.writes.last);
            inner.sstables.push(Arc::new(found.remove(at)));
        }
        found.iter().try_for_each(|sstable| sstable.remove(files))?;
        tree.summarise(&inner);
        *tree.inner.lock() = inner;
        Ok(tree)
    }

    /// None if the tree is empty.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        self.summary.lock().0
    }

    pub fn size_bytes(&self) -> u64 {
        self.summary.lock().1
    }

    pub fn get(&self, key: &[u8]) -> io::Result<Option<Blob>> {
        let (inner, hash) = (self.lock_undamaged()?, KeyHash::of(key));
        let mut answers =
            inner.sstables.iter().rev().filter_map(|sstable| sstable.get(&self.files, key, hash).transpose());
        answers.next().unwrap_or(Ok(None))
    }

    /// The first `limit` keys in `from..to`.
    pub fn keys(&self, from: &[u8], to: &[u8], limit: usize) -> io::Result<Vec<Blob>> {
        let inner = self.lock_undamaged()?;
        let sstables = inner.sstables.iter().filter(|sstable| *sstable.footer.contents.first_key < *to);
        let (mut all, mut keys) =
            (MergingCursor::of(sstables.map(|sstable| Cursor::seek(&self.files, sstable, from)))?, Vec::new());
        while let Some(entry) = all.peek().filter(|entry| keys.len() < limit && entry.key() < to) {
            keys.extend(entry.value().map(|_| Blob::from(entry.key())));
            all.advance()?;
        }
        Ok(keys)
    }

    /// Writes `changes`, in which no key may repeat, as one new SSTable. The write is atomic, and survives a crash of
    /// the process but not a power loss.
    pub fn write<'a>(
        &self,
        changes: impl Iterator<Item = (&'a Blob, Option<&'a Blob>)>,
        checkpoint: Checkpoint,
    ) -> io::Result<()> {
        let after = self.lock_undamaged()?.last_write();
        // The first SSTable of a tree needs no tombstones, because there is nothing older for them to hide.
        let needed = changes.filter(|(_, value)| value.is_some() || after.is_some());
        let mut sorted: Vec<_> = needed.map(|(key, value)| (sort_prefix(key), key, value)).collect();
        sorted.sort_unstable_by(|a, b| (a.0, a.1).cmp(&(b.0, b.1)));
        let mut writer = SsTableWriter::create(&self.files, false)?;
        sorted.into_iter().try_for_each(|(_, key, value)| writer.push(key, value.map(|value| &**value)))?;
        let writes = WriteRange { after, last: writer.file };
        let sstable = writer.finish(self.id.clone(), writes, checkpoint)?;
        let mut inner = self.inner.lock();
        // The lock was not held while the file was written, so the tree may have been cleared meanwhile.
        if inner.last_write() != after {
            return sstable.remove(&self.files).and(Err(io::Error::other("it was deleted meanwhile")));
        }
        inner.sstables.push(Arc::new(sstable));
        self.summarise(&inner);
        Ok(())
    }

    /// Deletes every SSTable. If the oldest cannot be deleted, nothing has changed.
    pub fn wipe(&self) -> io::Result<()> {
        let inner = self.inner.lock();
        inner.sstables.first().map_or(Ok(()), |oldest| oldest.remove(&self.files))?;
        self.clear(inner).delete()
    }

    /// Empties the tree without touching the disk. Returns `None` if somebody holds the tree's lock.
    pub fn try_clear(&self) -> Option<ObsoleteFiles> {
        self.inner.try_lock().map(|inner| self.clear(inner))
    }

    fn clear(&self, mut inner: MutexGuard<'_, TreeState>) -> ObsoleteFiles {
        let TreeState { sstables, .. } = std::mem::take(&mut *inner);
        self.summarise(&inner);
        ObsoleteFiles(self.files.clone(), sstables)
    }

    pub(super) fn sstable_count(&self) -> usize {
        self.inner.lock().sstables.len()
    }

    pub(super) fn has_merge_due(&self, sizes: Range<u64>) -> bool {
        self.inner.lock().choose_merge(sizes).is_some()
    }

    pub(super) fn plan_merge(self: &Arc<Self>, sizes: Range<u64>) -> Option<Merge> {
        let mut inner = self.inner.lock();
        let sstables = inner.choose_merge(sizes)?.to_vec();
        inner.merging.extend(sstables.iter().map(|sstable| sstable.file));
        Some(Merge { tree: self.clone(), sstables })
    }

    /// Replaces `sstables` by `merged` and deletes their files. If the tree was wiped meanwhile, `merged` is deleted
    /// too.
    pub(super) fn end_merge(&self, sstables: &[Arc<SsTable>], merged: io::Result<SsTable>) -> io::Result<()> {
        let mut inner = self.inner.lock();
        inner.merging.retain(|file| sstables.iter().all(|sstable| sstable.file != *file));
        let unwanted = match (inner.sstables.iter().position(|sstable| sstable.file == sstables[0].file), merged) {
            (None, merged) => merged.ok(),
            (Some(_), Err(error)) => {
                inner.failure = Some((Instant::now(), merge::size_of_all(sstables)));
                inner.damage = inner.damage.take().or(is_damage(&error).then(|| error.to_string()));
                return Err(error);
            }
            (Some(at), Ok(merged)) => {
                inner.sstables.splice(at..at + sstables.len(), [Arc::new(merged)]);
                self.summarise(&inner);
                None
            }
        };
        drop(inner);
        sstables.iter().map(Arc::as_ref).chain(&unwanted).try_for_each(|sstable| sstable.remove(&self.files))
    }

    fn lock_undamaged(&self) -> io::Result<MutexGuard<'_, TreeState>> {
        let inner = self.inner.lock();
        inner.damage.clone().map_or(Ok(inner), |cause| Err(io::Error::new(io::ErrorKind::InvalidData, cause)))
    }

    fn summarise(&self, TreeState { sstables, .. }: &TreeState) {
        *self.summary.lock() = (sstables.last().map(|sstable| sstable.footer.checkpoint), merge::size_of_all(sstables));
    }
}

/// The first 16 bytes of `key`, as a number that sorts the same way. It spares a sort from following most pointers.
fn sort_prefix(key: &[u8]) -> u128 {
    let (mut start, len) = ([0; 16], key.len().min(16));
    start[..len].copy_from_slice(&key[..len]);
    u128::from_be_bytes(start)
}
