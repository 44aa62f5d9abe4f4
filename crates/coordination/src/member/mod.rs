//! The member's side of the group: what an instance reports, what it does with an assignment, and when it rejoins.
//!
//! Each worker of a process is one member of the group. The members share the process's definitions and its state
//! store, so one state machine, [`LocalMembers`], holds them all. One of them, the *reporting member*, reports for the
//! whole process.
//!
//! | File | What it decides |
//! |---|---|
//! | `parking.rs` | Which tasks wait for a definition, and whether a new definition needs a rebalance (P3 to P7) |
//! | `rejoin.rs` | Whether a member rejoins, and why |
//! | `state.rs` | One member's state, and how it reports its tasks |
//! | `registry.rs` | Which versions of each topology the instance can run |
//!
//! The caller does the I/O, and passes the time in. For each member it repeats one round:
//!
//! 1. Send [`subscribe`](LocalMembers::subscribe)'s result to the group, and call [`joined`](LocalMembers::joined).
//! 2. Fetch the assignment, read the catalog as far as it says, and call [`synced`](LocalMembers::synced).
//! 3. Heartbeat until the group begins a rebalance, or [`rejoin`](LocalMembers::rejoin) gives a reason for one.
//!
//! Meanwhile each worker opens its [`desired_tasks`](LocalMembers::desired_tasks), and
//! [`release`](LocalMembers::release)s the others. After any change the caller must
//! [`take_events`](LocalMembers::take_events).

mod event;
mod lag;
mod parking;
mod registry;
mod rejoin;
mod state;
mod task;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use event::{MemberEvent, ParkCause};
pub use parking::ParkedTasks;
pub use registry::{Arrival, Definition, RegistryChange, TopologyRegistry, TopologyVersion};
pub use rejoin::{Rejoin, RejoinReason};
pub use state::{Member, OwnershipEpoch};
pub use task::{AssignedTask, DesiredTask, DesiredTasks, Halt, OpenTask, TaskProgress};

use crate::{
    Assignment, Catalog, ControlAction, ControlRequest, MAX_STORED_TASKS, ProcessSubscription, Role, Subscription,
    SubscriptionSummary, TaskKey, TopologyEntry, WorkerId,
};
use anabranch_types::{LayoutId, Name, ProcessId, Revision, Topic};
use state::{MemberState, SentSubscription, SyncOutcome, Transition};

/// The settings of one process that bear on its part in the group.
#[derive(Clone, Debug)]
pub struct ProcessConfig {
    pub process: ProcessId,
    /// Differs from one start of the process to the next. Subscription serials and request ids count up from it.
    pub boot: u64,
    pub name: String,
    pub url: Option<String>,
    pub workers: u16,
    /// The workers are static members, which the group keeps while they are briefly away.
    pub is_static: bool,
    pub standbys: u32,
    pub park_timeout: Duration,
}

/// The group members of one process, with the definitions that they share. `P` is the compiled plan of a topology.
pub struct LocalMembers<P> {
    config: ProcessConfig,
    phase: ProcessPhase,
    /// By worker.
    members: Vec<Member>,
    registry: TopologyRegistry<P>,
    parked: ParkedTasks,
    /// The catalog's entries as of the reporting member's last assignment.
    entries: BTreeMap<Name, Arc<TopologyEntry>>,
    /// The requests that the leader has yet to answer.
    requests: Vec<ControlRequest>,
    /// Since the reporting member last subscribed, something that the leader waits for has happened.
    leader_needs_round: bool,
    /// The last subscription serial or request id.
    last_id: u64,
    rebalances_requested: u64,
    events: Vec<MemberEvent>,
}

/// How far a process is from stopping. It only moves forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProcessPhase {
    Working,
    /// The workers commit and close their tasks. The members stay in the group, since only a member can commit.
    WindingDown,
    /// The members leave, and the workers drop what they could not close.
    Leaving,
}

/// Definitions and requests.
impl<P> LocalMembers<P> {
    pub fn new(config: ProcessConfig) -> Self {
        Self {
            phase: ProcessPhase::Working,
            members: (0..config.workers).map(|_| Member::default()).collect(),
            registry: TopologyRegistry::new(),
            parked: ParkedTasks::new(config.park_timeout),
            entries: BTreeMap::new(),
            requests: Vec::new(),
            leader_needs_round: false,
            last_id: config.boot,
            rebalances_requested: 0,
            events: Vec::new(),
            config,
        }
    }

    /// What has happened since the last call, in order.
    pub fn take_events(&mut self) -> Vec<MemberEvent> {
        std::mem::take(&mut self.events)
    }

    /// Applies changes of definitions that arrived together.
    pub fn change_definitions(&mut self, changes: Vec<RegistryChange<P>>, catalog: &Catalog, now: Instant) {
        let has_joined = self.member(self.reporting_member()).generation.is_some();
        for change in changes {
            match change {
                RegistryChange::Define(definition) => {
                    let entry = self.entries.get(definition.name()).map(Arc::as_ref);
                    self.events.extend(self.registry.define(definition, catalog, entry, has_joined));
                }
                RegistryChange::Retire(definition) => self.registry.add_retired(definition),
                RegistryChange::Remove(topology) => {
                    if self.registry.retire_current(&topology).is_some() {
                        self.events.push(MemberEvent::Removed { topology });
                    }
                }
            }
        }
        self.match_tasks_to_definitions(now);
    }

    /// Parks and unparks tasks. Every change of definitions or of assigned tasks ends with this.
    fn match_tasks_to_definitions(&mut self, now: Instant) {
        // While the reporting member is in a round, `entries` and the placements may be about to change.
        if self.member(self.reporting_member()).is_stable() {
            self.events.extend(self.parked.unpark(&mut self.registry));
            self.registry.forget_unused(&self.entries);
        }
        let is_between_rebalances = self.is_between_rebalances();
        self.events.extend(self.parked.park(assigned_to(&self.members), &self.registry, is_between_rebalances, now));
        self.events.push(MemberEvent::DesiredTasksChanged);
    }

    /// Notes that the records from [`TopologyRegistry::unpublished`] for this definition are in the catalog.
    pub fn published(&mut self, topology: &Name, layout: LayoutId, revision: Revision) {
        self.registry.note_published(topology, layout, revision);
    }

    /// Notes which topic an [`unplaced`](Self::unplaced) layout waits for. With none, the layout is reported again.
    pub fn set_missing_topic(&mut self, topology: &Name, layout: LayoutId, missing: Option<Topic>) {
        let Some(version) = self.registry.current_with_layout(topology, layout) else { return };
        if let Some(topic) = missing.clone().filter(|_| version.missing_topic != missing) {
            self.events.push(MemberEvent::TopicMissing { topology: topology.clone(), topic });
        }
        version.is_answered &= missing.is_some();
        version.missing_topic = missing;
    }

    /// F6: stops the tasks of a layout here, until the leader replaces them.
    pub fn set_fault(&mut self, topology: &Name, layout: LayoutId, fault: Arc<str>) {
        let Some(version) = self.registry.current_with_layout(topology, layout) else { return };
        if version.fault.replace(fault.clone()).is_none_or(|earlier| earlier != fault) {
            self.events.push(MemberEvent::Faulted { topology: topology.clone(), fault });
            self.events.push(MemberEvent::DesiredTasksChanged);
        }
    }

    /// E10: queues a request for the leader. Each subscription carries it until one is answered.
    pub fn request(&mut self, topology: &Name, incarnation: Option<u64>, action: ControlAction) -> ControlRequest {
        let request = ControlRequest { id: self.next_id(), topology: topology.clone(), incarnation, action };
        self.requests.push(request.clone());
        request
    }

    /// Whether the leader has granted `request`, once it has answered.
    pub fn verdict_on(&self, request: &ControlRequest) -> Option<bool> {
        let entry = self.entries.get(&request.topology).filter(|entry| Some(entry.incarnation) == request.incarnation);
        // A purge that was granted leaves no entry to record that in.
        let is_granted =
            entry.map_or(request.action == ControlAction::Purge, |entry| entry.handled.contains(&request.id));
        (!self.requests.contains(request)).then_some(is_granted)
    }

    /// Has the leader look again at something that it waits for, such as a drain.
    pub fn start_round(&mut self) {
        self.leader_needs_round = true;
    }

    fn next_id(&mut self) -> u64 {
        self.last_id = self.last_id.wrapping_add(1);
        self.last_id
    }
}

/// A member's round.
impl<P> LocalMembers<P> {
    /// A process first publishes all the definitions that it starts with, so that the leader places them in one round.
    pub fn may_join(&self, worker: u16) -> bool {
        self.member(worker).generation.is_some() || self.registry.current_versions().all(|version| version.is_published)
    }

    /// Notes that a member is about to rejoin for the `reason` that [`rejoin`](Self::rejoin) gave.
    pub fn will_rejoin(&mut self, reason: RejoinReason) {
        if reason.is_request() {
            self.rebalances_requested += 1;
            for member in self.members.iter_mut().filter(|member| member.is_stable()) {
                member.sibling_rejoins = true;
            }
        }
    }

    /// P1: begins a round, and returns what the member tells the leader. `stored` gives the tasks whose state is on
    /// disk.
    pub fn subscribe(&mut self, worker: u16, stored: impl FnOnce() -> BTreeSet<TaskKey>, now: Instant) -> Subscription {
        // If a round has gone by without the reporting member, this member reports in its place. Otherwise the leader
        // would take the process for one that knows no topology.
        let reporting_member = self.reporting_member();
        let stands_in = self.member(worker).generation.is_some() && self.member(reporting_member).generation.is_none();
        let reports_process = worker == reporting_member || stands_in;
        let process = reports_process.then(|| self.process_subscription(stored(), now));
        if worker == reporting_member {
            (self.registry.has_unreported_settings, self.leader_needs_round) = (false, false);
        }

        let (worker_id, workers) = (WorkerId { process: self.config.process, worker }, self.config.workers);
        let serial = self.next_id();
        let member = self.member_mut(worker);
        let (generation, newcomer) = (member.generation, !member.has_been_answered());
        let subscription =
            Subscription { worker_id, workers, serial, generation, newcomer, held: member.report_tasks(), process };

        let ProcessSubscription { known: layouts, overdue, requests, .. } =
            subscription.process.clone().unwrap_or_default();
        let (summary, is_first) = (subscription.summary(), generation.is_none());
        let sent = SentSubscription { summary, is_first, reports_process, layouts, overdue, requests };
        member.apply(Transition::Subscribed(sent));
        member.sibling_rejoins = false;
        subscription
    }

    fn process_subscription(&self, stored: BTreeSet<TaskKey>, now: Instant) -> ProcessSubscription {
        let is_unassigned = |task: &TaskKey| self.members.iter().all(|member| !member.assigned.contains_key(task));
        let open = self.members.iter().flat_map(|member| &member.open);
        let of_other_lineage = self.registry.candidates_of_other_lineage(&self.entries);
        let mut subscription = ProcessSubscription {
            name: self.config.name.clone(),
            url: self.config.url.clone(),
            overdue: self.parked.overdue(now).into_iter().chain(of_other_lineage).collect(),
            can_skip: open.filter(|(_, open)| open.progress.can_skip).map(|(task, _)| task.topology).collect(),
            stored: stored.into_iter().filter(is_unassigned).take(MAX_STORED_TASKS).collect(),
            standbys: self.config.standbys,
            requests: self.requests.clone(),
            ..ProcessSubscription::default()
        };
        self.registry.report(&self.entries, &mut subscription);
        subscription
    }

    /// Notes that the group has taken the member into `generation`.
    pub fn joined(&mut self, worker: u16, generation: i32, is_leader: bool, now: Instant) {
        // F1: the group keeps a static member that misses a round, and the leader may then have given its tasks away.
        let member = self.member(worker);
        if self.config.is_static && member.commit_generation.is_some_and(|last| last + 1 < generation) {
            self.lose_tasks(worker, member.ownership_epoch, "it missed a rebalance", now);
        }
        let member = self.member_mut(worker);
        (member.generation, member.commit_generation) = (Some(generation), Some(generation));
        member.is_leader = is_leader;
        member.group_replies += 1;
    }

    /// Ends a round. `catalog` must have been read as far as the assignment asks.
    pub fn synced(&mut self, worker: u16, assignment: Assignment, catalog: &Catalog, now: Instant) {
        self.member_mut(worker).group_replies += 1;
        // A member that lost its tasks during the round ignores the assignment, and rejoins.
        let Some(sent) = self.member(worker).sent().cloned() else { return };

        // P9: an assignment names the subscription that it answers. A3: a static member that restarts is given its old
        // assignment whatever it has just reported, and accepts that as the answer if it still fits.
        let is_exact_answer = assignment.answers == Some(sent.summary);
        let reused = assignment.answers.filter(|old| sent.is_first && self.still_fits(*old, sent.summary, catalog));
        let is_answered = is_exact_answer || reused.is_some();

        // A2, A3: an old assignment may have a task that another member of this process has been given since.
        let (mut assigned, mut had_duplicate_task) = (BTreeMap::new(), false);
        for (&key, &role) in &assignment.tasks {
            let Some(task) = AssignedTask::new(key, role, catalog) else { continue };
            if self.members().any(|(other, sibling)| other != worker && sibling.assigned.contains_key(&key)) {
                had_duplicate_task = true;
            } else {
                assigned.insert(key, Arc::new(task));
            }
        }

        let member = self.member_mut(worker);
        member.apply(Transition::Synced { is_answered });
        member.assigned = assigned;
        member.last_sync = SyncOutcome {
            generation: member.generation.unwrap_or(0),
            is_unanswered: !is_answered,
            had_duplicate_task,
            awaits_release: assignment.rejoin,
            acceptable_lag: assignment.acceptable_lag,
        };

        // What the leader has now heard of the process need not be reported again.
        if sent.reports_process {
            self.read_catalog(catalog);
            if is_exact_answer {
                self.requests.retain(|request| !sent.requests.contains(request));
                self.parked.restart_timeouts(&sent.overdue, now);
            }
            // An old assignment answers for the definitions only if the process has restarted with the same ones.
            if is_exact_answer || reused.is_some_and(|old| old.digest == sent.summary.digest) {
                self.registry.note_answered(&sent.layouts, self.generation());
            }
            self.registry.note_rebuilds(&self.entries);
        }
        if self.is_between_rebalances() {
            let (instances, tasks) = (catalog.roster().len(), self.assigned_tasks().count());
            self.events.push(MemberEvent::Rebalanced { generation: self.generation(), instances, tasks });
        }
        self.match_tasks_to_definitions(now);
    }

    /// A3: whether the assignment for the subscription `old` also suits `new`, the first one after a restart.
    fn still_fits(&self, old: SubscriptionSummary, new: SubscriptionSummary, catalog: &Catalog) -> bool {
        (old.worker_id, old.workers, old.standbys) == (new.worker_id, new.workers, new.standbys)
            && catalog.roster().get(&old.worker_id.process).is_some_and(|peer| peer.url == self.config.url)
            // The leader may have been this process, and have had a change to see through.
            && catalog.entries().all(|entry| entry.is_steady() && entry.rebuild.is_none() && entry.garbage.is_empty())
    }

    fn read_catalog(&mut self, catalog: &Catalog) {
        self.registry.note_catalog(catalog, &self.entries);
        self.parked.read_placements(catalog, self.config.process);
        self.entries = catalog.entries().map(|entry| (entry.name.clone(), entry.clone())).collect();
    }
}

/// A worker's tasks.
impl<P> LocalMembers<P> {
    /// The tasks that `worker` should have open. From this call on, the worker counts as holding each of them, until it
    /// releases it.
    pub fn desired_tasks(&mut self, worker: u16) -> DesiredTasks<P> {
        let member = self.member(worker);
        let (ownership_epoch, are_final) = (member.ownership_epoch, self.phase != ProcessPhase::Working);
        let mut tasks = BTreeMap::new();
        // The leader does not hear of the tasks that a fenced worker has yet to drop. It may have switched their topology
        // since, and given their state to tasks with other keys.
        let others = self.members().filter(|(other, _)| *other != worker).map(|(_, other)| other);
        let lost =
            others.flat_map(|other| other.open.values().filter(|open| open.ownership_epoch != other.ownership_epoch));
        let lost: BTreeSet<_> = lost.map(|open| &open.assigned.id.topology).collect();
        for (key, assigned) in member.assigned.iter().filter(|_| !are_final) {
            // P3, P4: a task is skipped, and so stays parked, until its definition is here.
            let Some(definition) = self.registry.definition_for(assigned) else { continue };
            // A2: the workers share one store, so a task waits until no other worker here has it open.
            let is_in_use = || {
                lost.contains(&assigned.id.topology) || self.members.iter().any(|other| other.open.contains_key(key))
            };
            if !member.open.contains_key(key) && is_in_use() {
                continue;
            }
            let current = self.registry.current(&assigned.id.topology);
            let next = current.map(|it| &it.definition).filter(|next| Some(next.layout_id) == assigned.next_layout);
            let (plan, next_plan) = (definition.plan.clone(), next.map(|next| next.plan.clone()));
            let fault = current.and_then(|version| version.fault.clone());
            let halt = fault.map(Halt::Fault).or(assigned.controls.paused.then_some(Halt::Paused));
            tasks.insert(*key, DesiredTask { assigned: assigned.clone(), plan, next_plan, halt });
        }

        // The worker now drops the tasks of an ended ownership epoch, for which another worker may be waiting.
        let member = self.member_mut(worker);
        let dropped = member.open.extract_if(.., |_, open| open.ownership_epoch != ownership_epoch).count();
        for (key, DesiredTask { assigned, .. }) in &tasks {
            let open = member.open.entry(*key).or_insert_with(|| OpenTask::new(assigned.clone(), ownership_epoch));
            open.is_active |= assigned.role == Role::Active;
        }
        if dropped > 0 {
            self.events.push(MemberEvent::DesiredTasksChanged);
        }
        DesiredTasks { ownership_epoch, tasks, are_final }
    }

    /// Takes in what a worker says of an open task. Returns whether its lag has changed or it has stopped being active.
    pub fn observe(&mut self, worker: u16, task: TaskKey, progress: TaskProgress, now: Instant) -> bool {
        self.member_mut(worker).observe(task, progress, now)
    }

    /// A1: notes that `tasks` are closed, and that every epoch which held one of them has ended.
    pub fn release(&mut self, worker: u16, tasks: &[TaskKey]) {
        for task in tasks {
            self.member_mut(worker).open.remove(task);
        }
        self.events.push(MemberEvent::DesiredTasksChanged);
    }

    /// F1: takes every task from a worker that was fenced in `ownership_epoch`, and so cannot tell which tasks are
    /// still its own. The commit and the heartbeat may both find that out, and only the first report counts.
    pub fn lose_tasks(&mut self, worker: u16, ownership_epoch: OwnershipEpoch, cause: impl ToString, now: Instant) {
        let member = self.member_mut(worker);
        if member.ownership_epoch != ownership_epoch {
            return;
        }
        let tasks = member.assigned.len();
        member.end_ownership_epoch();
        if tasks > 0 {
            self.events.push(MemberEvent::Migrated { worker, tasks, cause: cause.to_string() });
        }
        self.match_tasks_to_definitions(now);
    }

    /// Takes every task from a worker that does not respond, without waiting for it to close them. The caller must
    /// first make the worker unable to write their state.
    pub fn evict(&mut self, worker: u16, now: Instant) {
        let member = self.member_mut(worker);
        member.apply(Transition::Evicted);
        member.is_leader = false;
        member.open.clear();
        let ownership_epoch = member.ownership_epoch;
        self.lose_tasks(worker, ownership_epoch, "it is stuck", now);
    }

    /// Lets an evicted worker's member join again.
    pub fn readmit(&mut self, worker: u16) {
        self.member_mut(worker).apply(Transition::Readmitted);
    }

    /// Tells the workers to commit and close every task.
    pub fn wind_down(&mut self) {
        self.phase = self.phase.max(ProcessPhase::WindingDown);
        self.events.push(MemberEvent::DesiredTasksChanged);
    }

    /// Tells the members to leave, and the workers to drop what they could not close.
    pub fn leave(&mut self) {
        self.phase = ProcessPhase::Leaving;
        self.members.iter_mut().for_each(Member::end_ownership_epoch);
        self.events.push(MemberEvent::DesiredTasksChanged);
    }
}

/// How things stand.
impl<P> LocalMembers<P> {
    pub fn phase(&self) -> ProcessPhase {
        self.phase
    }

    pub fn registry(&self) -> &TopologyRegistry<P> {
        &self.registry
    }

    pub fn parked(&self) -> &ParkedTasks {
        &self.parked
    }

    /// The catalog's entries as of the last rebalance.
    pub fn entries(&self) -> &BTreeMap<Name, Arc<TopologyEntry>> {
        &self.entries
    }

    pub fn member(&self, worker: u16) -> &Member {
        &self.members[usize::from(worker)]
    }

    /// Each worker's number, with its member.
    pub fn members(&self) -> impl Iterator<Item = (u16, &Member)> {
        (0..).zip(&self.members)
    }

    /// The tasks of all members, including the parked ones.
    pub fn assigned_tasks(&self) -> impl Iterator<Item = (TaskKey, &AssignedTask)> {
        assigned_to(&self.members)
    }

    /// The definitions that the leader has heard of and has not taken up, which a missing topic would explain.
    pub fn unplaced(&self) -> impl Iterator<Item = &Definition<P>> {
        let versions = self.registry.current_versions();
        let entry_of = |version: &TopologyVersion<P>| self.entries.get(version.definition.name()).map(Arc::as_ref);
        versions.filter(move |version| version.is_unplaced(entry_of(version))).map(|version| &version.definition)
    }

    /// The generation of the latest assignment.
    pub fn generation(&self) -> i32 {
        self.members.iter().map(|member| member.last_sync.generation).max().unwrap_or(0)
    }

    pub fn rebalances_requested(&self) -> u64 {
        self.rebalances_requested
    }

    /// Whether a member here led the last round.
    pub fn leads(&self) -> bool {
        self.members.iter().any(|member| member.is_leader)
    }

    /// Whether every worker is a member of the group. A rebalance does not interrupt that.
    pub fn is_ready(&self) -> bool {
        self.phase == ProcessPhase::Working && self.members.iter().all(Member::has_been_answered)
    }

    /// Whether every member that is not stuck has its assignment of the same generation.
    pub fn is_between_rebalances(&self) -> bool {
        let reporting_member = self.member(self.reporting_member());
        let generation = reporting_member.last_sync.generation;
        reporting_member.is_stable()
            && self.working().all(|(_, member)| member.is_stable() && member.last_sync.generation == generation)
    }

    /// Whether the members are between rebalances, and none is about to have a reason to rejoin.
    pub fn is_group_stable(&self, now: Instant) -> bool {
        let stays = |(worker, member): (u16, &Member)| match self.rejoin(worker, now) {
            Rejoin::Now(_) => false,
            Rejoin::NotBefore(_) => true,
            Rejoin::No => !member.last_sync.awaits_release,
        };
        self.is_between_rebalances() && self.registry.unpublished().next().is_none() && self.working().all(stays)
    }

    /// The worker whose member reports what the whole process has in common.
    fn reporting_member(&self) -> u16 {
        self.working().next().map_or(0, |(worker, _)| worker)
    }

    fn working(&self) -> impl Iterator<Item = (u16, &Member)> {
        self.members().filter(|(_, member)| !member.is_stuck())
    }

    fn member_mut(&mut self, worker: u16) -> &mut Member {
        &mut self.members[usize::from(worker)]
    }
}

fn assigned_to(members: &[Member]) -> impl Iterator<Item = (TaskKey, &AssignedTask)> {
    members.iter().flat_map(|member| &member.assigned).map(|(key, task)| (*key, &**task))
}
