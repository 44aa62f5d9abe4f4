//! The background threads that merge SSTables. One does the small merges and one the large, so that a small merge never
//! waits behind a large one.
//!
//! A tree is in each thread's queue at most once, and its merge is chosen only when its turn comes. So a thread that
//! falls behind makes wider merges, which cost less for each SSTable that they remove.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::{Condvar, Mutex};

use super::merge::LARGE_MERGE_BYTES;
use super::tree::LsmTree;

/// Each thread's name, and the sizes of its merges in bytes.
const TIERS: [(&str, Range<u64>); 2] =
    [("small-merges", 0..LARGE_MERGE_BYTES), ("large-merges", LARGE_MERGE_BYTES..u64::MAX)];
/// With this many SSTables, the writer merges too. That is backpressure: it slows writing to the pace of merging.
pub const TOO_MANY_SSTABLES: usize = 48;
/// The largest merge that a writer does itself, so that it is back at its own work within seconds.
const MAX_OWN_MERGE_BYTES: u64 = 128 << 20;

/// The merge threads of one store. The default has none, and then the writer does every merge.
#[derive(Default)]
pub struct MergeThreads {
    queues: Arc<Queues>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Default)]
struct Queues {
    /// None while there are no threads.
    waiting: Mutex<Option<[VecDeque<Arc<LsmTree>>; TIERS.len()]>>,
    changed: Condvar,
}

impl MergeThreads {
    pub fn threads() -> io::Result<Self> {
        let pool = Self::default();
        *pool.queues.waiting.lock() = Some(Default::default());
        for (tier, (name, _)) in TIERS.into_iter().enumerate() {
            let queues = pool.queues.clone();
            pool.threads.lock().push(std::thread::Builder::new().name(name.into()).spawn(move || queues.serve(tier))?);
        }
        Ok(pool)
    }

    /// Queues the merges that are due in `tree`. The caller does one itself if there are no threads, or they are
    /// behind.
    pub fn schedule_merges(&self, tree: &Arc<LsmTree>) {
        let own = match self.queues.offer(tree) {
            true if tree.sstable_count() < TOO_MANY_SSTABLES => return,
            true => 0..MAX_OWN_MERGE_BYTES,
            false => 0..u64::MAX,
        };
        tree.plan_merge(own).into_iter().for_each(|merge| merge.run());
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

impl Drop for MergeThreads {
    fn drop(&mut self) {
        self.join();
    }
}

impl Queues {
    /// Queues `tree` for each thread that has a merge due in it. Returns false if there are no threads.
    fn offer(&self, tree: &Arc<LsmTree>) -> bool {
        let is_due = TIERS.map(|(_, sizes)| tree.has_merge_due(sizes));
        let mut waiting = self.waiting.lock();
        for (queue, is_due) in waiting.iter_mut().flatten().zip(is_due) {
            if is_due && !queue.iter().any(|other| Arc::ptr_eq(other, tree)) {
                queue.push_back(tree.clone());
                self.changed.notify_all();
            }
        }
        waiting.is_some()
    }

    fn serve(&self, tier: usize) {
        while let Some(tree) = self.next(tier) {
            tree.plan_merge(TIERS[tier].1.clone()).into_iter().for_each(|merge| merge.run());
            self.offer(&tree);
        }
    }

    fn next(&self, tier: usize) -> Option<Arc<LsmTree>> {
        let mut waiting = self.waiting.lock();
        self.changed.wait_while(&mut waiting, |waiting| waiting.as_ref().is_some_and(|queues| queues[tier].is_empty()));
        waiting.as_mut()?[tier].pop_front()
    }
}
