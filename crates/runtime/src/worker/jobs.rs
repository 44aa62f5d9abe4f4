//! The requests that a worker has under way for its tasks.

use std::collections::BTreeMap;

use futures_util::future::{AbortHandle, Abortable, BoxFuture};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::task::JoinSet;

use super::intake::Turn;
use super::opening::Bearings;
use super::vigil::Sighting;
use crate::registry::RegistryError;
use anabranch_coordination::TaskKey;
use anabranch_engine::format::Answer;
use anabranch_engine::task::Snapshot;
use anabranch_log::Result;
use anabranch_types::batch::Chunk;
use anabranch_types::{Topic, TopicInfo};

pub type Topics = BTreeMap<Topic, TopicInfo>;

/// The result of a job.
pub enum Done {
    Described(Result<Topics>),
    /// A topic that a record picked, or None if it does not exist.
    Probed(Topic, Result<Option<TopicInfo>>),
    Located(Result<Bearings>),
    /// From the changelog at this position in the task's list.
    Followed(usize, Result<Chunk>, Turn),
    /// From the input at this position.
    Fetched(usize, Result<Chunk>, Turn),
    Sighted(Vec<Sighting>),
    /// Of the partitions that the task merges, if the log gave it.
    Observed(Option<Snapshot>),
    /// By the Schema Registry.
    Answered(std::result::Result<Answer, RegistryError>),
}

/// Polled on the worker's own thread, so that a fetched chunk reaches its task without another hop.
#[derive(Default)]
pub struct Jobs(FuturesUnordered<Abortable<BoxFuture<'static, (TaskKey, Done)>>>);

/// Dropping it cancels the job, whose result is then never seen.
pub struct Job(AbortHandle);

impl Jobs {
    pub fn start(&mut self, task: TaskKey, job: impl Future<Output = Done> + Send + 'static) -> Job {
        let (handle, registration) = AbortHandle::new_pair();
        self.0.push(Abortable::new(Box::pin(async move { (task, job.await) }), registration));
        Job(handle)
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> (TaskKey, Done) {
        loop {
            match self.0.next().await {
                Some(Ok(done)) => return done,
                Some(Err(_)) => {}
                None => std::future::pending().await,
            }
        }
    }
}

/// Runs `work` on the I/O runtime, for as long as this is kept. What takes a lock that workers share must run there, or
/// one that gets stuck would stop the others.
pub async fn apart<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    match JoinSet::from_iter([work]).join_next().await {
        Some(Ok(done)) => done,
        Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        _ => std::future::pending().await,
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.0.abort();
    }
}
