//! The runs of one state, oldest first.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::cursor::{Cursor, Overlay};
use super::files::{Files, Number, is_damage};
use super::merge::{self, Merge};
use super::page::KeyHash;
use super::run::{Checkpoint, Run, Span};
use super::writer::Writer;
use crate::state::{Blob, StateId};

/// A merge that found the disk full would fill it again, and others' writes could fail meanwhile.
const PAUSE_OF_LARGE_MERGES: Duration = Duration::from_secs(300);
const PAUSE_OF_SMALL_MERGES: Duration = Duration::from_secs(2);

pub struct Stack {
    pub id: StateId,
    pub(super) files: Arc<Files>,
    /// Held throughout a read, so that no file is deleted under one.
    inner: Mutex<Inner>,
    /// Apart from the runs, so that asking never waits for the disk.
    summary: Mutex<(Option<Checkpoint>, u64)>,
}

#[derive(Default)]
struct Inner {
    runs: Vec<Arc<Run>>,
    /// The runs of the merges that are under way.
    merging: Vec<Number>,
    /// When a merge last failed, and its size. Those of half that size or more pause.
    failure: Option<(Instant, u64)>,
    /// What a merge could not read.
    damage: Option<String>,
}

/// The runs of a state that is no more. They are nothing without the oldest, which goes first.
#[must_use]
pub struct Remains(Arc<Files>, Vec<Arc<Run>>);

impl Remains {
    pub fn delete(self) -> io::Result<()> {
        self.1.iter().try_for_each(|run| run.remove(&self.0))
    }
}

impl Inner {
    fn choose_merge(&self, mut sizes: Range<u64>) -> Option<&[Arc<Run>]> {
        sizes.end = sizes.end.min(match self.failure.map(|(at, bytes)| (at.elapsed(), bytes / 2)) {
            Some((age, half)) if age < PAUSE_OF_SMALL_MERGES => half,
            Some((age, half)) if age < PAUSE_OF_LARGE_MERGES => half.max(merge::LARGE_MERGE_BYTES),
            _ => u64::MAX,
        });
        self.runs.split(|run| self.merging.contains(&run.file)).find_map(|free| merge::choose(free, &sizes))
    }

    fn last_write(&self) -> Option<Number> {
        self.runs.last().map(|run| run.label.span.last)
    }
}

impl Stack {
    pub fn empty(files: &Arc<Files>, id: StateId) -> Self {
        Self { id, files: files.clone(), inner: Mutex::default(), summary: Mutex::default() }
    }

    /// Keeps those of `found` that follow one another from the state's beginning, and deletes the rest.
    pub(super) fn recover(files: &Arc<Files>, id: StateId, mut found: Vec<Run>) -> io::Result<Self> {
        // A merge that was complete goes before what it was made from, and a new beginning before an old one.
        found.sort_by_key(|run| run.label.span.last);
        let (stack, mut inner, mut after) = (Self::empty(files, id), Inner::default(), None);
        while let Some(at) = found.iter().rposition(|run| run.label.span.after == after) {
            after = Some(found[at].label.span.last);
            inner.runs.push(Arc::new(found.remove(at)));
        }
        found.iter().try_for_each(|run| run.remove(files))?;
        stack.summarise(&inner);
        *stack.inner.lock() = inner;
        Ok(stack)
    }

    /// None if it is empty.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        self.summary.lock().0
    }

    pub fn size_bytes(&self) -> u64 {
        self.summary.lock().1
    }

    pub fn get(&self, key: &[u8]) -> io::Result<Option<Blob>> {
        let (inner, hash) = (self.sound()?, KeyHash::of(key));
        let mut answers = inner.runs.iter().rev().filter_map(|run| run.get(&self.files, key, hash).transpose());
        answers.next().unwrap_or(Ok(None))
    }

    /// The first `limit` keys in `from..to`.
    pub fn keys(&self, from: &[u8], to: &[u8], limit: usize) -> io::Result<Vec<Blob>> {
        let inner = self.sound()?;
        let runs = inner.runs.iter().filter(|run| *run.label.contents.first_key < *to);
        let (mut all, mut keys) = (Overlay::of(runs.map(|run| Cursor::seek(&self.files, run, from)))?, Vec::new());
        while let Some(entry) = all.peek().filter(|entry| keys.len() < limit && entry.key() < to) {
            keys.extend(entry.value().map(|_| Blob::from(entry.key())));
            all.advance()?;
        }
        Ok(keys)
    }

    /// Applies `changes`, which have each key once, all or none. They survive the process.
    pub fn write<'a>(
        &self,
        changes: impl Iterator<Item = (&'a Blob, Option<&'a Blob>)>,
        checkpoint: Checkpoint,
    ) -> io::Result<()> {
        let after = self.sound()?.last_write();
        let matter = changes.filter(|(_, value)| value.is_some() || after.is_some());
        let mut sorted: Vec<_> = matter.map(|(key, value)| (start_of(key), key, value)).collect();
        sorted.sort_unstable_by(|a, b| (a.0, a.1).cmp(&(b.0, b.1)));
        let mut writer = Writer::create(&self.files, false)?;
        sorted.into_iter().try_for_each(|(_, key, value)| writer.push(key, value.map(|value| &**value)))?;
        let span = Span { after, last: writer.file };
        let run = writer.finish(self.id.clone(), span, checkpoint)?;
        let mut inner = self.inner.lock();
        if inner.last_write() != after {
            return run.remove(&self.files).and(Err(io::Error::other("it was deleted meanwhile")));
        }
        inner.runs.push(Arc::new(run));
        self.summarise(&inner);
        Ok(())
    }

    /// If the oldest run cannot be deleted, nothing has changed.
    pub fn wipe(&self) -> io::Result<()> {
        let inner = self.inner.lock();
        inner.runs.first().map_or(Ok(()), |oldest| oldest.remove(&self.files))?;
        self.clear(inner).delete()
    }

    /// Empties it without touching the disk, unless somebody is reading it.
    pub fn try_clear(&self) -> Option<Remains> {
        self.inner.try_lock().map(|inner| self.clear(inner))
    }

    fn clear(&self, mut inner: MutexGuard<'_, Inner>) -> Remains {
        let Inner { runs, .. } = std::mem::take(&mut *inner);
        self.summarise(&inner);
        Remains(self.files.clone(), runs)
    }

    pub(super) fn run_count(&self) -> usize {
        self.inner.lock().runs.len()
    }

    pub(super) fn has_merge_due(&self, sizes: Range<u64>) -> bool {
        self.inner.lock().choose_merge(sizes).is_some()
    }

    pub(super) fn plan_merge(self: &Arc<Self>, sizes: Range<u64>) -> Option<Merge> {
        let mut inner = self.inner.lock();
        let runs = inner.choose_merge(sizes)?.to_vec();
        inner.merging.extend(runs.iter().map(|run| run.file));
        Some(Merge { stack: self.clone(), runs })
    }

    /// Puts `merged` in the place of `runs`, unless they were wiped meanwhile.
    pub(super) fn end_merge(&self, runs: &[Arc<Run>], merged: io::Result<Run>) -> io::Result<()> {
        let mut inner = self.inner.lock();
        inner.merging.retain(|file| runs.iter().all(|run| run.file != *file));
        let unwanted = match (inner.runs.iter().position(|run| run.file == runs[0].file), merged) {
            (None, merged) => merged.ok(),
            (Some(_), Err(error)) => {
                inner.failure = Some((Instant::now(), merge::size_of_all(runs)));
                inner.damage = inner.damage.take().or(is_damage(&error).then(|| error.to_string()));
                return Err(error);
            }
            (Some(at), Ok(merged)) => {
                inner.runs.splice(at..at + runs.len(), [Arc::new(merged)]);
                self.summarise(&inner);
                None
            }
        };
        drop(inner);
        runs.iter().map(Arc::as_ref).chain(&unwanted).try_for_each(|run| run.remove(&self.files))
    }

    fn sound(&self) -> io::Result<MutexGuard<'_, Inner>> {
        let inner = self.inner.lock();
        inner.damage.clone().map_or(Ok(inner), |cause| Err(io::Error::new(io::ErrorKind::InvalidData, cause)))
    }

    fn summarise(&self, Inner { runs, .. }: &Inner) {
        *self.summary.lock() = (runs.last().map(|run| run.label.checkpoint), merge::size_of_all(runs));
    }
}

/// Sorts as the start of `key` does, and saves a sort from following most pointers.
fn start_of(key: &[u8]) -> u128 {
    let (mut start, len) = ([0; 16], key.len().min(16));
    start[..len].copy_from_slice(&key[..len]);
    u128::from_be_bytes(start)
}
