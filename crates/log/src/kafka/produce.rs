//! The idempotent producer: writes batches once each and in order, however many replies are lost.
//!
//! A partition has one batch in flight at a time. A batch is retried with the same sequence number, by which the
//! partition's leader recognises a duplicate.

use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use foldhash::{HashMap, HashSet};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::cluster::Cluster;
use super::codes::retry;
use super::leaders::{LeaderRequest, PartitionResponse, PartitionResponses, RequestedPartition};
use super::naming::{by_topic, partition_named};
use super::net::{Connection, Frame, Pool, RequestOptions, millis};
use super::retry_budget::RetryBudget;
use super::transaction::Producer;
use crate::Result;
use anabranch_types::batch::{Batch, HEADER_BYTES, ProducerState};
use anabranch_types::{Offset, Partition};

/// Bounds one round of requests: far below the largest request that a broker takes, and enough to hide a round trip.
const MAX_ROUND_BYTES: usize = 16 << 20;
const ALL_REPLICAS: i16 = -1;
/// A writer that has not been throttled for this long no longer counts as being under a quota.
const THROTTLE_MEMORY: Duration = Duration::from_secs(60);

/// Sends the produce requests of one writer.
pub struct Sender {
    cluster: Arc<Cluster>,
    pool: Pool,
    transactional_id: String,
    /// How long a batch is retried.
    budget: Duration,
    /// Each partition's next sequence number, under this producer's epoch.
    sequences: (Option<Producer>, HashMap<Partition, i32>),
    /// The end of the last pause that a quota imposed.
    throttled_until: Mutex<Option<Instant>>,
}

/// A batch whose header has the producer's id, epoch and sequence number.
struct SequencedBatch<'a> {
    partition: &'a Partition,
    records: usize,
    header: [u8; HEADER_BYTES],
    body: Bytes,
}

impl Sender {
    pub fn new(cluster: &Arc<Cluster>, transactional_id: &str, budget: Duration) -> Self {
        Self {
            cluster: cluster.clone(),
            // A broker reads nothing from a connection that is over its quota, so the commit goes over another.
            pool: Pool::new(&cluster.dialer),
            transactional_id: transactional_id.to_owned(),
            budget,
            sequences: Default::default(),
            throttled_until: Mutex::default(),
        }
    }

    /// Whether a quota holds writes back now, and until after `time`.
    pub fn is_throttled_past(&self, time: Instant) -> bool {
        self.throttled_until.lock().is_some_and(|until| until > time.max(Instant::now()))
    }

    pub fn was_throttled_lately(&self) -> bool {
        self.throttled_until.lock().is_some_and(|until| until.elapsed() < THROTTLE_MEMORY)
    }

    pub async fn await_quota(&self) {
        let until = self.throttled_until.lock().filter(|until| *until > Instant::now());
        if let Some(until) = until {
            sleep_until(until).await;
        }
    }

    /// Writes `batches`, and returns the offset after each; those of one partition are in order. It gives up if a quota
    /// would hold a batch back past `deadline`. After an error, the producer needs a new epoch.
    pub async fn send<'a>(
        &mut self,
        producer: Producer,
        options: RequestOptions,
        mut batches: Vec<&'a (Partition, Batch)>,
        deadline: Option<Instant>,
    ) -> Result<Vec<(&'a Partition, Offset)>> {
        // Sequence numbers start from 0 in each producer epoch.
        if self.sequences.0 != Some(producer) {
            self.sequences.0 = Some(producer);
            self.sequences.1.clear();
        }
        let mut ends = Vec::with_capacity(batches.len());
        while !batches.is_empty() {
            if deadline.is_some_and(|deadline| self.is_throttled_past(deadline)) {
                return Err(retry("a quota would hold the transaction back until it timed out"));
            }
            self.await_quota().await;
            let (round, this) = (self.next_round(producer, &mut batches), &*self);
            let ask = |connection: Connection, asked: Vec<RequestedPartition>| {
                let reply = connection.send_encoded::<ProduceRequest>(options, |frame, _| {
                    self.encode(frame, asked.iter().map(|asked| &round[asked.position]));
                    Ok(())
                });
                async move { reply.await.inspect(|response| this.note_throttling(response)).map(base_offsets) }
            };
            let leader_request = LeaderRequest {
                cluster: &self.cluster,
                pool: &self.pool,
                retry_budget: RetryBudget::new(self.budget),
                action: "write to",
                partitions: round.iter().map(|batch| batch.partition).collect(),
            };
            let bases = leader_request.run(ask).await?;
            for (batch, base) in round.iter().zip(bases) {
                let base = base.inspect_err(|error| self.cluster.inferred_rules.note(error))?;
                ends.push((batch.partition, Offset(base.saturating_add(batch.records as i64))));
            }
        }
        Ok(ends)
    }

    fn note_throttling(&self, response: &ProduceResponse) {
        let Ok(millis @ 1..) = u64::try_from(response.throttle_time_ms) else { return };
        if !self.was_throttled_lately() {
            let client = &self.cluster.settings.client_id;
            tracing::warn!(target: "anabranch::log::kafka::produce", "a quota of the broker slows the writes of client `{client}`; to write faster, raise it");
        }
        let mut until = self.throttled_until.lock();
        *until = Some(Instant::now() + Duration::from_millis(millis)).max(*until);
    }

    /// Takes the first batch of each partition out of `batches`, and gives each its sequence number.
    fn next_round<'a>(
        &mut self,
        producer: Producer,
        batches: &mut Vec<&'a (Partition, Batch)>,
    ) -> Vec<SequencedBatch<'a>> {
        let (mut seen, mut bytes) = (HashSet::default(), 0);
        let first = batches.extract_if(.., |&mut (partition, batch)| {
            let goes = bytes < MAX_ROUND_BYTES && seen.insert(partition);
            bytes += if goes { batch.len_bytes() } else { 0 };
            goes
        });
        let stamp = |(partition, batch): &'a (Partition, Batch)| {
            let sequence = self.sequences.1.entry(partition.clone()).or_default();
            let (header, body) = batch.encoded_with(ProducerState {
                producer_id: producer.id,
                producer_epoch: producer.epoch,
                base_sequence: *sequence,
                transactional: true,
            });
            *sequence = sequence.wrapping_add(batch.record_count() as i32) & i32::MAX;
            SequencedBatch { partition, records: batch.record_count(), header, body }
        };
        first.map(stamp).collect()
    }

    /// Versions 7 to 12 of the request have the same fields. It is written by hand so that the records are not copied.
    fn encode<'a>(&self, frame: &mut Frame, batches: impl Iterator<Item = &'a SequencedBatch<'a>>) {
        let topics = by_topic(batches.map(|batch| (&batch.partition.topic, batch)));
        frame.put_text(&self.transactional_id);
        frame.tail.put_i16(ALL_REPLICAS);
        // The broker gives up first, so that its answer says which partition is slow.
        frame.tail.put_i32(millis(self.budget.min(self.cluster.settings.request_timeout.mul_f32(0.8))));
        frame.put_length(topics.len());
        for (topic, batches) in topics {
            frame.put_text(topic.as_str());
            frame.put_length(batches.len());
            for batch in batches {
                frame.tail.put_u32(batch.partition.index);
                frame.put_length(HEADER_BYTES + batch.body.len());
                frame.tail.put_slice(&batch.header);
                frame.put_shared(batch.body.clone());
                frame.end_structure();
            }
            frame.end_structure();
        }
        frame.end_structure();
    }
}

fn base_offsets(response: ProduceResponse) -> PartitionResponses<i64> {
    let mut answers = PartitionResponses::default();
    for topic in response.responses {
        for answer in topic.partition_responses {
            let about_a_record = answer.record_errors.into_iter().find_map(|error| error.batch_index_error_message);
            let detail = about_a_record.or(answer.error_message);
            let partition = partition_named(&topic.name, answer.index);
            answers.insert(partition, PartitionResponse { code: answer.error_code, detail, value: answer.base_offset });
        }
    }
    answers
}
