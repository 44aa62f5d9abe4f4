//! What the leader has decided about one topology.
//!
//! These types are stored in the catalog as JSON, so the serialized names of their fields must not change.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    FinishedRebuild, Garbage, KeptPublisher, Nested, Part, Phase, Rebuild, ResetTo, RetainedAt, TaskKey, WorkerId,
};
use anabranch_types::{LayoutId, Name, RebuildScope, Sizing, StateSignature, Storage, TaskId};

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
    /// Removed steps whose changelogs are kept in case they return, each with its signature and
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

    // Release 0.1.0 passes over the rest. All but `refusals` need format level 2.
    /// For the layouts in `refused`: the whole refusal, with the ways out.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub refusals: BTreeMap<LayoutId, String>,
    /// Where each step in `retained_state` stopped.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub retained_at: BTreeMap<Name, RetainedAt>,
    /// There is no `next` while there is a rebuild.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rebuild: Option<Box<Rebuild>>,
    /// The layout of an edit that came after the rebuild's switch, and waits for the rebuild to end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queued: Option<LayoutId>,
    /// B9: the scope of a rebuild that was given up after its switch. The state that it derives is incomplete, so the
    /// topology's own tasks do not run until another rebuild, which covers this scope too, has switched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unfinished: Option<Arc<RebuildScope>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_publisher: Option<KeptPublisher>,
    /// The highest build number that has been given out, if any is above 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_build: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_rebuild: Option<FinishedRebuild>,
    #[serde(default, skip_serializing_if = "Garbage::is_empty")]
    pub garbage: Garbage,
    /// B9: the steps and repartitions that rebuilds have removed. The first build's topics have no number, so only this
    /// shows that a topic with such a name is the topology's.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub removed_ids: BTreeSet<Name>,
    /// B11: the topology whose state this one took over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<Name>,
    /// B11: the topology that took over this one's state. The entry stays, with no state and no tasks, so that a file
    /// which is left over under the old name does not send everything again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_to: Option<Name>,
    /// Set in the entries that are nested in a [`Rebuild`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nested: Option<Nested>,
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
    /// The state of the steps that this layout lacks is kept.
    #[serde(rename = "shelves")]
    pub retains_state: bool,
    /// The old layout's drain makes no progress, and the new file does not allow the unread records to be lost.
    pub is_stalled: bool,
    /// The old layout has records to drain, and cannot while the topology is paused.
    pub awaits_resume: bool,
    /// Steps whose state is deleted, even if their signature stays or `retains_state` is set.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub lost: BTreeSet<Name>,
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
    /// The entry of a topology that has not run yet.
    pub fn new(name: Name, incarnation: u64, index: TopologyIndex, layout: LayoutId, sizing: Sizing) -> Self {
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
            refusals: BTreeMap::new(),
            retained_at: BTreeMap::new(),
            rebuild: None,
            queued: None,
            unfinished: None,
            kept_publisher: None,
            last_build: None,
            last_rebuild: None,
            garbage: Garbage::default(),
            removed_ids: BTreeSet::new(),
            renamed_from: None,
            renamed_to: None,
            nested: None,
        }
    }

    /// The names under which the state and the repartition topics are stored.
    pub fn storage(&self) -> Arc<Storage> {
        self.storage.clone().unwrap_or_else(|| Arc::new(Storage::of(&self.name)))
    }

    /// The name under which the progress of the entry's tasks is stored.
    pub fn progress_name(&self) -> &Name {
        self.nested.as_ref().map_or(&self.name, |nested| &nested.progress_name)
    }

    /// `None` for a topology's own entry.
    pub fn part(&self) -> Option<Part> {
        self.nested.as_ref().map(|nested| nested.part)
    }

    /// The entries that are nested in this one's rebuild.
    pub fn nested_entries(&self) -> impl Iterator<Item = &Arc<Self>> {
        self.rebuild.iter().flat_map(|rebuild| rebuild.entries())
    }

    /// This entry, and then those that are nested in it.
    pub fn with_nested(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.nested_entries().map(Arc::as_ref))
    }

    /// How many tasks of `stage` run. A nested entry has none of a stage that the rebuild does not need.
    pub fn tasks_of(&self, stage: &Name) -> u32 {
        let is_unused = self.nested.as_ref().is_some_and(|nested| nested.unused_stages.contains(stage));
        if is_unused { 0 } else { self.sizing.tasks_of(stage) }
    }

    /// B8: whether the tasks may run with a definition that an edit has replaced. A candidate may not, since the same
    /// edit cancels or replaces it.
    pub fn runs_retired(&self) -> bool {
        self.rebuild.is_some() || matches!(self.part(), Some(Part::Witness | Part::Publisher))
    }

    /// A task must not open internal topics that are about to be deleted. After a rebuild's switch, it must not write rows
    /// before there is a publisher to stage them for.
    pub(super) fn may_open_tasks(&self) -> bool {
        let lacks_publisher = |rebuild: &Rebuild| rebuild.has_switched() && rebuild.lacks_publisher();
        self.cleanup.is_none() && !self.rebuild.as_deref().is_some_and(lacks_publisher)
    }

    pub(super) fn may_open_nested_tasks(&self) -> bool {
        // A1: the tasks of an ended publisher may still have the state that the new one takes over.
        let awaits_release = self.kept_publisher.is_some() && !self.garbage.held_by.is_empty();
        self.cleanup.is_none() && !awaits_release && !self.rebuild.as_deref().is_some_and(Rebuild::lacks_publisher)
    }

    /// The entries whose tasks a rebuild has revoked, and waits to see released.
    pub fn revoked(&self) -> impl Iterator<Item = TopologyIndex> {
        let is_revoked = |tasks: &&Self| match self.rebuild.as_deref() {
            _ if self.unfinished.is_some() && tasks.part().is_none() => true,
            Some(Rebuild { phase: Phase::Closing, .. }) => tasks.part() != Some(Part::Publisher),
            Some(Rebuild { phase: Phase::Retiring, .. }) => tasks.part().is_none(),
            _ => false,
        };
        self.with_nested().filter(is_revoked).map(|tasks| tasks.index).chain(self.garbage.held_by.iter().copied())
    }

    /// The layout that should run once every change that has been asked for is done.
    pub fn wanted(&self) -> LayoutId {
        let pending = self.next.as_ref().map(|next| next.layout);
        pending.or(self.queued).or(self.rebuild.as_ref().map(|rebuild| rebuild.layout)).unwrap_or(self.layout)
    }

    /// Whether the leader has finished with every change. A rebuild does not count, as the topology runs meanwhile.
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

impl PendingChange {
    pub(super) fn to(layout: LayoutId, sizing: Arc<Sizing>, wipe: Option<Wipe>) -> Self {
        Self {
            layout,
            sizing,
            wipe,
            retains_state: false,
            is_stalled: false,
            awaits_resume: false,
            lost: BTreeSet::new(),
        }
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
