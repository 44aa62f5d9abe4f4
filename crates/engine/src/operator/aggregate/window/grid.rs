//! Where tumbling and hopping windows start and end, in UTC or in a time zone.

use jiff::tz::TimeZone;

use super::zone::LocalClock;
use super::{FAR_FUTURE, WindowRange, check_calendar, late_before};
use crate::operator::aggregate::results::WindowBounds;
use crate::record::ValueError;
use anabranch_types::Millis;

/// Windows [start, start + size) that start at each multiple of `every`, all on the local clock.
#[derive(Clone, Debug)]
pub struct Grid {
    pub(super) size: Millis,
    pub(super) every: Millis,
    grace: Millis,
    zone: Option<LocalClock>,
}

impl Grid {
    pub fn new(size: Millis, every: Millis, grace: Millis, zone: Option<TimeZone>) -> Self {
        Self { size, every, grace, zone: zone.map(|rules| LocalClock::new(rules, size, every)) }
    }

    pub fn overlaps(&self) -> bool {
        self.every < self.size
    }

    /// The windows that cover `time` and are still open at `watermark`, if any.
    #[inline]
    pub(super) fn accepting(&self, time: Millis, watermark: Millis) -> Result<Option<WindowRange>, ValueError> {
        let local = self.local(time.clamp(-FAR_FUTURE, FAR_FUTURE));
        let last = local - local.rem_euclid(self.every);
        let mut first = if self.size == self.every { last } else { self.first_after(local - self.size) };
        check_calendar([first, last + self.size])?;
        if late_before(watermark, self.grace) > time {
            first = first.max(self.first_open(watermark));
        }
        Ok((first <= last).then_some(WindowRange { first, last }))
    }

    /// The earliest window that is open at `watermark`.
    pub(super) fn first_open(&self, watermark: Millis) -> Millis {
        self.first_after(self.local(late_before(watermark, self.grace)) - self.size)
    }

    /// The start of that window. Every record before it has all its windows closed.
    pub fn first_open_start(&self, watermark: Millis) -> Millis {
        self.bounds(self.first_open(watermark)).start
    }

    pub(super) fn bounds(&self, window: Millis) -> WindowBounds {
        let [start, end] =
            [window, window + self.size].map(|local| self.zone.as_ref().map_or(local, |zone| zone.time(local)));
        WindowBounds { start, end, last_instant: end - 1 }
    }

    /// Whether `window` gives a result. When clocks go forward past several starts, those windows would all begin at
    /// the same instant, so only the last of them is kept.
    #[inline]
    pub(super) fn exists(&self, window: Millis) -> bool {
        self.zone.as_ref().is_none_or(|zone| zone.time(window) < zone.time(window + self.every))
    }

    #[inline]
    fn local(&self, time: Millis) -> Millis {
        self.zone.as_ref().map_or(time, |zone| zone.reading(time))
    }

    fn first_after(&self, local: Millis) -> Millis {
        local - local.rem_euclid(self.every) + self.every
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Millis = 60_000;
    const HOUR: Millis = 60 * MINUTE;

    fn at(text: &str) -> Millis {
        text.parse::<jiff::Timestamp>().unwrap().as_millisecond()
    }

    fn zoned(size: Millis, every: Millis, zone: &str) -> Grid {
        Grid::new(size, every, 10 * MINUTE, Some(TimeZone::get(zone).unwrap()))
    }

    /// Compares `accepting` with a search among `windows`.
    fn assert_span(grid: &Grid, windows: &[(Millis, WindowBounds)], time: Millis, watermark: Millis) {
        let accepts =
            |bounds: &WindowBounds| (bounds.start..bounds.end).contains(&time) && watermark < bounds.end + grid.grace;
        let found: Vec<_> = windows.iter().filter(|(_, bounds)| accepts(bounds)).map(|(window, _)| *window).collect();
        let expected = found.first().zip(found.last()).map(|(&first, &last)| WindowRange { first, last });
        assert_eq!(grid.accepting(time, watermark), Ok(expected), "{grid:?} {time} {watermark}");
    }

    #[test]
    fn spans_match_a_search_of_every_window() {
        for (size, every, grace) in [(10, 10, 0), (10, 10, 4), (15, 6, 3), (10, 1, 10)] {
            let grid = Grid::new(size, every, grace, None);
            let windows: Vec<_> = (-60..60).map(|n| (n * every, grid.bounds(n * every))).collect();
            for (time, watermark) in (-30..30).flat_map(|time| (-40..60).map(move |watermark| (time, watermark))) {
                assert_span(&grid, &windows, time, watermark);
            }
        }
    }

    #[test]
    fn spans_match_their_bounds_when_clocks_change() {
        let changes = [
            ("Europe/Paris", "2025-03-30T01:00:00Z"),
            ("Europe/Paris", "2025-10-26T01:00:00Z"),
            ("America/Havana", "2025-11-02T05:00:00Z"),
            ("America/New_York", "1967-04-30T07:00:00Z"),
            ("Australia/Lord_Howe", "2025-04-05T15:00:00Z"),
            ("Pacific/Apia", "2011-12-30T10:00:00Z"),
        ];
        for (zone, change) in changes {
            for (size, every) in [(24 * HOUR, 24 * HOUR), (HOUR, HOUR), (HOUR, 45 * MINUTE), (3 * HOUR, 30 * MINUTE)] {
                let (grid, change) = (zoned(size, every, zone), at(change));
                let near = (-72 * HOUR / every..72 * HOUR / every).map(|n| (change / every + n) * every);
                let windows: Vec<_> = near.map(|window| (window, grid.bounds(window))).collect();
                for time in (-12..12).flat_map(|n| [-1, 0].map(|early| change + n * 15 * MINUTE + early)) {
                    [0, 10, 70].iter().for_each(|lag| assert_span(&grid, &windows, time, time + lag * MINUTE));
                }
            }
        }
    }

    #[test]
    fn long_windows_follow_the_local_clock_and_short_ones_keep_their_length() {
        for (zone, size, time, start, end) in [
            ("Europe/Paris", 24, "2025-10-26T12:00:00Z", "2025-10-25T22:00:00Z", "2025-10-26T23:00:00Z"),
            ("Europe/Paris", 6, "2025-03-30T01:00:00Z", "2025-03-29T23:00:00Z", "2025-03-30T04:00:00Z"),
            ("Europe/Paris", 1, "2025-10-26T01:30:00Z", "2025-10-26T01:00:00Z", "2025-10-26T02:00:00Z"),
            ("Asia/Kolkata", 1, "2025-01-01T10:00:00Z", "2025-01-01T09:30:00Z", "2025-01-01T10:30:00Z"),
            // Midnight is skipped, and then comes twice.
            ("America/Havana", 24, "2025-03-09T12:00:00Z", "2025-03-09T05:00:00Z", "2025-03-10T04:00:00Z"),
            ("America/Havana", 24, "2025-11-02T12:00:00Z", "2025-11-02T04:00:00Z", "2025-11-03T05:00:00Z"),
        ] {
            let grid = zoned(size * HOUR, size * HOUR, zone);
            let bounds = grid.bounds(grid.accepting(at(time), 0).unwrap().unwrap().first);
            assert_eq!((bounds.start, bounds.end), (at(start), at(end)), "{zone} {time}");
        }
    }

    #[test]
    fn a_time_beyond_the_calendar_is_an_error() {
        for grid in [Grid::new(10, 10, 0, None), zoned(24 * HOUR, HOUR, "Europe/Paris")] {
            assert!([Millis::MIN, Millis::MAX].iter().all(|time| grid.accepting(*time, 0).is_err()));
        }
    }
}
