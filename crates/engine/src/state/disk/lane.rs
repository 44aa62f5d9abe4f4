//! The threads that merge. There are two, so that small merges never wait behind a large one.
//!
//! A stack waits for a lane at most once, and its merge is chosen when its turn comes. So a lane that falls behind makes
//! wider merges, which cost less for each run that they save.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::{Condvar, Mutex};

use super::merge::LARGE_MERGE_BYTES;
use super::stack::Stack;

/// Each lane's name, and the sizes of its merges.
const LANES: [(&str, Range<u64>); 2] =
    [("small-merges", 0..LARGE_MERGE_BYTES), ("large-merges", LARGE_MERGE_BYTES..u64::MAX)];
/// With this many runs, whoever writes also merges, and so slows down to the pace of the lanes.
pub const TOO_MANY_RUNS: usize = 48;
/// It merges no more than this, to be back at its work within seconds.
const MAX_OWN_MERGE_BYTES: u64 = 128 << 20;

/// With no threads, whoever writes does every merge.
#[derive(Default)]
pub struct Lanes {
    queues: Arc<Queues>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Default)]
struct Queues {
    /// None while there are no threads.
    waiting: Mutex<Option<[VecDeque<Arc<Stack>>; LANES.len()]>>,
    changed: Condvar,
}

impl Lanes {
    pub fn threads() -> io::Result<Self> {
        let lanes = Self::default();
        *lanes.queues.waiting.lock() = Some(Default::default());
        for (lane, (name, _)) in LANES.into_iter().enumerate() {
            let queues = lanes.queues.clone();
            lanes.threads.lock().push(std::thread::Builder::new().name(name.into()).spawn(move || queues.serve(lane))?);
        }
        Ok(lanes)
    }

    /// Sees to the merges that are due in `stack`.
    pub fn tidy(&self, stack: &Arc<Stack>) {
        let own = match self.queues.offer(stack) {
            true if stack.run_count() < TOO_MANY_RUNS => return,
            true => 0..MAX_OWN_MERGE_BYTES,
            false => 0..u64::MAX,
        };
        stack.plan_merge(own).into_iter().for_each(|merge| merge.run());
    }

    /// Returns once the merges that are under way have ended, and the threads with them.
    pub fn join(&self) {
        self.queues.waiting.lock().take();
        self.queues.changed.notify_all();
        for thread in std::mem::take(&mut *self.threads.lock()) {
            // A panic there has been logged.
            let _ = thread.join();
        }
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        self.join();
    }
}

impl Queues {
    /// Returns false if there are no threads.
    fn offer(&self, stack: &Arc<Stack>) -> bool {
        let is_due = LANES.map(|(_, sizes)| stack.has_merge_due(sizes));
        let mut waiting = self.waiting.lock();
        for (queue, is_due) in waiting.iter_mut().flatten().zip(is_due) {
            if is_due && !queue.iter().any(|other| Arc::ptr_eq(other, stack)) {
                queue.push_back(stack.clone());
                self.changed.notify_all();
            }
        }
        waiting.is_some()
    }

    fn serve(&self, lane: usize) {
        while let Some(stack) = self.next(lane) {
            stack.plan_merge(LANES[lane].1.clone()).into_iter().for_each(|merge| merge.run());
            self.offer(&stack);
        }
    }

    fn next(&self, lane: usize) -> Option<Arc<Stack>> {
        let mut waiting = self.waiting.lock();
        self.changed.wait_while(&mut waiting, |waiting| waiting.as_ref().is_some_and(|queues| queues[lane].is_empty()));
        waiting.as_mut()?[lane].pop_front()
    }
}
