//! Size-tiered compaction: keeps a state's SSTables few, and frees the entries that were overwritten or deleted.
//!
//! SSTables of similar size are merged, so an entry is rewritten once each time its SSTable grows about fourfold.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::cursor::{Cursor, MergingCursor};
use super::sstable::{SsTable, WriteRange};
use super::tree::LsmTree;
use super::writer::SsTableWriter;

const MIN_SSTABLES: usize = 4;
const MAX_SSTABLES: usize = 64;
/// Smaller SSTables all count as this large.
const SMALL_SSTABLE_BYTES: u64 = 128 << 10;
/// A merge of this size or more is synced before its inputs are deleted, which bounds what a power loss can destroy.
pub const LARGE_MERGE_BYTES: u64 = 32 << 20;

/// A merge that has been chosen, and is ready to run.
pub struct Merge {
    pub tree: Arc<LsmTree>,
    /// The inputs: adjacent SSTables, oldest first.
    pub sstables: Vec<Arc<SsTable>>,
}

/// The SSTables to merge next: the oldest one that the newer ones together have outgrown, and those newer ones. The
/// total size must be within `sizes`.
pub fn choose<'a>(sstables: &'a [Arc<SsTable>], sizes: &Range<u64>) -> Option<&'a [Arc<SsTable>]> {
    let size = |sstable: &Arc<SsTable>| sstable.size_bytes.max(SMALL_SSTABLE_BYTES);
    let entries = |sstable: &Arc<SsTable>| sstable.footer.contents.entries;
    let (mut newer_bytes, mut newer_entries, mut chosen) = (0, 0, None);
    for (at, sstable) in sstables.iter().enumerate().rev() {
        // Only a merge that includes the tree's oldest SSTable can drop tombstones, so that merge is due sooner.
        // Tombstones take few bytes, so the number of entries counts too.
        let is_outgrown = match sstable.footer.writes.after {
            Some(_) => newer_bytes >= size(sstable) * (MIN_SSTABLES as u64 - 1),
            None => {
                newer_bytes >= size(sstable) || (newer_entries >= entries(sstable) && newer_bytes >= size(sstable) / 16)
            }
        };
        let merged = &sstables[at..sstables.len().min(at + MAX_SSTABLES)];
        if is_outgrown && merged.len() >= MIN_SSTABLES && sizes.contains(&size_of_all(merged)) {
            chosen = Some(merged);
        }
        (newer_bytes, newer_entries) = (newer_bytes + size(sstable), newer_entries + entries(sstable));
    }
    chosen
}

pub fn size_of_all(sstables: &[Arc<SsTable>]) -> u64 {
    sstables.iter().map(|sstable| sstable.size_bytes).sum()
}

impl Merge {
    /// Does the merge. If it fails, the inputs stay in place and nothing is lost.
    pub fn run(self) {
        if let Err(error) = self.tree.end_merge(&self.sstables, self.write())
            && !self.tree.files.is_closed()
        {
            let (topology, step, partition) = &self.tree.id;
            tracing::warn!(target: "anabranch::state::disk::merge",
                "cannot merge the state files of step `{step}` of `{topology}`, partition {partition}: {error}"
            );
        }
    }

    fn write(&self) -> io::Result<SsTable> {
        let (files, first, last) =
            (&*self.tree.files, &self.sstables[0].footer, &self.sstables[self.sstables.len() - 1].footer);
        let mut all = MergingCursor::of(self.sstables.iter().map(|sstable| Cursor::start(files, sstable)))?;
        let mut writer = SsTableWriter::create(files, size_of_all(&self.sstables) >= LARGE_MERGE_BYTES)?;
        while let Some(entry) = all.peek() {
            // A tombstone is needed for as long as an older SSTable may have the key.
            if entry.value().is_some() || first.writes.after.is_some() {
                writer.push(entry.key(), entry.value())?;
            }
            all.advance()?;
        }
        writer.finish(
            self.tree.id.clone(),
            WriteRange { after: first.writes.after, last: last.writes.last },
            last.checkpoint,
        )
    }
}
