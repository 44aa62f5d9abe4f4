//! The names of a topology's builds, and the [garbage](Garbage) that they leave.

use std::collections::BTreeSet;

use super::lifecycle::TopologyLifecycle;
use crate::{Catalog, Garbage, Part, TopologyEntry};
use anabranch_types::{Layout, Name, RebuildScope, Storage};

impl TopologyLifecycle<'_> {
    /// The name of a build under which nothing is stored.
    pub(super) fn new_build(&self, entry: &mut TopologyEntry) -> Name {
        let number = entry.last_build.unwrap_or(1).max(last_build_taken(self.catalog, &entry.name).unwrap_or(1)) + 1;
        entry.last_build = Some(number);
        entry.name.of_build(number)
    }

    /// B9: makes garbage of what `nested` has stored. It was part of `entry`'s rebuild, which had this `scope`.
    pub(super) fn discard_nested(&self, entry: &mut TopologyEntry, nested: &TopologyEntry, scope: &RebuildScope) {
        entry.garbage.held_by.insert(nested.index);
        self.note_releases(entry);
        if let Some(kept) = entry.kept_publisher.as_mut().filter(|_| nested.part() == Some(Part::Publisher)) {
            kept.sizing.topics.extend(nested.sizing.topics.clone());
            kept.sizing.tasks.extend(nested.sizing.tasks.clone());
            return;
        }
        if let Some(layout) = self.nested_layout(nested, scope) {
            let storage = nested.storage();
            entry.garbage.add_topics(&layout, &storage);
            // A resumed step's changelog is older than the candidate, and stays retained.
            for (step, owner) in &storage.rebuilt {
                entry.garbage.changelogs.remove(&(owner.clone(), step.clone()));
            }
        }
        entry.garbage.progress.insert(nested.progress_name().clone());
    }

    /// Strikes the ended entries whose tasks nobody holds any more off the garbage.
    pub(super) fn note_releases(&self, entry: &mut TopologyEntry) {
        entry.garbage.held_by.retain(|index| !self.group.holders_of_any(*index).is_empty());
    }
}

/// B11: the highest build of the name `topology` that another topology took along when it was renamed.
pub fn last_build_taken(catalog: &Catalog, topology: &Name) -> Option<u32> {
    let mut builds = BTreeSet::new();
    for entry in catalog.entries().filter(|entry| entry.renamed_from.is_some()) {
        let garbage = &entry.garbage;
        builds.extend(entry.storage.iter().flat_map(|storage| storage.rebuilt.values().chain([&storage.base])));
        builds.extend(entry.retained_at.values().map(|at| &at.build));
        builds.extend(garbage.changelogs.iter().chain(&garbage.repartitions).map(|(owner, _)| owner));
        builds.extend(&garbage.progress);
        builds.extend(entry.kept_publisher.iter().map(|kept| &kept.build));
    }
    let builds = builds.into_iter().map(Name::split_build);
    builds.filter(|(name, _)| *name == topology.as_str()).map(|(_, number)| number).max()
}

/// The name under which the publisher that is stored under `build` has its progress. `build` itself is the candidate's.
pub(super) fn publisher_progress(build: &Name) -> Name {
    Name::new(format!("{build}.publisher"))
}

impl Garbage {
    /// Adds every internal topic of `layout`.
    pub(super) fn add_topics(&mut self, layout: &Layout, storage: &Storage) {
        let topic = |id: &Name| (storage.owner(id).clone(), id.clone());
        self.changelogs.extend(layout.steps().map(topic));
        self.repartitions.extend(layout.repartitions().map(topic));
    }
}

impl TopologyEntry {
    /// Moves the topics of `ids` from the garbage to the cleanup, because tasks are about to use those names again. That
    /// happens when a step returns before its old topics have been deleted.
    pub(super) fn delete_before_reuse<'a>(&mut self, ids: impl Iterator<Item = &'a Name>) {
        let storage = self.storage();
        for id in ids {
            let topic = (storage.owner(id).clone(), id.clone());
            if self.garbage.changelogs.remove(&topic) {
                self.cleanup.get_or_insert_default().changelogs.insert(id.clone());
            }
            if self.garbage.repartitions.remove(&topic) {
                self.cleanup.get_or_insert_default().repartitions.insert(id.clone());
            }
        }
    }

    /// Makes garbage of the kept publisher, once its claims have been used or are of no more use.
    pub(super) fn discard_kept_publisher(&mut self) {
        let Some(kept) = self.kept_publisher.take() else { return };
        // A stage of a publisher has one state and one staging topic, and both have the stage's name.
        for stage in kept.sizing.tasks.into_keys() {
            self.garbage.changelogs.insert((kept.build.clone(), stage.clone()));
            self.garbage.repartitions.insert((kept.build.clone(), stage));
        }
        self.garbage.progress.insert(publisher_progress(&kept.build));
    }

    /// Gives up the offsets at which `step` was removed. Steps that were removed together share them.
    pub(super) fn forget_offsets_of(&mut self, step: &Name) {
        let Some(at) = self.retained_at.remove(step) else { return };
        if !self.retained_at.values().any(|other| other.build == at.build) {
            self.garbage.progress.insert(at.build);
        }
    }
}
