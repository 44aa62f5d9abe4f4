//! Event-time timers, kept among a state's keys so that they commit, move and restore with it.

use super::{Blob, State, StateError};
use anabranch_types::Millis;

/// The first byte of a timer's key. The time and the owner's key follow.
const TIMERS: u8 = 254;

/// Encodes a time so that the bytes sort in the order of the times, negative ones included.
pub fn sortable_time(time: Millis) -> [u8; 8] {
    (time ^ Millis::MIN).to_be_bytes()
}

/// Splits off a time that [`sortable_time`] wrote.
pub fn split_sortable_time(bytes: &[u8]) -> Option<(Millis, &[u8])> {
    let (time, rest) = bytes.split_first_chunk()?;
    Some((Millis::from_be_bytes(*time) ^ Millis::MIN, rest))
}

/// A view of one state's timers. It caches only a lower bound on the earliest timer, so a new view is always correct.
#[derive(Clone, Default)]
pub struct Timers {
    /// No timer's key sorts before this. None until the first call of `due`.
    floor: Option<Blob>,
}

impl Timers {
    pub fn set(&mut self, state: &mut State, time: Millis, key: &[u8]) -> Result<(), StateError> {
        let timer = timer_key(time, key);
        let slot = state.find(&timer, |_| Some(()))?;
        state.put(slot, ());
        self.floor = self.floor.take().map(|floor| floor.min(timer));
        Ok(())
    }

    pub fn cancel(&mut self, state: &mut State, time: Millis, key: &[u8]) -> Result<(), StateError> {
        let slot = state.find(&timer_key(time, key), |_| Some(()))?;
        state.take::<()>(slot);
        Ok(())
    }

    /// The first `limit` timers at or before `until`, in order. They stay set until they are cancelled.
    pub fn due(&mut self, state: &mut State, until: Millis, limit: usize) -> Result<Vec<(Millis, Blob)>, StateError> {
        let floor = self.floor.get_or_insert_with(|| timer_key(Millis::MIN, &[]));
        if split_sortable_time(&floor[1..]).is_none_or(|(earliest, _)| earliest > until) {
            return Ok(Vec::new());
        }
        let end = [TIMERS + 1];
        let timers = state.keys(floor, &end, limit)?;
        // The next scan starts here, and so skips the tombstones of the timers that have already fired.
        *floor = timers.first().cloned().unwrap_or_else(|| end[..].into());
        let parsed = timers.iter().filter_map(|timer| split_sortable_time(&timer[1..]));
        Ok(parsed.take_while(|(time, _)| *time <= until).map(|(time, key)| (time, key.into())).collect())
    }
}

fn timer_key(time: Millis, key: &[u8]) -> Blob {
    [&[TIMERS][..], &sortable_time(time), key].concat().into()
}
