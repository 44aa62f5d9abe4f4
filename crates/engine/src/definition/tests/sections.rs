//! What a valid file means: its defaults, and the values of its options.

use serde_json::json;

use super::*;

/// Every section and every step.
pub const EVERYTHING: &str = r#"
name: everything
description: All there is.
vars: {minimum: 0, out: results}
sources:
  orders: {topic: [eu, us], time: value.at, time_unit: s, key: value.id, tombstones: keep, start: 2025-03-01}
  ticks: {generate: {every: 100ms, count: 1_000, value: {n: sequence}}}
tables:
  customers: {topic: customers, envelope: debezium, ttl: 7d, key_format: long}
  countries: {file: countries.csv, key: value.code, format: {csv: {columns: [code, name], delimiter: ";"}}}
flows:
  all:
    from: [orders, ticks]
    steps:
      - filter: value.total > vars.minimum
      - map: {id: key, tags: [1, null]}
      - set: {a.b: 1}
      - drop: [a.c]
      - flat_map: value.items
      - key_by: value.id
      - set_headers: {trace: null}
      - log: value
      - call: {processor: score, with: {limit: 3}}
      - lookup: {table: customers, as: customer}
      - join: {id: pairs, with: ticks, within: {after: 10s}, as: tick}
      - dedupe: {id: once, within: 1h}
      - fold: {id: runs, update: state, as: run}
      - aggregate: {id: sums, by: {}, fields: {n: count()}}
      - changes
    to: ["${out}", {topic_from: value.to, allow: "a|b"}]
errors: {dead_letter: rejects, payload: false}
on_state_loss: allow
settings: {compression: zstd, standbys: 1}
"#;

#[test]
fn every_step_and_section_is_read() {
    let definition = parse(EVERYTHING).unwrap();
    let steps: Vec<_> = definition.flows[0].steps.iter().map(|step| step.kind.name()).collect();
    let all = "filter map set drop flat_map key_by set_headers log call lookup join dedupe fold aggregate changes";
    assert_eq!(steps.join(" "), all);

    let file = canonical(EVERYTHING);
    let expected = [
        ("/sources/0/start", json!({"Time": 1_740_787_200_000_i64})),
        ("/sources/1/origin/Generate/count", json!(1000)),
        ("/sources/2/kind/Table", json!({"envelope": "Debezium", "ttl": 604_800_000})),
        ("/sources/3/kind/Table/global", json!(true)),
        ("/sources/3/format/Csv/delimiter", json!(b';')),
        ("/flows/0/steps/1/kind/Map/Map/1/value", json!({"List": [{"Literal": "1"}, {"Literal": "null"}]})),
        ("/flows/0/steps/2/kind/Set/0/name", json!(["a", "b"])),
        ("/flows/0/steps/6/kind/SetHeaders/0/value", json!("null")),
        ("/flows/0/steps/9/kind/Lookup/id", json!("customers")),
        ("/flows/0/steps/10/kind/Join/grace", json!(10_000)),
        ("/flows/0/steps/13/kind/Aggregate/by", json!({"Fields": []})),
        ("/flows/0/to/0/destination/Topic/topic", json!("results")),
        ("/flows/0/to/1/destination/Computed/allow", json!("^(?:a|b)$")),
        ("/errors/DeadLetter", json!({"topic": "rejects", "payload": false})),
        ("/on_state_loss", json!("Allow")),
        ("/settings/compression", json!("Zstd")),
    ];
    for (path, value) in expected {
        assert_eq!(file.pointer(path), Some(&value), "{path}");
    }
}

#[test]
fn durations_and_times_have_several_spellings() {
    let source = |option: String| parse(&with_source(&format!("{{topic: a, {option}}}"))).unwrap().sources.remove(0);
    for (text, millis) in [("0", 0), ("250ms", 250), ("1h30m", 5_400_000), ("1m 5 s", 65_000), ("7d", 604_800_000)] {
        assert_eq!(source(format!("idle_after: {text}")).idle_after, millis);
    }
    for text in ["3600000", "1970-01-01T01:00:00Z", "1970-01-01 01:00:00", "1970-01-01T02:00:00.0004+01:00"] {
        assert_eq!(source(format!("start: {text}")).start, Start::Time(3_600_000), "{text}");
    }
}

#[test]
fn a_tests_records_inherit_times_and_spell_keys_as_the_engine_does() {
    let input =
        "[{key: 7}, {key: 7.0, time: 5, raw: '{'}, {key: '7', value: {b: 1.50, a: x}}, {key: {a: 1}}, {key: null}]";
    let tests = format!("tests: [{{name: n, input: {input}, expect: {{out: [{{}}, {{key: null, value: null}}]}}}}]");
    let test = parse(&with_sections(&tests)).unwrap().tests.remove(0);
    let read: Vec<_> = test.input.iter().map(|record| (record.key.as_deref(), record.time)).collect();
    assert_eq!(read, [(Some("7"), 0), (Some("7"), 5), (Some("7"), 5), (Some(r#"{"a":1}"#), 5), (None, 5)]);
    assert_eq!(test.input[1].value, Payload::Raw("{".into()));
    assert_eq!(test.input[2].value, Payload::Value(Json(r#"{"b":1.50,"a":"x"}"#.into())));

    let Expectation::Output { topics, .. } = &test.expectation else { unreachable!() };
    let compared: Vec<_> = topics[0].1.iter().map(|record| (record.key.clone(), record.value.clone())).collect();
    assert_eq!(compared, [(None, None), (Some(None), Some(Payload::Null))]);
}
