//! Tables: what reads their changes, and the step that holds their rows.
//!
//! [`Table`] owns each row, so it alone knows whether the row existed and which filters hide it. It keeps whole
//! values, and lookups read them where they are: one more lookup needs no copy and starts with every row.

mod debezium;
mod expiry;
mod file;
mod global;
mod reader;
mod row;

pub use file::FileTable;
pub use global::{GlobalSpec, GlobalTable, Globals};
pub use reader::{RowReader, TableSource, deleted_at};
pub use row::{check_key, find_value, storable};

use super::browse::{Browse, StateRow};
use super::refill::Refill;
use super::{Advance, Context, Fault, Needs, Operator, Port, Record, Row, RowMemo};
use crate::format::Projection;
use crate::model::Millis;
use crate::record::Body;
use crate::state::State;
use expiry::Expiry;
use row::StoredRow;

/// The first byte of a key in the state.
pub(super) const ROWS: u8 = 0;
/// It is there once every row has a timer, which those from before an edit that added `ttl` lack.
const ALL_TIMED: u8 = 1;

/// Takes keyed records, each key in one task, and gives them on as the changes of rows.
#[derive(Clone)]
pub struct Table {
    expiry: Option<Expiry>,
    refill: Refill,
    key: Vec<u8>,
}

impl Table {
    pub fn new(ttl: Option<Millis>) -> Self {
        Self { expiry: ttl.map(Expiry::new), refill: Refill::default(), key: Vec::new() }
    }
}

impl Browse for Table {
    fn tags(&self) -> &[u8] {
        &[ROWS]
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, Fault> {
        let slot = row::find_stored(stored, state)?;
        Ok(state.get::<StoredRow>(slot).map(|row| row.value.clone().into()))
    }
}

impl Operator for Table {
    fn prepare(&mut self, after: Needs) -> Needs {
        Needs { fields: Projection::whole(), time: after.time || self.expiry.is_some(), ..after }
    }

    fn open(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        match &mut self.expiry {
            Some(expiry) => expiry.open(cx.state_mut())?,
            None => Expiry::absent(cx.state_mut())?,
        }
        self.refill = Refill::open(ROWS, cx)?;
        Ok(())
    }

    fn browse(&self) -> Option<&dyn Browse> {
        Some(self)
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let (key, value) = storable(record, cx)?;
        let slot = row::find(key, &mut self.key, cx.state_mut())?;
        let old = cx.state_mut().take::<StoredRow>(slot);
        let (existed, mut timer) = (old.is_some(), old.as_ref().and_then(|old| old.timer));
        if let Some(expiry) = &mut self.expiry {
            let time = (!value.is_null()).then_some(record.time);
            timer = expiry.follow(&self.key, timer, time, cx.state_mut())?;
        }
        // A step further on may look this very row up.
        if !value.is_null() {
            cx.state_mut().put(slot, StoredRow { value, time: record.time, timer, hidden_in: Vec::new() });
        }
        let memo = RowMemo::new(old.map_or_else(Vec::new, |old| old.hidden_in));
        cx.emit(&Record { row: Some(Row { existed, memo: &memo }), ..*record })?;
        if let Some(row) = cx.state_mut().get_mut::<StoredRow>(slot) {
            row.hidden_in = memo.finish();
        }
        Ok(())
    }

    fn retire(&mut self, _: Port, _: &Record<'_>, _: &mut Context<'_>) -> Result<(), Fault> {
        Ok(())
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Advance, Fault> {
        if !self.refill.run(cx, send_again)? {
            return Ok(Advance { passed: Millis::MIN, done: false });
        }
        match &mut self.expiry {
            Some(expiry) => expiry.advance(cx),
            None => Ok(Advance { passed: cx.clock().time, done: true }),
        }
    }
}

fn send_again(key: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
    let slot = row::find_stored(key, cx.state_mut())?;
    let Some(stored) = cx.state().get::<StoredRow>(slot) else { return Ok(()) };
    let (value, time, before) = (stored.value.clone(), stored.time, stored.hidden_in.clone());
    let memo = RowMemo::new(before.clone());
    let row = Some(Row { existed: true, memo: &memo });
    cx.emit(&Record { key: Some(&key[1..]), value: Body::Owned(&value), time, clock: time, row, ..Record::default() })?;
    let after = memo.finish();
    if after != before
        && let Some(stored) = cx.state_mut().get_mut::<StoredRow>(slot)
    {
        stored.hidden_in = after;
    }
    Ok(())
}
