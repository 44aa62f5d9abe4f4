//! `fold`: keeps a state for each key, and computes the next state from each event.
//!
//! Every state has one timer. The timer is set for an event's time and not for the deadline, so an edit can add or
//! change the timeout. A new event leaves the timer alone, which saves two writes. When the timer fires too early, it
//! is set again for the newest event.

use std::sync::Arc;

use smol_str::SmolStr;

use super::floor::ResultTimeFloor;
use super::handover::{MovableState, damaged, report_dropped};
use super::keyed::{storable_key, with_original_key};
use super::queryable::{QueryableState, StateRow};
use super::stored::check_size;
use super::{Advance, Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::expr::{Env, Shape};
use crate::record::{Body, Value, ValueError, WireKey, binary};
use crate::state::{CacheSlot, State, StateError, Stored, Timers};
use anabranch_types::{Millis, OrderKey};

/// The tag of the stored keys. The step's key follows.
const STATES: u8 = 0;
/// The most timers in one scan.
const SCAN_TIMERS: usize = 64;
/// Roughly the memory that a list or map takes for each unit of its weight.
const MEMORY_PER_WEIGHT: usize = 8;

/// A compiled `fold`.
pub struct FoldSpec {
    pub start: Shape,
    pub update: Shape,
    pub field: SmolStr,
    pub timeout: Option<Millis>,
    pub on_timeout: Option<Shape>,
    /// Whether the step's key is the event's own key.
    pub has_own_key: bool,
}

/// What is stored for one key.
struct FoldState {
    /// The highest time among its events.
    newest: Millis,
    /// The time that the key's timer is set for.
    timer: Millis,
    /// For what `on_timeout` emits.
    wire_key: Option<Box<WireKey>>,
    state: Value,
}

impl FoldState {
    fn decode(bytes: &[u8]) -> Option<Self> {
        let ((newest, timer), mut rest) = postcard::take_from_bytes(bytes).ok()?;
        Some(Self { newest, timer, wire_key: WireKey::read(&mut rest)?, state: binary::read(&mut rest).ok()? })
    }
}

impl Stored for FoldState {
    fn encode(&self, out: &mut Vec<u8>) {
        binary::put(&(self.newest, self.timer), out);
        WireKey::write(self.wire_key.as_deref(), out);
        binary::write(&self.state, out);
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>()
            + self.wire_key.as_deref().map_or(0, WireKey::memory_bytes)
            + self.state.weight() * if self.state.levels() > 0 { MEMORY_PER_WEIGHT } else { 1 }
    }
}

#[derive(Clone)]
pub struct Fold {
    spec: Arc<FoldSpec>,
    timers: Timers,
    floor: ResultTimeFloor,
    key: Vec<u8>,
}

impl Fold {
    pub fn new(spec: FoldSpec) -> Self {
        Self { spec: Arc::new(spec), timers: Timers::default(), floor: ResultTimeFloor::default(), key: Vec::new() }
    }

    fn find(&mut self, key: &[u8], state: &mut State) -> Result<CacheSlot, StateError> {
        self.key.clear();
        self.key.push(STATES);
        self.key.extend_from_slice(key);
        state.find(&self.key, FoldState::decode)
    }

    fn deadline(&self, newest: Millis) -> Millis {
        self.spec.timeout.map_or(Millis::MAX, |timeout| newest.saturating_add(timeout))
    }

    fn process_event(
        &mut self,
        key: &[u8],
        event: &Record<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        // Compute everything that can fail before changing anything. A state past its deadline counts as absent, even
        // if its timer has not fired yet.
        let (slot, now) = (self.find(key, cx.state_mut())?, cx.watermark_at(event).max(event.time));
        let live = cx.state().get::<FoldState>(slot).filter(|old| self.deadline(old.newest) >= now);
        let (is_live, env) = (live.is_some(), cx.env(event));
        let old = match live {
            Some(old) => old.state.clone(),
            None => self.spec.start.eval(&env).map_err(in_option("start"))?,
        };
        let state = self.spec.update.eval(&Env { state: &old, ..env }).map_err(in_option("update"))?;
        let wire_key = event.wire_key.filter(|key| self.spec.has_own_key && !key.follows_from_text());
        check_size(key.len() + wire_key.map_or(0, WireKey::memory_bytes), &state, cx)?;
        let (field, added) = (self.spec.field.clone(), Body::Owned(&state));
        let value = event.value.join(&field, &added)?;

        // Emit the timeout of an expired state, and then store the new one. A null state is deleted.
        if !is_live {
            self.time_out(key, slot, None, cx)?;
        }
        if state.is_null() {
            self.remove(key, slot, cx.state_mut())?;
        } else {
            let (newest, timer) = match cx.state().get::<FoldState>(slot) {
                Some(old) => (old.newest.max(event.time), old.timer),
                None => self.timers.set(cx.state_mut(), event.time, key).map(|()| (event.time, event.time))?,
            };
            let new = FoldState { newest, timer, wire_key: wire_key.cloned().map(Box::new), state: state.clone() };
            match cx.state_mut().get_mut::<FoldState>(slot) {
                Some(folded) => *folded = new,
                None => cx.state_mut().put(slot, new),
            }
        }
        cx.emit(&Record { value, ..*event })?;

        // An old event can start a state whose deadline the watermark has already passed.
        let watermark = cx.watermark_at(event);
        if !is_live && self.deadline(event.time) < watermark && self.floor.fires_at_once(watermark, cx) {
            self.time_out(key, slot, Some((watermark, cx.order_of(event))), cx)?;
        }
        Ok(())
    }

    fn remove(&mut self, key: &[u8], slot: CacheSlot, state: &mut State) -> Result<Option<Box<FoldState>>, StateError> {
        let Some(timer) = state.get::<FoldState>(slot).map(|folded| folded.timer) else { return Ok(None) };
        self.timers.cancel(state, timer, key)?;
        Ok(state.take(slot))
    }

    /// Deletes the state in `slot`, if there is one, and emits `on_timeout`. `after` is given when an old event has put
    /// the deadline behind the watermark: the result then comes after that watermark and that event.
    fn time_out(
        &mut self,
        key: &[u8],
        slot: CacheSlot,
        after: Option<(Millis, OrderKey)>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let (Some(folded), Some(shape)) = (self.remove(key, slot, cx.state_mut())?, &self.spec.on_timeout) else {
            return Ok(());
        };
        let (watermark, order) = after.unzip();
        let time = self.floor.result_time(self.deadline(folded.newest), watermark);
        let result = Record {
            key: Some(key),
            wire_key: folded.wire_key.as_deref(),
            time,
            watermark: time,
            order: order.as_ref(),
            ..Record::default()
        };
        match shape.eval(&Env { state: &folded.state, ..cx.env(&result) }) {
            Ok(value) => {
                // No earlier version can have sent the timeout of a state that has only just begun.
                let due_at = if watermark.is_some() { Millis::MAX } else { self.deadline(folded.newest) };
                cx.with_final_result(Port::default(), due_at, |cx| {
                    cx.emit(&Record { value: Body::Owned(&value), ..result })
                })
            }
            Err(error) => cx.reject_result(
                &Record { value: Body::Owned(&folded.state), ..result },
                &in_option("on_timeout")(error),
            ),
        }
    }

    /// Times the key's state out, unless it has an event newer than `until`. In that case, sets its timer again.
    fn fire(&mut self, key: &[u8], until: Millis, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let slot = self.find(key, cx.state_mut())?;
        let Some(folded) = cx.state_mut().get_mut::<FoldState>(slot).filter(|folded| folded.newest > until) else {
            if let Some(newest) = cx.state().get::<FoldState>(slot).map(|folded| folded.newest) {
                cx.note_expiry(self.deadline(newest));
            }
            return self.time_out(key, slot, None, cx);
        };
        let (old, new) = (std::mem::replace(&mut folded.timer, folded.newest), folded.newest);
        self.timers.cancel(cx.state_mut(), old, key)?;
        Ok(self.timers.set(cx.state_mut(), new, key)?)
    }

    fn fire_due(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        let watermark = cx.watermark().time;
        let Some(until) = self.spec.timeout.and_then(|timeout| watermark.checked_sub(timeout + 1)) else {
            return Ok(Advance { output_watermark: watermark, done: true });
        };
        loop {
            // Read one timer even with no quota left, because its deadline is how far the output watermark may go.
            let limit = cx.quota_left().clamp(1, SCAN_TIMERS);
            let due = self.timers.due(cx.state_mut(), until, limit)?;
            match due.first() {
                None => return Ok(Advance { output_watermark: watermark, done: true }),
                Some((time, _)) if cx.quota_left() == 0 => {
                    return Ok(Advance { output_watermark: self.deadline(*time), done: false });
                }
                Some(_) => {}
            }
            for (_, key) in due {
                cx.spend_quota();
                self.fire(&key, until, cx)?;
            }
        }
    }
}

impl Operator for Fold {
    fn prepare(&mut self, after: Needs) -> Needs {
        self.floor = ResultTimeFloor::new(after.time);
        let needs = after.reading(&self.spec.start.reads()).reading(&self.spec.update.reads());
        Needs { time: needs.time || self.spec.timeout.is_some(), placement: true, ..needs }
    }

    fn open(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        Ok(self.floor.open(cx.state_mut())?)
    }

    fn movable(&mut self) -> Option<&mut dyn MovableState> {
        Some(self)
    }

    fn queryable(&self) -> Option<&dyn QueryableState> {
        Some(self)
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        with_original_key(record, cx, |key, event, cx| self.process_event(storable_key(key)?, event, cx))
    }

    fn advance(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        let advance = self.fire_due(cx)?;
        self.floor.raise(advance.output_watermark, cx.state_mut())?;
        Ok(advance)
    }

    fn earliest_result(&mut self, cx: &mut OperatorContext<'_>) -> Result<Option<Millis>, OperatorError> {
        if self.spec.on_timeout.is_none() {
            return Ok(None);
        }
        Ok(self.timers.due(cx.state_mut(), Millis::MAX, 1)?.pop().map(|(time, _)| self.deadline(time)))
    }
}

impl QueryableState for Fold {
    fn tags(&self) -> &[u8] {
        &[STATES]
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, OperatorError> {
        let slot = state.find(stored, FoldState::decode)?;
        Ok(state.get::<FoldState>(slot).map(|folded| folded.state.clone().into()))
    }
}

impl MovableState for Fold {
    fn tags(&self) -> [u8; 2] {
        [STATES; 2]
    }

    fn extract(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<Vec<Vec<u8>>, OperatorError> {
        let (slot, mut part) = (self.find(&stored[1..], cx.state_mut())?, Vec::new());
        let Some(folded) = self.remove(&stored[1..], slot, cx.state_mut())? else { return Ok(Vec::new()) };
        folded.encode(&mut part);
        Ok(vec![part])
    }

    /// States cannot be merged, so the one with the later event stays.
    fn merge_part(&mut self, key: &[u8], part: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let mut kept = FoldState::decode(part).ok_or_else(|| damaged(cx))?;
        let slot = self.find(key, cx.state_mut())?;
        if let Some(mut other) = self.remove(key, slot, cx.state_mut())? {
            if other.newest >= kept.newest {
                std::mem::swap(&mut kept, &mut other);
            }
            report_dropped(key, &other.state, cx)?;
        }
        self.timers.set(cx.state_mut(), kept.timer, key)?;
        cx.state_mut().put(slot, kept);
        Ok(())
    }
}

fn in_option(option: &'static str) -> impl Fn(ValueError) -> ValueError {
    move |error| ValueError::new(format!("in `{option}`: {error}"))
}
