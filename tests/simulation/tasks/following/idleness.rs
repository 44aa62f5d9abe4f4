//! What idleness does to a rebuild: B5 where it has moved the old watermarks, and B2 where it has changed a state.

use super::*;

fn by_group(options: &str) -> Topology {
    flow(options, &windows("tumbling: 10ms, grace: 0s", "by: value.g,"))
}

fn timing_dependent(world: &World) -> Vec<&str> {
    world.running.progress.values().flat_map(|progress| &progress.timing_dependent).map(Name::as_str).collect()
}

#[test]
fn b5_a_window_that_idleness_has_closed_is_not_sent_again() {
    for options in ["idle_after: 1s", "idle_after: 1s, advance_when_idle: true"] {
        let (same, mut world) = (by_group(options), World::start(&by_group(options), 2));
        send(&mut world, 0, &[1, 12, 25]);
        world.wait(4000);
        let closed = if options.contains("advance") { 3 } else { 2 };
        assert_eq!(numbers(&world.output("out")), [[1], [12], [25]][..closed]);
        world.rebuild(&same, scope(&["w"], &[]));
        world.finish();
        assert_eq!(numbers(&world.output("out")), [[1], [12], [25]], "{options}");
    }
}

#[test]
fn b5_the_wall_clock_moves_neither_version_while_they_switch() {
    let same = by_group("idle_after: 1s, advance_when_idle: true");
    let mut world = World::start(&same, 2);
    send(&mut world, 0, &[1]);
    world.begin_rebuild(&same, scope(&["w"], &[]));
    world.settle();
    world.set_switching(true);
    send(&mut world, 1, &[2]);
    world.wait(5000);
    assert_eq!(world.output("out"), [Value::Null; 0]);
    world.switch();
    world.wait(5000);
    assert_eq!(numbers(&world.output("out")), [[1, 2]]);
}

#[test]
fn b5_a_candidate_closes_windows_past_an_empty_partition_before_the_switch() {
    let (same, mut world) = (by_group("idle_after: 1s"), World::start(&by_group("idle_after: 1s"), 2));
    send(&mut world, 0, &[1, 12, 25]);
    world.wait(4000);
    world.begin_rebuild(&same, scope(&["w"], &[]));
    world.wait(2000);
    let tasks = world.candidate.iter().flat_map(|candidate| &candidate.tasks);
    let watermarks = Vec::from_iter(tasks.flat_map(|task| task.report().watermarks).map(|step| step.time));
    assert_eq!(watermarks, [Some(25); 2]);
}

#[test]
fn b2_a_record_that_only_idleness_makes_late_is_recorded() {
    let mut world = World::start(&by_group("idle_after: 1s"), 2);
    // The last of these is late in any run.
    send(&mut world, 0, &[1, 25, 2]);
    world.wait(4000);
    assert_eq!(timing_dependent(&world), [""; 0]);
    send(&mut world, 1, &[3]);
    world.settle();
    assert_eq!(timing_dependent(&world), ["w"]);

    // The rebuilt step has taken that record in time, so its state depends on nothing but the input.
    world.rebuild(&by_group("idle_after: 1s"), scope(&["w"], &[]));
    assert_eq!(timing_dependent(&world), [""; 0]);
}

#[test]
fn b2_an_expiry_is_recorded_only_if_idleness_caused_it() {
    for step in
        ["fold: {id: s, update: 1, as: c, timeout: 10ms}", "aggregate: {id: s, ttl: 10ms, fields: {c: count()}}"]
    {
        let mut world = World::start(&flow("idle_after: 1s, advance_when_idle: true", step), 1);
        world.produce(&partition("in", 0), &[record("a", 1, "{}"), record("b", 50, "{}")]);
        world.settle();
        assert_eq!(timing_dependent(&world), [""; 0], "{step}");
        world.wait(3000);
        assert_eq!(timing_dependent(&world), ["s"], "{step}");
    }
}
