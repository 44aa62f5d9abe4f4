//! Puts the records of several partitions into event-time order, for the `fold`, `dedupe` or `call` that follows.
//!
//! Records wait in a queue, sorted by their [`OrderKey`]. Only the task can find out how far the other partitions have
//! been read, so the task says up to which key records may leave. The step's watermark is held back with the records: a
//! timeout must not fire while an event that would have postponed it is still in the queue.

mod queue;

use serde::{Deserialize, Serialize};

use super::repartition::PackedRecord;
use super::{Advance, KeyUse, Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::record::binary;
use anabranch_types::batch::HeadersBuf;
use anabranch_types::{Millis, Offset, OrderKey, Topic};
use queue::ReorderQueue;

/// What a task and one of its [`Reorder`] nodes tell each other.
#[derive(Clone, Debug, Default)]
pub struct ReorderControl {
    /// From the task: all records come in order, so none need wait.
    pub is_in_order: bool,
    /// From the task: the records before this key may leave now.
    pub limit: Option<OrderKey>,
    /// From the task: the topic of each [rank](OrderKey::topic), or None for a generator.
    pub topics: Vec<Option<Topic>>,
    /// From the task: how long its sources may be silent before they are idle.
    pub idle_after: Millis,
    /// No partition is expected to bring a record with a watermark before this time. Either the slowest partition has
    /// passed the time, or the time is so long ago that a live partition would have sent the record by now.
    pub complete_until: Millis,
    /// How many records wait.
    pub waiting: u64,
    /// The lowest and highest keys among them.
    pub range: Option<(OrderKey, OrderKey)>,
    /// The first thing that waits: a limit above this key would let a record leave, or the watermark move. None if
    /// nothing waits for the task.
    pub first_blocked: Option<OrderKey>,
}

/// A record as the queue keeps it.
#[derive(Serialize, Deserialize)]
struct QueuedRecord<'a> {
    key: Option<&'a [u8]>,
    headers: Vec<(&'a [u8], Option<&'a [u8]>)>,
    packed: PackedRecord<'a>,
}

/// The operator that holds the queue. It shares the state of the step that follows.
#[derive(Clone)]
pub struct Reorder {
    queue: ReorderQueue,
    /// The watermark that the step after it has been given.
    output_watermark: Millis,
    first_blocked: Option<OrderKey>,
    value: Vec<u8>,
    buffer: Vec<u8>,
    headers: HeadersBuf,
}

impl Default for Reorder {
    fn default() -> Self {
        let (queue, value, buffer, headers) = Default::default();
        Self { queue, output_watermark: Millis::MIN, first_blocked: None, value, buffer, headers }
    }
}

impl Reorder {
    fn enqueue(&mut self, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let waiting = QueuedRecord {
            key: record.key,
            headers: record.headers.iter().collect(),
            packed: PackedRecord::of(record, &mut self.value)?,
        };
        self.buffer.clear();
        binary::put(&waiting, &mut self.buffer);
        cx.spend_on_bytes(self.buffer.len())?;
        cx.check_room_for(self.buffer.len() + queue::MAX_OVERHEAD_BYTES)?;
        cx.shared.queued_bytes += self.queue.push(cx.order_of(record), &self.buffer);
        Ok(())
    }

    /// Emits the records before `limit`. Returns false if the quota ran out.
    fn release(&mut self, limit: OrderKey, cx: &mut OperatorContext<'_>) -> Result<bool, OperatorError> {
        while self.queue.first().is_some_and(|first| first < limit) {
            if cx.quota_left() == 0 {
                return Ok(false);
            }
            cx.spend_quota();
            let popped = self.queue.pop(&mut self.buffer, cx.state_mut())?;
            let (order, loaded_bytes) = popped.ok_or_else(|| damaged(cx))?;
            cx.shared.queued_bytes += loaded_bytes;
            let QueuedRecord { key, headers, packed } = postcard::from_bytes(&self.buffer).map_err(|_| damaged(cx))?;
            self.headers.clear();
            headers.into_iter().for_each(|(name, value)| self.headers.push(name, value));
            point_at_source(order, cx);
            let emitted = packed.unpack((key, self.headers.as_wire()), Some(&order), |record| {
                if let Some(failure) = cx.shared.over_budget.take() {
                    return cx.apply_policy(record, *failure);
                }
                // A replay can stop just before a record leaves the queue, as it can before an input record.
                cx.shared.can_replay_record = true;
                let emitted = cx.emit(record);
                cx.shared.can_replay_record = false;
                emitted
            });
            emitted.map_err(|_| damaged(cx))??;
        }
        Ok(true)
    }
}

/// Makes errors name the record in its source topic. The copy in a repartition topic may be trimmed while the record
/// waits.
fn point_at_source(order: OrderKey, cx: &mut OperatorContext<'_>) {
    let (state, shared) = (cx.state_index(), &mut *cx.shared);
    if let Some(Some(topic)) = shared.reorders[state].topics.get(order.topic as usize)
        && order.offset >= Offset(0)
    {
        if shared.position.partition.topic != *topic {
            shared.position.partition.topic = topic.clone();
        }
        (shared.position.partition.index, shared.position.offset) = (order.partition, order.offset);
    }
}

fn damaged(cx: &OperatorContext<'_>) -> OperatorError {
    cx.stop("the records that wait for this step are damaged; does something else write to its changelog?")
}

impl Operator for Reorder {
    fn prepare(&mut self, after: Needs) -> Needs {
        after
    }

    fn open(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        Ok(self.queue.open(cx.state_mut())?)
    }

    fn key_use(&self) -> KeyUse<'_> {
        KeyUse::Keeps
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        // An edit can leave records here from a time when there were several partitions.
        if cx.shared.reorders[cx.state_index()].is_in_order && self.queue.is_empty() {
            return cx.emit(record);
        }
        record.retrying_without_original(cx.shared.level, |record| self.enqueue(record, cx))
    }

    fn advance(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        let (state, watermark) = (cx.state_index(), cx.watermark().time);
        let ReorderControl { is_in_order, limit, idle_after, .. } = cx.shared.reorders[state];
        cx.shared.reorders[state].complete_until = watermark.max(cx.shared.now.saturating_sub(idle_after));
        // An earlier step of this task may hold records too, which the task's limit takes no account of.
        let held_before = if is_in_order { OrderKey::LAST } else { cx.held_before() };
        let limit = if is_in_order { Some(OrderKey::LAST) } else { limit };

        let mut done = true;
        if let Some(limit) = limit.map(|limit| limit.min(held_before)) {
            done = self.release(limit, cx)?;
            let reached = self.queue.first().map_or(limit, |first| first.min(limit));
            self.output_watermark = self.output_watermark.max(watermark.min(reached.watermark));
        }

        // Even with an empty queue, a watermark that is held back needs a new limit from the task.
        let for_watermark = (self.output_watermark < watermark).then_some(OrderKey::last_at(self.output_watermark));
        self.first_blocked = self.queue.first().into_iter().chain(for_watermark).min();
        let control = &mut cx.shared.reorders[state];
        control.first_blocked = self.first_blocked.filter(|first_blocked| *first_blocked < held_before);
        (control.waiting, control.range) = (self.queue.len(), self.queue.range());
        Ok(Advance { output_watermark: self.output_watermark, done })
    }

    fn earliest_result(&mut self, _: &mut OperatorContext<'_>) -> Result<Option<Millis>, OperatorError> {
        Ok(self.first_blocked.map(|_| self.output_watermark))
    }

    fn held(&self) -> Option<OrderKey> {
        self.first_blocked
    }

    fn save(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let max_bytes = cx.shared.max_changelog_bytes;
        Ok(self.queue.save(max_bytes, cx.state_mut())?)
    }
}
