//! What members tell the leader, and what it answers.
//!
//! All of a group's messages share one record of about 1 MiB. So a known topology travels as its 8-byte layout id, once
//! per process, and a task as three small numbers.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{FormatError, Seat, TopologyIndex, decode_versioned, encode_versioned};
use anabranch_types::{LayoutId, Name, Offset, ResetTo};

const VERSION: u8 = 1;

/// How many tasks a process may report as being on its disk. A disk keeps all that it ever had, and they are only hints.
pub const MAX_STORED_TASKS: usize = 1024;

/// A task, by its topology's place in the catalog and its stage's place in the layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TaskKey {
    pub topology: TopologyIndex,
    pub stage: u16,
    pub partition: u32,
}

/// A member's subscription.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub seat: Seat,
    /// How many workers the process has.
    pub workers: u16,
    /// Differs from that of every other report from this seat, across restarts too.
    pub serial: u64,
    /// The last generation that the member joined. `None` in its first report.
    pub generation: Option<i32>,
    /// No report has been answered since the member started or lost its tasks.
    pub newcomer: bool,
    /// The tasks that it was granted, parked ones too, and those that it has not finished closing.
    pub held: BTreeMap<TaskKey, Hold>,
    /// Carried by one member of each process.
    pub process: Option<ProcessReport>,
}

/// How a member holds a task. A number is how many changelog offsets its state lacks, if that is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hold {
    Running,
    /// Active, but parked or still restoring.
    Starting(Option<u64>),
    /// Active and revoked, with an epoch still to end.
    Releasing,
    Standby(Option<u64>),
    Warmup(Option<u64>),
    /// It tries again with back-off, and may never succeed.
    FailedWarmup,
}

/// What all the members of a process have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcessReport {
    pub name: String,
    pub url: Option<String>,
    pub known: BTreeSet<LayoutId>,
    /// For a known layout, those that the running instance changed to it from. Sent until it is answered.
    pub edits: BTreeMap<LayoutId, BTreeSet<LayoutId>>,
    /// Known layouts that do not run yet, and whose files say `on_state_loss: allow`.
    pub may_lose: BTreeSet<LayoutId>,
    /// Replaced layouts that it can still run, in order to drain their repartition topics.
    pub retired: BTreeSet<LayoutId>,
    /// Topologies whose tasks have been parked here for the park timeout.
    pub overdue: BTreeSet<TopologyIndex>,
    /// Topologies with a task here that has stopped at something that can be skipped.
    pub can_skip: BTreeSet<TopologyIndex>,
    /// Tasks that it does not hold, but whose state is on its disk.
    pub stored: BTreeSet<TaskKey>,
    /// The standbys that it wants for each stateful task, and the layouts whose files ask for another number.
    pub standbys: u32,
    pub standbys_of: BTreeMap<LayoutId, u32>,
    /// Sent until they are answered.
    pub requests: Vec<Request>,
}

/// Something that only the leader can do to a topology.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// The catalog remembers it, so a request that is sent twice acts once.
    pub id: u64,
    pub topology: Name,
    /// Of the entry that it is meant for. A purge forgets the ids, and must not act again on what comes after it.
    /// A topology that never ran has no entry.
    pub birth: Option<u64>,
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Pause,
    Resume,
    Restart,
    Skip,
    /// With no position, each source begins at its own `start`.
    Reset(Option<ResetTo>),
    Purge,
    /// A source has more partitions than it had.
    Resize,
}

/// The leader's answer to one member.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    /// The report that was acted on. With none, or another than its latest, a member rejoins.
    pub answers: Option<Answered>,
    /// The catalog must be read up to here to make sense of `tasks`.
    pub catalog_end: Offset,
    pub tasks: BTreeMap<TaskKey, Role>,
    /// Something waits for a task of this member, which must rejoin once it holds no more than `tasks` says.
    pub rejoin: bool,
    /// A copy that the leader waits for rejoins once it is this close.
    pub acceptable_lag: u64,
}

/// Enough of a report for a static member to tell, after a restart, whether its old assignment still fits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answered {
    pub seat: Seat,
    pub workers: u16,
    pub serial: u64,
    /// A digest of the layouts that it knew.
    pub digest: u64,
    /// A digest of the standbys that it asked for.
    pub standbys: u32,
}

/// What a member is to do with a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Active,
    Standby,
    /// A standby that takes over once it has caught up. Unlike a warm-up, it is no extra copy.
    Heir,
    /// An extra copy, which replaces the owner or a standby once it has caught up.
    Warmup,
}

impl Hold {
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

impl Report {
    pub fn encode(&self) -> Vec<u8> {
        encode_versioned(VERSION, self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        decode_versioned("a member's report", VERSION, bytes)
    }

    pub fn answered(&self) -> Answered {
        let known = self.process.iter().flat_map(|process| &process.known);
        let digest = known.fold(0_u64, |digest, layout| digest.wrapping_add(layout.0));
        let standbys = self.process.as_ref().map_or(0, |process| {
            let mix = |sum: u32, (layout, count): (&LayoutId, &u32)| {
                sum.wrapping_add((layout.0 as u32 | 1).wrapping_mul(count.wrapping_add(1)))
            };
            process.standbys_of.iter().fold(process.standbys, mix)
        });
        Answered { seat: self.seat, workers: self.workers, serial: self.serial, digest, standbys }
    }

    /// The group keeps the last report of a static member that misses a round. How far its copies were then says
    /// nothing of now.
    pub fn discount_if_stale(&mut self, generation: i32) {
        if self.generation.is_some_and(|last| last + 1 != generation) {
            for hold in self.held.values_mut() {
                if let Hold::Starting(lag) | Hold::Standby(lag) | Hold::Warmup(lag) = hold {
                    *lag = None;
                }
            }
        }
    }
}

impl Assignment {
    pub fn encode(&self) -> Vec<u8> {
        encode_versioned(VERSION, self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        decode_versioned("the leader's assignment", VERSION, bytes)
    }
}
