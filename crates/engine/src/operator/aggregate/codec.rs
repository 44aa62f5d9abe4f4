//! The layout of an aggregate's state: its tags, the keys of windowed groups, and small values stored under a tag
//! alone.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::operator::stored::StoredBytes;
use crate::record::binary;
use crate::state::{State, StateError, sortable_time, split_sortable_time};
use anabranch_types::Millis;

// The first byte of a key in the state. The numbers are never reused.

/// The time before which windows are closed.
pub const FRONTIER: u8 = 0;
/// A group. Its key follows or, with windows, the rest of a [`WindowedKey`].
pub const GROUPS: u8 = 1;
/// Whether every group has a timer for its `ttl`.
pub const ALL_TIMED: u8 = 2;
/// The counts of pages and arrivals, and the pages that are yet to be freed.
pub const METADATA: u8 = 3;
/// A page of a large bag. The page's number follows.
pub const PAGES: u8 = 4;
/// Whether hopping windows may have slices stored.
pub const HAS_SLICES: u8 = 5;
/// The times of a group's sessions or sliding slices. The group's key follows.
pub const TIMELINES: u8 = 6;
/// How far sliding windows have given their last results.
pub const EMITTED_TO: u8 = 7;
/// What a row has contributed to its group. The row's key follows. These are in a state of their own.
pub const ROWS: u8 = 8;
/// The history of the aggregate calls that the state has had.
pub const FIELD_HISTORY: u8 = 9;

/// The stored key of a group or a slice in one window. Keys sort by window, then phase, then group, which is the order
/// in which closing must deal with them.
#[derive(Clone, Copy)]
pub struct WindowedKey<'a> {
    pub window: Millis,
    pub phase: WindowPhase,
    pub key: &'a [u8],
}

/// What is stored under a [`WindowedKey`]. Only hopping windows under `emit: final` have entering and leaving slices.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WindowPhase {
    /// A slice that counts from this window to the one at `last`.
    Entering {
        last: Millis,
    },
    Group,
    /// A slice that has counted since the window at `first`, and ends with this one.
    Leaving {
        first: Millis,
    },
}

impl<'a> WindowedKey<'a> {
    /// The length of the prefix that all keys of one window and phase share.
    pub const PHASE_BYTES: usize = 10;

    pub fn group(window: Millis, key: &'a [u8]) -> Self {
        Self { window, phase: WindowPhase::Group, key }
    }

    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        out.clear();
        out.push(GROUPS);
        out.extend_from_slice(&sortable_time(self.window));
        match self.phase {
            WindowPhase::Entering { last } => out.extend([0].into_iter().chain(sortable_time(last))),
            WindowPhase::Group => out.push(1),
            WindowPhase::Leaving { first } => out.extend([2].into_iter().chain(sortable_time(first))),
        }
        out.extend_from_slice(self.key);
    }

    /// Decodes a stored key. Given a bound from [`Self::before`], it yields that bound's window.
    pub fn read(stored: &'a [u8]) -> Self {
        let (window, rest) = stored.get(1..).and_then(split_sortable_time).unwrap_or_default();
        let (phase, rest) = rest.split_first().unwrap_or((&1, rest));
        match (phase, split_sortable_time(rest)) {
            (0, Some((last, key))) => Self { window, phase: WindowPhase::Entering { last }, key },
            (2, Some((first, key))) => Self { window, phase: WindowPhase::Leaving { first }, key },
            _ => Self::group(window, rest),
        }
    }

    /// Sorts before all that is stored for `window`, and after all for earlier ones.
    pub fn before(window: Millis) -> Vec<u8> {
        [&[GROUPS][..], &sortable_time(window)].concat()
    }
}

/// Reads the one value whose whole key is `name`.
pub fn load<T: DeserializeOwned>(state: &mut State, name: u8) -> Result<Option<T>, StateError> {
    let slot = state.find(&[name], |bytes| take::<T>(&mut &*bytes).and(StoredBytes::decode(bytes)))?;
    Ok(state.get::<StoredBytes>(slot).and_then(|encoded| take(&mut &encoded.0[..])))
}

pub fn save(state: &mut State, name: u8, value: &impl Serialize) -> Result<(), StateError> {
    let (slot, mut bytes) = (state.find(&[name], StoredBytes::decode)?, Vec::new());
    put(value, &mut bytes);
    state.put(slot, StoredBytes(bytes));
    Ok(())
}

#[inline]
pub fn put(value: &impl Serialize, out: &mut Vec<u8>) {
    binary::put(value, out);
}

#[inline]
pub fn take<'a, T: Deserialize<'a>>(input: &mut &'a [u8]) -> Option<T> {
    let (value, rest) = postcard::take_from_bytes(input).ok()?;
    *input = rest;
    Some(value)
}
