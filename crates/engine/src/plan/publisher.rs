//! Plans the publisher of a rebuild, and says which staging topics the other tasks write.

use super::Plan;
use anabranch_types::{InternalTopics, Name, RebuildDuty, Topic, publisher_id};

impl Plan {
    /// The staging topics that a task of `stage` writes under `duty`, each with its partition count. They are created
    /// as repartition topics.
    pub fn staging_topics(&self, stage: &Name, duty: &RebuildDuty, names: &InternalTopics) -> Vec<(Topic, u32)> {
        let staged = self.outputs(stage).filter(|output| duty.scope.published().any(|topic| *topic == output.topic));
        let partitions = |output| duty.publisher.tasks_of(&publisher_id(output));
        staged.map(|output| (names.staging(&duty.build, &output.topic), partitions(&output.topic))).collect()
    }
}
