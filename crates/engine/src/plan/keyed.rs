//! Plans `dedupe` and `fold`, and what every step that keeps whole events by key needs before it.

use super::Result;
use super::builder::{Builder, Role, Site};
use super::describe::describe_grouping;
use super::stream::{Lineage, Stream};
use crate::definition::{self, GroupBy};
use crate::expr::{Binding, Shape};
use crate::operator::aggregate::Grouping;
use crate::operator::{Dedupe, FieldOrder, Fold, FoldSpec, Operator, Port, Rekey, Reorder};
use crate::record::Value;
use anabranch_types::{Name, StateSignature};

/// A stream that is placed by a step's key.
pub struct Keyed {
    pub stream: Stream,
    /// How the step's key comes about, for its signature.
    pub keyed_by: String,
    /// The step's key is the events' own.
    pub is_own_key: bool,
    /// Of the step's key.
    pub order: FieldOrder,
}

impl Keyed {
    pub fn role(&self, id: &Name, kind: &str, window: String, uses_time: bool) -> Role {
        let (keyed_by, partitioned_by) = (self.keyed_by.clone(), self.stream.placement_of_events());
        let signature = StateSignature { kind: kind.into(), keyed_by, partitioned_by, window };
        Role::Stateful { id: id.clone(), signature, uses_time }
    }
}

impl Builder<'_> {
    pub fn dedupe(&mut self, input: &Stream, step: &definition::Dedupe, site: &Site) -> Result<Stream> {
        self.expect_events(input, "dedupe", site)?;
        let keyed = self.group(input, &step.by, &step.id, site)?;
        let role = keyed.role(&step.id, "dedupe", format!("within {}ms", step.within), true);
        self.pass_keyed(&keyed, site, role, Dedupe::new(step.within))
    }

    pub fn fold(&mut self, input: &Stream, step: &definition::Fold, site: &Site) -> Result<Stream> {
        self.expect_events(input, "fold", site)?;
        let keyed = self.group(input, &step.by, &step.id, site)?;
        let event = self.scope_of(&keyed.stream);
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
        let events = self.pass_keyed(&keyed, site, role, Fold::new(spec))?;
        Ok(if step.on_timeout.is_some() {
            Stream { has_source: false, lineage: Lineage::Mixed, ..events }
        } else {
            events
        })
    }

    /// Places `input` by the groups of the step `id`.
    pub fn group(&mut self, input: &Stream, by: &GroupBy, id: &Name, site: &Site) -> Result<Keyed> {
        let grouping = self.grouping(by, &self.scope_of(input))?;
        let order = grouping.order(&input.field_order);
        self.place(input, (grouping, order), false, (id, Port::default()), site)
    }

    /// Places `input` by a key, through one port of a step's repartition topic unless it is placed so already.
    pub fn place(
        &mut self,
        input: &Stream,
        (grouping, order): (Grouping, FieldOrder),
        allows_null: bool,
        (id, port): (&Name, Port),
        site: &Site,
    ) -> Result<Keyed> {
        let (keyed_by, is_own_key) = (describe_grouping(&grouping, &input.key), grouping.is_own_key());
        if is_own_key {
            self.order_own_keys(input, &order);
        }
        if is_own_key && input.placed_by.is_some() {
            return Ok(Keyed { stream: input.clone(), keyed_by, is_own_key, order });
        }
        let rekey = Rekey::new(key_shape(grouping).filter(|_| !is_own_key), order.clone(), allows_null);
        let rekeyed = self.then(input, site, rekey)?;
        Ok(Keyed { stream: self.repartition(&rekeyed, site, id, port)?, keyed_by, is_own_key, order })
    }

    /// Adds a stateful step that takes `input` in event-time order.
    pub fn add_in_order(
        &mut self,
        input: &Stream,
        site: &Site,
        role: Role,
        step: impl Operator + 'static,
    ) -> Result<Stream> {
        let mut merged = input.clone();
        if let Role::Stateful { id, .. } = &role {
            merged = self.add(&[(input, Port::default())], site, Role::Reorder(id.clone()), Reorder::default())?;
        }
        // Merged by their watermarks, the records are as those of one partition.
        self.add(&[(&Stream { lineage: Lineage::Partition, ..merged }, Port::default())], site, role, step)
    }

    /// Adds a step that passes events on under their own keys and watermarks.
    pub fn pass_keyed(
        &mut self,
        keyed: &Keyed,
        site: &Site,
        role: Role,
        step: impl Operator + 'static,
    ) -> Result<Stream> {
        let events = self.add_in_order(&keyed.stream, site, role, step)?;
        self.note_field_order(&events, &keyed.stream, &keyed.order);
        let placed_by = events.placed_by.clone().filter(|_| keyed.is_own_key);
        Ok(Stream { placed_by, lineage: keyed.stream.lineage, ..events })
    }
}

/// The shape whose value is the key that an aggregate would give the group.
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
