//! A local clock that never goes back, on which windows are evenly spaced.
//!
//! When a zone's clocks go back, this clock stands still until they have caught up, so the window with the repeated
//! hour is longer. When they go forward, so does this clock, and the window is shorter.

use jiff::Timestamp;
use jiff::tz::TimeZone;

use anabranch_types::Millis;

const HOUR: Millis = 3_600_000;
/// No zone is further from UTC.
const MAX_OFFSET: Millis = 26 * HOUR;

#[derive(Clone, Debug)]
pub struct LocalClock {
    rules: TimeZone,
    /// If set, only the remainder of the zone's offset modulo this step counts.
    step: Option<Millis>,
}

impl LocalClock {
    /// The clock for windows of this `size` that start `every` so often.
    ///
    /// Windows of an hour or less only take their alignment from the zone, and go on through a repeated hour.
    pub fn new(rules: TimeZone, size: Millis, every: Millis) -> Self {
        Self { rules, step: (size <= HOUR).then_some(every) }
    }

    /// What the clock reads at `time`.
    pub fn reading(&self, time: Millis) -> Millis {
        let change = self.rules.preceding(timestamp(time + 1)).next().map(|change| change.timestamp().as_millisecond());
        let before = change.map_or(Millis::MIN, |change| change - 1 + self.offset(change - 1));
        before.max(time + self.offset(time))
    }

    /// The first time at which the clock reads `reading` or more.
    pub fn time(&self, reading: Millis) -> Millis {
        let mut from = reading - MAX_OFFSET;
        loop {
            let time = from.max(reading - self.offset(from));
            match self.rules.following(timestamp(from)).next().map(|change| change.timestamp().as_millisecond()) {
                Some(change) if from < change && change <= time => from = change,
                _ => return time,
            }
        }
    }

    fn offset(&self, time: Millis) -> Millis {
        // Changes come at whole seconds, and a fraction before the epoch must not be rounded towards them.
        let second = timestamp(time - time.rem_euclid(1000));
        let offset = Millis::from(self.rules.to_offset(second).seconds()) * 1000;
        self.step.map_or(offset, |step| offset.rem_euclid(step))
    }
}

fn timestamp(time: Millis) -> Timestamp {
    Timestamp::from_millisecond(time).unwrap_or(if time < 0 { Timestamp::MIN } else { Timestamp::MAX })
}
