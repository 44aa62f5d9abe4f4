//! What a task's duty in a rebuild changes for its worker: the task's plan, its turns, and the progress that it follows.

use std::sync::Arc;

use super::context::WorkerContext;
use super::jobs::{Job, JobResult};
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
