//! The leader's work, as one pure function from the catalog and the subscriptions to the next catalog and the
//! assignments.
//!
//! The caller gathers [`LeaderInputs`] from the log beforehand, and must commit the catalog changes before it sends the
//! assignments.

mod assignor;
mod balance;
mod builds;
mod choice;
mod group;
mod lifecycle;
mod nested;
mod rebuild;
mod reconciler;
mod refiner;
mod rename;
mod standbys;
mod switch;
#[cfg(test)]
mod tests;
mod unfinished;

pub use builds::last_build_taken;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::{Assignment, Catalog, CatalogChange, HeldAs, Phase, Role, Roster, Subscription, TopologyEntry, WorkerId};
use anabranch_types::{Layout, Name, PublishCounts, ReplayFacts, Topic};
use assignor::{AssignableTopology, assign};
use group::Group;
use lifecycle::{TopologyLifecycle, held_layouts};
use nested::{nested_to_assign, update_nested};
use reconciler::{DesiredPlacement, reconcile};
use refiner::refine;

/// What the leader needs beside the catalog and the subscriptions.
#[derive(Clone, Debug, Default)]
pub struct LeaderInputs {
    /// The number of partitions of each topic that [`topics_to_size`] names and that exists.
    pub partitions: BTreeMap<Topic, u32>,
    /// The topologies whose drain has finished or stalled. A drain that is still making progress is not listed.
    pub drains: BTreeMap<Name, DrainStatus>,
    /// For each topology that [`topologies_to_judge`] names. An edit of one that is not listed waits for a later round.
    pub facts: BTreeMap<Name, ReplayFacts>,
    /// What has been found of each rebuild, after the subscriptions arrived. A rebuild that is not listed stays as it is.
    pub rebuilds: BTreeMap<Name, PhaseReport>,
    pub warmup_config: WarmupConfig,
}

/// Whether a rebuild's phase has done its work, as measured in the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PhaseReport {
    /// The build and the phase that were examined. The report is void for any other.
    pub build: Name,
    pub phase: Phase,
    pub status: PhaseStatus,
    /// What the publisher has done so far.
    pub counts: PublishCounts,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PhaseStatus {
    Unfinished,
    /// For `Switching` and `Closing`, this means that the two versions stand at the same offsets.
    Finished,
    /// The phase will not finish by itself, for this reason. A switch is then given up, and the old version runs on.
    HeldUp(String),
}

/// How the draining of a topology's old layout has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DrainStatus {
    Empty,
    /// Nothing has been read from the topics being drained for the park timeout.
    Stalled,
}

/// How stateful tasks are moved. With no warm-ups, they move at once.
#[derive(Clone, Copy, Debug, Default)]
pub struct WarmupConfig {
    /// How many warm-up copies the whole group may have at once.
    pub max_warmups: usize,
    /// How many changelog offsets a copy may lack and still count as caught up.
    pub acceptable_lag: u64,
}

/// What the leader does in one round: it commits the changes, and only then sends the assignments.
pub struct Decision {
    pub changes: Vec<CatalogChange>,
    /// These must be committed in the same transaction as `changes`. Each reads the progress as it was before that.
    pub moves: Vec<ProgressMove>,
    /// One for each subscription, in the same order.
    pub assignments: Vec<Assignment>,
}

/// A change to the committed progress. No member holds a task whose progress it reads or writes.
#[derive(Clone, Debug, PartialEq)]
pub enum ProgressMove {
    /// B5: a rebuild switches, and the topology takes over its candidate's progress. `old` is the entry just before,
    /// with the rebuild and its candidate. A repartition topic that `new` stores under another build than `old` did
    /// takes the candidate's progress, if it has any.
    Switch { old: Arc<TopologyEntry>, new: Arc<TopologyEntry> },
    /// Copies the progress in every input but the repartition topics, so that a removed step can resume from there.
    Retain { from: Name, to: Name },
    /// Copies the progress in the source `topics` from where it was retained to a candidate that resumes a step.
    Resume { from: Name, to: Name, topics: BTreeSet<Topic> },
    /// B11: moves all progress to another name.
    Rename { from: Name, to: Name },
}

/// Decides one round of the group.
pub fn lead(catalog: &Catalog, subscriptions: &[Subscription], inputs: &LeaderInputs) -> Decision {
    let group = Group::of(subscriptions);
    if group.awaits_workers() {
        // Another round is about to start, and would take back most of what this one gave.
        return Decision {
            changes: Vec::new(),
            moves: Vec::new(),
            assignments: subscriptions.iter().map(keep_current_tasks).collect(),
        };
    }

    let (held, unused_index) = (held_layouts(catalog, &group), catalog.unused_index());
    let mut lifecycle =
        TopologyLifecycle { catalog, group: &group, inputs, held: &held, unused_index, moves: Vec::new() };

    // B11: a rename changes two entries at once, so the rest of the round is decided as if it had come before.
    let renames = lifecycle.pending_renames();
    let stopping: Vec<_> = renames.iter().filter(|(_, old)| lifecycle.may_stop(old)).collect();
    if let Some(mut changes) = stopping.iter().find_map(|(name, old)| lifecycle.rename(old, name)) {
        let mut renamed = catalog.clone();
        changes.iter().for_each(|change| renamed.apply(change.clone()));
        // The facts were gathered under the names as they were, so every edit waits for the next round.
        let rest = lead(&renamed, subscriptions, &LeaderInputs { facts: BTreeMap::new(), ..inputs.clone() });
        changes.extend(rest.changes);
        return Decision { changes, moves: [lifecycle.moves, rest.moves].concat(), assignments: rest.assignments };
    }

    // Admit the new topologies.
    let mut entries: Vec<TopologyEntry> = catalog.entries().map(|entry| TopologyEntry::clone(entry)).collect();
    entries.extend(lifecycle.admit(|name| renames.contains_key(name)));
    entries.sort_by(|a, b| a.name.cmp(&b.name));

    // Advance each topology's lifecycle. One with a pending change keeps only the tasks that must drain. All others go to
    // the assignor, unless their tasks are `ending`: revoked, with the leader waiting for their release.
    let (mut topologies, mut desired_placements, mut ending) = (Vec::new(), Vec::new(), Vec::new());
    for entry in &mut entries {
        if stopping.iter().any(|(_, old)| old.name == entry.name) {
            ending.extend(entry.with_nested().map(|tasks| tasks.index).chain(entry.revoked()));
            continue;
        }
        let inherited = if renames.contains_key(&entry.name) { None } else { lifecycle.advance(entry) };
        ending.extend(entry.revoked());
        let Some(layout) = catalog.layout(entry.layout).cloned() else { continue };
        if entry.next.is_some() {
            desired_placements.extend(draining_placements(entry, &layout, &lifecycle.to_drain(entry), &group));
            ending.push(entry.index);
        } else if entry.renamed_to.is_none() && !entry.revoked().any(|index| index == entry.index) {
            let (is_held, beside) = (held.contains_key(&entry.name), Vec::new());
            topologies.push(AssignableTopology { entry, layout, is_held, inherited, beside, awaits_standbys: false });
        }
    }

    // Compute the target. The tasks of rebuilds come second, so that they move no running task (B4).
    let roster = group.roster(catalog.roster());
    let members_changed = !same_workers(&roster, catalog.roster());
    assign(&mut topologies, &group, members_changed);
    let assigned: BTreeMap<_, _> = topologies.into_iter().map(|it| (it.entry.index, it.layout)).collect();
    let mut nested: Vec<_> = entries.iter().flat_map(|entry| nested_to_assign(entry, &ending)).collect();
    let mut topologies: Vec<_> = nested.iter_mut().filter_map(|tasks| lifecycle.assignable(tasks, &entries)).collect();
    assign(&mut topologies, &group, members_changed);

    // Hold back the moves whose state is cold, and grant what is safe now.
    let own = entries.iter_mut().filter(|entry| entry.may_open_tasks()).filter_map(|entry| {
        let (layout, beside) = (assigned.get(&entry.index)?.clone(), Vec::new());
        Some(AssignableTopology { entry, layout, is_held: true, inherited: None, beside, awaits_standbys: false })
    });
    let mut topologies: Vec<_> = own.chain(topologies).collect();
    desired_placements.extend(refine(&mut topologies, &group, inputs.warmup_config));
    let mut assignments = reconcile(&desired_placements, &ending, &group, subscriptions);
    assignments.iter_mut().for_each(|assignment| assignment.acceptable_lag = inputs.warmup_config.acceptable_lag);

    entries.iter_mut().for_each(|entry| update_nested(entry, &nested));

    // Write back only what has changed.
    let changed = entries.into_iter().filter(|entry| catalog.entry(&entry.name).is_none_or(|old| **old != *entry));
    let mut changes = Vec::new();
    for entry in changed {
        changes.extend(catalog.mixed_by_change(&entry));
        changes.push(CatalogChange::Topology(Arc::new(entry)));
    }
    changes.extend(lifecycle.purged_without_entry().into_iter().flat_map(|name| catalog.without_layouts_of(name)));
    if roster != *catalog.roster() {
        changes.push(CatalogChange::Roster(roster));
    }
    Decision { changes, moves: lifecycle.moves, assignments }
}

/// The topologies whose [`ReplayFacts`] this round needs.
pub fn topologies_to_judge(catalog: &Catalog, subscriptions: &[Subscription]) -> BTreeSet<Name> {
    choice::topologies_to_judge(catalog, &Group::of(subscriptions))
}

/// The topics whose partitions must be counted for this round.
pub fn topics_to_size(catalog: &Catalog, subscriptions: &[Subscription]) -> BTreeSet<Topic> {
    lifecycle::topics_to_size(catalog, &Group::of(subscriptions))
}

/// An assignment that lets a member keep what it holds. It answers no subscription, so the member rejoins.
fn keep_current_tasks(subscription: &Subscription) -> Assignment {
    let role = |hold: &HeldAs| match hold {
        HeldAs::Running | HeldAs::Starting(_) => Some(Role::Active),
        HeldAs::Releasing => None,
        HeldAs::Standby(_) => Some(Role::Standby),
        HeldAs::Warmup(_) | HeldAs::FailedWarmup => Some(Role::Warmup),
    };
    let tasks = subscription.held.iter().filter_map(|(task, hold)| Some((*task, role(hold)?))).collect();
    Assignment { tasks, ..Assignment::default() }
}

/// E7: places the old tasks of the stages that must drain. Each stays where it is if that process still has the old
/// definition, and otherwise goes to a process that does.
fn draining_placements(
    entry: &TopologyEntry,
    layout: &Layout,
    draining: &BTreeSet<Name>,
    group: &Group<'_>,
) -> Vec<DesiredPlacement> {
    let able = group.processes.iter().filter(|process| {
        process.knows(entry)
            || process.subscription.is_some_and(|subscription| subscription.retired.contains(&entry.layout))
    });
    let able: Vec<WorkerId> = able.flat_map(|process| process.worker_ids()).collect();
    let stages = layout.stages.iter().enumerate();
    let draining = stages.filter(|(_, (name, _))| draining.contains(*name));
    let tasks = draining.flat_map(|(stage, (name, _))| {
        (0..entry.sizing.tasks_of(name) as usize).map(move |partition| entry.key(stage, partition))
    });
    let desired = |(task, spare): (_, &WorkerId)| {
        let holders =
            group.holders(task).iter().filter(|holding| holding.hold.is_active()).map(|holding| holding.worker_id);
        let placed = entry.placement(task).map(|placement| placement.active);
        DesiredPlacement {
            task,
            active: holders.chain(placed).find(|worker_id| able.contains(worker_id)).unwrap_or(*spare),
            copies: Vec::new(),
        }
    };
    tasks.zip(able.iter().cycle()).map(desired).collect()
}

fn same_workers(a: &Roster, b: &Roster) -> bool {
    a.iter().map(|(id, peer)| (id, &peer.workers)).eq(b.iter().map(|(id, peer)| (id, &peer.workers)))
}
