//! The one place that decides whether a member rejoins the group, which starts a rebalance.
//!
//! The rest of the member only records facts. A member also rejoins when its heartbeat says that another member has
//! started a rebalance, but that needs no decision.

use std::fmt;
use std::time::Instant;

use super::{LocalMembers, MemberState, ProcessPhase};

/// Whether a member should rejoin, as far as can be told now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejoin {
    Now(RejoinReason),
    /// Not now. Ask again at this time, when a park timeout ends, or when anything changes.
    NotBefore(Instant),
    /// Not until something changes.
    No,
}

/// Every reason for which a member starts a rebalance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RejoinReason {
    /// P9, A3: the last assignment does not answer the member's subscription.
    Unanswered,
    /// F1: the member was fenced, and has dropped all its tasks.
    TasksLost,
    /// A2, A3: the last assignment had a task that another member of this process holds, and the member dropped it.
    DuplicateTask,
    /// A1: the member has closed the tasks that the leader revoked, so the leader can grant them again.
    TasksReleased,
    /// A5: a copy that is to take a task over is within the acceptable lag.
    CaughtUp,
    /// F4: a warm-up has failed, and the leader should give its slot to another.
    WarmupFailed,
    /// Another member of this process is rejoining, and this one need not wait to hear of that by its heartbeat.
    SiblingRejoins,
    /// E3, E9: an edit kept the layout, but changed something that only the leader can act on.
    SettingsChanged,
    /// E7, E10: the leader must look again at a drain or a cleanup that it waits for.
    LeaderFollowUp,
    /// E10, F6: there is a request for the leader, such as a pause.
    ControlRequest,
    /// P5: a definition has arrived, and no task is parked for it.
    NewTopology,
    /// P6: tasks have been parked for the park timeout.
    ParkTimeout,
}

impl<P> LocalMembers<P> {
    /// Decides whether the member of `worker` should rejoin. If several reasons apply, one rejoin serves them all.
    pub fn rejoin(&self, worker: u16, now: Instant) -> Rejoin {
        let member = self.member(worker);
        let is_between_rounds = matches!(member.state, MemberState::Unassigned | MemberState::Stable);
        if !is_between_rounds || self.phase != ProcessPhase::Working {
            return Rejoin::No;
        }
        // What concerns the whole process is left to one member, so that it causes one rebalance.
        let reports = worker == self.reporting_member();
        let park_deadline = self.parked.deadline().filter(|_| reports);

        let reason = if member.last_sync.is_unanswered {
            RejoinReason::Unanswered
        } else if matches!(member.state, MemberState::Unassigned) {
            RejoinReason::TasksLost
        } else if member.last_sync.had_duplicate_task {
            RejoinReason::DuplicateTask
        } else if member.last_sync.awaits_release && !member.is_releasing() {
            RejoinReason::TasksReleased
        } else if member.has_caught_up() {
            RejoinReason::CaughtUp
        } else if member.has_unreported_failed_warmup() {
            RejoinReason::WarmupFailed
        } else if member.sibling_rejoins {
            RejoinReason::SiblingRejoins
        } else if reports && self.registry.has_unreported_settings {
            RejoinReason::SettingsChanged
        } else if reports && self.leader_needs_round {
            RejoinReason::LeaderFollowUp
        } else if reports && !self.requests.is_empty() {
            RejoinReason::ControlRequest
        } else if reports && self.parked.needs_rebalance(&self.registry) {
            // P5. A definition that found tasks parked for it never gets here, which is P4.
            RejoinReason::NewTopology
        } else if park_deadline.is_some_and(|deadline| deadline <= now) {
            RejoinReason::ParkTimeout
        } else {
            return park_deadline.map_or(Rejoin::No, Rejoin::NotBefore);
        };
        Rejoin::Now(reason)
    }
}

impl RejoinReason {
    /// Whether status counts this as a rebalance that the instance asked for. The other reasons mostly finish what an
    /// earlier rebalance began.
    pub fn is_request(self) -> bool {
        matches!(self, Self::ControlRequest | Self::NewTopology | Self::ParkTimeout)
    }
}

impl fmt::Display for RejoinReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unanswered => "its assignment does not answer its subscription",
            Self::TasksLost => "it has lost its tasks",
            Self::DuplicateTask => "it was assigned a task that another worker of its process holds",
            Self::TasksReleased => "it has released what was revoked",
            Self::CaughtUp => "a copy has caught up",
            Self::WarmupFailed => "a warm-up has failed",
            Self::SiblingRejoins => "another worker of its process rejoins",
            Self::SettingsChanged => "an edit changed a setting that the leader needs",
            Self::LeaderFollowUp => "the leader has a change to finish",
            Self::ControlRequest => "it has a request for the leader",
            Self::NewTopology => "it has a new definition, and no task is parked for it",
            Self::ParkTimeout => "tasks have been parked for the park timeout",
        })
    }
}
