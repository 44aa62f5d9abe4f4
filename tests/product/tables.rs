//! Change data, keys made of objects, and tables that are looked up.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::Path;

use serde_json::{Value, json};

use crate::sandbox::{Ended, Sandbox};

const RUN: &str = "run --until-idle --listen 127.0.0.1:0";

fn run_tests_in(topology: &str) {
    let sandbox = Sandbox::new();
    sandbox.write("case.yaml", topology);
    sandbox.run("test case.yaml").ok();
}

fn produce(sandbox: &Sandbox, topic_and_flags: &str, records: impl IntoIterator<Item = Value>) {
    let lines: String = records.into_iter().map(|record| format!("{record}\n")).collect();
    sandbox.feed(&format!("produce {topic_and_flags} --records"), lines).ok();
}

fn values(sandbox: &Sandbox, topic: &str) -> Vec<Value> {
    sandbox.run(&format!("consume {topic} --values")).json_lines()
}

#[test]
fn debezium_changes_give_the_rows_of_the_database() {
    run_tests_in(include_str!("tables/changes.yaml"));
}

#[test]
fn keys_that_kafka_connect_has_wrapped_match_or_name_the_option_to_set() {
    run_tests_in(include_str!("tables/wrapped-keys.yaml"));
}

#[test]
fn groups_ignore_the_order_of_fields_and_say_what_to_do_about_null() {
    run_tests_in(include_str!("tables/groups.yaml"));
}

/// Stands in for a producer that does not place keys by murmur2, as `produce` always does.
fn swap_partitions(sandbox: &Sandbox, topic: &str) {
    let log = rusqlite::Connection::open(sandbox.path().join(".anabranch/log.sqlite")).unwrap();
    for (old, new) in [(0, -1), (1, 0), (-1, 1)] {
        log.execute("UPDATE partitions SET number = ? WHERE topic = ? AND number = ?", (new, topic, old)).unwrap();
    }
}

#[test]
fn a_misplaced_table_causes_no_miss_and_the_advice_works() {
    let topology = |lookup: &str, option: &str| {
        format!(
            "{{name: towns, sources: {{orders: {{topic: orders}}}}, tables: {{customers: {{topic: customers{option}}}}},
              flows: {{towns: {{from: orders, to: towns, steps: [
                lookup: {{table: customers, as: town, kind: left{lookup}}}, map: \"coalesce(value.town, 'miss')\"]}}}}}}"
        )
    };
    for lookup in ["", ", key: value.customer"] {
        let sandbox = Sandbox::new();
        produce(&sandbox, "customers --partitions 2", [json!({"key": "c1", "value": "Aldby"})]);
        swap_partitions(&sandbox, "customers");
        produce(&sandbox, "orders --partitions 2", [json!({"key": "c1", "value": {"customer": "c1"}})]);
        sandbox.write("topologies/towns.yaml", topology(lookup, ""));
        sandbox.run(RUN).fails(1, "set `repartition: true`");
        sandbox.write("topologies/towns.yaml", topology(lookup, ", repartition: true"));
        sandbox.run(RUN).ok();
        assert_eq!(values(&sandbox, "towns"), ["Aldby"], "{lookup}");
    }
}

#[test]
fn a_misplaced_table_with_number_keys_names_the_whole_way_out() {
    for format in ["long", "int"] {
        let topology = |option: &str, top: &str| {
            format!(
                "{{name: towns{top}, sources: {{orders: {{topic: orders, key_format: {format}}}}},
                  tables: {{customers: {{topic: customers, key_format: {format}{option}}}}},
                  flows: {{towns: {{from: orders, to: towns, steps: [
                    lookup: {{table: customers, as: town, kind: left}}, map: \"coalesce(value.town, 'miss')\"]}}}}}}"
            )
        };
        let (sandbox, flags) = (Sandbox::new(), format!("--partitions 2 --key-format {format}"));
        produce(&sandbox, &format!("customers {flags}"), [json!({"key": "7", "value": "Aldby"})]);
        swap_partitions(&sandbox, "customers");
        produce(&sandbox, &format!("orders {flags}"), [json!({"key": "7", "value": {}})]);
        sandbox.write("topologies/towns.yaml", topology("", ""));
        let stopped = sandbox.run(RUN);
        assert!(stopped.stderr.contains("the key 7 belongs"), "{}", stopped.stderr);
        stopped.fails(1, "set `repartition: true` on this source, and `on_state_loss: allow`");
        sandbox.write("topologies/towns.yaml", topology(", repartition: true", ", on_state_loss: allow"));
        sandbox.run(RUN).ok();
        assert_eq!(values(&sandbox, "towns"), ["Aldby"], "{format}");
    }
}

#[test]
fn a_lookup_that_is_added_to_a_misplaced_table_stops_and_says_what_to_do() {
    let (sandbox, ids) = (Sandbox::new(), || (0..20).map(|id| json!({"key": id.to_string(), "value": {"id": id}})));
    produce(&sandbox, "customers --partitions 2", ids());
    swap_partitions(&sandbox, "customers");
    produce(&sandbox, "orders --partitions 2", ids());
    let table = "name: t\ntables: {customers: {topic: customers}}\n";
    let lookup = "sources: {orders: {topic: orders}}
flows: {f: {from: orders, steps: [lookup: {table: customers, as: c, kind: left}, map: value.c != null], to: found}}";
    sandbox.write("topologies/t.yaml", table);
    sandbox.run(RUN).ok();
    sandbox.write("topologies/t.yaml", [table, lookup].concat());
    sandbox.run(RUN).fails(1, "set `repartition: true` on this table, and then reset");
    assert_eq!(values(&sandbox, "found"), [false; 0]);
}

#[test]
fn a_source_that_is_told_to_repartition_keeps_its_totals() {
    let topology = |option: &str| {
        format!(
            "{{name: t, sources: {{clicks: {{topic: clicks{option}}}}},
              flows: {{f: {{from: clicks, steps: [aggregate: {{id: n, fields: {{n: count()}}}}, map: value.n], to: out}}}}}}"
        )
    };
    let (sandbox, click) = (Sandbox::new(), json!({"key": "ada", "value": 1}));
    produce(&sandbox, "clicks --partitions 2", [click.clone()]);
    sandbox.write("topologies/t.yaml", topology(""));
    sandbox.run(RUN).ok();
    produce(&sandbox, "clicks", [click]);
    sandbox.write("topologies/t.yaml", topology(", repartition: true"));
    sandbox.run(RUN).ok();
    assert_eq!(values(&sandbox, "out"), [1, 2]);
}

/// Looks each of `ids` up in `file`, which a table with these `options` reads.
fn look_up((name, file): (&str, &[u8]), options: &str, ids: &[Value]) -> Ended {
    let sandbox = Sandbox::new();
    let topology = format!(
        "{{name: t, sources: {{visits: {{topic: visits}}}}, tables: {{towns: {{file: {name}, key: value.code{options}}}}},
          flows: {{f: {{from: visits, to: out, steps: [lookup: {{table: towns, key: value.id, as: town}}, map: value.town]}}}}}}"
    );
    sandbox.write("t.yaml", topology);
    sandbox.write(name, file);
    sandbox.write("visits.jsonl", ids.iter().map(|id| format!("{}\n", json!({"id": id}))).collect::<String>());
    sandbox.run("try t.yaml --input visits=visits.jsonl --values")
}

#[test]
fn a_lookup_file_takes_the_options_of_produce() {
    let found = |file, options| look_up(file, options, &[json!("a")]).json_lines();
    assert_eq!(
        found(("t.csv", b"code,name,river\na,C\x9cur,\n"), ", encoding: windows-1252, empty: null"),
        [json!({"code": "a", "name": "C\u{153}ur", "river": null})]
    );
    assert_eq!(
        found(
            ("t.txt", b"Towns\na|1.250,5\n"),
            ", skip_lines: 1, delimiter: '|', columns: [code, n], decimal_comma: true"
        ),
        [json!({"code": "a", "n": "1250.5"})]
    );
    look_up(("t.csv", b"code\na\n"), ", encoding: ebcdic", &[]).fails(1, "unknown encoding");
    look_up(("t.json", b"[]"), ", empty: null", &[]).fails(1, "t.json is not read as CSV");
    look_up(("t.csv", b"Code,Name\na,Overton\n"), "", &[]).fails(1, "did you mean `Code`?");
}

#[test]
fn an_id_with_a_zero_fraction_matches_in_a_lookup_file_unless_another_row_has_it_exactly() {
    let file = b"code,name\n1.0,one\n2,two\n3.0,three point nought\n3,three\n";
    let ids = [json!(1), json!("1"), json!("1.0"), json!("2.0"), json!(3), json!("3.0"), json!(4)];
    let names: Vec<_> = look_up(("t.csv", file), "", &ids).json_lines().iter().map(|row| row["name"].clone()).collect();
    assert_eq!(names, ["one", "one", "one", "two", "three", "three point nought"]);
}

/// The output of `tests/fixtures/object-keys`, and the log lines of the last run.
struct Places {
    sandbox: Sandbox,
    log: String,
}

impl Places {
    /// Gives these `parts` of the input to an empty log, or to the one that an earlier release left.
    fn run(is_upgrade: bool, parts: &[&str]) -> Self {
        let (sandbox, fixture) =
            (Sandbox::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/object-keys"));
        sandbox.write("topologies/places.yaml", fs::read(fixture.join("places.yaml")).unwrap());
        if is_upgrade {
            let mut log = Vec::new();
            flate2::read::GzDecoder::new(fs::File::open(fixture.join("log.sqlite.gz")).unwrap())
                .read_to_end(&mut log)
                .unwrap();
            sandbox.write(".anabranch/log.sqlite", log);
        }
        let mut topics = BTreeMap::<_, Vec<_>>::new();
        for part in parts {
            for line in fs::read_to_string(fixture.join(format!("{part}.jsonl"))).unwrap().lines() {
                let (topic, key, value): (String, Value, Value) = serde_json::from_str(line).unwrap();
                topics.entry(topic).or_default().push(json!({"key": key, "value": value}));
            }
        }
        topics.into_iter().for_each(|(topic, records)| produce(&sandbox, &format!("{topic} --partitions 3"), records));
        let ended = sandbox.run(RUN);
        let log = ended.stderr.clone();
        ended.ok();
        Self { sandbox, log }
    }

    fn events(&self, topic: &str) -> Vec<Value> {
        self.sandbox.run(&format!("consume {topic}")).json_lines()
    }

    /// The last value of each key that has one.
    fn rows(&self, topic: &str) -> BTreeMap<String, Value> {
        let records = self.events(topic).into_iter();
        let mut rows: BTreeMap<_, _> =
            records.map(|record| (record["key"].as_str().unwrap().to_owned(), record["value"].clone())).collect();
        rows.retain(|_, value| !value.is_null());
        rows
    }

    /// The events from this second on, sorted.
    fn since(&self, second: i64, topic: &str) -> Vec<String> {
        let late = self.events(topic).into_iter().filter(|event| event["time"].as_i64().unwrap() >= second * 1000);
        let mut events: Vec<_> = late.map(|event| format!("{} {}", event["key"], event["value"])).collect();
        events.sort();
        events
    }
}

#[test]
fn state_that_was_stored_under_fields_in_another_order_carries_on_in_its_new_partition() {
    let (upgraded, fresh) = (Places::run(true, &["rest"]), Places::run(false, &["read", "held", "rest"]));
    for topic in ["totals", "nested", "tumbling", "stocked"] {
        assert_eq!(upgraded.rows(topic), fresh.rows(topic), "{topic}");
    }
    for (second, topic) in
        [(420, "hopping"), (0, "sessions"), (420, "sliding"), (420, "firsts"), (421, "packed"), (0, "described")]
    {
        let expected = fresh.since(second, topic);
        assert!(!expected.is_empty(), "{topic}");
        assert_eq!(upgraded.since(second, topic), expected, "{topic}");
    }
    // Stored text cannot be told from an object, so its group has moved, and its records have followed.
    assert_eq!(Vec::from_iter(upgraded.rows("labels").into_values()), [json!({"picks": 467})]);

    // Shelves 0 to 2 had two states each, and the others one.
    let (counted, expected) = (upgraded.rows("counted"), fresh.rows("counted"));
    let key = |shelf| format!(r#"{{"aisle":1,"shelf":{shelf}}}"#);
    let carried_on = Vec::from_iter((3..8).map(key).filter(|key| counted.contains_key(key)));
    assert!(!carried_on.is_empty() && carried_on.iter().all(|key| counted[key] == expected[key]), "{counted:?}");
    for key in (0..3).map(key) {
        assert!(upgraded.log.contains(&format!("two states now have the key {key}")), "{}", upgraded.log);
    }
}

#[test]
fn lookups_that_were_stored_under_fields_in_another_order_carry_on() {
    let (upgraded, fresh) = (Places::run(true, &["rest"]), Places::run(false, &["read", "held", "rest"]));
    for topic in ["shelved", "compared"] {
        assert_eq!(fresh.rows(topic).len(), 20, "{topic}");
        assert_eq!(upgraded.rows(topic), fresh.rows(topic), "{topic}");
    }
    // These rows are never deleted, so neither may their results be while they move.
    let is_lasting = |change: &Value| (30..40).any(|item| change["key"] == format!("i{item}"));
    assert!(upgraded.events("shelved").iter().all(|change| !(is_lasting(change) && change["value"].is_null())));

    // The sales at 100 s were waiting, and those at 15 s and 35 s come after the upgrade and need earlier versions.
    let mut expected = Vec::new();
    for (at, set_at) in [(15, 10), (25, 20), (35, 30), (100, 40), (101, 40)] {
        expected.extend((0..8).map(|shelf| json!([at, shelf, set_at + shelf]).to_string()));
    }
    expected.sort();
    for topic in ["rented", "rented_by_key"] {
        for places in [&upgraded, &fresh] {
            let mut found: Vec<_> = values(&places.sandbox, topic).iter().map(Value::to_string).collect();
            found.sort();
            assert_eq!(found, expected, "{topic}");
        }
    }
}
