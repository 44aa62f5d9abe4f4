//! The versions of a table's rows, by event time.
//!
//! A key's newest version is stored under the key alone, because most events want that version. Older versions sort
//! newest first, so the version for any time is the first result of a scan. A timer at a version's time frees the
//! versions before it.
//!
//! A delete with no event time of its own has only an estimated time, so at first it is just a note on the newest
//! version. It becomes a version when a later one follows. It is withdrawn if the row is put back with a time that
//! shows the estimate to be too late.

use serde::{Deserialize, Serialize};

use super::slot::{TypedSlot, length_of};
use super::versioned::{NEWEST, OLDER};
use crate::operator::queryable::{QueryableState, StateRow, instant, object};
use crate::operator::scan::{SCAN_KEYS, after};
use crate::operator::stored::PostcardValue;
use crate::operator::{OperatorContext, OperatorError};
use crate::record::Value;
use crate::state::{State, StateError, Timers, sortable_time, split_sortable_time};
use anabranch_types::Millis;

#[derive(Serialize, Deserialize)]
struct NewestVersion {
    time: Millis,
    /// No version is older than this. Scans stop here, because passing over deleted keys still costs time on disk.
    oldest: Millis,
    /// Null for a delete.
    value: Value,
    /// The estimated time of a delete that came after this version.
    end: Option<Millis>,
}

impl PostcardValue for NewestVersion {
    fn heap_bytes(&self) -> usize {
        self.value.memory_bytes()
    }
}

/// A version on its way to another key.
#[derive(Serialize, Deserialize)]
pub struct Version {
    time: Millis,
    value: Value,
    end: Option<Millis>,
}

#[derive(Clone, Default)]
pub struct Versions {
    timers: Timers,
    buffer: Vec<u8>,
}

impl QueryableState for Versions {
    fn tags(&self) -> &[u8] {
        &[NEWEST]
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, OperatorError> {
        let newest = TypedSlot::<NewestVersion>::find(stored, state)?.get(state);
        let newest =
            newest.map(|newest| newest.end.map_or((newest.time, newest.value.clone()), |end| (end, Value::Null)));
        Ok(newest.map(|(time, value)| object([("time", instant(time)), ("value", value)]).into()))
    }
}

impl Versions {
    /// Deletes the row at about `time`, but after its newest version.
    pub fn end(&mut self, key: &[u8], time: Millis, state: &mut State) -> Result<(), StateError> {
        let slot = TypedSlot::<NewestVersion>::at(NEWEST, &[key], &mut self.buffer, state)?;
        let is_there = |newest: &&mut NewestVersion| newest.end.is_none() && !newest.value.is_null();
        let Some(newest) = slot.get_mut(state).filter(is_there) else { return Ok(()) };
        let end = *newest.end.insert(time.max(newest.time.saturating_add(1)));
        self.timers.set(state, end, key)
    }

    /// Adds a version. Of two versions with the same time, the one that arrives later counts.
    pub fn put(&mut self, key: &[u8], time: Millis, value: Value, state: &mut State) -> Result<(), StateError> {
        let slot = TypedSlot::<NewestVersion>::at(NEWEST, &[key], &mut self.buffer, state)?;
        if let Some(newest) = slot.get_mut(state)
            && let Some(end) = newest.end.take()
        {
            if time < newest.time {
                // The deleted version must not come back for having the higher time.
                newest.value = value.clone();
            }
            if time > end { self.insert(key, end, Value::Null, state) } else { self.timers.cancel(state, end, key) }?;
        }
        self.insert(key, time, value, state)
    }

    fn insert(&mut self, key: &[u8], time: Millis, value: Value, state: &mut State) -> Result<(), StateError> {
        let slot = TypedSlot::<NewestVersion>::at(NEWEST, &[key], &mut self.buffer, state)?;
        let (newest, frees_at) = match slot.take(state) {
            Some(newest) if time < newest.time => {
                TypedSlot::find(&older_key(key, time), state)?.put(value, state);
                (NewestVersion { oldest: newest.oldest.min(time), ..newest }, Some(time.max(newest.oldest)))
            }
            Some(replaced) if time > replaced.time => {
                TypedSlot::find(&older_key(key, replaced.time), state)?.put(replaced.value, state);
                (NewestVersion { time, oldest: replaced.oldest, value, end: None }, Some(time))
            }
            same_time => {
                let frees_at = value.is_null().then_some(time);
                (
                    NewestVersion {
                        time,
                        oldest: same_time.map_or(time, |replaced| replaced.oldest),
                        value,
                        end: None,
                    },
                    frees_at,
                )
            }
        };
        slot.put(newest, state);
        frees_at.map_or(Ok(()), |time| self.timers.set(state, time, key))
    }

    /// The row as it was at `time`.
    pub fn get(&mut self, key: &[u8], time: Millis, state: &mut State) -> Result<Option<Value>, StateError> {
        let value = match TypedSlot::<NewestVersion>::at(NEWEST, &[key], &mut self.buffer, state)?.get(state) {
            Some(newest) if newest.end.is_some_and(|end| end <= time) => None,
            Some(newest) if newest.time <= time => Some(newest.value.clone()),
            Some(&NewestVersion { oldest, .. }) if oldest <= time => {
                match state.keys(&older_key(key, time), &past(key, oldest), 1)?.first() {
                    Some(version) => TypedSlot::<Value>::find(version, state)?.get(state).cloned(),
                    None => None,
                }
            }
            _ => None,
        };
        Ok(value.filter(|value| !value.is_null()))
    }

    /// The key of the row that the version under `stored` is of.
    pub fn key_of(stored: &[u8]) -> &[u8] {
        if stored[0] == NEWEST { &stored[1..] } else { &stored[3..stored.len() - size_of::<Millis>()] }
    }

    /// Takes out the version under `stored`. Its timer stays, and will find nothing to free.
    pub fn extract(stored: &[u8], state: &mut State) -> Result<Option<Version>, StateError> {
        if stored[0] == NEWEST {
            let newest = TypedSlot::<NewestVersion>::find(stored, state)?.take(state);
            return Ok(newest.map(|NewestVersion { time, value, end, .. }| Version { time, value, end }));
        }
        let time = split_sortable_time(&stored[stored.len() - size_of::<Millis>()..]).map(|(inverted, _)| !inverted);
        let value = TypedSlot::<Value>::find(stored, state)?.take(state);
        Ok(time.zip(value).map(|(time, value)| Version { time, value, end: None }))
    }

    /// Adds a version of another key. If the newest has its time, that stays, since the table has chosen it.
    pub fn merge_part(&mut self, key: &[u8], version: Version, state: &mut State) -> Result<(), StateError> {
        let Version { time, value, end } = version;
        match TypedSlot::<NewestVersion>::at(NEWEST, &[key], &mut self.buffer, state)?
            .get(state)
            .map(|newest| newest.time)
        {
            Some(newest) if time == newest => Ok(()),
            Some(newest) if time < newest => {
                self.insert(key, time, value, state)?;
                end.filter(|end| *end < newest).map_or(Ok(()), |end| self.insert(key, end, Value::Null, state))
            }
            _ => {
                self.put(key, time, value, state)?;
                end.map_or(Ok(()), |end| self.end(key, end, state))
            }
        }
    }

    /// Frees what no event from `horizon` on can see. Returns false if the quota ran out.
    pub fn free(&mut self, horizon: Millis, cx: &mut OperatorContext<'_>) -> Result<bool, StateError> {
        loop {
            let limit = cx.quota_left().clamp(1, SCAN_KEYS);
            let due = self.timers.due(cx.state_mut(), horizon, limit)?;
            if due.is_empty() || cx.quota_left() == 0 {
                return Ok(due.is_empty());
            }
            for (time, key) in due {
                cx.spend_quota();
                self.timers.cancel(cx.state_mut(), time, &key)?;
                self.free_before(&key, time, cx.state_mut())?;
            }
        }
    }

    fn free_before(&mut self, key: &[u8], time: Millis, state: &mut State) -> Result<(), StateError> {
        let slot = TypedSlot::<NewestVersion>::at(NEWEST, &[key], &mut self.buffer, state)?;
        let Some(newest) = slot.get_mut(state) else { return Ok(()) };
        let (oldest, is_gone) =
            (newest.oldest, newest.time == time && newest.value.is_null() || newest.end == Some(time));
        newest.oldest = oldest.max(time);
        // Timers fire in order, so this is one version unless some came after their time had passed.
        for version in state.keys(&past(key, time), &past(key, oldest), usize::MAX)? {
            TypedSlot::<Value>::find(&version, state)?.take(state);
        }
        if is_gone {
            slot.take(state);
        }
        Ok(())
    }
}

fn older_key(key: &[u8], time: Millis) -> Vec<u8> {
    [&[OLDER][..], &length_of(key), key, &sortable_time(!time)].concat()
}

/// Sorts after the version at `time`, and before all older ones.
fn past(key: &[u8], time: Millis) -> Vec<u8> {
    after(&older_key(key, time))
}
