//! The last ten minutes of each topology's measures.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use super::timeseries::Timeseries;
use super::{Measures, rounded};
use crate::RuntimeContext;
use anabranch_types::Millis;

const STEP_MS: Millis = 10_000;
const POINTS: usize = 60;

/// A measure's name, and how to read it.
type Series = (&'static str, fn(&Measures) -> f64);

const SERIES: [Series; 9] = [
    ("lag", |it| it.lag as f64),
    ("lag_seconds", |it| it.lag_seconds),
    ("lag_trend", |it| it.lag_trend),
    ("records_per_second", |it| it.records_per_second),
    ("late_per_second", |it| it.late_per_second),
    ("misses_per_second", |it| it.misses_per_second),
    ("dead_letters_per_second", |it| it.dead_letters_per_second),
    ("state_bytes", |it| it.state_bytes as f64),
    ("worker_share", |it| it.worker_share),
];

/// One value of each of [`SERIES`]. Seven digits are enough for a chart.
pub(super) type Point = [f32; SERIES.len()];

type ByTopology = BTreeMap<String, BTreeMap<String, Vec<f64>>>;

/// The last ten minutes of the topologies' [`Measures`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct MeasureHistory {
    /// The time between two values of a series.
    pub step_ms: i64,
    /// The most values that a series has.
    pub points: usize,
    /// When the step of the last value began, in milliseconds since the Unix epoch. That step is still under way.
    pub end: i64,
    /// How many workers `worker_share` is a share of.
    pub workers: u32,
    /// By topology and then by measure: the values, oldest first. Leading zeros are left out, and so is what is then empty.
    #[serde(serialize_with = "without_needless_decimals")]
    #[schemars(with = "ByTopology")]
    pub topologies: ByTopology,
}

pub(super) fn record(history: &mut Timeseries<Point>, now: Millis, measures: &Measures) {
    history.set(step_of(now), SERIES.map(|(_, read)| read(measures) as f32));
    history.forget_before(start_of(step_of(now)));
}

fn step_of(time: Millis) -> Millis {
    time - time.rem_euclid(STEP_MS)
}

fn start_of(end: Millis) -> Millis {
    end - (POINTS as Millis - 1) * STEP_MS
}

impl RuntimeContext {
    /// The history of `only` these topologies, or else of all.
    pub fn measure_history(&self, only: Option<&[&str]>) -> MeasureHistory {
        let (end, mut topologies) = (step_of(self.clock.now()), BTreeMap::new());
        let meters = self.meters.0.lock();
        for (name, meter) in meters.iter().filter(|(name, _)| only.is_none_or(|only| only.contains(&name.as_str()))) {
            let times = (start_of(end)..=end).step_by(STEP_MS as usize);
            let points: Vec<_> = times.filter_map(|time| meter.history.at(time)).collect();
            let series = SERIES.iter().enumerate().filter_map(|(at, (measure, _))| {
                let values = points.iter().map(|point| rounded(point[at].into())).skip_while(|value| *value == 0.0);
                Some(((*measure).to_owned(), values.collect::<Vec<_>>())).filter(|(_, values)| !values.is_empty())
            });
            let series: BTreeMap<_, _> = series.collect();
            topologies.extend((!series.is_empty()).then(|| (name.to_string(), series)));
        }
        MeasureHistory { step_ms: STEP_MS, points: POINTS, end, workers: self.config.workers.into(), topologies }
    }
}

impl MeasureHistory {
    /// The histories of several instances as one, merged as [`Measures`] are. Each ends at its own instance's present, so
    /// their clocks need not agree.
    #[doc(hidden)]
    pub fn merge(all: Vec<Self>) -> Self {
        let (workers, end) = (all.iter().map(|it| it.workers).sum(), all.first().map_or(0, |first| first.end));
        let mut topologies = ByTopology::new();
        for history in all {
            let weight = f64::from(history.workers) / f64::from(workers).max(1.0);
            for (name, series) in history.topologies {
                let merged = topologies.entry(name).or_default();
                for (measure, values) in series {
                    let combine: fn(f64, f64, f64) -> f64 = match measure.as_str() {
                        "lag_seconds" => |total, value, _| total.max(value),
                        "worker_share" => |total, value, weight| total + value * weight,
                        _ => |total, value, _| total + value,
                    };
                    let totals = merged.entry(measure).or_default();
                    totals.splice(..0, std::iter::repeat_n(0.0, values.len().saturating_sub(totals.len())));
                    for (total, value) in totals.iter_mut().rev().zip(values.into_iter().rev()) {
                        *total = rounded(combine(*total, value, weight));
                    }
                }
            }
        }
        Self { step_ms: STEP_MS, points: POINTS, end, workers, topologies }
    }
}

/// Writes `12` for `12.0`, and `1234` for `1234.5678`, which about halves the JSON.
fn without_needless_decimals<S: Serializer>(topologies: &ByTopology, serializer: S) -> Result<S::Ok, S::Error> {
    let short = |value: &f64| match value.fract() == 0.0 || value.abs() >= 100.0 {
        true => serde_json::Number::from(value.round() as i64),
        false => serde_json::Number::from_f64(*value).unwrap_or_else(|| 0.into()),
    };
    serializer.collect_map(topologies.iter().map(|(name, series)| {
        let series = series.iter().map(|(measure, values)| (measure, Vec::from_iter(values.iter().map(short))));
        (name, BTreeMap::from_iter(series))
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn histories_are_merged_from_their_ends() {
        let one = json!({"workers": 1, "topologies": {"t": {"lag": [1], "lag_seconds": [4], "worker_share": [1]}}});
        let other = json!({"workers": 3, "topologies": {"t": {"lag": [5, 7], "lag_seconds": [3, 2]}}});
        let merged = MeasureHistory::merge(vec![from_value(one).unwrap(), from_value(other).unwrap()]);
        let expected = json!({"t": {"lag": [5, 8], "lag_seconds": [3, 4], "worker_share": [0.25]}});
        assert_eq!(json!(merged)["topologies"], expected);
    }
}
