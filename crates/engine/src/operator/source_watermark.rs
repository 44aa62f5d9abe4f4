//! How sources and tables find a record's event time, and move their partition's watermark with it.

use super::{OperatorContext, OperatorError};
use crate::record::ValueError;
use anabranch_types::{Millis, NO_TIMESTAMP, NO_TIMESTAMP_MESSAGE, WatermarkMove};

/// The event time of a record whose source has no `time`. A missing timestamp is an error only if the topology
/// `uses_time`.
#[inline]
pub(super) fn time_of_timestamp(timestamp: Millis, uses_time: bool) -> Result<Millis, ValueError> {
    if timestamp == NO_TIMESTAMP && uses_time { Err(ValueError::new(NO_TIMESTAMP_MESSAGE)) } else { Ok(timestamp) }
}

impl OperatorContext<'_> {
    /// Raises the partition's watermark to the current record's event `time`, unless that time is implausibly far ahead
    /// of the wall clock or of the record's `timestamp`.
    #[inline]
    pub(super) fn move_watermark(
        &mut self,
        time: Millis,
        timestamp: Millis,
        max_ahead: Millis,
    ) -> Result<(), OperatorError> {
        let shared = &mut *self.shared;
        let mut timestamps = shared.position.timestamps;
        match timestamps.judge(time, timestamp, shared.now, max_ahead) {
            WatermarkMove::To(time) if time > shared.position.max_watermark => {
                return Err(OperatorError::PastMaxWatermark);
            }
            WatermarkMove::To(time) => shared.position.watermark = shared.position.watermark.max(time),
            WatermarkMove::Ahead => shared.counters.ahead += 1,
            WatermarkMove::Undecided => {}
        }
        shared.position.timestamps = timestamps;
        Ok(())
    }
}
