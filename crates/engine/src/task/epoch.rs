//! Seals a task's epochs, and learns when they are committed.
//!
//! An **epoch** is all that a task has done since the last seal: its output, its state changes and its progress.
//! Sealing hands the three to the caller, to commit in one transaction. The task goes on with the next epoch meanwhile,
//! but cannot seal that one until the first is committed.

use super::input::InputPartition;
use super::{SealedEpoch, StopReason, Task};
use crate::operator::TaskContext;
use crate::record::level_guard;
use crate::state::State;
use anabranch_types::{Millis, Offset, Partition};

/// The least changed state from which `write_amplification` is measured. A smaller epoch says little about a large one.
const MIN_SAMPLE_BYTES: usize = 64 << 10;

impl Task {
    /// Whether a seal may have something to commit.
    pub fn has_unsealed(&self) -> bool {
        self.started && (self.shared.size_bytes() > 0 || self.inputs.iter().any(InputPartition::has_moved))
    }

    /// Roughly the memory that the open epoch holds apart from its state. It is 0 only if there is nothing to seal. The
    /// caller bounds this memory, by giving the task no more work until it has sealed.
    pub fn unsealed_bytes(&self) -> usize {
        let read_bytes: usize = self.inputs.iter().map(InputPartition::read_bytes).sum();
        let TaskContext { outbox, held_bytes, queued_bytes, .. } = &self.shared;
        if self.has_unsealed() { 1 + outbox.size_bytes() + held_bytes + queued_bytes + read_bytes } else { 0 }
    }

    /// Whether each state has room for more changes in this epoch, and has had fewer than `bytes` of them.
    pub fn may_change_more(&self, bytes: usize) -> bool {
        self.shared.states.iter().all(|state| state.has_room() && state.open_bytes() < bytes)
    }

    /// Roughly what a seal would write for the changed state: its changelog, and the updates that were held back.
    pub fn due_bytes(&self) -> usize {
        (self.changed_bytes() as f64 * self.write_amplification) as usize
    }

    fn changed_bytes(&self) -> usize {
        self.shared.states.iter().map(State::open_bytes).sum()
    }

    /// Whether the task will do no more work until it is sealed.
    pub fn awaits_seal(&self) -> bool {
        self.awaits_seal
    }

    /// Whether a longer epoch is likely to write less for each record, because updates of one key would merge. A
    /// throttled task has time to spare, and so says no.
    pub fn merges(&self) -> bool {
        self.throttle.is_none() && self.shared.size_bytes() > self.shared.outbox.size_bytes()
    }

    /// Ends the open epoch. Gives nothing if it is empty, or if the one before is still in flight.
    pub fn seal(&mut self, now: Millis) -> Option<SealedEpoch> {
        if self.in_flight || !self.has_unsealed() {
            return None;
        }
        (self.shared.now, self.awaits_seal) = (now, false);
        let (changed_bytes, written_bytes) = (self.changed_bytes(), self.shared.outbox.size_bytes());

        // Flush what operators have buffered, so that the output covers all the input that the progress covers. A task
        // that has failed or is blocked does not flush, but still seals its work from before it stopped.
        if self.is_running() {
            self.run_guarded(|task| task.advance(0, true).or_else(|error| task.recover_result(error)));
        }
        self.run_guarded(|task| task.graph.save(&mut task.shared));

        // Encode the changelogs before sealing anything, so that a value that is too large can still discard the epoch.
        let encode = || self.shared.states.iter().map(State::encode_open).collect::<Vec<_>>();
        let Some(changes) = level_guard::within(self.shared.level, encode) else {
            self.fail_for_level();
            return None;
        };
        let mut writes = Vec::new();
        for (changelog, changes) in self.changelogs.iter().zip(&changes) {
            if let Err(failure) = changelog.write(changes, self.shared.level, self.plan.compression(), now, &mut writes)
            {
                self.discard_and_stop(StopReason::Failed(failure));
                return None;
            }
        }
        if changed_bytes >= MIN_SAMPLE_BYTES {
            let logged_bytes: usize = writes.iter().map(|(_, batch)| batch.len_bytes()).sum();
            let flushed_bytes = self.shared.outbox.size_bytes().saturating_sub(written_bytes);
            self.write_amplification = (logged_bytes + flushed_bytes) as f64 / changed_bytes as f64;
        }

        // Nothing can fail from here on, so state, output and progress are sealed together.
        self.shared.states.iter_mut().zip(changes).for_each(|(state, changes)| state.seal(changes));
        writes.append(&mut self.shared.outbox.take());
        self.shared.outbox.routes.seal(self.stop_reason.is_some(), now);
        let progress: Vec<_> = self.inputs.iter_mut().filter_map(InputPartition::seal).collect();
        self.ordering.seal();
        self.sealed_counters.clone_from(&self.shared.counters);
        self.in_flight = !(writes.is_empty() && progress.is_empty());
        self.expire_schemas(now);
        self.in_flight.then_some(SealedEpoch { writes, progress })
    }

    /// Learns that the sealed epoch is committed, so that its state changes may go to disk. `ends` has the offset after
    /// the last record of each partition that the epoch wrote, and may have other partitions too.
    pub fn committed(&mut self, ends: &[(Partition, Offset)]) {
        if !std::mem::take(&mut self.in_flight) {
            return;
        }
        self.dry_run.iter_mut().for_each(|run| run.note_commit());
        let mut outcome = Ok(());
        for (changelog, state) in self.changelogs.iter().zip(&mut self.shared.states) {
            if let Some((_, end)) = ends.iter().find(|(partition, _)| *partition == changelog.partition) {
                outcome = outcome.and(state.commit(*end));
            }
        }
        if let Err(error) = outcome {
            self.discard_and_stop(StopReason::Failed(error.into()));
        }
    }
}
