//! Adding, parking and removing.

use super::pipeline::{compiled, pipeline};
use super::*;
use TaskState::{Parked, Running};

/// Two instances, of which `a` leads, and input for `t`.
async fn pair(world: &mut World) -> Topology {
    world.start_all(&["a", "b"]).await;
    assert!(world.status("a").leader);
    world.feed("t", 20).await;
    pipeline("t").file()
}

#[test]
fn p1_a_subscription_names_each_layout_that_the_instance_knows() {
    simulate(1, async |world| {
        let (t, u) = (pair(world).await, pipeline("u").file());
        world.give("a", &[&t, &u]);
        world.settle().await;
        let subscription = world.context("a").instance.lock().members.subscribe(
            0,
            BTreeSet::new,
            tokio::time::Instant::now().into_std(),
        );
        assert_eq!(subscription.process.unwrap().known, [t.plan().layout_id(), u.plan().layout_id()].into());
    });
}

#[test]
fn p2_a_leader_without_the_file_places_its_tasks_on_every_instance() {
    simulate(1, async |world| {
        let file = pair(world).await;
        world.give("b", &[&file]);
        world.settle().await;
        assert!(world.status("a").leader);
        assert_eq!((world.states("a", "t"), world.states("b", "t")), (vec![Parked; 2], vec![Running; 2]));
    });
}

#[test]
fn p3_a_member_parks_what_it_cannot_build_and_goes_on_with_the_rest() {
    simulate(1, async |world| {
        world.start_all(&["a", "b"]).await;
        world.feed("t", 20).await;
        world.feed("u", 20).await;
        world.give_all(&pipeline("u").file()).await;
        world.give("b", &[&pipeline("t").file()]);
        world.assert_exact("u").await;
        assert_eq!(world.state("a", "t"), Some(TopologyState::Parked));
        assert_eq!(world.states("a", "u"), [Running; 2]);
    });
}

#[test]
fn p4_a_definition_starts_its_parked_tasks_without_a_rebalance() {
    simulate(1, async |world| {
        world.settings.workers = 2;
        let file = pair(world).await;
        world.give("a", &[&file]);
        world.settle().await;
        let generation = world.generation();
        world.give("b", &[&file]);
        world.pass(PARK_TIMEOUT * 2).await;
        assert_eq!(world.states("b", "t"), [Running; 2]);
        assert_eq!((world.generation(), world.status("b").rebalances_requested), (generation, 0));
        assert!(world.has_logged("b: unparked 2 tasks of `t` without a rebalance"));
        world.assert_exact("t").await;
    });
}

#[test]
fn p5_definitions_with_no_parked_task_share_one_rebalance() {
    simulate(1, async |world| {
        world.settings.workers = 2;
        let file = pair(world).await;
        world.feed("u", 1).await;
        let generation = world.generation();
        world.give("b", &[&file, &pipeline("u").file()]);
        world.settle().await;
        assert_eq!((world.generation(), world.status("b").rebalances_requested), (generation + 1, 1));
        assert_eq!((world.states("b", "t"), world.states("b", "u")), (vec![Running; 2], vec![Running; 2]));
    });
}

#[test]
fn p6_tasks_parked_too_long_move_and_come_back_only_with_the_file() {
    simulate(1, async |world| {
        let file = pair(world).await;
        world.give("a", &[&file]);
        world.pass(PARK_TIMEOUT - Duration::from_secs(1)).await;
        assert_eq!(world.states("b", "t"), [Parked; 2]);
        world.pass(Duration::from_secs(2)).await;
        assert_eq!((world.states("a", "t"), world.states("b", "t")), (vec![Running; 4], vec![]));

        world.start_all(&["c"]).await;
        assert_eq!(world.states("a", "t"), [Running; 4]);
        world.give("b", &[&file]);
        world.assert_exact("t").await;
        assert_eq!(world.states("b", "t"), [Running; 2]);
    });
}

#[test]
fn p7_a_removed_topology_parks_then_leaves_and_resumes_when_it_is_added_again() {
    simulate(1, async |world| {
        let file = pair(world).await;
        world.give_all(&file).await;
        let generation = world.generation();
        world.take("b", "t");
        world.feed("t", 20).await;
        world.settle().await;
        assert_eq!((world.states("a", "t"), world.states("b", "t")), (vec![Running; 2], vec![Parked; 2]));
        world.give("b", &[&file]);
        world.assert_exact("t").await;
        assert_eq!(world.generation(), generation);

        world.take("a", "t");
        world.take("b", "t");
        world.feed("t", 20).await;
        world.pass(PARK_TIMEOUT * 2).await;
        assert_eq!((world.state("a", "t"), world.states("a", "t")), (Some(TopologyState::Removed), vec![]));
        world.give_all(&file).await;
        world.assert_exact("t").await;
    });
}

#[test]
fn p8_adding_and_removing_a_topology_disturbs_no_task_of_another() {
    simulate(1, async |world| {
        let file = pair(world).await;
        world.give_all(&file).await;
        // A task that was opened again would have counted from zero.
        let tasks = |world: &World| ["a", "b"].map(|host| world.status(host).topology("t").unwrap().tasks.clone());
        let before = tasks(world);
        world.feed("u", 20).await;
        world.give_all(&pipeline("u").file()).await;
        world.take("a", "u");
        world.take("b", "u");
        world.pass(PARK_TIMEOUT * 2).await;
        assert_eq!(tasks(world), before);
    });
}

#[test]
fn p9_a_file_that_arrives_at_any_moment_of_a_rebalance_is_not_missed() {
    for millis in (0..120).step_by(4) {
        simulate(millis, async |world| {
            let file = pair(world).await;
            world.network.0.lock().max_delay_ms = 10;
            world.feed("u", 1).await;
            world.give("a", &[&pipeline("u").file()]);
            sleep(Duration::from_millis(millis)).await;
            world.give("b", &[&file]);
            world.settle().await;
            assert_eq!(world.states("b", "t"), [Running; 2]);
        });
    }
}

#[test]
fn p9_a_file_that_arrives_as_its_tasks_time_out_is_not_missed() {
    for millis in (0..120).step_by(8) {
        simulate(millis, async |world| {
            let file = pair(world).await;
            world.network.0.lock().max_delay_ms = 10;
            world.give("a", &[&file]);
            world.until("a request", |world| world.status("b").rebalances_requested == 1).await;
            sleep(Duration::from_millis(millis)).await;
            world.give("b", &[&file]);
            world.assert_exact("t").await;
            assert_eq!(world.states("b", "t"), [Running; 2]);
        });
    }
}

#[test]
fn a_topology_waits_for_its_topic_without_rebalancing_again() {
    simulate(1, async |world| {
        world.start_all(&["a"]).await;
        world.give_all(&pipeline("t").file()).await;
        let generation = world.generation();
        world.pass(PARK_TIMEOUT * 2).await;
        assert_eq!((world.state("a", "t"), world.generation()), (Some(TopologyState::Waiting), generation));
        world.create("t-in").await;
        world.until("the start", |world| world.state("a", "t") == Some(TopologyState::Running)).await;
        world.assert_exact("t").await;
    });
}

#[test]
fn a_topic_that_one_flow_writes_and_another_reads_is_created() {
    simulate(1, async |world| {
        world.start_all(&["a"]).await;
        world.feed("t", 20).await;
        let text = "{name: t, sources: {in: {topic: t-in}, mid: {topic: t-mid}},
                     flows: {first: {from: in, to: t-mid}, second: {from: mid, to: t-copy}}}";
        world.give_all(&compiled(text.into())).await;
        assert_eq!(world.copied("t").await, 20);
    });
}

#[test]
fn two_hundred_topologies_all_start_though_some_arrive_during_a_rebalance() {
    simulate(1, async |world| {
        pair(world).await;
        let text =
            |n| format!("{{name: t{n}, sources: {{in: {{topic: t-in}}}}, flows: {{all: {{from: in, to: t-copy}}}}}}");
        let files: Vec<_> = (0..200).map(|n| compiled(text(n))).collect();
        for some in files.chunks(20) {
            ["a", "b"].into_iter().for_each(|host| world.give(host, &some.iter().collect::<Vec<_>>()));
            sleep(Duration::from_millis(7)).await;
        }
        world.settle().await;
        assert_eq!(world.copied("t").await, 200 * 20);
    });
}
