//! `ttl`: deletes a row once the watermark is that far past the row's time.
//!
//! A row has one timer. The timer is set for a time that the row had and not for the deadline, so the ttl can be
//! edited. A newer change leaves the timer alone. When the timer fires too early, it is set again for the row's new
//! time.

use super::change::release;
use super::row::{StoredRow, find_stored};
use super::{ALL_TIMED, ROWS};
use crate::operator::scan::{SCAN_KEYS, rest_from};
use crate::operator::{Advance, FilterMemo, OperatorContext, OperatorError, Record, RowChange};
use crate::state::{Blob, State, StateError, Timers};
use anabranch_types::{Millis, Watermark};

#[derive(Clone)]
pub struct RowExpiry {
    ttl: Millis,
    has_owners: bool,
    timers: Timers,
    /// Rows from here on may date from a revision with no ttl, and so have no timer.
    untimed_from: Option<Blob>,
}

impl RowExpiry {
    pub fn new(ttl: Millis, has_owners: bool) -> Self {
        Self { ttl, has_owners, timers: Timers::default(), untimed_from: None }
    }

    pub fn open(&mut self, state: &mut State) -> Result<(), StateError> {
        let slot = state.find(&[ALL_TIMED], |_| Some(()))?;
        self.untimed_from = state.get::<()>(slot).is_none().then(|| [ROWS][..].into());
        Ok(())
    }

    /// Notes that a revision with no ttl is running, whose new rows will have no timers.
    pub fn absent(state: &mut State) -> Result<(), StateError> {
        let slot = state.find(&[ALL_TIMED], |_| Some(()))?;
        if state.get::<()>(slot).is_some() {
            state.take::<()>(slot);
        }
        Ok(())
    }

    /// Makes sure that a row's `timer` is not after its new `time`, and returns the timer. For a deleted row, `time` is
    /// None and the timer is cancelled.
    pub fn follow(
        &mut self,
        key: &[u8],
        timer: Option<Millis>,
        time: Option<Millis>,
        state: &mut State,
    ) -> Result<Option<Millis>, StateError> {
        if timer.zip(time).is_some_and(|(timer, time)| timer <= time) {
            return Ok(timer);
        }
        timer.map(|timer| self.timers.cancel(state, timer, key)).transpose()?;
        time.map(|time| self.timers.set(state, time, key)).transpose()?;
        Ok(time)
    }

    pub fn advance(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        let watermark = cx.watermark().time;
        // The end of a finite input is no reason to empty the table.
        if watermark == Watermark::START.time || watermark == Watermark::END.time {
            return Ok(Advance { output_watermark: watermark, done: true });
        }
        while let Some(from) = self.untimed_from.clone() {
            if cx.quota_left() == 0 {
                return Ok(Advance { output_watermark: Millis::MIN, done: false });
            }
            self.time_old_rows(&from, cx)?;
        }
        let expired = watermark.saturating_sub(self.ttl);
        loop {
            let limit = cx.quota_left().clamp(1, SCAN_KEYS);
            let due = self.timers.due(cx.state_mut(), expired, limit)?;
            match due.first() {
                None => return Ok(Advance { output_watermark: watermark, done: true }),
                // The output watermark stops at the time of the next delete.
                Some((time, _)) if cx.quota_left() == 0 => {
                    return Ok(Advance { output_watermark: time + self.ttl, done: false });
                }
                Some(_) => {}
            }
            for (time, key) in due {
                cx.spend_quota();
                self.timers.cancel(cx.state_mut(), time, &key)?;
                self.fire(&key, expired, cx)?;
            }
        }
    }

    fn fire(&mut self, key: &[u8], expired: Millis, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let slot = find_stored(key, cx.state_mut())?;
        let Some(mut row) = cx.state_mut().take::<StoredRow>(slot) else { return Ok(()) };
        if row.time > expired {
            row.timer = self.follow(key, None, Some(row.time), cx.state_mut())?;
            cx.state_mut().put(slot, *row);
            return Ok(());
        }
        if self.has_owners {
            release(&key[1..], None, cx.state_mut())?;
        }
        let (time, memo) = (row.time + self.ttl, FilterMemo::new(row.hidden_in));
        cx.note_expiry(time);
        let (wire_key, row) = (row.kept.wire_key(), Some(RowChange { existed: true, memo: &memo }));
        cx.emit(&Record { key: Some(&key[1..]), wire_key, time, watermark: time, row, ..Record::default() })
    }

    fn time_old_rows(&mut self, from: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), StateError> {
        let limit = cx.quota_left().min(SCAN_KEYS);
        let keys = cx.state_mut().keys(from, &[ROWS + 1], limit)?;
        for key in &keys {
            cx.spend_quota();
            let state = cx.state_mut();
            let slot = find_stored(key, state)?;
            let Some(&StoredRow { time, timer, .. }) = state.get(slot) else { continue };
            let followed = self.follow(key, timer, Some(time), state)?;
            if followed != timer
                && let Some(row) = state.get_mut::<StoredRow>(slot)
            {
                row.timer = followed;
            }
        }
        self.untimed_from = rest_from(&keys, limit).map(Blob::from);
        if self.untimed_from.is_none() {
            let slot = cx.state_mut().find(&[ALL_TIMED], |_| Some(()))?;
            cx.state_mut().put(slot, ());
        }
        Ok(())
    }
}
