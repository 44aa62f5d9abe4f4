//! Keeps a state's runs few, and frees what was overwritten or deleted.
//!
//! Runs of like size are merged, so an entry is rewritten once each time that the data above it grows fourfold.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::cursor::{Cursor, Overlay};
use super::run::{Run, Span};
use super::stack::Stack;
use super::writer::Writer;

const MIN_RUNS: usize = 4;
const MAX_RUNS: usize = 64;
/// Smaller runs all count as this large.
const SMALL_RUN_BYTES: u64 = if cfg!(test) { 256 } else { 128 << 10 };
/// A merge of this much is synced before what it replaces is deleted, which bounds what a power loss takes.
pub const LARGE_MERGE_BYTES: u64 = if cfg!(test) { 32 << 10 } else { 32 << 20 };

pub struct Merge {
    pub stack: Arc<Stack>,
    /// Neighbours, oldest first.
    pub runs: Vec<Arc<Run>>,
}

/// The runs to merge next: from the oldest one that the newer ones have outgrown, if their size is among `sizes`.
pub fn choose<'a>(runs: &'a [Arc<Run>], sizes: &Range<u64>) -> Option<&'a [Arc<Run>]> {
    let size = |run: &Arc<Run>| run.size_bytes.max(SMALL_RUN_BYTES);
    let entries = |run: &Arc<Run>| run.label.contents.entries;
    let (mut newer_bytes, mut newer_entries, mut chosen) = (0, 0, None);
    for (at, run) in runs.iter().enumerate().rev() {
        // Space is freed only by a merge with the first run, so that comes sooner. A delete is small, so count too.
        let is_outgrown = match run.label.span.after {
            Some(_) => newer_bytes >= size(run) * (MIN_RUNS as u64 - 1),
            None => newer_bytes >= size(run) || (newer_entries >= entries(run) && newer_bytes >= size(run) / 16),
        };
        let merged = &runs[at..runs.len().min(at + MAX_RUNS)];
        if is_outgrown && merged.len() >= MIN_RUNS && sizes.contains(&size_of_all(merged)) {
            chosen = Some(merged);
        }
        (newer_bytes, newer_entries) = (newer_bytes + size(run), newer_entries + entries(run));
    }
    chosen
}

pub fn size_of_all(runs: &[Arc<Run>]) -> u64 {
    runs.iter().map(|run| run.size_bytes).sum()
}

impl Merge {
    /// One that fails loses nothing.
    pub fn run(self) {
        if let Err(error) = self.stack.end_merge(&self.runs, self.write())
            && !self.stack.files.is_closed()
        {
            let (topology, step, partition) = &self.stack.id;
            tracing::warn!(target: "anabranch::state::disk::merge",
                "cannot merge the state files of step `{step}` of `{topology}`, partition {partition}: {error}"
            );
        }
    }

    fn write(&self) -> io::Result<Run> {
        let (files, first, last) = (&*self.stack.files, &self.runs[0].label, &self.runs[self.runs.len() - 1].label);
        let mut all = Overlay::of(self.runs.iter().map(|run| Cursor::start(files, run)))?;
        let mut writer = Writer::create(files, size_of_all(&self.runs) >= LARGE_MERGE_BYTES)?;
        while let Some(entry) = all.peek() {
            // A delete is needed for as long as an older run may have the key.
            if entry.value().is_some() || first.span.after.is_some() {
                writer.push(entry.key(), entry.value())?;
            }
            all.advance()?;
        }
        writer.finish(self.stack.id.clone(), Span { after: first.span.after, last: last.span.last }, last.checkpoint)
    }
}
