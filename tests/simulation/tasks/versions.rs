//! Lookups at event time: the order of waiting events, and deletes that have no time of their own.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::json;

use super::lookups::parse;
use super::tables::{changes, spread};
use super::*;
use crate::shuffle::{Inputs, run_shuffled, seeds};
use anabranch::Document;

fn looking_up(table: &str, history: &str, shape: &str) -> Topology {
    parse(&format!(
        "sources: {{in: {{topic: in}}}}\ntables: {{users: {{topic: users, {table}}}}}\nflows:
  out: {{from: in, to: out, steps: [lookup: {{table: users, as: user, kind: left, at: {{event_time: {history}}}}}, map: '{shape}']}}"
    ))
}

fn change(runner: &mut InMemoryTopology, records: &[(&str, Millis, &str)]) {
    let as_record = |(key, time, value): &(&str, Millis, &str)| InputRecord {
        value: (!value.is_empty()).then(|| value.as_bytes().into()),
        ..record(key, *time, "")
    };
    runner.produce(&Partition::new(&Topic::new("users"), 0), &Vec::from_iter(records.iter().map(as_record))).unwrap();
    runner.settle().unwrap();
}

#[test]
fn events_of_one_key_keep_their_order_at_any_pace() {
    for seed in seeds(8) {
        let mut random = Rng::with_seed(seed);
        let users = changes(&mut random, (100, 6), |_, n| json!(n));
        let mut clicks = changes(&mut random, (200, 6), |_, n| json!({"n": n}));
        clicks.retain(|(.., value)| !value.is_null());
        clicks.iter_mut().for_each(|(_, time, _)| *time = (*time - random.i64(0..90)).max(0));
        let inputs = Inputs::from([("in", spread(&clicks, 2, true)), ("users", spread(&users, 2, true))]);

        let (mut expected, mut found) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        clicks.iter().for_each(|(key, _, click)| expected.entry(key.clone()).or_default().push(click["n"].to_string()));
        for record in run_shuffled(&looking_up("", "60ms", "value.n"), &inputs, seed) {
            let [key, n] = [record.key, record.value].map(|bytes| String::from_utf8(bytes.unwrap()).unwrap());
            found.entry(key).or_default().push(n);
        }
        assert_eq!(found, expected, "seed {seed}");
    }
}

#[test]
fn an_event_waits_behind_its_own_key_only_and_one_from_the_future_does_not_wait_for_its_time() {
    let mut runner = start(&looking_up("", "1h", "value.n"), 1);
    change(&mut runner, &[("a", 20, "1")]);
    let future = ("c", NOW + 86_400_000, r#"{"n":4}"#);
    send(&mut runner, 0, &[("a", 30, r#"{"n":1}"#), ("a", 10, r#"{"n":2}"#), ("b", 10, r#"{"n":3}"#), future]);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["3"]);
    restart(&mut runner);
    change(&mut runner, &[("a", 31, "2")]);
    assert_eq!(values(&runner, "out"), ["3", "1", "2", "4"]);
}

/// The `v` of the row that an event of the key `a` sees at each of `times`, or 0. The table is then far past them.
fn seen(table: &str, history: &[(&str, Millis, &str)], times: &[Millis]) -> String {
    let mut runner = start(&looking_up(table, "1h", "value.user == null ? 0 : value.user.v"), 1);
    change(&mut runner, history);
    restart(&mut runner);
    change(&mut runner, &[("z", 9000, r#"{"at":9000,"after":{"at":9000}}"#)]);
    send(&mut runner, 0, &Vec::from_iter(times.iter().map(|time| ("a", *time, "{}"))));
    runner.settle().unwrap();
    values(&runner, "out").join(" ")
}

#[test]
fn a_debezium_delete_leaves_the_version_that_it_removes_to_earlier_events() {
    let put = ("a", 100, r#"{"op":"c","after":{"at":100,"v":1}}"#);
    let delete = ("a", 500, r#"{"op":"d","before":{"at":100,"v":1}}"#);
    let dated = ("a", 7000, r#"{"op":"d","before":{"at":100,"v":1},"source":{"ts_ms":500},"ts_ms":6000}"#);
    let again = ("a", 800, r#"{"op":"c","after":{"at":800,"v":2}}"#);
    for table in ["", ", repartition: true"].map(|more| format!("envelope: debezium, time: value.at{more}")) {
        for delete in [delete, dated] {
            assert_eq!(seen(&table, &[put, delete], &[99, 100, 499, 500, 800]), "0 1 1 0 0");
            assert_eq!(seen(&table, &[put, delete, again], &[499, 500, 799, 800]), "1 0 0 2");
        }
    }
}

#[test]
fn a_tombstone_hides_no_row_that_is_put_back_and_is_never_before_the_row_that_it_deletes() {
    let (table, put, times) = ("time: value.at", ("a", 0, r#"{"at":100,"v":1}"#), [70, 100, 299, 300, 6000]);
    assert_eq!(seen(table, &[put, ("a", 5000, ""), ("a", 0, r#"{"at":300,"v":2}"#)], &times), "0 1 1 2 2");
    assert_eq!(seen(table, &[put, ("a", 5000, ""), ("a", 0, r#"{"at":50,"v":2}"#)], &times), "2 2 2 2 2");
    assert_eq!(seen(table, &[put, ("a", 0, "")], &times), "0 1 0 0 0");
    assert_eq!(seen(table, &[put, ("b", 0, r#"{"at":300}"#), ("a", 0, "")], &times), "0 1 1 0 0");
}

#[test]
fn a_row_whose_delete_had_no_time_is_freed() {
    let mut runner = start(&looking_up("time: value.at", "10ms", "value"), 1);
    let mut stored_after = |key: &str, time: Millis| {
        let row = format!(r#"{{"at":{time}}}"#);
        change(&mut runner, &[(key, 0, &row), (key, time + 5, ""), ("z", 0, &format!(r#"{{"at":{}}}"#, time + 90))]);
        send(&mut runner, 0, &[("z", time + 80, "{}")]);
        runner.settle().unwrap();
        runner.tasks[0].count_stored_keys().unwrap()
    };
    let counts = [("a", 100), ("b", 200), ("c", 300)].map(|(key, time)| stored_after(key, time));
    assert_eq!(counts[1], counts[2]);
}

#[test]
fn a_file_of_changes_dates_its_deletes_alike() {
    let text = "{name: t, sources: {in: {topic: in}},
      tables: {users: {file: u.jsonl, envelope: debezium, key: value.id, time: value.at}},
      flows: {f: {from: in, to: out, steps: [lookup: {table: users, as: user, at: {event_time: 1h}}, map: value.user.at]}}}";
    let content = r#"{"op":"c","after":{"id":"a","at":100}}
{"op":"d","before":{"id":"a","at":100},"ts_ms":500}
{"op":"c","after":{"id":"a","at":700}}
{"op":"d","before":{"id":"a","at":700},"ts_ms":5000}
{"op":"c","after":{"id":"a","at":900}}"#;
    let document = Document::new("t.yaml", text).with_file("u.jsonl", content);
    let mut runner = start(&Topology::compile(document, &Default::default()).unwrap(), 1);
    send(&mut runner, 0, &[499, 500, 800, 6000].map(|time| ("a", time, "{}")));
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["100", "700", "900"]);
}
