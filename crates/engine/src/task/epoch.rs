//! Sealing what a task has done, and learning that it is committed.

use super::input::Input;
use super::{Sealed, Task};
use crate::operator::Workspace;
use crate::state::State;
use anabranch_types::{Millis, Offset, Partition};

/// The least changed state from which `seal_yield` is measured. A smaller epoch says little about a large one.
const MIN_SAMPLE_BYTES: usize = 64 << 10;

impl Task {
    /// Whether a seal may have something to commit.
    pub fn has_unsealed(&self) -> bool {
        self.started && (self.work.size_bytes() > 0 || self.inputs.iter().any(Input::has_moved))
    }

    /// Roughly the memory that the open epoch pins beside its state, and 0 only if there is nothing to seal. The caller
    /// bounds it, by giving no more work until it has sealed.
    pub fn unsealed_bytes(&self) -> usize {
        let read_bytes: usize = self.inputs.iter().map(Input::read_bytes).sum();
        let Workspace { outbox, held_bytes, queued_bytes, .. } = &self.work;
        if self.has_unsealed() { 1 + outbox.size_bytes() + held_bytes + queued_bytes + read_bytes } else { 0 }
    }

    /// Whether each state has room for more changes in this epoch, and has had fewer than `bytes` of them.
    pub fn may_change_more(&self, bytes: usize) -> bool {
        self.work.states.iter().all(|state| state.has_room() && state.open_bytes() < bytes)
    }

    /// Roughly what a seal would write for the changed state: its changelog, and the updates that were held back.
    pub fn due_bytes(&self) -> usize {
        (self.changed_bytes() as f64 * self.seal_yield) as usize
    }

    fn changed_bytes(&self) -> usize {
        self.work.states.iter().map(State::open_bytes).sum()
    }

    /// Whether it does no more until it is sealed.
    pub fn awaits_seal(&self) -> bool {
        self.awaits_seal
    }

    /// Whether a longer epoch is likely to write less for each record. A throttled task has time to spare.
    pub fn merges(&self) -> bool {
        self.throttle.is_none() && self.work.size_bytes() > self.work.outbox.size_bytes()
    }

    /// Ends the open epoch. Gives nothing if it is empty, or if the one before is still in flight.
    pub fn seal(&mut self, now: Millis) -> Option<Sealed> {
        if self.in_flight || !self.has_unsealed() {
            return None;
        }
        (self.work.now, self.awaits_seal) = (now, false);
        let (changed_bytes, written_bytes) = (self.changed_bytes(), self.work.outbox.size_bytes());
        if self.is_running() {
            self.guard(|task| task.advance(0, true).or_else(|fault| task.recover_result(fault)));
        }
        self.guard(|task| task.graph.save(&mut task.work));
        let changes: Vec<_> = self.work.states.iter().map(State::encode_open).collect();
        let mut writes = Vec::new();
        for (changelog, changes) in self.changelogs.iter().zip(&changes) {
            if let Err(failure) = changelog.write(changes, self.plan.compression(), now, &mut writes) {
                self.abandon(failure);
                return None;
            }
        }
        if changed_bytes >= MIN_SAMPLE_BYTES {
            let logged_bytes: usize = writes.iter().map(|(_, batch)| batch.len_bytes()).sum();
            let flushed_bytes = self.work.outbox.size_bytes().saturating_sub(written_bytes);
            self.seal_yield = (logged_bytes + flushed_bytes) as f64 / changed_bytes as f64;
        }
        self.work.states.iter_mut().zip(changes).for_each(|(state, changes)| state.seal(changes));
        writes.append(&mut self.work.outbox.take());
        self.work.outbox.routes.seal(self.failure.is_some(), now);
        let progress: Vec<_> = self.inputs.iter_mut().filter_map(Input::seal).collect();
        self.ordering.seal();
        self.sealed_counters.clone_from(&self.work.counters);
        self.in_flight = !(writes.is_empty() && progress.is_empty());
        self.expire_schemas(now);
        self.in_flight.then_some(Sealed { writes, progress })
    }

    /// The sealed epoch is durable. `ends` has the offset after the last record of each partition that it wrote, and
    /// may have others.
    pub fn committed(&mut self, ends: &[(Partition, Offset)]) {
        if !std::mem::take(&mut self.in_flight) {
            return;
        }
        let mut outcome = Ok(());
        for (changelog, state) in self.changelogs.iter().zip(&mut self.work.states) {
            if let Some((_, end)) = ends.iter().find(|(partition, _)| *partition == changelog.partition) {
                outcome = outcome.and(state.commit(*end));
            }
        }
        if let Err(error) = outcome {
            self.abandon(error.into());
        }
    }
}
