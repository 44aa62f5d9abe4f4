//! B1: before a switch empties a reorder queue, the source partitions behind it catch up with each other.
//!
//! The old version's sources stop at different event times. If the queue were emptied then, a partition that is behind
//! would bring earlier records afterwards, and the step would take those out of order. So each partition of the
//! [merged topics](anabranch_types::RebuildScope::merged_topics) reads on, up to the highest watermark that any of them has
//! committed, and then records that in its progress. Such reading raises no watermark past the highest, so the tasks come
//! to one goal without having to agree on it.
//!
//! A partition whose task has failed cannot catch up. The failure is often the reason for the edit, so the switch does not
//! wait for that partition. The queues do, and the switch is held up only if they have records that must wait for it.

use std::collections::BTreeMap;

use super::LogSnapshot;
use crate::task::Task;
use crate::task::input::{CatchUpGoal, Reading};
use anabranch_types::{CatchUp, Duty, Millis, Partition, Progress, RebuildScope, Topic};

/// A partition of the merged topics that has yet to catch up, according to the old version's `progress`.
pub fn partition_behind<'a>(
    scope: &RebuildScope,
    progress: &'a BTreeMap<Partition, Progress>,
) -> Option<&'a Partition> {
    let mut merged = progress.iter().filter(|(partition, _)| scope.merged_topics.contains(&partition.topic));
    let goal = highest_watermark(merged.clone().map(|(_, progress)| progress));
    merged.find(|(_, progress)| !progress.has_caught_up_to(goal)).map(|(partition, _)| partition)
}

fn highest_watermark<'a>(partitions: impl Iterator<Item = &'a Progress>) -> Millis {
    partitions.filter_map(|progress| progress.watermark).max().unwrap_or(Millis::MIN)
}

/// What a task of the old version knows of the merged topics. Partitions are identified by their position among those
/// that the task watches.
#[derive(Default)]
pub struct MergedPartitions {
    pub partitions: Vec<usize>,
    /// The task's own among them, each as its position among the task's inputs and among the watched partitions.
    pub inputs: Vec<(usize, usize)>,
    /// Whether the last snapshot of this switch showed that all have caught up.
    is_done: bool,
}

impl MergedPartitions {
    pub fn is_pending(&self) -> bool {
        !self.partitions.is_empty() && !self.is_done
    }
}

impl Task {
    /// The topics whose partitions this task's version must bring to one event time before the switch.
    pub(super) fn merged_topics(&self) -> impl Iterator<Item = &Topic> {
        self.shared.duty.iter().filter(|duty| duty.duty == Duty::Claim).flat_map(|duty| &duty.scope.merged_topics)
    }

    /// Sets the goals of the task's sources from `snapshot`, if a switch is near.
    pub(super) fn observe_catch_up(&mut self, snapshot: &LogSnapshot) {
        if !self.shared.is_switching() {
            return;
        }
        let merged = &mut self.ordering.merged;
        let mut partitions = merged.partitions.iter().filter_map(|at| snapshot.progress[*at].as_ref());
        let watermark = highest_watermark(partitions.clone());
        merged.is_done = partitions.all(|progress| progress.has_caught_up_to(watermark));
        for &(input, watched) in &merged.inputs {
            let (input, end) = (&mut self.inputs[input], snapshot.ends[watched]);
            if input.goal.is_none_or(|goal| goal.watermark < watermark) {
                input.goal = Some(CatchUpGoal { watermark, end });
            }
        }
        self.note_catch_up();
    }

    /// Brings [`Progress::catch_up`] up to date with the task's duty, its input and its failure, if it has one.
    pub(in crate::task) fn note_catch_up(&mut self) {
        if !(self.started && self.shared.is_switching()) {
            self.ordering.merged.is_done = false;
            self.inputs.iter_mut().for_each(|input| (input.goal, input.progress.catch_up) = (None, None));
            return;
        }
        let has_failed = self.failure().is_some_and(|failure| !failure.transient);
        let is_old_version = self.shared.duty.as_ref().is_some_and(|duty| duty.duty == Duty::Claim);
        let own = || self.ordering.merged.inputs.iter().map(|(input, _)| *input);
        for (at, input) in self.inputs.iter_mut().enumerate() {
            if has_failed && is_old_version && (!input.is_source() || own().any(|merged| merged == at)) {
                input.progress.catch_up = Some(CatchUp::Failed);
            } else {
                input.progress.catch_up.take_if(|it| *it == CatchUp::Failed);
                input.note_end_of_goal();
            }
        }
        if is_old_version {
            self.unpause_awaited_tables();
        }
    }

    /// Events give way to the tables that they look up. So a table is read on while such events are left, or they would miss
    /// rows that are in the log.
    fn unpause_awaited_tables(&mut self) {
        let is_merged = |at: usize| self.ordering.merged.inputs.iter().any(|(input, _)| *input == at);
        let mut tables = BTreeMap::new();
        for (at, input) in self.inputs.iter().enumerate() {
            for table in self.before(at).filter(|table| self.inputs[*table].is_source() && !is_merged(*table)) {
                *tables.entry(table).or_insert(false) |= input.readable_at().is_some();
            }
        }
        for (table, is_awaited) in tables {
            self.inputs[table].set_reading(if is_awaited { Reading::Freely } else { Reading::Paused }, None);
        }
    }
}
