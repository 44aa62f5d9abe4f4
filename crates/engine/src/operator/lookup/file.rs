//! `lookup` from the rows of a table into a table from a file.
//!
//! Each left row is stored with the file's row that it found. When the file has been edited, the left rows whose match
//! has changed are emitted again.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::LookupSpec;
use super::held::{EmittedRow, StoredRecord};
use super::slot::TypedSlot;
use crate::operator::backfill::Backfill;
use crate::operator::queryable::{QueryableState, StateRow};
use crate::operator::scan::{SCAN_KEYS, rest_from};
use crate::operator::stored::PostcardValue;
use crate::operator::table::{FileTable, check_key};
use crate::operator::{Advance, Needs, Operator, OperatorContext, OperatorError, Port, Record, Rescannable};
use crate::record::{Body, Value};
use crate::state::{Blob, State};
use anabranch_types::batch::HeadersBuf;
use anabranch_types::{Millis, Watermark};

/// The tag of a left row. The row's key follows.
const LEFT: u8 = 0;
/// The digest of the file that every row has been looked up in.
const DIGEST: u8 = 1;

#[derive(Serialize, Deserialize)]
struct LeftRow {
    time: Millis,
    /// The key that the row looks up.
    key: Option<Vec<u8>>,
    found: Option<Value>,
    emitted: EmittedRow,
    held: StoredRecord,
}

impl PostcardValue for LeftRow {
    fn heap_bytes(&self) -> usize {
        self.held.heap_bytes() + self.found.as_ref().map_or(0, Value::memory_bytes)
    }
}

#[derive(Clone)]
pub struct InFile {
    spec: Arc<LookupSpec>,
    table: Arc<FileTable>,
    /// Rows from here on may have been looked up in another version of the file.
    stale_from: Option<Blob>,
    backfill: Backfill,
    key: Vec<u8>,
    stored_key: Vec<u8>,
    headers: HeadersBuf,
}

impl InFile {
    pub fn new(spec: LookupSpec, table: Arc<FileTable>) -> Self {
        let (stale_from, backfill, key, stored_key, headers) = Default::default();
        Self { spec: Arc::new(spec), table, stale_from, backfill, key, stored_key, headers }
    }

    fn row_of(&self, left: &LeftRow) -> Option<Cow<'_, Value>> {
        self.table.latest(left.key.as_deref()?)
    }

    /// Looks `left` up, emits the result under `key`, and stores it.
    fn emit_joined(
        &mut self,
        key: &[u8],
        left: LeftRow,
        watermark: Millis,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let found = self.row_of(&left).map(Cow::into_owned);
        let change = Record { key: Some(key), ..left.held.record(left.time, watermark, &mut self.headers) };
        let emitted = left.emitted;
        let emitted = self
            .spec
            .join(&change.value, found.as_ref(), cx, |value, cx| emitted.update(&Record { value, ..change }, cx))?;
        let slot = TypedSlot::at(LEFT, &[key], &mut self.stored_key, cx.state_mut())?;
        slot.put(LeftRow { found, emitted, ..left }, cx.state_mut());
        Ok(())
    }

    fn send_again(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let Some(left) = TypedSlot::<LeftRow>::find(stored, cx.state_mut())?.take(cx.state_mut()) else {
            return Ok(());
        };
        let watermark = left.time;
        self.emit_joined(&stored[1..], left, watermark, cx)
    }

    /// Looks up some stored rows again, starting at the key `from`, and emits those whose match has changed.
    fn refresh(&mut self, from: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let limit = cx.quota_left().min(SCAN_KEYS);
        let keys = cx.state_mut().keys(from, &[LEFT + 1], limit)?;
        // An edit has no event time, so it counts as a change at the time that the step has reached.
        let now = Some(cx.watermark().time).filter(|time| *time != Watermark::END.time).unwrap_or(Millis::MIN);
        for key in &keys {
            cx.spend_quota();
            let slot = TypedSlot::<LeftRow>::find(key, cx.state_mut())?;
            if slot.get(cx.state()).is_some_and(|left| self.row_of(left).as_deref() != left.found.as_ref())
                && let Some(left) = slot.take(cx.state_mut())
            {
                let time = left.time.max(now);
                self.emit_joined(&key[1..], LeftRow { time, ..left }, time, cx)?;
            }
        }
        self.stale_from = rest_from(&keys, limit).map(Blob::from);
        if self.stale_from.is_none() {
            TypedSlot::find(&[DIGEST], cx.state_mut())?.put(self.table.digest, cx.state_mut());
        }
        Ok(())
    }
}

impl QueryableState for InFile {
    fn tags(&self) -> &[u8] {
        &[LEFT]
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, OperatorError> {
        Ok(TypedSlot::<LeftRow>::find(stored, state)?.get(state).map(|left| left.held.kept.value().clone().into()))
    }
}

impl Rescannable for InFile {
    fn row_tag(&self) -> u8 {
        LEFT
    }

    fn resend(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (key, state) = (&stored[1..], cx.state_mut());
        let slot = TypedSlot::<LeftRow>::find(stored, state)?;
        let Some(left) = slot.get(state) else { return Ok(()) };
        let (time, emitted, held, row) = (left.time, left.emitted.clone(), left.held.clone(), left.found.clone());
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

impl Operator for InFile {
    fn prepare(&mut self, after: Needs) -> Needs {
        self.spec.needs(after)
    }

    fn open(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.backfill = Backfill::open(LEFT, cx)?;
        let digest = TypedSlot::<u64>::find(&[DIGEST], cx.state_mut())?;
        if digest.get(cx.state()) != Some(&self.table.digest) {
            // Forget the old digest now. Otherwise, if the file were changed back half-way, the rows refreshed so far
            // would stay wrong.
            digest.take(cx.state_mut());
            self.stale_from = Some([LEFT][..].into());
        }
        Ok(())
    }

    fn rescannable(&mut self) -> Option<&mut dyn Rescannable> {
        Some(self)
    }

    fn queryable(&self) -> Option<&dyn QueryableState> {
        Some(self)
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let own_key = check_key(record.key)?;
        let slot = TypedSlot::<LeftRow>::at(LEFT, &[own_key], &mut self.stored_key, cx.state_mut())?;
        if record.value.is_null() {
            return slot.take(cx.state_mut()).map_or(Ok(()), |old| old.emitted.update(record, cx).map(drop));
        }
        let (key, held) =
            (self.spec.key_of(record, &mut self.key, cx)?.0.map(Vec::from), StoredRecord::of(record, cx)?);
        let emitted = slot.take(cx.state_mut()).map(|old| old.emitted).unwrap_or_default();
        self.emit_joined(own_key, LeftRow { time: record.time, key, found: None, emitted, held }, record.watermark, cx)
    }

    fn retire(&mut self, _: Port, row: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (Ok(key), state) = (check_key(row.key), cx.state_mut()) else { return Ok(()) };
        TypedSlot::<LeftRow>::at(LEFT, &[key], &mut self.stored_key, state)?.take(state);
        cx.retire(row)
    }

    fn advance(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        while let Some(from) = self.stale_from.clone().filter(|_| cx.quota_left() > 0) {
            self.refresh(&from, cx)?;
        }
        let mut backfill = std::mem::take(&mut self.backfill);
        let done = self.stale_from.is_none() && backfill.run(cx, |stored, cx| self.send_again(stored, cx))?;
        let output_watermark = if backfill.is_due() { Millis::MIN } else { cx.watermark().time };
        self.backfill = backfill;
        Ok(Advance { output_watermark, done })
    }
}
