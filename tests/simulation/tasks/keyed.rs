//! `dedupe` and `fold`, against models that keep everything in plain maps.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::*;
use crate::shuffle::{Inputs, events, run_shuffled, seeds};

/// The group, the time and an amount.
type Event = (String, Millis, i64);
type Results = Vec<(String, Millis, String)>;

fn stepping(step: &str, rest: &str) -> Topology {
    topology("", &format!("  f: {{from: in, steps: [{step}], to: out}}\n{rest}"))
}

/// Arrival order across partitions is free, so each group keeps to one. Times are out of order by up to `disorder`.
fn partitions(random: &mut Rng, count: u32, disorder: Millis) -> Vec<Vec<Event>> {
    let mut partition = |index| {
        let pace = random.i64(2..14);
        let mut event =
            |n| (format!("g{index}-{}", random.u8(..4)), 100 + n * pace - random.i64(0..=disorder), random.i64(0..9));
        (0..90).map(&mut event).collect()
    };
    (0..count).map(&mut partition).collect()
}

fn run(step: &str, partitions: &[Vec<Event>], seed: u64) -> Results {
    let as_record = |(group, time, v): &Event| record("own", *time, &format!(r#"{{"g":"{group}","v":{v}}}"#));
    let inputs =
        Inputs::from([("in", partitions.iter().map(|events| events.iter().map(as_record).collect()).collect())]);
    events(&run_shuffled(&stepping(step, ""), &inputs, seed), "out")
}

fn sorted(mut results: Results) -> Results {
    results.sort();
    results
}

/// With several partitions only ordered input has one answer, since the step's watermark may lag by any amount.
fn random_input(seed: u64) -> Vec<Vec<Event>> {
    let mut random = Rng::with_seed(seed);
    if seed.is_multiple_of(2) {
        partitions(&mut random, 1, 70)
    } else {
        partitions(&mut random, 2 + seed as u32 % 3, 0)
    }
}

#[test]
fn dedupe_agrees_with_its_model_whatever_the_speeds_and_restarts() {
    for seed in seeds(24) {
        let (partitions, within) = (random_input(seed), [0, 9, 40][seed as usize % 3]);
        let mut expected = Vec::new();
        for events in &partitions {
            let (mut watermark, mut passed) = (Millis::MIN, Vec::<(&String, Millis)>::new());
            for (group, time, v) in events {
                watermark = watermark.max(*time);
                passed.retain(|(_, at)| watermark <= at + within);
                if !passed.iter().any(|(other, at)| *other == group && (at - time).abs() <= within) {
                    passed.push((group, *time));
                    expected.push(("own".into(), *time, format!(r#"{{"g":"{group}","v":{v}}}"#)));
                }
            }
        }
        let step = format!("dedupe: {{id: d, by: value.g, within: {within}ms}}");
        assert_eq!(run(&step, &partitions, seed), sorted(expected), "seed {seed}");
    }
}

#[test]
fn fold_agrees_with_its_model_whatever_the_speeds_and_restarts() {
    const STEP: &str = "fold: {id: f, by: {g: value.g}, start: 100, update: 'value.v == 0 ? null : state + value.v',
        as: sum, timeout: 30ms, on_timeout: [key, state]}";
    for seed in seeds(24) {
        let (partitions, mut expected) = (random_input(seed), Vec::new());
        for events in &partitions {
            let (mut watermark, mut states) = (Millis::MIN, BTreeMap::<&String, (Millis, i64)>::new());
            for event in events.iter().map(Some).chain([None]) {
                watermark = watermark.max(event.map_or(Millis::MAX, |event| event.1));
                for (group, (newest, sum)) in states.extract_if(.., |_, (newest, _)| watermark > *newest + 30) {
                    expected.push((group.clone(), newest + 30, format!(r#"["{group}",{sum}]"#)));
                }
                let Some((group, time, v)) = event else { break };
                let (newest, sum) = states.remove(group).unwrap_or((*time, 100));
                states.extend((*v != 0).then_some((group, (newest.max(*time), sum + v))));
                let sum = serde_json::json!((*v != 0).then_some(sum + v));
                expected.push(("own".into(), *time, format!(r#"{{"g":"{group}","v":{v},"sum":{sum}}}"#)));
            }
        }
        assert_eq!(run(STEP, &partitions, seed), sorted(expected), "seed {seed}");
    }
}

#[test]
fn duplicates_meet_across_partitions_even_when_one_is_far_ahead() {
    let mut runner = start(&stepping("dedupe: {id: d, by: {a: value.a, b: value.b}, within: 10ms}", ""), 2);
    send(&mut runner, 0, &[("x", 100, r#"{"a":1,"b":2}"#), ("x", 9000, r#"{"a":1,"b":2}"#)]);
    runner.settle().unwrap();
    send(&mut runner, 1, &[("y", 90, r#"{"a":1,"b":2}"#), ("y", 90, r#"{"a":1,"b":3}"#)]);
    runner.settle().unwrap();
    let passed: Vec<_> =
        events(&runner.output, "out").into_iter().map(|(key, time, _)| format!("{key}@{time}")).collect();
    assert_eq!(passed, ["x@100", "x@9000", "y@90"]);
}

#[test]
fn what_the_watermark_has_passed_is_freed() {
    for step in ["dedupe: {id: s, within: 10ms}", "fold: {id: s, update: 1, as: n, timeout: 10ms}"] {
        let mut runner = start(&stepping(step, ""), 1);
        let keys: Vec<_> = (0..1500).map(|key| key.to_string()).collect();
        send(&mut runner, 0, &keys.iter().map(|key| (key.as_str(), 0, "{}")).collect::<Vec<_>>());
        runner.settle().unwrap();
        assert!(runner.tasks[0].count_stored_keys().unwrap() >= 1500);
        send(&mut runner, 0, &[("", 21, "null")]);
        runner.settle().unwrap();
        assert_eq!(runner.tasks[0].count_stored_keys().unwrap(), 0, "{step}");
    }
}

#[test]
fn a_timeout_added_by_an_edit_covers_old_states_and_fires_in_silence() {
    let counting = |more| {
        let flow =
            format!("  f: {{from: in, steps: [fold: {{id: s, start: 0, update: state + 1, as: n, {more}}}], to: out}}");
        topology("idle_after: 1s, advance_when_idle: true", &flow)
    };
    let mut runner = start(&counting(""), 1);
    send(&mut runner, 0, &[("a", 0, "{}"), ("a", 1, "{}")]);
    runner.settle().unwrap();
    swap(&mut runner, &counting("timeout: 5s, on_timeout: state"));
    wait(&mut runner, 5000);
    assert_eq!(values(&runner, "out").len(), 2);
    wait(&mut runner, 2000);
    assert_eq!(events(&runner.output, "out").last(), Some(&("a".into(), 5001, "2".into())));
}

#[test]
fn an_event_that_fails_leaves_the_state_alone_and_is_dead_lettered_under_its_own_key() {
    let step = "fold: {id: s, by: value.g, start: \"''\", update: state + value.v, as: all}, map: size(value.all)";
    let mut runner = start(&stepping(step, "errors: {dead_letter: bad}"), 1);
    runner.topics.iter_mut().filter(|(topic, _)| topic.as_str().ends_with("changelog")).for_each(|(_, info)| {
        info.max_batch_bytes = 1000;
    });
    restart(&mut runner);
    let large = format!(r#"{{"g":1,"v":"{}"}}"#, "x".repeat(1000));
    let (good, missing) = (r#"{"g":1,"v":"x"}"#, r#"{"g":1}"#);
    send(
        &mut runner,
        0,
        &[("a", 0, good), ("b", 0, missing), ("c", 0, &large), ("d", 0, r#"{"g":null}"#), ("e", 0, good)],
    );
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["1", "2"]);
    assert_eq!(events(&runner.output, "bad").into_iter().map(|letter| letter.0).collect::<Vec<_>>(), ["b", "c", "d"]);
}

/// Passes each timeout, which is a list, through a window with no grace.
const THEN_WINDOW: &str = "filter: type(value) == list,
    aggregate: {id: w, window: {tumbling: 1ms, grace: 0s}, emit: final, fields: {n: count()}}, map: value.n";

#[test]
fn a_timeout_that_an_old_event_sets_behind_the_watermark_is_not_late() {
    let steps = format!("fold: {{id: s, update: 1, as: n, timeout: 10ms, on_timeout: [key]}}, {THEN_WINDOW}");
    let inputs =
        Inputs::from([("in", vec![vec![record("a", 100, "{}"), record("b", 0, "{}"), record("c", 200, "{}")]])]);
    for seed in seeds(6) {
        let expected = [("a", 110), ("b", 100), ("c", 210)].map(|(key, time)| (key.to_owned(), time, "1".to_owned()));
        assert_eq!(events(&run_shuffled(&stepping(&steps, ""), &inputs, seed), "out"), expected, "seed {seed}");
    }
}

#[test]
fn a_timeout_that_an_edit_puts_behind_the_watermark_is_not_late() {
    let folding = |timeout| {
        stepping(
            &format!("fold: {{id: s, update: 1, as: n, timeout: {timeout}, on_timeout: [key]}}, {THEN_WINDOW}"),
            "",
        )
    };
    let mut runner = start(&folding("1h"), 1);
    send(&mut runner, 0, &[("a", 0, "{}"), ("b", 100, "{}")]);
    runner.settle().unwrap();
    swap(&mut runner, &folding("10ms"));
    send(&mut runner, 0, &[("b", 101, "{}")]);
    runner.settle().unwrap();
    assert_eq!(events(&runner.output, "out"), [("a".into(), 100, "1".into())]);
}
