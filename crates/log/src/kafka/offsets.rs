//! Finds offsets, deletes the records before them, and publishes them.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::{DeleteRecordsRequest, ListOffsetsRequest, OffsetCommitRequest, OffsetCommitResponse};

use super::Kafka;
use super::codes::refused;
use super::coordinator::{Coordinator, CoordinatorKey, first_error};
use super::leaders::{LeaderRequest, PartitionResponse, PartitionResponses, RequestedPartition};
use super::naming::{by_topic, partition_named};
use super::net::{Connection, RequestOptions, millis, text};
use crate::{Fetch, Position, Result};
use anabranch_types::{Millis, Offset, Partition};

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
/// The isolation levels. Under the first, the latest offset is the high watermark, and under the second it is the last
/// stable offset.
const UNCOMMITTED: i8 = 0;
const COMMITTED: i8 = 1;
const SCAN_BYTES: usize = 1 << 20;
const SCANS_AT_ONCE: usize = 16;

pub async fn find(kafka: &Kafka, partitions: &[Partition], at: Position) -> Result<Vec<Result<Offset>>> {
    let distinct: Vec<_> = BTreeSet::from_iter(partitions).into_iter().collect();
    let found = match at {
        Position::Earliest => list(kafka, &distinct, EARLIEST, UNCOMMITTED).await?,
        Position::End | Position::Latest => {
            // A deposed leader would report an end that lacks the latest commits.
            kafka.cluster.retry_budget().keep_trying(|| kafka.cluster.cross_check(&distinct)).await?;
            list(kafka, &distinct, LATEST, if at == Position::End { UNCOMMITTED } else { COMMITTED }).await?
        }
        Position::Time(time) => find_time(kafka, &distinct, time).await?,
    };
    let found: BTreeMap<_, _> = distinct.into_iter().zip(found).collect();
    Ok(partitions.iter().map(|partition| found[partition].clone()).collect())
}

async fn find_time(kafka: &Kafka, partitions: &[&Partition], time: Millis) -> Result<Vec<Result<Offset>>> {
    // The ends come first, so that a record written between the two requests is not passed over.
    let ends = list(kafka, partitions, LATEST, UNCOMMITTED).await?;
    let hints = list(kafka, partitions, if time < 0 { EARLIEST } else { time }, UNCOMMITTED).await?;
    let (mut found, mut scans) = (Vec::new(), Vec::new());
    for ((partition, hint), end) in partitions.iter().zip(hints).zip(ends) {
        scans.push(async move { scan(kafka, partition, hint?, end?, time).await });
        if scans.len() == SCANS_AT_ONCE {
            found.extend(join_all(std::mem::take(&mut scans)).await);
        }
    }
    found.extend(join_all(scans).await);
    Ok(found)
}

/// Finds the first committed record at or after `time`. The broker's `hint` may be an aborted record, or a transaction
/// marker, which carries the time of its commit. So the hint is only where the search begins.
async fn scan(kafka: &Kafka, partition: &Partition, hint: Offset, end: Offset, time: Millis) -> Result<Offset> {
    let mut from = if hint.0 < 0 { end } else { hint };
    while from < end {
        let request = Fetch { partition: partition.clone(), from, max_bytes: SCAN_BYTES, wait: false };
        let chunk = kafka.fetcher.fetch(request).await?;
        for record in chunk.records() {
            let record = record.map_err(|error| refused(format!("{partition}: {error}")).in_topic(&partition.topic))?;
            if record.timestamp >= time {
                return Ok(record.offset);
            }
        }
        if chunk.next == from {
            break;
        }
        from = chunk.next;
    }
    Ok(from)
}

async fn list(kafka: &Kafka, partitions: &[&Partition], timestamp: i64, isolation: i8) -> Result<Vec<Result<Offset>>> {
    let ask = |connection: Connection, asked: Vec<RequestedPartition>| {
        let wanted = by_topic(asked.into_iter().map(|RequestedPartition { position, leader_epoch }| {
            let wanted = ListOffsetsPartition::default()
                .with_partition_index(partitions[position].index as i32)
                .with_current_leader_epoch(leader_epoch)
                .with_timestamp(timestamp);
            (partitions[position].topic.as_str(), wanted)
        }));
        let topic = |(name, wanted)| ListOffsetsTopic::default().with_name(text(name)).with_partitions(wanted);
        let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_isolation_level(isolation);
        let reply = connection.send(&request.with_topics(wanted.into_iter().map(topic).collect()));
        async move {
            let mut answers = PartitionResponses::default();
            for topic in reply.await?.topics {
                answers.extend(topic.partitions.iter().map(|found| {
                    let answer =
                        PartitionResponse { code: found.error_code, detail: None, value: Offset(found.offset) };
                    (partition_named(&topic.name, found.partition_index), answer)
                }));
            }
            Ok(answers)
        }
    };
    let cluster = &*kafka.cluster;
    let (pool, retry_budget) = (&cluster.metadata_client.pool, cluster.retry_budget());
    LeaderRequest { cluster, pool, retry_budget, action: "find an offset in", partitions: partitions.to_vec() }
        .run(ask)
        .await
}

pub async fn trim(kafka: &Kafka, before: &[(Partition, Offset)]) -> Result<()> {
    let mut furthest = BTreeMap::new();
    for (partition, offset) in before {
        // Kafka would take -1 for "everything".
        let known = furthest.entry(partition).or_insert(0);
        *known = offset.0.max(*known);
    }
    let (partitions, offsets): (Vec<_>, Vec<_>) = furthest.into_iter().unzip();
    let wait = kafka.cluster.settings.request_timeout;
    let ask = |connection: Connection, asked: Vec<RequestedPartition>| {
        let wanted = by_topic(asked.into_iter().map(|RequestedPartition { position, .. }| {
            let wanted = DeleteRecordsPartition::default().with_partition_index(partitions[position].index as i32);
            (partitions[position].topic.as_str(), wanted.with_offset(offsets[position]))
        }));
        let topic = |(name, wanted)| DeleteRecordsTopic::default().with_name(text(name)).with_partitions(wanted);
        let request = DeleteRecordsRequest::default().with_topics(wanted.into_iter().map(topic).collect());
        let reply = connection
            .send_with(RequestOptions { wait, ..RequestOptions::default() }, &request.with_timeout_ms(millis(wait)));
        async move {
            let mut answers = PartitionResponses::default();
            for topic in reply.await?.topics {
                answers.extend(topic.partitions.iter().map(|trimmed| {
                    let answer = PartitionResponse { code: trimmed.error_code, detail: None, value: () };
                    (partition_named(&topic.name, trimmed.partition_index), answer)
                }));
            }
            Ok(answers)
        }
    };
    let cluster = &*kafka.cluster;
    let (pool, retry_budget) = (&*kafka.maintenance, cluster.retry_budget());
    let leader_request = LeaderRequest { cluster, pool, retry_budget, action: "trim", partitions: partitions.clone() };
    leader_request.run(ask).await?.into_iter().collect()
}

pub async fn mirror(kafka: &Kafka, group: &str, offsets: &[(Partition, Offset)]) -> Result<()> {
    if offsets.is_empty() {
        return Ok(());
    }
    let offsets = by_topic(offsets.iter().map(|(partition, offset)| {
        let committed = OffsetCommitRequestPartition::default().with_partition_index(partition.index as i32);
        (partition.topic.as_str(), committed.with_committed_offset(offset.0))
    }));
    let topic = |(name, offsets)| OffsetCommitRequestTopic::default().with_name(text(name)).with_partitions(offsets);
    let request =
        OffsetCommitRequest::default().with_group_id(text(group)).with_topics(offsets.into_iter().map(topic).collect());
    let status = |response: &OffsetCommitResponse| {
        first_error(response.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|answer| (topic.name.as_str(), answer.partition_index, answer.error_code))
        }))
    };
    let mut coordinator = Coordinator::new(&kafka.cluster, &kafka.maintenance, CoordinatorKey::Group(group.to_owned()));
    coordinator.require("publish offsets to", RequestOptions::default(), &request, status).await.map(drop)
}
