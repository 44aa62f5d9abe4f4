//! Crashes, stalls, lost commits, and topics that misbehave.

use super::link::CommitFault;
use super::pipeline::{compiled, pipeline};
use super::*;
use anabranch_log::Log;
use anabranch_types::{Offset, Partition, Topic};

/// Cuts `b` off with work under way, lets `a` take over, and lets `b` go on. Returns what is wrong with the output.
async fn stall_beyond_the_session(world: &mut World, after: Duration) -> Option<String> {
    world.run_on(&["a", "b"]).await;
    world.feed("t", 20).await;
    sleep(after).await;
    world.link("b").cut();
    world.until("the takeover", |world| world.states("a", "t") == [TaskState::Running; 4]).await;
    world.pass(Duration::from_millis(200)).await;
    world.link("b").mend();
    world.feed("t", 20).await;
    world.settle().await;
    world.flaw("t", 0).await
}

#[test]
fn f1_a_fenced_worker_drops_its_tasks_and_rejoins() {
    for millis in 0..10 {
        simulate(millis, async |world| {
            assert_eq!(stall_beyond_the_session(world, Duration::from_millis(millis)).await, None);
            assert!(world.has_logged("b: worker 0 dropped its 2 tasks and rejoins"));
            assert_eq!(world.states("b", "t"), [TaskState::Running; 2]);
        });
    }
}

#[test]
fn a1_a_member_whose_subscription_the_leader_cannot_read_gives_up_its_tasks_and_says_why() {
    simulate(1, async |world| {
        world.run_on(&["a", "b"]).await;
        world.link("b").is_newer.store(true, std::sync::atomic::Ordering::Relaxed);
        world.context("b").instance.update(anabranch_runtime::InstanceState::start_round);
        world.until("the takeover", |world| world.states("a", "t") == [TaskState::Running; 4]).await;
        assert!(world.has_logged("dropped its 2 tasks") && world.has_logged("if it runs an older release, upgrade it"));
        world.feed("t", 20).await;
        world.link("b").is_newer.store(false, std::sync::atomic::Ordering::Relaxed);
        world.until("its return", |world| world.states("b", "t") == [TaskState::Running; 2]).await;
        world.assert_exact("t").await;
    });
}

#[test]
fn without_the_fence_a_stalled_worker_commits_twice() {
    let is_flawed = |millis| {
        simulate(millis, async |world| {
            world.network.0.lock().drops_fences = true;
            stall_beyond_the_session(world, Duration::from_millis(millis)).await.is_some()
        })
    };
    assert!((0..10).any(is_flawed));
}

#[test]
fn f1_a_fence_refused_during_a_rebalance_is_no_migration() {
    simulate(1, async |world| {
        world.run_on(&["a", "b"]).await;
        world.network.0.lock().max_delay_ms = 8;
        for _ in 0..100 {
            world.feed("t", 2).await;
            world.context("b").instance.update(anabranch_runtime::InstanceState::start_round);
            world.tick().await;
        }
        world.assert_exact("t").await;
        assert!(world.network.0.lock().refused_fences > 0 && !world.has_logged("dropped its"));
    });
}

#[test]
fn f1_a_static_member_that_missed_a_round_drops_its_tasks() {
    simulate(1, async |world| {
        // Long enough for a round to end without `b`, which the group then keeps.
        world.session_timeout = Duration::from_secs(300);
        world.settings.is_static = true;
        world.run_on(&["a", "b"]).await;
        let generation = world.generation();
        world.link("b").joins[0].close();
        world.context("a").instance.update(anabranch_runtime::InstanceState::start_round);
        world.until("a round without `b`", |world| world.generation() > generation).await;
        world.feed("t", 20).await;
        world.link("b").joins[0].open();
        world.assert_exact("t").await;
        assert!(
            world.has_logged("b: worker 0 dropped its 2 tasks and rejoins, with nothing lost: it missed a rebalance")
        );
    });
}

#[test]
fn f4_a_refused_output_stops_only_its_own_tasks_which_recover() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        let neighbour = pipeline("t").file().document().text.replace("name: t", "name: u").replace("to: t-", "to: u-");
        world.network.0.lock().forbidden.insert(Topic::new("u-copy"));
        world.give_all(&compiled(neighbour)).await;
        world.assert_exact("t").await;
        let failed = world.status("a").topology("u").unwrap().clone();
        assert_eq!(failed.error.unwrap(), "u/in/0: writing to topic `u-copy` is not allowed");
        assert_eq!(world.copied("u").await, 0);

        world.network.0.lock().forbidden.clear();
        world.until("a retry", |world| world.state("a", "u") == Some(TopologyState::Running)).await;
        world.settle().await;
        assert_eq!(world.copied("u").await, 30);
    });
}

#[test]
fn f4_a_bad_record_stops_only_its_own_task() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        world.feed("u", 20).await;
        world.append("u-in", vec![(0, "{".into())]).await;
        world.feed("u", 20).await;
        world.give_all(&pipeline("u").file()).await;
        world.assert_exact("t").await;
        assert_eq!((world.state("a", "u"), world.copied("u").await), (Some(TopologyState::Failed), 30));
    });
}

#[test]
fn f4_a_bad_record_after_more_input_than_a_task_keeps_is_found_by_fetching_again() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        world.create("u-in").await;
        let file = "{name: u, sources: {in: {topic: u-in}}, flows: {f: {from: in, steps: [map: value + 1], to: out}}}";
        world.give_all(&compiled(file.into())).await;

        // While the first record's commit is held up, the rest all falls into one epoch.
        world.link("a").commits.close();
        let large = format!("1{}", " ".repeat(400 << 10));
        for value in ["1", &large, "{"] {
            world.append("u-in", vec![(0, value.into())]).await;
            world.pass(Duration::from_millis(200)).await;
        }
        world.link("a").commits.open();
        world.settle().await;
        assert!(world.has_logged("task u/in/0 failed: topic `u-in` partition 0 offset 2"));
        assert_eq!(world.records("out").await.concat().len(), 2);
    });
}

#[test]
fn f4_an_output_that_is_deleted_stops_only_its_own_tasks_which_make_it_again() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        world.feed("u", 20).await;
        world.give_all(&pipeline("u").file()).await;
        let id = world.context("a").metadata.describe(vec![Topic::new("u-copy")]).await.unwrap()[0].id;
        world.log.delete_topics(&[(Topic::new("u-copy"), id)]).await.unwrap();
        world.feed("u", 20).await;
        world.assert_exact("t").await;
        assert!(world.has_logged("task u/in/0 failed") && !world.has_logged("task t/"));
        world.until("a retry", |world| world.state("a", "u") == Some(TopologyState::Running)).await;
        world.settle().await;
        assert_eq!(world.copied("u").await, 20);
    });
}

#[test]
fn f4_a_neighbour_commits_while_another_topology_is_throttled_through_its_backlog() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        world.feed("u", 1000).await;
        let throttled =
            pipeline("u").file().document().text.replace("name: u", "name: u, settings: {max_records_per_second: 100}");
        world.give("a", &[&compiled(throttled)]);
        for _ in 0..20 {
            world.feed("t", 5).await;
            world.pass(Duration::from_millis(200)).await;
            assert_eq!(world.flaw("t", 0).await, None);
        }
        assert!((300..=430).contains(&world.copied("u").await), "four seconds of simulated time");
        world.assert_exact("u").await;
    });
}

#[test]
fn f4_a_neighbour_commits_while_another_topology_restores() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        world.feed("u", 20).await;
        world.give_all(&pipeline("u").file()).await;
        world.stop("a").await;
        world.lose_disk("a");
        world.network.0.lock().unreadable.insert(Topic::new("app.u.count.changelog"));
        world.start("a").await;
        world.until("the restore", |world| world.states("a", "u").contains(&TaskState::Restoring)).await;
        world.feed("t", 20).await;
        world.pass(Duration::from_secs(1)).await;
        assert_eq!((world.flaw("t", 0).await, world.state("a", "u")), (None, Some(TopologyState::Starting)));

        // A removal does not wait for the restore either.
        world.take("a", "u");
        world.until("its tasks to close", |world| world.context("a").instance.lock().has_closed(&Name::new("u"))).await;
        world.network.0.lock().unreadable.clear();
        world.give("a", &[&pipeline("u").file()]);
        world.assert_exact("u").await;
    });
}

#[test]
fn f5_a_commit_with_an_unknown_or_failed_outcome_takes_effect_once() {
    for fault in [CommitFault::Lost, CommitFault::ReplyLost, CommitFault::Failed] {
        simulate(1, async |world| {
            world.run_on(&["a", "b"]).await;
            for _ in 0..3 {
                world.link("b").commit_faults.lock().push(fault);
                world.assert_exact("t").await;
                assert!(world.link("b").commit_faults.lock().is_empty());
            }
            assert_eq!(world.has_logged("dropped its"), !matches!(fault, CommitFault::Failed));
        });
    }
}

#[test]
fn f5_a_crash_at_any_moment_loses_and_repeats_nothing() {
    for millis in 0..20 {
        simulate(millis, async |world| {
            world.run_on(&["a"]).await;
            world.feed("t", 20).await;
            sleep(Duration::from_millis(millis)).await;
            world.crash("a");
            world.start("a").await;
            world.assert_exact("t").await;
        });
    }
}

#[test]
fn f6_a_source_that_grows_gets_new_tasks_unless_state_is_placed_by_it() {
    simulate(1, async |world| {
        world.network.0.lock().shrunk.insert(Topic::new("t-in"), 1);
        let keyed = "{name: u, sources: {in: {topic: t-in}}, flows: {f: {from: in, to: u-counts,
                      steps: [filter: key != null, aggregate: {id: count, fields: {n: count()}}]}}}";
        world.give("a", &[&compiled(keyed.into())]);
        world.create("t-copy").await;
        world.run_on(&["a"]).await;
        assert_eq!(world.copied("t").await, 10);

        world.network.0.lock().shrunk.clear();
        world.until("the new task", |world| world.tasks("a", "t").len() == 3).await;
        world.assert_exact("t").await;
        let error = world.status("a").topology("u").unwrap().error.clone().unwrap();
        assert!(error.contains("topic `t-in` has grown from 1 to 2 partitions"), "{error}");
        assert!(world.ask("a", "u", ControlAction::Reset(None)).await);
        assert_eq!(world.states("a", "u"), [TaskState::Running; 2]);
    });
}

#[test]
fn f6_a_topic_that_was_made_anew_is_reported() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        let id = world.context("a").metadata.describe(vec![Topic::new("t-in")]).await.unwrap()[0].id;
        world.log.delete_topics(&[(Topic::new("t-in"), id)]).await.unwrap();
        world.feed("t", 100).await;
        world.until("the report", |world| world.has_logged("topic `t-in` was deleted and made again")).await;
        world.settle().await;
        assert_eq!((world.state("a", "t"), world.copied("t").await), (Some(TopologyState::Failed), 20));
    });
}

#[test]
fn f6_input_that_expired_unread_is_reported_until_it_is_skipped() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        world.stop("a").await;
        world.feed("t", 20).await;
        world.log.trim(&[(Partition::new(&Topic::new("t-in"), 0), Offset(15))]).await.unwrap();
        world.start_all(&["a"]).await;
        assert!(world.has_logged("now starts at offset 15, and the records from offset 10 were deleted unread"));
        assert_eq!(world.copied("t").await, 30);
        assert!(world.ask("a", "t", ControlAction::Skip).await);
        world.settle().await;
        assert_eq!((world.state("a", "t"), world.copied("t").await), (Some(TopologyState::Running), 35));
    });
}

#[test]
fn f7_losing_the_state_directory_loses_nothing() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        world.crash("a");
        world.lose_disk("a");
        world.start("a").await;
        world.assert_exact("t").await;
    });
}

#[test]
fn a_clean_stop_hands_over_without_waiting_for_the_session() {
    simulate(1, async |world| {
        world.run_on(&["a", "b"]).await;
        world.feed("t", 20).await;
        let began = Instant::now();
        world.stop("a").await;
        world.until("the takeover", |world| world.states("b", "t") == [TaskState::Running; 4]).await;
        assert!(began.elapsed() < SESSION_TIMEOUT / 4, "simulated time");
        world.assert_exact("t").await;
    });
}
