//! Watermarks, lateness and idle partitions.

use super::*;
use anabranch_types::partition_for;

/// Sums each value by second, after a repartition.
const SECONDS: &str = " f:
  from: in
  steps: [aggregate: {id: n, by: {}, window: {tumbling: 1s, grace: 0s}, emit: final, fields: {n: sum(value)}}, map: value.n]
  to: out";

fn late(runner: &InMemoryTopology) -> u64 {
    runner.tasks.iter().flat_map(|task| task.report().counters.late.into_values()).sum()
}

#[test]
fn a_fast_partition_makes_no_other_late() {
    let mut runner = start(&topology("", SECONDS), 2);
    send(&mut runner, 0, &[("a", 0, "1"), ("a", 9000, "100")]);
    wait(&mut runner, 2000);
    let holders: Vec<_> =
        runner.tasks.iter().flat_map(|task| task.report().watermarks).map(|watermark| watermark.held_by).collect();
    assert_eq!(holders, [Some("task t/in/1".to_owned()), Some("task t/in/1".to_owned())]);

    send(&mut runner, 1, &[("a", 500, "2"), ("a", 1000, "10"), ("a", 999, "4")]);
    wait(&mut runner, 2000);
    assert_eq!((values(&runner, "out"), late(&runner)), (vec!["3".to_owned()], 1));
}

#[test]
fn a_silent_partition_stops_holding_the_others_back() {
    let mut runner = start(&topology("idle_after: 10s", SECONDS), 2);
    send(&mut runner, 0, &[("a", 0, "1"), ("a", 1000, "2")]);
    wait(&mut runner, 9500);
    assert!(runner.output.is_empty());
    wait(&mut runner, 2000);
    assert_eq!(values(&runner, "out"), ["1"]);
    wait(&mut runner, 20_000);
    assert!(runner.tasks.iter().all(|task| task.wake_at().is_none()), "an idle task costs nothing");

    // What idleness closed stays closed, across a restart too.
    restart(&mut runner);
    send(&mut runner, 1, &[("a", 5, "4")]);
    wait(&mut runner, 2000);
    assert_eq!((values(&runner, "out"), late(&runner)), (vec!["1".to_owned()], 1));
}

#[test]
fn a_burst_after_silence_is_not_late_for_arriving_one_partition_first() {
    let mut runner = start(&topology("idle_after: 5s", SECONDS), 3);
    wait(&mut runner, 10_000);
    send(&mut runner, 0, &[("a", 0, "1"), ("a", 9000, "0")]);
    wait(&mut runner, 1000);
    send(&mut runner, 1, &[("a", 0, "2"), ("a", 9000, "0")]);
    wait(&mut runner, 3000);
    assert_eq!((values(&runner, "out"), late(&runner)), (vec!["3".to_owned()], 0));
}

#[test]
fn a_partition_with_unfetched_records_is_never_idle() {
    let mut runner = start(&topology("idle_after: 1s", SECONDS), 1);
    send(&mut runner, 0, &[("a", 0, "1"), ("a", 0, "1")]);
    runner.fetch(0, 0, 1);
    while runner.tasks[0].is_ready(NOW) {
        runner.tasks[0].work(NOW);
    }
    assert_eq!((runner.tasks[0].wake_at(), runner.tasks[0].is_settled()), (None, false));
}

#[test]
fn advance_when_idle_follows_the_wall_clock() {
    let mut runner = start(&topology("idle_after: 2s, advance_when_idle: true", &SECONDS.replace("1s", "10s")), 2);
    send(&mut runner, 0, &[("a", 0, "1")]);
    wait(&mut runner, 8000);
    // Six seconds of the window have passed, and a restart does not take them back.
    restart(&mut runner);
    wait(&mut runner, 5000);
    assert!(runner.output.is_empty());
    wait(&mut runner, 2500);
    assert_eq!(values(&runner, "out"), ["1"]);
}

#[test]
fn an_idle_step_holds_back_the_steps_that_its_open_windows_feed() {
    let flow = SECONDS.replace("[aggregate", "[aggregate: {id: k, window: {tumbling: 1s, grace: 0s}, emit: final, fields: {n: sum(value)}}, map: value.n, aggregate");
    let mut runner = start(&topology("idle_after: 1s", &flow), 2);
    let key_in =
        |partition| ["a", "b", "c", "d"].into_iter().find(|key| partition_for(key.as_bytes(), 2) == partition).unwrap();
    send(&mut runner, 0, &[(key_in(0), 0, "1")]);
    send(&mut runner, 1, &[(key_in(1), 0, "2"), (key_in(1), 5000, "0")]);
    wait(&mut runner, 5000);
    let mut watermarks = runner
        .tasks
        .iter()
        .flat_map(|task| task.report().watermarks)
        .filter(|watermark| watermark.step.as_str() == "n");
    assert!(
        watermarks.all(|watermark| (watermark.time, watermark.held_by.as_deref()) == (Some(999), Some("task t/in/0")))
    );
    send(&mut runner, 0, &[(key_in(0), 5000, "0")]);
    wait(&mut runner, 3000);
    assert_eq!((values(&runner, "out"), late(&runner)), (vec!["3".to_owned()], 0));
}

#[test]
fn an_idle_step_holds_later_steps_back_only_to_its_earliest_result() {
    let window = |shape| format!("aggregate: {{id: k, window: {shape}, emit: final}}");
    let steps = [
        window("{tumbling: 10ms}"),
        window("{hopping: 20ms, every: 10ms}"),
        window("{session: 10ms}"),
        window("{sliding: 10ms}"),
        "fold: {id: k, update: 1, as: n, timeout: 10ms, on_timeout: state}".to_owned(),
        "join: {id: k, with: paired, within: 10ms, kind: left, as: r}".to_owned(),
    ];
    let key_in = |partition| ["a", "b", "c", "d"].into_iter().find(|key| partition_for(key.as_bytes(), 2) == partition);
    let (quiet, busy) = (key_in(0).unwrap(), key_in(1).unwrap());
    for step in steps {
        let flow = SECONDS.replace("[aggregate", &format!("[{step}, map: 1, aggregate"));
        let mut runner = start(
            &topology("idle_after: 1s", &format!("{flow}\n paired: {{from: in, steps: [filter: has(value.p)]}}")),
            2,
        );
        if step.starts_with("join") {
            // It stays held, and is no result to wait for.
            send(&mut runner, 0, &[(quiet, 0, r#"{"p":1}"#)]);
        }
        send(&mut runner, 0, &[(quiet, NOW + 86_400_000, "{}")]);
        send(&mut runner, 1, &[(busy, 100, "{}"), (busy, 5000, "{}")]);
        wait(&mut runner, 6000);
        assert_eq!((values(&runner, "out").len(), late(&runner)), (1, 0), "{step}");
    }
}

#[test]
fn a_record_from_the_future_does_not_move_the_watermark() {
    let mut runner = start(&topology("", SECONDS), 1);
    send(&mut runner, 0, &[("a", 0, "1"), ("a", NOW + 86_400_000, "100"), ("a", 1, "2"), ("a", 1000, "0")]);
    wait(&mut runner, 2000);
    assert_eq!(
        (values(&runner, "out"), late(&runner), runner.tasks[0].report().counters.ahead),
        (vec!["3".to_owned()], 0, 1)
    );
}

#[test]
fn e3_a_longer_grace_reopens_no_window() {
    let mut runner = start(&topology("", SECONDS), 1);
    send(&mut runner, 0, &[("a", 0, "1"), ("a", 1000, "2")]);
    wait(&mut runner, 2000);
    swap(&mut runner, &topology("", &SECONDS.replace("0s", "5s")));
    send(&mut runner, 0, &[("a", 0, "4"), ("a", 9000, "0")]);
    wait(&mut runner, 2000);
    assert_eq!((values(&runner, "out"), late(&runner)), (vec!["1".to_owned(), "2".to_owned()], 1));
}

#[test]
fn a_large_window_closes_a_slice_at_a_time() {
    let mut runner = start(&topology("", &SECONDS.replace("by: {}, ", "")), 1);
    let keys: Vec<_> = (0..3000).map(|key| key.to_string()).collect();
    send(&mut runner, 0, &keys.iter().map(|key| (key.as_str(), 0, "1")).collect::<Vec<_>>());
    runner.settle().unwrap();
    send(&mut runner, 0, &[("a", 1000, "1")]);
    runner.fetch(0, 0, 1);
    runner.tasks[0].work(NOW);
    let sealed = runner.tasks[0].seal(NOW).unwrap();
    runner.commit(0, sealed).unwrap();
    assert!((1..3000).contains(&runner.output.len()));
    restart(&mut runner);
    runner.settle().unwrap();
    assert_eq!(runner.output.len(), 3000);
}
