//! Everything that an operator can reach: its task's state, outbox and counters, and the operators downstream.
//!
//! The methods for records that fail or come late are in `policy`.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::dead_letter::Obstacle;
use super::graph::{GraphNode, NodeInfo, deliver};
use super::table::GlobalTable;
use super::{FollowControl, NodeId, OperatorError, OrderUse, Outbox, Policy, Record, ReorderControl, ScanContext};
use super::{Tap, TaskFailure};
use crate::expr::{Env, EvalBudget, Secrets, Source};
use crate::format::Schemas;
use crate::record::ValueError;
use crate::state::State;
use anabranch_types::RebuildDuty;
use anabranch_types::batch::WireHeaders;
use anabranch_types::{FormatLevel, Millis, Offset, OrderKey, Partition, TaskId, TimestampTracker, Topic, Watermark};

/// Writing this many bytes costs one step of a record's evaluation budget. The budget thereby also bounds the output
/// that one record can be multiplied into.
const WRITTEN_BYTES_PER_STEP: usize = 8;
/// A result costs one more unit of the slice's quota for this many evaluation steps, so costly results make short
/// slices.
const STEPS_PER_QUOTA_UNIT: usize = 256;
/// An upper bound on what the batch header, the record header and the step add to a key and value in a changelog.
const CHANGE_OVERHEAD_BYTES: usize = 256;

/// What the operators of one task share.
pub struct TaskContext {
    pub task: TaskId,
    /// The formats that the task may write.
    pub level: FormatLevel,
    pub policy: Policy,
    /// The task's part in a rebuild.
    pub duty: Option<RebuildDuty>,
    /// Set if the task is a candidate's or a witness's.
    pub following: Option<FollowControl>,
    /// The links of the stage that end in an output of events.
    pub event_links: Vec<(NodeId, NodeId)>,
    /// B2: the states that idleness has changed since the last advance, as indices into `states`.
    pub timing_dependent: Vec<usize>,
    /// The state of each stateful step of the stage.
    pub states: Vec<State>,
    /// One entry for each global table of the plan. It is None unless this stage looks the table up.
    pub globals: Vec<Option<Arc<GlobalTable>>>,
    /// Links between nodes that records must not follow for now. A backfill closes them, to reach only new steps.
    pub closed_links: Vec<(NodeId, NodeId)>,
    /// The largest batch that all their changelogs take.
    pub max_changelog_bytes: usize,
    pub outbox: Outbox,
    /// During a rebuild: the scan of stored rows.
    pub scan: ScanContext,
    pub counters: Counters,
    /// The input record that is being processed.
    pub position: InputPosition,
    /// Wall-clock time.
    pub now: Millis,
    /// What is left of the slice's quota. See [`OperatorContext::quota_left`].
    pub quota: usize,
    /// The memory that operators hold until the next flush.
    pub held_bytes: usize,
    /// The memory of the records in reorder queues, which is freed at the next seal.
    pub queued_bytes: usize,
    /// Indexed like `states`: the control of the reorder queue in front of each step.
    pub reorders: Vec<ReorderControl>,
    /// The least wall-clock time between two watermarks that are sent across a repartition without any records.
    pub standalone_watermark_interval: Millis,
    /// No warning about a record is logged before this wall-clock time.
    pub warnings_muted_until: Millis,
    /// Whether the task is repeating records after a failure. They are not logged or tapped a second time.
    pub replaying: bool,
    /// The task began with no progress, and so with no state.
    pub is_new: bool,
    /// A step is taking out state for a handover, so a row that it deletes is only moving to another key.
    pub is_moving_out: bool,
    /// The evaluation steps that the current record has left.
    pub budget: EvalBudget,
    /// Set when an earlier attempt showed that the next record exceeds its budget. That record then goes straight to
    /// the error policy, with this failure.
    pub over_budget: Option<Box<TaskFailure>>,
    /// Whether the current record came from an input or a reorder queue. A replay can stop just before such a record,
    /// and so reject it as a whole.
    pub can_replay_record: bool,
    /// Set while a dead letter is written that cannot be redriven, for a reason that only the step knows.
    pub obstacle: Option<Obstacle>,
    /// The topology's latest build, which its dead letters name.
    pub build: u32,
    pub taps: Vec<Arc<Tap>>,
    /// Operators bind their formats to these when they open.
    pub schemas: Schemas,
    pub secrets: Arc<Secrets>,
}

/// The position of the input record that is being processed or, between records, of the last one.
pub struct InputPosition {
    pub partition: Partition,
    pub offset: Offset,
    /// How many partitions its topic has.
    pub partitions: u32,
    /// Its partition's watermark, which a source moves.
    pub watermark: Millis,
    /// A source takes no record that would move the watermark past this time.
    pub max_watermark: Millis,
    pub timestamps: TimestampTracker,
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

impl TaskContext {
    pub fn new(task: TaskId, policy: Policy, outbox: Outbox) -> Self {
        let partition = Partition::new(&Topic::new(""), task.partition);
        Self {
            task,
            level: FormatLevel::LATEST,
            policy,
            duty: None,
            following: None,
            event_links: Vec::new(),
            timing_dependent: Vec::new(),
            states: Vec::new(),
            globals: Vec::new(),
            closed_links: Vec::new(),
            max_changelog_bytes: usize::MAX,
            outbox,
            scan: ScanContext::default(),
            counters: Counters::default(),
            position: InputPosition {
                partition,
                offset: Offset(-1),
                partitions: 1,
                watermark: Millis::MIN,
                max_watermark: Millis::MAX,
                timestamps: TimestampTracker::default(),
                rank: 0,
            },
            now: 0,
            quota: 0,
            held_bytes: 0,
            queued_bytes: 0,
            reorders: Vec::new(),
            standalone_watermark_interval: 0,
            warnings_muted_until: Millis::MIN,
            replaying: false,
            is_new: false,
            is_moving_out: false,
            budget: EvalBudget::default(),
            over_budget: None,
            can_replay_record: false,
            obstacle: None,
            build: 1,
            taps: Vec::new(),
            schemas: Schemas::default(),
            secrets: Arc::default(),
        }
    }

    /// Roughly the memory that the open epoch's output and state changes take.
    pub fn size_bytes(&self) -> usize {
        self.outbox.size_bytes()
            + self.held_bytes
            + self.queued_bytes
            + self.states.iter().map(State::open_bytes).sum::<usize>()
    }

    /// Whether the switch of a rebuild is near, so that nothing may be held back for later.
    pub fn is_switching(&self) -> bool {
        self.duty.as_ref().is_some_and(|duty| duty.is_switching)
    }

    #[inline]
    pub(super) fn begin_record(&mut self) {
        self.budget.reset();
    }
}

/// One operator's view of its task, for the length of one call.
pub struct OperatorContext<'a> {
    pub(super) info: &'a NodeInfo,
    /// The nodes after this one. Records only move forward, so an operator can push into these while it is itself
    /// borrowed.
    pub(super) downstream: &'a mut [GraphNode],
    pub(super) shared: &'a mut TaskContext,
}

impl OperatorContext<'_> {
    /// Sends a record to every downstream operator. It never returns [`OperatorError::Record`], because the error
    /// policy is applied at the operator where a record fails.
    #[inline]
    pub fn emit(&mut self, record: &Record<'_>) -> Result<(), OperatorError> {
        if let Some(count) = self.shared.counters.emitted.get_mut(self.info.id) {
            *count += 1;
        }
        if !self.shared.taps.is_empty() {
            self.show_taps(record);
        }
        for &(target, port) in &self.info.wiring.targets {
            if self.shared.closed_links.is_empty() || !self.shared.closed_links.contains(&(self.info.id, target)) {
                // Node ids count from the start of the stage, and `downstream` starts just after this node.
                deliver(&mut self.downstream[target - self.info.id - 1..], port, record, self.shared)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn show_taps(&self, record: &Record<'_>) {
        for tap in self.shared.taps.iter().filter(|_| !self.shared.replaying) {
            tap.offer(&self.info.wiring.points, &self.shared.task, record);
        }
    }

    /// What expressions see of `record`.
    #[inline]
    pub fn env<'e>(&'e self, record: &'e Record<'e>) -> Env<'e> {
        let InputPosition { partition, offset, .. } = &self.shared.position;
        Env {
            key: record.key,
            value: &record.value,
            timestamp: record.time,
            headers: record.headers,
            source: Source { topic: partition.topic.as_str(), partition: partition.index, offset: offset.0 },
            ..Env::new(&self.shared.budget)
        }
    }

    /// The step's watermark: the lowest among the partitions that feed it.
    pub fn watermark(&self) -> Watermark {
        self.info.watermark
    }

    /// The step's watermark as of `record`.
    ///
    /// The graph only carries watermarks forward between slices. But if all the step's records come from one partition,
    /// the record's own watermark is the step's, and is more up to date.
    pub fn watermark_at(&self, record: &Record<'_>) -> Millis {
        if self.info.has_one_origin { self.info.watermark.time.max(record.watermark) } else { self.info.watermark.time }
    }

    /// Like [`Self::watermark_at`], but allows for live partitions that are a little behind: it does not pass
    /// [`ReorderControl::complete_until`].
    pub fn cautious_watermark_at(&self, record: &Record<'_>) -> Millis {
        let merge = &self.shared.reorders[self.state_index()];
        let limit = if merge.is_in_order { Millis::MAX } else { merge.complete_until };
        self.watermark_at(record).min(limit.max(self.info.watermark.time))
    }

    /// The position of `record` in event-time order.
    #[inline]
    pub fn order_of(&self, record: &Record<'_>) -> OrderKey {
        let (watermark, position) = (record.watermark, &self.shared.position);
        match (record.order, record.original) {
            (Some(order), _) => *order,
            (None, Some(read)) => {
                OrderKey { watermark, topic: position.rank, partition: position.partition.index, offset: read.offset }
            }
            (None, None) => OrderKey {
                watermark,
                topic: OrderKey::RESULTS,
                partition: self.shared.task.partition,
                offset: Offset(0),
            },
        }
    }

    pub fn order_use(&self) -> OrderUse {
        self.info.wiring.order_use
    }

    /// The lowest order key that the earlier steps of this task still hold back.
    pub fn held_before(&self) -> OrderKey {
        self.info.held_before
    }

    /// The watermark of the rows that the step looks up.
    pub fn side_watermark(&self) -> Watermark {
        self.info.side_watermark
    }

    pub fn count_miss(&mut self) {
        let (misses, step) = (&mut self.shared.counters.misses, &self.info.wiring.step);
        match misses.get_mut(step) {
            Some(total) => *total += 1,
            None => drop(misses.insert(step.clone(), 1)),
        }
    }

    /// What is left of the slice's **quota**: the number of results that may still be emitted without an input record,
    /// as when windows close.
    ///
    /// One watermark can make any amount of work due. The quota splits that work over many slices, so that the task can
    /// commit, and other tasks can run, in between.
    pub fn quota_left(&self) -> usize {
        self.shared.quota
    }

    /// Begins a result that has no input record. Spends quota, and gives the result a fresh evaluation budget.
    pub fn spend_quota(&mut self) {
        self.shared.quota = self.shared.quota.saturating_sub(1 + self.shared.budget.spent() / STEPS_PER_QUOTA_UNIT);
        self.shared.begin_record();
    }

    /// Charges work other than evaluating expressions to the record's budget. It also counts towards the length of the
    /// slice.
    #[inline]
    pub fn spend(&self, steps: usize) -> Result<(), ValueError> {
        self.shared.budget.spend(steps)
    }

    /// Charges `bytes` that are written or stored for the record to its budget.
    #[inline]
    pub fn spend_on_bytes(&self, bytes: usize) -> Result<(), ValueError> {
        self.spend(1 + bytes / WRITTEN_BYTES_PER_STEP)
    }

    /// Counts memory that is held until the next flush towards the size of the epoch.
    pub fn hold(&mut self, bytes: usize) {
        self.shared.held_bytes += bytes;
    }

    #[inline]
    pub(super) fn state_index(&self) -> usize {
        self.info.wiring.state.expect("the step was planned with state")
    }

    pub fn state(&self) -> &State {
        &self.shared.states[self.state_index()]
    }

    pub fn state_mut(&mut self) -> &mut State {
        let at = self.state_index();
        &mut self.shared.states[at]
    }

    /// Whether a key and value of `bytes` in all fit into a changelog record.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        bytes.saturating_add(CHANGE_OVERHEAD_BYTES) <= self.shared.max_changelog_bytes
    }

    /// Fails if `bytes` would not fit into a changelog record. Checking now lets the error policy deal with the record
    /// at fault, whereas at the seal the whole task would fail.
    pub fn check_room_for(&self, bytes: usize) -> Result<(), ValueError> {
        if self.has_room_for(bytes) {
            return Ok(());
        }
        let limit = self.shared.max_changelog_bytes;
        Err(ValueError::new(format!("too large to keep: it takes {bytes} bytes, and the changelog's limit is {limit}")))
    }

    /// The index of this node's topic in the outbox.
    pub(super) fn output(&self) -> usize {
        self.info.wiring.output.expect("the step was planned with an output")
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
        self.shared.outbox.check(output, time, key.is_some(), self.shared.now)?;
        let partition = self.shared.outbox.choose_partition(output, key, self.shared.task.partition);
        self.shared.outbox.write(output, partition, time, key, value, headers).map(|()| partition)
    }
}
