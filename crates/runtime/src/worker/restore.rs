//! Restores a task's state from its changelogs: continuously for a standby or warm-up, and for an active copy until it
//! can start.

use std::time::Duration;

use tokio::time::Instant;

use super::context::WorkerContext;
use super::fetch_limiter::FetchPermit;
use super::jobs::{self, Job, JobResult, Topics};
use super::opening::{self, StartOffsets};
use crate::instance_state::DesiredTask;
use anabranch_coordination::Role;
use anabranch_engine::task::{StartPosition, Task, TaskFailure};
use anabranch_log::{Fetch, Recovery, Result, TOMBSTONE_RETENTION};
use anabranch_types::batch::Chunk;
use anabranch_types::{Offset, Partition};

const POLL_GLOBALS_EVERY: Duration = Duration::from_millis(100);

/// A task that reads its changelogs and processes no input.
pub struct RestoringTask {
    pub task: Task,
    pub topics: Topics,
    /// Empty until the start offsets have been found.
    changelogs: Vec<Changelog>,
    is_located: bool,
    locating: Option<Job>,
    resumes: Option<Vec<StartPosition>>,
    /// Changelog offsets read.
    pub restored: u64,
    pub awaits_globals: bool,
}

/// How far one changelog has been restored.
struct Changelog {
    partition: Partition,
    next: Offset,
    /// What an active copy must reach before it starts.
    goal: Offset,
    /// The changelog's end offset, as last seen.
    end: Offset,
    /// The next chunk is likely to be large.
    has_backlog: bool,
    job: Option<Job>,
}

impl RestoringTask {
    pub fn new(task: Task, topics: Topics) -> Self {
        let (changelogs, is_located, locating, resumes, restored, awaits_globals) = Default::default();
        Self { task, topics, changelogs, is_located, locating, resumes, restored, awaits_globals }
    }

    /// Starts the requests that are missing. Returns where to resume, once an active copy has all its state.
    pub fn drive(
        &mut self,
        desired: &DesiredTask,
        skips_gaps: bool,
        cx: &mut WorkerContext<'_>,
    ) -> Option<Vec<StartPosition>> {
        self.awaits_globals = self.task.awaits_globals();
        let is_active = desired.assigned.role == Role::Active;
        // A standby that is promoted looks the offsets up again: it needs the input progress, and the changelog ends as
        // of the old owner's last commit.
        if self.locating.is_none() && (!self.is_located || is_active && self.resumes.is_none()) {
            let changelogs = self.task.changelogs().into_iter().map(|(partition, _)| partition).collect();
            let inputs = is_active.then(|| self.task.inputs());
            let located = opening::locate(cx.runtime.clone(), desired.clone(), changelogs, inputs, skips_gaps);
            self.locating = Some(cx.start(async { JobResult::StartOffsetsFound(jobs::on_io_runtime(located).await) }));
        }
        if self.resumes.is_some() && self.changelogs.iter().all(|changelog| changelog.next >= changelog.goal) {
            return self.resumes.take();
        }
        for (at, changelog) in self.changelogs.iter_mut().enumerate().filter(|(_, changelog)| changelog.job.is_none()) {
            let (partition, from) = (changelog.partition.clone(), changelog.next);
            let chunk =
                opening::fetch(cx.runtime.clone(), Fetch { partition, from, max_bytes: cx.fetch_bytes, wait: true });
            let limiter = changelog.has_backlog.then(|| cx.limiter.clone());
            changelog.job = Some(cx.start(async move {
                let (chunk, permit) = match limiter {
                    Some(limiter) => limiter.with_permit(chunk).await,
                    None => (chunk.await, FetchPermit::default()),
                };
                JobResult::ChangelogFetched(at, chunk, permit)
            }));
        }
        None
    }

    /// When to poll the task again. Nothing notifies it when a global table has been loaded.
    pub fn wake_at(&self) -> Option<Instant> {
        self.awaits_globals.then(|| Instant::now() + POLL_GLOBALS_EVERY)
    }

    /// Forgets the input offsets on demotion, since another worker may now commit for the task.
    pub fn stand_by(&mut self) {
        (self.locating, self.resumes) = (None, None);
    }

    /// F3, F7: takes in the start offsets. The first time, it also wipes each state that cannot be continued from its
    /// changelog, and only those.
    pub fn located(&mut self, offsets: StartOffsets, cx: &WorkerContext<'_>) -> std::result::Result<(), TaskFailure> {
        (self.locating, self.resumes) = (None, offsets.resumes);
        let has_progress = self.resumes.iter().flatten().any(|resume| matches!(resume, StartPosition::Committed(_)));
        let is_first = !std::mem::replace(&mut self.is_located, true);
        for (at, ((partition, local), (start, end))) in
            self.task.changelogs().into_iter().zip(offsets.changelogs).enumerate()
        {
            if !is_first {
                let changelog = &mut self.changelogs[at];
                (changelog.goal, changelog.end) = (end, changelog.end.max(end));
                continue;
            }
            let fault = match local {
                Some(local) if !(start..=end).contains(&local) => {
                    Some(format!("its state is at offset {local} of {partition}, which holds {start} to {end}"))
                }
                Some(local) if local < end => self.staleness(at, &partition, cx),
                Some(_) => None,
                // State from an earlier topic is no fault after a reset, which recreates the topic on purpose and
                // leaves nothing to rebuild.
                None => (self.task.state(at).was_from_other_changelog() && (start < end || has_progress))
                    .then(|| format!("its state is from an earlier topic called `{}`", partition.topic)),
            };
            let next = local.filter(|_| fault.is_none()).unwrap_or(start);
            if let Some(fault) = fault {
                self.wipe(at, &fault, cx)?;
            }
            self.task.observe_end(at, end, offsets.time)?;
            self.changelogs.push(Changelog { partition, next, goal: end, end, has_backlog: next < end, job: None });
        }
        Ok(())
    }

    /// F3: applies a chunk of the changelog at position `at`, or wipes that state if it cannot be continued.
    pub fn on_chunk(
        &mut self,
        at: usize,
        chunk: Result<Chunk>,
        cx: &WorkerContext<'_>,
    ) -> std::result::Result<(), TaskFailure> {
        self.changelogs[at].job = None;
        let Changelog { partition, next, .. } = &self.changelogs[at];
        let fault = match chunk {
            Ok(chunk) if self.topics.get(&partition.topic).is_some_and(|info| info.id != chunk.topic_id) => {
                return Err(TaskFailure::new(format!("topic `{}` was made anew", partition.topic)));
            }
            Ok(chunk) => match self.staleness(at, partition, cx) {
                Some(fault) => fault,
                None => return self.apply(at, chunk, cx),
            },
            Err(error) if error.recovery == Recovery::OutOfRange => {
                format!("{partition} has no offset {next} any more")
            }
            Err(error) => return Err(TaskFailure::new(error)),
        };
        // Look the offsets up again, to find out what is left of the changelog.
        (self.is_located, self.locating, self.resumes) = (false, None, None);
        self.changelogs.clear();
        self.wipe(at, &fault, cx)
    }

    fn apply(&mut self, at: usize, chunk: Chunk, cx: &WorkerContext<'_>) -> std::result::Result<(), TaskFailure> {
        let changelog = &mut self.changelogs[at];
        changelog.has_backlog = cx.is_cut_short(&chunk);
        self.restored += changelog.next.distance_to(chunk.next);
        (changelog.next, changelog.end) = (chunk.next, chunk.end.max(changelog.end));
        self.task.restore(at, chunk)
    }

    /// The reason to wipe a state that last followed its changelog longer ago than tombstones are kept. Compaction may
    /// have removed deletes that the state never saw.
    fn staleness(&self, at: usize, partition: &Partition, cx: &WorkerContext<'_>) -> Option<String> {
        let age = cx.now.saturating_sub(self.task.state(at).caught_up_at()?);
        (age >= TOMBSTONE_RETENTION).then(|| {
            format!("its state has not followed {partition} for {} hours, and may have missed deletes", age / 3_600_000)
        })
    }

    fn wipe(&mut self, at: usize, fault: &str, cx: &WorkerContext<'_>) -> std::result::Result<(), TaskFailure> {
        cx.emit_corrupted(self.task.id(), fault);
        self.task.wipe(at)
    }

    /// How many changelog offsets the task lacks, once that is known.
    pub fn lag(&self) -> Option<u64> {
        self.is_located.then(|| self.changelogs.iter().map(|changelog| changelog.next.distance_to(changelog.end)).sum())
    }
}
