//! Random schedules. Whatever happens, once all instances hold the same files they run them, with exact output.

use std::ops::Range;

use super::link::CommitFault;
use super::pipeline::{Pipeline, pipeline};
use super::wipes::Wipes;
use super::*;
use anabranch_coordination::ResetTo;

const HOSTS: [&str; 3] = ["a", "b", "c"];
const NAMES: [&str; 2] = ["t", "u"];
const STEPS: usize = 40;
const QUICK_SEEDS: Range<u64> = 0..24;

/// `ANABRANCH_SEEDS=100..5000` runs others than the `quick` set.
pub fn seeds(quick: impl IntoIterator<Item = u64>) -> Vec<u64> {
    let Ok(text) = std::env::var("ANABRANCH_SEEDS") else { return Vec::from_iter(quick) };
    let (from, to) = text.split_once("..").expect("ANABRANCH_SEEDS is FROM..TO");
    Vec::from_iter(from.parse().unwrap()..to.parse().unwrap())
}

struct Schedule {
    random: fastrand::Rng,
    /// The latest file of each topology, which hosts get when it suits them.
    latest: [Pipeline; 2],
    wipes: [Wipes; 2],
}

#[test]
fn random_schedules_converge_with_exact_output() {
    for seed in seeds(QUICK_SEEDS) {
        simulate(seed, run);
    }
}

#[test]
fn a_seed_replays_the_same_trace() {
    let trace = || {
        simulate(7, async |world| {
            run(world).await;
            world.trace.clone()
        })
    };
    assert_eq!(trace(), trace());
}

async fn run(world: &mut World) {
    let mut schedule = Schedule {
        random: fastrand::Rng::with_seed(world.seed),
        latest: NAMES.map(pipeline),
        wipes: Default::default(),
    };
    let random = &mut schedule.random;
    world.network.0.lock().max_delay_ms = *random.choice(&[1, 5, 40]).unwrap();
    world.settings =
        Settings { workers: 1, standbys: random.u32(0..3), max_warmups: random.usize(0..3), is_static: random.bool() };
    for name in NAMES {
        world.feed(name, 5).await;
    }
    for _ in 0..STEPS {
        schedule.step(world).await;
        world.feed(schedule.random.choice(NAMES).unwrap(), schedule.random.u64(1..8)).await;
        let longest = *schedule.random.choice(&[10, 10, 100, 100, 1000, 4000]).unwrap();
        let pause = Duration::from_millis(schedule.random.u64(0..longest));
        if pause < TICK { sleep(pause).await } else { world.pass(pause).await }
    }
    schedule.converge(world).await;
}

impl Schedule {
    async fn step(&mut self, world: &mut World) {
        let (random, which) = (&mut self.random, usize::from(world.produced["t"].is_multiple_of(2)));
        let (host, latest) = (random.choice(HOSTS).unwrap(), &mut self.latest[which]);
        let is_running = world.host(host).running.is_some();
        match random.u8(0..24) {
            0..=4 => world.give(host, &[&latest.file()]),
            5 | 6 => {
                latest.revision = random.u32(0..3);
                world.give(host, &[&latest.file()]);
            }
            7..=9 => {
                (latest.sums, latest.ticks) = (random.bool(), random.bool());
                world.give(host, &[&latest.file()]);
            }
            10 => world.take(host, latest.name),
            _ if !is_running => {
                if random.u8(0..4) == 0 {
                    world.lose_disk(host);
                }
                world.settings.workers = random.u16(1..=2);
                world.start(host).await;
            }
            11 => world.crash(host),
            12 => world.stop(host).await,
            13..=15 if world.link(host).is_cut() => {
                world.record(format_args!("mend {host}"));
                world.link(host).mend();
            }
            13 | 14 => {
                world.record(format_args!("cut {host}"));
                world.link(host).cut();
            }
            15 | 16 => {
                let fault = random.choice([CommitFault::Lost, CommitFault::ReplyLost, CommitFault::Failed]).unwrap();
                world.link(host).commit_faults.lock().push(fault);
            }
            17 => {
                HOSTS.into_iter().for_each(|host| world.take(host, latest.name));
                self.wipes[which].ask(world, host, latest.name, ControlAction::Purge);
            }
            19 | 22 => {
                let (written_at, _) = *random.choice(&world.writes[latest.name]).unwrap();
                let places = [None, Some(ResetTo::Earliest), Some(ResetTo::Latest), Some(ResetTo::Time(written_at))];
                self.wipes[which].ask(world, host, latest.name, ControlAction::Reset(random.choice(places).unwrap()));
            }
            20 => {
                // Back within the session, so a static member is handed its old assignment.
                world.crash(host);
                if random.u8(0..3) == 0 {
                    world.lose_disk(host);
                }
                world.start(host).await;
            }
            21 => {
                let worker = random.usize(0..2);
                world.record(format_args!("worker {worker} of {host} is stuck"));
                world.link(host).workers[worker].close();
                sleep(Duration::from_secs(*random.choice(&[1, 1, 1, 36]).unwrap())).await;
                for _ in 0..random.u8(0..20) {
                    world.feed(latest.name, 1).await;
                    world.tick().await;
                }
                world.link(host).workers[worker].open();
            }
            _ => {
                let action =
                    random.choice([ControlAction::Pause, ControlAction::Resume, ControlAction::Restart]).unwrap();
                drop(world.begin_asking(host, latest.name, action));
            }
        }
    }

    async fn converge(&mut self, world: &mut World) {
        for host in HOSTS {
            world.give(host, &[&self.latest[0].file(), &self.latest[1].file()]);
            match world.host(host).running {
                Some(_) => world.link(host).mend(),
                None => world.start(host).await,
            }
        }
        let all_are = |world: &World, states: &[TopologyState]| {
            HOSTS.iter().all(|host| {
                NAMES.iter().all(|name| world.state(host, name).is_some_and(|state| states.contains(&state)))
            })
        };
        world.settle().await;
        world
            .until("the files to be taken up", |world| all_are(world, &[TopologyState::Running, TopologyState::Paused]))
            .await;
        for name in NAMES {
            assert!(world.ask("a", name, ControlAction::Resume).await);
        }
        world.until("every task to run", |world| all_are(world, &[TopologyState::Running])).await;
        world.settle().await;
        HOSTS.iter().for_each(|host| world.link(host).commit_faults.lock().clear());
        world.pass(SESSION_TIMEOUT + TICK).await;
        world.settle().await;

        // A reset to the end leaves old counts as the last, until each key has had a record.
        for name in NAMES {
            world.feed(name, 10).await;
        }
        let generation = world.generation();
        world.pass(PARK_TIMEOUT + SESSION_TIMEOUT).await;
        assert_eq!(world.generation(), generation, "the group goes on rebalancing");
        assert_eq!(HOSTS.map(|host| world.status(host).troubles.len()), [0; 3], "a trouble is never cleared");
        for (file, wipes) in self.latest.iter().zip(&mut self.wipes) {
            let tasks: Vec<_> = HOSTS.iter().flat_map(|host| world.states(host, file.name)).collect();
            assert_eq!(tasks, vec![TaskState::Running; 4 + 2 * usize::from(file.sums) + usize::from(file.ticks)]);
            assert_eq!(wipes.flaw(world, file.name).await, None);
        }
    }
}
