//! Gathers the [`ReplayFacts`] of a topology from the catalog, its progress and its input topics.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::RuntimeContext;
use anabranch_coordination::{Catalog, TopologyEntry};
use anabranch_engine::definition::Start;
use anabranch_engine::plan::Plan;
use anabranch_log::{Fetch, Position, Recovery, Result};
use anabranch_types::{InternalTopics, Millis, Mixture, Name, Offset, Partition, Progress, ReplayFacts, RetainedFacts};
use anabranch_types::{StepLogic, TimeSpan, Topic, TopicId, TopicInfo, digest_of};

/// Only the first record is wanted, and a fetch gives at least one batch.
const FIRST_RECORD_BYTES: usize = 1;

/// The facts that the catalog has, which are all that an edit needs unless it reads input again.
pub fn recorded_facts(catalog: &Catalog, entry: &TopologyEntry) -> ReplayFacts {
    let mut facts = ReplayFacts { mixed: catalog.mixed_steps(entry), ..ReplayFacts::default() };
    for (step, (signature, tasks)) in &entry.retained_state {
        let at = entry.retained_at.get(step);
        let logic = at.and_then(|at| catalog.description(at.layout)?.logic.as_ref()?.steps.get(step)).cloned();
        let offsets = at.map(|at| digest_of(&at.build));
        let retained = RetainedFacts { signature: signature.clone(), tasks: *tasks, logic, offsets, gone: None };
        facts.retained.insert(step.clone(), retained);
    }
    facts
}

impl RuntimeContext {
    /// What stands in the way of reading the input of `topology` again (B2, B3).
    pub async fn replay_facts(&self, topology: &Name) -> Result<ReplayFacts> {
        let plan = self.instance.lock().plan(topology).cloned();
        self.replay_facts_with(topology, plan.as_deref()).await
    }

    /// `plan` tells the event times of records. Without it, no window counts as whole once some input is gone.
    pub(crate) async fn replay_facts_with(&self, topology: &Name, plan: Option<&Plan>) -> Result<ReplayFacts> {
        let found = self.catalog(|catalog| {
            let entry = catalog.entry(topology)?;
            let (layout, description) = (catalog.layout(entry.layout)?, catalog.description(entry.layout));
            Some((entry.clone(), layout.clone(), description.cloned(), recorded_facts(catalog, entry)))
        });
        let Some((entry, layout, description, mut facts)) = found else { return Ok(ReplayFacts::default()) };

        // Progress outlives the source that made it, and a step that returns may need that source again.
        let internal = self.config.topics();
        let topics = internal.in_storage(entry.storage());
        let repartitions: Vec<_> = layout.repartitions().map(|id| topics.repartition(id)).collect();
        let mut inputs = self.progress.inputs_of(topology).await?;
        inputs.retain(|input| repartitions.contains(&input.topic) || is_source(&input.topic, &internal));
        let progress = self.progress.read(topology, &inputs).await?;
        let progress: BTreeMap<_, _> =
            inputs.into_iter().zip(progress).filter_map(|(at, it)| Some((at, it?))).collect();
        for step in progress.values().flat_map(|progress| &progress.timing_dependent) {
            facts.mixed.entry(step.clone()).or_insert(Mixture::Idleness);
        }

        let mut by_topic: BTreeMap<&Topic, Vec<Partition>> = BTreeMap::new();
        for input in progress.keys().filter(|input| !repartitions.contains(&input.topic)) {
            by_topic.entry(&input.topic).or_default().push(input.clone());
        }
        for (topic, partitions) in by_topic {
            // A replay begins where the topology first read, whatever the source's `start` says.
            let expired = self.expired_in(topology, topic, &partitions, Start::Earliest, None).await?;
            facts.gone.extend(summarize(&expired).map(|cause| (topic.clone(), cause)));
            if self.topic_info(topic).await?.is_some_and(|info| info.rules.needs_key) {
                facts.compacted.insert(topic.clone());
            }
        }
        for (step, retained) in &mut facts.retained {
            if let Some((at, logic)) = entry.retained_at.get(step).zip(retained.logic.as_ref()) {
                retained.gone = self.gone_since(&at.build, logic, &progress).await?;
            }
        }

        // A description of release 0.1.0 has no windows, but a window that keeps its shape has the new plan's.
        let recorded = description.filter(|description| description.logic.is_some());
        let description = recorded.or_else(|| plan.map(|plan| Arc::clone(plan.description())));
        for (id, step) in description.iter().flat_map(|it| &it.logic).flat_map(|logic| &logic.steps) {
            if let Some(plan) = plan.filter(|_| step.topics.iter().any(|topic| facts.gone.contains_key(topic))) {
                let whole_from = self.whole_from(plan, id, step, &progress).await?;
                facts.whole_from.extend(whole_from.map(|time| (id.clone(), time)));
            }
        }
        Ok(facts)
    }

    /// What the input of a removed step has lost since the offsets that are kept under the name `build`.
    async fn gone_since(
        &self,
        build: &Name,
        step: &StepLogic,
        running: &BTreeMap<Partition, Progress>,
    ) -> Result<Option<String>> {
        let mut inputs = self.progress.inputs_of(build).await?;
        inputs.retain(|input| step.topics.contains(&input.topic));
        for (input, kept) in inputs.iter().zip(self.progress.read(build, &inputs).await?) {
            let (Some(kept), topic) = (kept, &input.topic) else { continue };
            let Some(info) = self.topic_info(topic).await?.filter(|info| is_same_topic(info, &kept)) else {
                return Ok(Some(format!("topic `{topic}` was deleted")));
            };
            let has_read_on = running.get(input).is_some_and(|progress| progress.next > kept.next);
            if info.rules.needs_key && step.history.contains(topic) && has_read_on {
                return Ok(Some(format!(
                    "topic `{topic}` is compacted, so it may have only the last record of each key"
                )));
            }
            let is_only_compacted = info.rules.needs_key && info.retention.and_then(|age| age.millis()).is_none();
            let earliest = self.source.offset(input, Position::Earliest).await?;
            if earliest > kept.next && !is_only_compacted {
                return Ok(Some(format!("{input} has lost offsets {} to {}", kept.next, earliest.0 - 1)));
            }
        }
        Ok(None)
    }

    /// B3: the event time from which the input of the windowed step `id` is whole, if all its open windows begin then
    /// or later.
    ///
    /// The times of lost records are unknown. But none was more than the grace ahead of the first record that is left,
    /// unless that record was late, and none was ahead of its partition's watermark.
    async fn whole_from(
        &self,
        plan: &Plan,
        id: &Name,
        step: &StepLogic,
        progress: &BTreeMap<Partition, Progress>,
    ) -> Result<Option<Millis>> {
        let watermarks = progress.values().flat_map(|progress| &progress.steps).filter(|(step, _)| step == id);
        let watermark = watermarks.map(|(_, watermark)| *watermark).min();
        let Some((first_open, grace)) = step.span.as_ref().zip(watermark).and_then(first_open_window) else {
            return Ok(None);
        };
        let mut whole_from = Millis::MIN;
        for (input, progress) in progress.iter().filter(|(input, _)| step.topics.contains(&input.topic)) {
            if !self.topic_info(&input.topic).await?.is_some_and(|info| is_same_topic(&info, progress)) {
                return Ok(None);
            }
            let earliest = self.source.offset(input, Position::Earliest).await?;
            if earliest == Offset(0) {
                continue;
            }
            let first = self.event_time_at(plan, input, earliest).await?;
            let Some(latest_lost) =
                first.map(|time| time.saturating_add(grace)).into_iter().chain(progress.watermark).min()
            else {
                continue;
            };
            whole_from = whole_from.max(latest_lost.saturating_add(1));
        }
        Ok((Millis::MIN < whole_from && whole_from <= first_open).then_some(whole_from))
    }

    /// The event time of the first record from `offset` on, if there is one and it can be read.
    async fn event_time_at(&self, plan: &Plan, input: &Partition, offset: Offset) -> Result<Option<Millis>> {
        let fetch = Fetch { partition: input.clone(), from: offset, max_bytes: FIRST_RECORD_BYTES, wait: false };
        let chunk = match self.source.fetch(fetch).await {
            Err(error) if error.recovery == Recovery::OutOfRange => return Ok(None),
            chunk => chunk?,
        };
        let first = chunk.records().next().and_then(|record| record.ok());
        Ok(first.and_then(|record| plan.event_time_of(input, &record)))
    }

    /// `None` if the topic does not exist.
    pub(crate) async fn topic_info(&self, topic: &Topic) -> Result<Option<TopicInfo>> {
        match self.metadata.describe(vec![topic.clone()]).await {
            Err(error) if error.recovery == Recovery::MissingTopic => Ok(None),
            infos => Ok(infos?.pop()),
        }
    }
}

/// Whether progress under `topic` is that of a user's topic. Generators and first reads have a `:` in their names,
/// which no topic can have.
fn is_source(topic: &Topic, internal: &InternalTopics) -> bool {
    !internal.includes(topic) && Topic::parse(topic.as_str()).is_ok()
}

/// An old broker reports no topic id.
pub fn is_same_topic(info: &TopicInfo, progress: &Progress) -> bool {
    info.id == progress.topic_id || [info.id, progress.topic_id].contains(&TopicId::default())
}

/// The earliest start of a window that is open at `watermark`, and the grace. A session may have begun at any time.
fn first_open_window((span, watermark): (&TimeSpan, Millis)) -> Option<(Millis, Millis)> {
    match *span {
        TimeSpan::Fixed { size, every, zone: None, grace } => {
            let last_closed = watermark.saturating_sub(grace + size);
            Some((last_closed.div_euclid(every).saturating_add(1).saturating_mul(every), grace))
        }
        TimeSpan::Fixed { size, grace, .. } | TimeSpan::Sliding { size, grace } => {
            Some((watermark.saturating_sub(grace + size), grace))
        }
        TimeSpan::Session { .. } | TimeSpan::Join { .. } | TimeSpan::Dedupe { .. } => None,
    }
}

/// The first of what the partitions of one topic have lost, and how many others there are.
fn summarize(expired: &[String]) -> Option<String> {
    let (first, others) = expired.split_first()?;
    Some(match others.len() {
        0 => first.clone(),
        1 => format!("{first}, and another partition has lost some too"),
        count => format!("{first}, and {count} other partitions have lost some too"),
    })
}
