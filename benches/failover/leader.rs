//! The leader's function on a large group, through the rounds that cost it most.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::verdict;
use anabranch_coordination::{
    Catalog, CatalogChange, HeldAs, LeaderInputs, ProcessSubscription, Role, Subscription, WarmupConfig, WorkerId, lead,
};
use anabranch_types::{Input, Layout, Name, ProcessId, StageLayout, StateSignature, Topic};

const INSTANCES: u64 = 20;
const WORKERS: u16 = 8;
const PARTITIONS: u32 = 8;
const TRIES: usize = 5;
const MAX_TIME: Duration = Duration::from_millis(100);
const MAX_BYTES: usize = 1 << 20;

struct Group {
    catalog: Catalog,
    reports: Vec<Subscription>,
    facts: LeaderInputs,
    process: ProcessSubscription,
}

pub fn measure(topologies: usize) -> bool {
    println!("{topologies} stateful topologies of {PARTITIONS} partitions, {INSTANCES} x {WORKERS} workers, 1 standby");
    let facts = LeaderInputs {
        warmup_config: WarmupConfig { max_warmups: 2, acceptable_lag: 10_000 },
        ..LeaderInputs::default()
    };
    let process = ProcessSubscription { standbys: 1, ..ProcessSubscription::default() };
    let mut group = Group { catalog: Catalog::default(), reports: Vec::new(), facts, process };
    (0..topologies).for_each(|number| group.add(&format!("topology-{number}")));
    (0..INSTANCES).for_each(|process| group.start(process));
    let mut all_met = group.round("the first round") & group.round("a round with no news");
    group.reports.retain(|report| report.worker_id.process != ProcessId(0));
    all_met &= group.round("an instance has gone");
    group.start(INSTANCES);
    all_met & group.round("an instance has come")
}

impl Group {
    fn add(&mut self, name: &str) {
        let signature = StateSignature {
            kind: "count".into(),
            keyed_by: "key".into(),
            partitioned_by: name.into(),
            window: "".into(),
        };
        let (inputs, state) = ([Input::Topic(Topic::new(name))].into(), [(Name::new("count"), signature)].into());
        let stage = StageLayout { inputs, state, ..StageLayout::default() };
        let layout = Layout { topology: Name::new(name), stages: [(Name::new("in"), stage)].into(), logic: None };
        self.process.known.insert(layout.id());
        self.facts.partitions.insert(Topic::new(name), PARTITIONS);
        self.catalog.apply(CatalogChange::Layout(Arc::new(layout)));
    }

    fn start(&mut self, process: u64) {
        self.reports.extend((0..WORKERS).map(|worker| Subscription {
            worker_id: WorkerId { process: ProcessId(process), worker },
            workers: WORKERS,
            serial: u64::MAX,
            generation: None,
            newcomer: true,
            held: Default::default(),
            process: (worker == 0).then(|| self.process.clone()),
        }));
    }

    /// Times one round, which the members then obey.
    fn round(&mut self, what: &str) -> bool {
        let timed = |_| {
            let began = Instant::now();
            std::hint::black_box(lead(&self.catalog, &self.reports, &self.facts));
            began.elapsed()
        };
        let mut times: [_; TRIES] = std::array::from_fn(timed);
        times.sort();
        let (decision, time, mut bytes) = (lead(&self.catalog, &self.reports, &self.facts), times[TRIES / 2], 0);
        decision.changes.into_iter().for_each(|change| self.catalog.apply(change));
        for (report, assignment) in self.reports.iter_mut().zip(decision.assignments) {
            bytes += report.encode().len() + assignment.encode().len();
            let hold = |(task, role)| match role {
                Role::Active => (task, HeldAs::Running),
                Role::Standby | Role::PromotingStandby => (task, HeldAs::Standby(Some(0))),
                Role::Warmup => (task, HeldAs::Warmup(None)),
            };
            report.held = assignment.tasks.into_iter().map(hold).collect();
            (report.generation, report.newcomer) = (Some(1), false);
        }
        let (figure, target) = (format!("{time:.1?}, {} KiB of messages", bytes >> 10), format!("{MAX_TIME:?}, 1 MiB"));
        verdict(what, &figure, &target, time < MAX_TIME && bytes < MAX_BYTES)
    }
}
