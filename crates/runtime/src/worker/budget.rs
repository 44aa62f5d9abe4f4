//! How a worker shares its part of the memory budget among its tasks.
//!
//! Five eighths are for state, a quarter for the two epochs and an eighth for input.

use std::time::Duration;

use super::fetch_limiter::PERMIT_BYTES;
use crate::RuntimeConfig;

/// An epoch with more output than this is no cheaper per record.
const MAX_TASK_EPOCH_BYTES: usize = 4 << 20;
/// A slow commit with less than this is slow for another reason than its size.
const MIN_PACED_EPOCH_BYTES: usize = 128 << 10;

/// How much one task may accumulate before it must commit.
#[derive(Clone, Copy)]
pub struct CommitLimits {
    /// The output of an epoch, and the input that is kept for it.
    pub epoch_bytes: usize,
    /// The state that an epoch changes, as it is cached.
    pub changed_bytes: usize,
    /// What sealing that state writes.
    pub due_bytes: usize,
    /// One write of state to the disk.
    pub write_bytes: usize,
    /// The records of one slice.
    pub slice_size: usize,
    /// Whether an epoch may end early, to share the commit of another task.
    pub joins_commits: bool,
}

impl CommitLimits {
    /// The limits while a latency-sensitive topology shares the instance, since it may have to wait for each of these
    /// amounts.
    pub const LOW_LATENCY: Self = Self {
        epoch_bytes: 256 << 10,
        changed_bytes: 1 << 20,
        due_bytes: 256 << 10,
        write_bytes: 1 << 20,
        slice_size: 256,
        joins_commits: false,
    };
}

/// One worker's memory limits, in bytes.
#[derive(Clone, Copy)]
pub struct MemoryBudget {
    /// For each fetch.
    pub fetch_bytes: usize,
    /// For all chunks that are fetched and not yet read.
    pub input_bytes: usize,
    /// For the open epochs of all the worker's tasks. As much again may be in flight.
    pub epoch_bytes: usize,
    /// The value of `epoch_bytes` while commits are fast.
    max_epoch_bytes: usize,
    /// The cache limit of each state. States that need less leave a higher limit for the others.
    pub cache_bytes: usize,
    state_bytes: usize,
    /// What all state took when `cache_bytes` was set.
    shared_at_bytes: usize,
}

impl MemoryBudget {
    pub fn of(config: &RuntimeConfig) -> Self {
        Self::with(config.memory_bytes / usize::from(config.workers))
    }

    fn with(bytes: usize) -> Self {
        let eighth = bytes / 8;
        Self {
            fetch_bytes: eighth.min(PERMIT_BYTES),
            input_bytes: eighth,
            epoch_bytes: eighth,
            max_epoch_bytes: eighth,
            cache_bytes: 5 * eighth,
            state_bytes: 5 * eighth,
            shared_at_bytes: 0,
        }
    }

    pub fn limits(&self, has_sensitive_neighbour: bool) -> CommitLimits {
        let epoch_bytes = self.epoch_bytes.min(MAX_TASK_EPOCH_BYTES);
        match has_sensitive_neighbour {
            true => CommitLimits {
                epoch_bytes: epoch_bytes.min(CommitLimits::LOW_LATENCY.epoch_bytes),
                ..CommitLimits::LOW_LATENCY
            },
            false => CommitLimits {
                epoch_bytes,
                changed_bytes: usize::MAX,
                due_bytes: self.epoch_bytes,
                write_bytes: usize::MAX,
                slice_size: usize::MAX,
                joins_commits: true,
            },
        }
    }

    /// Adapts the epoch size so that a commit takes at most a quarter of the transaction `timeout`. Under a quota or on
    /// a slow link, a full epoch could otherwise time out on every attempt.
    pub fn note_commit(&mut self, bytes: usize, took: Duration, timeout: Duration) {
        let aim = timeout / 4;
        if took <= aim / 2 {
            self.epoch_bytes = self.epoch_bytes.saturating_mul(2).min(self.max_epoch_bytes);
        } else if took > aim && bytes > MIN_PACED_EPOCH_BYTES {
            let fitting = (bytes as f64 * aim.div_duration_f64(took)) as usize;
            self.epoch_bytes = fitting.max(MIN_PACED_EPOCH_BYTES).min(self.epoch_bytes);
        }
    }

    /// Whether to recompute `cache_bytes`: all state together, at `used_bytes`, has outgrown its share or shrunk well
    /// below it.
    pub fn needs_sharing(&self, used_bytes: usize) -> bool {
        let has_outgrown = used_bytes > self.state_bytes.max(self.shared_at_bytes) + self.state_bytes / 16;
        has_outgrown || (self.cache_bytes < self.state_bytes && used_bytes < self.state_bytes / 4 * 3)
    }

    /// Sets `cache_bytes` by max-min fairness: small states keep what they use, and the large ones split the rest
    /// evenly. `used` has each state's size.
    pub fn share(&mut self, mut used: Vec<usize>) {
        used.sort_unstable();
        let (mut left, count) = (self.state_bytes, used.len());
        let level = used.into_iter().enumerate().find_map(|(at, bytes)| {
            let even = left / (count - at);
            left = left.saturating_sub(bytes);
            (bytes > even).then_some(even)
        });
        self.cache_bytes = level.unwrap_or(self.state_bytes);
    }

    /// Notes what the states still take after evicting what they can, so that memory which cannot be freed does not
    /// cause sharing again and again.
    pub fn shared(&mut self, used_bytes: usize) {
        self.shared_at_bytes = used_bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn epochs_shrink_to_what_a_slow_log_takes_and_grow_back() {
        let mut budget = MemoryBudget::with(256 << 20);
        let mut commit = |bytes, seconds| {
            budget.note_commit(bytes, Duration::from_secs(seconds), Duration::from_secs(8));
            budget.epoch_bytes >> 20
        };
        assert_eq!([commit(32 << 20, 2), commit(1000, 60), commit(32 << 20, 16), commit(4 << 20, 2)], [32, 32, 4, 4]);
        assert_eq!([(); 4].map(|()| commit(1000, 0)), [8, 16, 32, 32]);
    }

    #[test]
    fn busy_states_share_what_idle_ones_leave() {
        let mut budget = MemoryBudget::with(1600);
        assert!(!budget.needs_sharing(1000) && budget.needs_sharing(1100));
        budget.share([vec![1; 100], vec![700, 100, 600]].concat());
        budget.shared(1000);
        assert_eq!(budget.cache_bytes, 400);

        assert!(!budget.needs_sharing(800) && budget.needs_sharing(600));
        budget.share(vec![200, 400]);
        assert_eq!(budget.cache_bytes, 1000);
    }
}
