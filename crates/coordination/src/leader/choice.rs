//! Which layout a topology should run, and whether it gets there by a plain change or by a rebuild.
//!
//! A layout is **asked for** if the catalog has never seen it, or if a running instance was edited to it from the wanted
//! one. An instance that merely holds an old file asks for nothing (E6, B8).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::group::Group;
use super::lifecycle::{HeldLayouts, TopologyLifecycle, held_layouts};
use crate::{Catalog, ControlAction, DrainStatus, PendingChange, TopologyEntry, Wipe};
use anabranch_types::{
    FormatLevel, Layout, LayoutId, Name, OnEdit, Request, SizedLayout, Sizing, Verdict, Version, judge,
};

/// What the leader would do to run a layout.
enum Outcome {
    /// The topology runs the layout already, so any change that is under way is called off.
    Stay,
    Change(PendingChange),
    Rebuild(Sizing, Box<Verdict>),
    /// The steps concerned, each with the cause, and the whole message if there is one.
    Refuse(BTreeMap<Name, String>, Option<String>),
}

/// The topologies whose edit or rebuild this round may have to judge.
pub fn topologies_to_judge(catalog: &Catalog, group: &Group<'_>) -> BTreeSet<Name> {
    let held = held_layouts(catalog, group);
    let may_change = |entry: &TopologyEntry| {
        let mut layouts = layouts_of(&held, entry).iter().map(|(id, _)| *id);
        let is_wanted_held = layouts.clone().any(|id| id == entry.wanted());
        layouts.any(|id| id != entry.wanted() && (!is_wanted_held || is_asked_for(group, entry, id)))
            || entry.queued.is_some()
            || is_rebuild_outdated(catalog, entry)
    };
    let requests = group.subscriptions().flat_map(|subscription| &subscription.requests);
    let rebuilds = requests.filter(|request| matches!(request.action, ControlAction::Rebuild { .. }));
    let requested = rebuilds.filter_map(|request| catalog.entry(&request.topology));
    catalog.entries().filter(|entry| may_change(entry)).chain(requested).map(|entry| entry.name.clone()).collect()
}

fn layouts_of<'a, 'b>(held: &'b HeldLayouts<'a>, entry: &TopologyEntry) -> &'b [(LayoutId, &'a Layout)] {
    held.get(&entry.name).map_or(&[], Vec::as_slice)
}

fn is_edit(group: &Group<'_>, entry: &TopologyEntry, id: LayoutId) -> bool {
    let mut edits = group.subscriptions().filter_map(|subscription| subscription.edits.get(&id));
    edits.any(|from| from.contains(&entry.wanted()))
}

/// A refused layout stays asked for, since the cause of the refusal may go away.
fn is_asked_for(group: &Group<'_>, entry: &TopologyEntry, id: LayoutId) -> bool {
    is_edit(group, entry, id) || !entry.seen.contains(&id) || entry.refused.contains_key(&id)
}

/// B9: whether an edit has kept the layout that is being built, but changed what the candidate would compute.
pub fn is_rebuild_outdated(catalog: &Catalog, entry: &TopologyEntry) -> bool {
    let Some(rebuild) = entry.rebuild.as_ref().filter(|rebuild| !rebuild.has_switched()) else { return false };
    let Some(description) = catalog.description(rebuild.layout) else { return false };
    let goes_forward = description.logic.as_ref().is_some_and(|logic| logic.on_edit == OnEdit::Forward);
    let replays_for_an_edit =
        rebuild.scope.needs_candidate() && rebuild.layout != entry.layout && entry.unfinished.is_none();
    description.lineage() != rebuild.lineage || goes_forward && replays_for_an_edit
}

impl TopologyLifecycle<'_> {
    /// E6, B8: takes up a layout that is asked for, or falls back to another once the wanted one is abandoned.
    pub(super) fn choose_layout(&mut self, entry: &mut TopologyEntry) {
        if entry.rebuild.as_ref().is_some_and(|rebuild| rebuild.has_switched()) {
            return self.queue_edit(entry);
        }
        self.take_up_best_layout(entry);

        // No edit has replaced the rebuild, but it may have become pointless. Its layout then counts as new again.
        let is_outdated = is_rebuild_outdated(self.catalog, entry);
        let Some(rebuild) = entry.rebuild.clone().filter(|_| is_outdated || self.is_rebuild_abandoned(entry)) else {
            return;
        };
        self.cancel_rebuild(entry);
        if rebuild.layout != entry.layout {
            entry.seen.remove(&rebuild.layout);
            self.take_up_best_layout(entry);
        } else if is_outdated && entry.unfinished.is_none() {
            self.rebuild_on_request(entry, rebuild.scope.is_forced);
        }
    }

    fn take_up_best_layout(&mut self, entry: &mut TopologyEntry) {
        let (wanted, held) = (entry.wanted(), layouts_of(self.held, entry));
        let is_abandoned = self.has_waited_in_vain(entry) && held.iter().all(|(id, _)| *id != wanted);
        let mut candidates = Vec::new();
        for &(id, layout) in held.iter().filter(|(id, _)| *id != wanted) {
            // B11: only a file that is new starts a topology again under a name whose state has moved on.
            let is_asked_for = match entry.renamed_to {
                Some(_) => !entry.seen.contains(&id),
                None => is_asked_for(self.group, entry, id),
            };
            if is_asked_for || is_abandoned {
                let outcome = self.outcome_of(entry, id, layout, is_asked_for);
                candidates.push((is_edit(self.group, entry, id), is_asked_for, id, outcome));
            }
        }

        // Edits go first. The sort is stable, so the most widely held layout wins a tie.
        candidates.sort_by_key(|(is_edit, ..)| !is_edit);
        entry.refused.clear();
        entry.refusals.clear();
        let mut is_chosen = false;
        for (_, is_asked_for, id, outcome) in candidates {
            // A layout that cannot be judged yet must count as new in a later round. One that is passed over must not.
            let Some(outcome) = outcome else {
                entry.seen.retain(|seen| *seen != id || !is_asked_for);
                continue;
            };
            entry.seen.insert(id);
            if let Outcome::Refuse(steps, message) = outcome {
                entry.refused.insert(id, steps);
                entry.refusals.extend(message.map(|message| (id, message)));
            } else if !std::mem::replace(&mut is_chosen, true) {
                // B9: the old file cancels a rebuild, and a third one replaces it.
                self.cancel_rebuild(entry);
                entry.next = None;
                match outcome {
                    Outcome::Change(next) => entry.next = Some(next),
                    Outcome::Rebuild(sizing, verdict) => self.start_rebuild(entry, id, sizing, *verdict),
                    Outcome::Stay | Outcome::Refuse(..) => {}
                }
            }
        }
    }

    /// After its switch a rebuild cannot be called off, so the next edit waits. It is judged when its turn comes.
    fn queue_edit(&self, entry: &mut TopologyEntry) {
        let held = layouts_of(self.held, entry).iter().map(|(id, _)| *id).filter(|id| *id != entry.wanted());
        let asked: Vec<_> = held.filter(|id| is_edit(self.group, entry, *id) || !entry.seen.contains(id)).collect();
        if let Some(id) = asked.iter().min_by_key(|id| !is_edit(self.group, entry, **id)) {
            entry.queued = Some(*id).filter(|id| *id != entry.layout);
        }
        entry.seen.extend(asked);
    }

    /// Whether the wait for the wanted layout is over: the topology has left the assignment, its tasks have been parked
    /// too long, or its drain has stalled.
    fn has_waited_in_vain(&self, entry: &TopologyEntry) -> bool {
        // An unfinished topology has no tasks that could be parked.
        let mut held = layouts_of(self.held, entry).iter();
        let is_stopped = entry.unfinished.is_some() && !held.any(|(id, _)| is_asked_for(self.group, entry, *id));
        let has_timed_out = (entry.target.is_none() || is_stopped && self.group.has_all_reports()) && entry.is_steady()
            || self.group.has_park_timed_out(entry) && entry.next.is_none()
            || self.drain_of(entry) == Some(DrainStatus::Stalled);
        has_timed_out && entry.rebuild.is_none() && entry.renamed_to.is_none()
    }

    /// P6: whether instances have the topology, but none has had the layout that is being built for the park timeout.
    fn is_rebuild_abandoned(&self, entry: &TopologyEntry) -> bool {
        let (Some(rebuild), held) = (&entry.rebuild, layouts_of(self.held, entry)) else { return false };
        let has_timed_out = |tasks: &Arc<TopologyEntry>| tasks.target.is_none() || self.group.has_park_timed_out(tasks);
        !held.is_empty()
            && held.iter().all(|(id, _)| *id != rebuild.layout)
            && self.group.has_all_reports()
            && rebuild.candidate.as_ref().is_none_or(has_timed_out)
    }

    /// E9: the instance checked its file too, but topics and the catalog may have changed since. `None` if this round
    /// cannot tell, as when a topic is missing.
    fn outcome_of(&self, entry: &TopologyEntry, id: LayoutId, layout: &Layout, is_asked_for: bool) -> Option<Outcome> {
        let starts_anew = entry.renamed_to.as_ref().map(|_| Wipe::Reset(None));
        let wipe = entry.next.as_ref().and_then(|next| next.wipe).or(starts_anew);
        if id == entry.layout && wipe.is_none() {
            return Some(Outcome::Stay);
        }
        // If a reset is pending, there is no state left to lose.
        let old = self.catalog.running(entry).filter(|_| wipe.is_none());
        let sizing = self.size(old, layout)?;
        let mut next = PendingChange::to(id, Arc::new(sizing.clone()), wipe);
        let Some(old) = old else { return Some(Outcome::Change(next)) };
        let new = SizedLayout { layout, sizing: &sizing };

        // Release 0.1.0 describes too little to judge by, so its files are checked as that release checks them.
        if self.catalog.description(id).is_none_or(|description| description.logic.is_none()) {
            next.retains_state = !is_asked_for && !self.may_lose(id);
            let mut lost = old.diff(new).lost;
            lost.retain(|step, _| {
                !(self.may_lose(id) || next.retains_state && layout.stage_with_state(step).is_none())
            });
            return Some(if lost.is_empty() { Outcome::Change(next) } else { Outcome::Refuse(lost, None) });
        }

        let verdict = self.judge(entry, id, new, Request::Edit)?;
        if let Some(refusal) = verdict.refusal {
            return Some(Outcome::Refuse(refusal.steps, Some(refusal.message)));
        }
        if verdict.scope.is_some() {
            return Some(Outcome::Rebuild(sizing, Box::new(verdict)));
        }
        (next.retains_state, next.lost) = (!verdict.retained.is_empty(), verdict.lost.into_keys().collect());
        Some(Outcome::Change(next))
    }

    /// Starts a rebuild of the running layout, and returns whether that is allowed.
    pub(super) fn rebuild_on_request(&mut self, entry: &mut TopologyEntry, force: bool) -> bool {
        if !self.is_known(entry) || entry.next.is_some() || entry.rebuild.is_some() || entry.renamed_to.is_some() {
            return false;
        }
        let running = self.catalog.running(entry);
        let verdict = running.and_then(|running| self.judge(entry, entry.layout, running, Request::Rebuild { force }));
        let Some(verdict) = verdict.filter(|verdict| verdict.refusal.is_none()) else { return false };
        self.start_rebuild(entry, entry.layout, Sizing::clone(&entry.sizing), verdict);
        true
    }

    /// The verdict on replacing the running layout by `new`, whose id is `id`. `None` if the round lacks the facts, or if
    /// the change needs a higher format level.
    pub(super) fn judge(
        &self,
        entry: &TopologyEntry,
        id: LayoutId,
        new: SizedLayout<'_>,
        request: Request,
    ) -> Option<Verdict> {
        // A candidate moves a resumed step's state on from the offsets that were kept, so only that candidate can use them.
        let mut facts = self.inputs.facts.get(&entry.name)?.clone();
        for (step, retained) in &mut facts.retained {
            let is_resumed = entry.rebuild.as_ref().is_some_and(|rebuild| rebuild.scope.resumed.contains(step));
            retained.offsets.take_if(|_| is_resumed || !entry.retained_at.contains_key(step));
        }
        let version = |sized, id| Version { sized, description: self.catalog.description(id).map(Arc::as_ref) };
        let verdict = judge(version(self.catalog.running(entry)?, entry.layout), version(new, id), &facts, request);
        let needs_level_2 = new.layout.logic.is_some() || verdict.scope.is_some() && verdict.refusal.is_none();
        (!needs_level_2 || self.catalog.format_level() >= FormatLevel::V2).then_some(verdict)
    }
}
