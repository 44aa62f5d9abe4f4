//! Each topology's lifecycle: which layout it should run, the requests made of it, and when its tasks are recreated.
//!
//! The cluster runs one layout of a topology at a time.
//!
//! A change that needs new tasks is first recorded as the entry's `next`. That revokes the old tasks, except those that
//! drain a dropped repartition topic. Once nobody holds any old task, the entry switches to the new layout, under a new
//! index.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::group::Group;
use crate::{
    Catalog, Cleanup, ControlAction, ControlRequest, DrainStatus, LeaderInputs, PendingChange, Placement, ResetTo,
    TopologyEntry, TopologyIndex, Wipe,
};
use anabranch_types::{Layout, LayoutId, Name, SizedLayout, Sizing, Topic};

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
    let is_wanted = |id, layout: &Layout| catalog.entry(&layout.topology).is_some_and(|entry| entry.wanted() == id);
    let held = held_layouts(catalog, group).into_values().flatten();
    let candidates = held.filter(|(id, layout)| !is_wanted(*id, layout)).map(|(_, layout)| layout);
    let asked = group.subscriptions().flat_map(|subscription| &subscription.requests);
    let asked = asked.filter_map(|request| Some(&**catalog.layout(catalog.entry(&request.topology)?.wanted())?));
    candidates.chain(asked).flat_map(Layout::topics).cloned().collect()
}

/// Admits and advances the topologies in one round.
pub struct TopologyLifecycle<'a> {
    pub catalog: &'a Catalog,
    pub group: &'a Group<'a>,
    pub inputs: &'a LeaderInputs,
    pub held: &'a HeldLayouts<'a>,
    pub unused_index: TopologyIndex,
}

impl TopologyLifecycle<'_> {
    /// Creates entries for the new topologies whose source topics all exist. The others wait, and nothing is recorded
    /// of them.
    pub fn admit(&mut self) -> Vec<TopologyEntry> {
        // The leader has no source of randomness, but no two rounds have the same serials.
        let members = self.group.processes.iter().flat_map(|process| &process.members);
        let incarnation = members.fold(0_u64, |sum, (_, subscription)| sum.wrapping_add(subscription.serial));
        let mut admitted = Vec::new();
        for (name, layouts) in self.held.iter().filter(|(name, _)| self.catalog.entry(name).is_none()) {
            let mut sized = layouts.iter().filter_map(|(id, layout)| Some((*id, self.size(None, layout)?)));
            if let Some((id, sizing)) = sized.next() {
                let passed_over: Vec<_> = sized.map(|(id, _)| id).collect();
                let mut entry = TopologyEntry::new(Name::clone(name), incarnation, self.new_index(), id, sizing);
                entry.seen.extend(passed_over);
                admitted.push(entry);
            }
        }
        admitted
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
        !self.held.contains_key(name) && self.group.subscriptions().count() == self.group.processes.len()
    }

    /// Moves `entry` one step through its lifecycle. If the entry switches layout, this returns where its old tasks
    /// were.
    pub fn advance(&mut self, entry: &mut TopologyEntry) -> Option<InheritedPlacements> {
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

        // Record what holds a pending change up, so that every instance can show it in its status.
        let is_stalled = self.drain_of(entry) == Some(DrainStatus::Stalled) && !self.may_lose(entry.wanted());
        let awaits_resume = entry.controls.paused && entry.next.is_some() && !self.to_drain(entry).is_empty();
        entry.next.iter_mut().for_each(|next| (next.is_stalled, next.awaits_resume) = (is_stalled, awaits_resume));

        // E6, E7: switch only when the old tasks have drained and been released, and the last cleanup is done.
        let is_free = entry.cleanup.is_none() && self.group.holders_of_any(entry.index).is_empty();
        (entry.next.is_some() && is_free && self.to_drain(entry).is_empty()).then(|| self.switch(entry))?
    }

    /// E7: the stages that must still drain before `entry` may switch.
    pub fn to_drain(&self, entry: &TopologyEntry) -> BTreeSet<Name> {
        match self.drain_of(entry) {
            Some(DrainStatus::Empty) => BTreeSet::new(),
            Some(DrainStatus::Stalled) if self.may_lose(entry.wanted()) => BTreeSet::new(),
            _ => self.catalog.pending_diff(entry).map(|diff| diff.draining_stages).unwrap_or_default(),
        }
    }

    /// The status of `entry`'s drain. The status was measured before this round, so it is void if the round has changed
    /// what must be drained.
    fn drain_of(&self, entry: &TopologyEntry) -> Option<DrainStatus> {
        let aim = |entry: &TopologyEntry| entry.next.as_ref().map(|next| (next.layout, next.sizing.clone()));
        let as_examined = self.catalog.entry(&entry.name).is_some_and(|old| aim(old) == aim(entry));
        self.inputs.drains.get(&entry.name).copied().filter(|_| as_examined)
    }

    /// E10: applies an operator's request, at most once. A declined request is not recorded in `handled`, which is how
    /// the instance that asked learns of the refusal.
    fn apply_request(&self, entry: &mut TopologyEntry, request: &ControlRequest) {
        if Some(entry.incarnation) != request.incarnation || entry.handled.contains(&request.id) {
            return;
        }
        let wanted = self.catalog.layout(entry.wanted());
        let recreate = |sizing: Option<Sizing>, wipe| PendingChange {
            layout: entry.wanted(),
            sizing: sizing
                .map_or_else(|| entry.next.as_ref().map_or(&entry.sizing, |next| &next.sizing).clone(), Arc::new),
            wipe,
            retains_state: false,
            is_stalled: false,
            awaits_resume: false,
        };
        match request.action {
            ControlAction::Pause => entry.controls.paused = true,
            ControlAction::Resume => entry.controls.paused = false,
            ControlAction::Restart => entry.controls.restarts += 1,
            ControlAction::Skip
                if !self.group.subscriptions().any(|subscription| subscription.can_skip.contains(&entry.index)) =>
            {
                return;
            }
            ControlAction::Skip => entry.controls.skips += 1,
            ControlAction::Reset(to) => {
                entry.next = Some(recreate(wanted.and_then(|layout| self.size(None, layout)), Some(Wipe::Reset(to))));
            }
            ControlAction::Purge if !self.is_unknown(&entry.name) => return,
            ControlAction::Purge => entry.next = Some(recreate(None, Some(Wipe::Purge))),
            ControlAction::Rebuild { .. } => return,
            ControlAction::Resize => {
                let grown = self.catalog.running(entry).and_then(|old| {
                    let sizing = self.size(Some(old), old.layout).filter(|sizing| sizing != old.sizing)?;
                    old.diff(SizedLayout { layout: old.layout, sizing: &sizing }).lost.is_empty().then_some(sizing)
                });
                if grown.is_some() && entry.next.is_none() {
                    entry.next = Some(recreate(grown, None));
                }
            }
        }
        entry.handled.push(request.id);
        entry.handled.drain(..entry.handled.len().saturating_sub(HANDLED_REQUESTS));
    }

    /// E6: chooses the wanted layout among those that instances hold.
    ///
    /// A layout is a candidate if the catalog has never seen it, or if a running instance was edited to it from the
    /// wanted one. An instance that merely starts with an old file rolls nothing back. But once nobody holds the wanted
    /// layout and the wait for it has timed out, every held layout is a candidate. A candidate that would lose state is
    /// recorded as refused.
    fn choose_layout(&self, entry: &mut TopologyEntry) {
        let (wanted, held) = (entry.wanted(), self.held.get(&entry.name).map_or(&[][..], Vec::as_slice));
        let refused = std::mem::take(&mut entry.refused);
        if held.iter().all(|(id, _)| *id == wanted) {
            return;
        }

        // The wait for the wanted layout is over if the topology has left the assignment, its tasks have been parked
        // too long, or its drain has stalled.
        let timed_out = entry.target.is_none() && entry.is_steady()
            || self.group.processes.iter().any(|process| process.park_timed_out(entry)) && entry.next.is_none()
            || self.drain_of(entry) == Some(DrainStatus::Stalled);
        let is_abandoned = timed_out && held.iter().all(|(id, _)| *id != wanted);
        let is_edit = |id| {
            self.group
                .subscriptions()
                .any(|subscription| subscription.edits.get(id).is_some_and(|from| from.contains(&wanted)))
        };
        let is_asked_for = |id| is_edit(id) || !entry.seen.contains(id) || refused.contains_key(id);

        // Find out what each candidate would lose. If a reset is pending, there is no state left to lose.
        let wipe = entry.next.as_ref().and_then(|next| next.wipe);
        let old = self.catalog.running(entry).filter(|_| wipe.is_none());
        let mut candidates = Vec::new();
        for (id, layout) in held.iter().filter(|(id, _)| *id != wanted && (is_abandoned || is_asked_for(id))) {
            let Some(sizing) = self.size(old, layout) else { continue };
            let retains_state = !is_asked_for(id) && !self.may_lose(*id);
            // E9: the instance checked its file too, but topics and the catalog may have changed since.
            let mut lost = old.map(|old| old.diff(SizedLayout { layout, sizing: &sizing }).lost).unwrap_or_default();
            lost.retain(|step, _| !(self.may_lose(*id) || retains_state && layout.stage_with_state(step).is_none()));
            let next = PendingChange {
                layout: *id,
                sizing: Arc::new(sizing),
                wipe,
                retains_state,
                is_stalled: false,
                awaits_resume: false,
            };
            candidates.push((!is_edit(id), next, lost));
        }

        // Edits go first. The sort is stable, so the most widely held layout wins a tie.
        candidates.sort_by_key(|(is_no_edit, ..)| *is_no_edit);
        // A layout that is passed over must not count as new in a later round.
        entry.seen.extend(candidates.iter().map(|(_, next, _)| next.layout));
        let (allowed, refused): (Vec<_>, Vec<_>) = candidates.into_iter().partition(|(.., lost)| lost.is_empty());
        entry.refused = refused.into_iter().map(|(_, next, lost)| (next.layout, lost)).collect();
        if let Some((_, next, _)) = allowed.into_iter().next() {
            // Going back to the running layout cancels the pending change.
            let is_cancelled = next.layout == entry.layout && wipe.is_none();
            entry.next = (!is_cancelled).then_some(next);
        }
    }

    fn may_lose(&self, layout: LayoutId) -> bool {
        self.group.subscriptions().any(|subscription| subscription.may_lose.contains(&layout))
    }

    /// E8: makes `next` the layout that runs, and notes which internal topics must be deleted before it does.
    fn switch(&mut self, entry: &mut TopologyEntry) -> Option<InheritedPlacements> {
        let (old, new) = (self.catalog.layout(entry.layout)?, self.catalog.layout(entry.wanted())?);
        let diff = self.catalog.pending_diff(entry);
        let next = entry.next.take()?;
        let (changelogs, repartitions) = match diff {
            Some(diff) => (diff.lost.into_keys().collect(), diff.dropped),
            None => (old.steps().cloned().collect(), old.repartitions().cloned().collect()),
        };
        let mut cleanup = Cleanup { changelogs, repartitions, wipe: next.wipe };

        // State that was retained from an abandoned layout is used again if its step returns unchanged, and stays
        // retained if the step is still absent. A changed step or a wipe deletes it.
        let shape = |layout: &Layout, sizing: &Sizing, step: &Name| {
            layout.stage_with_state(step).map(|(stage, signature)| (signature.clone(), sizing.tasks_of(stage)))
        };
        for (step, retained_state) in std::mem::take(&mut entry.retained_state) {
            match shape(new, &next.sizing, &step) {
                None if next.wipe.is_none() => drop(entry.retained_state.insert(step, retained_state)),
                Some(shape) if shape == retained_state && next.wipe.is_none() => {}
                _ => drop(cleanup.changelogs.insert(step)),
            }
        }
        if next.retains_state && next.wipe.is_none() {
            let gone = cleanup.changelogs.extract_if(.., |step| new.stage_with_state(step).is_none());
            entry
                .retained_state
                .extend(gone.filter_map(|step| shape(old, &entry.sizing, &step).map(|shape| (step, shape))));
        }
        entry.cleanup = (cleanup != Cleanup::default()).then_some(cleanup);
        entry.start = match next.wipe {
            Some(Wipe::Reset(to)) => to,
            // Only its partitions have changed, and nothing in the new ones may be skipped.
            _ => (next.layout == entry.layout).then_some(ResetTo::Earliest),
        };
        (entry.index, entry.layout, entry.sizing) = (self.new_index(), next.layout, next.sizing);

        // A new stage inherits the placements of the old stage that had its state, or else of the one with its name.
        let target = entry.target.take()?;
        let placements = new.stages.iter().map(|(name, stage)| {
            let old_name =
                stage.state.keys().find_map(|step| old.stage_with_state(step)).map_or(name, |(old_name, _)| old_name);
            let before = old.stages.keys().position(|old| old == old_name).and_then(|at| target.get(at));
            before.cloned().unwrap_or_default()
        });
        Some(placements.collect())
    }

    fn size(&self, old: Option<SizedLayout<'_>>, layout: &Layout) -> Option<Sizing> {
        let partitions_of = |topic: &Topic| self.inputs.partitions.get(topic).copied();
        old.map_or_else(|| layout.size(partitions_of), |old| old.size_next(layout, partitions_of)).ok()
    }

    fn new_index(&mut self) -> TopologyIndex {
        let next = TopologyIndex(self.unused_index.0 + 1);
        std::mem::replace(&mut self.unused_index, next)
    }
}
