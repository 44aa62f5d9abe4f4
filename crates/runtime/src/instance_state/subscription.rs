//! What a member tells the leader when it joins.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::{InstanceState, MemberState, OwnershipEpoch};
use anabranch_coordination::{
    ControlRequest, HeldAs, MAX_STORED_TASKS, ProcessSubscription, Role, Subscription, SubscriptionSummary, TaskKey,
    TopologyEntry, TopologyIndex,
};
use anabranch_types::LayoutId;

/// A subscription that has been sent and not yet answered.
pub(super) struct Sent {
    pub subscription: SubscriptionSummary,
    pub ownership_epoch: OwnershipEpoch,
    pub is_first: bool,
    /// It carried what the whole process has in common.
    pub reports_process: bool,
    pub layouts: BTreeSet<LayoutId>,
    pub overdue: BTreeSet<TopologyIndex>,
    pub requests: Vec<ControlRequest>,
}

impl InstanceState {
    /// Begins a round. `stored` gives the tasks whose state is on disk.
    pub fn subscription(&mut self, worker: u16, stored: impl FnOnce() -> BTreeSet<TaskKey>) -> Subscription {
        // If a round has gone by without the reporting member, this member reports in its place. Otherwise the leader
        // would take the process for one that knows no topology.
        let stands_in =
            self.member(worker).generation.is_some() && self.member(self.reporting_member()).generation.is_none();
        let reports_process = worker == self.reporting_member() || stands_in;
        let process = reports_process.then(|| self.process_subscription(stored()));
        let (worker_id, workers, serial) = (self.config.worker_id(worker), self.config.workers, self.next_id());
        let member = self.member_mut(worker);
        let (generation, newcomer) = (member.generation, !member.has_been_answered);
        let subscription =
            Subscription { worker_id, workers, serial, generation, newcomer, held: member.holdings(), process };
        let ProcessSubscription { known: layouts, overdue, requests, .. } =
            subscription.process.clone().unwrap_or_default();
        let (ownership_epoch, is_first) = (member.ownership_epoch, generation.is_none());
        member.sent = Some(Sent {
            subscription: subscription.summary(),
            ownership_epoch,
            is_first,
            reports_process,
            layouts,
            overdue,
            requests,
        });
        member.must_rejoin = false;
        subscription
    }

    fn process_subscription(&self, mut stored: BTreeSet<TaskKey>) -> ProcessSubscription {
        stored.retain(|task| self.members.iter().all(|member| !member.assigned.contains_key(task)));
        let live = self.members.iter().flat_map(|member| &member.live);
        let mut subscription = ProcessSubscription {
            can_skip: live.filter(|(_, live)| live.view.can_skip).map(|(task, _)| task.topology).collect(),
            name: self.config.name.clone(),
            url: self.config.url.clone(),
            retired: self.retired.values().flatten().map(|plan| plan.layout_id()).collect(),
            overdue: self.overdue(Instant::now()),
            stored: stored.into_iter().take(MAX_STORED_TASKS).collect(),
            standbys: self.config.standbys,
            requests: self.requests.clone(),
            ..ProcessSubscription::default()
        };
        for (name, known) in self.known.iter().filter(|(_, known)| known.is_published) {
            let layout = known.plan.layout_id();
            subscription.known.insert(layout);
            subscription.edits.extend((!known.edited_from.is_empty()).then(|| (layout, known.edited_from.clone())));
            subscription.standbys_of.extend(known.plan.standbys().map(|count| (layout, count)));
            let is_pending = |entry: &Arc<TopologyEntry>| entry.layout != layout || entry.next.is_some();
            if known.plan.allows_state_loss() && self.entries.get(name).is_none_or(is_pending) {
                subscription.may_lose.insert(layout);
            }
        }
        subscription
    }
}

impl MemberState {
    fn holdings(&mut self) -> BTreeMap<TaskKey, HeldAs> {
        let mut held = BTreeMap::new();
        for (task, assigned) in &self.assigned {
            let live = self.live.get_mut(task);
            let has_started = live.as_ref().is_some_and(|live| live.view.has_started);
            let lag = live.as_ref().and_then(|live| live.least_lag.get());
            let has_failed =
                assigned.role == Role::Warmup && live.as_ref().is_some_and(|live| live.view.status.error.is_some());
            live.into_iter().for_each(|live| live.was_reported_failed = has_failed);
            let hold = match assigned.role {
                Role::Active if has_started => HeldAs::Running,
                Role::Active => HeldAs::Starting(lag),
                Role::Standby | Role::PromotingStandby => HeldAs::Standby(lag),
                // Its error stays until it has read all, and it may be close enough before that.
                Role::Warmup if has_failed && lag.is_none_or(|lag| lag > self.acceptable_lag) => HeldAs::FailedWarmup,
                Role::Warmup => HeldAs::Warmup(lag),
            };
            held.insert(*task, hold);
        }
        for (task, live) in self.live.iter().filter(|(_, live)| live.ownership_epoch == self.ownership_epoch) {
            let hold = held.entry(*task).or_insert(HeldAs::Standby(None));
            if live.is_active && !hold.is_active() {
                *hold = HeldAs::Releasing;
            }
        }
        held
    }
}
