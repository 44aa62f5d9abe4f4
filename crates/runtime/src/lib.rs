//! One instance's part in the cluster: its workers, their membership of the group, and what they share.
//!
//! Each worker is one member of the group. A future on the I/O runtime keeps up the membership, the worker's own future
//! runs the tasks, and the two communicate through the [`InstanceState`]. Output, state and progress commit in one
//! transaction, which the group's generation fences. A worker that cannot be sure that it still owns its tasks drops
//! everything uncommitted.
//!
//! Outside the Schema Registry client, nothing here starts a thread, reads the machine's clock or draws a random
//! number, so the same code runs in a seeded simulation.

mod appenders;
mod background;
mod backoff;
mod catalog;
mod commit_times;
mod committed_offsets;
mod drain;
mod edit_plan;
mod event_log;
mod expired;
mod failed_input;
mod globals;
mod history;
mod idle;
mod instance_state;
mod lag;
mod latency;
mod leader;
mod measures;
mod membership;
mod metadata;
mod partition_view;
mod placement;
pub mod progress;
mod query;
mod rebuild;
mod redrive;
pub mod registry;
mod replay_facts;
mod replayed;
mod sources;
mod state_cleaner;
mod status;
mod unread;
mod upgrade;
mod watchdog;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::task::JoinSet;

pub use appenders::Appenders;
pub use commit_times::COMMIT_BUCKETS_SECONDS;
pub use edit_plan::LOG_TIMEOUT;
pub use event_log::{Event, EventKind, EventLog, Events};
pub use failed_input::InputSample;
pub use instance_state::{Arrival, DefinitionChange, InstanceState};
pub use measures::{Counts, MeasureHistory, Measures};
pub use query::{QueryError, StateLocation};
pub use redrive::RedriveError;
pub use status::{Attention, AttentionKind, RebuildOutcome, RebuildPhase, RebuildStatus};
pub use status::{Rejected, Status, StepStatus, TaskRole, TaskState, TaskStatus, TopologyState, TopologyStatus};

use crate::registry::SchemaRegistry;
use anabranch_connectors::{Source, TopicSource};
use anabranch_coordination::{Catalog, ControlAction, WarmupConfig, WorkerId};
use anabranch_engine::format::RegistryAccess;
use anabranch_engine::operator::table::GlobalTables;
use anabranch_engine::state::Store;
use anabranch_log::clock::WallClock;
use anabranch_log::{Log, Result};
use anabranch_types::{InternalTopics, Millis, Name, ProcessId, Storage, TopologyTopics};
use catalog::CatalogTopic;
use instance_state::SharedInstanceState;
use metadata::TopicMetadata;
use progress::ProgressTopic;
use watchdog::WorkerWatchdog;
use worker::Worker;

/// The settings of one instance.
#[derive(Clone, Debug)]
pub struct RuntimeConfig {
    pub app: Name,
    pub process: ProcessId,
    /// Differs from one start of the process to the next. Subscription serials and request ids count up from it.
    pub boot: u64,
    pub name: String,
    pub url: Option<String>,
    /// If set, the workers are static members of the group, as with Kafka's `group.instance.id`.
    pub instance_id: Option<String>,
    pub workers: u16,
    pub session_timeout: Duration,
    pub park_timeout: Duration,
    /// For buffers and decoded state. The store has its own part of the budget.
    pub memory_bytes: usize,
    pub standbys: u32,
    pub warmup_config: WarmupConfig,
    pub schema_registry: Option<SchemaRegistry>,
}

impl RuntimeConfig {
    fn topics(&self) -> InternalTopics {
        InternalTopics::of(&self.app)
    }

    /// The internal topics of a topology that is stored as `storage` says.
    fn topics_in(&self, storage: &Arc<Storage>) -> TopologyTopics {
        self.topics().in_storage(storage.clone())
    }

    pub fn worker_id(&self, worker: u16) -> WorkerId {
        WorkerId { process: self.process, worker }
    }

    fn registry_access(&self) -> RegistryAccess {
        if self.schema_registry.is_some() { RegistryAccess::Full } else { RegistryAccess::None }
    }

    /// The transactional id of a worker's writer.
    pub fn writer_id(&self, worker_id: WorkerId) -> String {
        format!("{}-{}-{}", self.app, worker_id.process, worker_id.worker)
    }
}

/// What the parts of a running instance share.
///
/// To avoid a deadlock, code that needs both locks must take the instance state's before the catalog's.
pub struct RuntimeContext {
    pub config: Arc<RuntimeConfig>,
    pub log: Arc<dyn Log>,
    pub store: Store,
    pub event_log: Arc<EventLog>,
    pub instance: SharedInstanceState,
    pub metadata: TopicMetadata,
    /// Gives the records and offsets of the tasks' inputs and changelogs.
    source: Box<dyn Source>,
    pub globals: GlobalTables,
    pub taps: anabranch_engine::operator::Taps,
    pub commit_times: parking_lot::Mutex<commit_times::CommitTimes>,
    pub meters: measures::Meters,
    /// By worker.
    query_queues: Vec<query::QueryQueue>,
    /// By worker.
    skip_requests: Vec<worker::SkipRequests>,
    started: Millis,
    clock: WallClock,
    catalog: CatalogTopic,
    history: history::HistoryRecorder,
    offered_letters: redrive::OfferedLetters,
    pub progress: ProgressTopic,
    pub upgrade: upgrade::Upgrade,
    drains: drain::DrainTracker,
    rebuilds: rebuild::RebuildTrackers,
    followed_progress: rebuild::FollowedProgress,
    committed_offsets: committed_offsets::CommittedOffsets,
    latency_sensitive: latency::LatencySensitiveTopologies,
    /// By worker.
    watchdogs: Vec<WorkerWatchdog>,
}

/// Owns an instance's background work. Dropping it stops all of that at once, as a crash would.
pub struct Runtime {
    pub context: Arc<RuntimeContext>,
    services: JoinSet<()>,
    members: JoinSet<()>,
}

impl Runtime {
    /// Reads the catalog. Nothing runs until [`Self::join`], so the first definitions can be given in between.
    pub async fn open(config: RuntimeConfig, log: Arc<dyn Log>, store: Store, clock: WallClock) -> Result<Self> {
        let (config, mut services) = (Arc::new(config), JoinSet::new());
        let metadata = TopicMetadata::start(&log, &mut services);
        let source = Box::new(TopicSource::start(&log, &mut services));
        let topics = config.topics();
        let specs = vec![CatalogTopic::spec(topics.catalog()), ProgressTopic::spec(topics.progress())];
        let infos = metadata.ensure(specs).await?;
        let event_log = Arc::new(EventLog::new(clock));
        let catalog = CatalogTopic::open(&log, &config, clock, &infos[0]).await?;
        let upgrade = upgrade::Upgrade::new(catalog.view.table().format_level());
        let context = RuntimeContext {
            catalog,
            upgrade,
            history: Default::default(),
            offered_letters: Default::default(),
            progress: ProgressTopic::new(&log, &topics.progress(), &infos[1]),
            instance: SharedInstanceState::new(&config, &event_log),
            globals: GlobalTables::default(),
            drains: drain::DrainTracker::default(),
            rebuilds: rebuild::RebuildTrackers::default(),
            followed_progress: rebuild::FollowedProgress::default(),
            taps: Default::default(),
            commit_times: Default::default(),
            query_queues: (0..config.workers).map(|_| Default::default()).collect(),
            skip_requests: (0..config.workers).map(|_| Default::default()).collect(),
            meters: Default::default(),
            started: clock.now(),
            committed_offsets: committed_offsets::CommittedOffsets::default(),
            latency_sensitive: latency::LatencySensitiveTopologies::default(),
            watchdogs: (0..config.workers).map(|_| WorkerWatchdog::new(&store, config.session_timeout)).collect(),
            config,
            log,
            store,
            event_log,
            metadata,
            source,
            clock,
        };
        Ok(Self { context: Arc::new(context), services, members: JoinSet::new() })
    }

    /// Joins the group, and returns one future for each worker. The caller must run them, and should expect each to
    /// keep its thread busy.
    pub fn join(&mut self) -> Vec<BoxFuture<'static, ()>> {
        background::start(&self.context, &mut self.services);
        let numbers = 0..self.context.config.workers;
        for worker in numbers.clone() {
            self.members.spawn(membership::keep(self.context.clone(), worker));
        }
        numbers.map(|number| Box::pin(Worker::new(self.context.clone(), number).run()) as _).collect()
    }

    /// Commits what has been done, closes the tasks and leaves the group. Returns false if the log did not answer in
    /// time, in which case the next owners do that work again.
    pub async fn stop(mut self) -> bool {
        let (instance, session_timeout) = (&self.context.instance, self.context.config.session_timeout);
        // Close the tasks before leaving, since only a member of the group can commit.
        instance.update(|instance| instance.members.wind_down());
        let closed = tokio::time::timeout(
            session_timeout,
            instance.until(|instance| instance.has_no_open_tasks().then_some(())),
        )
        .await;
        instance.update(|instance| instance.members.leave());
        let leaving =
            futures_util::future::join(self.members.join_all(), self.context.committed_offsets.publish(&self.context));
        let left = tokio::time::timeout(session_timeout, leaving).await;
        self.services.shutdown().await;
        closed.is_ok() && left.is_ok()
    }
}

impl RuntimeContext {
    /// The instance's status, with its measures. The caller adds the rejected files, and then has it judged.
    pub fn status(&self) -> Status {
        let mut status = Status { started: self.started, ..self.instance.lock().status() };
        self.upgrade.explain(&mut status);
        status.troubles.extend(self.log.stall_reason());
        // Among other instances, this one cannot tell whether any still has the file.
        let is_alone = self.catalog(|catalog| catalog.roster().len() <= 1);
        for topology in &mut status.topologies {
            self.meters.fill_in(&topology.name, &mut topology.measures);
            if is_alone && topology.state == TopologyState::Parked {
                (topology.state, topology.reason) = (TopologyState::Removed, None);
            }
        }
        status
    }

    /// Applies changes of definitions that arrived together, so that they can share one rebalance.
    pub fn change_definitions(&self, changes: Vec<DefinitionChange>) {
        self.instance.update(|instance| self.apply_definitions(instance, changes));
    }

    fn apply_definitions(&self, instance: &mut InstanceState, changes: Vec<DefinitionChange>) {
        let catalog = self.catalog.view.table();
        instance.change_definitions(self.upgrade.admit(changes, &catalog, &self.event_log), &catalog);
    }

    fn watchdog(&self, worker: u16) -> &WorkerWatchdog {
        &self.watchdogs[usize::from(worker)]
    }

    /// Makes the workers drop their tasks and end, with nothing more committed.
    pub fn abandon(&self) {
        self.instance.update(|instance| instance.members.leave());
    }

    /// The catalog as far as this instance has read it, which is at least to its last rebalance.
    pub fn catalog<T>(&self, read: impl FnOnce(&Catalog) -> T) -> T {
        read(&self.catalog.view.table())
    }

    /// Reads what other instances have added to the catalog since the last rebalance.
    pub async fn refresh_catalog(&self) -> Result<()> {
        self.catalog.view.catch_up().await
    }

    /// Sends a request to the leader, and waits until the result is in effect here. Returns false if the leader
    /// declined.
    pub async fn request(&self, topology: &Name, action: ControlAction) -> bool {
        let incarnation = self.catalog(|catalog| catalog.entry(topology).map(|entry| entry.incarnation));
        if incarnation.is_none() && action != ControlAction::Purge {
            return false;
        }
        let request = self.instance.update(|instance| instance.members.request(topology, incarnation, action));
        let granted = self.instance.until(|instance| instance.members.verdict_on(&request)).await;
        // A topology that never ran has no entry to record the request in, so look for the purge's effect.
        if incarnation.is_none() {
            return self.catalog(|catalog| !catalog.describes(topology));
        }
        let is_in_effect = |instance: &InstanceState| match action {
            ControlAction::Reset(_) | ControlAction::Purge | ControlAction::Resize | ControlAction::Rebuild { .. } => {
                instance.has_settled(topology)
            }
            _ => instance.members.is_between_rebalances() && instance.has_applied(topology),
        };
        self.instance.until(|instance| (!granted || is_in_effect(instance)).then_some(())).await;
        granted
    }
}
