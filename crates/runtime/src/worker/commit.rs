//! Commits one epoch at a time, on the I/O runtime, while the worker goes on with the next.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use crate::backoff::Backoff;
use crate::board::Tenure;
use crate::{Board, Node};
use anabranch_coordination::TaskKey;
use anabranch_engine::task::Sealed;
use anabranch_log::{Fence, LogError, Recovery, Result, Writer};
use anabranch_types::{Name, Offset, Partition};

const COMMITTING: &str = "commit";

/// One task's share of an epoch.
pub struct Part {
    pub task: TaskKey,
    pub topology: Name,
    pub sealed: Sealed,
}

/// How an epoch ended. A part that is in neither list was lost with the worker's tenure.
#[derive(Default)]
pub struct Ended {
    pub tenure: Tenure,
    pub committed: Vec<Part>,
    pub ends: Vec<(Partition, Offset)>,
    pub refused: Vec<(TaskKey, LogError)>,
    /// How many bytes the last attempt wrote, and how long it took.
    pub pace: Option<(usize, Duration)>,
}

pub struct Committer {
    /// Here between epochs, and in the flight during one.
    idle: Option<Transactions>,
    flight: JoinSet<(Transactions, Ended)>,
}

struct Transactions {
    node: Arc<Node>,
    worker: u16,
    writer: Option<Box<dyn Writer>>,
    /// Of the last epoch, if there was one.
    tenure: Option<Tenure>,
}

impl Committer {
    /// Opens the writer at once, which ends whatever this worker left open when it last ran.
    pub fn start(node: Arc<Node>, worker: u16) -> Self {
        let (mut transactions, mut flight) =
            (Transactions { node, worker, writer: None, tenure: None }, JoinSet::new());
        flight.spawn(async move {
            // The first commit tries again, and reports.
            let _ = transactions.writer().await;
            (transactions, Ended::default())
        });
        Self { idle: None, flight }
    }

    pub fn is_idle(&self) -> bool {
        self.idle.is_some()
    }

    /// Only when idle.
    pub fn commit(&mut self, tenure: Tenure, parts: Vec<Part>) {
        let mut transactions = self.idle.take().expect("epochs are sealed only while none is in flight");
        self.flight.spawn(async move {
            let ended = transactions.commit(tenure, parts).await;
            (transactions, ended)
        });
    }

    /// Cancel-safe.
    pub async fn ended(&mut self) -> Ended {
        match self.flight.join_next().await {
            Some(Ok((transactions, ended))) => {
                self.idle = Some(transactions);
                ended
            }
            Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            _ => std::future::pending().await,
        }
    }
}

impl Transactions {
    async fn commit(&mut self, tenure: Tenure, mut parts: Vec<Part>) -> Ended {
        // While the worker was out of the group, or had yet to join, the leader may have ended its writer.
        if self.tenure.replace(tenure) != Some(tenure) {
            self.writer = None;
        }
        let mut ended = Ended { tenure, ..Ended::default() };
        let (mut backoff, mut refused_at) = (Backoff::default(), None);
        let journal = self.node.journal.clone();
        let mut effort = journal.effort(COMMITTING);
        while !parts.is_empty() && self.await_membership(tenure, refused_at).await {
            let began = tokio::time::Instant::now();
            let outcome = self.attempt(tenure, &parts).await;
            let bytes = parts.iter().flat_map(|part| &part.sealed.writes).map(|(_, batch)| batch.len_bytes()).sum();
            ended.pace = Some((bytes, began.elapsed()));
            let (error, fenced_at) = match outcome {
                Ok(ends) => {
                    effort.succeed();
                    self.node.commit_times.lock().note(began.elapsed());
                    if let Some(writer) = &mut self.writer {
                        writer.await_readiness().await;
                    }
                    return Ended { committed: parts, ends, ..ended };
                }
                Err(failed) => failed,
            };
            let is_to_blame =
                |part: &Part| part.sealed.writes.iter().any(|(to, _)| Some(&to.topic) == error.topic.as_ref());
            match error.recovery {
                // Every task here was reported as held in the round that is ending, so none has another owner.
                Recovery::Rejoin => refused_at = fenced_at,
                Recovery::Fenced | Recovery::Replaced | Recovery::Unknown => {
                    // A new writer settles the last transaction, and the tasks then read back what became of it.
                    self.writer = None;
                    let _ = self.writer().await;
                    self.node.board.update(|board| board.lose(self.worker, tenure, error));
                    break;
                }
                _ if parts.iter().any(is_to_blame) => {
                    ended
                        .refused
                        .extend(parts.extract_if(.., |part| is_to_blame(part)).map(|part| (part.task, error.clone())));
                }
                Recovery::Retry => {
                    effort.fail(error);
                    backoff.wait().await;
                }
                Recovery::Refused | Recovery::MissingTopic | Recovery::OutOfRange => {
                    ended.refused.extend(parts.drain(..).map(|part| (part.task, error.clone())));
                }
            }
        }
        ended
    }

    /// Waits until the group has replied again since a fence was refused. Returns false if the tenure has ended.
    async fn await_membership(&mut self, tenure: Tenure, refused_at: Option<u64>) -> bool {
        let worker = self.worker;
        let decide = |board: &Board| match board.membership(worker, tenure) {
            Some(_) => (Some(board.group_replies(worker)) != refused_at).then_some(true),
            None => Some(false),
        };
        self.node.board.until(decide).await
    }

    /// An error comes with [`Board::group_replies`] as of the fence, if it got that far.
    async fn attempt(
        &mut self,
        tenure: Tenure,
        parts: &[Part],
    ) -> std::result::Result<Vec<(Partition, Offset)>, (LogError, Option<u64>)> {
        let (node, worker) = (self.node.clone(), self.worker);
        let early = |error| (error, None);
        let progress = parts.iter().flat_map(|part| {
            part.sealed.progress.iter().map(|(input, progress)| (&part.topology, input, Some(progress)))
        });
        let mut batches = node.progress.batches(progress, node.clock.now()).map_err(early)?;
        batches.extend(parts.iter().flat_map(|part| &part.sealed.writes).cloned());
        let writer = self.writer().await.map_err(early)?;
        writer.append(&batches).await.map_err(early)?;

        // Taken as late as possible, since any rebalance meanwhile would have it refused.
        let (membership, replies) = {
            let board = node.board.lock();
            (board.membership(worker, tenure).cloned(), board.group_replies(worker))
        };
        let Some(membership) = membership else {
            return Err(early(LogError::new(Recovery::Fenced, "the worker has lost its tasks")));
        };
        let fence = Fence { membership, anchor: node.progress.anchor().clone() };
        writer.commit(Some(&fence)).await.map_err(|error| (error, Some(replies)))
    }

    async fn writer(&mut self) -> Result<&mut Box<dyn Writer>> {
        let config = &self.node.config;
        let writer = match self.writer.take() {
            Some(writer) => writer,
            None => self.node.log.writer(&config.writer_id(config.seat(self.worker)), config.session_timeout).await?,
        };
        Ok(self.writer.insert(writer))
    }
}
