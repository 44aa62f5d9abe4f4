//! How long commits take.

use std::time::Duration;

pub const COMMIT_BUCKETS_SECONDS: [f64; 12] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];

#[derive(Clone, Default)]
pub struct CommitTimes {
    /// Of the commits that first fit each bucket, and then of those that fit none.
    pub counts: [u64; COMMIT_BUCKETS_SECONDS.len() + 1],
    pub total: Duration,
}

impl CommitTimes {
    pub fn note(&mut self, took: Duration) {
        self.counts[COMMIT_BUCKETS_SECONDS.partition_point(|bound| *bound < took.as_secs_f64())] += 1;
        self.total += took;
    }
}
