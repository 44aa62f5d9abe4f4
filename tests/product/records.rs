//! Keys, values and headers keep their bytes and their meaning.

use std::collections::BTreeMap;

use anabranch::extension::{Context, Error, Event, Extensions, Processor};
use anabranch::testing::Driver;
use anabranch::{InputRecord, OutputRecord, Topology};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use serde_json::value::RawValue;

use crate::registry::Registry;
use crate::sandbox::Sandbox;

/// Emits the `id` of each event at once, and `"later"` for its key a millisecond on.
#[derive(serde::Deserialize)]
struct Ids {}

impl Processor for Ids {
    fn process(&self, event: &Event<'_>, cx: &mut Context<'_>) -> Result<(), Error> {
        #[derive(serde::Deserialize)]
        struct Identified {
            id: f64,
        }
        cx.set_timer(cx.time() + 1)?;
        cx.emit(&(event.value::<Identified>()?.id as i64))
    }

    fn on_timer(&self, cx: &mut Context<'_>) -> Result<(), Error> {
        cx.emit("later")
    }
}

fn record(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> InputRecord {
    let (key, value) = (Some(key.as_ref().into()), Some(value.as_ref().into()));
    InputRecord { key, value, time: Some(1_740_824_100_000), ..InputRecord::default() }
}

/// What a topology wrote to `out`, and its dead letters.
#[derive(Debug)]
struct Written {
    out: Vec<OutputRecord>,
    rejects: Vec<OutputRecord>,
}

/// Runs a topology in memory to its end. `body` is its YAML without a name, and each input names its source.
fn run(body: &str, schemas: &[(&str, &str)], input: &[(&str, InputRecord)]) -> Written {
    let sandbox = Sandbox::new();
    schemas.iter().for_each(|(name, text)| sandbox.write(name, text));
    sandbox.write("case.yaml", format!("name: case\nerrors: {{dead_letter: rejects}}\n{body}"));
    let extensions = Extensions::new().processor("ids", |ids: Ids| Ok(ids));
    let topology = Topology::from_file_with(sandbox.path().join("case.yaml"), &extensions).unwrap();
    let mut driver = Driver::new(&topology).unwrap();
    input.iter().for_each(|(source, record)| driver.push(source, record).unwrap());
    driver.finish().unwrap();
    let (out, rejects) = driver.take_output().into_iter().partition(|record| record.topic == "out");
    Written { out, rejects }
}

/// Sends one record from the source `in` through `steps`. Both ends have the options `formats`.
fn through(steps: &str, formats: &str, schemas: &[(&str, &str)], input: InputRecord) -> Written {
    let flow = format!("{{from: in, steps: [{steps}], to: {{topic: out, {formats}}}}}");
    run(&format!("sources: {{in: {{topic: in, {formats}}}}}\nflows: {{f: {flow}}}"), schemas, &[("in", input)])
}

impl Written {
    /// The values, when nothing was rejected.
    #[track_caller]
    fn values(&self) -> Vec<&[u8]> {
        assert_eq!(self.errors(), [""; 0]);
        self.out.iter().filter_map(|record| record.value.as_deref()).collect()
    }

    #[track_caller]
    fn texts(&self) -> Vec<&str> {
        self.values().into_iter().map(|value| str::from_utf8(value).unwrap()).collect()
    }

    #[track_caller]
    fn keys(&self) -> Vec<&[u8]> {
        assert_eq!(self.errors(), [""; 0]);
        self.out.iter().map(|record| record.key.as_deref().unwrap()).collect()
    }

    fn errors(&self) -> Vec<&str> {
        self.rejects.iter().map(|record| str::from_utf8(header(record, "error.message")).unwrap()).collect()
    }

    #[track_caller]
    fn is_rejected(&self, cause: &str) {
        assert!(
            self.out.is_empty() && matches!(self.errors()[..], [error] if error.contains(cause)),
            "{:?}",
            self.errors()
        );
    }
}

fn header<'a>(record: &'a OutputRecord, name: &str) -> &'a [u8] {
    record.headers.iter().find(|header| header.0 == name).unwrap().1.as_deref().unwrap()
}

const DEDUPE: &str = "dedupe: {id: seen, by: value.id, within: 1h}";
const BINARY: &[u8] = b"\0\xff\x80\xfe";

#[test]
fn a_binary_header_keeps_its_bytes_wherever_it_is_copied() {
    let traced = || InputRecord { headers: vec![("trace".into(), Some(BINARY.into()))], ..record("k", r#"{"id":1}"#) };
    for steps in [
        "set_headers: {copy: headers.trace}".to_owned(),
        "set_headers: {copy: \"[headers][0].trace\"}".to_owned(),
        format!("set: {{t: headers.trace}}, {DEDUPE}, set_headers: {{copy: value.t}}"),
    ] {
        assert_eq!(header(&through(&steps, "", &[], traced()).out[0], "copy"), BINARY, "{steps}");
    }
    assert_eq!(through("map: headers.trace", "", &[], traced()).texts(), [r#""AP+A/g==""#]);
    assert_eq!(through("key_by: headers.trace", "key_format: bytes", &[], traced()).keys(), [BINARY]);
}

#[test]
fn a_binary_key_is_read_with_key_format_bytes() {
    for (steps, expected) in [
        ("map: base64.encode(key)", &[r#""AP+A/g==""#][..]),
        ("set: {k: key}, key_by: value.k, map: size(key)", &["4"]),
        ("aggregate: {id: a, fields: {n: size(key) + count()}}", &[r#"{"n":5}"#]),
        ("fold: {id: a, start: 0, update: 1, as: n, timeout: 1s, on_timeout: size(key)}", &[r#"{"id":1,"n":1}"#, "4"]),
        ("call: {processor: ids, id: a, with: {}}", &["1", r#""later""#]),
    ] {
        let written = through(steps, "key_format: bytes", &[], record(BINARY, r#"{"id":1}"#));
        assert_eq!((written.texts(), written.keys()), (expected.into(), vec![BINARY; expected.len()]), "{steps}");
        let as_text = through(steps, "", &[], record(BINARY, r#"{"id":1}"#));
        assert!(as_text.errors()[0].contains("`key_format: bytes`"), "{steps}: {:?}", as_text.errors());
    }
    assert_eq!(through("map: key", "key_format: bytes", &[], record("text", "1")).texts(), [r#""text""#]);
}

const NOT_JSON: [&str; 6] = ["NaN", "Infinity", "-Infinity", r#""cut \ud83d""#, r#""\ude00 \\""#, r#""\ud83d\u0041""#];

#[test]
fn what_json_does_not_allow_passes_the_steps_that_do_not_read_it() {
    for odd in NOT_JSON {
        let json = format!(r#"{{"s":"NaN \ud83d\ude00","x":{odd},"id":1,"in":{{"id":2,"xs":[3,{odd}]}}}}"#);
        let with = |field: &str| format!("{},{field}}}", &json[..json.len() - 1]);
        for (steps, expected) in [
            ("filter: value.id == 1 && has(value.x)", json.clone()),
            ("set: {n: \"value['in'].xs[0]\"}", with(r#""n":3"#)),
            ("drop: [x, s, in.xs]", r#"{"id":1,"in":{"id":2}}"#.into()),
            ("map: \"value['in']\"", format!(r#"{{"id":2,"xs":[3,{odd}]}}"#)),
            (&format!("{DEDUPE}, map: value.id"), "1".into()),
            (&format!("drop: [s, in], {DEDUPE}"), format!(r#"{{"x":{odd},"id":1}}"#)),
            ("aggregate: {id: a, by: value.id, fields: {n: count()}}", r#"{"n":1}"#.into()),
            ("call: {processor: ids, id: a, with: {}}", "1".into()),
        ] {
            assert_eq!(through(steps, "", &[], record("k", &json)).texts()[0], expected, "{steps}");
        }

        let stored = "
sources: {left: {topic: left}, right: {topic: right}}
tables: {rows: {topic: rows}}
flows:
  f:
    from: left
    steps:
      - lookup: {id: found, table: rows, as: row}
      - join: {id: near, with: right, within: 1s, as: other}
    to: out";
        let row = format!(r#"{{"x":{odd}}}"#);
        let written = run(stored, &[], &["rows", "left", "right"].map(|source| (source, record("k", &row))));
        assert_eq!(written.texts(), [format!(r#"{{"x":{odd},"row":{row},"other":{row}}}"#)]);
    }
}

#[test]
fn an_expression_on_its_own_takes_the_values_that_a_step_takes() {
    let value = Some(r#"{"id": 1, "score": NaN}"#);
    assert_eq!(anabranch::evaluate("value.id", value).unwrap(), "1");
    assert!(anabranch::evaluate("value.score", value).unwrap_err().to_string().contains("it is NaN"));
}

#[test]
fn a_step_that_reads_what_json_does_not_allow_fails() {
    for odd in NOT_JSON {
        let json = format!(r#"{{"id":{odd},"a":{{"xs":[{odd}]}}}}"#);
        for steps in [
            "filter: value.id != 1",
            "map: {copy: value.id}",
            "map: value.?id.orValue(0)",
            "filter: \"value.a.xs[0] > 1\"",
            "filter: \"value.a.xs.exists(x, x == 1)\"",
            "filter: 1 in value.a.xs",
            "flat_map: value.a.xs, filter: value != 1",
            "key_by: value.a",
            "aggregate: {id: a, fields: {n: sum(value.id)}}",
        ] {
            through(steps, "", &[], record("k", &json)).is_rejected("which is not valid in JSON");
        }
        through("call: {processor: ids, id: a, with: {}}", "", &[], record("k", &json)).is_rejected("`ids` failed");
    }
    for invalid in [r#"{"x":1NaN}"#, r#"{"x":-NaN}"#, "{NaN:1}", r#"{"x":NaNa}"#, r#"{"x":NaN,}"#, r#"{"x":"\ud83d"#] {
        through("filter: 'true'", "", &[], record("k", invalid)).is_rejected("invalid JSON at line 1");
    }
}

const AMOUNTS: &str = r#"{"type": "record", "name": "Amounts", "fields": [
    {"name": "a", "type": {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 18}},
    {"name": "b", "type": {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 18}}]}"#;

/// Runs `steps` on records of two decimals, each in units of 10^-18.
fn on_amounts(steps: &str, amounts: &[[i128; 2]]) -> Written {
    let encoded = |units: i128| [&[32][..], &units.to_be_bytes()].concat();
    let input = Vec::from_iter(amounts.iter().map(|pair| ("in", record("k", pair.map(encoded).concat()))));
    let source = "{topic: in, format: {avro: {schema: a.avsc}}}";
    run(
        &format!("sources: {{in: {source}}}\nflows: {{f: {{from: in, steps: [{steps}], to: out}}}}"),
        &[("a.avsc", AMOUNTS)],
        &input,
    )
}

#[test]
fn a_decimal_of_more_than_28_digits_is_exact_or_an_error() {
    const WHOLE: i128 = 123_456_789_012 * 10_i128.pow(18);
    let close = [[WHOLE - 2, WHOLE - 7]];
    for (expression, expected) in [
        ("[value.a > value.b, value.a == value.b, value.a < 123456789012]", "[true,false,true]"),
        ("[type(value.a), least(value.a, value.b)]", r#"["decimal",123456789011.999999999999999993]"#),
        ("[-value.a, abs(-value.b)]", "[-123456789011.999999999999999998,123456789011.999999999999999993]"),
        ("[floor(value.a), int(value.a), round(value.a, 2)]", "[123456789011,123456789011,123456789012.00]"),
        ("'%.3f'.format([value.a])", r#""123456789012.000""#),
    ] {
        for before in ["", "dedupe: {id: seen, by: value.a, within: 1h}, "] {
            assert_eq!(on_amounts(&format!("{before}map: \"{expression}\""), &close).texts(), [expected]);
        }
    }
    for steps in ["map: value.a - value.b", "map: value.a * 2", "aggregate: {id: a, fields: {n: sum(value.a)}}"] {
        on_amounts(steps, &close).is_rejected("more than 28 digits");
    }
    // Zeros at the end take no room.
    assert_eq!(on_amounts("map: value.a - value.b", &[[WHOLE + 10_i128.pow(17), WHOLE]]).texts(), ["0.1"]);

    let two = [[WHOLE + 7, 0], [WHOLE + 2, 0]];
    let grouped = on_amounts("key_by: value.a", &two);
    assert_eq!(grouped.keys(), [b"123456789012.000000000000000007", b"123456789012.000000000000000002"]);
    let summary = on_amounts("aggregate: {id: a, fields: {low: min(value.a), n: count_distinct(value.a)}}", &two);
    assert_eq!(summary.texts().last().unwrap(), &r#"{"low":123456789012.000000000000000002,"n":2}"#);
}

#[test]
fn a_date_with_an_offset_is_written_as_the_day_that_it_shows() {
    let sandbox = Sandbox::new();
    let day = json!({"name": "day", "type": {"type": "int", "logicalType": "date"}});
    sandbox.write("day.avsc", json!({"type": "record", "name": "Day", "fields": [day]}).to_string());
    sandbox.write(
        "day.proto",
        "syntax = 'proto3'; import 'google/type/date.proto'; message Day { google.type.Date day = 1; }",
    );
    let days = ["2025-03-01T00:00:00+02:00", "2025-03-01T23:30:00-05:00", "2025-03-01"];
    for schema in ["day.avsc", "day.proto"] {
        let input = days.map(|day| json!({"day": day}).to_string()).join("\n");
        sandbox.feed(&format!("produce {schema} --value-format {schema}"), input).ok();
        let printed = sandbox.run(&format!("consume {schema} --values --value-format {schema}")).json_lines();
        assert_eq!(printed, vec![json!({"day": "2025-03-01T00:00:00Z"}); 3]);
    }
}

#[test]
fn an_avro_schema_may_have_comments() {
    let sandbox = Sandbox::new();
    let schema = r#"/* A reading,
        by "Zoë". */ {"type": "record", "name": "R", // of one probe
        "fields": [{"name": "url", "type": "string", "default": "http://a/*b*/"}]}"#;
    sandbox.write("r.avsc", schema);
    sandbox.feed("produce readings --value-format r.avsc", "{}").ok();
    assert_eq!(
        sandbox.run("consume readings --values --value-format r.avsc").json_lines(),
        [json!({"url": "http://a/*b*/"})]
    );
    sandbox.write("r.avsc", schema.replace("\"fields\"", "fields"));
    sandbox.run("consume readings --value-format r.avsc").fails(2, "line 3");
}

#[test]
fn nan_and_infinity_are_printed_as_text_and_written_back() {
    let sandbox = Sandbox::new();
    sandbox.write("r.avsc", r#"{"type": "array", "items": "double"}"#);
    let doubles = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY].map(f64::to_le_bytes).concat();
    let bytes = BASE64_STANDARD.encode([&[6][..], &doubles, &[0]].concat());
    sandbox.feed("produce a --records", json!({"value": bytes, "value_encoding": "base64"}).to_string()).ok();
    let printed = sandbox.run("consume a --value-format r.avsc").ok();
    assert!(printed.contains(r#""value":["NaN","Infinity","-Infinity"]"#), "{printed}");
    sandbox.feed("produce b --records --value-format r.avsc", printed).ok();
    assert_eq!(sandbox.run("consume b").json_lines()[0]["value"], bytes);
}

const SECOND_DEDUPE: &str = "dedupe: {id: again, by: value.id + 1, within: 1h}";

/// Steps that leave a record's key alone. All but the first send the record on, store it, or make results for its key.
const KEY_KEEPING: [&str; 11] = [
    "filter: value.id > 0",
    "key_by: key, dedupe: {id: a, within: 1h}",
    "dedupe: {id: a, by: value.id, within: 1h}, dedupe: {id: b, by: value.id + 1, within: 1h}",
    "fold: {id: a, start: 0, update: 1, as: n, timeout: 1s, on_timeout: state}",
    "call: {processor: ids, id: a, with: {}}",
    "aggregate: {id: a, ttl: 1s, fields: {n: count()}}",
    "aggregate: {id: a, window: {tumbling: 1m}, emit: final, fields: {n: count()}}",
    "lookup: {id: a, table: rows, key: value.id, kind: left, as: row}",
    "lookup: {id: a, table: rows, at: {event_time: 1h}, as: row}",
    "join: {id: a, with: other, within: 1s, as: other}",
    "join: {id: a, with: other, with_key: value.id, kind: left, within: 1s, as: other}",
];

#[test]
fn a_key_that_no_step_changed_keeps_its_bytes() {
    let schemas =
        [("k.avsc", r#"["long", "string"]"#), ("k.proto", "syntax = 'proto3'; message Key { int64 id = 1; }")];
    for (format, key) in [
        ("json", &br#""10001""#[..]),
        ("json", br#"{"b": 1.0, "a": "\u00e9"}"#),
        ("json", b"\0\0\0\0\x07true"),
        ("{csv: {columns: [a, b]}}", br#""x",1"#),
        ("{avro: {schema: k.avsc}}", b"\x02\x027"),
        ("{protobuf: {schema: k.proto, message: Key}}", b"\x12\x03new\x08\x01"),
        ("long", &7_i64.to_be_bytes()),
    ] {
        let keys_of = |from: &str, steps: &str| {
            let body = format!(
                "
sources: {{in: {{topic: in, key_format: {format}}}, other: {{topic: other, key_format: {format}}}}}
tables: {{left: {{topic: left, key_format: {format}, ttl: 1s}}, rows: {{topic: rows, key_format: {format}}}}}
flows: {{f: {{from: {from}, steps: [{steps}], to: {{topic: out, key_format: {format}}}}}}}"
            );
            let input = ["rows", "left", "in", "other", "rows"].map(|source| (source, record(key, r#"{"id":2}"#)));
            run(&body, &schemas, &input)
        };
        let on_rows = [
            "filter: value.id > 0",
            "lookup: {id: a, table: rows, as: row}",
            "lookup: {id: a, table: rows, key: \"key + ''\", as: row}",
            "aggregate: {id: a, by: key, fields: {n: count()}}",
        ];
        for (from, steps) in
            KEY_KEEPING.map(|steps| ("in", steps)).into_iter().chain(on_rows.map(|steps| ("left", steps)))
        {
            let written = keys_of(from, steps);
            assert_eq!(written.keys(), vec![key; written.out.len().max(1)], "{format}: {steps}");
        }
        let rejected = keys_of("in", &format!("{DEDUPE}, map: value.nope")).rejects;
        assert_eq!(rejected[0].key.as_deref(), Some(key), "{format}");
    }
}

#[test]
fn a_computed_key_is_written_from_its_text() {
    // Its bytes must not depend on whether the record's old key happened to have the same text.
    for steps in ["key_by: value.id", "aggregate: {id: a, by: value.id, fields: {n: count()}}"] {
        assert_eq!(through(steps, "key_format: json", &[], record(r#""1""#, r#"{"id":1}"#)).keys(), [b"1"]);
    }
}

const EVENT_SCHEMAS: [(&str, &str); 2] = [
    (
        "event.avsc",
        r#"{"type": "record", "name": "Event", "fields": [
            {"name": "id", "type": "long"},
            {"name": "note", "type": "string", "default": ""},
            {"name": "change", "type": [
                {"type": "record", "name": "Opened", "fields": [{"name": "by", "type": "string"}]},
                {"type": "record", "name": "Closed", "fields": [{"name": "by", "type": "string"}]}]},
            {"name": "n", "type": "long"}]}"#,
    ),
    (
        "event.proto",
        "syntax = 'proto3'; message Event { int64 id = 1; string note = 2; Event inner = 4; int64 n = 5; }",
    ),
];

/// A format, a record whose value does not give its bytes back, and the same with `note` set to `x` and `n` to 1.
const EVENTS: [(&str, &[u8], &[u8]); 3] = [
    ("{avro: {schema: event.avsc}}", b"\x02\x0csecret\x02\x02b\0", b"\x02\x02x\x02\x02b\x02"),
    (
        "{protobuf: {schema: event.proto, message: Event}}",
        b"\x08\x01\x12\x06secret\x1a\x03new\x22\x02\x48\x07",
        b"\x08\x01\x12\x01x\x1a\x03new\x22\x02\x48\x07\x28\x01",
    ),
    ("json", br#"{"id": 1, "note": "secret", "by": "\u00e9"}"#, br#"{"id": 1,"note":"x","by": "\u00e9","n":1}"#),
];

#[test]
fn a_value_that_no_step_changed_keeps_its_bytes_across_repartitions() {
    let rows = [("{csv: {columns: [id, b]}}", &br#""1",x"#[..]), ("text", b"a\"b"), ("bytes", BINARY)];
    for (format, value) in EVENTS.map(|(format, value, _)| (format, value)).into_iter().chain(rows) {
        let twice = "dedupe: {id: a, by: key + 'a', within: 1h}, dedupe: {id: b, by: key + 'b', within: 1h}";
        let format = format!("format: {format}");
        assert_eq!(through(twice, &format, &EVENT_SCHEMAS, record("k", value)).values(), [value], "{format}");
        let failed = through(&format!("{twice}, map: value.nope"), &format, &EVENT_SCHEMAS, record("k", value));
        assert_eq!(failed.rejects[0].value.as_deref(), Some(value), "{format}");

        let table = format!("{{topic: in, key: key + 'a', {format}}}");
        let body = format!("tables: {{in: {table}}}\nflows: {{f: {{from: in, to: {{topic: out, {format}}}}}}}");
        assert_eq!(run(&body, &EVENT_SCHEMAS, &[("in", record("k", value))]).values(), [value], "{format}");
    }
}

#[test]
fn a_field_that_no_step_changed_keeps_its_bytes_across_repartitions_and_in_state() {
    const NOTE: &str = "set: {note: \"'x'\"}";
    for (format, value, expected) in EVENTS {
        for (from, steps) in [
            ("in", format!("{NOTE}, set: {{n: 1}}")),
            ("in", format!("{NOTE}, {DEDUPE}, set: {{n: 1}}, {SECOND_DEDUPE}")),
            ("in", format!("{DEDUPE}, {NOTE}, fold: {{id: a, by: value.id, start: 0, update: 1, as: n}}")),
            ("in", format!("{NOTE}, lookup: {{id: a, table: ones, key: value.id, at: {{event_time: 1h}}, as: n}}")),
            ("in", format!("{NOTE}, join: {{id: a, with: one, key: value.id, within: 1s, as: n}}")),
            ("rows", format!("{NOTE}, lookup: {{id: a, table: ones, as: n}}")),
            ("rows", format!("{NOTE}, lookup: {{id: a, table: ones, key: value.id, as: n}}")),
        ] {
            let body = format!(
                "
sources: {{in: {{topic: in, format: {format}}}, one: {{topic: one}}}}
tables: {{rows: {{topic: rows, format: {format}}}, ones: {{topic: ones}}}}
flows: {{f: {{from: {from}, steps: [{steps}], to: {{topic: out, format: {format}}}}}}}"
            );
            let ones = ["ones", "one", "ones"].map(|source| (source, record("1", "1")));
            let input = [ones[0].clone(), (from, record("1", value)), ones[1].clone(), ones[2].clone()];
            let written = run(&body, &EVENT_SCHEMAS, &input);
            assert_eq!(written.values(), vec![expected; written.out.len().max(1)], "{format}: {steps}");
        }
    }
}

/// Appends a record with these bytes to `topic`.
fn produce_bytes(sandbox: &Sandbox, topic: &str, key: &[u8], value: &[u8]) {
    let [key, value] = [key, value].map(|bytes| BASE64_STANDARD.encode(bytes));
    let line = json!({"key": key, "key_encoding": "base64", "value": value, "value_encoding": "base64"});
    sandbox.feed(&format!("produce {topic} --records"), line.to_string()).ok();
}

/// The key and value of each record in `topic`.
fn consume_bytes(sandbox: &Sandbox, topic: &str) -> Vec<[Vec<u8>; 2]> {
    let read = |line: &str| {
        let record: BTreeMap<String, Box<RawValue>> = serde_json::from_str(line).unwrap();
        ["key", "value"].map(|part| {
            let (json, encoding) = (record[part].get(), record.get(&format!("{part}_encoding")));
            match serde_json::from_str::<String>(json) {
                Ok(text) if encoding.is_some_and(|name| name.get() == r#""base64""#) => {
                    BASE64_STANDARD.decode(text).unwrap()
                }
                Ok(text) => text.into_bytes(),
                Err(_) => json.as_bytes().to_vec(),
            }
        })
    };
    sandbox.run(&format!("consume {topic}")).ok().lines().map(read).collect()
}

const RUN: &str = "run --until-idle --listen 127.0.0.1:0";

#[test]
fn stored_events_keep_their_bytes_over_a_restart_but_not_the_fields_that_were_replaced() {
    for (format, value, expected) in EVENTS {
        let sandbox = Sandbox::new();
        EVENT_SCHEMAS.iter().for_each(|(name, text)| sandbox.write(&format!("topologies/{name}"), text));
        let topology = format!(
            "
name: t
sources: {{in: {{topic: in, key_format: json, format: {format}}}, one: {{topic: one}}}}
flows:
  f:
    from: in
    steps: [set: {{note: \"'x'\"}}, join: {{id: near, with: one, within: 1h, as: n}}]
    to: {{topic: out, key_format: json, format: {format}}}"
        );
        sandbox.write("topologies/t.yaml", topology);
        produce_bytes(&sandbox, "in", br#""7""#, value);
        produce_bytes(&sandbox, "one", b"8", b"1");
        sandbox.run(&format!("{RUN} --app shop")).ok();
        let stored = consume_bytes(&sandbox, "shop.t.near.changelog").concat().concat();
        let holds = |text: &[u8]| stored.windows(text.len()).any(|window| window == text);
        assert!(holds(b"note") && !holds(b"secret"), "{format}");

        std::fs::remove_dir_all(sandbox.path().join(".anabranch/state")).unwrap();
        produce_bytes(&sandbox, "one", b"7", b"1");
        sandbox.run(&format!("{RUN} --app shop")).ok();
        assert_eq!(consume_bytes(&sandbox, "out"), [[br#""7""#, expected]], "{format}");
    }
}

#[test]
fn a_record_keeps_its_schema_from_the_registry_across_a_repartition() {
    let (sandbox, registry) = (Sandbox::new(), Registry::start());
    let proto = "syntax = 'proto3'; message Opened { int64 id = 1; } message Closed { int64 id = 1; }";
    let protobuf = |text: String| json!({"schemaType": "PROTOBUF", "schema": text});
    registry.add("in-key", r#""string""#);
    registry.state().schemas.push(("in-value".into(), protobuf(proto.into())));
    registry.state().schemas.push(("newer-value".into(), protobuf(format!("{proto} message Other {{}}"))));
    let topology = format!(
        "
name: t
sources: {{in: {{topic: in, key_format: avro, format: protobuf}}}}
flows:
  f: {{from: in, steps: [{DEDUPE}], to: {{topic: out, key_format: avro, format: protobuf}}}}
  g: {{from: f, to: {{topic: newer, format: protobuf}}}}"
    );
    sandbox.write("topologies/t.yaml", topology);
    let (key, closed) = (b"\0\0\0\0\x01\x027", b"\0\0\0\0\x02\x02\x02\x08\x01\x12\x03new");
    produce_bytes(&sandbox, "in", key, closed);
    sandbox.run(&format!("{RUN} --schema-registry {}", registry.url)).ok();
    // The first topic has no schema of its own, and the second has the same message in another.
    assert_eq!(consume_bytes(&sandbox, "out"), [[&key[..], closed]]);
    assert_eq!(consume_bytes(&sandbox, "newer")[0][1], b"\0\0\0\0\x03\x02\x02\x08\x01");
}

/// More than half of what a topic takes.
const LARGE_NOTE_BYTES: usize = 9_000_000;

#[test]
fn a_record_with_no_room_for_its_original_bytes_still_crosses_a_repartition() {
    let sandbox = Sandbox::new();
    sandbox.write("topologies/event.proto", EVENT_SCHEMAS[1].1);
    let source = "{topic: in, format: {protobuf: {schema: event.proto, message: Event}}}";
    let steps =
        "join: {id: a, with: in, key: value.id, with_key: value.id, within: 1h, as: other}, map: size(value.note)";
    sandbox.write(
        "topologies/t.yaml",
        format!("{{name: t, sources: {{in: {source}}}, flows: {{f: {{from: in, steps: [{steps}], to: out}}}}}}"),
    );
    let event = json!({"id": 1, "note": "x".repeat(LARGE_NOTE_BYTES)});
    sandbox.feed("produce in --value-format topologies/event.proto", event.to_string()).ok();
    sandbox.run(RUN).ok();
    assert_eq!(sandbox.run("consume out --values").json_lines(), [json!(LARGE_NOTE_BYTES)]);
}
