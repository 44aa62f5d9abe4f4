//! Stops a task exactly before the record or result that failed, or that is blocked.
//!
//! Operators keep no undo log, which would slow every record. Instead the task discards the open epoch, and **replays**
//! it up to the failure from the input that is kept until the seal. A long epoch does not keep its input. That input is
//! fetched again and kept this time, so that the failure recurs in an epoch that can be replayed.
//!
//! A record that is blocked has left partial work too, so all that is said here of a failure also holds for it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::input::InputPartition;
use super::work::MAX_SLICE_SIZE;
use super::{StopReason, Task, TaskFailure};
use crate::expr::panic_text;
use crate::operator::{ClosedBranch, Graph, OperatorError, Policy};
use crate::record::level_guard;
use crate::state::State;
use anabranch_types::Millis;

/// A replay merges fewer updates, so it can grow larger than the original epoch. It ends at this size, and the failure
/// recurs in a later epoch.
const MAX_REPLAY_BYTES: usize = 32 << 20;

impl Task {
    /// F4: runs `action`. If that fails or panics, the task stops as it was at the last seal.
    pub(super) fn run_guarded(&mut self, action: impl FnOnce(&mut Self) -> Result<(), OperatorError>) {
        match catch_unwind(AssertUnwindSafe(|| level_guard::within(self.shared.level, || action(self)))) {
            Ok(Some(Ok(()))) => {}
            Ok(Some(Err(error))) => self.discard_and_stop(error.into()),
            Ok(None) => self.fail_for_level(),
            Err(panic) => {
                let failure = TaskFailure::new(format!("a step panicked: {}", panic_text(&*panic)));
                self.discard_and_stop(StopReason::Failed(failure));
            }
        }
        self.awaits_seal |= std::mem::take(&mut self.shared.replaying) && self.shared.size_bytes() >= MAX_REPLAY_BYTES;
        self.inputs.iter_mut().for_each(|input| input.limit = None);
        self.note_catch_up();
    }

    /// Frees what the open epoch has read of each input, if that is over `max_kept_bytes`. Only for a caller that can
    /// fetch the input again.
    pub fn forget_read_input(&mut self, max_kept_bytes: usize) {
        if self.is_running() && self.inputs.iter().all(InputPartition::may_forget) {
            self.inputs.iter_mut().filter(|input| input.read_bytes() > max_kept_bytes).for_each(InputPartition::forget);
        }
    }

    /// Whether the task has stopped at something that [`Task::skip`] can pass over.
    pub fn can_skip(&self) -> bool {
        let Some(TaskFailure { record: Some(record), is_by_policy, .. }) = self.failure() else { return false };
        *is_by_policy || self.inputs.iter().any(|input| input.stands_at(record))
    }

    /// Passes over the record, or the window's result, at which the task has stopped.
    pub fn skip(&mut self) {
        let Some(record) = self.failure().filter(|_| self.can_skip()).and_then(|failure| failure.record.clone()) else {
            return;
        };
        self.stop_reason = None;
        // A replay of this epoch would meet the record again, so the skip is sealed before any more work.
        self.awaits_seal = true;
        self.run_guarded(|task| match task.inputs.iter_mut().find(|input| input.stands_at(&record)) {
            Some(input) => input.pass_over().map(|()| {
                input.note_skipped(record.1);
                task.shared.counters.skipped += 1;
            }),
            None => {
                // What failed is not an input's next record, but a result or a queued record. Emit just that one under
                // `skip`.
                let policy = std::mem::replace(&mut task.shared.policy, Policy::Skip);
                let moved = task.advance(1, true);
                task.shared.policy = policy;
                moved
            }
        });
    }

    /// Stops the task as it was at the last seal.
    pub(super) fn discard_and_stop(&mut self, reason: StopReason) {
        self.discard_epoch();
        self.stop_reason = Some(reason);
        self.note_catch_up();
    }

    /// Stops the task because its epoch has a value that its format level cannot hold. The error policy does not apply,
    /// since the record is good. Every task is reopened when the level rises, and this one then goes on.
    pub(super) fn fail_for_level(&mut self) {
        self.discard_and_stop(StopReason::Failed(TaskFailure::new(
            "a step must store a value that the earlier release cannot read, such as NaN from a table's file; the task \
             goes on once every instance is upgraded",
        )));
    }

    fn discard_epoch(&mut self) {
        self.inputs.iter_mut().for_each(|input| input.rewind());
        self.shared.states.iter_mut().for_each(State::discard_open);
        self.shared.outbox.discard();
        self.shared.closed_links.clear();
        self.shared.timing_dependent.clear();
        self.loading.rewind();
        self.ordering.rewind();
        self.shared.counters.clone_from(&self.sealed_counters);
        (self.shared.held_bytes, self.shared.queued_bytes, self.next_input, self.graph) = (0, 0, 0, Graph::default());
    }

    /// Goes back to the last seal, with new operators.
    pub(super) fn rewind(&mut self) -> Result<(), OperatorError> {
        self.discard_epoch();
        self.shared.counters.emitted.resize(self.stage.nodes.len(), 0);
        // Steps resume from the watermarks in the sealed progress, so that event time does not go back.
        let kept = self.inputs.iter().flat_map(|input| &input.progress.steps);
        let has_one_sender = self.inputs.iter().all(|input| input.senders() <= 1);
        for (id, node) in self.stage.nodes.iter().enumerate() {
            let name = self.stage.committed_watermarks.iter().find(|(_, kept)| *kept == id).map(|(name, _)| name);
            let time = kept.clone().filter(|(step, _)| Some(step) == name).map(|(_, time)| *time).max();
            let has_one_origin = node.watermark_origin.is_one_partition(has_one_sender);
            let operator = if self.runs_node(id) { node.operator.fork() } else { Box::new(ClosedBranch) };
            self.graph.add(operator, node.wiring.clone(), time.unwrap_or(Millis::MIN), has_one_origin);
        }
        self.shared.event_links = self.stage.event_links();
        if let Some(first) = self.inputs.first() {
            self.shared.position = first.position();
        }
        (self.has_due_work, self.shared.secrets) = (true, self.plan.secrets().clone());
        self.resume_scan();
        self.graph.open(&mut self.shared)
    }

    /// Handles an error in an input record: replays the epoch, and stops the task just before that record.
    pub(super) fn recover_record(&mut self, error: OperatorError) -> Result<(), OperatorError> {
        let Some(reason) = self.begin_replay(error)? else { return self.rewind() };
        // The fast replay can fail too, when its flush reveals an earlier failure. Only the slow replay can locate that
        // one.
        let is_complete = match self.replay_at_once() {
            Err(error) if error.is_replayable() => self.find_first_failure()?,
            outcome => outcome?,
        };
        if is_complete { self.stop_after_replay(reason) } else { Ok(()) }
    }

    /// Ends a replay that stands just before the record or result at fault. The task stops there, unless the record has
    /// only exceeded its budget, which is a matter for the error policy.
    fn stop_after_replay(&mut self, reason: StopReason) -> Result<(), OperatorError> {
        match reason {
            StopReason::Failed(failure) if failure.is_over_budget => return self.reject_unprocessed(failure),
            reason => self.stop_reason = Some(reason),
        }
        Ok(())
    }

    /// Applies the error policy to the next record without processing it, so that none of its results comes out.
    fn reject_unprocessed(&mut self, failure: TaskFailure) -> Result<(), OperatorError> {
        let is_at_fault =
            |input: &&mut InputPartition| failure.record.as_ref().is_some_and(|record| input.stands_at(record));
        let input = self.inputs.iter_mut().find(is_at_fault);
        (self.shared.over_budget, self.awaits_seal) = (Some(failure.clone().into()), true);
        let moved = match input {
            Some(input) => {
                input.limit = None;
                input.read(1, None, &mut self.graph, &mut self.shared).map(drop)
            }
            // The record is at the head of a reorder queue.
            None => self.advance(1, true),
        };
        (self.shared.over_budget, self.has_due_work) = (None, true);
        moved
    }

    /// Stops before a result that failed: a window's, or an update that was held back to merge.
    pub(super) fn recover_result(&mut self, error: OperatorError) -> Result<(), OperatorError> {
        if self.begin_replay(error)?.is_some() { self.find_first_failure().map(drop) } else { self.rewind() }
    }

    /// Limits each input to what it has read, and returns the reason to stop. Returns None if the input must be fetched
    /// again first. An error of the store is returned as an error, because a replay cannot help.
    fn begin_replay(&mut self, error: OperatorError) -> Result<Option<StopReason>, OperatorError> {
        if !error.is_replayable() {
            return Err(error);
        }
        if self.inputs.iter().any(InputPartition::has_forgotten) {
            self.inputs.iter_mut().for_each(InputPartition::keep_for_replay);
            return Ok(None);
        }
        self.inputs.iter_mut().for_each(|input| input.limit = Some(input.progress.next));
        self.shared.replaying = true;
        Ok(Some(error.into()))
    }

    /// The fast replay, in whole slices. Returns whether it reached the inputs' limits.
    fn replay_at_once(&mut self) -> Result<bool, OperatorError> {
        self.rewind()?;
        while self.shared.size_bytes() < MAX_REPLAY_BYTES {
            if !self.has_due_work && !self.read(MAX_SLICE_SIZE)? {
                return self.advance(0, true).map(|()| true);
            }
            self.advance(MAX_SLICE_SIZE, false)?;
        }
        self.advance(0, true).map(|()| false)
    }

    /// The slow replay, with a flush after each record or result. Stops the task before the first that fails. Returns
    /// whether it reached the inputs' limits.
    fn find_first_failure(&mut self) -> Result<bool, OperatorError> {
        self.rewind()?;
        let mut good_moves = 0;
        while self.shared.size_bytes() < MAX_REPLAY_BYTES {
            match self.replay_one_move() {
                Ok(true) => good_moves += 1,
                Ok(false) => return Ok(true),
                Err(error) if error.is_replayable() => {
                    // The failed move has left partial work, so replay once more and stop short of it.
                    self.rewind()?;
                    (0..good_moves).try_for_each(|_| self.replay_one_move().map(drop))?;
                    self.stop_after_replay(error.into())?;
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }

    /// Makes one move: takes one due result, or else one record, through the graph and flushes. Returns false if there
    /// is neither.
    fn replay_one_move(&mut self) -> Result<bool, OperatorError> {
        let quota = usize::from(self.has_due_work);
        if quota == 0 && !self.read(1)? {
            return Ok(false);
        }
        self.advance(quota, true).map(|()| true)
    }
}
