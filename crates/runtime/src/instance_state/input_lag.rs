//! Lag: the end of each input, less the progress that is committed in it.
//!
//! There are two sources of offsets. A running task reports its commits and fetches at once, but does not fetch while
//! it is full or stopped. A measurement in the log sees everything, every few seconds. Offsets only grow, so the higher
//! counts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::arrivals::Arrivals;
use super::{AssignedTask, InstanceState, TaskView, is_beside};
use crate::{StepStatus, TaskState, TaskStatus};
use anabranch_coordination::{Role, TaskKey};
use anabranch_engine::plan::Plan;
use anabranch_types::{Name, Offset, Partition};

/// The part of an input that is not committed.
#[derive(Clone)]
pub struct OffsetRange {
    pub partition: Partition,
    pub committed: Offset,
    pub end: Offset,
    /// No open transaction keeps the records before this offset from being read. Only a measurement tells it.
    pub stable_end: Offset,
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
    /// One of them has records that can be read, and does not wait for another task.
    pub has_work: bool,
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
                has_work: false,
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
                    total.has_work |= lag.is_readable && !view.is_some_and(waits_for_another);
                    if self.input_lags.measured.contains_key(&LagOwner::Task(*task)) {
                        total.parts.push((LagOwner::Task(*task), lag.records));
                    }
                }
            }
        }
        lags
    }
}

/// Whether a task leaves its input unread until another goes on, for event-time order or for a table.
fn waits_for_another(view: &TaskView) -> bool {
    let is_own = |name: &String| view.ranges.iter().any(|range| range.partition.to_string() == *name);
    let waits = |step: &StepStatus| step.is_stalled && !step.held_by.as_ref().is_some_and(is_own);
    // A task that knows of unread records counts as settled only while it may not read them.
    view.is_settled && view.ranges.iter().any(|range| range.lag() > 0) || view.status.steps.values().any(waits)
}

/// The lag of one active task.
struct TaskLag<'a> {
    records: u64,
    seconds: f64,
    /// Some of the records are in no open transaction, nor behind one.
    is_readable: bool,
    /// The part of `records` that is unread in each input.
    inputs: Vec<(&'a Partition, u64)>,
}

impl InputLags {
    /// Takes a new measurement. The `unanswered` inputs keep their earlier ranges, so that an error hides no lag.
    pub fn replace(
        &mut self,
        mut measured: BTreeMap<LagOwner, Vec<OffsetRange>>,
        unanswered: &BTreeSet<(LagOwner, Partition)>,
    ) {
        for (reader, ranges) in &mut measured {
            let mut earlier = self.measured.remove(reader).unwrap_or_default();
            for range in ranges.iter_mut() {
                let known = earlier.iter_mut().find(|earlier| earlier.partition == range.partition);
                range.arrivals = known.map_or_else(Arrivals::unknown, |known| std::mem::take(&mut known.arrivals));
                range.arrivals.note(range.committed, range.end, Instant::now());
            }
            let is_kept = |range: &OffsetRange| unanswered.contains(&(reader.clone(), range.partition.clone()));
            ranges.extend(earlier.into_iter().filter(is_kept));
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
        let (mut inputs, mut oldest, mut is_readable) = (Vec::new(), Duration::ZERO, false);
        for range in measured.iter().chain(unmeasured) {
            let own =
                seen.iter().find(|seen| seen.partition == range.partition && !range.is_recreated).unwrap_or(range);
            let (committed, end) = (range.committed.max(own.committed), range.end.max(own.end));
            inputs.push((&range.partition, committed.distance_to(end)));
            is_readable |= committed < range.stable_end;
            oldest = oldest.max(range.arrivals.age(committed, Instant::now()));
        }
        // Each input's progress has the task's whole count. A task that is open knows sooner when they have gone.
        let waiting = measured.iter().map(|range| range.waiting).max().unwrap_or(0);
        let steps = view.filter(|_| !seen.is_empty()).map(|view| view.status.steps.values());
        let waiting = steps.map_or(waiting, |steps| waiting.min(steps.map(|step| step.waiting).sum()));
        TaskLag {
            records: waiting + inputs.iter().map(|(_, lag)| lag).sum::<u64>(),
            seconds: seconds(oldest),
            is_readable,
            inputs,
        }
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
        let TaskLag { records, seconds, inputs, .. } = self.of(task, view);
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use anabranch_types::Topic;

    fn task() -> TaskKey {
        from_value(json!({"topology": 0, "stage": 0, "partition": 0})).unwrap()
    }

    fn range(committed: i64, stable_end: i64, end: i64) -> OffsetRange {
        let [committed, stable_end, end] = [committed, stable_end, end].map(Offset);
        let partition = Partition::new(&Topic::new("in"), 0);
        OffsetRange {
            partition,
            committed,
            end,
            stable_end,
            is_recreated: false,
            waiting: 0,
            arrivals: Arrivals::default(),
        }
    }

    #[test]
    fn an_input_that_could_not_be_measured_keeps_its_lag_unless_it_is_gone() {
        let (mut lags, reader) = (InputLags::default(), LagOwner::Task(task()));
        lags.replace([(reader.clone(), vec![range(2, 9, 9)])].into(), &BTreeSet::new());
        lags.replace([(reader.clone(), Vec::new())].into(), &[(reader.clone(), range(0, 0, 0).partition)].into());
        assert_eq!(lags.of(task(), None).records, 7);
        lags.replace([(reader, Vec::new())].into(), &BTreeSet::new());
        assert_eq!(lags.of(task(), None).records, 0);
    }

    #[test]
    fn records_in_an_open_transaction_are_lag_but_cannot_be_read() {
        for (stable_end, is_readable) in [(2, false), (3, true)] {
            let mut lags = InputLags::default();
            lags.replace([(LagOwner::Task(task()), vec![range(2, stable_end, 9)])].into(), &BTreeSet::new());
            let lag = lags.of(task(), None);
            assert_eq!((lag.records, lag.is_readable), (7, is_readable));
        }
    }

    #[test]
    fn a_task_waits_for_another_if_it_is_held_or_its_step_is() {
        let view = |is_settled, end| TaskView { is_settled, ranges: vec![range(2, 2, end)], ..TaskView::default() };
        assert!(waits_for_another(&view(true, 9)));
        assert!(!waits_for_another(&view(false, 9)));
        assert!(!waits_for_another(&view(true, 2)), "its fetches may be failing");
        for (index, waits) in [(0, false), (1, true)] {
            let (mut view, held_by) = (view(false, 9), Some(Partition::new(&Topic::new("in"), index).to_string()));
            view.status.steps.insert("s".into(), StepStatus { is_stalled: true, held_by, ..StepStatus::default() });
            assert_eq!(waits_for_another(&view), waits);
        }
    }
}
