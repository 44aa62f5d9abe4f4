//! The switch of a rebuild, as two pure functions of committed progress: whether it may happen, and the progress with
//! which the new version then goes on.

use std::collections::{BTreeMap, BTreeSet};

use super::follow::OldProgress;
use super::ordering::partition_behind;
use crate::operator::RowConsumer;
use anabranch_types::{CatchUp, Description, Input, InternalTopics, Layout, Name, Offset, Partition, Progress};
use anabranch_types::{RebuildScope, Sizing, SwitchFacts, TopologyTopics};

/// The committed progress of one set of tasks: the old version, a candidate or a witness.
#[derive(Clone, Copy)]
pub struct VersionProgress<'a> {
    pub layout: &'a Layout,
    pub sizing: &'a Sizing,
    pub topics: &'a TopologyTopics,
    /// For the partitions that [`VersionProgress::inputs_of`] lists, and no others.
    pub progress: &'a BTreeMap<Partition, Progress>,
}

impl<'a> VersionProgress<'a> {
    /// Every partition that the tasks of a layout read.
    pub fn inputs_of(layout: &Layout, sizing: &Sizing, topics: &TopologyTopics) -> Vec<Partition> {
        let inputs = tasks_of(sizing).flat_map(|task| task_inputs(layout, sizing, topics, task));
        inputs.map(|(_, partition)| partition).collect()
    }

    fn of_task(&self, task: TaskOfStage<'_>) -> Vec<&'a Progress> {
        let inputs = task_inputs(self.layout, self.sizing, self.topics, task);
        inputs.into_iter().filter_map(|(_, partition)| self.progress.get(&partition)).collect()
    }

    /// The steps for which records wait in event-time order.
    fn steps_with_queue(&self) -> impl Iterator<Item = &'a Name> + use<'a> {
        let waiting = self.progress.values().flat_map(|progress| &progress.waiting);
        waiting.filter(|(_, count)| *count > 0).map(|(step, _)| step)
    }

    /// The progress of every input with the number `index`.
    fn at_index(&self, index: u32) -> impl Iterator<Item = &'a Progress> + use<'a> {
        self.progress.iter().filter(move |(partition, _)| partition.index == index).map(|(_, progress)| progress)
    }
}

/// A stage, and the number of one of its tasks.
type TaskOfStage<'a> = (&'a Name, u32);

fn tasks_of(sizing: &Sizing) -> impl Iterator<Item = TaskOfStage<'_>> {
    sizing.tasks.iter().flat_map(|(stage, count)| (0..*count).map(move |index| (stage, index)))
}

/// The inputs of a task, in the task's own order.
pub fn task_inputs<'a>(
    layout: &'a Layout,
    sizing: &Sizing,
    topics: &TopologyTopics,
    (stage, index): TaskOfStage<'_>,
) -> Vec<(&'a Input, Partition)> {
    let mut inputs = Vec::new();
    for input in layout.stages.get(stage).into_iter().flat_map(|stage| &stage.inputs) {
        let (topic, partitions) = match input {
            Input::Topic(topic) => (topic.clone(), sizing.topics.get(topic).copied().unwrap_or(0)),
            Input::Generator { source, partitions } => (InternalTopics::generator(source), *partitions),
            Input::Repartition(id) => (topics.repartition(id), sizing.tasks_of(stage)),
        };
        inputs.extend((index < partitions).then(|| (input, Partition::new(&topic, index))));
    }
    inputs
}

/// A switch from the running version to a new layout.
pub struct Switch<'a> {
    pub scope: &'a RebuildScope,
    pub old_description: Option<&'a Description>,
    pub old: VersionProgress<'a>,
    pub new_layout: &'a Layout,
}

impl Switch<'_> {
    /// The old version's repartition partitions that must be read to their ends before the switch.
    pub fn to_drain(&self) -> Vec<Partition> {
        let VersionProgress { layout, sizing, topics, progress } = self.old;
        let inputs = tasks_of(sizing).flat_map(|task| task_inputs(layout, sizing, topics, task));
        let drained = inputs.filter(|(input, partition)| {
            let Input::Repartition(id) = input else { return false };
            // The edit may be the cure for the failure, and without claims rows are only left in place (B7).
            let has_failed = progress.get(partition).is_some_and(|it| it.catch_up == Some(CatchUp::Failed));
            self.must_drain(id) || self.carries_claims(id) && !has_failed
        });
        drained.map(|(_, partition)| partition).collect()
    }

    /// B5: says why the switch may not happen yet, if it may not. `followers` are the candidate and the witness. `ends`
    /// has the ends of [`Switch::to_drain`], read after the progress.
    pub fn check_aligned(
        &self,
        followers: &[VersionProgress<'_>],
        ends: &BTreeMap<Partition, Offset>,
    ) -> Result<(), String> {
        for partition in self.to_drain() {
            let next = self.old.progress.get(&partition).map_or(Offset(0), |progress| progress.next);
            if ends.get(&partition).is_none_or(|end| next < *end) {
                return Err(format!("the running version has not read {partition} to its end"));
            }
        }
        let old = OldProgress::of(self.old.progress);
        let own_queue = self.old.steps_with_queue().find(|step| self.must_empty_queue(step));
        let any_queue = own_queue.or_else(|| followers.iter().flat_map(VersionProgress::steps_with_queue).next());
        if let Some((partition, step)) = old.failed.first().zip(any_queue) {
            return Err(format!(
                "the running version has failed in {partition}, and later records of other partitions wait for that one \
                 at the step `{step}`. If a bad record is the cause, save the old file with `errors: dead_letter` until \
                 it has passed that record, or run `anabranch skip`"
            ));
        }
        if let Some(partition) = partition_behind(self.scope, self.old.progress) {
            return Err(format!("the running version has not read {partition} up to the event time of the others"));
        }
        if let Some(step) = own_queue {
            return Err(format!("records still wait for the step `{step}` of the running version"));
        }

        for follower in followers {
            for (stage, index) in tasks_of(follower.sizing) {
                let inputs = follower.of_task((stage, index));
                if !inputs.iter().any(|progress| progress.finished == Some(old.round)) {
                    return Err(format!("task {stage}/{index} of the rebuild has not reached the running version"));
                }
                // The kept lookup will send the events that wait in it, so the scratch one must have kept back the same.
                let mut open = inputs.iter().flat_map(|progress| &progress.open);
                if let Some(work) = open.find(|work| {
                    self.scope.scratch.contains(&work.step)
                        && work.first_waiting != old.first_waiting(&work.step, index)
                }) {
                    return Err(format!("events still wait for the table of the lookup `{}`", work.step));
                }
            }
        }
        Ok(())
    }

    /// The progress of the new layout's inputs after the switch. `topics` has the new version's storage.
    pub fn merge(
        &self,
        sizing: &Sizing,
        topics: &TopologyTopics,
        candidate: Option<&VersionProgress<'_>>,
    ) -> BTreeMap<Partition, Progress> {
        let mut merged = BTreeMap::new();
        for (stage, index) in tasks_of(sizing) {
            let mut inputs = Vec::new();
            for (_, partition) in task_inputs(self.new_layout, sizing, topics, (stage, index)) {
                let own = candidate.and_then(|candidate| candidate.progress.get(&partition));
                inputs.extend(merge_input(self.old.progress.get(&partition), own).map(|input| (partition, input)));
            }

            // A task takes its steps' watermarks from whichever input has them.
            if let Some((_, first)) = inputs.first_mut() {
                let (states, scope) = (&self.new_layout.stages[stage].state, self.scope);
                let is_kept = |step: &Name| match states.contains_key(step) {
                    true => !scope.rebuilt.contains(step) && !scope.rederived.contains(step),
                    // The watermarks of sources are among them.
                    false => self.old.layout.stages.values().all(|stage| !stage.state.contains_key(step)),
                };
                let is_rebuilt = |step: &Name| states.contains_key(step) && scope.rebuilt.contains(step);
                take_steps(first, self.old.at_index(index), is_kept);
                take_steps(first, candidate.into_iter().flat_map(|candidate| candidate.at_index(index)), is_rebuilt);
                first.filled = self.filled_steps();
            }
            merged.extend(inputs);
        }
        merged
    }

    /// B6: a backfill would send these steps every row once more, and they would emit them all as changes.
    fn filled_steps(&self) -> Vec<u64> {
        let steps = self.new_layout.stages.values().flat_map(|stage| &stage.state);
        let made_anew = steps.filter(|(id, _)| self.scope.rebuilt.contains(*id) || self.scope.rederived.contains(*id));
        made_anew.map(|(id, signature)| RowConsumer::digest_of(id, signature)).collect()
    }

    fn facts(&self) -> Option<&SwitchFacts> {
        self.old_description?.switch.as_ref()
    }

    /// Whether the old version's state of `step` ends at the switch.
    fn is_replaced(&self, step: &Name) -> bool {
        self.scope.rebuilt.contains(step)
            || self.scope.rederived.contains(step)
            || self.new_layout.stages.values().all(|stage| !stage.state.contains_key(step))
    }

    /// Records that are left in a topic would be counted twice if it is kept, and their events lost if it is not.
    fn must_drain(&self, id: &Name) -> bool {
        let Some(after) = self.facts().and_then(|facts| facts.repartitions.get(id)) else { return true };
        if !after.steps.is_disjoint(&self.scope.drained) {
            return true;
        }
        let is_unaffected =
            after.steps.iter().all(|step| !self.is_replaced(step) && !self.scope.scratch.contains(step))
                && self.has_same_ends(id)
                && !self.leads_to_rebuilt_step(id);
        // A failed old task is often the reason for the edit, so nothing waits for it that need not.
        let is_dropped = self.new_layout.reader_of(id).is_none() || self.scope.rebuilt.contains(id);
        let is_of_no_use = is_dropped && !after.has_events && after.steps.iter().all(|step| self.is_replaced(step));
        !is_unaffected && !is_of_no_use
    }

    /// B7: whether the topic leads to a foreign-key lookup that writes an output in the scope. Such a lookup has its rows in
    /// other tasks, so its claims are complete only when the answers have come back.
    fn carries_claims(&self, id: &Name) -> bool {
        let logic = self.old_description.and_then(|description| description.logic.as_ref());
        let Some((logic, after)) = logic.zip(self.facts().and_then(|facts| facts.repartitions.get(id))) else {
            return false;
        };
        let outputs = self.scope.outputs.iter().filter_map(|topic| logic.outputs.get(topic));
        let mut holders = outputs.flat_map(|output| &output.writers).map(|(holder, _)| holder);
        holders.any(|holder| after.steps.contains(holder) && logic.has_two_states(holder))
    }

    /// Whether the same stages write and read the repartition topic `id` in both layouts. Otherwise it is made anew.
    fn has_same_ends(&self, id: &Name) -> bool {
        let [old, new] = [self.old.layout, self.new_layout].map(|layout| {
            let inputs = layout.reader_of(id).map(|reader| &layout.stages[reader].inputs);
            (inputs, Vec::from_iter(layout.writers_of(id)))
        });
        old == new
    }

    /// Whether the new layout has a rebuilt step in the stage that reads `id`, or after it. The old version's facts know
    /// nothing of a step that the edit adds.
    fn leads_to_rebuilt_step(&self, id: &Name) -> bool {
        let (mut to_visit, mut visited) = (vec![id], BTreeSet::new());
        while let Some(id) = to_visit.pop() {
            let Some(reader) = self.new_layout.reader_of(id).filter(|reader| visited.insert(*reader)) else { continue };
            let stage = &self.new_layout.stages[reader];
            if stage.state.keys().any(|step| self.scope.rebuilt.contains(step)) {
                return true;
            }
            to_visit.extend(&stage.feeds);
        }
        false
    }

    fn must_empty_queue(&self, step: &Name) -> bool {
        let has_events = self.facts().is_none_or(|facts| facts.before_events.contains(step));
        self.scope.scratch.contains(step) || self.scope.drained.contains(step) || self.scope.affects(step) && has_events
    }
}

/// The progress of one input, without what it says of the task's steps.
fn merge_input(old: Option<&Progress>, candidate: Option<&Progress>) -> Option<Progress> {
    let mut merged = old.or(candidate)?.clone();
    // Only a source is read by both. The candidate stays at the start of one that it has no use for.
    if let (Some(old), Some(candidate)) = (old, candidate)
        && candidate.next >= old.next
    {
        if candidate.watermark.is_some() {
            (merged.watermark, merged.timestamps) = (candidate.watermark, candidate.timestamps);
        }
        // A candidate has a digest only for a table whose state it rebuilds.
        merged.table = candidate.table.or(old.table);
        merged.skipped = Vec::from_iter(BTreeSet::from_iter(old.skipped.iter().chain(&candidate.skipped).copied()));
    }
    (merged.steps, merged.timing_dependent, merged.open, merged.followed, merged.finished) = Default::default();
    (merged.scan, merged.catch_up) = (None, None);
    // A candidate calls a table loaded at the old version's offset, which may be far from its end. So lookups must wait
    // for the new version's own announcements.
    if old.is_none() {
        merged.loaded.clear();
    }
    Some(merged)
}

/// Adds to `merged` what the progress `from` says of the steps that are `wanted`.
fn take_steps<'a>(merged: &mut Progress, from: impl Iterator<Item = &'a Progress>, wanted: impl Fn(&Name) -> bool) {
    for progress in from {
        merged.steps.extend(progress.steps.iter().filter(|(step, _)| wanted(step)).cloned());
        merged.timing_dependent.extend(progress.timing_dependent.iter().filter(|step| wanted(step)).cloned());
    }
}
