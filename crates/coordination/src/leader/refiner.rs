//! Holds a stateful task, or its standby, back from its target until the state there is warm.
//!
//! Meanwhile the task runs where its state already is, and the target follows the changelog as a warm-up. A copy is
//! *warm* when its reported lag is within the acceptable lag. A copy that reports no lag is never taken for warm.

use std::collections::BTreeSet;

use super::assignor::AssignableTopology;
use super::group::{Group, TaskHolder};
use super::reconciler::DesiredPlacement;
use crate::{HeldAs, Placement, Role, TaskKey, TopologyEntry, WarmupConfig, WorkerId};

/// A copy that needs one of the `max_warmups` slots. The order of the fields is the priority: future active copies go
/// before future standbys, and in each group warm-ups that are under way go first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct WarmupCandidate {
    is_of_standby: bool,
    is_new: bool,
    /// The index of its task among the desired placements.
    task_index: usize,
    worker_id: WorkerId,
    has_failed: bool,
}

/// Decides where each task should be for now. Once all state is warm, the result equals the target.
pub fn refine(
    topologies: &mut [AssignableTopology<'_>],
    group: &Group<'_>,
    warmup_config: WarmupConfig,
) -> Vec<DesiredPlacement> {
    let (mut desired_placements, mut candidates) = (Vec::new(), Vec::new());
    for AssignableTopology { entry, layout, awaits_standbys, .. } in topologies {
        let is_stateful: Vec<_> = layout.stages.values().map(|stage| !stage.state.is_empty()).collect();
        let first = desired_placements.len();
        for (task, placement) in entry.placements() {
            let refiner = TaskRefiner { entry, task, placement, holders: group.holders(task), group, warmup_config };
            // A5: run the task on an interim owner if its target is cold. A stateless task has nothing to wait for.
            let may_wait = warmup_config.max_warmups > 0 && is_stateful[task.stage as usize];
            let interim_owner = may_wait.then(|| refiner.interim_owner()).flatten();
            let mut desired =
                DesiredPlacement { task, active: interim_owner.unwrap_or(placement.active), copies: Vec::new() };
            let standbys = placement.standbys.iter().filter(|worker_id| worker_id.process != desired.active.process);
            desired.copies.extend(standbys.map(|worker_id| (*worker_id, Role::Standby)));
            // The target must catch up meanwhile: with the standby that it already has, or else as a warm-up.
            match interim_owner.map(|_| refiner.passive_copy_on(placement.active)) {
                None => {}
                Some(Some(TaskHolder { worker_id, hold: HeldAs::Standby(_), .. })) => {
                    refiner.promote_standby(&mut desired, worker_id)
                }
                Some(_) => candidates.push(refiner.warmup_on(placement.active, desired_placements.len())),
            }
            if may_wait {
                candidates.extend(
                    refiner
                        .keep_standbys(&mut desired)
                        .into_iter()
                        .map(|worker_id| refiner.warmup_on(worker_id, desired_placements.len())),
                );
            }
            if *awaits_standbys {
                refiner.await_cold_standbys(&mut desired);
            }
            desired_placements.push(desired);
        }
        // Remember which tasks were held back, so that later rounds do not trust old state on the target's disk.
        for (placement, desired) in entry.target.iter_mut().flatten().flatten().zip(&desired_placements[first..]) {
            placement.is_pending = desired.active != placement.active;
        }
    }
    // A5, F4: hand out the warm-up slots. A failed warm-up keeps retrying without a slot, so it holds up no other.
    // Candidates that get no slot wait for a later round.
    candidates.sort();
    let (failed, healthy): (Vec<_>, Vec<_>) = candidates.into_iter().partition(|to| to.has_failed);
    for WarmupCandidate { task_index, worker_id, .. } in
        healthy.into_iter().take(warmup_config.max_warmups).chain(failed)
    {
        desired_placements[task_index].copies.push((worker_id, Role::Warmup));
    }
    desired_placements
}

/// Refines one task, from its target placement and the members that hold it now.
struct TaskRefiner<'a> {
    entry: &'a TopologyEntry,
    task: TaskKey,
    placement: &'a Placement,
    holders: &'a [TaskHolder],
    group: &'a Group<'a>,
    warmup_config: WarmupConfig,
}

impl TaskRefiner<'_> {
    /// The member that should run the task while its destination warms up. The destination is the process on which the
    /// target puts the active copy. `None` means that the task goes there at once.
    fn interim_owner(&self) -> Option<WorkerId> {
        let destination = self.group.process(self.placement.active.process)?;
        let owner = self.counted().find(|holder| holder.hold.is_active() && holder.hold != HeldAs::Releasing);
        let copy_at_destination = self.passive_copy_on(self.placement.active);
        // The destination has caught up, so the task can move.
        if copy_at_destination.is_some_and(|copy| self.is_warm(&copy)) {
            return None;
        }
        // An owner with warm state keeps the task. A move within its own process needs no warm-up.
        if let Some(owner) = owner.filter(|owner| self.is_warm(owner)) {
            return Some(owner.worker_id).filter(|worker_id| worker_id.process != destination.id);
        }
        // A destination without the definition cannot warm up. It parks the task, as it would a new one.
        if !destination.knows(self.entry) {
            return None;
        }
        // `is_pending` means that an earlier round held the task back, so state at the destination may be old.
        // Otherwise the destination was already handed the task, and has just restarted or is passing the task between
        // its workers. Its state is then recent, so it can start at once.
        let destination_has_state =
            owner.map_or_else(|| destination.stores(self.task), |owner| owner.worker_id.process == destination.id);
        if destination_has_state && !self.placement.is_pending {
            return None;
        }
        // No owner is warm, so use a warm copy elsewhere. Prefer one that is not meant to stay a standby, so that the
        // task keeps its standbys.
        let stays_standby = |copy: &TaskHolder| {
            self.placement.standbys.iter().any(|worker_id| worker_id.process == copy.worker_id.process)
        };
        let passive_copies = || self.counted().filter(|holder| !holder.hold.is_active());
        if let Some(warm) = passive_copies().filter(|copy| self.is_warm(copy)).min_by_key(stays_standby) {
            return Some(warm.worker_id);
        }
        // A7: the one case in which a copy of unknown lag runs a task: nobody has the task active, the destination has
        // no state, and the copy stays as a standby afterwards. Such a standby has probably caught up. One that reports
        // too much lag is known not to have, so the task would wait for a restore there and then move again.
        let has_no_owner = self.holders.iter().all(|holder| !holder.hold.is_active());
        let standby_of_unknown_lag = passive_copies().find(|copy| copy.hold.lag().is_none() && stays_standby(copy));
        standby_of_unknown_lag
            .filter(|_| has_no_owner && !destination_has_state && copy_at_destination.is_none())
            .map(|copy| copy.worker_id)
    }

    /// The holders that could run the task: the holder is the member that now stands for its worker in the group, and
    /// its process has the definition.
    fn counted(&self) -> impl Iterator<Item = TaskHolder> {
        self.holders.iter().copied().filter(|holding| {
            self.group.member(holding.worker_id).is_some_and(|(member, _)| member == holding.member)
                && self.group.process(holding.worker_id.process).is_some_and(|process| process.knows(self.entry))
        })
    }

    /// The standby or warm-up in the same process as `worker_id`.
    fn passive_copy_on(&self, worker_id: WorkerId) -> Option<TaskHolder> {
        self.counted().find(|holding| !holding.hold.is_active() && holding.worker_id.process == worker_id.process)
    }

    fn warmup_on(&self, worker_id: WorkerId, task_index: usize) -> WarmupCandidate {
        let copy = self.passive_copy_on(worker_id);
        WarmupCandidate {
            is_of_standby: worker_id != self.placement.active,
            is_new: copy.is_none(),
            task_index,
            worker_id: copy.map_or(worker_id, |copy| copy.worker_id),
            has_failed: copy.is_some_and(|copy| copy.hold == HeldAs::FailedWarmup),
        }
    }

    /// Replaces each cold standby in `desired` with a holder that the target drops, so that the task keeps a usable
    /// standby meanwhile. Returns the workers of the cold standbys, which need warm-ups.
    fn keep_standbys(&self, desired: &mut DesiredPlacement) -> Vec<WorkerId> {
        let is_warmup = |holding: &TaskHolder| matches!(holding.hold, HeldAs::Warmup(_) | HeldAs::FailedWarmup);
        let is_dropped = |holding: &TaskHolder| {
            self.placement
                .worker_ids()
                .chain([desired.active])
                .all(|worker_id| worker_id.process != holding.worker_id.process)
        };
        let mut dropped: Vec<_> = self.counted().filter(|holding| is_dropped(holding) && !is_warmup(holding)).collect();
        dropped.sort_by_key(|holding| (holding.hold.is_active(), holding.hold.lag().unwrap_or(u64::MAX)));
        let mut seen = BTreeSet::new();
        dropped.retain(|holding| seen.insert(holding.worker_id.process));

        let is_cold = |worker_id: WorkerId| {
            let mut there = self.holders.iter().filter(|holding| holding.worker_id.process == worker_id.process);
            there.all(|holding| is_warmup(holding) && !self.is_warm(holding))
        };
        let cold = desired.copies.iter_mut().filter(|(worker_id, role)| *role == Role::Standby && is_cold(*worker_id));
        dropped
            .into_iter()
            .zip(cold)
            .map(|(holding, (worker_id, _))| std::mem::replace(worker_id, holding.worker_id))
            .collect()
    }

    /// B4: has each standby that is still behind rejoin once it has caught up.
    fn await_cold_standbys(&self, desired: &mut DesiredPlacement) {
        for (worker_id, role) in desired.copies.iter_mut().filter(|(_, role)| *role == Role::Standby) {
            if !self.holders.iter().any(|holder| holder.worker_id.process == worker_id.process && self.is_warm(holder))
            {
                *role = Role::PromotingStandby;
            }
        }
    }

    /// A6: a copy that reports no lag is not warm.
    fn is_warm(&self, holding: &TaskHolder) -> bool {
        holding.hold.lag().is_some_and(|lag| lag <= self.warmup_config.acceptable_lag)
    }

    /// Has the standby on `worker_id` catch up to become active. Meanwhile it counts as one of the task's standbys, and
    /// displaces another if there would be too many.
    fn promote_standby(&self, desired: &mut DesiredPlacement, worker_id: WorkerId) {
        if desired.copies.len() >= self.placement.standbys.len().max(1) {
            let has_copy = |at: &usize| self.holders.iter().any(|holding| holding.worker_id == desired.copies[*at].0);
            let spare = (0..desired.copies.len()).min_by_key(has_copy);
            spare.map(|spare| desired.copies.remove(spare));
        }
        desired.copies.push((worker_id, Role::PromotingStandby));
    }
}
