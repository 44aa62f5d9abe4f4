//! Rebuilds, as an operator meets them: the command, the route, status, metrics and `run --until-idle`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{APPEND, Served};
use crate::process::until;
use crate::sandbox::Sandbox;

const RUN: &str = "run topologies --until-idle --listen 127.0.0.1:0 --workers 1";
const RECORDS: &str = "{\"k\":\"a\",\"n\":4}\n{\"k\":\"b\",\"n\":1}\n{\"k\":\"a\",\"n\":2}\n";

fn summing(argument: &str) -> String {
    let step = format!("aggregate: {{id: totals, by: value.k, fields: {{n: \"sum({argument})\"}}}}");
    format!("name: t\nsources: {{s: {{topic: in}}}}\nflows:\n  f: {{from: s, steps: [{step}], to: out}}\n")
}

/// The latest `n` of each key in the output.
fn totals(sandbox: &Sandbox) -> Value {
    let records = sandbox.run("consume out").json_lines();
    json!(BTreeMap::from_iter(records.iter().map(|record| (record["key"].as_str().unwrap(), &record["value"]["n"]))))
}

fn running(sandbox: &Sandbox, text: &str) -> Served {
    sandbox.run("topics create in --partitions 2").ok();
    let served = Served::start(sandbox, "a");
    served.send("PUT /v1/topologies/t", &[], text).ok();
    served.send(APPEND, &[], RECORDS).ok();
    served.settle();
    served
}

#[test]
fn b1_run_until_idle_waits_for_a_rebuild_and_fails_if_that_has_stopped() {
    let sandbox = Sandbox::new();
    sandbox.feed("produce in", RECORDS).ok();
    sandbox.write("topologies/t.yaml", summing("value.n"));
    sandbox.run(RUN).ok();

    sandbox.write("topologies/t.yaml", summing("12 / (value.n - 1)"));
    sandbox.run(RUN).fails(1, "the rebuild of `t` has stopped").fails(1, "division by zero");
    assert_eq!(totals(&sandbox), json!({"a": 6, "b": 1}));

    sandbox.write("topologies/t.yaml", summing("value.n * value.n"));
    sandbox.run(RUN).ok();
    assert_eq!(totals(&sandbox), json!({"a": 20, "b": 1}));
    let topics = sandbox.run("topics").ok();
    let internal = Vec::from_iter(topics.lines().filter(|line| line.starts_with("anabranch.t.")));
    assert!(internal.len() == 2 && internal.iter().all(|line| line.contains("-b3")), "{topics}");
}

#[test]
fn b9_run_until_idle_reports_a_failure_on_a_stored_row_without_waiting_for_the_park_timeout() {
    let (sandbox, run) = (Sandbox::new(), format!("{RUN} --park-timeout 1h"));
    sandbox.feed("produce in", RECORDS).ok();
    sandbox.write("topologies/t.yaml", summing("value.n"));
    sandbox.run(&run).ok();

    let mapped = |field: &str| summing("value.n").replace("], to", &format!(", map: {{n: value.{field} * 2}}], to"));
    sandbox.write("topologies/t.yaml", mapped("typo"));
    sandbox.run(&run).fails(1, "the rebuild of `t` has stopped").fails(1, "in the stored row");
    // This one fails only after the switch.
    let counted = "aggregate: {id: all, by: {}, fields: {n: count()}}, map:";
    sandbox.write("topologies/t.yaml", mapped("typo").replace("map:", counted));
    sandbox.run(&run).fails(1, "`t` is failed").fails(1, "typo");
    sandbox.write("topologies/t.yaml", mapped("n"));
    sandbox.run(&run).ok();
    assert_eq!(totals(&sandbox), json!({"a": 12, "b": 2}));
}

#[test]
fn b9_status_says_why_a_rebuild_has_failed_while_the_topology_runs() {
    let sandbox = Sandbox::new();
    let served = running(&sandbox, &summing("value.n"));
    served.send("PUT /v1/topologies/t", &[], &summing("12 / (value.n - 1)")).ok();
    let status = || served.ask("GET /v1/status").ok()["topologies"][0].clone();
    until("the rebuild to fail", || status()["rebuild"]["error"].is_string() && status()["state"] == "running");
    let shown = served.command(&sandbox, "status t").ok();
    for line in [
        "t: `totals` as build 2: building",
        "rebuild failed t on",
        "t@2/s/",
        "anabranch skip t",
        "anabranch rollback t",
    ] {
        assert!(shown.contains(line), "{shown}");
    }
    let metrics = served.ask("GET /metrics").body;
    assert!(metrics.contains("anabranch_rebuild_failed{topology=\"t\"} 1"), "{metrics}");
    served.ask("POST /v1/topologies/t/rebuild").fails(409, "is being rebuilt already");

    served.command(&sandbox, "skip t").ok();
    served.settle();
    assert_eq!((&status()["rebuild"], &status()["last_rebuild"]["rows_written"]), (&Value::Null, &json!(1)));
    assert_eq!(totals(&sandbox), json!({"a": 16.0, "b": null}));
    assert!(served.command(&sandbox, "status t").ok().contains("build 2 wrote 1 row and deleted 1"));
}

#[test]
fn b1_the_command_rebuilds_with_no_edit() {
    let sandbox = Sandbox::new();
    let served = running(&sandbox, &summing("value.n"));
    served.send("PUT /v1/topologies/t", &[], &format!("on_edit: forward\n{}", summing("value.n * 10"))).ok();
    served.settle();
    assert_eq!(totals(&sandbox), json!({"a": 6, "b": 1}));

    let mut events = served.stream("/v1/events");
    assert_eq!(served.command(&sandbox, "rebuild t").ok(), "t: rebuilding\n");
    events.find(|event| event["kind"] == "rebuild" && event["message"].as_str().unwrap().contains("wrote 2 rows"));
    assert_eq!(totals(&sandbox), json!({"a": 60, "b": 10}));
    served.command(&sandbox, "rebuild t --force").fails(2, "give --yes");
    served.command(&sandbox, "rebuild other").fails(1, "there is no topology `other`");
}
