//! Plans an `aggregate`, in one of three forms:
//!
//! - Events that are already partitioned by the group key go straight to the aggregate.
//! - Other events are pre-aggregated by a combiner, and only its partial results are repartitioned.
//! - Rows first pass a stateful step that remembers what each row contributed, so that an update can retract that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::tz::TimeZone;
use smol_str::SmolStr;

use super::Result;
use super::describe::{describe_call, describe_grouping, describe_window, digest_if_long};
use super::planner::{NodeRole, Planner, StepSite};
use super::stream::{RowOrigin, Stream};
use crate::definition::{self, Emit, WindowKind};
use crate::expr::{AggregateCall, Binding, Expr, Scope};
use crate::operator::Port;
use crate::operator::aggregate::{
    Aggregate, AggregateSpec, CHANGES, CONTRIBUTIONS, Combine, CompiledCall, EVENTS, FieldSource, Grid, RowContributor,
    Window,
};
use anabranch_types::{AccumulatorCall, StateSignature};

/// An aggregate's `fields`, split into the calls of aggregate functions and the outputs computed from their results.
#[derive(Default)]
struct CompiledFields {
    calls: Vec<CompiledCall>,
    outputs: Vec<(SmolStr, FieldSource)>,
    /// What each field accumulates. An edit compares this with the same of the previous revision.
    described: BTreeMap<String, Vec<AccumulatorCall>>,
}

impl Planner<'_> {
    pub fn aggregate(&mut self, input: &Stream, step: &definition::Aggregate, site: &StepSite) -> Result<Stream> {
        if let (true, Some(window)) = (input.rows, &step.window) {
            return Err(self.error(&window.at, "a window needs events, and here the flow carries rows"));
        }
        let scope = self.scope_of(input);
        let window = step.window.as_ref().map(|window| self.window(window)).transpose()?;
        let grouping = self.grouping(&step.by, &scope)?;
        let CompiledFields { calls, outputs, described } = self.fields(step, &scope)?;
        self.accumulators.insert(step.id.value.clone(), described);
        let key = describe_grouping(&grouping, &input.key);
        let is_partitioned = grouping.is_own_key() && input.partitioning.is_some();
        let emits_updates = step.emit == Emit::Updates;
        let order = self.field_order(grouping.order(&input.field_order));
        if grouping.is_own_key() {
            self.sort_key_fields(input, &order);
        }
        let spec = AggregateSpec {
            grouping,
            order,
            calls: calls.into(),
            fields: outputs,
            window,
            emits_updates,
            ttl: step.ttl,
        };
        let spec = Arc::new(spec);

        // Plan the half that runs where the input is, before any repartition.
        let describe_partitioning =
            if input.rows { Stream::describe_partitioning } else { Stream::describe_event_partitioning };
        let mut signature = StateSignature {
            kind: "aggregate".into(),
            keyed_by: key.clone(),
            partitioned_by: describe_partitioning(input),
            window: step.window.as_ref().map_or(String::new(), |window| describe_window(&window.kind)),
        };
        let (mut partitioned, port) = if input.rows {
            // Groups and what each row gave them only make sense together, so what loses one must lose the other.
            signature.kind = "aggregate of rows".into();
            signature.keyed_by =
                digest_if_long(format!("{key}, of rows by {} in {}", input.key, signature.partitioned_by));

            // The groups and the stored contributions of the rows are only valid together. They get the same signature,
            // so that an edit which discards one also discards the other.
            let id = self.derived_id(&step.id, "rows", &site.at)?;
            let role = NodeRole::Stateful { id, signature: signature.clone(), uses_time: false };
            let contributions = self.add(&[(input, Port::default())], site, role, RowContributor::new(spec.clone()))?;
            (Stream { rows: false, ..contributions }, CHANGES)
        } else if is_partitioned {
            (input.clone(), EVENTS)
        } else {
            (self.append(input, site, Combine::new(spec.clone()))?, CONTRIBUTIONS)
        };
        if !is_partitioned {
            partitioned = self.repartition(&partitioned, site, &step.id, Port::default())?;
            signature.partitioned_by = describe_partitioning(&partitioned);
        }

        // Plan the half that owns the groups.
        let role = NodeRole::Stateful { id: step.id.value.clone(), signature, uses_time: spec.uses_time() };
        (partitioned.field_order, partitioned.key_nodes) = (spec.order.clone(), BTreeSet::new());
        let results = self.add(&[(&partitioned, port)], site, role, Aggregate::new(spec))?;
        // Groups of rows that are not repartitioned need no key migration: the step that holds the rows deletes each
        // one under its old key and sends it again under the new one.
        if !(input.rows && is_partitioned) {
            self.mark_key_migration(&results, &partitioned, &partitioned.field_order);
        }

        // A result that is updated is a row, and a final result is an event.
        let row_origin = if step.window.is_some() { RowOrigin::Windows } else { RowOrigin::Groups };
        let results = Stream { rows: emits_updates, row_origin, key, has_source: false, ..results };
        let results = if emits_updates { self.mark_backfill_source(results) } else { results };
        Ok(match step.window {
            // The key of a windowed row includes its window, so the partition no longer follows from the key.
            Some(_) if emits_updates => {
                Stream { key: format!("{}@window", results.key), partitioning: None, ..results }
            }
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

    fn fields(&self, step: &definition::Aggregate, input: &Scope) -> Result<CompiledFields> {
        // The arguments of a call see the input record. The rest of a field's expression sees the key and the window.
        let result = self.scope.with([Binding::Key]).with(step.window.iter().flat_map(|_| Binding::WINDOW));
        let result = result.with_binary_keys(input.has_binary_keys());
        let mut fields = CompiledFields::default();
        for field in &step.fields {
            let refuse = |offset, message| self.definition.expression_diagnostic(&field.value, offset, message);
            let (expr, calls) = Expr::compile_aggregate(&field.value.text, input, &result)
                .map_err(|error| refuse(error.offset, error.message))?;
            self.exprs.note(&field.value, &expr, &calls);
            fields.described.insert(field.name.to_string(), calls.iter().map(describe_call).collect());
            let first = fields.calls.len();
            for call in &calls {
                let compiled = CompiledCall::new(call.function, &call.args, &field.name, &fields.calls[first..]);
                fields.calls.push(compiled.map_err(|message| refuse(call.offset, message))?);
            }
            let output = match &calls[..] {
                [only] if is_just(only, &expr) => FieldSource::CompiledCall(first),
                _ => FieldSource::Computed(expr, first..fields.calls.len()),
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
