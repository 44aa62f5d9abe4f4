//! Remembers where recent reads ended.
//!
//! The read that continues from there uses this to detect log truncation after a leader change, and to allow for
//! compression when it sizes its request.

use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use anabranch_types::{Offset, Partition, TopicId};

/// How many readers of one partition are followed at different offsets.
const MAX_READERS: usize = 8;
/// A partition that nobody has asked for in this long is forgotten.
const MAX_IDLE: Duration = Duration::from_secs(600);

/// The end of a read.
#[derive(Clone, Copy)]
pub struct ReadEnd {
    pub topic_id: TopicId,
    pub next: Offset,
    /// The leader epoch in which the last batch was written. A later leader uses it to check that its log has not
    /// diverged.
    pub batch_epoch: i32,
    /// The epoch of the leader that was asked.
    pub leader_epoch: i32,
    /// How many times larger decompression made the records.
    pub expansion: usize,
}

/// For each partition, when it was last read and where its latest reads ended.
#[derive(Default)]
pub struct ReadHistory(Mutex<HashMap<Partition, (Instant, Vec<ReadEnd>)>>);

impl ReadHistory {
    pub fn ending_at(&self, partition: &Partition, from: Offset) -> Option<ReadEnd> {
        let mut history = self.0.lock();
        let (used, read_ends) = history.get_mut(partition)?;
        *used = Instant::now();
        read_ends.iter().find(|read_end| read_end.next == from).copied()
    }

    pub fn extend(&self, partition: &Partition, from: Offset, read_end: ReadEnd) {
        let now = Instant::now();
        let mut history = self.0.lock();
        // Forget idle partitions only when the map would have to grow, so that the sweep is rare.
        if history.len() == history.capacity() && !history.contains_key(partition) {
            history.retain(|_, (used, _)| now - *used < MAX_IDLE);
        }
        let (used, read_ends) = history.entry(partition.clone()).or_insert((now, Vec::new()));
        *used = now;
        read_ends.retain(|known| known.next != from && known.next != read_end.next);
        read_ends.truncate(MAX_READERS - 1);
        read_ends.insert(0, read_end);
    }
}
