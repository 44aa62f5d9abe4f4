//! Rebuilds that are started, cancelled and replaced under random faults, by files that arrive in any order. Whatever
//! happens, once all instances hold the same file they end at its answer.

use super::super::link::CommitFault;
use super::super::random::seeds;
use super::checks::{assert_same_rows, row_topics};
use super::random_files::RandomFile;
use super::*;

const HOSTS: [&str; 3] = ["a", "b", "c"];
const STEPS: usize = 30;
/// In 111, an instance that was cut off creates a deleted topic again. In 177, a leader fails to delete one. In
/// 388, every copy of the new file is lost after the switch. In 613, a switch begins while a `dedupe` waits for a partition.
/// In 1333, the topic that is created again is of a removed step. In 3113, the old file is lost with records on their
/// way to a kept join.
const QUICK_SEEDS: [u64; 10] = [0, 1, 2, 3, 111, 177, 388, 613, 1333, 3113];

struct Schedule {
    random: Rng,
    /// Every version of the file so far. Hosts get the last when it suits them.
    versions: Vec<(RandomFile, Topology)>,
    /// The files that each host has saved on its disk.
    saved: BTreeMap<&'static str, Vec<Topology>>,
}

#[test]
fn b8_rebuilds_end_at_the_last_file_through_crashes_stalls_and_lost_disks() {
    for seed in seeds(QUICK_SEEDS) {
        in_empty_shop(seed, run);
    }
}

#[test]
fn a_seed_replays_the_same_rebuilds() {
    let mut traces = Vec::new();
    for _ in 0..2 {
        in_empty_shop(3, async |shop| {
            run(shop).await;
            traces.push(shop.trace.clone());
        });
    }
    assert_eq!(traces[0], traces[1]);
}

async fn run(shop: &mut Shop<'_>) {
    let mut random = shop.random.fork();
    let first = RandomFile::new(&mut random, "on_edit: rebuild");
    let file = first.compile();
    shop.is_disordered = first.is_disordered;
    shop.network.0.lock().max_delay_ms = *random.choice(&[1, 5, 40]).unwrap();
    shop.settings =
        Settings { workers: 1, standbys: random.u32(0..3), max_warmups: random.usize(0..3), is_static: random.bool() };
    shop.open(&HOSTS[..random.usize(2..=3)], &file).await;

    let saved = shop.running().into_iter().map(|host| (host, vec![file.clone()])).collect();
    let mut schedule = Schedule { random, versions: vec![(first, file)], saved };
    for _ in 0..STEPS {
        schedule.step(shop).await;
        shop.trade(schedule.random.u64(0..6)).await;
        schedule.wait(shop).await;
    }
    schedule.converge(shop).await;
}

impl Schedule {
    async fn step(&mut self, shop: &mut Shop<'_>) {
        let host = self.random.choice(HOSTS).unwrap();
        let is_running = shop.host(host).running.is_some();
        let random = &mut self.random;
        match random.u8(0..24) {
            0..=3 => {
                let mut file = self.versions.last().unwrap().0.clone();
                file.edit_steps(random);
                let compiled = file.compile();
                shop.record(format_args!("the file is now:\n{}", compiled.document().text));
                self.versions.push((file, compiled));
                self.spread(shop, host);
            }
            // The version before the last cancels a build, or undoes it.
            4 | 5 => {
                let earlier = self.versions.len().saturating_sub(random.usize(2..4));
                self.versions.push(self.versions[earlier].clone());
                self.spread(shop, host);
            }
            6..=8 => self.give(shop, host, self.versions.len() - 1),
            9 => {
                let late = random.usize(..self.versions.len());
                self.give(shop, host, late);
            }
            _ if !is_running => self.start(shop, host).await,
            10 | 11 => shop.crash(host),
            12 => shop.stop(host).await,
            13..=16 if shop.link(host).is_cut() => {
                shop.record(format_args!("mend {host}"));
                shop.link(host).mend();
            }
            13 | 14 => {
                shop.record(format_args!("cut {host}"));
                shop.link(host).cut();
            }
            15..=17 => {
                let fault = random.choice([CommitFault::Lost, CommitFault::ReplyLost, CommitFault::Failed]).unwrap();
                shop.record(format_args!("the next commit of {host} meets the fault {fault:?}"));
                shop.link(host).commit_faults.lock().push(fault);
            }
            18 | 19 => {
                shop.crash(host);
                self.start(shop, host).await;
            }
            20 => {
                shop.record(format_args!("the first worker of {host} is stuck"));
                shop.link(host).workers[0].close();
                shop.observe(Duration::from_secs(*random.choice(&[1, 1, 3, 36]).unwrap())).await;
                shop.link(host).workers[0].open();
            }
            _ => {
                let actions =
                    [ControlAction::Pause, ControlAction::Resume, ControlAction::Resume, ControlAction::Restart];
                let action = random
                    .choice(actions)
                    .filter(|_| random.u8(..3) > 0)
                    .unwrap_or(ControlAction::Rebuild { force: false });
                drop(shop.begin_asking(host, "shop", action));
            }
        }
    }

    /// Lets some time pass. Some phases are far shorter than the faults, so at times it ends as a phase begins.
    async fn wait(&mut self, shop: &mut Shop<'_>) {
        if self.random.bool() {
            let longest = *self.random.choice(&[10, 100, 1000, 4000]).unwrap();
            return shop.observe(Duration::from_millis(self.random.u64(..longest))).await;
        }
        let (end, mut changes) = (Instant::now() + Duration::from_secs(2), self.random.u8(1..=4));
        while changes > 0 && Instant::now() < end {
            let before = shop.last_phase;
            shop.watch(Duration::from_millis(5)).await;
            changes -= u8::from(shop.last_phase != before);
        }
    }

    /// Gives the last version to `first`, and often to the others too.
    fn spread(&mut self, shop: &mut Shop<'_>, first: &'static str) {
        let is_for_all = self.random.bool();
        for host in HOSTS.into_iter().filter(|host| is_for_all || *host == first) {
            self.give(shop, host, self.versions.len() - 1);
        }
    }

    fn give(&mut self, shop: &mut Shop<'_>, host: &'static str, version: usize) {
        let file = &self.versions[version].1;
        shop.give(host, &[file]);
        if shop.host(host).running.is_some() {
            self.saved.entry(host).or_default().push(file.clone());
        }
    }

    async fn start(&mut self, shop: &mut Shop<'_>, host: &'static str) {
        if self.random.u8(..3) == 0 {
            shop.lose_disk(host);
            self.saved.remove(host);
        }
        shop.settings.workers = self.random.u16(1..=2);
        shop.start(host).await;

        // B8: as a real instance does, it finds on its disk the earlier file whose layout still runs.
        let running = shop.entry_on(host).map(|entry| entry.layout);
        let is_running = |file: &&Topology| Some(file.plan().layout_id()) == running;
        let (held, saved) = (shop.host(host).files.values().next().cloned(), self.saved.entry(host).or_default());
        if let Some(earlier) = saved.iter().rfind(is_running).filter(|_| held.iter().any(|held| !is_running(&held))) {
            shop.context(host).change_definitions(vec![DefinitionChange::Retire(earlier.plan().clone())]);
        }
        saved.extend(held);
    }

    async fn converge(&mut self, shop: &mut Shop<'_>) {
        shop.record("the faults end");
        for host in HOSTS {
            self.give(shop, host, self.versions.len() - 1);
            match shop.host(host).running {
                Some(_) => shop.link(host).mend(),
                None => self.start(shop, host).await,
            }
            shop.link(host).commit_faults.lock().clear();
        }
        // By then the requests that were held up have arrived, so none pauses the topology again.
        shop.observe(SESSION_TIMEOUT * 2).await;
        assert!(shop.ask("a", "shop", ControlAction::Resume).await);

        let (last, file) = self.versions.last().unwrap();
        shop.finish(file).await;
        shop.trade(20).await;
        shop.finish(file).await;
        shop.assert_events_once(last).await;
        for topic in row_topics(file) {
            let (mut found, expected) = (shop.table(&topic).await, table_of(&shop.fresh_run(file, &topic)));
            // B7: without the old file, nothing shows who wrote a row that the new version lacks, so that row stays.
            found.retain(|key, _| !shop.has_lost_old_file || expected.contains_key(key));
            assert_same_rows(&format!("`{topic}`"), &found, &expected);
        }
        shop.assert_nothing_left_over(file).await;

        let generation = shop.generation();
        shop.pass(PARK_TIMEOUT + SESSION_TIMEOUT).await;
        assert_eq!(shop.generation(), generation, "the group goes on rebalancing");
        assert_eq!(HOSTS.map(|host| shop.status(host).troubles.len()), [0; 3], "a trouble is never cleared");
    }
}
