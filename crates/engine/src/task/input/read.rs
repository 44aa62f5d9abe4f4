//! Pushes an input's records into the graph, for one slice. This is also the receiving half of a repartition.

use super::InputPartition;
use crate::operator::repartition::{Content, Envelope};
use crate::operator::{Generator, Graph, NodeId, OperatorError, Record, TaskContext, TaskFailure};
use crate::plan::{EntryPoint, PortPlan};
use crate::state::WARM_KEYS;
use anabranch_types::batch::{WireHeaders, WireRecord};
use anabranch_types::{CatchUp, Millis, Offset, Partition, Progress, Watermark};

/// A slice ends early once its records have cost this many evaluation steps.
const SLICE_STEPS: usize = 250_000;
/// Decoding this much input counts as one step.
const BYTES_PER_STEP: usize = 16;

/// What a slice has used.
struct SliceUsage {
    records: usize,
    max_records: usize,
    steps: usize,
}

impl SliceUsage {
    /// Counts a record that has been processed, and returns whether there is room for another.
    #[inline]
    fn count(&mut self, bytes: Option<&[u8]>, shared: &TaskContext) -> bool {
        self.records += 1;
        self.steps += shared.budget.spent().min(SLICE_STEPS) + bytes.map_or(0, <[u8]>::len) / BYTES_PER_STEP;
        self.records < self.max_records && self.steps < SLICE_STEPS
    }
}

impl InputPartition {
    /// Whether the next record to be read is the one at this partition and offset.
    pub fn stands_at(&self, (partition, offset): &(Partition, Offset)) -> bool {
        (&self.partition, self.progress.next) == (partition, *offset)
    }

    /// Moves past the next record without processing it.
    pub fn pass_over(&mut self) -> Result<(), OperatorError> {
        let next = &mut self.progress.next;
        if self.schedule.is_some() {
            *next = next.next();
            return Ok(());
        }
        self.buffer.read(&self.partition, next, Offset(i64::MAX), |_| Ok(false))
    }

    /// Processes up to `max_records` before the offset `stop`, and returns how many. After an error, the progress
    /// stands at the record that failed.
    pub fn read(
        &mut self,
        max_records: usize,
        stop: Option<Offset>,
        graph: &mut Graph,
        shared: &mut TaskContext,
    ) -> Result<usize, OperatorError> {
        (shared.position, shared.can_replay_record) = (self.position(), true);
        shared.position.max_watermark = self.present_goal().map_or(Millis::MAX, |goal| goal.watermark);
        let limits = [self.pass_over_skipped()?, self.limit, stop, self.present_goal().map(|goal| goal.end)];
        let limit = limits.into_iter().flatten().min().unwrap_or(Offset(i64::MAX));
        let entry = match &self.entry_point {
            EntryPoint::Source { entry, .. } => Some(*entry),
            EntryPoint::Repartition(ports) => ports.first().map(|port| port.entry),
        };
        let mut slice = SliceUsage { records: 0, max_records, steps: 0 };
        // With a large state, records are read in small groups, and each group's keys are prefetched together so that
        // the CPU's cache misses overlap.
        loop {
            slice.max_records = max_records;
            let keyed = entry.and_then(|entry| graph.keyed_state(entry));
            if let Some((state, prefix)) = keyed.filter(|(at, _)| max_records > 1 && shared.states[*at].is_large()) {
                shared.states[state].warm(prefix, self.buffer.next_keys(WARM_KEYS));
                slice.max_records = max_records.min(slice.records + WARM_KEYS);
            }
            match self.read_slice(&mut slice, limit, graph, shared) {
                Err(OperatorError::PastMaxWatermark) => {
                    self.progress.catch_up = Some(CatchUp::To(shared.position.max_watermark));
                    shared.counters.records_in -= 1;
                    break;
                }
                outcome => outcome?,
            }
            if slice.records < slice.max_records || slice.records >= max_records || slice.steps >= SLICE_STEPS {
                break;
            }
        }
        self.progress.watermark = Some(shared.position.watermark).filter(|watermark| *watermark != Millis::MIN);
        self.progress.timestamps = shared.position.timestamps;
        // Redriven records enter the graph with this position too.
        shared.position.max_watermark = Millis::MAX;
        self.note_end_of_goal();
        if slice.records > 0 {
            self.idle_tracker.note_activity(shared.now);
            self.skipped_until = None;
        }
        Ok(slice.records)
    }

    fn read_slice(
        &mut self,
        slice: &mut SliceUsage,
        limit: Offset,
        graph: &mut Graph,
        shared: &mut TaskContext,
    ) -> Result<(), OperatorError> {
        let Self { entry_point, partition, buffer, schedule, progress, .. } = self;
        let Progress { next, upstream, loaded, followed, .. } = progress;
        match (&*entry_point, schedule.zip(entry_point.generator())) {
            (EntryPoint::Source { entry, .. }, Some((schedule, generator))) => {
                while let Some(time) = schedule.due(*next).filter(|due| *due <= shared.now && *next < limit) {
                    generate(generator, schedule.sequence(*next), (*next, time), *entry, graph, shared)?;
                    *next = next.next();
                    if !slice.count(None, shared) {
                        break;
                    }
                }
            }
            (EntryPoint::Source { entry, .. }, None) => buffer.read(partition, next, limit, |record| {
                enter(record, *entry, graph, shared).map(|()| slice.count(record.value, shared))
            })?,
            (EntryPoint::Repartition(ports), _) => buffer.read(partition, next, limit, |record| {
                receive(record, ports, Senders { upstream, loaded, followed }, graph, shared)
                    .map(|()| slice.count(record.value, shared))
            })?,
        }
        Ok(())
    }
}

#[inline]
fn enter(
    record: &WireRecord<'_>,
    entry: NodeId,
    graph: &mut Graph,
    shared: &mut TaskContext,
) -> Result<(), OperatorError> {
    shared.position.offset = record.offset;
    shared.counters.records_in += 1;
    graph.push(entry, &Record { original: Some(record), ..Record::default() }, shared)
}

fn generate(
    generator: &Generator,
    sequence: i64,
    (offset, timestamp): (Offset, Millis),
    entry: NodeId,
    graph: &mut Graph,
    shared: &mut TaskContext,
) -> Result<(), OperatorError> {
    match generator.make(sequence, timestamp) {
        Ok([key, value]) => {
            let (key, value, headers) = (key.as_deref(), value.as_deref(), WireHeaders::default());
            enter(&WireRecord { offset, timestamp, key, value, headers }, entry, graph, shared)
        }
        Err(error) => {
            shared.position.offset = offset;
            graph.reject(entry, &Record { time: timestamp, ..Record::default() }, &error, shared)
        }
    }
}

/// The parts of a repartition topic's [`Progress`] that hold what its senders have told.
struct Senders<'a> {
    upstream: &'a mut [Vec<Watermark>],
    loaded: &'a mut Vec<(u8, u32)>,
    followed: &'a mut Vec<(u8, u32, u64)>,
}

/// Takes one record of a repartition topic: data for the graph, or a control message from an upstream task.
fn receive(
    wire: &WireRecord<'_>,
    ports: &[PortPlan],
    Senders { upstream, loaded, followed }: Senders<'_>,
    graph: &mut Graph,
    shared: &mut TaskContext,
) -> Result<(), OperatorError> {
    shared.position.offset = wire.offset;
    let stop = |cause: String, shared: &TaskContext| {
        let record = Some((shared.position.partition.clone(), wire.offset));
        OperatorError::Stop(Box::new(TaskFailure { record, ..TaskFailure::new(cause) }))
    };
    let Envelope { port, task, content, order } = Envelope::decode(wire.value).map_err(|cause| stop(cause, shared))?;
    let (Some(plan), Some(watermarks)) = (ports.get(usize::from(port)), upstream.get_mut(usize::from(port))) else {
        return Err(stop(format!("the repartition record is for input {port}, which this step does not have"), shared));
    };
    // The sender is unknown if its stage has grown. This task does not wait for such senders until it is created again.
    let sender = watermarks.get_mut(task as usize);
    match content {
        Content::Watermark(watermark) => {
            sender.into_iter().for_each(|known| known.follow(watermark));
            shared.budget.reset();
            Ok(())
        }
        Content::Loaded => {
            if let (Some(_), Err(at)) = (sender, loaded.binary_search(&(port, task))) {
                loaded.insert(at, (port, task));
            }
            shared.budget.reset();
            Ok(())
        }
        Content::Followed(round) => {
            followed.retain(|(own_port, own_task, _)| (*own_port, *own_task) != (port, task));
            followed.extend(sender.map(|_| (port, task, round)));
            shared.budget.reset();
            Ok(())
        }
        Content::Handover { step, message } => graph.hand_over(step, wire.key.unwrap_or_default(), message, shared),
        Content::Retired { time, attachment } => {
            sender.into_iter().for_each(|known| known.idle = false);
            graph.retire(plan.entry, &Record { key: wire.key, time, attachment, ..Record::default() }, shared)
        }
        Content::Record(packed) => {
            sender.into_iter().for_each(|known| known.idle = false);
            let pushed = packed.unpack((wire.key, wire.headers), order.as_ref(), |record| {
                shared.counters.records_in += 1;
                graph.push(plan.entry, record, shared)
            });
            pushed.map_err(|cause| stop(cause, shared))?
        }
    }
}
