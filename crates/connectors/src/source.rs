//! The trait through which a worker reads its tasks' input.

use async_trait::async_trait;

use anabranch_log::{Fetch, Result};
use anabranch_types::batch::Chunk;
use anabranch_types::{Offset, Partition, Position, TopicId};

/// Partitions of records, each of which can be read in order from any offset. All workers share one source.
///
/// # What a source promises
///
/// - It gives only committed records. An offset stands for the same record in every read, although compaction or
///   retention may remove that record. A partition that is made anew has another [`TopicId`].
/// - It keeps no position for its readers. Each fetch says where it starts, and reading changes nothing.
///
/// # What the caller must do
///
/// - Remember how far it has read, by committing that offset to a [`Sink`](crate::Sink) with the output.
/// - Compare each chunk's `topic_id` with the one that it committed, since an offset means nothing in another topic.
/// - Repeat a call that fails with [`Recovery::Retry`](anabranch_log::Recovery::Retry), after a pause.
///
/// # Cancellation
///
/// Any call may be dropped half-way, and no record is lost by that. A worker drops a fetch whenever its task rewinds or
/// closes. A `release` that is dropped may have taken effect in part, and can be repeated.
#[async_trait]
pub trait Source: Send + Sync {
    /// Finds the offset of the position `at` in each partition, in order. No answer is older than the call.
    async fn offsets(&self, partitions: Vec<Partition>, at: Position) -> Result<Vec<Offset>>;

    /// Like [`Source::offsets`], for one partition.
    async fn offset(&self, partition: &Partition, at: Position) -> Result<Offset> {
        Ok(self.offsets(vec![partition.clone()], at).await?[0])
    }

    /// Reads the next records of one partition: at least one batch, if there is any. Offsets may have gaps, so the
    /// caller must go on from the chunk's `next`. A fetch that waits for records delays no other.
    ///
    /// An offset that the partition does not have gives [`Recovery::OutOfRange`](anabranch_log::Recovery::OutOfRange).
    /// A source never skips ahead by itself, since that would lose records silently.
    async fn fetch(&self, request: Fetch) -> Result<Chunk>;

    /// Lets the source delete the records before each position. A position in a topic that has since been deleted or
    /// made anew is ignored.
    ///
    /// The caller must have committed these positions, and must be the partitions' only reader. It need not release
    /// every commit: a later position covers the earlier ones.
    async fn release(&self, positions: &[CommittedPosition]) -> Result<()>;
}

/// How far a partition has been read and committed.
#[derive(Clone, Debug)]
pub struct CommittedPosition {
    pub partition: Partition,
    /// The topic that `next` is an offset of.
    pub topic_id: TopicId,
    /// The first offset that has not been processed.
    pub next: Offset,
}
