//! The commands that talk to an instance, and those that help to set one up.

use std::io::{BufRead, BufReader};

use anabranch::TaskState;
use serde_json::json;

use super::{APPEND, COUNTS, Served, lines};
use crate::process::until;
use crate::sandbox::{Ended, Sandbox};

#[test]
fn a_topology_is_added_planned_steered_and_purged() {
    let sandbox = Sandbox::new();
    let [a, b] = Served::pair(&sandbox, COUNTS);
    let run = |line: &str| a.command(&sandbox, line);
    sandbox.write("edit.yaml", COUNTS.replace(">= 0", ">= 1"));
    sandbox.write("lossy.yaml", COUNTS.replace("id: counts", "id: others") + "on_edit: forward\n");
    sandbox.write("broken.yaml", COUNTS.replace("filter", "fitler"));
    assert!(run("plan edit.yaml").ok().contains("no rebalance"));
    sandbox.write("wider.yaml", COUNTS.replace("count()", "count(), most: max(value.n)"));
    let planned = run("plan wider.yaml").ok();
    for line in ["changes what a stateful step stores", "counts  rebuilt", "reads again: in", "the difference to: out"]
    {
        assert!(planned.contains(line), "{planned}");
    }
    assert!(run("plan lossy.yaml").fails(1, "on_state_loss").stdout.contains("counts  lost"));
    sandbox.run("plan lossy.yaml --against edit.yaml").fails(1, "on_state_loss");
    run("add broken.yaml").fails(1, "- fitler: value.n");
    assert_eq!(run("add edit.yaml --all").ok().matches(": updated").count(), 2);

    a.send(APPEND, &[], &lines(["x", "y"])).ok();
    until("the rows", || run("query t counts").json_lines().len() == 2);
    assert_eq!(run("query t counts y").json_lines(), [json!({"key": "y", "value": {"n": 1}})]);
    assert_eq!(run("query t counts y --csv").ok(), "key,n\ny,1\n");
    assert_eq!(run("query t counts --limit 1 --values").ok(), "{\"n\":1}\n");
    for (variable, flag, start) in
        [("ANABRANCH_JSON", "--values", "{\"n\""), ("ANABRANCH_VALUES", "--json", "{\"rows\"")]
    {
        let printed =
            Ended::of(sandbox.command(&["query", "t", "counts", flag, "--url", &a.url]).env(variable, "1")).ok();
        assert!(printed.starts_with(start), "{printed}");
    }
    assert_eq!(run("pause t").ok(), "t: paused\n");
    b.await_all(TaskState::Paused);
    run("resume t").ok();
    run("restart t").ok();
    run("reset t --to latest").fails(2, "--yes");
    run("reset t --to yesterday --yes").fails(1, "earliest, latest");
    run("reset t --to latest --yes").ok();
    assert_eq!(run("query t counts --json").ok(), "{\"rows\":[]}\n");

    run("purge t --yes").fails(1, "remove it");
    assert_eq!(run("remove t --all").ok().matches(": removed").count(), 2);
    run("purge t --yes").ok();
    run("status t").fails(1, "no topology `t`");
}

#[test]
fn status_says_why_and_keeps_a_record_from_the_terminal() {
    let sandbox = Sandbox::new();
    let [a, b] = Served::pair(&sandbox, &COUNTS.replace("value.n >= 0", "int(value.k) >= 0"));
    a.send(APPEND, &[], &lines([r"\u001b[2J\u009b"])).ok();
    let status = || b.command(&sandbox, "status t").ok();
    until("the failure", || status().contains("offset 0: flow `counted`, step `filter #1`"));
    assert!(!status().contains(['\x1b', '\u{9b}']));
    let cluster = a.ask("GET /v1/cluster").body;
    assert!(cluster.contains(r#""failed_at":"counted/filter #1""#), "{cluster}");
    a.command(&sandbox, "skip t").ok();
    until("the skip", || !status().contains("failed"));

    b.command(&sandbox, "remove t").ok();
    let mut watch = sandbox.spawn(&format!("status --watch --url {}", a.url));
    let screens = BufReader::new(watch.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(screens.take(100).filter(|line| line.contains("no file here defines it")).take(2).count(), 2);
}

#[test]
fn status_names_the_partition_that_holds_a_window_open_behind_a_repartition() {
    let sandbox = Sandbox::new();
    sandbox.run("topics create in --partitions 2").ok();
    sandbox.feed("produce in --time 5", lines(["x"])).ok();
    let windowed = COUNTS.replace("id: counts,", "id: counts, by: value.k, window: {tumbling: 1m},");
    sandbox.write("a/t.yaml", windowed.replace("topic: in", "topic: in, idle_after: 1h"));
    let served = Served::start(&sandbox, "a");
    served.await_all(TaskState::Running);
    until("the partition", || served.command(&sandbox, "status t").ok().contains(", through task t/s/"));
}

#[test]
fn tap_prints_what_goes_by() {
    let sandbox = Sandbox::new();
    sandbox.run("init a").ok();
    let served = Served::start(&sandbox, "a");
    let samples = served.command(&sandbox, "tap hello visits --max 2").json_lines();
    assert!(samples.len() == 2 && samples[0]["value"]["page"].is_string(), "{samples:?}");
    assert!(served.command(&sandbox, "tap hello --max 1 --values").json_lines()[0]["visits"].is_u64());
    served.command(&sandbox, "tap nobody").fails(1, "no definition of `nobody`");
}

#[test]
fn init_makes_a_folder_whose_tests_pass_and_keeps_what_was_edited() {
    let sandbox = Sandbox::new();
    sandbox.run("init").ok();
    sandbox.run("test topologies").ok();
    let read = |file: &str| std::fs::read_to_string(sandbox.path().join("topologies").join(file)).unwrap();
    assert_eq!(read(".schema.json"), sandbox.run("schema").ok());
    sandbox.write("topologies/hello.yaml", "mine");
    sandbox.run("init").ok();
    assert_eq!(read("hello.yaml"), "mine");
    assert!(sandbox.run("completions bash").ok().contains("--until-idle"));
}

#[test]
fn graph_draws_in_either_language() {
    let sandbox = Sandbox::new();
    sandbox.write("t.yaml", COUNTS.replace("value.n >= 0", r#"value.k != "<b>""#));
    let mermaid = r#"flowchart LR
  n0(["source s<br>in"])
  subgraph f1 ["counted"]
    n1["filter<br>value.k != #34;#60;b#62;#34;"]
    n2["aggregate counts<br>n"]
  end
  n3(["topic out<br>json"])
  n0 --> n1
  n1 --> n2
  n2 --> n3
"#;
    assert_eq!(sandbox.run("graph t.yaml").ok(), mermaid);
    assert_eq!(Ended::of(sandbox.command(&["graph", "t.yaml"]).env("ANABRANCH_FORMAT", "csv")).ok(), mermaid);
    let dot = sandbox.run("graph t.yaml --format dot").ok();
    assert!(dot.contains(r#"n1 [label="filter\nvalue.k != \"<b>\""]"#) && dot.ends_with("  n2 -> n3\n}\n"), "{dot}");
}
