//! One group in one window, as the store holds it.

use std::sync::Arc;

use super::codec::{put, take};
use super::summary::{CompiledCall, Summary};
use crate::state::{CacheSlot, State, StateError, Stored, Timers};
use anabranch_types::{Millis, Name};

/// The stored aggregate of one key, in one window if there are windows.
pub struct Group {
    pub summary: Summary,
    /// For a hopping window: the sum of the slices that cover the window, handed on from the window before.
    pub carried: Option<Box<Summary>>,
    /// Over rows: for each sending task, the number of its first contribution to this group. Earlier contributions went
    /// to a group with this key that has expired, so their retractions are ignored.
    pub since: Vec<(u32, u64)>,
    /// The time that the group's timer is set for. It may be older than the summary's time, and is set again when it
    /// fires.
    pub timer: Option<Millis>,
    /// Whether an update has been emitted.
    pub emitted: bool,
    /// The flows whose filters hide the group's row.
    pub hidden_in: Vec<Name>,
    /// The time of an update that is yet to be emitted. There is none when an epoch is sealed.
    pub pending: Option<Millis>,
    /// The [fields version](super::field_history) of the group's summaries.
    pub fields_version: u32,
    calls: Arc<[CompiledCall]>,
}

impl Group {
    pub fn empty(calls: &Arc<[CompiledCall]>, fields_version: u32) -> Self {
        let (carried, since, timer, emitted, hidden_in, pending) = Default::default();
        Self {
            summary: Summary::empty(calls),
            carried,
            since,
            timer,
            emitted,
            hidden_in,
            pending,
            fields_version,
            calls: calls.clone(),
        }
    }

    pub fn decode(mut bytes: &[u8], calls: &Arc<[CompiledCall]>) -> Option<Self> {
        let mut group = Self::empty(calls, 0);
        (group.timer, group.emitted, group.hidden_in, group.since, group.fields_version) = take(&mut bytes)?;
        group.summary.decode(calls, &mut bytes)?;
        if !bytes.is_empty() {
            group.carried = Some(Summary::decoded(calls, &mut bytes)?.into());
        }
        Some(group)
    }

    /// Makes sure that the group in `slot` has a timer. A newer record leaves it alone, which saves two writes.
    pub fn ensure_timer(slot: CacheSlot, timers: &mut Timers, state: &mut State) -> Result<(), StateError> {
        let Some(group) = state.get_mut::<Self>(slot).filter(|group| group.timer.is_none()) else { return Ok(()) };
        let time = *group.timer.insert(group.summary.time);
        let key = state.key(slot).clone();
        timers.set(state, time, &key)
    }

    pub fn cancel_timer(slot: CacheSlot, timers: &mut Timers, state: &mut State) -> Result<(), StateError> {
        let Some(time) = state.get_mut::<Self>(slot).and_then(|group| group.timer.take()) else { return Ok(()) };
        let key = state.key(slot).clone();
        timers.cancel(state, time, &key)
    }
}

impl Stored for Group {
    fn encode(&self, out: &mut Vec<u8>) {
        put(&(self.timer, self.emitted, &self.hidden_in, &self.since, self.fields_version), out);
        self.summary.encode(&self.calls, out);
        self.carried.iter().for_each(|carried| carried.encode(&self.calls, out));
    }

    fn touch(&self, depth: u8) -> usize {
        match depth {
            0 => {
                let flags = [self.timer.is_some(), self.pending.is_some(), self.emitted, self.carried.is_some()];
                flags.into_iter().map(usize::from).sum::<usize>()
                    ^ self.summary.by.len()
                    ^ self.summary.records as usize
            }
            1 => self.summary.is_flat().into(),
            _ => 0,
        }
    }

    fn size_bytes(&self) -> usize {
        let carried = self.carried.as_ref().map_or(0, |carried| size_of::<Summary>() + carried.size_bytes());
        size_of::<Self>()
            + self.summary.size_bytes()
            + carried
            + size_of_val(&*self.hidden_in)
            + size_of_val(&*self.since)
    }
}
