//! Reads of committed records. Any number of reads share at most four concurrent requests to each broker.
//!
//! The task for a broker only moves bytes. Checksums, decompression and the removal of aborted batches run on the
//! caller's task, so a large chunk delays no other reader.

mod broker;
mod history;
mod scheduler;
mod unpack;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::fetch_response::PartitionData;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::cluster::Cluster;
use super::codes::{check, refused, retry};
use super::net::Address;
use super::retry_budget::RetryBudget;
use super::route::Leader;
use crate::{Fetch, LogError, Recovery, Result};
use anabranch_types::batch::Chunk;
use history::{ReadEnd, ReadHistory};
use scheduler::{Caller, FetchAnswer, FetchPosition, PendingRead};

const CHECK_LEADER_EVERY: Duration = Duration::from_secs(60);

/// Sends each read to the task for its partition's leader, and retries when the leader changes.
pub struct Fetcher {
    cluster: Arc<Cluster>,
    brokers: Mutex<Brokers>,
    history: ReadHistory,
}

#[derive(Default)]
struct Brokers {
    queues: HashMap<Address, mpsc::UnboundedSender<PendingRead>>,
    tasks: JoinSet<()>,
}

impl Fetcher {
    pub fn new(cluster: &Arc<Cluster>) -> Self {
        Self { cluster: cluster.clone(), brokers: Mutex::default(), history: ReadHistory::default() }
    }

    pub async fn fetch(&self, request: Fetch) -> Result<Chunk> {
        self.fetch_within(request, self.cluster.settings.api_timeout).await
    }

    /// Retries for as long as `budget` lasts.
    pub async fn fetch_within(&self, request: Fetch, budget: Duration) -> Result<Chunk> {
        let Fetch { partition, from, .. } = &request;
        let last = self.history.ending_at(partition, *from);
        let mut retry_budget = RetryBudget::new(budget);
        loop {
            let leader = retry_budget.keep_trying(|| self.cluster.leader(partition)).await?;
            let FetchAnswer { data, was_waiting } = self.ask(&request, &leader, last).await;
            match data.and_then(|data| self.read(&request, &leader, data)) {
                Ok(chunk) => return Ok(chunk),
                Err(error) => {
                    // Time spent waiting for records was not spent failing.
                    if was_waiting {
                        retry_budget = RetryBudget::new(budget);
                    }
                    if error.recovery == Recovery::Retry {
                        self.cluster.invalidate_route(&partition.topic, &leader);
                    }
                    retry_budget.pause(error.in_topic(&partition.topic)).await?;
                }
            }
        }
    }

    /// Submits one read to `leader`, and waits for the answer. `last` is where this reader's previous read ended.
    async fn ask(&self, request: &Fetch, leader: &Leader, last: Option<ReadEnd>) -> FetchAnswer {
        let last = last.filter(|last| last.topic_id == leader.route.id);
        let position = FetchPosition {
            topic_id: leader.route.id,
            index: request.partition.index,
            from: request.from,
            leader_epoch: leader.epoch,
            // Only a new leader can have lost records that were already read, so only then is its log checked.
            last_epoch: last.filter(|last| last.leader_epoch != leader.epoch).map(|last| last.batch_epoch),
        };
        // The caller's limit counts uncompressed bytes, and the broker's counts compressed ones.
        let max_bytes = request.max_bytes / last.map_or(1, |last| last.expansion);
        let (reply, mut replied) = oneshot::channel();
        let pending = PendingRead::new(
            request.partition.topic.clone(),
            position,
            max_bytes,
            Caller { wait: request.wait, reply },
        );
        self.submit(&leader.address, pending);
        let closed = |_| FetchAnswer { data: Err(retry("the Kafka client is shutting down")), was_waiting: false };
        loop {
            if let Ok(answer) = tokio::time::timeout(CHECK_LEADER_EVERY, &mut replied).await {
                return answer.unwrap_or_else(closed);
            }
            // A leader that was deposed without hearing of it would go on saying that there is nothing new.
            let looked_up = tokio::select! {
                answer = &mut replied => return answer.unwrap_or_else(closed),
                looked_up = self.cluster.look_up_leader(&request.partition) => looked_up,
            };
            if looked_up.is_ok_and(|now| now.epoch > leader.epoch) {
                return FetchAnswer {
                    data: Err(retry(format!("{} has a new leader", request.partition))),
                    was_waiting: true,
                };
            }
        }
    }

    fn submit(&self, address: &Address, pending: PendingRead) {
        let Brokers { queues, tasks } = &mut *self.brokers.lock();
        let queue = queues.entry(address.clone()).or_insert_with(|| {
            let (queue, reads) = mpsc::unbounded_channel();
            let dialer = &self.cluster.dialer;
            tasks.spawn_on(broker::serve(dialer.clone(), address.clone(), reads), &dialer.runtime);
            queue
        });
        let _ = queue.send(pending);
    }

    /// Turns the broker's answer into a chunk, and remembers where the chunk ends.
    fn read(&self, request: &Fetch, leader: &Leader, data: PartitionData) -> Result<Chunk> {
        let Fetch { partition, from, .. } = request;
        let subject = format_args!("cannot read {partition} at offset {from}");
        check(data.error_code, None, subject)?;
        if let kept @ 0.. = data.diverging_epoch.end_offset {
            let message =
                format!("{subject}: a new leader lost records that were read, from offset {kept} at the latest");
            return Err(LogError::new(Recovery::OutOfRange, message));
        }
        let had_bytes = data.records.as_ref().is_some_and(|records| !records.is_empty());
        let unpacked = unpack::committed(leader.route.id, *from, request.max_bytes, data)
            .map_err(|error| refused(format!("{subject}: {error}")))?;
        let chunk = unpacked.chunk;
        if chunk.next > *from {
            let read_end = ReadEnd {
                topic_id: chunk.topic_id,
                next: chunk.next,
                batch_epoch: unpacked.last_epoch,
                leader_epoch: leader.epoch,
                expansion: unpacked.expansion,
            };
            self.history.extend(partition, *from, read_end);
        } else if had_bytes {
            return Err(retry(format!("{subject}: the broker sent no whole batch")));
        }
        Ok(chunk)
    }
}
