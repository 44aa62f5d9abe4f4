//! What the catalog records of a topology's redrives.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use anabranch_types::{DeadLetterOffsets, Name, Offset, Topic, TopicId};

/// Which of a topology's dead letters are done with, and which its tasks are to redrive now. Any instance may write this
/// record. That is safe because each task's progress also says how far that task has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Redrives {
    pub topology: Name,
    /// For each topic that has held its dead letters: the earlier letters were redriven, or were written before a reset
    /// or by a topology that was purged.
    pub passed: BTreeMap<Topic, DeadLetterOffsets>,
    /// The letters up to here are being redriven.
    pub pending: Option<(Topic, DeadLetterOffsets)>,
}

impl Redrives {
    pub fn none(topology: &Name) -> Self {
        Self { topology: topology.clone(), passed: BTreeMap::new(), pending: None }
    }

    /// The first offset in a partition of `topic` that a redrive has to look at.
    pub fn first_offset(&self, topic: &Topic, topic_id: TopicId, partition: u32) -> Offset {
        self.passed.get(topic).map_or(Offset(0), |passed| passed.get(topic_id, partition))
    }

    /// Whether no letter of `topic` before `ends` is left to redrive.
    pub fn has_passed(&self, topic: &Topic, ends: &DeadLetterOffsets) -> bool {
        (0..).zip(&ends.offsets).all(|(partition, end)| self.first_offset(topic, ends.topic_id, partition) >= *end)
    }

    /// Notes that the letters of `topic` before `ends` are done with, and that no redrive is pending.
    pub fn passing(mut self, topic: &Topic, ends: &DeadLetterOffsets) -> Self {
        let passed = self.passed.entry(topic.clone()).or_default();
        (0..).zip(&ends.offsets).for_each(|(partition, end)| passed.raise(ends.topic_id, partition, *end));
        Self { pending: None, ..self }
    }
}
