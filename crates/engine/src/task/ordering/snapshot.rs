//! How far a topology has come in the partitions that feed a step, as the log shows it at one moment.

use std::sync::Arc;

use anabranch_types::{Name, Offset, OrderKey, Partition, Progress};

/// A partition that a task needs to know about, though another task may read it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WatchedPartition {
    pub partition: Partition,
    /// The [`OrderKey::topic`] of a source's topic. A repartition topic has none.
    pub rank: Option<u32>,
}

/// The committed progress and the end offset of each watched partition. The caller must read them in this order:
///
/// 1. The committed progress.
/// 2. The high watermarks of repartition topics. Being read later, they cover all that was sent with that progress.
/// 3. The last stable offsets of sources. If a source was read to this end, it has sent all that it had when any record
///    below those high watermarks was written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogSnapshot {
    pub progress: Vec<Option<Progress>>,
    pub ends: Ends,
}

pub type Ends = Arc<[Offset]>;

impl LogSnapshot {
    /// Whether the partition at `at` has been read, and committed, as far as it went at the time of `ends`.
    pub(super) fn has_reached(&self, at: usize, ends: &[Offset]) -> bool {
        self.progress[at].as_ref().map_or(Offset(0), |progress| progress.next) >= ends[at]
    }

    /// No record that is yet to be read from the source partition at `at` has a lower key.
    pub(super) fn next_key(&self, at: usize, watched: &[WatchedPartition]) -> OrderKey {
        let WatchedPartition { partition, rank } = &watched[at];
        let key = |progress| next_key(progress, rank.unwrap_or_default(), partition);
        self.progress[at].as_ref().map_or(OrderKey::FIRST, key)
    }

    /// Of `sources`, the one with unread records that is furthest behind, and its next key.
    pub(super) fn slowest(&self, sources: &[usize], watched: &[WatchedPartition]) -> Option<(OrderKey, usize)> {
        let unread = sources.iter().filter(|at| !self.has_reached(**at, &self.ends));
        unread.map(|at| (self.next_key(*at, watched), *at)).min()
    }

    /// The lowest key that the readers of `partitions` still hold back from any of the repartition topics `toward`.
    pub(super) fn held(&self, partitions: &[usize], toward: &[Name]) -> OrderKey {
        let held = partitions.iter().filter_map(|at| self.progress[*at].as_ref()).flat_map(|progress| &progress.held);
        held.filter(|(id, _)| toward.contains(id)).map(|(_, key)| *key).min().unwrap_or(OrderKey::LAST)
    }
}

/// The lowest key that the next record of a source partition can have.
pub(super) fn next_key(progress: &Progress, topic: u32, partition: &Partition) -> OrderKey {
    let watermark = progress.watermark.unwrap_or(OrderKey::FIRST.watermark);
    OrderKey { watermark, topic, partition: partition.index, offset: progress.next }
}
