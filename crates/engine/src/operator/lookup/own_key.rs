//! `lookup` from the rows of a table by their own keys: a primary-key join.
//!
//! Both sides of a key are in one task. The step stores both, and emits the joined row when either changes.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::held::{EmittedRow, StoredRecord};
use super::slot::TypedSlot;
use super::{LookupSpec, RECORDS, TABLE};
use crate::operator::backfill::Backfill;
use crate::operator::queryable::{QueryableState, StateRow};
use crate::operator::scan::SCAN_KEYS;
use crate::operator::stored::PostcardValue;
use crate::operator::table::check_key;
use crate::operator::{Advance, Needs, Operator, OperatorContext, OperatorError, Port, Record, Rescannable};
use crate::record::{Body, Value};
use crate::state::{State, Timers};
use anabranch_types::Millis;
use anabranch_types::batch::HeadersBuf;

/// The tags of the left and right rows. The row's key follows.
const LEFT: u8 = 0;
const RIGHT: u8 = 1;
/// The tag that marks a left row whose window has closed. The next number does so for a right row.
const RETIRED: u8 = 2;

#[derive(Serialize, Deserialize)]
struct LeftRow {
    /// The time of the last change on either side.
    time: Millis,
    emitted: EmittedRow,
    held: StoredRecord,
}

impl PostcardValue for LeftRow {
    fn heap_bytes(&self) -> usize {
        self.held.heap_bytes()
    }
}

#[derive(Clone)]
pub struct ByOwnKey {
    spec: Arc<LookupSpec>,
    /// Whether it forgets the rows of closed windows.
    retires: bool,
    /// Whether both sides are windowed. A key is then kept until neither window is open, and the watermark says that
    /// neither can open.
    pairs_windows: bool,
    timers: Timers,
    backfill: Backfill,
    stored_key: Vec<u8>,
    headers: HeadersBuf,
}

impl ByOwnKey {
    pub fn new(spec: LookupSpec, retires: bool, pairs_windows: bool) -> Self {
        let (timers, backfill, stored_key, headers) = Default::default();
        Self { spec: Arc::new(spec), retires, pairs_windows, timers, backfill, stored_key, headers }
    }

    /// Emits `left` with the right row of `key`, and stores it.
    fn emit_joined(
        &mut self,
        key: &[u8],
        left: LeftRow,
        watermark: Millis,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let (LeftRow { time, emitted, held }, state) = (left, cx.state_mut());
        let row = TypedSlot::<Value>::at(RIGHT, &[key], &mut self.stored_key, state)?.get(state).cloned();
        let change = Record { key: Some(key), ..held.record(time, watermark, &mut self.headers) };
        let emitted = self
            .spec
            .join(&change.value, row.as_ref(), cx, |value, cx| emitted.update(&Record { value, ..change }, cx))?;
        TypedSlot::at(LEFT, &[key], &mut self.stored_key, cx.state_mut())?
            .put(LeftRow { time, emitted, held }, cx.state_mut());
        Ok(())
    }

    fn send_again(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let Some(left) = TypedSlot::<LeftRow>::find(stored, cx.state_mut())?.take(cx.state_mut()) else {
            return Ok(());
        };
        let watermark = left.time;
        self.emit_joined(&stored[1..], left, watermark, cx)
    }

    /// Forgets both windows of `key`, unless one is still open.
    fn forget_pair(&mut self, key: &[u8], time: Millis, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (buffer, state) = (&mut self.stored_key, cx.state_mut());
        let (left, right) = (
            TypedSlot::<LeftRow>::at(LEFT, &[key], buffer, state)?,
            TypedSlot::<Value>::at(RIGHT, &[key], buffer, state)?,
        );
        let left_mark = TypedSlot::<u64>::at(RETIRED + RECORDS.0, &[key], buffer, state)?;
        let right_mark = TypedSlot::<u64>::at(RETIRED + TABLE.0, &[key], buffer, state)?;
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

    /// Returns false if the quota ran out.
    fn forget_pairs(&mut self, cx: &mut OperatorContext<'_>) -> Result<bool, OperatorError> {
        let Some(until) = cx.watermark().time.checked_sub(1).filter(|_| self.pairs_windows) else { return Ok(true) };
        loop {
            let limit = cx.quota_left().clamp(1, SCAN_KEYS);
            let due = self.timers.due(cx.state_mut(), until, limit)?;
            if due.is_empty() || cx.quota_left() == 0 {
                return Ok(due.is_empty());
            }
            for (time, key) in due {
                cx.spend_quota();
                self.timers.cancel(cx.state_mut(), time, &key)?;
                self.forget_pair(&key, time, cx)?;
            }
        }
    }
}

impl QueryableState for ByOwnKey {
    fn tags(&self) -> &[u8] {
        &[LEFT]
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, OperatorError> {
        Ok(TypedSlot::<LeftRow>::find(stored, state)?.get(state).map(|left| left.held.kept.value().clone().into()))
    }
}

impl Rescannable for ByOwnKey {
    fn row_tag(&self) -> u8 {
        LEFT
    }

    fn resend(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (key, state) = (&stored[1..], cx.state_mut());
        let row = TypedSlot::<Value>::at(RIGHT, &[key], &mut self.stored_key, state)?.get(state).cloned();
        let slot = TypedSlot::<LeftRow>::find(stored, state)?;
        let Some(left) = slot.get(state) else { return Ok(()) };
        let (time, emitted, held) = (left.time, left.emitted.clone(), left.held.clone());
        let record = Record { key: Some(key), ..held.record(time, time, &mut self.headers) };
        let resend = |value: Body<'_>, cx: &mut OperatorContext<'_>| emitted.resend(&Record { value, ..record }, cx);
        if let Some(emitted) = self.spec.join(&record.value, row.as_ref(), cx, resend)?
            && let Some(left) = slot.get_mut(cx.state_mut())
        {
            left.emitted = emitted;
        }
        Ok(())
    }
}

impl Operator for ByOwnKey {
    fn prepare(&mut self, after: Needs) -> Needs {
        Needs { placement: true, time: after.time || self.pairs_windows, ..after }
    }

    fn open(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.backfill = Backfill::open(LEFT, cx)?;
        Ok(())
    }

    fn rescannable(&mut self) -> Option<&mut dyn Rescannable> {
        Some(self)
    }

    fn queryable(&self) -> Option<&dyn QueryableState> {
        Some(self)
    }

    fn push(&mut self, port: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        // Of a row that is looked up, only the value is kept.
        let given = match port {
            TABLE => Record { value: Body::Owned(&record.value.to_value()?), ..Record::default() },
            _ => *record,
        };
        let (key, new, state) =
            (check_key(record.key)?, StoredRecord::of(&Record { key: record.key, ..given }, cx)?, cx.state_mut());
        if self.pairs_windows && record.value.is_null() {
            // A session that is deleted never closes, and the other side may have been kept only for that session.
            self.timers.set(state, record.time, key)?;
        }
        let left = TypedSlot::<LeftRow>::at(LEFT, &[key], &mut self.stored_key, state)?;
        let (emitted, held) = if port == TABLE {
            let has_changed = TypedSlot::<Value>::at(RIGHT, &[key], &mut self.stored_key, state)?
                .replace(new.kept.value().clone(), state);
            let Some(row) = has_changed.then(|| left.take(state)).flatten() else { return Ok(()) };
            (row.emitted, row.held)
        } else if record.value.is_null() {
            return left.take(state).map_or(Ok(()), |old| old.emitted.update(record, cx).map(drop));
        } else {
            record.value.join(&self.spec.field, &Body::Null)?;
            (left.take(state).map(|old| old.emitted).unwrap_or_default(), new)
        };
        self.emit_joined(key, LeftRow { time: record.time, emitted, held }, record.watermark, cx)
    }

    fn retire(&mut self, port: Port, row: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (Ok(key), true, state) = (check_key(row.key), self.retires, cx.state_mut()) else { return Ok(()) };
        if self.pairs_windows {
            TypedSlot::at(RETIRED + port.0, &[key], &mut self.stored_key, state)?.put(0_u64, state);
            return Ok(self.timers.set(state, row.time, key)?);
        }
        TypedSlot::<LeftRow>::at(LEFT, &[key], &mut self.stored_key, state)?.take(state);
        cx.retire(row)
    }

    fn advance(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        let mut backfill = std::mem::take(&mut self.backfill);
        let is_filled = backfill.run(cx, |stored, cx| self.send_again(stored, cx))?;
        self.backfill = backfill;
        if !is_filled {
            return Ok(Advance { output_watermark: Millis::MIN, done: false });
        }
        Ok(Advance { output_watermark: cx.watermark().time, done: self.forget_pairs(cx)? })
    }
}
