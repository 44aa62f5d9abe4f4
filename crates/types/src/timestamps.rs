//! Which event times move a source partition's watermark, and which are in the future.
//!
//! Live, the wall clock shows what is in the future. In a replay only the record's own timestamp can, and only if it is
//! the time of writing. It is taken for that once it has agreed with an event time.

use serde::{Deserialize, Serialize};

use super::Millis;

/// The timestamp of a Kafka record that has none.
pub const NO_TIMESTAMP: Millis = -1;
pub const NO_TIMESTAMP_MESSAGE: &str =
    "the record has no timestamp (-1); give its source a `time` that reads one from the value";

/// An event time can be this far past its timestamp by design, as the end of a trip is past its start.
const NEAR_MS: Millis = 86_400_000;
/// Such times count as wrong only while at least this many others agree for each.
const AGREEING_PER_NEAR: u8 = 4;
const MAX_CREDIT: u8 = 100;
/// After this many records in a row that are further past their timestamps, those are not the times of writing.
const MAX_RECORDS_AHEAD: u32 = 1000;
/// A timestamp that is this long before its event time is a placeholder, or counts seconds.
const PLACEHOLDER_MS: Millis = 25 * 365 * NEAR_MS;

/// How the timestamps of one partition's records compare with their event times.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timestamps {
    /// Some event time was no more than `max_ahead` past its timestamp.
    pub have_agreed: bool,
    /// Rises with each that was, and falls with each that was a little further past it.
    pub credit: u8,
    /// How many of the latest records in a row were far past it.
    pub records_ahead: u32,
    /// The highest event time that has not moved the watermark, since the last record that agreed.
    pub highest_ahead: Option<Millis>,
}

/// What a record does to its partition's watermark.
pub enum WatermarkMove {
    /// Moves it to this time, unless it is past that.
    To(Millis),
    /// Leaves it alone, since the record is from the future.
    Ahead,
    /// With nothing to go by, a partition's first record waits for the second to show what the timestamps are.
    Undecided,
}

impl Timestamps {
    /// Takes the next record's event `time` and its `timestamp`, at the wall-clock time `now`.
    #[inline]
    pub fn judge(&mut self, time: Millis, timestamp: Millis, now: Millis, max_ahead: Millis) -> WatermarkMove {
        if time > now.saturating_add(max_ahead) {
            return WatermarkMove::Ahead;
        }
        if timestamp <= 0 {
            return WatermarkMove::To(time);
        }
        let lead = time.saturating_sub(timestamp);
        if lead <= max_ahead {
            *self =
                Self { have_agreed: true, credit: MAX_CREDIT.min(self.credit.saturating_add(1)), ..Self::default() };
            return WatermarkMove::To(time);
        }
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
            let left_out = self.highest_ahead.take_if(|_| lead > NEAR_MS);
            return WatermarkMove::To(left_out.map_or(time, |highest| highest.max(time)));
        }
        self.highest_ahead = self.highest_ahead.max(Some(time));
        if self.have_agreed { WatermarkMove::Ahead } else { WatermarkMove::Undecided }
    }
}
