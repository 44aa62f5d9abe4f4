//! Plans a `join`.

use super::Result;
use super::builder::{Builder, Role, Site};
use super::stream::Stream;
use crate::definition::{self, Expression, JoinKind};
use crate::operator::FieldOrder;
use crate::operator::aggregate::Grouping;
use crate::operator::join::{Join, LEFT, RIGHT, Side};
use anabranch_types::StateSignature;

impl Builder<'_> {
    pub fn join(&mut self, input: &Stream, step: &definition::Join, site: &Site) -> Result<Stream> {
        self.expect_events(input, "join", site)?;
        let other = self.streams[&step.with.value].clone();
        if other.rows {
            let advice = "`lookup` reads rows, and `changes` turns them into events";
            return Err(
                self.error(&step.with.at, format!("`join` needs events, and `{}` carries rows; {advice}", step.with))
            );
        }
        let (left_key, right_key) = (self.join_key(&step.key, input)?, self.join_key(&step.with_key, &other)?);
        let both_stay = left_key.is_own_key() && right_key.is_own_key() && self.lines_up(input, &other);
        let [left, right] = [input, &other].map(|side| {
            let may_stay = both_stay || self.lines_up_with_repartition(side);
            Stream { placed_by: side.placed_by.clone().filter(|_| may_stay), ..side.clone() }
        });
        // Both sides must write an object alike. An own key cannot adapt, and a map in the file keeps its order.
        let order = match [left_key.order(&input.field_order), right_key.order(&other.field_order)] {
            [left, right] if left_key.is_own_key() && right_key.is_own_key() && left != right => FieldOrder::AsGiven,
            [left, _] if left_key.is_own_key() => left,
            [_, right] if right_key.is_own_key() => right,
            [FieldOrder::Sorted(written), right] if written.is_empty() => right,
            [left, _] => left,
        };
        let left = self.place(&left, (left_key, order.clone()), true, (&step.id, LEFT), site)?;
        // The ports of a repartition topic have no gaps.
        let port = if left.stream.node == input.node { LEFT } else { RIGHT };
        let right = self.place(&right, (right_key, order), true, (&step.id, port), site)?;
        self.require_aligned(&left.stream, &right.stream, site);

        let signature = StateSignature {
            kind: "join".into(),
            keyed_by: format!("{} with {}", left.keyed_by, right.keyed_by),
            partitioned_by: [&left, &right].map(|side| side.stream.placement_of_events()).join(" with "),
            window: format!("{}ms before, {}ms after", step.before, step.after),
        };
        let sides = [
            Side { reach: step.after, emits_unmatched: step.kind != JoinKind::Inner, has_own_key: left.is_own_key },
            Side { reach: step.before, emits_unmatched: step.kind == JoinKind::Outer, has_own_key: right.is_own_key },
        ];
        let role = Role::Stateful { id: step.id.value.clone(), signature, uses_time: true };
        let operator = Join::new(sides, step.grace, step.field.as_str().into());
        let pairs = self.add(&[(&left.stream, LEFT), (&right.stream, RIGHT)], site, role, operator)?;
        let keyed_at = if left.is_own_key { input.keyed_at.clone() } else { Default::default() };
        self.note_field_order(&pairs, &left.stream, &left.order);
        Ok(Stream { key: left.keyed_by, field_order: left.order, keyed_at, has_source: false, ..pairs })
    }

    fn join_key(&self, key: &Option<Expression>, side: &Stream) -> Result<Grouping> {
        Ok(self.optional_expr(key.as_ref(), &self.scope_of(side))?.map_or(Grouping::Key, Grouping::Expression))
    }
}
