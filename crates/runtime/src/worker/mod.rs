//! A worker: one thread's loop over the tasks that it owns.
//!
//! Each task that has work gets a bounded slice in turn. What a task has done since its last commit is its open
//! *epoch*. To *seal* the epoch is to hand it over for committing, which happens as soon as the previous commit has
//! ended, except that a task with a backlog lets its epoch grow first.
//!
//! A task is released only when every commit that includes it has ended. When the worker's ownership epoch ends,
//! everything uncommitted is dropped.

mod budget;
mod changelog_poller;
mod commit;
mod context;
mod fetch_limiter;
mod jobs;
mod opening;
mod pacer;
mod queries;
mod rebuild;
mod requests;
mod restore;
mod running;
mod scheduler;
mod skip_run;
mod snapshots;
mod task_handle;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;

use tokio::time::Instant;

pub use skip_run::SkipRequests;

use super::RuntimeContext;
use super::instance_state::{OwnershipEpoch, is_beside};
use anabranch_coordination::TaskKey;
use anabranch_engine::state::Store;
use anabranch_engine::task::TaskFailure;
use budget::MemoryBudget;
use commit::{CommitOutcome, Committer};
use context::WorkerContext;
use fetch_limiter::FetchLimiter;
use jobs::{JobResult, Jobs};
use rebuild::RebuildThrottle;
use scheduler::TaskScheduler;
use task_handle::{Phase, TaskHandle};

/// How many woken tasks get a slice before the worker checks its other events again.
const TURNS_AT_ONCE: usize = 32;

/// One thread's tasks, and the means to fetch and commit for them.
pub struct Worker {
    runtime: Arc<RuntimeContext>,
    number: u16,
    ownership_epoch: OwnershipEpoch,
    store: Store,
    handles: BTreeMap<TaskKey, TaskHandle>,
    scheduler: TaskScheduler,
    jobs: Jobs,
    limiter: FetchLimiter,
    committer: Committer,
    budget: MemoryBudget,
    /// Tasks whose view in the instance state is out of date.
    stale: BTreeSet<TaskKey>,
    /// Tasks that have closed, and that the instance state still counts as open.
    released: Vec<TaskKey>,
    rebuild_throttle: RebuildThrottle,
    is_winding_down: bool,
}

impl Worker {
    pub fn new(runtime: Arc<RuntimeContext>, number: u16) -> Self {
        let budget = MemoryBudget::of(&runtime.config);
        Self {
            committer: Committer::start(runtime.clone(), number),
            budget,
            limiter: FetchLimiter::new(budget.input_bytes),
            store: runtime.watchdog(number).store(),
            runtime,
            number,
            ownership_epoch: OwnershipEpoch::default(),
            handles: BTreeMap::new(),
            scheduler: TaskScheduler::default(),
            jobs: Jobs::default(),
            stale: BTreeSet::new(),
            released: Vec::new(),
            rebuild_throttle: RebuildThrottle::default(),
            is_winding_down: false,
        }
    }

    /// Runs the worker's event loop, until the instance has wound down.
    pub async fn run(mut self) {
        let mut timer = pin!(tokio::time::sleep_until(Instant::now()));
        while !(self.is_winding_down && self.handles.is_empty()) {
            let wake_at = self.scheduler.next_timer();
            if let Some(at) = wake_at.filter(|at| *at != timer.deadline()) {
                timer.as_mut().reset(at);
            }
            let is_busy = self.may_work() || self.may_seal();
            // The branches are in order of priority. Revocations, the watchdog and finished I/O come before more
            // processing, so that a backlog cannot delay them.
            tokio::select! {
                biased;
                () = self.runtime.instance.worker_notified(self.number) => self.reconcile_tasks(),
                () = self.runtime.watchdog(self.number).answer() => {}
                ended = self.committer.ended() => self.end_epoch(ended),
                (task, done) = self.jobs.next() => {
                    // Applying a changelog chunk counts as a slice of work. Running tasks get a turn after each, or a
                    // long restore would starve them.
                    let is_slice = matches!(done, JobResult::ChangelogFetched(..));
                    self.with_task(task, |handle, cx| handle.on_job_result(done, cx));
                    if is_slice {
                        self.take_turns().await;
                    }
                }
                () = &mut timer, if wake_at.is_some() => {
                    self.scheduler.expired(Instant::now()).into_iter().for_each(|task| self.with_task(task, |_, _| {}));
                }
                () = std::future::ready(()), if is_busy => self.take_turns().await,
                () = self.runtime.query_queues[usize::from(self.number)].arrived() => {
                    tokio::task::coop::consume_budget().await;
                }
            }
            self.share_memory();
            self.answer_queries();
            self.publish_views();
        }
    }

    /// Divides the state budget among the tasks' caches again, if their sizes call for it.
    fn share_memory(&mut self) {
        if self.budget.needs_sharing(self.scheduler.state_bytes()) {
            self.budget.share(self.handles.values().flat_map(TaskHandle::state_bytes).collect());
            for (task, handle) in &mut self.handles {
                handle.set_cache_bytes(self.budget.cache_bytes);
                self.scheduler.note_state_bytes(*task, handle.state_bytes().sum());
            }
            self.budget.shared(self.scheduler.state_bytes());
        }
    }

    async fn take_turns(&mut self) {
        self.work();
        self.seal();
        self.publish_views();
        // Tokio's cooperative budget makes I/O return `Pending` to a future that never yields.
        tokio::task::yield_now().await;
    }

    /// Opens, updates and closes tasks to match what the instance state now wants of this worker.
    fn reconcile_tasks(&mut self) {
        // The store handle is taken before the desired tasks. If the watchdog evicts the worker in between, the handle
        // is the revoked one, so tasks of the ended ownership epoch never get a handle that can write.
        self.store = self.runtime.watchdog(self.number).store();
        let mut desired_tasks = self.runtime.instance.update(|instance| instance.desired_tasks(self.number));
        self.is_winding_down = desired_tasks.are_final;
        if std::mem::replace(&mut self.ownership_epoch, desired_tasks.ownership_epoch) != desired_tasks.ownership_epoch
        {
            // F1: the worker has lost its tasks, and they may have new owners. Dropped without closing, they write
            // nothing more to the disk.
            self.handles.clear();
            (self.scheduler, self.stale) = Default::default();
        }
        let held: Vec<_> = self.handles.keys().map(|task| (*task, desired_tasks.tasks.remove(task))).collect();
        let new: Vec<_> = desired_tasks.tasks.keys().copied().collect();
        for (task, desired) in desired_tasks.tasks {
            let tally = self.runtime.meters.tally_of(&desired.assigned.id.topology);
            self.handles.insert(task, TaskHandle::new(desired, tally));
        }

        for (task, desired) in held {
            if desired
                .as_ref()
                .is_none_or(|desired| self.handles.get(&task).is_some_and(|handle| handle.desired != *desired))
            {
                self.with_task(task, |handle, cx| handle.set_desired(desired, cx));
            }
        }
        new.into_iter().for_each(|task| self.with_task(task, |_, _| {}));
        for (task, letters) in self.runtime.offered_letters.take(|task| self.handles.contains_key(task)) {
            self.with_task(task, |handle, _| {
                if let Phase::Running(run) = &mut handle.phase {
                    run.task.offer_dead_letters(letters);
                }
            });
        }
        self.start_skip_runs();
    }

    fn start_skip_runs(&mut self) {
        for (topology, skip_run) in self.runtime.skip_requests[usize::from(self.number)].take() {
            let has_failed = |handle: &TaskHandle| {
                handle.desired.assigned.id.topology == topology
                    && matches!(&handle.phase, Phase::Running(run) if run.task.can_skip())
            };
            let failed: Vec<_> = self.handles.iter().filter(|(_, it)| has_failed(it)).map(|(task, _)| *task).collect();
            for task in failed {
                self.with_task(task, |handle, _| handle.skip_run = Some(skip_run.clone()));
            }
        }
    }

    fn is_full(&self) -> bool {
        self.scheduler.unsealed_bytes() >= self.budget.epoch_bytes
    }

    fn may_work(&self) -> bool {
        self.scheduler.has_work() && !self.is_full()
    }

    fn may_seal(&self) -> bool {
        self.committer.is_idle() && (self.scheduler.has_due() || self.is_full())
    }

    fn work(&mut self) {
        if self.may_work() {
            for task in self.scheduler.take_turns(TURNS_AT_ONCE) {
                // One slice can fill the epoch. The tasks that are passed over are queued again.
                let may_work = !self.is_full();
                self.with_task(task, |handle, cx| {
                    if may_work {
                        handle.work(cx.now);
                    }
                });
                self.answer_queries();
            }
        }
    }

    fn seal(&mut self) {
        if !self.may_seal() {
            return;
        }
        let mut parts = Vec::new();
        for task in self.scheduler.to_seal(self.is_full()) {
            self.with_task(task, |handle, cx| parts.extend(handle.seal(cx)));
        }
        if !parts.is_empty() {
            self.committer.commit(self.ownership_epoch, parts);
        }
    }

    fn end_epoch(&mut self, CommitOutcome { ownership_epoch, committed, ends, refused, pace }: CommitOutcome) {
        if let Some((bytes, took)) = pace {
            self.budget.note_commit(bytes, took, self.runtime.config.session_timeout);
        }
        // The tasks of an earlier ownership epoch are gone, and the tasks here now may have the same keys.
        if ownership_epoch != self.ownership_epoch
            || ownership_epoch != self.runtime.instance.lock().ownership_epoch(self.number)
        {
            return;
        }
        for part in committed {
            self.with_task(part.task, |handle, cx| handle.committed(part, &ends, cx));
        }
        for (task, error) in refused {
            self.with_task(task, |handle, cx| {
                handle.is_in_flight = false;
                handle.fail(TaskFailure::new(error), cx);
            });
        }
    }

    /// Applies `change` to one task, then drives the task and records its needs. Going through here keeps the scheduler
    /// up to date.
    fn with_task(&mut self, task: TaskKey, change: impl FnOnce(&mut TaskHandle, &mut WorkerContext<'_>)) {
        let Some(handle) = self.handles.get_mut(&task) else { return };
        let MemoryBudget { fetch_bytes, cache_bytes, .. } = self.budget;
        let has_sensitive_neighbour = self.runtime.latency_sensitive.has_other_than(handle.own_live_work());
        let limits = self.budget.limits(has_sensitive_neighbour);
        let (runtime, store, jobs, limiter) = (&self.runtime, &self.store, &mut self.jobs, &self.limiter);
        let mut cx = WorkerContext {
            runtime,
            store,
            jobs,
            limiter,
            task,
            now: runtime.clock.now(),
            fetch_bytes,
            cache_bytes,
            limits,
        };
        let began = Instant::now();
        change(handle, &mut cx);
        let mut needs = handle.drive(&mut cx);
        let ended = Instant::now();
        handle.tally.add_busy(ended - began);
        if needs.yields && has_sensitive_neighbour {
            self.rebuild_throttle.limit(&mut needs, began..ended);
        }
        // A task in the middle of its work is published when it seals, and not after every slice.
        if !(needs.work && needs.unsealed_bytes > 0 && matches!(handle.phase, Phase::Running(_))) {
            self.stale.insert(task);
        }
        self.scheduler.set(task, needs);
        self.scheduler.note_state_bytes(task, handle.state_bytes().sum());
        if needs.release {
            self.handles.remove(&task).into_iter().for_each(TaskHandle::close);
            self.scheduler.remove(task);
            self.released.push(task);
        }
    }

    /// Publishes the changed task views and the released tasks to the instance state.
    fn publish_views(&mut self) {
        if self.stale.is_empty() {
            return;
        }
        let acceptable_lag = self.runtime.config.warmup_config.acceptable_lag;
        let view = |task| {
            let handle = self.handles.get_mut(&task)?;
            let view = handle.view(acceptable_lag);
            // A rebuild reads past records again, and they have been counted.
            if !is_beside(&handle.desired.assigned) {
                handle.tally.catch_up(&view.status, &mut handle.counted);
            }
            Some((task, view))
        };
        let views: Vec<_> = std::mem::take(&mut self.stale).into_iter().filter_map(view).collect();
        let mut instance = self.runtime.instance.lock();
        // `observe` comes first in the `||`, so that it runs for every view.
        let is_news =
            views.into_iter().fold(false, |any, (task, view)| instance.observe(self.number, task, view) || any);
        drop(instance);
        if !self.released.is_empty() {
            self.runtime.instance.update(|instance| instance.release(self.number, &std::mem::take(&mut self.released)));
        } else if is_news {
            // An empty update wakes those who wait for the instance state to change.
            self.runtime.instance.update(|_| {});
        }
    }
}
