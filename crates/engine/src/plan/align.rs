//! Whether the two sides of a join have each key in partitions of the same number.
//!
//! Three things must hold, and each is checked where it can first be known. The planner sees that both sides hash the
//! same bytes ([`Builder::lines_up`]). Every task sees that their partition counts agree ([`Builder::require_aligned`]).
//! And a source sees that each key is in its own partition, if the step asks for `Needs::placement`.

use super::builder::{Builder, Site};
use super::stream::{Placer, Stream};
use crate::definition::{KeyFormat, Origin};
use anabranch_types::{Input, Layout, Sizing};

/// The topics that have placed the two sides of one step.
pub struct Alignment {
    step: String,
    sides: [Input; 2],
}

impl Builder<'_> {
    /// Whether two streams can meet by their own keys where they are.
    pub fn lines_up(&self, one: &Stream, other: &Stream) -> bool {
        self.hashed_as(one).is_some() && self.hashed_as(one) == self.hashed_as(other)
    }

    /// Whether `stream` can stay where it is to meet one that is repartitioned to its keys.
    pub fn lines_up_with_repartition(&self, stream: &Stream) -> bool {
        self.hashed_as(stream) == Some(&KeyFormat::Text)
    }

    /// Stops the topology unless the two streams that meet at `site`, both placed, have as many partitions.
    pub fn require_aligned(&mut self, one: &Stream, other: &Stream, site: &Site) {
        if let (Some(one), Some(other)) = (&one.placed_by, &other.placed_by) {
            self.alignments.push(Alignment { step: site.step.clone(), sides: [one.input(), other.input()] });
        }
    }

    /// The form of the keys whose hash has placed `stream`.
    fn hashed_as(&self, stream: &Stream) -> Option<&KeyFormat> {
        let Placer::Topic(topic) = stream.placed_by.as_ref()? else { return Some(&KeyFormat::Text) };
        let source = self.definition.sources.iter().find(|source| match &source.origin.value {
            Origin::Topics(topics) => topics.iter().any(|own| own.value == *topic),
            _ => false,
        })?;
        Some(if source.key_format.value == KeyFormat::Bytes { &KeyFormat::Text } else { &source.key_format.value })
    }
}

impl Alignment {
    /// The error says what does not line up, and what to do about it.
    pub fn check(&self, layout: &Layout, sizing: &Sizing) -> Result<(), String> {
        let [one, other] = self.sides.each_ref().map(|side| {
            let stage = layout.stages.iter().find(|(_, stage)| stage.inputs.contains(side));
            let tasks = stage.map_or(0, |(name, _)| sizing.tasks_of(name));
            // A repartition topic is as wide as the widest topic of the stage that reads it.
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
