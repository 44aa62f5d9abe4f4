//! Checks a definition against what the catalog has under its name, and predicts what the edit would do.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::timeout;

use super::capacity::GroupCapacity;
use super::{Error, ErrorKind, Result};
use anabranch_engine::plan::{EditBaseline, EditPlan, Plan, Topology};
use anabranch_runtime::RuntimeContext;
use anabranch_types::{SizedLayout, Sizing, Topic};

/// How long a check waits for the log. After that the cached catalog has to do, as an edit may be what ends the outage.
pub const LOG_TIMEOUT: Duration = Duration::from_secs(1);

/// E9: refuses `new` if it would lose state without allowing that, or if the group has no capacity for it. `last` is
/// what this instance had under the same name.
pub async fn admit(
    context: &RuntimeContext,
    capacity: &mut GroupCapacity,
    last: Option<&Topology>,
    new: &Topology,
) -> Result<()> {
    if last.is_some_and(|last| last.plan().revision() == new.plan().revision()) {
        return Ok(());
    }
    let plan = review(context, capacity, last, new).await;
    if let Some(refusal) = plan.refusal {
        return Err(Error::new(ErrorKind::Refused, refusal));
    }
    plan.warnings.iter().for_each(|warning| tracing::warn!("`{}`: {warning}", new.name()));
    capacity.reserve(context, new.plan());
    Ok(())
}

/// What replacing `last` by `new` would do. It changes nothing.
pub async fn review(
    context: &RuntimeContext,
    capacity: &GroupCapacity,
    last: Option<&Topology>,
    new: &Topology,
) -> EditPlan {
    let (plan, name) = (new.plan(), new.plan().name());
    let mut counts = BTreeMap::new();
    if context.catalog(|catalog| catalog.entry(name).is_some()) {
        let _ = timeout(LOG_TIMEOUT, context.refresh_catalog()).await;
        if context.catalog(|catalog| catalog.entry(name).is_some_and(|entry| entry.layout != plan.layout_id())) {
            counts = partition_counts(context, [&**plan]).await;
        }
    }
    let (had_it, is_parked) = {
        let members = &context.instance.lock().members;
        (last.is_some() || members.registry().has_retired(name), members.parked().expects(plan.layout_id()))
    };
    let mut edit = context.catalog(|catalog| {
        let entry = catalog.entry(name).filter(|entry| entry.next.as_ref().is_none_or(|next| next.wipe.is_none()));
        let Some((entry, old)) = entry.and_then(|entry| Some((entry, catalog.running(entry)?))) else {
            return EditPlan::of(None, plan);
        };
        // A layout that the application has moved on from, on an instance that did not have the topology, is a stale
        // file and not an edit.
        if entry.wanted() != plan.layout_id()
            && entry.seen.contains(&plan.layout_id())
            && entry.target.is_some()
            && !had_it
        {
            return EditPlan::outdated(plan);
        }
        // If the application is already changing to this layout, the state that the change loses was allowed then.
        let wanted = entry.next.as_ref().filter(|next| next.layout == plan.layout_id());
        let old = wanted.map_or(old, |next| SizedLayout { layout: plan.layout(), sizing: &next.sizing });
        let sizing = size(old, plan, &counts);
        let description = catalog.description(old.layout.id()).map(|description| &**description);
        EditPlan::of(Some(EditBaseline { old, description, new_sizing: &sizing }), plan)
    });
    let is_same_layout = last.is_some_and(|last| last.plan().layout_id() == plan.layout_id());
    if !is_same_layout && edit.refusal.is_none() {
        edit.refusal = capacity.refusal(context, plan);
    }
    edit.rebalances = !is_same_layout && !is_parked;
    edit.changes_nothing = last.is_some_and(|last| last.plan().revision() == plan.revision());
    edit
}

/// The partition counts of the existing topics that `plans` read. Empty if the log does not answer in time.
pub async fn partition_counts<'a>(
    context: &RuntimeContext,
    plans: impl IntoIterator<Item = &'a Plan>,
) -> BTreeMap<Topic, u32> {
    let topics: BTreeSet<_> = plans.into_iter().flat_map(|plan| plan.layout().topics().cloned()).collect();
    let topics = Vec::from_iter(topics);
    let infos = timeout(LOG_TIMEOUT, context.log.describe_topics(&topics)).await.ok().and_then(|infos| infos.ok());
    let counts = topics.into_iter().zip(infos.unwrap_or_default());
    counts.filter_map(|(topic, info)| Some((topic, info.ok()?.partitions))).collect()
}

fn size(old: SizedLayout<'_>, plan: &Plan, counts: &BTreeMap<Topic, u32>) -> Sizing {
    let count = |topic: &Topic| Some(counts.get(topic).or_else(|| old.sizing.topics.get(topic)).copied().unwrap_or(1));
    old.size_next(plan.layout(), count).unwrap_or_default()
}
