//! What anabranch needs from a log: topics, reads, fenced transactions and a consumer group.
//!
//! The [`Log`] trait has two implementations, [`kafka`] and [`embedded`], which pass the same contract tests. No code
//! above this crate knows which one it is using.
//!
//! A log retries transient errors (a leader that moved, a coordinator that is loading) for a bounded time. It returns
//! every other error with a [`Recovery`], which tells the caller what to do. Every future here may be dropped half-way.

pub mod clock;
#[cfg(test)]
mod contract;
pub mod embedded;
mod error;
pub mod kafka;
mod request_batcher;
pub mod tls;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

pub use anabranch_types::Position;
pub use error::{LogError, Recovery};
pub use request_batcher::RequestBatcher;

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

    /// Creates the topics that are missing and describes all, one answer per spec. They can be used once this returns.
    async fn ensure_topics(&self, specs: &[TopicSpec]) -> Result<Vec<Result<TopicInfo>>>;

    /// Sets how long a user's topic keeps records, including those already written. An internal topic is refused.
    async fn set_retention(&self, topic: &Topic, retention: Retention) -> Result<()>;

    /// Deletes the topics that still have these ids. A topic that was recreated under the same name is left alone.
    async fn delete_topics(&self, topics: &[(Topic, TopicId)]) -> Result<()>;

    /// Finds the offset of the position `at` in each partition: one answer per partition, in order.
    async fn offsets(&self, partitions: &[Partition], at: Position) -> Result<Vec<Result<Offset>>>;

    /// Reads committed records, at least one batch if there is any. Thousands of calls may wait at once, several on
    /// one partition, and none delays another.
    async fn fetch(&self, request: Fetch) -> Result<Chunk>;

    /// Deletes the records before each offset.
    async fn trim(&self, before: &[(Partition, Offset)]) -> Result<()>;

    /// Publishes offsets under `group` for lag tools. Nothing reads them back.
    async fn mirror_offsets(&self, group: &str, offsets: &[(Partition, Offset)]) -> Result<()>;

    /// Opens the writer with the transactional id `id`. When this returns, any earlier writer with that id is fenced,
    /// and its last transaction has committed or aborted. A transaction still open after `timeout` may be aborted.
    async fn writer(&self, id: &str, timeout: Duration) -> Result<Box<dyn Writer>>;

    /// Why writes are stalled, if they are and the log knows the reason.
    fn stall_reason(&self) -> Option<String> {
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

    /// Waits, briefly, until the last transaction would no longer delay the next. Records that arrive during this wait
    /// can still join the next transaction, which they could not if the wait happened inside `append`. Cancel-safe.
    async fn await_readiness(&mut self) {}
}

/// One member of a group, by the rules of Kafka's classic protocol.
///
/// After [`Recovery::Fenced`] the member has forgotten its id, and next joins as a new member. It never changes its id
/// without returning that error first.
///
/// A *static* member has an instance id. A new member with the same instance id takes its place, and the old member
/// gets [`Recovery::Replaced`]. If no rebalance is under way, none begins: the new member joins the current generation
/// as a follower, and `sync` returns the old member's assignment. A static member that misses a rebalance may stay in
/// the group, with its last subscription.
#[async_trait]
pub trait Member: Send {
    /// Starts a rebalance, or joins the one under way, and waits until every member has joined or been removed. The
    /// caller sends different bytes each time.
    async fn join(&mut self, subscription: Bytes) -> Result<Joined>;

    /// Waits for this member's assignment. The leader passes everyone's assignments, and the others pass none. If a
    /// newer rebalance has begun meanwhile, the error is [`Recovery::Rejoin`].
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
    /// Only for a user's topic. With `None`, the embedded log keeps records for ever, and Kafka uses its default.
    pub retention: Option<Retention>,
}

impl TopicSpec {
    pub fn new(topic: Topic, partitions: u32, kind: TopicKind) -> Self {
        Self { topic, partitions, kind, retention: None }
    }
}

/// What a topic holds, which decides its clean-up policy.
///
/// An existing internal topic is refused if its settings could lose records, or if its partition count differs. An
/// existing user's topic is used as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopicKind {
    /// A user's events.
    Events,
    /// A user's rows, compacted.
    Rows,
    /// Internal and compacted.
    Changelog,
    /// The catalog and progress topics. Each new owner reads them whole, so they are compacted early.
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

/// The result of a join, which is the first phase of a rebalance.
#[derive(Clone, Debug)]
pub struct Joined {
    pub membership: Membership,
    /// For the leader, every member's subscription.
    pub subscriptions: Option<Vec<(MemberId, Bytes)>>,
}

/// The membership that a commit is checked against. It keeps a worker that has lost its tasks from committing them.
#[derive(Clone, Debug)]
pub struct Fence {
    pub membership: Membership,
    /// Any partition that exists. Kafka checks the membership only as part of committing an offset for a partition.
    pub anchor: Partition,
}
