//! The time for which a worker can be sure that its tasks are its own, and how that ends.

use super::{Board, Desk};
use crate::EventKind;
use crate::journal::tasks;
use anabranch_log::Membership;

/// Counts the times that a worker has lost its tasks. Work of an earlier tenure is never committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tenure(u64);

impl Board {
    pub(crate) fn tenure(&self, worker: u16) -> Tenure {
        self.desk(worker).tenure
    }

    /// What a commit of `tenure` is fenced with.
    pub(crate) fn membership(&self, worker: u16, tenure: Tenure) -> Option<&Membership> {
        let desk = self.desk(worker);
        desk.membership.as_ref().filter(|_| desk.tenure == tenure)
    }

    /// Takes every task from a worker that can no longer tell whether they are its own.
    pub(crate) fn lose(&mut self, worker: u16, tenure: Tenure, cause: impl std::fmt::Display) {
        let desk = self.desk_mut(worker);
        if desk.tenure != tenure {
            return;
        }
        let count = desk.assigned.len();
        desk.end_tenure();
        if count > 0 {
            let message =
                format!("worker {worker} dropped its {} and rejoins, with nothing lost: {cause}", tasks(count));
            self.journal.tell(EventKind::Migrated, None, message);
        }
        self.review();
    }
}

impl Desk {
    pub(super) fn end_tenure(&mut self) {
        self.tenure.0 += 1;
        (self.membership, self.has_been_answered, self.must_rejoin) = (None, false, true);
        self.assigned.clear();
    }
}
