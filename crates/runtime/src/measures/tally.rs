//! The counts of one topology on this instance. Unlike a task's own counts, they do not end when the task does.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::TaskStatus;

/// What the tasks of one topology add to, from any worker.
#[derive(Default)]
pub struct Tally {
    counts: Mutex<Counts>,
    busy_nanos: AtomicU64,
}

/// The counters of [`TaskStatus`], with those of its steps summed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub records_in: u64,
    pub records_out: u64,
    pub skipped: u64,
    pub dead_letters: u64,
    pub tombstones: u64,
    pub ahead: u64,
    pub late: u64,
    pub misses: u64,
    pub restored: u64,
}

impl Tally {
    pub fn add_busy(&self, time: Duration) {
        self.busy_nanos.fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
    }

    pub fn busy(&self) -> Duration {
        Duration::from_nanos(self.busy_nanos.load(Ordering::Relaxed))
    }

    pub fn add(&self, more: &Counts) {
        let mut counts = self.counts.lock();
        *counts = counts.zip(more, u64::saturating_add);
    }

    pub fn counts(&self) -> Counts {
        *self.counts.lock()
    }

    /// Adds what `task` has counted beyond `counted`, and raises that. A task's counts fall when it discards an epoch, and
    /// the work that it then does again must not count twice.
    pub fn catch_up(&self, task: &TaskStatus, counted: &mut Counts) {
        let highest = Counts::of(task).zip(counted, u64::max);
        if highest != *counted {
            self.add(&highest.zip(counted, u64::saturating_sub));
            *counted = highest;
        }
    }
}

impl Counts {
    fn of(task: &TaskStatus) -> Self {
        Self {
            records_in: task.records_in,
            records_out: task.records_out,
            skipped: task.skipped,
            dead_letters: task.dead_lettered,
            tombstones: task.tombstones,
            ahead: task.ahead,
            late: task.steps.values().map(|step| step.late).sum(),
            misses: task.steps.values().map(|step| step.misses).sum(),
            restored: task.restored,
        }
    }

    fn zip(&self, other: &Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            records_in: combine(self.records_in, other.records_in),
            records_out: combine(self.records_out, other.records_out),
            skipped: combine(self.skipped, other.skipped),
            dead_letters: combine(self.dead_letters, other.dead_letters),
            tombstones: combine(self.tombstones, other.tombstones),
            ahead: combine(self.ahead, other.ahead),
            late: combine(self.late, other.late),
            misses: combine(self.misses, other.misses),
            restored: combine(self.restored, other.restored),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_is_done_again_counts_once() {
        let (tally, mut counted) = (Tally::default(), Counts::default());
        for records_in in [5, 9, 5, 8, 12] {
            tally.catch_up(&TaskStatus { records_in, ..TaskStatus::default() }, &mut counted);
        }
        assert_eq!(tally.counts().records_in, 12);
    }
}
