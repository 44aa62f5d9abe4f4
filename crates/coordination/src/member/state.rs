//! One member of the group: its state, the legal moves between states, and the tasks that it holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::{AssignedTask, OpenTask, TaskProgress};
use crate::{ControlRequest, HeldAs, Role, SubscriptionSummary, TaskKey, TopologyIndex};
use anabranch_types::LayoutId;

/// Where a member stands in the group.
///
/// ```text
///            subscribes            answered          subscribes
/// Unassigned ─────────> Joining ────────────> Stable ─────────> Rejoining
///     ^                    │                    ^                   │
///     └──── unanswered ────┘                    └────── synced ─────┘
/// ```
///
/// A member that loses its tasks returns to `Unassigned`. One whose worker is evicted is `Stuck` until it is
/// readmitted.
#[derive(Default)]
pub(super) enum MemberState {
    /// The leader has not answered the member since it started or lost its tasks.
    #[default]
    Unassigned,
    /// The member waits for that first answer.
    Joining(SentSubscription),
    /// The member is between rebalances.
    Stable,
    /// The member waits for a new assignment. Meanwhile its tasks keep running under the last one.
    Rejoining(SentSubscription),
    /// The worker does not respond, so the member has left the group.
    Stuck,
}

/// What moves a member from one [`MemberState`] to another.
pub(super) enum Transition {
    Subscribed(SentSubscription),
    Synced { is_answered: bool },
    LostTasks,
    Evicted,
    Readmitted,
}

impl MemberState {
    /// Every legal move.
    fn after(self, transition: Transition) -> Self {
        match (self, transition) {
            (Self::Stuck, Transition::Readmitted) => Self::Unassigned,
            (Self::Stuck, _) | (_, Transition::Evicted) => Self::Stuck,
            // This forgets the subscription too. It reported tasks that the member no longer has, so its answer is
            // void.
            (_, Transition::LostTasks) => Self::Unassigned,
            // A round that fails halfway begins again with a new subscription.
            (Self::Unassigned | Self::Joining(_), Transition::Subscribed(sent)) => Self::Joining(sent),
            (Self::Stable | Self::Rejoining(_), Transition::Subscribed(sent)) => Self::Rejoining(sent),
            (Self::Joining(_), Transition::Synced { is_answered: false }) => Self::Unassigned,
            (Self::Joining(_) | Self::Rejoining(_), Transition::Synced { .. }) => Self::Stable,
            (state @ (Self::Unassigned | Self::Stable), Transition::Synced { .. })
            | (state, Transition::Readmitted) => state,
        }
    }
}

/// What a member remembers of a subscription, in order to judge the assignment that follows.
#[derive(Clone)]
pub(super) struct SentSubscription {
    pub summary: SubscriptionSummary,
    /// It was the member's first since the process started.
    pub is_first: bool,
    /// It carried what the whole process has in common, of which the next three fields are part.
    pub reports_process: bool,
    pub layouts: BTreeSet<LayoutId>,
    pub overdue: BTreeSet<TopologyIndex>,
    pub requests: Vec<ControlRequest>,
}

/// What came of a member's last sync, apart from its tasks.
#[derive(Default)]
pub(super) struct SyncOutcome {
    pub generation: i32,
    /// The assignment was not an answer to the member's subscription.
    pub is_unanswered: bool,
    /// The member left out a task that another member of the process holds.
    pub had_duplicate_task: bool,
    /// The leader waits for the member to release a task.
    pub awaits_release: bool,
    pub acceptable_lag: u64,
}

/// Rises each time that a worker loses its tasks. Work from an earlier ownership epoch is never committed (F1, F5).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OwnershipEpoch(u64);

/// One worker's member of the group.
#[derive(Default)]
pub struct Member {
    pub(super) state: MemberState,
    pub(super) ownership_epoch: OwnershipEpoch,
    /// The generation of the last join, in any ownership epoch.
    pub(super) generation: Option<i32>,
    /// The generation of the last join in this ownership epoch.
    pub(super) commit_generation: Option<i32>,
    pub(super) group_replies: u64,
    /// The member led the last round that it joined.
    pub(super) is_leader: bool,
    /// Since the member last subscribed, another member of the process has asked for a rebalance.
    pub(super) sibling_rejoins: bool,
    pub(super) last_sync: SyncOutcome,
    pub(super) assigned: BTreeMap<TaskKey, Arc<AssignedTask>>,
    pub(super) open: BTreeMap<TaskKey, OpenTask>,
}

impl Member {
    /// The tasks of the last assignment, including the parked ones.
    pub fn assigned(&self) -> &BTreeMap<TaskKey, Arc<AssignedTask>> {
        &self.assigned
    }

    /// The tasks that the worker has open, including those of an ended ownership epoch that it has yet to drop.
    pub fn open(&self) -> &BTreeMap<TaskKey, OpenTask> {
        &self.open
    }

    /// The open tasks that the worker still owns.
    pub fn owned(&self) -> impl Iterator<Item = (&TaskKey, &OpenTask)> {
        self.open.iter().filter(|(_, open)| open.ownership_epoch == self.ownership_epoch)
    }

    /// Whether `task` is among the [`owned`](Self::owned) tasks.
    pub fn owns(&self, task: TaskKey) -> bool {
        self.open.get(&task).is_some_and(|open| open.ownership_epoch == self.ownership_epoch)
    }

    pub fn ownership_epoch(&self) -> OwnershipEpoch {
        self.ownership_epoch
    }

    /// F5: the generation that fences a commit of work from `ownership_epoch`, or `None` if that work must be dropped.
    ///
    /// A join's generation is used at once, before its assignment arrives. That is safe because the member reported
    /// every open task as held, so the leader gives none of them to another member in that generation (A1).
    pub fn commit_generation(&self, ownership_epoch: OwnershipEpoch) -> Option<i32> {
        self.commit_generation.filter(|_| ownership_epoch == self.ownership_epoch)
    }

    /// Rises with each join and each sync, which is when a refused commit is worth sending again (F1). The generation
    /// need not rise: a group coordinator that restarts during a round gives the same number again.
    pub fn group_replies(&self) -> u64 {
        self.group_replies
    }

    pub fn is_stuck(&self) -> bool {
        matches!(self.state, MemberState::Stuck)
    }

    pub(super) fn is_stable(&self) -> bool {
        matches!(self.state, MemberState::Stable)
    }

    /// Whether the leader has answered the member in this ownership epoch.
    pub(super) fn has_been_answered(&self) -> bool {
        matches!(self.state, MemberState::Stable | MemberState::Rejoining(_))
    }

    /// The subscription whose assignment the member waits for.
    pub(super) fn sent(&self) -> Option<&SentSubscription> {
        match &self.state {
            MemberState::Joining(sent) | MemberState::Rejoining(sent) => Some(sent),
            MemberState::Unassigned | MemberState::Stable | MemberState::Stuck => None,
        }
    }

    pub(super) fn apply(&mut self, transition: Transition) {
        self.state = std::mem::take(&mut self.state).after(transition);
    }

    /// Gives up every assigned task. The open tasks stay listed until the worker drops them, so that no other worker
    /// here opens their state meanwhile.
    pub(super) fn end_ownership_epoch(&mut self) {
        self.ownership_epoch.0 += 1;
        (self.commit_generation, self.last_sync.is_unanswered) = (None, false);
        self.assigned.clear();
        self.apply(Transition::LostTasks);
    }

    /// Takes in what the worker says of an open task. Returns whether its lag has changed or it has stopped being
    /// active.
    pub(super) fn observe(&mut self, task: TaskKey, progress: TaskProgress, now: Instant) -> bool {
        let Some(open) = self.open.get_mut(&task) else { return false };
        let (earlier_lag, was_active) = (open.least_lag.get(), open.is_active);
        open.least_lag.note(progress.lag, progress.restored, now);
        open.is_active &= !progress.is_passive;
        open.progress = progress;
        (open.least_lag.get(), open.is_active) != (earlier_lag, was_active)
    }

    /// How the member holds each task, for its subscription.
    pub(super) fn report_tasks(&mut self) -> BTreeMap<TaskKey, HeldAs> {
        let mut held = BTreeMap::new();
        for (task, assigned) in &self.assigned {
            // A6: a task that is parked, or has yet to find its changelog's end, reports no lag.
            let (mut progress, mut lag) = (TaskProgress::default(), None);
            if let Some(open) = self.open.get_mut(task) {
                (progress, lag) = (open.progress, open.least_lag.get());
                open.was_reported_failed = assigned.role == Role::Warmup && progress.has_failed;
            }
            let is_warm = lag.is_some_and(|lag| lag <= self.last_sync.acceptable_lag);
            let hold = match assigned.role {
                Role::Active if progress.has_started => HeldAs::Running,
                Role::Active => HeldAs::Starting(lag),
                Role::Standby | Role::PromotingStandby => HeldAs::Standby(lag),
                // A copy's error stays until it has read its whole changelog, and it may be warm before that.
                Role::Warmup if progress.has_failed && !is_warm => HeldAs::FailedWarmup,
                Role::Warmup => HeldAs::Warmup(lag),
            };
            held.insert(*task, hold);
        }
        // A1: a revoked task counts as held until its last commit has ended.
        for (task, open) in self.owned() {
            let hold = held.entry(*task).or_insert(HeldAs::Standby(None));
            if open.is_active && !hold.is_active() {
                *hold = HeldAs::Releasing;
            }
        }
        held
    }

    /// Whether the worker still has a task, or an active role, that it has been told to give up.
    pub(super) fn is_releasing(&self) -> bool {
        self.open.iter().any(|(task, open)| match self.assigned.get(task) {
            Some(assigned) => open.is_active && assigned.role != Role::Active,
            None => true,
        })
    }

    /// A5: whether a copy that the leader waits for is within the acceptable lag.
    pub(super) fn has_caught_up(&self) -> bool {
        let mut awaited = self.open_as(Role::Warmup).chain(self.open_as(Role::PromotingStandby));
        // A copy whose last commit has yet to end is reported as releasing, with no lag, so a round would be in vain.
        awaited
            .any(|open| !open.is_active && open.least_lag.get().is_some_and(|lag| lag <= self.last_sync.acceptable_lag))
    }

    /// Whether a warm-up has failed, and the leader still keeps a slot for it.
    pub(super) fn has_unreported_failed_warmup(&self) -> bool {
        self.open_as(Role::Warmup).any(|open| open.progress.has_failed && !open.was_reported_failed)
    }

    fn open_as(&self, role: Role) -> impl Iterator<Item = &OpenTask> {
        let assigned = self.assigned.iter().filter(move |(_, assigned)| assigned.role == role);
        assigned.filter_map(|(task, _)| self.open.get(task))
    }
}
