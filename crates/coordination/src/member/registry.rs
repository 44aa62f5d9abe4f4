//! The definitions that an instance holds, and how far the leader has heard of each.
//!
//! The registry is keyed by name and layout, so it can hold several versions of one topology. One of them is *current*:
//! the instance reports it to the leader and runs it. The others are *retired*, and run only to drain (E7) or while a rebuild needs them
//! (B8).

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::{AssignedTask, MemberEvent};
use crate::{Catalog, CatalogChange, ProcessSubscription, TopologyEntry, TopologyIndex};
use anabranch_types::{Description, Layout, LayoutId, Name, OnEdit, Revision, Topic};

/// What coordination must know of a compiled topology. The plan `P` is only handed on to the workers.
pub struct Definition<P> {
    pub plan: Arc<P>,
    pub layout: Arc<Layout>,
    pub layout_id: LayoutId,
    pub revision: Revision,
    pub description: Arc<Description>,
    /// The file says `on_state_loss: allow`.
    pub allows_state_loss: bool,
    /// The file's own number of standbys, if it has one.
    pub standbys: Option<u32>,
}

/// A change to the set of definitions that an instance has.
pub enum RegistryChange<P> {
    /// Adds a topology, or replaces its current definition.
    Define(Definition<P>),
    /// Adds an earlier definition, which an instance that has just started can drain with.
    Retire(Definition<P>),
    Remove(Name),
}

/// One layout of one topology, with the latest revision that the instance has of it.
pub struct TopologyVersion<P> {
    pub definition: Definition<P>,
    /// `None` until the layout has either found parked tasks or been through a rebalance.
    pub arrival: Option<Arrival>,
    /// A topic that the layout reads, and that does not exist.
    pub missing_topic: Option<Topic>,
    /// Why none of the topology's tasks may go on.
    pub(super) fault: Option<Arc<str>>,
    /// The catalog has the layout, so a leader without the file can place its tasks. Only then is it reported.
    pub(super) is_published: bool,
    /// The catalog has this revision's description.
    is_described: bool,
    /// The leader has answered a subscription that named the layout.
    pub(super) is_answered: bool,
    /// The layouts that this one has replaced since the leader last heard of the topology.
    pub(super) edited_from: BTreeSet<LayoutId>,
    /// An edit has changed something that only the leader can act on. The leader reads that from the description, so the
    /// instance rejoins only once the description is published.
    concerns_leader: bool,
    /// B4: the version is retired, and its tasks run on because a rebuild is under way, or may be about to start.
    runs_on: bool,
    /// `None` for the current version. Among retired versions, the one that was retired last has the highest number.
    retirement: Option<u64>,
}

/// How a new layout came to run here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// P4.
    Unparked { tasks: usize },
    /// P5.
    Rebalanced { generation: i32 },
}

/// The versions of each topology that this instance can run.
pub struct TopologyRegistry<P> {
    versions: BTreeMap<(Name, LayoutId), TopologyVersion<P>>,
    retirements: u64,
    /// Since the reporting member last joined, an edit has changed a setting that only the leader can act on.
    pub(super) has_unreported_settings: bool,
}

impl<P> Definition<P> {
    pub fn name(&self) -> &Name {
        &self.layout.topology
    }
}

impl<P> TopologyRegistry<P> {
    pub(super) fn new() -> Self {
        Self { versions: BTreeMap::new(), retirements: 0, has_unreported_settings: false }
    }

    /// The definition to run `task` with. Without one, the task is parked (P3).
    pub fn definition_for(&self, task: &AssignedTask) -> Option<&Definition<P>> {
        let version = self.versions.get(&(task.id.topology.clone(), task.layout))?;
        let may_run = match task.lineage {
            // B9: a candidate's state must come from one logic. An edit that changes it makes the leader start again.
            Some(lineage) => version.is_current() && version.definition.description.lineage() == lineage,
            None if version.is_current() => true,
            // B8, P7: the old version runs on after an edit, and stops when the file is removed.
            None if task.runs_retired || version.runs_on && task.drains.is_none() => {
                self.current(&task.id.topology).is_some()
            }
            // E7.
            None => task.drains.is_some(),
        };
        may_run.then_some(&version.definition)
    }

    /// The definition of `name` with this layout, whether it is current or retired.
    pub fn version(&self, name: &Name, layout: LayoutId) -> Option<&Definition<P>> {
        self.versions.get(&(name.clone(), layout)).map(|version| &version.definition)
    }

    pub fn current(&self, name: &Name) -> Option<&TopologyVersion<P>> {
        self.versions_of(name).find(|version| version.is_current())
    }

    /// The current version of each topology, in order of name.
    pub fn current_versions(&self) -> impl Iterator<Item = &TopologyVersion<P>> {
        self.versions.values().filter(|version| version.is_current())
    }

    /// The name of every version, current or retired. A name can occur more than once.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.versions.keys().map(|(name, _)| name)
    }

    /// Whether this instance had the layout that the cluster runs for `name`, and has since replaced or removed it.
    pub fn has_retired(&self, name: &Name) -> bool {
        self.versions_of(name).any(|version| !version.is_current())
    }

    /// The definitions that the catalog does not describe yet, each with the records that would describe it.
    pub fn unpublished(&self) -> impl Iterator<Item = (&Definition<P>, Vec<CatalogChange>)> {
        self.current_versions().filter(|version| !(version.is_published && version.is_described)).map(|version| {
            let definition = &version.definition;
            let layout = (!version.is_published).then(|| CatalogChange::Layout(definition.layout.clone()));
            (
                definition,
                layout.into_iter().chain([CatalogChange::Description(definition.description.clone())]).collect(),
            )
        })
    }

    /// Makes `definition` its topology's current version. `entry` is the topology as of the last rebalance, and
    /// `has_joined` says whether the instance has been in the group since it started.
    pub(super) fn define(
        &mut self,
        definition: Definition<P>,
        catalog: &Catalog,
        entry: Option<&TopologyEntry>,
        has_joined: bool,
    ) -> Option<MemberEvent> {
        let (topology, layout, revision) = (definition.name().clone(), definition.layout_id, definition.revision);
        // E5: if the recorded revision cannot be compared, the only effect is that the description is published again.
        let is_described = catalog.description(layout).is_some_and(|recorded| recorded.is_of(revision));

        // E3: with the same layout, the tasks stay assigned and are handed the new plan.
        if let Some(version) = self.current_with_layout(&topology, layout) {
            version.is_described = is_described;
            let old = std::mem::replace(&mut version.definition, definition);
            let new = &version.definition;
            let is_held_back = entry.is_some_and(|entry| entry.next.is_some() || !entry.refused.is_empty());
            let now_allows_loss = new.allows_state_loss && !old.allows_state_loss;
            // Other logic may end a refusal, or change what a rebuild must compute.
            let awaits_verdict = entry.is_some_and(|entry| entry.refused.contains_key(&layout));
            let has_other_logic = old.description.logic != new.description.logic;
            version.concerns_leader |= old.standbys != new.standbys
                || is_held_back && now_allows_loss
                || has_other_logic && (awaits_verdict || changes_rebuild(entry, new));
            if is_described && std::mem::take(&mut version.concerns_leader) {
                self.has_unreported_settings = true;
            }
            // E2: the same revision is no edit.
            return (old.revision != revision).then_some(MemberEvent::Edited { topology, revision, new_layout: None });
        }

        // E6: another layout is a new definition. The leader must be able to tell an edit on a running instance, which
        // may be a revert, from an old file that an instance started with.
        let mut edited_from = BTreeSet::new();
        let event = if let Some(old) = self.retire_current(&topology) {
            edited_from = std::mem::take(&mut old.edited_from);
            edited_from.insert(old.definition.layout_id);
            // B4: the edit may need a rebuild, so the old tasks do not stop while the leader has yet to answer.
            old.runs_on = old.definition.layout.logic != definition.layout.logic;
            MemberEvent::Edited { topology: topology.clone(), revision, new_layout: Some(layout) }
        } else {
            // A file that was removed and then put back in another form is an edit too.
            let last = self.versions_of(&topology).max_by_key(|version| version.retirement);
            edited_from.extend(last.filter(|_| has_joined).map(|version| version.definition.layout_id));
            MemberEvent::Added { topology: topology.clone(), revision }
        };
        // The leader judges a layout by its description, so it must not hear of the layout while that is out of date.
        let is_judged = entry.is_some_and(|entry| entry.wanted() == layout);
        let is_published = catalog.layout(layout).is_some() && (is_described || is_judged);
        let concerns_leader = !is_described && changes_rebuild(entry, &definition);
        let version = TopologyVersion {
            is_published,
            is_described,
            edited_from,
            concerns_leader,
            ..TopologyVersion::new(definition)
        };
        self.versions.insert((topology, layout), version);
        Some(event)
    }

    /// Retires the current version of `name`, if there is one, and returns it.
    pub(super) fn retire_current(&mut self, name: &Name) -> Option<&mut TopologyVersion<P>> {
        self.retirements += 1;
        let retirement = Some(self.retirements);
        let version = self.current_mut(name)?;
        version.retirement = retirement;
        Some(version)
    }

    /// Adds `definition` as a retired version, unless its layout is the current one.
    pub(super) fn add_retired(&mut self, definition: Definition<P>) {
        let key = (definition.name().clone(), definition.layout_id);
        if self.current_with_layout(&key.0, key.1).is_none() {
            self.retirements += 1;
            let retirement = Some(self.retirements);
            self.versions.insert(key, TopologyVersion { retirement, ..TopologyVersion::new(definition) });
        }
    }

    /// Forgets the retired versions that neither a drain nor a rebuild can need.
    pub(super) fn forget_unused(&mut self, entries: &BTreeMap<Name, Arc<TopologyEntry>>) {
        self.versions.retain(|(name, layout), version| {
            let is_used = |entry: &Arc<TopologyEntry>| match &entry.rebuild {
                Some(rebuild) => [entry.layout, rebuild.layout].contains(layout),
                None => entry.target.is_some() && entry.layout == *layout,
            };
            version.is_current() || entries.get(name).is_some_and(is_used)
        });
    }

    /// B4: decides which retired versions run on, now that the leader has answered. `entries` are those of that round.
    pub(super) fn note_rebuilds(&mut self, entries: &BTreeMap<Name, Arc<TopologyEntry>>) {
        let unanswered = self.current_versions().filter(|version| !version.is_answered && version.arrival.is_none());
        let unanswered: BTreeSet<_> = unanswered.map(|version| version.definition.name().clone()).collect();
        for ((name, _), version) in self.versions.iter_mut().filter(|(_, version)| !version.is_current()) {
            // The tasks say so too, but the other members here may not have had their assignments yet.
            let is_rebuilt = entries.get(name).is_some_and(|entry| entry.rebuild.is_some());
            version.runs_on = is_rebuilt || version.runs_on && unanswered.contains(name);
        }
    }

    /// The candidates whose layout is current here, but with another lineage.
    pub(super) fn candidates_of_other_lineage<'a>(
        &'a self,
        entries: &'a BTreeMap<Name, Arc<TopologyEntry>>,
    ) -> impl Iterator<Item = TopologyIndex> + 'a {
        entries.values().filter_map(|entry| {
            let (rebuild, definition) = (entry.rebuild.as_ref()?, &self.current(&entry.name)?.definition);
            let differs = definition.layout_id == rebuild.layout && definition.description.lineage() != rebuild.lineage;
            Some(rebuild.candidate.as_ref().filter(|_| differs)?.index)
        })
    }

    /// Notes that the catalog now describes this revision of this layout.
    pub(super) fn note_published(&mut self, name: &Name, layout: LayoutId, revision: Revision) {
        if let Some(version) = self.current_mut(name) {
            version.is_published |= version.definition.layout_id == layout;
            version.is_described |= version.definition.revision == revision;
            if version.is_described && std::mem::take(&mut version.concerns_leader) {
                self.has_unreported_settings = true;
            }
        }
    }

    /// P1: fills in what `subscription` says of the definitions here.
    pub(super) fn report(&self, entries: &BTreeMap<Name, Arc<TopologyEntry>>, subscription: &mut ProcessSubscription) {
        for ((name, layout), version) in &self.versions {
            if !version.is_current() {
                subscription.retired.insert(*layout);
                // B4: the old version keeps its standbys during a rebuild.
                let standbys = version.definition.standbys.filter(|_| self.current(name).is_some());
                subscription.standbys_of.extend(standbys.map(|count| (*layout, count)));
            } else if version.is_published {
                subscription.known.insert(*layout);
                if !version.edited_from.is_empty() {
                    subscription.edits.insert(*layout, version.edited_from.clone());
                }
                subscription.standbys_of.extend(version.definition.standbys.map(|count| (*layout, count)));
                let runs = entries.get(name).is_some_and(|entry| entry.layout == *layout && entry.next.is_none());
                if version.definition.allows_state_loss && !runs {
                    subscription.may_lose.insert(*layout);
                }
            }
        }
    }

    /// P9: notes that the leader has answered a subscription that named `layouts`. A definition that arrived after the
    /// subscription was sent stays unanswered, so P5 still applies to it.
    pub(super) fn note_answered(&mut self, layouts: &BTreeSet<LayoutId>, generation: i32) {
        for version in self.current_versions_mut() {
            if version.is_published && layouts.contains(&version.definition.layout_id) {
                version.is_answered = true;
                version.edited_from.clear();
                version.arrival.get_or_insert(Arrival::Rebalanced { generation });
            }
        }
    }

    /// Clears what a rebalance has settled. `earlier` has the entries as of the rebalance before.
    pub(super) fn note_catalog(&mut self, catalog: &Catalog, earlier: &BTreeMap<Name, Arc<TopologyEntry>>) {
        for version in self.current_versions_mut() {
            let layout = version.definition.layout_id;
            if let Some(entry) = catalog.entry(version.definition.name()) {
                // The leader takes a layout up only if all its topics exist.
                version.missing_topic.take_if(|_| entry.seen.contains(&layout));
                // A new index means new tasks, as after a reset.
                version.fault.take_if(|_| earlier.get(&entry.name).is_some_and(|old| old.index != entry.index));
            }
            // A purge may have deleted a layout that was being published just then.
            if catalog.layout(layout).is_none() {
                (version.is_published, version.is_answered) = (false, false);
            }
        }
    }

    pub(super) fn current_versions_mut(&mut self) -> impl Iterator<Item = &mut TopologyVersion<P>> {
        self.versions.values_mut().filter(|version| version.is_current())
    }

    pub(super) fn current_with_layout(&mut self, name: &Name, layout: LayoutId) -> Option<&mut TopologyVersion<P>> {
        self.versions.get_mut(&(name.clone(), layout)).filter(|version| version.is_current())
    }

    fn current_mut(&mut self, name: &Name) -> Option<&mut TopologyVersion<P>> {
        self.versions.range_mut(keys_of(name)).map(|(_, version)| version).find(|version| version.is_current())
    }

    fn versions_of(&self, name: &Name) -> impl Iterator<Item = &TopologyVersion<P>> + use<'_, P> {
        self.versions.range(keys_of(name)).map(|(_, version)| version)
    }
}

impl<P> TopologyVersion<P> {
    fn new(definition: Definition<P>) -> Self {
        Self {
            definition,
            arrival: None,
            missing_topic: None,
            fault: None,
            is_published: false,
            is_described: false,
            is_answered: false,
            edited_from: BTreeSet::new(),
            concerns_leader: false,
            runs_on: false,
            retirement: None,
        }
    }

    fn is_current(&self) -> bool {
        self.retirement.is_none()
    }

    /// Whether the leader has heard of the layout and has not taken it up, which a missing topic would explain. `entry`
    /// is the topology's record in the catalog.
    pub fn is_unplaced(&self, entry: Option<&TopologyEntry>) -> bool {
        self.is_answered && !entry.is_some_and(|entry| entry.seen.contains(&self.definition.layout_id))
    }

    /// Whether the leader has heard of the layout and has taken it up, even if only to refuse it or pass it over.
    pub fn is_taken_up(&self, entry: Option<&TopologyEntry>) -> bool {
        self.is_answered && !self.is_unplaced(entry)
    }
}

/// B9: whether `definition` has the layout that `entry` is building, and the leader may have to build something else.
fn changes_rebuild<P>(entry: Option<&TopologyEntry>, definition: &Definition<P>) -> bool {
    let Some(rebuild) = entry.and_then(|entry| entry.rebuild.as_ref()) else { return false };
    let goes_forward = definition.description.logic.as_ref().is_some_and(|logic| logic.on_edit == OnEdit::Forward);
    let is_unassigned = rebuild.candidate.as_ref().is_some_and(|candidate| candidate.target.is_none());
    !rebuild.has_switched()
        && rebuild.layout == definition.layout_id
        && (rebuild.lineage != definition.description.lineage() || goes_forward || is_unassigned)
}

fn keys_of(name: &Name) -> RangeInclusive<(Name, LayoutId)> {
    (name.clone(), LayoutId(u64::MIN))..=(name.clone(), LayoutId(u64::MAX))
}
