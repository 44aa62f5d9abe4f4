//! Watches the topics that the definitions here read: for those that are missing, and for those that grow.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::RuntimeContext;
use super::metadata::spec_of;
use anabranch_coordination::member::Definition;
use anabranch_coordination::{ControlAction, TopologyEntry};
use anabranch_engine::plan::Plan;
use anabranch_log::{Result, TopicSpec};
use anabranch_types::{Input, SizedLayout, Topic};

const POLL_MISSING_EVERY: Duration = Duration::from_millis(250);

/// Polls for the missing topics that keep a topology from being placed.
pub async fn await_topics(context: &RuntimeContext) {
    loop {
        let unplaced = context.instance.until(|instance| {
            Some(instance.members.unplaced().map(|unplaced| unplaced.plan.clone()).collect::<Vec<_>>())
                .filter(|all| !all.is_empty())
        });
        let plans = unplaced.await;
        if let Ok(mut counts) = count_partitions(context, &plans).await {
            for plan in &plans {
                let own = own_inputs(plan, &counts);
                let made = context.metadata.ensure(own.clone()).await.unwrap_or_default();
                counts.extend(own.into_iter().zip(made).map(|(spec, info)| (spec.topic, info.partitions)));
            }
            context.instance.update(|instance| {
                for plan in &plans {
                    let missing = plan.layout().topics().find(|topic| !counts.contains_key(*topic)).cloned();
                    instance.members.set_missing_topic(plan.name(), plan.layout_id(), missing);
                }
            });
        }
        let is_new = |unplaced: &Definition<Plan>| plans.iter().all(|old| old.layout_id() != unplaced.layout_id);
        let newcomer = context.instance.until(|instance| instance.members.unplaced().any(is_new).then_some(()));
        let _ = tokio::time::timeout(POLL_MISSING_EVERY, newcomer).await;
    }
}

/// The missing topics that one flow of `plan` writes and another reads. The tasks that would create them cannot start
/// until they exist, so they are created here. Returns none if a topic from outside is missing too.
fn own_inputs(plan: &Plan, counts: &BTreeMap<Topic, u32>) -> Vec<TopicSpec> {
    let (layout, mut counts, mut specs) = (plan.layout(), counts.clone(), Vec::new());
    // A source comes after those that feed it, so each is sized by what is known by then.
    for topic in plan.sources().iter().flat_map(|source| &source.inputs).filter_map(Input::topic) {
        if counts.contains_key(topic) {
            continue;
        }
        let sizing = layout.size(|topic| Some(counts.get(topic).copied().unwrap_or(1))).unwrap_or_default();
        let written = |stage| {
            plan.outputs(stage)
                .find(|output| output.topic == *topic)
                .map(|output| spec_of(output, sizing.tasks_of(stage)))
        };
        let Some(spec) = layout.stages.keys().find_map(written) else { return Vec::new() };
        counts.insert(topic.clone(), spec.partitions);
        specs.push(spec);
    }
    specs
}

/// Checks whether the source topics of the running topologies have gained partitions.
pub async fn check_all(context: &RuntimeContext) {
    let is_running = |plan: &Plan, entry: &TopologyEntry| {
        entry.is_steady() && entry.rebuild.is_none() && entry.layout == plan.layout_id()
    };
    let (plans, entries): (Vec<_>, Vec<_>) = {
        let instance = context.instance.lock();
        let placed = instance.plans().filter_map(|(plan, entry)| Some((plan.clone(), entry?.clone())));
        placed.filter(|(plan, entry)| is_running(plan, entry)).unzip()
    };
    if let Ok(counts) = count_partitions(context, &plans).await {
        plans.iter().zip(&entries).for_each(|(plan, entry)| check_growth(context, plan, entry, &counts));
    }
}

/// F6: asks the leader for new tasks if a source has new partitions. If that would move keys away from their state, it
/// stops the topology instead.
fn check_growth(context: &RuntimeContext, plan: &Plan, entry: &TopologyEntry, counts: &BTreeMap<Topic, u32>) {
    let has_grown = |(topic, count): &(&Topic, &u32)| counts.get(*topic).is_some_and(|now| now > count);
    let Some((topic, count)) = entry.sizing.topics.iter().find(has_grown) else { return };
    let old = SizedLayout { layout: plan.layout(), sizing: &entry.sizing };
    let Ok(sizing) = old.size_next(old.layout, |topic| counts.get(topic).copied()) else { return };
    match old.diff(SizedLayout { sizing: &sizing, ..old }).lost.into_keys().next() {
        None => {
            drop(context.instance.update(|instance| {
                instance.members.request(&entry.name, Some(entry.incarnation), ControlAction::Resize)
            }))
        }
        Some(step) => {
            let fault = format!(
                "topic `{topic}` has grown from {count} to {} partitions, which moves keys away from the state of \
                 `{step}`; run `anabranch reset {}` to build that state anew",
                counts[topic], entry.name
            );
            context.instance.update(|instance| instance.members.set_fault(plan.name(), plan.layout_id(), fault.into()));
        }
    }
}

/// The partition counts of the existing topics that `plans` read.
async fn count_partitions(context: &RuntimeContext, plans: &[Arc<Plan>]) -> Result<BTreeMap<Topic, u32>> {
    let topics: BTreeSet<_> = plans.iter().flat_map(|plan| plan.layout().topics()).cloned().collect();
    context.metadata.count_partitions(topics).await
}
