//! Bounds the input that a worker holds while many tasks have a backlog at once, and shares it among them.
//!
//! A log returns whole batches, however few bytes are asked for, so a small share for each task would not bound
//! anything. Instead, a fetch that is likely to be large needs one of a few permits. A fetch that waits for new records
//! needs none. Nor does a fetch of a chunk that another task here holds or has asked for, so topologies that replay one
//! topic together read it once.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use anabranch_log::Result;
use anabranch_types::batch::Chunk;
use anabranch_types::{Offset, Partition, TopicId};

/// The usual size limit of a batch, and so the memory that one permit stands for.
pub const PERMIT_BYTES: usize = 1 << 20;
/// A task that is slow to read its chunk loses its permit after this long, so that the others can fetch.
const MAX_PERMIT_AGE: Duration = Duration::from_secs(1);
/// A fetch that the log does not answer loses its permit after this long, or it would hold up the first fetch of every
/// other topology.
const MAX_WAIT_WITH_PERMIT: Duration = Duration::from_millis(250);

/// Where a chunk begins.
pub type ChunkStart = (TopicId, Partition, Offset);

/// One worker's fetch permits, and the fetches that its tasks can share.
#[derive(Clone)]
pub struct FetchLimiter {
    permits: Arc<Semaphore>,
    /// A shared fetch lasts for as long as some task waits for it or reads its chunk.
    reads: Arc<Mutex<HashMap<ChunkStart, Weak<OnceCell<Chunk>>>>>,
}

/// What a task holds until it has read its chunk.
#[derive(Default)]
pub struct FetchPermit {
    _permit: Option<OwnedSemaphorePermit>,
    _read: Option<Arc<OnceCell<Chunk>>>,
}

/// The permits of one input, each with the offset at which its chunk ends and the time at which it arrived.
#[derive(Default)]
pub struct HeldPermits(VecDeque<(Offset, Instant, FetchPermit)>);

impl FetchLimiter {
    pub fn new(bytes: usize) -> Self {
        Self { permits: Arc::new(Semaphore::new((bytes / PERMIT_BYTES).max(2))), reads: Arc::default() }
    }

    /// Waits for a permit and runs `fetch`. The permit is given back early if the log is slow to answer.
    pub async fn with_permit<T>(self, fetch: impl Future<Output = T>) -> (T, FetchPermit) {
        let (permit, mut fetch) = (self.permits.acquire_owned().await.ok(), std::pin::pin!(fetch));
        match tokio::time::timeout(MAX_WAIT_WITH_PERMIT, &mut fetch).await {
            Ok(fetched) => (fetched, FetchPermit { _permit: permit, _read: None }),
            Err(_) => {
                drop(permit);
                (fetch.await, FetchPermit::default())
            }
        }
    }

    /// Like [`Self::with_permit`], but reuses another task's fetch from `chunk_start` if there is one. The chunk's
    /// `end` may then be out of date.
    pub async fn share(
        self,
        chunk_start: ChunkStart,
        fetch: impl Future<Output = Result<Chunk>>,
    ) -> (Result<Chunk>, FetchPermit) {
        let (read, mut permit) = (self.read_from(chunk_start), FetchPermit::default());
        let own = || async {
            let chunk;
            (chunk, permit) = self.with_permit(fetch).await;
            chunk
        };
        let chunk = read.get_or_try_init(own).await.cloned();
        (chunk, FetchPermit { _read: Some(read), ..permit })
    }

    fn read_from(&self, chunk_start: ChunkStart) -> Arc<OnceCell<Chunk>> {
        let mut reads = self.reads.lock();
        // A chunk that reached the end is not shared: a later reader would believe that nothing has been written since.
        let is_shareable = |read: &Arc<OnceCell<Chunk>>| read.get().is_none_or(|chunk| chunk.next < chunk.end);
        reads.get(&chunk_start).and_then(Weak::upgrade).filter(is_shareable).unwrap_or_else(|| {
            if reads.len() == reads.capacity() {
                reads.retain(|_, read| read.strong_count() > 0);
            }
            let read = Arc::default();
            reads.insert(chunk_start, Arc::downgrade(&read));
            read
        })
    }
}

impl HeldPermits {
    pub fn hold(&mut self, until: Offset, permit: FetchPermit) {
        self.0.push_back((until, Instant::now(), permit));
    }

    /// Releases the permits whose chunks have been read or were held too long, or all of them if the task is not about
    /// to read on.
    pub fn release(&mut self, position: Offset, is_reading: bool) {
        self.0.retain(|(until, since, _)| is_reading && position < *until && since.elapsed() < MAX_PERMIT_AGE);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use anabranch_log::{LogError, Recovery};
    use anabranch_types::Topic;

    fn chunk_start(from: i64) -> ChunkStart {
        (TopicId::default(), Partition::new(&Topic::new("in"), 0), Offset(from))
    }

    /// Ten records of a partition that has twenty.
    async fn fetch(from: i64, fetches: &Cell<u32>) -> Result<Chunk> {
        fetches.set(fetches.get() + 1);
        tokio::task::yield_now().await;
        let (from, next, end) = (Offset(from), Offset(from + 10), Offset(20));
        Ok(Chunk { topic_id: TopicId::default(), from, next, end, batches: Vec::new() })
    }

    #[tokio::test]
    async fn tasks_at_one_offset_share_a_fetch_while_any_of_them_holds_it() {
        let (limiter, fetches) = (FetchLimiter::new(0), Cell::new(0));
        let read = |from| limiter.clone().share(chunk_start(from), fetch(from, &fetches));
        let held = (tokio::join!(read(0), read(0), read(0)), read(0).await);
        assert_eq!((fetches.get(), held.1.0.as_ref().unwrap().next), (1, Offset(10)));
        drop(held);
        read(0).await.0.unwrap();
        assert_eq!(fetches.get(), 2);

        let _at_the_end = (read(10).await, read(10).await);
        assert_eq!(fetches.get(), 4);
    }

    #[tokio::test]
    async fn a_shared_fetch_that_fails_is_made_again_by_the_next_task() {
        let (limiter, fetches) = (FetchLimiter::new(0), Cell::new(0));
        let failing = async { fetch(0, &fetches).await.and(Err(LogError::new(Recovery::Refused, "no"))) };
        let (first, second) = tokio::join!(
            limiter.clone().share(chunk_start(0), failing),
            limiter.share(chunk_start(0), fetch(0, &fetches))
        );
        assert_eq!((first.0.is_ok(), second.0.is_ok(), fetches.get()), (false, true, 2));
    }
}
