//! What the log has of the topologies: their internal topics, and the names under which there is progress.
//!
//! No records flow in a script. But tasks create topics and the leader deletes them, so the runner can check that no topic
//! is deleted while a task uses it, and that none is left over.

use std::collections::BTreeSet;
use std::fmt;

use anabranch_coordination::member::AssignedTask;
use anabranch_coordination::{Catalog, Garbage, ProgressMove, TopologyEntry, Wipe};
use anabranch_types::{Duty, Name, StageLayout};

/// One thing in the log. A topic is given as the build that owns it, and its id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stored {
    State(Name, Name),
    Repartition(Name, Name),
    Progress(Name),
}

/// The layout of `task`'s stage.
pub fn stage_of(task: &AssignedTask, catalog: &Catalog) -> StageLayout {
    let mut stages = match &task.duty {
        Some(duty) if matches!(duty.duty, Duty::Compare | Duty::Publish) => {
            duty.scope.publisher_layout(&task.id.topology).stages
        }
        _ => catalog.layout(task.layout).map(|layout| layout.stages.clone()).unwrap_or_default(),
    };
    stages.remove(&task.id.stage).unwrap_or_default()
}

pub fn used_by(task: &AssignedTask, catalog: &Catalog) -> Vec<Stored> {
    let (stage, owner) = (stage_of(task, catalog), |id: &Name| task.storage.owner(id).clone());
    let mut used = vec![Stored::Progress(task.progress_name.clone())];
    used.extend(stage.state.keys().map(|step| Stored::State(owner(step), step.clone())));
    used.extend(stage.repartitions().chain(&stage.feeds).map(|id| Stored::Repartition(owner(id), id.clone())));
    used
}

/// All that belongs to the version which `entry` runs, and what is retained.
pub fn kept_by(entry: &TopologyEntry, catalog: &Catalog) -> Vec<Stored> {
    let (layout, storage) = (catalog.layout(entry.layout).expect("the running layout"), entry.storage());
    let steps = layout.steps().chain(entry.retained_state.keys());
    let mut kept = vec![Stored::Progress(entry.name.clone())];
    kept.extend(entry.retained_at.values().map(|at| Stored::Progress(at.build.clone())));
    kept.extend(steps.map(|step| Stored::State(storage.owner(step).clone(), step.clone())));
    kept.extend(layout.repartitions().map(|id| Stored::Repartition(storage.owner(id).clone(), id.clone())));
    kept
}

pub fn in_garbage(garbage: &Garbage) -> Vec<Stored> {
    let states = garbage.changelogs.iter().map(|(owner, step)| Stored::State(owner.clone(), step.clone()));
    let repartitions = garbage.repartitions.iter().map(|(owner, id)| Stored::Repartition(owner.clone(), id.clone()));
    states.chain(repartitions).chain(garbage.progress.iter().cloned().map(Stored::Progress)).collect()
}

pub fn in_cleanup(entry: &TopologyEntry) -> Vec<Stored> {
    let (cleanup, storage) = (entry.cleanup.clone().unwrap_or_default(), entry.storage());
    let mut stored = if cleanup.wipe == Some(Wipe::Purge) { in_garbage(&entry.garbage) } else { Vec::new() };
    stored.extend(cleanup.changelogs.into_iter().map(|step| Stored::State(storage.owner(&step).clone(), step)));
    stored.extend(cleanup.repartitions.into_iter().map(|id| Stored::Repartition(storage.owner(&id).clone(), id)));
    stored.extend(cleanup.wipe.map(|_| Stored::Progress(entry.name.clone())));
    stored
}

/// Carries out `change`, and says what it was.
pub fn move_progress(change: &ProgressMove, stored: &mut BTreeSet<Stored>) -> String {
    match change {
        ProgressMove::Switch { old, new } => {
            let rebuild = old.rebuild.as_ref().expect("the rebuild that switches");
            format!("the leader switches {} to {}", new.name, rebuild.build)
        }
        ProgressMove::Retain { from, to } => {
            stored.insert(Stored::Progress(to.clone()));
            format!("the leader keeps the offsets of {from} as {to}")
        }
        ProgressMove::Resume { from, to, .. } => {
            assert!(stored.contains(&Stored::Progress(from.clone())), "the offsets of {from} are gone");
            stored.insert(Stored::Progress(to.clone()));
            format!("the leader starts {to} at the offsets of {from}")
        }
        ProgressMove::Rename { from, to } => {
            stored.remove(&Stored::Progress(from.clone()));
            stored.insert(Stored::Progress(to.clone()));
            format!("the leader moves the progress of {from} to {to}")
        }
    }
}

impl fmt::Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_publishers = |id: &Name| id.as_str().starts_with("publish.");
        match self {
            Self::State(owner, step) if is_publishers(step) => write!(f, "the publisher's state of {owner}"),
            Self::Repartition(owner, id) if is_publishers(id) => write!(f, "the staging topic of {owner}"),
            Self::State(owner, step) => write!(f, "the state {owner}/{step}"),
            Self::Repartition(owner, id) => write!(f, "the repartition topic {owner}/{id}"),
            Self::Progress(name) => write!(f, "the progress of {name}"),
        }
    }
}
