//! The I/O around the leader's pure function: gathering its inputs, committing its decision and deleting topics.
//!
//! Every write to the catalog is fenced by the group's generation, so a former leader cannot change it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;

use super::catalog::CatalogTopic;
use super::progress::first_read;
use super::rebuild::{ProgressRecords, garbage_progress, garbage_topics, progress_after};
use super::{Appenders, EventKind, RuntimeContext, rebuild};
use anabranch_coordination::{
    Assignment, Catalog, CatalogChange, Decision, LeaderInputs, Negotiation, ProgressMove, ResetTo, Subscription,
    SubscriptionTags, TopologyEntry, Wipe, WorkerId,
};
use anabranch_log::{MemberId, Membership, Recovery, Result};
use anabranch_types::{Name, Partition, Progress, ReplayFacts, Topic, TopicId};

/// One round may decide several times. If nobody holds the old tasks, a change of layout can then be chosen, switched
/// to and cleaned up after in a single round. A rebuild's phases that have nothing to wait for also end in one round.
const MAX_PASSES: usize = 5;

pub const DELETING: &str = "delete internal topics";
pub const FITTING: &str = "fit the group's messages in 1 MiB";

/// One member of the round, with its decoded subscription.
struct GroupMember {
    id: MemberId,
    subscription: Subscription,
    tags: SubscriptionTags,
}

/// Leads one round. Returns each member's assignment, after committing the catalog changes that the assignments depend
/// on.
pub async fn lead(
    context: &RuntimeContext,
    membership: &Membership,
    encoded_subscriptions: Vec<(MemberId, Bytes)>,
) -> Result<Vec<(MemberId, Bytes)>> {
    let (count, reported_bytes) = (encoded_subscriptions.len(), total_bytes(&encoded_subscriptions));
    let members = read(membership, encoded_subscriptions);
    // This comes first, because an open transaction of the last leader would block reading the catalog.
    end_transactions_of_departed(context, &members).await;
    context.catalog.view.catch_up().await?;

    let recorded = context.catalog(Catalog::format_level);
    let negotiation = Negotiation::of(recorded, members.iter().map(|member| (&member.subscription, member.tags)));
    let (admitted, left_out): (Vec<_>, Vec<_>) =
        members.into_iter().partition(|member| negotiation.admits(member.tags));
    let (ids, subscriptions): (Vec<_>, Vec<_>) =
        admitted.into_iter().map(|member| (member.id, member.subscription)).unzip();

    let (mut assignments, mut new_level) = (Vec::new(), negotiation.catalog_change());
    for _ in 0..MAX_PASSES {
        let inputs = gather_inputs(context, &subscriptions).await?;
        let decision = context.catalog(|catalog| anabranch_coordination::lead(catalog, &subscriptions, &inputs));
        let Decision { mut changes, moves, assignments: decided } = decision;
        changes.extend(new_level.take());
        assignments = decided;
        if !apply_changes(context, membership, changes, &moves).await? {
            break;
        }
    }

    // Members must read the catalog this far before they can interpret their assignments.
    let catalog_end = context.catalog.view.next();
    let encode = |assignment: Assignment| Bytes::from(assignment.encode_tagged(negotiation.tags()));
    let mut messages = Vec::new();
    for ((id, subscription), assignment) in ids.into_iter().zip(&subscriptions).zip(assignments) {
        messages.push((id, encode(negotiation.amend(subscription, Assignment { catalog_end, ..assignment }))));
    }
    for GroupMember { id, subscription, .. } in left_out {
        if let Some(process) = &subscription.process {
            tracing::warn!(target: "anabranch::runtime::leading", "instance `{}` cannot read {recorded}, and gets no tasks", process.name);
        }
        messages.push((id, encode(Assignment::leaving_out(&subscription))));
    }
    match anabranch_coordination::overflow(reported_bytes + total_bytes(&messages), count) {
        Some(cause) => context.event_log.trouble(FITTING, cause),
        None => context.event_log.recovered(FITTING),
    }
    Ok(messages)
}

fn total_bytes(messages: &[(MemberId, Bytes)]) -> usize {
    messages.iter().map(|(_, bytes)| bytes.len()).sum()
}

/// Decodes the subscriptions. A member whose subscription cannot be decoded is left out, and gets no assignment.
fn read(membership: &Membership, encoded_subscriptions: Vec<(MemberId, Bytes)>) -> Vec<GroupMember> {
    let read = |(member, bytes): (MemberId, Bytes)| {
        let read = Subscription::decode_tagged(&bytes).inspect_err(
            |error| tracing::error!(target: "anabranch::runtime::leading", "member {}: {error}", member.0),
        );
        let (mut subscription, tags) = read.ok()?;
        subscription.discount_if_stale(membership.generation);
        Some(GroupMember { id: member, subscription, tags })
    };
    encoded_subscriptions.into_iter().filter_map(read).collect()
}

/// Fences the writers of processes that have left the group. An open transaction of theirs would keep the new owners
/// from reading progress until it timed out.
async fn end_transactions_of_departed(context: &RuntimeContext, members: &[GroupMember]) {
    let present: BTreeSet<_> = members.iter().map(|member| member.subscription.worker_id.process).collect();
    let mut writers = Vec::new();
    for (&process, peer) in context.catalog.view.table().roster().iter().filter(|(id, _)| !present.contains(id)) {
        writers.push(CatalogTopic::writer_id(&context.config, process));
        writers.extend(Appenders::writer_ids(&context.config, process));
        writers.extend(peer.workers.iter().map(|&worker| context.config.writer_id(WorkerId { process, worker })));
    }
    let session_timeout = context.config.session_timeout;
    // The transactions would time out anyway, so errors are ignored.
    let _ = tokio::time::timeout(
        session_timeout / 4,
        join_all(writers.iter().map(|id| context.log.writer(id, session_timeout))),
    )
    .await;
}

async fn gather_inputs(context: &RuntimeContext, subscriptions: &[Subscription]) -> Result<LeaderInputs> {
    let topics = context.catalog(|catalog| anabranch_coordination::topics_to_size(catalog, subscriptions));
    let partitions =
        if topics.is_empty() { BTreeMap::new() } else { context.metadata.count_partitions(topics).await? };
    Ok(LeaderInputs {
        partitions,
        facts: gather_facts(context, subscriptions).await?,
        rebuilds: rebuild::report(context).await,
        drains: context.drains.examine(context).await,
        warmup_config: context.config.warmup_config,
    })
}

/// B2, B3: what the log says of the input of each topology whose edit this round must judge.
async fn gather_facts(context: &RuntimeContext, subscriptions: &[Subscription]) -> Result<BTreeMap<Name, ReplayFacts>> {
    let names = context.catalog(|catalog| anabranch_coordination::topologies_to_judge(catalog, subscriptions));
    let found = join_all(names.iter().map(|name| context.replay_facts(name))).await;
    let mut facts = BTreeMap::new();
    for (name, found) in names.into_iter().zip(found) {
        match found {
            Ok(found) => drop(facts.insert(name, found)),
            Err(error) if error.recovery == Recovery::Retry => return Err(error),
            // Only this edit waits, and a later round tries again.
            Err(error) => {
                let message = format!("the edit of `{name}` waits, since its input cannot be checked: {error}");
                context.event_log.emit(EventKind::Waiting, Some(&name), message);
            }
        }
    }
    Ok(facts)
}

/// Commits `changes` together with `moves`, and does the cleanup that the catalog then asks for. Returns whether to decide again.
///
/// The log cannot fence the deletion of a topic. So the topics' ids are read first, a fenced commit then proves that
/// this member was still the leader after that, and only topics with those ids are deleted. A stalled former leader
/// therefore cannot delete a topic that its successor has recreated.
async fn apply_changes(
    context: &RuntimeContext,
    membership: &Membership,
    mut changes: Vec<CatalogChange>,
    moves: &[ProgressMove],
) -> Result<bool> {
    let entry_of =
        |change: &CatalogChange| if let CatalogChange::Topology(entry) = change { Some(entry.clone()) } else { None };
    let changed: Vec<_> = changes.iter().filter_map(entry_of).collect();
    // An entry whose cleanup failed in an earlier round is written again, so that the retry has a fenced commit too.
    let is_left_over =
        |entry: &&Arc<TopologyEntry>| entry.cleanup.is_some() && changed.iter().all(|new| new.name != entry.name);
    let left_over: Vec<_> = context.catalog(|catalog| catalog.entries().filter(is_left_over).cloned().collect());
    changes.extend(left_over.iter().cloned().map(CatalogChange::Topology));
    if changes.is_empty() {
        return Ok(false);
    }
    let cleanup: Vec<_> = changed.iter().chain(&left_over).filter(|entry| entry.cleanup.is_some()).collect();
    let to_delete = join_all(cleanup.iter().map(|entry| topics_to_delete(context, entry))).await;
    let mut has_moved_on =
        !moves.is_empty() || context.catalog(|catalog| changed.iter().any(|entry| may_go_on(catalog, entry)));
    // B5: a switch is this one transaction, so it happens entirely or not at all.
    let progress = progress_after(context, moves).await?.into_batches(context)?;
    context.catalog.commit(&changes, progress, Some(membership)).await?;

    for (entry, topics) in cleanup.into_iter().zip(to_delete) {
        match async { clean_up(context, membership, entry, &topics?).await }.await {
            Ok(()) => has_moved_on = true,
            Err(error) if error.recovery == Recovery::Rejoin => return Err(error),
            // Only this topology waits, and a later round tries again.
            Err(error) => context.event_log.trouble(DELETING, format!("of `{}`: {error}", entry.name)),
        }
    }
    Ok(has_moved_on)
}

/// Whether deciding again may take `entry` further. `catalog` still has the entry as it was before this decision.
fn may_go_on(catalog: &Catalog, entry: &TopologyEntry) -> bool {
    let phase_of = |entry: &TopologyEntry| entry.rebuild.as_ref().map(|rebuild| (rebuild.build.clone(), rebuild.phase));
    entry.next.is_some()
        || entry.rebuild.as_ref().is_some_and(|rebuild| rebuild.lacks_publisher())
        || phase_of(entry) != catalog.entry(&entry.name).and_then(|earlier| phase_of(earlier))
}

/// The existing topics that `entry`'s cleanup deletes, with their present ids.
async fn topics_to_delete(context: &RuntimeContext, entry: &TopologyEntry) -> Result<Vec<(Topic, TopicId)>> {
    let (names, mut topics) = (context.config.topics_in(&entry.storage()), Vec::new());
    if let Some(cleanup) = &entry.cleanup {
        topics.extend(cleanup.changelogs.iter().map(|step| names.changelog(step)));
        topics.extend(cleanup.repartitions.iter().map(|id| names.repartition(id)));
        // A purge deletes the entry, and with it the list of what earlier builds have left.
        if cleanup.wipe == Some(Wipe::Purge) {
            topics.extend(garbage_topics(&names.internal, &entry.garbage));
        }
    }
    existing_topics(context, topics).await
}

/// Those of `topics` that exist, with their present ids.
pub async fn existing_topics(context: &RuntimeContext, topics: Vec<Topic>) -> Result<Vec<(Topic, TopicId)>> {
    let infos = context.log.describe_topics(&topics).await?;
    let existing = topics.into_iter().zip(infos).filter_map(|(topic, info)| match info {
        Err(error) if error.recovery == Recovery::MissingTopic => None,
        info => Some(info.map(|info| (topic, info.id))),
    });
    existing.collect()
}

/// E8, E10: deletes `topics` and the progress that is no longer valid, and records that the cleanup is done.
async fn clean_up(
    context: &RuntimeContext,
    membership: &Membership,
    entry: &TopologyEntry,
    topics: &[(Topic, TopicId)],
) -> Result<()> {
    context.log.delete_topics(topics).await?;
    let (names, cleanup) = (context.config.topics_in(&entry.storage()), entry.cleanup.clone().unwrap_or_default());
    let dropped: Vec<_> = cleanup.repartitions.iter().map(|id| names.repartition(id)).collect();
    let mut progress = match cleanup.wipe {
        Some(Wipe::Purge) => garbage_progress(context, entry).await?,
        _ => ProgressRecords::default(),
    };
    for input in context.progress.inputs_of(&entry.name).await? {
        if cleanup.wipe.is_some() || dropped.contains(&input.topic) {
            progress.delete(&entry.name, input);
        }
    }
    if let Some(Wipe::Reset(Some(to))) = cleanup.wipe {
        for (input, start) in sources_at(context, entry, to).await? {
            progress.put(&entry.name, input, start);
        }
    }
    // The progress changes in the same transaction that ends the cleanup, so no new task can see the old progress.
    let batches = progress.into_batches(context)?;
    let mut changes = context.catalog(|catalog| catalog.cleanup_done(entry));
    if let Some(Wipe::Reset(_)) = cleanup.wipe {
        changes.extend(context.pass_letters_at_reset(entry).await?);
    }
    context.catalog.commit(&changes, batches, Some(membership)).await?;
    context.event_log.recovered(DELETING);
    if !cleanup.changelogs.is_empty() {
        let steps: Vec<_> = cleanup.changelogs.iter().map(|step| format!("`{step}`")).collect();
        let message = format!("deleted the state of {} in `{}`", steps.join(", "), entry.name);
        context.event_log.emit(EventKind::Edited, Some(&entry.name), message);
    }
    Ok(())
}

/// The progress records that put every source at a reset's position. Recording the position now makes "latest" mean the
/// time of the reset, and not the time when a parked or removed task next opens. A new layout that arrives before then
/// also goes on from there.
async fn sources_at(
    context: &RuntimeContext,
    entry: &TopologyEntry,
    to: ResetTo,
) -> Result<Vec<(Partition, Progress)>> {
    let mut starts = Vec::new();
    for topic in entry.sizing.topics.keys() {
        let info = match context.metadata.describe(vec![topic.clone()]).await {
            Err(error) if error.recovery == Recovery::MissingTopic => continue,
            infos => infos?.remove(0),
        };
        let partitions: Vec<_> = (0..info.partitions).map(|index| Partition::new(topic, index)).collect();
        let offsets = context.source.offsets(partitions.clone(), to.into()).await?;
        for (partition, next) in partitions.into_iter().zip(offsets) {
            starts.extend(first_read(&partition, next));
            starts.push((partition, Progress { topic_id: info.id, next, ..Progress::default() }));
        }
    }
    Ok(starts)
}
