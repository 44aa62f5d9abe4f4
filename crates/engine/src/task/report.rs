//! A task's counters, watermarks and queues, for status and metrics.

use std::collections::BTreeMap;

use super::input::InputPartition;
use super::{Counters, StepQueue, Task};
use crate::state::State;
use anabranch_types::{Millis, Name};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TaskReport {
    /// Late records are counted where they are read, which may be a stage before their step's.
    pub counters: Counters,
    /// The watermark of each step that uses event time.
    pub watermarks: Vec<StepWatermark>,
    /// The queue of each step that merges partitions in event-time order.
    pub queues: Vec<StepQueue>,
    /// Of its sources' partitions that are not idle, the one with the lowest watermark.
    pub slowest_input: Option<String>,
    /// The records that have left each source, step and flow.
    pub emitted: BTreeMap<String, u64>,
    /// The memory of each step's state.
    pub memory_bytes: Vec<(Name, usize)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepWatermark {
    pub step: Name,
    /// None until everything that feeds the step has a watermark.
    pub time: Option<Millis>,
    /// The partition or the upstream task that is furthest behind. None if all are idle.
    pub held_by: Option<String>,
}

impl Task {
    pub fn report(&self) -> TaskReport {
        let watermarks = self.stage.timed_steps.iter().map(|(step, id)| {
            let holder = self.graph.slowest_entry(*id).and_then(|entry| {
                self.inputs.iter().filter_map(|input| input.holder_of(entry, &self.id().topology)).min()
            });
            StepWatermark {
                step: step.clone(),
                time: self.graph.watermark(*id).reached(),
                held_by: holder.map(|(_, name)| name),
            }
        });
        let nodes = self.stage.nodes.iter().zip(&self.shared.counters.emitted);
        let emitted = nodes.flat_map(|(node, count)| node.wiring.points.iter().map(|point| (point.clone(), *count)));
        let memory_bytes = self.stage.states.iter().cloned().zip(self.shared.states.iter().map(State::used_bytes));
        let (counters, watermarks) = (self.shared.counters.clone(), watermarks.collect());
        let slowest_input =
            self.inputs.iter().filter_map(InputPartition::source_watermark).min().map(|(_, partition)| partition);
        TaskReport {
            counters,
            watermarks,
            queues: self.queues(),
            slowest_input,
            emitted: emitted.collect(),
            memory_bytes: memory_bytes.collect(),
        }
    }
}
