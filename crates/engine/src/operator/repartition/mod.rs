//! Sends records through a repartition topic to the task that owns their key, and watermarks to every task.
//!
//! A watermark promises that all records before it have been sent. So it is sent at a flush, after every upstream
//! operator has emitted what it buffered, and not with each record. Otherwise one record's watermark could overtake a
//! buffered record that the watermark covers.

mod envelope;

pub use envelope::{Content, Envelope, PackedRecord};

use super::{Advance, Needs, Operator, OperatorContext, OperatorError, OrderUse, Port, Record, TaskContext};
use crate::record::ValueError;
use anabranch_types::batch::WireHeaders;
use anabranch_types::{Millis, Name, Watermark};

/// Writes [`Content::Loaded`] to every partition of `output`.
pub fn announce_loaded(output: usize, port: Port, shared: &mut TaskContext) -> Result<(), OperatorError> {
    announce(output, port, Content::Loaded, shared)
}

fn announce(output: usize, port: Port, content: Content<'_>, shared: &mut TaskContext) -> Result<(), OperatorError> {
    let mut buffer = Vec::new();
    Envelope::new(port.0, shared.task.partition, content).encode(shared.level, &mut buffer);
    for partition in 0..shared.outbox.partitions(output) {
        shared.outbox.write(output, partition, shared.now, None, Some(&buffer), WireHeaders::default())?;
    }
    Ok(())
}

/// Writes [`Content::Handover`] to one partition of `output`.
pub fn hand_over(
    (output, partition): (usize, u32),
    step: &Name,
    key: Option<&[u8]>,
    message: &[u8],
    shared: &mut TaskContext,
) -> Result<(), ValueError> {
    let (mut buffer, content) = (Vec::new(), Content::Handover { step: step.as_str(), message });
    Envelope::new(0, shared.task.partition, content).encode(shared.level, &mut buffer);
    shared.outbox.write(output, partition, shared.now, key, Some(&buffer), WireHeaders::default())
}

/// The sending half of a repartition. The receiving half is in the task's input.
#[derive(Clone)]
pub struct RepartitionSender {
    port: Port,
    /// Whether each record goes to the partition that its attachment begins with, and not to that of its key.
    replies: bool,
    /// Picks the records that go to every partition.
    is_broadcast: Option<fn(&Record<'_>) -> bool>,
    /// Whether any step beyond the repartition uses time.
    sends_watermarks: bool,
    destinations: Vec<Destination>,
    /// The step's watermark at the last advance.
    watermark: Watermark,
    /// No watermark goes without data before this wall-clock time.
    next_standalone_at: Millis,
    /// The last round whose end the readers have been told of, if the task follows another version.
    announced_round: Option<u64>,
    value: Vec<u8>,
    buffer: Vec<u8>,
}

/// One partition of the repartition topic.
#[derive(Clone)]
struct Destination {
    /// What the partition's reader knows of this task's watermark.
    sent_watermark: Watermark,
    /// Whether records have been sent to it since the last flush.
    has_data: bool,
}

impl RepartitionSender {
    pub fn new(port: Port) -> Self {
        let (destinations, value, buffer) = Default::default();
        let (watermark, next_standalone_at) = (Watermark::START, Millis::MIN);
        Self {
            port,
            replies: false,
            is_broadcast: None,
            sends_watermarks: false,
            destinations,
            watermark,
            next_standalone_at,
            announced_round: None,
            value,
            buffer,
        }
    }

    /// A sender for answers, whose attachments begin with the partition to answer to, in four bytes.
    pub fn replying() -> Self {
        Self { replies: true, ..Self::new(Port::default()) }
    }

    /// A sender that sends the records picked by `is_broadcast` to every partition.
    pub fn broadcasting(is_broadcast: fn(&Record<'_>) -> bool) -> Self {
        Self { is_broadcast: Some(is_broadcast), ..Self::new(Port::default()) }
    }

    fn send_to_all(&mut self, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (now, output) = (cx.shared.now, cx.output());
        for partition in 0..cx.shared.outbox.partitions(output) {
            cx.shared.outbox.write(output, partition, now, record.key, Some(&self.buffer), record.headers)?;
        }
        for destination in &mut self.destinations {
            (destination.has_data, destination.sent_watermark.idle) = (true, false);
        }
        Ok(())
    }

    #[inline]
    fn send_buffer(&mut self, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        if self.is_broadcast.is_some_and(|is_broadcast| is_broadcast(record)) {
            return self.send_to_all(record, cx);
        }
        let (now, value) = (cx.shared.now, Some(&self.buffer[..]));
        let partition = match record.attachment.first_chunk().filter(|_| self.replies) {
            Some(home) => {
                let output = cx.output();
                let partition = cx.shared.outbox.choose_partition(output, None, u32::from_be_bytes(*home));
                cx.shared.outbox.write(output, partition, now, record.key, value, record.headers).map(|()| partition)?
            }
            None => cx.write(now, record.key, value, record.headers)?,
        };
        if let Some(destination) = self.destinations.get_mut(partition as usize) {
            // A record tells its reader that the sender is not idle.
            (destination.has_data, destination.sent_watermark.idle) = (true, false);
        }
        Ok(())
    }
}

impl Operator for RepartitionSender {
    fn prepare(&mut self, after: Needs) -> Needs {
        self.sends_watermarks = after.time;
        Needs { time: after.time, ..Needs::default() }
    }

    fn open(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        if self.sends_watermarks {
            let partitions = cx.shared.outbox.partitions(cx.output()) as usize;
            self.destinations = vec![Destination { sent_watermark: Watermark::START, has_data: false }; partitions];
        }
        Ok(())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let order = (cx.order_use() != OrderUse::None).then(|| cx.order_of(record));
        record.retrying_without_original(cx.shared.level, |record| {
            let content = Content::Record(PackedRecord::of(record, &mut self.value)?);
            Envelope { port: self.port.0, task: cx.shared.task.partition, content, order }
                .encode(cx.shared.level, &mut self.buffer);
            self.send_buffer(record, cx)
        })
    }

    fn retire(&mut self, _: Port, row: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let content = Content::Retired { time: row.time, attachment: row.attachment };
        Envelope::new(self.port.0, cx.shared.task.partition, content).encode(cx.shared.level, &mut self.buffer);
        self.send_buffer(row, cx)
    }

    fn advance(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        self.watermark = cx.watermark();
        // Every advance near a switch flushes, so nothing of the round can come after this.
        if let Some(round) = cx.completed_round().filter(|round| self.announced_round != Some(*round)) {
            announce(cx.output(), self.port, Content::Followed(round), cx.shared)?;
            self.announced_round = Some(round);
        }
        Ok(Advance { output_watermark: self.watermark.time, done: true })
    }

    fn flush(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (watermark, now, output) = (cx.watermark(), cx.shared.now, cx.output());
        // If downstream results are merged in event-time order, all tasks get the watermark together. A task that got
        // it later would emit its results too late for the merge.
        let sends_to_all =
            cx.order_use() == OrderUse::KeysAndWatermarks && self.destinations.iter().any(|it| it.has_data);
        let may_go_alone = now >= self.next_standalone_at || cx.shared.is_switching();
        Envelope::new(self.port.0, cx.shared.task.partition, Content::Watermark(watermark))
            .encode(cx.shared.level, &mut self.buffer);
        for (partition, destination) in (0..).zip(&mut self.destinations) {
            // A watermark that follows records costs little. One that goes alone needs a commit of its own, so those
            // are rate-limited.
            let follows_data = std::mem::take(&mut destination.has_data) || sends_to_all;
            if destination.sent_watermark == watermark || !(follows_data || may_go_alone) {
                continue;
            }
            let written =
                cx.shared.outbox.write(output, partition, now, None, Some(&self.buffer), WireHeaders::default());
            written.map_err(|error| cx.stop(error))?;
            destination.sent_watermark = watermark;
            if !follows_data {
                self.next_standalone_at = now + cx.shared.standalone_watermark_interval;
            }
        }
        Ok(())
    }

    fn flush_at(&self) -> Option<Millis> {
        // A destination with records gets the watermark when those records are sealed.
        let waits = |destination: &Destination| destination.sent_watermark != self.watermark && !destination.has_data;
        self.destinations.iter().any(waits).then_some(self.next_standalone_at)
    }
}
