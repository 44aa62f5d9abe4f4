//! B1: a step that takes its records in event-time order gets them in that order across a switch too.

use std::collections::BTreeSet;

use super::*;

/// A fold over all partitions that gives the `n` of each record as it takes it, and a rebuild that replays the fold.
fn versions(check: &str) -> [(Topology, RebuildScope); 3] {
    let version = |update: &str, total: &str| {
        let fold = format!("fold: {{id: last, by: value.g, start: 0, update: {update}, as: last}}");
        let after = format!("dedupe: {{id: once, within: 1ms, by: {total}}}");
        flow("", &format!("filter: {check}, {fold}, {after}, map: value.last"))
    };
    let merging = |scope| RebuildScope { merged_topics: [Topic::new("in")].into(), ..scope };
    [
        (version("value.n", "value.n"), RebuildScope::default()),
        (version("value.n + 0", "value.n"), merging(scope(&["last", "once"], &[]))),
        (version("value.n", "value.n + 0"), merging(scope(&["once"], &["last"]))),
    ]
}

fn sorted_output(world: &World) -> Vec<i64> {
    let mut numbers = Vec::from_iter(world.output("out").iter().map(|n| n.as_i64().unwrap()));
    numbers.sort_unstable();
    numbers
}

#[test]
fn b1_the_switch_keeps_the_order_of_a_backlog_that_is_read_unevenly() {
    // The state is a digest of the order so far.
    let fold = "fold: {id: hash, by: value.g, start: 0, update: (state * 31 + value.n) % 1000003, as: hash}";
    let version = |field: &str| {
        let windows =
            format!("aggregate: {{id: w, window: {{tumbling: 50ms}}, emit: final, fields: {{ns: '{field}'}}}}");
        flow("", &format!("{fold}, {windows}"))
    };
    let (old, new) = (version("collect(value.hash, 1000)"), version("collect(value.hash, 999)"));
    let in_order = |results: Vec<Value>| BTreeSet::from_iter(numbers(&results));
    for seed in 0..12 {
        let random = &mut Rng::with_seed(seed);
        let (inputs, mut world) = (events(400, 3, random), World::start(&old, 3));
        inputs.iter().for_each(|(partition, record)| world.produce(partition, std::slice::from_ref(record)));
        world.make_moves(random.usize(50..300), random);

        let scope = if seed % 2 == 0 { scope(&["w"], &["hash"]) } else { scope(&["hash", "w"], &[]) };
        world.begin_rebuild(&new, RebuildScope { merged_topics: [Topic::new("in")].into(), ..scope });
        world.set_switching(true);
        world.make_moves(500, random);
        world.settle();
        world.switch();
        world.finish();
        assert_eq!(in_order(world.output("out")), in_order(run_fresh(&new, &inputs, 3)), "seed {seed}");
    }
}

#[test]
fn b1_a_partition_reads_up_to_the_highest_watermark_and_no_further() {
    let [(old, _), rebuilds @ ..] = versions("true");
    for (new, scope) in rebuilds {
        let mut world = World::start(&old, 2);
        send(&mut world, 1, &[30]);
        world.settle();
        world.begin_rebuild(&new, scope);
        world.set_switching(true);
        send(&mut world, 0, &[10, 20, 40]);
        send(&mut world, 1, &[50]);
        world.settle();
        world.switch();
        assert_eq!(sorted_output(&world), [10, 20, 30]);
        world.finish();
        assert_eq!(sorted_output(&world), [10, 20, 30, 40, 50]);
    }
}

#[test]
fn b1_a_failed_partition_holds_up_the_switch_only_if_later_records_wait_for_it() {
    let [(old, _), (new, scope), _] = versions("12 / (value.n - 20) != 99");
    for (other, is_held_up) in [(5, false), (30, true)] {
        let mut world = World::start(&old, 2);
        send(&mut world, 0, &[10, 20]);
        send(&mut world, 1, &[other]);
        world.settle();
        world.begin_rebuild(&new, scope.clone());
        world.set_switching(true);
        world.settle();
        if is_held_up {
            let why = world.check_aligned().unwrap_err();
            assert!(why.contains("has failed in topic `in` partition 0") && why.contains("`last`"), "{why}");
            assert_eq!(sorted_output(&world), [10]);
            world.running.tasks.iter_mut().for_each(|task| task.skip());
            world.settle();
        }
        assert_eq!(world.check_aligned(), Ok(()));
    }
}

#[test]
fn b1_events_that_catch_up_still_give_way_to_their_table() {
    let version = |update: &str| {
        let text = format!(
            "name: t
sources: {{in: {{topic: [early, late]}}}}
tables: {{rows: {{topic: rows}}}}
flows:
  f:
    from: in
    steps:
      - lookup: {{table: rows, as: row}}
      - fold: {{id: last, start: 0, update: {update}, as: last}}
      - map: value.last
    to: out"
        );
        Topology::from_yaml(&text).unwrap()
    };
    let send_with_row = |world: &mut World, topic: &str, time: Millis| {
        world.produce(&partition("rows", 0), &[record(topic, time, "{}")]);
        world.produce(&partition(topic, 0), &[record(topic, time, &json!({"n": time}).to_string())]);
    };
    let mut world = World::start(&version("value.n"), 1);
    send_with_row(&mut world, "late", 30);
    world.settle();
    let merged_topics = ["early", "late"].map(Topic::new).into();
    world.begin_rebuild(&version("value.n + 0"), RebuildScope { merged_topics, ..scope(&["last"], &["rows.table"]) });
    world.set_switching(true);
    send_with_row(&mut world, "early", 20);
    world.settle();
    world.switch();
    assert_eq!(sorted_output(&world), [20, 30]);
}
