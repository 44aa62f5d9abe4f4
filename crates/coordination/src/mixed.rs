//! B2: the record of which steps hold state that a replay of their definition would not give.
//!
//! Each such step has a catalog record of its own, under the build that owns its state. Any instance may add one, and
//! two that do so at once cannot undo each other. A rebuilt step has a new owner, and so begins without a record.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Catalog, CatalogChange, ResetTo, TopologyEntry, Wipe};
use anabranch_types::{Description, LayoutId, Logic, Mixture, Name, StepInput};

/// The catalog's record of one mixed state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MixedState {
    pub build: Name,
    pub step: Name,
    pub cause: Mixture,
}

/// By the key of the record.
pub(crate) type MixedStates = BTreeMap<String, MixedState>;

impl MixedState {
    pub(crate) fn key(&self) -> String {
        key_of(&self.build, &self.step)
    }
}

fn key_of(build: &Name, step: &Name) -> String {
    format!("mixed/{build}/{step}")
}

impl Catalog {
    /// The steps of `entry` whose state is recorded as mixed, each with the cause. Retained state counts too.
    pub fn mixed_steps(&self, entry: &TopologyEntry) -> BTreeMap<Name, Mixture> {
        let storage = entry.storage();
        let steps = self.layout(entry.layout).into_iter().flat_map(|layout| layout.steps());
        let recorded = steps
            .chain(entry.retained_state.keys())
            .filter_map(|step| self.mixed.get(&key_of(storage.owner(step), step)));
        recorded.map(|state| (state.step.clone(), state.cause)).collect()
    }

    /// The records to publish with `description`, which replaces that of another revision of its layout. That layout
    /// either runs, or is the one under which a removed step last ran.
    pub fn mixed_by_revision(&self, topology: &Name, description: &Description) -> Vec<CatalogChange> {
        let entry = self.entry(topology);
        let (Some(entry), Some(old), Some(new)) = (entry, self.logic_of(description.layout), &description.logic) else {
            return Vec::new();
        };
        let mut changes = Vec::new();
        for (id, step) in new.steps.iter().filter(|(_, step)| step.input == StepInput::Events) {
            let layout = entry.retained_at.get(id).map_or(entry.layout, |at| at.layout);
            if layout == description.layout && old.steps.get(id).is_some_and(|old| !step.continues(old)) {
                changes.push(mark(entry, id, Mixture::Edited));
            }
        }
        changes
    }

    /// The records that the leader adds and deletes when it writes `new`, if that has new tasks.
    pub(crate) fn mixed_by_change(&self, new: &TopologyEntry) -> Vec<CatalogChange> {
        let own = self.entry(&new.name).filter(|old| old.renamed_to.is_none());
        let old = own.or_else(|| self.entry(new.renamed_from.as_ref()?));
        let Some(old) = old.filter(|old| old.index != new.index && new.renamed_to.is_none()) else { return Vec::new() };
        let (was, is) = (old.storage(), new.storage());
        let wipe = new.cleanup.as_ref().and_then(|cleanup| cleanup.wipe);
        let is_emptied =
            |id: &Name| wipe.is_some() || new.cleanup.iter().any(|cleanup| cleanup.changelogs.contains(id));

        // A record goes with its state.
        let mut changes = Vec::new();
        for id in self.mixed_steps(old).keys() {
            let has_step = self.layout(new.layout).is_some_and(|layout| layout.stage_with_state(id).is_some());
            if is_emptied(id) || was.owner(id) != is.owner(id) || !has_step && !new.retained_state.contains_key(id) {
                changes.push(CatalogChange::Forget(key_of(was.owner(id), id)));
            }
        }

        let (before, old_layout) = (self.logic_of(old.layout), self.layout(old.layout));
        let was_read = |topic| old.sizing.topics.contains_key(topic);
        let is_rebuilt =
            |id| old.rebuild.as_ref().is_some_and(|it| !it.has_switched() && it.scope.rebuilt.contains(id));
        let is_resumed =
            |id| old.rebuild.as_ref().is_some_and(|it| !it.has_switched() && it.scope.resumed.contains(id));
        let at_removal = |id: &Name| self.logic_of(old.retained_at.get(id)?.layout)?.steps.get(id);
        let steps = self.logic_of(new.layout).into_iter().flat_map(|logic| &logic.steps);
        for (id, step) in steps.filter(|(_, step)| step.input == StepInput::Events) {
            let is_kept = old_layout.is_some_and(|layout| layout.stage_with_state(id).is_some()) && !is_emptied(id);
            let cause = match (wipe, before.and_then(|logic| logic.steps.get(id))) {
                (Some(Wipe::Reset(Some(to))), _) if to != ResetTo::Earliest => Mixture::Reset,
                (Some(_), _) => continue,
                _ if is_resumed(id) && at_removal(id).is_some_and(|then| !step.continues(then)) => Mixture::Edited,
                _ if is_rebuilt(id) => continue,
                _ if !is_kept && step.topics.iter().any(was_read) => Mixture::AddedLater,
                _ if !is_kept => continue,
                (None, None) => Mixture::EarlierRelease,
                (None, Some(before)) if !step.continues(before) => Mixture::Edited,
                (None, Some(_)) => continue,
            };
            changes.push(mark(new, id, cause));
        }
        changes
    }

    /// The logic that state under `layout` was computed with. At format level 1 no record of a mixture can be written,
    /// so there it counts as unknown.
    fn logic_of(&self, layout: LayoutId) -> Option<&Logic> {
        self.layout(layout)?.logic?;
        self.description(layout)?.logic.as_ref()
    }
}

fn mark(entry: &TopologyEntry, step: &Name, cause: Mixture) -> CatalogChange {
    CatalogChange::Mixed(MixedState { build: entry.storage().owner(step).clone(), step: step.clone(), cause })
}
