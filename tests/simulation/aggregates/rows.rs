//! Aggregates over rows.

use fastrand::Rng;

use super::model::{self, FIELDS, Load};
use super::*;
use crate::shuffle::{Inputs, run_shuffled};

#[test]
fn every_function_takes_back_exactly_what_a_row_gave() {
    for (load, seed) in Load::with_seeds(10) {
        let (mut random, by_site) = (Rng::with_seed(seed), seed % 5 > 0 || load != Load::Light);
        let (partitions, mut table, mut records) = (random.u32(1..4), Vec::<model::Reading>::new(), Vec::new());
        for partition in 0..partitions {
            let change = |row: model::Reading| {
                table.retain(|old| old.key != row.key);
                if seed % 4 * 2 > (row.time.unsigned_abs() + row.site.unsigned_abs()) % 8 {
                    return record(&row.key, row.time, "");
                }
                table.push(row.clone());
                row.to_record()
            };
            let keys = if load == Load::Crowded { 200 } else { 25 };
            let rows = model::readings(&mut random, (partition, partitions), keys, 120, load);
            records.push(rows.into_iter().map(change).collect());
        }
        let topology = over_rows(&format!("by: {}, {FIELDS}", if by_site { "value.site" } else { "key" }));
        let output = run_shuffled(&topology, &Inputs::from([("in", records)]), seed);

        let mut groups = BTreeMap::<_, Vec<_>>::new();
        table.iter().for_each(|row| groups.entry(row.group(by_site)).or_default().push(row));
        let expected = groups.into_iter().map(|(key, rows)| (key, model::fields(&rows))).collect();
        assert_eq!(latest(&output), expected, "{load:?}, seed {seed}");
    }
}

#[test]
fn a_row_that_stays_in_its_group_gives_one_update_with_the_time_of_the_change() {
    let mut runner = start(&over_rows("by: {}, fields: {v: sum(value)}"));
    for (time, value) in [(50, "1"), (20, "2"), (10, "")] {
        send(&mut runner, &[("a", time, value)]);
    }
    assert_eq!(Vec::from_iter(runner.output.iter().map(|record| record.time)), [50, 20, 10]);
    assert_eq!(drain(&mut runner), [r#"all {"v":1}"#, r#"all {"v":2}"#, "all null"]);
}

#[test]
fn a_huge_double_that_has_gone_leaves_no_rounding() {
    let mut runner = start(&over_rows("by: {}, fields: {v: sum(value)}"));
    send(&mut runner, &[("a", 0, "1e30"), ("b", 0, "0.1"), ("c", 0, "3")]);
    drain(&mut runner);
    send(&mut runner, &[("a", 0, "")]);
    send(&mut runner, &[("b", 0, "")]);
    assert_eq!(drain(&mut runner), [r#"all {"v":3.1}"#, r#"all {"v":3}"#]);
}

#[test]
fn a_row_of_the_wrong_type_costs_its_group_results_only_while_it_is_there() {
    let file = format!("{}errors: skip", file("tables", "by: {}, fields: {n: count(), v: max(value.v)}"));
    let mut runner = start(&Topology::from_yaml(&file).unwrap());
    for (key, value) in [("a", r#"{"v":1}"#), ("b", r#"{"v":"x"}"#), ("b", r#"{"v":2}"#), ("b", "{}"), ("b", "")] {
        send(&mut runner, &[(key, 0, value)]);
    }
    assert_eq!(drain(&mut runner), [r#"all {"n":1,"v":1}"#, r#"all {"n":2,"v":2}"#, r#"all {"n":1,"v":1}"#]);
    assert_eq!(runner.tasks.iter().map(|task| task.report().counters.skipped).sum::<u64>(), 2);
}

#[test]
fn a_row_too_large_to_send_is_not_stored_either() {
    let file = format!("{}errors: skip", file("tables", "by: {}, fields: {n: count(), v: size(last(value))}"));
    let mut runner = start(&Topology::from_yaml(&file).unwrap());
    send(&mut runner, &[("a", 0, r#""x""#), ("b", 1, &format!("{:?}", "x".repeat(300 << 10)))]);
    send(&mut runner, &[("b", 2, "")]);
    assert_eq!(drain(&mut runner), [r#"all {"n":1,"v":1}"#]);
}

#[test]
fn rows_of_a_group_that_expired_take_nothing_from_its_successor() {
    let mut runner = start(&over_rows("by: value.g, ttl: 100ms, fields: {v: sum(value.v)}"));
    send(&mut runner, &[("a", 0, r#"{"g":"x","v":1}"#), ("b", 0, r#"{"g":"x","v":2}"#)]);
    send(&mut runner, &[("c", 100, r#"{"g":"y","v":4}"#)]);
    send(&mut runner, &[("a", 101, r#"{"g":"x","v":8}"#), ("b", 102, "")]);
    send(&mut runner, &[("a", 103, "")]);
    let mut seen = drain(&mut runner);
    seen.retain(|row| row.starts_with('x'));
    assert_eq!(seen, [r#"x {"v":3}"#, "x null", r#"x {"v":8}"#, "x null"]);
}
