//! Co-partitioning: the two sides of a join or a lookup must have each key in the partition of the same number.
//!
//! That takes three things, and each is checked where it can first be known:
//!
//! 1. Both sides hash the same bytes. The planner checks this, in [`Planner::are_copartitioned`].
//! 2. Both sides have the same number of partitions. Each task checks this, with a [`CopartitionCheck`].
//! 3. The producer put each key in the partition of its hash. The source checks this as it reads, if the step asks.

use super::planner::{Planner, StepSite};
use super::stream::{Partitioning, Stream};
use crate::definition::{KeyFormat, Origin};
use anabranch_types::{Input, Layout, Sizing};

/// Two inputs that must have the same number of partitions, because they partition the two sides of one step.
pub struct CopartitionCheck {
    step: String,
    sides: [Input; 2],
}

impl Planner<'_> {
    /// Whether two streams can be joined by their own keys with no repartition, given equal partition counts.
    pub fn are_copartitioned(&self, one: &Stream, other: &Stream) -> bool {
        self.hashed_key_format(one).is_some() && self.hashed_key_format(one) == self.hashed_key_format(other)
    }

    /// Whether `stream` is partitioned as a repartition topic would partition it. It can then stay where it is while
    /// the other side is repartitioned.
    pub fn is_partitioned_like_repartition(&self, stream: &Stream) -> bool {
        self.hashed_key_format(stream) == Some(&KeyFormat::Text)
    }

    /// Adds a check that stops the topology unless the two inputs of the step at `site` have equal partition counts.
    pub fn require_copartitioned(&mut self, one: &Stream, other: &Stream, site: &StepSite) {
        if let (Some(one), Some(other)) = (&one.partitioning, &other.partitioning) {
            self.copartition_checks
                .push(CopartitionCheck { step: site.step.clone(), sides: [one.input(), other.input()] });
        }
    }

    /// The format of the key bytes whose hash chose the partitions of `stream`. `None` if it is not partitioned by key.
    fn hashed_key_format(&self, stream: &Stream) -> Option<&KeyFormat> {
        let Partitioning::Topic(topic) = stream.partitioning.as_ref()? else { return Some(&KeyFormat::Text) };
        let source = self.definition.sources.iter().find(|source| match &source.origin.value {
            Origin::Topics(topics) => topics.iter().any(|own| own.value == *topic),
            _ => false,
        })?;

        // Text and bytes are the same on the wire, and so hash alike.
        Some(if source.key_format.value == KeyFormat::Bytes { &KeyFormat::Text } else { &source.key_format.value })
    }
}

impl CopartitionCheck {
    /// Compares the partition counts. The error names the narrower topic, and says what to do about it.
    pub fn check(&self, layout: &Layout, sizing: &Sizing) -> Result<(), String> {
        let [one, other] = self.sides.each_ref().map(|side| {
            let stage = layout.stages.iter().find(|(_, stage)| stage.inputs.contains(side));
            let tasks = stage.map_or(0, |(name, _)| sizing.tasks_of(name));
            // A repartition topic has as many partitions as the widest topic of the stage that reads it. The message
            // names that topic, because it is the one that the user knows.
            let widest = || {
                stage?.1.inputs.iter().find_map(|input| match input {
                    Input::Topic(topic) if sizing.topics.get(topic) == Some(&tasks) => Some(topic),
                    _ => None,
                })
            };
            match (side, widest()) {
                (Input::Topic(topic), _) => {
                    (sizing.topics.get(topic).copied().unwrap_or(0), format!("topic `{topic}`"))
                }
                (_, Some(topic)) => (tasks, format!("topic `{topic}`, which the same tasks read,")),
                (_, None) => (tasks, "its other side".to_owned()),
            }
        });
        let ((few, narrow), (many, wide)) = if one.0 <= other.0 { (one, other) } else { (other, one) };
        if few == many {
            return Ok(());
        }
        Err(format!(
            "step `{}` would miss matches: {wide} has {many} partitions and {narrow} has {few}; set `repartition: true` \
             where {narrow} is read",
            self.step
        ))
    }
}
