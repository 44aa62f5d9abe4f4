//! The half of a foreign-key lookup that sits with the right rows.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Ticket;
use crate::operator::handover::{Movable, damaged, encode};
use crate::operator::lookup::cell::{Cell, length_of};
use crate::operator::lookup::held::Held;
use crate::operator::lookup::{Spec, TABLE};
use crate::operator::refill::Refill;
use crate::operator::scan::{SCAN_KEYS, after, beyond};
use crate::operator::stored::Plain;
use crate::operator::table::storable;
use crate::operator::{Advance, Context, Fault, Needs, Operator, Port, Record};
use crate::record::Value;
use crate::state::{State, StateError};
use anabranch_types::Millis;
use anabranch_types::batch::HeadersBuf;

/// The first byte of a key in the state.
const RIGHT: u8 = 0;
/// Then the foreign key with its length, and the left key.
const SUBSCRIBERS: u8 = 1;
const ROUNDS: u8 = 2;

/// In place of the length of a foreign key that is null. Such a row is kept only to be sent to a new step.
const NO_KEY: [u8; 2] = [u8::MAX; 2];

/// So many subscribers are told of a change at once. The rest are told in turns, so that epochs stay bounded.
const TOLD_AT_ONCE: usize = 32;

#[derive(Serialize, Deserialize)]
struct Subscriber {
    ticket: Ticket,
    time: Millis,
    held: Held,
}

impl Plain for Subscriber {
    fn heap_bytes(&self) -> usize {
        self.held.heap_bytes()
    }
}

/// A change of a right row, on its way through that row's subscribers.
#[derive(Serialize, Deserialize)]
struct Round {
    /// The left key to go on from.
    from: Vec<u8>,
    time: Millis,
    watermark: Millis,
}

impl Plain for Round {
    fn heap_bytes(&self) -> usize {
        self.from.len()
    }
}

#[derive(Clone)]
pub struct Match {
    spec: Arc<Spec>,
    /// No round is under way for a key before this one. With none, there is no round.
    rounds_from: Option<Vec<u8>>,
    /// The watermark passed on, which stands still during a round.
    passed: Millis,
    refill: Refill,
    buffer: Vec<u8>,
    headers: HeadersBuf,
}

impl Match {
    pub fn new(spec: Spec) -> Self {
        let (refill, buffer, headers) = Default::default();
        Self { spec: Arc::new(spec), rounds_from: Some(vec![ROUNDS]), passed: Millis::MIN, refill, buffer, headers }
    }

    fn subscriber(
        &mut self,
        key: Option<&[u8]>,
        left: &[u8],
        state: &mut State,
    ) -> Result<Cell<Subscriber>, StateError> {
        Cell::at(SUBSCRIBERS, &[&key.map_or(NO_KEY, length_of), key.unwrap_or_default(), left], &mut self.buffer, state)
    }

    fn right(&mut self, key: Option<&[u8]>, state: &mut State) -> Result<Option<Value>, StateError> {
        let Some(key) = key else { return Ok(None) };
        Ok(Cell::<Value>::at(RIGHT, &[key], &mut self.buffer, state)?.get(state).cloned())
    }

    fn subscribe(&mut self, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let (ticket, left_key) = Ticket::read(record, cx)?;
        let (held, mut row, state) = (Held::of_row(record, cx)?, None, cx.state_mut());
        let cell = self.subscriber(record.key, left_key, state)?;
        // What a handover has sent on from an old key may have been overtaken.
        if cell.get(state).is_some_and(|known| known.ticket.follows(ticket)) {
            return Ok(());
        }
        if record.value.is_null() {
            cell.take(state);
        } else {
            cell.put(Subscriber { ticket, time: record.time, held }, state);
            row = self.right(record.key, state)?;
        }
        ticket.write(&[], &mut self.buffer);
        let answer = Record { key: Some(left_key), attachment: &self.buffer, ..*record };
        match (record.retraction, record.value.is_null()) {
            (true, _) => Ok(()),
            (false, true) => cx.emit(&Record { retraction: true, ..answer }),
            _ => self.spec.join(&record.value, row.as_ref(), cx, |value, cx| cx.emit(&Record { value, ..answer })),
        }
    }

    /// Answers a subscriber once more, for only the new steps with these `digests` if there are any.
    fn answer_again(&mut self, stored: &[u8], digests: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
        let (Some((key, left_key)), state) = (keys_of(stored), cx.state_mut()) else { return Ok(()) };
        let row = self.right(key, state)?;
        let Some(Subscriber { ticket, time, held }) = Cell::find(stored, state)?.get(state) else { return Ok(()) };
        ticket.write(digests, &mut self.buffer);
        let (time, held) = (*time, held.clone());
        let left = held.record(time, time, &mut self.headers);
        let answer = Record { key: Some(left_key), attachment: &self.buffer, ..left };
        self.spec.join(&left.value, row.as_ref(), cx, |value, cx| cx.emit(&Record { value, ..answer }))
    }

    /// Tells the next `limit` subscribers of the right row `key`, and stores the round if there may be more.
    fn tell(&mut self, key: &[u8], round: Round, limit: usize, cx: &mut Context<'_>) -> Result<(), Fault> {
        let state = cx.state_mut();
        let row = Cell::<Value>::at(RIGHT, &[key], &mut self.buffer, state)?.get(state).cloned();
        let prefix = [&[SUBSCRIBERS][..], &length_of(key), key].concat();
        let subscribers = state.keys(&[&prefix[..], &round.from].concat(), &beyond(&prefix), limit)?;
        for stored_key in &subscribers {
            cx.take_turn();
            let cell = Cell::<Subscriber>::find(stored_key, cx.state_mut())?;
            let Some(Subscriber { ticket, held, .. }) = cell.get(cx.state()) else { continue };
            ticket.write(&[], &mut self.buffer);
            let held = held.clone();
            let left = held.record(round.time, round.watermark, &mut self.headers);
            let answer = Record { key: Some(&stored_key[prefix.len()..]), attachment: &self.buffer, ..left };
            self.spec.join(&left.value, row.as_ref(), cx, |value, cx| cx.emit(&Record { value, ..answer }))?;
        }

        let next = subscribers.last().filter(|_| subscribers.len() == limit);
        if next.is_some() || self.rounds_from.is_some() {
            let cell = Cell::at(ROUNDS, &[key], &mut self.buffer, cx.state_mut())?;
            cell.take(cx.state_mut());
            if let Some(last) = next {
                cell.put(Round { from: after(&last[prefix.len()..]), ..round }, cx.state_mut());
                self.rounds_from = self.rounds_from.take().into_iter().chain([self.buffer.clone()]).min();
            }
        }
        Ok(())
    }
}

/// The foreign key and the left key of a stored subscriber.
fn keys_of(stored: &[u8]) -> Option<(Option<&[u8]>, &[u8])> {
    stored[1..].split_first_chunk().and_then(|(length, keys)| match *length {
        NO_KEY => Some((None, keys)),
        length => keys.split_at_checked(u16::from_be_bytes(length).into()).map(|(key, left)| (Some(key), left)),
    })
}

impl Movable for Match {
    fn tags(&self) -> [u8; 2] {
        [RIGHT, SUBSCRIBERS]
    }

    fn follows_rows(&self, port: Port) -> bool {
        port == TABLE
    }

    fn key_of(&mut self, stored: &[u8], _: &mut State) -> Result<Vec<u8>, Fault> {
        let key = if stored[0] == RIGHT { Some(&stored[1..]) } else { keys_of(stored).and_then(|(key, _)| key) };
        Ok(key.unwrap_or_default().to_vec())
    }

    fn take_out(&mut self, stored: &[u8], cx: &mut Context<'_>) -> Result<Vec<Vec<u8>>, Fault> {
        let state = cx.state_mut();
        if stored[0] == RIGHT {
            Cell::<Value>::find(stored, state)?.take(state);
            return Ok(Vec::new());
        }
        let (left_key, subscriber) =
            (keys_of(stored).map(|(_, left)| left), Cell::<Subscriber>::find(stored, state)?.take(state));
        Ok(left_key.zip(subscriber).iter().map(encode).collect())
    }

    /// The subscriber is answered, since the new key may have another row than the old one had.
    fn take_in(&mut self, key: &[u8], part: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
        let (left_key, moved): (Vec<u8>, Subscriber) = postcard::from_bytes(part).map_err(|_| damaged(cx))?;
        let cell = self.subscriber(Some(key), &left_key, cx.state_mut())?;
        if cell.get(cx.state()).is_some_and(|known| known.ticket.follows(moved.ticket)) {
            return Ok(());
        }
        cell.put(moved, cx.state_mut());
        let stored = self.buffer.clone();
        self.answer_again(&stored, &[], cx)
    }
}

impl Operator for Match {
    fn prepare(&mut self, after: Needs) -> Needs {
        Needs { placement: true, ..after }
    }

    fn open(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        self.refill = Refill::open(SUBSCRIBERS, cx)?;
        Ok(())
    }

    fn movable(&mut self) -> Option<&mut dyn Movable> {
        Some(self)
    }

    fn retire(&mut self, port: Port, row: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        if port == TABLE {
            return Ok(());
        }
        let ((ticket, left_key), state) = (Ticket::read(row, cx)?, cx.state_mut());
        self.subscriber(row.key, left_key, state)?.take(state);
        ticket.write(&[], &mut self.buffer);
        cx.retire(&Record { key: Some(left_key), attachment: &self.buffer, ..*row })
    }

    fn push(&mut self, port: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        if port != TABLE {
            return self.subscribe(record, cx);
        }
        let (key, value) = storable(record, cx)?;
        if !Cell::<Value>::at(RIGHT, &[key], &mut self.buffer, cx.state_mut())?.replace(value, cx.state_mut()) {
            return Ok(());
        }
        self.tell(key, Round { from: Vec::new(), time: record.time, watermark: record.watermark }, TOLD_AT_ONCE, cx)
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Advance, Fault> {
        while let Some(from) = self.rounds_from.take() {
            let Some(stored_key) = cx.state_mut().keys(&from, &[ROUNDS + 1], 1)?.pop() else { break };
            self.rounds_from = Some(stored_key.to_vec());
            if cx.turns_left() == 0 {
                return Ok(Advance { passed: self.passed, done: false });
            }
            if let Some(round) = Cell::<Round>::find(&stored_key, cx.state_mut())?.take(cx.state_mut()) {
                self.tell(&stored_key[1..], round, cx.turns_left().min(SCAN_KEYS), cx)?;
            }
        }
        // Only after the rounds, or it would tell the new steps alone of a change.
        let mut refill = std::mem::take(&mut self.refill);
        let digests = Vec::from_iter(refill.empty_steps().iter().flat_map(|digest| digest.to_be_bytes()));
        let done = refill.run(cx, |stored, cx| self.answer_again(stored, &digests, cx))?;
        self.refill = refill;
        if done {
            self.passed = cx.watermark().time;
        }
        Ok(Advance { passed: self.passed, done })
    }
}
