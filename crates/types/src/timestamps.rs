//! Decides which event times advance a source partition's watermark.
//!
//! One wrong event time far in the future would make all following records late, so it must not advance the watermark.
//! For live input, the wall clock shows which times are in the future. In a replay only the record's Kafka timestamp
//! can show that, and only if the timestamp is the time of writing. Timestamps are trusted as such once one of them has
//! agreed with its record's event time.

use serde::{Deserialize, Serialize};

use super::Millis;

/// The timestamp of a Kafka record that has none.
pub const NO_TIMESTAMP: Millis = -1;
pub const NO_TIMESTAMP_MESSAGE: &str =
    "the record has no timestamp (-1); give its source a `time` that reads one from the value";

/// An event time can be this far past its timestamp by design, as the end of a trip is past its start.
const NEAR_MS: Millis = 86_400_000;
/// An event time within `NEAR_MS` of its timestamp, but past `max_ahead`, counts as wrong only while at least this many
/// records agree for each such record.
const AGREEING_PER_NEAR: u8 = 4;
const MAX_CREDIT: u8 = 100;
/// After this many records in a row are more than `NEAR_MS` past their timestamps, the timestamps are no longer taken
/// for times of writing.
const MAX_RECORDS_AHEAD: u32 = 1000;
/// A timestamp that is this long before its event time is a placeholder, or counts seconds.
const PLACEHOLDER_MS: Millis = 25 * 365 * NEAR_MS;

/// Tracks how the timestamps of one partition's records compare with their event times. A record *agrees* if its event
/// time is at most `max_ahead` past its timestamp.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimestampTracker {
    /// At least one record has agreed.
    pub have_agreed: bool,
    /// Rises with each record that agrees, and falls with each that is ahead by no more than `NEAR_MS`.
    pub credit: u8,
    /// How many records have been ahead by more than `NEAR_MS` since the last one that agreed.
    pub records_ahead: u32,
    /// The highest event time that has not moved the watermark, since the last record that agreed.
    pub highest_ahead: Option<Millis>,
}

/// What a record does to its partition's watermark.
pub enum WatermarkMove {
    /// Advances the watermark to this time, unless the watermark is already later.
    To(Millis),
    /// Leaves the watermark alone, since the record is from the future.
    Ahead,
    /// Leaves the watermark alone for now. The partition's first record is far ahead of its timestamp, and only the
    /// next record can show which of the two is wrong.
    Undecided,
}

impl TimestampTracker {
    /// Decides what the next record does to the watermark, from its event `time`, its Kafka `timestamp` and the
    /// wall-clock time `now`.
    #[inline]
    pub fn judge(&mut self, time: Millis, timestamp: Millis, now: Millis, max_ahead: Millis) -> WatermarkMove {
        if time > now.saturating_add(max_ahead) {
            return WatermarkMove::Ahead;
        }
        // Without a usable timestamp there is nothing more to compare with.
        if timestamp <= 0 {
            return WatermarkMove::To(time);
        }
        let lead = time.saturating_sub(timestamp);
        if lead <= max_ahead {
            *self =
                Self { have_agreed: true, credit: MAX_CREDIT.min(self.credit.saturating_add(1)), ..Self::default() };
            return WatermarkMove::To(time);
        }

        // The event time is ahead of the timestamp. That is an error in the record if it is rare in this partition, and
        // a property of the data if it is common.
        let is_wrong = if lead <= NEAR_MS {
            let credit = self.credit;
            self.credit = credit.saturating_sub(AGREEING_PER_NEAR);
            credit > 0
        } else {
            self.records_ahead = self.records_ahead.saturating_add(1);
            match self.have_agreed {
                true => self.records_ahead <= MAX_RECORDS_AHEAD,
                false => self.records_ahead == 1 && lead < PLACEHOLDER_MS,
            }
        };
        if !is_wrong {
            // The timestamps have proved useless, so the event times that were held back count after all.
            let left_out = self.highest_ahead.take_if(|_| lead > NEAR_MS);
            return WatermarkMove::To(left_out.map_or(time, |highest| highest.max(time)));
        }
        self.highest_ahead = self.highest_ahead.max(Some(time));
        if self.have_agreed { WatermarkMove::Ahead } else { WatermarkMove::Undecided }
    }
}
