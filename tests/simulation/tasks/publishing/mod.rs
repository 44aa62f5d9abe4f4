//! What a rebuild writes to outputs of rows and to the dead-letter topic.

mod run;

use std::collections::{BTreeMap, BTreeSet};

use crate::shuffle::rows;
use anabranch::{Document, Topology};
use anabranch_types::{Duty, InternalTopics, Name, Partition, PublishCounts, RebuildScope, Topic};
use run::{Part, Run};

/// Each task's scan takes several slices.
const KEYS: usize = 1200;

/// A topology with the table `in`, the events `events`, two more tables to look up, and these flows and other sections.
fn topology(rest: &str) -> Topology {
    let text = format!(
        "name: t\nsources: {{events: {{topic: events}}}}
tables: {{in: {{topic: in}}, other: {{topic: other, repartition: true}}, file: {{file: f.csv, key: value.id}}}}
flows:\n{rest}"
    );
    Topology::compile(Document::new("t.yaml", text).with_file("f.csv", "id\n1\n"), &Default::default()).unwrap()
}

/// One flow from `from` to the topic `out`.
fn flow(from: &str, steps: &str) -> Topology {
    topology(&format!("  f: {{from: {from}, steps: [{steps}], to: out}}"))
}

fn names(names: &[&str]) -> BTreeSet<Name> {
    names.iter().map(Name::new).collect()
}

/// The rows of `out` are derived again from the stored ones.
fn rederiving() -> RebuildScope {
    RebuildScope { rescanned: names(&["in.table"]), outputs: [Topic::new("out")].into(), ..RebuildScope::default() }
}

/// The aggregate `a`, which writes `out`, is computed again.
fn rebuilding() -> RebuildScope {
    RebuildScope { rebuilt: names(&["a"]), outputs: [Topic::new("out")].into(), ..RebuildScope::default() }
}

fn value(v: usize) -> String {
    format!(r#"{{"v":{v}}}"#)
}

/// Runs `topology` on `keys` records of `topic`. The key N has the value N.
fn started(topology: &Topology, topic: &str, keys: usize, seed: u64) -> Run {
    let mut run = Run::start(topology, seed);
    (0..3).for_each(|n| run.send("other", &n.to_string(), 0, &value(n)));
    run.settle();
    (0..keys).for_each(|n| run.send(topic, &n.to_string(), 0, &value(n)));
    run.settle();
    run
}

/// The values that tasks have written to `out` from the record number `from` on, by key. A tombstone is empty.
fn written_since(run: &Run, from: usize) -> BTreeMap<String, Vec<String>> {
    let text = |bytes: &Option<Vec<u8>>| String::from_utf8(bytes.clone().unwrap_or_default()).unwrap();
    let mut written = BTreeMap::<_, Vec<_>>::new();
    for record in run.world.output[from..].iter().filter(|record| record.topic == "out") {
        written.entry(text(&record.key)).or_default().push(text(&record.value));
    }
    written
}

fn counts(written: usize, deleted: usize, left: usize) -> PublishCounts {
    PublishCounts { written: written as u64, deleted: deleted as u64, left: left as u64, failures: 0 }
}

#[test]
fn b6_every_kind_of_stored_row_is_derived_again_and_only_the_difference_is_written_once() {
    let window = |shape| format!("aggregate: {{id: a, window: {shape}, fields: {{v: sum(value.v)}}}},");
    let holders = [
        ("in", String::new()),
        ("events", "aggregate: {id: a, fields: {v: sum(value.v)}},".into()),
        ("in", "aggregate: {id: a, by: value.v, fields: {v: sum(value.v)}},".into()),
        ("events", window("{tumbling: 1h}")),
        ("events", window("{session: 1h}")),
        ("events", window("{sliding: 1h}")),
        ("other", "lookup: {id: l, table: other, as: r, kind: left},".into()),
        (
            "in",
            "lookup: {id: l, table: other, key: 'value.v % 2 == 0 ? null : value.v % 5', as: r, kind: left},".into(),
        ),
        ("in", "lookup: {id: l, table: file, as: r, kind: left},".into()),
    ];
    for (seed, (from, holder)) in (0..).zip(holders) {
        let old = flow(from, &format!("{holder} filter: value.v % 100 != 1, map: value.v"));
        let new = flow(from, &format!("{holder} filter: value.v % 100 != 2, map: 'value.v % 100 == 3 ? -1 : value.v'"));
        let mut run = started(&old, from, KEYS, seed);
        let before = run.world.output.len();
        assert_eq!(run.rebuild(&new, rederiving()), counts(KEYS / 50, KEYS / 100, 0), "{holder}");
        assert_eq!(run.world.output.len() - before, 3 * KEYS / 100, "{holder}");
        assert_eq!(
            rows(&run.world.output, "out"),
            rows(&started(&new, from, KEYS, seed).world.output, "out"),
            "{holder}"
        );
    }
}

#[test]
fn b6_a_filter_remembers_which_rows_it_hides_after_they_are_derived_again() {
    let mut run = started(&flow("in", "filter: value.v < 5"), "in", 10, 0);
    assert_eq!(run.rebuild(&flow("in", "filter: value.v >= 5"), rederiving()), counts(5, 5, 0));
    let before = run.world.output.len();
    ["2", "7"].into_iter().for_each(|key| run.send("in", key, 0, ""));
    run.settle();
    assert_eq!(written_since(&run, before), [("7".into(), vec![String::new()])].into());
}

#[test]
fn b6_a_total_of_rows_follows_a_new_filter_with_one_complete_result_and_no_events() {
    let total = |filter: &str| {
        topology(&format!(
            "  kept: {{from: in, steps: [{filter}]}}
  total: {{from: kept, steps: [aggregate: {{id: a, by: {{}}, fields: {{n: count()}}}}, map: value.n], to: out}}
  told: {{from: total, steps: [changes], to: told}}
  copy: {{from: in, to: copy}}"
        ))
    };
    for seed in 0..3 {
        let mut run = started(&total("filter: value.v >= 0"), "in", KEYS, seed);
        let before = run.world.output.len();
        let scope = RebuildScope { rederived: names(&["a", "a.rows"]), ..rederiving() };
        assert_eq!(run.rebuild(&total("filter: value.v < 700"), scope), counts(1, 0, 0));
        assert_eq!(run.world.output.len(), before + 1, "the other outputs get nothing");
        run.send("in", "3", 0, "");
        run.settle();
        assert_eq!(written_since(&run, before)["all"], ["700", "699"]);
    }
}

#[test]
fn b6_rows_are_derived_again_while_a_table_that_they_look_up_has_unread_records() {
    let joined =
        |then: &str| flow("in", &format!("lookup: {{id: l, table: other, key: value.v % 3, as: r}}, map: {then}"));
    let mut run = started(&joined("value.v"), "in", 9, 0);
    run.begin(&joined("value.r.v"), rederiving());
    run.settle();
    run.set_duty(Part::Own, Some(Duty::Claim), true);
    (0..8).for_each(|n| run.send("other", &format!("unread {n}"), 0, "{}"));
    run.switch();
    run.begin_publishing();
    assert_eq!(run.finish(), counts(6, 0, 0));
}

#[test]
fn b6_a_rebuilt_step_after_a_kept_table_does_not_get_its_rows_again_after_the_switch() {
    let mut run = started(&flow("in", "map: value.v"), "in", 10, 0);
    let new = flow("in", "lookup: {id: l, table: file, as: r, kind: left}, map: 'value.r == null ? value.v : -1'");
    let before = run.world.output.len();
    let scope = RebuildScope { rebuilt: names(&["l"]), scratch: names(&["in.table"]), ..rebuilding() };
    assert_eq!(run.rebuild(&new, scope), counts(1, 0, 0));
    assert_eq!(written_since(&run, before), [("1".into(), vec!["-1".into()])].into());
}

#[test]
fn b6_a_new_output_gets_every_row() {
    let mut run = started(&topology("  copy: {from: in, to: copy}"), "in", KEYS, 0);
    let new = topology("  copy: {from: in, to: copy}\n  f: {from: in, to: out}");
    assert_eq!(run.rebuild(&new, rederiving()), counts(KEYS, 0, 0));
    assert_eq!(rows(&run.world.output, "out"), rows(&run.world.output, "copy"));
    assert_eq!(run.world.output.len(), 2 * KEYS);
}

#[test]
fn b6_the_difference_never_overwrites_a_row_that_changes_while_it_is_published() {
    let sum = |of: &str| flow("events", &format!("aggregate: {{id: a, fields: {{v: sum({of})}}}}, map: value.v"));
    for seed in 0..6 {
        let (mut run, mut random) = (started(&sum("value.v"), "events", KEYS, seed), fastrand::Rng::with_seed(seed));
        let mut expected = Vec::from_iter((0..KEYS).map(|n| 2 * n + 1));
        let mut load = |run: &mut Run, rounds: usize| {
            for _ in 0..rounds {
                for key in [(); 20].map(|()| random.usize(..KEYS)) {
                    run.send("events", &key.to_string(), 0, &value(5));
                    expected[key] += 11;
                }
                run.round();
            }
        };
        run.begin(&sum("2 * value.v + 1"), rebuilding());
        load(&mut run, 20);
        run.switch();
        let before = run.world.output.len();
        // The new version may stage rows before the publisher hears that it has its turn.
        load(&mut run, 2);
        run.begin_publishing();
        load(&mut run, 20);
        let published = run.finish();
        assert!((1..KEYS as u64).contains(&published.written), "seed {seed}: {published:?}");

        let written = written_since(&run, before);
        for (key, expected) in expected.into_iter().enumerate() {
            let sums = Vec::from_iter(written[&key.to_string()].iter().map(|sum| sum.parse::<usize>().unwrap()));
            assert!(sums.is_sorted_by(|one, next| one < next), "seed {seed}: key {key} got {sums:?}");
            assert_eq!(sums.last(), Some(&expected), "seed {seed}: key {key}");
        }
    }
}

#[test]
fn b6_a_candidate_stages_a_row_once_however_often_it_changed_in_the_backlog() {
    const GROUPS: usize = 10;
    let count = |of: &str| flow("events", &format!("aggregate: {{id: a, by: value.v % 10, fields: {{v: {of}}}}}"));
    let mut run = started(&count("count()"), "events", 5 * KEYS, 0);
    run.begin(&count("sum(value.v)"), rebuilding());
    run.settle();
    let staging = InternalTopics::of(&Name::new("anabranch")).staging(&Name::new("t@2"), &Topic::new("out"));
    let staged: i64 = (0..2).map(|index| run.world.log.end(&Partition::new(&staging, index)).0).sum();
    assert_eq!(staged as usize, 2 * GROUPS, "one claim and one row for each group");
}

#[test]
fn b7_a_row_stays_unless_the_old_version_wrote_its_latest_record() {
    for seed in 0..3 {
        let mut run = started(&flow("in", "map: value.v"), "in", 10, seed);
        run.send("out", "foreign", 0, "theirs");
        run.send("out", "1", 0, "overwritten before the rebuild");
        run.send("out", "7", 0, "overwritten, and the new version has the row");
        run.begin(&flow("in", "filter: value.v >= 5, map: value.v"), rederiving());
        run.settle();
        run.send("out", "3", 0, "overwritten, and then written by the old version again");
        run.send("in", "3", 0, &value(4));
        run.switch();
        run.send("out", "2", 0, "overwritten after the switch");
        let before = run.world.output.len();
        run.begin_publishing();
        assert_eq!(run.finish(), counts(1, 3, 3));
        let expected =
            [("0", ""), ("3", ""), ("4", ""), ("7", "7")].map(|(key, value)| (key.into(), vec![value.into()]));
        assert_eq!(written_since(&run, before), expected.into());
    }
}

fn windows(size: &str, then: &str) -> Topology {
    flow("events", &format!("aggregate: {{id: a, window: {{tumbling: {size}}}, fields: {{v: count()}}}}, {then}"))
}

/// Sends a record for each of eight keys, which reach both partitions.
fn send_at(run: &mut Run, time: i64) {
    (0..8).for_each(|key| run.send("events", &key.to_string(), time, "{}"));
    run.settle();
}

#[test]
fn b7_closed_windows_are_deleted_only_if_a_witness_shows_that_they_were_written() {
    for (witnessed, expected) in [(names(&["a"]), counts(8, 24, 0)), (names(&[]), counts(8, 8, 16))] {
        let mut run = Run::start(&windows("1h", "map: value.v"), 0);
        [1, 2, 5].into_iter().for_each(|hour| send_at(&mut run, hour * 3_600_000));
        assert_eq!(run.rebuild(&windows("1d", "map: value.v"), RebuildScope { witnessed, ..rebuilding() }), expected);
    }
}

#[test]
fn b7_a_window_that_closes_during_the_rebuild_stays_if_closed_windows_are_not_computed_again() {
    let mut run = Run::start(&windows("1h", "map: value.v"), 0);
    send_at(&mut run, 0);
    run.begin(&windows("1h", "map: value.v + 1"), rederiving());
    run.settle();
    send_at(&mut run, 5 * 3_600_000);
    run.switch();
    run.begin_publishing();
    assert_eq!(run.finish(), counts(8, 0, 8));
    assert_eq!(rows(&run.world.output, "out").len(), 16);
}

#[test]
fn b7_an_old_version_that_has_failed_still_claims_its_rows() {
    let mut run = started(&flow("in", "map: 100 / (value.v + 1)"), "in", 10, 0);
    run.send("in", "bad", 0, r#"{"v":-1}"#);
    run.settle();
    assert!(run.failure(Part::Own).is_some());
    assert_eq!(run.rebuild(&flow("in", "filter: value.v > 100"), rederiving()), counts(0, 10, 0));
}

#[test]
fn b9_a_stored_row_that_fails_is_named_and_can_be_skipped() {
    let mut run = started(&flow("in", "map: value.v"), "in", 3 * KEYS, 0);
    run.begin(&flow("in", "map: 'value.v == 999 ? 1 / (value.v - 999) : value.v'"), rederiving());
    run.switch();
    while let Some(failure) = run.failure(Part::Own) {
        assert!(failure.contains("in the stored row") && failure.contains("999"), "{failure}");
        assert!(!run.has_scanned(Part::Own));
        run.skip(Part::Own);
        run.settle();
    }
    run.begin_publishing();
    assert_eq!(run.finish(), counts(0, 1, 0));
}

#[test]
fn b5_only_the_failures_that_are_new_are_dead_lettered_at_the_switch() {
    let dividing = |by: &str| {
        let steps = format!("aggregate: {{id: a, fields: {{v: sum(100 / ({by}))}}}}");
        topology(&format!("  f: {{from: events, steps: [{steps}], to: out}}\nerrors: {{dead_letter: dead}}"))
    };
    let letters = |run: &Run| {
        let letters = run.world.output.iter().filter(|record| record.topic == "dead");
        let mut keys = Vec::from_iter(letters.map(|record| String::from_utf8(record.key.clone().unwrap()).unwrap()));
        keys.sort();
        keys
    };
    for seed in 0..4 {
        let mut run = started(&dividing("value.v - 1"), "events", 10, seed);
        run.send("events", "2", 0, &value(2));
        let scope = RebuildScope { dead_letters: Some(Topic::new("dead")), ..rebuilding() };
        run.begin(&dividing("(value.v - 1) * (value.v - 2)"), scope);
        run.switch();
        assert_eq!(letters(&run), ["1"]);
        run.send("events", "1", 0, &value(1));
        run.set_duty(Part::Own, Some(Duty::Stage), false);
        run.settle();
        run.begin_publishing();
        let published = run.finish();
        assert_eq!((published.failures, published.deleted), (2, 1));
        assert_eq!(letters(&run), ["1", "1", "2", "2"]);
    }
}
