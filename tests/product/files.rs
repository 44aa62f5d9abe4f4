//! What one process does with the files in its folder, and when its disk fills.

use anabranch::TaskState::{Failed, Running};
use anabranch::TopologyState;
use rustix::process::Signal;

use crate::counting::{Counting, TASKS};
use crate::process::{Process, eventually, until};
use crate::sandbox::Sandbox;

fn running() -> (Counting, Process) {
    let mut counting = Counting::embedded();
    counting.give("a", &counting.text("first"));
    let process = counting.start("a", "");
    counting.assert_exact();
    (counting, process)
}

fn rejection(process: &Process, file: &str, cause: &str) -> String {
    let rejected = || process.status().rejected.into_iter().find(|it| it.file == file && it.error.contains(cause));
    eventually(cause, rejected).error
}

#[test]
fn e1_a_broken_empty_or_second_file_is_rejected_and_the_last_good_one_runs_on_across_a_restart() {
    let (mut counting, process) = running();
    counting.sandbox.save("a/second.yaml", counting.text("second"));
    assert_eq!(rejection(&process, "second.yaml", "already"), "second.yaml: `t` is already defined by t.yaml");
    counting.give("a", "");
    rejection(&process, "t.yaml", "empty");
    counting.give("a", &counting.text("third").replace("- aggregate", "- agregate"));
    let error = rejection(&process, "t.yaml", "agregate");
    assert_eq!(error, "t.yaml:10:9: unknown step `agregate`; did you mean `aggregate`?");
    counting.assert_exact();

    process.stop();
    let process = counting.start("a", "");
    counting.assert_exact();
    assert_eq!((counting.last_mark().as_str(), process.status().rejected.len()), ("first", 2));
}

#[test]
fn e2_comments_tests_and_a_new_file_name_change_nothing() {
    let (counting, process) = running();
    let before = process.status();
    let same = format!("# A comment.\n{}description: More words.\n", counting.text("first").replace(": in", ":   in"));
    // A file that is saved after a change is taken no sooner than it.
    let await_scan = |marker: &str| {
        counting.sandbox.save(&format!("a/{marker}"), "{");
        rejection(&process, marker, "");
    };
    counting.give("a", &same);
    await_scan("first.yaml");
    std::fs::rename(counting.sandbox.path().join("a/t.yaml"), counting.sandbox.path().join("a/renamed.yml")).unwrap();
    await_scan("second.yaml");
    assert_eq!((process.status().topologies, process.status().generation), (before.topologies, before.generation));
    assert!(!["edited", "removed", "renamed.yml"].iter().any(|word| process.log().contains(word)), "{}", process.log());
}

#[test]
fn e3_counting_goes_on_through_an_inserted_filter_and_under_on_edit_forward_a_new_field() {
    let (mut counting, process) = running();
    let generation = process.status().generation;
    let text = counting.text("first").replace("      - aggregate", "      - filter: value.n >= 0\n      - aggregate");
    counting.give("a", &text);
    process.await_log("the past of `count` keeps the old logic");
    process.await_log("edited `t`");
    counting.assert_exact();
    assert_eq!(process.status().generation, generation);

    counting.give("a", &(text.replace("n: count()", "n: count(), since: count()") + "on_edit: forward\n"));
    process.await_log("the field `since` is new");
    until("the new layout", || process.status().generation > generation);
    process.await_tasks("t", TASKS, Running);
    counting.assert_exact();
    assert!(counting.read("counts").last().unwrap()["value"]["since"].as_u64().unwrap() <= 2);
}

#[test]
fn e4_another_variable_compression_or_error_policy_takes_effect_with_the_same_steps() {
    let (mut counting, process) = running();
    process.stop();
    let process = counting.start("a", "--var mark=overridden");
    counting.assert_exact();
    assert_eq!(counting.last_mark(), "overridden");

    counting.sandbox.feed("produce t-in --format text --data-dir data", "not json\n").ok();
    until("the failure", || process.states("t").contains(&Failed));
    let error = process.status().topology("t").unwrap().error.clone().unwrap();
    assert!(error.contains("topic `t-in` partition") && error.contains("JSON"), "{error}");
    counting.give("a", &(counting.text("first") + "errors: {dead_letter: t-dead}\n"));
    process.await_tasks("t", TASKS, Running);
    counting.assert_exact();
    assert_eq!(counting.read("dead")[0]["headers"]["error.topic"], "t-in");

    // Compressed, the same text is no longer in the log's files as it was written.
    let is_stored_plainly = |text: &str| {
        let files =
            ["data/log.sqlite", "data/log.sqlite-wal"].map(|file| std::fs::read(counting.sandbox.path().join(file)));
        files.into_iter().flatten().any(|bytes| bytes.windows(text.len()).any(|window| window == text.as_bytes()))
    };
    let padding =
        "{name: pad, sources: {in: {topic: pad-in}}, flows: {f: {from: in, to: t-pad, steps: [map: value + value]}}";
    for (letter, compression) in [("x", "none"), ("y", "zstd")] {
        let (before, text) = (process.revision("pad"), letter.repeat(100));
        counting.sandbox.save("a/pad.yaml", format!("{padding}, settings: {{compression: {compression}}}}}"));
        until("the edit", || process.revision("pad") != before);
        counting.sandbox.feed("produce pad-in --data-dir data", format!("\"{text}\"\n")).ok();
        until("the output", || counting.read("pad").iter().any(|record| record["value"] == text.repeat(2)));
        assert_eq!(is_stored_plainly(&text.repeat(2)), compression == "none");
    }
}

#[test]
fn e9_an_edit_that_loses_state_is_refused_unless_the_file_allows_it_also_after_a_removal() {
    let (mut counting, process) = running();
    let regrouped = counting.text("first").replace("value.n % 7", "value.n % 2 + 10") + "on_edit: forward\n";
    counting.give("a", &regrouped);
    let error = rejection(&process, "t.yaml", "would lose the state of `count` (what it is keyed by changes");
    assert!(error.contains("`on_state_loss: allow`"), "{error}");
    counting.give("a", &(counting.text("first").replace("count()", "sum(value.n)") + "on_edit: forward\n"));
    rejection(&process, "t.yaml", "`n` changes its function from `count` to `sum`");
    counting.assert_exact();

    std::fs::remove_file(counting.sandbox.path().join("a/t.yaml")).unwrap();
    process.await_log("removed `t`");
    counting.sandbox.save("a/other.yaml", &regrouped);
    rejection(&process, "other.yaml", "would lose the state of `count`");
    counting.sandbox.save("a/other.yaml", regrouped + "on_state_loss: allow\n");
    process.await_log("`t` resumes the removed topology");
    process.await_tasks("t", TASKS, Running);
    counting.feed(1);
    until("a new count", || {
        counting.read("counts").iter().any(|record| record["key"] == "10" && record["value"]["n"] == 1)
    });
}

#[test]
fn a_layout_edited_while_the_instance_was_down_is_taken_up() {
    let (mut counting, process) = running();
    process.stop();
    let more = "  more: {from: in, to: t-more, steps: [aggregate: {id: more, by: {}, fields: {n: count()}}]}\n";
    counting.give("a", &(counting.text("first") + more));
    let process = counting.start("a", "");
    counting.assert_exact();
    assert_eq!(process.status().topology("t").unwrap().state, TopologyState::Running);
    until("the new count", || counting.read("more").last().is_some_and(|record| record["value"]["n"] == 10));
}

#[test]
fn until_idle_ends_with_all_committed_or_says_what_is_left() {
    let counting = Counting::embedded();
    let run = || counting.sandbox.run("run a --until-idle --listen 127.0.0.1:0 --data-dir data");
    counting.give("a", &counting.text("first"));
    run().ok();
    assert_eq!(counting.read("copy").len(), 20);
    assert!(counting.read("counts").iter().any(|record| record["key"] == "6" && record["value"]["n"] == 2));

    counting.sandbox.write("a/u.yaml", "{name: u, sources: {in: {topic: absent}}, flows: {f: {from: in, to: out}}}");
    run().fails(1, "`u` is waiting: topic `absent` does not exist");
    counting.sandbox.write("a/u.yaml", "name: u\nsurces: {}");
    run().fails(1, "rejected u.yaml:2:1: unknown key `surces`");
    std::fs::remove_file(counting.sandbox.path().join("a/u.yaml")).unwrap();
    counting.sandbox.feed("produce t-in --format text --data-dir data", "not json\n").ok();
    run().fails(1, "`t` is failed: t/in/");
}

#[test]
fn a_missing_folder_gets_a_hint_and_is_read_once_it_is_made() {
    let sandbox = Sandbox::new();
    let process = sandbox.start("");
    process.await_log("`anabranch init topologies` makes one");
    sandbox.run("init").ok();
    process.await_log("added `hello`");
}

/// As `timeout` sends them, to the process and then to its group. Two of one kind could be merged on the way.
#[test]
fn two_signals_at_once_are_one_request_to_stop() {
    let (_counting, process) = running();
    process.signal(Signal::INT);
    process.stop();
}

/// A limit on the size of files refuses writes as a full disk does, and needs no privilege.
#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_named_and_work_goes_on_when_there_is_room() {
    use rustix::process::{Resource, Rlimit, prlimit};

    let mut counting = Counting::embedded();
    counting.give("a", &counting.text("first"));
    let mut shell = std::process::Command::new("sh");
    shell.args([
        "-c",
        "trap '' XFSZ; exec \"$0\" run a --listen 127.0.0.1:0 --data-dir data",
        env!("CARGO_BIN_EXE_anabranch"),
    ]);
    let process = Process::start(shell.current_dir(counting.sandbox.path()));
    counting.assert_exact();
    let limit = |current| prlimit(Some(process.pid()), Resource::Fsize, Rlimit { current, maximum: None }).unwrap();

    limit(Some(1));
    counting.feed(100);
    let trouble =
        eventually("the trouble", || process.status().troubles.into_iter().find(|it| it.starts_with("cannot commit")));
    assert!(trouble.contains("data/log.sqlite") && trouble.contains("the disk is full"), "{trouble}");
    limit(None);
    counting.assert_exact();
    until("the trouble to be over", || process.status().troubles.is_empty());
}
