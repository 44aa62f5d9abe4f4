//! Adds standbys to the target: for each stateful task, copies on other processes than its own.

use std::collections::BTreeMap;

use super::assignor::AssignableTopology;
use super::balance::Ratio;
use super::group::{Group, Process};
use crate::{Part, Placement, TargetAssignment, TaskKey, WorkerId};

/// How many standbys each worker has.
#[derive(Default)]
struct Loads(BTreeMap<WorkerId, usize>);

/// Adds standbys to `targets`, which has one target for each topology, with only the active copies. With too few
/// processes, tasks get fewer standbys.
pub fn place(topologies: &[AssignableTopology<'_>], targets: &mut [TargetAssignment], group: &Group<'_>) {
    let mut loads = Loads::default();
    let mut short = Vec::new();

    // First keep the standbys of the last target, so that their load is known before any new one is placed.
    for (topology, target) in topologies.iter().zip(targets) {
        let wanted = wanted_for(topology, group).min(group.processes.len() - 1);
        let stages = target.iter_mut().zip(topology.layout.stages.values()).enumerate();
        for (stage, (placements, _)) in stages.filter(|(_, (_, stage))| wanted > 0 && !stage.state.is_empty()) {
            for (partition, placement) in placements.iter_mut().enumerate() {
                let task = topology.entry.key(stage, partition);
                // B4: a candidate's standbys go with those of the running task.
                for &worker_id in topology.running_placement(task).iter().flat_map(|running| &running.standbys) {
                    if placement.standbys.len() < wanted
                        && is_free(placement, worker_id)
                        && topology.may_follow(task, worker_id, group)
                    {
                        loads.add(placement, worker_id);
                    }
                }
                // The previous owner has the state too. It comes last, because it is no second copy while it still runs
                // the task.
                let earlier = topology.earlier_placement(task).into_iter();
                for worker_id in
                    earlier.flat_map(|placement| placement.standbys.iter().copied().chain([placement.active]))
                {
                    if placement.standbys.len() < wanted
                        && is_free(placement, worker_id)
                        && topology.keeps(task, worker_id, group)
                    {
                        loads.add(placement, worker_id);
                    }
                }
                if placement.standbys.len() < wanted {
                    short.push((topology, task, placement, wanted));
                }
            }
        }
    }

    // Then place the standbys that are still missing.
    for (topology, task, placement, wanted) in short {
        let open_to_all = topology.is_open_to_all(group);
        while placement.standbys.len() < wanted {
            let open = group.processes.iter().filter(|process| open_to_all || process.knows(topology.entry));
            let free = open.filter(|process| placement.worker_ids().all(|worker_id| worker_id.process != process.id));
            let Some(worker_id) = loads.best(free, task, group) else { break };
            loads.add(placement, worker_id);
        }
    }
}

/// Moves standbys from processes above the mean load to those below it, so that none moves twice.
pub fn spread(topologies: &[AssignableTopology<'_>], targets: &mut [TargetAssignment], group: &Group<'_>) {
    let (mut loads, mut counts) = (Loads::default(), vec![0; group.processes.len()]);
    for worker_id in targets.iter().flatten().flatten().flat_map(|placement| &placement.standbys) {
        *loads.0.entry(*worker_id).or_default() += 1;
        group.position_of(worker_id.process).into_iter().for_each(|at| counts[at] += 1);
    }
    let workers = |at: usize| group.processes[at].members.len();
    let mean = Ratio(counts.iter().sum(), (0..counts.len()).map(workers).sum());
    for (topology, target) in topologies.iter().zip(targets).filter(|(topology, _)| topology.beside.is_empty()) {
        for placement in target.iter_mut().flatten() {
            for worker_id in placement.standbys.clone() {
                let load = |at: usize, more: usize| Ratio(counts[at] + more, workers(at));
                let Some(from) = group.position_of(worker_id.process).filter(|at| load(*at, 0) > mean) else {
                    continue;
                };
                let takers = group.processes.iter().enumerate().filter(|(at, process)| {
                    load(*at, 0) < mean
                        && load(*at, 1) < load(from, 0)
                        && placement.worker_ids().all(|worker_id| worker_id.process != process.id)
                        && process.knows(topology.entry)
                });
                let Some((to, process)) = takers.min_by_key(|(at, _)| load(*at, 1)) else { continue };
                let Some(taker) = process.worker_ids().min_by_key(|worker_id| loads.of(*worker_id)) else { continue };
                placement.standbys.retain(|other| *other != worker_id);
                loads.add(placement, taker);
                counts[from] -= 1;
                counts[to] += 1;
            }
        }
    }
}

/// The highest number of standbys that any instance with the definition asks for.
fn wanted_for(topology: &AssignableTopology<'_>, group: &Group<'_>) -> usize {
    // No live work waits for a witness, and a publisher's state is only of use for a short while.
    if matches!(topology.entry.part(), Some(Part::Witness | Part::Publisher)) {
        return 0;
    }
    let layout = &topology.entry.layout;
    let knowing = group.processes.iter().filter(|process| process.knows(topology.entry));
    knowing
        .filter_map(|process| process.subscription)
        .map(|subscription| *subscription.standbys_of.get(layout).unwrap_or(&subscription.standbys))
        .max()
        .unwrap_or(0) as usize
}

/// A2: whether the process of `worker_id` has no copy of the task yet.
fn is_free(placement: &Placement, worker_id: WorkerId) -> bool {
    placement.worker_ids().all(|taken| taken.process != worker_id.process)
}

impl Loads {
    fn add(&mut self, placement: &mut Placement, worker_id: WorkerId) {
        placement.standbys.push(worker_id);
        placement.standbys.sort();
        *self.0.entry(worker_id).or_default() += 1;
    }

    fn of(&self, worker_id: WorkerId) -> usize {
        self.0.get(&worker_id).copied().unwrap_or(0)
    }

    /// Chooses a worker among the `free` processes: one that holds the task already, or else the least loaded worker of
    /// a process that has the state on disk, or else of the least loaded process.
    fn best<'a>(
        &self,
        free: impl Iterator<Item = &'a Process<'a>>,
        task: TaskKey,
        group: &Group<'_>,
    ) -> Option<WorkerId> {
        let holders = group.holders(task);
        let choice = |process: &Process<'_>| {
            let holder =
                process.worker_ids().find(|worker_id| holders.iter().any(|holding| holding.worker_id == *worker_id));
            let all = self.0.range(
                WorkerId { process: process.id, worker: 0 }..=WorkerId { process: process.id, worker: u16::MAX },
            );
            let per_mille = all.map(|(_, load)| load * 1000).sum::<usize>() / process.members.len();
            (holder.is_none(), !process.stores(task), per_mille, holder)
        };
        let ((.., holder), process) =
            free.map(|process| (choice(process), process)).min_by_key(|(choice, _)| *choice)?;
        holder.or_else(|| process.worker_ids().min_by_key(|worker_id| self.of(*worker_id)))
    }
}
