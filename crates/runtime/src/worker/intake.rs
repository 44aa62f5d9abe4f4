//! Bounds the input that a worker holds while many tasks have a backlog at once, and shares it among them.
//!
//! A log hands out whole batches, however little is asked for, so a share for each task would not do. Instead the
//! fetches that are likely to be large take turns. One that waits for new records never has to. Nor does one whose
//! chunk another task here holds or has asked for, so topologies that replay one topic together read it once.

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

/// The usual limit of a batch, and so what one turn stands for.
pub const TURN_BYTES: usize = 1 << 20;
/// After this a task that is slow to read its chunk no longer keeps the others from fetching.
const MAX_TURN: Duration = Duration::from_secs(1);
/// The same for a fetch that the log does not answer, which would hold up the first fetch of any other topology.
const MAX_WAIT_IN_TURN: Duration = Duration::from_millis(250);

/// Where a chunk begins.
pub type Spot = (TopicId, Partition, Offset);

#[derive(Clone)]
pub struct Intake {
    turns: Arc<Semaphore>,
    /// Each lasts for as long as some task waits for it or reads it.
    reads: Arc<Mutex<HashMap<Spot, Weak<OnceCell<Chunk>>>>>,
}

/// What a task holds until it has read its chunk.
#[derive(Default)]
pub struct Turn {
    _permit: Option<OwnedSemaphorePermit>,
    _read: Option<Arc<OnceCell<Chunk>>>,
}

/// The turns of one input, each with the offset at which its chunk ends.
#[derive(Default)]
pub struct Turns(VecDeque<(Offset, Instant, Turn)>);

impl Intake {
    pub fn new(bytes: usize) -> Self {
        Self { turns: Arc::new(Semaphore::new((bytes / TURN_BYTES).max(2))), reads: Arc::default() }
    }

    /// Runs `fetch` in its turn, which is over at once if the log takes long to answer.
    pub async fn in_turn<T>(self, fetch: impl Future<Output = T>) -> (T, Turn) {
        let (permit, mut fetch) = (self.turns.acquire_owned().await.ok(), std::pin::pin!(fetch));
        match tokio::time::timeout(MAX_WAIT_IN_TURN, &mut fetch).await {
            Ok(fetched) => (fetched, Turn { _permit: permit, _read: None }),
            Err(_) => {
                drop(permit);
                (fetch.await, Turn::default())
            }
        }
    }

    /// Like [`Self::in_turn`], unless another task's read from `spot` will do. The chunk's `end` may then be old.
    pub async fn share(self, spot: Spot, fetch: impl Future<Output = Result<Chunk>>) -> (Result<Chunk>, Turn) {
        let (read, mut turn) = (self.read_from(spot), Turn::default());
        let own = || async {
            let chunk;
            (chunk, turn) = self.in_turn(fetch).await;
            chunk
        };
        let chunk = read.get_or_try_init(own).await.cloned();
        (chunk, Turn { _read: Some(read), ..turn })
    }

    fn read_from(&self, spot: Spot) -> Arc<OnceCell<Chunk>> {
        let mut reads = self.reads.lock();
        // One that reached the end would have a later reader believe that nothing has come since.
        let will_do = |read: &Arc<OnceCell<Chunk>>| read.get().is_none_or(|chunk| chunk.next < chunk.end);
        reads.get(&spot).and_then(Weak::upgrade).filter(will_do).unwrap_or_else(|| {
            if reads.len() == reads.capacity() {
                reads.retain(|_, read| read.strong_count() > 0);
            }
            let read = Arc::default();
            reads.insert(spot, Arc::downgrade(&read));
            read
        })
    }
}

impl Turns {
    pub fn hold(&mut self, until: Offset, turn: Turn) {
        self.0.push_back((until, Instant::now(), turn));
    }

    /// Ends the turns whose chunks have been read, or all of them if the task is not about to read on.
    pub fn review(&mut self, position: Offset, is_reading: bool) {
        self.0.retain(|(until, since, _)| is_reading && position < *until && since.elapsed() < MAX_TURN);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use anabranch_log::{LogError, Recovery};
    use anabranch_types::Topic;

    fn spot(from: i64) -> Spot {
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
        let (intake, fetches) = (Intake::new(0), Cell::new(0));
        let read = |from| intake.clone().share(spot(from), fetch(from, &fetches));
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
        let (intake, fetches) = (Intake::new(0), Cell::new(0));
        let failing = async { fetch(0, &fetches).await.and(Err(LogError::new(Recovery::Refused, "no"))) };
        let (first, second) =
            tokio::join!(intake.clone().share(spot(0), failing), intake.share(spot(0), fetch(0, &fetches)));
        assert_eq!((first.0.is_ok(), second.0.is_ok(), fetches.get()), (false, true, 2));
    }
}
