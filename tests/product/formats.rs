//! Avro, Protobuf and CSV through the commands, and a registry that is not well.

use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use anabranch::{Instance, RegistryConfig, SchemaRegistry, Status, Topology, TopologyState};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::registry::{Mood, Registry};
use crate::sandbox::{Ended, Sandbox};

const ORDER: &str = r#"{"type": "record", "name": "Order", "fields": [
    {"name": "id", "type": "long"},
    {"name": "total", "type": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}},
    {"name": "at", "type": ["null", {"type": "long", "logicalType": "timestamp-millis"}], "default": null}]}"#;
const TABLE: &str = "id,total,at\n1,5,2025-03-01T10:15:00Z\n2,12.5,\n";
const ROWS: [&str; 2] = [r#"{"id":1,"total":5.00,"at":"2025-03-01T10:15:00Z"}"#, r#"{"id":2,"total":12.50,"at":null}"#];

const LARGE: &str = "
name: large
sources: {orders: {topic: orders, format: avro}}
flows: {large: {from: orders, steps: [filter: value.total > 10], to: {topic: large, format: avro}}}
errors: {dead_letter: rejects}
";

fn lines(text: String) -> Vec<String> {
    text.lines().map(Into::into).collect()
}

/// A sandbox whose topic `orders` has the two rows, in the registry's schema 1.
fn with_orders() -> (Sandbox, Registry) {
    let (sandbox, registry) = (Sandbox::new(), Registry::start());
    registry.add("orders-value", ORDER);
    sandbox.feed(&format!("produce orders --format csv --schema-registry {}", registry.url), TABLE).ok();
    (sandbox, registry)
}

#[test]
fn produce_and_consume_take_every_format() {
    let sandbox = Sandbox::new();
    sandbox.write("order.avsc", format!("\u{feff}{ORDER}"));
    sandbox
        .write("shop/order.proto", "syntax = 'proto3'; import 'shop/id.proto'; message A {} message B { Id id = 1; }");
    sandbox.write("shop/id.proto", "syntax = 'proto3'; message Id { int32 n = 1; }");
    for (topic, formats, value, wire) in [
        ("a", ["order.avsc", "long"], ROWS[1], ["BAQE4gA=", "AAAAAAAAAAc="]),
        ("b", ["shop/order.proto:B", "int"], r#"{"id":{"n":200}}"#, ["CgMIyAE=", "AAAABw=="]),
        ("c", ["{csv: {columns: [a, b]}}", "text"], r#"{"a":"1","b":"x,y"}"#, ["MSwieCx5Ig==", "Nw=="]),
    ] {
        sandbox.write("data.json", value);
        let run = |line: &[&str]| {
            Ended::of(sandbox.command(line).args(["--value-format", formats[0], "--key-format", formats[1]]))
        };
        run(&["produce", topic, "data.json", "--key", "7"]).ok();
        assert!(run(&["consume", topic]).ok().contains(&format!(r#""key":"7","value":{value}"#)));

        // With no format they are the bytes, which pass through `produce` as they are.
        let printed = sandbox.run(&format!("consume {topic}")).ok();
        let record: serde_json::Value = serde_json::from_str(&printed).unwrap();
        let base64 = |part: &str| match (record[part].as_str().unwrap(), record[format!("{part}_encoding")] == "base64")
        {
            (text, true) => text.to_owned(),
            (text, false) => BASE64_STANDARD.encode(text),
        };
        assert_eq!([base64("value"), base64("key")], wire);
        sandbox.write("records.json", &printed);
        run(&["produce", topic, "records.json", "--records"]).ok();
        assert_eq!(lines(run(&["consume", topic, "--values"]).ok()), [value, value]);
    }
    let misfit = sandbox.feed("produce d --value-format order.avsc", format!("{}\n{{\"id\": true}}", ROWS[0]));
    misfit.fails(1, "standard input:2: field `id` does not fit the Avro schema").fails(1, "nothing was written");
    sandbox.run("consume c --value-format order.avsc").fails(0, "offset 0: invalid Avro");
    sandbox.run("consume a --value-format avor").fails(2, "`avro`");
    sandbox.feed("produce d --value-format avro", "1").fails(1, "give --schema-registry");
}

#[test]
fn versions_mix_in_a_topic_and_only_a_record_at_fault_is_rejected() {
    let (sandbox, registry) = with_orders();
    let run = |line: &str, input: &str| sandbox.feed(&format!("{line} --schema-registry {}", registry.url), input);
    sandbox.write("v2.avsc", ORDER.replace("[\n", r#"[{"name": "note", "type": "string", "default": ""},"#));
    run("produce orders --value-format v2.avsc", r#"{"id": 3, "total": 99, "note": "new"}"#).ok();
    sandbox.feed("produce orders --records", r#"{"value": "AAAAAGMC", "value_encoding": "base64"}"#).ok();
    sandbox.write("topologies/large.yaml", LARGE);
    registry.state().requests.clear();
    run("run --until-idle --listen 127.0.0.1:0", "").ok();

    let asked = registry.state().requests.clone();
    assert_eq!(
        asked,
        [
            "schemas/ids/1?subject=orders-value",
            "subjects/large-value/versions/latest",
            "schemas/ids/2?subject=orders-value",
            "schemas/ids/99?subject=orders-value"
        ]
        .map(|path| format!("GET /{path}"))
    );
    let newer = r#"{"note":"new","id":3,"total":99.00,"at":null}"#;
    assert_eq!(lines(run("consume large --values", "").ok()), [ROWS[1], newer]);
    let rejects = sandbox.run("consume rejects").json_lines();
    let message = "the record names schema 99, which the Schema Registry does not have";
    assert_eq!(Vec::from_iter(rejects.iter().map(|record| &record["headers"]["error.message"])), [message]);
}

async fn until(instance: &Instance, what: &str, holds: impl Fn(&Status) -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds(&instance.status()) {
        assert!(Instant::now() < deadline, "gave up waiting until {what}: {:#?}", instance.status());
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::test]
async fn a_registry_that_is_slow_or_down_stalls_only_the_tasks_that_need_it() {
    let (sandbox, registry) = with_orders();
    registry.state().mood = Mood::Silent;
    let client = SchemaRegistry::new(&RegistryConfig::new(&registry.url)).unwrap();
    let builder = Instance::builder("shop").embedded(sandbox.path().join(".anabranch")).workers(1);
    let instance = builder.schema_registry(client).start().await.unwrap();
    instance.add_named_topology(Topology::from_yaml(LARGE).unwrap()).await.unwrap();
    until(&instance, "the registry is asked", |_| !registry.state().unanswered.is_empty()).await;

    let copy = "{name: copy, sources: {in: {topic: orders, format: bytes}}, flows: {out: {from: in, to: copied}}}";
    instance.add_named_topology(Topology::from_yaml(copy).unwrap()).await.unwrap();
    let written =
        |status: &Status, name| status.topology(name).unwrap().tasks.iter().map(|task| task.records_out).sum::<u64>();
    until(&instance, "its neighbour is done", |status| written(status, "copy") == 2).await;

    registry.state().mood = Mood::Failing;
    registry.state().unanswered.clear();
    until(&instance, "status tells why it waits", |status| {
        let large = status.topology("large").unwrap();
        let why = format!("waits for schema 1: the Schema Registry at {} answered 503", registry.url);
        large.state == TopologyState::Waiting && large.error.as_ref().is_some_and(|error| error.contains(&why))
    })
    .await;

    registry.state().mood = Mood::Well;
    until(&instance, "it goes on", |status| written(status, "large") == 1).await;
    assert_eq!(instance.status().topology("large").unwrap().state, TopologyState::Running);
    instance.shutdown().await.unwrap();
    assert_eq!(sandbox.run("consume rejects").ok(), "");
}

#[test]
fn a_run_that_cannot_get_a_schema_says_why_and_loses_nothing() {
    let (sandbox, registry) = with_orders();
    sandbox.write("topologies/large.yaml", LARGE.replace("filter: value.total > 10", "set: {id: value.id + 1}"));
    let run = |flags: &str| sandbox.run(format!("run --until-idle --listen 127.0.0.1:0 {flags}").trim_end());
    run("").fails(1, "waits for schema 1: no Schema Registry is set");
    run(&format!("--schema-registry {}/wrong", registry.url)).fails(1, "answered 404 Not Found: check the URL");
    let flags = format!("--schema-registry {}", registry.url);
    run(&flags).fails(1, "waits for the latest schema of subject `large-value`: the subject has none");
    registry.add("large-value", ORDER);
    run(&flags).ok();
    let ids = sandbox
        .run(&format!("consume large {flags}"))
        .json_lines()
        .into_iter()
        .map(|record| record["value"]["id"].clone());
    assert_eq!(Vec::from_iter(ids), [2, 3]);
    assert_eq!(sandbox.run("consume rejects").ok(), "");
}

#[test]
fn credentials_are_sent_and_never_shown() {
    let (sandbox, registry) = with_orders();
    let consume = |flags: String| sandbox.run(&format!("consume orders --values --schema-registry {flags}"));
    let (url, with_user) = (&registry.url, |user: &str| registry.url.replace("//", &format!("//{user}@")));
    registry.state().authorization = Some("Basic c2hvcDpwQHNz".into());
    assert_eq!(lines(consume(format!("{url} --schema-registry-user shop:p@ss")).ok()), ROWS);
    assert_eq!(lines(consume(with_user("shop:p%40ss")).ok()), ROWS);
    assert_eq!(lines(consume(format!("{url}/wrong,{}", with_user("shop:p%40ss"))).ok()), ROWS);
    assert!(
        !consume(with_user("shop:hunter2"))
            .fails(1, "401 Unauthorized: check its credentials")
            .stderr
            .contains("hunter2")
    );
    assert!(!consume("shop:hunter2@localhost".into()).fails(2, "URL").stderr.contains("hunter2"));

    registry.state().authorization = Some("Bearer abc".into());
    sandbox.write("token", "abc\n");
    assert_eq!(lines(consume(format!("{url} --schema-registry-token-file token")).ok()), ROWS);
}

#[test]
fn tests_and_try_need_no_registry_and_try_can_use_one() {
    let (sandbox, registry) = with_orders();
    let tests =
        "tests: [{name: t, input: [{value: {total: 5}}, {value: {total: 11}}], expect: {large: [value: {total: 11}]}}]";
    sandbox.write("large.yaml", format!("{LARGE}{tests}"));
    sandbox.run("test large.yaml").ok();
    assert_eq!(
        sandbox.feed("try large.yaml --input - --values", r#"{"total":11}"#).json_lines(),
        [json!({"total": 11})]
    );
    let real = format!("try large.yaml --input - --format csv --values --schema-registry {}", registry.url);
    assert_eq!(lines(sandbox.feed(&real, TABLE).ok()), [ROWS[1]]);
}

#[test]
fn status_never_shows_an_overridden_variable() {
    let sandbox = Sandbox::new();
    sandbox.feed("produce in", "{}").ok();
    for (name, steps) in [("direct", "map: int(vars.x)"), ("later", "set: {a: vars.x}, map: int(value.a)")] {
        let flows = format!("flows: {{f: {{from: in, steps: [{steps}], to: out}}}}");
        sandbox.write(
            &format!("topologies/{name}.yaml"),
            format!("{{name: {name}, vars: {{x: a}}, sources: {{in: {{topic: in}}}}, {flows}}}"),
        );
    }
    let ended = sandbox.run("run --until-idle --listen 127.0.0.1:0 --var x=hunter2");
    assert!(!ended.fails(1, "`direct` is failed").fails(1, "cannot convert (hidden)").stderr.contains("hunter2"));
}

#[test]
fn a_local_schema_is_applied_in_tests_and_may_not_leave_the_folder() {
    let sandbox = Sandbox::new();
    let topology = "
name: later
sources: {orders: {topic: orders, format: {avro: {schema: order.avsc}}}}
flows:
  later:
    from: orders
    steps: [set: {at: value.at + duration('1h'), total: value.total / 4}]
    to: {topic: later, format: {avro: {schema: order.avsc}}}
tests:
  - name: fits
    input: [value: {id: 1, total: 5, at: '2025-03-01T10:15:00Z'}]
    expect: {later: [value: {id: 1, total: 1.25, at: '2025-03-01T11:15:00Z'}]}
  - name: does not fit
    input: [value: {id: 1, total: 0.01, at: '2025-03-01T10:15:00Z'}]
    expect_error: field `total` does not fit
";
    sandbox.write("topologies/later.yaml", topology);
    sandbox.run("validate topologies").fails(1, "cannot use `order.avsc`");
    sandbox.write("topologies/order.avsc", ORDER);
    assert!(sandbox.run("test topologies").ok().contains("2 passed"));

    sandbox.feed("produce orders --value-format topologies/order.avsc", ROWS[0]).ok();
    sandbox.run("run --until-idle --listen 127.0.0.1:0").ok();
    let later = sandbox.run("consume later --values --value-format topologies/order.avsc").json_lines();
    assert_eq!(later, [json!({"id": 1, "total": 1.25, "at": "2025-03-01T11:15:00Z"})]);

    sandbox.write("id.proto", "message Id {}");
    sandbox.write("topologies/order.proto", "import '../id.proto'; message Order {}");
    let import = topology.replace("avro: {schema: order.avsc}", "protobuf: {schema: order.proto, message: Order}");
    sandbox.write("topologies/later.yaml", import);
    sandbox.run("validate topologies").fails(1, "order.proto:1:8: an import must be a relative path");
}

#[test]
fn tables_are_read_through_the_registry() {
    let (sandbox, registry) = with_orders();
    sandbox.feed("produce payments", r#"{"order": 2}"#).ok();
    for global in [false, true] {
        let topology = "
name: paid-GLOBAL
sources: {payments: {topic: payments}}
tables: {orders: {topic: orders, format: avro, key: value.id, global: GLOBAL}}
flows: {paid: {from: payments, steps: [lookup: {table: orders, key: value.order, as: of}, map: value.of], to: paid}}
";
        sandbox.write(&format!("topologies/{global}.yaml"), topology.replace("GLOBAL", &global.to_string()));
    }
    sandbox.run(&format!("run --until-idle --listen 127.0.0.1:0 --schema-registry {}", registry.url)).ok();
    assert_eq!(lines(sandbox.run("consume paid --values").ok()), [ROWS[1]; 2]);
}

/// What `produce --records` reads as a record with these bytes.
fn binary(value: &[u8]) -> String {
    json!({"value": BASE64_STANDARD.encode(value), "value_encoding": "base64"}).to_string()
}

#[test]
fn an_id_that_the_registry_learns_late_is_read_from_then_on() {
    let (sandbox, [lagging, registry]) = (Sandbox::new(), [(); 2].map(|()| Registry::start()));
    let produce = || sandbox.feed("produce in --records", binary(&[0, 0, 0, 0, 1, 14])).ok();
    let text = "{name: t, errors: skip, sources: {s: {topic: in, format: avro}}, flows: {f: {from: s, to: out}}}";
    sandbox.write("a/t.yaml", text);
    produce();
    let process = sandbox.start(&format!("a --workers 1 --schema-registry {},{}", lagging.url, registry.url));
    process.await_log("schema 1, which the Schema Registry does not have");
    registry.add("in-value", r#""long""#);
    crate::process::until("a record to get through", || {
        produce();
        sandbox.run("consume out --values").stdout.starts_with("7\n")
    });
}

#[test]
fn produce_reads_a_value_as_what_its_file_holds() {
    let sandbox = Sandbox::new();
    let fields = r#"[{"name": "b", "type": ["null", "bytes"]}, {"name": "n", "type": ["null", "long"]},
        {"name": "day", "type": ["null", {"type": "int", "logicalType": "date"}]}]"#;
    sandbox.write("r.avsc", format!(r#"{{"type": "record", "name": "R", "fields": {fields}}}"#));
    sandbox.write("text.avsc", r#""string""#);
    sandbox.write("order.avsc", ORDER);
    let produce = |topic: &str, flags: &str, input: &str| {
        sandbox.feed(&format!("produce {topic} --value-format {topic}.avsc --format {flags}"), input)
    };
    let consume =
        |topic: &str| sandbox.run(&format!("consume {topic} --values --value-format {topic}.avsc")).json_lines();

    let texts = ["null", "\"q\"", "0123456789 is my phone no"];
    produce("text", "text", &texts.join("\n")).ok();
    assert_eq!(consume("text"), texts);

    produce("r", "json", r#"{"b": "", "n": "5", "day": 1}"#).ok();
    produce("r", "csv", "b,n\n,5.0\n").ok();
    let rows = [json!({"b": "", "n": 5, "day": "1970-01-02T00:00:00Z"}), json!({"b": null, "n": 5, "day": null})];
    assert_eq!(consume("r"), rows);
    produce("r", "csv", "n,day\n1,45717\n").fails(1, "field `day` does not fit").fails(1, "2025-03-01");
    produce("r", "csv", "n;b\n1.000;\n").fails(1, "could separate thousands");
    produce("r", "csv", "n,extra\n1,x\n").fails(1, "remove it from the input");
    produce("order", "csv", "id,total,at\n1,5,20250301\n").fails(1, "field `at` does not fit");
    produce("order", "csv", "id,total,at\n1,5,1740824100000\n").ok();
    assert_eq!(consume("order")[0]["at"], "2025-03-01T10:15:00Z");
}

#[test]
fn rows_for_a_csv_topic_must_have_its_columns() {
    let sandbox = Sandbox::new();
    let source = "{topic: in, format: {csv: {columns: [code, name]}}}";
    sandbox.write("t.yaml", format!("{{name: t, sources: {{s: {source}}}, flows: {{f: {{from: s, to: out}}}}}}"));
    let run = |flags: &str, input: &str| sandbox.feed(&format!("try t.yaml --values -i - --format {flags}"), input);
    run("csv", "FR,France\nDE,Germany\n").fails(1, "give `--columns code,name`");
    run("json", r#"{"Code": "FR"}"#).fails(1, "has the columns `code,name`");
    for flags in ["csv --columns code,name", "text"] {
        assert_eq!(run(flags, "FR,France\n").json_lines(), [json!({"code": "FR", "name": "France"})]);
    }
}

#[test]
fn consume_reads_framed_json_when_it_is_told_the_format() {
    let sandbox = Sandbox::new();
    sandbox.feed("produce in --records", binary(b"\0\0\0\0\x01{\"a\":1}")).ok();
    assert_eq!(sandbox.run("consume in --values --value-format json").json_lines(), [json!({"a": 1})]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_large_record_that_is_cut_off_is_refused_before_it_is_built() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "a.avsc",
        r#"{"type": "array", "items": {"type": "record", "name": "R", "fields": [{"name": "a", "type": "int"}]}}"#,
    );
    sandbox.write("a.proto", "syntax = 'proto3'; message M { repeated int32 a = 1; }");
    // Each claims a million items or bytes.
    for (schema, head) in [("a.avsc", &[0x80, 0x89, 0x7a][..]), ("a.proto", &[0x0a, 0xc0, 0x84, 0x3d])] {
        let topic = schema.replace('.', "-");
        sandbox.feed(&format!("produce {topic} --records"), binary(&[head, &vec![0xa; 400_000]].concat())).ok();
        let [plain, decoded] = ["bytes", schema].map(|format| {
            let mut consume = sandbox.spawn(&format!("consume {topic} --follow --value-format {format}"));
            let mut output = BufReader::new(consume.0.stdout.take().unwrap());
            assert!(output.read_line(&mut String::new()).unwrap() > 400_000);
            let status = std::fs::read_to_string(format!("/proc/{}/status", consume.0.id())).unwrap();
            let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
            peak.trim_end_matches("kB").trim().parse::<u64>().unwrap()
        });
        assert!(decoded < plain + (16 << 10), "{schema}: {decoded} KiB against {plain}");
    }
}
