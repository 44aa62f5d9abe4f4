//! Short ways to set a scene and to say what the leader made of it. `2` is process 2's first worker, `2.1` its second.

use super::*;

pub const ACCEPTABLE_LAG: u64 = 100;
pub const WARM: Option<u64> = Some(ACCEPTABLE_LAG);
pub const BEHIND: Option<u64> = Some(ACCEPTABLE_LAG + 1);

fn worker_id(text: &str) -> WorkerId {
    let (process, worker) = text.split_once('.').unwrap_or((text, "0"));
    WorkerId { process: ProcessId(process.parse().unwrap()), worker: worker.parse().unwrap() }
}

/// Four processes of two workers, and a topology `t` of one task. `target` names its owner and then its standbys.
pub fn given(target: &str, holds: &[(&str, HeldAs)]) -> Cluster {
    let mut cluster = cluster(&[2; 4]);
    cluster.inputs.warmup_config = WarmupConfig { max_warmups: 2, acceptable_lag: ACCEPTABLE_LAG };
    cluster.and("t", target, holds)
}

impl Cluster {
    /// Adds another topology of one task.
    pub(super) fn and(mut self, name: &str, target: &str, holds: &[(&str, HeldAs)]) -> Self {
        self.add(&[1, 2, 3, 4], name, 1);
        lead(&self.catalog, &self.subscriptions, &self.inputs).changes.into_iter().for_each(|change| match change {
            CatalogChange::Topology(entry) if entry.name.as_str() == name => {
                self.catalog.apply(CatalogChange::Topology(entry))
            }
            _ => {}
        });
        self.aim(name, target);
        holds.iter().for_each(|(member, hold)| self.hold(member, name, *hold));
        self
    }

    pub(super) fn aim(&mut self, name: &str, target: &str) {
        let mut worker_ids = target.split(' ').map(worker_id);
        let placement =
            Placement { active: worker_ids.next().unwrap(), standbys: worker_ids.collect(), is_pending: false };
        self.process(1).standbys_of.insert(layout(name).id(), placement.standbys.len() as u32);
        let entry = TopologyEntry { target: Some(vec![vec![placement]]), ..self.entry(name).clone() };
        self.catalog.apply(CatalogChange::Topology(Arc::new(entry)));
    }

    pub(super) fn task(&self, name: &str) -> TaskKey {
        self.entry(name).key(0, 0)
    }

    pub(super) fn member(&mut self, member: &str) -> &mut Subscription {
        self.subscriptions.iter_mut().find(|subscription| subscription.worker_id == worker_id(member)).unwrap()
    }

    pub(super) fn hold(&mut self, member: &str, name: &str, hold: HeldAs) {
        let task = self.task(name);
        self.member(member).held.insert(task, hold);
    }

    pub(super) fn store(&mut self, process: u64, name: &str) {
        let task = self.task(name);
        self.process(process).stored.insert(task);
    }

    /// What the last round granted of `name`.
    pub(super) fn roles(&self, name: &str) -> String {
        let role = |(subscription, assignment): (&Subscription, &Assignment)| {
            let role = match assignment.tasks.get(&self.task(name))? {
                Role::Active => "active",
                Role::Standby => "standby",
                Role::PromotingStandby => "promoting",
                Role::Warmup => "warmup",
            };
            Some(match subscription.worker_id {
                WorkerId { process, worker: 0 } => format!("{} {role}", process.0),
                WorkerId { process, worker } => format!("{}.{worker} {role}", process.0),
            })
        };
        self.subscriptions.iter().zip(&self.assignments).filter_map(role).collect::<Vec<_>>().join(", ")
    }

    /// One round, and what it granted of `t`.
    pub(super) fn next(&mut self) -> String {
        self.round();
        self.roles("t")
    }
}
