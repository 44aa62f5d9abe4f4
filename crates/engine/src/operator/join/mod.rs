//! `join`: pairs the events of two streams that have the same key and are close in time.
//!
//! An event is paired with those that the other side holds, and is then held itself until the horizon, the time before
//! which any event is late, is out of its reach. So each pair is made once, by whichever of its events comes second,
//! and an event is reported unmatched only when nothing can match it any more.
//!
//! An inner join reports none, and so also takes **stragglers**: events that are further behind than the grace. It
//! holds each event for the whole window and the grace, as Kafka Streams does. A straggler is paired with the events
//! that were still held when its own partition's watermark stood where it did, so no pair depends on which side is ahead.

mod event;
mod index;
mod moving;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::browse::Browse;
use super::handover::Movable;
use super::keyed::{receive, storable_key};
use super::stored::{Plain, Time};
use super::sweep::Sweep;
use super::{Advance, Context, Fault, Needs, Operator, Port, Record};
use crate::format::{KeptReader, Projection};
use crate::record::Body;
use crate::state::{State, StateError, Stored};
use anabranch_types::batch::HeadersBuf;
use anabranch_types::{Millis, OrderKey, Watermark};
use event::{Event, EventId};
use index::Index;

pub const LEFT: Port = Port(0);
pub const RIGHT: Port = Port(1);

/// The first byte of a key in the state. The right side's is one more than the left's.
const LEDGER: u8 = 0;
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
    /// The join's key is the events' own.
    pub has_own_key: bool,
}

/// What is stored for the whole partition.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Ledger {
    /// It never goes back, so a longer `grace` admits no event whose matches are gone.
    horizon: Millis,
    /// How many events have been held, which numbers the next.
    events: u64,
    /// By side: the held events that have no match yet.
    unmatched: [u64; 2],
}

impl Plain for Ledger {}

impl Ledger {
    fn save(self, state: &mut State) -> Result<(), StateError> {
        let slot = state.find(&[LEDGER], Self::decode)?;
        match state.get_mut::<Self>(slot) {
            Some(stored) => *stored = self,
            None => state.put(slot, self),
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct Join {
    sides: [Side; 2],
    grace: Millis,
    field: SmolStr,
    ledger: Ledger,
    sweeps: [Sweep; 2],
    /// By side: every held event before this one has a match.
    unmatched_from: [EventId; 2],
    index: Index,
    matches: Vec<EventId>,
    reader: KeptReader,
    headers: HeadersBuf,
    buffer: Vec<u8>,
}

impl Join {
    pub fn new(sides: [Side; 2], grace: Millis, field: SmolStr) -> Self {
        let (index, matches, headers, buffer) = Default::default();
        let ledger = Ledger { horizon: Millis::MIN, events: 0, unmatched: [0; 2] };
        let sweeps = [EVENTS, EVENTS + 1].map(Sweep::new);
        let unmatched_from = [EventId { time: Millis::MIN, number: 0 }; 2];
        let reader = KeptReader::new(&Projection::whole());
        Self { sides, grace, field, ledger, sweeps, unmatched_from, index, matches, reader, headers, buffer }
    }

    fn is_inner(&self) -> bool {
        self.sides.iter().all(|side| !side.emits_unmatched)
    }

    /// From the earliest match of an event to its latest.
    fn window(&self) -> Millis {
        self.sides[0].reach + self.sides[1].reach
    }

    fn take(&mut self, port: Port, key: Option<&[u8]>, event: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let (own, other) = (usize::from(port.0), Port(1 - port.0));
        // Its own horizon, if it is behind that.
        let behind =
            Some(self.ledger.horizon.max(event.watermark.saturating_sub(self.grace))).filter(|at| event.time < *at);
        let latest_match = event.time.saturating_add(self.sides[own].reach);
        if behind.is_some_and(|horizon| !self.is_inner() || latest_match < horizon.saturating_sub(self.window())) {
            return cx.late(event, 1);
        }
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
        let held = event.retrying_without_original(|event| {
            let held = Event::new(key, event, &mut self.buffer)?;
            cx.check_room_for(held.size_bytes())?;
            Ok(held)
        })?;
        cx.spend_on_bytes(held.size_bytes())?;

        let state = cx.state_mut();
        let still_held = behind.map_or(Millis::MIN, |horizon| horizon.saturating_sub(self.window()));
        let times = event.time.saturating_sub(self.sides[1 - own].reach).max(still_held)..=latest_match;
        self.ledger.unmatched[1 - own] -= self.index.pair(other, key, times, &mut self.matches, state)?;
        let id = EventId::new(event.time, self.ledger.events, behind.is_some());
        if let Some(horizon) = behind {
            let slot = id.find_horizon(port, state)?;
            state.put(slot, Time(horizon));
        }
        self.index.add(port, key, id, !self.matches.is_empty(), state)?;
        let slot = id.find(port, state)?;
        state.put(slot, held);
        self.unmatched_from[own] = self.unmatched_from[own].min(id);
        self.ledger.events += 1;
        self.ledger.unmatched[own] += u64::from(self.matches.is_empty());
        self.ledger.save(state)?;

        let own_order = cx.order_of(event);
        let window = self.window();
        for id in &self.matches {
            cx.spend(1)?;
            let found_behind = id.horizon(other, cx.state_mut())?;
            if found_behind.is_some_and(|horizon| event.time < horizon.saturating_sub(window)) {
                continue;
            }
            let slot = id.find(other, cx.state_mut())?;
            let found = cx.state().get::<Event>(slot).and_then(|found| found.load(&mut self.reader, &mut self.headers));
            found.ok_or_else(|| damaged(cx))?;
            let (found, found_key) = self.reader.get().map_err(|_| damaged(cx))?;
            let (left, right, wire_key, headers) = match port {
                LEFT => (event.value, found, event.wire_key, event.headers),
                _ => (found, event.value, found_key, self.headers.as_wire()),
            };
            let (time, value) =
                (event.time.max(id.time), Body::Joined { base: &left, name: &self.field, other: &right });
            // So the pair has one place, whichever of its events came first.
            let order = Some(&OrderKey { watermark: own_order.watermark.max(id.time), ..own_order });
            // The steps after the join do not wait for stragglers, and so judge such a pair by its straggler's horizon.
            let watermark = behind.max(found_behind).map_or(time, |horizon| horizon.max(time));
            cx.emit(&Record { key: Some(key), wire_key, value, time, watermark, headers, order, ..Record::default() })?;
        }
        Ok(())
    }

    /// Lets go of the events of one side that the horizon has left behind. Returns false if the turns ran out.
    fn release(&mut self, port: Port, cx: &mut Context<'_>) -> Result<bool, Fault> {
        let own = usize::from(port.0);
        let held_for = if self.is_inner() { self.window() } else { self.sides[own].reach };
        let Self { sides, field, ledger, sweeps, index, reader, headers, .. } = self;
        sweeps[own].run(ledger.horizon.saturating_sub(held_for), cx, |stored, cx| {
            let id = EventId::of_key(stored).ok_or_else(|| damaged(cx))?;
            if id.is_straggler() {
                let slot = id.find_horizon(port, cx.state_mut())?;
                cx.state_mut().take::<Time>(slot);
            }
            let slot = id.find(port, cx.state_mut())?;
            let held = cx.state_mut().take::<Event>(slot).ok_or_else(|| damaged(cx))?;
            let key = held.key().ok_or_else(|| damaged(cx))?;
            if index.remove(port, key, id, cx.state_mut())?.ok_or_else(|| damaged(cx))? {
                return Ok(());
            }
            ledger.unmatched[own] -= 1;
            if !sides[own].emits_unmatched {
                return Ok(());
            }
            held.load(reader, headers).ok_or_else(|| damaged(cx))?;
            let ((value, wire_key), headers) = (reader.get().map_err(|_| damaged(cx))?, headers.as_wire());
            emit_unmatched(
                port,
                field,
                &Record {
                    key: Some(key),
                    wire_key,
                    value,
                    time: id.time,
                    watermark: id.time,
                    headers,
                    ..Record::default()
                },
                cx,
            )
        })
    }

    /// Moves on to the earliest event of one side that has no match. Returns false if the turns ran out.
    fn find_unmatched(&mut self, port: Port, cx: &mut Context<'_>) -> Result<bool, Fault> {
        let own = usize::from(port.0);
        let from = &mut self.unmatched_from[own];
        *from = EventId { time: self.sweeps[own].reached(), number: 0 }.max(*from);
        while let Some(stored) = cx.state_mut().keys(&from.key(port), &[EVENTS + port.0 + 1], 1)?.pop() {
            *from = EventId::of_key(&stored).ok_or_else(|| damaged(cx))?;
            let slot = from.find(port, cx.state_mut())?;
            let key = cx.state().get::<Event>(slot).and_then(Event::key).ok_or_else(|| damaged(cx))?.to_vec();
            if !self.index.is_matched(port, &key, *from, cx.state_mut())? {
                break;
            }
            if cx.turns_left() == 0 {
                return Ok(false);
            }
            cx.take_turn();
            from.number += 1;
        }
        Ok(true)
    }

    /// The sides that hold events which may yet be emitted as unmatched.
    fn waiting_sides(&self) -> impl Iterator<Item = usize> {
        (0..2).filter(|side| self.sides[*side].emits_unmatched && self.ledger.unmatched[*side] > 0)
    }
}

impl Operator for Join {
    fn prepare(&mut self, after: Needs) -> Needs {
        // The right event is one field of the result, so a step that reads that field takes all of the event.
        let reads_right = after.fields.fields().any(|name| *name == self.field);
        let fields = if reads_right { Projection::whole() } else { after.fields };
        self.reader = KeptReader::new(&fields);
        Needs { fields, time: true, placement: true }
    }

    fn open(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        let slot = cx.state_mut().find(&[LEDGER], Ledger::decode)?;
        self.ledger = cx.state().get(slot).copied().unwrap_or(self.ledger);
        Ok(())
    }

    fn movable(&mut self) -> Option<&mut dyn Movable> {
        Some(self)
    }

    fn browse(&self) -> Option<&dyn Browse> {
        Some(&self.index)
    }

    fn push(&mut self, port: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        receive(record, cx, |key, event, cx| self.take(port, key, event, cx))
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Advance, Fault> {
        let (watermark, before) = (cx.watermark().time, self.ledger);
        let horizon = if watermark == Watermark::END.time { watermark } else { watermark.saturating_sub(self.grace) };
        self.ledger.horizon = self.ledger.horizon.max(horizon);
        let mut done = self.release(LEFT, cx)? & self.release(RIGHT, cx)?;
        if cx.watermark().idle {
            for side in Vec::from_iter(self.waiting_sides()) {
                done &= self.find_unmatched(Port(side as u8), cx)?;
            }
        }
        if self.ledger != before {
            self.ledger.save(cx.state_mut())?;
        }
        let pending = self.waiting_sides().map(|side| self.sweeps[side].reached());
        Ok(Advance { passed: pending.fold(self.ledger.horizon, Millis::min), done })
    }

    fn earliest_result(&mut self, _: &mut Context<'_>) -> Result<Option<Millis>, Fault> {
        Ok(self.waiting_sides().map(|side| self.unmatched_from[side].time).min())
    }
}

fn emit_unmatched(port: Port, field: &SmolStr, event: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
    let value = match port {
        LEFT => Body::Joined { base: &event.value, name: field, other: &Body::Null },
        _ => Body::Joined { base: &Body::Object(&[]), name: field, other: &event.value },
    };
    // An event with no key is unmatched at once, and keeps its place.
    let order = cx.order_of(event);
    cx.emit(&Record { value, watermark: event.time, order: Some(&order), original: None, ..*event })
}

fn damaged(cx: &Context<'_>) -> Fault {
    cx.stop("the join's state is damaged; does something else write to its changelog?")
}
