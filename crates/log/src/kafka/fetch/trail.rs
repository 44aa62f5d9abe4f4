//! What the last read of a partition learned, for the read that goes on from it.

use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use anabranch_types::{Offset, Partition, TopicId};

/// How many readers of one partition are followed at different offsets.
const READERS: usize = 8;
/// A partition that nobody has asked for in this long is forgotten.
const LIFE: Duration = Duration::from_secs(600);

/// The end of a read.
#[derive(Clone, Copy)]
pub struct Step {
    pub topic_id: TopicId,
    pub next: Offset,
    /// The leader epoch in which the last batch was written. A later leader can tell by it whether its log is the same.
    pub batch_epoch: i32,
    /// The epoch of the leader that was asked.
    pub leader_epoch: i32,
    /// How many times larger decompression made the records.
    pub expansion: usize,
}

#[derive(Default)]
pub struct Trails(Mutex<HashMap<Partition, (Instant, Vec<Step>)>>);

impl Trails {
    pub fn leading_to(&self, partition: &Partition, from: Offset) -> Option<Step> {
        let mut trails = self.0.lock();
        let (used, steps) = trails.get_mut(partition)?;
        *used = Instant::now();
        steps.iter().find(|step| step.next == from).copied()
    }

    pub fn extend(&self, partition: &Partition, from: Offset, step: Step) {
        let now = Instant::now();
        let mut trails = self.0.lock();
        if trails.len() == trails.capacity() && !trails.contains_key(partition) {
            trails.retain(|_, (used, _)| now - *used < LIFE);
        }
        let (used, steps) = trails.entry(partition.clone()).or_insert((now, Vec::new()));
        *used = now;
        steps.retain(|known| known.next != from && known.next != step.next);
        steps.truncate(READERS - 1);
        steps.insert(0, step);
    }
}
