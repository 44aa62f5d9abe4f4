//! A rebuild's way through its [phases](Phase). B8: only the leader starts, switches and cancels one.
//!
//! The caller measures in the log whether a phase has done its work, and says so in a [`PhaseReport`]. This module adds
//! what only the subscriptions show: who has which definition, how warm the standbys are, and who still holds a task.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::builds::publisher_progress;
use super::lifecycle::{InheritedPlacements, TopologyLifecycle};
use crate::{FinishedRebuild, Nested, Part, Phase, PhaseReport, PhaseStatus, ProgressMove, Rebuild, TopologyEntry};
use anabranch_types::{Layout, LayoutId, Name, PublishCounts, Sizing, Storage, Topic, Verdict};

impl TopologyLifecycle<'_> {
    /// Begins the rebuild that `verdict` calls for. The topology's own tasks stay where they are (B4).
    pub(super) fn start_rebuild(&mut self, entry: &mut TopologyEntry, id: LayoutId, sizing: Sizing, verdict: Verdict) {
        let (old, new) = (self.catalog.layout(entry.layout), self.catalog.layout(id));
        let (Some(old), Some(new), Some(mut scope)) = (old, new, verdict.scope) else { return };
        self.add_unfinished(entry, id, &mut scope);
        let build = self.new_build(entry);

        let candidate = scope.needs_candidate().then(|| {
            let mut storage = Storage::of(&build);
            self.resume_steps(entry, id, &scope.resumed, &mut storage);
            let stages = unused_stages(new, &scope.rebuilt, &scope.scratch);
            let nested = Nested { part: Part::Candidate, progress_name: build.clone(), unused_stages: stages };
            self.nested_entry(entry, nested, id, sizing.clone(), storage)
        });
        let witness = (!scope.witnessed.is_empty()).then(|| {
            let (build, stages) = (self.new_build(entry), unused_stages(old, &scope.witnessed, &BTreeSet::new()));
            let nested = Nested { part: Part::Witness, progress_name: build.clone(), unused_stages: stages };
            self.nested_entry(entry, nested, entry.layout, Sizing::clone(&entry.sizing), Storage::of(&build))
        });
        entry.rebuild = Some(Box::new(Rebuild {
            build,
            layout: id,
            sizing: Arc::new(sizing),
            lineage: self.catalog.description(id).map_or(0, |description| description.lineage()),
            scope: Arc::new(scope),
            old: self.catalog.description(entry.layout).cloned(),
            retained: verdict.retained,
            phase: Phase::Building,
            held_up: None,
            awaits_copies: false,
            is_old_lost: entry.unfinished.is_some(),
            candidate,
            witness,
            publisher: None,
        }));
    }

    /// Lets the candidate that is stored as `storage` go on from the state and the offsets that were kept of `steps`.
    fn resume_steps(&mut self, entry: &mut TopologyEntry, id: LayoutId, steps: &BTreeSet<Name>, storage: &mut Storage) {
        let Some(kept) = steps.iter().find_map(|step| entry.retained_at.get(step)) else { return };
        let logic = self.catalog.description(id).and_then(|description| description.logic.as_ref());
        let resumed = steps.iter().filter_map(|step| logic?.steps.get(step));
        // A table that the step only looks up is loaded again from its start, into scratch state.
        let is_events = |topic: &&Topic| logic.is_some_and(|logic| logic.event_topics.contains(*topic));
        let mut topics = BTreeSet::new();
        for step in resumed {
            let is_table = step.upstream.is_empty();
            topics.extend(step.topics.iter().filter(|topic| is_table || is_events(topic)).cloned());
        }
        self.moves.push(ProgressMove::Resume { from: kept.build.clone(), to: storage.base.clone(), topics });

        let running = entry.storage();
        storage.rebuilt.extend(steps.iter().map(|step| (step.clone(), running.owner(step).clone())));
        entry.delete_before_reuse(steps.iter());
    }

    fn nested_entry(
        &mut self,
        of: &TopologyEntry,
        nested: Nested,
        layout: LayoutId,
        sizing: Sizing,
        storage: Storage,
    ) -> Arc<TopologyEntry> {
        let entry = TopologyEntry::new(of.name.clone(), of.incarnation, self.new_index(), layout, sizing);
        Arc::new(TopologyEntry { storage: Some(Arc::new(storage)), nested: Some(nested), ..entry })
    }

    /// B9: ends `entry`'s rebuild, if it has one, and discards all that its nested entries have stored.
    pub(super) fn cancel_rebuild(&self, entry: &mut TopologyEntry) {
        let Some(rebuild) = entry.rebuild.take() else { return };
        for nested in rebuild.entries() {
            self.discard_nested(entry, nested, &rebuild.scope);
        }
        // The state of a resumed step may have moved on, so its offsets are void. If it returns, it is rebuilt in full.
        for step in &rebuild.scope.resumed {
            entry.forget_offsets_of(step);
        }
    }

    /// Moves `entry`'s rebuild on by at most one phase. If it switches, this returns where the new tasks' state is.
    pub(super) fn advance_rebuild(&mut self, entry: &mut TopologyEntry) -> Option<InheritedPlacements> {
        let is_old_lost = self.is_old_lost(entry);
        let rebuild = entry.rebuild.as_mut()?;
        rebuild.is_old_lost = is_old_lost;
        if rebuild.lacks_publisher() {
            self.add_publisher(entry);
            return None;
        }
        let is_current = |report: &&PhaseReport| report.build == rebuild.build && report.phase == rebuild.phase;
        let report = self.inputs.rebuilds.get(&entry.name).filter(is_current)?;
        rebuild.held_up = if let PhaseStatus::HeldUp(why) = &report.status { Some(why.clone()) } else { None };

        let rebuild = entry.rebuild.as_deref()?;
        let is_finished = report.status == PhaseStatus::Finished;
        let must_wait = rebuild.held_up.is_some() || entry.controls.paused;
        // The report was made after the subscriptions. So if they show the tasks released, it saw their last commits.
        let is_released = entry.revoked().all(|index| self.group.holders_of_any(index).is_empty());
        let is_known = self.group.subscriptions().any(|subscription| subscription.known.contains(&rebuild.layout));
        let is_built = rebuild.phase == Phase::Building && is_finished && is_known && !must_wait;
        let awaits_copies = is_built && !self.are_copies_warm(rebuild);

        let phase = match rebuild.phase {
            Phase::Building if is_built && !awaits_copies && entry.cleanup.is_none() => Phase::Switching,
            Phase::Switching | Phase::Closing if must_wait => Phase::Building,
            Phase::Switching if is_finished => Phase::Closing,
            Phase::Closing if is_released && is_finished => return self.switch_rebuild(entry),
            // B5: a task committed once more while it closed, so the candidate has that to catch up on.
            Phase::Closing if is_released => Phase::Switching,
            Phase::Rederiving if is_finished && rebuild.publisher.is_some() => Phase::Publishing,
            Phase::Publishing if is_finished && !must_wait => Phase::Retiring,
            Phase::Retiring if must_wait => Phase::Publishing,
            // B6: the tasks write directly only once all that they staged has been written.
            Phase::Rederiving | Phase::Retiring if is_finished && is_released => {
                self.finish_rebuild(entry, report.counts);
                return None;
            }
            phase => phase,
        };
        let rebuild = entry.rebuild.as_mut()?;
        (rebuild.phase, rebuild.awaits_copies) = (phase, awaits_copies);
        None
    }

    pub(super) fn finish_rebuild(&self, entry: &mut TopologyEntry, counts: PublishCounts) {
        entry.last_rebuild =
            entry.rebuild.as_ref().map(|rebuild| FinishedRebuild { build: rebuild.build.clone(), counts });
        self.cancel_rebuild(entry);
        entry.discard_kept_publisher();
    }

    /// The outputs' partitions are counted only for a rebuild that the catalog had before this round.
    fn add_publisher(&mut self, entry: &mut TopologyEntry) {
        let recorded = self.catalog.entry(&entry.name).and_then(|recorded| recorded.rebuild.as_ref());
        let Some(mut rebuild) = entry.rebuild.take_if(|it| recorded.is_some_and(|old| old.build == it.build)) else {
            return;
        };
        let mut sizing =
            rebuild.scope.publisher_sizing(&rebuild.sizing, |topic| self.inputs.partitions.get(topic).copied());
        let mut build = rebuild.build.clone();
        if let Some(kept) = &entry.kept_publisher {
            build = kept.build.clone();
            for (topic, partitions) in &mut sizing.topics {
                *partitions = *kept.sizing.topics.get(topic).unwrap_or(partitions);
            }
            for (stage, tasks) in &mut sizing.tasks {
                *tasks = *kept.sizing.tasks.get(stage).unwrap_or(tasks);
            }
        }
        let nested =
            Nested { part: Part::Publisher, progress_name: publisher_progress(&build), unused_stages: BTreeSet::new() };
        rebuild.publisher = Some(self.nested_entry(entry, nested, rebuild.layout, sizing, Storage::of(&build)));
        entry.rebuild = Some(rebuild);
    }

    /// B8: whether the old version cannot run, as when no instance has had its definition for the park timeout.
    fn is_old_lost(&self, entry: &TopologyEntry) -> bool {
        let Some(rebuild) = entry.rebuild.as_ref().filter(|rebuild| !rebuild.has_switched()) else { return false };
        entry.unfinished.is_some() || self.is_definition_lost(entry) || rebuild.is_old_lost && !self.is_known(entry)
    }

    /// Whether no instance has had a definition for the topology's own tasks for the park timeout.
    pub(super) fn is_definition_lost(&self, entry: &TopologyEntry) -> bool {
        let has_timed_out = entry.target.is_none() || self.group.has_park_timed_out(entry);
        !self.is_known(entry) && has_timed_out && self.group.has_all_reports()
    }

    pub(super) fn is_known(&self, entry: &TopologyEntry) -> bool {
        self.group.processes.iter().any(|process| process.knows(entry))
    }

    /// B4: whether each candidate task runs where it should, and all its standbys have caught up. The new version's
    /// tasks take over those places, and so need not restore.
    fn are_copies_warm(&self, rebuild: &Rebuild) -> bool {
        let acceptable_lag = self.inputs.warmup_config.acceptable_lag;
        let mut placements = rebuild.candidate.iter().flat_map(|candidate| candidate.placements());
        placements.all(|(task, placement)| {
            let is_warm_on = |process| {
                let mut there = self.group.holders(task).iter().filter(|holder| holder.worker_id.process == process);
                there.any(|holder| holder.hold.lag().is_some_and(|lag| lag <= acceptable_lag))
            };
            !placement.is_pending && placement.standbys.iter().all(|standby| is_warm_on(standby.process))
        })
    }
}

/// The stages that need no tasks in order to compute `steps` and `scratch`. The stages after `steps` are needed too,
/// since a layout does not say in which of them the rows are written.
fn unused_stages(layout: &Layout, steps: &BTreeSet<Name>, scratch: &BTreeSet<Name>) -> BTreeSet<Name> {
    let feeds =
        |from: &Name, to: &Name| layout.stages[to].repartitions().any(|id| layout.stages[from].feeds.contains(id));
    let stages_with = |steps: &BTreeSet<Name>| -> BTreeSet<&Name> {
        steps.iter().filter_map(|step| Some(layout.stage_with_state(step)?.0)).collect()
    };
    let (mut upstream, mut downstream) = (&stages_with(steps) | &stages_with(scratch), stages_with(steps));
    // Each pass reaches at least one stage further, if there is one.
    for stage in layout.stages.keys().cycle().take(layout.stages.len().pow(2)) {
        if upstream.iter().any(|later| feeds(stage, later)) {
            upstream.insert(stage);
        }
        if downstream.iter().any(|earlier| feeds(earlier, stage)) {
            downstream.insert(stage);
        }
    }
    layout.stages.keys().filter(|stage| !upstream.contains(stage) && !downstream.contains(stage)).cloned().collect()
}
