//! The kinds of window: which windows take a record, and how each kind is stored and closed.
//!
//! One time identifies a window: the start on the local clock for a fixed window, the start for a session, and the end
//! for a sliding window. Windows close in the order of their results' times, a bounded number at once.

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
use super::results::WindowBounds;
use crate::operator::Advance;
use crate::record::{Timestamp, ValueError};
use crate::state::{State, StateError};
use anabranch_types::{Millis, Watermark};

/// Beyond every time that a window can have, and far enough from the ends of `i64` to add durations to.
const FAR_FUTURE: Millis = 1 << 61;
/// The years 1 to 9999, in which bounds can be written.
const CALENDAR: std::ops::RangeInclusive<Millis> = -62_135_596_800_000..=253_402_300_799_999;

/// The `window` of an aggregate. Tumbling and hopping windows are both fixed.
#[derive(Clone, Debug)]
pub enum Window {
    Fixed(Grid),
    Session { gap: Millis, grace: Millis },
    Sliding { size: Millis, grace: Millis },
}

/// The first and the last of consecutive fixed windows. For other kinds, both are the record's time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WindowRange {
    pub first: Millis,
    pub last: Millis,
}

impl Window {
    /// The windows that take a record of this `time` at `watermark`. None if it is late.
    #[inline]
    pub(super) fn accepting(&self, time: Millis, watermark: Millis) -> Result<Option<WindowRange>, ValueError> {
        let (reach, grace) = match *self {
            Self::Fixed(ref grid) => return grid.accepting(time, watermark),
            Self::Session { grace, .. } => (0, grace),
            Self::Sliding { size, grace } => (size, grace),
        };
        check_calendar([time, time.saturating_sub(reach)])?;
        Ok((watermark <= time + grace).then_some(WindowRange { first: time, last: time }))
    }

    /// The bounds of the window known as `window`, whose newest record is at `newest`.
    pub(super) fn bounds(&self, window: Millis, newest: Millis) -> WindowBounds {
        match self {
            Self::Fixed(grid) => grid.bounds(window),
            Self::Session { .. } => WindowBounds { start: window, end: newest, last_instant: newest },
            Self::Sliding { size, .. } => WindowBounds { start: window - size, end: window, last_instant: window },
        }
    }
}

#[inline]
fn check_calendar(bounds: [Millis; 2]) -> Result<(), ValueError> {
    let beyond = bounds.into_iter().find(|bound| !CALENDAR.contains(bound));
    beyond.map_or(Ok(()), |bound| Timestamp::from_millis(bound).map(drop))
}

/// The time before which a record is late at `watermark`.
fn late_before(watermark: Millis, grace: Millis) -> Millis {
    watermark.clamp(-FAR_FUTURE, FAR_FUTURE) - grace
}

/// The outcome of an advance, when no result of the step can come before `earliest`, even from a record yet to arrive.
fn advance_up_to(watermark: Millis, earliest: Millis, done: bool) -> Advance {
    Advance {
        output_watermark: if done && watermark == Watermark::END.time { watermark } else { watermark.min(earliest) },
        done,
    }
}

/// The time before which windows are closed. It is stored and never goes back, so an edit to a longer `grace` reopens
/// no window.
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
