//! What a worker is to run, and what it says of each task.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::lag::LeastLag;
use super::{InstanceState, Life, OffsetRange, OwnershipEpoch};
use crate::TaskStatus;
use anabranch_coordination::{Catalog, Controls, ResetTo, Role, TaskKey};
use anabranch_engine::plan::Plan;
use anabranch_types::{LayoutId, Name, Revision, Sizing, TaskId};

/// A task that the leader assigned, with what the catalog said of its topology then.
#[derive(PartialEq)]
pub struct AssignedTask {
    pub id: TaskId,
    pub role: Role,
    pub layout: LayoutId,
    pub sizing: Arc<Sizing>,
    pub start: Option<ResetTo>,
    pub controls: Controls,
    /// The layout is on its way out, and the task runs only to empty these repartition topics.
    pub drains: Option<BTreeSet<Name>>,
    /// The steps that must take all the records that wait for them meanwhile.
    pub drained_steps: BTreeSet<Name>,
}

/// Every task that a worker should have open.
pub struct DesiredTasks {
    pub ownership_epoch: OwnershipEpoch,
    pub tasks: BTreeMap<TaskKey, DesiredTask>,
    /// No task will follow.
    pub are_final: bool,
}

/// An assigned task together with the definition to run it with.
#[derive(Clone)]
pub struct DesiredTask {
    pub assigned: Arc<AssignedTask>,
    pub plan: Arc<Plan>,
    pub halt: Option<Halt>,
}

/// Why an open task does no work.
#[derive(Clone, PartialEq, Eq)]
pub enum Halt {
    Paused,
    Fault(Arc<str>),
}

/// A task as its worker last saw it.
#[derive(Clone, Default)]
pub struct TaskView {
    /// Without its id, worker, role and lag.
    pub status: TaskStatus,
    /// Its inputs as of its last commit and fetches, once it has started.
    pub ranges: Vec<OffsetRange>,
    /// Its state is restored.
    pub has_started: bool,
    /// A global table is still being loaded, so it could not work yet however small its lag.
    pub awaits_globals: bool,
    /// It only follows its changelogs, and every epoch that held it has ended.
    pub is_passive: bool,
    /// All that it knows of is processed and committed.
    pub is_settled: bool,
    /// It has stopped at something that `skip` passes over.
    pub can_skip: bool,
    /// The revision and controls that have taken effect.
    pub revision: Option<Revision>,
    pub controls: Controls,
}

/// A task that a worker has open. It is reported as held, and no other worker here opens it.
pub(super) struct OpenTask {
    pub assigned: Arc<AssignedTask>,
    pub ownership_epoch: OwnershipEpoch,
    /// It has been told to be active, and so may have work to commit.
    pub is_active: bool,
    pub view: TaskView,
    pub least_lag: LeastLag,
    /// The last subscription called it a failed warm-up.
    pub was_reported_failed: bool,
}

impl PartialEq for DesiredTask {
    fn eq(&self, other: &Self) -> bool {
        self.assigned == other.assigned && Arc::ptr_eq(&self.plan, &other.plan) && self.halt == other.halt
    }
}

impl AssignedTask {
    pub(super) fn of(task: TaskKey, role: Role, catalog: &Catalog) -> Option<Self> {
        let entry = catalog.entry_at(task.topology)?;
        let (drains, steps) = catalog.pending_diff(entry).map(|diff| (diff.dropped, diff.drained_steps)).unzip();
        Some(Self {
            id: entry.task_id(task)?,
            role,
            layout: entry.layout,
            sizing: entry.sizing.clone(),
            start: entry.start,
            controls: entry.controls,
            drains,
            drained_steps: steps.unwrap_or_default(),
        })
    }
}

impl InstanceState {
    /// The tasks that `worker` should have open. From this call on, the worker counts as holding each of them, until it
    /// releases it.
    pub(crate) fn desired_tasks(&mut self, worker: u16) -> DesiredTasks {
        let member = self.member(worker);
        let is_free =
            |task| member.live.contains_key(task) || self.members.iter().all(|other| !other.live.contains_key(task));
        let desired = |(task, assigned): (&TaskKey, &Arc<AssignedTask>)| {
            let fault = self.known.get(&assigned.id.topology).and_then(|known| known.fault.clone());
            let halt = fault.map(Halt::Fault).or(assigned.controls.paused.then_some(Halt::Paused));
            Some((*task, DesiredTask { assigned: assigned.clone(), plan: self.plan_for(assigned)?.clone(), halt }))
        };
        let are_final = self.life > Life::Working;
        let assigned = member.assigned.iter().filter(|(task, _)| !are_final && is_free(*task));
        let desired_tasks = DesiredTasks {
            ownership_epoch: member.ownership_epoch,
            tasks: assigned.filter_map(desired).collect(),
            are_final,
        };

        let member = self.member_mut(worker);
        let open = member.live.len();
        member.live.retain(|_, live| live.ownership_epoch == desired_tasks.ownership_epoch);
        let has_dropped = member.live.len() < open;
        for (task, DesiredTask { assigned, .. }) in &desired_tasks.tasks {
            let (ownership_epoch, (is_active, view, least_lag, was_reported_failed)) =
                (desired_tasks.ownership_epoch, Default::default());
            let new = || OpenTask {
                assigned: assigned.clone(),
                ownership_epoch,
                is_active,
                view,
                least_lag,
                was_reported_failed,
            };
            member.live.entry(*task).or_insert_with(new).is_active |= assigned.role == Role::Active;
        }
        if has_dropped {
            self.notify_workers();
        }
        desired_tasks
    }

    /// The worker that has `task` open.
    pub(crate) fn worker_with(&self, task: TaskKey) -> Option<usize> {
        self.members.iter().position(|member| {
            member.live.get(&task).is_some_and(|live| live.ownership_epoch == member.ownership_epoch)
        })
    }

    /// Whether a worker has `task` of `topology`, or a task of an earlier layout, which may have the same state.
    pub(crate) fn may_use_state_of(&self, topology: &Name, task: TaskKey) -> bool {
        let open = self.members.iter().flat_map(|member| &member.live).map(|(key, live)| (*key, &*live.assigned));
        let mut held = open.chain(self.assigned_tasks());
        held.any(|(key, assigned)| key == task || key.topology != task.topology && assigned.id.topology == *topology)
    }

    /// The tasks are closed, and every epoch that held one of them has ended.
    pub(crate) fn release(&mut self, worker: u16, tasks: &[TaskKey]) {
        for task in tasks {
            self.member_mut(worker).live.remove(task);
        }
        self.notify_workers();
    }

    /// Returns whether anyone may be waiting for this news.
    pub(crate) fn observe(&mut self, worker: u16, task: TaskKey, view: TaskView) -> bool {
        let Some(live) = self.member_mut(worker).live.get_mut(&task) else { return false };
        let standing = |view: &TaskView| (view.status.state, view.revision, view.controls);
        let (earlier_lag, lag) = (live.least_lag.get(), view.status.restore_lag.filter(|_| !view.awaits_globals));
        live.least_lag.note(lag, view.status.restored, Instant::now());
        let is_news = standing(&view) != standing(&live.view) || live.least_lag.get() != earlier_lag;
        let has_stood_down = live.is_active && view.is_passive;
        (live.view, live.is_active) = (view, live.is_active && !has_stood_down);
        is_news || has_stood_down
    }
}
