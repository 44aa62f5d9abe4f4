//! Counts the input that a reset would read again, or would pass over.

use std::collections::BTreeMap;

use super::RuntimeContext;
use super::metadata::start_position;
use anabranch_coordination::ResetTo;
use anabranch_engine::definition::Start;
use anabranch_log::{Recovery, Result};
use anabranch_types::{Name, Topic};

impl RuntimeContext {
    /// For each topic in which `topology` has progress: how many offsets a reset to `to` moves back, and how many forward.
    pub async fn moved_by_reset(&self, topology: &Name, to: Option<ResetTo>) -> Result<BTreeMap<Topic, (u64, u64)>> {
        let layout = self.catalog(|catalog| catalog.layout(catalog.entry(topology)?.layout).cloned());
        let plan = self.instance.lock().plan(topology).cloned();
        let (progress, mut moves) = (self.progress.all_of(topology).await?, BTreeMap::new());
        for topic in layout.iter().flat_map(|layout| layout.topics()) {
            let read: Vec<_> = progress.iter().filter(|(partition, _)| partition.topic == *topic).collect();
            let Some((_, first)) = read.first() else { continue };
            let source = plan.as_ref().and_then(|plan| plan.source_of(topic));
            let start = start_position(source.map_or(Start::Earliest, |source| source.start));
            let position = to.filter(|_| first.table.is_none()).map_or(start, Into::into);
            let partitions = read.iter().map(|(partition, _)| (*partition).clone()).collect();
            let starts = match self.source.offsets(partitions, position).await {
                Err(error) if error.recovery == Recovery::MissingTopic => continue,
                starts => starts?,
            };
            let pairs = || starts.iter().zip(read.iter().map(|(_, progress)| progress.next));
            let back = pairs().map(|(start, next)| start.distance_to(next)).sum();
            moves.insert(topic.clone(), (back, pairs().map(|(start, next)| next.distance_to(*start)).sum()));
        }
        Ok(moves)
    }
}
