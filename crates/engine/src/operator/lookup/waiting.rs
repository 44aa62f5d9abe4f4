//! The events that wait for a table's watermark. Those of one key leave in the order in which they came.
//!
//! Each is stored under the time that the watermark must pass, which is never before that of its key's event ahead of it.

use serde::{Deserialize, Serialize};

use super::cell::{Cell, next_number};
use super::held::Held;
use super::versioned::{ARRIVALS, DELAYED, LINES, WAITING};
use crate::operator::stored::Plain;
use crate::state::{Blob, State, StateError, ordered, unordered};
use anabranch_types::partition_for;
use anabranch_types::{Millis, OrderKey};

#[derive(Serialize, Deserialize)]
pub struct Event {
    pub own_key: Option<Vec<u8>>,
    /// With none, it is a miss that only keeps its place.
    pub key: Option<Vec<u8>>,
    pub time: Millis,
    pub watermark: Millis,
    pub held: Held,
    pub order: OrderKey,
}

impl Plain for Event {
    fn decode(bytes: &[u8]) -> Option<Self> {
        let ((own_key, key, time, watermark, held), rest) = postcard::take_from_bytes(bytes).ok()?;
        // The first version of this value ended here.
        let order = if rest.is_empty() { OrderKey::first_at(watermark) } else { postcard::from_bytes(rest).ok()? };
        Some(Self { own_key, key, time, watermark, held, order })
    }

    fn heap_bytes(&self) -> usize {
        [&self.own_key, &self.key].into_iter().flatten().map(Vec::len).sum::<usize>() + self.held.heap_bytes()
    }
}

/// An event's place in an order: a time, and the number of its arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Place(Millis, u64);

impl Plain for Place {}

impl Place {
    fn key(self, kind: u8) -> Vec<u8> {
        [&[kind][..], &ordered(self.0), &self.1.to_be_bytes()].concat()
    }

    fn of(stored: &[u8]) -> Option<Self> {
        let (time, arrival) = unordered(stored.get(1..)?)?;
        Some(Self(time, u64::from_be_bytes(arrival.try_into().ok()?)))
    }

    /// The first place of `kind` from this one on.
    fn onward(self, kind: u8, state: &mut State) -> Result<Option<Self>, StateError> {
        Ok(state.keys(&self.key(kind), &[kind + 1], 1)?.first().and_then(|stored| Self::of(stored)))
    }
}

#[derive(Clone, Default)]
pub struct Waiting {
    first: Option<Place>,
    /// By their own times, the first of the events that wait behind a later one.
    first_delayed: Option<Place>,
    buffer: Vec<u8>,
}

impl Waiting {
    pub fn open(&mut self, state: &mut State) -> Result<(), StateError> {
        (self.first, self.first_delayed) = (Some(Place(Millis::MIN, 0)), Some(Place(Millis::MIN, 0)));
        self.move_on(state)
    }

    /// The time that the table must pass for any to leave.
    pub fn due_at(&self) -> Option<Millis> {
        self.first.map(|first| first.0)
    }

    /// No event has an earlier time.
    pub fn earliest(&self) -> Option<Millis> {
        self.first.into_iter().chain(self.first_delayed).map(|place| place.0).min()
    }

    pub fn has(&mut self, own_key: Option<&[u8]>, state: &mut State) -> Result<bool, StateError> {
        Ok(self.first.is_some() && self.last_of(own_key, state)?.get(state).is_some())
    }

    /// Keeps `event` until the table has passed `due_at`, which is not after the event's time.
    pub fn add(&mut self, event: Event, due_at: Millis, state: &mut State) -> Result<(), StateError> {
        let (arrival, last) = (next_number(ARRIVALS, state)?, self.last_of(event.own_key.as_deref(), state)?);
        let place = Place(last.get(state).map_or(due_at, |ahead| ahead.0.max(due_at)), arrival);
        last.put(place, state);
        if event.time < place.0 {
            let own = Place(event.time, arrival);
            Cell::find(&own.key(DELAYED), state)?.put(0_u64, state);
            self.first_delayed = self.first_delayed.into_iter().chain([own]).min();
        }
        Cell::find(&place.key(WAITING), state)?.put(event, state);
        self.first = self.first.into_iter().chain([place]).min();
        Ok(())
    }

    /// Takes out up to `limit` events in order, as long as they are due.
    pub fn take(
        &mut self,
        limit: usize,
        is_due: impl Fn(Millis) -> bool,
        state: &mut State,
    ) -> Result<Vec<Event>, StateError> {
        let Some(first) = self.first else { return Ok(Vec::new()) };
        let (stored, mut events): (Vec<Blob>, _) =
            (state.keys(&first.key(WAITING), &[WAITING + 1], limit)?, Vec::new());
        for place in stored.iter().filter_map(|stored| Place::of(stored)).take_while(|place| is_due(place.0)) {
            let Some(event) = self.remove(place, state)? else { continue };
            self.first = Some(place);
            events.push(event);
        }
        self.move_on(state).map(|()| events)
    }

    /// Takes out the event under the key `stored`, whether or not it is due.
    pub fn take_out(&mut self, stored: &[u8], state: &mut State) -> Result<Option<Event>, StateError> {
        let event = Place::of(stored).map_or(Ok(None), |place| self.remove(place, state))?;
        self.move_on(state).map(|()| event)
    }

    fn remove(&mut self, place: Place, state: &mut State) -> Result<Option<Event>, StateError> {
        let Some(event) = Cell::<Event>::find(&place.key(WAITING), state)?.take(state) else { return Ok(None) };
        let last = self.last_of(event.own_key.as_deref(), state)?;
        if last.get(state) == Some(&place) {
            last.take(state);
        }
        if event.time < place.0 {
            Cell::<u64>::find(&Place(event.time, place.1).key(DELAYED), state)?.take(state);
        }
        Ok(Some(event))
    }

    fn move_on(&mut self, state: &mut State) -> Result<(), StateError> {
        self.first = self.first.map_or(Ok(None), |from| from.onward(WAITING, state))?;
        self.first_delayed = self.first_delayed.map_or(Ok(None), |from| from.onward(DELAYED, state))?;
        Ok(())
    }

    /// A key may be of any length, so its hash stands for it. Two that share one only keep their order too.
    fn last_of(&mut self, own_key: Option<&[u8]>, state: &mut State) -> Result<Cell<Place>, StateError> {
        let hash = partition_for(own_key.unwrap_or_default(), u32::MAX);
        Cell::at(LINES, &[&hash.to_be_bytes()], &mut self.buffer, state)
    }
}
