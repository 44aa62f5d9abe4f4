//! One task on a worker, from its order to its release. Every change of phase is in this file.
//!
//! ```text
//! Resting ─> Describing ─> Restoring <─> Running
//! ```
//!
//! Only an active copy goes on to `Running`, and it comes back when it is demoted. A failure that opening anew may mend
//! leads from any phase to `Resting`.

use std::time::Duration;

use tokio::time::Instant;

use super::agenda::Needs;
use super::commit::Part;
use super::context::Context;
use super::jobs::{Done, Job, Topics};
use super::restore::Restore;
use super::run::Run;
use super::{opening, vigil};
use crate::EventKind;
use crate::backoff::Backoff;
use crate::board::Order;
use anabranch_coordination::Role;
use anabranch_engine::task::{Failure, Task, TaskSetup};
use anabranch_log::Recovery;
use anabranch_types::{Millis, Offset, Partition};

/// A task is asked again this often, in case the wall clock has jumped.
const MAX_SLEEP_MS: Millis = 60_000;

pub struct Slot {
    pub order: Order,
    pub phase: Phase,
    /// It takes no more records, and is released once what it has done is committed.
    pub is_closing: bool,
    /// It has a part in the epoch that is being committed.
    pub is_in_flight: bool,
    /// Why it last had to open again. It is kept until the task shows that it works.
    pub error: Option<String>,
    /// Changelog offsets read before it started.
    pub restored: u64,
    /// Its error is that input has expired unread.
    pub has_gap: bool,
    /// A `skip` has granted that its next start passes over such input.
    skips_gaps: bool,
    /// Its state was unreadable, and it has not worked since.
    was_corrupted: bool,
    /// The next look at where its changelogs end.
    vigil: Option<Job>,
    backoff: Backoff,
    /// The failure that has been told of.
    told: Option<String>,
}

pub enum Phase {
    /// Nothing is open before this time.
    Resting(Instant),
    /// Its topics are being found or made.
    Describing {
        _job: Job,
    },
    Restoring(Box<Restore>),
    Running(Box<Run>),
}

impl Phase {
    fn task(&mut self) -> Option<&mut Task> {
        match self {
            Self::Restoring(restore) => Some(&mut restore.task),
            Self::Running(run) => Some(&mut run.task),
            Self::Resting(_) | Self::Describing { .. } => None,
        }
    }
}

impl Slot {
    pub fn new(order: Order) -> Self {
        Self {
            order,
            phase: Phase::Resting(Instant::now()),
            is_closing: false,
            is_in_flight: false,
            error: None,
            restored: 0,
            has_gap: false,
            skips_gaps: false,
            was_corrupted: false,
            vigil: None,
            backoff: Backoff::default(),
            told: None,
        }
    }

    /// Takes new orders. With none, the task closes.
    pub fn obey(&mut self, order: Option<Order>, cx: &mut Context<'_>) {
        let Some(order) = order.filter(|_| !self.is_closing) else { return self.is_closing = true };
        let (old, new) = (&self.order.grant, &order.grant);
        // The worker is given the task again when it has released it, and finds the state where it left it.
        if old.controls.restarts != new.controls.restarts {
            return self.is_closing = true;
        }
        if let (Phase::Restoring(restore), Role::Active) = (&mut self.phase, old.role)
            && new.role != Role::Active
        {
            restore.stand_by();
        }
        let is_skipped = old.controls.skips != new.controls.skips;
        let is_revised = self.order.plan.revision() != order.plan.revision();
        self.order = order;
        self.skips_gaps |= is_skipped && std::mem::take(&mut self.has_gap);
        match &mut self.phase {
            Phase::Running(run) => {
                if is_skipped {
                    run.task.skip();
                }
                if is_revised && let Err(failure) = run.revise(&self.order, cx) {
                    self.fail(failure, cx);
                }
            }
            _ if is_revised || self.skips_gaps && is_skipped => self.rest(Duration::ZERO),
            _ => {}
        }
    }

    pub fn handle(&mut self, done: Done, cx: &mut Context<'_>) {
        let handled = match (&mut self.phase, done) {
            (Phase::Describing { .. }, Done::Described(Ok(topics))) => self.create(topics, cx),
            (Phase::Restoring(restore), Done::Located(Ok(bearings))) => restore.located(bearings, cx),
            (Phase::Restoring(restore), Done::Followed(at, chunk, _turn)) => restore.followed(at, chunk, cx),
            (Phase::Running(run), Done::Described(Ok(topics))) => run.swap(&self.order, topics, cx.now),
            (Phase::Running(run), Done::Probed(topic, info)) => run.probed(topic, info, cx.now).map_err(Failure::new),
            (Phase::Running(run), Done::Fetched(at, chunk, turn)) => {
                self.has_gap |= chunk.as_ref().is_err_and(|error| error.recovery == Recovery::OutOfRange);
                run.fetched(at, chunk, turn, cx).map_err(Failure::new)
            }
            (Phase::Running(run), Done::Observed(snapshot)) => return run.observed(snapshot, cx.now),
            (_, Done::Sighted(sightings)) => self.sighted(sightings, cx),
            (Phase::Running(run), Done::Answered(outcome)) => return run.schemas.ended(outcome, &mut run.task, cx),
            (_, Done::Described(Err(error)) | Done::Located(Err(error))) => Err(Failure::new(error)),
            _ => unreachable!("a job is dropped with the phase that started it"),
        };
        if let Err(failure) = handled {
            self.fail(failure, cx);
        }
    }

    fn sighted(&mut self, sightings: Vec<vigil::Sighting>, cx: &mut Context<'_>) -> Result<(), Failure> {
        let Some(task) = self.phase.task() else { return Ok(()) };
        self.vigil = vigil::keep(task, cx);
        sightings.into_iter().try_for_each(|seen| task.sight_end(seen.changelog, seen.end, seen.time))
    }

    fn create(&mut self, topics: Topics, cx: &mut Context<'_>) -> Result<(), Failure> {
        let (Order { grant, plan, .. }, node) = (&self.order, cx.node);
        let (app, id, sizing) = (node.config.app.clone(), grant.id.clone(), grant.sizing.clone());
        let setup = TaskSetup {
            app,
            id,
            plan: plan.clone(),
            sizing,
            store: cx.store.clone(),
            globals: node.globals.clone(),
            topics: topics.clone(),
        };
        let mut task = Task::create(setup)?;
        task.set_cache_bytes(cx.cache_bytes);
        self.vigil = vigil::keep(&task, cx);
        task.set_registry_access(node.config.registry_access());
        self.phase = Phase::Restoring(Box::new(Restore::new(task, topics)));
        Ok(())
    }

    /// Moves on as far as it can without waiting, and starts the requests that are missing.
    pub fn drive(&mut self, cx: &mut Context<'_>) -> Needs {
        self.note_failure(cx);
        self.phase.task().into_iter().for_each(|task| task.set_write_bytes(cx.stride.write_bytes));
        match &mut self.phase {
            Phase::Running(_) => return self.drive_running(cx),
            // The epoch in flight still counts as this task's, whatever becomes of it.
            _ if self.is_in_flight => {}
            _ if self.is_closing => return Needs { release: true, ..Needs::default() },
            Phase::Resting(until) if *until > Instant::now() => {
                return Needs { wake_at: Some(*until), ..Needs::default() };
            }
            Phase::Resting(_) => {
                let (sources, made) = opening::topics_of(cx.node, &self.order);
                let described = opening::describe(cx.node.clone(), sources, made);
                self.phase = Phase::Describing { _job: cx.start(async { Done::Described(described.await) }) };
            }
            Phase::Describing { .. } => {}
            Phase::Restoring(restore) => {
                let resumes = restore.drive(&self.order, self.skips_gaps, cx);
                let wake_at = restore.wake_at();
                if self.order.grant.role != Role::Active && restore.lag() == Some(0) {
                    self.recover();
                }
                if let Some(resumes) = resumes
                    && let Phase::Restoring(restore) =
                        std::mem::replace(&mut self.phase, Phase::Resting(Instant::now()))
                {
                    let Restore { task, topics, restored, .. } = *restore;
                    (self.restored, self.skips_gaps) = (restored, false);
                    self.phase =
                        Phase::Running(Box::new(Run::start(task, resumes, self.order.clone(), topics, cx.now)));
                    return self.drive(cx);
                }
                return Needs { wake_at, ..Needs::default() };
            }
        }
        Needs::default()
    }

    fn drive_running(&mut self, cx: &mut Context<'_>) -> Needs {
        let Phase::Running(run) = &mut self.phase else { return Needs::default() };
        run.task.set_taps(cx.node.taps.of(&self.order.grant.id.topology));
        run.task.forget_read_input();
        let unsealed_bytes = run.task.unsealed_bytes();
        let is_demoted = !self.is_closing && self.order.grant.role != Role::Active;
        if is_demoted && !self.is_in_flight && !run.task.has_unsealed() {
            self.stand_by(cx);
            return self.drive(cx);
        }
        let is_wanted = !self.is_closing && !is_demoted && self.order.halt.is_none();
        run.task.drain(self.order.grant.drains.as_ref().map(|_| &self.order.grant.drained_steps));
        let mut observe_at = None;
        if is_wanted {
            run.fetch(&self.order, cx);
            run.probe(cx);
            observe_at = run.observe(cx);
        }
        run.schemas.drive(&run.task, cx);
        let has_room = unsealed_bytes < cx.stride.epoch_bytes
            && run.task.due_bytes() < cx.stride.due_bytes
            && run.task.may_change_more(cx.stride.changed_bytes);
        let may_work = is_wanted && !run.is_revising() && has_room;
        let (now, seal_at) = (Instant::now(), run.seal_at(may_work, cx.now));
        let pause_until = |at: Millis| Duration::from_millis(at.saturating_sub(cx.now).clamp(0, MAX_SLEEP_MS) as u64);
        let pause = run.task.wake_at().filter(|_| may_work).map(pause_until);
        let timers = pause.into_iter().chain(observe_at.map(pause_until)).map(|pause| now + pause);
        let needs = Needs {
            work: pause == Some(Duration::ZERO),
            seal: seal_at.is_some_and(|at| at <= Instant::now()),
            seal_along: cx.stride.joins_commits && !run.task.merges() && run.backlog.is_half_grown(),
            release: self.is_closing && seal_at.is_none() && !self.is_in_flight,
            wake_at: timers.chain(seal_at).filter(|at| *at > now).min(),
            unsealed_bytes,
        };
        run.review_turns(needs.work);
        if self.error.is_some() && run.task.is_settled() {
            self.recover();
        }
        needs
    }

    /// Makes a running task a copy that follows, in place. One that is between two revisions opens anew.
    fn stand_by(&mut self, cx: &Context<'_>) {
        if matches!(&self.phase, Phase::Running(run) if run.is_revising()) {
            return self.rest(Duration::ZERO);
        }
        if let Phase::Running(run) = std::mem::replace(&mut self.phase, Phase::Resting(Instant::now())) {
            match run.stand_by() {
                Ok(restore) => self.phase = Phase::Restoring(Box::new(restore)),
                Err(failure) => self.fail(failure, cx),
            }
        }
    }

    /// A task that has stopped by itself stays open, unless opening it again may help.
    fn note_failure(&mut self, cx: &Context<'_>) {
        let Phase::Running(run) = &self.phase else { return };
        match run.task.failure() {
            Some(failure) if failure.transient => self.fail(failure.clone(), cx),
            Some(failure) => self.tell(failure.to_string(), cx),
            None if self.error.is_none() => self.told = None,
            None => {}
        }
    }

    pub fn work(&mut self, now: Millis) {
        if let Phase::Running(run) = &mut self.phase {
            run.task.work(now);
        }
    }

    pub fn seal(&mut self, cx: &Context<'_>) -> Option<Part> {
        let Phase::Running(run) = &mut self.phase else { return None };
        let mut sealed = run.task.seal(cx.now);
        if let Some(sealed) = &mut sealed {
            sealed.progress.append(&mut run.first_reads);
        }
        if !run.backlog.is_behind() && sealed.as_ref().is_some_and(|sealed| !sealed.writes.is_empty()) {
            cx.node.company.note_live(&self.order.grant.id.topology);
        }
        run.backlog.note_sealed();
        self.is_in_flight = sealed.is_some();
        sealed.map(|sealed| Part { task: cx.task, topology: self.order.grant.id.topology.clone(), sealed })
    }

    pub fn committed(&mut self, part: Part, ends: &[(Partition, Offset)], cx: &Context<'_>) {
        self.is_in_flight = false;
        let Phase::Running(run) = &mut self.phase else { return };
        run.task.committed(ends);
        for (input, progress) in part.sealed.progress {
            if let Some(kind) = run.committed(&input, progress.next) {
                cx.node.advances.note(&part.topology, input, kind, &progress);
            }
        }
        if !part.sealed.writes.is_empty() {
            self.recover();
        }
    }

    /// Drops the task with all that it has not committed, and opens it again after a pause.
    pub fn fail(&mut self, failure: Failure, cx: &Context<'_>) {
        // If rebuilding did not help, the fault is in the changelog, and is shown as any other.
        if failure.corrupted && !std::mem::replace(&mut self.was_corrupted, true) {
            cx.tell_corrupted(&self.order.grant.id, &failure.cause);
            return self.rest(Duration::ZERO);
        }
        let pause = self.backoff.next();
        self.rest(pause);
        self.error = Some(failure.to_string());
        self.tell(failure.to_string(), cx);
    }

    fn recover(&mut self) {
        (self.error, self.backoff, self.was_corrupted, self.has_gap) = (None, Backoff::default(), false, false);
    }

    fn rest(&mut self, pause: Duration) {
        self.vigil = None;
        let task = match std::mem::replace(&mut self.phase, Phase::Resting(Instant::now() + pause)) {
            Phase::Restoring(restore) => restore.task,
            Phase::Running(run) => run.task,
            Phase::Resting(_) | Phase::Describing { .. } => return,
        };
        if let Err(failure) = task.close()
            && !failure.corrupted
        {
            tracing::warn!(target: "anabranch::runtime::worker::slot", "{}: {failure}; its next start will have more to restore", self.order.grant.id);
        }
    }

    pub fn close(mut self) {
        self.rest(Duration::ZERO);
    }

    /// The memory that each of its states takes.
    pub fn state_bytes(&self) -> impl Iterator<Item = usize> {
        let task = match &self.phase {
            Phase::Restoring(restore) => Some(&restore.task),
            Phase::Running(run) => Some(&run.task),
            Phase::Resting(_) | Phase::Describing { .. } => None,
        };
        task.into_iter().flat_map(Task::state_bytes)
    }

    pub fn set_cache_bytes(&mut self, bytes: usize) {
        self.phase.task().into_iter().for_each(|task| task.set_cache_bytes(bytes));
    }

    fn tell(&mut self, cause: String, cx: &Context<'_>) {
        if self.told.as_ref() != Some(&cause) {
            let id = &self.order.grant.id;
            cx.node.journal.tell(EventKind::Failed, Some(&id.topology), format!("task {id} failed: {cause}"));
            self.told = Some(cause);
        }
    }
}
