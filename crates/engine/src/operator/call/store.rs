//! What a processor stores for a key: its named values, and its timers.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::operator::handover::{MovableState, damaged, encode, report_dropped};
use crate::operator::queryable::{KeyFinder, QueryableState, StateRow, object};
use crate::operator::stored::StoredBytes;
use crate::operator::{OperatorContext, OperatorError};
use crate::record::{Value, WireKey, binary};
use crate::state::{CacheSlot, State, StateError, Stored, Timers};
use anabranch_types::Millis;

/// The tag of a named value. The length of the record's key, that key and the name follow.
const ENTRIES: u8 = 0;
/// The tag of a key's timers. The record's key follows.
const SCHEDULES: u8 = 1;

/// Where the value `name` of `key` is kept, as JSON.
pub fn entry_key(key: &[u8], name: &str) -> Vec<u8> {
    [&[ENTRIES][..], &(key.len() as u32).to_be_bytes(), key, name.as_bytes()].concat()
}

fn key_range(stored: &[u8]) -> std::ops::Range<usize> {
    let length = stored.get(1..).and_then(<[u8]>::first_chunk).map_or(0, |length| u32::from_be_bytes(*length));
    5..5 + length as usize
}

impl QueryableState for super::Call {
    fn tags(&self) -> &[u8] {
        &[ENTRIES]
    }

    fn key_range(&self) -> Option<KeyFinder> {
        Some(key_range)
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, OperatorError> {
        let name = Value::text(String::from_utf8_lossy(stored.get(key_range(stored).end..).unwrap_or_default()));
        let slot = state.find(stored, StoredBytes::decode)?;
        let value = state.get::<StoredBytes>(slot).map(|entry| crate::format::json::parse(&entry.0)).transpose()?;
        Ok(value.map(|value| object([("name", name), ("value", value)]).into()))
    }
}

/// What a handover moves to another key.
#[derive(Serialize, Deserialize)]
enum MovedPart {
    Entry { name: String, json: Vec<u8> },
    Timers(BTreeSet<Millis>),
}

impl MovableState for super::Call {
    fn tags(&self) -> [u8; 2] {
        [ENTRIES, SCHEDULES]
    }

    fn key_of(&mut self, stored: &[u8], _: &mut State) -> Result<Vec<u8>, OperatorError> {
        Ok(if stored[0] == ENTRIES { &stored[key_range(stored)] } else { &stored[1..] }.to_vec())
    }

    fn extract(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<Vec<Vec<u8>>, OperatorError> {
        let state = cx.state_mut();
        let part = if stored[0] == ENTRIES {
            let (name, slot) = (&stored[key_range(stored).end..], state.find(stored, StoredBytes::decode)?);
            state
                .take::<StoredBytes>(slot)
                .map(|entry| MovedPart::Entry { name: String::from_utf8_lossy(name).into(), json: entry.0 })
        } else {
            let schedule = KeyTimers::of(&stored[1..], state)?.cloned();
            KeyTimers::default().save(&stored[1..], &mut self.timers, state)?;
            schedule.map(|schedule| MovedPart::Timers(schedule.times))
        };
        Ok(part.iter().map(encode).collect())
    }

    /// Timers are merged. Of two values with one name, the one that is there stays.
    fn merge_part(&mut self, key: &[u8], part: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        match postcard::from_bytes(part).map_err(|_| damaged(cx))? {
            MovedPart::Entry { name, json } => {
                let slot = cx.state_mut().find(&entry_key(key, &name), StoredBytes::decode)?;
                if cx.state().get::<StoredBytes>(slot).is_some() {
                    return report_dropped(key, &object([(&name, crate::format::json::parse(&json)?)]), cx);
                }
                cx.state_mut().put(slot, StoredBytes(json));
            }
            MovedPart::Timers(times) => {
                let mut schedule = KeyTimers::of(key, cx.state_mut())?.cloned().unwrap_or_default();
                schedule.times.extend(times);
                schedule.save(key, &mut self.timers, cx.state_mut())?;
            }
        }
        Ok(())
    }
}

/// The times of one key's timers. Only the earliest is also among the state's [`Timers`].
#[derive(Clone, Default)]
pub struct KeyTimers {
    pub times: BTreeSet<Millis>,
    /// For what the timers emit.
    pub wire_key: Option<Box<WireKey>>,
}

impl KeyTimers {
    pub fn of<'a>(key: &[u8], state: &'a mut State) -> Result<Option<&'a Self>, StateError> {
        Self::find(key, state).map(|slot| state.get(slot))
    }

    /// Replaces the schedule of `key`.
    pub fn save(self, key: &[u8], timers: &mut Timers, state: &mut State) -> Result<(), StateError> {
        let slot = Self::find(key, state)?;
        let (old, new) = (state.get::<Self>(slot).and_then(Self::earliest), self.earliest());
        if old != new {
            old.map_or(Ok(()), |time| timers.cancel(state, time, key))?;
            new.map_or(Ok(()), |time| timers.set(state, time, key))?;
        }
        match new {
            Some(_) => state.put(slot, self),
            None => drop(state.take::<Self>(slot)),
        }
        Ok(())
    }

    pub fn earliest(&self) -> Option<Millis> {
        self.times.first().copied()
    }

    fn find(key: &[u8], state: &mut State) -> Result<CacheSlot, StateError> {
        state.find(&[&[SCHEDULES], key].concat(), Self::decode)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (times, mut rest) = postcard::take_from_bytes(bytes).ok()?;
        Some(Self { times, wire_key: WireKey::read(&mut rest)? })
    }
}

impl Stored for KeyTimers {
    fn encode(&self, out: &mut Vec<u8>) {
        binary::put(&self.times, out);
        WireKey::write(self.wire_key.as_deref(), out);
    }

    fn size_bytes(&self) -> usize {
        // A tree has a node of 11 places at least, and may be half empty.
        let times = (2 * self.times.len()).max(11) * size_of::<Millis>();
        size_of::<Self>() + times + self.wire_key.as_deref().map_or(0, WireKey::memory_bytes)
    }
}
