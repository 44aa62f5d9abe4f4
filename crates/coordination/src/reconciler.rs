//! Grants the part of the wishes that is safe now.

use super::group::{Group, Holding};
use super::{Assignment, Report, Role, Seat, TaskKey, TopologyIndex};

/// Where one task's copies should be for now. No two are in one process.
pub struct Wish {
    pub task: TaskKey,
    pub active: Seat,
    pub copies: Vec<(Seat, Role)>,
}

/// One assignment per report.
///
/// A task becomes active only when no other member has it active, and any copy is granted only when no other member of
/// that process holds one. Members that stand in the way are told to rejoin once they have let go, and so are those
/// that must give up a task of a topology that is `ending`.
pub fn reconcile(wishes: &[Wish], ending: &[TopologyIndex], group: &Group<'_>, reports: &[Report]) -> Vec<Assignment> {
    let answer = |report: &Report| Assignment { answers: Some(report.answered()), ..Assignment::default() };
    let mut assignments: Vec<_> = reports.iter().map(answer).collect();
    for wish in wishes {
        for (seat, role) in std::iter::once((wish.active, Role::Active)).chain(wish.copies.iter().copied()) {
            let Some((member, report)) = group.member(seat) else { continue };
            let is_in_the_way = |other: &&Holding| {
                let clashes = other.seat.process == seat.process || role == Role::Active && other.hold.is_active();
                other.member != member && clashes
            };
            let mut is_free = true;
            for other in group.holders(wish.task).iter().filter(is_in_the_way) {
                assignments[other.member].rejoin = true;
                is_free = false;
            }
            let granted = match report.held.get(&wish.task) {
                _ if is_free => Some(role),
                // The copy stays, to be promoted in place. It has done its warming, and needs no slot.
                Some(hold) if !hold.is_active() && role == Role::Active => Some(Role::Standby),
                _ => None,
            };
            assignments[member].tasks.extend(granted.map(|role| (wish.task, role)));
        }
    }
    for holding in ending.iter().flat_map(|topology| group.holders_of_any(*topology)) {
        let assignment = &mut assignments[holding.member];
        assignment.rejoin |= !assignment.tasks.contains_key(&holding.task);
    }
    assignments
}
