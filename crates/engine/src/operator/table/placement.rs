//! Checks that every key of a table's topic is in the partition that murmur2 gives it.
//!
//! A task sees only its own partition, so a row in the wrong partition would look like a miss. Each instance therefore
//! reads the keys of all partitions, from where the topology has committed. The instance's tasks look nothing up until
//! this check has reached the end, nor while it stands at a misplaced key. The task that reads the misplaced key stops,
//! and says what to do.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::ROWS;
use crate::definition::Start;
use crate::operator::scan::SCAN_KEYS;
use crate::record::excerpt;
use crate::state::{State, StateError};
use anabranch_types::batch::Chunk;
use anabranch_types::partition_for;
use anabranch_types::{Name, Offset, Topic, TopicId};

/// A table's topic, as one topology reads it.
#[derive(Clone, PartialEq)]
pub struct PlacedTopic {
    pub topology: Name,
    pub topic: Topic,
    pub topic_id: TopicId,
    pub partitions: u32,
    pub start: Start,
    /// Only progress with this [`table`](anabranch_types::Progress::table) counts.
    pub table: Option<u64>,
}

/// The progress of the check of one topic. The runtime does the reading.
pub struct PlacementCheck {
    pub of: PlacedTopic,
    /// The partitions that have not been read to their end, or that stand at a misplaced key.
    in_doubt: Mutex<BTreeSet<u32>>,
    has_passed: AtomicBool,
}

impl PlacementCheck {
    pub fn has_passed(&self) -> bool {
        self.has_passed.load(Ordering::Acquire)
    }

    pub fn set_passed(&self, partition: u32, has_passed: bool) {
        let mut in_doubt = self.in_doubt.lock();
        let _has_changed = if has_passed { in_doubt.remove(&partition) } else { in_doubt.insert(partition) };
        self.has_passed.store(in_doubt.is_empty(), Ordering::Release);
    }

    /// The key of one of the first rows in a table's `state` that does not belong in `partition`, for a message.
    pub fn misplaced_row(&self, partition: u32, state: &mut State) -> Result<Option<String>, StateError> {
        let stored = state.keys(&[ROWS], &[ROWS + 1], SCAN_KEYS)?;
        let misplaced =
            stored.iter().map(|key| &key[1..]).find(|key| partition_for(key, self.of.partitions) != partition);
        Ok(misplaced.map(|key| excerpt(&String::from_utf8_lossy(key))))
    }

    /// The first record of `chunk` that does not belong in `partition`. A damaged one is left to its task.
    pub fn first_misplaced(&self, partition: u32, chunk: &Chunk) -> Option<Offset> {
        let is_misplaced = |key| partition_for(key, self.of.partitions) != partition;
        chunk.records().map_while(Result::ok).find(|record| record.key.is_some_and(is_misplaced)).map(|bad| bad.offset)
    }
}

/// The checks of one instance, which its tasks share.
#[derive(Default)]
pub struct PlacementChecks {
    all: Mutex<Vec<Arc<PlacementCheck>>>,
    added: Notify,
}

impl PlacementChecks {
    /// The check of a topic, which has not passed if it is new.
    pub fn get(&self, of: PlacedTopic) -> Arc<PlacementCheck> {
        let mut all = self.all.lock();
        if let Some(known) = all.iter().find(|known| known.of == of) {
            return known.clone();
        }
        let in_doubt = Mutex::new((0..of.partitions).collect());
        let check = Arc::new(PlacementCheck { of, in_doubt, has_passed: AtomicBool::new(false) });
        all.push(check.clone());
        self.added.notify_one();
        check
    }

    pub fn all(&self) -> Vec<Arc<PlacementCheck>> {
        self.all.lock().clone()
    }

    /// Returns when a check may have been added. Only for one caller.
    pub async fn added(&self) {
        self.added.notified().await;
    }

    /// Forgets `check` unless someone other than the caller holds it, and returns whether it did.
    pub fn release(&self, check: &Arc<PlacementCheck>) -> bool {
        let mut all = self.all.lock();
        let is_unused = Arc::strong_count(check) <= 2;
        all.retain(|known| !(is_unused && Arc::ptr_eq(known, check)));
        is_unused
    }
}
