//! A task runs one partition of one stage. It does no I/O except on its local store: the caller fetches, commits, and
//! tells it the time.
//!
//! The caller drives a task like this:
//!
//! 1. [`Task::create`] opens the local state, and [`Task::restore`] brings that up to date from the changelogs.
//! 2. [`Task::start`] takes the committed progress of each input.
//! 3. [`Task::feed`] hands over fetched records, and [`Task::work`] processes one bounded **slice** of them.
//! 4. [`Task::seal`] ends the open **epoch**, and returns its output, state changes and progress as one
//!    [`SealedEpoch`].
//! 5. [`Task::committed`] reports that the epoch is in the log. Only then may its state changes reach the disk.
//!
//! Steps 3 to 5 repeat, with at most one sealed epoch in flight. If a sealed epoch is not committed, the caller must
//! close the task.
//!
//! A task that fails holds exactly the work from before the record that failed. That work can still be sealed. The task
//! does nothing more until [`Task::swap`] gives it another plan, or [`Task::skip`] passes over the record.
//!
//! A task that needs something from outside, such as a schema, stops at the same point, but is only **blocked**.
//! [`Task::blocked_on`] gives its [`Request`], and the task goes on when [`Task::unblock`] brings the [`Reply`].

mod blocked;
mod buffer;
mod changelog;
mod dry_run;
mod duty;
mod epoch;
mod follow;
mod input;
mod inspect;
mod loading;
mod ordering;
mod pace;
mod recovery;
mod redrive;
mod report;
mod restore;
mod row_scan;
mod schemas;
mod switch;
mod work;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use ordering::{LogSnapshot, StepQueue, WatchedPartition};
pub use redrive::DeadLetterRun;
pub use report::TaskReport;
pub use switch::{Switch, VersionProgress, task_inputs};

pub use crate::operator::{Counters, Reply, Request, TaskFailure};

use crate::definition::Start;
use crate::operator::table::{GlobalTable, GlobalTables};
use crate::operator::{Graph, Outbox, StopReason, TaskContext};
use crate::plan::{Plan, Stage};
use crate::state::{State, Store};
use anabranch_types::batch::{Batch, Chunk};
use anabranch_types::{InternalTopics, Millis, Name, Offset, Partition, Progress, Sizing, TaskId, Topic, TopicInfo};
use anabranch_types::{RebuildDuty, Storage, TopologyTopics};
use changelog::Changelog;
use dry_run::DryRun;
use follow::Follower;
use input::InputPartition;
use loading::TableLoading;
use ordering::EventTimeOrdering;
use pace::{Throttle, WakeUpGrace};
use row_scan::ScanStart;

/// A watermark is sent across a repartition without any records at most this often.
const STANDALONE_WATERMARK_INTERVAL_MS: Millis = 1000;

/// What a task is made from.
pub struct TaskSetup {
    pub app: Name,
    pub id: TaskId,
    /// The task writes the [level](Plan::level) of this plan until it closes, whatever plans follow.
    pub plan: Arc<Plan>,
    pub sizing: Arc<Sizing>,
    pub storage: Arc<Storage>,
    pub duty: Option<RebuildDuty>,
    pub store: Store,
    pub globals: GlobalTables,
    /// Every topic that the task reads or writes, internal ones included.
    pub topics: BTreeMap<Topic, TopicInfo>,
}

/// A partition that a task reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskInput {
    /// The partition, which also names the input's progress. A generator's topic has a name that no real topic can
    /// have.
    pub partition: Partition,
    /// Where to begin if there is no progress.
    pub start: Start,
    pub kind: InputKind,
    /// The [`Progress::table`] of a table's topic. A reset may begin such a topic only at its `start`.
    pub table: Option<u64>,
}

impl TaskInput {
    /// Whether the input can resume from `progress`. For a table it cannot if the progress was made while filling a
    /// different state, because this state lacks the rows read then.
    pub fn goes_on_from(&self, progress: &Progress) -> bool {
        self.table.is_none() || self.table == progress.table
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputKind {
    Topic,
    /// Never fetched. It begins at offset 0.
    Generator,
    Repartition,
}

/// Where an input starts reading.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "it is made once for each input, and nearly always has progress")]
pub enum StartPosition {
    Committed(Progress),
    /// There is no progress, and the input's `start` is at this offset.
    Fresh(Offset),
}

/// One epoch, to be committed whole or not at all.
#[derive(Debug)]
pub struct SealedEpoch {
    /// Output, repartition and changelog batches. Those of one partition are in order.
    pub writes: Vec<(Partition, Batch)>,
    /// The new progress of each input that has moved.
    pub progress: Vec<(Partition, Progress)>,
}

/// One partition of a stage, with its operators and state. Inputs and changelogs are identified by their position in
/// [`Task::inputs`] and [`Task::changelogs`].
pub struct Task {
    internal: TopologyTopics,
    plan: Arc<Plan>,
    stage: Arc<Stage>,
    sizing: Arc<Sizing>,
    inputs: Vec<InputPartition>,
    loading: TableLoading,
    ordering: EventTimeOrdering,
    scan_start: ScanStart,
    dry_run: Option<Box<DryRun>>,
    follower: Option<Follower>,
    globals: GlobalTables,
    /// One for each of the task's states.
    changelogs: Vec<Changelog>,
    graph: Graph,
    shared: TaskContext,
    throttle: Option<Throttle>,
    waking: WakeUpGrace,
    /// The counters as of the last seal.
    sealed_counters: Counters,
    /// The most input records in one slice, and the most results that watermarks can cause in it.
    slice_size: usize,
    /// The input to try first in the next slice. Inputs are read round-robin.
    next_input: usize,
    started: bool,
    /// Whether operators have results due, or watermarks that they have not been given. No input is read meanwhile.
    has_due_work: bool,
    /// Whether a sealed epoch waits for its commit.
    in_flight: bool,
    /// The bytes that sealing a large epoch last wrote, for each byte of state that it had changed.
    write_amplification: f64,
    /// Whether work must pause until the next seal: a record was skipped that a replay would meet again, a replay was
    /// cut short, or a source is too far ahead of the others.
    awaits_seal: bool,
    /// The dead letters that wait for an epoch of their own.
    dead_letters: Option<DeadLetterRun>,
    stop_reason: Option<StopReason>,
}

impl Task {
    /// Opens the task's local state.
    pub fn create(setup: TaskSetup) -> Result<Self, TaskFailure> {
        let TaskSetup { app, id, plan, sizing, storage, duty, store, globals, topics } = setup;
        plan.check_copartitioning(&sizing).map_err(TaskFailure::new)?;
        let (internal, stage) = (InternalTopics::of(&app).in_storage(storage), stage_of(&plan, &id)?);
        let mut shared =
            TaskContext::new(id.clone(), stage.policy, outbox(&plan, &stage, duty.as_ref(), &internal, &topics)?);
        (shared.level, shared.duty) = (plan.level(), duty);
        shared.standalone_watermark_interval = STANDALONE_WATERMARK_INTERVAL_MS;
        shared.build = internal.storage.latest_build();
        let mut changelogs = Vec::new();
        for step in &stage.states {
            let topic = internal.changelog(step);
            let info = info_of(&topics, &topic)?;
            let owner = internal.storage.owner(step).clone();
            shared.states.push(State::open(&store, (owner, step.clone(), id.partition), info.id)?);
            shared.max_changelog_bytes = shared.max_changelog_bytes.min(info.max_batch_bytes);
            changelogs.push(Changelog { partition: Partition::new(&topic, id.partition), info });
        }
        let inputs = InputPartition::all_of(&plan, &stage, &shared, &sizing, &internal, &topics)?;
        shared.globals = globals_of(&plan, &stage, &globals);
        Ok(Self {
            loading: TableLoading::new(&plan, &stage, &inputs, &globals, &shared),
            dry_run: None,
            follower: None,
            ordering: EventTimeOrdering::default(),
            scan_start: ScanStart::default(),
            globals,
            throttle: Throttle::of(&plan, &sizing),
            waking: WakeUpGrace::default(),
            internal,
            plan,
            stage,
            sizing,
            inputs,
            changelogs,
            graph: Graph::default(),
            shared,
            sealed_counters: Counters::default(),
            slice_size: work::MAX_SLICE_SIZE,
            next_input: 0,
            started: false,
            has_due_work: false,
            in_flight: false,
            write_amplification: 0.0,
            awaits_seal: false,
            dead_letters: None,
            stop_reason: None,
        })
    }

    pub fn id(&self) -> &TaskId {
        &self.shared.task
    }

    pub fn inputs(&self) -> Vec<TaskInput> {
        self.inputs.iter().map(InputPartition::describe).collect()
    }

    /// Begins to run, with one `StartPosition` for each input. Errors from here on show in [`Task::failure`].
    pub fn start(&mut self, resumes: Vec<StartPosition>, now: Millis) {
        (self.started, self.shared.now) = (true, now);
        self.plan_following();
        self.plan_ordering();
        self.apply_duty();
        self.shared.is_new = resumes.iter().all(|resume| matches!(resume, StartPosition::Fresh(_)));
        self.inputs.iter_mut().zip(resumes).for_each(|(input, resume)| input.start(resume, now));
        match self.inputs.iter().try_for_each(InputPartition::check_topic) {
            Ok(()) => self.run_guarded(Self::rewind),
            Err(failure) => self.stop_reason = Some(StopReason::Failed(failure)),
        }
        self.note_catch_up();
    }

    /// The offset to fetch `input` from, if the task has room for more of it.
    pub fn wanted(&self, input: usize) -> Option<Offset> {
        self.inputs[input].wanted().filter(|_| self.is_running())
    }

    /// Whether a chunk has told where `input` ends. Until then a fetch must not wait, or an empty partition would
    /// never be seen to be idle.
    pub fn knows_end(&self, input: usize) -> bool {
        self.inputs[input].lag().is_some() && !self.awaits_end(input)
    }

    /// Hands over a fetched chunk. One that does not start at the offset last wanted is ignored.
    pub fn feed(&mut self, input: usize, chunk: Chunk, now: Millis) {
        self.shared.now = now;
        self.expire_schemas(now);
        self.note_end(input, chunk.end);
        let had_followed = self.inputs[input].has_followed();
        if let Err(failure) = self.inputs[input].feed(chunk) {
            return self.discard_and_stop(StopReason::Failed(failure));
        }
        // B5: even an empty chunk can show that a table is loaded, which may complete the round of a switch.
        self.has_due_work |= !had_followed && self.inputs[input].has_followed();
        self.note_catch_up();
    }

    /// The first offset of `input` that has not been processed.
    pub fn position(&self, input: usize) -> Offset {
        self.inputs[input].progress.next
    }

    /// E3: goes on with another revision of the same layout, and clears a failure. Work that was not sealed is done
    /// again.
    pub fn swap(
        &mut self,
        plan: Arc<Plan>,
        topics: &BTreeMap<Topic, TopicInfo>,
        now: Millis,
    ) -> Result<(), TaskFailure> {
        if plan.layout().stages != self.plan.layout().stages {
            return Err(TaskFailure::new("a running task cannot change its layout"));
        }
        let plan = plan.at_level(self.plan.level()).map_err(TaskFailure::new)?;
        plan.check_copartitioning(&self.sizing).map_err(TaskFailure::new)?;
        let stage = stage_of(&plan, self.id())?;
        self.shared.outbox = outbox(&plan, &stage, self.shared.duty.as_ref(), &self.internal, topics)?;
        (self.shared.policy, self.shared.now) = (stage.policy, now);
        self.inputs.iter_mut().for_each(|input| input.replan(&stage, now));
        self.throttle = Throttle::of(&plan, &self.sizing);
        self.loading = TableLoading::new(&plan, &stage, &self.inputs, &self.globals, &self.shared);
        self.shared.globals = globals_of(&plan, &stage, &self.globals);
        (self.plan, self.stage) = (plan, stage);
        self.plan_following();
        self.plan_ordering();
        self.apply_duty();
        self.sealed_counters.emitted.clear();
        self.shared.schemas.refresh();
        if self.started {
            self.stop_reason = self.inputs.iter().find_map(|input| input.check_topic().err()).map(StopReason::Failed);
            self.run_guarded(Self::rewind);
        }
        Ok(())
    }

    /// Why the task has failed, if it has. A task that is [blocked](Task::blocked_on) has not failed.
    pub fn failure(&self) -> Option<&TaskFailure> {
        match &self.stop_reason {
            Some(StopReason::Failed(failure)) => Some(failure),
            Some(StopReason::Blocked(_)) | None => None,
        }
    }

    /// Whether all input, as far as it is known to go, is processed and committed.
    pub fn is_settled(&self) -> bool {
        self.is_at_rest() && !self.has_waiting() && self.inputs.iter().all(InputPartition::is_exhausted)
    }

    /// Whether it is settled, or has committed all that it can do until another task goes on.
    pub fn is_settled_or_held(&self) -> bool {
        let is_held = |at: usize| !self.may_read(at) || self.is_stopped(at);
        self.is_at_rest()
            && (self.snapshot_due_at().is_none() || self.is_snapshot_unchanged())
            && self.inputs.iter().enumerate().all(|(at, input)| input.is_exhausted() || is_held(at))
    }

    fn is_at_rest(&self) -> bool {
        self.is_running()
            && !(self.has_due_work || self.in_flight || self.has_unsealed())
            && self.graph.flush_at().or(self.waking.until()).is_none()
            && self.due_announcement().is_none()
            && !self.is_scan_due()
    }

    /// Sets the memory of each of the task's states.
    pub fn set_cache_bytes(&mut self, bytes: usize) {
        self.shared.states.iter_mut().for_each(|state| state.set_memory_bytes(bytes));
    }

    /// Has each state write to the disk once this much waits for it.
    pub fn set_write_bytes(&mut self, bytes: usize) {
        self.shared.states.iter_mut().for_each(|state| state.set_write_bytes(bytes));
    }

    /// Roughly the memory that each of its states takes.
    pub fn state_bytes(&self) -> impl Iterator<Item = usize> {
        self.shared.states.iter().map(State::used_bytes)
    }

    /// F2: discards buffered records and all that is not committed, and puts committed state on disk.
    ///
    /// Dropping a task is as safe, and so is an error here: the next start only has more to restore.
    pub fn close(mut self) -> Result<(), TaskFailure> {
        Ok(self.shared.states.iter_mut().try_for_each(State::write)?)
    }

    /// Prepares for a run in memory, whose wall clock stands still: nothing is paced, and generators are fed.
    pub fn run_unpaced(&mut self) {
        (self.throttle, self.shared.standalone_watermark_interval) = (None, 0);
        // A caller that pushes one source after another could not let a slower one catch up.
        self.set_max_lead_bytes(usize::MAX);
        self.inputs.iter_mut().for_each(InputPartition::expect_feeding);
    }

    /// Logs no more warnings about bad or late records. They are still counted.
    pub fn mute_warnings(&mut self) {
        self.shared.warnings_muted_until = Millis::MAX;
    }

    /// Declares that a source's partition has no more records than were fed. Its watermark then goes to the end of
    /// time, which closes every window.
    pub fn end_input(&mut self, input: usize) {
        self.inputs[input].end();
        self.has_due_work = true;
    }

    fn is_running(&self) -> bool {
        self.started && self.stop_reason.is_none()
    }
}

fn stage_of(plan: &Plan, id: &TaskId) -> Result<Arc<Stage>, TaskFailure> {
    plan.stage(&id.stage).cloned().ok_or_else(|| TaskFailure::new(format!("the topology has no stage `{}`", id.stage)))
}

fn globals_of(plan: &Plan, stage: &Stage, globals: &GlobalTables) -> Vec<Option<Arc<GlobalTable>>> {
    plan.globals().iter().enumerate().map(|(at, spec)| stage.globals.contains(&at).then(|| globals.get(spec))).collect()
}

fn info_of(topics: &BTreeMap<Topic, TopicInfo>, topic: &Topic) -> Result<TopicInfo, TaskFailure> {
    topics.get(topic).cloned().ok_or_else(|| TaskFailure::new(format!("topic `{topic}` does not exist")))
}

fn outbox(
    plan: &Plan,
    stage: &Stage,
    duty: Option<&RebuildDuty>,
    internal: &TopologyTopics,
    topics: &BTreeMap<Topic, TopicInfo>,
) -> Result<Outbox, TaskFailure> {
    let names = stage.targets.iter().map(|target| target.topic(internal));
    let outputs = names.map(|topic| info_of(topics, &topic).map(|info| (topic, info)));
    let mut outbox = Outbox::new(outputs.collect::<Result<Vec<_>, _>>()?, plan.compression());
    row_scan::add_staging(&mut outbox, stage, duty, &internal.internal, topics)?;
    Ok(outbox)
}
