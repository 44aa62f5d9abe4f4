//! Restores a task's states from their changelogs, before the task starts or while it is a standby.

use std::collections::BTreeMap;

use super::input::InputPartition;
use super::{Task, TaskFailure};
use crate::state::State;
use anabranch_types::batch::Chunk;
use anabranch_types::{Millis, Offset, Partition, Topic, TopicInfo};

impl Task {
    /// Each changelog, and the offset to restore it from. None means its earliest offset.
    pub fn changelogs(&self) -> Vec<(Partition, Option<Offset>)> {
        let offsets = self.shared.states.iter().map(State::offset);
        self.changelogs.iter().map(|changelog| changelog.partition.clone()).zip(offsets).collect()
    }

    /// Applies the next part of a changelog. Only before `start`.
    pub fn restore(&mut self, changelog: usize, chunk: Chunk) -> Result<(), TaskFailure> {
        self.changelogs[changelog].restore(&chunk, &mut self.shared.states[changelog])
    }

    /// Empties the local copy of a changelog, to restore it from its earliest offset. Only before `start`.
    pub fn wipe(&mut self, changelog: usize) -> Result<(), TaskFailure> {
        Ok(self.shared.states[changelog].wipe()?)
    }

    /// The local copy of a changelog.
    pub fn state(&self, changelog: usize) -> &State {
        &self.shared.states[changelog]
    }

    /// Notes that at `time` a changelog had no record from `end` on.
    pub fn observe_end(&mut self, changelog: usize, end: Offset, time: Millis) -> Result<(), TaskFailure> {
        Ok(self.shared.states[changelog].observe_end(end, time)?)
    }

    /// Turns a running task into a standby, with its state still open. All that the task did must be committed.
    pub fn stand_by(&mut self, topics: &BTreeMap<Topic, TopicInfo>) -> Result<(), TaskFailure> {
        self.inputs =
            InputPartition::all_of(&self.plan, &self.stage, &self.shared, &self.sizing, &self.internal, topics)?;
        (self.graph, self.waking, self.next_input, self.scan_start) = Default::default();
        self.loading.rewind();
        self.follower = None;
        (self.started, self.has_due_work, self.awaits_seal, self.stop_reason) = (false, false, false, None);
        Ok(())
    }
}
