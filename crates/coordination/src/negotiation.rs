//! How the leader settles the application's [`FormatLevel`], much as in Kafka Streams' version probing.
//!
//! Each subscription names the highest level that its member knows, and the group works at the highest that all know.
//! Tasks at two levels must never run together, because they make different keys. So the level rises in two rounds: the
//! first revokes every task, and the second records the level and assigns the tasks again. Where nobody holds a task,
//! as in an application that has just started, the second round is the only one.
//!
//! The level never falls. A member that does not know the recorded level gets no tasks.

use super::{Assignment, AssignmentTags, CatalogChange, Subscription, SubscriptionTags};
use anabranch_types::FormatLevel;

/// What one round does about the format level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Negotiation {
    /// The level in the catalog when the round began.
    recorded: FormatLevel,
    /// The lowest level that any member names, even one that is left out.
    oldest: FormatLevel,
    step: Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Stay,
    /// The level can rise once every task has been released.
    RevokeAll,
    RaiseTo(FormatLevel),
}

impl Negotiation {
    pub fn of<'a>(
        recorded: FormatLevel,
        members: impl IntoIterator<Item = (&'a Subscription, SubscriptionTags)>,
    ) -> Self {
        // The leader is a member too, so the group never goes past what this release knows.
        let (mut oldest, mut common) = (FormatLevel::LATEST, FormatLevel::LATEST);
        let (mut expects_older_member, mut holds_tasks) = (false, false);
        for (subscription, tags) in members {
            oldest = oldest.min(tags.known_level);
            if tags.known_level >= recorded {
                common = common.min(tags.known_level);
                // Only a process's reporting member rejoins when the wait ends. If what a sibling had sent just before
                // counted too, the level could stay low with no round to come.
                expects_older_member |= tags.expects_older_member && subscription.process.is_some();
                holds_tasks |= !subscription.held.is_empty();
            }
        }
        let step = if common <= recorded || expects_older_member {
            Step::Stay
        } else if holds_tasks {
            Step::RevokeAll
        } else {
            Step::RaiseTo(common)
        };
        Self { recorded, oldest, step }
    }

    /// Whether a member takes part in the round. One that does not gets [`Assignment::leaving_out`].
    pub fn admits(&self, member: SubscriptionTags) -> bool {
        member.known_level >= self.recorded
    }

    /// The record that must be committed before any assignment is sent, if the level rises in this round.
    pub fn catalog_change(&self) -> Option<CatalogChange> {
        if let Step::RaiseTo(level) = self.step { Some(CatalogChange::FormatLevel(level)) } else { None }
    }

    /// What to send to an admitted member in place of the `assignment` that the leader has computed for it.
    pub fn amend(&self, subscription: &Subscription, mut assignment: Assignment) -> Assignment {
        if self.step == Step::RevokeAll {
            assignment.tasks.clear();
            // A member with nothing to release would rejoin at once, and interrupt the last commits of the others.
            assignment.rejoin = !subscription.held.is_empty();
        }
        assignment
    }

    /// The tagged fields of every assignment of the round.
    pub fn tags(&self) -> AssignmentTags {
        AssignmentTags { oldest_level: self.oldest }
    }
}

impl Assignment {
    /// The answer to a member whose release is too old. It has no tasks and no reason to rejoin, and it does not ask
    /// the member to read the catalog, which that release refuses. So the member causes no further rebalance.
    pub fn leaving_out(subscription: &Subscription) -> Self {
        Self { answers: Some(subscription.summary()), ..Self::default() }
    }

    /// Whether the group kept this assignment from before the process restarted, as it does for a static member. The
    /// leader has then not heard which release the process now runs.
    pub fn is_from_before_restart(&self, subscription: &Subscription) -> bool {
        subscription.generation.is_none() && self.answers.is_some_and(|answered| answered != subscription.summary())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{HeldAs, ProcessSubscription, Role, TaskKey, TopologyIndex, WorkerId};
    use anabranch_types::ProcessId;

    const TASK: TaskKey = TaskKey { topology: TopologyIndex(0), stage: 0, partition: 0 };
    const OLD: SubscriptionTags = SubscriptionTags { known_level: FormatLevel::V1, expects_older_member: false };
    const NEW: SubscriptionTags = SubscriptionTags { known_level: FormatLevel::LATEST, ..OLD };

    fn member(hold: Option<HeldAs>) -> Subscription {
        Subscription {
            worker_id: WorkerId { process: ProcessId(1), worker: 0 },
            workers: 1,
            serial: 1,
            generation: None,
            newcomer: false,
            held: hold.map(|hold| (TASK, hold)).into_iter().collect(),
            process: Some(ProcessSubscription::default()),
        }
    }

    fn granted() -> Assignment {
        Assignment { tasks: [(TASK, Role::Active)].into(), ..Assignment::default() }
    }

    #[test]
    fn the_level_stays_while_an_older_member_is_present_or_expected_back() {
        let (idle, waiting) = (member(None), SubscriptionTags { expects_older_member: true, ..NEW });
        for (other, oldest_level) in [(OLD, FormatLevel::V1), (waiting, FormatLevel::LATEST)] {
            let round = Negotiation::of(FormatLevel::V1, [(&idle, NEW), (&idle, other)]);
            assert_eq!((round.catalog_change(), round.tags()), (None, AssignmentTags { oldest_level }));
            assert!(round.admits(other));
            assert_eq!(round.amend(&idle, granted()), granted());
        }
    }

    #[test]
    fn the_level_rises_if_the_wait_ends_between_two_subscriptions_of_one_process() {
        let (sibling, reporting) = (Subscription { process: None, ..member(None) }, member(None));
        let waiting = SubscriptionTags { expects_older_member: true, ..NEW };
        let round = Negotiation::of(FormatLevel::V1, [(&sibling, waiting), (&reporting, NEW)]);
        assert_eq!(round.catalog_change(), Some(CatalogChange::FormatLevel(FormatLevel::LATEST)));
    }

    #[test]
    fn the_level_rises_only_once_every_task_is_released() {
        let idle = member(None);
        for hold in [HeldAs::Running, HeldAs::Starting(None), HeldAs::Releasing, HeldAs::Standby(None)] {
            let busy = member(Some(hold));
            let round = Negotiation::of(FormatLevel::V1, [(&idle, NEW), (&busy, NEW)]);
            assert_eq!(round.catalog_change(), None);
            assert_eq!(round.amend(&busy, granted()), Assignment { rejoin: true, ..Assignment::default() });
            assert_eq!(round.amend(&idle, granted()), Assignment::default());
        }
        let round = Negotiation::of(FormatLevel::V1, [(&idle, NEW), (&idle, NEW)]);
        assert_eq!(round.catalog_change(), Some(CatalogChange::FormatLevel(FormatLevel::LATEST)));
        assert_eq!(round.amend(&idle, granted()), granted());
    }

    #[test]
    fn a_later_release_is_held_to_the_level_that_the_leader_knows() {
        let (busy, later) = (member(Some(HeldAs::Running)), SubscriptionTags { known_level: FormatLevel(200), ..NEW });
        let round = Negotiation::of(FormatLevel::LATEST, [(&busy, NEW), (&busy, later)]);
        assert!(round.admits(later));
        assert_eq!((round.catalog_change(), round.amend(&busy, granted())), (None, granted()));
    }

    #[test]
    fn an_older_member_that_comes_too_late_is_left_out_and_lowers_nothing() {
        let busy = member(Some(HeldAs::Running));
        let round = Negotiation::of(FormatLevel::V2, [(&busy, NEW), (&busy, OLD)]);
        assert_eq!((round.admits(NEW), round.admits(OLD)), (true, false));
        assert_eq!((round.catalog_change(), round.tags().oldest_level), (None, FormatLevel::V1));
        assert_eq!(round.amend(&busy, granted()), granted());
    }

    #[test]
    fn an_assignment_from_before_a_restart_is_told_from_an_answer() {
        let (before, after) = (member(None), Subscription { serial: 2, ..member(None) });
        let assignment = Assignment { answers: Some(before.summary()), ..granted() };
        assert!(assignment.is_from_before_restart(&after));
        assert!(!assignment.is_from_before_restart(&before));
    }
}
