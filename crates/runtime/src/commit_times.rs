//! How long commits take.

use std::time::Duration;

pub const COMMIT_BUCKETS_SECONDS: [f64; 12] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];

/// A histogram of commit durations, for the metrics.
#[derive(Clone, Default)]
pub struct CommitTimes {
    /// For each bucket, the commits that fit it and no smaller one. The last count is of those that fit none.
    pub counts: [u64; COMMIT_BUCKETS_SECONDS.len() + 1],
    pub total: Duration,
}

impl CommitTimes {
    pub fn note(&mut self, took: Duration) {
        self.counts[COMMIT_BUCKETS_SECONDS.partition_point(|bound| *bound < took.as_secs_f64())] += 1;
        self.total += took;
    }
}
