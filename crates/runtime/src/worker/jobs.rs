//! The asynchronous requests that a worker has in flight for its tasks. Tasks do no I/O themselves, apart from their
//! store.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::{AbortHandle, Abortable, BoxFuture};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::task::JoinSet;

use super::changelog_poller::EndOffsetSample;
use super::fetch_limiter::FetchPermit;
use super::opening::StartOffsets;
use super::requests::RequestError;
use crate::progress::ProgressMap;
use anabranch_coordination::TaskKey;
use anabranch_engine::task::{LogSnapshot, Reply};
use anabranch_log::Result;
use anabranch_types::batch::Chunk;
use anabranch_types::{Topic, TopicInfo};

pub type Topics = BTreeMap<Topic, TopicInfo>;

/// The result of a job.
pub enum JobResult {
    TopicsDescribed(Result<Topics>),
    StartOffsetsFound(Result<StartOffsets>),
    /// A chunk of the changelog at this position in the task's list.
    ChangelogFetched(usize, Result<Chunk>, FetchPermit),
    /// A chunk of the input at this position in the task's list.
    InputFetched(usize, Result<Chunk>, FetchPermit),
    EndOffsetsSampled(Vec<EndOffsetSample>),
    /// A snapshot of the partitions that the task merges, unless the log could not give one.
    SnapshotTaken(Option<LogSnapshot>),
    /// The committed progress of the version that the task follows.
    ProgressRead(Arc<ProgressMap>),
    /// The outcome of one attempt at the request that the task is blocked on.
    RequestEnded(std::result::Result<Reply, RequestError>),
}

/// A worker's jobs. They are polled on the worker's own thread, so that a fetched chunk reaches its task without a
/// switch of threads.
#[derive(Default)]
pub struct Jobs(FuturesUnordered<Abortable<BoxFuture<'static, (TaskKey, JobResult)>>>);

/// A handle to a job. Dropping it cancels the job, whose result is then never seen.
pub struct Job(AbortHandle);

impl Jobs {
    pub fn start(&mut self, task: TaskKey, job: impl Future<Output = JobResult> + Send + 'static) -> Job {
        let (handle, registration) = AbortHandle::new_pair();
        self.0.push(Abortable::new(Box::pin(async move { (task, job.await) }), registration));
        Job(handle)
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> (TaskKey, JobResult) {
        loop {
            match self.0.next().await {
                Some(Ok(done)) => return done,
                Some(Err(_)) => {}
                None => std::future::pending().await,
            }
        }
    }
}

/// Runs `work` on the I/O runtime, until it ends or this future is dropped. Work that holds a lock which workers share
/// must run there, or a worker that gets stuck with the lock would stop the others.
pub async fn on_io_runtime<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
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
