//! Takes a held event out of the state, and holds it under another key.

use super::event::{Event, EventId};
use super::{EVENTS, Join};
use crate::operator::handover::{Movable, damaged, encode};
use crate::operator::stored::Time;
use crate::operator::sweep::Sweep;
use crate::operator::{Context, Fault, Port};
use crate::state::{State, Stored};
use anabranch_types::Millis;

/// The side, the time, whether it has been matched, and the stored event.
type Part<'a> = (u8, Millis, bool, &'a [u8]);

impl Movable for Join {
    fn tags(&self) -> [u8; 2] {
        [EVENTS, EVENTS + 1]
    }

    fn key_of(&mut self, stored: &[u8], state: &mut State) -> Result<Vec<u8>, Fault> {
        let slot = EventId::of_key(stored).map(|id| id.find(Port(stored[0] - EVENTS), state)).transpose()?;
        Ok(slot.and_then(|slot| state.get::<Event>(slot)?.key()).unwrap_or_default().to_vec())
    }

    fn take_out(&mut self, stored: &[u8], cx: &mut Context<'_>) -> Result<Vec<Vec<u8>>, Fault> {
        let (port, id) = (Port(stored[0] - EVENTS), EventId::of_key(stored).ok_or_else(|| damaged(cx))?);
        let (state, mut bytes) = (cx.state_mut(), Vec::new());
        let slot = id.find(port, state)?;
        let Some(event) = state.take::<Event>(slot) else { return Ok(Vec::new()) };
        id.find_horizon(port, state).map(|slot| state.take::<Time>(slot))?;
        let is_matched = self.index.remove(port, event.key().unwrap_or_default(), id, state)?.unwrap_or(true);
        self.ledger.unmatched[usize::from(port.0)] -= u64::from(!is_matched);
        self.ledger.save(state)?;
        event.encode(&mut bytes);
        let part: Part<'_> = (port.0, id.time, is_matched, &bytes);
        Ok(vec![encode(&part)])
    }

    /// It is paired with the events that come from now on, and not with those that the new key already has.
    fn take_in(&mut self, key: &[u8], part: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
        let (side, time, is_matched, event): Part<'_> = postcard::from_bytes(part).map_err(|_| damaged(cx))?;
        let event = Event::with_key(key, event).filter(|_| side < 2).ok_or_else(|| damaged(cx))?;
        let (own, id, state) = (usize::from(side), EventId { time, number: self.ledger.events }, cx.state_mut());
        self.index.add(Port(side), key, id, is_matched, state)?;
        id.find(Port(side), state).map(|slot| state.put(slot, event))?;
        (self.sweeps[own], self.unmatched_from[own]) = (Sweep::new(EVENTS + side), self.unmatched_from[own].min(id));
        self.ledger.events += 1;
        self.ledger.unmatched[own] += u64::from(!is_matched);
        Ok(self.ledger.save(state)?)
    }
}
