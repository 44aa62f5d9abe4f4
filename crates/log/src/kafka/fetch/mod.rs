//! Reads of committed records. Any number of them share four requests to each broker.
//!
//! A broker's task only moves bytes. Checksums, decompression and the removal of aborted batches are the caller's work,
//! so a large chunk delays no other reader.

mod broker;
mod lanes;
mod trail;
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
use super::patience::Patience;
use super::route::Leader;
use crate::{Fetch, LogError, Recovery, Result};
use anabranch_types::batch::Chunk;
use lanes::{Answer, Caller, Slot, Spot};
use trail::{Step, Trails};

const CHECK_LEADER_EVERY: Duration = Duration::from_secs(60);

pub struct Fetcher {
    cluster: Arc<Cluster>,
    brokers: Mutex<Brokers>,
    trails: Trails,
}

#[derive(Default)]
struct Brokers {
    queues: HashMap<Address, mpsc::UnboundedSender<Slot>>,
    tasks: JoinSet<()>,
}

impl Fetcher {
    pub fn new(cluster: &Arc<Cluster>) -> Self {
        Self { cluster: cluster.clone(), brokers: Mutex::default(), trails: Trails::default() }
    }

    pub async fn fetch(&self, request: Fetch) -> Result<Chunk> {
        self.fetch_within(request, self.cluster.settings.api_timeout).await
    }

    /// Retries for as long as `budget` lasts.
    pub async fn fetch_within(&self, request: Fetch, budget: Duration) -> Result<Chunk> {
        let Fetch { partition, from, .. } = &request;
        let last = self.trails.leading_to(partition, *from);
        let mut patience = Patience::new(budget);
        loop {
            let leader = patience.keep_trying(|| self.cluster.leader(partition)).await?;
            let Answer { data, was_waiting } = self.ask(&request, &leader, last).await;
            match data.and_then(|data| self.read(&request, &leader, data)) {
                Ok(chunk) => return Ok(chunk),
                Err(error) => {
                    // Time spent waiting for records was not spent failing.
                    if was_waiting {
                        patience = Patience::new(budget);
                    }
                    if error.recovery == Recovery::Retry {
                        self.cluster.doubt(&partition.topic, &leader);
                    }
                    patience.pause(error.in_topic(&partition.topic)).await?;
                }
            }
        }
    }

    async fn ask(&self, request: &Fetch, leader: &Leader, last: Option<Step>) -> Answer {
        let last = last.filter(|last| last.topic_id == leader.route.id);
        let spot = Spot {
            topic_id: leader.route.id,
            index: request.partition.index,
            from: request.from,
            leader_epoch: leader.epoch,
            // Only another leader can have lost what was read.
            last_epoch: last.filter(|last| last.leader_epoch != leader.epoch).map(|last| last.batch_epoch),
        };
        let max_bytes = request.max_bytes / last.map_or(1, |last| last.expansion);
        let (reply, mut replied) = oneshot::channel();
        let slot = Slot::new(request.partition.topic.clone(), spot, max_bytes, Caller { wait: request.wait, reply });
        self.submit(&leader.address, slot);
        let closed = |_| Answer { data: Err(retry("the Kafka client is shutting down")), was_waiting: false };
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
                return Answer {
                    data: Err(retry(format!("{} has a new leader", request.partition))),
                    was_waiting: true,
                };
            }
        }
    }

    fn submit(&self, address: &Address, slot: Slot) {
        let Brokers { queues, tasks } = &mut *self.brokers.lock();
        let queue = queues.entry(address.clone()).or_insert_with(|| {
            let (queue, slots) = mpsc::unbounded_channel();
            let dialer = &self.cluster.dialer;
            tasks.spawn_on(broker::serve(dialer.clone(), address.clone(), slots), &dialer.runtime);
            queue
        });
        let _ = queue.send(slot);
    }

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
            let step = Step {
                topic_id: chunk.topic_id,
                next: chunk.next,
                batch_epoch: unpacked.last_epoch,
                leader_epoch: leader.epoch,
                expansion: unpacked.expansion,
            };
            self.trails.extend(partition, *from, step);
        } else if had_bytes {
            return Err(retry(format!("{subject}: the broker sent no whole batch")));
        }
        Ok(chunk)
    }
}
