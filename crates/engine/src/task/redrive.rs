//! Takes dead letters back into a task, each once.
//!
//! Every task of the topology is offered the same runs of the dead-letter topic, and takes the letters that are its
//! own. How far it has come is part of its progress, and so is committed together with all that the letters caused. A
//! run has an epoch to itself, because a replay after a failure could not repeat it.

use super::Task;
use crate::operator::dead_letter::{DeadLetter, LetterForm, StepInput};
use crate::operator::{OperatorError, Policy, Record, TaskFailure};
use crate::plan::{Delivery, LetterFate};
use anabranch_types::batch::{Chunk, HeadersBuf};
use anabranch_types::{Millis, Offset};

/// A run of one partition of the dead-letter topic.
#[derive(Clone)]
pub struct DeadLetterRun {
    pub partition: u32,
    /// Earlier redrives have dealt with the letters before this offset.
    pub passed: Offset,
    /// `chunk` has all that is left of the letters from `from` to just before `until`.
    pub from: Offset,
    pub until: Offset,
    pub chunk: Chunk,
}

impl Task {
    /// Has the task redrive its letters in `run` when it next can. It may drop them, so the caller must offer them again
    /// until the committed [`redriven`](anabranch_types::Progress::redriven) of every input is past them.
    pub fn offer_dead_letters(&mut self, run: DeadLetterRun) {
        let next = (0..self.inputs.len()).map(|input| self.next_letter(input, &run)).min();
        if next.is_some_and(|next| (run.from..run.until).contains(&next)) {
            self.awaits_seal |= self.has_unsealed();
            self.dead_letters = Some(run);
        }
    }

    pub(super) fn is_redrive_due(&self) -> bool {
        self.dead_letters.is_some()
            && !(self.has_due_work || self.has_unsealed())
            && (0..self.inputs.len()).all(|input| self.may_read(input))
    }

    pub(super) fn redrive(&mut self) -> Result<(), OperatorError> {
        let may_redrive = self.shared.duty.is_none() && matches!(self.shared.policy, Policy::DeadLetter { .. });
        let Some(run) = self.dead_letters.take().filter(|_| may_redrive) else { return Ok(()) };
        // An epoch with the run before may have been discarded since this one was offered.
        if (0..self.inputs.len()).any(|input| self.next_letter(input, &run) < run.from) {
            return Ok(());
        }

        // A record that exceeds its budget is undone, with the whole run, and then goes straight to the error policy.
        let mut over_budget = Vec::new();
        while let Some(exceeded) = self.redrive_run(&run, &over_budget)? {
            over_budget.push(exceeded);
            self.rewind()?;
        }
        for input in &mut self.inputs {
            input.progress.redriven.get_or_insert_default().raise(run.chunk.topic_id, run.partition, run.until);
        }
        self.advance(0, true)?;
        (self.awaits_seal, self.has_due_work) = (true, true);
        Ok(())
    }

    /// Stops at a letter that exceeds its budget and is not in `over_budget`, and gives its offset and failure.
    fn redrive_run(
        &mut self,
        run: &DeadLetterRun,
        over_budget: &[(Offset, TaskFailure)],
    ) -> Result<Option<(Offset, TaskFailure)>, OperatorError> {
        let plan = self.plan.clone();
        for wire in run.chunk.records() {
            let wire = wire.map_err(|error| stop(format!("in the dead-letter topic, {error}")))?;
            let letter = DeadLetter::read(&wire).filter(|letter| letter.topology == self.id().topology.as_str());
            let Some(letter) = letter.filter(|_| wire.offset < run.until) else { continue };
            let LetterFate::Deliver(delivery) = plan.fate_of(&letter, &self.sizing, &self.internal.storage) else {
                continue;
            };
            if (delivery.stage, delivery.partition) != (&self.id().stage, self.id().partition) {
                continue;
            }
            // A source's progress follows the source through an edit, whereas a step has no progress of its own.
            let read_from = self.inputs.iter().position(|input| *input.partition() == letter.partition);
            let read_from = read_from.filter(|_| delivery.source.is_some());
            let inputs = read_from.map_or(0..self.inputs.len(), |input| input..input + 1);
            if inputs.into_iter().any(|input| wire.offset < self.next_letter(input, run)) {
                continue;
            }
            let known = over_budget.iter().find(|(offset, _)| *offset == wire.offset);
            self.shared.over_budget = known.map(|(_, failure)| Box::new(failure.clone()));
            let delivered = self.deliver_letter(&letter, &delivery, read_from);
            self.shared.over_budget = None;
            match delivered {
                Err(OperatorError::Stop(failure)) if failure.is_over_budget && known.is_none() => {
                    return Ok(Some((wire.offset, *failure)));
                }
                delivered => delivered?,
            }
        }
        Ok(None)
    }

    fn deliver_letter(
        &mut self,
        letter: &DeadLetter<'_>,
        delivery: &Delivery<'_>,
        read_from: Option<usize>,
    ) -> Result<(), OperatorError> {
        let Self { inputs, graph, shared, stage, .. } = self;
        let (input, mut headers) = (&mut inputs[read_from.unwrap_or(0)], HeadersBuf::default());
        // Expressions, and the next dead letter if there is one, name the place where the record was first read.
        (shared.position, shared.can_replay_record) = (input.position(), true);
        (shared.position.partition, shared.position.offset) = (letter.partition.clone(), letter.offset);
        shared.counters.records_in += 1;

        if let LetterForm::Step(encoded) = &letter.form {
            let step: StepInput<'_> = postcard::from_bytes(encoded).map_err(stop)?;
            step.headers.iter().for_each(|(name, value)| headers.push(name, *value));
            let pushed = step.packed.unpack((step.key, headers.as_wire()), None, |record| {
                delivery.nodes.iter().try_for_each(|node| graph.push(*node, record, shared))
            });
            return pushed.map_err(stop)?;
        }
        let Some(entry) = delivery.source else { return Ok(()) };
        let (wire, open_links) = (letter.source_record(&mut headers), shared.closed_links.len());
        shared.closed_links.extend(stage.links_away_from(&delivery.nodes));
        let pushed = graph.push(entry, &Record { original: Some(&wire), ..Record::default() }, shared);
        shared.closed_links.truncate(open_links);
        // A record that could not be decoded before moves the watermark now, as any record does.
        input.progress.watermark = Some(shared.position.watermark).filter(|watermark| *watermark != Millis::MIN);
        pushed
    }

    /// The first offset in the partition of `run` that has not been redriven for `input`.
    fn next_letter(&self, input: usize, run: &DeadLetterRun) -> Offset {
        self.inputs[input].progress.next_letter(run.chunk.topic_id, run.partition).max(run.passed)
    }
}

fn stop(cause: impl std::fmt::Display) -> OperatorError {
    OperatorError::Stop(Box::new(TaskFailure::new(format!("cannot redrive a dead letter: {cause}"))))
}
