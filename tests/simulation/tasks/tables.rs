//! Tables, against a map.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::json;

use super::*;
use crate::shuffle::{Inputs, events, rows, run_loaded, run_shuffled, seeds};
use anabranch_types::partition_for;

/// A key, a time, and a value that is null for a delete.
pub type Change = (String, Millis, serde_json::Value);

/// Changes to the keys from 0 to `keys`, in order of time. `value` gets a number that no other has.
pub fn changes(
    random: &mut Rng,
    (count, keys): (u32, u32),
    value: impl Fn(&mut Rng, u32) -> serde_json::Value,
) -> Vec<Change> {
    let mut change = |n| {
        let value = if random.u8(..5) == 0 { json!(null) } else { value(random, n) };
        (random.u32(..keys).to_string(), Millis::from(n / 2 * 7), value)
    };
    (0..count).map(&mut change).collect()
}

/// In `count` partitions, by murmur2 or else by the CRC32 that librdkafka uses.
pub fn spread(changes: &[Change], count: u32, by_murmur2: bool) -> Vec<Vec<InputRecord>> {
    let mut partitions = vec![Vec::new(); count as usize];
    for (key, time, value) in changes {
        let mut crc = flate2::Crc::new();
        crc.update(key.as_bytes());
        let partition = if by_murmur2 { partition_for(key.as_bytes(), count) } else { crc.sum() % count };
        let value = (!value.is_null()).then(|| value.to_string().into());
        partitions[partition as usize].push(InputRecord { value, ..record(key, *time, "") });
    }
    partitions
}

pub fn latest(changes: &[Change]) -> BTreeMap<String, serde_json::Value> {
    let mut rows: BTreeMap<_, _> = changes.iter().map(|(key, _, value)| (key.clone(), value.clone())).collect();
    rows.retain(|_, value| !value.is_null());
    rows
}

fn table(options: &str, flows: &str) -> Topology {
    Topology::from_yaml(&format!("name: t\ntables: {{in: {{topic: in, {options}}}}}\nflows:\n{flows}")).unwrap()
}

fn as_debezium(changes: &[Change]) -> Vec<Change> {
    let wrapped = changes.iter().flat_map(|(key, time, row)| {
        let key = format!(r#"{{"schema":{{}},"payload":{{"id":{key}}}}}"#);
        let change = json!({"before": null, "after": row, "op": if row.is_null() { "d" } else { "u" }});
        [Some((key.clone(), *time, change)), row.is_null().then(|| (key, *time, json!(null)))]
    });
    wrapped.flatten().collect()
}

#[test]
fn a_filter_deletes_just_the_rows_that_had_passed() {
    let flows = "  big: {from: in, steps: [filter: value.v >= 5, set: {w: value.v * 2}, drop: [v]], to: big}
  events: {from: big, steps: [changes, map: value.n], to: events}";
    for seed in seeds(9) {
        let changes = changes(&mut Rng::with_seed(seed), (200, 15), |random, n| json!({"n": n, "v": random.u8(..10)}));
        let (options, input) = match seed % 3 {
            0 => ("", spread(&changes, 3, true)),
            1 => ("repartition: true", spread(&changes, 3, false)),
            _ => ("envelope: debezium", spread(&as_debezium(&changes), 3, true)),
        };
        let output = run_shuffled(&table(options, flows), &Inputs::from([("in", input)]), seed);

        let (mut passing, mut expected, mut numbers) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (key, time, value) in &changes {
            if let Some(v) = value["v"].as_u64().filter(|v| *v >= 5) {
                let row = json!({"n": value["n"], "w": v * 2}).to_string();
                passing.insert(key.clone(), row.clone());
                expected.push((key.clone(), *time, row));
                numbers.push((key.clone(), *time, value["n"].to_string()));
            } else if passing.remove(key).is_some() {
                expected.push((key.clone(), *time, String::new()));
            }
        }
        expected.sort();
        numbers.sort();
        assert_eq!((events(&output, "big"), rows(&output, "big")), (expected, passing), "seed {seed}");
        assert_eq!(events(&output, "events"), numbers, "seed {seed}");
    }
}

#[test]
fn a_ttl_leaves_the_rows_that_are_newer_than_it() {
    for seed in seeds(6) {
        let mut random = Rng::with_seed(seed);
        let mut changes = changes(&mut random, (240, 60), |_, n| json!(n));
        changes.iter_mut().for_each(|(_, time, _)| *time += random.i64(0..250));
        let inputs = Inputs::from([("in", spread(&changes, 3, true))]);
        let output = run_shuffled(&table("ttl: 300ms", "  all: {from: in, to: out}"), &inputs, seed);

        let watermark = |key: &str| {
            let partition = &inputs["in"][partition_for(key.as_bytes(), 3) as usize];
            partition.iter().filter_map(|record| record.time).max().unwrap()
        };
        let last: BTreeMap<_, _> = changes.iter().map(|(key, time, value)| (key, (*time, value))).collect();
        let kept = last.iter().filter(|(key, (time, value))| !value.is_null() && time + 300 > watermark(key));
        let expected: BTreeMap<_, _> = kept.map(|(key, (_, value))| (key.to_string(), value.to_string())).collect();
        assert!(!expected.is_empty() && expected.len() < latest(&changes).len());
        assert_eq!(rows(&output, "out"), expected, "seed {seed}");
    }
}

#[test]
fn a_ttl_that_an_edit_adds_applies_to_the_rows_so_far() {
    let flows = "  all: {from: in, to: out}";
    let mut runner = start(&table("", flows), 1);
    send(&mut runner, 0, &[("a", 0, "1"), ("b", 50, "2"), ("c", 100, "3")]);
    runner.settle().unwrap();
    swap(&mut runner, &table("ttl: 100ms", flows));
    runner.settle().unwrap();
    assert_eq!(events(&runner.output[3..], "out"), [("a".into(), 100, String::new())]);
}

#[test]
fn a_record_that_cannot_be_a_row_says_why() {
    let tombstone = InputRecord { value: None, ..record("a", 0, "") };
    for (options, record, words) in [
        ("", InputRecord { key: None, ..record("", 0, "1") }, "a row needs a key"),
        ("key: value.id", tombstone, "this delete has no value"),
        ("envelope: debezium", record("a", 0, r#"{"id": 1}"#), "not a Debezium change"),
        ("envelope: debezium", record("a", 0, r#"{"op": "t"}"#), "truncates"),
    ] {
        let mut runner = start(&table(options, "  all: {from: in, to: out}"), 1);
        runner.produce(&Partition::new(&Topic::new("in"), 0), [&record]).unwrap();
        let failure = runner.settle().unwrap_err().to_string();
        assert!(failure.contains("offset 0: table in: ") && failure.contains(words), "{failure}");
    }
}

#[test]
fn a_table_keyed_by_a_column_that_changes_has_the_rows_of_the_database() {
    let topology = table("envelope: debezium, key: value.handle", "  all: {from: in, to: out}");
    for seed in seeds(12) {
        let (mut random, mut users, mut changes) = (Rng::with_seed(seed), BTreeMap::new(), Vec::new());
        for time in 0..200 {
            let (id, handle) = (random.u8(..12), format!("h{}", random.u8(..20)));
            let (key, old) = (format!(r#"{{"id":{id}}}"#), users.remove(&id));
            let is_taken = users.values().any(|user: &serde_json::Value| user["handle"] == handle);
            let before = old.clone().filter(|_| seed % 2 == 0);
            if is_taken {
                // Compaction may have left only the tombstone.
                let delete = json!({"op": "d", "before": before.unwrap_or(json!({"id": id, "handle": ""}))});
                changes.extend((old.is_some() && random.bool()).then(|| (key.clone(), time, delete)));
                changes.push((key, time, json!(null)));
            } else {
                let (op, row) = (if old.is_some() { "u" } else { "c" }, json!({"id": id, "handle": handle, "n": time}));
                changes.push((key, time, json!({"op": op, "before": before, "after": row})));
                users.insert(id, row);
            }
        }
        let output = run_shuffled(&topology, &Inputs::from([("in", spread(&changes, 3, true))]), seed);
        let expected = users.values().map(|user| (user["handle"].as_str().unwrap().to_owned(), user.to_string()));
        assert_eq!(rows(&output, "out"), expected.collect(), "seed {seed}");
    }
}

#[test]
fn topologies_that_read_one_file_in_one_way_share_its_rows() {
    let file: String = (0..20_000).map(|row| format!("{row},town number {row}\n")).collect();
    let load = |table: &str, key: &str| {
        let text = format!(
            "{{name: {table}, sources: {{in: {{topic: in}}}}, tables: {{{table}: {{file: t.csv, key: {key}}}}},
              flows: {{f: {{from: in, steps: [lookup: {{table: {table}, as: row}}], to: out}}}}}}"
        );
        let document = anabranch::Document::new("t.yaml", text).with_file("t.csv", format!("id,name\n{file}"));
        let topology = Topology::compile(document, &Default::default()).unwrap();
        let Some(anabranch_engine::plan::ReplicatedTable::File(rows, _)) =
            topology.plan().shared(&anabranch_types::Name::new(table))
        else {
            panic!("`{table}` is from a file");
        };
        rows.clone()
    };
    let (one, same, other) = (load("a", "value.id"), load("b", "value.id"), load("a", "value.name"));
    assert!(std::sync::Arc::ptr_eq(&one, &same) && !std::sync::Arc::ptr_eq(&one, &other));
    let row = r#"{"id":"19999","name":"town number 19999"}"#;
    assert_eq!(one.latest(b"19999").unwrap().to_string(), row);
    assert_eq!(other.latest(b"town number 19999").unwrap().to_string(), row);
}

#[test]
fn a_row_that_moves_to_another_partition_keeps_its_unchanged_columns() {
    let topology =
        table("envelope: debezium, key: value.handle", "  all: {from: in, steps: [map: value.bio], to: out}");
    let changes = (0..20).flat_map(|id| {
        let change =
            |op, handle: &str, bio| json!({"op": op, "after": {"handle": format!("{handle}{id}"), "bio": bio}});
        [change("c", "old", json!(id)), change("u", "new", json!("__debezium_unavailable_value"))]
            .map(|change| (id.to_string(), 0, change))
    });
    let inputs = Inputs::from([("in", spread(&Vec::from_iter(changes), 3, true))]);
    for seed in seeds(3) {
        let expected = (0..20).map(|id| (format!("new{id}"), id.to_string()));
        assert_eq!(rows(&run_shuffled(&topology, &inputs, seed), "out"), expected.collect(), "seed {seed}");
    }
}

#[test]
fn unchanged_columns_follow_a_row_that_moves_again_and_again() {
    let topology = table("envelope: debezium, key: value.handle", "  all: {from: in, to: out}");
    for seed in seeds(6) {
        let (mut random, mut changes, mut expected) = (Rng::with_seed(seed), Vec::new(), BTreeMap::new());
        for id in 0..20 {
            let mut row = json!({"handle": format!("{id}-first"), "bio": id});
            changes.push((id.to_string(), 0, json!({"op": "c", "after": row})));
            for update in 0..6 {
                row["handle"] = json!(format!("{id}-{}", random.u8(..4)));
                let mut after = row.clone();
                after["bio"] = json!("__debezium_unavailable_value");
                changes.push((id.to_string(), update, json!({"op": "u", "after": after})));
            }
            expected.insert(row["handle"].as_str().unwrap().to_owned(), row.to_string());
        }
        let output = run_shuffled(&topology, &Inputs::from([("in", spread(&changes, 4, true))]), seed);
        assert_eq!(rows(&output, "out"), expected, "seed {seed}");
    }
}

#[test]
fn a_key_in_quotes_that_is_alone_in_its_partition_stops_no_lookup() {
    let topology = Topology::from_yaml(
        "{name: t, sources: {in: {topic: in}}, tables: {items: {topic: items}}, flows: {f: {from: in, to: out,
          steps: [lookup: {table: items, key: value.item, as: price}, map: value.price]}}}",
    );
    let (topology, quoted) = (topology.unwrap(), r#""red shoes""#);
    let is_apart = |key: &String| partition_for(key.as_bytes(), 4) != partition_for(quoted.as_bytes(), 4);
    let keys = [quoted.to_owned(), (0..).map(|n| format!("hat {n}")).find(is_apart).unwrap()];
    let items = keys.clone().map(|key| (key, 0, json!(1)));
    let orders = keys.clone().map(|key| (key.clone(), 0, json!({"item": key})));
    let inputs = Inputs::from([("items", spread(&items, 4, true)), ("in", spread(&orders, 4, true))]);
    for seed in seeds(4) {
        let expected = keys.clone().map(|key| (key, "1".to_owned()));
        assert_eq!(
            rows(&run_loaded(&topology, &inputs, "items", seed), "out"),
            BTreeMap::from(expected),
            "seed {seed}"
        );
    }
}

#[test]
fn an_id_in_a_csv_file_matches_with_any_number_of_zeros_after_its_point() {
    let text = "{name: t, sources: {in: {topic: in}}, tables: {ids: {file: t.csv, key: value.id}},
                 flows: {f: {from: in, steps: [lookup: {table: ids, as: row}], to: out}}}";
    let document = anabranch::Document::new("t.yaml", text).with_file("t.csv", "id\n3.00\n4\n5.0\n6.50\n");
    let topology = Topology::compile(document, &Default::default()).unwrap();
    let Some(anabranch_engine::plan::ReplicatedTable::File(rows, _)) =
        topology.plan().shared(&anabranch_types::Name::new("ids"))
    else {
        panic!("`ids` is from a file");
    };
    for (key, id) in [("3", "3.00"), ("3.0", "3.00"), ("4.000", "4"), ("5.00", "5.0")] {
        assert_eq!(rows.latest(key.as_bytes()).unwrap().to_string(), json!({"id": id}).to_string());
    }
    assert!(["6", "4.", "4.01", "30"].iter().all(|key| rows.latest(key.as_bytes()).is_none()));
}
