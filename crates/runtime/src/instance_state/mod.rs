//! The definitions that an instance has, the tasks that it was assigned and those that its workers have open, and the
//! rules that connect the three.
//!
//! The instance state does no I/O. Its rules look at how things stand and never at what just happened, so the order in which a
//! definition, an assignment and a closing task arrive cannot matter.
//!
//! Each worker has a [`MemberState`]. The leader's answer puts an [`AssignedTask`] there for each task. An assigned
//! task whose definition is here becomes a [`DesiredTask`], and any other is parked. A desired task is an [`OpenTask`]
//! until its worker releases it, and no other worker here is told to open it meanwhile. One member, the *reporting
//! member*, reports for the whole process.

mod definitions;
mod desired_tasks;
mod input_lag;
mod lag;
mod ownership_epoch;
mod rejoin;
mod rounds;
mod stuck;
mod subscription;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;

pub use definitions::{Arrival, DefinitionChange};
pub use desired_tasks::{AssignedTask, DesiredTask, Halt, TaskView};
pub use input_lag::{LagOwner, LagSubject, OffsetRange};
pub use ownership_epoch::OwnershipEpoch;
pub use rejoin::Rejoin;

use super::{EventKind, EventLog, RuntimeConfig};
use anabranch_coordination::{ControlRequest, TaskKey, TopologyEntry, TopologyIndex};
use anabranch_engine::plan::Plan;
use anabranch_log::Membership;
use anabranch_types::{LayoutId, Name};
use definitions::KnownTopology;
use desired_tasks::OpenTask;
use subscription::Sent;

pub struct InstanceState {
    config: Arc<RuntimeConfig>,
    event_log: Arc<EventLog>,
    known: BTreeMap<Name, KnownTopology>,
    /// Definitions that were replaced or removed, while the cluster may still need them to drain with.
    retired: BTreeMap<Name, Vec<Arc<Plan>>>,
    /// The catalog as of the reporting member's last assignment.
    entries: BTreeMap<Name, Arc<TopologyEntry>>,
    /// How many copies of each layout's tasks that catalog means this process to have.
    expected: BTreeMap<LayoutId, usize>,
    parked_since: BTreeMap<TopologyIndex, Instant>,
    /// The inputs as the log last showed them.
    measured: BTreeMap<LagOwner, Vec<OffsetRange>>,
    /// Not answered yet.
    requests: Vec<ControlRequest>,
    members: Vec<MemberState>,
    /// Tells each worker that its desired tasks may have changed.
    worker_signals: Arc<[Notify]>,
    /// The source of subscription serials and request ids.
    counter: u64,
    rebalances_requested: u64,
    life: Life,
    /// Why it stopped without being asked to.
    replaced_reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Life {
    Working,
    WindingDown,
    Leaving,
}

/// One worker, and its member of the group.
#[derive(Default)]
struct MemberState {
    ownership_epoch: OwnershipEpoch,
    /// Of the last join. It fences commits from then on, since every task here was reported as held.
    membership: Option<Membership>,
    /// The generation of the last join, in any ownership epoch.
    generation: Option<i32>,
    /// Counts its joins and its syncs.
    group_replies: u64,
    /// The generation of the last assignment.
    synced: i32,
    /// The subscription that has not been answered. With none, the member is between rebalances.
    sent: Option<Sent>,
    /// A subscription has been answered in this ownership epoch.
    has_been_answered: bool,
    /// It led the last round that it joined.
    has_led: bool,
    /// Its worker does not answer, and its member has left the group.
    is_stuck: bool,
    must_rejoin: bool,
    /// These three are from the last assignment.
    rejoin_once_released: bool,
    acceptable_lag: u64,
    assigned: BTreeMap<TaskKey, Arc<AssignedTask>>,
    /// What the worker has open, which it alone changes.
    live: BTreeMap<TaskKey, OpenTask>,
}

/// The instance state behind its lock, with a way to wait for it to change.
pub struct SharedInstanceState {
    instance: Mutex<InstanceState>,
    changed: Notify,
    worker_signals: Arc<[Notify]>,
}

impl SharedInstanceState {
    pub(super) fn new(config: &Arc<RuntimeConfig>, event_log: &Arc<EventLog>) -> Self {
        let worker_signals: Arc<[Notify]> = (0..config.workers).map(|_| Notify::new()).collect();
        let instance = InstanceState {
            config: config.clone(),
            event_log: event_log.clone(),
            known: BTreeMap::new(),
            retired: BTreeMap::new(),
            entries: BTreeMap::new(),
            expected: BTreeMap::new(),
            parked_since: BTreeMap::new(),
            measured: BTreeMap::new(),
            requests: Vec::new(),
            members: (0..config.workers).map(|_| MemberState::default()).collect(),
            worker_signals: worker_signals.clone(),
            counter: config.boot,
            rebalances_requested: 0,
            life: Life::Working,
            replaced_reason: None,
        };
        Self { instance: Mutex::new(instance), changed: Notify::new(), worker_signals }
    }

    /// For reading, and for changes that nobody waits for.
    pub fn lock(&self) -> MutexGuard<'_, InstanceState> {
        self.instance.lock()
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut InstanceState) -> T) -> T {
        let result = change(&mut self.instance.lock());
        self.changed.notify_waiters();
        result
    }

    /// Waits until `condition` gives something. Cancel-safe.
    pub async fn until<T>(&self, mut condition: impl FnMut(&InstanceState) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = condition(&self.instance.lock()) {
                return found;
            }
            changed.await;
        }
    }

    /// Waits until `worker` should look at its desired tasks again. Cancel-safe.
    pub(super) async fn worker_notified(&self, worker: u16) {
        self.worker_signals[usize::from(worker)].notified().await;
    }
}

impl InstanceState {
    /// Tells the workers to commit and close every task.
    pub(super) fn wind_down(&mut self) {
        self.life = self.life.max(Life::WindingDown);
        self.notify_workers();
    }

    pub(super) fn has_no_open_tasks(&self) -> bool {
        self.members.iter().all(|member| member.live.is_empty())
    }

    /// Tells the members to leave, and the workers to drop what they could not close.
    pub(super) fn leave(&mut self) {
        self.life = Life::Leaving;
        (0..self.config.workers).for_each(|worker| self.member_mut(worker).end_ownership_epoch());
        self.notify_workers();
    }

    /// Stops for good, since another process has taken this one's place in the group.
    pub(super) fn stop_as_replaced(&mut self) {
        let message = format!(
            "another process has joined as instance `{}`, so this one stops; give each its own `--instance-id`",
            self.config.instance_id.as_deref().unwrap_or_default()
        );
        if self.replaced_reason.replace(message.clone()).is_none() {
            self.event_log.emit(EventKind::Replaced, None, message);
        }
        self.leave();
    }

    pub fn replaced_reason(&self) -> Option<&str> {
        self.replaced_reason.as_deref()
    }

    pub fn is_leaving(&self) -> bool {
        self.life == Life::Leaving
    }

    fn notify_workers(&self) {
        self.worker_signals.iter().for_each(Notify::notify_one);
    }

    fn member(&self, worker: u16) -> &MemberState {
        &self.members[usize::from(worker)]
    }

    fn member_mut(&mut self, worker: u16) -> &mut MemberState {
        &mut self.members[usize::from(worker)]
    }

    fn next_id(&mut self) -> u64 {
        self.counter = self.counter.wrapping_add(1);
        self.counter
    }

    fn assigned_tasks(&self) -> impl Iterator<Item = (TaskKey, &AssignedTask)> {
        self.members.iter().flat_map(|member| &member.assigned).map(|(task, assigned)| (*task, &**assigned))
    }

    /// The topologies whose tasks have been parked for the park timeout.
    fn overdue(&self, now: Instant) -> BTreeSet<TopologyIndex> {
        let is_overdue = |since: Instant| since + self.config.park_timeout <= now;
        self.parked_since.iter().filter(|(_, since)| is_overdue(**since)).map(|(topology, _)| *topology).collect()
    }
}

/// The part of `tasks` that belongs to one topology.
fn of_topology<T>(tasks: &BTreeMap<TaskKey, T>, topology: TopologyIndex) -> impl Iterator<Item = (&TaskKey, &T)> {
    let first = TaskKey { topology, stage: 0, partition: 0 };
    tasks.range(first..).take_while(move |(task, _)| task.topology == topology)
}
