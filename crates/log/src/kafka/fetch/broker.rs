//! The task that sends one broker's fetch requests.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::stream::{FuturesUnordered, StreamExt};
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use uuid::Uuid;

use super::scheduler::{FetchScheduler, LANES, MAX_WAITS, PartitionFetch, PartitionKey, PendingRead, REPLY_BYTES};
use crate::Result;
use crate::kafka::codes::{check, unanswered};
use crate::kafka::naming::by_topic;
use crate::kafka::net::{Address, Dialer, Pool, RequestOptions, millis, text};
use anabranch_types::TopicId;

const READ_COMMITTED: i8 = 1;
/// A broker can answer at once with nothing, as when a read is past an open transaction and in a later segment.
const SHORTEST_EMPTY_WAIT: Duration = Duration::from_millis(5);
/// A slice keeps its whole reply in memory. So a slice smaller than a large reply divided by this is copied instead.
const SMALL_SLICE_DIVISOR: usize = 32;
const LARGE_REPLY_BYTES: usize = 256 << 10;
/// After this many new reads with no reply in between, the reads whose callers have gone are dropped.
const PRUNE_EVERY: usize = 4096;

/// Feeds new reads and replies to the scheduler, and sends the requests that it asks for, until `reads` is closed.
pub async fn serve(dialer: Arc<Dialer>, address: Address, mut reads: mpsc::UnboundedReceiver<PendingRead>) {
    let pools: [Pool; LANES] = std::array::from_fn(|_| Pool::new(&dialer));
    let mut scheduler = FetchScheduler::default();
    let mut requests = FuturesUnordered::new();
    let (mut incoming, mut unpruned) = (Vec::new(), 0);
    loop {
        tokio::select! {
            count = reads.recv_many(&mut incoming, usize::MAX) => {
                if count == 0 {
                    return;
                }
                incoming.drain(..).for_each(|pending| scheduler.add(pending));
                unpruned += count;
                if unpruned >= PRUNE_EVERY {
                    unpruned = 0;
                    scheduler.prune();
                }
            }
            Some((lane, reply)) = requests.next() => {
                unpruned = 0;
                match reply {
                    Ok(reply) => scheduler.handle_response(lane, reply, Instant::now()),
                    Err(error) => scheduler.handle_failure(lane, &error),
                }
            }
        }
        let now = Instant::now();
        for (lane, pool) in pools.iter().enumerate() {
            if let Some(wanted) = scheduler.next_request(lane, now) {
                let address = &address;
                requests.push(async move { (lane, ask(pool, address, MAX_WAITS[lane], wanted).await) });
            }
        }
    }
}

/// Sends one fetch request, which the broker may hold for `wait`, and splits the reply by partition.
async fn ask(
    pool: &Pool,
    address: &Address,
    wait: Duration,
    wanted: Vec<PartitionFetch>,
) -> Result<Vec<(PartitionKey, PartitionData)>> {
    let began = Instant::now();
    let request = request(wait, &wanted);
    let response =
        pool.get(address).await?.send_with(RequestOptions { wait, ..RequestOptions::default() }, &request).await?;
    let subject = || format!("cannot read from broker {address}");
    if response.error_code != 0 {
        check(response.error_code, None, subject())?;
    }
    // Version 12 names topics, and later ones give their ids.
    let mut ids = HashMap::default();
    if response.responses.iter().any(|topic| !topic.topic.is_empty()) {
        ids.extend(wanted.iter().map(|wanted| (wanted.topic.as_str(), wanted.position.topic_id)));
    }
    let mut reply = Vec::with_capacity(wanted.len());
    for topic in response.responses {
        let id = ids.get(topic.topic.as_str()).copied().unwrap_or(TopicId(topic.topic_id.into_bytes()));
        reply.extend(topic.partitions.into_iter().map(|data| ((id, data.partition_index as u32), data)));
    }
    if reply.is_empty() && response.throttle_time_ms == 0 {
        return Err(unanswered(subject()));
    }

    let total: usize = reply.iter().filter_map(|(_, data)| data.records.as_ref()).map(Bytes::len).sum();
    for records in reply.iter_mut().filter_map(|(_, data)| data.records.as_mut()) {
        if total > LARGE_REPLY_BYTES && records.len() < total / SMALL_SLICE_DIVISOR {
            *records = Bytes::copy_from_slice(records);
        }
    }
    // Delay an early empty reply, or the lane would ask again in a tight loop.
    let earliest = began + wait.min(SHORTEST_EMPTY_WAIT);
    if total == 0 && Instant::now() < earliest {
        sleep_until(earliest).await;
    }
    Ok(reply)
}

/// Builds a request without a fetch session. With one, the broker would still visit every partition, and the idle lane
/// asks only once a second anyway.
fn request(wait: Duration, wanted: &[PartitionFetch]) -> FetchRequest {
    let topics = by_topic(wanted.iter().map(|PartitionFetch { topic, position, max_bytes }| {
        let partition = FetchPartition::default()
            .with_partition(position.index as i32)
            .with_current_leader_epoch(position.leader_epoch)
            .with_fetch_offset(position.from.0)
            .with_last_fetched_epoch(position.last_epoch.unwrap_or(-1))
            .with_partition_max_bytes(*max_bytes as i32);
        ((position.topic_id, topic), partition)
    }));
    let topics = topics.into_iter().map(|((id, name), partitions)| {
        let topic = FetchTopic::default().with_topic(text(name.as_str())).with_topic_id(Uuid::from_bytes(id.0));
        topic.with_partitions(partitions)
    });
    FetchRequest::default()
        .with_max_wait_ms(millis(wait))
        .with_min_bytes(1)
        .with_max_bytes(REPLY_BYTES as i32)
        .with_isolation_level(READ_COMMITTED)
        .with_topics(topics.collect())
}
