//! What the leader has decided about one topology.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ResetTo, Seat, TaskKey};
use anabranch_types::{LayoutId, Name, Sizing, StateSignature, TaskId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub name: Name,
    /// Tells it from an earlier topology of the same name, which was purged.
    pub birth: u64,
    pub index: TopologyIndex,
    /// The layout that the state belongs to, and the only one whose tasks may run.
    pub layout: LayoutId,
    pub sizing: Arc<Sizing>,
    /// `None` once the topology has left the assignment.
    pub target: Option<Target>,
    /// Every layout that has been wanted or passed over.
    pub seen: BTreeSet<LayoutId>,
    /// Layouts that instances hold, and that would lose state which their files do not give up: by step, the reason.
    pub refused: BTreeMap<LayoutId, BTreeMap<Name, String>>,
    /// Steps of an abandoned layout whose changelogs are kept, each with its signature and number of partitions.
    pub shelved: BTreeMap<Name, (StateSignature, u32)>,
    /// What follows once every task has been released.
    pub next: Option<Next>,
    /// What must be deleted before any task is granted.
    pub clearing: Option<Clearing>,
    /// Where a source with no progress begins, if not at its own `start`.
    pub start: Option<ResetTo>,
    pub controls: Controls,
    /// The ids of the last few requests.
    pub handled: Vec<u64>,
}

/// A topology's short name in the group's messages. It gets a new one whenever its tasks are made anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TopologyIndex(pub u32);

/// Where each task should finally be, by stage and then partition.
pub type Target = Vec<Vec<Place>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub active: Seat,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub standbys: Vec<Seat>,
    /// The task has yet to be handed to the process of `active`, so what that has on disk may be of any age.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_pending: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Next {
    pub layout: LayoutId,
    pub sizing: Arc<Sizing>,
    pub wipe: Option<Wipe>,
    /// Nobody asked for this layout, so the state of the steps that it lacks is kept.
    pub shelves: bool,
    /// Its drain makes no headway, and the file does not give up what is unread.
    pub is_stalled: bool,
    /// It has something to drain, and the topology is paused.
    pub awaits_resume: bool,
}

/// A request to discard all state and progress.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wipe {
    Reset(Option<ResetTo>),
    Purge,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Clearing {
    /// By step.
    pub changelogs: BTreeSet<Name>,
    pub repartitions: BTreeSet<Name>,
    /// With one, the progress goes too, and after a purge so does this entry.
    pub wipe: Option<Wipe>,
}

/// What an operator has asked of the running tasks. They act when a count changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Controls {
    pub paused: bool,
    pub restarts: u32,
    pub skips: u32,
}

impl Entry {
    pub(super) fn new(name: Name, birth: u64, index: TopologyIndex, layout: LayoutId, sizing: Sizing) -> Self {
        Self {
            name,
            birth,
            index,
            layout,
            sizing: Arc::new(sizing),
            target: None,
            seen: [layout].into(),
            refused: BTreeMap::new(),
            shelved: BTreeMap::new(),
            next: None,
            clearing: None,
            start: None,
            controls: Controls::default(),
            handled: Vec::new(),
        }
    }

    /// The layout that is to run.
    pub fn wanted(&self) -> LayoutId {
        self.next.as_ref().map_or(self.layout, |next| next.layout)
    }

    /// Whether the leader has finished with every change.
    pub fn is_steady(&self) -> bool {
        self.next.is_none() && self.clearing.is_none()
    }

    /// Whether the leader has done all that it can without someone's help.
    pub fn is_at_rest(&self) -> bool {
        let is_held_up = |next: &Next| next.wipe.is_none() && (next.is_stalled || next.awaits_resume);
        self.is_steady() || self.next.as_ref().is_some_and(is_held_up)
    }

    pub fn key(&self, stage: usize, partition: usize) -> TaskKey {
        TaskKey { topology: self.index, stage: stage as u16, partition: partition as u32 }
    }

    /// The task that `key` stands for, if this topology has it.
    pub fn task_id(&self, key: TaskKey) -> Option<TaskId> {
        let (stage, count) = self.sizing.tasks.iter().nth(key.stage.into())?;
        let id = TaskId { topology: self.name.clone(), stage: stage.clone(), partition: key.partition };
        (key.partition < *count).then_some(id)
    }

    /// Where one of its tasks should be, while it is in the assignment.
    pub fn place(&self, task: TaskKey) -> Option<&Place> {
        self.target.as_ref()?.get(usize::from(task.stage))?.get(task.partition as usize)
    }

    /// Each task in the assignment, with where it should be.
    pub fn places(&self) -> impl Iterator<Item = (TaskKey, &Place)> {
        self.target.iter().flatten().enumerate().flat_map(move |(stage, places)| {
            places.iter().enumerate().map(move |(partition, place)| (self.key(stage, partition), place))
        })
    }
}

impl Place {
    pub(super) fn at(active: Seat) -> Self {
        Self { active, standbys: Vec::new(), is_pending: false }
    }

    /// The active copy's seat, and then the standbys'.
    pub fn seats(&self) -> impl Iterator<Item = Seat> {
        std::iter::once(self.active).chain(self.standbys.iter().copied())
    }
}
