//! What the planner knows of the records that leave a node.

use std::collections::BTreeSet;
use std::fmt;

use petgraph::graph::NodeIndex;

use crate::operator::FieldOrder;
use anabranch_types::{Input, Name, Topic};

/// The output of one node of the logical graph. It exists only during planning, and holds no records.
#[derive(Clone)]
pub struct Stream {
    pub node: NodeIndex,
    /// Whether the records are changes to the rows of a table (a `KTable`), rather than events (a `KStream`).
    pub rows: bool,
    /// What the rows are computed from. It has no meaning for events.
    pub row_origin: RowOrigin,
    /// Describes how the key was computed, for state signatures.
    pub key: String,
    /// The order of fields in a key that is an object, once a step groups by it.
    pub field_order: FieldOrder,
    /// The nodes that compute the key. They are told to sort its fields if a later step groups by it.
    pub key_nodes: BTreeSet<NodeIndex>,
    /// The topic that has partitioned the records by their current key, if one has. Two streams with the same topic
    /// here are co-partitioned.
    pub partitioning: Option<Partitioning>,
    /// Whether a source of this stream has `key_format: bytes`, so that steps may read a key that is not UTF-8.
    pub has_binary_keys: bool,
    /// Whether expressions can still read `source.*`. A repartition loses it, as do most stateful steps.
    pub has_source: bool,
    pub watermark_origin: WatermarkOrigin,
    /// The most nodes that a record can have passed since it entered the stage.
    pub depth: usize,
}

impl Stream {
    /// Describes the partitioning for a state signature. It is empty if the stream is not partitioned by key.
    pub fn describe_partitioning(&self) -> String {
        self.partitioning.as_ref().map(Partitioning::to_string).unwrap_or_default()
    }

    /// Like [`Self::describe_partitioning`], for state that is built from events. It names no repartition topic.
    ///
    /// Such state stays valid whichever step's topic partitions the events, so adding or moving one step does not
    /// discard the state of the others. State that is built from rows is tied to the topic that they came through.
    pub fn describe_event_partitioning(&self) -> String {
        match self.partitioning {
            Some(Partitioning::Repartition(_)) => "a repartition".into(),
            _ => self.describe_partitioning(),
        }
    }
}

/// The topic that has partitioned a stream by key. Its `Display` text goes into layouts, and so must not change.
#[derive(Clone, PartialEq, Eq)]
pub enum Partitioning {
    Topic(Topic),
    Repartition(Name),
}

impl Partitioning {
    pub fn input(&self) -> Input {
        match self {
            Self::Topic(topic) => Input::Topic(topic.clone()),
            Self::Repartition(id) => Input::Repartition(id.clone()),
        }
    }
}

impl fmt::Display for Partitioning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(topic) => write!(f, "topic {topic}"),
            Self::Repartition(id) => write!(f, "repartition {id}"),
        }
    }
}

/// What the rows of a stream are computed from. This decides when a lookup may delete a row from its state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowOrigin {
    /// The rows of tables, which can change at any time.
    Tables,
    /// The results of a windowed aggregate. Each is [retired](crate::operator::Operator::retire) when its window
    /// closes.
    Windows,
    /// Any other results of an aggregate.
    Groups,
}

impl RowOrigin {
    /// The origin of the results when these rows are looked up in `right`.
    ///
    /// A window's row that looks up a table is final when the window closes. One that looks up an aggregate is not,
    /// because that aggregate's results for the window may still be on their way.
    pub fn after_lookup_in(self, right: Self) -> Self {
        if right == Self::Tables { self } else { Self::Groups }
    }
}

/// Where the watermarks that a stream's records carry come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WatermarkOrigin {
    /// The task's own partition of one topic.
    Partition,
    /// One topic, across a repartition.
    Topic,
    /// Several topics, or a stateful step's results.
    Mixed,
}

impl WatermarkOrigin {
    /// Whether all records come from one partition, so that each one's watermark is the step's.
    pub fn is_one_partition(self, has_one_sender: bool) -> bool {
        self == Self::Partition || (self == Self::Topic && has_one_sender)
    }
}
