//! Lag: the end of each input, less the progress that is committed in it.
//!
//! There are two sources of offsets. A running task reports its commits and fetches at once, but does not fetch while
//! it is full or stopped. A measurement in the log sees everything, every few seconds. Offsets only grow, so the higher
//! counts.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{AssignedTask, InstanceState};
use crate::{TaskState, TaskStatus};
use anabranch_coordination::{Role, TaskKey};
use anabranch_engine::plan::Plan;
use anabranch_types::{Name, Offset, Partition};

/// The part of an input that is not committed.
#[derive(Clone)]
pub struct OffsetRange {
    pub partition: Partition,
    pub committed: Offset,
    pub end: Offset,
    /// The topic was deleted and made again, so the offsets that its task knows are void.
    pub is_recreated: bool,
    /// The records that the task has committed as read, and that wait for their turn. Only a measurement tells it.
    pub waiting: u64,
}

/// Whose lag it is.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum LagOwner {
    Task(TaskKey),
    /// A topology that has no tasks, because a topic that it reads is missing.
    Unplaced(Name),
}

/// A reader whose lag is to be measured.
pub struct LagSubject {
    pub reader: LagOwner,
    pub progress_name: Name,
    /// Of a task.
    pub assigned: Option<Arc<AssignedTask>>,
    /// A parked task has none.
    pub plan: Option<Arc<Plan>>,
    pub is_running: bool,
}

impl OffsetRange {
    fn lag(&self) -> u64 {
        self.committed.distance_to(self.end)
    }
}

/// The inputs as the log last showed them.
#[derive(Default)]
pub struct InputLags {
    pub measured: BTreeMap<LagOwner, Vec<OffsetRange>>,
}

impl InstanceState {
    /// The readers whose lag this instance reports.
    pub(crate) fn lag_subjects(&self) -> Vec<LagSubject> {
        let mut subjects = Vec::new();
        for (worker, member) in self.members.members() {
            for (task, assigned) in member.assigned().iter().filter(|(_, assigned)| assigned.role == Role::Active) {
                subjects.push(LagSubject {
                    reader: LagOwner::Task(*task),
                    progress_name: assigned.progress_name.clone(),
                    assigned: Some(assigned.clone()),
                    plan: self.plan_for(assigned).cloned(),
                    is_running: self.view(worker, *task).is_some_and(|view| view.status.state == TaskState::Running),
                });
            }
        }
        for (plan, _) in self.plans().filter(|(plan, _)| self.reports_unplaced_lag(plan.name())) {
            let (reader, progress_name) = (LagOwner::Unplaced(plan.name().clone()), plan.name().clone());
            subjects.push(LagSubject {
                reader,
                progress_name,
                assigned: None,
                plan: Some(plan.clone()),
                is_running: false,
            });
        }
        subjects
    }

    /// Whether this instance reports the lag of `name`, which has no tasks to report it. Lags are summed over
    /// instances, so only the leader does.
    fn reports_unplaced_lag(&self, name: &Name) -> bool {
        let is_placed = self.members.entries().get(name).is_some_and(|entry| entry.target.is_some());
        let lacks_topic = self.members.registry().current(name).is_some_and(|version| version.missing_topic.is_some());
        !is_placed && lacks_topic && self.members.leads()
    }

    /// The lag of a topology that none of its tasks accounts for.
    pub(super) fn unplaced_lag(&self, name: &Name) -> u64 {
        let ranges = self.input_lags.measured.get(&LagOwner::Unplaced(name.clone()));
        ranges.filter(|_| self.reports_unplaced_lag(name)).into_iter().flatten().map(OffsetRange::lag).sum()
    }
}

impl InputLags {
    /// Fills in the lag of an active task, which has itself `seen` these ranges. A parked task has no `plan`.
    pub(super) fn add_to(
        &self,
        status: &mut TaskStatus,
        task: TaskKey,
        assigned: &AssignedTask,
        plan: Option<&Arc<Plan>>,
        seen: &[OffsetRange],
    ) {
        let mut ranges = seen.to_vec();
        for measured in self.measured.get(&LagOwner::Task(task)).into_iter().flatten() {
            match ranges.iter_mut().find(|range| range.partition == measured.partition) {
                Some(range) if measured.is_recreated => range.clone_from(measured),
                Some(range) => {
                    (range.committed, range.end) =
                        (range.committed.max(measured.committed), range.end.max(measured.end))
                }
                None => ranges.push(measured.clone()),
            }
        }
        // Each input's progress has the task's whole count. A task that is open knows sooner when they have gone.
        let waiting = self.measured.get(&LagOwner::Task(task)).into_iter().flatten().map(|range| range.waiting).max();
        let still_waiting = (!seen.is_empty()).then(|| status.steps.values().map(|step| step.waiting).sum());
        status.lag += waiting.unwrap_or(0).min(still_waiting.unwrap_or(u64::MAX));

        for range in &ranges {
            status.lag += range.lag();
            let source = match plan {
                Some(plan) => plan.source_of(&range.partition.topic).map(|source| &source.name),
                // A stage is named after its first source, so the file is not needed if it has only one.
                None => Some(&assigned.id.stage)
                    .filter(|_| ranges.len() == 1 && assigned.sizing.topics.contains_key(&range.partition.topic)),
            };
            if let Some(source) = source {
                *status.lags.entry(source.to_string()).or_default() += range.lag();
            }
        }
    }
}
