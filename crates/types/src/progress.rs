//! How far a topology has read one partition, and the watermarks that it had reached there.

use serde::{Deserialize, Serialize};

use super::{DeadLetterOffsets, Millis, Name, Offset, OrderKey, RowScan, TimestampTracker, TopicId, Watermark};

/// A checkpoint of one input partition. It plays the part of a consumer's committed offset, and is committed in the
/// same transaction as the output and state that the input produced.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The topic that `next` is an offset of.
    pub topic_id: TopicId,
    /// The first offset that has not been processed.
    pub next: Offset,
    /// For a source: the partition's watermark, once it has one.
    pub watermark: Option<Millis>,
    /// For a repartition topic: the last watermark that each upstream task sent, by port and then by task.
    pub upstream: Vec<Vec<Watermark>>,
    /// For a task's first input: the watermarks of the task's steps, which can be ahead of the inputs' after idleness.
    pub steps: Vec<(Name, Millis)>,
    /// For a repartition topic: the upstream tasks that have loaded their inputs, each with its port, in order.
    pub loaded: Vec<(u8, u32)>,
    /// For a table's topic: a digest of the state that the rows went into.
    pub table: Option<u64>,
    /// For each repartition topic that leads to a step which depends on order: the lowest key that the task's steps
    /// still buffer, and so have not written to that topic.
    pub held: Vec<(Name, OrderKey)>,
    /// For each step: how many records the task has read that are still buffered for event-time order.
    pub waiting: Vec<(Name, u64)>,
    pub timestamps: TimestampTracker,
    /// From a switch until the task's first commit: a digest of each step that the rebuild gives all its rows, and that
    /// therefore needs no backfill.
    pub filled: Vec<u64>,
    /// For a task's first input during a rebuild: how far the task has scanned its rows.
    pub scan: Option<Box<RowScan>>,
    /// B5: the offsets that `skip` has passed over, as ranges in order. Each range excludes its end.
    pub skipped: Vec<(Offset, Offset)>,
    /// B2: for a task's first input, the steps whose state depends on when they ran, because of idleness.
    pub timing_dependent: Vec<Name>,
    /// For the first input of a candidate or witness task: a digest of the old version's progress, once the task has
    /// followed that exactly.
    pub finished: Option<u64>,
    /// For a repartition topic of a candidate or witness: each upstream task's port and number, and the last such digest
    /// for which it has sent every record.
    pub followed: Vec<(u8, u32, u64)>,
    /// For a task's first input during a rebuild: what the steps hold back, where their watermarks do not tell.
    pub open: Vec<OpenWork>,
    /// For the old version while a switch is near: in a merged topic, or in a repartition topic whose reader has failed.
    pub catch_up: Option<CatchUp>,
    /// How far the task that reads this input has redriven the topology's dead letters.
    pub redriven: Option<Box<DeadLetterOffsets>>,
}

impl Progress {
    /// Whether the switch of a rebuild need not wait for this partition to reach `watermark`.
    pub fn has_caught_up_to(&self, watermark: Millis) -> bool {
        self.catch_up >= Some(CatchUp::To(watermark))
    }
}

/// B5: the results that a step with sessions, or a lookup at event time, has yet to emit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenWork {
    pub step: Name,
    /// No open session starts before this time. For a lookup: no event before this time has to wait for the table.
    pub from: Millis,
    /// The time that the table must pass for the first of the waiting events to leave.
    pub first_waiting: Option<Millis>,
}

/// B1: how far a partition has caught up with those that it is merged with. `Failed` sorts above every `To`, so the
/// switch does not wait for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CatchUp {
    /// It has read its records up to this watermark.
    To(Millis),
    /// Its task has failed, and reads no more.
    Failed,
}
