//! What anabranch needs from a log: topics, reads, fenced transactions and a group.
//!
//! Nothing above this crate knows which log it has. A log retries what is merely in motion (a leader that moved, a
//! coordinator that is loading) for a bounded time, and sorts the rest by [`Recovery`]. Every future here may be
//! dropped half-way.

pub mod clock;
#[cfg(test)]
mod contract;
pub mod embedded;
mod error;
pub mod kafka;
pub mod tls;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

pub use anabranch_types::Position;
pub use error::{LogError, Recovery};

use anabranch_types::batch::{Batch, Chunk};
use anabranch_types::{Millis, Offset, Partition, Retention, Topic, TopicId, TopicInfo};

pub type Result<T> = std::result::Result<T, LogError>;

/// The least time for which a compacted topic keeps a tombstone. A reader that pauses for longer may miss a delete.
pub const TOMBSTONE_RETENTION: Millis = 24 * 3_600_000;

/// A connection to a log, shared by all the workers of an instance.
#[async_trait]
pub trait Log: Send + Sync {
    /// The names of all topics, sorted.
    async fn list_topics(&self) -> Result<Vec<Topic>>;

    /// One answer per topic, in order. A topic that does not exist gives `Recovery::MissingTopic`.
    async fn describe_topics(&self, topics: &[Topic]) -> Result<Vec<Result<TopicInfo>>>;

    /// Creates those that are missing and describes all, one answer per spec. They can be used once this returns.
    async fn ensure_topics(&self, specs: &[TopicSpec]) -> Result<Vec<Result<TopicInfo>>>;

    /// Sets how long a user's topic keeps records, those that it has too. An internal topic is refused.
    async fn set_retention(&self, topic: &Topic, retention: Retention) -> Result<()>;

    /// Deletes those that still exist with these ids. A topic that was made anew under the name is left alone.
    async fn delete_topics(&self, topics: &[(Topic, TopicId)]) -> Result<()>;

    /// One answer per partition, in order.
    async fn offsets(&self, partitions: &[Partition], at: Position) -> Result<Vec<Result<Offset>>>;

    /// Reads committed records, at least one batch if there is any. Thousands of calls may wait at once, several on
    /// one partition, and none delays another.
    async fn fetch(&self, request: Fetch) -> Result<Chunk>;

    /// Deletes the records before each offset.
    async fn trim(&self, before: &[(Partition, Offset)]) -> Result<()>;

    /// Publishes offsets under `group` for lag tools. Nothing reads them back.
    async fn mirror_offsets(&self, group: &str, offsets: &[(Partition, Offset)]) -> Result<()>;

    /// Opens the writer named `id`. Any earlier one of that name is fenced, and its last transaction has ended, one
    /// way or the other, when this returns. A transaction still open after `timeout` may be aborted.
    async fn writer(&self, id: &str, timeout: Duration) -> Result<Box<dyn Writer>>;

    /// What has been keeping writes waiting, if the log knows.
    fn obstacle(&self) -> Option<String> {
        None
    }

    /// A member of a group, which has not joined yet.
    fn member(self: Arc<Self>, config: MemberConfig) -> Box<dyn Member>;
}

/// Writes one transaction at a time. After an error, the transaction has been aborted and the writer can begin another,
/// unless the error is [`Recovery::Fenced`] or [`Recovery::Unknown`]; those need a new writer, as does a dropped call.
#[async_trait]
pub trait Writer: Send {
    /// Adds batches to the open transaction, beginning one if there is none. A partition's batches keep their order.
    async fn append(&mut self, batches: &[(Partition, Batch)]) -> Result<()>;

    /// Makes everything appended visible, if `fence` (when given) names a member of the group's current generation.
    /// Returns, for each partition written, the offset after the transaction's last record.
    async fn commit(&mut self, fence: Option<&Fence>) -> Result<Vec<(Partition, Offset)>>;

    /// Discards the open transaction, if there is one.
    async fn abort(&mut self) -> Result<()>;

    /// Waits, briefly, until the next transaction would not be held up by the last. What is gathered after this is
    /// fresher than what waits inside `append`. Cancel-safe.
    async fn await_readiness(&mut self) {}
}

/// One member of a group, by the rules of Kafka's classic protocol.
///
/// After [`Recovery::Fenced`] the member has forgotten its id, and its next join is a new member's. It never changes
/// its id without giving that error first.
///
/// A new member with the instance id of a present one takes its place, and the other hears [`Recovery::Replaced`]. If
/// the group is between rebalances, none begins: the newcomer joins the current generation as a follower, and `sync`
/// gives it the other's assignment. A static member that misses a round may be kept, with its last subscription.
#[async_trait]
pub trait Member: Send {
    /// Starts a rebalance, or joins the one under way, and waits until every member has joined or been removed. The
    /// caller sends different bytes each time.
    async fn join(&mut self, subscription: Bytes) -> Result<Joined>;

    /// Waits for this member's assignment. The leader passes everyone's, and the others pass none. A round that was
    /// overtaken gives [`Recovery::Rejoin`].
    async fn sync(&mut self, assignments: Vec<(MemberId, Bytes)>) -> Result<Bytes>;

    /// Keeps the membership alive for as long as it is polled, and returns when a rebalance has begun. The leader also
    /// calls it between `join` and `sync`.
    async fn heartbeat(&mut self) -> Result<()>;

    /// Leaves at once, so that the others need not wait for the session to time out.
    async fn leave(&mut self) -> Result<()>;
}

/// A topic to create.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicSpec {
    pub topic: Topic,
    pub partitions: u32,
    pub kind: TopicKind,
    /// Of a user's topic. Without it, the embedded log keeps records for ever, and Kafka takes the broker's default.
    pub retention: Option<Retention>,
}

impl TopicSpec {
    pub fn new(topic: Topic, partitions: u32, kind: TopicKind) -> Self {
        Self { topic, partitions, kind, retention: None }
    }
}

/// What a topic holds, which decides its clean-up. An internal topic that exists with other settings, such that it
/// could lose records, or with another partition count, is `Recovery::Refused`. A user's topic is taken as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopicKind {
    /// A user's events.
    Events,
    /// A user's rows, compacted.
    Rows,
    /// Internal and compacted.
    Changelog,
    /// Internal, compacted, and read whole by each new owner, so compacted early: the catalog and progress.
    Control,
    /// Internal, and kept until trimmed.
    Repartition,
}

/// A read of one partition.
#[derive(Clone, Debug)]
pub struct Fetch {
    pub partition: Partition,
    pub from: Offset,
    pub max_bytes: usize,
    /// Wait, however long it takes, until the chunk's `next` is past `from`. Otherwise the chunk may be empty.
    pub wait: bool,
}

/// How a member takes part in its group.
#[derive(Clone, Debug)]
pub struct MemberConfig {
    pub group: String,
    /// Shown by tools, and the start of the member's id.
    pub client_id: String,
    /// Makes the member static: a later one with the same id takes its place.
    pub instance_id: Option<String>,
    pub session_timeout: Duration,
}

/// The id that the group gave a member.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MemberId(pub String);

/// A member's place in one generation of its group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    pub group: String,
    pub member: MemberId,
    pub generation: i32,
}

/// The end of a rebalance's first phase.
#[derive(Clone, Debug)]
pub struct Joined {
    pub membership: Membership,
    /// For the leader, every member's subscription.
    pub subscriptions: Option<Vec<(MemberId, Bytes)>>,
}

/// What a transaction must show to commit.
#[derive(Clone, Debug)]
pub struct Fence {
    pub membership: Membership,
    /// A partition that exists. Kafka checks the membership only when an offset is committed for one.
    pub anchor: Partition,
}
