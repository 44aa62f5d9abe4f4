//! The events that wait for a table's watermark. The events of one key leave in the order in which they came.
//!
//! Each event is stored under its **due time**, which the table's watermark must pass. An event's due time is raised to
//! that of the previous event with the same key, which keeps the two in order.

use serde::{Deserialize, Serialize};

use super::held::StoredRecord;
use super::slot::{TypedSlot, next_number};
use super::versioned::{ARRIVALS, DELAYED, LAST_OF_KEY, WAITING};
use crate::operator::stored::PostcardValue;
use crate::state::{Blob, State, StateError, sortable_time, split_sortable_time};
use anabranch_types::partition_for;
use anabranch_types::{Millis, OrderKey};

#[derive(Serialize, Deserialize)]
pub struct WaitingEvent {
    pub own_key: Option<Vec<u8>>,
    /// The key to look up. With None, the event is a miss that waits only to keep its order.
    pub key: Option<Vec<u8>>,
    pub time: Millis,
    pub watermark: Millis,
    pub held: StoredRecord,
    pub order: OrderKey,
}

impl PostcardValue for WaitingEvent {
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

/// An event's position in the queue: a time, and the number of its arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct QueuePosition(Millis, u64);

impl PostcardValue for QueuePosition {}

impl QueuePosition {
    fn key(self, kind: u8) -> Vec<u8> {
        [&[kind][..], &sortable_time(self.0), &self.1.to_be_bytes()].concat()
    }

    fn of(stored: &[u8]) -> Option<Self> {
        let (time, arrival) = split_sortable_time(stored.get(1..)?)?;
        Some(Self(time, u64::from_be_bytes(arrival.try_into().ok()?)))
    }

    /// The first position with the tag `kind`, from this position on.
    fn onward(self, kind: u8, state: &mut State) -> Result<Option<Self>, StateError> {
        Ok(state.keys(&self.key(kind), &[kind + 1], 1)?.first().and_then(|stored| Self::of(stored)))
    }
}

#[derive(Clone, Default)]
pub struct WaitingEvents {
    first: Option<QueuePosition>,
    /// Among the events whose due time is later than their own time, the one with the earliest own time.
    first_delayed: Option<QueuePosition>,
    buffer: Vec<u8>,
}

impl WaitingEvents {
    pub fn open(&mut self, state: &mut State) -> Result<(), StateError> {
        (self.first, self.first_delayed) = (Some(QueuePosition(Millis::MIN, 0)), Some(QueuePosition(Millis::MIN, 0)));
        self.move_on(state)
    }

    /// The time that the table must pass for any to leave.
    pub fn due_at(&self) -> Option<Millis> {
        self.first.map(|first| first.0)
    }

    /// A lower bound on the times of the waiting events.
    pub fn earliest(&self) -> Option<Millis> {
        self.first.into_iter().chain(self.first_delayed).map(|position| position.0).min()
    }

    pub fn has(&mut self, own_key: Option<&[u8]>, state: &mut State) -> Result<bool, StateError> {
        Ok(self.first.is_some() && self.last_of(own_key, state)?.get(state).is_some())
    }

    /// Keeps `event` until the table has passed `due_at`, which is not after the event's time.
    pub fn add(&mut self, event: WaitingEvent, due_at: Millis, state: &mut State) -> Result<(), StateError> {
        let (arrival, last) = (next_number(ARRIVALS, state)?, self.last_of(event.own_key.as_deref(), state)?);
        let position = QueuePosition(last.get(state).map_or(due_at, |ahead| ahead.0.max(due_at)), arrival);
        last.put(position, state);
        if event.time < position.0 {
            let own = QueuePosition(event.time, arrival);
            TypedSlot::find(&own.key(DELAYED), state)?.put(0_u64, state);
            self.first_delayed = self.first_delayed.into_iter().chain([own]).min();
        }
        TypedSlot::find(&position.key(WAITING), state)?.put(event, state);
        self.first = self.first.into_iter().chain([position]).min();
        Ok(())
    }

    /// Takes out up to `limit` events in order, as long as they are due.
    pub fn take(
        &mut self,
        limit: usize,
        is_due: impl Fn(Millis) -> bool,
        state: &mut State,
    ) -> Result<Vec<WaitingEvent>, StateError> {
        let Some(first) = self.first else { return Ok(Vec::new()) };
        let (stored, mut events): (Vec<Blob>, _) =
            (state.keys(&first.key(WAITING), &[WAITING + 1], limit)?, Vec::new());
        for position in
            stored.iter().filter_map(|stored| QueuePosition::of(stored)).take_while(|position| is_due(position.0))
        {
            let Some(event) = self.remove(position, state)? else { continue };
            self.first = Some(position);
            events.push(event);
        }
        self.move_on(state).map(|()| events)
    }

    /// Takes out the event under the key `stored`, whether or not it is due.
    pub fn extract(&mut self, stored: &[u8], state: &mut State) -> Result<Option<WaitingEvent>, StateError> {
        let event = QueuePosition::of(stored).map_or(Ok(None), |position| self.remove(position, state))?;
        self.move_on(state).map(|()| event)
    }

    fn remove(&mut self, position: QueuePosition, state: &mut State) -> Result<Option<WaitingEvent>, StateError> {
        let Some(event) = TypedSlot::<WaitingEvent>::find(&position.key(WAITING), state)?.take(state) else {
            return Ok(None);
        };
        let last = self.last_of(event.own_key.as_deref(), state)?;
        if last.get(state) == Some(&position) {
            last.take(state);
        }
        if event.time < position.0 {
            TypedSlot::<u64>::find(&QueuePosition(event.time, position.1).key(DELAYED), state)?.take(state);
        }
        Ok(Some(event))
    }

    fn move_on(&mut self, state: &mut State) -> Result<(), StateError> {
        self.first = self.first.map_or(Ok(None), |from| from.onward(WAITING, state))?;
        self.first_delayed = self.first_delayed.map_or(Ok(None), |from| from.onward(DELAYED, state))?;
        Ok(())
    }

    /// The position of the last waiting event of a key. A key may be of any length, so its hash stands for it. If two
    /// keys collide, their events merely keep their order too.
    fn last_of(&mut self, own_key: Option<&[u8]>, state: &mut State) -> Result<TypedSlot<QueuePosition>, StateError> {
        let hash = partition_for(own_key.unwrap_or_default(), u32::MAX);
        TypedSlot::at(LAST_OF_KEY, &[&hash.to_be_bytes()], &mut self.buffer, state)
    }
}
