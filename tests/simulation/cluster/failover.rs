//! Standbys, warm-ups, static members and stuck workers.

use super::pipeline::{compiled, pipeline};
use super::*;
use anabranch_coordination::Role;
use anabranch_log::{Log, MemberConfig, Recovery};
use anabranch_runtime::{InstanceState, TaskStatus};
use anabranch_types::batch::{BatchWriter, Compression, WireHeaders};
use anabranch_types::{Partition, Topic};

impl World {
    /// Starts the hosts one by one, and has them run `t` over some input.
    pub(super) async fn run_on(&mut self, hosts: &[&'static str]) {
        self.start_all(hosts).await;
        self.feed("t", 20).await;
        self.give_all(&pipeline("t").file()).await;
    }

    /// Starts a host that has the file already.
    pub(super) async fn add_host(&mut self, name: &'static str) {
        self.give(name, &[&pipeline("t").file()]);
        self.start(name).await;
    }

    /// Every copy of a task of `t` on a host.
    pub(super) fn copies(&self, name: &str) -> Vec<TaskStatus> {
        self.status(name).topology("t").map(|topology| topology.tasks.clone()).unwrap_or_default()
    }

    pub(super) fn copy(&self, name: &str, id: &str) -> TaskStatus {
        self.copies(name).into_iter().find(|task| task.id == id).unwrap_or_else(|| panic!("{name} lacks {id}"))
    }

    pub(super) fn in_role(&self, name: &str, role: TaskRole) -> Vec<String> {
        self.copies(name).into_iter().filter(|task| task.role == role).map(|task| task.id).collect()
    }

    /// Commits `records` to one partition.
    async fn write(&self, topic: &str, index: u32, mut records: BatchWriter) {
        let partition = Partition::new(&Topic::new(topic), index);
        let batches = Vec::from_iter(records.finish().into_iter().map(|batch| (partition.clone(), batch)));
        let mut writer = self.log.writer("feeder", STEP_TIMEOUT).await.unwrap();
        writer.append(&batches).await.unwrap();
        writer.commit(None).await.unwrap();
    }

    fn placement(&self) -> Vec<(&str, String, u16, TaskRole)> {
        let of = |name| self.copies(name).into_iter().map(move |task| (name, task.id, task.worker, task.role));
        self.running().into_iter().flat_map(of).collect()
    }
}

#[test]
fn a3_a_static_restart_moves_nothing_and_starts_no_round() {
    for (host, is_clean) in [("a", true), ("a", false), ("b", true), ("b", false)] {
        simulate(1, async |world| {
            world.settings = Settings { workers: 2, standbys: 1, is_static: true, ..world.settings };
            world.run_on(&["a", "b"]).await;
            let (generation, placement) = (world.generation(), format!("{:?}", world.placement()));
            if is_clean {
                world.stop(host).await
            } else {
                world.crash(host)
            }
            world.feed("t", 20).await;
            world.pass(SESSION_TIMEOUT / 4).await;
            world.start(host).await;
            world.pass(2 * SESSION_TIMEOUT).await;
            world.assert_exact("t").await;
            assert_eq!((world.generation(), format!("{:?}", world.placement())), (generation, placement));
            assert_eq!(world.state(host, "t"), Some(TopologyState::Running));
        });
    }
}

#[test]
fn a3_a_static_restart_with_other_files_or_standbys_is_heard() {
    simulate(1, async |world| {
        world.settings.is_static = true;
        world.run_on(&["a", "b"]).await;
        world.feed("u", 10).await;
        world.stop("b").await;
        world.give("b", &[&pipeline("u").file()]);
        world.start_all(&["b"]).await;
        assert_eq!(world.states("b", "u"), [TaskState::Running; 2]);

        world.stop("b").await;
        world.settings.standbys = 1;
        world.start_all(&["b"]).await;
        assert_eq!(world.in_role("a", TaskRole::Standby).len(), 1);
    });
}

#[test]
fn a3_a_restart_with_an_empty_disk_never_holds_a_task_twice() {
    simulate(1, async |world| {
        // Long enough for a round to end without the first worker.
        world.session_timeout = Duration::from_secs(300);
        world.settings = Settings { workers: 2, standbys: 1, is_static: true, ..world.settings };
        world.run_on(&["a"]).await;
        let task = world.copies("a").into_iter().find(|task| task.worker == 0 && task.id.contains("count")).unwrap().id;
        world.crash("a");
        world.lose_disk("a");
        world.start("a").await;
        world.link("a").joins[0].close();
        world.until("the standby", |world| world.in_role("a", TaskRole::Standby) == [task.clone()]).await;
        let generation = world.generation();

        world.link("a").joins[0].open();
        let granted = |instance: &InstanceState| -> Vec<_> {
            let tasks = instance.members.members().flat_map(|(worker, member)| {
                member.assigned().values().map(move |task| (task.id.to_string(), worker, task.role))
            });
            tasks.collect()
        };
        let has_joined = |instance: &InstanceState| !instance.members.member(0).assigned().is_empty();
        let copied = world
            .context("a")
            .instance
            .until(|instance| has_joined(instance).then(|| (instance.status(), granted(instance))));
        let (status, mut granted) = copied.await;
        granted.retain(|(id, ..)| *id == task);
        assert_eq!((status.generation, granted), (generation, vec![(task.clone(), 1, Role::Standby)]));

        world.assert_exact("t").await;
        let copy = world.copy("a", &task);
        assert_eq!((copy.role, copy.state, world.copies("a").len()), (TaskRole::Active, TaskState::Running, 4));
    });
}

#[test]
fn a_refused_commit_goes_on_when_the_group_gives_the_same_generation_again() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        let lost = world.generation() + 1;
        world.link("a").syncs.close();
        world.context("a").instance.update(InstanceState::start_round);
        world.pass(SESSION_TIMEOUT / 8).await;

        *world.link("a").lost_generation.lock() = Some(lost);
        let refused = world.network.0.lock().refused_fences;
        world.feed("t", 20).await;
        world.until("a refused commit", |world| world.network.0.lock().refused_fences > refused).await;
        world.link("a").syncs.open();
        world.assert_exact("t").await;
        assert_eq!(world.generation(), lost);
    });
}

#[test]
fn a_process_whose_instance_id_is_taken_stops() {
    simulate(1, async |world| {
        world.settings = Settings { workers: 2, is_static: true, ..world.settings };
        world.run_on(&["a", "b"]).await;
        let old = world.host("a").running.take().unwrap();
        world.lose_disk("a");
        world.feed("t", 20).await;
        world.start_all(&["a"]).await;
        let generation = world.generation();
        world.pass(2 * SESSION_TIMEOUT).await;
        world.assert_exact("t").await;
        assert_eq!(world.generation(), generation);
        let why = old.runtime.context.instance.lock().replaced_reason().unwrap().to_owned();
        assert!(why.starts_with("another process has joined as instance `a`"), "{why}");
        assert_eq!(old.futures.join_all().await.len(), 2, "its workers have ended");
    });
}

#[test]
fn a5_the_owner_works_on_while_a_new_instance_warms_up() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        world.add_host("b").await;
        world.link("b").changelog_ends.close();
        world.until("the warm-up", |world| world.in_role("b", TaskRole::Warmup).len() == 1).await;
        let task = world.in_role("b", TaskRole::Warmup).remove(0);
        let (generation, read) = (world.generation(), world.copy("a", &task).records_in);
        world.feed("t", 20).await;
        world.pass(2 * PARK_TIMEOUT).await;
        assert!(world.copy("a", &task).records_in > read);
        assert!(world.generation() <= generation + 1, "no round probes for progress");

        world.link("b").changelog_ends.open();
        world.assert_exact("t").await;
        assert_eq!(world.states("b", "t"), [TaskState::Running; 2]);
        assert!(world.in_role("b", TaskRole::Active).contains(&task));
    });
}

#[test]
fn a5_a_standby_is_promoted_in_place_as_soon_as_the_session_ends() {
    simulate(1, async |world| {
        world.settings.standbys = 1;
        world.run_on(&["a", "b"]).await;
        world.assert_exact("t").await;
        let standby = world.copy("b", &world.in_role("b", TaskRole::Standby)[0]);
        assert!(standby.restored > 0 && standby.restore_lag == Some(0), "{standby:?}");
        world.crash("a");
        world.pass(SESSION_TIMEOUT + Duration::from_millis(500)).await;
        let active = world.copy("b", &standby.id);
        assert_eq!((active.role, active.state), (TaskRole::Active, TaskState::Running));
        assert_eq!(active.restored, standby.restored, "it was opened again");
        world.assert_exact("t").await;
        assert!(!world.has_logged("corrupted"));
    });
}

#[test]
fn a5_standbys_run_the_tasks_of_a_static_member_that_lost_its_disk() {
    for workers in [1, 2] {
        simulate(1, async |world| {
            world.settings = Settings { workers, standbys: 1, is_static: true, ..world.settings };
            world.run_on(&["a", "b"]).await;
            world.assert_exact("t").await;
            world.crash("a");
            world.lose_disk("a");
            world.start("a").await;
            world.link("a").changelog_ends.close();
            world.until("the warm-up", |world| world.in_role("a", TaskRole::Warmup).len() == 1).await;
            world.assert_exact("t").await;

            world.link("a").changelog_ends.open();
            world.assert_exact("t").await;
            assert_eq!(world.states("a", "t"), [TaskState::Running; 2]);
        });
    }
}

#[test]
fn a5_a_warm_up_waits_for_its_global_tables() {
    let file = compiled(
        "{name: t, sources: {in: {topic: t-in}}, tables: {names: {topic: names, global: true}}, flows: {counts: {
           from: in, to: t-counts, steps: [aggregate: {id: count, by: value.k, fields: {n: count()}},
                                           changes, lookup: {table: names, key: key, as: name}]}}}"
            .into(),
    );
    simulate(1, async |world| {
        world.create("names").await;
        world.feed("t", 20).await;
        let mut row = BatchWriter::new(Compression::None, 1 << 20);
        row.push(world.clock.now(), Some(b"0"), Some(b"{}"), WireHeaders::default()).unwrap();
        world.write("names", 0, row).await;
        world.give("a", &[&file]);
        world.start_all(&["a"]).await;

        world.network.0.lock().unreadable.insert(Topic::new("names"));
        world.give("b", &[&file]);
        world.start("b").await;
        let waits = |task: &TaskStatus| (task.role, task.restore_lag) == (TaskRole::Warmup, Some(0));
        world.until("the changelog to be read", |world| world.copies("b").iter().any(waits)).await;
        world.pass(PARK_TIMEOUT).await;
        let task = world.copies("b").into_iter().find(waits).unwrap();
        assert_eq!((task.state, world.copy("a", &task.id).role), (TaskState::Restoring, TaskRole::Active));

        // Nothing but the table tells the copy of this.
        let table = world.context("b").globals.all().remove(0);
        table.set_loaded();
        world.until("the move", |world| world.copy("b", &task.id).role == TaskRole::Active).await;
    });
}

#[test]
fn f4_a_warm_up_that_fails_holds_up_no_other_topology() {
    simulate(1, async |world| {
        world.settings.max_warmups = 1;
        world.run_on(&["a"]).await;
        world.feed("u", 20).await;
        world.give_all(&pipeline("u").file()).await;
        for partition in 0..2 {
            let mut foreign = BatchWriter::new(Compression::None, 1 << 20);
            for _ in 0..20 {
                foreign.push(world.clock.now(), Some(b"key"), Some(b"foreign"), WireHeaders::default()).unwrap();
            }
            world.write("app.t.count.changelog", partition, foreign).await;
        }
        world.give("b", &[&pipeline("u").file()]);
        world.add_host("b").await;
        world.until("the other move", |world| world.states("b", "u") == [TaskState::Running; 2]).await;
        world.settle().await;

        let generation = world.generation();
        world.pass(4 * PARK_TIMEOUT).await;
        let failed = world.copy("b", &world.in_role("b", TaskRole::Warmup)[0]);
        assert_eq!((failed.state, world.generation()), (TaskState::Failed, generation));
        world.assert_exact("u").await;
    });
}

#[test]
fn a_files_own_number_of_standbys_takes_effect_when_it_is_edited() {
    let file = |standbys| {
        compiled(format!(
            "{{name: t, settings: {{standbys: {standbys}}}, sources: {{in: {{topic: t-in}}}}, flows: {{counts: {{
               from: in, to: t-counts, steps: [aggregate: {{id: count, by: value.k, fields: {{n: count()}}}}]}}}}}}"
        ))
    };
    simulate(1, async |world| {
        world.start_all(&["a", "b"]).await;
        world.feed("t", 20).await;
        for standbys in [1, 0, 1] {
            world.give_all(&file(standbys)).await;
            let follows = |task: &TaskStatus| task.role == TaskRole::Standby && task.state == TaskState::Running;
            assert_eq!(["a", "b"].map(|host| world.copies(host).into_iter().filter(follows).count()), [standbys; 2]);
        }
    });
}

#[test]
fn a_restore_runs_in_slices_beside_live_work_and_shows_its_progress() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        world.feed("u", 20).await;
        world.give_all(&pipeline("u").file()).await;
        world.take("a", "t");
        world.settle().await;
        let mut deletes = BatchWriter::new(Compression::None, 600_000);
        for _ in 0..24_000 {
            deletes.push(world.clock.now(), Some(&[b'x'; 1000]), None, WireHeaders::default()).unwrap();
        }
        world.write("app.t.count.changelog", 0, deletes).await;

        world.give("a", &[&pipeline("t").file()]);
        let progress = |world: &World| {
            let task = world.copy("a", "t/count/0");
            task.restore_lag.filter(|lag| *lag > 0 && task.restored > 0).map(|lag| (task.restored, lag))
        };
        world.until("the first slice", |world| progress(world).is_some()).await;
        let (before, copied) = (progress(world).unwrap(), world.copied("u").await);
        world.feed("u", 1).await;
        while world.copied("u").await == copied {
            assert!(progress(world).is_some(), "the neighbour waited for the restore");
            sleep(Duration::from_millis(1)).await;
        }
        let after = progress(world).unwrap();
        assert!(after.0 > before.0 && after.1 < before.1, "{before:?}, then {after:?}");
        world.assert_exact("t").await;
    });
}

#[test]
fn restores_fetch_in_turn_to_stay_within_the_memory_budget() {
    const NAMES: [&str; 3] = ["t", "u", "v"];
    simulate(1, async |world| {
        world.start_all(&["a"]).await;
        for name in NAMES {
            world.feed(name, 20).await;
            world.give_all(&pipeline(name).file()).await;
        }
        world.stop("a").await;
        world.lose_disk("a");
        world.network.0.lock().unreadable = NAMES.map(|name| Topic::new(format!("app.{name}.count.changelog"))).into();
        world.start("a").await;
        let restoring = |world: &World| {
            NAMES.iter().flat_map(|name| world.states("a", name)).filter(|state| *state == TaskState::Restoring).count()
        };
        world.until("the restores", |world| restoring(world) == 6).await;
        // Only the fetches that have been sent by now are never answered.
        world.tick().await;
        world.network.0.lock().unreadable.clear();
        world.pass(PARK_TIMEOUT).await;
        assert_eq!(restoring(world), 2, "the budget for input is two chunks");
    });
}

#[test]
fn the_leader_tells_when_the_groups_messages_outgrow_their_record() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        let (group, client_id) = ("app".into(), "large".into());
        let config = MemberConfig { group, client_id, instance_id: None, session_timeout: STEP_TIMEOUT };
        let mut member = world.log.clone().member(config);
        member.join(vec![u8::MAX; 1 << 20].into()).await.unwrap();
        world.until("the trouble", |world| !world.status("a").troubles.is_empty()).await;
        assert!(world.has_logged("cannot fit the group's messages in 1 MiB: those of 2 members take about"));
        member.leave().await.unwrap();
        world.until("its end", |world| world.status("a").troubles.is_empty()).await;
    });
}

#[test]
fn the_leader_ends_the_open_transaction_of_a_process_that_has_gone() {
    simulate(1, async |world| {
        world.run_on(&["a", "b"]).await;
        let config = world.context("b").config.clone();
        world.crash("b");
        let mut left_open = world.log.writer(&config.writer_id(config.worker_id(0)), STEP_TIMEOUT).await.unwrap();
        let mut batch = BatchWriter::new(Compression::None, 1 << 20);
        batch.push(world.clock.now(), None, Some(br#"{"n": 1}"#), WireHeaders::default()).unwrap();
        left_open.append(&[(Partition::new(&Topic::new("t-copy"), 1), batch.finish().remove(0))]).await.unwrap();

        world.until("the takeover", |world| world.states("a", "t") == [TaskState::Running; 4]).await;
        assert_eq!(left_open.commit(None).await.unwrap_err().recovery, Recovery::Fenced);
        world.assert_exact("t").await;
    });
}

#[test]
fn a7_a_standby_of_unknown_lag_runs_an_orphan_and_is_demoted_with_its_store_open() {
    simulate(1, async |world| {
        world.settings.standbys = 1;
        world.run_on(&["a"]).await;
        world.add_host("b").await;
        world.link("b").changelog_ends.close();
        world.until("the standby", |world| world.in_role("b", TaskRole::Standby).len() == 1).await;
        let task = world.in_role("b", TaskRole::Standby).remove(0);
        world.crash("a");
        world.add_host("c").await;
        world.link("c").changelog_ends.close();
        world.until("the warm-up", |world| world.in_role("c", TaskRole::Warmup) == [task.clone()]).await;

        world.link("b").changelog_ends.open();
        world.feed("t", 20).await;
        world.until("the stand-in to work", |world| world.copy("b", &task).records_in > 0).await;
        world.pass(SESSION_TIMEOUT).await;
        let stand_in = world.copy("b", &task);
        assert_eq!(stand_in.role, TaskRole::Active);

        world.link("c").changelog_ends.open();
        world.settle().await;
        assert_eq!(world.copy("c", &task).role, TaskRole::Active);
        let demoted = world.copy("b", &task);
        assert_eq!(demoted.role, TaskRole::Standby);
        assert!(demoted.records_in >= stand_in.records_in, "the counts start over when a task is opened");

        // What it has in memory must be as good as what it would have read from the disk.
        world.assert_exact("t").await;
        world.stop("c").await;
        world.assert_exact("t").await;
    });
}

#[test]
fn a_stuck_workers_tasks_move_to_its_sibling_and_it_rejoins_when_it_wakes() {
    for worker in [0, 1] {
        simulate(1, async |world| {
            world.settings.workers = 2;
            world.run_on(&["a"]).await;
            world.feed("t", 20).await;
            sleep(Duration::from_millis(5)).await;
            world.link("a").workers[worker].close();
            let on_sibling = |task: &TaskStatus| usize::from(task.worker) != worker && task.state == TaskState::Running;
            world.until("the takeover", |world| world.copies("a").into_iter().filter(on_sibling).count() == 4).await;
            world.assert_exact("t").await;
            assert_eq!(
                world.status("a").troubles,
                [format!("cannot use every worker: worker {worker} has been stuck for 30s")]
            );
            world.feed("u", 10).await;
            world.give_all(&pipeline("u").file()).await;
            world.assert_exact("u").await;

            world.link("a").workers[worker].open();
            world.until("its share", |world| world.copies("a").into_iter().filter(on_sibling).count() == 2).await;
            world.assert_exact("t").await;
            assert!(world.status("a").ready && world.status("a").troubles.is_empty());
        });
    }
}

#[test]
fn a_worker_that_gets_stuck_while_it_opens_its_tasks_holds_no_sibling_up() {
    for millis in (0..60).step_by(4) {
        simulate(millis, async |world| {
            world.settings.workers = 2;
            world.run_on(&["a"]).await;
            world.stop("a").await;
            world.start("a").await;
            sleep(Duration::from_millis(millis)).await;
            world.link("a").workers[1].close();
            sleep(Duration::from_secs(36)).await;
            world.assert_exact("t").await;
        });
    }
}
