//! One round's subscriptions, indexed by process and by task.

use std::collections::BTreeMap;

use crate::{
    HeldAs, Part, Peer, ProcessSubscription, Roster, Subscription, TaskKey, TopologyEntry, TopologyIndex, WorkerId,
};
use anabranch_types::ProcessId;

/// The members of one round. Processes are sorted by id, so that the order of the subscriptions cannot affect the
/// result.
pub struct Group<'a> {
    pub processes: Vec<Process<'a>>,
    /// From every subscription, including a duplicate that does not count for its worker: that member may still have
    /// the task open. Sorted by task, then worker.
    holdings: Vec<TaskHolder>,
}

/// The members that belong to one instance.
pub struct Process<'a> {
    pub id: ProcessId,
    /// In order of worker, each with the index of its subscription.
    pub members: Vec<(usize, &'a Subscription)>,
    /// `None` if the process's reporting member missed this round.
    pub subscription: Option<&'a ProcessSubscription>,
}

/// A member that holds a task, and how.
#[derive(Clone, Copy)]
pub struct TaskHolder {
    pub task: TaskKey,
    pub worker_id: WorkerId,
    /// The index of the member's subscription.
    pub member: usize,
    pub hold: HeldAs,
}

impl<'a> Group<'a> {
    /// A worker can have two subscriptions, as when its process restarts during a round. The one that holds more tasks
    /// counts.
    pub fn of(subscriptions: &'a [Subscription]) -> Self {
        let mut members: Vec<_> = subscriptions.iter().enumerate().collect();
        members.sort_by_key(|(_, subscription)| {
            (subscription.worker_id, std::cmp::Reverse((subscription.held.len(), subscription.serial)))
        });
        let holdings = members.iter().flat_map(|&(member, subscription)| {
            subscription.held.iter().map(move |(&task, &hold)| TaskHolder {
                task,
                worker_id: subscription.worker_id,
                member,
                hold,
            })
        });
        let mut holdings: Vec<_> = holdings.collect();
        holdings.sort_by_key(|holding| holding.task);

        members.dedup_by_key(|(_, subscription)| subscription.worker_id);
        let processes =
            members.chunk_by(|(_, a), (_, b)| a.worker_id.process == b.worker_id.process).map(|members| Process {
                id: members[0].1.worker_id.process,
                members: members.to_vec(),
                subscription: members.iter().find_map(|(_, member)| member.process.as_ref()),
            });
        Self { processes: processes.collect(), holdings }
    }

    pub fn position_of(&self, process: ProcessId) -> Option<usize> {
        self.processes.binary_search_by_key(&process, |process| process.id).ok()
    }

    pub fn process(&self, id: ProcessId) -> Option<&Process<'a>> {
        self.position_of(id).map(|at| &self.processes[at])
    }

    /// The subscription that counts for `worker_id`, and its index.
    pub fn member(&self, worker_id: WorkerId) -> Option<(usize, &'a Subscription)> {
        let process = self.process(worker_id.process)?;
        Some(process.members[process.position_of(worker_id.worker)?])
    }

    pub fn subscriptions(&self) -> impl Iterator<Item = &'a ProcessSubscription> {
        self.processes.iter().filter_map(|process| process.subscription)
    }

    pub fn holders(&self, task: TaskKey) -> &[TaskHolder] {
        let from = &self.holdings[self.holdings.partition_point(|holding| holding.task < task)..];
        &from[..from.iter().take_while(|holding| holding.task == task).count()]
    }

    pub fn holders_of_any(&self, topology: TopologyIndex) -> &[TaskHolder] {
        let from = &self.holdings[self.holdings.partition_point(|holding| holding.task.topology < topology)..];
        &from[..from.partition_point(|holding| holding.task.topology == topology)]
    }

    /// Whether the reporting member of every process is in this round.
    pub fn has_all_reports(&self) -> bool {
        self.processes.iter().all(|process| process.subscription.is_some())
    }

    /// Whether any process has had tasks of `entry` parked for the park timeout.
    pub fn has_park_timed_out(&self, entry: &TopologyEntry) -> bool {
        self.processes.iter().any(|process| process.park_timed_out(entry))
    }

    /// Whether a process has just started and some of its workers have not joined yet.
    pub fn awaits_workers(&self) -> bool {
        self.processes.iter().any(|process| {
            let is_early =
                |member: &Subscription| member.generation.is_none() && process.members.len() < member.workers.into();
            process.members.iter().any(|(_, member)| is_early(member))
        })
    }

    /// The roster of this round. A process whose reporting member is absent keeps the name and address that it had in
    /// `earlier`.
    pub fn roster(&self, earlier: &Roster) -> Roster {
        let peer = |process: &Process<'_>| {
            let workers = process.worker_ids().map(|worker_id| worker_id.worker).collect();
            match process.subscription {
                Some(subscription) => Peer { name: subscription.name.clone(), url: subscription.url.clone(), workers },
                None => Peer { workers, ..earlier.get(&process.id).cloned().unwrap_or_default() },
            }
        };
        self.processes.iter().map(|process| (process.id, peer(process))).collect::<BTreeMap<_, _>>()
    }
}

impl Process<'_> {
    /// Whether the process has a definition that can run the tasks of `entry`.
    pub fn knows(&self, entry: &TopologyEntry) -> bool {
        let Some(subscription) = self.subscription else { return false };
        if subscription.known.contains(&entry.layout) {
            // A process whose definition has a candidate's layout but another lineage reports the candidate as overdue.
            return entry.part() != Some(Part::Candidate) || !subscription.overdue.contains(&entry.index);
        }
        // B8, P7: a definition that an edit has replaced counts during a rebuild, but one that was removed does not.
        entry.runs_retired()
            && subscription.retired.contains(&entry.layout)
            && !entry.seen.is_disjoint(&subscription.known)
    }

    /// Whether the process has had tasks of `entry` parked for the park timeout, and still lacks the definition.
    pub fn park_timed_out(&self, entry: &TopologyEntry) -> bool {
        self.subscription.is_some_and(|subscription| subscription.overdue.contains(&entry.index)) && !self.knows(entry)
    }

    pub fn stores(&self, task: TaskKey) -> bool {
        self.subscription.is_some_and(|subscription| subscription.stored.contains(&task))
    }

    pub fn worker_ids(&self) -> impl Iterator<Item = WorkerId> {
        self.members.iter().map(|(_, member)| member.worker_id)
    }

    pub fn position_of(&self, worker: u16) -> Option<usize> {
        self.worker_ids().position(|worker_id| worker_id.worker == worker)
    }
}
