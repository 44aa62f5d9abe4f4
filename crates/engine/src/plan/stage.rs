//! What a task needs to know of its stage.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::stream::Lineage;
use super::{Encoding, Plan};
use crate::definition::Start;
use crate::operator::{Generator, NodeId, Operator, Policy, Wiring};
use anabranch_types::{Input, InternalTopics, Millis, Name, Retention, Topic};

pub struct Stage {
    /// Records move only from earlier to later ones.
    pub nodes: Vec<Node>,
    pub inlets: BTreeMap<Input, Inlet>,
    /// The ids of the stateful steps, sorted, so that every revision of a layout numbers them alike.
    pub states: Vec<Name>,
    /// Which of the plan's global tables it looks up.
    pub globals: Vec<usize>,
    pub targets: Vec<Target>,
    pub policy: Policy,
    /// Whether any step here or further on needs watermarks.
    pub uses_time: bool,
    /// The stateful steps that follow a watermark.
    pub timed_steps: Vec<(Name, NodeId)>,
    /// The nodes whose watermarks are committed with progress, because idleness can move them past their inputs'.
    pub kept_watermarks: Vec<(Name, NodeId)>,
    /// The nodes that write to a repartition topic on the way to a step that depends on order, with the topic's id.
    pub ordered_senders: Vec<(Name, NodeId)>,
}

pub struct Node {
    pub operator: Box<dyn Operator>,
    pub wiring: Arc<Wiring>,
    /// Of the records that reach it.
    pub lineage: Lineage,
}

/// Where the records of one input enter the stage.
#[derive(Clone)]
pub enum Inlet {
    Source { source: Arc<SourcePlan>, entry: NodeId },
    Repartition(Vec<PortPlan>),
}

impl Inlet {
    /// A source has none.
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
    /// The stage that writes it.
    pub sender: Name,
    pub entry: NodeId,
}

/// What there is to know of a source beside its operator.
pub struct SourcePlan {
    pub name: Name,
    pub is_table: bool,
    /// Its topics, or its generator.
    pub inputs: Vec<Input>,
    pub generator: Option<Generator>,
    pub encoding: Encoding,
    pub start: Start,
    pub idle_after: Millis,
    pub advance_when_idle: bool,
}

impl SourcePlan {
    /// Whether its progress is kept under `topic`.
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
    pub fn topic(&self, internal: &InternalTopics, topology: &Name) -> Topic {
        match self {
            Self::Topic(output) => output.topic.clone(),
            Self::Repartition(id) => internal.repartition(topology, id),
        }
    }
}

/// A user's topic that a stage writes.
#[derive(Clone, Debug)]
pub struct Output {
    pub topic: Topic,
    /// How many to create it with, if any flow says so.
    pub partitions: Option<u32>,
    /// The longest that any flow asks for.
    pub retention: Option<Retention>,
    /// Every flow that writes it carries rows, so it can be compacted.
    pub rows: bool,
    /// None for dead letters, which keep the encoding that they came in.
    pub encoding: Option<Encoding>,
}

impl Plan {
    /// The source that reads `topic`, which may stand for a generator.
    pub fn source_of(&self, topic: &Topic) -> Option<&SourcePlan> {
        self.sources().iter().map(Arc::as_ref).find(|source| source.reads(topic))
    }
}
