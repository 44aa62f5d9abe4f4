//! Tables: [`TableSource`] turns a topic's records into changes, and [`Table`] stores the rows.
//!
//! `Table` owns each row, so it alone knows whether the row existed and which filters hide it. It stores whole values,
//! and lookups read them in place. So a lookup that an edit adds needs no copy, and sees every row from the start.

mod change;
mod connect;
mod debezium;
mod expiry;
mod file;
mod global;
mod key_check;
mod moved;
mod placement;
mod reader;
mod row;
mod spread;
mod unchanged;

pub use debezium::unwrapped_key;
pub use file::{FileTable, FileTableBuilder};
pub use global::{GlobalSpec, GlobalTable, GlobalTables};
pub use key_check::{KeyCheck, KeyOrigin};
pub use placement::{PlacedTopic, PlacementCheck};
pub use reader::{RowReader, TableSource, deleted_at};
pub use row::{check_key, find_value, storable};
pub use spread::{NotifyOldKeyOwners, is_broadcast};

use serde::{Deserialize, Serialize};

use super::backfill::Backfill;
use super::handover::{MovableState, damaged, encode};
use super::queryable::{QueryableState, StateRow};
use super::stored::{check_size, fit_to_changelog};
use super::{
    Advance, FilterMemo, Needs, Operator, OperatorContext, OperatorError, Port, Record, Rescannable, RowChange,
};
use crate::format::{Projection, RetainedValue};
use crate::record::{Body, Value};
use crate::state::State;
use anabranch_types::Millis;
use change::{ChangeDetail, resolve};
use expiry::RowExpiry;
use row::StoredRow;

/// The tag of a row. The row's key follows. [`change`] uses the tags 2 and 3, and [`moved`] uses 4.
pub(super) const ROWS: u8 = 0;
/// This key exists once every row has a timer. Rows from before an edit that added `ttl` have none at first.
const ALL_TIMED: u8 = 1;

/// Stores keyed records as rows, and passes them on as changes. All records of a key must reach the same task.
#[derive(Clone)]
pub struct Table {
    expiry: Option<RowExpiry>,
    backfill: Backfill,
    key: Vec<u8>,
}

impl Table {
    /// `has_owners` says that its changes may name their primary keys.
    pub fn new(ttl: Option<Millis>, has_owners: bool) -> Self {
        Self { expiry: ttl.map(|ttl| RowExpiry::new(ttl, has_owners)), backfill: Backfill::default(), key: Vec::new() }
    }

    /// Applies a change that depends on the rows that are there.
    fn apply(
        &mut self,
        key: &[u8],
        value: Value,
        record: &Record<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let detail =
            ChangeDetail::decode(record.attachment).ok_or_else(|| cx.stop("the repartition record is damaged"))?;
        let (effect, mut attachment) = (resolve(key, value, &detail, cx.state_mut())?, Vec::new());
        ChangeDetail { deleted_at: detail.deleted_at, ..ChangeDetail::default() }.encode(&mut attachment);
        let plain = Record { value: Body::Null, attachment: &attachment, ..*record };
        // The values that replace placeholders make it larger.
        effect.value.as_ref().map_or(Ok(()), |value| check_size(key.len(), value, cx))?;
        if let Some((deleted, row)) = &effect.deleted {
            self.replace(deleted, RetainedValue::default(), &Record { key: Some(deleted), ..plain }, cx)?;
            let primary_key = detail.owner.map(|owner| owner.primary_key).unwrap_or_default();
            let lacks_columns = effect.value.as_ref().is_some_and(unchanged::has_placeholder);
            if let Some(new_key) = detail.needed_by.or(lacks_columns.then_some(key)) {
                moved::note(primary_key, deleted, row, new_key, cx.state_mut())?;
            }
            if let Some(new_key) = detail.needed_by {
                send_columns(primary_key, new_key, row.clone(), cx)?;
            }
        }
        match &effect.value {
            None => Ok(()),
            Some(Value::Null) => self.replace(key, RetainedValue::default(), &plain, cx),
            Some(value) => self.replace(key, value.clone().into(), &Record { value: Body::Owned(value), ..plain }, cx),
        }
    }

    /// Stores what is `kept` of `record` as the row `key`, and passes the change on.
    #[inline]
    fn replace(
        &mut self,
        key: &[u8],
        kept: RetainedValue,
        record: &Record<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let slot = row::find(key, &mut self.key, cx.state_mut())?;
        let old = cx.state_mut().take::<StoredRow>(slot);
        let (existed, mut timer) = (old.is_some(), old.as_ref().and_then(|old| old.timer));
        if let Some(expiry) = &mut self.expiry {
            let time = (!kept.value().is_null()).then_some(record.time);
            timer = expiry.follow(&self.key, timer, time, cx.state_mut())?;
        }
        // Store before emitting, because a downstream step may look this very row up. Which filters hide the row is
        // only known afterwards.
        if !kept.value().is_null() {
            cx.state_mut().put(slot, StoredRow { kept, time: record.time, timer, hidden_in: Vec::new() });
        }
        let memo = FilterMemo::new(old.map_or_else(Vec::new, |old| old.hidden_in));
        cx.emit(&Record { row: Some(RowChange { existed, memo: &memo }), ..*record })?;
        if let Some(row) = cx.state_mut().get_mut::<StoredRow>(slot) {
            row.hidden_in = memo.finish();
        }
        Ok(())
    }
}

impl QueryableState for Table {
    fn tags(&self) -> &[u8] {
        &[ROWS]
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, OperatorError> {
        let slot = row::find_stored(stored, state)?;
        Ok(state.get::<StoredRow>(slot).map(|row| row.kept.value().clone().into()))
    }
}

impl Rescannable for Table {
    fn row_tag(&self) -> u8 {
        ROWS
    }

    fn resend(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        send_again(stored, cx)
    }
}

impl Operator for Table {
    fn prepare(&mut self, after: Needs) -> Needs {
        Needs { fields: Projection::whole(), time: after.time || self.expiry.is_some(), ..after }
    }

    fn open(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        match &mut self.expiry {
            Some(expiry) => expiry.open(cx.state_mut())?,
            None => RowExpiry::absent(cx.state_mut())?,
        }
        self.backfill = Backfill::open(ROWS, cx)?;
        Ok(())
    }

    fn movable(&mut self) -> Option<&mut dyn MovableState> {
        Some(self)
    }

    fn rescannable(&mut self) -> Option<&mut dyn Rescannable> {
        Some(self)
    }

    fn queryable(&self) -> Option<&dyn QueryableState> {
        Some(self)
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let key = check_key(record.key)?;
        let kept = fit_to_changelog(key, RetainedValue::of_row(&record.value, record.wire_key)?, cx)?;
        if record.attachment.len() > ChangeDetail::PLAIN_BYTES {
            return self.apply(key, kept.value().clone(), record, cx);
        }
        self.replace(key, kept, record, cx)
    }

    fn retire(&mut self, _: Port, _: &Record<'_>, _: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        Ok(())
    }

    fn advance(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        if !self.backfill.run(cx, send_again)? {
            return Ok(Advance { output_watermark: Millis::MIN, done: false });
        }
        match &mut self.expiry {
            Some(expiry) => expiry.advance(cx),
            None => Ok(Advance { output_watermark: cx.watermark().time, done: true }),
        }
    }
}

/// What one task of a table sends to another. Variants are encoded by position, so their order must not change.
#[derive(Serialize, Deserialize)]
enum MovedPart {
    /// Of two rows with one key, the later counts.
    Row(Millis, Value),
    /// A row as it was before an update changed its key, for the placeholders of that update.
    Columns { row: Value, primary_key: Vec<u8> },
}

fn send_columns(
    primary_key: &[u8],
    new_key: &[u8],
    row: Value,
    cx: &mut OperatorContext<'_>,
) -> Result<(), OperatorError> {
    let Some(handover) = cx.info.wiring.handover.as_ref() else { return Ok(()) };
    handover.send_part(new_key, encode(&MovedPart::Columns { row, primary_key: primary_key.to_vec() }), cx)
}

impl MovableState for Table {
    fn tags(&self) -> [u8; 2] {
        [ROWS; 2]
    }

    fn extract(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<Vec<Vec<u8>>, OperatorError> {
        let slot = row::find_stored(stored, cx.state_mut())?;
        let Some(row) = cx.state().get::<StoredRow>(slot) else { return Ok(Vec::new()) };
        let (part, time, key) = (encode(&MovedPart::Row(row.time, row.kept.value().clone())), row.time, &stored[1..]);
        self.replace(
            key,
            RetainedValue::default(),
            &Record { key: Some(key), time, watermark: time, ..Record::default() },
            cx,
        )?;
        Ok(vec![part])
    }

    fn merge_part(&mut self, key: &[u8], part: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let part = postcard::from_bytes(part).map_err(|_| damaged(cx))?;
        if let MovedPart::Columns { row, primary_key } = &part {
            if let Some((new_key, columns)) = moved::follow(primary_key, key, row, cx.state_mut())? {
                send_columns(primary_key, &new_key, columns, cx)?;
            }
            if change::has_other_owner(key, primary_key, cx.state_mut())? {
                return Ok(());
            }
        }
        let slot = row::find(key, &mut self.key, cx.state_mut())?;
        let (time, value) = match (part, cx.state().get::<StoredRow>(slot)) {
            (MovedPart::Row(time, value), own) if own.is_none_or(|own| own.time <= time) => (time, value),
            (MovedPart::Columns { row, .. }, Some(own)) if unchanged::has_placeholder(own.kept.value()) => {
                (own.time, unchanged::fill(own.kept.value().clone(), &row))
            }
            _ => return Ok(()),
        };
        check_size(key.len(), &value, cx)?;
        let change = Record { key: Some(key), value: Body::Owned(&value), time, watermark: time, ..Record::default() };
        self.replace(key, value.clone().into(), &change, cx)
    }
}

/// Emits the row under the stored `key` once more, for a backfill or a rebuild.
fn send_again(key: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
    let slot = row::find_stored(key, cx.state_mut())?;
    let Some(stored) = cx.state().get::<StoredRow>(slot) else { return Ok(()) };
    let (kept, time, before) = (stored.kept.clone(), stored.time, stored.hidden_in.clone());
    let (wire_key, value) = (kept.wire_key(), kept.body());
    let record = Record { key: Some(&key[1..]), wire_key, value, time, watermark: time, ..Record::default() };
    if let Some(hidden_in) = cx.emit_stored_row(&record, &before)?
        && let Some(stored) = cx.state_mut().get_mut::<StoredRow>(slot)
    {
        stored.hidden_in = hidden_in;
    }
    Ok(())
}
