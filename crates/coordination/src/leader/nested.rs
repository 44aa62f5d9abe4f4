//! Takes a rebuild's nested entries to the assignor and back.
//!
//! The assignor and the refiner change the entries that they are given, and a nested entry is part of its topology's. So
//! they are given copies, whose targets are then written back.

use std::sync::Arc;

use super::assignor::AssignableTopology;
use super::lifecycle::TopologyLifecycle;
use super::switch::matching_placements;
use crate::{Part, TopologyEntry, TopologyIndex};
use anabranch_types::{Layout, RebuildScope};

/// Copies of those nested entries of `entry` whose tasks should run.
pub fn nested_to_assign(entry: &TopologyEntry, ending: &[TopologyIndex]) -> Vec<TopologyEntry> {
    let running =
        entry.nested_entries().filter(|tasks| entry.may_open_nested_tasks() && !ending.contains(&tasks.index));
    // `seen` tells which processes have the topology in any version.
    running.map(|tasks| TopologyEntry { seen: entry.seen.clone(), ..TopologyEntry::clone(tasks) }).collect()
}

/// Gives the nested entries of `entry` the targets of their `assigned` copies, and the controls of their topology.
pub fn update_nested(entry: &mut TopologyEntry, assigned: &[TopologyEntry]) {
    for tasks in entry.rebuild.iter_mut().flat_map(|rebuild| rebuild.entries_mut()) {
        tasks.controls = entry.controls;
        if let Some(copy) = assigned.iter().find(|copy| copy.index == tasks.index) {
            tasks.target.clone_from(&copy.target);
        }
    }
}

impl TopologyLifecycle<'_> {
    /// Describes the nested `entry` for the assignor. The topologies' own `entries` must have their new targets.
    pub(super) fn assignable<'a>(
        &self,
        entry: &'a mut TopologyEntry,
        entries: &[TopologyEntry],
    ) -> Option<AssignableTopology<'a>> {
        let own = entries.iter().find(|own| own.name == entry.name)?;
        let (rebuild, running) = (own.rebuild.as_ref()?, self.catalog.layout(own.layout)?);
        let layout = self.nested_layout(entry, &rebuild.scope)?;
        let is_candidate = entry.part() == Some(Part::Candidate);
        let beside = if is_candidate { matching_placements(own, running, &layout) } else { Vec::new() };
        let (is_held, awaits_standbys) = (self.held.contains_key(&entry.name), rebuild.awaits_copies);
        Some(AssignableTopology { entry, layout, is_held, inherited: None, beside, awaits_standbys })
    }

    /// The layout of the tasks of `nested`, which belongs to a rebuild with this `scope`.
    pub(super) fn nested_layout(&self, nested: &TopologyEntry, scope: &RebuildScope) -> Option<Arc<Layout>> {
        match nested.part() {
            Some(Part::Publisher) => Some(Arc::new(scope.publisher_layout(&nested.name))),
            _ => self.catalog.layout(nested.layout).cloned(),
        }
    }
}
