//! `dedupe`: drops an event if one with the same key and a nearby time has already passed.
//!
//! Time is cut into spans so short that a key can have only one passed event in each. Checking an event therefore takes
//! at most three reads, however many events its key has had. Old events are forgotten a whole span at a time.

use super::expiry_scan::ExpiryScan;
use super::handover::{MovableState, damaged};
use super::keyed::{storable_key, with_original_key};
use super::queryable::{KeyFinder, QueryableState, StateRow, instant, object};
use super::stored::StoredTime;
use super::{Advance, Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::state::{CacheSlot, State, StateError, sortable_time};
use anabranch_types::Millis;

/// The tag of the stored keys. The span's number and the step's key follow, and the value is the time of the event that
/// passed.
const PASSED: u8 = 0;

#[derive(Clone)]
pub struct Dedupe {
    within: Millis,
    expiry_scan: ExpiryScan,
    key: Vec<u8>,
}

impl Dedupe {
    pub fn new(within: Millis) -> Self {
        Self { within, expiry_scan: ExpiryScan::new(PASSED), key: Vec::new() }
    }

    fn span_of(&self, time: Millis) -> i64 {
        time.div_euclid(self.within + 1)
    }

    fn find(&mut self, span: i64, key: &[u8], state: &mut State) -> Result<CacheSlot, StateError> {
        self.key.clear();
        self.key.push(PASSED);
        self.key.extend_from_slice(&sortable_time(span));
        self.key.extend_from_slice(key);
        state.find(&self.key, StoredTime::decode)
    }

    fn process_event(
        &mut self,
        key: &[u8],
        event: &Record<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        // Older events may or may not have been deleted yet. Ignoring them keeps the outcome independent of how far the
        // expiry scan has got.
        let remembered_from = cx.watermark_at(event).saturating_sub(self.within);
        if (event.watermark.saturating_sub(self.within)..remembered_from).contains(&event.time) {
            cx.note_timing_dependence();
        }
        let first = event.time.saturating_sub(self.within).max(remembered_from);
        let last = event.time.saturating_add(self.within);
        let state = cx.state_mut();
        for span in self.span_of(first)..=self.span_of(last) {
            let slot = self.find(span, key, state)?;
            if state.get::<StoredTime>(slot).is_some_and(|passed| (first..=last).contains(&passed.0)) {
                return Ok(());
            }
        }
        if event.time >= remembered_from {
            let slot = self.find(self.span_of(event.time), key, state)?;
            state.put(slot, StoredTime(event.time));
        }
        cx.emit(event)
    }
}

impl QueryableState for Dedupe {
    fn tags(&self) -> &[u8] {
        &[PASSED]
    }

    fn key_range(&self) -> Option<KeyFinder> {
        Some(|stored| 1 + size_of::<i64>()..stored.len())
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, OperatorError> {
        let slot = state.find(stored, StoredTime::decode)?;
        Ok(state.get::<StoredTime>(slot).map(|passed| object([("passed_at", instant(passed.0))]).into()))
    }
}

impl MovableState for Dedupe {
    fn tags(&self) -> [u8; 2] {
        [PASSED; 2]
    }

    fn key_of(&mut self, stored: &[u8], _: &mut State) -> Result<Vec<u8>, OperatorError> {
        Ok(stored[1 + size_of::<i64>()..].to_vec())
    }

    fn extract(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<Vec<Vec<u8>>, OperatorError> {
        let slot = cx.state_mut().find(stored, StoredTime::decode)?;
        Ok(cx.state_mut().take::<StoredTime>(slot).iter().map(|passed| passed.0.to_be_bytes().to_vec()).collect())
    }

    fn merge_part(&mut self, key: &[u8], part: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let StoredTime(time) = StoredTime::decode(part).ok_or_else(|| damaged(cx))?;
        let slot = self.find(self.span_of(time), key, cx.state_mut())?;
        let passed = cx.state_mut().get_or_put(slot, || StoredTime(time));
        // The moved event may lie behind the expiry scan, so the scan starts over.
        (passed.0, self.expiry_scan) = (passed.0.max(time), ExpiryScan::new(PASSED));
        Ok(())
    }
}

impl Operator for Dedupe {
    fn prepare(&mut self, after: Needs) -> Needs {
        Needs { time: true, placement: true, ..after }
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
        let output_watermark = cx.watermark().time;
        let done =
            self.expiry_scan.run(self.span_of(output_watermark.saturating_sub(self.within)), cx, |key, cx| {
                let slot = cx.state_mut().find(key, StoredTime::decode)?;
                cx.state_mut().take::<StoredTime>(slot);
                Ok(())
            })?;
        Ok(Advance { output_watermark, done })
    }
}
