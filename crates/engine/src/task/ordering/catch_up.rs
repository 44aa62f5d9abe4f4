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
use crate::task::input::CatchUpGoal;
use anabranch_types::{CatchUp, Duty, Millis, Partition, Progress, RebuildScope, Topic};

/// The part of the old version's `progress` that is in the merged topics.
pub fn merged_progress<'a>(
    scope: &'a RebuildScope,
    progress: &'a BTreeMap<Partition, Progress>,
) -> impl Iterator<Item = &'a Progress> + Clone {
    progress.iter().filter(|(partition, _)| scope.merged_topics.contains(&partition.topic)).map(|(_, it)| it)
}

/// Whether the partitions with this progress have all caught up with the one that is furthest ahead, or have failed.
pub fn have_caught_up<'a>(mut partitions: impl Iterator<Item = &'a Progress> + Clone) -> bool {
    let goal = highest_watermark(partitions.clone());
    partitions.all(|progress| progress.catch_up >= Some(CatchUp::To(goal)))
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
        let partitions = merged.partitions.iter().filter_map(|at| snapshot.progress[*at].as_ref());
        let watermark = highest_watermark(partitions.clone());
        merged.is_done = partitions.clone().count() == merged.partitions.len() && have_caught_up(partitions);
        for &(input, watched) in &merged.inputs {
            let (input, end) = (&mut self.inputs[input], snapshot.ends[watched]);
            if input.goal.is_none_or(|goal| goal.watermark < watermark) {
                input.goal = Some(CatchUpGoal { watermark, end });
            }
        }
        self.note_catch_up();
    }

    /// Brings [`Progress::catch_up`] up to date with the task's duty and with its failure, if it has one.
    pub(in crate::task) fn note_catch_up(&mut self) {
        if !self.shared.is_switching() {
            self.ordering.merged.is_done = false;
            self.inputs.iter_mut().for_each(|input| (input.goal, input.progress.catch_up) = (None, None));
            return;
        }
        let has_failed = self.failure().is_some_and(|failure| !failure.transient);
        for &(input, _) in &self.ordering.merged.inputs {
            let input = &mut self.inputs[input];
            if has_failed {
                input.progress.catch_up = Some(CatchUp::Failed);
            } else {
                input.progress.catch_up.take_if(|it| *it == CatchUp::Failed);
                input.note_end_of_goal();
            }
        }
    }
}
