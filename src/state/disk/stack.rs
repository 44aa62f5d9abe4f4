//! The runs of one state, oldest first.

use std::io;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::cursor::{Cursor, Overlay};
use super::files::{Files, Number, is_damage};
use super::merge::{self, Merge};
use super::page::KeyHash;
use super::run::{Checkpoint, Run, Span};
use super::writer::Writer;
use crate::state::{Blob, StateId};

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
    /// The newest run of each merge that is under way.
    merging: Vec<Number>,
    /// What a merge could not read.
    damage: Option<String>,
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
        let after = self.sound()?.runs.last().map(|run| run.label.span.last);
        let matter = changes.filter(|(_, value)| value.is_some() || after.is_some());
        let mut sorted: Vec<_> = matter.map(|(key, value)| (start_of(key), key, value)).collect();
        sorted.sort_unstable_by(|a, b| (a.0, a.1).cmp(&(b.0, b.1)));
        let mut writer = Writer::create(&self.files, false)?;
        sorted.into_iter().try_for_each(|(_, key, value)| writer.push(key, value.map(|value| &**value)))?;
        let span = Span { after, last: writer.file };
        let run = writer.finish(self.id.clone(), span, checkpoint)?;
        let mut inner = self.inner.lock();
        inner.runs.push(Arc::new(run));
        self.summarise(&inner);
        Ok(())
    }

    /// The oldest run goes first, and without it the others are nothing.
    pub fn wipe(&self) -> io::Result<()> {
        let mut inner = self.inner.lock();
        inner.runs.first().map_or(Ok(()), |oldest| oldest.remove(&self.files))?;
        let Inner { runs, .. } = std::mem::take(&mut *inner);
        self.summarise(&inner);
        runs.iter().skip(1).try_for_each(|run| run.remove(&self.files))
    }

    pub(super) fn plan_merge(self: &Arc<Self>) -> Option<Merge> {
        let mut inner = self.inner.lock();
        let free = inner.runs.iter().rposition(|run| inner.merging.contains(&run.file)).map_or(0, |at| at + 1);
        let runs = merge::choose(&inner.runs[free..])?.to_vec();
        inner.merging.push(runs.last()?.file);
        Some(Merge { stack: self.clone(), runs })
    }

    /// Puts `merged` in the place of `runs`, unless they were wiped meanwhile.
    pub(super) fn end_merge(&self, runs: &[Arc<Run>], merged: io::Result<Run>) -> io::Result<()> {
        let mut inner = self.inner.lock();
        inner.merging.retain(|newest| runs.iter().all(|run| run.file != *newest));
        let Some(at) = inner.runs.iter().position(|run| run.file == runs[0].file) else {
            return merged.map_or(Ok(()), |merged| merged.remove(&self.files));
        };
        let merged = merged.inspect_err(|error| inner.damage = is_damage(error).then(|| error.to_string()))?;
        inner.runs.splice(at..at + runs.len(), [Arc::new(merged)]);
        self.summarise(&inner);
        drop(inner);
        runs.iter().try_for_each(|run| run.remove(&self.files))
    }

    fn sound(&self) -> io::Result<MutexGuard<'_, Inner>> {
        let inner = self.inner.lock();
        inner.damage.clone().map_or(Ok(inner), |cause| Err(io::Error::new(io::ErrorKind::InvalidData, cause)))
    }

    fn summarise(&self, Inner { runs, .. }: &Inner) {
        *self.summary.lock() =
            (runs.last().map(|run| run.label.checkpoint), runs.iter().map(|run| run.size_bytes).sum());
    }
}

/// Sorts as the start of `key` does, and saves a sort from following most pointers.
fn start_of(key: &[u8]) -> u128 {
    let (mut start, len) = ([0; 16], key.len().min(16));
    start[..len].copy_from_slice(&key[..len]);
    u128::from_be_bytes(start)
}
