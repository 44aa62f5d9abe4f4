//! B9: deletes the topics and the progress that replaced and cancelled builds have left. Only the leader does this.
//!
//! It happens between rounds, so that no task waits for it.

use std::sync::Arc;
use std::time::Duration;

use super::{ProgressRecords, pauses_output};
use crate::leader::{DELETING, existing_topics};
use crate::{InstanceState, RuntimeContext};
use anabranch_coordination::{CatalogChange, Garbage, TopologyEntry};
use anabranch_log::{Membership, Recovery, Result};
use anabranch_types::{InternalTopics, Topic};

const RETRY_AFTER: Duration = Duration::from_secs(2);

/// Runs until the instance stops.
pub async fn collect(context: &RuntimeContext) {
    loop {
        let mut due = Some(context.instance.until(|instance| next_due(context, instance)).await);
        // The trouble ends with this tracker, as when another instance has taken over the lead.
        let mut retries = context.event_log.track_retries(DELETING);
        while let Some((entry, membership)) = due {
            match delete(context, entry.clone(), &membership).await {
                Ok(()) => retries.succeed(),
                // A round has begun. Its leader goes on with this afterwards.
                Err(error) if error.recovery == Recovery::Rejoin => {
                    let has_ended = |instance: &InstanceState| instance.leader_membership() != Some(&membership);
                    let ended = context.instance.until(|instance| has_ended(instance).then_some(()));
                    let _ = tokio::time::timeout(RETRY_AFTER, ended).await;
                }
                Err(error) => {
                    retries.fail(format!("of `{}`: {error}", entry.name));
                    tokio::time::sleep(RETRY_AFTER).await;
                }
            }
            due = next_due(context, &context.instance.lock());
        }
    }
}

/// An entry whose garbage may be deleted now, and the membership to fence that with. The two are read between rounds,
/// so the fence also proves that no round has changed the entry since.
fn next_due(context: &RuntimeContext, instance: &InstanceState) -> Option<(Arc<TopologyEntry>, Membership)> {
    let membership = instance.leader_membership()?;
    // A deletion can hold up the log's commits, which would lengthen the pause at a switch.
    let is_due = |entry: &&Arc<TopologyEntry>| {
        entry.garbage.is_due()
            && entry.is_steady()
            && entry.rebuild.as_ref().is_none_or(|rebuild| !pauses_output(rebuild.phase))
            && instance.has_applied(&entry.name)
    };
    let entry = context.catalog(|catalog| catalog.entries().find(is_due).cloned())?;
    instance.is_group_stable().then(|| (entry, membership.clone()))
}

pub(super) async fn delete(context: &RuntimeContext, entry: Arc<TopologyEntry>, membership: &Membership) -> Result<()> {
    // A purge lets a build's name be used again. So, as in a cleanup, the ids are read before a fenced commit.
    let topics = existing_topics(context, garbage_topics(&context.config.topics(), &entry.garbage)).await?;
    context.catalog.commit(&[CatalogChange::Topology(entry.clone())], Vec::new(), Some(membership)).await?;
    context.log.delete_topics(&topics).await?;

    let batches = garbage_progress(context, &entry).await?.into_batches(context)?;
    let changes = Vec::from_iter(context.catalog(|catalog| catalog.garbage_deleted(&entry.name, &entry.garbage)));
    context.catalog.commit(&changes, batches, Some(membership)).await
}

pub fn garbage_topics(names: &InternalTopics, garbage: &Garbage) -> Vec<Topic> {
    let changelogs = garbage.changelogs.iter().map(|(build, step)| names.changelog(build, step));
    changelogs.chain(garbage.repartitions.iter().map(|(build, id)| names.repartition(build, id))).collect()
}

/// Deletions of the ended builds' progress, and of the topology's own progress in their repartition topics.
pub async fn garbage_progress(context: &RuntimeContext, entry: &TopologyEntry) -> Result<ProgressRecords> {
    let (topics, mut records) = (garbage_topics(&context.config.topics(), &entry.garbage), ProgressRecords::default());
    for name in &entry.garbage.progress {
        context.progress.inputs_of(name).await?.into_iter().for_each(|input| records.delete(name, input));
    }
    for input in context.progress.inputs_of(&entry.name).await? {
        if topics.contains(&input.topic) {
            records.delete(&entry.name, input);
        }
    }
    Ok(records)
}
