//! The trait through which a worker commits its tasks' epochs.

use async_trait::async_trait;

use anabranch_log::{Membership, Result};
use anabranch_types::batch::Batch;
use anabranch_types::{Name, Offset, Partition, Progress};

/// Commits epochs, one transaction at a time. Each worker has a sink of its own.
///
/// # What a sink promises
///
/// - A transaction's output and progress become visible together, or not at all, whenever the process dies.
/// - It refuses the commit of a worker whose tasks may have another owner. This is *fencing*, and it keeps two workers
///   from committing the same input.
///
/// # What the caller must do
///
/// Call [`open`](Sink::open), and then [`write`](Sink::write) and [`commit`](Sink::commit) for each epoch. Keep the
/// epoch until its commit has ended, because after an error the [`Recovery`] decides what becomes of it:
///
/// | Recovery | The epoch | The caller |
/// |---|---|---|
/// | `Retry` | was aborted | writes it again after a pause |
/// | `Rejoin` | was aborted | writes it again once the rebalance has ended, if the tasks are still its own |
/// | `Refused`, `MissingTopic`, `OutOfRange` | was aborted | fails the tasks at fault, and may write the rest again |
/// | `Fenced`, `Replaced` | was not committed | opens the sink again, and drops its tasks |
/// | `Unknown` | may have been committed | opens the sink again, and drops its tasks |
///
/// After the last two rows the epoch must never be written again, since that could commit it twice. The tasks' next
/// owner resumes from whichever progress was committed. To abandon an epoch between `write` and `commit`, open the sink
/// again.
///
/// # Cancellation
///
/// A dropped `open`, `write` or `commit` counts as `Unknown`. Dropping the sink itself is like a crash: readers may
/// have to wait until its transaction times out, or until the worker's next sink is opened.
///
/// [`Recovery`]: anabranch_log::Recovery
#[async_trait]
pub trait Sink: Send {
    /// Takes over from every earlier sink of this worker, in this process or an earlier one. Once this has succeeded,
    /// their last transaction has committed or aborted, and they can commit no more.
    async fn open(&mut self) -> Result<()>;

    /// Begins a transaction with the epochs of some tasks. Nothing is visible yet.
    async fn write(&mut self, epochs: &[TaskEpoch<'_>]) -> Result<()>;

    /// Makes what was written visible and durable, if `membership` is of the group's current generation. Returns, for
    /// each partition written, the offset after the transaction's last record.
    ///
    /// This is apart from `write`, which may take long, so that the caller can read its membership as late as possible.
    async fn commit(&mut self, membership: Membership) -> Result<Vec<(Partition, Offset)>>;

    /// Waits, briefly, until the last commit would no longer delay the next `write`. The caller waits here before it
    /// seals the next epoch, so that records which arrive meanwhile can still join that epoch. Cancel-safe.
    async fn await_readiness(&mut self);
}

/// All that one task has done in an epoch.
#[derive(Clone, Copy, Debug)]
pub struct TaskEpoch<'a> {
    pub topology: &'a Name,
    /// Output, repartition and changelog batches. Those of one partition are in order.
    pub writes: &'a [(Partition, Batch)],
    /// The new progress of each input that has moved.
    pub progress: &'a [(Partition, Progress)],
}
