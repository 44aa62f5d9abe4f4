//! What an instance's workers, its group members and its API share, behind one lock.
//!
//! The decisions are made by [`LocalMembers`], in the `coordination` crate. This module gives that state machine the
//! clock and the engine's plans, carries out its events, and keeps what only status needs.

mod arrivals;
mod events;
mod input_lag;
mod rebuild_view;
mod status_view;
mod task_views;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

pub use anabranch_coordination::member::{Arrival, AssignedTask, Halt, OwnershipEpoch};
pub use input_lag::{LagOwner, LagSubject, OffsetRange, TopologyLag};
pub use task_views::TaskView;

use super::{EventKind, EventLog, RuntimeConfig, TaskState};
use anabranch_coordination::member::{
    self, Definition, DesiredTasks, LocalMembers, MemberEvent, ProcessConfig, ProcessPhase, RegistryChange,
};
use anabranch_coordination::{Catalog, Role, TaskKey, TopologyEntry};
use anabranch_engine::plan::Plan;
use anabranch_log::Membership;
use anabranch_types::{Name, ProcessId, TaskId};
use input_lag::InputLags;
use rebuild_view::RebuildViews;
use task_views::TaskViews;

const USING_EVERY_WORKER: &str = "use every worker";

/// An assigned task together with the plan to run it with.
pub type DesiredTask = member::DesiredTask<Plan>;

/// A change to the set of definitions that an instance has.
pub enum DefinitionChange {
    /// Adds a topology, or replaces the definition of that name.
    Define(Arc<Plan>),
    /// Adds a topology whose file [predates the upgrade](crate::RuntimeContext::predates_upgrade).
    Outdated(Arc<Plan>),
    /// An earlier definition, which an instance that has just started can drain with.
    Retire(Arc<Plan>),
    Remove(Name),
}

/// The [`InstanceState`] behind its lock, with ways to wait for it to change.
pub struct SharedInstanceState {
    state: Mutex<InstanceState>,
    changed: Notify,
    /// Tells each worker that its desired tasks may have changed.
    worker_signals: Vec<Notify>,
}

/// The members of this instance, and what the runtime knows about them and their tasks.
pub struct InstanceState {
    pub members: LocalMembers<Plan>,
    config: Arc<RuntimeConfig>,
    event_log: Arc<EventLog>,
    /// By worker, the result of its last join.
    memberships: Vec<Option<Membership>>,
    /// The worker here that has most recently led a round.
    last_leader: Option<u16>,
    views: TaskViews,
    /// The workers and tasks whose views may lack their failed record. It spares a search of all views at each change.
    unsampled: BTreeSet<(u16, TaskKey)>,
    pub(crate) input_lags: InputLags,
    rebuilds: RebuildViews,
    /// The other instances, as of the last rebalance.
    peers: BTreeMap<ProcessId, String>,
    /// Why the instance stopped without being asked to.
    replaced_reason: Option<String>,
}

/// The time, as the members take it. It comes from tokio, so that a simulation can control it.
pub(crate) fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}

impl SharedInstanceState {
    pub(super) fn new(config: &Arc<RuntimeConfig>, event_log: &Arc<EventLog>) -> Self {
        let members = LocalMembers::new(ProcessConfig {
            process: config.process,
            boot: config.boot,
            name: config.name.clone(),
            url: config.url.clone(),
            workers: config.workers,
            is_static: config.instance_id.is_some(),
            standbys: config.standbys,
            park_timeout: config.park_timeout,
        });
        let state = InstanceState {
            members,
            config: config.clone(),
            event_log: event_log.clone(),
            memberships: vec![None; config.workers.into()],
            last_leader: None,
            views: vec![BTreeMap::new(); config.workers.into()],
            unsampled: BTreeSet::new(),
            input_lags: InputLags::default(),
            rebuilds: RebuildViews::default(),
            peers: BTreeMap::new(),
            replaced_reason: None,
        };
        let worker_signals = (0..config.workers).map(|_| Notify::new()).collect();
        Self { state: Mutex::new(state), changed: Notify::new(), worker_signals }
    }

    /// For reading, and for changes that cause no event and that nobody waits for.
    pub fn lock(&self) -> MutexGuard<'_, InstanceState> {
        self.state.lock()
    }

    /// Makes a change, carries out the events that it causes, and wakes those who wait.
    pub fn update<T>(&self, change: impl FnOnce(&mut InstanceState) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        // The lock is still held, so the log has the events in order, and has each before anyone sees its effect.
        for event in state.members.take_events() {
            match event {
                MemberEvent::DesiredTasksChanged => self.worker_signals.iter().for_each(Notify::notify_one),
                event => events::log(event, state.config.park_timeout, &state.event_log),
            }
        }
        drop(state);
        self.changed.notify_waiters();
        result
    }

    /// Waits until `condition` gives something. Cancel-safe.
    pub async fn until<T>(&self, mut condition: impl FnMut(&InstanceState) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = condition(&self.state.lock()) {
                return found;
            }
            changed.await;
        }
    }

    /// Has `worker` look at its desired tasks again.
    pub(crate) fn wake_worker(&self, worker: usize) {
        self.worker_signals[worker].notify_one();
    }

    /// Waits until `worker` should look at its desired tasks again. Cancel-safe.
    pub(super) async fn worker_notified(&self, worker: u16) {
        self.worker_signals[usize::from(worker)].notified().await;
    }
}

/// What the workers and their members call. Each method passes the call on to [`LocalMembers`], which describes it.
impl InstanceState {
    pub(crate) fn change_definitions(&mut self, changes: Vec<DefinitionChange>, catalog: &Catalog) {
        let changes = changes.into_iter().map(|change| match change {
            DefinitionChange::Define(plan) | DefinitionChange::Outdated(plan) => {
                RegistryChange::Define(definition_of(plan))
            }
            DefinitionChange::Retire(plan) => RegistryChange::Retire(definition_of(plan)),
            DefinitionChange::Remove(name) => RegistryChange::Remove(name),
        });
        self.members.change_definitions(changes.collect(), catalog, now());
    }

    pub(crate) fn joined(&mut self, worker: u16, membership: Membership, is_leader: bool) {
        self.members.joined(worker, membership.generation, is_leader, now());
        self.memberships[usize::from(worker)] = Some(membership);
        self.last_leader = is_leader.then_some(worker).or(self.last_leader);
    }

    pub(crate) fn desired_tasks(&mut self, worker: u16) -> DesiredTasks<Plan> {
        // A task of an ended ownership epoch may be opened again under the same key, and must not keep its old view.
        let (member, views) = (self.members.member(worker), &mut self.views[usize::from(worker)]);
        views.retain(|task, _| member.owns(*task));
        let desired = self.members.desired_tasks(worker);
        for task in desired.tasks.keys() {
            views.entry(*task).or_default();
        }
        desired
    }

    /// Returns whether anyone may be waiting for this news.
    pub(crate) fn observe(&mut self, worker: u16, task: TaskKey, view: TaskView) -> bool {
        let Some(last) = self.views[usize::from(worker)].get_mut(&task) else { return false };
        let concerns_group = self.members.observe(worker, task, view.progress(), now());
        let is_news = view.is_news(last);
        let sample = last.sample.take().filter(|_| last.failed_input == view.failed_input);
        if sample.is_none() && view.failed_input.is_some() {
            self.unsampled.insert((worker, task));
        }
        *last = TaskView { sample, ..view };
        concerns_group || is_news
    }

    pub(crate) fn release(&mut self, worker: u16, tasks: &[TaskKey]) {
        for task in tasks {
            self.views[usize::from(worker)].remove(task);
        }
        self.members.release(worker, tasks);
    }

    pub(crate) fn ownership_epoch(&self, worker: u16) -> OwnershipEpoch {
        self.members.member(worker).ownership_epoch()
    }

    /// The membership that fences a commit of `ownership_epoch`. `None` if that epoch has ended.
    pub(crate) fn membership(&self, worker: u16, ownership_epoch: OwnershipEpoch) -> Option<&Membership> {
        self.members.member(worker).commit_generation(ownership_epoch)?;
        self.memberships[usize::from(worker)].as_ref()
    }

    /// The membership of the worker here that led the last round, if one did.
    pub(crate) fn leader_membership(&self) -> Option<&Membership> {
        self.memberships[usize::from(self.last_leader?)].as_ref().filter(|_| self.members.leads())
    }

    pub(crate) fn group_replies(&self, worker: u16) -> u64 {
        self.members.member(worker).group_replies()
    }

    pub(crate) fn lose_tasks(&mut self, worker: u16, ownership_epoch: OwnershipEpoch, cause: impl ToString) {
        self.members.lose_tasks(worker, ownership_epoch, cause, now());
    }

    pub(crate) fn evict(&mut self, worker: u16, silence: Duration) {
        self.event_log.trouble(USING_EVERY_WORKER, format!("worker {worker} has been stuck for {silence:?}"));
        self.views[usize::from(worker)].clear();
        self.members.evict(worker, now());
    }

    pub(crate) fn readmit(&mut self, worker: u16) {
        self.members.readmit(worker);
        if self.members.members().all(|(_, member)| !member.is_stuck()) {
            self.event_log.recovered(USING_EVERY_WORKER);
        }
    }

    /// Logs the instances that the last rebalance has left out.
    pub(crate) fn log_departures(&mut self, catalog: &Catalog) {
        let others = catalog.roster().iter().filter(|(process, _)| **process != self.config.process);
        let others = others.map(|(process, peer)| (*process, peer.name.clone())).collect();
        for (process, name) in std::mem::replace(&mut self.peers, others) {
            if !self.peers.contains_key(&process) {
                let message = format!("instance `{name}` has left the group: it was stopped, has died or is cut off");
                self.event_log.emit_plain(EventKind::Left, None, message, None);
            }
        }
    }

    pub fn start_round(&mut self) {
        self.members.start_round();
    }

    /// Stops for good, since another process has taken this one's place in the group.
    pub(crate) fn stop_as_replaced(&mut self) {
        let message = format!(
            "another process has joined as instance `{}`, so this one stops; give each its own `--instance-id`",
            self.config.instance_id.as_deref().unwrap_or_default()
        );
        if self.replaced_reason.replace(message.clone()).is_none() {
            self.event_log.emit(EventKind::Replaced, None, message);
        }
        self.members.leave();
    }
}

/// What the API and the background loops look up or wait for.
impl InstanceState {
    pub fn replaced_reason(&self) -> Option<&str> {
        self.replaced_reason.as_deref()
    }

    pub fn is_leaving(&self) -> bool {
        self.members.phase() == ProcessPhase::Leaving
    }

    pub fn is_group_stable(&self) -> bool {
        self.members.is_group_stable(now())
    }

    /// The current plan of the topology `name`.
    pub fn plan(&self, name: &Name) -> Option<&Arc<Plan>> {
        self.members.registry().current(name).map(|version| &version.definition.plan)
    }

    /// Each current plan, with its entry in the catalog as of the last rebalance.
    pub fn plans(&self) -> impl Iterator<Item = (&Arc<Plan>, Option<&Arc<TopologyEntry>>)> {
        let plans = self.members.registry().current_versions().map(|version| &version.definition.plan);
        plans.map(|plan| (plan, self.members.entries().get(plan.name())))
    }

    /// How the definition of `name` arrived, once that has had its full effect here. `Some(None)` if it has gone again.
    pub fn arrival_of(&self, name: &Name) -> Option<Option<Arrival>> {
        let Some(version) = self.members.registry().current(name) else { return Some(None) };
        let entry = self.members.entries().get(name).map(Arc::as_ref);
        let is_done = if entry.is_some_and(|entry| entry.wanted() == version.definition.layout_id) {
            self.has_settled(name)
        } else {
            // The layout will not run for now: a topic is missing, or the leader has refused it or passed it over.
            (version.missing_topic.is_some() || version.is_taken_up(entry)) && self.has_closed(name)
        };
        version.arrival.filter(|_| is_done).map(Some)
    }

    /// Whether the leader has finished with `name`, and each of its tasks here does as it was last told.
    pub fn has_settled(&self, name: &Name) -> bool {
        let Some(entry) = self.members.entries().get(name) else { return self.has_closed(name) };
        entry.is_at_rest() && self.members.is_between_rebalances() && self.has_applied(name)
    }

    /// Whether each task of `name` here is parked, or has taken up the present revision and controls.
    pub fn has_applied(&self, name: &Name) -> bool {
        let Some(entry) = self.members.entries().get(name) else { return true };
        self.members.members().all(|(worker, member)| {
            let mut tasks = entry.with_nested().flat_map(|entry| {
                member.assigned().range(entry.key(0, 0)..).take_while(|(task, _)| task.topology == entry.index)
            });
            tasks.all(|(task, assigned)| match (self.plan_for(assigned), self.view(worker, *task)) {
                (Some(plan), Some(view)) => {
                    let is_current = view.revision == Some(plan.revision()) && view.controls == assigned.controls;
                    assigned.role != Role::Active || is_current && view.status.state != TaskState::Created
                }
                (plan, view) => plan.is_none() && view.is_none(),
            })
        })
    }

    /// Whether no worker has a task of `name` open.
    pub fn has_closed(&self, name: &Name) -> bool {
        self.open().all(|(_, task)| task.id.topology != *name)
    }

    pub(crate) fn has_no_open_tasks(&self) -> bool {
        self.open().next().is_none()
    }

    /// Whether each active task here has nothing left to do, or cannot do it.
    pub fn are_tasks_idle(&self) -> bool {
        self.members.members().all(|(worker, member)| {
            let mut active = member.assigned().iter().filter(|(_, assigned)| assigned.role == Role::Active);
            active.all(|(task, assigned)| match self.view(worker, *task) {
                Some(view) => view.is_settled,
                None => self.plan_for(assigned).is_none(),
            })
        })
    }

    /// The worker that has `task` open.
    pub(crate) fn worker_with(&self, task: TaskKey) -> Option<usize> {
        self.members.members().position(|(_, member)| member.owns(task))
    }

    /// Whether a worker may have open the state that `step` has under the name of `build`.
    pub(crate) fn has_open(&self, build: &Name, step: &Name) -> bool {
        let lacks_step = |task: &AssignedTask| {
            let plan = self.plan(&task.id.topology).filter(|plan| plan.layout_id() == task.layout);
            // A publisher has state that its layout does not list.
            !is_beside(task) && plan.is_some_and(|plan| plan.layout().stage_with_state(step).is_none())
        };
        self.open().any(|(_, task)| task.storage.owner(step) == build && !lacks_step(task))
    }

    /// Whether a worker has `task` of `topology`, or a task of an earlier layout, which may have the same state.
    pub(crate) fn may_use_state_of(&self, topology: &Name, task: TaskKey) -> bool {
        let mut held = self.open().chain(self.members.assigned_tasks());
        held.any(|(key, assigned)| key == task || key.topology != task.topology && assigned.id.topology == *topology)
    }

    fn open(&self) -> impl Iterator<Item = (TaskKey, &AssignedTask)> {
        self.members.members().flat_map(|(_, member)| member.open()).map(|(key, open)| (*key, &*open.assigned))
    }

    /// `None` if `worker` does not have the task open.
    fn view(&self, worker: u16, task: TaskKey) -> Option<&TaskView> {
        self.views[usize::from(worker)].get(&task)
    }

    /// `None` if the task is parked.
    fn plan_for(&self, task: &AssignedTask) -> Option<&Arc<Plan>> {
        self.members.registry().definition_for(task).map(|definition| &definition.plan)
    }
}

/// Whether `task` runs beside its topology's own tasks, for a rebuild.
pub(crate) fn is_beside(task: &AssignedTask) -> bool {
    task.progress_name != task.id.topology
}

/// The id by which users know `task`. One that runs beside its topology is named after its build.
pub(crate) fn shown_id(task: &AssignedTask) -> TaskId {
    TaskId { topology: task.progress_name.clone(), ..task.id.clone() }
}

fn definition_of(plan: Arc<Plan>) -> Definition<Plan> {
    Definition {
        layout: plan.layout().clone(),
        layout_id: plan.layout_id(),
        revision: plan.revision(),
        description: plan.description().clone(),
        allows_state_loss: plan.allows_state_loss(),
        standbys: plan.standbys(),
        plan,
    }
}
