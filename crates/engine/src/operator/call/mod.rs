//! `call`: runs a processor that the embedding program wrote.
//!
//! The processor's writes, timers and results are collected, checked, and only then applied. So a processor that fails
//! changes nothing.

mod processor;
mod store;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub use processor::{Context as ProcessorContext, Error, Event, Processor};

use super::floor::ResultTimeFloor;
use super::handover::MovableState;
use super::keyed::{storable_key, with_original_key};
use super::queryable::QueryableState;
use super::stored::StoredBytes;
use super::{Advance, Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::expr::{binary_key, panic_text};
use crate::format::Projection;
use crate::record::{Body, ValueError};
use crate::state::Timers;
use anabranch_types::{Millis, Name, OrderKey, Watermark};
use processor::Effects;
use store::KeyTimers;

const MAX_TIMERS_OF_KEY: usize = 1000;
/// The most timers that fire before or after one event. Timers that set further timers could otherwise keep the event
/// waiting for ever. The rest fire later.
const MAX_FIRINGS_AT_EVENT: usize = 2 * MAX_TIMERS_OF_KEY;
/// The most timers in one scan.
const SCAN_TIMERS: usize = 64;

/// The operator of a `call` step.
#[derive(Clone)]
pub struct Call {
    name: Name,
    processor: Arc<dyn Processor>,
    is_stateful: bool,
    has_binary_keys: bool,
    timers: Timers,
    floor: ResultTimeFloor,
}

impl Call {
    pub fn new(name: Name, processor: Arc<dyn Processor>, is_stateful: bool, has_binary_keys: bool) -> Self {
        Self {
            name,
            processor,
            is_stateful,
            has_binary_keys,
            timers: Timers::default(),
            floor: ResultTimeFloor::default(),
        }
    }

    fn process_event(&mut self, event: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        if !self.is_stateful {
            return self.run(event, None, cx);
        }
        // Fire the key's due timers first. Otherwise the order of its events and timers would depend on where a slice
        // ends.
        let (key, watermark) = (storable_key(event.key)?, cx.cautious_watermark_at(event));
        self.fire_timers_before(key, watermark, None, cx)?;
        self.run(event, None, cx)?;
        // The event may have set timers that are already behind the watermark.
        if self.floor.fires_at_once(watermark, cx) {
            self.fire_timers_before(key, watermark, Some(&cx.order_of(event)), cx)?;
        }
        Ok(())
    }

    /// Fires the timers of `key` that are before `watermark`.
    fn fire_timers_before(
        &mut self,
        key: &[u8],
        watermark: Millis,
        set_by: Option<&OrderKey>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        for _ in 0..MAX_FIRINGS_AT_EVENT {
            if !self.fire(key, watermark, set_by, cx)? {
                break;
            }
        }
        Ok(())
    }

    fn fire_due(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        let watermark = cx.watermark().time;
        while let Some(until) = watermark.checked_sub(1).filter(|_| self.is_stateful) {
            let limit = cx.quota_left().clamp(1, SCAN_TIMERS);
            let due = self.timers.due(cx.state_mut(), until, limit)?;
            match due.first() {
                None => break,
                Some((time, _)) if cx.quota_left() == 0 => return Ok(Advance { output_watermark: *time, done: false }),
                Some(_) => due.iter().try_for_each(|(_, key)| self.fire(key, watermark, None, cx).map(drop))?,
            }
        }
        Ok(Advance { output_watermark: watermark, done: true })
    }

    /// Fires the first timer of `key` if it is before `watermark`, and returns whether it was. `set_by` is the event
    /// that has just set it, if one has.
    fn fire(
        &mut self,
        key: &[u8],
        watermark: Millis,
        set_by: Option<&OrderKey>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<bool, OperatorError> {
        let is_due = |schedule: &&KeyTimers| schedule.earliest().is_some_and(|time| time < watermark);
        let mut schedule = KeyTimers::of(key, cx.state_mut())?.filter(is_due).cloned().unwrap_or_default();
        let Some(time) = schedule.times.pop_first() else { return Ok(false) };
        let wire_key = schedule.wire_key.clone();
        cx.spend_quota();
        schedule.save(key, &mut self.timers, cx.state_mut())?;
        let timer = Record {
            key: Some(key),
            wire_key: wire_key.as_deref(),
            time,
            watermark: time,
            order: set_by,
            ..Record::default()
        };
        match self.run(&timer, Some(self.floor.result_time(time, set_by.map(|_| watermark))), cx) {
            Err(OperatorError::Record(error)) => cx.reject_result(&timer, &error)?,
            outcome => outcome?,
        }
        Ok(true)
    }

    /// Calls the processor for an event or a timer, and applies its effects. For a timer, `fired_at` is the time of the
    /// results.
    fn run(
        &mut self,
        record: &Record<'_>,
        fired_at: Option<Millis>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let is_timer = fired_at.is_some();
        let key = record.key;
        if !self.has_binary_keys && key.is_some_and(|key| str::from_utf8(key).is_err()) {
            return Err(binary_key().into());
        }
        let (mut effects, state) = (Effects::default(), self.is_stateful.then(|| cx.state_mut()));
        let mut own = ProcessorContext { key, time: record.time, is_timer, state, effects: &mut effects };
        let outcome = catch_unwind(AssertUnwindSafe(|| match is_timer {
            true => self.processor.on_timer(&mut own),
            false => self.processor.process(&Event(record), &mut own),
        }));
        // A store error goes first, because the processor may have ignored it or returned it as an error of the record.
        effects.store_error.take().map_or(Ok(()), Err)?;
        let name = &self.name;
        outcome
            .map_err(|panic| cx.stop(format_args!("the processor `{name}` panicked: {}", panic_text(&*panic))))?
            .map_err(|error| ValueError::new(format!("the processor `{name}` failed: {error}")))?;

        if is_timer && cx.watermark().time == Watermark::END.time {
            // A timer that repeats would never let a finite input end.
            effects.timers.retain(|_, is_set| !*is_set);
        }
        let results = std::mem::take(&mut effects.results);
        self.apply(record, effects, cx)?;
        let record = fired_at.map_or(*record, |time| Record { time, watermark: time, ..*record });
        results.iter().try_for_each(|value| cx.emit(&Record { value: Body::Owned(value), ..record }))
    }

    fn apply(
        &mut self,
        record: &Record<'_>,
        effects: Effects,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let key = record.key.unwrap_or_default();
        for (stored, value) in &effects.writes {
            cx.check_room_for(stored.len() + value.as_ref().map_or(0, Vec::len))?;
        }
        if !effects.timers.is_empty() {
            let mut schedule = KeyTimers::of(key, cx.state_mut())?.cloned().unwrap_or_default();
            schedule.wire_key = record.wire_key.filter(|key| !key.follows_from_text()).cloned().map(Box::new);
            for (time, is_set) in effects.timers {
                let _is_change = if is_set { schedule.times.insert(time) } else { schedule.times.remove(&time) };
            }
            if schedule.times.len() > MAX_TIMERS_OF_KEY {
                return Err(
                    ValueError::new(format!("the key has more than the limit of {MAX_TIMERS_OF_KEY} timers")).into()
                );
            }
            schedule.save(key, &mut self.timers, cx.state_mut())?;
        }
        for (stored, value) in effects.writes {
            let slot = cx.state_mut().find(&stored, StoredBytes::decode)?;
            match value {
                Some(value) => cx.state_mut().put(slot, StoredBytes(value)),
                None => drop(cx.state_mut().take::<StoredBytes>(slot)),
            }
        }
        Ok(())
    }
}

impl Operator for Call {
    fn prepare(&mut self, after: Needs) -> Needs {
        self.floor = ResultTimeFloor::new(after.time);
        let (time, placement) = (after.time || self.is_stateful, after.placement || self.is_stateful);
        Needs { fields: Projection::whole(), time, placement }
    }

    fn open(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        if self.is_stateful {
            self.floor.open(cx.state_mut())?;
        }
        Ok(())
    }

    fn movable(&mut self) -> Option<&mut dyn MovableState> {
        Some(self)
    }

    fn queryable(&self) -> Option<&dyn QueryableState> {
        Some(self)
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        with_original_key(record, cx, |_, event, cx| self.process_event(event, cx))
    }

    fn advance(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        let advance = self.fire_due(cx)?;
        if self.is_stateful {
            self.floor.raise(advance.output_watermark, cx.state_mut())?;
        }
        Ok(advance)
    }

    fn earliest_result(&mut self, cx: &mut OperatorContext<'_>) -> Result<Option<Millis>, OperatorError> {
        if !self.is_stateful {
            return Ok(None);
        }
        Ok(self.timers.due(cx.state_mut(), Millis::MAX, 1)?.pop().map(|(time, _)| time))
    }
}
