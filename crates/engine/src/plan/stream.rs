//! What the planner knows of the records that leave a node.

use std::collections::BTreeSet;
use std::fmt;

use petgraph::graph::NodeIndex;

use crate::operator::FieldOrder;
use anabranch_types::{Input, Name, Topic};

#[derive(Clone)]
pub struct Stream {
    pub node: NodeIndex,
    /// Changes of rows, rather than events.
    pub rows: bool,
    /// Means nothing for events.
    pub made_of: MadeOf,
    /// How the key came about, for state signatures.
    pub key: String,
    /// The order of fields in a key that is an object, once a step groups by it.
    pub field_order: FieldOrder,
    /// The nodes that compute the key, and that must then be told to order it.
    pub keyed_at: BTreeSet<NodeIndex>,
    /// What has put each record into the partition of its key, if anything has. Two streams with the same answer line
    /// up partition for partition.
    pub placed_by: Option<Placer>,
    /// A source of it has `key_format: bytes`, so steps may read a key that is not UTF-8.
    pub has_binary_keys: bool,
    /// Whether `source.*` is still known.
    pub has_source: bool,
    pub lineage: Lineage,
    /// The most nodes that a record can have passed.
    pub depth: usize,
}

impl Stream {
    /// [`Self::placed_by`] as a state signature has it: empty if nothing has placed the records.
    pub fn placement(&self) -> String {
        self.placed_by.as_ref().map(Placer::to_string).unwrap_or_default()
    }

    /// The same for state that is made from events. It stays valid whichever step's repartition has placed them, so
    /// adding or moving such a step leaves the others alone. What is made from rows must follow where they come from.
    pub fn placement_of_events(&self) -> String {
        match self.placed_by {
            Some(Placer::Repartition(_)) => "a repartition".into(),
            _ => self.placement(),
        }
    }
}

/// The topic by whose partitions a stream's keys are placed. Its text goes into layouts, and so is frozen.
#[derive(Clone, PartialEq, Eq)]
pub enum Placer {
    Topic(Topic),
    Repartition(Name),
}

impl Placer {
    pub fn input(&self) -> Input {
        match self {
            Self::Topic(topic) => Input::Topic(topic.clone()),
            Self::Repartition(id) => Input::Repartition(id.clone()),
        }
    }
}

impl fmt::Display for Placer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(topic) => write!(f, "topic {topic}"),
            Self::Repartition(id) => write!(f, "repartition {id}"),
        }
    }
}

/// What some rows are computed from, which says when a lookup may forget one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MadeOf {
    Tables,
    /// Each row is [retired](crate::operator::Operator::retire) when its window closes.
    Windows,
    /// Any other results of an aggregate.
    Groups,
}

impl MadeOf {
    /// That of a lookup of these rows in `right`. A window is done with a table when it closes. It is not done with an
    /// aggregate, whose results for that window may still be on their way.
    pub fn with(self, right: Self) -> Self {
        if right == Self::Tables { self } else { Self::Groups }
    }
}

/// Whose watermarks the records of a stream carry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lineage {
    /// The task's own partition of one topic.
    Partition,
    /// One topic, across a repartition.
    Topic,
    /// Several topics, or a stateful step's results.
    Mixed,
}

impl Lineage {
    /// Whether all records come from one partition, so that each one's watermark is the step's.
    pub fn is_one_partition(self, has_one_sender: bool) -> bool {
        self == Self::Partition || (self == Self::Topic && has_one_sender)
    }
}
