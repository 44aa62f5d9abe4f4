//! Computes an aggregate's result from a summary, and emits it as an event or as a change to a row.

use std::io::Write;
use std::sync::Arc;

use smol_str::SmolStr;

use super::group::Group;
use super::summary::{Pages, Summary};
use super::{AggregateSpec, FieldSource, Grouping};
use crate::expr::{Env, EvalBudget};
use crate::operator::{FilterMemo, OperatorContext, OperatorError, Port, Record, RowChange};
use crate::record::{Body, Field, Timestamp, Value, ValueError, WireKey};
use crate::state::CacheSlot;
use anabranch_types::{Millis, Name};

/// A window as its results show it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WindowBounds {
    pub start: Millis,
    pub end: Millis,
    /// The time of its final result.
    pub last_instant: Millis,
}

/// Reusable space for one result. Call [`Self::gather`] first, and then a method that computes or emits.
#[derive(Clone)]
pub struct ResultBuilder {
    spec: Arc<AggregateSpec>,
    fields: Vec<Field>,
    wire_key: Option<Arc<WireKey>>,
    /// How many fields come from `by`.
    named: usize,
    calls: Vec<Value>,
    /// The error of the first call or field that gave no result.
    failure: Option<ValueError>,
    key: Vec<u8>,
}

impl ResultBuilder {
    pub fn new(spec: Arc<AggregateSpec>) -> Self {
        let by = if let Grouping::Fields(fields) = &spec.grouping { &fields[..] } else { &[] };
        let bounds = spec.window.iter().flat_map(|_| ["window_start", "window_end"].map(SmolStr::new_static));
        let names =
            by.iter().map(|by| by.0.clone()).chain(bounds).chain(spec.fields.iter().map(|field| field.0.clone()));
        let (fields, named) = (names.map(|name| (name, Value::Null)).collect(), by.len());
        Self { spec, fields, wire_key: None, named, calls: Vec::new(), failure: None, key: Vec::new() }
    }

    /// Takes all that a result needs from `summary`.
    pub fn gather(&mut self, summary: &Summary, pages: &mut Pages<'_>) -> Result<(), OperatorError> {
        for (at, field) in self.fields[..self.named].iter_mut().enumerate() {
            field.1 = summary.by.get(at).cloned().unwrap_or_default();
        }
        self.wire_key.clone_from(&summary.wire_key);
        self.calls.clear();
        self.failure = None;
        for (at, call) in self.spec.calls.iter().enumerate() {
            self.calls.push(match summary.result(&self.spec.calls, at, pages) {
                Err(OperatorError::Record(error)) => {
                    self.failure.get_or_insert_with(|| call.in_field(error));
                    Value::Null
                }
                outcome => outcome?,
            });
        }
        Ok(())
    }

    /// Computes the result's fields. After an error, the fields that could not be computed are null.
    pub fn compute(
        &mut self,
        key: &[u8],
        bounds: Option<WindowBounds>,
        cx: &OperatorContext<'_>,
    ) -> Result<(), ValueError> {
        self.compute_within(key, bounds, &cx.shared.budget)
    }

    pub fn into_fields(self) -> Vec<Field> {
        self.fields
    }

    /// As [`Self::compute`], outside a task's work.
    pub fn compute_within(
        &mut self,
        key: &[u8],
        bounds: Option<WindowBounds>,
        budget: &EvalBudget,
    ) -> Result<(), ValueError> {
        let (by, rest) = self.fields.split_at_mut(self.named);
        // A revision with `by: EXPR` kept no value beside the key.
        if let [(_, value @ Value::Null)] = by {
            *value = Value::text(String::from_utf8_lossy(key));
        }
        let (window, own) = rest.split_at_mut(rest.len() - self.spec.fields.len());
        let WindowBounds { start, end, .. } = bounds.unwrap_or_default();
        for (field, bound) in window.iter_mut().zip([start, end]) {
            field.1 = Value::Timestamp(Timestamp::from_millis(bound)?);
        }

        let env = Env { key: Some(key), window_start: start, window_end: end, ..Env::new(budget) };
        for ((name, value), (_, output)) in own.iter_mut().zip(&self.spec.fields) {
            *value = match output {
                FieldSource::CompiledCall(call) => self.calls[*call].clone(),
                FieldSource::Computed(expr, calls) => {
                    expr.eval(&Env { aggregates: &self.calls[calls.clone()], ..env }).unwrap_or_else(|error| {
                        self.failure.get_or_insert_with(|| ValueError::new(format!("in `{name}`: {error}")));
                        Value::Null
                    })
                }
            };
        }
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Emits the event for a window that has closed.
    pub fn emit_final(
        &mut self,
        key: &[u8],
        bounds: WindowBounds,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        if cx.is_partial_window(bounds.start) {
            return Ok(());
        }
        let (computed, time) = (self.compute(key, Some(bounds), cx), bounds.last_instant);
        let record = Record {
            key: Some(key),
            wire_key: self.wire_key.as_deref(),
            value: Body::Object(&self.fields),
            time,
            watermark: time,
            ..Record::default()
        };
        match computed {
            Ok(()) => cx.with_final_result(Port::default(), time, |cx| cx.emit(&record)),
            Err(error) => cx.reject_result(&record, &error),
        }
    }

    /// Emits the row of the group in `slot`, and notes in the group that it has been emitted.
    pub fn emit_row(
        &mut self,
        slot: CacheSlot,
        key: &[u8],
        bounds: Option<WindowBounds>,
        time: Millis,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let is_partial = bounds.is_some_and(|bounds| cx.is_partial_window(bounds.start));
        let Some(group) = cx.state().get::<Group>(slot).filter(|_| !is_partial) else { return Ok(()) };
        let (existed, hidden_in) = (group.emitted, group.hidden_in.clone());
        cx.shared.budget.reset();
        let computed = self.compute(key, bounds, cx);
        self.write_row_key(key, bounds);
        let value = Body::Object(&self.fields);
        // A windowed row has the key `KEY@START`, so the bytes of the original key no longer apply.
        let wire_key = self.wire_key.as_deref().filter(|_| bounds.is_none());
        let record = Record { key: Some(&self.key), wire_key, value, time, watermark: time, ..Record::default() };
        if let Err(error) = computed {
            return cx.reject(&record, &error);
        }
        let hidden_in = if cx.is_resending() {
            let is_first = !existed && !cx.is_in_read_only_scan();
            cx.emit_stored_row(&record, &hidden_in)?.or(is_first.then_some(hidden_in))
        } else {
            let memo = FilterMemo::new(hidden_in);
            cx.emit(&Record { row: Some(RowChange { existed, memo: &memo }), ..record })?;
            Some(memo.finish())
        };
        if let Some(hidden_in) = hidden_in
            && let Some(group) = cx.state_mut().get_mut::<Group>(slot)
        {
            (group.emitted, group.hidden_in) = (true, hidden_in);
        }
        Ok(())
    }

    /// Emits the delete of a row that was emitted.
    pub fn emit_delete(
        &mut self,
        (key, wire_key): (&[u8], Option<&WireKey>),
        bounds: Option<WindowBounds>,
        hidden_in: Vec<Name>,
        time: Millis,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        self.write_row_key(key, bounds);
        let memo = FilterMemo::new(hidden_in);
        let row = Some(RowChange { existed: true, memo: &memo });
        let wire_key = wire_key.filter(|_| bounds.is_none());
        cx.emit(&Record { key: Some(&self.key), wire_key, time, watermark: time, row, ..Record::default() })
    }

    /// Tells the steps after it that the row of a window will not change again.
    pub fn retire(
        &mut self,
        key: &[u8],
        bounds: WindowBounds,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        self.write_row_key(key, Some(bounds));
        cx.shared.budget.reset();
        cx.retire(&Record { key: Some(&self.key), time: bounds.last_instant, ..Record::default() })
    }

    fn write_row_key(&mut self, key: &[u8], bounds: Option<WindowBounds>) {
        self.key.clear();
        self.key.extend_from_slice(key);
        if let Some(start) = bounds.and_then(|bounds| Timestamp::from_millis(bounds.start).ok()) {
            write!(self.key, "@{start}").expect("writing to memory cannot fail");
        }
    }
}
