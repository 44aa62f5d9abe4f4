//! The index from a join key to the events that each side buffers, with whether each event has been matched.
//!
//! Most keys have only a few events, which are listed in one value, so one cached read finds them. Further events
//! **overflow** into a stored key each, in order of time. A busy key then costs one scan that meets only matches.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::event::{BufferedEvent, EventId};
use super::{LISTS, OVERFLOW};
use crate::operator::queryable::{QueryableState, StateRow, instant, object};
use crate::operator::scan::rest_from;
use crate::operator::stored::PostcardValue;
use crate::operator::{OperatorError, Port};
use crate::record::Value;
use crate::state::{CacheSlot, State, StateError};
use anabranch_types::Millis;

const MAX_LISTED_EVENTS: usize = 16;
/// The most matches in one scan.
const SCAN_MATCHES: usize = 1024;

#[derive(Serialize, Deserialize)]
struct EventList {
    /// Each with whether it has been matched.
    events: Vec<(EventId, bool)>,
    /// How many more have keys of their own.
    overflow: u64,
}

impl PostcardValue for EventList {
    fn heap_bytes(&self) -> usize {
        self.events.capacity() * size_of::<(EventId, bool)>()
    }
}

/// The value of an event that has a key of its own.
#[derive(Serialize, Deserialize)]
struct Matched(bool);

impl PostcardValue for Matched {}

/// Reads and writes the index, which is in the state. This holds only scratch space.
#[derive(Clone, Default)]
pub struct JoinIndex {
    key: Vec<u8>,
}

impl QueryableState for JoinIndex {
    fn tags(&self) -> &[u8] {
        &[LISTS, LISTS + 1]
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, OperatorError> {
        let (port, slot) = (Port(stored[0] - LISTS), state.find(stored, EventList::decode)?);
        let Some((mut listed, more)) = state.get::<EventList>(slot).map(|list| (list.events.clone(), list.overflow))
        else {
            return Ok(None);
        };
        listed.sort_unstable();
        let mut events = Vec::new();
        for (id, matched) in listed {
            let slot = id.find(port, state)?;
            let value = state.get::<BufferedEvent>(slot).and_then(BufferedEvent::value);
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

impl JoinIndex {
    pub fn add(
        &mut self,
        port: Port,
        key: &[u8],
        id: EventId,
        matched: bool,
        state: &mut State,
    ) -> Result<(), StateError> {
        let slot = self.find_list(port, key, state)?;
        match state.get_mut::<EventList>(slot) {
            None => state.put(slot, EventList { events: vec![(id, matched)], overflow: 0 }),
            Some(list) if list.events.len() < MAX_LISTED_EVENTS => list.events.push((id, matched)),
            Some(list) => {
                list.overflow += 1;
                let slot = state.find(&overflow_key(port, key, id), Matched::decode)?;
                state.put(slot, Matched(matched));
            }
        }
        Ok(())
    }

    /// Marks the events at `times` as matched, and writes their ids over `found` in order. Returns how many of them had
    /// no match before.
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
        let Some(list) = state.get::<EventList>(slot) else { return Ok(0) };
        let (has_overflow, mut first_matches) = (list.overflow > 0, 0);
        for (id, matched) in list.events.iter().filter(|(id, _)| times.contains(&id.time)) {
            found.push(*id);
            first_matches += u64::from(!matched);
        }
        if first_matches > 0
            && let Some(list) = state.get_mut::<EventList>(slot)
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
        if let Some((_, matched)) =
            state.get::<EventList>(slot).and_then(|list| list.events.iter().find(|it| it.0 == id))
        {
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
        let Some(list) = state.get_mut::<EventList>(slot) else { return Ok(None) };
        let listed = list.events.iter().position(|event| event.0 == id).map(|at| list.events.swap_remove(at).1);
        list.overflow = list.overflow.saturating_sub(listed.is_none().into());
        if list.events.is_empty() && list.overflow == 0 {
            state.take::<EventList>(slot);
        }
        if listed.is_some() {
            return Ok(listed);
        }
        let slot = state.find(&overflow_key(port, key, id), Matched::decode)?;
        Ok(state.take::<Matched>(slot).map(|matched| matched.0))
    }

    fn find_list(&mut self, port: Port, key: &[u8], state: &mut State) -> Result<CacheSlot, StateError> {
        self.key.clear();
        self.key.push(LISTS + port.0);
        self.key.extend_from_slice(key);
        state.find(&self.key, EventList::decode)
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
