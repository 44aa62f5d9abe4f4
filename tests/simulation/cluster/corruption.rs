//! Local state that cannot be gone on from. Only its own task is rebuilt.

use std::fs;
use std::path::Path;

use super::*;
use anabranch_engine::state::State;
use anabranch_log::{Log, Position};
use anabranch_types::{Offset, Partition, Topic};

const TASK: &str = "t/count/0";
const HOUR: Duration = Duration::from_secs(3600);

fn changelog(task: &str) -> Partition {
    Partition::new(&Topic::new("app.t.count.changelog"), task.rsplit('/').next().unwrap().parse().unwrap())
}

impl World {
    fn corrupted(&self) -> Vec<&str> {
        self.trace.iter().filter_map(|line| line.split_once(" is corrupted")?.0.rsplit(' ').next()).collect()
    }

    /// The state of [`TASK`] on a host that is not running.
    async fn local_state(&mut self, name: &'static str) -> State {
        let info = self.log.describe_topics(&[changelog(TASK).topic]).await.unwrap().remove(0).unwrap();
        State::open(&self.host(name).store, (Name::new("t"), Name::new("count"), 0), info.id).unwrap()
    }

    /// Has every key written twice more, and deletes all of a changelog but the last time.
    async fn outrun(&mut self, task: &str) {
        self.feed("t", 20).await;
        self.pass(Duration::from_millis(300)).await;
        let end = self.offset(&changelog(task), Position::End).await;
        self.feed("t", 20).await;
        self.pass(Duration::from_millis(300)).await;
        self.log.trim(&[(changelog(task), end)]).await.unwrap();
    }

    async fn pass_hours(&mut self, hours: u32) {
        for _ in 0..hours {
            tokio::time::advance(HOUR).await;
            self.pass(2 * TICK).await;
        }
    }

    /// Opening a task again would set its count back.
    fn reads(&self, name: &str) -> BTreeMap<String, u64> {
        self.copies(name).into_iter().map(|task| (task.id, task.records_in)).collect()
    }
}

#[test]
fn f3_a_standby_whose_changelog_is_trimmed_past_it_is_rebuilt_alone() {
    simulate(1, async |world| {
        world.session_timeout = Duration::from_secs(20);
        world.settings.standbys = 1;
        world.run_on(&["a", "b"]).await;
        world.assert_exact("t").await;
        let (task, generation) = (world.in_role("b", TaskRole::Standby).remove(0), world.generation());
        let before = world.reads("b");
        world.link("b").cut();
        world.outrun(&task).await;
        world.link("b").mend();
        world.settle().await;
        assert_eq!((world.corrupted(), world.generation()), (vec![&*task], generation));
        let after = world.reads("b");
        assert_eq!(after["t/in/1"], before["t/in/1"] + 20);
        world.stop("a").await;
        world.assert_exact("t").await;
    });
}

#[test]
fn f3_a_disk_that_is_behind_the_start_of_one_changelog_keeps_the_rest() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        world.stop("a").await;
        world.add_host("b").await;
        world.settle().await;
        world.outrun(TASK).await;
        world.stop("b").await;
        world.start_all(&["a"]).await;
        world.assert_exact("t").await;
        assert_eq!(world.corrupted(), [TASK]);
        let whole = world.offset(&changelog("t/count/1"), Position::End).await;
        assert!(world.copy("a", "t/count/1").restored < whole.0 as u64);
    });
}

#[test]
fn f3_state_that_is_ahead_of_its_changelog_is_rebuilt() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        world.stop("a").await;
        let mut state = world.local_state("a").await;
        state.advance_to(Offset(1000)).and_then(|()| state.write()).unwrap();
        world.start_all(&["a"]).await;
        world.assert_exact("t").await;
        assert_eq!(world.corrupted(), [TASK]);
        assert!(world.has_logged("its state is at offset 1000"));
    });
}

#[test]
fn f3_an_unreadable_value_restarts_only_its_own_task() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        world.stop("a").await;
        let mut state = world.local_state("a").await;
        let (keys, offset) = (state.keys(&[], &[u8::MAX], 100).unwrap(), state.offset().unwrap());
        state.wipe().and_then(|()| state.observe_end(offset, world.clock.now())).unwrap();
        keys.iter().for_each(|key| state.restore(key, Some(&[u8::MAX; 3])));
        state.advance_to(offset).unwrap();

        world.start_all(&["a"]).await;
        let generation = world.generation();
        world.assert_exact("t").await;
        assert_eq!((world.corrupted(), world.generation()), (vec![TASK], generation));
        assert!(!world.has_logged("failed"));
        let (reads, restored) = (world.reads("a"), |task| world.copy("a", task).restored);
        assert_eq!((reads["t/in/0"], reads["t/in/1"], restored("t/count/1")), (5, 5, 0));
        assert_eq!(restored(TASK), offset.0 as u64);
    });
}

#[test]
fn f3_a_damaged_state_directory_is_rebuilt_while_other_instances_go_on() {
    fn scribble(dir: &Path) {
        for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() { scribble(&path) } else { fs::write(path, "scribbled over").unwrap() }
        }
    }
    simulate(1, async |world| {
        let dir = tempfile::tempdir().unwrap();
        world.host("a").store = Store::open(dir.path(), 8 << 20).unwrap();
        world.settings.is_static = true;
        world.run_on(&["a", "b"]).await;
        world.assert_exact("t").await;
        let (generation, before) = (world.generation(), world.reads("b"));
        world.stop("a").await;
        world.host("a").store.close();
        scribble(&dir.path().join("runs"));

        world.host("a").store = Store::open(dir.path(), 8 << 20).unwrap();
        world.start("a").await;
        world.assert_exact("t").await;
        assert!(world.copies("a").iter().any(|task| task.restored > 0));
        assert_eq!((world.generation(), world.reads("b")["t/in/1"]), (generation, before["t/in/1"] + 5));
    });
}

#[test]
fn f3_a_disk_that_missed_a_reset_is_rebuilt() {
    simulate(1, async |world| {
        world.run_on(&["a", "b"]).await;
        world.assert_exact("t").await;
        let task = world.in_role("b", TaskRole::Active).remove(0);
        world.stop("b").await;
        assert!(world.ask("a", "t", ControlAction::Reset(None)).await);
        // The new changelog grows past the old offset, so that only its id tells the two apart.
        for _ in 0..4 {
            world.feed("t", 10).await;
            world.settle().await;
        }
        assert_eq!(world.corrupted(), [""; 0], "a reset that it took part in is no news");

        world.start_all(&["b"]).await;
        world.feed("t", 10).await;
        world.settle().await;
        assert_eq!((world.corrupted(), world.flaw("t", 1).await), (vec![&*task], None));
        assert!(world.has_logged("its state is from an earlier topic"));
    });
}

#[test]
fn f3_state_that_has_not_followed_for_longer_than_tombstones_are_kept_is_rebuilt() {
    for (hours, rebuilt) in [(23, 0), (25, 1)] {
        simulate(1, async |world| {
            world.run_on(&["a", "b"]).await;
            // Its tasks stay open all the while, which must not pass for following.
            world.link("b").cut();
            world.until("the takeover", |world| world.states("a", "t") == [TaskState::Running; 4]).await;
            world.feed("t", 20).await;
            world.pass_hours(hours).await;
            world.link("b").mend();
            world.assert_exact("t").await;
            assert_eq!((world.corrupted().len(), world.has_logged("has not followed")), (rebuilt, rebuilt > 0));
            assert_eq!(world.states("b", "t"), [TaskState::Running; 2]);
        });
    }
}

#[test]
fn f3_copies_that_had_nothing_to_do_for_days_are_not_rebuilt() {
    simulate(1, async |world| {
        world.settings.standbys = 1;
        world.run_on(&["a", "b"]).await;
        world.assert_exact("t").await;
        world.pass_hours(50).await;
        world.assert_exact("t").await;
        world.crash("a");
        world.start("a").await;
        world.assert_exact("t").await;
        assert_eq!(world.corrupted(), [""; 0]);
    });
}

#[test]
fn the_state_of_a_task_that_has_moved_away_is_deleted_once_it_is_too_old_to_use() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        world.add_host("b").await;
        world.assert_exact("t").await;
        let on_disk = |world: &World| world.hosts["a"].store.stored_states().len();
        world.pass_hours(23).await;
        assert_eq!((on_disk(world), world.states("a", "t").len()), (2, 2));
        world.pass_hours(2).await;
        assert_eq!(on_disk(world), 1);
        world.stop("b").await;
        world.assert_exact("t").await;
        assert_eq!(world.corrupted(), [""; 0]);
    });
}

#[test]
fn the_state_of_a_topology_that_runs_nowhere_is_kept() {
    simulate(1, async |world| {
        world.run_on(&["a"]).await;
        world.take("a", "t");
        world.pass_hours(26).await;
        assert_eq!(world.host("a").store.stored_states().len(), 2);
    });
}
