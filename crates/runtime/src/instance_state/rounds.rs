//! How a member's round goes: its join, and what it does with the leader's answer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::{Arrival, AssignedTask, InstanceState, MemberState};
use crate::EventKind;
use crate::event_log::tasks;
use anabranch_coordination::{Assignment, Catalog, Peer, Role, SubscriptionSummary, TaskKey};
use anabranch_log::Membership;
use anabranch_types::LayoutId;

impl MemberState {
    pub(super) fn is_stable(&self) -> bool {
        self.sent.is_none() && self.has_been_answered
    }
}

impl InstanceState {
    /// A process joins with all that it starts with, so that the leader places it all at once.
    pub(crate) fn may_join(&self, worker: u16) -> bool {
        self.member(worker).generation.is_some() || self.known.values().all(|known| known.is_published)
    }

    pub(crate) fn joined(&mut self, worker: u16, membership: Membership, leads: bool) {
        // The group keeps a static member that misses a round, and the leader may then give its tasks away.
        let missed_a_round =
            self.member(worker).membership.as_ref().is_some_and(|last| last.generation + 1 < membership.generation);
        if missed_a_round && self.config.instance_id.is_some() {
            self.lose_tasks(worker, self.ownership_epoch(worker), "it missed a rebalance");
        }
        let member = self.member_mut(worker);
        (member.generation, member.has_led) = (Some(membership.generation), leads);
        member.membership = Some(membership);
        member.group_replies += 1;
    }

    /// Rises with each join and each sync. The generation need not: a coordinator that restarts during a round gives
    /// the same number again.
    pub(crate) fn group_replies(&self, worker: u16) -> u64 {
        self.member(worker).group_replies
    }

    /// Ends a round. `catalog` has been read as far as the assignment asks.
    pub(crate) fn synced(&mut self, worker: u16, assignment: Assignment, catalog: &Catalog) {
        self.member_mut(worker).group_replies += 1;
        let Some(sent) = self.member_mut(worker).sent.take() else { return };
        if sent.ownership_epoch != self.member(worker).ownership_epoch {
            return;
        }
        // A static member that restarts is given its old assignment, whatever it has just reported.
        let fits = |old: SubscriptionSummary| {
            let is_listed = |peer: &Peer| peer.url == self.config.url;
            let new = sent.subscription;
            (old.worker_id, old.workers, old.standbys) == (new.worker_id, new.workers, new.standbys)
                && catalog.roster().get(&old.worker_id.process).is_some_and(is_listed)
                // The leader may have been this process, and have had a change to see through.
                && catalog.entries().all(|entry| entry.is_steady())
        };
        let is_answered = assignment.answers == Some(sent.subscription);
        let kept = assignment.answers.filter(|old| sent.is_first && fits(*old));
        let mut assigned = assigned_tasks(&assignment, catalog);
        let granted = assigned.len();
        let siblings = || (0..).zip(&self.members).filter(|(number, _)| *number != worker);
        assigned.retain(|task, _| siblings().all(|(_, sibling)| !sibling.assigned.contains_key(task)));

        let member = self.member_mut(worker);
        member.must_rejoin |= !is_answered && kept.is_none() || assigned.len() < granted;
        member.has_been_answered |= is_answered || kept.is_some();
        (member.assigned, member.synced) = (assigned, member.generation.unwrap_or(0));
        (member.rejoin_once_released, member.acceptable_lag) = (assignment.rejoin, assignment.acceptable_lag);
        if sent.reports_process {
            self.take_in(catalog);
            if is_answered {
                self.requests.retain(|request| !sent.requests.contains(request));
                // Whatever the leader left parked has a new wait before it.
                self.parked_since
                    .iter_mut()
                    .filter(|(at, _)| sent.overdue.contains(at))
                    .for_each(|(_, since)| *since = Instant::now());
            }
            if is_answered || kept.is_some_and(|old| old.digest == sent.subscription.digest) {
                self.note_answered(&sent.layouts);
            }
        }
        if self.is_between_rebalances() {
            let (generation, count) = (self.generation(), self.assigned_tasks().count());
            let instances = catalog.roster().len();
            let message =
                format!("rebalanced: generation {generation}, instances: {instances}, here: {}", tasks(count));
            self.event_log.emit(EventKind::Rebalanced, None, message);
        }
        self.review();
    }

    /// Brings `entries` and `expected` up to the catalog, and clears what that has settled.
    fn take_in(&mut self, catalog: &Catalog) {
        let earlier = std::mem::take(&mut self.entries);
        self.expected.clear();
        for entry in catalog.entries() {
            let worker_ids = entry.placements().flat_map(|(_, placement)| placement.worker_ids());
            let count = worker_ids.filter(|worker_id| worker_id.process == self.config.process).count();
            if count > 0 && entry.next.is_none() {
                self.expected.insert(entry.layout, count);
            }
            let is_renewed = earlier.get(&entry.name).is_some_and(|old| old.index != entry.index);
            if let Some(known) = self.known.get_mut(&entry.name) {
                known.missing.take_if(|_| entry.seen.contains(&known.plan.layout_id()));
                known.fault.take_if(|_| is_renewed);
            }
            self.entries.insert(entry.name.clone(), entry.clone());
        }
        // A purge may have taken a layout that was being published just then.
        for known in self.known.values_mut().filter(|known| catalog.layout(known.plan.layout_id()).is_none()) {
            (known.is_published, known.is_answered) = (false, false);
        }
    }

    fn note_answered(&mut self, layouts: &BTreeSet<LayoutId>) {
        let generation = self.generation();
        for known in
            self.known.values_mut().filter(|known| known.is_published && layouts.contains(&known.plan.layout_id()))
        {
            known.is_answered = true;
            known.edited_from.clear();
            known.arrival.get_or_insert(Arrival::Rebalanced { generation });
        }
    }

    pub(super) fn generation(&self) -> i32 {
        self.members.iter().map(|member| member.synced).max().unwrap_or(0)
    }

    pub(crate) fn leads(&self) -> bool {
        self.members.iter().any(|member| member.has_led)
    }

    /// Whether every member has its assignment of the same generation.
    pub(crate) fn is_between_rebalances(&self) -> bool {
        let reporting_member = self.member(self.reporting_member());
        reporting_member.is_stable()
            && self.working().all(|(_, member)| member.is_stable() && member.synced == reporting_member.synced)
    }
}

/// A task that the catalog no longer has is from a round that another has overtaken, and is left out.
fn assigned_tasks(assignment: &Assignment, catalog: &Catalog) -> BTreeMap<TaskKey, Arc<AssignedTask>> {
    let assigned = |(&task, &role): (&TaskKey, &Role)| Some((task, Arc::new(AssignedTask::of(task, role, catalog)?)));
    assignment.tasks.iter().filter_map(assigned).collect()
}
