//! Plans `dedupe` and `fold`. It also has what they share with `call` and `join`: partitioning events by a step's key,
//! and putting them in event-time order.

use super::Result;
use super::describe::describe_grouping;
use super::planner::{NodeRole, Planner, StepSite};
use super::stream::{Stream, WatermarkOrigin};
use crate::definition::{self, GroupBy};
use crate::expr::{Binding, Shape};
use crate::operator::aggregate::Grouping;
use crate::operator::{Dedupe, FieldOrder, Fold, FoldSpec, Operator, Port, Rekey, Reorder};
use crate::record::Value;
use anabranch_types::{Name, StateSignature};

/// A stream that is partitioned by the key of the step that it is about to enter.
pub struct KeyedStream {
    pub stream: Stream,
    /// Describes the step's key, for its state signature.
    pub keyed_by: String,
    /// Whether the step's key is the key that the events already had.
    pub is_own_key: bool,
    /// The order of the fields in the step's key, if that is an object.
    pub order: FieldOrder,
}

impl KeyedStream {
    /// The role of a stateful step that reads this stream.
    pub fn role(&self, id: &Name, kind: &str, window: String, uses_time: bool) -> NodeRole {
        let (keyed_by, partitioned_by) = (self.keyed_by.clone(), self.stream.describe_event_partitioning());
        let signature = StateSignature { kind: kind.into(), keyed_by, partitioned_by, window };
        NodeRole::Stateful { id: id.clone(), signature, uses_time }
    }
}

impl Planner<'_> {
    pub fn dedupe(&mut self, input: &Stream, step: &definition::Dedupe, site: &StepSite) -> Result<Stream> {
        self.expect_events(input, "dedupe", site)?;
        let keyed = self.partition_by_group(input, &step.by, &step.id, site)?;
        let role = keyed.role(&step.id, "dedupe", format!("within {}ms", step.within), true);
        self.add_key_preserving(&keyed, site, role, Dedupe::new(step.within))
    }

    pub fn fold(&mut self, input: &Stream, step: &definition::Fold, site: &StepSite) -> Result<Stream> {
        self.expect_events(input, "fold", site)?;
        let keyed = self.partition_by_group(input, &step.by, &step.id, site)?;
        let event = self.scope_of(&keyed.stream);

        // A timeout has no event, so `on_timeout` sees only the key and the state.
        let timed_out = self.scope.with([Binding::Key, Binding::State]).with_binary_keys(input.has_binary_keys);
        let spec = FoldSpec {
            start: self.shape(&step.start, &event)?,
            update: self.shape(&step.update, &event.with([Binding::State]))?,
            field: step.field.as_str().into(),
            timeout: step.timeout,
            has_own_key: keyed.is_own_key,
            on_timeout: step.on_timeout.as_ref().map(|shape| self.shape(shape, &timed_out)).transpose()?,
        };
        let role = keyed.role(&step.id, "fold", String::new(), step.timeout.is_some());
        let events = self.add_key_preserving(&keyed, site, role, Fold::new(spec))?;
        Ok(if step.on_timeout.is_some() {
            Stream { has_source: false, watermark_origin: WatermarkOrigin::Mixed, ..events }
        } else {
            events
        })
    }

    /// Partitions `input` by the `by` of the step `id`.
    pub fn partition_by_group(
        &mut self,
        input: &Stream,
        by: &GroupBy,
        id: &Name,
        site: &StepSite,
    ) -> Result<KeyedStream> {
        let grouping = self.grouping(by, &self.scope_of(input))?;
        let order = self.field_order(grouping.order(&input.field_order));
        self.partition_by_key(input, (grouping, order), false, (id, Port::default()), site)
    }

    /// Partitions `input` by a key, through one port of the repartition topic of the step `id`. Adds nothing if `input`
    /// is already partitioned by that key.
    pub fn partition_by_key(
        &mut self,
        input: &Stream,
        (grouping, order): (Grouping, FieldOrder),
        allows_null: bool,
        (id, port): (&Name, Port),
        site: &StepSite,
    ) -> Result<KeyedStream> {
        let (keyed_by, is_own_key) = (describe_grouping(&grouping, &input.key), grouping.is_own_key());
        if is_own_key {
            self.sort_key_fields(input, &order);
        }
        if is_own_key && input.partitioning.is_some() {
            return Ok(KeyedStream { stream: input.clone(), keyed_by, is_own_key, order });
        }
        let rekey = Rekey::new(key_shape(grouping).filter(|_| !is_own_key), order.clone(), allows_null);
        let rekeyed = self.append(input, site, rekey)?;
        Ok(KeyedStream { stream: self.repartition(&rekeyed, site, id, port)?, keyed_by, is_own_key, order })
    }

    /// Adds a stateful step that takes `input` in event-time order, with a reorder buffer in front of it.
    pub fn add_in_order(
        &mut self,
        input: &Stream,
        site: &StepSite,
        role: NodeRole,
        step: impl Operator + 'static,
    ) -> Result<Stream> {
        if !self.level.orders_by_event_time() {
            return self.add(&[(input, Port::default())], site, role, step);
        }
        let mut merged = input.clone();
        if let NodeRole::Stateful { id, .. } = &role {
            merged = self.add(&[(input, Port::default())], site, NodeRole::Reorder(id.clone()), Reorder::default())?;
        }
        // After the reorder buffer, the records are in one order, as if they came from a single partition.
        self.add(
            &[(&Stream { watermark_origin: WatermarkOrigin::Partition, ..merged }, Port::default())],
            site,
            role,
            step,
        )
    }

    /// Like [`Self::add_in_order`], for a step whose output events keep their original keys and watermarks.
    pub fn add_key_preserving(
        &mut self,
        keyed: &KeyedStream,
        site: &StepSite,
        role: NodeRole,
        step: impl Operator + 'static,
    ) -> Result<Stream> {
        let events = self.add_in_order(&keyed.stream, site, role, step)?;
        self.mark_key_migration(&events, &keyed.stream, &keyed.order);

        // The events get their original keys back, so they stay partitioned by key only if the step used those keys.
        let partitioning = events.partitioning.clone().filter(|_| keyed.is_own_key);
        Ok(Stream { partitioning, watermark_origin: keyed.stream.watermark_origin, ..events })
    }
}

/// The shape that computes a group's key, in the same way as an aggregate does. `None` for the existing key.
fn key_shape(grouping: Grouping) -> Option<Shape> {
    match grouping {
        Grouping::Key => None,
        Grouping::Expression(expr) => Some(Shape::Expr(expr)),
        Grouping::Fields(fields) => Some(match &fields[..] {
            [] => Shape::Literal(Value::text("all")),
            [(_, only)] => Shape::Expr(only.clone()),
            _ => Shape::Object(fields.into_iter().map(|(name, expr)| (name, Shape::Expr(expr))).collect()),
        }),
    }
}
