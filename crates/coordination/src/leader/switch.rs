//! The moment at which a topology takes another layout: what becomes of its state, and where its new tasks should start.
//!
//! There are two kinds of switch. A plain change reuses the names of the topics that it discards, so its [`Cleanup`] must
//! be done before any task starts. A rebuild stores what it makes under a new build's name, so the old topics are
//! garbage, which is deleted while the new tasks run. Both need all old tasks released, and both give the entry a new
//! index.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::lifecycle::{InheritedPlacements, TopologyLifecycle};
use crate::{Cleanup, Phase, Placement, ProgressMove, Rebuild, ResetTo, RetainedAt, TopologyEntry, Wipe};
use anabranch_types::{Description, FormatLevel, Layout, Name, PublishCounts, RebuildScope, SizedLayout, Sizing};
use anabranch_types::{StateSignature, StepInput, Storage};

impl TopologyLifecycle<'_> {
    /// E8: makes `next` the layout that runs, and notes which internal topics must be deleted before it does.
    pub(super) fn switch(&mut self, entry: &mut TopologyEntry) -> Option<InheritedPlacements> {
        let (old, new) = (self.catalog.layout(entry.layout)?, self.catalog.layout(entry.wanted())?);
        let diff = self.catalog.pending_diff(entry);
        let next = entry.next.take()?;
        let (changelogs, repartitions) = match diff {
            Some(diff) => (diff.lost.into_keys().collect(), diff.dropped),
            None => (old.steps().cloned().collect(), old.repartitions().cloned().collect()),
        };
        let mut cleanup = Cleanup { changelogs, repartitions, wipe: next.wipe };

        // Retained state is used again if its step returns unchanged, and stays retained if the step is still absent. A
        // changed step or a wipe deletes it.
        for (step, retained_state) in entry.retained_state.clone() {
            match shape_of(&step, new, &next.sizing) {
                None if next.wipe.is_none() => continue,
                Some(shape) if shape == retained_state && next.wipe.is_none() => {}
                _ => drop(cleanup.changelogs.insert(step.clone())),
            }
            entry.retained_state.remove(&step);
            entry.forget_offsets_of(&step);
        }
        if next.retains_state && next.wipe.is_none() {
            let is_removed = |step: &Name| new.stage_with_state(step).is_none() && !next.lost.contains(step);
            let removed = cleanup.changelogs.extract_if(.., is_removed).collect();
            self.retain_steps(entry, old, &removed);
        }
        cleanup.changelogs.extend(next.lost);
        entry.cleanup = (cleanup != Cleanup::default()).then_some(cleanup);
        entry.delete_before_reuse(new.steps().chain(new.repartitions()));

        entry.start = match next.wipe {
            Some(Wipe::Reset(to)) => to,
            // Only its partitions have changed, and nothing in the new ones may be skipped.
            _ => (next.layout == entry.layout).then_some(ResetTo::Earliest),
        };
        (entry.index, entry.layout, entry.sizing) = (self.new_index(), next.layout, next.sizing);
        entry.renamed_to.take_if(|_| next.wipe != Some(Wipe::Purge));
        let inherited = entry.target.is_some().then(|| matching_placements(entry, old, new));
        entry.target = None;
        inherited
    }

    /// B5: makes the rebuild's layout the one that runs, with the candidate's state for the steps that it rebuilt.
    pub(super) fn switch_rebuild(&mut self, entry: &mut TopologyEntry) -> Option<InheritedPlacements> {
        let (old, new) = (self.catalog.layout(entry.layout)?, self.catalog.layout(entry.rebuild.as_ref()?.layout)?);
        let rebuild = entry.rebuild.as_mut()?;
        if let Some(description) = self.catalog.description(rebuild.layout).filter(|_| rebuild.is_old_lost) {
            let scope = Arc::make_mut(&mut rebuild.scope);
            let steps = replaceable_by_scratch(scope, new, description);
            scope.scratch = &scope.scratch - &steps;
            scope.rebuilt.extend(steps);
        }
        let before = Arc::new(entry.clone());
        let mut rebuild = entry.rebuild.take()?;
        let (old_sized, new_sized) =
            (SizedLayout { layout: old, sizing: &before.sizing }, SizedLayout { layout: new, sizing: &rebuild.sizing });
        let stale = stale_repartitions(old_sized, new_sized);

        self.retain_steps(entry, old, &rebuild.retained);
        let (old_storage, storage) = (entry.storage(), storage_after(entry, &rebuild, new, &stale));
        entry.storage = Some(Arc::new(storage));

        // A kept step's repartition topic keeps the step's build, and so its name. If its writers change, it must be
        // deleted first, as in a plain change.
        for id in stale {
            if entry.storage().owner(&id) == old_storage.owner(&id) {
                entry.cleanup.get_or_insert_default().repartitions.insert(id);
            }
        }
        entry.delete_before_reuse(new.steps().chain(new.repartitions()));
        self.discard_replaced(entry, &rebuild, (old, &old_storage), new);

        // A rebuilt stage starts where the candidate ran, which is as a rule where the kept state is too.
        let mut inherited = matching_placements(entry, old, new);
        let built = rebuild.candidate.iter().flat_map(|candidate| candidate.target.iter().flatten());
        for ((placements, built), stage) in inherited.iter_mut().zip(built).zip(new.stages.values()) {
            if placements.is_empty() || stage.state.keys().any(|step| rebuild.scope.rebuilt.contains(step)) {
                placements.clone_from(built);
            }
        }
        entry.start.take_if(|_| rebuild.layout != entry.layout);
        (entry.index, entry.layout, entry.sizing) = (self.new_index(), rebuild.layout, rebuild.sizing.clone());
        entry.target = None;

        (rebuild.candidate, rebuild.witness, rebuild.is_old_lost) = (None, None, false);
        rebuild.phase = if rebuild.scope.rescanned.is_empty() { Phase::Publishing } else { Phase::Rederiving };
        let is_done = rebuild.phase == Phase::Publishing && !rebuild.scope.needs_publisher();
        (entry.rebuild, entry.unfinished) = (Some(rebuild), None);
        if is_done {
            self.finish_rebuild(entry, PublishCounts::default());
        }
        self.moves.push(ProgressMove::Switch { old: before, new: Arc::new(entry.clone()) });
        Some(inherited)
    }

    /// Makes garbage of whatever either version of `rebuild` has stored, unless the `new` layout uses it or it is retained.
    /// `entry` already has the new storage.
    fn discard_replaced(&self, entry: &mut TopologyEntry, rebuild: &Rebuild, old: (&Layout, &Storage), new: &Layout) {
        let ((old, old_storage), storage) = (old, entry.storage());
        entry.garbage.add_topics(old, old_storage);
        let is_removed = |id: &&Name| new.steps().chain(new.repartitions()).all(|kept| kept != *id);
        entry.removed_ids.extend(old.steps().chain(old.repartitions()).filter(is_removed).cloned());
        for nested in [&rebuild.candidate, &rebuild.witness].into_iter().flatten() {
            self.discard_nested(entry, nested, &rebuild.scope);
        }
        for step in new.steps() {
            if entry.retained_state.remove(step).is_some() {
                entry.garbage.changelogs.insert((old_storage.owner(step).clone(), step.clone()));
                entry.forget_offsets_of(step);
            }
        }

        for step in new.steps().chain(entry.retained_state.keys()) {
            entry.garbage.changelogs.remove(&(storage.owner(step).clone(), step.clone()));
        }
        for id in new.repartitions() {
            entry.garbage.repartitions.remove(&(storage.owner(id).clone(), id.clone()));
        }
    }

    /// Keeps the state of the removed `steps`, and the offsets at which they stopped, until they return or a purge.
    fn retain_steps(&mut self, entry: &mut TopologyEntry, old: &Layout, steps: &BTreeSet<Name>) {
        let shapes = steps.iter().filter_map(|step| Some((step.clone(), shape_of(step, old, &entry.sizing)?)));
        entry.retained_state.extend(shapes);
        if !steps.is_empty() && self.catalog.format_level() >= FormatLevel::V2 {
            let at = RetainedAt { layout: entry.layout, build: self.new_build(entry) };
            self.moves.push(ProgressMove::Retain { from: entry.name.clone(), to: at.build.clone() });
            entry.retained_at.extend(steps.iter().map(|step| (step.clone(), at.clone())));
        }
    }
}

/// B8: the kept steps that take their scratch state instead, if the old version is lost.
///
/// A lost version cannot read its repartition topics to their ends. The candidate has counted those records, and a kept step
/// would pass them on a second time. They can be dropped only if no event, output or other kept state needs them.
fn replaceable_by_scratch(scope: &RebuildScope, new: &Layout, description: &Description) -> BTreeSet<Name> {
    let Some((logic, facts)) = description.logic.as_ref().zip(description.switch.as_ref()) else {
        return BTreeSet::new();
    };
    let is_replaceable = |id: &Name| {
        let mut writers = logic.outputs.values().flat_map(|output| &output.writers);
        scope.scratch.contains(id)
            && logic.steps.get(id).is_some_and(|step| step.input == StepInput::Events)
            && !writers.any(|(holder, _)| holder == id)
    };
    let mut steps = BTreeSet::new();
    for stage in new.stages.values() {
        let after = Vec::from_iter(stage.repartitions().filter_map(|id| facts.repartitions.get(id)));
        let reached = || after.iter().flat_map(|after| &after.steps);
        let is_needed = after.iter().any(|after| after.has_events)
            || reached().any(|id| !scope.rebuilt.contains(id) && !is_replaceable(id));
        if !is_needed {
            steps.extend(reached().filter(|id| is_replaceable(id)).cloned());
        }
    }
    steps
}

fn shape_of(step: &Name, layout: &Layout, sizing: &Sizing) -> Option<(StateSignature, u32)> {
    layout.stage_with_state(step).map(|(stage, signature)| (signature.clone(), sizing.tasks_of(stage)))
}

/// The repartition topics that both layouts have, but with other partitions or other writers.
fn stale_repartitions(old: SizedLayout<'_>, new: SizedLayout<'_>) -> BTreeSet<Name> {
    let shape = |sized: SizedLayout<'_>, id: &Name| {
        let writers = sized.layout.stages.iter().filter(|(_, stage)| stage.feeds.contains(id));
        let writers: Vec<_> = writers.map(|(name, _)| name.clone()).collect();
        Some((sized.sizing.tasks_of(sized.layout.reader_of(id)?), writers))
    };
    let is_stale = |id: &&Name| shape(old, id).is_some_and(|before| Some(before) != shape(new, id));
    new.layout.repartitions().filter(is_stale).cloned().collect()
}

/// B10: which build owns each topic of `new` after the switch. What the rebuild does not affect stays where it is.
fn storage_after(entry: &TopologyEntry, rebuild: &Rebuild, new: &Layout, stale: &BTreeSet<Name>) -> Storage {
    let (scope, running) = (&rebuild.scope, entry.storage());
    let built = rebuild.candidate.as_ref().map_or_else(|| Arc::new(Storage::of(&rebuild.build)), |it| it.storage());
    let is_made_anew = |step: &Name| scope.rebuilt.contains(step) || scope.rederived.contains(step);

    let mut storage = Storage::of(&running.base);
    let mut set = |id: &Name, is_moved: bool| {
        let owner = if is_moved { built.owner(id) } else { running.owner(id) };
        storage.rebuilt.extend((*owner != running.base).then(|| (id.clone(), owner.clone())));
    };
    for stage in new.stages.values() {
        let has_rebuilt = stage.state.keys().any(|step| scope.rebuilt.contains(step));
        let is_all_anew = !stage.state.is_empty() && stage.state.keys().all(is_made_anew);
        // A repartition topic that is named after a step goes with that step.
        for id in stage.repartitions().filter(|id| new.stage_with_state(id).is_none()) {
            set(id, has_rebuilt || is_all_anew || stale.contains(id));
        }
        for step in stage.state.keys() {
            set(step, is_made_anew(step));
        }
    }
    entry.retained_state.keys().filter(|step| new.stage_with_state(step).is_none()).for_each(|step| set(step, false));
    storage
}

/// For each stage of `new`, the placements of the stage of `old` that had its state, or else of the one with its name.
/// `entry` still has the target of `old`.
pub(super) fn matching_placements(entry: &TopologyEntry, old: &Layout, new: &Layout) -> InheritedPlacements {
    let placements_of = |name: &Name| -> Option<Vec<Placement>> {
        entry.target.as_ref()?.get(old.stages.keys().position(|old| old == name)?).cloned()
    };
    let placements = new.stages.iter().map(|(name, stage)| {
        let with_state = stage.state.keys().find_map(|step| old.stage_with_state(step));
        placements_of(with_state.map_or(name, |(old_name, _)| old_name)).unwrap_or_default()
    });
    placements.collect()
}
