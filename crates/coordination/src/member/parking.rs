//! Parking: what an instance does with tasks that arrive before their topology's file, or outlast it.
//!
//! Instances get a file at different times, so the leader assigns a new topology's tasks without waiting for all of
//! them (P2). The rest is up to each instance:
//!
//! | Rule | When | Then | Method |
//! |---|---|---|---|
//! | P3 | A task is assigned, and its definition is not here | Park the task | `park` |
//! | P4 | A definition arrives, and tasks are parked for it | Start them, with no rebalance | `unpark` |
//! | P5 | A definition arrives, and no task is parked for it | Ask for one rebalance | `needs_rebalance` |
//! | P6 | Tasks stay parked for the park timeout | Tell the leader, which moves them | `deadline` |
//! | P7 | A definition is removed | Close its tasks, and park them | `park` |
//!
//! The methods compare the definitions with the assignment as both are now. They never ask which came first, so a file
//! that arrives during a rebalance needs no special case (P9).

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::{Arrival, AssignedTask, MemberEvent, ParkCause, TopologyRegistry};
use crate::{Catalog, TaskKey, TopologyIndex};
use anabranch_types::{LayoutId, ProcessId};

/// The tasks that the leader has placed on this instance, and that wait for their topology's definition.
pub struct ParkedTasks {
    timeout: Duration,
    /// For each layout, how many copies of its tasks the leader's target puts on this instance. Unlike the assignment,
    /// this includes a task that is still on its way, because its last owner has yet to release it.
    placed_here: BTreeMap<LayoutId, usize>,
    /// When the park timeout began, for each topology that has parked tasks.
    since: BTreeMap<TopologyIndex, Instant>,
}

impl ParkedTasks {
    /// P3: parks each of the `assigned` tasks that has no definition to run with. The other tasks are not affected.
    ///
    /// P7: removing a definition leaves its tasks assigned, so they are parked here like any others, and the group
    /// hears nothing of the removal.
    pub(super) fn park<'a, P>(
        &mut self,
        assigned: impl Iterator<Item = (TaskKey, &'a AssignedTask)>,
        registry: &TopologyRegistry<P>,
        is_between_rebalances: bool,
        now: Instant,
    ) -> Vec<MemberEvent> {
        let mut parked = BTreeMap::new();
        for (key, task) in assigned {
            if registry.definition_for(task).is_none() {
                parked.entry(key.topology).or_insert((&task.id.topology, 0)).1 += 1;
            }
        }
        self.since.retain(|topology, _| parked.contains_key(topology));

        // The members of one process get their assignments a moment apart, and one event should count the tasks of all.
        if !is_between_rebalances {
            return Vec::new();
        }
        let mut events = Vec::new();
        for (index, (name, tasks)) in parked {
            self.since.entry(index).or_insert_with(|| {
                let cause = match registry.current(name) {
                    None => ParkCause::NoDefinition,
                    Some(version) if version.is_answered => ParkCause::OutdatedLayout,
                    Some(_) => ParkCause::UnreportedLayout,
                };
                events.push(MemberEvent::Parked { topology: name.clone(), tasks, cause });
                now
            });
        }
        events
    }

    /// P4: notes, for each definition that has just arrived, that tasks were parked for it.
    ///
    /// This starts nothing itself. The tasks are already assigned, so `LocalMembers::desired_tasks` stops skipping them
    /// as soon as their definition is in the registry, and the workers open them. No rebalance follows, because
    /// `needs_rebalance` passes over a layout that this instance `expects`.
    pub(super) fn unpark<P>(&self, registry: &mut TopologyRegistry<P>) -> Vec<MemberEvent> {
        let mut events = Vec::new();
        for version in registry.current_versions_mut().filter(|version| version.arrival.is_none()) {
            if let Some(&tasks) = self.placed_here.get(&version.definition.layout_id) {
                version.arrival = Some(Arrival::Unparked { tasks });
                // The leader already runs this layout, so it need not hear of the edit that led to it.
                version.edited_from.clear();
                events.push(MemberEvent::Unparked { topology: version.definition.name().clone(), tasks });
            }
        }
        events
    }

    /// P5: whether a definition has arrived for which no task is parked. The leader may not know that the topology
    /// exists, so the instance must rejoin. One subscription lists every definition, so definitions that arrive
    /// together share one rebalance, and the answer to it ends the need.
    pub(super) fn needs_rebalance<P>(&self, registry: &TopologyRegistry<P>) -> bool {
        // A definition is unreported from when the catalog has its layout (`is_published`) until the leader has
        // answered a subscription that lists the layout (`is_answered`).
        let mut unreported = registry.current_versions().filter(|version| version.is_published && !version.is_answered);
        // P4: if tasks are parked for the layout, the leader knows of it already.
        unreported.any(|version| !self.expects(version.definition.layout_id))
    }

    /// P6: when the first park timeout ends. The instance then rejoins, and reports what is [`overdue`](Self::overdue).
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.since.values().min().map(|since| *since + self.timeout)
    }

    /// P6: the topologies whose tasks have been parked for the park timeout.
    pub(super) fn overdue(&self, now: Instant) -> BTreeSet<TopologyIndex> {
        self.since.iter().filter(|(_, since)| **since + self.timeout <= now).map(|(index, _)| *index).collect()
    }

    /// P6: begins a new timeout for the topologies that the leader has heard are `overdue`. Without it, a task that the
    /// leader left parked would start one rebalance after another.
    pub(super) fn restart_timeouts(&mut self, overdue: &BTreeSet<TopologyIndex>, now: Instant) {
        for (_, since) in self.since.iter_mut().filter(|(index, _)| overdue.contains(index)) {
            *since = now;
        }
    }

    /// Whether tasks of `layout` are here or on their way, so that its definition would need no rebalance.
    pub fn expects(&self, layout: LayoutId) -> bool {
        self.placed_here.contains_key(&layout)
    }

    /// Reads from the catalog what the leader has placed on `process`. The tasks of a topology with a pending change do
    /// not count, since they are about to be replaced. Nor do those of a rebuild's old version: an edit back to it cancels
    /// the rebuild, so the leader must hear of that (B9).
    pub(super) fn read_placements(&mut self, catalog: &Catalog, process: ProcessId) {
        self.placed_here.clear();
        for entry in catalog.entries().filter(|entry| entry.next.is_none()) {
            let wanted = entry.with_nested().filter(|tasks| tasks.layout == entry.wanted());
            let copies = wanted.flat_map(|tasks| tasks.placements()).flat_map(|(_, placement)| placement.worker_ids());
            let count = copies.filter(|worker_id| worker_id.process == process).count();
            if count > 0 {
                self.placed_here.insert(entry.wanted(), count);
            }
        }
    }

    pub(super) fn new(timeout: Duration) -> Self {
        Self { timeout, placed_here: BTreeMap::new(), since: BTreeMap::new() }
    }
}
