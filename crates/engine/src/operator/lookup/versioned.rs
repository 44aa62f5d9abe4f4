//! `lookup` with `at: {event_time}`, a temporal join: an event waits for the table's watermark, and then sees the row
//! as it was at the event's time.
//!
//! As with lateness, the watermark of the event's own partition decides whether the event is older than the table's
//! history. Old versions are freed only once the events' watermark has passed them too. If the table's watermark alone
//! decided, a replay that reads the table first would miss rows that a live run had found.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::held::StoredRecord;
use super::slot::TypedSlot;
use super::versions::{Version, Versions};
use super::waiting::{WaitingEvent, WaitingEvents};
use super::{LookupKey, LookupSpec, TABLE};
use crate::operator::handover::{MovableState, damaged, encode};
use crate::operator::queryable::QueryableState;
use crate::operator::scan::SCAN_KEYS;
use crate::operator::table::{deleted_at, storable};
use crate::operator::{Advance, Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::state::State;
use anabranch_types::batch::HeadersBuf;
use anabranch_types::{Millis, OrderKey, Watermark};

/// The tags of the stored keys. The first two are for `versions`, and the others for `waiting`.
pub(super) const NEWEST: u8 = 0;
pub(super) const OLDER: u8 = 1;
pub(super) const WAITING: u8 = 2;
pub(super) const ARRIVALS: u8 = 3;
/// The last waiting event of each key.
pub(super) const LAST_OF_KEY: u8 = 4;
pub(super) const DELAYED: u8 = 5;

#[derive(Clone)]
pub struct Versioned {
    spec: Arc<LookupSpec>,
    history: Millis,
    versions: Versions,
    waiting: WaitingEvents,
    key: Vec<u8>,
    headers: HeadersBuf,
}

impl Versioned {
    pub fn new(spec: LookupSpec, history: Millis) -> Self {
        let (versions, waiting, key, headers) = Default::default();
        Self { spec: Arc::new(spec), history, versions, waiting, key, headers }
    }

    /// Emits the events that need wait no longer. Returns false if the quota ran out.
    fn release(&mut self, cx: &mut OperatorContext<'_>) -> Result<bool, OperatorError> {
        let table = cx.side_watermark();
        while self.waiting.due_at().is_some_and(|time| has_passed(table, time)) {
            let limit = cx.quota_left().min(SCAN_KEYS);
            if limit == 0 {
                return Ok(false);
            }
            for event in self.waiting.take(limit, |time| has_passed(table, time), cx.state_mut())? {
                cx.spend_quota();
                let row = event.key.map_or(Ok(None), |key| self.versions.get(&key, event.time, cx.state_mut()))?;
                let record = event.held.record(event.time, event.watermark, &mut self.headers);
                let record = Record { key: event.own_key.as_deref(), order: Some(&event.order), ..record };
                self.spec.emit_event(&record, row.as_ref(), cx)?;
            }
        }
        Ok(true)
    }
}

/// Whether the table has all its versions up to `time`, as far as can be known.
fn has_passed(table: Watermark, time: Millis) -> bool {
    table.holds_to().is_none_or(|held| held > time)
}

impl Operator for Versioned {
    fn prepare(&mut self, after: Needs) -> Needs {
        Needs { time: true, placement: true, ..self.spec.needs(after) }
    }

    fn open(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        Ok(self.waiting.open(cx.state_mut())?)
    }

    fn movable(&mut self) -> Option<&mut dyn MovableState> {
        Some(self)
    }

    fn queryable(&self) -> Option<&dyn QueryableState> {
        Some(&self.versions)
    }

    fn push(&mut self, port: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        if port == TABLE {
            let ((key, value), state) = (storable(record, cx)?, cx.state_mut());
            return Ok(match deleted_at(record) {
                // Events before the table's watermark may have seen the row already, so the delete is dated no earlier.
                Some(time) => self.versions.end(key, time.max(record.watermark), state),
                None => self.versions.put(key, record.time, value, state),
            }?);
        }
        let (key, event) = self.spec.key_of(record, &mut self.key, cx)?;
        let key = key.filter(|_| event.time >= event.watermark.saturating_sub(self.history));
        // An event beyond `max_ahead` is later than its own watermark. No table could catch up with its time, and all
        // later events of its key would wait behind it.
        let due_at = event.time.min(event.watermark);
        let is_ready = key.is_none() || has_passed(cx.side_watermark(), due_at);
        // An event that is ready still waits behind earlier events of its key, to keep their order. One that will be
        // dropped need not.
        let is_dropped = key.is_none() && !self.spec.keeps_misses;
        if is_dropped || is_ready && !self.waiting.has(event.key, cx.state_mut())? {
            let row = key.map_or(Ok(None), |key| self.versions.get(key, event.time, cx.state_mut()))?;
            return self.spec.emit_event(&event, row.as_ref(), cx);
        }
        let (own_key, key, held) = (event.key.map(Vec::from), key.map(Vec::from), StoredRecord::of(&event, cx)?);
        let due_at = if key.is_some() { due_at } else { Millis::MIN };
        Ok(self.waiting.add(
            WaitingEvent {
                own_key,
                key,
                time: event.time,
                watermark: event.watermark,
                held,
                order: cx.order_of(&event),
            },
            due_at,
            cx.state_mut(),
        )?)
    }

    fn retire(&mut self, _: Port, _: &Record<'_>, _: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        Ok(())
    }

    fn advance(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        let is_released = self.release(cx)?;
        let earliest = self.waiting.earliest().unwrap_or(Millis::MAX);
        // Merging the watermarks leaves out an idle one, so an idle stream does not keep the table's history for ever.
        let horizon =
            cx.watermark().merge(cx.side_watermark()).limited().time.saturating_sub(self.history).min(earliest);
        let is_freed = self.versions.free(horizon, cx)?;
        Ok(Advance { output_watermark: cx.watermark().time.min(earliest), done: is_released && is_freed })
    }

    fn open_work(&mut self, cx: &mut OperatorContext<'_>) -> Result<Option<(Millis, Option<Millis>)>, OperatorError> {
        // An idle table keeps no event waiting, but may wake before the events after the watermark come.
        Ok(Some((cx.side_watermark().holds_to().unwrap_or(cx.watermark().time), self.waiting.due_at())))
    }

    fn earliest_result(&mut self, _: &mut OperatorContext<'_>) -> Result<Option<Millis>, OperatorError> {
        Ok(self.waiting.earliest())
    }

    fn held(&self) -> Option<OrderKey> {
        self.waiting.earliest().map(OrderKey::first_at)
    }
}

/// What a handover moves to another key. Variants are encoded by position, so their order must not change.
#[derive(Serialize, Deserialize)]
enum MovedPart {
    Version(Version),
    WaitingEvent(Box<WaitingEvent>),
}

impl MovableState for Versioned {
    fn tags(&self) -> [u8; 2] {
        [NEWEST, WAITING]
    }

    fn follows_rows(&self, port: Port) -> bool {
        port == TABLE
    }

    fn key_of(&mut self, stored: &[u8], state: &mut State) -> Result<Vec<u8>, OperatorError> {
        if stored[0] != WAITING {
            return Ok(Versions::key_of(stored).to_vec());
        }
        Ok(TypedSlot::<WaitingEvent>::find(stored, state)?
            .get(state)
            .and_then(|event| event.key.clone())
            .unwrap_or_default())
    }

    fn extract(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<Vec<Vec<u8>>, OperatorError> {
        let part = match stored[0] {
            WAITING => self.waiting.extract(stored, cx.state_mut())?.map(|event| MovedPart::WaitingEvent(event.into())),
            _ => Versions::extract(stored, cx.state_mut())?.map(MovedPart::Version),
        };
        Ok(part.iter().map(encode).collect())
    }

    fn merge_part(&mut self, key: &[u8], part: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let event = match postcard::from_bytes(part).map_err(|_| damaged(cx))? {
            MovedPart::Version(version) => return Ok(self.versions.merge_part(key, version, cx.state_mut())?),
            MovedPart::WaitingEvent(event) => *event,
        };
        let own_key = if matches!(self.spec.key, LookupKey::Own) { Some(key.to_vec()) } else { event.own_key };
        let due_at = event.time.min(event.watermark);
        Ok(self.waiting.add(WaitingEvent { own_key, key: Some(key.to_vec()), ..event }, due_at, cx.state_mut())?)
    }
}
