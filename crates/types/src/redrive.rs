//! A position in a dead-letter topic, up to which letters have been redriven or are to be.

use serde::{Deserialize, Serialize};

use super::{Offset, Progress, TopicId};

/// One offset for each partition of a dead-letter topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetterOffsets {
    /// The topic that the offsets belong to.
    pub topic_id: TopicId,
    pub offsets: Vec<Offset>,
}

impl DeadLetterOffsets {
    /// The offset in `partition` of the topic with `topic_id`. It is 0 if these offsets say nothing of that.
    pub fn get(&self, topic_id: TopicId, partition: u32) -> Offset {
        self.offsets.get(partition as usize).copied().filter(|_| self.topic_id == topic_id).unwrap_or_default()
    }

    /// Raises the offset in `partition` to at least `offset`. The offsets of any other topic are forgotten.
    pub fn raise(&mut self, topic_id: TopicId, partition: u32, offset: Offset) {
        if std::mem::replace(&mut self.topic_id, topic_id) != topic_id {
            self.offsets.clear();
        }
        let at = partition as usize;
        self.offsets.resize(self.offsets.len().max(at + 1), Offset(0));
        self.offsets[at] = self.offsets[at].max(offset);
    }
}

impl Progress {
    /// The first offset in `partition` of the dead-letter topic that has not been redriven for this input.
    pub fn next_letter(&self, topic_id: TopicId, partition: u32) -> Offset {
        self.redriven.as_ref().map_or(Offset(0), |redriven| redriven.get(topic_id, partition))
    }
}
