//! The I/O around the leader's function: finding out the facts, and making its decision last.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;

use super::catalog::CatalogTopic;
use super::progress::first_read;
use super::{Appenders, EventKind, Node};
use anabranch_coordination::{Change, Decision, Entry, Facts, Report, ResetTo, Seat, Wipe};
use anabranch_log::{MemberId, Membership, Recovery, Result};
use anabranch_types::{Partition, Progress, Topic, TopicId};

/// A change of layout can be wanted, switched to and cleared in one round, if nobody holds the old tasks.
const MAX_PASSES: usize = 3;

const CLEARING: &str = "delete internal topics";
pub const FITTING: &str = "fit the group's messages in 1 MiB";

/// Returns each member's assignment, once the catalog holds what they rest on.
pub async fn lead(
    node: &Node,
    membership: &Membership,
    subscriptions: Vec<(MemberId, Bytes)>,
) -> Result<Vec<(MemberId, Bytes)>> {
    let (count, reported_bytes) = (subscriptions.len(), total_bytes(&subscriptions));
    let (members, reports) = read(membership, subscriptions);
    end_transactions_of_departed(node, &reports).await;
    node.catalog.tail.catch_up().await?;
    let mut assignments = Vec::new();
    for _ in 0..MAX_PASSES {
        let facts = gather(node, &reports).await?;
        let decision = node.catalog(|catalog| anabranch_coordination::lead(catalog, &reports, &facts));
        let Decision { changes, assignments: decided } = decision;
        assignments = decided;
        if !enact(node, membership, changes).await? {
            break;
        }
    }
    let catalog_end = node.catalog.tail.next();
    let encoded = assignments
        .into_iter()
        .map(|assignment| anabranch_coordination::Assignment { catalog_end, ..assignment }.encode());
    let messages: Vec<_> = members.into_iter().zip(encoded.map(Bytes::from)).collect();
    match anabranch_coordination::overflow(reported_bytes + total_bytes(&messages), count) {
        Some(cause) => node.journal.trouble(FITTING, cause),
        None => node.journal.recovered(FITTING),
    }
    Ok(messages)
}

fn total_bytes(messages: &[(MemberId, Bytes)]) -> usize {
    messages.iter().map(|(_, bytes)| bytes.len()).sum()
}

/// A member whose report cannot be read is given nothing.
fn read(membership: &Membership, subscriptions: Vec<(MemberId, Bytes)>) -> (Vec<MemberId>, Vec<Report>) {
    let read = |(member, bytes): (MemberId, Bytes)| {
        let read = Report::decode(&bytes).inspect_err(
            |error| tracing::error!(target: "anabranch::runtime::leading", "member {}: {error}", member.0),
        );
        let mut report = read.ok()?;
        report.discount_if_stale(membership.generation);
        Some((member, report))
    };
    subscriptions.into_iter().filter_map(read).unzip()
}

/// An open transaction would keep the new owners from reading progress until it timed out.
async fn end_transactions_of_departed(node: &Node, reports: &[Report]) {
    let present: BTreeSet<_> = reports.iter().map(|report| report.seat.process).collect();
    let mut writers = Vec::new();
    for (&process, peer) in node.catalog.tail.table().roster().iter().filter(|(id, _)| !present.contains(id)) {
        writers.push(CatalogTopic::writer_id(&node.config, process));
        writers.extend(Appenders::writer_ids(&node.config, process));
        writers.extend(peer.workers.iter().map(|&worker| node.config.writer_id(Seat { process, worker })));
    }
    let patience = node.config.session_timeout;
    // This only saves time, so it may fail.
    let _ = tokio::time::timeout(patience / 4, join_all(writers.iter().map(|id| node.log.writer(id, patience)))).await;
}

async fn gather(node: &Node, reports: &[Report]) -> Result<Facts> {
    let topics = node.catalog(|catalog| anabranch_coordination::topics_to_size(catalog, reports));
    let partitions = if topics.is_empty() { BTreeMap::new() } else { node.directory.count_partitions(topics).await? };
    Ok(Facts { partitions, drains: node.drains.examine(node).await, warming: node.config.warming })
}

/// Commits `changes`, and does the clearing that the catalog then asks for. Returns whether to decide again.
///
/// No fence guards a deletion. So the topics' ids are taken first, a fenced commit then proves that this member still
/// led after that, and only topics with those ids are deleted.
async fn enact(node: &Node, membership: &Membership, mut changes: Vec<Change>) -> Result<bool> {
    let entry_of = |change: &Change| if let Change::Topology(entry) = change { Some(entry.clone()) } else { None };
    let changed: Vec<_> = changes.iter().filter_map(entry_of).collect();
    let is_left_over =
        |entry: &&Arc<Entry>| entry.clearing.is_some() && changed.iter().all(|new| new.name != entry.name);
    let left_over: Vec<_> = node.catalog(|catalog| catalog.entries().filter(is_left_over).cloned().collect());
    changes.extend(left_over.iter().cloned().map(Change::Topology));
    if changes.is_empty() {
        return Ok(false);
    }
    let clearing: Vec<_> = changed.iter().chain(&left_over).filter(|entry| entry.clearing.is_some()).collect();
    let doomed = join_all(clearing.iter().map(|entry| doomed_topics(node, entry))).await;
    node.catalog.commit(&changes, Vec::new(), Some(membership)).await?;

    let mut has_moved_on = changed.iter().any(|entry| entry.next.is_some());
    for (entry, topics) in clearing.into_iter().zip(doomed) {
        match async { clear(node, membership, entry, &topics?).await }.await {
            Ok(()) => has_moved_on = true,
            Err(error) if error.recovery == Recovery::Rejoin => return Err(error),
            // Only this topology waits, and a later round tries again.
            Err(error) => node.journal.trouble(CLEARING, format!("of `{}`: {error}", entry.name)),
        }
    }
    Ok(has_moved_on)
}

async fn doomed_topics(node: &Node, entry: &Entry) -> Result<Vec<(Topic, TopicId)>> {
    let (names, mut topics) = (node.config.topics(), Vec::new());
    if let Some(clearing) = &entry.clearing {
        topics.extend(clearing.changelogs.iter().map(|step| names.changelog(&entry.name, step)));
        topics.extend(clearing.repartitions.iter().map(|id| names.repartition(&entry.name, id)));
    }
    let infos = node.log.describe_topics(&topics).await?;
    let existing = topics.into_iter().zip(infos).filter_map(|(topic, info)| match info {
        Err(error) if error.recovery == Recovery::MissingTopic => None,
        info => Some(info.map(|info| (topic, info.id))),
    });
    existing.collect()
}

async fn clear(node: &Node, membership: &Membership, entry: &Entry, topics: &[(Topic, TopicId)]) -> Result<()> {
    node.log.delete_topics(topics).await?;
    let (names, clearing) = (node.config.topics(), entry.clearing.clone().unwrap_or_default());
    let dropped: Vec<_> = clearing.repartitions.iter().map(|id| names.repartition(&entry.name, id)).collect();
    let mut void = node.progress.inputs_of(&entry.name).await?;
    void.retain(|input| clearing.wipe.is_some() || dropped.contains(&input.topic));
    let mut progress: BTreeMap<_, _> = void.into_iter().map(|input| (input, None)).collect();
    if let Some(Wipe::Reset(Some(to))) = clearing.wipe {
        progress.extend(sources_at(node, entry, to).await?.into_iter().map(|(input, start)| (input, Some(start))));
    }
    let records = progress.iter().map(|(input, progress)| (&entry.name, input, progress.as_ref()));
    let batches = node.progress.batches(records, node.clock.now())?;
    node.catalog.commit(&node.catalog(|catalog| catalog.cleared(entry)), batches, Some(membership)).await?;
    node.journal.recovered(CLEARING);
    if !clearing.changelogs.is_empty() {
        let steps: Vec<_> = clearing.changelogs.iter().map(|step| format!("`{step}`")).collect();
        let message = format!("deleted the state of {} in `{}`", steps.join(", "), entry.name);
        node.journal.tell(EventKind::Edited, Some(&entry.name), message);
    }
    Ok(())
}

/// A reset's position is recorded as progress. So "latest" is now, and not whenever a task that is parked or removed
/// next opens, and a new layout that comes before then goes on from there.
async fn sources_at(node: &Node, entry: &Entry, to: ResetTo) -> Result<Vec<(Partition, Progress)>> {
    let mut starts = Vec::new();
    for topic in entry.sizing.topics.keys() {
        let info = match node.directory.describe(vec![topic.clone()]).await {
            Err(error) if error.recovery == Recovery::MissingTopic => continue,
            infos => infos?.remove(0),
        };
        let partitions: Vec<_> = (0..info.partitions).map(|index| Partition::new(topic, index)).collect();
        let offsets = node.directory.offsets(partitions.clone(), to.into()).await?;
        for (partition, next) in partitions.into_iter().zip(offsets) {
            starts.extend(first_read(&partition, next));
            starts.push((partition, Progress { topic_id: info.id, next, ..Progress::default() }));
        }
    }
    Ok(starts)
}
