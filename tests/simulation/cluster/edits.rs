//! Edits, and what an operator can ask for.

use super::pipeline::{Pipeline, compiled, pipeline};
use super::*;
use TaskState::{Failed, Parked, Paused, Running};
use anabranch_coordination::ResetTo;
use anabranch_types::Topic;

const PLAIN: Pipeline = Pipeline { name: "t", revision: 0, sums: false, ticks: false };
const SUMMING: Pipeline = Pipeline { sums: true, ..PLAIN };

async fn running(world: &mut World, file: Pipeline) {
    world.start_all(&["a", "b"]).await;
    world.feed("t", 20).await;
    world.give_all(&file.file()).await;
}

/// The same layout, in a file that does not allow state to be lost.
fn cautious(file: Pipeline) -> Topology {
    compiled(file.file().document().text.replace("allow", "refuse"))
}

fn layout_on(world: &World, host: &str) -> anabranch_types::LayoutId {
    world.context(host).catalog(|catalog| catalog.entry(&Name::new("t")).unwrap().layout)
}

#[test]
fn e3_numbers_sent_through_twenty_edits_come_out_once_with_no_rebalance() {
    simulate(1, async |world| {
        running(world, PLAIN).await;
        let generation = world.generation();
        for revision in 1..=20 {
            world.feed("t", 7).await;
            sleep(Duration::from_millis(u64::from(revision) % 7)).await;
            ["a", "b"].into_iter().for_each(|host| world.give(host, &[&Pipeline { revision, ..PLAIN }.file()]));
        }
        world.assert_exact("t").await;
        assert_eq!(world.generation(), generation);
        for records in world.read("t-copy").await {
            let revisions: Vec<_> = records.iter().map(|(_, value)| value["revision"].as_u64().unwrap()).collect();
            assert!(revisions.is_sorted() && revisions.last() == Some(&20), "{revisions:?}");
        }
    });
}

#[test]
fn e3_status_shows_each_instances_own_revision_until_they_agree() {
    simulate(1, async |world| {
        running(world, PLAIN).await;
        let (old, new) = (PLAIN.file(), Pipeline { revision: 1, ..PLAIN }.file());
        let shown = |world: &World| ["a", "b"].map(|host| world.status(host).topology("t").unwrap().revision.clone());
        let digest = |file: &Topology| Some(file.plan().revision().to_string());
        assert_ne!(digest(&old), digest(&new));
        world.give("a", &[&new]);
        world.assert_exact("t").await;
        assert_eq!(shown(world), [&new, &old].map(digest));
        world.give("b", &[&new]);
        assert_eq!(shown(world), [&new, &new].map(digest));
    });
}

#[test]
fn the_last_of_update_update_delete_wins() {
    simulate(1, async |world| {
        world.start_all(&["a"]).await;
        world.feed("t", 20).await;
        world.give_all(&PLAIN.file()).await;
        world.give("a", &[&Pipeline { revision: 1, ..PLAIN }.file()]);
        world.give("a", &[&SUMMING.file()]);
        world.take("a", "t");
        world.feed("t", 20).await;
        world.pass(PARK_TIMEOUT * 2).await;
        assert_eq!((world.copied("t").await, world.state("a", "t")), (20, Some(TopologyState::Removed)));
    });
}

#[test]
fn e6_a_new_layout_parks_where_its_file_is_missing_and_starts_when_it_comes() {
    simulate(1, async |world| {
        running(world, PLAIN).await;
        world.give("a", &[&SUMMING.file()]);
        world.feed("t", 20).await;
        world.settle().await;
        assert_eq!(world.state("b", "t"), Some(TopologyState::Outdated));
        assert!(world.states("b", "t").iter().all(|state| *state == Parked));
        let generation = world.generation();
        world.give("b", &[&SUMMING.file()]);
        world.assert_exact("t").await;
        assert_eq!((world.generation(), world.state("b", "t")), (generation, Some(TopologyState::Running)));
    });
}

#[test]
fn e6_a_running_instance_can_revert_and_one_that_starts_with_an_old_file_cannot() {
    simulate(1, async |world| {
        running(world, PLAIN).await;
        world.give_all(&SUMMING.file()).await;
        world.give("c", &[&PLAIN.file()]);
        world.start("c").await;
        world.pass(PARK_TIMEOUT * 3).await;
        assert_eq!(
            (world.state("c", "t"), layout_on(world, "c")),
            (Some(TopologyState::Outdated), SUMMING.file().plan().layout_id())
        );

        world.give("a", &[&PLAIN.file()]);
        world.settle().await;
        assert_eq!(layout_on(world, "c"), PLAIN.file().plan().layout_id());
        world.pass(PARK_TIMEOUT * 2).await;
        assert_eq!(
            (world.state("b", "t"), world.state("c", "t")),
            (Some(TopologyState::Outdated), Some(TopologyState::Running))
        );
        world.assert_exact("t").await;
    });
}

#[test]
fn e6_when_nobody_holds_the_wanted_layout_its_tasks_time_out_and_the_commonest_is_wanted() {
    simulate(1, async |world| {
        running(world, PLAIN).await;
        world.give("a", &[&SUMMING.file()]);
        world.settle().await;
        world.stop("a").await;
        world.settle().await;
        assert_eq!(world.states("b", "t"), [Parked; 6]);
        world.pass(PARK_TIMEOUT * 2).await;
        assert_eq!(world.states("b", "t"), [Running; 4]);
        world.assert_exact("t").await;
    });
}

/// Leaves 20 records unread in the repartition topic of `sum`, whose output is forbidden.
async fn with_backlog_in_sums(world: &mut World) {
    running(world, SUMMING).await;
    world.network.0.lock().forbidden.insert(Topic::new("t-sums"));
    world.feed("t", 20).await;
    world.settle().await;
    assert_eq!(world.latest("t-sums").await["all"], 20);
}

#[test]
fn e7_a_dropped_repartition_topic_is_drained_before_it_is_deleted() {
    simulate(1, async |world| {
        with_backlog_in_sums(world).await;
        ["a", "b"].into_iter().for_each(|host| world.give(host, &[&PLAIN.file()]));
        world.pass(Duration::from_secs(1)).await;
        world.feed("t", 20).await;
        assert_eq!(world.state("a", "t"), Some(TopologyState::Failed));
        world.network.0.lock().forbidden.clear();
        world.until("the switch", |world| layout_on(world, "a") == PLAIN.file().plan().layout_id()).await;
        world.assert_exact("t").await;
        assert_eq!(world.latest("t-sums").await["all"], 40, "all that was sent, and nothing after the edit");
        let left = Vec::from_iter(world.topics().await.into_iter().filter(|topic| topic.starts_with("app.t.sum.")));
        assert_eq!(left, ["app.t.sum.changelog"], "the state is kept in case the step returns");
    });
}

#[test]
fn e7_what_nobody_can_drain_is_lost_only_if_the_file_allows_it() {
    simulate(1, async |world| {
        with_backlog_in_sums(world).await;
        ["a", "b"].into_iter().for_each(|host| world.give(host, &[&PLAIN.file()]));
        world.pass(Duration::from_secs(1)).await;
        world.crash("a");
        world.crash("b");
        world.give("a", &[&cautious(PLAIN)]);
        world.start("a").await;
        world.pass(PARK_TIMEOUT * 3).await;
        let waiting = world.status("a").topology("t").unwrap().clone();
        assert!(waiting.tasks.is_empty() && waiting.error.unwrap().contains("`on_state_loss: allow`"));
        let generation = world.generation();
        world.pass(PARK_TIMEOUT * 3).await;
        assert_eq!(world.generation(), generation);
        world.give("a", &[&PLAIN.file()]);
        world.assert_exact("t").await;
    });
}

#[test]
fn e7_a_paused_topology_is_drained_after_its_resume_however_late_that_is() {
    simulate(1, async |world| {
        with_backlog_in_sums(world).await;
        assert!(world.ask("a", "t", ControlAction::Pause).await);
        world.network.0.lock().forbidden.clear();
        ["a", "b"].into_iter().for_each(|host| world.give(host, &[&PLAIN.file()]));
        world.pass(PARK_TIMEOUT * 3).await;
        assert!(world.context("a").instance.lock().arrival_of(&Name::new("t")).is_some(), "an add would have returned");
        assert!(world.ask("b", "t", ControlAction::Resume).await);
        world.until("the switch", |world| layout_on(world, "a") == PLAIN.file().plan().layout_id()).await;
        assert_eq!(world.latest("t-sums").await["all"], 40);
    });
}

#[test]
fn e9_the_leader_too_refuses_a_layout_that_would_lose_state() {
    simulate(1, async |world| {
        running(world, SUMMING).await;
        let regrouped = SUMMING.file().document().text.replace("by: {}", "by: value.k");
        let regrouped = regrouped.replace("name: t,", "name: t, on_edit: forward,");
        world.give("b", &[&compiled(regrouped.replace("allow", "refuse"))]);
        world.pass(PARK_TIMEOUT * 2).await;
        let refused = world.status("b").topology("t").unwrap().clone();
        let reason = refused.reason.unwrap();
        assert!(reason.contains("would lose the state of `sum` (what it is keyed by changes"), "{reason}");
        world.assert_exact("t").await;
        assert_eq!(world.latest("t-sums").await["all"], 30);

        world.give("b", &[&compiled(regrouped)]);
        world.until("the switch", |world| world.has_logged("deleted the state of `sum` in `t`")).await;
    });
}

#[test]
fn e9_turning_to_the_commonest_layout_keeps_the_state_of_the_steps_that_it_lacks() {
    simulate(1, async |world| {
        world.start_all(&["a", "b"]).await;
        world.feed("t", 20).await;
        world.give_all(&cautious(PLAIN)).await;
        world.give_all(&cautious(SUMMING)).await;
        world.assert_exact("t").await;
        for host in ["a", "b"] {
            world.stop(host).await;
        }
        world.give("b", &[&cautious(PLAIN)]);
        world.start("b").await;
        world.until("the old layout to run", |world| world.states("b", "t") == [Running; 4]).await;
        world.give("b", &[&cautious(SUMMING)]);
        world.assert_exact("t").await;
        assert_eq!(world.latest("t-sums").await["all"], 20);
    });
}

#[test]
fn e10_a_reset_to_latest_is_to_that_moment_even_if_no_task_runs() {
    simulate(1, async |world| {
        running(world, PLAIN).await;
        ["a", "b"].into_iter().for_each(|host| world.take(host, "t"));
        world.settle().await;
        world.feed("t", 7).await;
        assert!(world.ask("a", "t", ControlAction::Reset(Some(ResetTo::Latest))).await);
        world.feed("t", 5).await;
        world.give_all(&PLAIN.file()).await;
        assert_eq!(world.copied("t").await, 25);
    });
}

#[test]
fn e8_state_and_progress_outlive_edits_that_keep_the_signature_and_a_dropped_step_catches_up() {
    simulate(1, async |world| {
        running(world, SUMMING).await;
        for file in [Pipeline { ticks: true, ..SUMMING }, PLAIN, SUMMING] {
            world.give_all(&file.file()).await;
            world.until_edited("t").await;
            world.assert_exact("t").await;
        }
        assert_eq!(world.latest("t-sums").await["all"], 50);
    });
}

#[test]
fn e8_reordering_stateful_steps_and_sources_keeps_their_state() {
    let file = |[first, second]: [&str; 2]| {
        let source = |name| format!("{name}: {{topic: {name}-in}}");
        let fold = |id| format!("fold: {{id: seen-{id}, start: 0, update: state + 1, as: {id}}}");
        let (sources, steps) = ([first, second].map(source).join(", "), [first, second].map(fold).join(", "));
        compiled(format!(
            "{{name: both, sources: {{{sources}}},
              flows: {{f: {{from: [{first}, {second}], to: out, steps: [key_by: value.k, {steps}]}}}}}}"
        ))
    };
    simulate(1, async |world| {
        world.start_all(&["a", "b"]).await;
        world.create("t-in").await;
        world.create("u-in").await;
        for order in [["t", "u"], ["u", "t"]] {
            world.give_all(&file(order)).await;
            let runs = |world: &World, host| world.state(host, "both") == Some(TopologyState::Running);
            world.until("the layout to run", |world| runs(world, "a") && runs(world, "b")).await;
            world.feed("t", 10).await;
            world.feed("u", 10).await;
        }
        world.settle().await;
        let records = world.read("out").await.concat();
        for id in ["t", "u"] {
            let of_one_key = records.iter().filter(|(_, value)| value["k"] == 0);
            let mut seen: Vec<_> = of_one_key.map(|(_, value)| value[id].as_u64().unwrap()).collect();
            seen.sort_unstable();
            assert_eq!(seen, Vec::from_iter(1..=8), "as counted by `seen-{id}`");
        }
    });
}

#[test]
fn e10_a_pause_holds_on_every_instance_and_across_restarts() {
    simulate(1, async |world| {
        running(world, PLAIN).await;
        assert!(world.ask("b", "t", ControlAction::Pause).await);
        assert_eq!(world.states("b", "t"), [Paused; 2]);
        for host in ["a", "b"] {
            world.stop(host).await;
        }
        world.feed("t", 20).await;
        world.start_all(&["a", "b"]).await;
        assert_eq!((world.copied("t").await, world.state("a", "t")), (20, Some(TopologyState::Paused)));
        assert!(world.ask("a", "t", ControlAction::Resume).await);
        world.assert_exact("t").await;
    });
}

#[test]
fn e10_a_reset_empties_the_state_and_moves_the_inputs() {
    simulate(1, async |world| {
        running(world, PLAIN).await;
        assert!(world.ask("b", "t", ControlAction::Reset(None)).await);
        world.settle().await;
        assert_eq!((world.copied("t").await, world.flaw("t", 1).await), (40, None));

        assert!(world.ask("a", "t", ControlAction::Reset(Some(ResetTo::Latest))).await);
        world.settle().await;
        world.feed("t", 5).await;
        world.settle().await;
        assert_eq!(world.copied("t").await, 45);
        assert!(world.latest("t-counts").await.values().all(|count| *count == 1));
    });
}

#[test]
fn e10_a_purge_is_refused_while_anyone_knows_the_topology_and_then_leaves_nothing() {
    simulate(1, async |world| {
        running(world, SUMMING).await;
        world.take("a", "t");
        assert!(!world.ask("a", "t", ControlAction::Purge).await);
        world.take("b", "t");
        assert!(world.ask("a", "t", ControlAction::Purge).await);
        world.settle().await;
        assert!(!world.topics().await.iter().any(|topic| topic.starts_with("app.t.")));
        assert_eq!((world.state("a", "t"), world.state("b", "t")), (None, None));
        assert_eq!(world.context("a").progress.inputs_of(&Name::new("t")).await.unwrap(), []);
        world
            .until("the disks to be swept", |world| {
                world.hosts.values().all(|host| host.store.stored_states().is_empty())
            })
            .await;

        world.give_all(&PLAIN.file()).await;
        assert_eq!((world.copied("t").await, world.flaw("t", 1).await), (40, None));
    });
}

#[test]
fn a_failed_task_stops_at_its_record_until_that_is_skipped() {
    simulate(1, async |world| {
        running(world, PLAIN).await;
        world.append("t-in", vec![(0, "{".into())]).await;
        world.feed("t", 20).await;
        world.settle().await;
        assert!(world.has_logged("task t/in/0 failed: topic `t-in` partition 0 offset 10"));
        assert_eq!(world.copied("t").await, 30);

        assert!(world.ask("a", "t", ControlAction::Restart).await);
        world.settle().await;
        assert_eq!(
            [world.states("a", "t"), world.states("b", "t")].concat().iter().filter(|state| **state == Failed).count(),
            1
        );
        assert!(world.ask("b", "t", ControlAction::Skip).await);
        world.assert_exact("t").await;
    });
}

#[test]
fn a_skip_is_granted_wherever_the_task_has_failed_and_only_then() {
    simulate(1, async |world| {
        running(world, PLAIN).await;
        for partition in [0, 1] {
            assert!(!world.ask("a", "t", ControlAction::Skip).await);
            world.append("t-in", vec![(partition, "{".into())]).await;
            world.settle().await;
            assert!(world.ask("a", "t", ControlAction::Skip).await);
            world.assert_exact("t").await;
        }
        world.network.0.lock().forbidden.insert(Topic::new("t-copy"));
        world.feed("t", 2).await;
        world.until("the failure", |world| world.state("a", "t") == Some(TopologyState::Failed)).await;
        assert!(!world.ask("a", "t", ControlAction::Skip).await, "a refused output is no record to pass over");
    });
}

#[test]
fn e10_a_reset_to_a_time_outlasts_a_restart_and_a_new_layout() {
    simulate(1, async |world| {
        running(world, PLAIN).await;
        ["a", "b"].into_iter().for_each(|host| world.take(host, "t"));
        world.settle().await;
        let time = world.clock.now();
        world.feed("t", 10).await;
        assert!(world.ask("a", "t", ControlAction::Reset(Some(ResetTo::Time(time)))).await);
        for host in ["a", "b"] {
            world.stop(host).await;
        }
        world.give("a", &[&SUMMING.file()]);
        world.start_all(&["a"]).await;
        assert_eq!((world.copied("t").await, world.flaw_from("t", 1, &[20].into(), &[20].into()).await), (30, None));
    });
}

#[test]
fn e10_a_topology_that_never_ran_is_purged_once_nobody_knows_it() {
    simulate(1, async |world| {
        world.start_all(&["a", "b"]).await;
        world.give_all(&PLAIN.file()).await;
        let is_described = |world: &World| world.context("a").catalog(|catalog| catalog.describes(&Name::new("t")));
        world.take("a", "t");
        assert!(!world.ask("a", "t", ControlAction::Purge).await && is_described(world));
        world.take("b", "t");
        assert!(world.ask("a", "t", ControlAction::Purge).await && !is_described(world));
        world.feed("t", 20).await;
        world.give_all(&PLAIN.file()).await;
        world.assert_exact("t").await;
    });
}

#[test]
fn a_global_table_is_read_from_its_start() {
    simulate(1, async |world| {
        world.start_all(&["a"]).await;
        world.feed("rows", 2).await;
        world.tick().await;
        let start = world.clock.now();
        world.feed("rows", 2).await;
        world.feed("t", 4).await;
        let text = format!(
            "{{name: t, sources: {{in: {{topic: t-in}}}},
              tables: {{rows: {{topic: rows-in, global: true, key: value.n, start: {start}}}}},
              flows: {{f: {{from: in, to: out, steps: [lookup: {{table: rows, key: value.n, as: row}}, map: value.n]}}}}}}"
        );
        world.give_all(&compiled(text)).await;
        assert_eq!(Vec::from_iter(world.read("out").await.concat().into_iter().map(|(_, n)| n)), [2, 3]);
    });
}

#[test]
fn a_topology_with_a_broken_output_can_still_be_edited_and_removed() {
    simulate(1, async |world| {
        world.start_all(&["a"]).await;
        world.network.0.lock().forbidden.extend(["broken", "u-copy"].map(Topic::new));
        world.feed("t", 20).await;
        world.feed("u", 20).await;
        world.give("a", &[&compiled(PLAIN.file().document().text.replace("t-copy", "broken")), &pipeline("u").file()]);
        world.pass(PARK_TIMEOUT).await;
        world.give("a", &[&PLAIN.file()]);
        world.take("a", "u");
        world.assert_exact("t").await;
        assert_eq!((world.states("a", "t"), world.states("a", "u")), (vec![Running; 4], vec![Parked; 4]));
    });
}
