//! The status that an instance reports through the API and the library.

mod attention;
mod redaction;

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use attention::Attention;

use crate::{InputSample, Measures};

/// One instance, as `GET /v1/status` gives it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Status {
    /// The instance's name.
    pub instance: String,
    /// The application that it belongs to.
    pub app: String,
    /// Its id, which lasts as long as its state directory.
    pub process: String,
    /// When it started, in milliseconds since the Unix epoch. Another value means that it has restarted.
    pub started: i64,
    /// Where the other instances reach it.
    pub url: Option<String>,
    /// Whether every worker has been given its tasks.
    pub ready: bool,
    /// Whether one of its workers led the last rebalance.
    pub leader: bool,
    /// How many workers it has.
    pub workers: u16,
    /// The group's generation, which each rebalance raises.
    pub generation: i32,
    /// How many rebalances it has asked for: for new definitions, for tasks parked too long, and for commands.
    pub rebalances_requested: u64,
    /// In order of name.
    pub topologies: Vec<TopologyStatus>,
    /// The files that were not taken.
    pub rejected: Vec<Rejected>,
    /// What keeps the instance as a whole from working just now, such as a full disk.
    pub troubles: Vec<String>,
    /// What needs attention here, apart from what its topologies say of themselves.
    pub attention: Vec<Attention>,
}

/// A topology on one instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct TopologyStatus {
    /// The topology's name.
    pub name: String,
    /// What it is doing here.
    pub state: TopologyState,
    /// Whether it is paused. Its `state` may say something worse, such as `failed`.
    pub paused: bool,
    /// The digest of the definition that this instance has, if it has one.
    pub revision: Option<String>,
    /// The digest of that definition's layout, or else of the layout that the cluster runs.
    pub layout: String,
    /// The sum of its tasks' lags here. While a missing topic keeps it from having tasks, the leader tells all its lag.
    pub lag: u64,
    /// Its lag, rates and size on this instance.
    pub measures: Measures,
    /// Why an operator should look at it, if so.
    pub attention: Option<Attention>,
    /// Why it has failed or what it is waiting for.
    pub error: Option<String>,
    /// In a sentence, why it is starting, parked or outdated, or which unread partition a step waits for.
    pub reason: Option<String>,
    /// Its tasks on this instance.
    pub tasks: Vec<TaskStatus>,
    /// The rebuild that is under way. The topology runs meanwhile, whatever happens to the rebuild.
    pub rebuild: Option<RebuildStatus>,
    /// What the last rebuild that finished did to the outputs.
    pub last_rebuild: Option<RebuildOutcome>,
}

/// A rebuild that is under way. Each instance measures all of it, but lists only its own `tasks` and their `error`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct RebuildStatus {
    /// The number of the build that is being made. A topology begins as build 1.
    pub build: u32,
    /// How far it has come.
    pub phase: RebuildPhase,
    /// The ids of the stateful steps that are computed again.
    pub steps: Vec<String>,
    /// The share of this phase that is done, from 0 to 1. After the switch, it counts the tasks that have finished.
    pub done: f64,
    /// How long the rest of this phase will take at the present rate, once there is a rate.
    pub seconds_left: Option<u64>,
    /// Whether it has stopped making progress.
    pub is_held_up: bool,
    /// In a sentence, why it is held up or what it waits for.
    pub reason: Option<String>,
    /// Why the new version has failed: one of its `tasks` has stopped, or it cannot take a stored row.
    pub error: Option<String>,
    /// The tasks on this instance that run beside the topology's own, and end with the rebuild. Their ids begin with
    /// the name of a build, such as `revenue@2`.
    pub tasks: Vec<TaskStatus>,
}

/// What a rebuild did to a topology's outputs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct RebuildOutcome {
    /// The number of the build that it made.
    pub build: u32,
    /// The rows that were new or had changed.
    pub rows_written: u64,
    /// The rows that were gone, and got a tombstone.
    pub rows_deleted: u64,
    /// The rows that the new version does not have, and that stay because another writer may have written them.
    pub rows_left: u64,
    /// The past records that only the new version fails on.
    pub new_failures: u64,
}

/// One copy of a task. The counts are since it was opened.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct TaskStatus {
    /// `TOPOLOGY/STAGE/PARTITION`.
    pub id: String,
    /// The worker that has it, from 0.
    pub worker: u16,
    /// Which copy this is.
    pub role: TaskRole,
    /// What it is doing.
    pub state: TaskState,
    /// Of an active copy, in any state: the ends of its inputs less its committed progress, at most 5 seconds old.
    pub lag: u64,
    /// How long the oldest record of that lag has waited.
    pub lag_seconds: f64,
    /// While it restores or follows: the offsets of its changelogs that it lacks, once that is known.
    pub restore_lag: Option<u64>,
    /// Changelog offsets read.
    pub restored: u64,
    /// Why it has stopped.
    pub error: Option<String>,
    /// The schema that it needs to go on, and why the Schema Registry has not given it.
    pub waiting: Option<String>,
    /// The source, or the step as `FLOW/STEP`, at which it has stopped.
    pub failed_at: Option<String>,
    /// The input record at which it has stopped, if what failed is one. It appears a moment after the failure.
    pub record: Option<InputSample>,
    /// Of the source partitions that it reads and that are not idle, the one with the lowest clock.
    pub slowest_input: Option<String>,
    /// Its lag by source.
    pub lags: BTreeMap<String, u64>,
    /// The records that have left each source, flow and `FLOW/STEP` since the last edit.
    pub emitted: BTreeMap<String, u64>,
    /// Records read.
    pub records_in: u64,
    /// Records written to the topology's outputs.
    pub records_out: u64,
    /// Records that failed and were passed over.
    pub skipped: u64,
    /// Records written to the dead-letter topic.
    pub dead_lettered: u64,
    /// Tombstones that a source left out.
    pub tombstones: u64,
    /// Records too far in the future to move a clock.
    pub ahead: u64,
    /// The steps that keep state or use time, by id.
    pub steps: BTreeMap<String, StepStatus>,
}

/// A step that keeps state or uses time, in one task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct StepStatus {
    /// Milliseconds since the Unix epoch, once every partition that feeds it has been heard from.
    pub clock: Option<i64>,
    /// Roughly the memory that its state takes, if this task keeps it.
    pub memory_bytes: Option<u64>,
    /// The partition or task that holds the clock back, or whose unread records the step waits for.
    pub held_by: Option<String>,
    /// The records that wait for their turn in event-time order.
    pub waiting: u64,
    /// Whether they wait for a partition that is not being read, because its task has failed, is parked or is starting.
    pub is_stalled: bool,
    /// The records that this task found to be late for it.
    pub late: u64,
    /// Lookups that found no row.
    pub misses: u64,
}

/// A file that was not taken. The definition that it would have replaced runs on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Rejected {
    /// Its path in the watched folder.
    pub file: String,
    /// The topology that it defines or is meant to define, if that can be told.
    #[serde(default)]
    pub topology: Option<String>,
    /// The place and the cause.
    pub error: String,
}

macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$about])* #[serde(rename = $word)] $variant,)*
            /// A word of a later release, read over HTTP. An instance never says it of itself.
            #[serde(rename = "unknown", other)]
            #[schemars(skip)]
            Unknown,
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $word,)*
                    Self::Unknown => "unknown",
                })
            }
        }
    };
}

words! {
    /// What a topology is doing on one instance.
    TopologyState {
        /// Its tasks are being placed, opened or restored.
        #[default]
        Starting = "starting",
        /// All its tasks here run. There may be none.
        Running = "running",
        /// A topic that it reads does not exist, or the Schema Registry has not given a schema that it needs.
        Waiting = "waiting",
        /// Its tasks are here, and its definition is not.
        Parked = "parked",
        /// The definition here has another layout than the cluster runs.
        Outdated = "outdated",
        /// It was paused, on every instance.
        Paused = "paused",
        /// One of its tasks has stopped.
        Failed = "failed",
        /// No instance has its definition. Its state and progress stay until it is purged.
        Removed = "removed",
    }
}

words! {
    /// Why something needs attention, the worst first.
    AttentionKind {
        /// A task or a rebuild has stopped.
        #[default]
        Failed = "failed",
        /// Nothing has failed, but it cannot go on, or an instance is in trouble or does not answer.
        Stuck = "stuck",
        /// A file was not taken.
        Rejected = "rejected",
        /// Its oldest unprocessed record has waited for 15 seconds or more.
        Lagging = "lagging",
        /// It waits for a topic, a schema, its file or another task.
        Waiting = "waiting",
    }
}

words! {
    /// How far a rebuild has come. It leaves out the phases that its edit does not need.
    RebuildPhase {
        /// The new version reads the input again, while the old one runs.
        #[default]
        Building = "building",
        /// Both versions stop at the same offsets, and the new one takes over.
        Switching = "switching",
        /// The new version derives its rows from the stored ones.
        Rederiving = "rederiving",
        /// The new version runs, and the outputs get the rows that differ.
        Publishing = "publishing",
        /// The new version begins to write to its outputs directly.
        Retiring = "retiring",
    }
}

words! {
    /// Which copy of a task a worker has.
    TaskRole {
        /// The one that processes records.
        #[default]
        Active = "active",
        /// Follows the changelogs, to take over after a failure.
        Standby = "standby",
        /// Follows the changelogs, to take over once it has caught up.
        Warmup = "warmup",
    }
}

words! {
    /// What a copy of a task is doing.
    TaskState {
        /// Waits for its topology's definition.
        Parked = "parked",
        /// Finds its topics and its progress.
        #[default]
        Created = "created",
        /// Rebuilds its state from the changelogs.
        Restoring = "restoring",
        /// Processes records or, as a standby, keeps up with the changelogs.
        Running = "running",
        /// Its topology is paused.
        Paused = "paused",
        /// Stopped, until a retry works or the cause is mended.
        Failed = "failed",
    }
}

impl Status {
    /// The topology called `name`.
    pub fn topology(&self, name: &str) -> Option<&TopologyStatus> {
        self.topologies.iter().find(|topology| topology.name == name)
    }
}

impl TopologyStatus {
    /// Its own tasks on this instance, and then those of its rebuild.
    pub fn all_tasks(&self) -> impl Iterator<Item = &TaskStatus> {
        self.tasks.iter().chain(self.rebuild.iter().flat_map(|rebuild| &rebuild.tasks))
    }
}

/// Such as "build 2 wrote 97 rows and deleted 3".
impl fmt::Display for RebuildOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = |count: u64, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        write!(
            f,
            "build {} wrote {} and deleted {}",
            self.build,
            counted(self.rows_written, "row"),
            self.rows_deleted
        )?;
        if self.rows_left > 0 {
            write!(f, "; it left {} that another writer may have written", counted(self.rows_left, "old row"))?;
        }
        if self.new_failures > 0 {
            write!(f, "; it failed on {} that the old version took", counted(self.new_failures, "past record"))?;
        }
        Ok(())
    }
}
