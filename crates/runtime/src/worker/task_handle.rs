//! One task on a worker, from its assignment to its release. Every change of phase is in this file.
//!
//! ```text
//! Closed ─> Describing ─> Restoring <─> Running
//! ```
//!
//! Only an active copy goes on to `Running`, and it returns to `Restoring` when it is demoted. A failure that reopening
//! may fix leads from any phase to `Closed`.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::commit::SealedTask;
use super::context::WorkerContext;
use super::jobs::{Job, JobResult, Topics};
use super::restore::RestoringTask;
use super::running::{RunningTask, drains_of};
use super::scheduler::TaskNeeds;
use super::skip_run::SkipRun;
use super::{changelog_poller, opening, rebuild};
use crate::EventKind;
use crate::backoff::Backoff;
use crate::instance_state::{DesiredTask, is_beside, shown_id};
use crate::measures::{Counts, Tally};
use anabranch_coordination::Role;
use anabranch_engine::task::{Task, TaskFailure, TaskSetup};
use anabranch_log::Recovery;
use anabranch_types::{Millis, Name, Offset, Partition};

/// A task is driven at least this often while it has a timer, in case the wall clock has jumped.
const MAX_SLEEP_MS: Millis = 60_000;
/// A task keeps this much of each input that it has read, to replay after a failure. Beyond that it fetches again.
const MAX_KEPT_INPUT_BYTES: usize = 256 << 10;

/// What a worker keeps for one task. It outlives the failures and reopenings of the [`Task`] inside it.
pub struct TaskHandle {
    pub desired: DesiredTask,
    pub phase: Phase,
    /// The task takes no more records, and is released once what it has done is committed.
    pub is_closing: bool,
    /// The task has a share in the commit that is in flight.
    pub is_in_flight: bool,
    /// Why the task last had to reopen. It is kept until the task shows that it works.
    pub error: Option<String>,
    /// Changelog offsets read before the task started.
    pub restored: u64,
    /// The error is that input has expired unread.
    pub has_gap: bool,
    /// Set while the task skips each record that fails.
    pub skip_run: Option<SkipRun>,
    /// The topology's tally, and how much of the open task's counts it has.
    pub tally: Arc<Tally>,
    pub counted: Counts,
    /// A `skip` request allows the next start to pass over such input.
    skips_gaps: bool,
    /// The task's state was unreadable, and the task has not worked since.
    was_corrupted: bool,
    /// The next poll of the changelogs' end offsets.
    changelog_poller: Option<Job>,
    backoff: Backoff,
    /// The failure that was last logged, so that a retry does not log it again.
    logged_failure: Option<String>,
}

/// Where a task is in its lifecycle.
pub enum Phase {
    /// Nothing is open. The task opens at this time, which after a failure is the end of its back-off.
    Closed(Instant),
    /// The task's topics are being looked up or created.
    Describing {
        _job: Job,
    },
    Restoring(Box<RestoringTask>),
    Running(Box<RunningTask>),
}

impl Phase {
    fn task(&mut self) -> Option<&mut Task> {
        match self {
            Self::Restoring(restore) => Some(&mut restore.task),
            Self::Running(run) => Some(&mut run.task),
            Self::Closed(_) | Self::Describing { .. } => None,
        }
    }
}

impl TaskHandle {
    pub fn new(desired: DesiredTask, tally: Arc<Tally>) -> Self {
        Self {
            desired,
            phase: Phase::Closed(Instant::now()),
            is_closing: false,
            is_in_flight: false,
            error: None,
            restored: 0,
            has_gap: false,
            skip_run: None,
            tally,
            counted: Counts::default(),
            skips_gaps: false,
            was_corrupted: false,
            changelog_poller: None,
            backoff: Backoff::default(),
            logged_failure: None,
        }
    }

    /// Applies what the instance state now wants of the task. With `None`, the task closes.
    pub fn set_desired(&mut self, desired: Option<DesiredTask>, cx: &mut WorkerContext<'_>) {
        let Some(desired) = desired.filter(|_| !self.is_closing) else { return self.is_closing = true };
        let (old, new) = (&self.desired.assigned, &desired.assigned);
        // A restart is a close. The task is desired again once it is released, and its state is still on disk.
        if old.controls.restarts != new.controls.restarts {
            return self.is_closing = true;
        }
        if let (Phase::Restoring(restore), Role::Active) = (&mut self.phase, old.role)
            && new.role != Role::Active
        {
            restore.stand_by();
        }
        let is_skipped = old.controls.skips != new.controls.skips;
        let is_revised = self.desired.plan.revision() != desired.plan.revision() || old.duty != new.duty;
        self.desired = desired;
        self.skip_run.take_if(|_| is_revised);
        self.skips_gaps |= is_skipped && std::mem::take(&mut self.has_gap);
        match &mut self.phase {
            Phase::Running(run) => {
                if is_skipped {
                    run.task.skip();
                }
                if is_revised && let Err(failure) = run.revise(&self.desired, cx) {
                    self.fail(failure, cx);
                }
            }
            // A task that is not running has no work to lose, so it simply reopens.
            _ if is_revised || self.skips_gaps && is_skipped => self.close_for(Duration::ZERO),
            _ => {}
        }
    }

    /// Passes a finished job to the phase that started it.
    pub fn on_job_result(&mut self, done: JobResult, cx: &mut WorkerContext<'_>) {
        let handled = match (&mut self.phase, done) {
            (Phase::Describing { .. }, JobResult::TopicsDescribed(Ok(topics))) => self.create(topics, cx),
            (Phase::Restoring(restore), JobResult::StartOffsetsFound(Ok(offsets))) => restore.located(offsets, cx),
            (Phase::Restoring(restore), JobResult::ChangelogFetched(at, chunk, _permit)) => {
                restore.on_chunk(at, chunk, cx)
            }
            (Phase::Running(run), JobResult::TopicsDescribed(Ok(topics))) => run.swap(&self.desired, topics, cx.now),
            (Phase::Running(run), JobResult::InputFetched(at, chunk, permit)) => {
                self.has_gap |= chunk.as_ref().is_err_and(|error| error.recovery == Recovery::OutOfRange);
                run.fetched(at, chunk, permit, cx).map_err(TaskFailure::new)
            }
            (Phase::Running(run), JobResult::SnapshotTaken(snapshot)) => return run.observed(snapshot, cx.now),
            (Phase::Running(run), JobResult::ProgressRead(read)) => return run.follower.hand_over(read, &mut run.task),
            (_, JobResult::EndOffsetsSampled(samples)) => self.on_end_offsets(samples, cx),
            (Phase::Running(run), JobResult::RequestEnded(outcome)) => run.request.ended(outcome, &mut run.task, cx),
            (_, JobResult::TopicsDescribed(Err(error)) | JobResult::StartOffsetsFound(Err(error))) => {
                Err(TaskFailure::new(error))
            }
            _ => unreachable!("a job is dropped with the phase that started it"),
        };
        if let Err(failure) = handled {
            self.fail(failure, cx);
        }
    }

    fn on_end_offsets(
        &mut self,
        samples: Vec<changelog_poller::EndOffsetSample>,
        cx: &mut WorkerContext<'_>,
    ) -> Result<(), TaskFailure> {
        let Some(task) = self.phase.task() else { return Ok(()) };
        self.changelog_poller = changelog_poller::schedule(task, cx);
        samples.into_iter().try_for_each(|seen| task.observe_end(seen.changelog, seen.end, seen.time))
    }

    fn create(&mut self, topics: Topics, cx: &mut WorkerContext<'_>) -> Result<(), TaskFailure> {
        let (assigned, plan, runtime) = (&self.desired.assigned, rebuild::plan_of(&self.desired)?, cx.runtime);
        let (app, id, sizing) = (runtime.config.app.clone(), assigned.id.clone(), assigned.sizing.clone());
        let setup = TaskSetup {
            app,
            id,
            plan: plan.at_level(runtime.upgrade.level()).map_err(TaskFailure::new)?,
            sizing,
            storage: assigned.storage.clone(),
            duty: assigned.duty.clone(),
            store: cx.store.clone(),
            globals: runtime.globals.clone(),
            topics: topics.clone(),
        };
        let mut task = Task::create(setup)?;
        task.set_cache_bytes(cx.cache_bytes);
        self.changelog_poller = changelog_poller::schedule(&task, cx);
        task.set_registry_access(runtime.config.registry_access());
        self.phase = Phase::Restoring(Box::new(RestoringTask::new(task, topics)));
        Ok(())
    }

    /// Advances the task as far as it can without waiting, starts the requests that are missing, and returns what the
    /// task needs next.
    pub fn drive(&mut self, cx: &mut WorkerContext<'_>) -> TaskNeeds {
        self.drive_skip_run();
        self.note_failure(cx);
        if let Some(task) = self.phase.task() {
            task.set_write_bytes(cx.limits.write_bytes);
            task.set_slice_size(cx.limits.slice_size);
        }
        match &mut self.phase {
            Phase::Running(_) => return self.drive_running(cx),
            // The task must not be reopened or released while it has a commit in flight, whose outcome decides where it
            // resumes.
            _ if self.is_in_flight => {}
            _ if self.is_closing => return TaskNeeds { release: true, ..TaskNeeds::default() },
            Phase::Closed(until) if *until > Instant::now() => {
                return TaskNeeds { wake_at: Some(*until), ..TaskNeeds::default() };
            }
            Phase::Closed(_) => {
                let (sources, made) = match opening::topics_of(cx.runtime, &self.desired) {
                    Ok(topics) => topics,
                    Err(failure) => {
                        self.fail(failure, cx);
                        return self.drive(cx);
                    }
                };
                let described = opening::describe(cx.runtime.clone(), sources, made);
                self.phase =
                    Phase::Describing { _job: cx.start(async { JobResult::TopicsDescribed(described.await) }) };
            }
            Phase::Describing { .. } => {}
            Phase::Restoring(restore) => {
                let resumes = restore.drive(&self.desired, self.skips_gaps, cx);
                let wake_at = restore.wake_at();
                // A standby commits nothing, so catching up is its proof that an earlier failure is over.
                if self.desired.assigned.role != Role::Active && restore.lag() == Some(0) {
                    self.recover();
                }
                if let Some(resumes) = resumes
                    && let Phase::Restoring(restore) = std::mem::replace(&mut self.phase, Phase::Closed(Instant::now()))
                {
                    let RestoringTask { task, topics, restored, .. } = *restore;
                    (self.restored, self.skips_gaps) = (restored, false);
                    self.phase = Phase::Running(Box::new(RunningTask::start(
                        task,
                        resumes,
                        self.desired.clone(),
                        topics,
                        cx.now,
                    )));
                    return self.drive(cx);
                }
                return TaskNeeds { wake_at, ..TaskNeeds::default() };
            }
        }
        TaskNeeds::default()
    }

    /// This comes before failures are logged, so that a run of bad records does not fill the event log.
    fn drive_skip_run(&mut self) {
        let Some(skip_run) = &mut self.skip_run else { return };
        let is_active = !self.is_closing && self.desired.assigned.role == Role::Active;
        let goes_on = match &mut self.phase {
            // A paused task skips one record, and cannot try the next.
            Phase::Running(run) if is_active => skip_run.drive(&mut run.task) && self.desired.halt.is_none(),
            _ => false,
        };
        self.skip_run.take_if(|_| !goes_on);
    }

    fn drive_running(&mut self, cx: &mut WorkerContext<'_>) -> TaskNeeds {
        let Phase::Running(run) = &mut self.phase else { return TaskNeeds::default() };
        // Taps are found by the name of the progress, so a task that runs beside the topology has none.
        run.task.set_taps(cx.runtime.taps.of(&self.desired.assigned.progress_name));
        run.task.set_next_plan(self.desired.next_plan.as_ref());
        run.task.forget_read_input(MAX_KEPT_INPUT_BYTES);
        let unsealed_bytes = run.task.unsealed_bytes();

        // A demoted task becomes a standby only once all its work is committed.
        let is_demoted = !self.is_closing && self.desired.assigned.role != Role::Active;
        if is_demoted && !self.is_in_flight && !run.task.has_unsealed() {
            self.stand_by(cx);
            return self.drive(cx);
        }

        // Start the requests that the task needs. One that is closing, demoted or halted reads no more input.
        let is_wanted = !self.is_closing && !is_demoted && self.desired.halt.is_none();
        run.task.drain(drains_of(&self.desired).map(|_| &self.desired.assigned.drained_steps));
        let mut observe_at = None;
        if is_wanted {
            run.fetch(&self.desired, cx);
            run.follower.drive(&self.desired.assigned, cx);
            observe_at = run.observe(cx);
        }
        run.request.drive(&run.task, is_wanted, cx);

        // A task at one of its commit limits stops working, which makes its epoch due at once.
        let has_room = unsealed_bytes < cx.limits.epoch_bytes
            && run.task.due_bytes() < cx.limits.due_bytes
            && run.task.may_change_more(cx.limits.changed_bytes);
        let may_work = is_wanted && !run.is_revising() && has_room;
        let (now, seal_at) = (Instant::now(), run.seal_at(may_work, cx.now));
        let pause_until = |at: Millis| Duration::from_millis(at.saturating_sub(cx.now).clamp(0, MAX_SLEEP_MS) as u64);
        let pause = run.task.wake_at().filter(|_| may_work).map(pause_until);
        let timers = pause.into_iter().chain(observe_at.map(pause_until)).map(|pause| now + pause);
        let needs = TaskNeeds {
            work: pause == Some(Duration::ZERO),
            yields: rebuild::yields(&self.desired.assigned),
            seal: seal_at.is_some_and(|at| at <= Instant::now()),
            join_commit: cx.limits.joins_commits && !run.task.merges() && run.pacer.is_half_grown(),
            release: self.is_closing && seal_at.is_none() && !self.is_in_flight,
            wake_at: timers.chain(seal_at).filter(|at| *at > now).min(),
            unsealed_bytes,
        };
        run.release_permits(needs.work);
        if self.error.is_some() && run.task.is_settled() {
            self.recover();
        }
        needs
    }

    /// Demotes a running task to a standby, in place. A task that is between two revisions reopens instead.
    fn stand_by(&mut self, cx: &WorkerContext<'_>) {
        if matches!(&self.phase, Phase::Running(run) if run.is_revising()) {
            return self.close_for(Duration::ZERO);
        }
        if let Phase::Running(run) = std::mem::replace(&mut self.phase, Phase::Closed(Instant::now())) {
            match run.stand_by() {
                Ok(restore) => self.phase = Phase::Restoring(Box::new(restore)),
                Err(failure) => self.fail(failure, cx),
            }
        }
    }

    /// Handles a failure inside the task. The task stays open, unless the failure is transient and reopening may help.
    fn note_failure(&mut self, cx: &WorkerContext<'_>) {
        let Phase::Running(run) = &self.phase else { return };
        match run.task.failure() {
            Some(failure) if failure.transient => self.fail(failure.clone(), cx),
            Some(_) if self.skip_run.is_some() => {}
            Some(failure) => self.log_failure(failure.to_string(), cx),
            None => match run.task.next_plan_failure() {
                Some(failure) => {
                    let topology = &self.desired.assigned.id.topology;
                    self.log_once(
                        format!("the new version of `{topology}` failed, so the old one runs on: {failure}"),
                        cx,
                    );
                }
                None if self.error.is_none() => self.logged_failure = None,
                None => {}
            },
        }
    }

    /// The topology whose live records this task's commits are for. B4: a build has a name of its own, and a scan of
    /// stored rows is for no live record, so the running version counts as the neighbour of both.
    pub fn own_live_work(&self) -> Option<&Name> {
        let is_scanning = matches!(&self.phase, Phase::Running(run) if run.task.is_scanning_beside_input());
        (!is_scanning).then_some(&self.desired.assigned.progress_name)
    }

    pub fn work(&mut self, now: Millis) {
        if let Phase::Running(run) = &mut self.phase {
            run.task.work(now);
        }
    }

    /// Ends the task's open epoch, and returns what must be committed for it, if anything.
    pub fn seal(&mut self, cx: &WorkerContext<'_>) -> Option<SealedTask> {
        let Phase::Running(run) = &mut self.phase else { return None };
        let mut sealed = run.task.seal(cx.now);
        if let Some(sealed) = &mut sealed {
            sealed.progress.append(&mut run.first_reads);
        }
        let is_live = !is_beside(&self.desired.assigned);
        if is_live && !run.pacer.is_behind() && sealed.as_ref().is_some_and(|sealed| !sealed.writes.is_empty()) {
            cx.runtime.latency_sensitive.note_caught_up(&self.desired.assigned.id.topology);
        }
        run.pacer.note_sealed();
        self.is_in_flight = sealed.is_some();
        sealed.map(|sealed| SealedTask {
            task: cx.task,
            progress_name: self.desired.assigned.progress_name.clone(),
            sealed,
        })
    }

    pub fn committed(&mut self, part: SealedTask, ends: &[(Partition, Offset)], cx: &WorkerContext<'_>) {
        self.is_in_flight = false;
        let Phase::Running(run) = &mut self.phase else { return };
        run.task.committed(ends);
        for (input, progress) in part.sealed.progress {
            if let Some(kind) = run.committed(&input, progress.next) {
                cx.runtime.committed_offsets.note(&part.progress_name, input, kind, &progress);
            }
        }
        // Only a commit with output proves that a failure is over, since the failure may have been a refused write.
        if !part.sealed.writes.is_empty() {
            self.recover();
        }
    }

    /// Drops the task with all that it has not committed, and opens it again: at once if its state was corrupted (F3),
    /// and after a pause for any other failure (F4).
    pub fn fail(&mut self, failure: TaskFailure, cx: &WorkerContext<'_>) {
        // F3: the store has already wiped the corrupted state, in `wipe_corrupt`, so reopening restores it. That is
        // tried only once. If it did not help, the fault is in the changelog, and is reported like any other failure.
        if failure.corrupted && !std::mem::replace(&mut self.was_corrupted, true) {
            cx.emit_corrupted(&self.desired.assigned.id, &failure.cause);
            return self.close_for(Duration::ZERO);
        }
        let pause = self.backoff.next();
        self.close_for(pause);
        self.error = Some(failure.to_string());
        self.log_failure(failure.to_string(), cx);
    }

    fn recover(&mut self) {
        (self.error, self.backoff, self.was_corrupted, self.has_gap) = (None, Backoff::default(), false, false);
    }

    /// Closes the task, to be reopened after `pause`.
    fn close_for(&mut self, pause: Duration) {
        (self.changelog_poller, self.counted) = (None, Counts::default());
        let task = match std::mem::replace(&mut self.phase, Phase::Closed(Instant::now() + pause)) {
            Phase::Restoring(restore) => restore.task,
            Phase::Running(run) => run.task,
            Phase::Closed(_) | Phase::Describing { .. } => return,
        };
        if let Err(failure) = task.close()
            && !failure.corrupted
        {
            tracing::warn!(target: "anabranch::runtime::worker::slot",
                "{}: {failure}; its next start will have more to restore", self.desired.assigned.id
            );
        }
    }

    pub fn close(mut self) {
        self.close_for(Duration::ZERO);
    }

    /// The memory that each of its states takes.
    pub fn state_bytes(&self) -> impl Iterator<Item = usize> {
        let task = match &self.phase {
            Phase::Restoring(restore) => Some(&restore.task),
            Phase::Running(run) => Some(&run.task),
            Phase::Closed(_) | Phase::Describing { .. } => None,
        };
        task.into_iter().flat_map(Task::state_bytes)
    }

    pub fn set_cache_bytes(&mut self, bytes: usize) {
        self.phase.task().into_iter().for_each(|task| task.set_cache_bytes(bytes));
    }

    fn log_failure(&mut self, cause: String, cx: &WorkerContext<'_>) {
        self.log_once(format!("task {} failed: {cause}", shown_id(&self.desired.assigned)), cx);
    }

    fn log_once(&mut self, message: String, cx: &WorkerContext<'_>) {
        if self.logged_failure.as_ref() != Some(&message) {
            cx.runtime.event_log.emit(EventKind::Failed, Some(&self.desired.assigned.id.topology), message.clone());
            self.logged_failure = Some(message);
        }
    }
}
