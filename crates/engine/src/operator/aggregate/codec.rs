//! The keys of an aggregate's state, and small values that it stores whole.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::operator::stored::Encoded;
use crate::record::binary;
use crate::state::{State, StateError, ordered, unordered};
use anabranch_types::Millis;

// The first byte of a key in the state. The numbers are never reused.

/// The time before which windows are closed.
pub const FRONTIER: u8 = 0;
/// Then the group's key or, with a window, a [`Place`].
pub const GROUPS: u8 = 1;
/// Whether every group has a timer for its `ttl`.
pub const ALL_TIMED: u8 = 2;
/// The counts of pages and arrivals, and the pages that are yet to be freed.
pub const LEDGER: u8 = 3;
/// Then the number of a large bag's page.
pub const PAGES: u8 = 4;
/// Whether hopping windows may have slices stored.
pub const HAS_SLICES: u8 = 5;
/// Then the group's key: the times of its sessions or sliding slices.
pub const TIMELINES: u8 = 6;
/// How far sliding windows have given their last results.
pub const EMITTED_TO: u8 = 7;
/// Then a row's key: what it gave to its group. These are in a state of their own.
pub const ROWS: u8 = 8;
/// Every call that the state has had.
pub const ERAS: u8 = 9;

/// Where something of a window is stored. Places sort in the order in which closing deals with them.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub window: Millis,
    pub phase: Phase,
    pub key: &'a [u8],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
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

impl<'a> Place<'a> {
    /// The length of what all places of one window and phase have in common.
    pub const PHASE_BYTES: usize = 10;

    pub fn group(window: Millis, key: &'a [u8]) -> Self {
        Self { window, phase: Phase::Group, key }
    }

    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        out.clear();
        out.push(GROUPS);
        out.extend_from_slice(&ordered(self.window));
        match self.phase {
            Phase::Entering { last } => out.extend([0].into_iter().chain(ordered(last))),
            Phase::Group => out.push(1),
            Phase::Leaving { first } => out.extend([2].into_iter().chain(ordered(first))),
        }
        out.extend_from_slice(self.key);
    }

    /// Reads a stored key. A bound of a scan gives its window.
    pub fn read(stored: &'a [u8]) -> Self {
        let (window, rest) = stored.get(1..).and_then(unordered).unwrap_or_default();
        let (phase, rest) = rest.split_first().unwrap_or((&1, rest));
        match (phase, unordered(rest)) {
            (0, Some((last, key))) => Self { window, phase: Phase::Entering { last }, key },
            (2, Some((first, key))) => Self { window, phase: Phase::Leaving { first }, key },
            _ => Self::group(window, rest),
        }
    }

    /// Sorts before all that is stored for `window`, and after all for earlier ones.
    pub fn before(window: Millis) -> Vec<u8> {
        [&[GROUPS][..], &ordered(window)].concat()
    }
}

/// Reads the one value whose whole key is `name`.
pub fn load<T: DeserializeOwned>(state: &mut State, name: u8) -> Result<Option<T>, StateError> {
    let slot = state.find(&[name], |bytes| take::<T>(&mut &*bytes).and(Encoded::decode(bytes)))?;
    Ok(state.get::<Encoded>(slot).and_then(|encoded| take(&mut &encoded.0[..])))
}

pub fn save(state: &mut State, name: u8, value: &impl Serialize) -> Result<(), StateError> {
    let (slot, mut bytes) = (state.find(&[name], Encoded::decode)?, Vec::new());
    put(value, &mut bytes);
    state.put(slot, Encoded(bytes));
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
