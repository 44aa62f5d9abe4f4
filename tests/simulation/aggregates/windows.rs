//! Each kind of window against the model, over several partitions, in any order and with restarts anywhere.

use fastrand::Rng;

use super::model::{self, FIELDS, Load, Reading, Shape};
use super::*;
use crate::shuffle::{Inputs, events, run_shuffled, seeds};
use anabranch_types::partition_for;

const GRACE: Millis = 25;

/// Runs an aggregate with these options on the input that `seed` picks. Odd seeds need a repartition.
fn run(options: &str, load: Load, seed: u64) -> (Vec<Reading>, bool, Vec<OutputRecord>) {
    let (mut random, by_site) = (Rng::with_seed(seed), seed % 2 == 1);
    let (by, policy) = (if by_site { "value.site" } else { "key" }, ["fail", "skip", "fail"][seed as usize % 3]);
    let file = format!("{}errors: {policy}", file("sources", &format!("by: {by}, {options} {FIELDS}")));
    let partitions = random.u32(1..4);
    let all: Vec<_> = (0..partitions).map(|at| model::readings(&mut random, (at, partitions), 2, 70, load)).collect();
    let records = all.iter().map(|readings| readings.iter().map(Reading::to_record).collect()).collect();
    let output = run_shuffled(&Topology::from_yaml(&file).unwrap(), &Inputs::from([("in", records)]), seed);
    (all.concat(), by_site, output)
}

fn matches_the_model(shape: Shape) {
    for (load, seed) in Load::with_seeds(6) {
        let (all, by_site, output) = run(&format!("{}, emit: final,", shape.option(GRACE)), load, seed);
        let mut windows = shape.windows(GRACE, by_site, &all);
        windows.sort_by_key(|window| (window.key.clone(), window.time));
        let finals = events(&output, "out");
        for ((key, time, value), window) in finals.iter().zip(&windows) {
            assert_eq!(
                (key, *time, &value.parse().unwrap()),
                (&window.key, window.time, &window.value),
                "{load:?}, seed {seed}"
            );
        }
        assert!(finals.len() == windows.len() && finals.len() > 3, "{load:?}, seed {seed}");
        for window in &windows {
            let own = output.iter().filter(|record| record.key.as_deref() == Some(window.key.as_bytes()));
            assert!(own.is_sorted_by_key(|record| record.time), "{load:?}, seed {seed}");
        }

        let (_, _, output) = run(&format!("{},", shape.option(GRACE)), load, seed);
        let rows = latest(&output);
        for window in &windows {
            assert_eq!(rows.get(&window.row_key), Some(&window.value), "{}, {load:?}, seed {seed}", window.row_key);
            let last = output.iter().rfind(|record| record.key.as_deref() == Some(window.row_key.as_bytes()));
            assert_eq!(last.unwrap().time, window.newest);
        }
        assert_eq!(rows.len(), windows.len(), "{load:?}, seed {seed}");
    }
}

#[test]
fn tumbling_windows_match_the_model() {
    matches_the_model(Shape::Hopping { size: 60, every: 60 });
}

#[test]
fn hopping_windows_match_the_model() {
    matches_the_model(Shape::Hopping { size: 70, every: 15 });
}

#[test]
fn sessions_match_the_model() {
    matches_the_model(Shape::Session(7));
}

#[test]
fn sliding_windows_match_the_model() {
    matches_the_model(Shape::Sliding(40));
}

#[test]
fn groups_with_no_window_match_the_model() {
    for (load, seed) in Load::with_seeds(6) {
        let (all, by_site, output) = run("", load, seed);
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        all.iter().for_each(|record| groups.entry(record.group(by_site)).or_default().push(record));
        let expected = groups.into_iter().map(|(key, records)| (key, model::fields(&records))).collect();
        assert_eq!(latest(&output), expected, "{load:?}, seed {seed}");
    }
}

#[test]
fn heavy_loads_reach_the_pages_of_every_kind_of_window() {
    let shapes = [Shape::Hopping { size: 70, every: 15 }, Shape::Session(7), Shape::Sliding(40)];
    for (shape, load) in shapes.into_iter().flat_map(|shape| [(shape, Load::LongNames), (shape, Load::Crowded)]) {
        let mut runner = start(&over_events(&format!("{}, emit: final, {FIELDS}", shape.option(GRACE))));
        let readings = model::readings(&mut Rng::with_seed(0), (0, 1), 2, 70, load);
        for some in readings.chunks(10) {
            feed(&mut runner, &Vec::from_iter(some.iter().map(Reading::to_record)));
        }
        assert!(usage(&runner).pages > 0, "{shape:?}, {load:?}");
    }
}

#[test]
fn a_group_starts_anew_after_each_gap_as_long_as_its_ttl() {
    const TTL: Millis = 40;
    let topology = over_events(&format!("ttl: {TTL}ms, fields: {{since: min(value), n: count()}}"));
    for seed in seeds(6) {
        let (mut random, mut partitions) = (Rng::with_seed(seed), vec![Vec::new(); 3]);
        let (mut lives, mut expected) = (BTreeMap::new(), BTreeMap::<_, i64>::new());
        for time in (0..200).map(|n| n * 5) {
            let key = random.u8(..8).to_string();
            let (since, newest) = lives.entry(key.clone()).or_insert((time, time));
            (*since, *newest) = (if time - *newest < TTL { *since } else { time }, time);
            *expected.entry((key.clone(), *since)).or_default() += 1;
            partitions[partition_for(key.as_bytes(), 3) as usize].push(record(&key, time, &time.to_string()));
        }
        // Updates may merge, but a group gives its last one before it is deleted.
        let mut counts = BTreeMap::new();
        for (key, _, row) in events(&run_shuffled(&topology, &Inputs::from([("in", partitions)]), seed), "out") {
            if !row.is_empty() {
                let row: Json = row.parse().unwrap();
                counts.insert((key, row["since"].as_i64().unwrap()), row["n"].as_i64().unwrap());
            }
        }
        assert!(expected.len() > 2 * lives.len(), "seed {seed}");
        assert_eq!(counts, expected, "seed {seed}");
    }
}

#[test]
fn many_windows_that_close_at_once_come_earliest_first() {
    for shape in [Shape::Hopping { size: 60, every: 20 }, Shape::Session(30), Shape::Sliding(30)] {
        let mut runner = start(&over_events(&format!("{}, emit: final, fields: {{n: count()}}", shape.option(1000))));
        let mut random = Rng::with_seed(3);
        let records = (0..2500).map(|n| record(&random.u32(..700).to_string(), n / 20, "1"));
        feed(&mut runner, &Vec::from_iter(records));
        end(&mut runner);
        assert!(runner.output.len() > 1024 && runner.output.is_sorted_by_key(|record| record.time), "{shape:?}");
    }
}

#[test]
fn sliced_windows_in_a_zone_agree_with_whole_ones_when_clocks_change() {
    for change in ["2025-03-30T01:00:00Z", "2025-10-26T01:00:00Z"] {
        let change = change.parse::<jiff::Timestamp>().unwrap().as_millisecond();
        let records = Vec::from_iter((-30..30).map(|n| record("k", change + n * 600_000, "1")));
        let [finals, updates] = ["final", "updates"].map(|emit| {
            let window = "window: {hopping: 3h, every: 30m, zone: Europe/Paris}";
            let mut runner = start(&over_events(&format!("{window}, emit: {emit}, fields: {{n: count()}}")));
            feed(&mut runner, &records);
            end(&mut runner);
            runner.output
        });
        let finals =
            Vec::from_iter(events(&finals, "out").into_iter().map(|(.., value)| value.parse::<Json>().unwrap()));
        let mut by_start = finals.clone();
        by_start.sort_by_key(|value| value["window_start"].to_string());
        assert_eq!(by_start, Vec::from_iter(latest(&updates).into_values()));
        for value in finals {
            let [start, end] = ["window_start", "window_end"]
                .map(|bound| value[bound].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_millisecond());
            assert_eq!(
                value["n"],
                records.iter().filter(|record| (start..end).contains(&record.time.unwrap())).count()
            );
        }
    }
}

#[test]
fn a_results_own_time_is_never_late_downstream() {
    for shape in [Shape::Hopping { size: 70, every: 15 }, Shape::Session(7), Shape::Sliding(40)] {
        for (emit, between) in [("final", ""), ("updates", "changes,")] {
            let first = format!("aggregate: {{id: a, {}, emit: {emit}, fields: {{n: count()}}}}", shape.option(GRACE));
            let second = "aggregate: {id: b, by: {}, window: {sliding: 1ms, grace: 0s}, emit: final}";
            let flow = format!("{{from: in, steps: [{first}, {between} {second}], to: out}}");
            let file =
                format!("name: t\nsources: {{in: {{topic: in}}}}\nflows: {{f: {flow}}}\nerrors: {{dead_letter: late}}");
            let readings = model::readings(&mut Rng::with_seed(5), (0, 1), 3, 100, Load::Light);
            let inputs = Inputs::from([("in", vec![readings.iter().map(Reading::to_record).collect()])]);
            let output = run_shuffled(&Topology::from_yaml(&file).unwrap(), &inputs, 5);
            let late_at_b = |record: &OutputRecord| record.headers.contains(&("error.step".into(), Some("b".into())));
            assert!(!events(&output, "out").is_empty() && !output.iter().any(late_at_b), "{shape:?} {emit}");
        }
    }
}
