//! A record that would be multiplied past the limit fails whole, and takes bounded memory until then.

use super::*;

/// Runs `records` and then a small one, and gives how many results and dead letters there were.
fn outcome(flows: &str, records: &[InputRecord]) -> (usize, usize) {
    let mut runner = start(&topology("", &format!("{flows}\nerrors: {{dead_letter: dead}}")), 1);
    let partition = Partition::new(&Topic::new("in"), 0);
    runner.produce(&partition, records.iter().chain([&record("small", 1, "[1]")])).unwrap();
    runner.settle().unwrap();
    (values(&runner, "out").len(), values(&runner, "dead").len())
}

fn items() -> String {
    format!("[{}0]", "0,".repeat(50_000))
}

#[test]
fn keys_and_headers_count_for_each_item_of_a_list() {
    let flow = "  f: {from: in, steps: [flat_map: value], to: out}";
    let with_header = InputRecord { headers: vec![("h".into(), Some(vec![0; 100_000]))], ..record("k", 1, &items()) };
    let records = [record("k", 1, "[1, 2]"), record(&"k".repeat(30_000), 1, &items()), with_header];
    assert_eq!(outcome(flow, &records), (3, 2));
}

#[test]
fn a_record_that_has_waited_for_its_turn_fails_whole_too() {
    let steps = "[dedupe: {id: d, by: size(value), within: 1s}, flat_map: value]";
    let mut runner = start(&topology("", &format!("  f: {{from: in, steps: {steps}, to: out}}\nerrors: skip")), 2);
    send(&mut runner, 0, &[("a", 1, "[1]"), (&"k".repeat(30_000), 2, &items())]);
    send(&mut runner, 1, &[("b", 3, "[2, 3]")]);
    runner.settle().unwrap();
    let mut results = values(&runner, "out");
    results.sort();
    assert_eq!(results, ["1", "2", "3"]);
}

#[test]
fn dead_letters_count_for_each_item_that_fails() {
    let flow = "  f: {from: in, steps: [flat_map: value, map: 1 / value], to: out}";
    assert_eq!(outcome(flow, &[record("k", 1, &items())]), (1, 1));
}

#[test]
fn headers_count_for_each_pair_of_a_join() {
    let flows = "  rights: {from: in, steps: [filter: size(value) > 1, flat_map: value]}
  f: {from: in, steps: [filter: size(value) == 1, map: {n: 1}, join: {id: j, with: rights, within: 1s, as: r}], to: out}";
    let left = InputRecord { headers: vec![("h".into(), Some(vec![0; 100_000]))], ..record("k", 1, "[1]") };
    assert_eq!(outcome(flows, &[record("k", 1, &format!("[{}0]", "0,".repeat(2000))), left]), (0, 1));
}

#[test]
fn keys_count_for_each_hopping_window() {
    let window = "{hopping: 10000ms, every: 1ms}";
    let flow = format!(
        "  f: {{from: in, steps: [aggregate: {{id: a, by: key, window: {window}, fields: {{n: count()}}}}], to: out}}"
    );
    assert_eq!(outcome(&flow, &[record(&"k".repeat(30_000), 1, "1")]), (10_000, 1));
}
