//! A task before it starts, or as a standby: its states follow their changelogs.

use std::collections::BTreeMap;

use super::input::Input;
use super::{Failure, Task};
use crate::state::State;
use anabranch_types::batch::Chunk;
use anabranch_types::{Millis, Offset, Partition, Topic, TopicInfo};

impl Task {
    /// Each changelog, and the offset to restore it from. With none, that is its earliest.
    pub fn changelogs(&self) -> Vec<(Partition, Option<Offset>)> {
        let offsets = self.work.states.iter().map(State::offset);
        self.changelogs.iter().map(|changelog| changelog.partition.clone()).zip(offsets).collect()
    }

    /// Applies the next part of a changelog. Only before `start`.
    pub fn restore(&mut self, changelog: usize, chunk: Chunk) -> Result<(), Failure> {
        self.changelogs[changelog].restore(&chunk, &mut self.work.states[changelog])
    }

    /// Empties the local copy of a changelog, to restore it from its earliest offset. Only before `start`.
    pub fn wipe(&mut self, changelog: usize) -> Result<(), Failure> {
        Ok(self.work.states[changelog].wipe()?)
    }

    /// The local copy of a changelog.
    pub fn state(&self, changelog: usize) -> &State {
        &self.work.states[changelog]
    }

    /// Notes that at `time` a changelog had no record from `end` on.
    pub fn sight_end(&mut self, changelog: usize, end: Offset, time: Millis) -> Result<(), Failure> {
        Ok(self.work.states[changelog].sight_end(end, time)?)
    }

    /// Goes back to before `start`, with its state still open. Only when all that it did is committed.
    pub fn stand_by(&mut self, topics: &BTreeMap<Topic, TopicInfo>) -> Result<(), Failure> {
        self.inputs = Input::all_of(&self.plan, &self.stage, self.id(), &self.sizing, &self.internal, topics)?;
        (self.graph, self.waking, self.turn) = Default::default();
        self.loading.rewind();
        (self.started, self.behind, self.awaits_seal, self.failure) = (false, false, false, None);
        Ok(())
    }
}
