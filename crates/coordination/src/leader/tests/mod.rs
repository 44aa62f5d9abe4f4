//! The leader's function, driven by members that do what they are told at once.

mod invariants;
mod placement;
mod size;
mod standbys;
mod warmups;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::*;
use anabranch_types::{Input, Layout, Name, ProcessId, StageLayout, StateSignature, Topic};

#[derive(Clone, Default)]
struct Cluster {
    catalog: Catalog,
    subscriptions: Vec<Subscription>,
    inputs: LeaderInputs,
    /// Of the last round.
    assignments: Vec<Assignment>,
}

/// One stage that reads the topic `name` and counts.
fn layout(name: &str) -> Layout {
    let signature =
        StateSignature { kind: "count".into(), keyed_by: "key".into(), partitioned_by: name.into(), window: "".into() };
    let (inputs, state) = ([Input::Topic(Topic::new(name))].into(), [(Name::new("count"), signature)].into());
    let stage = StageLayout { inputs, state, ..StageLayout::default() };
    Layout { topology: Name::new(name), stages: [(Name::new("in"), stage)].into(), logic: None }
}

fn cluster(workers: &[u16]) -> Cluster {
    let mut cluster = Cluster::default();
    for (process, workers) in (1..).zip(workers) {
        cluster.start(process, *workers);
    }
    cluster.settle();
    cluster
}

impl Cluster {
    fn start(&mut self, process: u64, workers: u16) {
        self.subscriptions.extend((0..workers).map(|worker| Subscription {
            worker_id: WorkerId { process: ProcessId(process), worker },
            workers,
            serial: 1,
            generation: None,
            newcomer: true,
            held: BTreeMap::new(),
            process: (worker == 0).then(ProcessSubscription::default),
        }));
    }

    fn stop(&mut self, process: u64) {
        self.subscriptions.retain(|subscription| subscription.worker_id.process.0 != process);
    }

    fn process(&mut self, process: u64) -> &mut ProcessSubscription {
        let mut members =
            self.subscriptions.iter_mut().filter(|subscription| subscription.worker_id.process.0 == process);
        members.find_map(|subscription| subscription.process.as_mut()).unwrap()
    }

    fn add(&mut self, processes: &[u64], name: &str, partitions: u32) {
        self.inputs.partitions.insert(Topic::new(name), partitions);
        self.give(processes, &layout(name));
    }

    fn give(&mut self, processes: &[u64], layout: &Layout) {
        self.catalog.apply(CatalogChange::Layout(Arc::new(layout.clone())));
        for process in processes {
            self.process(*process).known.insert(layout.id());
        }
    }

    fn remove(&mut self, process: u64, name: &str) {
        self.process(process).known.remove(&layout(name).id());
    }

    fn time_out(&mut self, process: u64, name: &str) {
        let index = self.index(name);
        self.process(process).overdue.insert(index);
    }

    fn entry(&self, name: &str) -> &TopologyEntry {
        self.catalog.entry(&Name::new(name)).unwrap()
    }

    fn index(&self, name: &str) -> TopologyIndex {
        self.entry(name).index
    }

    /// One rebalance, which must be safe. Returns whether another must follow.
    fn round(&mut self) -> bool {
        let Decision { changes, assignments, .. } = lead(&self.catalog, &self.subscriptions, &self.inputs);
        self.assert_safe(&assignments);
        for change in changes {
            self.catalog.apply(CatalogChange::decode(change.key().as_bytes(), change.encode().as_deref()).unwrap());
        }
        let mut again = false;
        for (subscription, assignment) in self.subscriptions.iter_mut().zip(&assignments) {
            again |= assignment.rejoin || assignment.answers != Some(subscription.summary());
            subscription.newcomer &= assignment.answers.is_none();
            let hold = |(task, role): (&TaskKey, &Role)| {
                let lag =
                    subscription.held.get(task).and_then(|hold| if hold.is_active() { Some(0) } else { hold.lag() });
                match role {
                    Role::Active => (*task, HeldAs::Running),
                    Role::Standby | Role::PromotingStandby => (*task, HeldAs::Standby(lag)),
                    Role::Warmup => (*task, HeldAs::Warmup(lag)),
                }
            };
            subscription.held = assignment.tasks.iter().map(hold).collect();
            (subscription.serial, subscription.generation) = (subscription.serial + 1, Some(1));
            if let Some(process) = subscription.process.as_mut().filter(|_| assignment.answers.is_some()) {
                (process.overdue, process.edits, process.requests) = Default::default();
            }
        }
        self.assignments = assignments;
        again
    }

    fn assert_safe(&self, assignments: &[Assignment]) {
        let mut holders: BTreeMap<TaskKey, Vec<(usize, bool)>> = BTreeMap::new();
        for (member, (subscription, assignment)) in self.subscriptions.iter().zip(assignments).enumerate() {
            let held = subscription.held.iter().map(|(task, hold)| (task, hold.is_active()));
            let granted = assignment.tasks.iter().map(|(task, role)| (task, *role == Role::Active));
            held.chain(granted)
                .for_each(|(task, is_active)| holders.entry(*task).or_default().push((member, is_active)));
        }
        for (member, assignment) in assignments.iter().enumerate() {
            for (task, role) in &assignment.tasks {
                for (other, is_active) in holders[task].iter().filter(|(other, _)| *other != member) {
                    assert!(!(*is_active && *role == Role::Active), "{task:?} has two owners");
                    assert_ne!(
                        self.subscriptions[member].worker_id.process, self.subscriptions[*other].worker_id.process,
                        "{task:?} twice"
                    );
                }
            }
        }
    }

    fn settle(&mut self) -> usize {
        (1..=4).find(|_| !self.round()).expect("the group goes on rebalancing")
    }

    /// Has every copy catch up, until there is no warm-up left.
    fn catch_up(&mut self) {
        for _ in 0..100 {
            self.settle();
            for hold in self.subscriptions.iter_mut().flat_map(|subscription| subscription.held.values_mut()) {
                if let HeldAs::Standby(lag) | HeldAs::Warmup(lag) = hold {
                    *lag = Some(0);
                }
            }
            let mut roles = self.assignments.iter().flat_map(|assignment| assignment.tasks.values());
            if roles.all(|role| matches!(role, Role::Active | Role::Standby)) {
                return;
            }
        }
        panic!("the warm-ups do not end");
    }

    fn owners(&self) -> BTreeMap<TaskKey, WorkerId> {
        let active = |subscription: &Subscription| {
            subscription
                .held
                .iter()
                .filter(|(_, hold)| hold.is_active())
                .map(|(task, _)| (*task, subscription.worker_id))
                .collect::<Vec<_>>()
        };
        self.subscriptions.iter().flat_map(active).collect()
    }

    /// The process that holds each partition of `name`.
    fn processes_of(&self, name: &str) -> Vec<u64> {
        let index = self.index(name);
        self.owners()
            .iter()
            .filter(|(task, _)| task.topology == index)
            .map(|(_, worker_id)| worker_id.process.0)
            .collect()
    }

    fn count(&self, name: &str, process: u64) -> usize {
        self.processes_of(name).iter().filter(|owner| **owner == process).count()
    }
}
