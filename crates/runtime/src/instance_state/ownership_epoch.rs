//! The period during which a worker can be sure that it owns its tasks, and how that ends.

use super::{InstanceState, MemberState};
use crate::EventKind;
use crate::event_log::tasks;
use anabranch_log::Membership;

/// Rises each time that a worker loses its tasks. Work from an earlier ownership epoch is never committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OwnershipEpoch(u64);

impl InstanceState {
    pub(crate) fn ownership_epoch(&self, worker: u16) -> OwnershipEpoch {
        self.member(worker).ownership_epoch
    }

    /// The membership that fences a commit of `ownership_epoch`. `None` if that epoch has ended.
    pub(crate) fn membership(&self, worker: u16, ownership_epoch: OwnershipEpoch) -> Option<&Membership> {
        let member = self.member(worker);
        member.membership.as_ref().filter(|_| member.ownership_epoch == ownership_epoch)
    }

    /// Takes every task from a worker that can no longer tell whether they are its own.
    pub(crate) fn lose_tasks(&mut self, worker: u16, ownership_epoch: OwnershipEpoch, cause: impl std::fmt::Display) {
        let member = self.member_mut(worker);
        if member.ownership_epoch != ownership_epoch {
            return;
        }
        let count = member.assigned.len();
        member.end_ownership_epoch();
        if count > 0 {
            let message =
                format!("worker {worker} dropped its {} and rejoins, with nothing lost: {cause}", tasks(count));
            self.event_log.emit(EventKind::Migrated, None, message);
        }
        self.review();
    }
}

impl MemberState {
    pub(super) fn end_ownership_epoch(&mut self) {
        self.ownership_epoch.0 += 1;
        (self.membership, self.has_been_answered, self.must_rejoin) = (None, false, true);
        self.assigned.clear();
    }
}
