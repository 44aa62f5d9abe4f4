//! Plans a `join`: a windowed join of two streams of events, which must be co-partitioned by the join key.

use super::Result;
use super::planner::{NodeRole, Planner, StepSite};
use super::stream::Stream;
use crate::definition::{self, Expression, JoinKind};
use crate::operator::FieldOrder;
use crate::operator::aggregate::Grouping;
use crate::operator::join::{Join, LEFT, RIGHT, Side};
use anabranch_types::StateSignature;

impl Planner<'_> {
    pub fn join(&mut self, input: &Stream, step: &definition::Join, site: &StepSite) -> Result<Stream> {
        self.expect_events(input, "join", site)?;
        let other = self.streams[&step.with.value].clone();
        if other.rows {
            let advice = "`lookup` reads rows, and `changes` turns them into events";
            return Err(
                self.error(&step.with.at, format!("`join` needs events, and `{}` carries rows; {advice}", step.with))
            );
        }

        // A side avoids the repartition if it is co-partitioned with the other side, or with the repartition topic.
        let (left_key, right_key) = (self.join_key(&step.key, input)?, self.join_key(&step.with_key, &other)?);
        let both_stay = left_key.is_own_key() && right_key.is_own_key() && self.are_copartitioned(input, &other);
        let [left, right] = [input, &other].map(|side| {
            let may_stay = both_stay || self.is_partitioned_like_repartition(side);
            Stream { partitioning: side.partitioning.clone().filter(|_| may_stay), ..side.clone() }
        });
        // If the key is an object, both sides must write its fields in the same order. A side that uses its existing
        // key cannot change that order, so it decides. Otherwise a map written in the file decides.
        let order = match [left_key.order(&input.field_order), right_key.order(&other.field_order)] {
            [left, right] if left_key.is_own_key() && right_key.is_own_key() && left != right => FieldOrder::AsGiven,
            [left, _] if left_key.is_own_key() => left,
            [_, right] if right_key.is_own_key() => right,
            [FieldOrder::Sorted(written), right] if written.is_empty() => right,
            [left, _] => left,
        };
        let order = self.field_order(order);
        let left = self.partition_by_key(&left, (left_key, order.clone()), true, (&step.id, LEFT), site)?;
        // The ports of a repartition topic are numbered without gaps, so the right side takes the first port if the
        // left side was not repartitioned.
        let port = if left.stream.node == input.node { LEFT } else { RIGHT };
        let right = self.partition_by_key(&right, (right_key, order), true, (&step.id, port), site)?;
        self.require_copartitioned(&left.stream, &right.stream, site);

        let signature = StateSignature {
            kind: "join".into(),
            keyed_by: format!("{} with {}", left.keyed_by, right.keyed_by),
            partitioned_by: [&left, &right].map(|side| side.stream.describe_event_partitioning()).join(" with "),
            window: format!("{}ms before, {}ms after", step.before, step.after),
        };
        let sides = [
            Side { reach: step.after, emits_unmatched: step.kind != JoinKind::Inner, has_own_key: left.is_own_key },
            Side { reach: step.before, emits_unmatched: step.kind == JoinKind::Outer, has_own_key: right.is_own_key },
        ];
        let role = NodeRole::Stateful { id: step.id.value.clone(), signature, uses_time: true };
        let operator = Join::new(sides, step.grace, step.field.as_str().into());
        let pairs = self.add(&[(&left.stream, LEFT), (&right.stream, RIGHT)], site, role, operator)?;
        let key_nodes = if left.is_own_key { input.key_nodes.clone() } else { Default::default() };
        self.mark_key_migration(&pairs, &left.stream, &left.order);
        Ok(Stream { key: left.keyed_by, field_order: left.order, key_nodes, has_source: false, ..pairs })
    }

    fn join_key(&self, key: &Option<Expression>, side: &Stream) -> Result<Grouping> {
        Ok(self.optional_expr(key.as_ref(), &self.scope_of(side))?.map_or(Grouping::Key, Grouping::Expression))
    }
}
