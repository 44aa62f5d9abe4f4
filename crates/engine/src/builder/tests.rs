use super::*;
use crate::definition::Document;

const SECOND: Duration = Duration::from_secs(1);

/// Every key of the file that the builder has a method for.
const EVERYTHING: &str = r#"
name: all
description: Text.
vars: {least: 2, odd: "it's \"quoted\": 😀"}
errors: {dead_letter: bad, payload: false}
on_state_loss: allow
on_edit: rebuild
renamed_from: some
settings: {compression: zstd, standbys: 1, max_records_per_second: 50}
sources:
  a: {topic: [a1, a2], format: text, key_format: long, key: value, time: value, time_unit: us, start: latest,
      tombstones: keep, repartition: true, idle_after: 1s, advance_when_idle: true, max_ahead: 2s}
  b: {generate: {value: {n: sequence}, every: 1s, key: sequence, partitions: 2, count: 9}}
tables:
  t: {topic: t, envelope: debezium, global: true, ttl: 1s, start: 1000}
  u: {topic: u, format: {csv: {columns: [a], delimiter: ";"}}, key_format: avro}
  v: {topic: v, format: {protobuf: {schema: v.proto, message: V}}}
flows:
  plain:
    from: [a, b]
    steps: [filter: "!value.a", map: {a: [1, value.a]}, set: {b.c: vars.least}, drop: [a], flat_map: value.b,
            key_by: value, set_headers: {h: key}, log: key]
    to: [out, {topic: raw, format: bytes, key_format: json, partitions: 3, retention: 1s},
      {topic_from: key, allow: "x.*"}]
  stateful:
    from: t
    steps:
      - changes
      - lookup: {table: t, as: row, id: l, key: value.k, kind: left, at: {event_time: 1s}}
      - join: {id: j, with: b, as: r, within: {before: 1s, after: 2s}, key: value.k, with_key: value.n, grace: 3s, kind: outer}
      - dedupe: {id: d, within: 1s, by: value.k}
      - fold: {id: f, update: state + 1, as: n, by: {k: value.k}, start: 0, timeout: 1s, on_timeout: state}
      - call: {processor: p, id: c, with: {size: 3}}
      - aggregate: {id: w1, by: {}, window: {tumbling: 1s, zone: UTC, grace: 2s}, emit: final, fields: {n: count()}}
      - aggregate: {id: w2, window: {hopping: 2s, every: 1s}}
      - aggregate: {id: w3, window: {session: 1s}}
      - aggregate: {id: w4, window: {sliding: 1s}}
      - aggregate: {id: w5, ttl: 1s}
"#;

fn everything() -> TopologyBuilder {
    let a = Source::topics(["a1", "a2"]).format(Format::Text).key_format(KeyFormat::Long).key("value");
    let a = a.time("value").time_unit(TimeUnit::Micros).start(Start::Latest).keep_tombstones().repartition();
    let b = Generator::new(json!({"n": "sequence"})).every(SECOND).key("sequence").partitions(2).count(9);
    let plain = Flow::merge(["a", "b"])
        .filter("!value.a")
        .map(json!({"a": [1, "value.a"]}))
        .set([("b.c", "vars.least")])
        .drop(["a"])
        .flat_map("value.b")
        .key_by("value")
        .set_headers([("h", "key")])
        .log("key")
        .to("out")
        .to(Sink::topic("raw")
            .format(Format::Bytes)
            .key_format(KeyFormat::Encoded(Format::Json))
            .partitions(3)
            .retention(SECOND))
        .to(Sink::topic_from("key", "x.*"));
    let tumbling = Window::tumbling(SECOND).zone("UTC").grace(2 * SECOND);
    let stateful = Flow::from("t")
        .changes()
        .lookup(Lookup::new("t", "row").id("l").key("value.k").left().at_event_time(SECOND))
        .join(Join::new("j", "b", "r", SECOND, 2 * SECOND).key("value.k").with_key("value.n").grace(3 * SECOND).outer())
        .dedupe(Dedupe::new("d", SECOND).by("value.k"))
        .fold(Fold::new("f", "state + 1", "n").by(json!({"k": "value.k"})).start(0).timeout(SECOND).on_timeout("state"))
        .call(Call::new("p").id("c").with(json!({"size": 3})))
        .aggregate(Aggregate::new("w1").by(json!({})).window(tumbling).emit_final().field("n", "count()"))
        .aggregate(Aggregate::new("w2").window(Window::hopping(2 * SECOND, SECOND)))
        .aggregate(Aggregate::new("w3").window(Window::session(SECOND)))
        .aggregate(Aggregate::new("w4").window(Window::sliding(SECOND)))
        .aggregate(Aggregate::new("w5").ttl(SECOND));
    let csv = Format::csv(["a"], ';');
    let protobuf = Format::protobuf(Some("v.proto"), Some("V"));
    Topology::builder("all")
        .description("Text.")
        .var("least", 2)
        .var("odd", "it's \"quoted\": 😀")
        .dead_letter_without_payload("bad")
        .allow_state_loss()
        .rebuild_on_edit()
        .renamed_from("some")
        .compression(Compression::Zstd)
        .standbys(1)
        .max_records_per_second(50)
        .source("a", a.idle_after(SECOND).advance_when_idle().max_ahead(2 * SECOND))
        .source("b", Source::generate(b))
        .table("t", Source::topic("t").debezium().global().ttl(SECOND).start(Start::Time(1000)))
        .table("u", Source::topic("u").format(csv).key_format(KeyFormat::Encoded(Format::avro(None))))
        .table("v", Source::topic("v").format(protobuf))
        .flow("plain", plain)
        .flow("stateful", stateful)
}

fn counting(flow: Flow) -> TopologyBuilder {
    Topology::builder("t").source("a", Source::topic("a")).flow("f", flow.to("out"))
}

#[test]
fn every_method_means_what_its_key_in_a_file_does() {
    let built = Definition::from_options(&everything().0).1.unwrap();
    let file = Definition::parse(&Document::new("", EVERYTHING), &Variables::default()).unwrap();
    assert_eq!(serde_json::to_value(&built).unwrap(), serde_json::to_value(&file).unwrap());
}

/// An instance that restarts has only the document.
#[test]
fn the_document_gives_the_same_definition_with_the_same_positions() {
    let with_var = |value: Value| counting(Flow::from("a")).var("v", value);
    let nested = |levels: usize| (0..levels).fold(json!(1), |inner, _| json!([inner]));
    let builders = [
        everything(),
        with_var(json!([
            1e21,
            -0.0,
            0.1,
            u64::MAX,
            i64::MIN,
            null,
            true,
            "",
            "1",
            "null",
            [],
            {},
            [[], {}],
            "é\t\n\0"
        ])),
        with_var(json!({"a": 1, "<<": {"a": 2, "b": 3}, "k".repeat(1022): 4})),
        with_var(nested(62)),
        with_var(json!("x")).source("b", Source::topic("${v}")),
        // These have mistakes.
        counting(Flow::from("a").drop([""; 0])),
        counting(Flow::from("a").aggregate(Aggregate::new("n").emit_final())),
        counting(Flow::from("b")),
    ];
    for builder in builders {
        let (document, built) = Definition::from_options(&builder.0);
        assert_eq!(document.text, format!("{:#}\n", builder.0));
        assert_eq!(format!("{built:#?}"), format!("{:#?}", Definition::parse(&document, &Variables::default())));
    }
}

#[test]
fn text_that_yaml_would_change_is_escaped_in_the_document() {
    let odd = "a\u{85}b \u{2028} c\u{7f}\u{ffff}";
    let built = counting(Flow::from("a")).description(odd).var("v", odd).build().unwrap();
    let restarted = Topology::compile(built.document().clone(), &Variables::default()).unwrap();
    assert_eq!((built.description(), restarted.description()), (Some(odd), Some(odd)));
    assert_eq!(built.plan().revision(), restarted.plan().revision());
}

#[test]
fn what_could_not_be_loaded_again_is_refused() {
    let refusal = |value: Value| counting(Flow::from("a")).var("v", value).build().unwrap_err().message;
    assert!(refusal((0..63).fold(json!(1), |inner, _| json!([inner]))).contains("nested too deeply"));
    assert!(refusal(json!({"k".repeat(1023): 1})).contains("key is too long"));
    assert!(refusal(json!("x".repeat(4 << 20))).contains("the limit is 4 MiB"));
}

#[test]
fn a_built_topology_has_the_layout_and_revision_of_its_file() {
    let count = Aggregate::new("n").by("value.k").field("n", "count()");
    let built = counting(Flow::from("a").lookup(Lookup::new("r", "row")).aggregate(count)).skip_errors();
    let built = built.table("r", Source::file("r.csv", "value.k")).file("r.csv", "k\n1\n").build().unwrap();
    let text = "{name: t, errors: skip, sources: {a: {topic: a}}, tables: {r: {file: r.csv, key: value.k}}, flows: {f:
        {from: a, steps: [lookup: {table: r, as: row}, aggregate: {id: n, by: value.k, fields: {n: count()}}], to: out}}}";
    let file = Document::new("t.yaml", text).with_file("r.csv", "k\n1\n");
    let digests = |topology: &Topology| (topology.plan().layout_id(), topology.plan().revision());
    assert_eq!(digests(&built), digests(&Topology::compile(file, &Variables::default()).unwrap()));
}

#[test]
fn a_mistake_is_named_with_the_option_that_has_it() {
    let message = |builder: TopologyBuilder| builder.build().unwrap_err().message;
    let unknown = message(counting(Flow::from("a").filter("valu.a")));
    assert!(unknown.starts_with("unknown name `valu`") && unknown.ends_with(r#"(at "filter": "valu.a")"#), "{unknown}");
    assert_eq!(message(counting(Flow::from("a")).source("a", Source::topic("b"))), "`a` is in `sources` twice");
}
