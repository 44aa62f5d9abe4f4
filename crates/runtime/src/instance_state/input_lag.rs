//! Lag: the end of each input, less the progress that is committed in it.
//!
//! There are two sources of offsets. A running task reports its commits and fetches at once, but does not fetch while
//! it is full or stopped. A measurement in the log sees everything, every few seconds. Offsets only grow, so the higher
//! counts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::arrivals::Arrivals;
use super::{AssignedTask, InstanceState, TaskView, is_beside};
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
    /// When the records in the range arrived. Only a measurement tells it.
    pub arrivals: Arrivals,
}

/// The lag of one topology on this instance.
pub struct TopologyLag {
    pub records: u64,
    pub seconds: f64,
    /// Each of its active tasks is running.
    pub is_running: bool,
    /// The part of `records` of each reader that a measurement has covered.
    pub parts: Vec<(LagOwner, u64)>,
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
    measured: BTreeMap<LagOwner, Vec<OffsetRange>>,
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

    /// The lag of a topology that none of its tasks accounts for, in records and in seconds.
    pub(super) fn unplaced_lag(&self, name: &Name) -> (u64, f64) {
        let ranges = self.input_lags.measured.get(&LagOwner::Unplaced(name.clone()));
        let ranges = ranges.filter(|_| self.reports_unplaced_lag(name)).map_or(&[][..], Vec::as_slice);
        let oldest = ranges.iter().map(|range| range.arrivals.age(range.committed, Instant::now())).max();
        (ranges.iter().map(OffsetRange::lag).sum(), seconds(oldest.unwrap_or_default()))
    }

    /// The lag of each topology that status lists. It is far cheaper than the whole status.
    pub(crate) fn topology_lags(&self) -> BTreeMap<Name, TopologyLag> {
        let without_tasks = |name: &Name| {
            let (records, seconds) = self.unplaced_lag(name);
            let unplaced =
                Some(LagOwner::Unplaced(name.clone())).filter(|it| self.input_lags.measured.contains_key(it));
            TopologyLag {
                records,
                seconds,
                is_running: true,
                parts: unplaced.map(|it| (it, records)).into_iter().collect(),
            }
        };
        let mut lags: BTreeMap<_, _> = self.listed_names().map(|name| (name.clone(), without_tasks(name))).collect();
        for (worker, member) in self.members.members() {
            for (task, assigned) in member.assigned() {
                let name = &assigned.id.topology;
                let total = lags.entry(name.clone()).or_insert_with(|| without_tasks(name));
                if assigned.role == Role::Active && !is_beside(assigned) {
                    let view = self.view(worker, *task);
                    let lag = self.input_lags.of(*task, view);
                    (total.records, total.seconds) = (total.records + lag.records, total.seconds.max(lag.seconds));
                    total.is_running &= view.is_some_and(|view| view.status.state == TaskState::Running);
                    if self.input_lags.measured.contains_key(&LagOwner::Task(*task)) {
                        total.parts.push((LagOwner::Task(*task), lag.records));
                    }
                }
            }
        }
        lags
    }
}

/// The lag of one active task.
struct TaskLag<'a> {
    records: u64,
    seconds: f64,
    /// The part of `records` that is unread in each input.
    inputs: Vec<(&'a Partition, u64)>,
}

impl InputLags {
    /// Takes a new measurement.
    pub fn replace(&mut self, mut measured: BTreeMap<LagOwner, Vec<OffsetRange>>) {
        for (reader, ranges) in &mut measured {
            let mut earlier = self.measured.remove(reader).unwrap_or_default();
            for range in ranges {
                let known = earlier.iter_mut().find(|earlier| earlier.partition == range.partition);
                range.arrivals = known.map_or_else(Arrivals::unknown, |known| std::mem::take(&mut known.arrivals));
                range.arrivals.note(range.committed, range.end, Instant::now());
            }
        }
        self.measured = measured;
    }

    /// At most `limit` records whose timestamps should be fetched and passed to [`Self::date`].
    pub fn undated(&self, limit: usize) -> Vec<(LagOwner, Partition, Offset)> {
        let ranges = self.measured.iter().flat_map(|(reader, ranges)| ranges.iter().map(move |range| (reader, range)));
        let mut due: Vec<_> = ranges.filter(|(_, it)| it.arrivals.needs_date(it.committed, Instant::now())).collect();
        due.sort_by_key(|(_, range)| range.arrivals.dated_at());
        due.into_iter().take(limit).map(|(reader, it)| (reader.clone(), it.partition.clone(), it.committed)).collect()
    }

    pub fn date(&mut self, reader: &LagOwner, partition: &Partition, offset: Offset, age: Duration) {
        for range in self.measured.get_mut(reader).into_iter().flatten().filter(|it| it.partition == *partition) {
            range.arrivals.date(offset, age, Instant::now());
        }
    }

    /// A task that is not open has no `view`.
    fn of<'a>(&'a self, task: TaskKey, view: Option<&'a TaskView>) -> TaskLag<'a> {
        let seen = view.map_or(&[][..], |view| &view.ranges);
        let measured = self.measured.get(&LagOwner::Task(task)).map_or(&[][..], Vec::as_slice);
        let unmeasured = seen.iter().filter(|seen| measured.iter().all(|range| range.partition != seen.partition));
        let (mut inputs, mut oldest) = (Vec::new(), Duration::ZERO);
        for range in measured.iter().chain(unmeasured) {
            let own =
                seen.iter().find(|seen| seen.partition == range.partition && !range.is_recreated).unwrap_or(range);
            let (committed, end) = (range.committed.max(own.committed), range.end.max(own.end));
            inputs.push((&range.partition, committed.distance_to(end)));
            oldest = oldest.max(range.arrivals.age(committed, Instant::now()));
        }
        // Each input's progress has the task's whole count. A task that is open knows sooner when they have gone.
        let waiting = measured.iter().map(|range| range.waiting).max().unwrap_or(0);
        let steps = view.filter(|_| !seen.is_empty()).map(|view| view.status.steps.values());
        let waiting = steps.map_or(waiting, |steps| waiting.min(steps.map(|step| step.waiting).sum()));
        TaskLag { records: waiting + inputs.iter().map(|(_, lag)| lag).sum::<u64>(), seconds: seconds(oldest), inputs }
    }

    /// Fills in the lag of an active task. A parked task has no `plan`.
    pub(super) fn add_to(
        &self,
        status: &mut TaskStatus,
        task: TaskKey,
        assigned: &AssignedTask,
        plan: Option<&Arc<Plan>>,
        view: Option<&TaskView>,
    ) {
        let TaskLag { records, seconds, inputs } = self.of(task, view);
        (status.lag, status.lag_seconds) = (records, seconds);
        for (partition, lag) in &inputs {
            let source = match plan {
                Some(plan) => plan.source_of(&partition.topic).map(|source| &source.name),
                // A stage is named after its first source, so the file is not needed if it has only one.
                None => Some(&assigned.id.stage)
                    .filter(|_| inputs.len() == 1 && assigned.sizing.topics.contains_key(&partition.topic)),
            };
            if let Some(source) = source {
                *status.lags.entry(source.to_string()).or_default() += lag;
            }
        }
    }
}

/// To a tenth of a second.
fn seconds(age: Duration) -> f64 {
    (age.as_millis() / 100) as f64 / 10.0
}
