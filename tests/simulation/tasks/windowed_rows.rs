//! Steps on the rows of a windowed aggregate, which forget a window once it has closed.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::json;

use super::lookups::parse;
use super::tables::{changes, spread};
use super::*;
use crate::shuffle::{Inputs, rows, run_shuffled, seeds};
use anabranch_engine::record::Timestamp;

fn after_windows(window: &str, steps: &str) -> Topology {
    let counting = |id| format!("aggregate: {{id: {id}, window: {window}, fields: {{n: count()}}}}");
    parse(&format!(
        "sources: {{in: {{topic: in}}, other: {{topic: other}}}}\ntables: {{users: {{topic: users}}}}\nflows:
  others: {{from: other, steps: [{}]}}
  out: {{from: in, steps: [{}, set: {{user: \"'u'\"}}, {steps}], to: out}}",
        counting("b"),
        counting("a"),
    ))
}

#[test]
fn state_after_a_windowed_aggregate_stops_growing() {
    const SUM: &str = "aggregate: {id: sum, by: {}, fields: {n: sum(value.n)}}";
    let lookups = [
        "",
        "lookup: {table: users, as: r, kind: left},",
        "lookup: {table: users, key: value.user, as: r},",
        "lookup: {table: others, as: r, kind: left},",
    ];
    for window in ["{tumbling: 10ms}", "{session: 5ms}", "{sliding: 5ms}"] {
        for lookup in lookups {
            let mut runner = start(&after_windows(window, &format!("{lookup} {SUM}, map: value.n")), 1);
            runner.produce(&Partition::new(&Topic::new("users"), 0), [&record("u", 0, "1")]).unwrap();
            let stored = [0, 20, 40].map(|from| {
                for time in (from..from + 20).map(|n| n * 10) {
                    send(&mut runner, 0, &[("both", time, "1"), ("left", time, "1")]);
                    let others = ["both", "right"].map(|key| record(key, time, "1"));
                    runner.produce(&Partition::new(&Topic::new("other"), 0), &others).unwrap();
                }
                wait(&mut runner, 4000);
                runner.tasks.iter_mut().map(|task| task.count_stored_keys().unwrap()).sum::<usize>()
            });
            assert_eq!(stored[1], stored[2], "{window} {lookup}");
            assert_eq!(rows(&runner.output, "out")["all"], "120", "{window} {lookup}");
        }
    }
}

#[test]
fn a_window_is_kept_until_the_window_that_it_looks_up_has_closed_too() {
    let steps = "lookup: {table: others, as: r, kind: left}, map: [value.n, 'coalesce(value.r.n, 0)']";
    let topology = after_windows("{tumbling: 50ms}", steps);
    for seed in seeds(8) {
        let mut random = Rng::with_seed(seed);
        let sides = [(); 2].map(|()| changes(&mut random, (150, 8), |_, _| json!(1)));
        let mut counts = BTreeMap::<_, [u32; 2]>::new();
        for (side, events) in sides.iter().enumerate() {
            for (key, time, _) in events.iter().filter(|(.., value)| !value.is_null()) {
                counts.entry(format!("{key}@{}", Timestamp::from_millis(time / 50 * 50).unwrap())).or_default()
                    [side] += 1;
            }
        }
        let expected =
            counts.into_iter().filter(|(_, [left, _])| *left > 0).map(|(key, both)| (key, json!(both).to_string()));
        let [left, right] = sides.map(|events| spread(&events, 2, true));
        let inputs = Inputs::from([("in", left), ("other", right), ("users", vec![Vec::new()])]);
        assert_eq!(rows(&run_shuffled(&topology, &inputs, seed), "out"), expected.collect(), "seed {seed}");
    }
}

#[test]
fn only_open_windows_follow_a_table_and_closed_ones_can_still_be_looked_up() {
    let user = |runner: &mut InMemoryTopology, value| {
        runner.produce(&Partition::new(&Topic::new("users"), 0), [&record("u", 0, value)])
    };
    let mut runner =
        start(&after_windows("{tumbling: 1s}", "lookup: {table: users, key: value.user, as: r}, map: value.r"), 1);
    user(&mut runner, "1").unwrap();
    send(&mut runner, 0, &[("a", 0, "1"), ("a", 5000, "1")]);
    runner.settle().unwrap();
    user(&mut runner, "2").unwrap();
    runner.settle().unwrap();
    assert_eq!(Vec::from_iter(rows(&runner.output, "out").into_values()), ["1", "2"]);

    let previous = "lookup: {table: others, key: \"'a@1970-01-01T00:00:00Z'\", as: r}, map: value.r.n";
    let mut runner = start(&after_windows("{tumbling: 1s}", previous), 1);
    runner.produce(&Partition::new(&Topic::new("other"), 0), &[record("a", 0, "1"), record("a", 5000, "1")]).unwrap();
    wait(&mut runner, 2000);
    send(&mut runner, 0, &[("a", 5000, "1")]);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["1"]);
}
