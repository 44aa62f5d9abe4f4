//! When a member starts another round: to finish a move, or to ask the leader for something.

use tokio::time::Instant;

use super::{InstanceState, Life, MemberState};
use anabranch_coordination::{ControlAction, ControlRequest, Role};
use anabranch_types::Name;

/// When a member should join again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejoin {
    /// To finish what a rebalance began.
    Now,
    /// To ask for something new, at this time.
    At(Instant),
    Never,
}

impl InstanceState {
    pub(crate) fn rejoin(&self, worker: u16) -> Rejoin {
        let member = self.member(worker);
        if self.life > Life::Working {
            return Rejoin::Never;
        }
        let has_released = member.rejoin_once_released && !member.is_releasing();
        if member.must_rejoin || has_released || member.has_warmed_up() || member.wastes_a_slot() {
            return Rejoin::Now;
        }
        if worker != self.reporting_member() {
            return Rejoin::Never;
        }
        let mut unheard = self.known.values().filter(|known| known.is_published && !known.is_answered);
        if !self.requests.is_empty() || unheard.any(|known| !self.expected.contains_key(&known.plan.layout_id())) {
            return Rejoin::At(Instant::now());
        }
        self.parked_since.values().min().map_or(Rejoin::Never, |since| Rejoin::At(*since + self.config.park_timeout))
    }

    /// The other members here join too, rather than hear of it with their next heartbeat.
    pub(crate) fn request_rebalance(&mut self) {
        self.rebalances_requested += 1;
        self.members.iter_mut().filter(|member| member.is_stable()).for_each(|member| member.must_rejoin = true);
    }

    /// Starts a round, so that the leader looks again at something that it waits for.
    pub fn start_round(&mut self) {
        self.member_mut(self.reporting_member()).must_rejoin = true;
    }

    /// Queues a request for the leader. Each subscription carries it until one is answered.
    pub(crate) fn request(
        &mut self,
        topology: &Name,
        incarnation: Option<u64>,
        action: ControlAction,
    ) -> ControlRequest {
        let request = ControlRequest { id: self.next_id(), topology: topology.clone(), incarnation, action };
        self.requests.push(request.clone());
        request
    }

    /// Whether the leader has acted on `request`, once it has answered.
    pub(crate) fn verdict_on(&self, request: &ControlRequest) -> Option<bool> {
        let entry = self.entries.get(&request.topology).filter(|entry| Some(entry.incarnation) == request.incarnation);
        let is_granted =
            entry.map_or(request.action == ControlAction::Purge, |entry| entry.handled.contains(&request.id));
        (!self.requests.contains(request)).then_some(is_granted)
    }

    /// Whether the members are between rebalances, and none has a reason to rejoin soon.
    pub fn is_group_stable(&self) -> bool {
        let is_content = |(worker, _)| match self.rejoin(worker) {
            Rejoin::Now => false,
            Rejoin::At(at) => at > Instant::now(),
            Rejoin::Never => !self.member(worker).rejoin_once_released,
        };
        self.is_between_rebalances() && self.unpublished().next().is_none() && self.working().all(is_content)
    }
}

impl MemberState {
    /// Whether the worker still has a task, or a role, that it has been told to give up.
    fn is_releasing(&self) -> bool {
        self.live.iter().any(|(task, live)| match self.assigned.get(task) {
            Some(assigned) => live.is_active && assigned.role != Role::Active,
            None => true,
        })
    }

    fn has_warmed_up(&self) -> bool {
        let mut awaited =
            self.assigned.iter().filter(|(_, assigned)| matches!(assigned.role, Role::Warmup | Role::PromotingStandby));
        awaited.any(|(task, _)| {
            self.live.get(task).and_then(|live| live.least_lag.get()).is_some_and(|lag| lag <= self.acceptable_lag)
        })
    }

    /// Whether a warm-up has failed, and the leader still keeps a slot for it.
    fn wastes_a_slot(&self) -> bool {
        let mut warmups = self.assigned.iter().filter(|(_, assigned)| assigned.role == Role::Warmup);
        warmups.any(|(task, _)| {
            self.live.get(task).is_some_and(|live| live.view.status.error.is_some() && !live.was_reported_failed)
        })
    }
}
