//! Random groups whose members take their time. Every round keeps the refiner's promises, and the rounds that the
//! members ask for themselves reach the target.

use std::collections::BTreeSet;

use super::*;

const ACCEPTABLE_LAG: u64 = 100;
const WARM: Option<u64> = Some(ACCEPTABLE_LAG);
const BEHIND: Option<u64> = Some(ACCEPTABLE_LAG + 1);

const SEEDS: u64 = 60;
const EVENTS: u64 = 14;
const MAX_TICKS: usize = 300;

struct RandomRun {
    seed: u64,
    random: fastrand::Rng,
    cluster: Cluster,
    layouts: Vec<Layout>,
    standbys: u32,
}

#[test]
fn random_groups_keep_the_refiners_invariants_and_converge() {
    for seed in 0..SEEDS {
        let random = fastrand::Rng::with_seed(seed);
        let mut run = RandomRun { seed, random, cluster: cluster(&[2, 1]), layouts: Vec::new(), standbys: 0 };
        run.cluster.inputs.warmup_config = WarmupConfig { max_warmups: 2, acceptable_lag: ACCEPTABLE_LAG };
        for event in 0..EVENTS {
            run.disturb(event);
            if run.random.u8(0..3) == 0 {
                run.converge();
            } else {
                for _ in 0..run.random.u8(1..4) {
                    run.round();
                    run.make_progress();
                }
            }
        }
        run.converge();
    }
}

impl RandomRun {
    fn processes(&self) -> Vec<u64> {
        BTreeSet::from_iter(self.cluster.subscriptions.iter().map(|subscription| subscription.worker_id.process.0))
            .into_iter()
            .collect()
    }

    fn disturb(&mut self, event: u64) {
        let processes = self.processes();
        let (random, cluster) = (&mut self.random, &mut self.cluster);
        let process = *random.choice(&processes).unwrap();
        match if event == 0 { 9 } else { random.u8(0..10) } {
            0 | 1 => cluster.start(10 + event, random.u16(1..4)),
            2 if processes.len() > 1 => cluster.stop(process),
            2 | 3 => {
                let members =
                    cluster.subscriptions.iter().filter(|subscription| subscription.worker_id.process.0 == process);
                let has_disk = random.bool();
                let stored =
                    members.flat_map(|subscription| subscription.held.keys().copied()).filter(|_| has_disk).collect();
                cluster.stop(process);
                cluster.start(process, random.u16(1..4));
                cluster.process(process).stored = stored;
            }
            4 => self.standbys = random.u32(0..3),
            5 => cluster.inputs.warmup_config.max_warmups = random.usize(0..4),
            6 => cluster
                .subscriptions
                .iter_mut()
                .filter(|_| random.bool())
                .for_each(|subscription| subscription.discount_if_stale(9)),
            7 => {
                let mut entry = cluster.entry(random.choice(&self.layouts).unwrap().topology.as_str()).clone();
                for placement in entry.target.iter_mut().flatten().flatten() {
                    *placement = Placement::at(random.choice(&cluster.subscriptions).unwrap().worker_id);
                }
                cluster.catalog.apply(CatalogChange::Topology(Arc::new(entry)));
            }
            _ => {
                let mut layout = layout(&format!("t{event}"));
                if event % 3 == 2 {
                    layout.stages.values_mut().for_each(|stage| stage.state.clear());
                }
                cluster.inputs.partitions.insert(Topic::new(layout.topology.as_str()), random.u32(1..7));
                self.layouts.push(layout);
            }
        }
        let processes = self.processes();
        self.layouts.iter().for_each(|layout| self.cluster.give(&processes, layout));
        processes.iter().for_each(|process| self.cluster.process(*process).standbys = self.standbys);
    }

    /// One checked round. Members are then slow to restore and to let go. Returns whether one of them will rejoin.
    fn round(&mut self) -> bool {
        let (before, mut shuffled) = (self.cluster.subscriptions.clone(), self.cluster.clone());
        let earlier = self.cluster.catalog.clone();
        self.random.shuffle(&mut shuffled.subscriptions);
        let again = self.cluster.round();
        shuffled.round();
        assert_eq!(
            by_seat(&self.cluster),
            by_seat(&shuffled),
            "seed {}: the order of subscriptions matters",
            self.seed
        );
        self.check(&before, &earlier);

        let mut released = Vec::new();
        for (old, subscription) in before.iter().zip(&mut self.cluster.subscriptions) {
            for (task, hold) in &mut subscription.held {
                match (old.held.get(task), *hold) {
                    (None, HeldAs::Running) => *hold = HeldAs::Starting(None),
                    (Some(HeldAs::Starting(lag)), HeldAs::Running) => *hold = HeldAs::Starting(*lag),
                    _ => {}
                }
            }
            for (task, hold) in &old.held {
                if hold.is_active()
                    && !subscription.held.get(task).is_some_and(|now| now.is_active())
                    && self.random.bool()
                {
                    subscription.held.insert(*task, HeldAs::Releasing);
                }
                released.push((subscription.worker_id.process.0, *task));
            }
        }
        released.into_iter().for_each(|(process, task)| self.cluster.process(process).stored.extend([task]));
        for process in self.processes() {
            let members =
                self.cluster.subscriptions.iter().filter(|subscription| subscription.worker_id.process.0 == process);
            let held: BTreeSet<_> = members.flat_map(|subscription| subscription.held.keys().copied()).collect();
            self.cluster.process(process).stored.retain(|task| !held.contains(task));
        }
        again
    }

    /// Returns whether a copy that the leader waits for has caught up.
    fn make_progress(&mut self) -> bool {
        let mut has_warmed_up = false;
        for (subscription, assignment) in self.cluster.subscriptions.iter_mut().zip(&self.cluster.assignments) {
            for (task, hold) in subscription.held.iter_mut().filter(|_| self.random.bool()) {
                match hold {
                    HeldAs::Starting(WARM) => *hold = HeldAs::Running,
                    HeldAs::Starting(lag) | HeldAs::Standby(lag) | HeldAs::Warmup(lag) => {
                        *lag = lag.and(WARM).or(BEHIND)
                    }
                    HeldAs::Running | HeldAs::Releasing | HeldAs::FailedWarmup => {}
                }
                has_warmed_up |=
                    is_warm(hold) && matches!(assignment.tasks.get(task), Some(Role::Warmup | Role::PromotingStandby));
            }
        }
        has_warmed_up
    }

    /// Runs only the rounds that a member asks for, until no copy is awaited.
    fn converge(&mut self) {
        let mut again = true;
        for tick in 0.. {
            assert!(tick < MAX_TICKS, "seed {}: the group does not converge", self.seed);
            again = again && self.round();
            again |= self.make_progress();
            let mut roles = self.cluster.assignments.iter().flat_map(|assignment| assignment.tasks.values());
            if !again && roles.all(|role| matches!(role, Role::Active | Role::Standby)) {
                break;
            }
        }
        let (mut target, copies) = (BTreeSet::new(), (self.standbys as usize).min(self.processes().len() - 1));
        for (task, placement, is_stateful) in self.placements() {
            assert_eq!(placement.standbys.len(), if is_stateful { copies } else { 0 }, "seed {}", self.seed);
            target.extend(placement.worker_ids().map(|worker_id| (task, worker_id, worker_id == placement.active)));
        }
        let granted = grants(&self.cluster).map(|(task, worker_id, role)| (task, worker_id, role == Role::Active));
        assert_eq!(BTreeSet::from_iter(granted), target, "seed {}: it came to rest short of the target", self.seed);
    }

    fn placements(&self) -> impl Iterator<Item = (TaskKey, &Placement, bool)> {
        self.layouts.iter().flat_map(|layout| {
            let is_stateful = layout.stages.values().any(|stage| !stage.state.is_empty());
            self.cluster
                .entry(layout.topology.as_str())
                .placements()
                .map(move |(task, placement)| (task, placement, is_stateful))
        })
    }

    fn check(&self, before: &[Subscription], earlier: &Catalog) {
        let (budget, all) = (self.cluster.inputs.warmup_config.max_warmups, Vec::from_iter(grants(&self.cluster)));
        let warmups = all.iter().filter(|(.., role)| *role == Role::Warmup).count();
        assert!(warmups <= budget, "seed {}: over the budget", self.seed);
        // A warm-up has its slot while it waits for a sibling to let go.
        let is_anything_releasing =
            before.iter().flat_map(|subscription| subscription.held.values()).any(|hold| *hold == HeldAs::Releasing);

        for (task, placement, is_stateful) in self.placements() {
            let holds = Vec::from_iter(
                before.iter().filter_map(|subscription| Some((subscription.worker_id, *subscription.held.get(&task)?))),
            );
            let granted = Vec::from_iter(
                all.iter().filter(|grant| grant.0 == task).map(|&(_, worker_id, role)| (worker_id, role)),
            );
            let require = |is_true: bool, rule: &str| {
                assert!(is_true, "seed {}: {rule}: {placement:?}, held {holds:?}, granted {granted:?}", self.seed);
            };
            let (at_target, has_held) = (
                |worker_id: WorkerId| worker_id.process == placement.active.process,
                |worker_id: WorkerId| holds.iter().any(|held| held.0 == worker_id),
            );
            for &(worker_id, role) in &granted {
                require(
                    is_stateful || (worker_id, role) == (placement.active, Role::Active),
                    "a stateless task is left alone",
                );
                match role {
                    Role::Active => {
                        require(worker_id == placement.active || has_held(worker_id), "held back only where state is")
                    }
                    Role::Standby => {
                        require(placement.standbys.contains(&worker_id) || has_held(worker_id), "nothing is invented")
                    }
                    Role::PromotingStandby => require(at_target(worker_id), "only the target inherits"),
                    Role::Warmup => {
                        require(
                            placement.worker_ids().any(|to| to.process == worker_id.process),
                            "only the target warms up",
                        );
                    }
                }
            }
            let is_owned = granted.iter().any(|(_, role)| *role == Role::Active);
            require(is_owned || !holds.is_empty(), "a task that nobody holds is granted");

            let is_target_warm = holds.iter().any(|(worker_id, hold)| at_target(*worker_id) && is_warm(hold));
            let mut earlier = earlier.entry_at(task.topology).into_iter().flat_map(|entry| entry.placements());
            let is_redirected = earlier.any(|(key, earlier)| key == task && !at_target(earlier.active));
            if is_redirected
                && is_stateful
                && budget > 0
                && !is_target_warm
                && holds.iter().any(|held| is_warm(&held.1))
            {
                let starts_cold =
                    granted.iter().any(|(worker_id, role)| at_target(*worker_id) && *role == Role::Active);
                require(!starts_cold, "a new target never starts cold beside a warm copy");
            }
            let hot = holds.iter().find(|(_, hold)| hold.is_active() && is_warm(hold));
            if let Some((owner, _)) = hot.filter(|_| is_stateful && budget > 0 && !is_target_warm) {
                require(granted.contains(&(*owner, Role::Active)), "a running task is never handed over cold");
                let is_warming = granted.iter().any(|(worker_id, _)| at_target(*worker_id));
                require(is_warming || warmups == budget || is_anything_releasing, "a move waits only for a slot");
            }
        }
    }
}

fn is_warm(hold: &HeldAs) -> bool {
    hold.lag().is_some_and(|lag| lag <= ACCEPTABLE_LAG)
}

fn grants(cluster: &Cluster) -> impl Iterator<Item = (TaskKey, WorkerId, Role)> {
    let members = cluster.subscriptions.iter().zip(&cluster.assignments);
    members.flat_map(|(subscription, assignment)| {
        assignment.tasks.iter().map(|(task, role)| (*task, subscription.worker_id, *role))
    })
}

fn by_seat(cluster: &Cluster) -> (BTreeMap<WorkerId, &Assignment>, &Catalog) {
    (
        cluster.subscriptions.iter().map(|subscription| subscription.worker_id).zip(&cluster.assignments).collect(),
        &cluster.catalog,
    )
}
