//! What is measured of each topology, what needs attention, and the record at which a task has failed.

use anabranch::TaskState;
use serde_json::{Value, json};

use super::{APPEND, COUNTS, Served, lines};
use crate::process::{eventually, until};
use crate::sandbox::Sandbox;

/// Waits until the cluster's summary of its first topology `is_wanted`.
#[track_caller]
fn summary(served: &Served, what: &str, is_wanted: impl Fn(&Value) -> bool) -> Value {
    eventually(what, || Some(served.ask("GET /v1/cluster").ok()["topologies"][0].clone()).filter(&is_wanted))
}

fn is_positive(value: &Value) -> bool {
    value.as_f64().is_some_and(|number| number > 0.0)
}

#[test]
fn lag_has_an_age_a_trend_and_a_history_over_all_instances() {
    let sandbox = Sandbox::new();
    let [a, b] = Served::pair(&sandbox, COUNTS);
    // A trend needs an earlier sample of the same tasks.
    a.ask("POST /v1/topologies/t/pause").ok();
    a.send(APPEND, &[], &lines(0..40)).ok();
    for served in [&a, &b] {
        until("a sample", || served.ask("GET /v1/measures").ok()["topologies"]["t"]["lag_seconds"].is_array());
    }
    a.ask("POST /v1/topologies/t/resume").ok();
    summary(&a, "the state", |it| it["measures"]["lag"] == 0 && is_positive(&it["measures"]["state_bytes"]));
    a.ask("POST /v1/topologies/t/pause").ok();
    // Their timestamps are from 1970, and yet they have only just arrived.
    a.send(&format!("{APPEND}&time=1000"), &[], &lines(0..100)).ok();

    let paused = summary(&b, "the lag to age", |it| {
        it["measures"]["lag"] == 100 && ["lag_seconds", "lag_trend"].iter().all(|key| is_positive(&it["measures"][key]))
    });
    assert!(paused["paused"] == true && paused["measures"]["lag_seconds"].as_f64() < Some(3600.0), "{paused}");
    until("the history", || {
        let history = a.ask("GET /v1/measures?all=true&topology=t,other").ok();
        assert_eq!((&history["workers"], &history["step_ms"]), (&json!(2), &json!(10_000)));
        assert_eq!(history["topologies"]["t"]["late_per_second"], Value::Null);
        history["topologies"]["t"]["lag"].as_array().and_then(|lags| lags.last()) == Some(&json!(100))
    });
    assert_eq!(a.ask("GET /v1/measures").ok()["workers"], 1);
    assert_eq!(a.ask("GET /v1/measures?topology=other").ok()["topologies"], json!({}));

    a.ask("POST /v1/topologies/t/resume").ok();
    summary(&a, "the lag to go", |it| it["measures"]["lag"] == 0 && it["measures"]["lag_seconds"] == 0.0);
}

#[test]
fn a_backlog_from_before_the_start_is_as_old_as_its_records_and_needs_attention() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let served = Served::start(&sandbox, "a");
    served.send("PUT /v1/topologies/t", &[], COUNTS).ok();
    served.ask("POST /v1/topologies/t/pause").ok();
    let yesterday = jiff::Timestamp::now().as_millisecond() - 24 * 3_600_000;
    served.send(&format!("{APPEND}&time={yesterday}"), &[], &lines(0..3)).ok();
    served.stop();

    let served = Served::start(&sandbox, "a");
    let lagging = summary(&served, "the lag", |it| it["measures"]["lag_seconds"].as_f64() >= Some(86_400.0));
    assert_eq!(lagging["attention"]["message"], "`t` is paused, and 24h behind");
    assert!(served.ask("GET /metrics").body.contains("anabranch_attention{topology=\"t\",kind=\"lagging\"} 1\n"));
}

#[test]
fn late_records_misses_and_dead_letters_outlive_the_tasks_that_counted_them() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    sandbox.write("a/known.csv", "k\na\n");
    let text = "
name: t
errors: {dead_letter: dead}
sources: {s: {topic: in}}
tables: {known: {file: known.csv, key: value.k}}
flows:
  f:
    from: s
    steps:
      - filter: value.n > 0
      - lookup: {id: find, table: known, as: found}
      - aggregate: {id: counts, window: {tumbling: 1s}, fields: {n: count()}}
    to: out";
    let served = Served::start(&sandbox, "a");
    served.send("PUT /v1/topologies/t", &[], text).ok();
    let records = [("a", 9_000_000, "1"), ("b", 9_000_000, "1"), ("c", 9_000_000, "1"), ("a", 9_000_000, "\"x\"")];
    for records in [&records[..], &[("a", 1000, "1")]] {
        let line = |(k, at, n): &(&str, u32, &str)| format!("{{\"k\":\"{k}\",\"at\":{at},\"n\":{n}}}\n");
        served.send(&format!("{APPEND}&time=value.at"), &[], &records.iter().map(line).collect::<String>()).ok();
        served.settle();
    }
    let counts = |it: &Value| ["late", "misses", "dead_letters"].map(|key| it["measures"][key].as_u64().unwrap());
    let counted = counts(&summary(&served, "the counts", |it| it["measures"]["late"] == 1));
    assert!(counted[1] == 2 && counted[2] >= 1, "{counted:?}");
    served.ask("POST /v1/topologies/t/restart").ok();
    served.await_all(TaskState::Running);
    assert_eq!(served.instance.status().topologies[0].tasks[0].dead_lettered, 0);
    assert_eq!(counts(&summary(&served, "the summary", |_| true)), counted);
    assert!(served.ask("GET /metrics").body.contains("anabranch_lookup_misses_total{topology=\"t\"} 2\n"));
}

#[test]
fn among_300_topologies_the_busy_one_stands_out_and_the_metrics_stay_under_1_mb() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in --partitions 4").ok();
    for number in 0..299 {
        let name = format!("orders-of-tenant-{number:03}-by-country-and-hour");
        let text = format!("{{name: {name}, sources: {{s: {{topic: in}}}}, flows: {{f: {{from: s, to: out}}}}}}");
        sandbox.write(&format!("a/{name}.yaml"), text);
    }
    let busy = "{name: busy, sources: {s: {generate: {every: 5ms, value: sequence}}}, flows: {f: {from: s}}}";
    sandbox.write("a/busy.yaml", busy);
    let served = Served::start(&sandbox, "a");
    until("the busy topology to have the largest share", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        let topologies = served.instance.status().topologies;
        let share = |at: usize| topologies[at].measures.worker_share;
        let has_opened = topologies.iter().all(|it| it.state == anabranch::TopologyState::Running);
        has_opened && topologies.len() == 300 && (1..300).all(|at| share(at) < share(0))
    });
    let metrics = served.ask("GET /metrics").body;
    assert!(metrics.len() < 1_000_000 && !metrics.contains("task="), "{} bytes", metrics.len());
    assert_eq!(metrics.matches("anabranch_lag_seconds{").count(), 300);
    assert!(served.ask("GET /metrics?detail=true").body.len() > 1_000_000);
    assert!(served.ask("GET /metrics?detail=true&topology=busy").body.len() < 20_000);
    assert!(served.ask("GET /v1/measures").body.len() < 100_000);
}

#[test]
fn attention_follows_a_topology_that_waits_fails_is_rejected_and_is_removed() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox, "a");
    let with_attention = |kind: Value| summary(&served, "the attention", |it| it["attention"]["kind"] == kind);
    served.send("PUT /v1/topologies/t", &[], COUNTS).ok();
    with_attention("waiting".into());
    served.send(APPEND, &[], "{\"k\":1}").ok();
    assert_eq!(with_attention("failed".into())["attention"]["message"], "task t/s/0 has failed at `counted/filter #1`");
    served.ask("POST /v1/topologies/t/pause").ok();
    let both = with_attention("failed".into());
    assert_eq!((&both["state"], &both["paused"]), (&json!("failed"), &json!(true)));
    served.ask("POST /v1/topologies/t/resume").ok();
    served.ask("POST /v1/topologies/t/skip").ok();
    with_attention(Value::Null);

    sandbox.save("a/t.yaml", "{broken");
    sandbox.save("a/new.yaml", "{name: new, oops: 1}");
    until("both rejections", || {
        let all = served.ask("GET /v1/cluster").ok()["attention"].clone();
        let entry = |it: &Value| json!([it["kind"], it["topology"], it["message"]]);
        Value::from_iter(all.as_array().unwrap().iter().map(entry))
            == json!([["rejected", null, "new.yaml was rejected"], ["rejected", "t", "t.yaml was rejected"]])
    });
    assert_eq!(served.ask("GET /v1/cluster?topology=other").ok()["attention"][1], Value::Null, "nothing about `t`");
    served.ask("DELETE /v1/topologies/t").ok();
    let removed = &served.ask("GET /v1/status").ok()["topologies"][0];
    assert_eq!((&removed["state"], &removed["tasks"][0]["state"]), (&json!("removed"), &json!("parked")));
    served.ask("POST /v1/topologies/t/purge").ok();
}

#[test]
fn a_topology_is_parked_while_another_instance_has_its_file_and_then_removed() {
    let sandbox = Sandbox::new();
    let [a, b] = Served::pair(&sandbox, COUNTS);
    a.ask("DELETE /v1/topologies/t").ok();
    assert_eq!(summary(&a, "parking", |it| it["state"] == "parked")["attention"]["kind"], "waiting");
    b.ask("DELETE /v1/topologies/t").ok();
    assert_eq!(summary(&a, "the removal", |it| it["state"] == "removed")["attention"], Value::Null);
}

/// Waits until a task of the first topology has failed at a record that `is_wanted`.
#[track_caller]
fn failed_record(served: &Served, is_wanted: impl Fn(&Value) -> bool) -> Value {
    eventually("the failed record", || {
        let tasks = served.ask("GET /v1/status").ok()["topologies"][0]["tasks"].clone();
        tasks.as_array()?.iter().map(|task| task["record"].clone()).find(|it| it.is_object() && is_wanted(it))
    })
}

#[test]
fn a_failed_task_shows_its_record_and_a_run_of_them_is_skipped_until_one_succeeds() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let served = Served::start(&sandbox, "a");
    served.send("PUT /v1/topologies/t", &[], COUNTS).ok();
    served.ask("POST /v1/topologies/t/skip?while_failing=true").fails(409, "nothing was skipped");
    let first = r#"{"key":"a  b","value":{"oops":1},"headers":{"trace":"7"},"time":5000}"#;
    served.send("POST /v1/topologies/t/sources/s?records=true", &[], first).ok();
    let expected = json!({"topic": "in", "partition": 0, "offset": 0, "time": 5000, "key": "a  b",
        "value": "{\"oops\":1}", "headers": [["trace", "7"]], "is_cut": false});
    assert_eq!(failed_record(&served, |_| true), expected);
    assert_eq!(served.ask("GET /v1/status?brief=true").ok()["topologies"][0]["tasks"][0]["record"], Value::Null);

    let (bad, long) = ("{\"k\":0}\n", format!("{{\"k\":0,\"pad\":\"{}\"}}\n", "x".repeat(9000)));
    served.send(APPEND, &[], &[bad.repeat(49), lines([1]), long, bad.to_owned()].concat()).ok();
    let skip = || served.ask("POST /v1/topologies/t/skip?while_failing=true").ok()["skipped"].clone();
    assert_eq!(skip(), 50);
    let next = failed_record(&served, |record| record["offset"] == 51);
    assert_eq!((next["value"].as_str().unwrap().len(), &next["is_cut"]), (4096, &json!(true)));
    assert_eq!(skip(), 2);
    served.settle();

    // A rebuild passes over them too, and the run has ended with its input.
    served.ask("POST /v1/topologies/t/rebuild").ok();
    served.settle();
    assert_eq!(served.ask("GET /v1/topologies/t/state/counts").ok()["rows"], json!([{"key": "1", "value": {"n": 1}}]));
    served.send(APPEND, &[], bad).ok();
    failed_record(&served, |record| record["offset"] == 53);
}

#[test]
fn runs_are_skipped_on_every_instance() {
    let sandbox = Sandbox::new();
    let text =
        COUNTS.replace("{id: counts, fields: {n: count()}}", "{id: c, by: value.k + 1, fields: {n: sum(value.x)}}");
    let [a, b] = Served::pair(&sandbox, &text);
    a.send(APPEND, &[], &(0..40).map(|k| format!("{{\"k\":{k},\"n\":1,\"x\":\"text\"}}\n")).collect::<String>()).ok();
    let mut skipped = 0;
    until("all to be skipped", || {
        let reply = b.ask("POST /v1/topologies/t/skip?while_failing=true").json();
        skipped += reply["skipped"].as_u64().unwrap_or(0);
        let lag = &a.ask("GET /v1/cluster").ok()["topologies"][0]["measures"]["lag"];
        skipped > 0 && *lag == 0
    });
    let on = |served: &Served| served.instance.status().topologies[0].tasks.iter().map(|it| it.skipped).sum::<u64>();
    assert!(on(&a) > 0 && on(&b) > 0 && on(&a) + on(&b) == 40, "{} and {}", on(&a), on(&b));
}

#[test]
fn a_failed_record_in_a_binary_format_is_shown_as_json() {
    let sandbox = Sandbox::new();
    sandbox.write("a/n.avsc", r#"{"type": "record", "name": "N", "fields": [{"name": "n", "type": "long"}]}"#);
    let registry = crate::registry::Registry::start();
    let client = anabranch::SchemaRegistry::new(&anabranch::RegistryConfig::new(&registry.url)).unwrap();
    let served = Served::with(&sandbox, "a", |builder| builder.schema_registry(client));
    let text = "{name: t, sources: {s: {topic: in, key_format: long, format: {avro: {schema: n.avsc}}}},
                 flows: {f: {from: s, steps: [map: 1 / value.n], to: {topic: out, format: json}}}}";
    served.send("PUT /v1/topologies/t", &[], text).ok();
    served.send("POST /v1/topologies/t/sources/s?key=7", &[], "{\"n\":0}").ok();
    let record = failed_record(&served, |_| true);
    assert_eq!((&record["key"], &record["value"]), (&json!("7"), &json!("{\"n\":0}")));
}

#[test]
fn a_record_that_fails_after_a_repartition_is_shown_and_skipped_too() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in").ok();
    let served = Served::start(&sandbox, "a");
    let text = "{name: t, sources: {s: {topic: in}}, flows: {f: {from: s, to: out, steps: [
        key_by: value.to, fold: {id: sum, start: 0, update: state + value.n, as: sum}]}}}";
    served.send("PUT /v1/topologies/t", &[], text).ok();
    let line = |n: &str| format!("{{\"k\":1,\"to\":\"x\",\"n\":{n}}}\n");
    served.send(APPEND, &[], &["[]", "[]", "[]", "5", "[]"].map(line).concat()).ok();
    let record = failed_record(&served, |_| true);
    assert_eq!((&record["topic"], &record["key"]), (&json!("anabranch.t.sum.repartition"), &json!("x")));
    assert!(record["value"].as_str().unwrap().contains("\"n\":[]"), "{record}");
    assert_eq!(served.ask("POST /v1/topologies/t/skip?while_failing=true").ok()["skipped"], 3);
    until("the sum", || served.ask("GET /v1/topologies/t/state/sum").json()["rows"][0]["value"] == 5);
    failed_record(&served, |next| next["offset"].as_i64() > record["offset"].as_i64());
}
