//! Plans an `aggregate`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::tz::TimeZone;
use smol_str::SmolStr;

use super::Result;
use super::builder::{Builder, Role, Site};
use super::describe::{describe_call, describe_grouping, describe_window, shorten};
use super::stream::{MadeOf, Stream};
use crate::definition::{self, Emit, WindowKind};
use crate::expr::{AggregateCall, Binding, Expr, Scope};
use crate::operator::Port;
use crate::operator::aggregate::{
    Aggregate, CHANGES, CONTRIBUTIONS, Call, Combine, EVENTS, Grid, Output, Rows, Spec, Window,
};
use anabranch_types::{Accumulated, StateSignature};

/// An aggregate's `fields`, taken apart into their calls and what is computed from those.
#[derive(Default)]
struct Fields {
    calls: Vec<Call>,
    outputs: Vec<(SmolStr, Output)>,
    /// For the check of edits.
    described: BTreeMap<String, Vec<Accumulated>>,
}

impl Builder<'_> {
    pub fn aggregate(&mut self, input: &Stream, step: &definition::Aggregate, site: &Site) -> Result<Stream> {
        if let (true, Some(window)) = (input.rows, &step.window) {
            return Err(self.error(&window.at, "a window needs events, and here the flow carries rows"));
        }
        let scope = self.scope_of(input);
        let window = step.window.as_ref().map(|window| self.window(window)).transpose()?;
        let grouping = self.grouping(&step.by, &scope)?;
        let Fields { calls, outputs, described } = self.fields(step, &scope)?;
        self.accumulators.insert(step.id.value.clone(), described);
        let key = describe_grouping(&grouping, &input.key);
        let is_placed = grouping.is_own_key() && input.placed_by.is_some();
        let emits_updates = step.emit == Emit::Updates;
        let order = grouping.order(&input.field_order);
        if grouping.is_own_key() {
            self.order_own_keys(input, &order);
        }
        let spec = Spec { grouping, order, calls: calls.into(), fields: outputs, window, emits_updates, ttl: step.ttl };
        let spec = Arc::new(spec);

        let placement_of = if input.rows { Stream::placement } else { Stream::placement_of_events };
        let mut signature = StateSignature {
            kind: "aggregate".into(),
            keyed_by: key.clone(),
            partitioned_by: placement_of(input),
            window: step.window.as_ref().map_or(String::new(), |window| describe_window(&window.kind)),
        };
        let (mut placed, port) = if input.rows {
            // Groups and what each row gave them only make sense together, so what loses one must lose the other.
            signature.kind = "aggregate of rows".into();
            signature.keyed_by = shorten(format!("{key}, of rows by {} in {}", input.key, signature.partitioned_by));
            let id = self.derived_id(&step.id, "rows", &site.at)?;
            let role = Role::Stateful { id, signature: signature.clone(), uses_time: false };
            let shares = self.add(&[(input, Port::default())], site, role, Rows::new(spec.clone()))?;
            (Stream { rows: false, ..shares }, CHANGES)
        } else if is_placed {
            (input.clone(), EVENTS)
        } else {
            (self.then(input, site, Combine::new(spec.clone()))?, CONTRIBUTIONS)
        };
        if !is_placed {
            placed = self.repartition(&placed, site, &step.id, Port::default())?;
            signature.partitioned_by = placement_of(&placed);
        }
        let role = Role::Stateful { id: step.id.value.clone(), signature, uses_time: spec.uses_time() };
        (placed.field_order, placed.keyed_at) = (spec.order.clone(), BTreeSet::new());
        let results = self.add(&[(&placed, port)], site, role, Aggregate::new(spec))?;
        // Rows that stay in place are deleted and put anew by the step that holds them.
        if !(input.rows && is_placed) {
            self.note_field_order(&results, &placed, &placed.field_order);
        }
        let made_of = if step.window.is_some() { MadeOf::Windows } else { MadeOf::Groups };
        let results = Stream { rows: emits_updates, made_of, key, has_source: false, ..results };
        let results = if emits_updates { self.refilling(results) } else { results };
        Ok(match step.window {
            Some(_) if emits_updates => Stream { key: format!("{}@window", results.key), placed_by: None, ..results },
            _ => results,
        })
    }

    fn window(&self, window: &definition::Window) -> Result<Window> {
        let grace = window.grace;
        let (size, every, zone) = match window.kind {
            WindowKind::Tumbling { size, ref zone } => (size, size, zone),
            WindowKind::Hopping { size, every, ref zone } => (size, every, zone),
            WindowKind::Session { gap } => return Ok(Window::Session { gap, grace }),
            WindowKind::Sliding { size } => return Ok(Window::Sliding { size, grace }),
        };
        let zone = zone.as_deref().map(TimeZone::get).transpose();
        let zone = zone.map_err(|error| self.error(&window.at, error.to_string()))?;
        Ok(Window::Fixed(Grid::new(size, every, grace, zone)))
    }

    fn fields(&self, step: &definition::Aggregate, input: &Scope) -> Result<Fields> {
        let result = self.scope.with([Binding::Key]).with(step.window.iter().flat_map(|_| Binding::WINDOW));
        let result = result.with_binary_keys(input.has_binary_keys());
        let mut fields = Fields::default();
        for field in &step.fields {
            let refuse = |offset, message| self.definition.expression_diagnostic(&field.value, offset, message);
            let (expr, calls) = Expr::compile_aggregate(&field.value.text, input, &result)
                .map_err(|error| refuse(error.offset, error.message))?;
            fields.described.insert(field.name.to_string(), calls.iter().map(describe_call).collect());
            let first = fields.calls.len();
            for call in &calls {
                let compiled = Call::new(call.function, &call.args, &field.name, &fields.calls[first..]);
                fields.calls.push(compiled.map_err(|message| refuse(call.offset, message))?);
            }
            let output = match &calls[..] {
                [only] if is_just(only, &expr) => Output::Call(first),
                _ => Output::Computed(expr, first..fields.calls.len()),
            };
            fields.outputs.push((field.name.as_str().into(), output));
        }
        Ok(fields)
    }
}

/// Whether `expr` is nothing but `call`, and so cannot fail once the call has its result.
fn is_just(call: &AggregateCall, expr: &Expr) -> bool {
    let arguments: Vec<_> = call.args.iter().map(Expr::canonical).collect();
    expr.canonical() == format!("{}({})", call.function, arguments.join(", "))
}
