//! An active task that has started: its fetches, its open epoch, and a change of revision.

use std::collections::BTreeSet;

use tokio::time::Instant;

use super::context::WorkerContext;
use super::fetch_limiter::{FetchPermit, HeldPermits};
use super::jobs::{Job, JobResult, Topics};
use super::opening;
use super::pacer::EpochPacer;
use super::rebuild::{self, Follower};
use super::requests::PendingRequest;
use super::restore::RestoringTask;
use super::snapshots;
use crate::instance_state::{DesiredTask, OffsetRange};
use crate::progress::first_read;
use anabranch_engine::task::{InputKind, LogSnapshot, Request, StartPosition, Task, TaskFailure, TaskInput};
use anabranch_log::{Fetch, Result, TopicSpec};
use anabranch_types::batch::Chunk;
use anabranch_types::{Millis, Name, Offset, Partition, Progress, StageLayout};

/// An active task that processes input.
pub struct RunningTask {
    pub task: Task,
    /// The desired task whose plan is running. It lags behind the handle's during a change of revision.
    pub desired: DesiredTask,
    /// Answers what the task is blocked on.
    pub request: PendingRequest,
    pub follower: Follower,
    topics: Topics,
    inputs: Vec<InputFetcher>,
    /// Finds the topics of the next revision.
    describing: Option<Job>,
    /// Takes a snapshot of the partitions that the task merges.
    observing: Option<Job>,
    pub pacer: EpochPacer,
    /// The offsets at which the task began to read inputs that had no progress. They are committed with its first
    /// epoch.
    pub first_reads: Vec<(Partition, Progress)>,
}

/// The fetching of one input partition.
struct InputFetcher {
    input: TaskInput,
    /// The fetch in flight, and the offset that it asked for.
    job: Option<(Job, Offset)>,
    /// The last fetch was cut short by its size, so more is sure to follow.
    has_backlog: bool,
    permits: HeldPermits,
    committed: Offset,
    /// The partition's end offset, as of the last fetch.
    end: Offset,
}

impl RunningTask {
    /// Starts `task`, with one `StartPosition` for each input.
    pub fn start(
        mut task: Task,
        resumes: Vec<StartPosition>,
        desired: DesiredTask,
        topics: Topics,
        now: Millis,
    ) -> Self {
        let (mut inputs, mut first_reads) = (Vec::new(), Vec::new());
        for (input, resume) in task.inputs().into_iter().zip(&resumes) {
            let committed = match resume {
                StartPosition::Committed(progress) => progress.next,
                StartPosition::Fresh(start) => {
                    first_reads.extend(first_read(&input.partition, *start).filter(|_| input.kind == InputKind::Topic));
                    *start
                }
            };
            inputs.push(InputFetcher {
                input,
                job: None,
                has_backlog: false,
                permits: HeldPermits::default(),
                committed,
                end: committed,
            });
        }
        task.start(resumes, now);
        Self {
            task,
            desired,
            request: PendingRequest::default(),
            follower: Follower::default(),
            topics,
            inputs,
            describing: None,
            observing: None,
            pacer: EpochPacer::default(),
            first_reads,
        }
    }

    /// E3, E4: changes to the revision and the duty in `desired`. That happens at once, unless a topic must first be
    /// created or given another retention.
    pub fn revise(
        &mut self,
        desired: &DesiredTask,
        cx: &mut WorkerContext<'_>,
    ) -> std::result::Result<(), TaskFailure> {
        self.describing = None;
        if desired.plan.revision() == self.desired.plan.revision()
            && desired.assigned.duty == self.desired.assigned.duty
        {
            return Ok(());
        }
        let (sources, made) = opening::topics_of(cx.runtime, desired)?;
        let is_met = |spec: &TopicSpec| {
            self.topics
                .get(&spec.topic)
                .is_some_and(|info| spec.retention.is_none() || spec.retention == info.retention)
        };
        if made.iter().all(is_met) && sources.iter().all(|topic| self.topics.contains_key(topic)) {
            return self.swap(desired, self.topics.clone(), cx.now);
        }
        let described = opening::describe(cx.runtime.clone(), sources, made);
        self.describing = Some(cx.start(async { JobResult::TopicsDescribed(described.await) }));
        Ok(())
    }

    /// Replaces the task's logic and duty with those of `desired`, keeping its state open.
    pub fn swap(&mut self, desired: &DesiredTask, topics: Topics, now: Millis) -> std::result::Result<(), TaskFailure> {
        let is_edited = desired.plan.revision() != self.desired.plan.revision();
        if desired.assigned.duty != self.desired.assigned.duty {
            // Until the swap below, the task still needs the outputs of its earlier revision.
            let both: Topics = self.topics.clone().into_iter().chain(topics.clone()).collect();
            self.task.set_duty(desired.assigned.duty.clone(), &both, now)?;
            // The new duty may need to know where an input ends now, which a fetch that waits for records never tells.
            self.inputs.iter_mut().for_each(|fetcher| fetcher.job = None);
        }
        if is_edited {
            self.task.swap(rebuild::plan_of(desired)?, &topics, now)?;
        }
        (self.desired, self.topics, self.describing) = (desired.clone(), topics, None);
        self.observing = None;
        // A swap discards the open epoch, so epochs start short again in case another edit follows soon.
        self.pacer = EpochPacer::default();
        Ok(())
    }

    /// Demotes the task to a standby with the same state. All that the task has done must be committed.
    pub fn stand_by(self) -> std::result::Result<RestoringTask, TaskFailure> {
        let Self { mut task, topics, .. } = self;
        task.stand_by(&topics)?;
        Ok(RestoringTask::new(task, topics))
    }

    /// Whether the task waits for the topics of a new revision. It must not work meanwhile, since no record may meet
    /// the old revision once the new one is known.
    pub fn is_revising(&self) -> bool {
        self.describing.is_some()
    }

    /// Starts a fetch for each input that has room.
    pub fn fetch(&mut self, desired: &DesiredTask, cx: &mut WorkerContext<'_>) {
        for (at, fetcher) in self.inputs.iter_mut().enumerate() {
            // A task that has rewound has no use for the fetch in flight, which the new one replaces.
            let is_new = |from: &Offset| fetcher.job.as_ref().is_none_or(|(_, asked)| asked != from);
            // E7: a task that opens during a drain can empty a topic only once the tables that it looks up are loaded.
            let is_allowed = || may_read(&fetcher.input, desired, cx) || self.task.awaits_table(at);
            let Some(from) = self.task.wanted(at).filter(|from| is_new(from) && is_allowed()) else { continue };
            // A fetch that may be large needs a permit: one within a backlog, or one made before the end is known. Only
            // fetches within a backlog are shared, since a shared chunk's `end` may be out of date.
            let (partition, wait) = (fetcher.input.partition.clone(), self.task.knows_end(at));
            let id = self.topics.get(&partition.topic).map(|info| info.id);
            let chunk_start = id.filter(|_| fetcher.has_backlog && wait).map(|id| (id, partition.clone(), from));
            let chunk =
                opening::fetch_input(cx.runtime.clone(), Fetch { partition, from, max_bytes: cx.fetch_bytes, wait });
            let limiter = (fetcher.has_backlog || !wait).then(|| cx.limiter.clone());
            let job = cx.start(async move {
                let (chunk, permit) = match (limiter, chunk_start) {
                    (Some(limiter), Some(chunk_start)) => limiter.share(chunk_start, chunk).await,
                    (Some(limiter), None) => limiter.with_permit(chunk).await,
                    (None, _) => (chunk.await, FetchPermit::default()),
                };
                JobResult::InputFetched(at, chunk, permit)
            });
            fetcher.job = Some((job, from));
        }
    }

    pub fn fetched(
        &mut self,
        at: usize,
        chunk: Result<Chunk>,
        permit: FetchPermit,
        cx: &WorkerContext<'_>,
    ) -> Result<()> {
        let (fetcher, chunk) = (&mut self.inputs[at], chunk?);
        (fetcher.job, fetcher.has_backlog, fetcher.end) = (None, cx.is_cut_short(&chunk), chunk.end);
        fetcher.permits.hold(chunk.next, permit);
        if fetcher.input.kind == InputKind::Repartition {
            self.pacer.note_received(
                chunk.size_bytes(),
                self.desired.assigned.sizing.tasks_of(&self.desired.assigned.id.stage),
            );
        }
        self.task.feed(at, chunk, cx.now);
        Ok(())
    }

    pub fn release_permits(&mut self, is_reading: bool) {
        for (at, fetcher) in self.inputs.iter_mut().enumerate() {
            fetcher.permits.release(self.task.position(at), is_reading);
        }
    }

    /// Starts a snapshot if the task needs one now. Otherwise gives the wall-clock time at which it will.
    pub fn observe(&mut self, cx: &mut WorkerContext<'_>) -> Option<Millis> {
        let due_at = self.task.snapshot_due_at().filter(|_| self.observing.is_none())?;
        if due_at > cx.now {
            return Some(due_at);
        }
        let taken = snapshots::take(
            cx.runtime.clone(),
            self.desired.assigned.progress_name.clone(),
            self.task.watched().clone(),
        );
        self.observing = Some(cx.start(async { JobResult::SnapshotTaken(taken.await) }));
        None
    }

    pub fn observed(&mut self, snapshot: Option<LogSnapshot>, now: Millis) {
        self.observing = None;
        self.task.observe(snapshot, now);
    }

    /// Notes the progress that was committed in `input`, and gives its kind if it is one of the task's.
    pub fn committed(&mut self, input: &Partition, next: Offset) -> Option<InputKind> {
        let fetcher = self.inputs.iter_mut().find(|fetcher| fetcher.input.partition == *input)?;
        fetcher.committed = next;
        Some(fetcher.input.kind)
    }

    /// The record at which the task has failed, if it is the next of an input. A failed result names another record.
    pub fn failed_input(&self) -> Option<(Partition, Offset)> {
        let (partition, offset) = self.task.failure()?.record.as_ref()?;
        let at = self.inputs.iter().position(|fetcher| fetcher.input.partition == *partition)?;
        let is_next = self.inputs[at].input.kind != InputKind::Generator && self.task.position(at) == *offset;
        is_next.then(|| (partition.clone(), *offset))
    }

    pub fn ranges(&self) -> Vec<OffsetRange> {
        let range = |fetcher: &InputFetcher| OffsetRange {
            partition: fetcher.input.partition.clone(),
            committed: fetcher.committed,
            end: fetcher.end,
            stable_end: fetcher.committed,
            is_recreated: false,
            waiting: 0,
            arrivals: Default::default(),
        };
        self.inputs.iter().map(range).collect()
    }

    /// When the open epoch should be sealed, if there is one.
    pub fn seal_at(&mut self, may_work: bool, now: Millis) -> Option<Instant> {
        if !self.task.has_unsealed() {
            self.pacer.note_empty();
            return None;
        }
        // The Schema Registry may be away for long, so the work before the wait is committed at once. A topic is
        // described too soon for that to be worth a commit.
        let needs_schema = matches!(self.task.blocked_on(), Some(Request::Schema(_)));
        let has_stopped = self.task.failure().is_some() || needs_schema || self.task.awaits_seal();
        // In a rebuild, a task may have to stop within its backlog. It then fetches no more, and others wait for it.
        let duty = self.desired.assigned.duty.as_ref();
        let reads_on = |fetcher: &InputFetcher| fetcher.has_backlog && (duty.is_none() || fetcher.job.is_some());
        let has_more = self.inputs.iter().any(reads_on) || self.task.has_more_for_epoch(now);
        let may_merge = self.task.merges() && !duty.is_some_and(|duty| duty.is_switching);
        let at = self.pacer.seal_at(has_more && !has_stopped, may_merge);
        Some(if may_work && !has_stopped { at } else { at.min(Instant::now()) })
    }
}

/// E7: the repartition topics that the task runs to empty. At a rebuild's switch, its duty makes it drain by itself.
pub fn drains_of(desired: &DesiredTask) -> Option<&BTreeSet<Name>> {
    desired.assigned.drains.as_ref().filter(|_| desired.assigned.duty.is_none())
}

/// Whether the task may fetch `input`. During a drain, a task always reads the dropped topics. It reads its other
/// inputs only if its stage reads a dropped topic and writes none, so that nothing refills what is being drained.
fn may_read(input: &TaskInput, desired: &DesiredTask, cx: &WorkerContext<'_>) -> bool {
    drains_of(desired).is_none_or(|dropped| {
        let (id, names) = (&desired.assigned.id, cx.runtime.config.topics_in(&desired.assigned.storage));
        let empties_topic = |stage: &StageLayout| stage.repartitions().any(|id| dropped.contains(id));
        desired
            .plan
            .layout()
            .stages
            .get(&id.stage)
            .is_some_and(|stage| empties_topic(stage) && stage.feeds.is_disjoint(dropped))
            || dropped.iter().any(|step| names.repartition(step) == input.partition.topic)
    })
}
