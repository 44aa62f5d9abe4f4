//! Tasks at format level 1, as during a rolling upgrade from 0.1.0, and their change to the latest level.

use super::{record, restart, send, topology, values};
use crate::shuffle::NOW;
use anabranch::Topology;
use anabranch_engine::in_memory::InMemoryTopology;
use anabranch_engine::operator::repartition::{Content, Envelope};
use anabranch_engine::record::{Number, Value, binary, level_guard};
use anabranch_types::{FormatLevel, Offset, Partition, Topic};

const FOLD: &str = "  f: {from: in, steps: [fold: {id: n, by: value.at, start: 0, update: state + 1, as: n}, \
                    map: value.n], to: out}";

fn start_at_level_1(topology: &Topology, partitions: u32) -> InMemoryTopology {
    let plan = topology.plan().at_level(FormatLevel::V1).unwrap();
    assert_eq!((plan.layout_id(), plan.revision()), (topology.plan().layout_id(), topology.plan().revision()));
    InMemoryTopology::start(&plan, |topic| if topic.as_str() == "in" { partitions } else { 1 }, true, NOW).unwrap()
}

fn raise_level(runner: &mut InMemoryTopology, topology: &Topology) {
    runner.plan = topology.plan().clone();
    restart(runner);
}

/// The key and value of each record in the internal topics whose names end in `suffix`, tombstones aside.
fn internal_records(runner: &InMemoryTopology, suffix: &str) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut records = Vec::new();
    for (topic, info) in runner.topics.iter().filter(|(topic, _)| topic.as_str().ends_with(suffix)) {
        for index in 0..info.partitions {
            let chunk = runner.log.read(&Partition::new(topic, index), Offset(0), u32::MAX);
            for record in chunk.records().map(Result::unwrap) {
                records.extend(record.value.map(|value| (record.key.unwrap_or_default().to_vec(), value.to_vec())));
            }
        }
    }
    assert!(!records.is_empty(), "nothing was written to a {suffix} topic");
    records
}

/// The keys of the output's rows, each with whether it is a delete.
fn changes(runner: &InMemoryTopology) -> Vec<(&str, bool)> {
    let text = |key| str::from_utf8(key).unwrap();
    runner.output.iter().map(|record| (text(record.key.as_deref().unwrap()), record.value.is_none())).collect()
}

#[test]
fn level_1_writes_only_what_the_first_release_reads_and_its_state_moves_when_the_level_rises() {
    let (topology, event) = (topology("key_format: json", FOLD), r#"{"at": {"y": 1, "x": 2}}"#);
    let mut runner = start_at_level_1(&topology, 3);
    (0..3).for_each(|partition| send(&mut runner, partition, &[(r#""7""#, 10, event)]));
    runner.settle().unwrap();

    for (key, value) in internal_records(&runner, "repartition") {
        assert_eq!(value[0], 1);
        match Envelope::decode(Some(&value)).unwrap().content {
            // Reading a bare value fails if the original bytes of the key or the value come first.
            Content::Record(mut packed) => {
                assert_eq!(key, br#"{"y":1,"x":2}"#);
                binary::read(&mut packed.value).unwrap();
            }
            Content::Handover { .. } => panic!("a handover has begun"),
            _ => {}
        }
    }
    for (key, value) in internal_records(&runner, "changelog") {
        assert_eq!(value[0], 1);
        assert!(!matches!(key[0], 250 | 251), "the state has an entry of a handover or a reorder queue");
    }
    assert_eq!(changes(&runner), [("7", false); 3]);

    raise_level(&mut runner, &topology);
    send(&mut runner, 0, &[(r#""7""#, 20, r#"{"at": {"x": 2, "y": 1}}"#), (r#""7""#, 30, event)]);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["1", "2", "3", "4", "5"]);
}

#[test]
fn nan_is_its_records_error_at_level_1_and_a_task_that_failed_at_it_goes_on_when_the_level_rises() {
    let events = [("a", 10, r#"{"at": 1}"#), ("a", 20, r#"{"at": 1, "unread": NaN}"#), ("a", 30, r#"{"at": 1}"#)];
    let mut runner = start_at_level_1(&topology("", &format!("{FOLD}\nerrors: skip")), 2);
    send(&mut runner, 0, &events);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["1", "2"]);

    let failing = topology("", FOLD);
    let mut runner = start_at_level_1(&failing, 2);
    send(&mut runner, 0, &events);
    let failure = runner.settle().unwrap_err();
    assert!(failure.cause.ends_with("once every instance is upgraded"), "{failure}");
    raise_level(&mut runner, &failing);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["1", "2", "3"]);
}

#[test]
fn a_binary_header_is_text_at_level_1_and_a_binary_key_is_its_records_error() {
    let flow = "  f: {from: in, steps: [filter: key != null, \
                aggregate: {id: n, by: headers.trace, fields: {n: count()}}], to: out}\nerrors: skip";
    let mut runner = start_at_level_1(&topology("key_format: bytes", flow), 2);
    let mut text_key = record("a", 10, "{}");
    text_key.headers.push(("trace".into(), Some(b"id\xff".to_vec())));
    let mut binary_key = text_key.clone();
    binary_key.key = Some(b"\xff".to_vec());
    runner.produce(&Partition::new(&Topic::new("in"), 0), &[binary_key, text_key]).unwrap();
    runner.settle().unwrap();
    assert_eq!(changes(&runner), [("id\u{fffd}", false)]);
    assert!(values(&runner, "out")[0].ends_with(r#""n":1}"#), "{:?}", values(&runner, "out"));
}

#[test]
fn a_long_decimal_makes_the_key_of_a_plain_number_at_level_1() {
    let key = |value: Option<Value>| {
        let mut key = Vec::new();
        value.unwrap().write_key(&mut key).unwrap();
        key
    };
    for digits in ["123456789012345678901234567890123", "0.123456789012345678901234567890123"] {
        let at_level_1 = level_guard::within(FormatLevel::V1, || key(Number::parse_any_decimal(digits)));
        assert_eq!(at_level_1, Some(key(Number::parse(digits.as_bytes()))));
    }
}

#[test]
fn a_global_table_leaves_out_a_row_with_nan_at_level_1() {
    let rest = "  f: {from: in, steps: [lookup: {table: g, as: g}, map: value.g.id], to: out}\n\
                tables: {g: {topic: g, global: true}}\nerrors: skip";
    let mut runner = start_at_level_1(&topology("", rest), 1);
    let rows = [record("a", 1, r#"{"id": 1}"#), record("a", 2, r#"{"id": 2, "unread": NaN}"#)];
    runner.produce(&Partition::new(&Topic::new("g"), 0), &rows).unwrap();
    runner.settle().unwrap();
    send(&mut runner, 0, &[("a", 10, "{}")]);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["1"]);
}

#[test]
fn a_value_that_level_1_cannot_hold_stops_its_task_and_is_stored_once_the_level_has_risen() {
    // A constant is evaluated when the definition is compiled, so no record is at fault.
    let fold = r#"fold: {id: n, start: 0, update: "[parse_json('[NaN]'), value]", as: n}"#;
    let topology =
        topology("", &format!("  f: {{from: in, steps: [{fold}, map: size(value.n)], to: out}}\nerrors: skip"));
    let mut runner = start_at_level_1(&topology, 1);
    send(&mut runner, 0, &[("a", 10, "{}")]);
    let failure = runner.settle().unwrap_err();
    assert!(failure.cause.ends_with("once every instance is upgraded"), "{failure}");

    raise_level(&mut runner, &topology);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["2"]);
}

#[test]
fn a_debezium_table_keeps_its_wrapped_keys_and_ignores_tombstones_until_the_level_rises() {
    let text = "{name: t, tables: {rows: {topic: in, envelope: debezium}}, flows: {f: {from: rows, to: out}}}";
    let topology = Topology::from_yaml(text).unwrap();
    let mut runner = start_at_level_1(&topology, 1);
    let put = record("Struct{id=1}", 10, r#"{"op": "c", "after": {"id": 1}}"#);
    let mut tombstone = put.clone();
    tombstone.value = None;
    runner.produce(&Partition::new(&Topic::new("in"), 0), &[put, tombstone]).unwrap();
    runner.settle().unwrap();
    assert_eq!(changes(&runner), [("Struct{id=1}", false)]);

    raise_level(&mut runner, &topology);
    runner.settle().unwrap();
    assert_eq!(changes(&runner)[1..], [("Struct{id=1}", true), ("1", false)]);
}
