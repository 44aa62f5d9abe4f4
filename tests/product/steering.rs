//! Retention, `reset`, lag and records that a topic refuses, as an operator meets them.

use anabranch::TaskState::{self, Failed, Parked, Paused, Running};
use serde_json::{Value, json};

use crate::process::{Process, until};
use crate::sandbox::Sandbox;

const TOTALS: &str = "
name: t
sources: {orders: {topic: orders}}
flows:
  totals: {from: orders, steps: [aggregate: {id: n, by: value.shop, fields: {total: sum(value.total)}}], to: totals}
";
const COPY: &str = "{name: t, sources: {events: {topic: events}}, flows: {copy: {from: events, to: out}}}";
const RUN: &str = "run topologies --until-idle --listen 127.0.0.1:0";

fn change_log(sandbox: &Sandbox, statements: &str) {
    let log = rusqlite::Connection::open(sandbox.path().join(".anabranch/log.sqlite")).unwrap();
    log.execute_batch(statements).unwrap();
}

/// Leaves the log as retention does.
fn expire(sandbox: &Sandbox, topic: &str, before: u64) {
    change_log(sandbox, &format!("UPDATE partitions SET start_offset = {before} WHERE topic = '{topic}'"));
}

fn values(sandbox: &Sandbox, topic: &str) -> Vec<Value> {
    sandbox.run(&format!("consume {topic} --values")).json_lines()
}

fn retention_ms(sandbox: &Sandbox, topic: &str) -> Option<u64> {
    let listed = sandbox.run("topics --json").json_lines().remove(0);
    listed.as_array().unwrap().iter().find(|listed| listed["name"] == topic)?["retention_ms"].as_u64()
}

#[test]
fn only_topics_with_a_retention_lose_their_old_events() {
    let sandbox = Sandbox::new();
    sandbox.write("topologies/t.yaml", COPY.replace("to: out", "to: [kept, {topic: by-file, retention: 1d}]"));
    sandbox.run("topics create by-flag --retention 7d").ok();
    sandbox.run("topics create relieved --retention 1h").ok();
    for topic in ["events", "by-flag", "relieved", "altered"] {
        sandbox.feed(&format!("produce {topic}"), "1\n").ok();
    }
    sandbox.run(RUN).ok();
    sandbox.run("topics alter relieved --retention forever").ok();
    sandbox.run("topics alter altered --retention 36h").ok();
    assert!(sandbox.run("topics").ok().lines().any(|line| line.starts_with("altered") && line.ends_with("1d12h")));

    // Clean-up takes the partitions in the order in which they are due, so those that keep their events go first.
    change_log(
        &sandbox,
        "UPDATE batches SET written_at = written_at - 8 * 86400000;
         UPDATE partitions SET due_at = topic IN ('by-file', 'by-flag', 'altered')",
    );
    let _process = sandbox.start("topologies");
    until("the expiry", || ["by-file", "by-flag", "altered"].iter().all(|topic| values(&sandbox, topic).is_empty()));
    for topic in ["events", "kept", "relieved"] {
        assert_eq!(values(&sandbox, topic), [1], "{topic}");
    }
}

#[test]
fn a_retention_that_cannot_be_given_is_refused_with_the_reason() {
    let sandbox = Sandbox::new();
    sandbox.run("topics alter events --retention 1d").fails(1, "does not exist");
    sandbox.run("topics create events --retention 7").fails(2, "or `forever`");
    sandbox.run("topics create events --retention 0s").fails(1, "longer than zero");
    for _ in 0..2 {
        sandbox.run("topics create events --retention 1d").ok();
    }
    sandbox.run("topics create events --retention 2d").fails(1, "exists with a retention of 1d");
    sandbox.write("topologies/t.yaml", COPY);
    sandbox.run(RUN).ok();
    sandbox.run("topics alter anabranch.progress --retention 1d").fails(1, "is internal");
    for (sink, mistake) in [
        ("{topic: out, retention: soon}", "or `forever`"),
        ("{topic_from: key, allow: x, retention: 1d}", "does not go with `topic_from`"),
    ] {
        sandbox.write("bad.yaml", COPY.replace("to: out", &format!("to: {sink}")));
        let ended = sandbox.run("validate bad.yaml");
        assert!(ended.status == Some(1) && format!("{ended:?}").contains(mistake), "{ended:?}");
    }
}

#[test]
fn an_edit_lengthens_the_retention_of_an_output_and_never_shortens_it() {
    let sandbox = Sandbox::new();
    let save =
        |age| sandbox.save("topologies/t.yaml", COPY.replace("out", &format!("{{topic: out, retention: {age}}}")));
    sandbox.run("topics create events").ok();
    save("1m");
    let process = sandbox.start("topologies");
    until("the output", || retention_ms(&sandbox, "out") == Some(60_000));
    save("1h");
    until("the longer retention", || retention_ms(&sandbox, "out") == Some(3_600_000));
    save("1s");
    process.await_log("anabranch topics alter out --retention 1s");
    assert_eq!(retention_ms(&sandbox, "out"), Some(3_600_000));
}

/// Five orders in three writes, for a total of 770.
fn with_orders(topology: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("topologies/t.yaml", topology);
    for totals in [&[100, 250][..], &[400], &[7, 13]] {
        let lines = totals.iter().map(|total| format!("{}\n", json!({"shop": "a", "total": total, "at": total})));
        sandbox.feed("produce orders --key value.shop --time value.at", lines.collect::<String>()).ok();
    }
    sandbox
}

#[track_caller]
fn await_total(sandbox: &Sandbox, process: &Process, total: u64) {
    until("the total", || {
        let row = sandbox.run(&format!("query t n a --values --url {}", process.url())).stdout;
        serde_json::from_str::<Value>(&row).is_ok_and(|row| row["total"] == total)
    });
}

#[test]
fn a_reset_that_would_lose_what_expired_input_gave_must_be_forced() {
    let sandbox = with_orders(TOTALS);
    let process = sandbox.start("topologies");
    let reset = |flags: &str| sandbox.run(&format!("reset t --yes --url {}{flags}", process.url()));
    await_total(&sandbox, &process, 770);
    expire(&sandbox, "orders", 2);
    for flags in ["", " --to earliest", " --to 300"] {
        reset(flags).fails(1, "topic `orders` partition 0 has lost offsets 0 to 1").fails(1, "--force");
    }
    await_total(&sandbox, &process, 770);

    reset(" --force").ok();
    await_total(&sandbox, &process, 420);
    // What had expired before this state began is no loss to it.
    reset("").ok();
    await_total(&sandbox, &process, 420);
    reset(" --to earliest").ok();
    await_total(&sandbox, &process, 420);
    reset("").ok();
    await_total(&sandbox, &process, 420);
    expire(&sandbox, "orders", 3);
    reset("").fails(1, "has lost offsets 2 to 2");
    process.ask("POST /v1/topologies/t/reset?force=true");
    await_total(&sandbox, &process, 20);
}

#[test]
fn a_reset_needs_no_force_if_it_would_not_read_what_expired() {
    let stateless = COPY.replace("events", "orders");
    let table = "{name: t, tables: {orders: {topic: orders}},
        flows: {f: {from: orders, steps: [aggregate: {id: n, by: value.shop, fields: {n: count()}}], to: out}}}";
    for (topology, flags, status) in
        [(TOTALS, " --to latest", 0), (TOTALS, " --to 10", 0), (&stateless, "", 0), (table, " --to latest", 1)]
    {
        let sandbox = with_orders(topology);
        sandbox.run(RUN).ok();
        // The first record that is left has the time 7.
        expire(&sandbox, "orders", 3);
        let process = sandbox.start("topologies");
        let ended = sandbox.run(&format!("reset t --yes --url {}{flags}", process.url()));
        assert_eq!(ended.status, Some(status), "{topology}{flags}: {ended:?}");
    }
}

#[test]
fn a_reset_after_the_input_was_made_anew_must_be_forced() {
    let sandbox = with_orders(TOTALS);
    sandbox.run(RUN).ok();
    change_log(&sandbox, "UPDATE partitions SET topic_id = randomblob(16) WHERE topic = 'orders'");
    let process = sandbox.start("topologies");
    until("the lag of the new topic", || process.status().topology("t").unwrap().lag == 5);
    sandbox.run(&format!("reset t --yes --url {}", process.url())).fails(1, "topic `orders` was deleted");
}

#[test]
fn a_reset_of_what_was_counted_from_a_compacted_topic_must_be_forced_unless_that_is_a_table() {
    for (kind, status, message) in [("sources", 1, "topic `orders` is compacted"), ("tables", 0, "")] {
        let sandbox = Sandbox::new();
        sandbox.write("topologies/t.yaml", TOTALS.replace("sources", kind));
        sandbox.run("topics create orders --compact").ok();
        sandbox.feed("produce orders --key value.shop", "{\"shop\":\"a\",\"total\":5}\n").ok();
        let process = sandbox.start("topologies");
        await_total(&sandbox, &process, 5);
        expire(&sandbox, "orders", 1);
        sandbox.run(&format!("reset t --yes --url {}", process.url())).fails(status, message);
    }
}

/// Waits until status and the metrics both give this lag for the one task of `t`.
#[track_caller]
fn await_lag(process: &Process, state: TaskState, lag: u64) {
    until(&format!("a {state} task with a lag of {lag}"), || {
        let status = process.status();
        let Some(topology) = status.topology("t") else { return false };
        let is_right =
            |task: &anabranch::TaskStatus| (task.state, task.lag) == (state, lag) && task.lags["events"] == lag;
        let metric = format!("anabranch_lag_records{{topology=\"t\",task=\"t/events/0\"}} {lag}\n");
        topology.lag == lag
            && topology.tasks.iter().any(is_right)
            && process.ask("GET /metrics?detail=true").contains(&metric)
    });
}

#[test]
fn lag_follows_the_input_of_a_task_that_is_paused_failed_or_parked() {
    let sandbox = Sandbox::new();
    let produce = |lines: &str| sandbox.feed("produce events", lines).ok();
    sandbox.write("topologies/t.yaml", COPY.replace("to: out", "steps: [map: value + 1], to: out"));
    produce("1\n2\n");
    let process = sandbox.start("topologies --park-timeout 1h");
    until("the output", || sandbox.run("consume out --values").stdout == "2\n3\n");
    await_lag(&process, Running, 0);

    process.ask("POST /v1/topologies/t/pause");
    produce("3\n");
    produce("true\n5\n");
    await_lag(&process, Paused, 3);
    process.ask("POST /v1/topologies/t/resume");
    await_lag(&process, Failed, 2);
    produce("6\n");
    produce("7\n");
    await_lag(&process, Failed, 4);

    // Another instance has the file, so the topology stays, and its task with the instance that lacks it.
    sandbox.write("other/t.yaml", std::fs::read(sandbox.path().join("topologies/t.yaml")).unwrap());
    let other = sandbox.start("other --park-timeout 1h");
    until("the other instance to know it", || other.status().topology("t").is_some_and(|t| t.reason.is_none()));
    std::fs::remove_file(sandbox.path().join("topologies/t.yaml")).unwrap();
    produce("8\n");
    await_lag(&process, Parked, 5);
}

#[test]
fn lag_counts_what_a_slow_task_has_not_fetched_yet() {
    let sandbox = Sandbox::new();
    sandbox.write("topologies/t.yaml", COPY.replace("name: t,", "name: t, settings: {max_records_per_second: 1},"));
    let backlog = format!("\"{}\"\n", "x".repeat(4000)).repeat(2000);
    sandbox.feed("produce events", &backlog).ok();
    let process = sandbox.start("topologies --memory 32MiB");
    until("the first output", || !sandbox.run("consume out --max 1").stdout.is_empty());
    sandbox.feed("produce events", "1\n".repeat(5000)).ok();
    until("the whole lag", || process.status().topology("t").unwrap().lag > 6000);
}

#[test]
fn a_topology_that_waits_for_one_topic_has_the_lag_of_its_others() {
    let sandbox = Sandbox::new();
    sandbox.write("topologies/t.yaml", COPY.replace("{topic: events}", "{topic: [events, absent]}"));
    sandbox.feed("produce events --partitions 2", "1\n2\n3\n").ok();
    let process = sandbox.start("topologies");
    until("the lag", || process.ask("GET /metrics").contains("anabranch_lag_records{topology=\"t\"} 3\n"));
}

/// A record with no key, and then one with a key, on their way to a compacted topic.
fn with_keyless_record(errors: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("topologies/t.yaml", COPY.replace("name: t,", &format!("name: t, errors: {errors},")));
    sandbox.run("topics create out --compact").ok();
    sandbox.feed("produce events", "1\n").ok();
    sandbox.feed("produce events --key value", "2\n").ok();
    sandbox
}

#[test]
fn a_record_with_no_key_for_a_compacted_topic_meets_the_error_policy() {
    let sandbox = with_keyless_record("{dead_letter: rejects}");
    sandbox.run("topics create rejects --compact").ok();
    sandbox.feed("produce out", "1\n").fails(1, ":1: topic `out` refuses the record: it has no key");
    sandbox.run(RUN).ok();
    let letter = sandbox.run("consume rejects").json_lines().remove(0);
    assert_eq!((&letter["key"], &letter["value"]), (&json!("events/0/0"), &json!(1)));
    assert!(letter["headers"]["error.message"].as_str().unwrap().contains("it has no key"), "{letter}");
    assert_eq!(values(&sandbox, "out"), [2]);

    let sandbox = with_keyless_record("fail");
    let process = sandbox.start("topologies");
    process.await_log("offset 0: flow `copy`, step `to`: topic `out` refuses the record");
    process.await_tasks("t", 1, Failed);
    process.ask("POST /v1/topologies/t/skip");
    until("the next record", || values(&sandbox, "out") == [2]);
}

#[test]
fn each_dead_letter_without_its_content_says_so_and_is_warned_about() {
    let sandbox = Sandbox::new();
    let topology = COPY.replace("name: t,", "name: t, errors: {dead_letter: rejects},");
    sandbox.write("topologies/t.yaml", topology.replace("to: out", "steps: [map: value + 1], to: out"));
    // The first takes the one warning about dead letters. The second, with its key, just fits a topic.
    sandbox.feed("produce events", "true\n").ok();
    sandbox.feed("produce events --key value", format!("\"{}\"\n", "x".repeat((17 << 19) - 80))).ok();
    sandbox.run(RUN).fails(
        0,
        "in the dead letter for topic `events` partition 0 offset 1, the key, value and headers are left out",
    );
    let letters = sandbox.run("consume rejects").json_lines();
    assert_eq!((&letters[0]["value"], &letters[0]["headers"]["error.omitted"]), (&json!(true), &Value::Null));
    assert!(letters[1]["headers"]["error.omitted"].as_str().unwrap().contains("too large for topic `rejects`"));
}
