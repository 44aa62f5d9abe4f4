//! What a worker is to run, and what it says of each task.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::lag::LeastLag;
use super::{Board, Life, Span, Tenure};
use crate::TaskStatus;
use anabranch_coordination::{Catalog, Controls, ResetTo, Role, TaskKey};
use anabranch_engine::plan::Plan;
use anabranch_types::{LayoutId, Name, Revision, Sizing, TaskId};

/// A task that the leader gave, with what the catalog said of its topology then.
#[derive(PartialEq)]
pub struct Grant {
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
pub struct Orders {
    pub tenure: Tenure,
    pub tasks: BTreeMap<TaskKey, Order>,
    /// No task will follow.
    pub are_final: bool,
}

#[derive(Clone)]
pub struct Order {
    pub grant: Arc<Grant>,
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
    pub spans: Vec<Span>,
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
    /// The orders that have taken effect.
    pub revision: Option<Revision>,
    pub controls: Controls,
}

/// A task that a worker has open. It is reported as held, and no other worker here opens it.
pub(super) struct Live {
    pub grant: Arc<Grant>,
    pub tenure: Tenure,
    /// It has been ordered to be active, and so may have work to commit.
    pub is_active: bool,
    pub view: TaskView,
    pub least_lag: LeastLag,
    /// The last report called it a failed warm-up.
    pub was_reported_failed: bool,
}

impl PartialEq for Order {
    fn eq(&self, other: &Self) -> bool {
        self.grant == other.grant && Arc::ptr_eq(&self.plan, &other.plan) && self.halt == other.halt
    }
}

impl Grant {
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

impl Board {
    /// From this call on, the worker counts as holding each task in its orders, until it releases it.
    pub(crate) fn orders(&mut self, worker: u16) -> Orders {
        let desk = self.desk(worker);
        let is_free =
            |task| desk.live.contains_key(task) || self.desks.iter().all(|other| !other.live.contains_key(task));
        let order = |(task, grant): (&TaskKey, &Arc<Grant>)| {
            let fault = self.known.get(&grant.id.topology).and_then(|known| known.fault.clone());
            let halt = fault.map(Halt::Fault).or(grant.controls.paused.then_some(Halt::Paused));
            Some((*task, Order { grant: grant.clone(), plan: self.plan_for(grant)?.clone(), halt }))
        };
        let are_final = self.life > Life::Working;
        let assigned = desk.assigned.iter().filter(|(task, _)| !are_final && is_free(*task));
        let orders = Orders { tenure: desk.tenure, tasks: assigned.filter_map(order).collect(), are_final };

        let desk = self.desk_mut(worker);
        let open = desk.live.len();
        desk.live.retain(|_, live| live.tenure == orders.tenure);
        let has_dropped = desk.live.len() < open;
        for (task, Order { grant, .. }) in &orders.tasks {
            let (tenure, (is_active, view, least_lag, was_reported_failed)) = (orders.tenure, Default::default());
            let new = || Live { grant: grant.clone(), tenure, is_active, view, least_lag, was_reported_failed };
            desk.live.entry(*task).or_insert_with(new).is_active |= grant.role == Role::Active;
        }
        if has_dropped {
            self.ring();
        }
        orders
    }

    /// The worker that has `task` open.
    pub(crate) fn worker_with(&self, task: TaskKey) -> Option<usize> {
        self.desks.iter().position(|desk| desk.live.get(&task).is_some_and(|live| live.tenure == desk.tenure))
    }

    /// Whether a worker has `task` of `topology`, or a task of an earlier layout, which may have the same state.
    pub(crate) fn may_use_state_of(&self, topology: &Name, task: TaskKey) -> bool {
        let open = self.desks.iter().flat_map(|desk| &desk.live).map(|(key, live)| (*key, &*live.grant));
        let mut held = open.chain(self.grants());
        held.any(|(key, grant)| key == task || key.topology != task.topology && grant.id.topology == *topology)
    }

    /// The tasks are closed, and every epoch that held one of them has ended.
    pub(crate) fn release(&mut self, worker: u16, tasks: &[TaskKey]) {
        for task in tasks {
            self.desk_mut(worker).live.remove(task);
        }
        self.ring();
    }

    /// Returns whether anyone may be waiting for this news.
    pub(crate) fn observe(&mut self, worker: u16, task: TaskKey, view: TaskView) -> bool {
        let Some(live) = self.desk_mut(worker).live.get_mut(&task) else { return false };
        let standing = |view: &TaskView| (view.status.state, view.revision, view.controls);
        let (earlier_lag, lag) = (live.least_lag.get(), view.status.restore_lag.filter(|_| !view.awaits_globals));
        live.least_lag.note(lag, view.status.restored, Instant::now());
        let is_news = standing(&view) != standing(&live.view) || live.least_lag.get() != earlier_lag;
        let has_stood_down = live.is_active && view.is_passive;
        (live.view, live.is_active) = (view, live.is_active && !has_stood_down);
        is_news || has_stood_down
    }
}
