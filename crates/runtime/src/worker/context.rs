//! What a slot may use of its worker, for the length of one call.

use std::sync::Arc;

use super::budget::Stride;
use super::intake::Intake;
use super::jobs::{Done, Job, Jobs};
use crate::{EventKind, Node};
use anabranch_coordination::TaskKey;
use anabranch_engine::state::Store;
use anabranch_types::batch::Chunk;
use anabranch_types::{Millis, TaskId};

pub struct Context<'a> {
    pub node: &'a Arc<Node>,
    /// Taken back from a worker that is stuck.
    pub store: &'a Store,
    pub jobs: &'a mut Jobs,
    pub intake: &'a Intake,
    pub task: TaskKey,
    pub now: Millis,
    pub fetch_bytes: usize,
    pub cache_bytes: usize,
    pub stride: Stride,
}

impl Context<'_> {
    pub fn start(&mut self, job: impl Future<Output = Done> + Send + 'static) -> Job {
        self.jobs.start(self.task, job)
    }

    /// Whether a fetch ended because of its size, so that more is sure to follow. An open transaction also keeps a
    /// reader short of the end, but then nothing follows until it commits.
    pub fn is_cut_short(&self, chunk: &Chunk) -> bool {
        chunk.next < chunk.end && chunk.size_bytes() >= self.fetch_bytes / 4
    }

    pub fn tell_corrupted(&self, id: &TaskId, cause: &str) {
        let message = format!("task {id} is corrupted, and is rebuilt from its changelog: {cause}");
        self.node.journal.tell(EventKind::Corrupted, Some(&id.topology), message);
    }
}
