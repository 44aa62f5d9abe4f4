//! How the process goes on without a worker that does not answer.

use std::time::Duration;

use super::{Board, Desk};

const ACTIVITY: &str = "use every worker";

impl Board {
    /// Takes every task from the worker, without waiting for it to close them. It must be unable to write their state.
    pub(crate) fn evict(&mut self, worker: u16, silence: Duration) {
        let desk = self.desk_mut(worker);
        (desk.is_stuck, desk.has_led, desk.sent) = (true, false, None);
        desk.live.clear();
        self.journal.trouble(ACTIVITY, format!("worker {worker} has been stuck for {silence:?}"));
        self.lose(worker, self.tenure(worker), "it is stuck");
    }

    pub(crate) fn readmit(&mut self, worker: u16) {
        self.desk_mut(worker).is_stuck = false;
        if self.desks.iter().all(|desk| !desk.is_stuck) {
            self.journal.recovered(ACTIVITY);
        }
    }

    pub fn is_stuck(&self, worker: u16) -> bool {
        self.desk(worker).is_stuck
    }

    /// The workers that are not stuck.
    pub(super) fn working(&self) -> impl Iterator<Item = (u16, &Desk)> {
        (0..).zip(&self.desks).filter(|(_, desk)| !desk.is_stuck)
    }

    /// The worker whose member reports what the whole process has in common.
    pub(super) fn speaker(&self) -> u16 {
        self.working().next().map_or(0, |(worker, _)| worker)
    }
}
