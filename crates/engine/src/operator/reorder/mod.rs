//! Puts the records of several partitions into event-time order, for the `fold`, `dedupe` or `call` after it.
//!
//! Records wait in a queue, sorted by their [`OrderKey`]. Only the task can find out how far the other partitions have
//! been read, so it says up to which key they may leave. The step's watermark is held back with them: a timeout must not
//! fire while an event that would have put it off still waits.

mod queue;

use serde::{Deserialize, Serialize};

use super::repartition::Packed;
use super::{Advance, Context, Fault, KeyUse, Needs, Operator, Port, Record};
use crate::record::binary;
use anabranch_types::batch::HeadersBuf;
use anabranch_types::{Millis, Offset, OrderKey, Topic};
use queue::Queue;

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
    /// No partition is expected to bring a record with an earlier watermark: the slowest has passed this time, or it is so
    /// long ago that a live partition would have sent the record by now.
    pub complete_until: Millis,
    /// How many records wait.
    pub waiting: u64,
    /// The lowest and highest keys among them.
    pub range: Option<(OrderKey, OrderKey)>,
    /// A limit above this would let a record leave, or the watermark move.
    pub wanted: Option<OrderKey>,
}

/// A record as the queue keeps it.
#[derive(Serialize, Deserialize)]
struct Waiting<'a> {
    key: Option<&'a [u8]>,
    headers: Vec<(&'a [u8], Option<&'a [u8]>)>,
    packed: Packed<'a>,
}

#[derive(Clone)]
pub struct Reorder {
    queue: Queue,
    /// The watermark that the step after it has been given.
    passed: Millis,
    wanted: Option<OrderKey>,
    value: Vec<u8>,
    buffer: Vec<u8>,
    headers: HeadersBuf,
}

impl Default for Reorder {
    fn default() -> Self {
        let (queue, value, buffer, headers) = Default::default();
        Self { queue, passed: Millis::MIN, wanted: None, value, buffer, headers }
    }
}

impl Reorder {
    fn enqueue(&mut self, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let waiting = Waiting {
            key: record.key,
            headers: record.headers.iter().collect(),
            packed: Packed::of(record, &mut self.value)?,
        };
        self.buffer.clear();
        binary::put(&waiting, &mut self.buffer);
        cx.spend_on_bytes(self.buffer.len())?;
        cx.check_room_for(self.buffer.len() + queue::MAX_OVERHEAD_BYTES)?;
        cx.work.queued_bytes += self.queue.push(cx.order_of(record), &self.buffer);
        Ok(())
    }

    /// Emits the records before `limit`. Returns false if the turns ran out.
    fn release(&mut self, limit: OrderKey, cx: &mut Context<'_>) -> Result<bool, Fault> {
        while self.queue.first().is_some_and(|first| first < limit) {
            if cx.turns_left() == 0 {
                return Ok(false);
            }
            cx.take_turn();
            let popped = self.queue.pop(&mut self.buffer, cx.state_mut())?;
            let (order, loaded_bytes) = popped.ok_or_else(|| damaged(cx))?;
            cx.work.queued_bytes += loaded_bytes;
            let Waiting { key, headers, packed } = postcard::from_bytes(&self.buffer).map_err(|_| damaged(cx))?;
            self.headers.clear();
            headers.into_iter().for_each(|(name, value)| self.headers.push(name, value));
            blame(order, cx);
            let emitted = packed.unpack((key, self.headers.as_wire()), Some(&order), |record| {
                if let Some(failure) = cx.work.over_budget.take() {
                    return cx.apply_policy(record, *failure);
                }
                cx.work.can_take_back = true;
                let emitted = cx.emit(record);
                cx.work.can_take_back = false;
                emitted
            });
            emitted.map_err(|_| damaged(cx))??;
        }
        Ok(true)
    }
}

/// Makes errors name the source's record. Its copy in a repartition topic may be trimmed while it waits.
fn blame(order: OrderKey, cx: &mut Context<'_>) {
    let (state, work) = (cx.state_index(), &mut *cx.work);
    if let Some(Some(topic)) = work.reorders[state].topics.get(order.topic as usize)
        && order.offset >= Offset(0)
    {
        if work.reading.partition.topic != *topic {
            work.reading.partition.topic = topic.clone();
        }
        (work.reading.partition.index, work.reading.offset) = (order.partition, order.offset);
    }
}

fn damaged(cx: &Context<'_>) -> Fault {
    cx.stop("the records that wait for this step are damaged; does something else write to its changelog?")
}

impl Operator for Reorder {
    fn prepare(&mut self, after: Needs) -> Needs {
        after
    }

    fn open(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        Ok(self.queue.open(cx.state_mut())?)
    }

    fn key_use(&self) -> KeyUse<'_> {
        KeyUse::Keeps
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        // An edit can leave records here from a time when there were several partitions.
        if cx.work.reorders[cx.state_index()].is_in_order && self.queue.is_empty() {
            return cx.emit(record);
        }
        record.retrying_without_original(|record| self.enqueue(record, cx))
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Advance, Fault> {
        let (state, watermark) = (cx.state_index(), cx.watermark().time);
        let ReorderControl { is_in_order, limit, idle_after, .. } = cx.work.reorders[state];
        cx.work.reorders[state].complete_until = watermark.max(cx.work.now.saturating_sub(idle_after));
        // An earlier step of this task may hold records too, which the task's limit takes no account of.
        let held_before = if is_in_order { OrderKey::LAST } else { cx.held_before() };
        let limit = if is_in_order { Some(OrderKey::LAST) } else { limit };

        let mut done = true;
        if let Some(limit) = limit.map(|limit| limit.min(held_before)) {
            done = self.release(limit, cx)?;
            let reached = self.queue.first().map_or(limit, |first| first.min(limit));
            self.passed = self.passed.max(watermark.min(reached.watermark));
        }

        let for_watermark = (self.passed < watermark).then_some(OrderKey::last_at(self.passed));
        self.wanted = self.queue.first().into_iter().chain(for_watermark).min();
        let control = &mut cx.work.reorders[state];
        control.wanted = self.wanted.filter(|wanted| *wanted < held_before);
        (control.waiting, control.range) = (self.queue.len(), self.queue.range());
        Ok(Advance { passed: self.passed, done })
    }

    fn earliest_result(&mut self, _: &mut Context<'_>) -> Result<Option<Millis>, Fault> {
        Ok(self.wanted.map(|_| self.passed))
    }

    fn held(&self) -> Option<OrderKey> {
        self.wanted
    }

    fn save(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        let max_bytes = cx.work.max_changelog_bytes;
        Ok(self.queue.save(max_bytes, cx.state_mut())?)
    }
}
