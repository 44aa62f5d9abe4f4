//! The operators of a rebuild's publisher, each for one partition of an output and of that output's staging topic.
//!
//! Under `Compare` they only store what they read. Under `Publish` the task reads both partitions to their ends, and
//! then scans the stored keys once. The scan's position is committed with what it writes, so each part of the
//! difference is written exactly once.

mod dead_letters;
mod rows;

use serde::{Deserialize, Serialize};

pub use dead_letters::DeadLetterPublisher;
pub use rows::RowPublisher;

use super::{OperatorContext, OperatorError, Port};
use anabranch_types::batch::{HeadersBuf, WireHeaders};
use anabranch_types::{Millis, Topic};

/// The port for the records that the output has.
pub const PUBLISHED: Port = Port(0);
/// The port for the records of the staging topic.
pub const STAGED: Port = Port(1);

/// A staged record that is stored until its turn, without its key.
#[derive(Clone, Serialize, Deserialize)]
struct HeldRecord {
    time: Millis,
    value: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

impl HeldRecord {
    fn new(time: Millis, value: Option<&[u8]>, headers: WireHeaders<'_>) -> Self {
        let headers = headers.iter().map(|(name, value)| (name.to_vec(), value.map(Vec::from)));
        Self { time, value: value.map(Vec::from), headers: headers.collect() }
    }

    fn headers<'a>(&self, buffer: &'a mut HeadersBuf) -> WireHeaders<'a> {
        buffer.clear();
        self.headers.iter().for_each(|(name, value)| buffer.push(name, value.as_deref()));
        buffer.as_wire()
    }

    fn heap_bytes(&self) -> usize {
        let headers = self.headers.iter().map(|(name, value)| 64 + name.len() + value.as_ref().map_or(0, Vec::len));
        self.value.as_ref().map_or(0, Vec::len) + headers.sum::<usize>()
    }
}

/// Writes a record to `topic`, with the present time if the topic would refuse the record's own.
fn publish(
    topic: &Topic,
    time: Millis,
    (key, value): (Option<&[u8]>, Option<&[u8]>),
    headers: WireHeaders<'_>,
    cx: &mut OperatorContext<'_>,
) -> Result<(), OperatorError> {
    let output = cx.shared.outbox.find(topic).ok_or_else(|| cx.stop(format_args!("topic `{topic}` does not exist")))?;
    let (outbox, now) = (&mut cx.shared.outbox, cx.shared.now);
    let time = if outbox.rules(output).check_time(time, now).is_ok() { time } else { now };
    let partition = outbox.choose_partition(output, key, cx.shared.task.partition);
    outbox.write(output, partition, time, key, value, headers).map_err(|error| cx.stop(error))
}
