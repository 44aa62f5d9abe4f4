//! What a task handle may use of its worker, for the length of one call.

use std::sync::Arc;

use super::budget::CommitLimits;
use super::fetch_limiter::FetchLimiter;
use super::jobs::{Job, JobResult, Jobs};
use crate::{EventKind, RuntimeContext};
use anabranch_coordination::TaskKey;
use anabranch_engine::state::Store;
use anabranch_types::batch::Chunk;
use anabranch_types::{Millis, TaskId};

/// Borrowed from the worker for one call on one task.
pub struct WorkerContext<'a> {
    pub runtime: &'a Arc<RuntimeContext>,
    /// The worker's own handle to the store, which the watchdog revokes if the worker gets stuck.
    pub store: &'a Store,
    pub jobs: &'a mut Jobs,
    pub limiter: &'a FetchLimiter,
    pub task: TaskKey,
    pub now: Millis,
    pub fetch_bytes: usize,
    pub cache_bytes: usize,
    pub limits: CommitLimits,
}

impl WorkerContext<'_> {
    pub fn start(&mut self, job: impl Future<Output = JobResult> + Send + 'static) -> Job {
        self.jobs.start(self.task, job)
    }

    /// Whether a fetch ended because of its size, so that more is sure to follow. An open transaction also keeps a
    /// reader short of the end, but then nothing follows until it commits.
    pub fn is_cut_short(&self, chunk: &Chunk) -> bool {
        chunk.next < chunk.end && chunk.size_bytes() >= self.fetch_bytes / 4
    }

    pub fn emit_corrupted(&self, id: &TaskId, cause: &str) {
        let message = format!("task {id} is corrupted, and is rebuilt from its changelog: {cause}");
        self.runtime.event_log.emit(EventKind::Corrupted, Some(&id.topology), message);
    }
}
