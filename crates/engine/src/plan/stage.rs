//! A compiled stage: its operators, inputs, states and outputs, as its tasks use them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::row_holders::RowHolder;
use super::stream::WatermarkOrigin;
use super::{Plan, TopicEncoding};
use crate::definition::Start;
use crate::operator::{Generator, NodeId, Operator, Policy, Wiring};
use anabranch_types::{Input, InternalTopics, Millis, Name, Retention, Topic, TopologyTopics};

/// The part of a topology between repartitions. Each of its tasks runs a copy of the operators on one partition.
pub struct Stage {
    /// In topological order: records move only from earlier nodes to later ones.
    pub nodes: Vec<StageNode>,
    pub entry_points: BTreeMap<Input, EntryPoint>,
    /// The ids of the stateful steps, sorted, so that every revision of a layout numbers them alike.
    pub states: Vec<Name>,
    /// The global tables that the stage looks up, as indices into [`Plan::globals`].
    pub globals: Vec<usize>,
    pub targets: Vec<Target>,
    /// What happens to a record that fails.
    pub policy: Policy,
    /// Whether any step of this stage or of a later one needs watermarks.
    pub uses_time: bool,
    /// The stateful steps that follow a watermark.
    pub timed_steps: Vec<(Name, NodeId)>,
    /// The nodes whose watermarks are committed with the task's progress. Idleness can advance them beyond the
    /// watermarks of their inputs, so they could not be derived again after a restart.
    pub committed_watermarks: Vec<(Name, NodeId)>,
    /// The nodes that write to a repartition topic on the way to a step that depends on order, with the topic's id.
    pub ordered_senders: Vec<(Name, NodeId)>,
    /// The steps that hold rows, sorted by id.
    pub row_holders: Vec<RowHolder>,
}

/// One operator of a stage, and its connections.
pub struct StageNode {
    pub operator: Box<dyn Operator>,
    pub wiring: Arc<Wiring>,
    /// Where the watermarks of the records that reach this node come from.
    pub watermark_origin: WatermarkOrigin,
}

/// Where the records of one input enter the stage.
#[derive(Clone)]
pub enum EntryPoint {
    Source { source: Arc<SourcePlan>, entry: NodeId },
    Repartition(Vec<PortPlan>),
}

impl EntryPoint {
    /// The ports of a repartition topic, in order. A source has none.
    pub fn ports(&self) -> &[PortPlan] {
        if let Self::Repartition(ports) = self { ports } else { &[] }
    }

    pub fn generator(&self) -> Option<&Generator> {
        if let Self::Source { source, .. } = self { source.generator.as_ref() } else { None }
    }
}

/// One of the streams that share a repartition topic.
#[derive(Clone)]
pub struct PortPlan {
    /// The stage that writes to this port.
    pub sender: Name,
    pub entry: NodeId,
}

/// The settings of a source or a table that its tasks need, apart from its operator.
pub struct SourcePlan {
    pub name: Name,
    pub is_table: bool,
    /// Its topics, or its generator.
    pub inputs: Vec<Input>,
    pub generator: Option<Generator>,
    pub encoding: TopicEncoding,
    pub start: Start,
    pub idle_after: Millis,
    pub advance_when_idle: bool,
}

impl SourcePlan {
    /// Whether this source's progress is stored under `topic`. A generator has a made-up topic name for that.
    fn reads(&self, topic: &Topic) -> bool {
        self.inputs.iter().any(|input| {
            input.topic().map_or_else(|| InternalTopics::generator(&self.name) == *topic, |own| own == topic)
        })
    }
}

/// A topic that a stage writes, other than its changelogs.
#[derive(Clone, Debug)]
pub enum Target {
    Topic(Output),
    Repartition(Name),
}

impl Target {
    pub fn topic(&self, internal: &TopologyTopics) -> Topic {
        match self {
            Self::Topic(output) => output.topic.clone(),
            Self::Repartition(id) => internal.repartition(id),
        }
    }
}

/// A user's topic that a stage writes.
#[derive(Clone, Debug)]
pub struct Output {
    pub topic: Topic,
    /// The partition count to create the topic with, if any flow gives one.
    pub partitions: Option<u32>,
    /// The longest that any flow asks for.
    pub retention: Option<Retention>,
    /// Whether every flow that writes the topic carries rows, so that the topic can be compacted.
    pub rows: bool,
    /// None for dead letters, which keep the encoding that they came in.
    pub encoding: Option<TopicEncoding>,
}

impl Plan {
    /// The source that reads `topic`, which may stand for a generator.
    pub fn source_of(&self, topic: &Topic) -> Option<&SourcePlan> {
        self.sources().iter().map(Arc::as_ref).find(|source| source.reads(topic))
    }
}
