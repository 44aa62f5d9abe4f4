//! Moves records to the task that owns their key, and watermarks to every task.
//!
//! A watermark promises that all records before it have been sent. So it travels at the end of an epoch's records, once
//! every earlier step has flushed, and not on each record: one that was combined or emitted in a slice could otherwise
//! overtake others that its watermark covers.

mod envelope;

pub use envelope::{Content, Envelope, Packed};

use super::{Advance, Context, Fault, Needs, Operator, OrderUse, Port, Record, Workspace};
use crate::record::ValueError;
use anabranch_types::batch::WireHeaders;
use anabranch_types::{Millis, Name, Watermark};

/// Writes [`Content::Loaded`] to every partition of `output`.
pub fn announce_loaded(output: usize, port: Port, work: &mut Workspace) -> Result<(), Fault> {
    let mut buffer = Vec::new();
    Envelope::new(port.0, work.task.partition, Content::Loaded).encode(&mut buffer);
    for partition in 0..work.outbox.partitions(output) {
        work.outbox.write(output, partition, work.now, None, Some(&buffer), WireHeaders::default())?;
    }
    Ok(())
}

/// Writes [`Content::Handover`] to one partition of `output`.
pub fn hand_over(
    (output, partition): (usize, u32),
    step: &Name,
    key: Option<&[u8]>,
    message: &[u8],
    work: &mut Workspace,
) -> Result<(), ValueError> {
    let (mut buffer, content) = (Vec::new(), Content::Handover { step: step.as_str(), message });
    Envelope::new(0, work.task.partition, content).encode(&mut buffer);
    work.outbox.write(output, partition, work.now, key, Some(&buffer), WireHeaders::default())
}

/// The sending half.
#[derive(Clone)]
pub struct Sender {
    port: Port,
    /// Each record goes to the partition that its attachment begins with, and not to that of its key.
    replies: bool,
    /// Picks the records that go to every partition.
    is_for_all: Option<fn(&Record<'_>) -> bool>,
    /// Whether any step beyond the repartition uses time.
    sends_watermarks: bool,
    destinations: Vec<Destination>,
    /// The step's watermark at the last advance.
    watermark: Watermark,
    /// No watermark goes without data before this wall-clock time.
    lone_after: Millis,
    value: Vec<u8>,
    buffer: Vec<u8>,
}

#[derive(Clone)]
struct Destination {
    /// What it knows of this task's watermark.
    told: Watermark,
    has_data: bool,
}

impl Sender {
    pub fn new(port: Port) -> Self {
        let (destinations, value, buffer) = Default::default();
        let (watermark, lone_after) = (Watermark::START, Millis::MIN);
        Self {
            port,
            replies: false,
            is_for_all: None,
            sends_watermarks: false,
            destinations,
            watermark,
            lone_after,
            value,
            buffer,
        }
    }

    /// For the answers to records that named their partition, in four bytes.
    pub fn replying() -> Self {
        Self { replies: true, ..Self::new(Port::default()) }
    }

    pub fn broadcasting(is_for_all: fn(&Record<'_>) -> bool) -> Self {
        Self { is_for_all: Some(is_for_all), ..Self::new(Port::default()) }
    }

    fn send_to_all(&mut self, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let (now, output) = (cx.work.now, cx.output());
        for partition in 0..cx.work.outbox.partitions(output) {
            cx.work.outbox.write(output, partition, now, record.key, Some(&self.buffer), record.headers)?;
        }
        for destination in &mut self.destinations {
            (destination.has_data, destination.told.idle) = (true, false);
        }
        Ok(())
    }

    #[inline]
    fn send_buffer(&mut self, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        if self.is_for_all.is_some_and(|is_for_all| is_for_all(record)) {
            return self.send_to_all(record, cx);
        }
        let (now, value) = (cx.work.now, Some(&self.buffer[..]));
        let partition = match record.attachment.first_chunk().filter(|_| self.replies) {
            Some(home) => {
                let output = cx.output();
                let partition = cx.work.outbox.place(output, None, u32::from_be_bytes(*home));
                cx.work.outbox.write(output, partition, now, record.key, value, record.headers).map(|()| partition)?
            }
            None => cx.write(now, record.key, value, record.headers)?,
        };
        if let Some(destination) = self.destinations.get_mut(partition as usize) {
            // A record tells its reader that the sender is not idle.
            (destination.has_data, destination.told.idle) = (true, false);
        }
        Ok(())
    }
}

impl Operator for Sender {
    fn prepare(&mut self, after: Needs) -> Needs {
        self.sends_watermarks = after.time;
        Needs { time: after.time, ..Needs::default() }
    }

    fn open(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        if self.sends_watermarks {
            let partitions = cx.work.outbox.partitions(cx.output()) as usize;
            self.destinations = vec![Destination { told: Watermark::START, has_data: false }; partitions];
        }
        Ok(())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let order = (cx.order_use() != OrderUse::None).then(|| cx.order_of(record));
        record.retrying_without_original(|record| {
            let content = Content::Record(Packed::of(record, &mut self.value)?);
            Envelope { port: self.port.0, task: cx.work.task.partition, content, order }.encode(&mut self.buffer);
            self.send_buffer(record, cx)
        })
    }

    fn retire(&mut self, _: Port, row: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let content = Content::Retired { time: row.time, attachment: row.attachment };
        Envelope::new(self.port.0, cx.work.task.partition, content).encode(&mut self.buffer);
        self.send_buffer(row, cx)
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Advance, Fault> {
        self.watermark = cx.watermark();
        Ok(Advance { passed: self.watermark.time, done: true })
    }

    fn flush(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        let (watermark, now, output) = (cx.watermark(), cx.work.now, cx.output());
        // A task that heard the watermark later than the others would give its results too late to be merged with theirs.
        let tells_all = cx.order_use() == OrderUse::KeysAndWatermarks && self.destinations.iter().any(|it| it.has_data);
        let may_go_alone = now >= self.lone_after;
        Envelope::new(self.port.0, cx.work.task.partition, Content::Watermark(watermark)).encode(&mut self.buffer);
        for (partition, destination) in (0..).zip(&mut self.destinations) {
            let rides = std::mem::take(&mut destination.has_data) || tells_all;
            if destination.told == watermark || !(rides || may_go_alone) {
                continue;
            }
            let written =
                cx.work.outbox.write(output, partition, now, None, Some(&self.buffer), WireHeaders::default());
            written.map_err(|error| cx.stop(error))?;
            destination.told = watermark;
            if !rides {
                self.lone_after = now + cx.work.lone_watermark_interval;
            }
        }
        Ok(())
    }

    fn flush_at(&self) -> Option<Millis> {
        // One that has data will be told when that is sealed.
        let waits = |destination: &Destination| destination.told != self.watermark && !destination.has_data;
        self.destinations.iter().any(waits).then_some(self.lone_after)
    }
}
