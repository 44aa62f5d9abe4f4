//! The event time and the watermark, as sources and tables both keep them.

use super::Context;
use crate::record::ValueError;
use anabranch_types::{Millis, NO_TIMESTAMP, NO_TIMESTAMP_MESSAGE, WatermarkMove};

/// The event time of a record whose source has no `time`. Only a topology that `uses_time` needs it to have one.
#[inline]
pub(super) fn time_of_timestamp(timestamp: Millis, uses_time: bool) -> Result<Millis, ValueError> {
    if timestamp == NO_TIMESTAMP && uses_time { Err(ValueError::new(NO_TIMESTAMP_MESSAGE)) } else { Ok(timestamp) }
}

impl Context<'_> {
    /// Takes the event `time` of the record at hand, and its `timestamp`.
    #[inline]
    pub(super) fn move_watermark(&mut self, time: Millis, timestamp: Millis, max_ahead: Millis) {
        let work = &mut *self.work;
        match work.reading.timestamps.judge(time, timestamp, work.now, max_ahead) {
            WatermarkMove::To(time) => work.reading.watermark = work.reading.watermark.max(time),
            WatermarkMove::Ahead => work.counters.ahead += 1,
            WatermarkMove::Undecided => {}
        }
    }
}
