//! Builds the view of a task that the rest of the instance sees.

use super::task_handle::{Phase, TaskHandle};
use crate::instance_state::{Halt, TaskView};
use crate::{StepStatus, TaskState, TaskStatus};
use anabranch_coordination::Role;
use anabranch_engine::task::{TaskFailure, TaskReport};

impl TaskHandle {
    /// `acceptable_lag` is how far a copy may be behind and still count as keeping up.
    pub fn view(&self, acceptable_lag: u64) -> TaskView {
        let (assigned, mut revision) = (&self.desired.assigned, self.desired.plan.revision());
        let mut view = TaskView { controls: assigned.controls, can_skip: self.has_gap, ..TaskView::default() };
        match &self.phase {
            Phase::Closed(_) | Phase::Describing { .. } => {}
            Phase::Restoring(restore) => {
                view.status = status_of(TaskReport { counters: restore.task.report().counters, ..Default::default() });
                (view.status.restore_lag, view.status.restored) = (restore.lag(), restore.restored);
                view.awaits_globals = restore.awaits_globals;
                view.status.state = match restore.lag() {
                    None => TaskState::Created,
                    Some(_) if restore.awaits_globals => TaskState::Restoring,
                    Some(lag) if assigned.role != Role::Active && lag <= acceptable_lag => TaskState::Running,
                    Some(_) => TaskState::Restoring,
                };
            }
            Phase::Running(run) => {
                revision = run.desired.plan.revision();
                view.status = TaskStatus { restored: self.restored, ..status_of(run.task.report()) };
                view.status.error = run.task.failure().map(ToString::to_string);
                view.status.failed_at = run.task.failure().and_then(point_of);
                view.next_plan_error = run.task.next_plan_failure().map(ToString::to_string);
                view.failed_input = run.failed_input();
                view.ranges = run.ranges();
                view.has_started = true;
                view.can_skip |= run.task.can_skip();
                view.status.waiting = run.request.trouble().cloned();
                let has_stopped =
                    view.status.error.is_some() || view.status.waiting.is_some() || self.desired.halt.is_some();
                view.is_settled =
                    run.task.is_settled_or_held() || has_stopped && !self.is_in_flight && !run.task.has_unsealed();
                match &self.desired.halt {
                    // The task counts as paused only once all its work is committed.
                    Some(Halt::Paused) if view.is_settled => view.status.state = TaskState::Paused,
                    Some(Halt::Paused) => view.controls.paused = false,
                    Some(Halt::Fault(fault)) => view.status.error = Some(fault.to_string()),
                    None => {}
                }
            }
        }
        view.is_passive = assigned.role != Role::Active && !view.has_started && !self.is_in_flight;
        view.is_settled |= self.error.is_some() && matches!(self.phase, Phase::Closed(_));
        view.status.error = view.status.error.take().or_else(|| self.error.clone());
        if view.status.error.is_some() {
            view.status.state = TaskState::Failed;
        }
        TaskView { revision: (!self.is_closing).then_some(revision), ..view }
    }
}

fn point_of(failure: &TaskFailure) -> Option<String> {
    let step = failure.step.as_deref()?;
    // With no flow, the step is `source NAME` or `table NAME`.
    failure.flow.as_ref().map(|flow| format!("{flow}/{step}")).or_else(|| Some(step.split_once(' ')?.1.to_owned()))
}

fn status_of(
    TaskReport { counters, watermarks, queues, slowest_input, emitted, memory_bytes, .. }: TaskReport,
) -> TaskStatus {
    let watermarks = watermarks.into_iter();
    let steps = watermarks
        .map(|at| (at.step.to_string(), StepStatus { clock: at.time, held_by: at.held_by, ..StepStatus::default() }));
    let mut status = TaskStatus {
        state: TaskState::Running,
        slowest_input,
        emitted,
        records_in: counters.records_in,
        records_out: counters.records_out,
        skipped: counters.skipped,
        dead_lettered: counters.dead_lettered,
        tombstones: counters.tombstones,
        ahead: counters.ahead,
        steps: steps.collect(),
        ..TaskStatus::default()
    };
    for queue in queues {
        let step = status.steps.entry(queue.step.to_string()).or_default();
        (step.waiting, step.is_stalled) = (queue.waiting, queue.is_stalled);
        step.held_by = queue.waits_for.map(|partition| partition.to_string()).or(step.held_by.take());
    }
    for (step, misses) in counters.misses {
        status.steps.entry(step).or_default().misses = misses;
    }
    for (step, bytes) in memory_bytes {
        status.steps.entry(step.to_string()).or_default().memory_bytes = Some(bytes as u64);
    }
    for (step, late) in counters.late {
        status.steps.entry(step).or_default().late = late;
    }
    status
}
