//! Which event times move a source partition's clock, and which are in the future.
//!
//! Live, the wall clock shows what is in the future. In a replay only the record's own timestamp can, and only if it is
//! the time of writing. It is taken for that once it has agreed with an event time.

use serde::{Deserialize, Serialize};

use super::Millis;

/// The timestamp of a Kafka record that has none.
pub const NO_TIMESTAMP: Millis = -1;
pub const NO_TIMESTAMP_MESSAGE: &str =
    "the record has no timestamp (-1); give its source a `time` that reads one from the value";

/// After this many records in a row that are dated past their timestamps, those are not the times of writing after all.
const MAX_RECORDS_AHEAD: u32 = 1000;

/// How the timestamps of one partition's records compare with their event times.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timestamps {
    /// Some event time was no more than `max_ahead` past its timestamp.
    pub have_agreed: bool,
    /// How many of the latest records in a row were further past it.
    pub records_ahead: u32,
    /// The highest event time among them, unless that has moved the clock.
    pub highest_ahead: Option<Millis>,
}

/// What a record does to its partition's clock.
pub enum ClockMove {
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
    pub fn judge(&mut self, time: Millis, timestamp: Millis, now: Millis, max_ahead: Millis) -> ClockMove {
        if time > now.saturating_add(max_ahead) {
            return ClockMove::Ahead;
        }
        if timestamp <= 0 {
            return ClockMove::To(time);
        }
        if time <= timestamp.saturating_add(max_ahead) {
            *self = Self { have_agreed: true, ..Self::default() };
            return ClockMove::To(time);
        }
        self.records_ahead = self.records_ahead.saturating_add(1);
        let highest = self.highest_ahead.take().map_or(time, |highest| highest.max(time));
        if self.records_ahead > if self.have_agreed { MAX_RECORDS_AHEAD } else { 1 } {
            return ClockMove::To(highest);
        }
        self.highest_ahead = Some(highest);
        if self.have_agreed { ClockMove::Ahead } else { ClockMove::Undecided }
    }
}
