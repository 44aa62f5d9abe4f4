//! `lookup` with `at: {event_time}`: an event waits for the table's watermark, and sees the row as it was at its time.
//!
//! An event is too old by the watermark of its own partition, as with lateness, and versions are freed by the events'
//! watermark. By the table's watermark, a replay that reads the table first would miss what running live had found.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cell::Cell;
use super::held::Held;
use super::versions::{Version, Versions};
use super::waiting::{Event, Waiting};
use super::{Key, Spec, TABLE};
use crate::operator::browse::Browse;
use crate::operator::handover::{Movable, damaged, encode};
use crate::operator::scan::SCAN_KEYS;
use crate::operator::table::{deleted_at, storable};
use crate::operator::{Advance, Context, Fault, Needs, Operator, Port, Record};
use crate::state::State;
use anabranch_types::batch::HeadersBuf;
use anabranch_types::{Millis, OrderKey, Watermark};

/// The first byte of a key in the state.
pub(super) const NEWEST: u8 = 0;
pub(super) const OLDER: u8 = 1;
pub(super) const WAITING: u8 = 2;
pub(super) const ARRIVALS: u8 = 3;
/// The last waiting event of each key.
pub(super) const LINES: u8 = 4;
pub(super) const DELAYED: u8 = 5;

#[derive(Clone)]
pub struct Versioned {
    spec: Arc<Spec>,
    history: Millis,
    versions: Versions,
    waiting: Waiting,
    key: Vec<u8>,
    headers: HeadersBuf,
}

impl Versioned {
    pub fn new(spec: Spec, history: Millis) -> Self {
        let (versions, waiting, key, headers) = Default::default();
        Self { spec: Arc::new(spec), history, versions, waiting, key, headers }
    }

    /// Emits the events that need wait no longer. Returns false if the turns ran out.
    fn release(&mut self, cx: &mut Context<'_>) -> Result<bool, Fault> {
        let table = cx.side_watermark();
        while self.waiting.due_at().is_some_and(|time| has_passed(table, time)) {
            let limit = cx.turns_left().min(SCAN_KEYS);
            if limit == 0 {
                return Ok(false);
            }
            for event in self.waiting.take(limit, |time| has_passed(table, time), cx.state_mut())? {
                cx.take_turn();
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

    fn open(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        Ok(self.waiting.open(cx.state_mut())?)
    }

    fn movable(&mut self) -> Option<&mut dyn Movable> {
        Some(self)
    }

    fn browse(&self) -> Option<&dyn Browse> {
        Some(&self.versions)
    }

    fn push(&mut self, port: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        if port == TABLE {
            let ((key, value), state) = (storable(record, cx)?, cx.state_mut());
            return Ok(match deleted_at(record) {
                // Events before the table's watermark may have seen the row already.
                Some(time) => self.versions.end(key, time.max(record.watermark), state),
                None => self.versions.put(key, record.time, value, state),
            }?);
        }
        let (key, event) = self.spec.key_of(record, &mut self.key, cx)?;
        let key = key.filter(|_| event.time >= event.watermark.saturating_sub(self.history));
        // An event beyond `max_ahead` is past its watermark. No table could catch up with it, and its key would stand still.
        let due_at = event.time.min(event.watermark);
        let is_ready = key.is_none() || has_passed(cx.side_watermark(), due_at);
        let is_dropped = key.is_none() && !self.spec.keeps_misses;
        if is_dropped || is_ready && !self.waiting.has(event.key, cx.state_mut())? {
            let row = key.map_or(Ok(None), |key| self.versions.get(key, event.time, cx.state_mut()))?;
            return self.spec.emit_event(&event, row.as_ref(), cx);
        }
        let (own_key, key, held) = (event.key.map(Vec::from), key.map(Vec::from), Held::of(&event, cx)?);
        let due_at = if key.is_some() { due_at } else { Millis::MIN };
        Ok(self.waiting.add(
            Event { own_key, key, time: event.time, watermark: event.watermark, held, order: cx.order_of(&event) },
            due_at,
            cx.state_mut(),
        )?)
    }

    fn retire(&mut self, _: Port, _: &Record<'_>, _: &mut Context<'_>) -> Result<(), Fault> {
        Ok(())
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Advance, Fault> {
        let is_released = self.release(cx)?;
        let earliest = self.waiting.earliest().unwrap_or(Millis::MAX);
        // Events that are idle do not hold the table's history for ever.
        let horizon =
            cx.watermark().merge(cx.side_watermark()).limited().time.saturating_sub(self.history).min(earliest);
        let is_freed = self.versions.free(horizon, cx)?;
        Ok(Advance { passed: cx.watermark().time.min(earliest), done: is_released && is_freed })
    }

    fn earliest_result(&mut self, _: &mut Context<'_>) -> Result<Option<Millis>, Fault> {
        Ok(self.waiting.earliest())
    }

    fn held(&self) -> Option<OrderKey> {
        self.waiting.earliest().map(OrderKey::first_at)
    }
}

/// What moves to another key. The order of the variants is stored.
#[derive(Serialize, Deserialize)]
enum Part {
    Version(Version),
    Event(Box<Event>),
}

impl Movable for Versioned {
    fn tags(&self) -> [u8; 2] {
        [NEWEST, WAITING]
    }

    fn follows_rows(&self, port: Port) -> bool {
        port == TABLE
    }

    fn key_of(&mut self, stored: &[u8], state: &mut State) -> Result<Vec<u8>, Fault> {
        if stored[0] != WAITING {
            return Ok(Versions::key_of(stored).to_vec());
        }
        Ok(Cell::<Event>::find(stored, state)?.get(state).and_then(|event| event.key.clone()).unwrap_or_default())
    }

    fn take_out(&mut self, stored: &[u8], cx: &mut Context<'_>) -> Result<Vec<Vec<u8>>, Fault> {
        let part = match stored[0] {
            WAITING => self.waiting.take_out(stored, cx.state_mut())?.map(|event| Part::Event(event.into())),
            _ => Versions::take_out(stored, cx.state_mut())?.map(Part::Version),
        };
        Ok(part.iter().map(encode).collect())
    }

    fn take_in(&mut self, key: &[u8], part: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
        let event = match postcard::from_bytes(part).map_err(|_| damaged(cx))? {
            Part::Version(version) => return Ok(self.versions.take_in(key, version, cx.state_mut())?),
            Part::Event(event) => *event,
        };
        let own_key = if matches!(self.spec.key, Key::Own) { Some(key.to_vec()) } else { event.own_key };
        let due_at = event.time.min(event.watermark);
        Ok(self.waiting.add(Event { own_key, key: Some(key.to_vec()), ..event }, due_at, cx.state_mut())?)
    }
}
