//! Computes the target assignment: where every task should finally run.
//!
//! The target is sticky, and even for each stage: first over processes, weighted by their workers, and then over each
//! process's workers. The assignor prefers a process that has a task's state, but does not wait for state. That is the
//! refiner's job.

use std::sync::Arc;

use super::balance::{Eligibility, StageTasks, balance};
use super::group::{Group, Process};
use super::lifecycle::InheritedPlacements;
use super::standbys;
use crate::{Placement, TargetAssignment, TaskKey, TopologyEntry, WorkerId};
use anabranch_types::Layout;

/// A topology whose tasks may be placed.
pub struct AssignableTopology<'a> {
    pub entry: &'a mut TopologyEntry,
    pub layout: Arc<Layout>,
    /// Some instance has a definition of this topology, even if only with an outdated layout.
    pub is_held: bool,
    pub inherited: Option<InheritedPlacements>,
    /// For a candidate: where the running tasks of the matching stages should be. Empty for any other entry.
    pub beside: InheritedPlacements,
    /// For a candidate: the switch waits for its standbys to catch up.
    pub awaits_standbys: bool,
}

/// Each task's worker, by stage and partition. `None` for a task that needs one.
type TaskOwners = Vec<Vec<Option<WorkerId>>>;

/// Rewrites each entry's target, and removes from `topologies` those that leave the assignment.
///
/// P8: unless `members_changed`, adding or removing one topology moves no task of another.
pub fn assign(topologies: &mut Vec<AssignableTopology<'_>>, group: &Group<'_>, members_changed: bool) {
    topologies.retain_mut(|topology| {
        let stays = topology.is_in_assignment(group);
        topology.entry.target.take_if(|_| !stays);
        stays
    });

    // A4: start from the previous target, and balance each stage over the processes.
    let kept: Vec<_> = topologies.iter().map(|topology| topology.kept_owners(group)).collect();
    let over_processes = |(topology, kept): (&AssignableTopology<'_>, &TaskOwners)| {
        topology.over_processes(kept, group, members_changed)
    };
    let mut stages: Vec<_> = topologies.iter().zip(&kept).flat_map(over_processes).collect();
    let weights: Vec<_> = group.processes.iter().map(|process| process.members.len()).collect();
    balance(&weights, &mut stages, members_changed);

    // Then balance each process's tasks over its workers.
    let firsts =
        topologies.iter().flat_map(|topology| (0..topology.layout.stages.len()).map(|at| topology.entry.key(at, 0)));
    let firsts: Vec<_> = firsts.collect();
    let mut worker_ids: TaskOwners = kept.into_iter().flatten().collect();
    for position in 0..group.processes.len() {
        over_members(group, position, &stages, &firsts, &mut worker_ids, members_changed);
    }

    // Regroup the stages by topology. Standbys come last, since they must avoid the process of their active task.
    let mut placements = worker_ids.into_iter().map(|stage| stage.into_iter().flatten().map(Placement::at).collect());
    let mut targets: Vec<_> =
        topologies.iter().map(|topology| placements.by_ref().take(topology.layout.stages.len()).collect()).collect();
    for (topology, target) in topologies.iter().zip(&mut targets) {
        topology.follow_running_tasks(target, group);
    }
    standbys::place(topologies, &mut targets, group);
    if members_changed {
        standbys::spread(topologies, &mut targets, group);
    }
    for (topology, mut target) in topologies.iter_mut().zip(targets) {
        topology.mark_pending(&mut target);
        topology.entry.target = Some(target);
    }
}

impl AssignableTopology<'_> {
    /// The task's placement before this round: in the last target, or inherited from the previous layout.
    pub fn earlier_placement(&self, task: TaskKey) -> Option<&Placement> {
        let placements = self.entry.target.as_ref().or(self.inherited.as_ref())?;
        placements.get(task.stage as usize)?.get(task.partition as usize)
    }

    /// For a candidate's task: the placement of the running task whose kept state it must meet at the switch.
    pub fn running_placement(&self, task: TaskKey) -> Option<&Placement> {
        self.beside.get(task.stage as usize)?.get(task.partition as usize)
    }

    /// Whether a copy of a candidate's task may go to `worker_id`, which has a copy of the running task. P2 and P6 apply.
    pub fn may_follow(&self, task: TaskKey, worker_id: WorkerId, group: &Group<'_>) -> bool {
        let was_there = |earlier: &Placement| earlier.worker_ids().any(|earlier| earlier == worker_id);
        group.member(worker_id).is_some()
            && (self.entry.target.is_none()
                || group.process(worker_id.process).is_some_and(|process| process.knows(self.entry))
                || self.earlier_placement(task).is_some_and(was_there) && self.keeps(task, worker_id, group))
    }

    /// B10: puts a candidate's tasks with the running ones, so that kept and rebuilt state meet on one disk.
    fn follow_running_tasks(&self, target: &mut TargetAssignment, group: &Group<'_>) {
        for (stage, (placements, running)) in target.iter_mut().zip(&self.beside).enumerate() {
            for (partition, (placement, running)) in placements.iter_mut().zip(running).enumerate() {
                if self.may_follow(self.entry.key(stage, partition), running.active, group) {
                    placement.active = running.active;
                }
            }
        }
    }

    /// Whether the worker `worker_id` may keep a task that the last target gave it.
    pub fn keeps(&self, task: TaskKey, worker_id: WorkerId, group: &Group<'_>) -> bool {
        let Some((process, (_, member))) = group.process(worker_id.process).zip(group.member(worker_id)) else {
            return false;
        };
        // P6: a process without the definition keeps the tasks that it has parked, or is about to park, until its park
        // timeout. A member that has restarted keeps only the tasks that it reports holding.
        process.knows(self.entry)
            || !process.park_timed_out(self.entry) && (!member.newcomer || member.held.contains_key(&task))
    }

    /// P2, P6: whether processes without the definition may be given tasks. A new layout is placed on all processes,
    /// which park the tasks until the file arrives. After that, tasks move only to processes that know the layout, if
    /// any does.
    pub fn is_open_to_all(&self, group: &Group<'_>) -> bool {
        self.entry.target.is_none() || !group.processes.iter().any(|process| process.knows(self.entry))
    }

    /// Marks the tasks whose target has moved to another process. The refiner clears the mark once it lets the task go
    /// there.
    fn mark_pending(&self, target: &mut TargetAssignment) {
        for (stage, placements) in target.iter_mut().enumerate() {
            for (partition, placement) in placements.iter_mut().enumerate() {
                let earlier = self.earlier_placement(self.entry.key(stage, partition));
                placement.is_pending = earlier
                    .is_some_and(|earlier| earlier.is_pending || earlier.active.process != placement.active.process);
            }
        }
    }

    /// P7: whether the topology keeps a target. A topology whose layout no process knows keeps it until the park
    /// timeout, since the file may come back.
    fn is_in_assignment(&self, group: &Group<'_>) -> bool {
        let (entry, processes) = (&*self.entry, || group.processes.iter());
        if processes().any(|process| process.knows(entry)) {
            return true;
        }
        let is_parked =
            || self.is_held || entry.placements().any(|(task, placement)| self.keeps(task, placement.active, group));
        // A process whose reporting member missed this round may know the layout, so the target stays for now.
        entry.target.is_some() && processes().any(|process| process.subscription.is_none())
            || (entry.target.is_some() || self.inherited.is_some())
                && !processes().any(|process| process.park_timed_out(entry))
                && is_parked()
    }

    /// The workers of the last target that may keep their tasks.
    fn kept_owners(&self, group: &Group<'_>) -> TaskOwners {
        let kept =
            |task| Some(self.earlier_placement(task)?.active).filter(|worker_id| self.keeps(task, *worker_id, group));
        let stage =
            |(stage, name)| (0..self.entry.tasks_of(name) as usize).map(|at| kept(self.entry.key(stage, at))).collect();
        self.entry.sizing.tasks.keys().enumerate().map(stage).collect()
    }

    /// Describes each stage for [`balance`], with one bin for each process.
    fn over_processes(&self, kept: &TaskOwners, group: &Group<'_>, members_changed: bool) -> Vec<StageTasks> {
        let open_to_all = self.is_open_to_all(group);
        let eligibility = group.processes.iter().map(|process| {
            let knows = process.knows(self.entry);
            // A process that knows the topology and has none of it has just received the file.
            let has_none = || !kept.iter().flatten().flatten().any(|worker_id| worker_id.process == process.id);
            Eligibility {
                open: knows || open_to_all,
                may_take: knows && (members_changed || has_none()),
                preferred: knows,
            }
        });
        let eligibility: Vec<_> = eligibility.collect();
        let stage = |(stage, worker_ids): (usize, &Vec<Option<WorkerId>>)| {
            let tasks = || (0..worker_ids.len()).map(|at| (at, self.entry.key(stage, at)));
            let holders = tasks().flat_map(|(at, task)| group.holders(task).iter().map(move |holding| (at, holding)));
            let mut holders: Vec<_> = holders.collect();
            // A4: order the places that have a task's state from best to worst: the active copy, other copies by their
            // lag, and then state that is only on disk.
            holders.sort_by_key(|(_, holding)| (!holding.hold.is_active(), holding.hold.lag().unwrap_or(u64::MAX)));
            let copies = holders
                .into_iter()
                .filter_map(|(at, holding)| Some((at, group.position_of(holding.worker_id.process)?)));
            let disks = group.processes.iter().enumerate().flat_map(|(bin, process)| {
                tasks().filter(|(_, task)| process.stores(*task)).map(move |(at, _)| (at, bin))
            });
            StageTasks {
                owners: worker_ids.iter().map(|worker_id| group.position_of(worker_id.as_ref()?.process)).collect(),
                eligibility: eligibility.clone(),
                stored: copies.chain(disks).collect(),
            }
        };
        kept.iter().enumerate().map(stage).collect()
    }
}

/// Chooses a worker for each task that `stages` gave to the process at `position`. `firsts` has each stage's first
/// task.
fn over_members(
    group: &Group<'_>,
    position: usize,
    stages: &[StageTasks],
    firsts: &[TaskKey],
    worker_ids: &mut TaskOwners,
    spread: bool,
) {
    let process: &Process<'_> = &group.processes[position];
    let tasks_of = |stage: &StageTasks| -> Vec<usize> {
        (0..stage.owners.len()).filter(|task| stage.owners[*task] == Some(position)).collect()
    };
    let tasks: Vec<_> = stages.iter().map(tasks_of).enumerate().filter(|(_, tasks)| !tasks.is_empty()).collect();
    let member_of =
        |worker_id: WorkerId| process.position_of(worker_id.worker).filter(|_| worker_id.process == process.id);
    let within = tasks.iter().map(|(stage, tasks)| {
        let holder = |(at, task): (usize, &usize)| {
            let holders = group.holders(TaskKey { partition: *task as u32, ..firsts[*stage] });
            Some((at, holders.iter().find_map(|holding| member_of(holding.worker_id))?))
        };
        StageTasks {
            owners: tasks.iter().map(|task| member_of(worker_ids[*stage][*task]?)).collect(),
            eligibility: vec![Eligibility { open: true, may_take: true, preferred: false }; process.members.len()],
            stored: tasks.iter().enumerate().filter_map(holder).collect(),
        }
    });
    let mut within: Vec<_> = within.collect();
    balance(&vec![1; process.members.len()], &mut within, spread);
    for ((stage, tasks), balanced) in tasks.iter().zip(within) {
        for (task, member) in tasks.iter().zip(balanced.owners) {
            worker_ids[*stage][*task] = member.map(|member| process.members[member].1.worker_id);
        }
    }
}
