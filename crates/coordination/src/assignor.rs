//! Computes the target: where every task should finally be.

use super::balance::{Access, Stage, balance};
use super::group::{Group, Process};
use super::succession::Inheritance;
use super::{Entry, Place, Seat, Target, TaskKey, standbys};
use anabranch_types::Layout;

/// A topology whose tasks may be placed.
pub struct Placing<'a> {
    pub entry: &'a mut Entry,
    pub layout: &'a Layout,
    /// Some instance holds a layout of this name, if only an outdated one.
    pub is_held: bool,
    pub inheritance: Option<Inheritance>,
}

/// By stage and partition.
type Seats = Vec<Vec<Option<Seat>>>;

/// Rewrites each entry's target. Unless `members_changed`, a task moves only for a reason of its own topology's.
pub fn assign(placings: &mut Vec<Placing<'_>>, group: &Group<'_>, members_changed: bool) {
    placings.retain_mut(|placing| {
        let stays = placing.is_in_assignment(group);
        placing.entry.target.take_if(|_| !stays);
        stays
    });
    let kept: Vec<_> = placings.iter().map(|placing| placing.kept_seats(group)).collect();
    let over_processes = |(placing, kept): (&Placing<'_>, &Seats)| placing.over_processes(kept, group, members_changed);
    let mut stages: Vec<_> = placings.iter().zip(&kept).flat_map(over_processes).collect();
    let weights: Vec<_> = group.processes.iter().map(|process| process.members.len()).collect();
    balance(&weights, &mut stages, members_changed);

    let firsts =
        placings.iter().flat_map(|placing| (0..placing.layout.stages.len()).map(|at| placing.entry.key(at, 0)));
    let firsts: Vec<_> = firsts.collect();
    let mut seats: Seats = kept.into_iter().flatten().collect();
    for position in 0..group.processes.len() {
        over_members(group, position, &stages, &firsts, &mut seats, members_changed);
    }

    let mut places = seats.into_iter().map(|stage| stage.into_iter().flatten().map(Place::at).collect());
    let mut targets: Vec<_> =
        placings.iter().map(|placing| places.by_ref().take(placing.layout.stages.len()).collect()).collect();
    standbys::place(placings, &mut targets, group);
    if members_changed {
        standbys::spread(placings, &mut targets, group);
    }
    for (placing, mut target) in placings.iter_mut().zip(targets) {
        placing.mark_pending(&mut target);
        placing.entry.target = Some(target);
    }
}

impl Placing<'_> {
    /// Where the task was meant to be before this round.
    pub fn earlier_place(&self, task: TaskKey) -> Option<&Place> {
        let places = self.entry.target.as_ref().or(self.inheritance.as_ref())?;
        places.get(task.stage as usize)?.get(task.partition as usize)
    }

    /// Whether the member at `seat` still has the claim that the last target gave it.
    pub fn keeps(&self, task: TaskKey, seat: Seat, group: &Group<'_>) -> bool {
        let Some((process, (_, member))) = group.process(seat.process).zip(group.member(seat)) else { return false };
        // Without the definition, a member keeps what it has parked or was about to. One that restarted has no claim.
        process.knows(self.entry)
            || !process.gave_up_on(self.entry) && (!member.newcomer || member.held.contains_key(&task))
    }

    /// A new layout goes where it should finally be, known or not. After that it moves only to those that know it.
    pub fn is_open_to_all(&self, group: &Group<'_>) -> bool {
        self.entry.target.is_none() || !group.processes.iter().any(|process| process.knows(self.entry))
    }

    /// A task is pending from the round that aims it at another process, until the refiner lets it go there.
    fn mark_pending(&self, target: &mut Target) {
        for (stage, places) in target.iter_mut().enumerate() {
            for (partition, place) in places.iter_mut().enumerate() {
                let earlier = self.earlier_place(self.entry.key(stage, partition));
                place.is_pending =
                    earlier.is_some_and(|earlier| earlier.is_pending || earlier.active.process != place.active.process);
            }
        }
    }

    /// A topology that nobody holds stays while its tasks are parked in time, since its file may come back.
    fn is_in_assignment(&self, group: &Group<'_>) -> bool {
        let (entry, processes) = (&*self.entry, || group.processes.iter());
        if processes().any(|process| process.knows(entry)) {
            return true;
        }
        let is_parked = || self.is_held || entry.places().any(|(task, place)| self.keeps(task, place.active, group));
        entry.target.is_some() && processes().any(|process| process.report.is_none())
            || (entry.target.is_some() || self.inheritance.is_some())
                && !processes().any(|process| process.gave_up_on(entry))
                && is_parked()
    }

    /// The seats of the last target that still stand.
    fn kept_seats(&self, group: &Group<'_>) -> Seats {
        let kept = |task| Some(self.earlier_place(task)?.active).filter(|seat| self.keeps(task, *seat, group));
        let stage =
            |(stage, count): (usize, &u32)| (0..*count as usize).map(|at| kept(self.entry.key(stage, at))).collect();
        self.entry.sizing.tasks.values().enumerate().map(stage).collect()
    }

    fn over_processes(&self, kept: &Seats, group: &Group<'_>, members_changed: bool) -> Vec<Stage> {
        let open_to_all = self.is_open_to_all(group);
        let access = group.processes.iter().map(|process| {
            let knows = process.knows(self.entry);
            // A process that knows the topology and has none of it has just received the file.
            let has_none = || !kept.iter().flatten().flatten().any(|seat| seat.process == process.id);
            Access { open: knows || open_to_all, may_take: knows && (members_changed || has_none()), preferred: knows }
        });
        let access: Vec<_> = access.collect();
        let stage = |(stage, seats): (usize, &Vec<Option<Seat>>)| {
            let tasks = || (0..seats.len()).map(|at| (at, self.entry.key(stage, at)));
            let holders = tasks().flat_map(|(at, task)| group.holders(task).iter().map(move |holding| (at, holding)));
            let mut holders: Vec<_> = holders.collect();
            holders.sort_by_key(|(_, holding)| (!holding.hold.is_active(), holding.hold.lag().unwrap_or(u64::MAX)));
            let copies =
                holders.into_iter().filter_map(|(at, holding)| Some((at, group.position_of(holding.seat.process)?)));
            let disks = group.processes.iter().enumerate().flat_map(|(bin, process)| {
                tasks().filter(|(_, task)| process.stores(*task)).map(move |(at, _)| (at, bin))
            });
            Stage {
                owners: seats.iter().map(|seat| group.position_of(seat.as_ref()?.process)).collect(),
                access: access.clone(),
                stored: copies.chain(disks).collect(),
            }
        };
        kept.iter().enumerate().map(stage).collect()
    }
}

/// Seats the tasks that `stages` gave to the process at `position`. `firsts` has each stage's first task.
fn over_members(
    group: &Group<'_>,
    position: usize,
    stages: &[Stage],
    firsts: &[TaskKey],
    seats: &mut Seats,
    spread: bool,
) {
    let process: &Process<'_> = &group.processes[position];
    let tasks_of = |stage: &Stage| -> Vec<usize> {
        (0..stage.owners.len()).filter(|task| stage.owners[*task] == Some(position)).collect()
    };
    let tasks: Vec<_> = stages.iter().map(tasks_of).enumerate().filter(|(_, tasks)| !tasks.is_empty()).collect();
    let member_of = |seat: Seat| process.position_of(seat.worker).filter(|_| seat.process == process.id);
    let within = tasks.iter().map(|(stage, tasks)| {
        let holder = |(at, task): (usize, &usize)| {
            let holders = group.holders(TaskKey { partition: *task as u32, ..firsts[*stage] });
            Some((at, holders.iter().find_map(|holding| member_of(holding.seat))?))
        };
        Stage {
            owners: tasks.iter().map(|task| member_of(seats[*stage][*task]?)).collect(),
            access: vec![Access { open: true, may_take: true, preferred: false }; process.members.len()],
            stored: tasks.iter().enumerate().filter_map(holder).collect(),
        }
    });
    let mut within: Vec<_> = within.collect();
    balance(&vec![1; process.members.len()], &mut within, spread);
    for ((stage, tasks), balanced) in tasks.iter().zip(within) {
        for (task, member) in tasks.iter().zip(balanced.owners) {
            seats[*stage][*task] = member.map(|member| process.members[member].1.seat);
        }
    }
}
