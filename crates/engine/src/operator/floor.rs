//! Keeps the result of a timer from being late, when the timer was behind the watermark from the start.
//!
//! An old event or an edit can set such a timer. The windows of its time may have closed further on, so its result is
//! dated at the watermark instead. Where no later step follows time, nothing can be late, and it keeps the timer's time.

use super::stored::Time;
use super::{Context, OrderUse};
use crate::state::{State, StateError};
use anabranch_types::{Millis, Watermark};

/// Its whole key in the state.
const FLOOR: u8 = 252;

/// The highest watermark that a step has passed on, if any later step follows time.
#[derive(Clone, Default)]
pub struct Floor(Option<Millis>);

impl Floor {
    pub fn new(is_needed: bool) -> Self {
        Self(is_needed.then_some(Millis::MIN))
    }

    pub fn open(&mut self, state: &mut State) -> Result<(), StateError> {
        if let Some(floor) = &mut self.0 {
            let slot = state.find(&[FLOOR], Time::decode)?;
            *floor = state.get::<Time>(slot).map_or(Millis::MIN, |passed| passed.0);
        }
        Ok(())
    }

    /// Whether a timer that is set behind `watermark` must fire at once. Left for later, its time would depend on where
    /// a slice ends, and in event-time order its result would come before the event that set it.
    pub fn applies_at(&self, watermark: Millis, cx: &Context<'_>) -> bool {
        (self.0.is_some() || cx.order_use() != OrderUse::None) && watermark != Watermark::END.time
    }

    /// The time for the result of a timer at `time`, with the `watermark` if the timer fires as it is set.
    pub fn lift(&self, time: Millis, watermark: Option<Millis>) -> Millis {
        self.0.map_or(time, |floor| floor.max(time).max(watermark.unwrap_or(time)))
    }

    pub fn raise(&mut self, passed: Millis, state: &mut State) -> Result<(), StateError> {
        if self.0.is_some_and(|floor| floor < passed) && passed != Watermark::END.time {
            self.0 = Some(passed);
            let slot = state.find(&[FLOOR], Time::decode)?;
            state.get_or_put(slot, || Time(passed)).0 = passed;
        }
        Ok(())
    }
}
