//! A task on its way from the leader to a worker.
//!
//! An assignment makes it an [`AssignedTask`]. If its definition is here, the worker is given it as a [`DesiredTask`].
//! From then until the worker releases it, it is an [`OpenTask`], whether or not it is still assigned.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::OwnershipEpoch;
use super::lag::LeastLag;
use crate::{Catalog, Controls, Part, ResetTo, Role, TaskKey};
use anabranch_types::{LayoutId, Name, RebuildDuty, Sizing, Storage, TaskId};

/// A task that the leader assigned, with what the catalog said of its topology then.
#[derive(PartialEq)]
pub struct AssignedTask {
    pub id: TaskId,
    pub role: Role,
    pub layout: LayoutId,
    pub sizing: Arc<Sizing>,
    pub storage: Arc<Storage>,
    /// The name under which the task's progress is stored: its topology's, or its build's for a task that runs beside
    /// the topology during a rebuild.
    pub progress_name: Name,
    pub duty: Option<RebuildDuty>,
    /// For a task of the old version: the layout that the rebuild is to switch to.
    pub next_layout: Option<LayoutId>,
    /// For a candidate task: the lineage that its definition must have.
    pub lineage: Option<u64>,
    /// B8: the task may run with a definition that an edit has replaced.
    pub runs_retired: bool,
    pub start: Option<ResetTo>,
    pub controls: Controls,
    /// The layout is on its way out, and the task runs only to empty these repartition topics.
    pub drains: Option<BTreeSet<Name>>,
    /// The steps that must take all the records that wait for them meanwhile.
    pub drained_steps: BTreeSet<Name>,
}

/// Every task that a worker should have open.
pub struct DesiredTasks<P> {
    /// If this has changed, the worker must first drop every task that it has, without committing (F1).
    pub ownership_epoch: OwnershipEpoch,
    pub tasks: BTreeMap<TaskKey, DesiredTask<P>>,
    /// The instance is stopping, so no task will follow.
    pub are_final: bool,
}

/// An assigned task together with the plan to run it with.
pub struct DesiredTask<P> {
    pub assigned: Arc<AssignedTask>,
    pub plan: Arc<P>,
    /// The plan of [`AssignedTask::next_layout`], if its file is here.
    pub next_plan: Option<Arc<P>>,
    pub halt: Option<Halt>,
}

/// Why an open task does no work.
#[derive(Clone, PartialEq, Eq)]
pub enum Halt {
    Paused,
    Fault(Arc<str>),
}

/// A task that a worker has open. It is reported as held, and no other worker here opens it.
pub struct OpenTask {
    /// The task as it was assigned when it opened.
    pub assigned: Arc<AssignedTask>,
    /// It has been told to be active, and so may have work to commit.
    pub is_active: bool,
    pub(super) ownership_epoch: OwnershipEpoch,
    pub(super) progress: TaskProgress,
    pub(super) least_lag: LeastLag,
    /// The last subscription called it a failed warm-up.
    pub(super) was_reported_failed: bool,
}

/// What a worker says of an open task, as far as it bears on placement.
#[derive(Clone, Copy, Debug, Default)]
pub struct TaskProgress {
    /// Its state is restored, and it processes input.
    pub has_started: bool,
    /// It only follows its changelogs, and every epoch that held it has ended.
    pub is_passive: bool,
    pub has_failed: bool,
    /// It has stopped at something that `skip` passes over.
    pub can_skip: bool,
    /// How many changelog offsets its state lacks, while it restores and knows that.
    pub lag: Option<u64>,
    /// How many changelog offsets it has read.
    pub restored: u64,
}

impl AssignedTask {
    /// `None` if the catalog no longer has the task, because a later round has overtaken the one that assigned it.
    pub(super) fn new(task: TaskKey, role: Role, catalog: &Catalog) -> Option<Self> {
        let entry = catalog.entry_at(task.topology)?;
        // No nested task is assigned before the publisher is there, so only the old version can lack a duty.
        let rebuild = catalog.entry(&entry.name)?.rebuild.as_deref().filter(|rebuild| !rebuild.lacks_publisher());
        let (drains, steps) = catalog.pending_diff(entry).map(|diff| (diff.dropped, diff.drained_steps)).unzip();
        Some(Self {
            id: entry.task_id(task)?,
            role,
            layout: entry.layout,
            sizing: entry.sizing.clone(),
            storage: entry.storage(),
            progress_name: entry.progress_name().clone(),
            duty: rebuild.map(|rebuild| rebuild.duty_of(entry.part())),
            next_layout: rebuild.filter(|it| entry.part().is_none() && !it.has_switched()).map(|it| it.layout),
            lineage: rebuild.filter(|_| entry.part() == Some(Part::Candidate)).map(|rebuild| rebuild.lineage),
            runs_retired: entry.runs_retired(),
            start: entry.start,
            controls: entry.controls,
            drains,
            drained_steps: steps.unwrap_or_default(),
        })
    }
}

impl OpenTask {
    pub(super) fn new(assigned: Arc<AssignedTask>, ownership_epoch: OwnershipEpoch) -> Self {
        Self {
            assigned,
            is_active: false,
            ownership_epoch,
            progress: TaskProgress::default(),
            least_lag: LeastLag::default(),
            was_reported_failed: false,
        }
    }
}

// Derived, these two would ask the same of `P`.
impl<P> Clone for DesiredTask<P> {
    fn clone(&self) -> Self {
        let (plan, next_plan) = (self.plan.clone(), self.next_plan.clone());
        Self { assigned: self.assigned.clone(), plan, next_plan, halt: self.halt.clone() }
    }
}

impl<P> PartialEq for DesiredTask<P> {
    fn eq(&self, other: &Self) -> bool {
        let plans = |task: &Self| (Arc::as_ptr(&task.plan), task.next_plan.as_ref().map(Arc::as_ptr));
        self.assigned == other.assigned && plans(self) == plans(other) && self.halt == other.halt
    }
}
