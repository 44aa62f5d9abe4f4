//! Moves a source partition's clock, unless a record is dated in the future.
//!
//! Live, the wall clock shows what is in the future. In a replay only the record's own timestamp can, and only if it is
//! the time of writing. It is taken for that once it has agreed with an event time.

use super::Context;
use crate::model::{Millis, NO_TIMESTAMP, NO_TIMESTAMP_MESSAGE, Timestamps};
use crate::record::ValueError;

/// After this many records in a row that are dated past their timestamps, those are not the times of writing after all.
const MAX_RECORDS_AHEAD: u32 = 1000;

/// The event time of a record whose source has no `time`. Only a topology that `uses_time` needs it to have one.
#[inline]
pub(super) fn time_of_timestamp(timestamp: Millis, uses_time: bool) -> Result<Millis, ValueError> {
    if timestamp == NO_TIMESTAMP && uses_time { Err(ValueError::new(NO_TIMESTAMP_MESSAGE)) } else { Ok(timestamp) }
}

impl Context<'_> {
    /// Takes the event `time` of the record at hand, and its `timestamp`.
    #[inline]
    pub(super) fn move_clock(&mut self, time: Millis, timestamp: Millis, max_ahead: Millis) {
        let work = &mut *self.work;
        let reading = &mut work.reading;
        if time > work.now.saturating_add(max_ahead) {
            work.counters.ahead += 1;
        } else if timestamp <= 0 {
            reading.clock = reading.clock.max(time);
        } else if time <= timestamp.saturating_add(max_ahead) {
            reading.timestamps = Timestamps { have_agreed: true, ..Timestamps::default() };
            reading.clock = reading.clock.max(time);
        } else {
            // With nothing to go by, a partition's first record waits for the second to show which kind it is.
            let Timestamps { have_agreed, records_ahead, highest_ahead } = &mut reading.timestamps;
            (*records_ahead, *highest_ahead) = (records_ahead.saturating_add(1), (*highest_ahead).max(Some(time)));
            if *records_ahead > if *have_agreed { MAX_RECORDS_AHEAD } else { 1 } {
                reading.clock = highest_ahead.take().map_or(reading.clock, |time| time.max(reading.clock));
            } else {
                work.counters.ahead += u64::from(*have_agreed);
            }
        }
    }
}
