//! `join`, against a model that compares every event with every other.

use fastrand::Rng;

use super::*;
use crate::shuffle::{Inputs, events, run_shuffled, seeds};
use anabranch_types::partition_for;

const BEFORE: Millis = 20;
const AFTER: Millis = 45;
const GRACE: Millis = 30;
/// How long an inner join holds an event.
const HELD: Millis = BEFORE + AFTER + GRACE;

/// The join key, the time, and a number that no other event has.
type Event = (Option<String>, Millis, u32);

fn joining(options: &str, rest: &str) -> Topology {
    Topology::from_yaml(&format!(
        "name: t\nsources: {{in: {{topic: in}}, other: {{topic: other}}}}\n{rest}\nflows:
  pairs: {{from: in, steps: [join: {{id: j, with: other, as: r, {options}}}], to: out}}"
    ))
    .unwrap()
}

fn send_other(runner: &mut InMemoryTopology, key: &str, time: Millis, value: &str) {
    runner.produce(&Partition::new(&Topic::new("other"), 0), [&record(key, time, value)]).unwrap();
}

/// Each partition has a pace of its own, and is out of order by more than the grace. One key is busy.
fn side(random: &mut Rng, partitions: u32, is_placed: bool) -> Vec<Vec<Event>> {
    let mut partition = |index| {
        let is_here = |key: &String| !is_placed || partition_for(key.as_bytes(), partitions) == index;
        let keys: Vec<_> = (0..).map(|key| format!("k{key}")).filter(is_here).take(12).collect();
        let pace = random.i64(1..9);
        let mut event = |n: u32| {
            let key = keys.get(if random.bool() { 0 } else { random.usize(..14) }).cloned();
            (
                key,
                200 + i64::from(n) * pace - if random.u8(..6) == 0 { random.i64(0..200) } else { random.i64(0..45) },
                index * 1000 + n,
            )
        };
        (0..70).map(&mut event).collect()
    };
    (0..partitions).map(&mut partition).collect()
}

/// The events that are not late, each with its partition's watermark. One may be `lag` behind that.
fn in_time(partitions: &[Vec<Event>], lag: Millis) -> Vec<(&Event, Millis)> {
    let mut accepted = Vec::new();
    for events in partitions {
        let mut watermark = Millis::MIN;
        for event in events {
            watermark = watermark.max(event.1);
            accepted.extend((watermark <= event.1 + lag).then_some((event, watermark)));
        }
    }
    accepted
}

fn model(lefts: &[(&Event, Millis)], rights: &[(&Event, Millis)], kind: &str) -> Vec<(String, Millis, String)> {
    let pairs = |(l, left_watermark): &(&Event, Millis), (r, right_watermark): &(&Event, Millis)| {
        let are_held = *left_watermark <= r.1 + HELD && *right_watermark <= l.1 + HELD;
        l.0.is_some() && l.0 == r.0 && (l.1 - BEFORE..=l.1 + AFTER).contains(&r.1) && are_held
    };
    let (key, mut results) = (|event: &Event| event.0.clone().unwrap_or_default(), Vec::new());
    for left in lefts {
        let before = results.len();
        for right in rights.iter().filter(|right| pairs(left, right)) {
            results.push((key(left.0), left.0.1.max(right.0.1), format!("[{},{}]", left.0.2, right.0.2)));
        }
        if results.len() == before && kind != "inner" {
            results.push((key(left.0), left.0.1, format!("[{},null]", left.0.2)));
        }
    }
    for right in rights.iter().filter(|right| kind == "outer" && !lefts.iter().any(|left| pairs(left, right))) {
        results.push((key(right.0), right.0.1, format!("[null,{}]", right.0.2)));
    }
    results.sort();
    results
}

#[test]
fn a_join_agrees_with_its_model_whatever_the_speeds_and_restarts() {
    for seed in seeds(24) {
        let mut random = Rng::with_seed(seed);
        let kind = ["inner", "left", "outer"][seed as usize % 3];
        let (left_is_placed, right_is_placed) = (seed & 1 == 0, seed & 2 == 0);
        let key = |is_placed| if is_placed { "key" } else { "value.k" };
        let topology = Topology::from_yaml(&format!(
            "
name: t
sources: {{in: {{topic: in}}, other: {{topic: other}}}}
errors: {{dead_letter: late}}
flows:
  pairs:
    from: in
    steps:
      - join:
          {{id: j, with: other, key: {}, with_key: {}, kind: {kind}, as: r,
           within: {{before: {BEFORE}ms, after: {AFTER}ms}}, grace: {GRACE}ms}}
      - map: ['coalesce(value.n, null)', 'coalesce(value.r.n, null)']
    to: out
  counts:
    from: pairs
    steps:
      - aggregate: {{id: all, by: {{}}, window: {{tumbling: 7ms, grace: 0s}}, emit: final, fields: {{n: count()}}}}
      - map: value.n
    to: counts",
            key(left_is_placed),
            key(right_is_placed),
        ))
        .unwrap();
        let partitions = random.u32(1..4);
        let others = if left_is_placed && right_is_placed { partitions } else { random.u32(1..4) };
        let (lefts, rights) =
            (side(&mut random, partitions, left_is_placed), side(&mut random, others, right_is_placed));
        let records = |partitions: &[Vec<Event>], is_placed: bool| {
            let as_record = |(key, time, n): &Event| InputRecord {
                key: if is_placed { key.clone().map(String::into_bytes) } else { Some(b"own".to_vec()) },
                ..record("", *time, &serde_json::json!({"k": key, "n": n}).to_string())
            };
            partitions.iter().map(|events| events.iter().map(as_record).collect()).collect()
        };
        let inputs =
            Inputs::from([("in", records(&lefts, left_is_placed)), ("other", records(&rights, right_is_placed))]);

        let output = run_shuffled(&topology, &inputs, seed);
        let lag = |reach| if kind == "inner" { HELD + reach } else { GRACE };
        let (lefts, rights) = (in_time(&lefts, lag(AFTER)), in_time(&rights, lag(BEFORE)));
        let expected = model(&lefts, &rights, kind);
        assert_eq!(events(&output, "out"), expected, "seed {seed}");
        let late = 70 * (partitions + others) as usize - lefts.len() - rights.len();
        let (late_pairs, late_events): (Vec<_>, Vec<_>) =
            events(&output, "late").into_iter().partition(|(_, _, value)| value.starts_with('['));
        assert_eq!(late_events.len(), late, "seed {seed}");
        // Only the pair of a straggler is late for the next step, whose windows end at multiples of 7.
        let watermark_of =
            |events: &[(&Event, Millis)], n| events.iter().find(|it| Some(it.0.2) == n).map_or(-1000, |it| it.1);
        let is_late = |(_, time, pair): &&(String, Millis, String)| {
            let (left, right) = serde_json::from_str(pair).unwrap();
            kind == "inner"
                && watermark_of(&lefts, left).max(watermark_of(&rights, right)) - GRACE >= (time.div_euclid(7) + 1) * 7
        };
        assert_eq!(late_pairs.len(), expected.iter().filter(is_late).count(), "seed {seed}");
        let counted: usize = events(&output, "counts").iter().map(|(_, _, n)| n.parse::<usize>().unwrap()).sum();
        assert_eq!(counted + late_pairs.len(), expected.len(), "seed {seed}");
    }
}

#[test]
fn a_join_holds_an_event_exactly_as_long_as_it_can_match() {
    let mut runner = start(&joining("within: {after: 10ms}, grace: 5ms, kind: left", ""), 1);
    send(&mut runner, 0, &[("a", 100, "{}"); 1500]);
    let mut pass = |time| {
        send(&mut runner, 0, &[("", time, "null")]);
        send_other(&mut runner, "", time, "null");
        runner.settle().unwrap();
        (values(&runner, "out").len(), runner.tasks[0].count_stored_keys().unwrap())
    };
    assert!(matches!(pass(115), (0, 1500..)));
    assert_eq!(pass(116), (1500, 1), "only the ledger is left");
}

#[test]
fn an_inner_join_pairs_a_straggler_for_as_long_as_kafka_streams_keeps_its_partner() {
    let mut runner = start(&joining("within: 10s, grace: 1s", "errors: {dead_letter: late}"), 1);
    send(&mut runner, 0, &[("tea", 92_000, r#"{"n":1}"#), ("jam", 91_000, r#"{"n":2}"#), ("", 112_500, "null")]);
    runner.settle().unwrap();
    for (key, time) in [("", 112_500), ("tea", 95_000), ("jam", 95_000), ("oat", 81_000)] {
        send_other(&mut runner, key, time, if key.is_empty() { "null" } else { "7" });
        runner.settle().unwrap();
    }
    assert_eq!(
        (values(&runner, "out"), values(&runner, "late")),
        (vec![r#"{"n":1,"r":7}"#.to_owned()], vec!["7".to_owned()])
    );

    send(&mut runner, 0, &[("", 200_000, "null")]);
    send_other(&mut runner, "", 200_000, "null");
    runner.settle().unwrap();
    assert_eq!(runner.tasks[0].count_stored_keys().unwrap(), 1, "only the ledger is left");
}

#[test]
fn a_busy_key_meets_all_its_matches_in_order() {
    let mut runner = start(&joining("within: 1s, kind: left", ""), 1);
    let lefts: Vec<_> = (0..1100).map(|n| format!(r#"{{"n":{n}}}"#)).collect();
    send(&mut runner, 0, &lefts.iter().map(|value| ("a", 0, value.as_str())).collect::<Vec<_>>());
    runner.settle().unwrap();
    send_other(&mut runner, "a", 1000, "7");
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), (0..1100).map(|n| format!(r#"{{"n":{n},"r":7}}"#)).collect::<Vec<_>>());
}

#[test]
fn an_edit_sees_the_whole_of_events_that_are_held_already() {
    let edited = |kind, shape| {
        let steps = format!("[join: {{id: j, with: other, within: 1s, kind: {kind}, as: r}}, map: {shape}]");
        let sources = "{in: {topic: in}, other: {topic: other}}";
        Topology::from_yaml(&format!(
            "{{name: t, sources: {sources}, flows: {{f: {{from: in, steps: {steps}, to: out}}}}}}"
        ))
    };
    let mut runner = start(&edited("inner", "value.a").unwrap(), 1);
    let held = record("a", 0, r#"{"a":1,"b":0.99999999999999999}"#);
    let held = InputRecord { headers: vec![("trace".into(), Some(b"t1".to_vec()))], ..held };
    runner.produce(&Partition::new(&Topic::new("in"), 0), [&held]).unwrap();
    send(&mut runner, 0, &[("paired", 0, r#"{"a":2}"#), ("alone", 0, r#"{"b":3}"#)]);
    send_other(&mut runner, "paired", 0, "0");
    runner.settle().unwrap();

    swap(&mut runner, &edited("left", "[value.b, 'headers.?trace', value.r]").unwrap());
    send_other(&mut runner, "a", 0, "228930314431312345");
    send(&mut runner, 0, &[("", 9000, "null")]);
    send_other(&mut runner, "", 9000, "null");
    runner.settle().unwrap();
    assert_eq!(values(&runner, "out"), ["2", r#"[0.99999999999999999,"t1",228930314431312345]"#, "[3,null,null]"]);
}

#[test]
fn an_event_reported_unmatched_is_never_paired_after_idleness_or_a_longer_grace() {
    let mut runner = start(&joining("within: 10ms, kind: outer", ""), 1);
    send(&mut runner, 0, &[("a", 0, "{}"), ("", 500, "null")]);
    wait(&mut runner, 31_000);
    assert_eq!(values(&runner, "out"), [r#"{"r":null}"#]);

    swap(&mut runner, &joining("within: 10ms, kind: outer, grace: 1h", ""));
    restart(&mut runner);
    send_other(&mut runner, "a", 5, "1");
    runner.settle().unwrap();
    assert_eq!((values(&runner, "out").len(), runner.tasks[0].report().counters.late["j"]), (1, 1));
}

#[test]
fn an_event_that_cannot_be_joined_or_kept_follows_the_policy_and_is_not_held() {
    let mut runner = start(&joining("within: 1s", "errors: {dead_letter: bad, payload: false}"), 1);
    runner.topics.values_mut().for_each(|info| info.max_batch_bytes = 2000);
    restart(&mut runner);
    let large = format!(r#"{{"text":"{}"}}"#, "x".repeat(2000));
    send(&mut runner, 0, &[("a", 0, "[1]"), ("a", 0, &large), ("a", 0, "{}")]);
    runner.settle().unwrap();
    send_other(&mut runner, "a", 0, "1");
    runner.settle().unwrap();
    assert_eq!((values(&runner, "out"), values(&runner, "bad").len()), (vec![r#"{"r":1}"#.to_owned()], 2));
}

#[test]
fn a_join_never_misses_silently() {
    let topology = joining("within: 1s", "");
    let unequal =
        InMemoryTopology::start(topology.plan(), |topic| if topic.as_str() == "in" { 6 } else { 1 }, true, NOW);
    let refusal = unequal.err().unwrap().to_string();
    assert!(["`in`", "`other`", "`repartition: true`"].iter().all(|part| refusal.contains(part)), "{refusal}");

    let mut runner = InMemoryTopology::start(topology.plan(), |_| 2, true, NOW).unwrap();
    let stray = (0..).map(|key| format!("k{key}")).find(|key| partition_for(key.as_bytes(), 2) == 1).unwrap();
    send_other(&mut runner, &stray, 0, "1");
    let refusal = runner.settle().unwrap_err().to_string();
    assert!(refusal.contains("`other`") && refusal.contains("`repartition: true`"), "{refusal}");
}
