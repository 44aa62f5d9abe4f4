//! Adds standbys to the target: for each stateful task, copies on other processes than its own.

use std::collections::BTreeMap;

use super::assignor::Placing;
use super::balance::Ratio;
use super::group::{Group, Process};
use super::{Place, Seat, Target, TaskKey};

/// How many standbys each seat has.
#[derive(Default)]
struct Loads(BTreeMap<Seat, usize>);

/// `targets` has one per placing, with the actives alone. Too few processes simply means fewer standbys.
pub fn place(placings: &[Placing<'_>], targets: &mut [Target], group: &Group<'_>) {
    let mut loads = Loads::default();
    let mut short = Vec::new();
    for (placing, target) in placings.iter().zip(targets) {
        let wanted = wanted_for(placing, group).min(group.processes.len() - 1);
        let stages = target.iter_mut().zip(placing.layout.stages.values()).enumerate();
        for (stage, (places, _)) in stages.filter(|(_, (_, stage))| wanted > 0 && !stage.state.is_empty()) {
            for (partition, place) in places.iter_mut().enumerate() {
                let task = placing.entry.key(stage, partition);
                // The last owner has the state too. It comes last, as it is no second copy while it runs the task.
                let earlier = placing.earlier_place(task).into_iter();
                for seat in earlier.flat_map(|place| place.standbys.iter().copied().chain([place.active])) {
                    if place.standbys.len() < wanted && is_free(place, seat) && placing.keeps(task, seat, group) {
                        loads.add(place, seat);
                    }
                }
                if place.standbys.len() < wanted {
                    short.push((placing, task, place, wanted));
                }
            }
        }
    }
    for (placing, task, place, wanted) in short {
        let open_to_all = placing.is_open_to_all(group);
        while place.standbys.len() < wanted {
            let open = group.processes.iter().filter(|process| open_to_all || process.knows(placing.entry));
            let free = open.filter(|process| place.seats().all(|seat| seat.process != process.id));
            let Some(seat) = loads.best(free, task, group) else { break };
            loads.add(place, seat);
        }
    }
}

/// Moves standbys from processes above the mean load to those below it, so that none moves twice.
pub fn spread(placings: &[Placing<'_>], targets: &mut [Target], group: &Group<'_>) {
    let (mut loads, mut counts) = (Loads::default(), vec![0; group.processes.len()]);
    for seat in targets.iter().flatten().flatten().flat_map(|place| &place.standbys) {
        *loads.0.entry(*seat).or_default() += 1;
        group.position_of(seat.process).into_iter().for_each(|at| counts[at] += 1);
    }
    let workers = |at: usize| group.processes[at].members.len();
    let mean = Ratio(counts.iter().sum(), (0..counts.len()).map(workers).sum());
    for (placing, target) in placings.iter().zip(targets) {
        for place in target.iter_mut().flatten() {
            for seat in place.standbys.clone() {
                let load = |at: usize, more: usize| Ratio(counts[at] + more, workers(at));
                let Some(from) = group.position_of(seat.process).filter(|at| load(*at, 0) > mean) else { continue };
                let takers = group.processes.iter().enumerate().filter(|(at, process)| {
                    load(*at, 0) < mean
                        && load(*at, 1) < load(from, 0)
                        && place.seats().all(|seat| seat.process != process.id)
                        && process.knows(placing.entry)
                });
                let Some((to, process)) = takers.min_by_key(|(at, _)| load(*at, 1)) else { continue };
                let Some(taker) = process.seats().min_by_key(|seat| loads.of(*seat)) else { continue };
                place.standbys.retain(|other| *other != seat);
                loads.add(place, taker);
                counts[from] -= 1;
                counts[to] += 1;
            }
        }
    }
}

/// The most that any instance with the definition asks for.
fn wanted_for(placing: &Placing<'_>, group: &Group<'_>) -> usize {
    let layout = &placing.entry.layout;
    let knowing = group.reports().filter(|report| report.known.contains(layout));
    knowing.map(|report| *report.standbys_of.get(layout).unwrap_or(&report.standbys)).max().unwrap_or(0) as usize
}

fn is_free(place: &Place, seat: Seat) -> bool {
    place.seats().all(|taken| taken.process != seat.process)
}

impl Loads {
    fn add(&mut self, place: &mut Place, seat: Seat) {
        place.standbys.push(seat);
        place.standbys.sort();
        *self.0.entry(seat).or_default() += 1;
    }

    fn of(&self, seat: Seat) -> usize {
        self.0.get(&seat).copied().unwrap_or(0)
    }

    /// A member that holds the task, or else the least loaded one of a process with the state, or of any.
    fn best<'a>(&self, free: impl Iterator<Item = &'a Process<'a>>, task: TaskKey, group: &Group<'_>) -> Option<Seat> {
        let holders = group.holders(task);
        let choice = |process: &Process<'_>| {
            let holder = process.seats().find(|seat| holders.iter().any(|holding| holding.seat == *seat));
            let all =
                self.0.range(Seat { process: process.id, worker: 0 }..=Seat { process: process.id, worker: u16::MAX });
            let per_mille = all.map(|(_, load)| load * 1000).sum::<usize>() / process.members.len();
            (holder.is_none(), !process.stores(task), per_mille, holder)
        };
        let ((.., holder), process) =
            free.map(|process| (choice(process), process)).min_by_key(|(choice, _)| *choice)?;
        holder.or_else(|| process.seats().min_by_key(|seat| self.of(*seat)))
    }
}
