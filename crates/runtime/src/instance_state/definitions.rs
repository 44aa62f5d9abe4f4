//! The definitions that this instance holds, and the tasks that are parked for want of one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::{AssignedTask, InstanceState, of_topology};
use crate::event_log::tasks;
use crate::{EventKind, TaskState};
use anabranch_coordination::{Catalog, CatalogChange, Role, TopologyEntry};
use anabranch_engine::plan::Plan;
use anabranch_types::{LayoutId, Name, Topic};

/// A change to the set of definitions that an instance has.
pub enum DefinitionChange {
    /// Adds a topology, or replaces the definition of that name.
    Define(Arc<Plan>),
    /// An earlier definition, which an instance that has just started can drain with.
    Retire(Arc<Plan>),
    Remove(Name),
}

/// How a new layout came to run here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    Unparked { tasks: usize },
    Rebalanced { generation: i32 },
}

pub(super) struct KnownTopology {
    pub plan: Arc<Plan>,
    /// The catalog has its layout, so it may be reported.
    pub is_published: bool,
    /// The catalog has its revision's description.
    pub is_described: bool,
    /// A subscription that named its layout has been answered.
    pub is_answered: bool,
    /// The layouts that it replaced since the leader last heard of this topology.
    pub edited_from: BTreeSet<LayoutId>,
    pub arrival: Option<Arrival>,
    /// A topic that it reads, and that does not exist.
    pub missing: Option<Topic>,
    /// Why none of its tasks may go on.
    pub fault: Option<Arc<str>>,
}

impl InstanceState {
    pub(crate) fn change_definitions(&mut self, changes: Vec<DefinitionChange>, catalog: &Catalog) {
        for change in changes {
            match change {
                DefinitionChange::Define(plan) => self.define(plan, catalog),
                DefinitionChange::Retire(plan) => self.retire(plan),
                DefinitionChange::Remove(name) => {
                    if let Some(known) = self.known.remove(&name) {
                        self.event_log.emit(EventKind::Removed, Some(&name), format!("removed `{name}`"));
                        self.retire(known.plan);
                    }
                }
            }
        }
        self.review();
    }

    fn define(&mut self, plan: Arc<Plan>, catalog: &Catalog) {
        let (name, layout, revision) = (plan.name().clone(), plan.layout_id(), plan.revision());
        let is_described = catalog.description(layout).is_some_and(|recorded| recorded.is_of(revision));
        let mut edited_from = BTreeSet::new();
        match self.known.remove(&name) {
            Some(old) if old.plan.layout_id() == layout => {
                if old.plan.revision() != revision {
                    self.event_log.emit(
                        EventKind::Edited,
                        Some(&name),
                        format!("edited `{name}`: revision {revision}"),
                    );
                }
                // Only the leader can act on these two.
                let is_held_back =
                    self.entries.get(&name).is_some_and(|entry| entry.next.is_some() || !entry.refused.is_empty());
                let now_allows = plan.allows_state_loss() && !old.plan.allows_state_loss();
                self.member_mut(self.reporting_member()).must_rejoin |=
                    old.plan.standbys() != plan.standbys() || is_held_back && now_allows;
                self.known.insert(name, KnownTopology { plan, is_described, ..old });
                return;
            }
            Some(old) => {
                let message = format!("edited `{name}`: revision {revision}, with the new layout {layout}");
                self.event_log.emit(EventKind::Edited, Some(&name), message);
                edited_from = old.edited_from;
                edited_from.insert(old.plan.layout_id());
                self.retire(old.plan);
            }
            None => {
                self.event_log.emit(EventKind::Added, Some(&name), format!("added `{name}`: revision {revision}"));
                // A file that was removed and then put back in another form is an edit too.
                let last = self.retired.get(&name).and_then(|plans| plans.last());
                edited_from.extend(
                    last.filter(|_| self.member(self.reporting_member()).generation.is_some())
                        .map(|plan| plan.layout_id()),
                );
            }
        }
        let is_published = catalog.layout(layout).is_some();
        let (is_answered, arrival, missing, fault) = (false, None, None, None);
        self.known.insert(
            name,
            KnownTopology { plan, is_published, is_described, is_answered, edited_from, arrival, missing, fault },
        );
    }

    fn retire(&mut self, plan: Arc<Plan>) {
        let plans = self.retired.entry(plan.name().clone()).or_default();
        plans.retain(|earlier| earlier.layout_id() != plan.layout_id());
        plans.push(plan);
    }

    /// Draws the conclusions from a change of definitions or assignments.
    pub(super) fn review(&mut self) {
        if self.member(self.reporting_member()).is_stable() {
            self.note_unparked();
            let (known, entries) = (&self.known, &self.entries);
            self.retired.retain(|name, plans| {
                let running = entries.get(name).filter(|entry| entry.target.is_some()).map(|entry| entry.layout);
                let current = known.get(name).map(|known| known.plan.layout_id());
                plans.retain(|plan| Some(plan.layout_id()) == running && running != current);
                !plans.is_empty()
            });
        }
        self.note_parked();
        self.notify_workers();
    }

    fn note_unparked(&mut self) {
        for (name, known) in self.known.iter_mut().filter(|(_, known)| known.arrival.is_none()) {
            if let Some(&count) = self.expected.get(&known.plan.layout_id()) {
                let message = format!("unparked {} of `{name}` without a rebalance", tasks(count));
                self.event_log.emit(EventKind::Unparked, Some(name), message);
                known.arrival = Some(Arrival::Unparked { tasks: count });
                known.edited_from.clear();
            }
        }
    }

    fn note_parked(&mut self) {
        let mut parked = BTreeMap::new();
        for (task, assigned) in self.assigned_tasks().filter(|(_, assigned)| self.plan_for(assigned).is_none()) {
            parked.entry(task.topology).or_insert((assigned.id.topology.clone(), 0)).1 += 1;
        }
        self.parked_since.retain(|topology, _| parked.contains_key(topology));
        // The members of one process get their assignments a moment apart, and one line should tell of them all.
        if !self.is_between_rebalances() {
            return;
        }
        for (topology, (name, count)) in parked {
            self.parked_since.entry(topology).or_insert_with(|| {
                let why = match self.known.get(&name) {
                    Some(known) if known.is_answered => "the file here is outdated: the cluster runs another layout",
                    Some(_) => "the file here has a new layout, which the leader has yet to hear of",
                    None => "no file here defines it",
                };
                let message =
                    format!("parked {} of `{name}` for up to {:?}: {why}", tasks(count), self.config.park_timeout);
                self.event_log.emit(EventKind::Parked, Some(&name), message);
                Instant::now()
            });
        }
    }

    /// The definition to run a granted task with. Without one, the task is parked.
    pub(super) fn plan_for(&self, assigned: &AssignedTask) -> Option<&Arc<Plan>> {
        let name = &assigned.id.topology;
        let retired = self.retired.get(name).filter(|_| assigned.drains.is_some()).into_iter().flatten();
        self.plan(name).into_iter().chain(retired).find(|plan| plan.layout_id() == assigned.layout)
    }

    pub fn plan(&self, name: &Name) -> Option<&Arc<Plan>> {
        self.known.get(name).map(|known| &known.plan)
    }

    /// Each definition, with its entry in the catalog as of the last rebalance.
    pub fn plans(&self) -> impl Iterator<Item = (&Arc<Plan>, Option<&Arc<TopologyEntry>>)> {
        self.known.iter().map(|(name, known)| (&known.plan, self.entries.get(name)))
    }

    /// Whether this instance ran the layout that the cluster has for `name`, and has since let it go.
    pub fn has_retired(&self, name: &Name) -> bool {
        self.retired.contains_key(name)
    }

    /// Whether tasks of `layout` are here, or on their way.
    pub fn expects(&self, layout: LayoutId) -> bool {
        self.expected.contains_key(&layout)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Arc<TopologyEntry>> {
        self.entries.values()
    }

    /// The definitions that the catalog does not describe yet.
    pub(crate) fn unpublished(&self) -> impl Iterator<Item = (&Arc<Plan>, Vec<CatalogChange>)> {
        self.known.values().filter(|known| !(known.is_published && known.is_described)).map(|known| {
            let layout = (!known.is_published).then(|| CatalogChange::Layout(known.plan.layout().clone()));
            (
                &known.plan,
                layout.into_iter().chain([CatalogChange::Description(known.plan.description().clone())]).collect(),
            )
        })
    }

    pub(crate) fn published(&mut self, plans: &[Arc<Plan>]) {
        for plan in plans {
            if let Some(known) = self.known.get_mut(plan.name()) {
                known.is_published |= known.plan.layout_id() == plan.layout_id();
                known.is_described |= known.plan.revision() == plan.revision();
            }
        }
    }

    /// The definitions that the leader has heard of and has not taken up, which a missing topic would explain.
    pub(crate) fn unplaced(&self) -> impl Iterator<Item = &Arc<Plan>> {
        let is_taken_up = |name, known: &KnownTopology| {
            let is_seen = |entry: &Arc<TopologyEntry>| entry.seen.contains(&known.plan.layout_id());
            self.entries.get(name).is_some_and(is_seen)
        };
        let unplaced = self.known.iter().filter(move |(name, known)| known.is_answered && !is_taken_up(*name, known));
        unplaced.map(|(_, known)| &known.plan)
    }

    /// Notes which topic `plan` waits for. With none, the leader is told of it again.
    pub(crate) fn found_missing(&mut self, plan: &Plan, missing: Option<Topic>) {
        let name = plan.name();
        let Some(known) = self.known.get_mut(name).filter(|known| known.plan.layout_id() == plan.layout_id()) else {
            return;
        };
        if let Some(topic) = missing.as_ref().filter(|_| known.missing != missing) {
            self.event_log.emit(EventKind::Waiting, Some(name), format!("`{name}` waits for topic `{topic}` to exist"));
        }
        known.is_answered &= missing.is_some();
        known.missing = missing;
    }

    /// Stops every task of `plan`, or lets them go on.
    pub(crate) fn found_fault(&mut self, plan: &Plan, fault: Option<Arc<str>>) {
        let name = plan.name();
        let is_news = |known: &&mut KnownTopology| known.plan.layout_id() == plan.layout_id() && known.fault != fault;
        if let Some(known) = self.known.get_mut(name).filter(is_news) {
            if let Some(fault) = &fault {
                self.event_log.emit(EventKind::Failed, Some(name), format!("`{name}` has stopped: {fault}"));
            }
            known.fault = fault;
            self.notify_workers();
        }
    }

    /// How the definition of `name` arrived, once that has had its full effect here. `Some(None)` if it has gone again.
    pub fn arrival_of(&self, name: &Name) -> Option<Option<Arrival>> {
        let Some(known) = self.known.get(name) else { return Some(None) };
        let is_wanted = self.entries.get(name).is_some_and(|entry| entry.wanted() == known.plan.layout_id());
        let is_stuck = known.missing.is_some() || known.is_answered && self.unplaced().all(|plan| plan.name() != name);
        let is_done = if is_wanted { self.has_settled(name) } else { is_stuck && self.has_closed(name) };
        known.arrival.filter(|_| is_done).map(Some)
    }

    /// Whether the leader has finished with `name`, and each of its tasks here does as it was last told.
    pub fn has_settled(&self, name: &Name) -> bool {
        let Some(entry) = self.entries.get(name) else { return self.has_closed(name) };
        entry.is_at_rest() && self.is_between_rebalances() && self.has_applied(name)
    }

    /// Whether each task of `name` here is parked, or has taken up the present revision and controls.
    pub fn has_applied(&self, name: &Name) -> bool {
        let Some(entry) = self.entries.get(name) else { return true };
        self.members.iter().all(|member| {
            of_topology(&member.assigned, entry.index).all(|(task, assigned)| {
                match (self.plan_for(assigned), member.live.get(task)) {
                    (Some(plan), Some(live)) => {
                        let view = &live.view;
                        let is_current = view.revision == Some(plan.revision()) && view.controls == assigned.controls;
                        assigned.role != Role::Active || is_current && view.status.state != TaskState::Created
                    }
                    (plan, live) => plan.is_none() && live.is_none(),
                }
            })
        })
    }

    /// Whether a worker may have the state of `step` open: it has a task of `topology` whose layout may keep that.
    pub(crate) fn has_open(&self, topology: &Name, step: &Name) -> bool {
        let lacks_step = self
            .plan(topology)
            .filter(|plan| plan.layout().stage_with_state(step).is_none())
            .map(|plan| plan.layout_id());
        let mut open = self.members.iter().flat_map(|member| member.live.values()).map(|live| &live.assigned);
        open.any(|assigned| assigned.id.topology == *topology && Some(assigned.layout) != lacks_step)
    }

    /// Whether no worker has a task of `name` open.
    pub fn has_closed(&self, name: &Name) -> bool {
        self.members.iter().flat_map(|member| member.live.values()).all(|live| live.assigned.id.topology != *name)
    }
}
