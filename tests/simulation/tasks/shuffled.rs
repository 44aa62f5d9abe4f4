//! Final results depend on no speed, batch size or restart.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::*;
use crate::shuffle::{Inputs, events, rows, run_calmly, run_shuffled, seeds};
use anabranch_types::partition_for;

/// Several stages, one of which feeds itself, over topics with different partition counts.
const TOPOLOGY: &str = "
name: t
sources: {north: {topic: north}, south: {topic: south}}
flows:
  by_site:
    from: [north, south]
    steps:
      - filter: value.v != 0
      - aggregate: {id: site, by: value.site, window: {tumbling: 100ms, grace: 30ms}, emit: final, fields: {v: sum(value.v)}}
      - map: value.v
    to: by-site
  overall:
    from: by_site
    steps:
      - aggregate:
          {id: all, by: {}, window: {hopping: 300ms, every: 200ms, grace: 0s}, emit: final, fields: {v: sum(value)}}
    to: overall
  by_key:
    from: north
    steps:
      - aggregate: {id: key, window: {hopping: 60ms, every: 20ms, grace: 10ms}, fields: {n: count(), low: min(value.v)}}
      - filter: value.n % 3 != 0
    to: by-key
  sites:
    from: south
    steps:
      - aggregate: {id: sites, by: value.site, window: {tumbling: 50ms}, emit: final, fields: {v: max(value.v)}}
  totals:
    from: [sites, south]
    steps:
      - aggregate: {id: totals, by: value.v % 3, fields: {n: count(), mean: avg(value.v)}}
    to: totals
";

/// A key, a time, a site and a number.
type Reading = (String, Millis, u8, i64);

/// Each partition has a pace of its own, and is out of order by more than the grace.
fn readings(random: &mut Rng, partition: u32, partitions: u32) -> Vec<Reading> {
    let keys = (0..).map(|key| format!("k{key}")).filter(|key| partition_for(key.as_bytes(), partitions) == partition);
    let (keys, pace): (Vec<_>, _) = (keys.take(3).collect(), random.i64(5..25));
    let reading =
        |n| (keys[random.usize(..3)].clone(), 100 + n * pace - random.i64(0..90), random.u8(..5), random.i64(-2..9));
    (0..60).map(reading).collect()
}

/// What `by-site` must hold, worked out from each partition by itself.
fn model<'a>(partitions: impl Iterator<Item = &'a Vec<Reading>>) -> Vec<(String, Millis, String)> {
    let mut sums = BTreeMap::<_, i64>::new();
    for readings in partitions {
        let mut watermark = Millis::MIN;
        for (_, time, site, v) in readings {
            watermark = watermark.max(*time);
            let end = time - time.rem_euclid(100) + 100;
            if *v != 0 && watermark < end + 30 {
                *sums.entry((site.to_string(), end - 1)).or_default() += v;
            }
        }
    }
    sums.into_iter().map(|((site, time), sum)| (site, time, sum.to_string())).collect()
}

#[test]
fn shuffling_speeds_batches_and_restarts_never_changes_final_results() {
    for seed in seeds(16) {
        let mut random = Rng::with_seed(seed);
        let policy = ["fail", "{dead_letter: late}"][seed as usize % 2];
        let topology = Topology::from_yaml(&format!("{TOPOLOGY}errors: {policy}")).unwrap();
        let topics = ["north", "south"].map(|topic| {
            let partitions = random.u32(1..5);
            (topic, (0..partitions).map(|partition| readings(&mut random, partition, partitions)).collect::<Vec<_>>())
        });
        let as_records = |readings: &Vec<Reading>| {
            readings
                .iter()
                .map(|(key, time, site, v)| record(key, *time, &format!(r#"{{"site":{site},"v":{v}}}"#)))
                .collect()
        };
        let inputs: Inputs = topics.iter().map(|(topic, all)| (*topic, all.iter().map(as_records).collect())).collect();

        let (calm, shuffled) = (run_calmly(&topology, &inputs), run_shuffled(&topology, &inputs, seed));
        assert_eq!(events(&shuffled, "by-site"), model(topics.iter().flat_map(|(_, all)| all)), "seed {seed}");
        for topic in ["overall", "late"] {
            assert_eq!(events(&shuffled, topic), events(&calm, topic), "{topic}, seed {seed}");
        }
        for topic in ["by-key", "totals"] {
            assert_eq!(rows(&shuffled, topic), rows(&calm, topic), "{topic}, seed {seed}");
            assert!(!rows(&calm, topic).is_empty() && !events(&calm, "overall").is_empty());
        }
    }
}
