//! `join`: pairs the events of two streams that have the same key and are close in time.
//!
//! Each event is paired with the events that the other side has buffered, and is then buffered itself. So each pair is
//! made once, by whichever of its events comes second.
//!
//! The **horizon** is the watermark less the grace: an event before it is late. A buffered event is released when all
//! its possible matches are before the horizon. So an event is only emitted as unmatched when nothing can match it any
//! more.
//!
//! An inner join emits no unmatched events, and so also accepts **stragglers**: events that are behind the horizon. It
//! buffers each event for the whole window and the grace, as Kafka Streams does. A straggler is paired with the events
//! that would still be buffered at its own partition's watermark, so no pair depends on which side is read first.

mod event;
mod handover;
mod index;
mod owed;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::expiry_scan::ExpiryScan;
use super::handover::MovableState;
use super::keyed::{storable_key, with_original_key};
use super::queryable::QueryableState;
use super::stored::{PostcardValue, StoredTime};
use super::{Advance, Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::format::{Projection, RetainedValueReader};
use crate::record::Body;
use crate::state::{State, StateError, Stored};
use anabranch_types::batch::HeadersBuf;
use anabranch_types::{Millis, OrderKey, Watermark};
use event::{BufferedEvent, EventId};
use index::JoinIndex;
use owed::OwedPairs;

pub const LEFT: Port = Port(0);
pub const RIGHT: Port = Port(1);

/// The tags of the stored keys. Apart from this first one, each is for the left side, and the next number is for the
/// right. `owed` has one more.
const METADATA: u8 = 0;
const EVENTS: u8 = 2;
const LISTS: u8 = 4;
const OVERFLOW: u8 = 6;
const STRAGGLERS: u8 = 8;

/// One input of a compiled `join`.
#[derive(Clone, Copy)]
pub struct Side {
    /// How much later than one of its events a match may be.
    pub reach: Millis,
    pub emits_unmatched: bool,
    /// Whether the join's key is the event's own key.
    pub has_own_key: bool,
}

/// What is stored for the whole partition.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct JoinMetadata {
    /// The time before which events are late. It never goes back, so an edit to a longer `grace` admits no event whose
    /// matches are gone.
    horizon: Millis,
    /// How many events have been held, which numbers the next.
    events: u64,
    /// By side: the held events that have no match yet.
    unmatched: [u64; 2],
}

impl PostcardValue for JoinMetadata {}

impl JoinMetadata {
    fn save(self, state: &mut State) -> Result<(), StateError> {
        let slot = state.find(&[METADATA], Self::decode)?;
        match state.get_mut::<Self>(slot) {
            Some(stored) => *stored = self,
            None => state.put(slot, self),
        }
        Ok(())
    }
}

/// The operator of a `join`. Its arrays are indexed by side: left, then right.
#[derive(Clone)]
pub struct Join {
    sides: [Side; 2],
    grace: Millis,
    field: SmolStr,
    metadata: JoinMetadata,
    expiry_scans: [ExpiryScan; 2],
    /// By side: every held event before this one has a match.
    unmatched_from: [EventId; 2],
    index: JoinIndex,
    owed: OwedPairs,
    matches: Vec<EventId>,
    reader: RetainedValueReader,
    headers: HeadersBuf,
    buffer: Vec<u8>,
}

impl Join {
    pub fn new(sides: [Side; 2], grace: Millis, field: SmolStr) -> Self {
        let (index, owed, matches, headers, buffer) = Default::default();
        let metadata = JoinMetadata { horizon: Millis::MIN, events: 0, unmatched: [0; 2] };
        let expiry_scans = [EVENTS, EVENTS + 1].map(ExpiryScan::new);
        let unmatched_from = [EventId { time: Millis::MIN, number: 0 }; 2];
        let reader = RetainedValueReader::new(&Projection::whole());
        Self {
            sides,
            grace,
            field,
            metadata,
            expiry_scans,
            unmatched_from,
            index,
            owed,
            matches,
            reader,
            headers,
            buffer,
        }
    }

    /// Only an inner join can, because it reports no event as unmatched.
    fn takes_stragglers(&self, cx: &OperatorContext<'_>) -> bool {
        cx.shared.level.joins_stragglers() && self.sides.iter().all(|side| !side.emits_unmatched)
    }

    /// From the earliest match of an event to its latest.
    fn window(&self) -> Millis {
        self.sides[0].reach + self.sides[1].reach
    }

    fn process_event(
        &mut self,
        port: Port,
        key: Option<&[u8]>,
        event: &Record<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let (own, other) = (usize::from(port.0), Port(1 - port.0));
        // `behind` is the horizon that applies to this event, if the event is before it. Such an event is late, unless
        // it is a straggler whose matches may still be buffered.
        let behind =
            Some(self.metadata.horizon.max(event.watermark.saturating_sub(self.grace))).filter(|at| event.time < *at);
        if behind.is_some_and(|horizon| horizon > event.watermark.saturating_sub(self.grace)) {
            cx.note_timing_dependence();
        }
        let latest_match = event.time.saturating_add(self.sides[own].reach);
        if behind
            .is_some_and(|horizon| !self.takes_stragglers(cx) || latest_match < horizon.saturating_sub(self.window()))
        {
            return cx.late(event, 1);
        }

        // Find every error before changing state. The left value must be able to take the right one as a field.
        if port == LEFT {
            event.value.join(&self.field, &Body::Null)?;
        }
        let event = &Record { wire_key: event.wire_key.filter(|_| self.sides[own].has_own_key), ..*event };
        if key.is_none() {
            let result = Record { key, ..*event };
            return if self.sides[own].emits_unmatched {
                emit_unmatched(port, &self.field, &result, cx)
            } else {
                Ok(())
            };
        }
        let key = storable_key(key)?;
        let held = event.retrying_without_original(cx.shared.level, |event| {
            let held = BufferedEvent::new(key, event, &mut self.buffer)?;
            cx.check_room_for(held.size_bytes())?;
            Ok(held)
        })?;
        cx.spend_on_bytes(held.size_bytes())?;

        // Find the matches on the other side, and buffer the event for those still to come.
        let state = cx.state_mut();
        let still_held = behind.map_or(Millis::MIN, |horizon| horizon.saturating_sub(self.window()));
        let times = event.time.saturating_sub(self.sides[1 - own].reach).max(still_held)..=latest_match;
        self.metadata.unmatched[1 - own] -= self.index.pair(other, key, times, &mut self.matches, state)?;
        let id = EventId::new(event.time, self.metadata.events, behind.is_some());
        if let Some(horizon) = behind {
            let slot = id.find_horizon(port, state)?;
            state.put(slot, StoredTime(horizon));
        }
        self.index.add(port, key, id, !self.matches.is_empty(), state)?;
        let slot = id.find(port, state)?;
        state.put(slot, held);
        self.unmatched_from[own] = self.unmatched_from[own].min(id);
        self.metadata.events += 1;
        self.metadata.unmatched[own] += u64::from(self.matches.is_empty());
        self.metadata.save(state)?;

        // Emit a pair for each match.
        let own_order = cx.order_of(event);
        let (window, own_id) = (self.window(), id);
        for id in &self.matches {
            cx.spend(1)?;
            // If the match is a straggler, apply the limit that would have applied had it come second.
            let found_behind = id.horizon(other, cx.state_mut())?;
            if found_behind.is_some_and(|horizon| event.time < horizon.saturating_sub(window)) {
                continue;
            }
            let slot = id.find(other, cx.state_mut())?;
            let found =
                cx.state().get::<BufferedEvent>(slot).and_then(|found| found.load(&mut self.reader, &mut self.headers));
            found.ok_or_else(|| damaged(cx))?;
            let (found, found_key) = self.reader.get().map_err(|_| damaged(cx))?;
            let (left, right, wire_key, headers) = match port {
                LEFT => (event.value, found, event.wire_key, event.headers),
                _ => (found, event.value, found_key, self.headers.as_wire()),
            };
            let (time, value) =
                (event.time.max(id.time), Body::Joined { base: &left, name: &self.field, other: &right });
            // The pair has the same position in event-time order, whichever of its events came first.
            let order = Some(&OrderKey { watermark: own_order.watermark.max(id.time), ..own_order });
            // The steps after the join do not wait for stragglers, and so judge such a pair by its straggler's horizon.
            let watermark = behind.max(found_behind).map_or(time, |horizon| horizon.max(time));
            let pair = Record { key: Some(key), wire_key, value, time, watermark, headers, order, ..Record::default() };
            if cx.shared.following.is_some() {
                let events = if port == LEFT { [own_id, *id] } else { [*id, own_id] };
                owed::note_pair(&pair, (events.map(|id| id.time), events.map(|id| id.number)), cx)?;
            }
            cx.emit(&pair)?;
        }
        Ok(())
    }

    /// Deletes the events of one side that can match nothing more, and emits the unmatched ones if the join's kind says
    /// so. Returns false if the slice's quota ran out.
    fn release(&mut self, port: Port, cx: &mut OperatorContext<'_>) -> Result<bool, OperatorError> {
        let own = usize::from(port.0);
        let held_for = if self.takes_stragglers(cx) { self.window() } else { self.sides[own].reach };
        let Self { sides, field, metadata, expiry_scans, index, reader, headers, .. } = self;
        expiry_scans[own].run(metadata.horizon.saturating_sub(held_for), cx, |stored, cx| {
            let id = EventId::of_key(stored).ok_or_else(|| damaged(cx))?;
            if id.is_straggler() {
                let slot = id.find_horizon(port, cx.state_mut())?;
                cx.state_mut().take::<StoredTime>(slot);
            }
            let slot = id.find(port, cx.state_mut())?;
            let held = cx.state_mut().take::<BufferedEvent>(slot).ok_or_else(|| damaged(cx))?;
            let key = held.key().ok_or_else(|| damaged(cx))?;
            if index.remove(port, key, id, cx.state_mut())?.ok_or_else(|| damaged(cx))? {
                return Ok(());
            }
            metadata.unmatched[own] -= 1;
            if !sides[own].emits_unmatched {
                return Ok(());
            }
            held.load(reader, headers).ok_or_else(|| damaged(cx))?;
            let ((value, wire_key), headers) = (reader.get().map_err(|_| damaged(cx))?, headers.as_wire());
            let time = id.time;
            let event = Record { key: Some(key), wire_key, value, time, watermark: time, headers, ..Record::default() };
            cx.with_final_result(port, time, |cx| emit_unmatched(port, field, &event, cx))
        })
    }

    /// Moves `unmatched_from` on to the earliest event of one side that has no match. Returns false if the slice's
    /// quota ran out.
    fn find_unmatched(&mut self, port: Port, cx: &mut OperatorContext<'_>) -> Result<bool, OperatorError> {
        let own = usize::from(port.0);
        let from = &mut self.unmatched_from[own];
        *from = EventId { time: self.expiry_scans[own].reached(), number: 0 }.max(*from);
        while let Some(stored) = cx.state_mut().keys(&from.key(port), &[EVENTS + port.0 + 1], 1)?.pop() {
            *from = EventId::of_key(&stored).ok_or_else(|| damaged(cx))?;
            let slot = from.find(port, cx.state_mut())?;
            let key =
                cx.state().get::<BufferedEvent>(slot).and_then(BufferedEvent::key).ok_or_else(|| damaged(cx))?.to_vec();
            if !self.index.is_matched(port, &key, *from, cx.state_mut())? {
                break;
            }
            if cx.quota_left() == 0 {
                return Ok(false);
            }
            cx.spend_quota();
            from.number += 1;
        }
        Ok(true)
    }

    /// The sides that hold events which may yet be emitted as unmatched.
    fn waiting_sides(&self) -> impl Iterator<Item = usize> {
        (0..2).filter(|side| self.sides[*side].emits_unmatched && self.metadata.unmatched[*side] > 0)
    }
}

impl Operator for Join {
    fn prepare(&mut self, after: Needs) -> Needs {
        // The right event is one field of the result, so a step that reads that field takes all of the event.
        let reads_right = after.fields.fields().any(|name| *name == self.field);
        let fields = if reads_right { Projection::whole() } else { after.fields };
        self.reader = RetainedValueReader::new(&fields);
        Needs { fields, time: true, placement: true }
    }

    fn open(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let slot = cx.state_mut().find(&[METADATA], JoinMetadata::decode)?;
        self.metadata = cx.state().get(slot).copied().unwrap_or(self.metadata);
        Ok(())
    }

    fn movable(&mut self) -> Option<&mut dyn MovableState> {
        Some(self)
    }

    fn queryable(&self) -> Option<&dyn QueryableState> {
        Some(&self.index)
    }

    fn push(&mut self, port: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        with_original_key(record, cx, |key, event, cx| self.process_event(port, key, event, cx))
    }

    fn advance(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        let (watermark, before) = (cx.watermark().time, self.metadata);
        let horizon = if watermark == Watermark::END.time { watermark } else { watermark.saturating_sub(self.grace) };
        self.metadata.horizon = self.metadata.horizon.max(horizon);
        // Not `&&`: the right side is tried even if the left is unfinished.
        let mut done = self.owed.advance(cx)? & self.release(LEFT, cx)? & self.release(RIGHT, cx)?;
        // While the input is idle, the graph asks for `earliest_result`, which needs the earliest unmatched event.
        if cx.watermark().idle {
            for side in Vec::from_iter(self.waiting_sides()) {
                done &= self.find_unmatched(Port(side as u8), cx)?;
            }
        }
        if self.metadata != before {
            self.metadata.save(cx.state_mut())?;
        }
        // An unmatched event is emitted with its own time, so the output watermark must stay behind any that are
        // buffered.
        let pending = self.waiting_sides().map(|side| self.expiry_scans[side].reached());
        Ok(Advance { output_watermark: pending.fold(self.metadata.horizon, Millis::min), done })
    }

    fn earliest_result(&mut self, _: &mut OperatorContext<'_>) -> Result<Option<Millis>, OperatorError> {
        Ok(self.waiting_sides().map(|side| self.unmatched_from[side].time).min())
    }
}

fn emit_unmatched(
    port: Port,
    field: &SmolStr,
    event: &Record<'_>,
    cx: &mut OperatorContext<'_>,
) -> Result<(), OperatorError> {
    let value = match port {
        LEFT => Body::Joined { base: &event.value, name: field, other: &Body::Null },
        _ => Body::Joined { base: &Body::Object(&[]), name: field, other: &event.value },
    };
    // An event with no key is unmatched at once, and keeps its position in event-time order.
    let order = cx.order_of(event);
    cx.emit(&Record { value, watermark: event.time, order: Some(&order), original: None, ..*event })
}

fn damaged(cx: &OperatorContext<'_>) -> OperatorError {
    cx.stop("the join's state is damaged; does something else write to its changelog?")
}
