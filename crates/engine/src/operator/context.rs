//! All that an operator can reach. The methods for records that fail or come late are in `policy`.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::graph::{Node, Place, deliver};
use super::table::GlobalTable;
use super::{Failure, Fault, NodeId, OrderUse, Outbox, Policy, Record, ReorderControl, Tap};
use crate::expr::{Budget, Env, Secrets, Source};
use crate::format::Schemas;
use crate::record::ValueError;
use crate::state::State;
use anabranch_types::batch::WireHeaders;
use anabranch_types::{Millis, Offset, OrderKey, Partition, TaskId, Timestamps, Topic, Watermark};

/// Writing counts towards the limit on a record's evaluation steps, which so bounds what it can be multiplied into.
const WRITTEN_BYTES_PER_STEP: usize = 8;
/// A result that takes this many evaluation steps uses up a further turn, so that large results make short slices.
const STEPS_PER_TURN: usize = 256;
/// More than a batch, a record and a step add to a stored key and value.
const CHANGE_OVERHEAD_BYTES: usize = 256;

/// What the operators of one task share.
pub struct Workspace {
    pub task: TaskId,
    pub policy: Policy,
    pub states: Vec<State>,
    /// The plan's global tables, those that this stage looks up.
    pub globals: Vec<Option<Arc<GlobalTable>>>,
    /// Links that records do not take for now.
    pub closed: Vec<(NodeId, NodeId)>,
    /// The largest batch that all their changelogs take.
    pub max_changelog_bytes: usize,
    pub outbox: Outbox,
    pub counters: Counters,
    pub reading: Reading,
    /// Wall-clock time.
    pub now: Millis,
    /// How many more results may be emitted in this slice.
    pub turns: usize,
    /// The memory that operators hold until the next flush.
    pub held_bytes: usize,
    /// The memory of the records that wait for their turn, which is freed at the next seal.
    pub queued_bytes: usize,
    /// By state: the queue in front of its step, if that depends on order.
    pub reorders: Vec<ReorderControl>,
    /// The least wall-clock time between watermarks that cross a repartition without data.
    pub lone_watermark_interval: Millis,
    /// No warning about a record is logged before this wall-clock time.
    pub quiet_until: Millis,
    /// These records have been through once already, and so are not printed again.
    pub replaying: bool,
    /// The task began with no progress, and so with no state.
    pub is_new: bool,
    /// A step is taking out state for a handover, so a row that it deletes is only moving to another key.
    pub is_moving_out: bool,
    pub budget: Budget,
    /// The next record has been found to exceed its budget, with this failure. It goes to the error policy unprocessed.
    pub over_budget: Option<Box<Failure>>,
    /// The record at hand is an input, or has waited in a queue, so a replay can stop before it and reject it whole.
    pub can_take_back: bool,
    pub taps: Vec<Arc<Tap>>,
    /// Operators bind their formats to these when they open.
    pub schemas: Schemas,
    pub secrets: Arc<Secrets>,
}

/// The input record at hand or, between records, the last one.
pub struct Reading {
    pub partition: Partition,
    pub offset: Offset,
    /// How many partitions its topic has.
    pub partitions: u32,
    /// Its partition's watermark, which a source moves.
    pub watermark: Millis,
    pub timestamps: Timestamps,
    /// The [`OrderKey::topic`] of a source's topic.
    pub rank: u32,
}

/// What a task has done since it was created. Work that is discarded is not counted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub records_in: u64,
    /// Written to the topology's own outputs.
    pub records_out: u64,
    pub skipped: u64,
    pub tombstones: u64,
    /// By node, under the present revision.
    pub emitted: Vec<u64>,
    pub dead_lettered: u64,
    /// Further past the wall clock than `max_ahead`.
    pub ahead: u64,
    /// By step.
    pub late: BTreeMap<String, u64>,
    /// Lookups that found no row, by step.
    pub misses: BTreeMap<String, u64>,
}

impl Workspace {
    pub fn new(task: TaskId, policy: Policy, outbox: Outbox) -> Self {
        let partition = Partition::new(&Topic::new(""), task.partition);
        Self {
            task,
            policy,
            states: Vec::new(),
            globals: Vec::new(),
            closed: Vec::new(),
            max_changelog_bytes: usize::MAX,
            outbox,
            counters: Counters::default(),
            reading: Reading {
                partition,
                offset: Offset(-1),
                partitions: 1,
                watermark: Millis::MIN,
                timestamps: Timestamps::default(),
                rank: 0,
            },
            now: 0,
            turns: 0,
            held_bytes: 0,
            queued_bytes: 0,
            reorders: Vec::new(),
            lone_watermark_interval: 0,
            quiet_until: Millis::MIN,
            replaying: false,
            is_new: false,
            is_moving_out: false,
            budget: Budget::default(),
            over_budget: None,
            can_take_back: false,
            taps: Vec::new(),
            schemas: Schemas::default(),
            secrets: Arc::default(),
        }
    }

    /// Roughly the memory that the open epoch's output and changes take.
    pub fn size_bytes(&self) -> usize {
        self.outbox.size_bytes()
            + self.held_bytes
            + self.queued_bytes
            + self.states.iter().map(State::open_bytes).sum::<usize>()
    }

    #[inline]
    pub(super) fn begin_record(&mut self) {
        self.budget.reset();
    }
}

/// One operator's view of its task.
pub struct Context<'a> {
    pub(super) place: &'a Place,
    pub(super) later: &'a mut [Node],
    pub(super) work: &'a mut Workspace,
}

impl Context<'_> {
    /// Sends a record down every branch. It never gives [`Fault::Record`]: a later step's faults are handled there.
    #[inline]
    pub fn emit(&mut self, record: &Record<'_>) -> Result<(), Fault> {
        if let Some(count) = self.work.counters.emitted.get_mut(self.place.id) {
            *count += 1;
        }
        if !self.work.taps.is_empty() {
            self.show_taps(record);
        }
        for &(target, port) in &self.place.wiring.targets {
            if self.work.closed.is_empty() || !self.work.closed.contains(&(self.place.id, target)) {
                deliver(&mut self.later[target - self.place.id - 1..], port, record, self.work)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn show_taps(&self, record: &Record<'_>) {
        for tap in self.work.taps.iter().filter(|_| !self.work.replaying) {
            tap.offer(&self.place.wiring.points, &self.work.task, record);
        }
    }

    /// What expressions see of `record`.
    #[inline]
    pub fn env<'e>(&'e self, record: &'e Record<'e>) -> Env<'e> {
        let Reading { partition, offset, .. } = &self.work.reading;
        Env {
            key: record.key,
            value: &record.value,
            timestamp: record.time,
            headers: record.headers,
            source: Source { topic: partition.topic.as_str(), partition: partition.index, offset: offset.0 },
            ..Env::new(&self.work.budget)
        }
    }

    /// The step's watermark: the lowest among the partitions that feed it.
    pub fn watermark(&self) -> Watermark {
        self.place.watermark
    }

    /// The step's watermark as of `record`. Watermarks are carried forward between slices, but with one origin it is known sooner.
    pub fn watermark_at(&self, record: &Record<'_>) -> Millis {
        if self.place.has_one_origin {
            self.place.watermark.time.max(record.watermark)
        } else {
            self.place.watermark.time
        }
    }

    /// Like [`Self::watermark_at`], but no further than live partitions that are a little behind have come.
    pub fn cautious_watermark_at(&self, record: &Record<'_>) -> Millis {
        let merge = &self.work.reorders[self.state_index()];
        let limit = if merge.is_in_order { Millis::MAX } else { merge.complete_until };
        self.watermark_at(record).min(limit.max(self.place.watermark.time))
    }

    /// The place of `record` in event-time order.
    #[inline]
    pub fn order_of(&self, record: &Record<'_>) -> OrderKey {
        let (watermark, reading) = (record.watermark, &self.work.reading);
        match (record.order, record.original) {
            (Some(order), _) => *order,
            (None, Some(read)) => {
                OrderKey { watermark, topic: reading.rank, partition: reading.partition.index, offset: read.offset }
            }
            (None, None) => {
                OrderKey { watermark, topic: OrderKey::RESULTS, partition: self.work.task.partition, offset: Offset(0) }
            }
        }
    }

    pub fn order_use(&self) -> OrderUse {
        self.place.wiring.order_use
    }

    /// The lowest order key that the earlier steps of this task still hold back.
    pub fn held_before(&self) -> OrderKey {
        self.place.held_before
    }

    /// The watermark of the rows that the step looks up.
    pub fn side_watermark(&self) -> Watermark {
        self.place.side_watermark
    }

    pub fn count_miss(&mut self) {
        let (misses, step) = (&mut self.work.counters.misses, &self.place.wiring.step);
        match misses.get_mut(step) {
            Some(total) => *total += 1,
            None => drop(misses.insert(step.clone(), 1)),
        }
    }

    /// How many more results that no input record carries may be emitted in this slice. Each takes one **turn**.
    pub fn turns_left(&self) -> usize {
        self.work.turns
    }

    /// Begins a result that no input record carries, with an evaluation budget of its own.
    pub fn take_turn(&mut self) {
        self.work.turns = self.work.turns.saturating_sub(1 + self.work.budget.spent() / STEPS_PER_TURN);
        self.work.begin_record();
    }

    /// Counts work that no expression stands for towards the record's limit, and towards the length of the slice.
    #[inline]
    pub fn spend(&self, steps: usize) -> Result<(), ValueError> {
        self.work.budget.spend(steps)
    }

    /// Counts `bytes` that are written or kept for the record towards its limit.
    #[inline]
    pub fn spend_on_bytes(&self, bytes: usize) -> Result<(), ValueError> {
        self.spend(1 + bytes / WRITTEN_BYTES_PER_STEP)
    }

    /// Counts memory that is held until the next flush towards the size of the epoch.
    pub fn hold(&mut self, bytes: usize) {
        self.work.held_bytes += bytes;
    }

    #[inline]
    pub(super) fn state_index(&self) -> usize {
        self.place.wiring.state.expect("the step was planned with state")
    }

    pub fn state(&self) -> &State {
        &self.work.states[self.state_index()]
    }

    pub fn state_mut(&mut self) -> &mut State {
        let at = self.state_index();
        &mut self.work.states[at]
    }

    /// Whether a changelog takes a key and value of `bytes` together.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        bytes.saturating_add(CHANGE_OVERHEAD_BYTES) <= self.work.max_changelog_bytes
    }

    /// Refuses what a changelog would, while that can still be blamed on a record.
    pub fn check_room_for(&self, bytes: usize) -> Result<(), ValueError> {
        if self.has_room_for(bytes) {
            return Ok(());
        }
        let limit = self.work.max_changelog_bytes;
        Err(ValueError::new(format!("too large to keep: it takes {bytes} bytes, and the changelog's limit is {limit}")))
    }

    /// The index of this node's topic in the outbox.
    pub(super) fn output(&self) -> usize {
        self.place.wiring.output.expect("the step was planned with an output")
    }

    /// Writes to this node's topic, and returns the partition.
    #[inline]
    pub(super) fn write(
        &mut self,
        time: Millis,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: WireHeaders<'_>,
    ) -> Result<u32, ValueError> {
        self.write_to(self.output(), time, key, value, headers)
    }

    /// Writes to the topic with the index `output` in the outbox, and returns the partition.
    #[inline]
    pub(super) fn write_to(
        &mut self,
        output: usize,
        time: Millis,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: WireHeaders<'_>,
    ) -> Result<u32, ValueError> {
        self.spend_on_bytes(key.map_or(0, <[u8]>::len) + value.map_or(0, <[u8]>::len) + headers.len_bytes())?;
        self.work.outbox.check(output, time, key.is_some(), self.work.now)?;
        let partition = self.work.outbox.place(output, key, self.work.task.partition);
        self.work.outbox.write(output, partition, time, key, value, headers).map(|()| partition)
    }
}
