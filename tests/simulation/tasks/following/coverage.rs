//! B5 and B10 under random input, orders and crashes: which version sends which result.

use std::collections::BTreeSet;

use super::*;

const SEEDS: u64 = 6;

/// Runs an edit with each seed. `check` gets the results from before and after the switch, and a fresh run's.
fn for_each_run(
    versions: [&Topology; 2],
    scope: &RebuildScope,
    inputs_of: impl Fn(u32, &mut Rng) -> Inputs,
    check: impl Fn([Vec<Value>; 3], u64),
) {
    let mut sent_before = 0;
    for seed in 0..SEEDS {
        let (random, partitions) = (&mut Rng::with_seed(seed), 1 + seed as u32 % 3);
        let inputs = inputs_of(partitions, random);
        let [before, after] = run_rebuilt(versions, scope.clone(), (&inputs, partitions), random);
        assert!(!after.is_empty(), "seed {seed}");
        sent_before += before.len();
        check([before, after, run_fresh(versions[1], &inputs, partitions)], seed);
    }
    assert!(sent_before > 0);
}

fn some_events(partitions: u32, random: &mut Rng) -> Inputs {
    events(150, partitions, random)
}

fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort();
    items
}

/// The two versions together must send what a fresh run sends, each result once.
fn assert_same_as_fresh([before, after, fresh]: [Vec<Value>; 3], seed: u64) {
    let texts = |results: Vec<Value>| sorted(results.iter().map(Value::to_string));
    assert_eq!(texts([before, after].concat()), texts(fresh), "seed {seed}");
}

/// The new version must send those results of a fresh run that have a record which the old one has not sent.
fn assert_only_uncovered(old: &str, new: &str) {
    for by in ["", "by: value.g,"] {
        let versions = [old, new].map(|window| flow("", &windows(window, by)));
        for_each_run(versions.each_ref(), &scope(&["w"], &[]), some_events, |[before, after, fresh], seed| {
            let covered = BTreeSet::from_iter(numbers(&before).concat());
            let uncovered = numbers(&fresh).into_iter().filter(|ns| ns.iter().any(|n| !covered.contains(n)));
            assert_eq!(sorted(numbers(&after)), sorted(uncovered), "{old} to {new}, {by} seed {seed}");
        });
    }
}

/// The new version may repeat records, but must send only results of a fresh run, once each, and leave no record out.
fn assert_nothing_lost(old: &str, new: &str) {
    let versions = [old, new].map(|step| flow("", step));
    for_each_run(versions.each_ref(), &scope(&["w"], &[]), some_events, |[before, after, mut fresh], seed| {
        let sent = BTreeSet::from_iter([numbers(&before), numbers(&after)].concat().concat());
        assert_eq!(sent, (0..150).collect(), "{old} to {new}, seed {seed}");
        for result in after {
            let at = fresh.iter().position(|own| *own == result);
            fresh.remove(at.unwrap_or_else(|| panic!("{old} to {new}, seed {seed}: {result} is wrong or repeated")));
        }
    });
}

#[test]
fn b5_each_window_is_sent_by_one_version() {
    for window in ["tumbling: 40ms", "hopping: 60ms, every: 20ms", "session: 25ms", "sliding: 30ms"] {
        for by in ["", "by: value.g,"] {
            let same = flow("", &windows(&format!("{window}, grace: 5ms"), by));
            for_each_run([&same; 2], &scope(&["w"], &[]), some_events, assert_same_as_fresh);
        }
    }
}

#[test]
fn b5_shorter_windows_send_what_the_long_one_still_held() {
    assert_only_uncovered("tumbling: 120ms, grace: 5ms", "tumbling: 20ms, grace: 5ms");
    assert_only_uncovered("tumbling: 90ms, grace: 30ms", "tumbling: 30ms, grace: 5ms");
}

#[test]
fn b5_a_longer_window_repeats_records_only_in_the_one_that_spans_the_switch() {
    let versions =
        ["20ms", "120ms"].map(|size| flow("", &windows(&format!("tumbling: {size}, grace: 5ms"), "by: {},")));
    for_each_run(versions.each_ref(), &scope(&["w"], &[]), some_events, |[before, after, fresh], seed| {
        let covered = BTreeSet::from_iter(numbers(&before).concat());
        let uncovered = numbers(&fresh).into_iter().filter(|ns| ns.iter().any(|n| !covered.contains(n)));
        assert_eq!(numbers(&after), Vec::from_iter(uncovered), "seed {seed}");
    });
}

#[test]
fn b5_a_change_of_grace_neither_loses_nor_repeats_a_window() {
    for window in ["tumbling: 40ms", "hopping: 60ms, every: 20ms", "session: 25ms", "sliding: 30ms"] {
        let [short, long] = ["5ms", "90ms"].map(|grace| flow("", &windows(&format!("{window}, grace: {grace}"), "")));
        for_each_run([&short, &long], &scope(&["w"], &[]), some_events, assert_same_as_fresh);
        for_each_run([&long, &short], &scope(&["w"], &[]), some_events, assert_same_as_fresh);
    }
}

#[test]
fn b5_sessions_are_sent_once_when_the_gap_changes() {
    assert_only_uncovered("session: 35ms, grace: 5ms", "session: 8ms, grace: 5ms");
    assert_only_uncovered("session: 35ms, grace: 5ms", "session: 8ms, grace: 60ms");
    assert_only_uncovered("session: 8ms, grace: 5ms", "session: 35ms, grace: 5ms");
}

#[test]
fn b5_no_record_is_lost_when_the_kind_of_window_or_the_group_changes() {
    let [tumbling, hopping, session, sliding] =
        ["tumbling: 40ms", "hopping: 60ms, every: 20ms", "session: 25ms", "sliding: 30ms"]
            .map(|window| move |by| windows(&format!("{window}, grace: 5ms"), by));
    assert_nothing_lost(&session("by: value.g,"), &tumbling("by: value.g,"));
    assert_nothing_lost(&session(""), &session("by: value.g,"));
    assert_nothing_lost(&tumbling(""), &session(""));
    assert_nothing_lost(&hopping(""), &sliding("by: value.h,"));
    assert_nothing_lost(&sliding("by: value.h,"), &tumbling(""));
    assert_nothing_lost(&tumbling(""), &tumbling("by: value.g,"));
}

fn join(within: &str, kind: &str) -> Topology {
    let join = format!("join: {{id: j, with: right, within: {within}, grace: 5ms, kind: {kind}, as: r}}");
    let flows = format!(
        "  right: {{from: in, steps: [filter: value.h == 1]}}
  left: {{from: in, steps: [filter: value.h == 0, {join}], to: out}}"
    );
    topology("", &flows)
}

#[test]
fn b5_a_join_sends_each_pair_and_each_unmatched_event_once() {
    for kind in ["inner", "left", "outer"] {
        for_each_run([&join("30ms", kind); 2], &scope(&["j"], &[]), some_events, assert_same_as_fresh);
    }
}

#[test]
fn b5_a_change_of_within_reports_each_left_event_and_none_twice_as_unmatched() {
    let (short, long) = (join("10ms", "left"), join("80ms", "left"));
    for versions in [[&short, &long], [&long, &short]] {
        for_each_run(versions, &scope(&["j"], &[]), some_events, |[before, after, fresh], seed| {
            let lefts = |results: &[Value]| BTreeSet::from_iter(results.iter().map(|it| it["n"].as_i64().unwrap()));
            let sent = [before, after].concat();
            assert_eq!(lefts(&sent), lefts(&fresh), "seed {seed}");
            let distinct = BTreeSet::from_iter(sent.iter().map(Value::to_string));
            assert_eq!(distinct.len(), sent.len(), "seed {seed}");
        });
    }
}

#[test]
fn b5_each_timeout_is_sent_once() {
    let fold = "fold: {id: s, start: 0, update: state + 1, as: c, timeout: 30ms, on_timeout: '[key, state]'}";
    for_each_run([&flow("", fold); 2], &scope(&["s"], &[]), some_events, assert_same_as_fresh);
}

#[test]
fn b5_each_event_leaves_an_order_queue_once() {
    let same = flow("", "fold: {id: s, by: value.g, start: 0, update: state + 1, as: c}");
    for_each_run([&same; 2], &scope(&["s"], &[]), some_events, |[before, after, _], seed| {
        let sent = [before, after].concat();
        assert_eq!(sorted(sent.iter().map(|it| it["n"].as_i64().unwrap())), Vec::from_iter(0..150), "seed {seed}");
        for group in 0..3 {
            let counts = sorted(sent.iter().filter(|it| it["g"] == group).map(|it| it["c"].as_u64().unwrap()));
            assert_eq!(counts, Vec::from_iter(1..=counts.len() as u64), "seed {seed}");
        }
    });
}

#[test]
fn b10_a_kept_step_and_its_scratch_copy_agree_at_the_switch() {
    let first = "aggregate: {id: first, by: value.g, window: {tumbling: 20ms, grace: 5ms}, emit: final, \
                 fields: {n: sum(value.n)}}";
    let dedupe = "flat_map: '[value, value]', dedupe: {id: first, by: value.n, within: 50ms}";
    for kept in [first, dedupe] {
        let same = flow("", &format!("{kept}, {}", windows("tumbling: 80ms, grace: 5ms", "by: {},")));
        for_each_run([&same; 2], &scope(&["w"], &["first"]), some_events, |[before, after, fresh], seed| {
            assert_eq!(numbers(&[before, after].concat()), numbers(&fresh), "{kept}, seed {seed}");
        });
    }
}

#[test]
fn b10_events_that_wait_for_a_table_are_sent_once() {
    let with_prices = |partitions, random: &mut Rng| {
        let (mut inputs, mut time) = (Inputs::new(), 0);
        for (at, (own, event)) in some_events(partitions, random).into_iter().enumerate() {
            // The table's times rise, and stay behind the events'.
            time = (time + 1).max(event.time.unwrap() - 40);
            let group = at as u32 % 3;
            inputs.push((partition("prices", group % partitions), record(&group.to_string(), time, &at.to_string())));
            inputs.push((own, event));
        }
        inputs
    };
    let lookup = "lookup: {id: l, table: prices, key: value.g, as: price, kind: left, at: {event_time: 1h}}";
    let same = Topology::from_yaml(&format!(
        "name: t\nsources: {{in: {{topic: in}}}}\ntables: {{prices: {{topic: prices, repartition: true}}}}
flows: {{f: {{from: in, to: out, steps: [{lookup}, {}]}}}}",
        windows("tumbling: 40ms, grace: 5ms", "by: value.h,")
            .replace("value.n", "value.n * 1000 + (value.price == null ? 999 : value.price)"),
    ))
    .unwrap();
    for scope in [scope(&["w"], &["l", "prices.table"]), scope(&["w", "l"], &["prices.table"])] {
        for_each_run([&same; 2], &scope, with_prices, |[before, after, fresh], seed| {
            assert_eq!(sorted(numbers(&[before, after].concat())), sorted(numbers(&fresh)), "seed {seed}");
        });
    }
}
