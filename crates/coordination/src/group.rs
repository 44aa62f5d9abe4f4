//! One round's reports, arranged by process and by task.

use std::collections::BTreeMap;

use super::{Entry, Hold, Peer, ProcessReport, Report, Roster, Seat, TaskKey, TopologyIndex};
use anabranch_types::ProcessId;

/// The processes in order of id, so that the order of the reports cannot matter.
pub struct Group<'a> {
    pub processes: Vec<Process<'a>>,
    /// Of every report, also one that does not count for its seat. In order of task, then seat.
    holdings: Vec<Holding>,
}

pub struct Process<'a> {
    pub id: ProcessId,
    /// In order of worker, each with the place of its report.
    pub members: Vec<(usize, &'a Report)>,
    /// `None` if the member that speaks for the process missed this round.
    pub report: Option<&'a ProcessReport>,
}

/// One member's hold on one task.
#[derive(Clone, Copy)]
pub struct Holding {
    pub task: TaskKey,
    pub seat: Seat,
    /// The place of the member's report.
    pub member: usize,
    pub hold: Hold,
}

impl<'a> Group<'a> {
    /// Of two reports for one seat, as when a process restarts during a round, the one that holds more counts.
    pub fn of(reports: &'a [Report]) -> Self {
        let mut members: Vec<_> = reports.iter().enumerate().collect();
        members.sort_by_key(|(_, report)| (report.seat, std::cmp::Reverse((report.held.len(), report.serial))));
        let holdings = members.iter().flat_map(|&(member, report)| {
            report.held.iter().map(move |(&task, &hold)| Holding { task, seat: report.seat, member, hold })
        });
        let mut holdings: Vec<_> = holdings.collect();
        holdings.sort_by_key(|holding| holding.task);

        members.dedup_by_key(|(_, report)| report.seat);
        let processes = members.chunk_by(|(_, a), (_, b)| a.seat.process == b.seat.process).map(|members| Process {
            id: members[0].1.seat.process,
            members: members.to_vec(),
            report: members.iter().find_map(|(_, member)| member.process.as_ref()),
        });
        Self { processes: processes.collect(), holdings }
    }

    pub fn position_of(&self, process: ProcessId) -> Option<usize> {
        self.processes.binary_search_by_key(&process, |process| process.id).ok()
    }

    pub fn process(&self, id: ProcessId) -> Option<&Process<'a>> {
        self.position_of(id).map(|at| &self.processes[at])
    }

    /// The report that counts for `seat`, and its place.
    pub fn member(&self, seat: Seat) -> Option<(usize, &'a Report)> {
        let process = self.process(seat.process)?;
        Some(process.members[process.position_of(seat.worker)?])
    }

    pub fn reports(&self) -> impl Iterator<Item = &'a ProcessReport> {
        self.processes.iter().filter_map(|process| process.report)
    }

    pub fn holders(&self, task: TaskKey) -> &[Holding] {
        let from = &self.holdings[self.holdings.partition_point(|holding| holding.task < task)..];
        &from[..from.iter().take_while(|holding| holding.task == task).count()]
    }

    pub fn holders_of_any(&self, topology: TopologyIndex) -> &[Holding] {
        let from = &self.holdings[self.holdings.partition_point(|holding| holding.task.topology < topology)..];
        &from[..from.partition_point(|holding| holding.task.topology == topology)]
    }

    /// Whether a process has just started and some of its workers are still on their way in.
    pub fn is_gathering(&self) -> bool {
        self.processes.iter().any(|process| {
            let is_early =
                |member: &Report| member.generation.is_none() && process.members.len() < member.workers.into();
            process.members.iter().any(|(_, member)| is_early(member))
        })
    }

    /// A process that says nothing of itself keeps the name and address that it had in `earlier`.
    pub fn roster(&self, earlier: &Roster) -> Roster {
        let peer = |process: &Process<'_>| {
            let workers = process.seats().map(|seat| seat.worker).collect();
            match process.report {
                Some(report) => Peer { name: report.name.clone(), url: report.url.clone(), workers },
                None => Peer { workers, ..earlier.get(&process.id).cloned().unwrap_or_default() },
            }
        };
        self.processes.iter().map(|process| (process.id, peer(process))).collect::<BTreeMap<_, _>>()
    }
}

impl Process<'_> {
    pub fn knows(&self, entry: &Entry) -> bool {
        self.report.is_some_and(|report| report.known.contains(&entry.layout))
    }

    /// Whether it has waited too long for the definition, and still lacks it.
    pub fn gave_up_on(&self, entry: &Entry) -> bool {
        self.report.is_some_and(|report| report.overdue.contains(&entry.index)) && !self.knows(entry)
    }

    pub fn stores(&self, task: TaskKey) -> bool {
        self.report.is_some_and(|report| report.stored.contains(&task))
    }

    pub fn seats(&self) -> impl Iterator<Item = Seat> {
        self.members.iter().map(|(_, member)| member.seat)
    }

    pub fn position_of(&self, worker: u16) -> Option<usize> {
        self.seats().position(|seat| seat.worker == worker)
    }
}
