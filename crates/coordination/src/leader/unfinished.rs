//! B9: how an edit gets past a rebuild that fails after its switch.
//!
//! The dry run of an edit of rows does not reach every step, so one can still fail when there is no old version to go back
//! to. The edit that mends the step must not wait for that rebuild to end. The leader gives the rebuild up, and records
//! its scope as `unfinished`. It has written nothing to the outputs and read no input, so the next rebuild can do the work
//! of both. That rebuild also takes over its publisher, which has the claims for the rows in the outputs (B7).
//!
//! B8: a rebuild is given up in the same way if every copy of its definition is lost while it publishes. It has then read
//! input and written rows. So the next rebuild switches at its last commit, and has no claims, as for any lost version.

use std::collections::BTreeSet;

use super::lifecycle::TopologyLifecycle;
use crate::{KeptPublisher, Phase, TopologyEntry};
use anabranch_types::{LayoutId, Name, RebuildScope, Sizing, Verdict};

impl TopologyLifecycle<'_> {
    /// Gives up a rebuild that has switched and cannot finish, if an edit waits for it.
    pub(super) fn give_up_if_stuck(&self, entry: &mut TopologyEntry) {
        // E6: if no instance has the failing layout any more, an earlier file that they start with counts as the edit.
        let held = self.held.get(&entry.name).filter(|held| held.iter().all(|(id, _)| *id != entry.layout));
        let fallback = held.and_then(|held| held.first()).filter(|_| self.group.has_all_reports()).map(|(id, _)| *id);
        let Some((rebuild, edit)) = entry.rebuild.as_ref().zip(entry.queued.or(fallback)) else { return };
        let has_failed = self.group.subscriptions().any(|subscription| subscription.can_skip.contains(&entry.index));
        let is_stuck = match rebuild.phase {
            Phase::Rederiving => has_failed || rebuild.held_up.is_some(),
            Phase::Publishing => self.is_definition_lost(entry),
            Phase::Building | Phase::Switching | Phase::Closing | Phase::Retiring => false,
        };
        if !is_stuck {
            return;
        }
        let has_published = rebuild.phase == Phase::Publishing;
        entry.queued = Some(edit);
        entry.unfinished = Some(rebuild.scope.clone());
        if let Some(publisher) = &rebuild.publisher {
            let build = publisher.storage().base.clone();
            entry.kept_publisher.get_or_insert(KeptPublisher { build, sizing: Sizing::default() });
        }
        self.cancel_rebuild(entry);
        if has_published {
            entry.discard_kept_publisher();
        }
    }

    /// Starts a rebuild for the unfinished work alone, if the edit that followed needed none or was called off.
    pub(super) fn take_up_unfinished(&mut self, entry: &mut TopologyEntry) {
        let is_left = entry.unfinished.is_some() && entry.rebuild.is_none() && entry.next.is_none();
        if is_left && self.group.subscriptions().any(|subscription| subscription.known.contains(&entry.layout)) {
            let verdict = Verdict { scope: Some(RebuildScope::default()), ..Verdict::default() };
            self.start_rebuild(entry, entry.layout, Sizing::clone(&entry.sizing), verdict);
        }
    }

    /// Widens the `scope` of a rebuild to the layout `id` by what is unfinished, as far as that layout has it.
    pub(super) fn add_unfinished(&self, entry: &TopologyEntry, id: LayoutId, scope: &mut RebuildScope) {
        let logic = self.catalog.description(id).and_then(|description| description.logic.as_ref());
        let Some((left, logic)) = entry.unfinished.as_ref().zip(logic) else { return };
        let present = |steps: &BTreeSet<Name>| -> Vec<Name> {
            steps.iter().filter(|step| logic.steps.contains_key(*step)).cloned().collect()
        };

        // The rebuilt state is complete, but the rows of its closed windows were only in the staging topics.
        for step in present(&(&left.rebuilt - &left.resumed)) {
            scope.partial.extend(left.partial.get(&step).map(|from| (step.clone(), *from)));
            scope.rebuilt.insert(step);
        }
        scope.is_forced |= left.is_forced;
        scope.rederived.extend(present(&left.rederived));
        scope.scratch.extend(present(&left.scratch));
        scope.rescanned.extend(present(&left.rescanned));
        scope.outputs.extend(left.outputs.iter().filter(|topic| logic.outputs.contains_key(*topic)).cloned());
        scope.dead_letters.clone_from(&logic.dead_letters);

        // A step on the rows of a replayed step gets them from the candidate, and so is replayed too.
        let replayed = &scope.rebuilt - &scope.resumed;
        for (id, step) in logic.steps.iter().filter(|(id, _)| scope.rederived.contains(*id)) {
            if !step.upstream.is_disjoint(&replayed) {
                scope.rebuilt.insert(id.clone());
                scope.scratch.extend(step.upstream.iter().cloned());
            }
        }

        // A step is made anew in one way only, and a step that is made anew keeps no running state.
        scope.rederived = &scope.rederived - &scope.rebuilt;
        let made_anew = &(&scope.rebuilt - &scope.resumed) | &scope.rederived;
        scope.scratch = &scope.scratch - &made_anew;
        scope.rescanned = &scope.rescanned - &made_anew;
        // B7: the version that wrote the outputs is gone, and the kept publisher has its claims.
        scope.witnessed.clear();
    }
}
