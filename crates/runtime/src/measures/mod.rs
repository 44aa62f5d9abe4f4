//! What is measured of each topology on this instance, now and over the last ten minutes.
//!
//! The workers add to a [`Tally`] for each topology. A background loop reads the tallies, the lag and the store at
//! intervals, and works out the rates. So a status only looks the figures up.

mod history;
mod tally;
mod timeseries;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use history::MeasureHistory;
pub use tally::{Counts, Tally};

use super::RuntimeContext;
use super::instance_state::{LagOwner, TopologyLag};
use anabranch_types::{Millis, Name};
use history::Point;
use timeseries::Timeseries;

const SAMPLE_EVERY: Duration = Duration::from_secs(2);
const SAMPLE_EVERY_MS: Millis = SAMPLE_EVERY.as_millis() as Millis;
const RATE_WINDOW_MS: Millis = 10_000;
/// Under a backlog, the lag falls only with each commit, which may be seconds apart. So its trend needs a longer window.
const TREND_WINDOW_MS: Millis = 30_000;

/// How a topology is doing, on one instance or on all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Measures {
    /// The ends of its inputs less its committed progress, in records.
    pub lag: u64,
    /// How long the oldest of those records has waited.
    pub lag_seconds: f64,
    /// The change of `lag` in records a second, over the last 30 seconds. Above 0, the topology is falling behind.
    pub lag_trend: f64,
    /// How long its tasks have been running with input that they could read, and have read none.
    pub stalled_seconds: f64,
    /// Records read. Like the other rates, it is over the last 10 seconds.
    pub records_per_second: f64,
    /// Records that came late for a step, since the instance started.
    pub late: u64,
    /// The rate of `late`.
    pub late_per_second: f64,
    /// Lookups that found no row, since the instance started.
    pub misses: u64,
    /// The rate of `misses`.
    pub misses_per_second: f64,
    /// Records written to the dead-letter topic, since the instance started.
    pub dead_letters: u64,
    /// The rate of `dead_letters`.
    pub dead_letters_per_second: f64,
    /// The size of its state on disk, with that of its standbys and its rebuild.
    pub state_bytes: u64,
    /// Its share of the time of all workers over the last 10 seconds, from 0 to 1.
    pub worker_share: f64,
}

impl Measures {
    /// Adds the measures of another instance, which has the share `weight` of all workers.
    #[doc(hidden)]
    pub fn add(&mut self, other: &Self, weight: f64) {
        self.lag += other.lag;
        self.lag_seconds = self.lag_seconds.max(other.lag_seconds);
        self.lag_trend = rounded(self.lag_trend + other.lag_trend);
        self.stalled_seconds = self.stalled_seconds.max(other.stalled_seconds);
        self.records_per_second = rounded(self.records_per_second + other.records_per_second);
        self.late += other.late;
        self.late_per_second = rounded(self.late_per_second + other.late_per_second);
        self.misses += other.misses;
        self.misses_per_second = rounded(self.misses_per_second + other.misses_per_second);
        self.dead_letters += other.dead_letters;
        self.dead_letters_per_second = rounded(self.dead_letters_per_second + other.dead_letters_per_second);
        self.state_bytes += other.state_bytes;
        self.worker_share = rounded(self.worker_share + other.worker_share * weight);
    }
}

/// To four decimals, which keeps the JSON short.
pub(crate) fn rounded(value: f64) -> f64 {
    // Adding 0 turns -0 into 0.
    (value * 1e4).round() / 1e4 + 0.0
}

/// The meter of each topology that this instance knows.
#[derive(Default)]
pub struct Meters(Mutex<BTreeMap<Name, Meter>>);

#[derive(Default)]
struct Meter {
    tally: Arc<Tally>,
    readings: Timeseries<Reading>,
    /// The time of the first reading, or of the oldest that is still needed.
    readings_from: Option<Millis>,
    /// When the topology last read a record, had none to read, or was not meant to read.
    moved_at: Millis,
    /// The lag of each reader at the last reading, in order.
    lags: Vec<(LagOwner, u64)>,
    latest: Measures,
    history: Timeseries<Point>,
}

/// The figures whose change over time is measured.
#[derive(Clone, Copy, Default, PartialEq)]
struct Reading {
    /// The sum of the changes of each reader's lag. The lag that a task brings along or takes away is no change.
    lag_growth: i64,
    busy: Duration,
    records_in: u64,
    late: u64,
    misses: u64,
    dead_letters: u64,
}

impl Meters {
    /// The tally that the tasks of `topology` add to.
    pub(crate) fn tally_of(&self, topology: &Name) -> Arc<Tally> {
        self.0.lock().entry(topology.clone()).or_default().tally.clone()
    }

    /// What the tasks of `topology` have counted since the instance started, and how long they kept a worker busy.
    pub fn totals_of(&self, topology: &str) -> (Counts, Duration) {
        self.0.lock().get(topology).map(|meter| (meter.tally.counts(), meter.tally.busy())).unwrap_or_default()
    }

    /// Fills in all but the lag, which the caller knows more recently.
    pub(crate) fn fill_in(&self, topology: &str, measures: &mut Measures) {
        if let Some(meter) = self.0.lock().get(topology) {
            let Counts { late, misses, dead_letters, .. } = meter.tally.counts();
            let (lag, lag_seconds) = (measures.lag, measures.lag_seconds);
            *measures = Measures { lag, lag_seconds, late, misses, dead_letters, ..meter.latest.clone() };
        }
    }

    fn sample(&self, now: Millis, workers: u16, lags: BTreeMap<Name, TopologyLag>, sizes: &BTreeMap<Name, u64>) {
        let mut meters = self.0.lock();
        meters.retain(|name, meter| lags.contains_key(name) || Arc::strong_count(&meter.tally) > 1);
        for (name, lag) in lags {
            let state_bytes = sizes.get(&name).copied().unwrap_or(0);
            meters.entry(name).or_default().sample(now, workers, lag, state_bytes);
        }
    }
}

impl Meter {
    fn sample(&mut self, now: Millis, workers: u16, lag: TopologyLag, state_bytes: u64) {
        let lag_growth = self.readings.last().map_or(0, |last| last.lag_growth) + self.note_lags(lag.parts);
        let Counts { records_in, late, misses, dead_letters, .. } = self.tally.counts();
        let reading = Reading { lag_growth, busy: self.tally.busy(), records_in, late, misses, dead_letters };
        let has_read = self.readings.last().is_none_or(|last| last.records_in != records_in);
        if has_read || !lag.is_running || !lag.has_work {
            self.moved_at = now;
        }
        if self.readings_from.is_none() {
            // What was counted before the first reading belongs in the rates too.
            self.readings.set(now - SAMPLE_EVERY_MS, Reading::default());
        }
        // The wall clock may have been set back.
        let from = self.readings_from.map_or(now, |from| from.clamp(now - TREND_WINDOW_MS, now));
        self.readings_from = Some(from);
        self.readings.set(now, reading);
        self.readings.forget_before(from.min(now - RATE_WINDOW_MS));

        let rate_since = |start: Millis, of: fn(&Reading) -> f64| {
            let earlier = self.readings.at(start).filter(|_| start < now);
            earlier.map_or(0.0, |earlier| (of(&reading) - of(earlier)) * 1000.0 / (now - start) as f64)
        };
        let rate = |of: fn(&Reading) -> f64| rate_since((from - SAMPLE_EVERY_MS).max(now - RATE_WINDOW_MS), of);
        let busy_workers = rate(|it| it.busy.as_secs_f64());
        self.latest = Measures {
            lag: lag.records,
            lag_seconds: lag.seconds,
            lag_trend: rounded(rate_since(from, |it| it.lag_growth as f64)),
            stalled_seconds: (now - self.moved_at).max(0) as f64 / 1000.0,
            records_per_second: rounded(rate(|it| it.records_in as f64)),
            late,
            late_per_second: rounded(rate(|it| it.late as f64)),
            misses,
            misses_per_second: rounded(rate(|it| it.misses as f64)),
            dead_letters,
            dead_letters_per_second: rounded(rate(|it| it.dead_letters as f64)),
            state_bytes,
            worker_share: rounded((busy_workers / f64::from(workers)).min(1.0)),
        };
        history::record(&mut self.history, now, &self.latest);
    }

    /// Returns by how much the lag of the readers that were here before has grown.
    fn note_lags(&mut self, mut lags: Vec<(LagOwner, u64)>) -> i64 {
        lags.sort_unstable();
        let earlier = std::mem::replace(&mut self.lags, lags);
        let growth = |(reader, lag): &(LagOwner, u64)| {
            let at = earlier.binary_search_by(|(known, _)| known.cmp(reader)).ok()?;
            Some(*lag as i64 - earlier[at].1 as i64)
        };
        self.lags.iter().filter_map(growth).sum()
    }
}

/// Samples every topology at intervals, until the instance stops.
pub async fn watch(context: &RuntimeContext) {
    loop {
        tokio::time::sleep(SAMPLE_EVERY).await;
        // Readings that are exactly whole intervals apart fall on the edges of the windows.
        let now = (context.clock.now() + SAMPLE_EVERY_MS / 2) / SAMPLE_EVERY_MS * SAMPLE_EVERY_MS;
        let (lags, sizes) = (context.instance.lock().topology_lags(), state_sizes(context));
        context.meters.sample(now, context.config.workers, lags, &sizes);
    }
}

/// The bytes on disk, by topology.
fn state_sizes(context: &RuntimeContext) -> BTreeMap<Name, u64> {
    let stored = context.store.stored_sizes();
    context.catalog(|catalog| {
        let renamed: Vec<_> = catalog.entries().filter(|entry| entry.renamed_from.is_some()).collect();
        let mut sizes = BTreeMap::new();
        for ((build, step, _), bytes) in stored {
            // State stays under the name of the build that computed it, even after a rename.
            let heir =
                renamed.iter().find(|entry| entry.renamed_to.is_none() && *entry.storage().owner(&step) == build);
            let topology = heir.map_or_else(|| Name::new(build.split_build().0), |entry| entry.name.clone());
            *sizes.entry(topology).or_default() += bytes;
        }
        sizes
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn running(records: u64) -> TopologyLag {
        TopologyLag {
            records,
            seconds: records as f64,
            is_running: true,
            has_work: records > 0,
            parts: vec![(reader("a"), records)],
        }
    }

    fn reader(name: &str) -> LagOwner {
        LagOwner::Unplaced(Name::new(name))
    }

    #[test]
    fn the_lag_that_a_task_brings_along_is_no_trend() {
        let mut meter = Meter::default();
        meter.sample(0, 1, running(0), 0);
        for (now, lag, trend) in [(2000, 5000, 0.0), (4000, 4600, -100.0)] {
            let parts = vec![(reader("b"), lag), (reader("a"), 0)];
            meter.sample(now, 1, TopologyLag { parts, ..running(lag) }, 0);
            assert_eq!(meter.latest.lag_trend, trend);
        }
    }

    #[test]
    fn rates_are_over_ten_seconds_and_the_trend_over_thirty() {
        let mut meter = Meter::default();
        for tick in 0..=20 {
            // It works for the first 30 seconds.
            if tick <= 15 {
                meter.tally.add_busy(Duration::from_secs(1));
                meter.tally.add(&Counts { records_in: 200, late: 2, ..Counts::default() });
            }
            meter.sample(tick * 2000, 2, running(tick as u64 * 6), 0);
            let Measures { records_per_second, late_per_second, worker_share, lag_trend, .. } = meter.latest;
            let expected = match tick {
                0 => (100.0, 1.0, 0.25, 0.0),
                1..=15 => (100.0, 1.0, 0.25, 3.0),
                20 => (0.0, 0.0, 0.0, 3.0),
                _ => continue,
            };
            assert_eq!((records_per_second, late_per_second, worker_share, lag_trend), expected, "tick {tick}");
        }
        assert_eq!((meter.latest.stalled_seconds, meter.latest.late), (10.0, 32));
        meter.sample(42_000, 2, TopologyLag { is_running: false, ..running(1) }, 0);
        assert_eq!(meter.latest.stalled_seconds, 0.0, "a pause is no stall");
        meter.sample(44_000, 2, TopologyLag { has_work: false, ..running(1) }, 0);
        assert_eq!(meter.latest.stalled_seconds, 0.0, "nor is lag that cannot be read");
    }

    #[test]
    fn what_was_counted_before_the_first_reading_is_in_the_rates_for_ten_seconds() {
        let mut meter = Meter::default();
        meter.tally.add(&Counts { dead_letters: 120, ..Counts::default() });
        let rates = [0, 2, 4, 6, 8, 10].map(|second| {
            meter.sample(second * 1000, 1, running(0), 0);
            meter.latest.dead_letters_per_second
        });
        assert_eq!(rates, [60.0, 30.0, 20.0, 15.0, 12.0, 0.0]);
    }

    #[test]
    fn an_idle_topology_keeps_one_sample_and_a_busy_one_a_bounded_number() {
        let (mut idle, mut busy) = (Meter::default(), Meter::default());
        for tick in 0..2000 {
            idle.sample(tick * 2000, 1, running(0), 4096);
            busy.sample(tick * 2000, 1, running(tick as u64), 4096);
        }
        assert_eq!((idle.readings.len(), idle.history.len()), (1, 1));
        assert_eq!((busy.readings.len(), busy.history.len()), (16, 60));
    }

    #[test]
    fn a_topology_that_has_gone_is_forgotten() {
        let (meters, name) = (Meters::default(), Name::new("t"));
        meters.sample(0, 1, [(name, running(0))].into(), &BTreeMap::new());
        assert_eq!(meters.0.lock().len(), 1);
        meters.sample(2000, 1, BTreeMap::new(), &BTreeMap::new());
        assert!(meters.0.lock().is_empty());
    }
}
