//! Finds the input that a topology's state was built from, and that a reset could not read again.

use std::collections::BTreeSet;

use super::RuntimeContext;
use super::metadata::start_position;
use super::replay_facts::is_same_topic;
use anabranch_coordination::ResetTo;
use anabranch_engine::definition::Start;
use anabranch_log::{Position, Result};
use anabranch_types::{Input, InternalTopics, Layout, Name, Offset, Partition, Topic};

impl RuntimeContext {
    /// Describes each piece of input that a reset of `topology` to the position `to` could not read again. Records
    /// before that position are left out on purpose, and so are not listed.
    pub async fn expired_input(&self, topology: &Name, to: Option<ResetTo>) -> Result<Vec<String>> {
        let layout = self.catalog(|catalog| catalog.layout(catalog.entry(topology)?.layout).cloned());
        let plan = self.instance.lock().plan(topology).cloned();
        let read = self.progress.inputs_of(topology).await?;
        let mut expired = Vec::new();
        for topic in layout.iter().flat_map(|layout| inputs_of_state(layout)) {
            // Without the file the source's `start` is unknown, so assume that all of the topic is needed.
            let source = plan.as_ref().and_then(|plan| plan.source_of(topic));
            let start = source.map_or(Start::Earliest, |source| source.start);
            let partitions: Vec<_> = read.iter().filter(|partition| partition.topic == *topic).cloned().collect();
            expired.extend(self.expired_in(topology, topic, &partitions, start, to).await?);
        }
        Ok(expired)
    }

    /// Like [`Self::expired_input`], for the `partitions` of one topic in which the topology has progress.
    pub(crate) async fn expired_in(
        &self,
        topology: &Name,
        topic: &Topic,
        partitions: &[Partition],
        start: Start,
        to: Option<ResetTo>,
    ) -> Result<Vec<String>> {
        let marks: Vec<_> =
            partitions.iter().map(|at| Partition::new(&InternalTopics::first_read(topic), at.index)).collect();
        let (progress, firsts) =
            tokio::try_join!(self.progress.read(topology, partitions), self.progress.read(topology, &marks))?;
        let info = self.topic_info(topic).await?;
        let mut expired = Vec::new();
        for ((partition, progress), first) in partitions.iter().zip(progress).zip(firsts) {
            let first = first.map_or(Offset(0), |first| first.next);
            // A partition from which nothing was read has added nothing to the state.
            let Some(progress) = progress.filter(|progress| progress.next > first) else { continue };
            let is_table = progress.table.is_some();
            let position = to.filter(|_| !is_table).map_or(start_position(start), Into::into);
            if position == Position::Latest {
                continue;
            }
            let Some(info) = info.as_ref().filter(|info| is_same_topic(info, &progress)) else {
                return Ok(vec![format!("topic `{topic}` was deleted")]);
            };
            // Offsets do not show which events compaction has removed.
            if !is_table && info.rules.needs_key {
                return Ok(vec![format!(
                    "topic `{topic}` is compacted, so it may have only the last event of each key"
                )]);
            }
            // Compaction alone moves a topic's start only past rows that later ones have replaced.
            if is_table && info.rules.needs_key && info.retention.and_then(|age| age.millis()).is_none() {
                continue;
            }
            // A reset to a time misses nothing if the partition still has a record from before that time.
            let from = self.source.offset(partition, position).await?;
            let earliest = self.source.offset(partition, Position::Earliest).await?;
            if earliest > first && from <= earliest {
                let last = earliest.min(progress.next).0 - 1;
                expired.push(format!("{partition} has lost offsets {first} to {last}"));
            }
        }
        Ok(expired)
    }
}

/// The topics from outside whose records can reach a stateful step.
fn inputs_of_state(layout: &Layout) -> BTreeSet<&Topic> {
    // A stage that feeds a repartition counts too, since records are repartitioned only for a stateful step.
    let stages = layout.stages.values().filter(|stage| !stage.state.is_empty() || !stage.feeds.is_empty());
    stages.flat_map(|stage| &stage.inputs).filter_map(Input::topic).collect()
}
