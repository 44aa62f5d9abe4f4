//! A join's part in a handover: takes a buffered event out of the state, and buffers it under another key.

use super::event::{BufferedEvent, EventId};
use super::{EVENTS, Join};
use crate::operator::expiry_scan::ExpiryScan;
use crate::operator::handover::{MovableState, damaged, encode};
use crate::operator::stored::StoredTime;
use crate::operator::{OperatorContext, OperatorError, Port};
use crate::state::{State, Stored};
use anabranch_types::Millis;

/// The side, the time, whether it has been matched, and the stored event.
type Part<'a> = (u8, Millis, bool, &'a [u8]);

impl MovableState for Join {
    fn tags(&self) -> [u8; 2] {
        [EVENTS, EVENTS + 1]
    }

    fn key_of(&mut self, stored: &[u8], state: &mut State) -> Result<Vec<u8>, OperatorError> {
        let slot = EventId::of_key(stored).map(|id| id.find(Port(stored[0] - EVENTS), state)).transpose()?;
        Ok(slot.and_then(|slot| state.get::<BufferedEvent>(slot)?.key()).unwrap_or_default().to_vec())
    }

    fn extract(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<Vec<Vec<u8>>, OperatorError> {
        let (port, id) = (Port(stored[0] - EVENTS), EventId::of_key(stored).ok_or_else(|| damaged(cx))?);
        let (state, mut bytes) = (cx.state_mut(), Vec::new());
        let slot = id.find(port, state)?;
        let Some(event) = state.take::<BufferedEvent>(slot) else { return Ok(Vec::new()) };
        id.find_horizon(port, state).map(|slot| state.take::<StoredTime>(slot))?;
        let is_matched = self.index.remove(port, event.key().unwrap_or_default(), id, state)?.unwrap_or(true);
        self.metadata.unmatched[usize::from(port.0)] -= u64::from(!is_matched);
        self.metadata.save(state)?;
        event.encode(&mut bytes);
        let part: Part<'_> = (port.0, id.time, is_matched, &bytes);
        Ok(vec![encode(&part)])
    }

    /// The moved event is paired with the events that come from now on, but not with those that the new key already
    /// has.
    fn merge_part(&mut self, key: &[u8], part: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (side, time, is_matched, event): Part<'_> = postcard::from_bytes(part).map_err(|_| damaged(cx))?;
        let event = BufferedEvent::with_key(key, event).filter(|_| side < 2).ok_or_else(|| damaged(cx))?;
        let (own, id, state) = (usize::from(side), EventId { time, number: self.metadata.events }, cx.state_mut());
        self.index.add(Port(side), key, id, is_matched, state)?;
        id.find(Port(side), state).map(|slot| state.put(slot, event))?;
        (self.expiry_scans[own], self.unmatched_from[own]) =
            (ExpiryScan::new(EVENTS + side), self.unmatched_from[own].min(id));
        self.metadata.events += 1;
        self.metadata.unmatched[own] += u64::from(!is_matched);
        Ok(self.metadata.save(state)?)
    }
}
