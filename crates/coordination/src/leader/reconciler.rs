//! Turns the desired placements into assignments, granting only what is safe now.
//!
//! A task moves in two rounds, as in Kafka's cooperative rebalancing: the first revokes it, and the second grants it
//! after the old owner has reported the release.

use super::group::{Group, TaskHolder};
use crate::{Assignment, Role, Subscription, TaskKey, TopologyIndex, WorkerId};

/// Where one task's copies should be for now. No two are in one process.
pub struct DesiredPlacement {
    pub task: TaskKey,
    pub active: WorkerId,
    pub copies: Vec<(WorkerId, Role)>,
}

/// Returns one assignment for each subscription.
///
/// A1, A2: a task becomes active only when no other member has it active, and any copy is granted only when no other
/// member of that process holds one. Members that stand in the way are told to rejoin once they have let go, and so are
/// those that must give up a task of a topology that is `ending`.
pub fn reconcile(
    desired_placements: &[DesiredPlacement],
    ending: &[TopologyIndex],
    group: &Group<'_>,
    subscriptions: &[Subscription],
) -> Vec<Assignment> {
    let answer =
        |subscription: &Subscription| Assignment { answers: Some(subscription.summary()), ..Assignment::default() };
    let mut assignments: Vec<_> = subscriptions.iter().map(answer).collect();
    for desired in desired_placements {
        for (worker_id, role) in std::iter::once((desired.active, Role::Active)).chain(desired.copies.iter().copied()) {
            let Some((member, subscription)) = group.member(worker_id) else { continue };
            // A2: the members of one process share a store, so they conflict in any roles. Across processes, only two
            // active copies conflict.
            let is_in_the_way = |other: &&TaskHolder| {
                let clashes =
                    other.worker_id.process == worker_id.process || role == Role::Active && other.hold.is_active();
                other.member != member && clashes
            };
            let mut is_free = true;
            for other in group.holders(desired.task).iter().filter(is_in_the_way) {
                assignments[other.member].rejoin = true;
                is_free = false;
            }
            let granted = match subscription.held.get(&desired.task) {
                _ if is_free => Some(role),
                // The member keeps its copy, to be promoted in place next round. The copy has caught up, so it is a
                // standby and no longer counts against `max_warmups`.
                Some(hold) if !hold.is_active() && role == Role::Active => Some(Role::Standby),
                _ => None,
            };
            assignments[member].tasks.extend(granted.map(|role| (desired.task, role)));
        }
    }

    // A pending change waits until nobody holds the old tasks, so each release must be reported.
    for holding in ending.iter().flat_map(|topology| group.holders_of_any(*topology)) {
        let assignment = &mut assignments[holding.member];
        assignment.rejoin |= !assignment.tasks.contains_key(&holding.task);
    }
    assignments
}
