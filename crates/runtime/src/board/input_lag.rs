//! Lag: the end of each input, less the progress that is committed in it.
//!
//! There are two witnesses. A running task tells of its commits and fetches at once, but does not fetch while it is
//! full or stopped. A measurement in the log sees everything, every few seconds. Offsets only grow, so the higher counts.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Board, Grant};
use crate::{TaskState, TaskStatus};
use anabranch_coordination::{Role, TaskKey};
use anabranch_engine::plan::Plan;
use anabranch_types::{Name, Offset, Partition};

/// The part of an input that is not committed.
#[derive(Clone)]
pub struct Span {
    pub partition: Partition,
    pub committed: Offset,
    pub end: Offset,
    /// The topic was deleted and made again, so the offsets that its task knows are void.
    pub is_made_anew: bool,
    /// The records that the task has committed as read, and that wait for their turn. Only a measurement tells it.
    pub waiting: u64,
}

/// Whose lag it is.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reader {
    Task(TaskKey),
    /// A topology that has no tasks, because a topic that it reads is missing.
    Unplaced(Name),
}

/// A reader whose lag is to be measured.
pub struct Watched {
    pub reader: Reader,
    pub topology: Name,
    /// Of a task.
    pub grant: Option<Arc<Grant>>,
    /// A parked task has none.
    pub plan: Option<Arc<Plan>>,
    pub is_running: bool,
}

impl Span {
    fn lag(&self) -> u64 {
        self.committed.distance_to(self.end)
    }
}

impl Board {
    pub(crate) fn watched(&self) -> Vec<Watched> {
        let mut watched = Vec::new();
        for desk in &self.desks {
            for (task, grant) in desk.assigned.iter().filter(|(_, grant)| grant.role == Role::Active) {
                watched.push(Watched {
                    reader: Reader::Task(*task),
                    topology: grant.id.topology.clone(),
                    grant: Some(grant.clone()),
                    plan: self.plan_for(grant).cloned(),
                    is_running: desk.live.get(task).is_some_and(|live| live.view.status.state == TaskState::Running),
                });
            }
        }
        for (name, known) in self.known.iter().filter(|(name, _)| self.answers_for(name)) {
            let (reader, plan) = (Reader::Unplaced(name.clone()), Some(known.plan.clone()));
            watched.push(Watched { reader, topology: name.clone(), grant: None, plan, is_running: false });
        }
        watched
    }

    pub(crate) fn measured(&mut self, spans: BTreeMap<Reader, Vec<Span>>) {
        self.measured = spans;
    }

    /// Whether this instance tells the lag of `name`, which has no tasks to tell it. Lags are summed over instances,
    /// so only the leader does.
    fn answers_for(&self, name: &Name) -> bool {
        let is_placed = self.entries.get(name).is_some_and(|entry| entry.target.is_some());
        !is_placed && self.leads() && self.known.get(name).is_some_and(|known| known.missing.is_some())
    }

    /// The lag of a topology that none of its tasks accounts for.
    pub(super) fn unplaced_lag(&self, name: &Name) -> u64 {
        let spans = self.measured.get(&Reader::Unplaced(name.clone())).filter(|_| self.answers_for(name));
        spans.into_iter().flatten().map(Span::lag).sum()
    }

    /// Fills in the lag of an active task, which has itself `seen` these spans.
    pub(super) fn add_lag(&self, status: &mut TaskStatus, task: TaskKey, grant: &Grant, seen: &[Span]) {
        let mut spans = seen.to_vec();
        for measured in self.measured.get(&Reader::Task(task)).into_iter().flatten() {
            match spans.iter_mut().find(|span| span.partition == measured.partition) {
                Some(span) if measured.is_made_anew => span.clone_from(measured),
                Some(span) => {
                    (span.committed, span.end) = (span.committed.max(measured.committed), span.end.max(measured.end))
                }
                None => spans.push(measured.clone()),
            }
        }
        // Each input's progress has the task's whole count. A task that is open knows sooner when they have gone.
        let waiting = self.measured.get(&Reader::Task(task)).into_iter().flatten().map(|span| span.waiting).max();
        let still_waiting = (!seen.is_empty()).then(|| status.steps.values().map(|step| step.waiting).sum());
        status.lag += waiting.unwrap_or(0).min(still_waiting.unwrap_or(u64::MAX));
        let plan = self.plan_for(grant);
        for span in &spans {
            status.lag += span.lag();
            let source = match plan {
                Some(plan) => plan.source_of(&span.partition.topic).map(|source| &source.name),
                // A stage is named after its first source, so the file is not needed if it has only one.
                None => Some(&grant.id.stage)
                    .filter(|_| spans.len() == 1 && grant.sizing.topics.contains_key(&span.partition.topic)),
            };
            if let Some(source) = source {
                *status.lags.entry(source.to_string()).or_default() += span.lag();
            }
        }
    }
}
