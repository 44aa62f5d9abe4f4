//! `lookup` on rows, by their own keys: both sides of a key are in one task.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cell::Cell;
use super::held::{Held, Shown};
use super::{RECORDS, Spec, TABLE};
use crate::operator::browse::{Browse, StateRow};
use crate::operator::refill::Refill;
use crate::operator::scan::SCAN_KEYS;
use crate::operator::stored::Plain;
use crate::operator::table::check_key;
use crate::operator::{Advance, Context, Fault, Needs, Operator, Port, Record};
use crate::record::{Body, Value};
use crate::state::{State, Timers};
use anabranch_types::Millis;
use anabranch_types::batch::HeadersBuf;

/// The first byte of a key in the state.
const LEFT: u8 = 0;
const RIGHT: u8 = 1;
/// Marks a side whose window has closed. The right side's is one more.
const RETIRED: u8 = 2;

#[derive(Serialize, Deserialize)]
struct Left {
    /// Of the last change on either side.
    time: Millis,
    shown: Shown,
    held: Held,
}

impl Plain for Left {
    fn heap_bytes(&self) -> usize {
        self.held.heap_bytes()
    }
}

#[derive(Clone)]
pub struct ByOwnKey {
    spec: Arc<Spec>,
    /// It forgets the rows of closed windows.
    retires: bool,
    /// Both sides are windows. A key is then kept until neither is open, and the watermark says that none can open.
    pairs_windows: bool,
    timers: Timers,
    refill: Refill,
    stored_key: Vec<u8>,
    headers: HeadersBuf,
}

impl ByOwnKey {
    pub fn new(spec: Spec, retires: bool, pairs_windows: bool) -> Self {
        let (timers, refill, stored_key, headers) = Default::default();
        Self { spec: Arc::new(spec), retires, pairs_windows, timers, refill, stored_key, headers }
    }

    /// Emits `left` with the right row of `key`, and stores it.
    fn show(&mut self, key: &[u8], left: Left, watermark: Millis, cx: &mut Context<'_>) -> Result<(), Fault> {
        let (Left { time, shown, held }, state) = (left, cx.state_mut());
        let row = Cell::<Value>::at(RIGHT, &[key], &mut self.stored_key, state)?.get(state).cloned();
        let change = Record { key: Some(key), ..held.record(time, watermark, &mut self.headers) };
        let shown = self
            .spec
            .join(&change.value, row.as_ref(), cx, |value, cx| shown.update(&Record { value, ..change }, cx))?;
        Cell::at(LEFT, &[key], &mut self.stored_key, cx.state_mut())?.put(Left { time, shown, held }, cx.state_mut());
        Ok(())
    }

    fn send_again(&mut self, stored: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
        let Some(left) = Cell::<Left>::find(stored, cx.state_mut())?.take(cx.state_mut()) else { return Ok(()) };
        let watermark = left.time;
        self.show(&stored[1..], left, watermark, cx)
    }

    /// Forgets both windows of `key`, unless one is still open.
    fn forget_pair(&mut self, key: &[u8], time: Millis, cx: &mut Context<'_>) -> Result<(), Fault> {
        let (buffer, state) = (&mut self.stored_key, cx.state_mut());
        let (left, right) =
            (Cell::<Left>::at(LEFT, &[key], buffer, state)?, Cell::<Value>::at(RIGHT, &[key], buffer, state)?);
        let left_mark = Cell::<u64>::at(RETIRED + RECORDS.0, &[key], buffer, state)?;
        let right_mark = Cell::<u64>::at(RETIRED + TABLE.0, &[key], buffer, state)?;
        if left.get(state).is_some() && left_mark.get(state).is_none()
            || right.get(state).is_some() && right_mark.get(state).is_none()
        {
            return Ok(());
        }
        left_mark.take(state);
        right_mark.take(state);
        right.take(state);
        left.take(state).map_or(Ok(()), |_| cx.retire(&Record { key: Some(key), time, ..Record::default() }))
    }

    /// Returns false if the turns ran out.
    fn forget_pairs(&mut self, cx: &mut Context<'_>) -> Result<bool, Fault> {
        let Some(until) = cx.watermark().time.checked_sub(1).filter(|_| self.pairs_windows) else { return Ok(true) };
        loop {
            let limit = cx.turns_left().clamp(1, SCAN_KEYS);
            let due = self.timers.due(cx.state_mut(), until, limit)?;
            if due.is_empty() || cx.turns_left() == 0 {
                return Ok(due.is_empty());
            }
            for (time, key) in due {
                cx.take_turn();
                self.timers.cancel(cx.state_mut(), time, &key)?;
                self.forget_pair(&key, time, cx)?;
            }
        }
    }
}

impl Browse for ByOwnKey {
    fn tags(&self) -> &[u8] {
        &[LEFT]
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, Fault> {
        Ok(Cell::<Left>::find(stored, state)?.get(state).map(|left| left.held.kept.value().clone().into()))
    }
}

impl Operator for ByOwnKey {
    fn prepare(&mut self, after: Needs) -> Needs {
        Needs { placement: true, time: after.time || self.pairs_windows, ..after }
    }

    fn open(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        self.refill = Refill::open(LEFT, cx)?;
        Ok(())
    }

    fn browse(&self) -> Option<&dyn Browse> {
        Some(self)
    }

    fn push(&mut self, port: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        // Of a row that is looked up, only the value is kept.
        let given = match port {
            TABLE => Record { value: Body::Owned(&record.value.to_value()?), ..Record::default() },
            _ => *record,
        };
        let (key, new, state) =
            (check_key(record.key)?, Held::of_row(&Record { key: record.key, ..given }, cx)?, cx.state_mut());
        if self.pairs_windows && record.value.is_null() {
            // A session that goes away never closes, and the other side may have waited just for it.
            self.timers.set(state, record.time, key)?;
        }
        let left = Cell::<Left>::at(LEFT, &[key], &mut self.stored_key, state)?;
        let (shown, held) = if port == TABLE {
            let has_changed =
                Cell::<Value>::at(RIGHT, &[key], &mut self.stored_key, state)?.replace(new.kept.value().clone(), state);
            let Some(row) = has_changed.then(|| left.take(state)).flatten() else { return Ok(()) };
            (row.shown, row.held)
        } else if record.value.is_null() {
            return left.take(state).map_or(Ok(()), |old| old.shown.update(record, cx).map(drop));
        } else {
            record.value.join(&self.spec.field, &Body::Null)?;
            (left.take(state).map(|old| old.shown).unwrap_or_default(), new)
        };
        self.show(key, Left { time: record.time, shown, held }, record.watermark, cx)
    }

    fn retire(&mut self, port: Port, row: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let (Ok(key), true, state) = (check_key(row.key), self.retires, cx.state_mut()) else { return Ok(()) };
        if self.pairs_windows {
            Cell::at(RETIRED + port.0, &[key], &mut self.stored_key, state)?.put(0_u64, state);
            return Ok(self.timers.set(state, row.time, key)?);
        }
        Cell::<Left>::at(LEFT, &[key], &mut self.stored_key, state)?.take(state);
        cx.retire(row)
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Advance, Fault> {
        let mut refill = std::mem::take(&mut self.refill);
        let is_filled = refill.run(cx, |stored, cx| self.send_again(stored, cx))?;
        self.refill = refill;
        if !is_filled {
            return Ok(Advance { passed: Millis::MIN, done: false });
        }
        Ok(Advance { passed: cx.watermark().time, done: self.forget_pairs(cx)? })
    }
}
