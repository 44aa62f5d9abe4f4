//! `dedupe`: drops an event that is close in time to one that passed with the same key.
//!
//! Time is cut into spans so short that a key can have only one passed event in each. An event then has three places
//! to look, however many its key has, and forgetting is a sweep over whole spans.

use super::browse::{Browse, KeyFinder, StateRow, instant, object};
use super::handover::{Movable, damaged};
use super::keyed::{receive, storable_key};
use super::stored::Time;
use super::sweep::Sweep;
use super::{Advance, Context, Fault, Needs, Operator, Port, Record};
use crate::state::{Slot, State, StateError, ordered};
use anabranch_types::Millis;

/// The first byte of a key in the state. The span's number and the step's key follow, and the value is the time of
/// the event that passed.
const PASSED: u8 = 0;

#[derive(Clone)]
pub struct Dedupe {
    within: Millis,
    sweep: Sweep,
    key: Vec<u8>,
}

impl Dedupe {
    pub fn new(within: Millis) -> Self {
        Self { within, sweep: Sweep::new(PASSED), key: Vec::new() }
    }

    fn span_of(&self, time: Millis) -> i64 {
        time.div_euclid(self.within + 1)
    }

    fn find(&mut self, span: i64, key: &[u8], state: &mut State) -> Result<Slot, StateError> {
        self.key.clear();
        self.key.push(PASSED);
        self.key.extend_from_slice(&ordered(span));
        self.key.extend_from_slice(key);
        state.find(&self.key, Time::decode)
    }

    fn take(&mut self, key: &[u8], event: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let remembered_from = cx.watermark_at(event).saturating_sub(self.within);
        let first = event.time.saturating_sub(self.within).max(remembered_from);
        let last = event.time.saturating_add(self.within);
        let state = cx.state_mut();
        for span in self.span_of(first)..=self.span_of(last) {
            let slot = self.find(span, key, state)?;
            if state.get::<Time>(slot).is_some_and(|passed| (first..=last).contains(&passed.0)) {
                return Ok(());
            }
        }
        if event.time >= remembered_from {
            let slot = self.find(self.span_of(event.time), key, state)?;
            state.put(slot, Time(event.time));
        }
        cx.emit(event)
    }
}

impl Browse for Dedupe {
    fn tags(&self) -> &[u8] {
        &[PASSED]
    }

    fn key_range(&self) -> Option<KeyFinder> {
        Some(|stored| 1 + size_of::<i64>()..stored.len())
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, Fault> {
        let slot = state.find(stored, Time::decode)?;
        Ok(state.get::<Time>(slot).map(|passed| object([("passed_at", instant(passed.0))]).into()))
    }
}

impl Movable for Dedupe {
    fn tags(&self) -> [u8; 2] {
        [PASSED; 2]
    }

    fn key_of(&mut self, stored: &[u8], _: &mut State) -> Result<Vec<u8>, Fault> {
        Ok(stored[1 + size_of::<i64>()..].to_vec())
    }

    fn take_out(&mut self, stored: &[u8], cx: &mut Context<'_>) -> Result<Vec<Vec<u8>>, Fault> {
        let slot = cx.state_mut().find(stored, Time::decode)?;
        Ok(cx.state_mut().take::<Time>(slot).iter().map(|passed| passed.0.to_be_bytes().to_vec()).collect())
    }

    fn take_in(&mut self, key: &[u8], part: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
        let Time(time) = Time::decode(part).ok_or_else(|| damaged(cx))?;
        let slot = self.find(self.span_of(time), key, cx.state_mut())?;
        let passed = cx.state_mut().get_or_put(slot, || Time(time));
        (passed.0, self.sweep) = (passed.0.max(time), Sweep::new(PASSED));
        Ok(())
    }
}

impl Operator for Dedupe {
    fn prepare(&mut self, after: Needs) -> Needs {
        Needs { time: true, placement: true, ..after }
    }

    fn movable(&mut self) -> Option<&mut dyn Movable> {
        Some(self)
    }

    fn browse(&self) -> Option<&dyn Browse> {
        Some(self)
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        receive(record, cx, |key, event, cx| self.take(storable_key(key)?, event, cx))
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Advance, Fault> {
        let passed = cx.watermark().time;
        let done = self.sweep.run(self.span_of(passed.saturating_sub(self.within)), cx, |key, cx| {
            let slot = cx.state_mut().find(key, Time::decode)?;
            cx.state_mut().take::<Time>(slot);
            Ok(())
        })?;
        Ok(Advance { passed, done })
    }
}
