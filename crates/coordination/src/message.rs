//! What members tell the leader, and what it answers.
//!
//! Kafka stores all of a group's messages in one record of at most about 1 MiB. To fit, a known topology is sent as its
//! 8-byte layout id, once per process, and a task as three small numbers.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{FormatError, TopologyIndex, WorkerId, decode_versioned, encode_versioned};
use anabranch_types::{LayoutId, Name, Offset, ResetTo};

/// The version of a message's body. New fields are [tagged](crate::SubscriptionTags) and leave it alone. A release may
/// send a higher one only at a format level that earlier releases do not know.
pub(super) const VERSION: u8 = 1;
pub(super) const SUBSCRIPTION: &str = "a member's report";
pub(super) const ASSIGNMENT: &str = "the leader's assignment";

/// How many tasks a process may report as being on its disk. A disk keeps all that it ever had, and they are only
/// hints.
pub const MAX_STORED_TASKS: usize = 1024;

/// A task's compact id: its topology's index in the catalog, its stage's position in the layout, and its partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TaskKey {
    pub topology: TopologyIndex,
    pub stage: u16,
    pub partition: u32,
}

/// What a member sends to the leader when it joins a round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subscription {
    pub worker_id: WorkerId,
    /// How many workers the process has.
    pub workers: u16,
    /// Unique among this worker's subscriptions, across restarts too.
    pub serial: u64,
    /// The last generation that the member joined. `None` in its first subscription.
    pub generation: Option<i32>,
    /// No subscription has been answered since the member started or lost its tasks.
    pub newcomer: bool,
    /// The tasks that the member was assigned, including parked ones, and those that it has not finished closing.
    pub held: BTreeMap<TaskKey, HeldAs>,
    /// Sent by one member of each process, the reporting member.
    pub process: Option<ProcessSubscription>,
}

/// How a member holds a task. A number is how many changelog offsets its state lacks, if that is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HeldAs {
    Running,
    /// Active, but parked or still restoring.
    Starting(Option<u64>),
    /// Active and revoked, but its last commit has not finished.
    Releasing,
    Standby(Option<u64>),
    Warmup(Option<u64>),
    /// A warm-up that has failed. It retries with back-off, and may never succeed.
    FailedWarmup,
}

/// What all the members of a process have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcessSubscription {
    pub name: String,
    pub url: Option<String>,
    /// The layouts of the definitions that the instance has.
    pub known: BTreeSet<LayoutId>,
    /// For a known layout, the layouts that it replaced through edits on the running instance. The leader uses this to
    /// tell a revert from an outdated file. It is sent until it is answered.
    pub edits: BTreeMap<LayoutId, BTreeSet<LayoutId>>,
    /// Known layouts that do not run yet, and whose files say `on_state_loss: allow`.
    pub may_lose: BTreeSet<LayoutId>,
    /// Replaced layouts that the instance can still run, for a drain or during a rebuild.
    pub retired: BTreeSet<LayoutId>,
    /// Topologies whose tasks have been parked here for the park timeout, and candidates whose lineage the definition here lacks.
    pub overdue: BTreeSet<TopologyIndex>,
    /// Topologies with a task here that has stopped at something that can be skipped.
    pub can_skip: BTreeSet<TopologyIndex>,
    /// Tasks that the instance does not hold, but whose state is on its disk.
    pub stored: BTreeSet<TaskKey>,
    /// The default number of standbys for each stateful task.
    pub standbys: u32,
    /// The layouts whose files ask for another number of standbys.
    pub standbys_of: BTreeMap<LayoutId, u32>,
    /// Sent until they are answered.
    pub requests: Vec<ControlRequest>,
}

/// Something that only the leader can do to a topology.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ControlRequest {
    /// The catalog remembers this id, so a request that is sent twice acts once.
    pub id: u64,
    pub topology: Name,
    /// The incarnation of the entry that the request is for. A purge forgets the handled ids, so without this a
    /// repeated request could act on a later topology of the same name. `None` for a topology that never ran.
    pub incarnation: Option<u64>,
    pub action: ControlAction,
}

/// What a [`ControlRequest`] asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ControlAction {
    Pause,
    Resume,
    Restart,
    Skip,
    /// With no position, each source begins at its own `start`.
    Reset(Option<ResetTo>),
    Purge,
    /// A source has more partitions than it had.
    Resize,
    /// Computes the state again from the input, with no edit. With `force`, also where some input is gone (B3). A leader
    /// of release 0.1.0 cannot read this request, so it needs format level 2.
    Rebuild {
        force: bool,
    },
}

/// The leader's answer to one member.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    /// The subscription that this assignment answers. A member rejoins if that is none, or is not its latest.
    pub answers: Option<SubscriptionSummary>,
    /// The catalog must be read up to here to make sense of `tasks`.
    pub catalog_end: Offset,
    pub tasks: BTreeMap<TaskKey, Role>,
    /// Another member or a pending change waits for this member to release a task. The member must rejoin once it holds
    /// no more than `tasks` says.
    pub rejoin: bool,
    /// A warm-up or a promoting standby rejoins once its lag is at most this.
    pub acceptable_lag: u64,
}

/// Identifies a subscription. After a restart the group gives a static member its old assignment, and this summary lets
/// the member tell whether that assignment still fits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscriptionSummary {
    pub worker_id: WorkerId,
    pub workers: u16,
    pub serial: u64,
    /// A digest of the layouts that the process knew.
    pub digest: u64,
    /// A digest of the numbers of standbys that the process asked for.
    pub standbys: u32,
}

/// What a member is to do with a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Active,
    Standby,
    /// A standby that the leader waits for: to make it active, or to switch a rebuild. Unlike a warm-up it is not an extra
    /// copy, so it does not count against `max_warmups`.
    PromotingStandby,
    /// An extra copy, which replaces the owner or a standby once it has caught up.
    Warmup,
}

impl HeldAs {
    pub fn is_active(self) -> bool {
        matches!(self, Self::Running | Self::Starting(_) | Self::Releasing)
    }

    pub fn lag(self) -> Option<u64> {
        match self {
            Self::Running => Some(0),
            Self::Releasing | Self::FailedWarmup => None,
            Self::Starting(lag) | Self::Standby(lag) | Self::Warmup(lag) => lag,
        }
    }
}

impl Subscription {
    /// The body alone, which is all that release 0.1.0 sends and reads.
    pub fn encode(&self) -> Vec<u8> {
        encode_versioned(VERSION, self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        decode_versioned(SUBSCRIPTION, VERSION, bytes)
    }

    pub fn summary(&self) -> SubscriptionSummary {
        let known = self.process.iter().flat_map(|process| &process.known);
        let digest = known.fold(0_u64, |digest, layout| digest.wrapping_add(layout.0));
        let standbys = self.process.as_ref().map_or(0, |process| {
            let mix = |sum: u32, (layout, count): (&LayoutId, &u32)| {
                sum.wrapping_add((layout.0 as u32 | 1).wrapping_mul(count.wrapping_add(1)))
            };
            process.standbys_of.iter().fold(process.standbys, mix)
        });
        SubscriptionSummary { worker_id: self.worker_id, workers: self.workers, serial: self.serial, digest, standbys }
    }

    /// A6: forgets the lags in a subscription that was not made for this `generation`. The group reuses the last
    /// subscription of a static member that misses a round, and old lags must not make a copy look caught up.
    pub fn discount_if_stale(&mut self, generation: i32) {
        if self.generation.is_some_and(|last| last + 1 != generation) {
            for hold in self.held.values_mut() {
                if let HeldAs::Starting(lag) | HeldAs::Standby(lag) | HeldAs::Warmup(lag) = hold {
                    *lag = None;
                }
            }
        }
    }
}

impl Assignment {
    /// The body alone, which is all that release 0.1.0 sends and reads.
    pub fn encode(&self) -> Vec<u8> {
        encode_versioned(VERSION, self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        decode_versioned(ASSIGNMENT, VERSION, bytes)
    }
}
