//! What a candidate reads and runs, and what it leaves out.

use super::*;
use anabranch_engine::task::Switch;
use anabranch_types::Offset;

const TOTAL: &str = "fold: {id: total, start: 0, update: state + value.n, as: total}, map: value.total";

#[test]
fn b4_a_candidate_stops_at_the_old_offset_and_runs_no_other_branch() {
    let flows = format!(
        "  f: {{from: in, to: out, steps: [{TOTAL}]}}
  other: {{from: in, to: others, steps: [fold: {{id: kept, start: 0, update: state + 1, as: c}}, map: value.c]}}"
    );
    let mut world = World::start(&topology("", &flows), 1);
    send(&mut world, 0, &[1, 2]);
    world.settle();
    world.begin_rebuild(&topology("", &flows.replace("value.n", "10 * value.n")), scope(&["total"], &[]));
    assert!(world.check_aligned().unwrap_err().contains("has not reached the running version"));
    world.set_switching(true);
    send(&mut world, 0, &[3]);
    world.settle();
    let task = &world.candidate.as_ref().unwrap().tasks[0];
    assert_eq!((task.position(0), task.report().emitted["other/kept"]), (Offset(2), 0));

    world.switch();
    world.settle();
    assert_eq!(world.output("out"), [1, 3, 60]);
    assert_eq!(world.output("others"), [1, 2, 3]);
}

#[test]
fn b5_only_what_skip_passed_over_stays_skipped() {
    let mut world = World::start(&flow("", &format!("filter: 12 / value.n > 0, {TOTAL}")), 1);
    send(&mut world, 0, &[1, 0, 0, 2, 0, 3]);
    for _ in 0..3 {
        world.settle();
        world.running.tasks[0].skip();
    }
    world.settle();
    world.rebuild(&flow("", &TOTAL.replace("value.n", "1")), scope(&["total"], &[]));
    send(&mut world, 0, &[4]);
    world.settle();
    let skipped = &world.running.progress[&partition("in", 0)].skipped;
    assert_eq!(*skipped, [(Offset(1), Offset(3)), (Offset(4), Offset(5))]);
    assert_eq!(world.output("out"), [1, 3, 6, 4]);
}

#[test]
fn b5_a_run_of_skips_is_one_range_even_if_its_offsets_have_gaps() {
    let mut world = World::start(&flow("", "filter: 12 / value.n > 0"), 1);
    for n in [0, 0, 0, 1, 0] {
        world.produce_with_gap(&partition("in", 0), &record("k", 1, &json!({"n": n}).to_string()));
    }
    for _ in 0..4 {
        world.settle();
        world.running.tasks[0].skip();
    }
    world.settle();
    assert_eq!(world.running.progress[&partition("in", 0)].skipped, [(Offset(0), Offset(5)), (Offset(8), Offset(9))]);
}

#[test]
fn b7_the_switch_waits_for_the_claims_of_a_foreign_key_lookup_unless_their_reader_has_failed() {
    let text = "name: t
tables: {left: {topic: in}, right: {topic: right}}
flows: {f: {from: left, to: out, steps: [lookup: {id: l, table: right, key: value.g, as: row}, map: 12 / value.n]}}";
    let topology = Topology::from_yaml(text).unwrap();
    let mut world = World::start(&topology, 1);
    world.begin_rebuild(&topology, scope(&[], &[]));
    let to_drain = |world: &World, outputs: &[&str]| {
        let scope = RebuildScope { outputs: outputs.iter().map(Topic::new).collect(), ..RebuildScope::default() };
        world.with_switch(|switch, _| Switch { scope: &scope, ..*switch }.to_drain().len())
    };
    assert_eq!([to_drain(&world, &[]), to_drain(&world, &["out"])], [0, 2]);

    world.produce(&partition("right", 0), &[record("0", 0, "{}")]);
    send(&mut world, 0, &[0]);
    world.settle();
    world.set_switching(true);
    world.settle();
    assert!(world.running.tasks.iter().any(|task| task.failure().is_some()));
    assert!(to_drain(&world, &["out"]) < 2);
}

#[test]
fn b5_a_failed_old_task_holds_up_the_switch_only_if_it_owes_events() {
    let version = |by: &str, rest: &str| {
        let aggregate = format!("aggregate: {{id: a, by: value.g, fields: {{x: '12 / {by}'}}}}");
        flow("", &format!("{aggregate}{rest}"))
    };
    for (rest, is_aligned) in [("", true), (", changes", false)] {
        let mut world = World::start(&version("sum(value.n)", rest), 2);
        send(&mut world, 0, &[0]);
        world.settle();
        assert!(world.running.tasks.iter().any(|task| task.failure().is_some()));
        world.begin_rebuild(&version("count()", rest), scope(&["a"], &[]));
        world.set_switching(true);
        world.settle();
        assert_eq!(world.check_aligned().is_ok(), is_aligned, "{rest}: {:?}", world.check_aligned());
    }
}

#[test]
fn b5_a_step_with_a_new_id_goes_on_from_the_one_that_it_replaces() {
    let step = windows("tumbling: 10ms, grace: 0s", "");
    for replaces in [true, false] {
        let mut world = World::start(&flow("", &step), 1);
        send(&mut world, 0, &[1, 12]);
        world.settle();
        let replaces = replaces.then(|| (Name::new("v"), Name::new("w"))).into_iter().collect();
        let scope = RebuildScope { replaces, ..scope(&["v"], &[]) };
        // No version has sent the windows of a step that replaces none.
        let expected = if scope.replaces.is_empty() { &[[1], [1], [12]][..] } else { &[[1], [12]] };
        world.rebuild(&flow("", &step.replace("id: w", "id: v")), scope);
        world.finish();
        assert_eq!(numbers(&world.output("out")), expected);
    }
}

#[test]
fn b5_events_that_the_old_version_lacks_are_read_after_the_switch() {
    let mut world = World::start(&flow("", TOTAL), 1);
    send(&mut world, 0, &[1]);
    world.produce(&partition("more", 0), &[record("k", 2, r#"{"n": 20}"#)]);
    world.settle();
    let yaml = format!(
        "name: t\nsources: {{in: {{topic: in}}, more: {{topic: more}}}}
flows: {{f: {{from: [in, more], to: out, steps: [{TOTAL}]}}}}"
    );
    world.rebuild(&Topology::from_yaml(&yaml).unwrap(), scope(&["total"], &[]));
    world.settle();
    assert_eq!(world.output("out"), [1, 21]);
}

#[test]
fn b1_a_table_that_the_old_version_lacks_is_loaded_first_and_not_again() {
    let mut world = World::start(&flow("", TOTAL), 1);
    send(&mut world, 0, &[1, 2]);
    world.produce(&partition("rates", 0), &[record("k", 0, "10")]);
    world.settle();
    let steps = format!("lookup: {{table: rates, as: rate}}, {}", TOTAL.replace("value.n", "value.n * value.rate"));
    let yaml = format!(
        "name: t\nsources: {{in: {{topic: in}}}}\ntables: {{rates: {{topic: rates}}}}
flows: {{f: {{from: in, to: out, steps: [{steps}]}}}}"
    );
    world.rebuild(&Topology::from_yaml(&yaml).unwrap(), scope(&["total", "rates.table"], &[]));
    send(&mut world, 0, &[3]);
    world.settle();
    assert_eq!(world.output("out"), [1, 3, 60]);
    assert_eq!(world.running.tasks[0].report().counters.records_in, 1);
}

#[test]
fn b3_a_window_that_has_lost_input_gives_no_result() {
    // A lost record just before 12 could have been in the window of 14, whatever its kind.
    for window in ["tumbling: 10ms", "session: 3ms", "sliding: 3ms"] {
        let step = format!("aggregate: {{id: w, window: {{{window}, grace: 0s}}, fields: {{c: count()}}}}");
        let mut world = World::start(&flow("", &step), 1);
        send(&mut world, 0, &[5, 14, 21, 35]);
        world.settle();
        let partial = [(Name::new("w"), 12)].into();
        world.begin_rebuild(&flow("", &step), RebuildScope { partial, ..scope(&["w"], &[]) });
        world.settle();
        assert_eq!(world.candidate.as_ref().unwrap().tasks[0].report().emitted["f/w"], 2, "{window}");
    }
}

#[test]
fn b5_the_switch_waits_for_the_records_on_their_way_to_a_removed_step() {
    let kept = format!("  f: {{from: in, to: out, steps: [{TOTAL}]}}\n");
    let removed = "  g: {from: in, to: sums, steps: [aggregate: {id: a, by: value.g, fields: {x: 12 / sum(value.n)}}]}";
    let mut world = World::start(&topology("", &format!("{kept}{removed}")), 1);
    send(&mut world, 0, &[0]);
    world.settle();
    let scope = RebuildScope { drained: [Name::new("a")].into(), ..scope(&["total"], &[]) };
    world.begin_rebuild(&topology("", &kept.replace("value.n", "1")), scope);
    world.set_switching(true);
    world.settle();
    assert!(world.check_aligned().unwrap_err().contains("to its end"));
}

#[test]
fn b5_a_removed_step_sends_the_events_that_wait_in_its_queue() {
    let total = TOTAL.replace("id: total,", "id: total, by: value.g,");
    let flows = |steps: &str| {
        format!("  f: {{from: in, to: out, steps: [{steps}]}}\n  g: {{from: in, to: totals, steps: [{total}]}}")
    };
    let (old, new) = (flows("dedupe: {id: once, by: value.n, within: 1h}, map: value.n"), flows("map: value.n"));
    for seed in 0..30 {
        let (mut world, mut random) = (World::start(&topology("", &old), 2), Rng::with_seed(seed));
        let scope = RebuildScope { drained: [Name::new("once")].into(), ..scope(&["total"], &[]) };
        world.begin_rebuild(&topology("", &new.replace("+ value.n", "+ 1")), scope);
        for index in 0..2 {
            (0..40).for_each(|n| send(&mut world, index, &[2 * n + Millis::from(index)]));
        }
        world.make_moves(120, &mut random);
        world.set_switching(true);
        world.settle();
        world.switch();
        world.finish();
        let mut sent = Vec::from_iter(world.output("out").iter().filter_map(Value::as_i64));
        sent.sort_unstable();
        assert_eq!(sent, Vec::from_iter(0..80), "seed {seed}");
    }
}

#[test]
fn b5_a_candidate_reads_no_partition_before_the_old_version_has_committed_there() {
    let version = |field: &str| flow("", &format!("aggregate: {{id: a, fields: {{x: {field}}}}}"));
    let mut world = World::start(&version("count()"), 1);
    send(&mut world, 0, &[1, 2]);
    world.begin_rebuild(&version("sum(value.n)"), scope(&["a"], &[]));
    world.settle_candidate();
    assert_eq!(world.candidate.as_ref().unwrap().tasks[0].position(0), Offset(0));
}
