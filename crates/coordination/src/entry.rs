//! What the leader has decided about one topology.
//!
//! These types are stored in the catalog as JSON, so the serialized names of their fields must not change.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ResetTo, TaskKey, WorkerId};
use anabranch_types::{LayoutId, Name, Sizing, StateSignature, Storage, TaskId};

/// A topology's record in the catalog. Only the leader changes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopologyEntry {
    pub name: Name,
    /// Distinguishes this topology from an earlier one of the same name, which was purged.
    #[serde(rename = "birth")]
    pub incarnation: u64,
    pub index: TopologyIndex,
    /// The layout that the state belongs to, and the only one whose tasks may run.
    pub layout: LayoutId,
    pub sizing: Arc<Sizing>,
    /// `None` while everything is stored under the topology's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage: Option<Arc<Storage>>,
    /// `None` once the topology has left the assignment.
    pub target: Option<TargetAssignment>,
    /// Every layout that the leader has chosen or passed over. An instance that starts with one of these is outdated,
    /// and does not roll the topology back.
    pub seen: BTreeSet<LayoutId>,
    /// Layouts that the leader refused because they would lose state without `on_state_loss: allow`. Each has the steps
    /// concerned, with the reason.
    pub refused: BTreeMap<LayoutId, BTreeMap<Name, String>>,
    /// Steps of an abandoned layout whose changelogs are kept in case the layout returns, each with its signature and
    /// number of partitions.
    #[serde(rename = "shelved")]
    pub retained_state: BTreeMap<Name, (StateSignature, u32)>,
    /// The change that takes effect once every task has been released.
    pub next: Option<PendingChange>,
    /// What must be deleted before any task is granted.
    #[serde(rename = "clearing")]
    pub cleanup: Option<Cleanup>,
    /// Where a source with no progress begins, if not at its own `start`.
    pub start: Option<ResetTo>,
    pub controls: Controls,
    /// The ids of the last few requests, so that a request which is sent again acts only once.
    pub handled: Vec<u64>,
}

/// A topology's short id in the group's messages. A topology gets a new index whenever its tasks are recreated, so an
/// old task is never mistaken for a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TopologyIndex(pub u32);

/// Where each task should finally be, by stage and then partition.
pub type TargetAssignment = Vec<Vec<Placement>>;

/// The workers that should have one task's active copy and its standbys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub active: WorkerId,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub standbys: Vec<WorkerId>,
    /// The task has not yet been handed to the process of `active`, so any state on that process's disk may be old.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_pending: bool,
}

/// A change that needs new tasks: another layout, other partition counts, a reset or a purge.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PendingChange {
    pub layout: LayoutId,
    pub sizing: Arc<Sizing>,
    pub wipe: Option<Wipe>,
    /// The leader fell back to this layout and no user asked for it, so the state of the steps that it lacks is kept.
    #[serde(rename = "shelves")]
    pub retains_state: bool,
    /// The old layout's drain makes no progress, and the new file does not allow the unread records to be lost.
    pub is_stalled: bool,
    /// The old layout has records to drain, and cannot while the topology is paused.
    pub awaits_resume: bool,
}

/// A request to discard all state and progress.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wipe {
    Reset(Option<ResetTo>),
    Purge,
}

/// The internal topics that must be deleted before a topology's new tasks may start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cleanup {
    /// The steps whose changelogs are deleted.
    pub changelogs: BTreeSet<Name>,
    pub repartitions: BTreeSet<Name>,
    /// If set, the topology's progress is deleted too. A purge also deletes the catalog entry.
    pub wipe: Option<Wipe>,
}

/// What an operator has asked of the running tasks. A task restarts or skips when it sees that count change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Controls {
    pub paused: bool,
    pub restarts: u32,
    pub skips: u32,
}

impl TopologyEntry {
    pub(super) fn new(name: Name, incarnation: u64, index: TopologyIndex, layout: LayoutId, sizing: Sizing) -> Self {
        Self {
            name,
            incarnation,
            index,
            layout,
            sizing: Arc::new(sizing),
            storage: None,
            target: None,
            seen: [layout].into(),
            refused: BTreeMap::new(),
            retained_state: BTreeMap::new(),
            next: None,
            cleanup: None,
            start: None,
            controls: Controls::default(),
            handled: Vec::new(),
        }
    }

    /// The names under which the state and the repartition topics are stored.
    pub fn storage(&self) -> Arc<Storage> {
        self.storage.clone().unwrap_or_else(|| Arc::new(Storage::of(&self.name)))
    }

    /// The layout that should run: that of the pending change, or else the current one.
    pub fn wanted(&self) -> LayoutId {
        self.next.as_ref().map_or(self.layout, |next| next.layout)
    }

    /// Whether the leader has finished with every change.
    pub fn is_steady(&self) -> bool {
        self.next.is_none() && self.cleanup.is_none()
    }

    /// Whether the leader has nothing more to do until a user steps in.
    pub fn is_at_rest(&self) -> bool {
        let is_held_up = |next: &PendingChange| next.wipe.is_none() && (next.is_stalled || next.awaits_resume);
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

    /// The target placement of one of the topology's tasks, while the topology is in the assignment.
    pub fn placement(&self, task: TaskKey) -> Option<&Placement> {
        self.target.as_ref()?.get(usize::from(task.stage))?.get(task.partition as usize)
    }

    /// Each task in the assignment, with where it should be.
    pub fn placements(&self) -> impl Iterator<Item = (TaskKey, &Placement)> {
        self.target.iter().flatten().enumerate().flat_map(move |(stage, placements)| {
            placements.iter().enumerate().map(move |(partition, placement)| (self.key(stage, partition), placement))
        })
    }
}

impl Placement {
    pub(super) fn at(active: WorkerId) -> Self {
        Self { active, standbys: Vec::new(), is_pending: false }
    }

    /// The worker of the active copy, and then those of the standbys.
    pub fn worker_ids(&self) -> impl Iterator<Item = WorkerId> {
        std::iter::once(self.active).chain(self.standbys.iter().copied())
    }
}
