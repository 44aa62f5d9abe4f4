//! The leader's work, as one function from the catalog and the reports to the next catalog and the assignments.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::assignor::{Placing, assign};
use super::group::Group;
use super::reconciler::{Wish, reconcile};
use super::refiner::refine;
use super::succession::{self, Succession, held_layouts};
use super::{Assignment, Catalog, Change, Entry, Hold, Report, Role, Roster, Seat};
use anabranch_types::{Layout, Name, Topic};

/// What the leader has found out, beside the catalog and the reports.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// The count of each topic that [`topics_to_size`] names and that exists.
    pub partitions: BTreeMap<Topic, u32>,
    /// For a topology whose next layout drops repartition topics, and that is not simply making headway with them.
    pub drains: BTreeMap<Name, Drain>,
    pub warming: Warming,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drain {
    Empty,
    /// Nothing has been read from them for the park timeout.
    Stalled,
}

/// How stateful tasks are moved. With no warm-ups, they move at once.
#[derive(Clone, Copy, Debug, Default)]
pub struct Warming {
    pub max_warmups: usize,
    pub acceptable_lag: u64,
}

/// What the leader does in one round: it commits the changes, and only then sends the assignments.
pub struct Decision {
    pub changes: Vec<Change>,
    /// One per report, in their order.
    pub assignments: Vec<Assignment>,
}

pub fn lead(catalog: &Catalog, reports: &[Report], facts: &Facts) -> Decision {
    let group = Group::of(reports);
    if group.is_gathering() {
        // Another round is about to start, and would take back most of what this one gave.
        return Decision { changes: Vec::new(), assignments: reports.iter().map(as_it_is).collect() };
    }

    let held = held_layouts(catalog, &group);
    let mut succession =
        Succession { catalog, group: &group, facts, held: &held, unused_index: catalog.unused_index() };
    let mut entries: Vec<Entry> = catalog.entries().map(|entry| Entry::clone(entry)).collect();
    entries.extend(succession.admit());
    entries.sort_by(|a, b| a.name.cmp(&b.name));

    let (mut placings, mut wishes, mut ending) = (Vec::new(), Vec::new(), Vec::new());
    for entry in &mut entries {
        let inheritance = succession.advance(entry);
        let Some(layout) = catalog.layout(entry.layout) else { continue };
        if entry.next.is_some() {
            wishes.extend(drainers(entry, layout, &succession.to_drain(entry), &group));
            ending.push(entry.index);
        } else {
            placings.push(Placing { is_held: held.contains_key(&entry.name), entry, layout, inheritance });
        }
    }
    let roster = group.roster(catalog.roster());
    assign(&mut placings, &group, !same_seats(&roster, catalog.roster()));
    placings.retain(|placing| placing.entry.clearing.is_none());
    wishes.extend(refine(&mut placings, &group, facts.warming));
    let mut assignments = reconcile(&wishes, &ending, &group, reports);
    assignments.iter_mut().for_each(|assignment| assignment.acceptable_lag = facts.warming.acceptable_lag);

    let changed = entries.into_iter().filter(|entry| catalog.entry(&entry.name).is_none_or(|old| **old != *entry));
    let mut changes: Vec<_> = changed.map(|entry| Change::Topology(Arc::new(entry))).collect();
    changes.extend(succession.purged_without_entry().into_iter().flat_map(|name| catalog.without_layouts_of(name)));
    if roster != *catalog.roster() {
        changes.push(Change::Roster(roster));
    }
    Decision { changes, assignments }
}

/// The topics whose partitions must be counted for this round.
pub fn topics_to_size(catalog: &Catalog, reports: &[Report]) -> BTreeSet<Topic> {
    succession::topics_to_size(catalog, &Group::of(reports))
}

/// Lets a member keep what it holds. It answers no report, so the member rejoins.
fn as_it_is(report: &Report) -> Assignment {
    let role = |hold: &Hold| match hold {
        Hold::Running | Hold::Starting(_) => Some(Role::Active),
        Hold::Releasing => None,
        Hold::Standby(_) => Some(Role::Standby),
        Hold::Warmup(_) | Hold::FailedWarmup => Some(Role::Warmup),
    };
    let tasks = report.held.iter().filter_map(|(task, hold)| Some((*task, role(hold)?))).collect();
    Assignment { tasks, ..Assignment::default() }
}

/// The old tasks of the stages that must drain, each where it is or else on a process that still has their definition.
fn drainers(entry: &Entry, layout: &Layout, draining: &BTreeSet<Name>, group: &Group<'_>) -> Vec<Wish> {
    let able = group.processes.iter().filter(|process| {
        process.knows(entry) || process.report.is_some_and(|report| report.retired.contains(&entry.layout))
    });
    let able: Vec<Seat> = able.flat_map(|process| process.seats()).collect();
    let stages = layout.stages.iter().enumerate();
    let draining = stages.filter(|(_, (name, _))| draining.contains(*name));
    let tasks = draining.flat_map(|(stage, (name, _))| {
        (0..entry.sizing.tasks_of(name) as usize).map(move |partition| entry.key(stage, partition))
    });
    let wish = |(task, spare): (_, &Seat)| {
        let holders = group.holders(task).iter().filter(|holding| holding.hold.is_active()).map(|holding| holding.seat);
        let placed = entry.place(task).map(|place| place.active);
        Wish {
            task,
            active: holders.chain(placed).find(|seat| able.contains(seat)).unwrap_or(*spare),
            copies: Vec::new(),
        }
    };
    tasks.zip(able.iter().cycle()).map(wish).collect()
}

fn same_seats(a: &Roster, b: &Roster) -> bool {
    a.iter().map(|(id, peer)| (id, &peer.workers)).eq(b.iter().map(|(id, peer)| (id, &peer.workers)))
}
