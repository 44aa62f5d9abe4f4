//! Stopping exactly before what failed.
//!
//! Nothing is undone record by record, which would tax every record. The open epoch is discarded instead, and done
//! again as far as it went well, from the input that is kept until the seal. A long epoch does not keep its input: that is
//! fetched again, and then kept, so that the failure is met in a short one.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::input::Input;
use super::work::{SLICE_RECORDS, SLICE_RESULTS};
use super::{Failure, Task};
use crate::expr::panic_text;
use crate::operator::{Fault, Graph, Policy};
use crate::state::State;
use anabranch_types::Millis;

/// A replay merges less, so it can outgrow the epoch. It ends here, and the failure is met again in a later epoch.
const MAX_REPLAY_BYTES: usize = 32 << 20;
/// Small in tests, so that modest inputs are fetched again.
const MAX_KEPT_INPUT_BYTES: usize = if cfg!(test) { 100 } else { 256 << 10 };

impl Task {
    /// Runs `action`. If that fails or panics, the task stops as it was at the last seal.
    pub(super) fn guard(&mut self, action: impl FnOnce(&mut Self) -> Result<(), Fault>) {
        match catch_unwind(AssertUnwindSafe(|| action(self))) {
            Ok(Ok(())) => {}
            Ok(Err(fault)) => self.abandon(fault.into()),
            Err(panic) => self.abandon(Failure::new(format!("a step panicked: {}", panic_text(&*panic)))),
        }
        self.awaits_seal |= std::mem::take(&mut self.work.replaying) && self.work.size_bytes() >= MAX_REPLAY_BYTES;
        self.inputs.iter_mut().for_each(|input| input.limit = None);
    }

    /// Lets go of input that the open epoch has read, once that is much. Only for a caller that can fetch it again.
    pub fn forget_read_input(&mut self) {
        if self.is_running() && self.inputs.iter().all(Input::may_forget) {
            self.inputs.iter_mut().filter(|input| input.read_bytes() > MAX_KEPT_INPUT_BYTES).for_each(Input::forget);
        }
    }

    /// Whether the task has stopped at something that [`Task::skip`] can pass over.
    pub fn can_skip(&self) -> bool {
        let Some(Failure { record: Some(record), is_by_policy, .. }) = self.failure() else { return false };
        *is_by_policy || self.inputs.iter().any(|input| input.stands_at(record))
    }

    /// Passes over the record, or the window's result, at which the task has stopped.
    pub fn skip(&mut self) {
        let can_skip = self.can_skip();
        let Some(Failure { record: Some(record), .. }) = self.failure.take_if(|_| can_skip) else { return };
        self.awaits_seal = true;
        self.guard(|task| match task.inputs.iter_mut().find(|input| input.stands_at(&record)) {
            Some(input) => input.pass_over().map(|()| task.work.counters.skipped += 1),
            None => {
                let policy = std::mem::replace(&mut task.work.policy, Policy::Skip);
                let moved = task.advance(1, true);
                task.work.policy = policy;
                moved
            }
        });
    }

    /// Stops the task as it was at the last seal.
    pub(super) fn abandon(&mut self, failure: Failure) {
        self.discard_epoch();
        self.failure = Some(failure);
    }

    fn discard_epoch(&mut self) {
        self.inputs.iter_mut().for_each(|input| input.rewind());
        self.work.states.iter_mut().for_each(State::discard_open);
        self.work.outbox.discard();
        self.work.closed.clear();
        self.loading.rewind();
        self.ordering.rewind();
        self.work.counters.clone_from(&self.sealed_counters);
        (self.work.held_bytes, self.work.queued_bytes, self.turn, self.graph) = (0, 0, 0, Graph::default());
    }

    /// Goes back to the last seal, with new operators.
    pub(super) fn rewind(&mut self) -> Result<(), Fault> {
        self.discard_epoch();
        self.work.counters.emitted.resize(self.stage.nodes.len(), 0);
        let kept = self.inputs.iter().flat_map(|input| &input.progress.steps);
        let has_one_sender = self.inputs.iter().all(|input| input.senders() <= 1);
        for (id, node) in self.stage.nodes.iter().enumerate() {
            let name = self.stage.kept_watermarks.iter().find(|(_, kept)| *kept == id).map(|(name, _)| name);
            let time = kept.clone().filter(|(step, _)| Some(step) == name).map(|(_, time)| *time).max();
            let has_one_origin = node.lineage.is_one_partition(has_one_sender);
            self.graph.add(node.operator.fork(), node.wiring.clone(), time.unwrap_or(Millis::MIN), has_one_origin);
        }
        if let Some(first) = self.inputs.first() {
            self.work.reading = first.reading();
        }
        (self.behind, self.work.secrets) = (true, self.plan.secrets().clone());
        self.graph.open(&mut self.work)
    }

    /// Stops before the record at which an input now stands.
    pub(super) fn recover_record(&mut self, fault: Fault) -> Result<(), Fault> {
        let Some(failure) = self.begin_replay(fault)? else { return self.rewind() };
        let is_complete = match self.replay_at_once() {
            Err(Fault::Stop(_)) => self.find_first_failure()?,
            outcome => outcome?,
        };
        match failure {
            _ if !is_complete => {}
            Failure { is_over_budget: true, .. } => self.reject_unprocessed(failure)?,
            _ => self.failure = Some(failure),
        }
        Ok(())
    }

    /// Applies the error policy to the record that the task stands at, so that none of its many results comes out.
    fn reject_unprocessed(&mut self, failure: Failure) -> Result<(), Fault> {
        let is_at_fault = |input: &&mut Input| failure.record.as_ref().is_some_and(|record| input.stands_at(record));
        let input = self.inputs.iter_mut().find(is_at_fault);
        (self.work.over_budget, self.awaits_seal) = (Some(failure.clone().into()), true);
        let moved = match input {
            Some(input) => {
                input.limit = None;
                input.read(1, None, &mut self.graph, &mut self.work).map(drop)
            }
            // It is the first of a queue.
            None => self.advance(1, true),
        };
        (self.work.over_budget, self.behind) = (None, true);
        moved
    }

    /// Stops before a result that failed: a window's, or an update that was held back to merge.
    pub(super) fn recover_result(&mut self, fault: Fault) -> Result<(), Fault> {
        if self.begin_replay(fault)?.is_some() { self.find_first_failure().map(drop) } else { self.rewind() }
    }

    /// Gives nothing if the input must be fetched again first.
    fn begin_replay(&mut self, fault: Fault) -> Result<Option<Failure>, Fault> {
        let Fault::Stop(failure) = fault else { return Err(fault) };
        if self.inputs.iter().any(Input::has_forgotten) {
            self.inputs.iter_mut().for_each(Input::keep_next_time);
            return Ok(None);
        }
        self.inputs.iter_mut().for_each(|input| input.limit = Some(input.progress.next));
        self.work.replaying = true;
        Ok(Some(*failure))
    }

    /// Returns whether it reached the limits.
    fn replay_at_once(&mut self) -> Result<bool, Fault> {
        self.rewind()?;
        while self.work.size_bytes() < MAX_REPLAY_BYTES {
            if !self.behind && !self.read(SLICE_RECORDS)? {
                return self.advance(0, true).map(|()| true);
            }
            self.advance(SLICE_RESULTS, false)?;
        }
        self.advance(0, true).map(|()| false)
    }

    /// Replays move by move, and stops the task before the first that fails. Returns whether it reached the limits.
    fn find_first_failure(&mut self) -> Result<bool, Fault> {
        self.rewind()?;
        let mut good_moves = 0;
        while self.work.size_bytes() < MAX_REPLAY_BYTES {
            match self.make_move() {
                Ok(true) => good_moves += 1,
                Ok(false) => return Ok(true),
                Err(Fault::Stop(failure)) => {
                    self.rewind()?;
                    (0..good_moves).try_for_each(|_| self.make_move().map(drop))?;
                    if failure.is_over_budget {
                        self.reject_unprocessed(*failure)?;
                    } else {
                        self.failure = Some(*failure);
                    }
                    break;
                }
                Err(fault) => return Err(fault),
            }
        }
        Ok(false)
    }

    /// Takes one result that is due, or else one record, to its end. Returns false if there is neither.
    fn make_move(&mut self) -> Result<bool, Fault> {
        let turns = usize::from(self.behind);
        if turns == 0 && !self.read(1)? {
            return Ok(false);
        }
        self.advance(turns, true).map(|()| true)
    }
}
