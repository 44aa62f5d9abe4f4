//! A candidate or a witness **follows** the running version: it reads what that version has committed, and no more.
//!
//! It runs only the branches that lead to its scope, so it sends no events. What it has passed is therefore never sent,
//! and it must pass exactly what the old version has passed, in offsets and in event time (B5):
//!
//! - Each source stops at the old version's offset.
//! - Each step's watermark is capped by what the old version has committed for that step (see `coverage`), unless
//!   the step is rebuilt and leads only to rows.
//! - The wall clock makes no partition idle, since a slow replay would then make records late. Instead, a partition that
//!   stands at the old offset **lifts** its watermark to the old steps'. The old version took the partition's later
//!   records with at least that watermark, so no other records become late.
//! - When the switch is near, the old progress stands still, and its digest names a **round**. Each repartition sender
//!   tells its readers when it has sent every record of the round. A step that has had them all takes exactly its cap
//!   as its watermark, and a task whose steps all have commits the round as [`Progress::finished`].

mod branches;
mod coverage;
mod old;

use std::collections::BTreeMap;

pub(super) use old::OldProgress;

use super::Task;
use super::input::Reading;
use super::ordering::partition_behind;
use crate::operator::{CoveredBefore, FollowControl, NodeId, NodeLimit, OldJoin, OperatorError};
use crate::plan::EntryPoint;
use anabranch_types::{Closing, Duty, Millis, Name, Partition, Progress};
use branches::{FollowedBranches, TimedStep, WatermarkUse};
use coverage::Coverage;

/// What a candidate or witness task knows of the version that it follows.
pub(super) struct Follower {
    branches: FollowedBranches,
    /// None until the first [`Task::follow`].
    pub old: Option<OldProgress>,
    /// Whether the old version's partitions of the merged topics have caught up with each other.
    pub has_old_caught_up: bool,
    /// For a node whose watermark may not close all that the old version has covered: what that is.
    covered: Vec<(NodeId, CoveredBefore)>,
}

impl Task {
    /// Tells a candidate or witness what the running version has committed, for all the inputs of its layout as of one
    /// moment. The task must have started, and reads no source before the first call. Other tasks ignore it.
    pub fn follow(&mut self, progress: &BTreeMap<Partition, Progress>) {
        let (Some(follower), Some(duty)) = (&mut self.follower, &self.shared.duty) else { return };
        let old = OldProgress::of(progress);
        let has_caught_up = partition_behind(&duty.scope, progress).is_none();
        let is_known =
            follower.old.as_ref().is_some_and(|known| (known.round, &known.failed) == (old.round, &old.failed));
        if !is_known || has_caught_up != follower.has_old_caught_up {
            (follower.old, follower.has_old_caught_up) = (Some(old), has_caught_up);
            self.apply_duty();
        }
    }

    /// Works out which branches run, for the present plan and duty.
    pub(super) fn plan_following(&mut self) {
        let (old, has_old_caught_up) = self.follower.take().map_or((None, false), |it| (it.old, it.has_old_caught_up));
        let duty = self.shared.duty.as_ref().filter(|duty| matches!(duty.duty, Duty::Candidate | Duty::Witness));
        let branches = duty.map(|duty| FollowedBranches::of(&self.plan, &self.shared.task.stage, duty));
        self.follower = branches.map(|branches| Follower { branches, old, has_old_caught_up, covered: Vec::new() });
        self.shared.following = None;
    }

    pub(super) fn runs_node(&self, node: NodeId) -> bool {
        self.follower.as_ref().is_none_or(|follower| follower.branches.is_open[node])
    }

    pub(super) fn runs_step(&self, step: &Name) -> bool {
        self.follower.as_ref().is_none_or(|follower| follower.branches.open_steps.contains(step))
    }

    /// Limits the inputs and the steps to the old version's progress.
    pub(super) fn set_follow_limits(&mut self) {
        let (is_switching, task) = (self.shared.is_switching(), self.shared.task.partition);
        let Some(Follower { branches, old, covered, .. }) = &mut self.follower else { return };
        let old_logic = self.shared.duty.as_ref().and_then(|duty| duty.old.as_ref()?.logic.as_ref());
        let old_topics = old_logic.map(|logic| &logic.event_topics);
        let is_open = |entry: NodeId| branches.is_open[entry];
        for input in &mut self.inputs {
            let (reading, lift) = match (input.entry_point(), &*old) {
                (EntryPoint::Repartition(ports), _) if ports.iter().any(|port| is_open(port.entry)) => {
                    (Reading::Freely, Millis::MIN)
                }
                (EntryPoint::Source { entry, .. }, None) if is_open(*entry) => (Reading::Paused, Millis::MIN),
                (EntryPoint::Source { entry, source }, Some(old)) if is_open(*entry) => {
                    let followed = old.sources.get(input.partition());
                    let reading = match followed {
                        // A generator's records are not stored, so they cannot be read again.
                        _ if source.generator.is_some() => Reading::Never,
                        Some((next, skipped)) => Reading::Until { next: *next, skipped: skipped.clone() },
                        // The old version has sent nothing for these events, so the new one must, after the switch.
                        None if !source.is_table && branches.serves_others.contains(entry) => Reading::Never,
                        // It has only not committed yet. Records read ahead of it would be read again after the switch.
                        None if !source.is_table
                            && old_topics.is_some_and(|it| it.contains(&input.partition().topic)) =>
                        {
                            Reading::Never
                        }
                        None if is_switching => Reading::UntilLoaded,
                        None => Reading::Freely,
                    };
                    // B1: an old watermark says nothing of events that did not reach its step. Lifted to it, a join would
                    // give up on the partners that those events are.
                    let (uses, topic) = (&branches.first_reached[entry], &input.partition().topic);
                    let is_new_for = |used: &WatermarkUse| match (used, old_logic) {
                        (WatermarkUse::Step(id), Some(logic)) => {
                            logic.steps.get(id).is_some_and(|step| !step.topics.contains(topic))
                        }
                        _ => false,
                    };
                    let is_events = !source.is_table && source.generator.is_none();
                    let is_new = is_events && (followed.is_none() || uses.iter().any(is_new_for));
                    (reading, if is_new { Millis::MIN } else { lift_of(uses, old, task) })
                }
                _ => (Reading::Never, Millis::MIN),
            };
            input.set_reading(reading, Some(lift));
        }

        let (nothing, count) = (OldProgress::of(&BTreeMap::new()), branches.is_open.len());
        let mut limits = vec![NodeLimit::default(); count];
        covered.clear();
        for step in &branches.timed {
            let (limit, before) = limit_of(step, old.as_ref().unwrap_or(&nothing), task, is_switching);
            limits[step.node] = limit;
            covered.extend(before.map(|before| (step.node, before)));
        }
        let round = old.as_ref().filter(|_| is_switching).map(|old| old.round);
        self.shared.following = Some(FollowControl { limits, round, is_complete: vec![false; count] });
    }

    /// Before an advance: notes which entries have had every record of the round.
    pub(super) fn note_complete_entries(&mut self) {
        let Some(FollowControl { round, is_complete, .. }) = &mut self.shared.following else { return };
        is_complete.fill(round.is_some());
        let Some(round) = *round else { return };
        for input in &self.inputs {
            input.entries_short_of(round).for_each(|entry| is_complete[entry] = false);
        }
    }

    /// After an advance: commits the round as finished, if every open node has completed it.
    pub(super) fn note_finished_round(&mut self) -> Result<(), OperatorError> {
        let (Some(follower), Some(control)) = (&self.follower, &self.shared.following) else { return Ok(()) };
        let mut nodes = follower.branches.is_open.iter().zip(&control.is_complete);
        let finished = control.round.filter(|_| nodes.all(|(is_open, is_complete)| !is_open || *is_complete));
        for (node, before) in follower.covered.iter().filter(|_| finished.is_some()) {
            if let Some(state) = self.stage.nodes[*node].wiring.state {
                before.save(&mut self.shared.states[state])?;
            }
        }
        if let Some(first) = self.inputs.first_mut() {
            first.progress.finished = finished;
        }
        Ok(())
    }
}

/// The watermark that a source partition may give once it stands at the old version's offset.
fn lift_of(uses: &[WatermarkUse], old: &OldProgress, task: u32) -> Millis {
    let lift = |used: &WatermarkUse| match used {
        // The old step's task for this partition may still take records of any time.
        WatermarkUse::Step(step) | WatermarkUse::Table(Some(step)) if !old.has_watermark(step, task) => Millis::MIN,
        WatermarkUse::Step(step) => old.step(step, None).watermark,
        WatermarkUse::Table(Some(step)) => old.step(step, None).open_from.unwrap_or(Millis::MIN),
        WatermarkUse::Table(None) => old.newest,
    };
    uses.iter().map(lift).min().unwrap_or(Millis::MIN)
}

/// B5: the limit of one step, and the results that it must keep from the outputs of events after the switch.
fn limit_of(step: &TimedStep, old: &OldProgress, task: u32, is_switching: bool) -> (NodeLimit, Option<CoveredBefore>) {
    let is_lookup = step.timing.closing == Closing::Lookup;
    let mut limit = NodeLimit { whole_from: step.whole_from, ..NodeLimit::default() };
    let Some((id, timing)) = &step.old else {
        // No old step has covered any of its results, so all of them wait for the switch.
        if step.sends_final_results {
            limit.cap = Millis::MIN;
        }
        limit.table = is_lookup.then_some((Millis::MAX, Millis::MAX));
        return (limit, None);
    };

    // If keys have moved to other partitions, only what every old task has passed is sure to be covered.
    let mut reached = old.step(id, (timing.placement == step.timing.placement).then_some(task));
    if is_lookup {
        limit.table = Some((reached.open_from.unwrap_or(Millis::MIN), reached.first_waiting.unwrap_or(Millis::MAX)));
    }
    (limit.cap, limit.is_raised) = (reached.watermark, step.has_same_upstream);
    // B6: after an edit, the step's own watermark may be ahead of the old one's. If it caught up only after the switch,
    // the rows that this changes would be written twice.
    limit.may_pass_cap = step.may_pass_cap;
    if !step.sends_final_results {
        return (limit, None);
    }
    // B8: an old version that no instance can run reports nothing, and must not hold the switch up.
    reached.open_from = reached.open_from.or(is_switching.then_some(Millis::MAX));
    let Coverage { cap, before } = Coverage::of(timing, &step.timing, reached, step.is_last_timed);
    (limit.cap, limit.old_gap) = (cap, before.sessions.map(|old| old.gap));
    if let (Closing::Join { reach, .. }, Closing::Join { emits_unmatched: [_, reports_right], .. }) =
        (&timing.closing, &step.timing.closing)
    {
        let covered_before = if *reports_right { before.times[0].min(before.times[1]) } else { before.times[0] };
        limit.old_join = Some(OldJoin { reach: *reach, reports_right: *reports_right, covered_before });
    }
    (limit, (timing.closing != step.timing.closing || !limit.is_raised).then_some(before))
}
