//! Random scripts of edits, requests and failures during rebuilds.
//!
//! The runner checks A1 and A2 for every task and for every state after each command, and that nothing is deleted while a
//! task uses it. At the end all instances get the same file. The group must then run that file, and the log must have
//! nothing else of the topology (B9).

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::cluster::Cluster;
use crate::{commands, stored};
use anabranch_coordination::{Phase, Role, TopologyEntry};
use anabranch_types::Name;

/// The variable `SEEDS` asks for more.
const SEEDS: u64 = 60;
const EVENTS: usize = 50;
const INSTANCES: [&str; 3] = ["a", "b", "c"];

/// Among them are edits of every kind, and some that are refused.
const FILES: [&str; 9] = [
    "t.net reads=in first=seen repartition=total state=total to=out sums=net",
    "t.gross reads=in first=seen repartition=total state=total to=out sums=gross standbys=2",
    "t.mapped reads=in first=seen repartition=total state=total to=out sums=gross map=round",
    "t.remapped reads=in first=seen repartition=total state=total to=out sums=gross map=floor",
    "t.hourly reads=in first=seen repartition=total state=total to=out window=1h",
    "t.flat reads=in first=seen state=total to=out",
    "t.by-user reads=in first=seen repartition=users state=count,total keyed-by=user",
    "t.less reads=in first=seen",
    "t.all reads=in first=seen repartition=total state=total to=out filter=big on_edit=rebuild",
];

struct RandomRun {
    cluster: Cluster,
    random: fastrand::Rng,
    /// The commands so far.
    script: Vec<String>,
    /// The file that is being handed round.
    latest: &'static str,
}

#[test]
fn b8_b9_random_rebuilds_are_safe_end_at_the_last_file_and_leave_nothing_behind() {
    let mut phases = BTreeSet::new();
    let seeds = std::env::var("SEEDS").map_or(SEEDS, |count| count.parse().expect("a number of seeds"));
    for seed in 0..seeds {
        let random = fastrand::Rng::with_seed(seed);
        let mut run = RandomRun { cluster: Cluster::new(), random, script: Vec::new(), latest: "t.net" };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| run.play(&mut phases))) {
            eprintln!("# seed {seed}\n{}\n\n{:?}", run.script.join("\n"), run.entry());
            resume_unwind(panic);
        }
    }
    assert_eq!(phases.len(), 6, "the failures met only the phases {phases:?}");
}

impl RandomRun {
    fn play(&mut self, phases: &mut BTreeSet<Phase>) {
        self.run("topic in partitions=3");
        self.run("topic out partitions=2");
        FILES.iter().for_each(|file| self.run(format!("file {file}")));
        let (standbys, is_static) = (self.random.u8(0..2), self.random.bool());
        self.run(format!("start a workers=2 standbys={standbys}"));
        self.run(format!("start b c standbys={standbys} static={is_static}"));
        if self.random.bool() {
            self.run("deletions fail");
        }
        self.run("add a,b,c t.net");
        self.run("prepare");
        for _ in 0..EVENTS {
            self.disturb();
            phases.extend(self.entry().rebuild.map(|rebuild| rebuild.phase));
        }
        self.converge();
    }

    fn run(&mut self, line: impl Into<String>) {
        self.script.push(line.into());
        commands::run(&mut self.cluster, self.script.last().unwrap()).unwrap();
        self.cluster.assert_safe();
    }

    fn entry(&self) -> TopologyEntry {
        TopologyEntry::clone(self.cluster.catalog.entry(&Name::new("t")).unwrap())
    }

    fn running(&self) -> Vec<&'static str> {
        INSTANCES.into_iter().filter(|name| self.cluster.instances[*name].is_running).collect()
    }

    fn disturb(&mut self) {
        let running = self.running();
        let name = self.random.choice(&running).unwrap();
        match self.random.u8(0..30) {
            0..3 => {
                self.latest = self.random.choice(FILES).unwrap().split(' ').next().unwrap();
                self.run(format!("add {name} {}", self.latest));
            }
            3..7 => {
                let name = self.random.choice(INSTANCES).unwrap();
                self.run(format!("add {name} {}", self.latest));
            }
            7 if running.len() > 1 => self.run(format!("stop {name}")),
            7..10 => self.start_stopped(),
            10 => self.run(format!("fence {name}")),
            11 => self.run("wait 30s"),
            12 => {
                let requests = ["pause", "resume", "resume", "rebuild", "rebuild", "reset"];
                let request = self.random.choice(requests).unwrap();
                self.run(format!("request {name} {request} t"));
            }
            13 if self.cluster.instances[*name].files.contains_key("t") => self.run(format!("remove {name} t")),
            13 | 14 => {
                // The tasks there are slow to close.
                let tasks: Vec<_> = self.cluster.instances[*name].conditions.keys().cloned().collect();
                tasks.iter().for_each(|task| self.run(format!("task {name} {task} committing")));
            }
            15 | 16 => self.catch_up(),
            17 => self.report("unfinished"),
            18 => self.report("held-up a task has failed"),
            _ => self.report("finished"),
        }
        if self.random.u8(0..4) > 0 {
            self.run("round");
        }
    }

    fn start_stopped(&mut self) {
        let running = self.running();
        for name in INSTANCES.into_iter().filter(|name| !running.contains(name)) {
            if !self.cluster.instances[name].config.is_static && self.random.bool() {
                self.run(format!("lose-disk {name}"));
            }
            self.run(format!("start {name}"));
        }
    }

    /// Every commit ends, and every copy catches up.
    fn catch_up(&mut self) {
        for name in self.running() {
            for (task, condition) in self.cluster.instances[name].conditions.clone() {
                if condition.lag != Some(0) {
                    self.run(format!("lag {name} {task} 0"));
                }
                if condition.is_committing {
                    self.run(format!("task {name} {task} committed"));
                }
            }
        }
    }

    /// Tells the leader what it waits to hear from the log.
    fn report(&mut self, status: &str) {
        let leads = |name: &&str| self.cluster.instances[*name].members.leads();
        if !self.running().iter().any(leads) {
            return;
        }
        let entry = self.entry();
        if entry.rebuild.is_some() {
            self.run(format!("phase t {status}"));
        } else if entry.next.is_some() {
            self.run("drain t empty");
        }
    }

    /// Runs only the rounds that a member asks for.
    fn converge(&mut self) {
        self.start_stopped();
        self.run(format!("add a,b,c {}", self.latest));
        self.run("prepare");
        self.run("deletions work");
        self.run("request a resume t");
        for turn in 0..40 {
            self.catch_up();
            self.run("prepare");
            self.report("finished");
            if turn % 10 == 9 && turn < 30 {
                self.run("wait 30s");
            }
        }

        let (entry, catalog) = (self.entry(), &self.cluster.catalog);
        let last = self.cluster.files.iter().find(|file| *file.name == self.latest).unwrap();
        assert!(entry.is_steady() && entry.rebuild.is_none() && entry.garbage.is_empty(), "it has not come to rest");
        if entry.refused.contains_key(&last.layout.id()) {
            return;
        }
        assert_eq!(entry.layout, last.layout.id(), "it does not run {}", self.latest);
        let members = self.cluster.instances.values().flat_map(|instance| instance.members.members());
        let open = members.flat_map(|(_, member)| member.assigned().iter().filter(|(task, _)| member.owns(**task)));
        let active = open.filter(|(_, task)| task.role == Role::Active && task.duty.is_none());
        assert_eq!(active.count(), entry.placements().count(), "a task does not run");
        let kept = BTreeSet::from_iter(stored::kept_by(&entry, catalog));
        assert_eq!(&self.cluster.stored - &kept, BTreeSet::new(), "this is left over");
    }
}
