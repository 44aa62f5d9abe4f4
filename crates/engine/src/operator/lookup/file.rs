//! `lookup` on rows, in a table from a file. When the file has been edited, the rows that this changes are sent again.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Spec;
use super::cell::Cell;
use super::held::{Held, Shown};
use crate::operator::browse::{Browse, StateRow};
use crate::operator::refill::Refill;
use crate::operator::scan::{SCAN_KEYS, rest_from};
use crate::operator::stored::Plain;
use crate::operator::table::{FileTable, check_key};
use crate::operator::{Advance, Context, Fault, Needs, Operator, Port, Record};
use crate::record::Value;
use crate::state::{Blob, State};
use anabranch_types::batch::HeadersBuf;
use anabranch_types::{Millis, Watermark};

/// The first byte of a key in the state.
const LEFT: u8 = 0;
/// The digest of the file that every row has been looked up in.
const DIGEST: u8 = 1;

#[derive(Serialize, Deserialize)]
struct Left {
    time: Millis,
    key: Option<Vec<u8>>,
    found: Option<Value>,
    shown: Shown,
    held: Held,
}

impl Plain for Left {
    fn heap_bytes(&self) -> usize {
        self.held.heap_bytes() + self.found.as_ref().map_or(0, Value::memory_bytes)
    }
}

#[derive(Clone)]
pub struct InFile {
    spec: Arc<Spec>,
    table: Arc<FileTable>,
    /// Rows from here on may have been looked up in another version of the file.
    stale_from: Option<Blob>,
    refill: Refill,
    key: Vec<u8>,
    stored_key: Vec<u8>,
    headers: HeadersBuf,
}

impl InFile {
    pub fn new(spec: Spec, table: Arc<FileTable>) -> Self {
        let (stale_from, refill, key, stored_key, headers) = Default::default();
        Self { spec: Arc::new(spec), table, stale_from, refill, key, stored_key, headers }
    }

    fn row_of(&self, left: &Left) -> Option<Cow<'_, Value>> {
        self.table.latest(left.key.as_deref()?)
    }

    /// Looks `left` up, emits the result under `key`, and stores it.
    fn show(&mut self, key: &[u8], left: Left, watermark: Millis, cx: &mut Context<'_>) -> Result<(), Fault> {
        let found = self.row_of(&left).map(Cow::into_owned);
        let change = Record { key: Some(key), ..left.held.record(left.time, watermark, &mut self.headers) };
        let shown = left.shown;
        let shown = self
            .spec
            .join(&change.value, found.as_ref(), cx, |value, cx| shown.update(&Record { value, ..change }, cx))?;
        let cell = Cell::at(LEFT, &[key], &mut self.stored_key, cx.state_mut())?;
        cell.put(Left { found, shown, ..left }, cx.state_mut());
        Ok(())
    }

    fn send_again(&mut self, stored: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
        let Some(left) = Cell::<Left>::find(stored, cx.state_mut())?.take(cx.state_mut()) else { return Ok(()) };
        let watermark = left.time;
        self.show(&stored[1..], left, watermark, cx)
    }

    fn refresh(&mut self, from: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
        let limit = cx.turns_left().min(SCAN_KEYS);
        let keys = cx.state_mut().keys(from, &[LEFT + 1], limit)?;
        // An edit has no event time, so it counts as a change at the time that the step has reached.
        let now = Some(cx.watermark().time).filter(|time| *time != Watermark::END.time).unwrap_or(Millis::MIN);
        for key in &keys {
            cx.take_turn();
            let cell = Cell::<Left>::find(key, cx.state_mut())?;
            if cell.get(cx.state()).is_some_and(|left| self.row_of(left).as_deref() != left.found.as_ref())
                && let Some(left) = cell.take(cx.state_mut())
            {
                let time = left.time.max(now);
                self.show(&key[1..], Left { time, ..left }, time, cx)?;
            }
        }
        self.stale_from = rest_from(&keys, limit).map(Blob::from);
        if self.stale_from.is_none() {
            Cell::find(&[DIGEST], cx.state_mut())?.put(self.table.digest, cx.state_mut());
        }
        Ok(())
    }
}

impl Browse for InFile {
    fn tags(&self) -> &[u8] {
        &[LEFT]
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, Fault> {
        Ok(Cell::<Left>::find(stored, state)?.get(state).map(|left| left.held.kept.value().clone().into()))
    }
}

impl Operator for InFile {
    fn prepare(&mut self, after: Needs) -> Needs {
        self.spec.needs(after)
    }

    fn open(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        self.refill = Refill::open(LEFT, cx)?;
        let digest = Cell::<u64>::find(&[DIGEST], cx.state_mut())?;
        if digest.get(cx.state()) != Some(&self.table.digest) {
            // Were the file changed back half-way, the rows so far would otherwise be left as they are.
            digest.take(cx.state_mut());
            self.stale_from = Some([LEFT][..].into());
        }
        Ok(())
    }

    fn browse(&self) -> Option<&dyn Browse> {
        Some(self)
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let own_key = check_key(record.key)?;
        let cell = Cell::<Left>::at(LEFT, &[own_key], &mut self.stored_key, cx.state_mut())?;
        if record.value.is_null() {
            return cell.take(cx.state_mut()).map_or(Ok(()), |old| old.shown.update(record, cx).map(drop));
        }
        let (key, held) = (self.spec.key_of(record, &mut self.key, cx)?.0.map(Vec::from), Held::of_row(record, cx)?);
        let shown = cell.take(cx.state_mut()).map(|old| old.shown).unwrap_or_default();
        self.show(own_key, Left { time: record.time, key, found: None, shown, held }, record.watermark, cx)
    }

    fn retire(&mut self, _: Port, row: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let (Ok(key), state) = (check_key(row.key), cx.state_mut()) else { return Ok(()) };
        Cell::<Left>::at(LEFT, &[key], &mut self.stored_key, state)?.take(state);
        cx.retire(row)
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Advance, Fault> {
        while let Some(from) = self.stale_from.clone().filter(|_| cx.turns_left() > 0) {
            self.refresh(&from, cx)?;
        }
        let mut refill = std::mem::take(&mut self.refill);
        let done = self.stale_from.is_none() && refill.run(cx, |stored, cx| self.send_again(stored, cx))?;
        let passed = if refill.is_due() { Millis::MIN } else { cx.watermark().time };
        self.refill = refill;
        Ok(Advance { passed, done })
    }
}
