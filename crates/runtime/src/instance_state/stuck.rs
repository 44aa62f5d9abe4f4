//! How the process goes on without a worker that does not answer.

use std::time::Duration;

use super::{InstanceState, MemberState};

const ACTIVITY: &str = "use every worker";

impl InstanceState {
    /// Takes every task from the worker, without waiting for it to close them. It must be unable to write their state.
    pub(crate) fn evict(&mut self, worker: u16, silence: Duration) {
        let member = self.member_mut(worker);
        (member.is_stuck, member.has_led, member.sent) = (true, false, None);
        member.live.clear();
        self.event_log.trouble(ACTIVITY, format!("worker {worker} has been stuck for {silence:?}"));
        self.lose_tasks(worker, self.ownership_epoch(worker), "it is stuck");
    }

    pub(crate) fn readmit(&mut self, worker: u16) {
        self.member_mut(worker).is_stuck = false;
        if self.members.iter().all(|member| !member.is_stuck) {
            self.event_log.recovered(ACTIVITY);
        }
    }

    pub fn is_stuck(&self, worker: u16) -> bool {
        self.member(worker).is_stuck
    }

    /// The workers that are not stuck.
    pub(super) fn working(&self) -> impl Iterator<Item = (u16, &MemberState)> {
        (0..).zip(&self.members).filter(|(_, member)| !member.is_stuck)
    }

    /// The worker whose member reports what the whole process has in common.
    pub(super) fn reporting_member(&self) -> u16 {
        self.working().next().map_or(0, |(worker, _)| worker)
    }
}
