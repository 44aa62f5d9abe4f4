//! The kinds of window: which of them take a record, and how each is kept and closed.
//!
//! A window is known by one time: a fixed one by its start on the local clock, a session by its start, and a sliding
//! one by its end. Windows close in the order of their results' times, a bounded number at once.

mod fixed;
mod grid;
mod session;
mod sliding;
mod times;
mod zone;

pub(super) use fixed::Fixed;
pub use grid::Grid;
pub(super) use session::Sessions;
pub(super) use sliding::Sliding;

use super::codec::{FRONTIER, load, save};
use super::results::Bounds;
use crate::operator::Advance;
use crate::record::{Timestamp, ValueError};
use crate::state::{State, StateError};
use anabranch_types::{Millis, Watermark};

/// Beyond every time that a window can have, and far enough from the ends of `i64` to add durations to.
const FAR: Millis = 1 << 61;
/// The years 1 to 9999, in which bounds can be written.
const CALENDAR: std::ops::RangeInclusive<Millis> = -62_135_596_800_000..=253_402_300_799_999;

#[derive(Clone, Debug)]
pub enum Window {
    Fixed(Grid),
    Session { gap: Millis, grace: Millis },
    Sliding { size: Millis, grace: Millis },
}

/// The first and the last of consecutive fixed windows. For other kinds, both are the record's time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub first: Millis,
    pub last: Millis,
}

impl Window {
    /// The windows that take a record of this `time` at `watermark`. None if it is late.
    #[inline]
    pub(super) fn accepting(&self, time: Millis, watermark: Millis) -> Result<Option<Span>, ValueError> {
        let (reach, grace) = match *self {
            Self::Fixed(ref grid) => return grid.accepting(time, watermark),
            Self::Session { grace, .. } => (0, grace),
            Self::Sliding { size, grace } => (size, grace),
        };
        check_calendar([time, time.saturating_sub(reach)])?;
        Ok((watermark <= time + grace).then_some(Span { first: time, last: time }))
    }

    /// The bounds of the window known as `window`, whose newest record is at `newest`.
    pub(super) fn bounds(&self, window: Millis, newest: Millis) -> Bounds {
        match self {
            Self::Fixed(grid) => grid.bounds(window),
            Self::Session { .. } => Bounds { start: window, end: newest, last_instant: newest },
            Self::Sliding { size, .. } => Bounds { start: window - size, end: window, last_instant: window },
        }
    }
}

#[inline]
fn check_calendar(bounds: [Millis; 2]) -> Result<(), ValueError> {
    let beyond = bounds.into_iter().find(|bound| !CALENDAR.contains(bound));
    beyond.map_or(Ok(()), |bound| Timestamp::from_millis(bound).map(drop))
}

/// The time before which a record is late at `watermark`.
fn less_grace(watermark: Millis, grace: Millis) -> Millis {
    watermark.clamp(-FAR, FAR) - grace
}

/// What a step passes on when no result of its own can come before `earliest`, even from a record yet to arrive.
fn passing(watermark: Millis, earliest: Millis, done: bool) -> Advance {
    Advance { passed: if done && watermark == Watermark::END.time { watermark } else { watermark.min(earliest) }, done }
}

/// Nothing is taken for a time before this. It is stored, so that a longer `grace` reopens no window.
#[derive(Clone)]
struct Frontier(Millis);

impl Frontier {
    fn open(&mut self, state: &mut State) -> Result<(), StateError> {
        self.0 = load(state, FRONTIER)?.unwrap_or(self.0);
        Ok(())
    }

    fn raise(&mut self, time: Millis, state: &mut State) -> Result<(), StateError> {
        if time <= self.0 {
            return Ok(());
        }
        self.0 = time;
        save(state, FRONTIER, &time)
    }
}
