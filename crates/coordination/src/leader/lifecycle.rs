//! Each topology's lifecycle: which layout it should run, the requests made of it, and when its tasks are recreated.
//!
//! The cluster runs one layout of a topology at a time.
//!
//! A change that needs new tasks is first recorded as the entry's `next`. That revokes the old tasks, except those that
//! drain a dropped repartition topic. Once nobody holds any old task, the entry switches to the new layout, under a new
//! index. An edit that makes state anew is recorded as the entry's `rebuild` instead, and the old tasks run on.
//!
//! [`TopologyLifecycle`] has its other methods in these files:
//!
//! | File | What it decides |
//! |---|---|
//! | `choice.rs` | Which layout is wanted, and whether it needs a rebuild |
//! | `rebuild.rs` | When a rebuild goes from one phase to the next |
//! | `unfinished.rs` | How an edit gets past a rebuild that has failed after its switch |
//! | `switch.rs` | What becomes of the state when the layout changes |
//! | `builds.rs` | The names of builds, and which topics are garbage |
//! | `rename.rs` | When a new name takes over an old one's state |

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::builds::last_build_taken;
use super::choice::is_rebuild_outdated;
use super::group::Group;
use crate::{
    Catalog, ControlAction, ControlRequest, DrainStatus, LeaderInputs, PendingChange, Placement, ProgressMove,
    TopologyEntry, TopologyIndex, Wipe,
};
use anabranch_types::{Layout, LayoutId, Name, SizedLayout, Sizing, Storage, Topic};

/// Enough to outlast the few rounds in which a request is sent again.
const HANDLED_REQUESTS: usize = 16;

/// For each topology, the layouts that instances hold, the most widely held first.
pub type HeldLayouts<'a> = BTreeMap<&'a Name, Vec<(LayoutId, &'a Layout)>>;

/// By stage and partition, the placements of the previous layout's tasks. The new tasks start from them, to stay near
/// their state.
pub type InheritedPlacements = Vec<Vec<Placement>>;

pub fn held_layouts<'a>(catalog: &'a Catalog, group: &Group<'_>) -> HeldLayouts<'a> {
    let mut holders: BTreeMap<LayoutId, usize> = BTreeMap::new();
    for id in group.subscriptions().flat_map(|subscription| &subscription.known) {
        *holders.entry(*id).or_default() += 1;
    }
    let mut holders: Vec<_> = holders.into_iter().collect();
    holders.sort_by_key(|(_, count)| Reverse(*count));
    let mut held = HeldLayouts::new();
    for (id, layout) in holders.into_iter().filter_map(|(id, _)| Some((id, &**catalog.layout(id)?))) {
        held.entry(&layout.topology).or_default().push((id, layout));
    }
    held
}

/// The topics of every layout that this round may have to size.
pub fn topics_to_size(catalog: &Catalog, group: &Group<'_>) -> BTreeSet<Topic> {
    // A queued layout has not been sized yet, and that of a rebuild is sized again if the rebuild is replaced.
    let is_wanted = |id, layout: &Layout| {
        let is_sized = |entry: &&Arc<TopologyEntry>| entry.queued.is_none() && !is_rebuild_outdated(catalog, entry);
        catalog.entry(&layout.topology).filter(is_sized).is_some_and(|entry| entry.wanted() == id)
    };
    let held = held_layouts(catalog, group).into_values().flatten();
    let candidates = held.filter(|(id, layout)| !is_wanted(*id, layout)).map(|(_, layout)| layout);
    let asked = group.subscriptions().flat_map(|subscription| &subscription.requests);
    let asked = asked.filter_map(|request| Some(&**catalog.layout(catalog.entry(&request.topology)?.wanted())?));
    let rebuilds = catalog.entries().filter_map(|entry| entry.rebuild.as_ref());
    let outputs = rebuilds.filter(|rebuild| rebuild.lacks_publisher()).flat_map(|rebuild| rebuild.scope.published());
    candidates.chain(asked).flat_map(Layout::topics).chain(outputs).cloned().collect()
}

/// Admits and advances the topologies in one round.
pub struct TopologyLifecycle<'a> {
    pub catalog: &'a Catalog,
    pub group: &'a Group<'a>,
    pub inputs: &'a LeaderInputs,
    pub held: &'a HeldLayouts<'a>,
    pub unused_index: TopologyIndex,
    pub moves: Vec<ProgressMove>,
}

impl TopologyLifecycle<'_> {
    /// Creates entries for the new topologies whose source topics all exist. The others wait, and nothing is recorded
    /// of them. So do those that `is_renamed` says will take over another's entry.
    pub fn admit(&mut self, is_renamed: impl Fn(&Name) -> bool) -> Vec<TopologyEntry> {
        let incarnation = self.incarnation();
        let mut admitted = Vec::new();
        for (name, layouts) in
            self.held.iter().filter(|(name, _)| self.catalog.entry(name).is_none() && !is_renamed(name))
        {
            let mut sized = layouts.iter().filter_map(|(id, layout)| Some((*id, self.size(None, layout)?)));
            if let Some((id, sizing)) = sized.next() {
                let passed_over: Vec<_> = sized.map(|(id, _)| id).collect();
                let mut entry = TopologyEntry::new(Name::clone(name), incarnation, self.new_index(), id, sizing);
                entry.seen.extend(passed_over);
                // B11: an earlier topology of this name may have been renamed, and have taken the name's topics along.
                if last_build_taken(self.catalog, name).is_some() {
                    entry.storage = Some(Arc::new(Storage::of(&self.new_build(&mut entry))));
                }
                admitted.push(entry);
            }
        }
        admitted
    }

    /// The leader has no source of randomness, but no two rounds have the same serials.
    pub(super) fn incarnation(&self) -> u64 {
        let members = self.group.processes.iter().flat_map(|process| &process.members);
        members.fold(0, |sum, (_, subscription)| sum.wrapping_add(subscription.serial))
    }

    /// The topologies that are to be purged and never ran, so that the catalog has only their layouts and descriptions.
    pub fn purged_without_entry(&self) -> BTreeSet<&Name> {
        let requests = self.group.subscriptions().flat_map(|subscription| &subscription.requests);
        let purges = requests.filter(|request| request.action == ControlAction::Purge && request.incarnation.is_none());
        let names = purges.map(|request| &request.topology);
        names.filter(|name| self.catalog.entry(name).is_none() && self.is_unknown(name)).collect()
    }

    /// Whether it is certain that no process knows the topology. A process whose reporting member is absent might.
    fn is_unknown(&self, name: &Name) -> bool {
        !self.held.contains_key(name) && self.group.has_all_reports()
    }

    /// Moves `entry` one step through its lifecycle. If the entry switches layout, this returns where its old tasks
    /// were.
    pub fn advance(&mut self, entry: &mut TopologyEntry) -> Option<InheritedPlacements> {
        self.note_releases(entry);
        let requests = self.group.subscriptions().flat_map(|subscription| &subscription.requests);
        for request in requests.filter(|request| request.topology == entry.name).collect::<Vec<_>>() {
            self.apply_request(entry, request);
        }

        // A purge that is under way cannot be called off by a file that arrives.
        let is_purged = |wipe| wipe == Some(Wipe::Purge);
        if entry.cleanup.as_ref().is_some_and(|cleanup| is_purged(cleanup.wipe)) {
            return None;
        }
        if !entry.next.as_ref().is_some_and(|next| is_purged(next.wipe)) {
            self.choose_layout(entry);
        }

        if let Some(inherited) = self.advance_rebuild(entry) {
            return Some(inherited);
        }
        self.give_up_if_stuck(entry);
        // The edit that has waited for a rebuild to end now counts as new.
        if let Some(queued) = entry.queued.take_if(|_| entry.rebuild.is_none()) {
            entry.seen.remove(&queued);
            self.choose_layout(entry);
        }

        self.take_up_unfinished(entry);

        // Record what holds a pending change up, so that every instance can show it in its status.
        let is_stalled = self.drain_of(entry) == Some(DrainStatus::Stalled) && !self.may_lose(entry.wanted());
        let awaits_resume = entry.controls.paused && entry.next.is_some() && !self.to_drain(entry).is_empty();
        entry.next.iter_mut().for_each(|next| (next.is_stalled, next.awaits_resume) = (is_stalled, awaits_resume));

        // E6, E7: switch only when the old tasks have drained and been released, and the last cleanup is done.
        let is_released = self.group.holders_of_any(entry.index).is_empty() && entry.garbage.held_by.is_empty();
        let is_free = is_released && entry.cleanup.is_none();
        (entry.next.is_some() && is_free && self.to_drain(entry).is_empty()).then(|| self.switch(entry))?
    }

    /// E7: the stages that must still drain before `entry` may switch.
    pub fn to_drain(&self, entry: &TopologyEntry) -> BTreeSet<Name> {
        match self.drain_of(entry) {
            // No input has been read since the last switch drained the topics, and their rows will be derived again.
            _ if entry.unfinished.is_some() => BTreeSet::new(),
            Some(DrainStatus::Empty) => BTreeSet::new(),
            Some(DrainStatus::Stalled) if self.may_lose(entry.wanted()) => BTreeSet::new(),
            _ => self.catalog.pending_diff(entry).map(|diff| diff.draining_stages).unwrap_or_default(),
        }
    }

    /// The status of `entry`'s drain. The status was measured before this round, so it is void if the round has changed
    /// what must be drained.
    pub(super) fn drain_of(&self, entry: &TopologyEntry) -> Option<DrainStatus> {
        let aim = |entry: &TopologyEntry| entry.next.as_ref().map(|next| (next.layout, next.sizing.clone()));
        let as_examined = self.catalog.entry(&entry.name).is_some_and(|old| aim(old) == aim(entry));
        self.inputs.drains.get(&entry.name).copied().filter(|_| as_examined)
    }

    /// E10: applies an operator's request, at most once. A declined request is not recorded in `handled`, which is how
    /// the instance that asked learns of the refusal.
    fn apply_request(&mut self, entry: &mut TopologyEntry, request: &ControlRequest) {
        if Some(entry.incarnation) != request.incarnation || entry.handled.contains(&request.id) {
            return;
        }
        let can_skip = entry
            .with_nested()
            .any(|tasks| self.group.subscriptions().any(|subscription| subscription.can_skip.contains(&tasks.index)));
        match request.action {
            ControlAction::Pause => entry.controls.paused = true,
            ControlAction::Resume => entry.controls.paused = false,
            ControlAction::Restart => entry.controls.restarts += 1,
            ControlAction::Skip if !can_skip => return,
            ControlAction::Skip => entry.controls.skips += 1,
            ControlAction::Reset(to) => self.begin_wipe(entry, Wipe::Reset(to)),
            ControlAction::Purge if !self.is_unknown(&entry.name) => return,
            ControlAction::Purge => self.begin_wipe(entry, Wipe::Purge),
            ControlAction::Rebuild { force } => {
                if !self.rebuild_on_request(entry, force) {
                    return;
                }
            }
            // The two versions of a rebuild must keep their partitions. The instance asks again afterwards.
            ControlAction::Resize if entry.next.is_some() || entry.rebuild.is_some() || entry.renamed_to.is_some() => {}
            ControlAction::Resize => {
                let grown = self.catalog.running(entry).and_then(|old| {
                    let sizing = self.size(Some(old), old.layout).filter(|sizing| sizing != old.sizing)?;
                    old.diff(SizedLayout { layout: old.layout, sizing: &sizing }).lost.is_empty().then_some(sizing)
                });
                entry.next = grown.map(|sizing| PendingChange::to(entry.layout, Arc::new(sizing), None));
            }
        }
        entry.handled.push(request.id);
        entry.handled.drain(..entry.handled.len().saturating_sub(HANDLED_REQUESTS));
    }

    /// Calls off any rebuild, since no state will be left to rebuild. A reset starts again with the wanted layout.
    fn begin_wipe(&self, entry: &mut TopologyEntry, wipe: Wipe) {
        let wanted = entry.wanted();
        let layout = self.catalog.layout(wanted).filter(|_| wipe != Wipe::Purge);
        let (layout, sizing) = match (layout.and_then(|layout| self.size(None, layout)), &entry.next) {
            (Some(sizing), _) => (wanted, Arc::new(sizing)),
            (None, Some(next)) => (next.layout, next.sizing.clone()),
            (None, None) => (entry.layout, entry.sizing.clone()),
        };
        // A wanted layout that cannot be sized now counts as new once it can.
        entry.seen.retain(|seen| *seen != wanted || wanted == layout);
        self.cancel_rebuild(entry);
        entry.next = Some(PendingChange::to(layout, sizing, Some(wipe)));
        (entry.queued, entry.unfinished) = (None, None);
        entry.discard_kept_publisher();
    }

    pub(super) fn may_lose(&self, layout: LayoutId) -> bool {
        self.group.subscriptions().any(|subscription| subscription.may_lose.contains(&layout))
    }

    pub(super) fn size(&self, old: Option<SizedLayout<'_>>, layout: &Layout) -> Option<Sizing> {
        let partitions_of = |topic: &Topic| self.inputs.partitions.get(topic).copied();
        old.map_or_else(|| layout.size(partitions_of), |old| old.size_next(layout, partitions_of)).ok()
    }

    pub(super) fn new_index(&mut self) -> TopologyIndex {
        let next = TopologyIndex(self.unused_index.0 + 1);
        std::mem::replace(&mut self.unused_index, next)
    }
}
