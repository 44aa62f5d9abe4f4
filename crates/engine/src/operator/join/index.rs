//! Which events each side holds for a key, and whether they have been matched.
//!
//! Most keys have a few, which are listed in one value that a cached read finds. Any more get a stored key each, in
//! order of time, so that a busy key costs one scan that meets only matches.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::event::{Event, EventId};
use super::{LISTS, OVERFLOW};
use crate::operator::browse::{Browse, StateRow, instant, object};
use crate::operator::scan::rest_from;
use crate::operator::stored::Plain;
use crate::operator::{Fault, Port};
use crate::record::Value;
use crate::state::{Slot, State, StateError};
use anabranch_types::Millis;

const MAX_LISTED_EVENTS: usize = 16;
/// The most matches in one scan.
const SCAN_MATCHES: usize = 1024;

#[derive(Serialize, Deserialize)]
struct List {
    /// Each with whether it has been matched.
    events: Vec<(EventId, bool)>,
    /// How many more have keys of their own.
    overflow: u64,
}

impl Plain for List {
    fn heap_bytes(&self) -> usize {
        self.events.capacity() * size_of::<(EventId, bool)>()
    }
}

/// The value of an event that has a key of its own.
#[derive(Serialize, Deserialize)]
struct Matched(bool);

impl Plain for Matched {}

/// Holds only scratch space.
#[derive(Clone, Default)]
pub struct Index {
    key: Vec<u8>,
}

impl Browse for Index {
    fn tags(&self) -> &[u8] {
        &[LISTS, LISTS + 1]
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, Fault> {
        let (port, slot) = (Port(stored[0] - LISTS), state.find(stored, List::decode)?);
        let Some((mut listed, more)) = state.get::<List>(slot).map(|list| (list.events.clone(), list.overflow)) else {
            return Ok(None);
        };
        listed.sort_unstable();
        let mut events = Vec::new();
        for (id, matched) in listed {
            let slot = id.find(port, state)?;
            let value = state.get::<Event>(slot).and_then(Event::value);
            let (time, value) = (instant(id.time), value.unwrap_or_default().value().clone());
            events.push(object([("time", time), ("matched", Value::Bool(matched)), ("value", value)]));
        }
        let (side, events) = (
            Value::text(if port == super::LEFT { "left" } else { "right" }),
            Value::List(events.into_iter().collect()),
        );
        Ok(Some(object([("side", side), ("events", events), ("more", Value::Int(more as i64))]).into()))
    }
}

impl Index {
    pub fn add(
        &mut self,
        port: Port,
        key: &[u8],
        id: EventId,
        matched: bool,
        state: &mut State,
    ) -> Result<(), StateError> {
        let slot = self.find_list(port, key, state)?;
        match state.get_mut::<List>(slot) {
            None => state.put(slot, List { events: vec![(id, matched)], overflow: 0 }),
            Some(list) if list.events.len() < MAX_LISTED_EVENTS => list.events.push((id, matched)),
            Some(list) => {
                list.overflow += 1;
                let slot = state.find(&overflow_key(port, key, id), Matched::decode)?;
                state.put(slot, Matched(matched));
            }
        }
        Ok(())
    }

    /// Marks the events at `times` as matched, and writes them over `found` in order. Returns how many had no match.
    pub fn pair(
        &mut self,
        port: Port,
        key: &[u8],
        times: RangeInclusive<Millis>,
        found: &mut Vec<EventId>,
        state: &mut State,
    ) -> Result<u64, StateError> {
        found.clear();
        let slot = self.find_list(port, key, state)?;
        let Some(list) = state.get::<List>(slot) else { return Ok(0) };
        let (has_overflow, mut first_matches) = (list.overflow > 0, 0);
        for (id, matched) in list.events.iter().filter(|(id, _)| times.contains(&id.time)) {
            found.push(*id);
            first_matches += u64::from(!matched);
        }
        if first_matches > 0
            && let Some(list) = state.get_mut::<List>(slot)
        {
            list.events.iter_mut().for_each(|(id, matched)| *matched |= times.contains(&id.time));
        }
        if has_overflow {
            first_matches += pair_overflow(port, key, times, found, state)?;
        }
        found.sort_unstable();
        Ok(first_matches)
    }

    pub fn is_matched(&mut self, port: Port, key: &[u8], id: EventId, state: &mut State) -> Result<bool, StateError> {
        let slot = self.find_list(port, key, state)?;
        if let Some((_, matched)) = state.get::<List>(slot).and_then(|list| list.events.iter().find(|it| it.0 == id)) {
            return Ok(*matched);
        }
        let slot = state.find(&overflow_key(port, key, id), Matched::decode)?;
        Ok(state.get::<Matched>(slot).is_some_and(|matched| matched.0))
    }

    /// Returns whether the event had been matched, or None if it is not there.
    pub fn remove(
        &mut self,
        port: Port,
        key: &[u8],
        id: EventId,
        state: &mut State,
    ) -> Result<Option<bool>, StateError> {
        let slot = self.find_list(port, key, state)?;
        let Some(list) = state.get_mut::<List>(slot) else { return Ok(None) };
        let listed = list.events.iter().position(|event| event.0 == id).map(|at| list.events.swap_remove(at).1);
        list.overflow = list.overflow.saturating_sub(listed.is_none().into());
        if list.events.is_empty() && list.overflow == 0 {
            state.take::<List>(slot);
        }
        if listed.is_some() {
            return Ok(listed);
        }
        let slot = state.find(&overflow_key(port, key, id), Matched::decode)?;
        Ok(state.take::<Matched>(slot).map(|matched| matched.0))
    }

    fn find_list(&mut self, port: Port, key: &[u8], state: &mut State) -> Result<Slot, StateError> {
        self.key.clear();
        self.key.push(LISTS + port.0);
        self.key.extend_from_slice(key);
        state.find(&self.key, List::decode)
    }
}

fn pair_overflow(
    port: Port,
    key: &[u8],
    times: RangeInclusive<Millis>,
    found: &mut Vec<EventId>,
    state: &mut State,
) -> Result<u64, StateError> {
    let mut from = overflow_key(port, key, EventId { time: *times.start(), number: 0 });
    let to = overflow_key(port, key, EventId { time: *times.end(), number: u64::MAX });
    let mut first_matches = 0;
    loop {
        let keys = state.keys(&from, &to, SCAN_MATCHES)?;
        for stored in &keys {
            found.extend(EventId::of_key(stored));
            let slot = state.find(stored, Matched::decode)?;
            if state.get::<Matched>(slot).is_some_and(|matched| !matched.0) {
                state.put(slot, Matched(true));
                first_matches += 1;
            }
        }
        match rest_from(&keys, SCAN_MATCHES) {
            Some(rest) => from = rest,
            None => return Ok(first_matches),
        }
    }
}

/// The key's length comes first, so that no other key's events sort among its own.
fn overflow_key(port: Port, key: &[u8], id: EventId) -> Vec<u8> {
    [&[OVERFLOW + port.0][..], &(key.len() as u32).to_be_bytes(), key, &id.to_bytes()].concat()
}
