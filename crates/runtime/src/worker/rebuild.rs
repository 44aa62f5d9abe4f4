//! What a task's duty in a rebuild changes for its worker: the task's plan, its turns, and the progress that it follows.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::context::WorkerContext;
use super::jobs::{Job, JobResult};
use super::scheduler::TaskNeeds;
use crate::instance_state::{AssignedTask, DesiredTask};
use crate::progress::ProgressMap;
use crate::rebuild::follows;
use anabranch_engine::plan::Plan;
use anabranch_engine::task::{Task, TaskFailure};
use anabranch_types::Duty;

/// Hands a candidate or a witness the running version's progress, each time that it changes.
#[derive(Default)]
pub struct Follower {
    last: Option<Arc<ProgressMap>>,
    waiting: Option<Job>,
}

impl Follower {
    pub fn drive(&mut self, assigned: &AssignedTask, cx: &mut WorkerContext<'_>) {
        if self.waiting.is_none() && follows(assigned) {
            let (runtime, topology, last) = (cx.runtime.clone(), assigned.id.topology.clone(), self.last.clone());
            let next = async move { JobResult::ProgressRead(runtime.followed_progress.after(&topology, last).await) };
            self.waiting = Some(cx.start(next));
        }
    }

    pub fn hand_over(&mut self, progress: Arc<ProgressMap>, task: &mut Task) {
        task.follow(&progress);
        (self.last, self.waiting) = (Some(progress), None);
    }
}

/// The plan that the task runs: its topology's, or the publisher's that is made from that.
pub fn plan_of(desired: &DesiredTask) -> Result<Arc<Plan>, TaskFailure> {
    match &desired.assigned.duty {
        Some(duty) if matches!(duty.duty, Duty::Compare | Duty::Publish) => {
            desired.plan.publisher(&duty.scope).map_err(TaskFailure::new)
        }
        _ => Ok(desired.plan.clone()),
    }
}

/// B4: whether the task gives way to live work, which it does until live work waits for it.
pub fn yields(assigned: &AssignedTask) -> bool {
    assigned
        .duty
        .as_ref()
        .is_some_and(|duty| matches!(duty.duty, Duty::Candidate | Duty::Witness | Duty::Compare) && !duty.is_switching)
}

/// B4: limits the tasks that yield to two thirds of their worker's time, while a live topology keeps up with its input.
///
/// Giving up turns is not enough. A rebuild that fills every core also delays the threads that commit and fetch live records.
#[derive(Default)]
pub struct RebuildThrottle {
    resumes_at: Option<Instant>,
}

impl RebuildThrottle {
    /// Timers are no finer than this, so shorter pauses add up.
    const MIN_PAUSE: Duration = Duration::from_millis(1);
    /// How much of a pause that went on too long can be made up for.
    const MAX_CREDIT: Duration = Duration::from_millis(3);

    /// Counts the time for which a task was `busy`, and defers the work that it `needs` if a pause is due.
    pub fn limit(&mut self, needs: &mut TaskNeeds, busy: Range<Instant>) {
        let earliest = busy.start.checked_sub(Self::MAX_CREDIT).unwrap_or(busy.start);
        let resumes_at = self.resumes_at.map_or(earliest, |at| at.max(earliest)) + (busy.end - busy.start) * 3 / 2;
        self.resumes_at = Some(resumes_at);
        if needs.work && resumes_at > busy.end + Self::MIN_PAUSE {
            needs.work = false;
            needs.wake_at = Some(needs.wake_at.map_or(resumes_at, |at| at.min(resumes_at)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn b4_a_rebuild_beside_live_input_works_two_thirds_of_the_time() {
        for slice in [100, 1_000, 20_000].map(Duration::from_micros) {
            let (mut throttle, start) = (RebuildThrottle::default(), Instant::now());
            let mut now = start;
            for _ in 0..3000 {
                let mut needs = TaskNeeds { work: true, ..TaskNeeds::default() };
                throttle.limit(&mut needs, now..now + slice);
                assert_eq!(needs.work, needs.wake_at.is_none());
                now = needs.wake_at.unwrap_or(now + slice);
            }
            let share = (slice * 3000).div_duration_f64(now - start);
            assert!((0.66..0.68).contains(&share), "{share} with slices of {slice:?}");
        }
    }
}
