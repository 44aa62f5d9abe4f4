//! `call`, and functions written in Rust.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::json;

use super::*;
use crate::shuffle::{Inputs, events, run_shuffled, seeds};
use anabranch::extension::{Context, Error, Event, Extensions, Processor};
use anabranch::testing::{Driver, run_tests};
use anabranch_types::partition_for;

/// Sums each key's numbers in tumbling windows, the way that a user would.
#[derive(serde::Deserialize)]
struct Sums {
    size: Millis,
}

impl Processor for Sums {
    fn process(&self, event: &Event<'_>, cx: &mut Context<'_>) -> Result<(), Error> {
        let last = cx.time() - cx.time().rem_euclid(self.size) + self.size - 1;
        let sum = cx.get::<i64>(&last.to_string())?.unwrap_or(0) + event.value::<i64>()?;
        cx.put(&last.to_string(), &sum)?;
        cx.set_timer(last)
    }

    fn on_timer(&self, cx: &mut Context<'_>) -> Result<(), Error> {
        let name = cx.time().to_string();
        let sum = cx.get::<i64>(&name)?;
        cx.delete(&name)?;
        cx.emit(&sum)
    }
}

/// Counts and emits, and then does what the event says. Each timer sets another.
struct Obey;

impl Processor for Obey {
    fn process(&self, event: &Event<'_>, cx: &mut Context<'_>) -> Result<(), Error> {
        let count = cx.get::<u32>("count")?.unwrap_or(0) + 1;
        cx.put("count", &count)?;
        let stored = cx.get::<u32>("count")?;
        cx.emit(&stored)?;
        match event.value::<String>()?.as_str() {
            "tick" => cx.set_timer(cx.time() + 10),
            "cancel" => cx.cancel_timer(10),
            "flood" => (0..=1000).try_for_each(|time| cx.set_timer(time)),
            "refuse" => cx.set_timer(0).and(Err("told to".into())),
            "panic" => panic!("told to"),
            _ => Ok(()),
        }
    }

    fn on_timer(&self, cx: &mut Context<'_>) -> Result<(), Error> {
        assert_ne!(cx.key(), Some("doomed"));
        cx.set_timer(cx.time() + 10)?;
        cx.emit(&format!("at {}", cx.time()))
    }
}

fn compile(steps: &str, rest: &str) -> Result<Topology, String> {
    compile_with("", steps, rest)
}

fn compile_with(source: &str, steps: &str, rest: &str) -> Result<Topology, String> {
    let extensions = Extensions::new()
        .processor("sums", |sums: Sums| if sums.size > 0 { Ok(sums) } else { Err("`size` must be positive".into()) })
        .processor("obey", |()| Ok(Obey))
        .processor("broken", |()| -> Result<Obey, Error> { panic!("told to") })
        .function("ratio", |a: i64, b: i64| Ok(json!({"ratio": a / b})));
    let file = format!(
        "name: t\nsources: {{in: {{topic: in, {source}}}}}\nflows: {{f: {{from: in, steps: [{steps}], to: out}}}}\n{rest}"
    );
    Topology::from_yaml_with(&file, &extensions).map_err(|mistake| mistake.to_string())
}

const OBEY: &str = "call: {processor: obey, id: s}";

#[test]
fn a_store_and_timers_agree_with_their_model_whatever_the_speeds_and_restarts() {
    // The times are long past, so only this `idle_after` makes the partitions count as live.
    let steps = "key_by: value % 5, call: {processor: sums, id: s, with: {size: 20}}";
    let topology = compile_with("idle_after: 36500d", steps, "").unwrap();
    for seed in seeds(16) {
        let (mut random, mut sums) = (Rng::with_seed(seed), BTreeMap::<_, i64>::new());
        let mut partition = |_| {
            let pace = random.i64(1..9);
            let mut event = |n: i64| {
                let (time, number) = (n * pace + 50, random.i64(0..100));
                *sums.entry(((number % 5).to_string(), time - time.rem_euclid(20) + 19)).or_default() += number;
                record("own", time, &number.to_string())
            };
            (0..80).map(&mut event).collect()
        };
        let inputs = Inputs::from([("in", (0..=seed % 3).map(&mut partition).collect())]);
        let expected: Vec<_> = sums.into_iter().map(|((key, time), sum)| (key, time, sum.to_string())).collect();
        assert_eq!(events(&run_shuffled(&topology, &inputs, seed), "out"), expected, "seed {seed}");
    }
}

#[test]
fn timers_go_before_later_events_and_one_that_repeats_lets_the_input_end() {
    let mut driver = Driver::new(&compile(OBEY, "").unwrap()).unwrap();
    let input = [("b", 0, "tick"), ("b", 0, "cancel"), ("a", 0, "tick"), ("a", 10, "go"), ("a", 25, "go")];
    driver.push_all("in", &input.map(|(key, time, word)| record(key, time, &json!(word).to_string()))).unwrap();
    driver.finish().unwrap();
    let output = driver.take_output().into_iter().map(|record| String::from_utf8(record.value.unwrap()).unwrap());
    assert_eq!(output.collect::<Vec<_>>().join(" "), r#"1 2 1 2 "at 10" "at 20" 3 "at 30""#);
}

#[test]
fn a_timer_that_is_set_behind_the_watermark_is_not_late() {
    let window = "aggregate: {id: w, window: {tumbling: 1ms, grace: 0s}, emit: final, fields: {n: sum(value)}}";
    let topology =
        compile(&format!("call: {{processor: sums, id: s, with: {{size: 20}}}}, {window}, map: value.n"), "");
    let inputs = Inputs::from([("in", vec![vec![record("a", 100, "1"), record("b", 0, "2"), record("c", 200, "3")]])]);
    let expected =
        [("a", 119, "1"), ("b", 100, "2"), ("c", 219, "3")].map(|(key, time, n)| (key.into(), time, n.into()));
    for seed in seeds(6) {
        assert_eq!(events(&run_shuffled(topology.as_ref().unwrap(), &inputs, seed), "out"), expected, "seed {seed}");
    }
}

#[test]
fn a_timer_that_panics_cannot_be_skipped() {
    let mut runner = start(&compile(OBEY, "").unwrap(), 1);
    send(&mut runner, 0, &[("doomed", 0, r#""tick""#), ("a", 99, r#""go""#)]);
    assert!(runner.settle().unwrap_err().cause.contains("panicked") && !runner.tasks[0].can_skip());
}

#[test]
fn a_processor_that_fails_has_changed_nothing() {
    let mut runner = start(&compile(OBEY, "errors: skip").unwrap(), 1);
    send(&mut runner, 0, &[("a", 0, r#""go""#), ("a", 0, r#""refuse""#), ("a", 0, r#""flood""#), ("a", 99, r#""go""#)]);
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["1", "2"]);
}

#[test]
fn a_panic_stops_only_its_task_at_its_record_whatever_the_policy() {
    let mut runner = start(&compile(OBEY, "errors: skip").unwrap(), 2);
    let key =
        |partition| (0..).map(|n| format!("k{n}")).find(|key| partition_for(key.as_bytes(), 2) == partition).unwrap();
    send(&mut runner, 0, &[(&key(0), 0, r#""go""#), (&key(0), 0, r#""panic""#), (&key(0), 0, r#""go""#)]);
    send(&mut runner, 1, &[(key(1).as_str(), 0, r#""go""#); 3]);
    let failure = runner.settle().unwrap_err().to_string();
    assert!(failure.ends_with("offset 1: flow `f`, step `s`: the processor `obey` panicked: told to"), "{failure}");
    assert_eq!(values(&runner, "out"), ["1", "1", "2", "3"]);

    runner.tasks[0].skip();
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out")[4..], ["2"]);
}

#[test]
fn mistakes_in_the_use_of_extensions_are_refused_at_load() {
    for (step, words) in [
        ("call: {processor: obay}", "unknown processor `obay`; did you mean `obey`?"),
        ("call: {processor: sums}", "in `with`: missing field `size`"),
        ("call: {processor: sums, with: {size: 0}}", "`size` must be positive"),
        ("call: {processor: broken}", "panicked as it was set up: told to"),
        ("map: ratio(1)", "`ratio` takes 2 arguments, not 1"),
        ("map: 'ratoi(1, 2)'", "did you mean `ratio`?"),
    ] {
        let mistake = compile(step, "").unwrap_err();
        assert!(mistake.ends_with(words), "{mistake}");
    }
}

#[test]
fn a_files_tests_see_the_extensions_and_their_errors() {
    let tests = "
vars: {by: 0}
tests:
  - {name: works, vars: {by: 4}, input: [value: 8], expect: {out: [value: 2]}}
  - {name: wrong type, input: [value: x], expect_error: '`ratio`: invalid type: string'}
  - {name: panics, input: [value: 8], expect_error: '`ratio` panicked: attempt to divide by zero'}";
    let outcomes = run_tests(&compile("map: 'ratio(value, vars.by).ratio'", tests).unwrap());
    assert_eq!(outcomes.into_iter().map(|outcome| outcome.failure).collect::<Vec<_>>(), [None, None, None]);

    let tests = "tests: [{name: no id, input: [{key: a, value: go}], expect_error: 'give its step an `id`'}]";
    assert_eq!(run_tests(&compile("call: {processor: obey}", tests).unwrap())[0].failure, None);
}

#[test]
fn values_and_timers_move_to_the_key_with_sorted_fields() {
    const SUMS: &str = "call: {processor: sums, id: s, with: {size: 20}}";
    // A source's own keys are never sorted, so this stores what an earlier release did for computed ones.
    let mut runner = start(&compile_with("repartition: true", SUMS, "").unwrap(), 3);
    (0..6).for_each(|n| send(&mut runner, 0, &[(&format!(r#"{{"b":{n},"a":0}}"#), 50, "1")]));
    // Until the other partitions are idle.
    wait(&mut runner, 40_000);

    runner.plan = compile(&format!("key_by: key + '', {SUMS}"), "").unwrap().plan().clone();
    restart(&mut runner);
    // The other keys get no further event, so only a timer that has moved gives their sums.
    (0..3).for_each(|n| send(&mut runner, 0, &[(&format!(r#"{{"a":0,"b":{n}}}"#), 55, "2")]));
    send(&mut runner, 0, &[("later", 1000, "0")]);
    wait(&mut runner, 40_000);

    let keys = runner.output.iter().map(|record| String::from_utf8_lossy(record.key.as_deref().unwrap()));
    let mut sums: Vec<_> = keys.zip(values(&runner, "out")).map(|(key, sum)| format!("{key} {sum}")).collect();
    sums.sort();
    assert_eq!(sums, Vec::from_iter((0..6).map(|n| format!(r#"{{"a":0,"b":{n}}} {}"#, if n < 3 { 3 } else { 1 }))));
}
