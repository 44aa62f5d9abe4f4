//! How far a topology has read one partition, and what time it had reached there.

use serde::{Deserialize, Serialize};

use super::{Millis, Name, Offset, OrderKey, Timestamps, TopicId, Watermark};

/// Committed with the output and state that it led to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The topic that `next` is an offset of.
    pub topic_id: TopicId,
    /// The first offset that has not been processed.
    pub next: Offset,
    /// Of a source: the highest event time read, if any.
    pub watermark: Option<Millis>,
    /// Of a repartition topic: the last watermark that each upstream task sent, by port and then by task.
    pub upstream: Vec<Vec<Watermark>>,
    /// Of a task's first input: the watermarks of its steps, which idleness may have moved past their inputs'.
    pub steps: Vec<(Name, Millis)>,
    /// Of a repartition topic: the upstream tasks that have loaded their inputs, each with its port, in order.
    pub loaded: Vec<(u8, u32)>,
    /// Of a table's topic: a digest of the state that its rows went into.
    pub table: Option<u64>,
    /// By the id of a repartition topic on the way to a step that depends on order: the lowest key that the task's
    /// steps still hold back from it.
    pub held: Vec<(Name, OrderKey)>,
    /// By step: how many records that the task has read still wait for their turn.
    pub waiting: Vec<(Name, u64)>,
    pub timestamps: Timestamps,
}
