//! Steps that depend on order, and tasks that wait for others, in real processes.

use anabranch::TaskState;
use serde_json::json;

use crate::process::{eventually, until};
use crate::sandbox::Sandbox;

/// Gives the numbers of `in` in the order in which one `fold` takes them, after `steps`.
fn listing(topics: &str, steps: &str) -> String {
    format!(
        "name: t
sources: {{{topics}}}
flows:
  f: {{from: [{}], steps: [{steps} fold: {{id: last, by: {{}}, update: value.n, as: last}}, map: value.last], to: out}}",
        if topics.contains("more") { "in, more" } else { "in" }
    )
}

const IN: &str = "in: {topic: in, time: value.n}";

fn lines(numbers: impl IntoIterator<Item = u64>) -> String {
    numbers.into_iter().map(|n| format!("{}\n", json!({"n": n}))).collect()
}

/// Records with no key go to each of the four partitions in turn.
fn produce(sandbox: &Sandbox, numbers: std::ops::Range<u64>) {
    sandbox.feed("produce in --partitions 4", lines(numbers)).ok();
}

fn numbers(printed: &str) -> Vec<u64> {
    printed.lines().map(|line| line.parse().unwrap()).collect()
}

fn results(sandbox: &Sandbox) -> Vec<u64> {
    numbers(&sandbox.run("consume out --values").stdout)
}

#[test]
fn a_backlog_is_merged_in_event_time_whether_it_was_there_or_comes_later() {
    let sandbox = Sandbox::new();
    sandbox.write("topologies/t.yaml", listing(IN, ""));
    produce(&sandbox, 0..5000);
    sandbox.run("run --until-idle --listen 127.0.0.1:0").ok();
    assert_eq!(results(&sandbox), Vec::from_iter(0..5000));

    // Every partition was read to its end when its task last committed.
    let process = sandbox.start("");
    process.await_tasks("t", 8, TaskState::Running);
    produce(&sandbox, 5000..10_000);
    until("the results", || results(&sandbox).len() == 10_000);
    assert_eq!(results(&sandbox), Vec::from_iter(0..10_000));
}

#[test]
fn a_failed_task_holds_the_step_and_status_names_its_partition() {
    let sandbox = Sandbox::new();
    sandbox.write("topologies/t.yaml", listing(IN, "filter: 1000 / (value.n - 50) < 9999,"));
    produce(&sandbox, 0..100);
    sandbox.run("run --until-idle --listen 127.0.0.1:0").fails(1, "division by zero");

    let process = sandbox.start("");
    let status = eventually("the step to say what it waits for", || {
        let status = sandbox.run(&format!("status t --url {}", process.url())).ok();
        status.contains("topic `in` partition 2 (").then_some(status)
    });
    assert!(status.contains("records wait"), "{status}");
    assert_eq!(results(&sandbox), Vec::from_iter(0..=46));
    until("the lag to count all that has not come out", || process.status().topology("t").unwrap().lag >= 53);
    sandbox.run(&format!("skip t --url {}", process.url())).ok();
    until("the results", || results(&sandbox).len() == 99);
    assert_eq!(results(&sandbox), Vec::from_iter((0..100).filter(|n| *n != 50)));
}

#[test]
fn a_parked_task_holds_the_step_until_its_file_comes() {
    let sandbox = Sandbox::new();
    produce(&sandbox, 0..400);
    let [a, b] = ["a", "b"].map(|folder| {
        std::fs::create_dir(sandbox.path().join(folder)).unwrap();
        sandbox.start(&format!("{folder} --workers 1 --park-timeout 10m"))
    });
    // With a group in every partition, each instance has a task of the step.
    let topology =
        listing(IN, "").replace("by: {}", "by: value.n % 20").replace("to: out", "to: {topic: out, partitions: 1}");
    sandbox.save("a/t.yaml", &topology);
    let reason = eventually("a reason", || a.status().topology("t")?.reason.clone().filter(|it| it.contains("unread")));
    assert!(reason.starts_with("`last` waits for topic `in` partition"), "{reason}");
    assert_eq!(results(&sandbox), [0; 0]);

    sandbox.save("b/t.yaml", &topology);
    b.await_tasks("t", 4, TaskState::Running);
    until("the results", || results(&sandbox).len() == 400);
    let mut results = results(&sandbox);
    results.sort_by_key(|n| n % 20);
    assert!(results.is_sorted_by_key(|n| (n % 20, *n)), "{results:?}");
}

#[test]
fn an_edit_that_drops_the_step_loses_none_of_the_records_that_wait_for_it() {
    let sandbox = Sandbox::new();
    sandbox.write("topologies/t.yaml", listing(IN, "filter: 1000 / (value.n - 50) < 9999,"));
    produce(&sandbox, 0..100);
    let _process = sandbox.start("");
    until("the first results", || results(&sandbox).len() == 47);
    let without = format!(
        "{{name: t, on_state_loss: allow, sources: {{{IN}}}, flows: {{f: {{from: in, steps: [map: value.n], to: out}}}}}}"
    );
    sandbox.save("topologies/t.yaml", without);
    until("all results", || results(&sandbox).len() == 100);
}

#[test]
fn nor_does_one_that_drops_a_step_whose_stage_reads_no_repartition_topic() {
    let sandbox = Sandbox::new();
    let topology = |step| {
        let steps = format!("[join: {{id: j, with: more, within: 0ms, as: r}}, {step}, map: value.n]");
        let sources = format!("{IN}, more: {{topic: more, time: value.n}}");
        format!(
            "{{name: t, on_state_loss: allow, sources: {{{sources}}}, flows: {{f: {{from: in, steps: {steps}, to: out}}}}}}"
        )
    };
    // The step fails at its first record, so all the others wait.
    sandbox.write("topologies/t.yaml", topology("fold: {id: last, update: 1 / value.n, as: last}"));
    for topic in ["in", "more"] {
        sandbox.feed(&format!("produce {topic} --key value.n"), lines(0..50)).ok();
    }
    let process = sandbox.start("");
    until("the pairs to wait", || {
        let tasks = process.status().topology("t").map(|topology| topology.tasks.clone()).unwrap_or_default();
        tasks.iter().any(|task| task.state == TaskState::Failed)
    });
    sandbox.run(&format!("pause t --url {}", process.url())).ok();
    sandbox.run(&format!("skip t --url {}", process.url())).ok();
    sandbox.save("topologies/t.yaml", topology("filter: 'true'"));
    process.await_log("`last` is removed");
    sandbox.run(&format!("resume t --url {}", process.url())).ok();
    until("all results", || results(&sandbox).len() == 49);
}

#[test]
fn try_merges_its_files_as_run_merges_their_topics() {
    let sandbox = Sandbox::new();
    sandbox.write("t.yaml", listing(&format!("{IN}, more: {{topic: more, time: value.n}}"), ""));
    sandbox.write("odd.jsonl", lines([1, 3, 5]));
    sandbox.write("even.jsonl", lines([2, 4]));
    let printed = sandbox.run("try t.yaml --input in=odd.jsonl --input more=even.jsonl --values").ok();
    assert_eq!(numbers(&printed), [1, 2, 3, 4, 5]);
}

#[test]
fn until_idle_ends_when_a_lookup_waits_for_a_table_that_has_failed() {
    for table in ["{topic: rows, key: value.nope}", "{topic: rows, time: value.nope}"] {
        let sandbox = Sandbox::new();
        let steps = "[lookup: {table: rows, key: value.n, as: row}]";
        let sections = format!("sources: {{in: {{topic: in}}}}, tables: {{rows: {table}}}");
        sandbox.write(
            "topologies/t.yaml",
            format!("{{name: t, {sections}, flows: {{f: {{from: in, steps: {steps}, to: out}}}}}}"),
        );
        sandbox.feed("produce rows --key value.n --partitions 2", lines(0..10)).ok();
        produce(&sandbox, 0..10);
        let mut run = sandbox.spawn("run --until-idle --listen 127.0.0.1:0");
        assert_eq!(eventually("it to exit", || run.0.try_wait().unwrap()).code(), Some(1), "{table}");
    }
}
