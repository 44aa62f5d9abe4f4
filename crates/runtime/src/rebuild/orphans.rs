//! B9: finds the topics of ended builds that have come back, and has them deleted. Only the leader does this.
//!
//! The log cannot fence the creation of a topic. So a task on an instance that was cut off can create its topics after its
//! build has ended and they were deleted. That instance then rejoins, so the leader looks after each rebalance.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::garbage;
use crate::{InstanceState, RuntimeContext};
use anabranch_coordination::{Catalog, TopologyEntry, last_build_taken};
use anabranch_log::{Membership, Result};
use anabranch_types::{InternalTopics, Name, Topic};

/// Listing every topic is costly, so rebalances that come close together share one look.
const LOOK_AFTER: Duration = Duration::from_secs(5);

/// Runs until the instance stops.
pub async fn sweep(context: &RuntimeContext) {
    let mut swept_in = None;
    loop {
        let is_news = |instance: &InstanceState| leadership(instance).filter(|now| Some(now) != swept_in.as_ref());
        let membership = context.instance.until(is_news).await;
        tokio::time::sleep(LOOK_AFTER).await;
        match delete_orphans(context, &membership).await {
            Ok(()) => swept_in = Some(membership),
            Err(error) => tracing::debug!(target: "anabranch::runtime::rebuild", "cannot sweep topics: {error}"),
        }
    }
}

fn leadership(instance: &InstanceState) -> Option<Membership> {
    instance.leader_membership().filter(|_| instance.is_group_stable()).cloned()
}

/// Does nothing if a round has followed the one that gave `membership`.
async fn delete_orphans(context: &RuntimeContext, membership: &Membership) -> Result<()> {
    if context.catalog(|catalog| !catalog.entries().any(|entry| is_past_rebuilds(entry))) {
        return Ok(());
    }
    let (topics, names) = (context.log.list_topics().await?, context.config.topics());
    let littered = {
        let is_current = leadership(&context.instance.lock()).as_ref() == Some(membership);
        if is_current { context.catalog(|catalog| with_orphans(catalog, &topics, &names)) } else { Vec::new() }
    };
    for entry in littered {
        garbage::delete(context, Arc::new(entry), membership).await?;
    }
    Ok(())
}

/// Whether the topology has had builds, and needs no topics now but those of its layout and its retained state.
fn is_past_rebuilds(entry: &TopologyEntry) -> bool {
    let is_changing = entry.rebuild.is_some() || entry.unfinished.is_some() || entry.kept_publisher.is_some();
    entry.last_build.is_some() && entry.is_steady() && !is_changing && entry.renamed_to.is_none()
}

/// The entries for which `topics` has some that they do not use, with those added to their garbage.
fn with_orphans(catalog: &Catalog, topics: &[Topic], names: &InternalTopics) -> Vec<TopologyEntry> {
    let mut littered = BTreeMap::new();
    for (topic, (build, id)) in topics.iter().filter_map(|topic| Some((topic, names.owner_of(topic)?))) {
        let (name, number) = build.split_build();
        let entry = catalog.entry(&Name::new(name));
        let entry = entry.filter(|entry| is_past_rebuilds(entry) && entry.garbage.held_by.is_empty());
        let Some((entry, layout)) = entry.and_then(|entry| Some((entry, catalog.layout(entry.layout)?))) else {
            continue;
        };
        let is_changelog = *topic == names.changelog(&build, &id);
        let has_state = layout.steps().chain(entry.retained_state.keys()).any(|it| *it == id);
        let has_repartition = layout.repartitions().any(|it| *it == id);
        let is_used = if is_changelog { has_state } else { has_repartition };
        if is_used && *entry.storage().owner(&id) == build {
            continue;
        }
        let is_known = has_state || has_repartition || entry.removed_ids.contains(&id);
        // The first build's topics have no number, so a user might have given a topic such a name.
        let is_ours = if number == 1 { is_known } else { Some(number) <= entry.last_build };
        // B11: an earlier topology of this name has taken those builds along to its new name.
        if !is_ours || last_build_taken(catalog, &entry.name) >= Some(number) {
            continue;
        }
        let garbage = &mut littered.entry(&entry.name).or_insert_with(|| TopologyEntry::clone(entry)).garbage;
        if is_changelog { &mut garbage.changelogs } else { &mut garbage.repartitions }.insert((build, id));
    }
    littered.into_values().collect()
}
