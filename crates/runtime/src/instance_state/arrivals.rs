//! When the unprocessed records of one input arrived, which gives its lag in seconds.
//!
//! A record's timestamp may be its event time, and then says nothing of how long it has waited. So the time that counts is
//! when a measurement first found the record in the log. Only a backlog that was there before the first measurement is
//! dated by its timestamps.

use std::time::Duration;

use tokio::time::Instant;

use anabranch_types::Offset;

const MAX_MARKS: usize = 32;
/// A backlog that is gone sooner than this is not worth a fetch.
const DATE_AFTER: Duration = Duration::from_secs(3);
/// How often a backlog that is being worked off is dated again.
const DATE_EVERY: Duration = Duration::from_secs(10);

/// The ends that an input has had since its reader last caught up.
#[derive(Clone, Default)]
pub struct Arrivals {
    /// In order of both end and time.
    marks: Vec<Mark>,
    /// Set while the first mark is that of the first measurement.
    inherited: Option<Inherited>,
}

/// The records before `end` were there at `seen_at`.
#[derive(Clone, Copy)]
struct Mark {
    end: Offset,
    seen_at: Instant,
}

#[derive(Clone, Copy, Default)]
struct Inherited {
    /// The offset that was last dated, and when.
    dated: Option<(Offset, Instant)>,
    /// How old that record was then, by its timestamp.
    age: Duration,
}

impl Arrivals {
    /// For an input that is measured for the first time.
    pub fn unknown() -> Self {
        Self { marks: Vec::new(), inherited: Some(Inherited::default()) }
    }

    pub fn note(&mut self, committed: Offset, end: Offset, now: Instant) {
        // The end falls only if the topic was made again.
        self.marks.retain(|mark| mark.end <= end);
        if self.marks.last().is_none_or(|last| last.end < end) {
            self.marks.push(Mark { end, seen_at: now });
        }
        let passed = self.marks.partition_point(|mark| mark.end <= committed);
        self.marks.drain(..passed);
        self.inherited = self.inherited.filter(|_| passed == 0);
        if self.marks.len() > MAX_MARKS {
            // The mark whose records are redated by the least. The first stays, so a reader that has stopped is exact.
            let span = |at: &usize| self.marks[at + 1].seen_at - self.marks[at - 1].seen_at;
            let closest = (1..MAX_MARKS).min_by_key(span).unwrap_or(1);
            self.marks.remove(closest);
        }
    }

    /// How long the record at `committed` has waited.
    pub fn age(&self, committed: Offset, now: Instant) -> Duration {
        let Some(at) = self.marks.iter().position(|mark| mark.end > committed) else { return Duration::ZERO };
        let inherited = self.inherited.filter(|_| at == 0);
        let by_timestamp = inherited.and_then(|inherited| Some(inherited.age + (now - inherited.dated?.1)));
        (now - self.marks[at].seen_at).max(by_timestamp.unwrap_or_default())
    }

    /// Whether the timestamp of the record at `committed` should be fetched.
    pub fn needs_date(&self, committed: Offset, now: Instant) -> bool {
        self.inherited.zip(self.marks.first()).is_some_and(|(inherited, first)| match inherited.dated {
            None => now - first.seen_at >= DATE_AFTER,
            Some((offset, at)) => offset != committed && now - at >= DATE_EVERY,
        })
    }

    pub fn dated_at(&self) -> Option<Instant> {
        Some(self.inherited?.dated?.1)
    }

    pub fn date(&mut self, committed: Offset, age: Duration, now: Instant) {
        self.inherited = self.inherited.map(|_| Inherited { dated: Some((committed, now)), age });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_has_waited_since_it_was_first_seen_however_long_ago() {
        let (mut arrivals, start) = (Arrivals::unknown(), Instant::now());
        let at = |seconds: i64| start + Duration::from_secs(seconds as u64);
        (0..=3600).for_each(|second| arrivals.note(Offset(0), Offset(second), at(second)));
        assert_eq!(arrivals.marks.len(), MAX_MARKS);
        assert!(!arrivals.needs_date(Offset(0), at(3600)));
        let age = |offset| arrivals.age(Offset(offset), at(3600)).as_secs();
        assert_eq!((age(0), age(3600)), (3599, 0));
        assert!((1550..1800).contains(&age(1800)), "{}", age(1800));
    }

    #[test]
    fn a_backlog_from_before_the_first_measurement_is_dated_by_its_timestamp() {
        let (mut arrivals, start) = (Arrivals::unknown(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        arrivals.note(Offset(0), Offset(10), at(0));
        arrivals.note(Offset(0), Offset(20), at(4));
        assert!(arrivals.needs_date(Offset(0), at(4)));
        arrivals.date(Offset(0), Duration::from_secs(500), at(4));
        assert!(!arrivals.needs_date(Offset(0), at(60)) && arrivals.needs_date(Offset(1), at(60)));
        assert_eq!([0, 10].map(|offset| arrivals.age(Offset(offset), at(6)).as_secs()), [502, 2]);
    }
}
