//! A task that follows its changelogs: for good as a standby or warm-up, or until it can start as the active copy.

use std::time::Duration;

use tokio::time::Instant;

use super::context::Context;
use super::intake::Turn;
use super::jobs::{self, Done, Job, Topics};
use super::opening::{self, Bearings};
use crate::board::Order;
use anabranch_coordination::Role;
use anabranch_engine::task::{Failure, Resume, Task};
use anabranch_log::{Fetch, Recovery, Result, TOMBSTONE_RETENTION};
use anabranch_types::batch::Chunk;
use anabranch_types::{Offset, Partition};

const LOOK_AT_GLOBALS_EVERY: Duration = Duration::from_millis(100);

pub struct Restore {
    pub task: Task,
    pub topics: Topics,
    /// Empty until the task has been located.
    changelogs: Vec<Changelog>,
    is_located: bool,
    locating: Option<Job>,
    resumes: Option<Vec<Resume>>,
    /// Changelog offsets read.
    pub restored: u64,
    pub awaits_globals: bool,
}

struct Changelog {
    partition: Partition,
    next: Offset,
    /// What an active copy must reach before it starts.
    goal: Offset,
    /// As last heard.
    end: Offset,
    /// The next chunk is likely to be large.
    has_backlog: bool,
    job: Option<Job>,
}

impl Restore {
    pub fn new(task: Task, topics: Topics) -> Self {
        let (changelogs, is_located, locating, resumes, restored, awaits_globals) = Default::default();
        Self { task, topics, changelogs, is_located, locating, resumes, restored, awaits_globals }
    }

    /// Starts the requests that are missing. Returns where to resume, once an active copy has all its state.
    pub fn drive(&mut self, order: &Order, skips_gaps: bool, cx: &mut Context<'_>) -> Option<Vec<Resume>> {
        self.awaits_globals = self.task.awaits_globals();
        let is_active = order.grant.role == Role::Active;
        if self.locating.is_none() && (!self.is_located || is_active && self.resumes.is_none()) {
            let changelogs = self.task.changelogs().into_iter().map(|(partition, _)| partition).collect();
            let inputs = is_active.then(|| self.task.inputs());
            let located = opening::locate(cx.node.clone(), order.clone(), changelogs, inputs, skips_gaps);
            self.locating = Some(cx.start(async { Done::Located(jobs::apart(located).await) }));
        }
        if self.resumes.is_some() && self.changelogs.iter().all(|changelog| changelog.next >= changelog.goal) {
            return self.resumes.take();
        }
        for (at, changelog) in self.changelogs.iter_mut().enumerate().filter(|(_, changelog)| changelog.job.is_none()) {
            let (partition, from) = (changelog.partition.clone(), changelog.next);
            let chunk =
                opening::fetch(cx.node.clone(), Fetch { partition, from, max_bytes: cx.fetch_bytes, wait: true });
            let intake = changelog.has_backlog.then(|| cx.intake.clone());
            changelog.job = Some(cx.start(async move {
                let (chunk, turn) = match intake {
                    Some(intake) => intake.in_turn(chunk).await,
                    None => (chunk.await, Turn::default()),
                };
                Done::Followed(at, chunk, turn)
            }));
        }
        None
    }

    /// Nothing tells it when a global table has been loaded.
    pub fn wake_at(&self) -> Option<Instant> {
        self.awaits_globals.then(|| Instant::now() + LOOK_AT_GLOBALS_EVERY)
    }

    /// Forgets where it would have started, since another worker may now move the task on.
    pub fn stand_by(&mut self) {
        (self.locating, self.resumes) = (None, None);
    }

    /// Local state that the changelog cannot continue is wiped, and only that.
    pub fn located(&mut self, bearings: Bearings, cx: &Context<'_>) -> std::result::Result<(), Failure> {
        (self.locating, self.resumes) = (None, bearings.resumes);
        let has_progress = self.resumes.iter().flatten().any(|resume| matches!(resume, Resume::Committed(_)));
        let is_first = !std::mem::replace(&mut self.is_located, true);
        for (at, ((partition, local), (start, end))) in
            self.task.changelogs().into_iter().zip(bearings.changelogs).enumerate()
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
                // A reset makes the topic anew on purpose, and leaves nothing to rebuild.
                None => (self.task.state(at).was_foreign() && (start < end || has_progress))
                    .then(|| format!("its state is from an earlier topic called `{}`", partition.topic)),
            };
            let next = local.filter(|_| fault.is_none()).unwrap_or(start);
            if let Some(fault) = fault {
                self.wipe(at, &fault, cx)?;
            }
            self.task.sight_end(at, end, bearings.time)?;
            self.changelogs.push(Changelog { partition, next, goal: end, end, has_backlog: next < end, job: None });
        }
        Ok(())
    }

    pub fn followed(&mut self, at: usize, chunk: Result<Chunk>, cx: &Context<'_>) -> std::result::Result<(), Failure> {
        self.changelogs[at].job = None;
        let Changelog { partition, next, .. } = &self.changelogs[at];
        let fault = match chunk {
            Ok(chunk) if self.topics.get(&partition.topic).is_some_and(|info| info.id != chunk.topic_id) => {
                return Err(Failure::new(format!("topic `{}` was made anew", partition.topic)));
            }
            Ok(chunk) => match self.staleness(at, partition, cx) {
                Some(fault) => fault,
                None => return self.apply(at, chunk, cx),
            },
            Err(error) if error.recovery == Recovery::OutOfRange => {
                format!("{partition} has no offset {next} any more")
            }
            Err(error) => return Err(Failure::new(error)),
        };
        // Looking again finds out what is left of the changelog.
        (self.is_located, self.locating, self.resumes) = (false, None, None);
        self.changelogs.clear();
        self.wipe(at, &fault, cx)
    }

    fn apply(&mut self, at: usize, chunk: Chunk, cx: &Context<'_>) -> std::result::Result<(), Failure> {
        let changelog = &mut self.changelogs[at];
        changelog.has_backlog = cx.is_cut_short(&chunk);
        self.restored += changelog.next.distance_to(chunk.next);
        (changelog.next, changelog.end) = (chunk.next, chunk.end.max(changelog.end));
        self.task.restore(at, chunk)
    }

    /// Why reading on could miss a delete, if it could.
    fn staleness(&self, at: usize, partition: &Partition, cx: &Context<'_>) -> Option<String> {
        let age = cx.now.saturating_sub(self.task.state(at).followed_at()?);
        (age >= TOMBSTONE_RETENTION).then(|| {
            format!("its state has not followed {partition} for {} hours, and may have missed deletes", age / 3_600_000)
        })
    }

    fn wipe(&mut self, at: usize, fault: &str, cx: &Context<'_>) -> std::result::Result<(), Failure> {
        cx.tell_corrupted(self.task.id(), fault);
        self.task.wipe(at)
    }

    /// The changelog offsets that it lacks, once it knows.
    pub fn lag(&self) -> Option<u64> {
        self.is_located.then(|| self.changelogs.iter().map(|changelog| changelog.next.distance_to(changelog.end)).sum())
    }
}
