//! A task's part in a rebuild, and what the old version does for the switch.
//!
//! Near the switch the old version stands still, so that the candidate can reach exactly the same point (B5). It reads
//! no sources, except to let merged partitions catch up with each other, and lets no idleness move its watermarks. What
//! it has read goes on through its repartition topics and its event-time order queues, as if the sources ended there.

use std::collections::BTreeMap;

use super::input::Reading;
use super::{Task, TaskFailure};
use crate::operator::OperatorError;
use anabranch_types::{Duty, Millis, OpenWork, RebuildDuty, Topic, TopicInfo};

impl Task {
    /// Goes on with another duty. If more than `is_switching` changes, this acts as [`Task::swap`] does.
    pub fn set_duty(
        &mut self,
        duty: Option<RebuildDuty>,
        topics: &BTreeMap<Topic, TopicInfo>,
        now: Millis,
    ) -> Result<(), TaskFailure> {
        if duty == self.shared.duty {
            return Ok(());
        }
        let apart_from_switching =
            |duty: &Option<RebuildDuty>| duty.clone().map(|duty| RebuildDuty { is_switching: false, ..duty });
        let is_same_work = apart_from_switching(&duty) == apart_from_switching(&self.shared.duty);
        (self.shared.duty, self.shared.now) = (duty, now);
        if is_same_work {
            self.apply_duty();
            return Ok(());
        }
        self.swap(self.plan.clone(), topics, now)
    }

    /// Limits the task as its duty, and the progress that it follows, now require.
    pub(super) fn apply_duty(&mut self) {
        let is_rederiving = self.shared.duty.as_ref().is_some_and(|duty| duty.duty == Duty::Rederive);
        let is_old_version = self.shared.duty.as_ref().is_some_and(|duty| duty.duty == Duty::Claim);
        let is_paused = is_rederiving || is_old_version && self.shared.is_switching();
        if self.follower.is_some() {
            self.set_follow_limits();
        } else {
            for input in self.inputs.iter_mut().filter(|input| input.is_source()) {
                input.set_reading(if is_paused { Reading::Paused } else { Reading::Freely }, None);
            }
        }
        self.waking.set_frozen(is_paused);
        if self.shared.is_switching() {
            self.ordering.ask_again_soon();
        }
        self.note_catch_up();
        self.has_due_work |= self.started;
    }

    /// After an advance: puts into the progress what a rebuild needs to know of the steps.
    pub(super) fn note_for_rebuilds(&mut self, has_flushed: bool) -> Result<(), OperatorError> {
        self.note_finished_round()?;
        let Self { inputs, graph, shared, stage, .. } = self;
        let Some(first) = inputs.first_mut() else { return Ok(()) };
        for step in shared.timing_dependent.drain(..).map(|state| &stage.states[state]) {
            if !first.progress.timing_dependent.contains(step) {
                first.progress.timing_dependent.push(step.clone());
            }
        }

        // Every seal flushes, so the progress that is committed has the open work as of that seal.
        if has_flushed {
            first.progress.open.clear();
            let duty = shared.duty.clone().filter(|duty| matches!(duty.duty, Duty::Claim | Duty::Candidate));
            for (step, node) in &stage.timed_steps {
                if duty.is_some()
                    && let Some((from, first_waiting)) = graph.open_work(*node, shared)?
                {
                    first.progress.open.push(OpenWork { step: step.clone(), from, first_waiting });
                }
            }
        }
        Ok(())
    }
}
