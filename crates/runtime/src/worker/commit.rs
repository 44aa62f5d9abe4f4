//! Commits one epoch at a time, on the I/O runtime, while the worker processes the next.
//!
//! An epoch's output, changelog records and progress go in one transaction, which the [`Sink`] refuses unless the
//! worker is a member of the group's current generation. `TransactionRunner::commit` has the one match that decides
//! what follows each kind of error.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use crate::backoff::Backoff;
use crate::instance_state::OwnershipEpoch;
use crate::{InstanceState, RuntimeContext};
use anabranch_connectors::{Sink, TaskEpoch, TopicSink, TopicSinkConfig};
use anabranch_coordination::TaskKey;
use anabranch_engine::task::SealedEpoch;
use anabranch_log::{LogError, Recovery, Result};
use anabranch_types::{Name, Offset, Partition};

const COMMITTING: &str = "commit";

/// One task's share of an epoch.
pub struct SealedTask {
    pub task: TaskKey,
    pub progress_name: Name,
    pub sealed: SealedEpoch,
}

impl SealedTask {
    fn as_epoch(&self) -> TaskEpoch<'_> {
        TaskEpoch { topology: &self.progress_name, writes: &self.sealed.writes, progress: &self.sealed.progress }
    }
}

/// How a commit ended. A task that is neither `committed` nor `refused` was lost when the worker's ownership epoch
/// ended.
#[derive(Default)]
pub struct CommitOutcome {
    pub ownership_epoch: OwnershipEpoch,
    pub committed: Vec<SealedTask>,
    pub ends: Vec<(Partition, Offset)>,
    pub refused: Vec<(TaskKey, LogError)>,
    /// How many bytes the last attempt wrote, and how long it took.
    pub pace: Option<(usize, Duration)>,
}

/// The worker's side of committing. It has at most one commit in flight.
pub struct Committer {
    /// The runner is here between commits, and in `in_flight` during one.
    idle: Option<TransactionRunner>,
    in_flight: JoinSet<(TransactionRunner, CommitOutcome)>,
}

/// Owns the worker's sink, and retries a commit until it has an outcome.
struct TransactionRunner {
    runtime: Arc<RuntimeContext>,
    worker: u16,
    sink: Box<dyn Sink>,
    /// False if the sink must be opened, or opened again, before the next write.
    is_open: bool,
    /// The ownership epoch of the last commit, if there was one.
    ownership_epoch: Option<OwnershipEpoch>,
}

impl Committer {
    /// Opens the sink at once, which ends whatever this worker left open when it last ran.
    pub fn start(runtime: Arc<RuntimeContext>, worker: u16) -> Self {
        let sink = Box::new(topic_sink(runtime.clone(), worker));
        let mut runner = TransactionRunner { runtime, worker, sink, is_open: false, ownership_epoch: None };
        let mut in_flight = JoinSet::new();
        in_flight.spawn(async move {
            // If this fails, the first commit tries again and reports the error.
            let _ = runner.open_sink().await;
            (runner, CommitOutcome::default())
        });
        Self { idle: None, in_flight }
    }

    pub fn is_idle(&self) -> bool {
        self.idle.is_some()
    }

    /// Starts a commit. The committer must be idle.
    pub fn commit(&mut self, ownership_epoch: OwnershipEpoch, parts: Vec<SealedTask>) {
        let mut runner = self.idle.take().expect("epochs are sealed only while none is in flight");
        self.in_flight.spawn(async move {
            let ended = runner.commit(ownership_epoch, parts).await;
            (runner, ended)
        });
    }

    /// Waits for the commit in flight to end, and for ever if there is none. Cancel-safe.
    pub async fn ended(&mut self) -> CommitOutcome {
        match self.in_flight.join_next().await {
            Some(Ok((runner, ended))) => {
                self.idle = Some(runner);
                ended
            }
            Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            _ => std::future::pending().await,
        }
    }
}

impl TransactionRunner {
    async fn commit(&mut self, ownership_epoch: OwnershipEpoch, mut parts: Vec<SealedTask>) -> CommitOutcome {
        // While the worker was out of the group, or had yet to join, the leader may have fenced its sink.
        if self.ownership_epoch.replace(ownership_epoch) != Some(ownership_epoch) {
            self.is_open = false;
        }
        let mut ended = CommitOutcome { ownership_epoch, ..CommitOutcome::default() };
        let (mut backoff, mut refused_at) = (Backoff::default(), None);
        let event_log = self.runtime.event_log.clone();
        let mut retries = event_log.track_retries(COMMITTING);
        while !parts.is_empty() && self.await_membership(ownership_epoch, refused_at).await {
            let began = tokio::time::Instant::now();
            let outcome = self.attempt(ownership_epoch, &parts).await;
            let bytes = parts.iter().flat_map(|part| &part.sealed.writes).map(|(_, batch)| batch.len_bytes()).sum();
            ended.pace = Some((bytes, began.elapsed()));
            let (error, fenced_at) = match outcome {
                Ok(ends) => {
                    retries.succeed();
                    self.runtime.commit_times.lock().note(began.elapsed());
                    self.sink.await_readiness().await;
                    return CommitOutcome { committed: parts, ends, ..ended };
                }
                Err(failed) => failed,
            };
            let is_to_blame =
                |part: &SealedTask| part.sealed.writes.iter().any(|(to, _)| Some(&to.topic) == error.topic.as_ref());
            match error.recovery {
                // F1: a rebalance is under way. The member reported all these tasks as held, so none has another owner,
                // and the same epoch can be sent again once the group has replied.
                Recovery::Rejoin => refused_at = fenced_at,
                Recovery::Fenced | Recovery::Replaced | Recovery::Unknown => {
                    // F1, F5: the tasks may have another owner, or the commit may have happened, so sending it again is
                    // not safe. Opening the sink settles the transaction, and the reopened tasks read back its outcome.
                    let _ = self.open_sink().await;
                    self.runtime.instance.update(|instance| instance.lose_tasks(self.worker, ownership_epoch, error));
                    break;
                }
                // F4: the error names a topic. Only the tasks that wrote to it fail, and the others are sent again.
                _ if parts.iter().any(is_to_blame) => {
                    ended
                        .refused
                        .extend(parts.extract_if(.., |part| is_to_blame(part)).map(|part| (part.task, error.clone())));
                }
                Recovery::Retry => {
                    retries.fail(error);
                    backoff.wait().await;
                }
                Recovery::Refused | Recovery::MissingTopic | Recovery::OutOfRange => {
                    ended.refused.extend(parts.drain(..).map(|part| (part.task, error.clone())));
                }
            }
        }
        ended
    }

    /// After a refused fence, waits for the next join or sync, since the same membership would be refused again.
    /// Returns false if the ownership epoch has ended.
    async fn await_membership(&mut self, ownership_epoch: OwnershipEpoch, refused_at: Option<u64>) -> bool {
        let worker = self.worker;
        let decide = |instance: &InstanceState| match instance.membership(worker, ownership_epoch) {
            Some(_) => (Some(instance.group_replies(worker)) != refused_at).then_some(true),
            None => Some(false),
        };
        self.runtime.instance.until(decide).await
    }

    /// F5: runs one transaction. If it fails at the commit itself, the error comes with the value that
    /// [`InstanceState::group_replies`] had when the membership was read.
    async fn attempt(
        &mut self,
        ownership_epoch: OwnershipEpoch,
        parts: &[SealedTask],
    ) -> std::result::Result<Vec<(Partition, Offset)>, (LogError, Option<u64>)> {
        let early = |error| (error, None);
        if !self.is_open {
            self.open_sink().await.map_err(early)?;
        }
        let epochs: Vec<_> = parts.iter().map(SealedTask::as_epoch).collect();
        self.sink.write(&epochs).await.map_err(early)?;

        // Read the membership as late as possible, since a rebalance after this point makes the sink refuse it.
        let (membership, replies) = {
            let instance = self.runtime.instance.lock();
            (instance.membership(self.worker, ownership_epoch).cloned(), instance.group_replies(self.worker))
        };
        let Some(membership) = membership else {
            return Err(early(LogError::new(Recovery::Fenced, "the worker has lost its tasks")));
        };
        self.sink.commit(membership).await.map_err(|error| (error, Some(replies)))
    }

    async fn open_sink(&mut self) -> Result<()> {
        let opened = self.sink.open().await;
        self.is_open = opened.is_ok();
        opened
    }
}

/// The sink that commits a worker's output to topics, and its progress to the progress topic.
fn topic_sink(runtime: Arc<RuntimeContext>, worker: u16) -> TopicSink {
    let log = runtime.log.clone();
    let config = TopicSinkConfig {
        transactional_id: runtime.config.writer_id(runtime.config.worker_id(worker)),
        transaction_timeout: runtime.config.session_timeout,
        anchor: runtime.progress.anchor().clone(),
        encode_progress: Box::new(move |epochs| {
            let records = epochs.iter().flat_map(|epoch| {
                epoch.progress.iter().map(|(input, progress)| (epoch.topology, input, Some(progress)))
            });
            runtime.progress.batches(records, runtime.upgrade.level(), runtime.clock.now())
        }),
    };
    TopicSink::new(log, config)
}
