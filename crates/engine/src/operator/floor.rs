//! Keeps a timer's result from being late when the timer was already behind the watermark as it was set.
//!
//! An old event or an edit can set such a timer. Downstream windows for the timer's time may have closed, so the result
//! gets the watermark's time instead. If no later step uses event time, nothing can be late, and the result keeps the
//! timer's time.

use super::stored::StoredTime;
use super::{OperatorContext, OrderUse};
use crate::state::{State, StateError};
use anabranch_types::{Millis, Watermark};

/// The whole key of the floor in the step's state.
const FLOOR: u8 = 252;

/// The highest watermark that a step has passed on, and so the earliest time for its results. None if no later step
/// uses event time.
#[derive(Clone, Default)]
pub struct ResultTimeFloor(Option<Millis>);

impl ResultTimeFloor {
    pub fn new(is_needed: bool) -> Self {
        Self(is_needed.then_some(Millis::MIN))
    }

    pub fn open(&mut self, state: &mut State) -> Result<(), StateError> {
        if let Some(floor) = &mut self.0 {
            let slot = state.find(&[FLOOR], StoredTime::decode)?;
            *floor = state.get::<StoredTime>(slot).map_or(Millis::MIN, |output_watermark| output_watermark.0);
        }
        Ok(())
    }

    /// Whether a timer that is set behind `watermark` must fire at once. If it fired later, its result's time would
    /// depend on where a slice ends, and in event-time order the result would come before the event that set it.
    pub fn fires_at_once(&self, watermark: Millis, cx: &OperatorContext<'_>) -> bool {
        (self.0.is_some() || cx.order_use() != OrderUse::None) && watermark != Watermark::END.time
    }

    /// The time for the result of a timer at `time`. `watermark` is given if the timer fires as soon as it is set.
    pub fn result_time(&self, time: Millis, watermark: Option<Millis>) -> Millis {
        self.0.map_or(time, |floor| floor.max(time).max(watermark.unwrap_or(time)))
    }

    pub fn raise(&mut self, output_watermark: Millis, state: &mut State) -> Result<(), StateError> {
        if self.0.is_some_and(|floor| floor < output_watermark) && output_watermark != Watermark::END.time {
            self.0 = Some(output_watermark);
            let slot = state.find(&[FLOOR], StoredTime::decode)?;
            state.get_or_put(slot, || StoredTime(output_watermark)).0 = output_watermark;
        }
        Ok(())
    }
}
