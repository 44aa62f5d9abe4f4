//! The group coordinator and the catalog topic, which carry the members' messages to the leader and back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use crate::instance::{Instance, Plan};
use anabranch_coordination::member::{Definition, Rejoin};
use anabranch_coordination::{
    Assignment, Catalog, ControlRequest, LeaderInputs, Role, Subscription, TaskKey, WarmupConfig, Wipe, lead,
};
use anabranch_types::{Description, Layout, LayoutId, Name, Revision};

/// A group that has not settled after this many rounds never will.
const MAX_ROUNDS: usize = 10;

/// As in the runtime, the leader may decide several times in one round.
const MAX_PASSES: usize = 3;

/// An instance's name, and the number of one of its workers.
pub type Worker = (String, u16);

pub struct Cluster {
    pub now: Instant,
    pub catalog: Catalog,
    pub inputs: LeaderInputs,
    /// In the order in which the script declared them.
    pub files: Vec<File>,
    pub instances: BTreeMap<String, Instance>,
    pub group: BTreeMap<Worker, GroupMember>,
    pub generation: i32,
    /// A member has come or gone, so the group coordinator starts a rebalance.
    pub has_membership_changed: bool,
    /// The requests whose verdicts have not been printed, each with its instance and its description.
    pub requests: Vec<(String, String, ControlRequest)>,
    pub output: Vec<String>,
}

/// A topology file, reduced to what coordination sees of it.
pub struct File {
    pub name: Arc<Plan>,
    pub layout: Arc<Layout>,
    pub revision: Revision,
    pub allows_state_loss: bool,
    pub standbys: Option<u32>,
}

/// What the group coordinator keeps of a member.
#[derive(Default)]
pub struct GroupMember {
    pub subscription: Option<Subscription>,
    pub assignment: Assignment,
    /// A static member that is down or stalled. A round uses its last subscription, and keeps its assignment for it.
    pub is_away: bool,
}

impl File {
    pub fn definition(&self) -> Definition<Plan> {
        Definition {
            plan: self.name.clone(),
            layout: self.layout.clone(),
            layout_id: self.layout.id(),
            revision: self.revision,
            description: Arc::new(Description::new(self.layout.id(), self.revision, BTreeMap::new())),
            allows_state_loss: self.allows_state_loss,
            standbys: self.standbys,
        }
    }
}

impl Cluster {
    pub fn new() -> Self {
        let warmup_config = WarmupConfig { max_warmups: 2, acceptable_lag: 100 };
        Self {
            // An `Instant` has no other constructor. Only `wait` moves this one.
            now: Instant::now(),
            catalog: Catalog::default(),
            inputs: LeaderInputs { warmup_config, ..LeaderInputs::default() },
            files: Vec::new(),
            instances: BTreeMap::new(),
            group: BTreeMap::new(),
            generation: 0,
            has_membership_changed: false,
            requests: Vec::new(),
            output: Vec::new(),
        }
    }

    /// What the commands of this block have printed.
    pub fn end_block(&mut self) -> String {
        self.instances.values_mut().for_each(|instance| instance.log.clear());
        self.output.drain(..).map(|line| line + "\n").collect()
    }

    /// Lets every running instance act on what has changed.
    pub fn work(&mut self) {
        for instance in self.instances.values_mut().filter(|instance| instance.is_running) {
            instance.work(&mut self.catalog, self.now);
        }
    }

    /// Rebalances until no member has a reason to rejoin.
    pub fn settle(&mut self) -> Result<(), String> {
        for _ in 0..MAX_ROUNDS {
            if !self.announce_rejoins() && !self.has_membership_changed {
                return Ok(());
            }
            self.join();
            self.sync();
        }
        Err(format!("the group goes on rebalancing:\n{}", self.output.join("\n")))
    }

    /// Prints which members rejoin of their own accord and why, and returns whether any does.
    pub fn announce_rejoins(&mut self) -> bool {
        let mut rejoins = Vec::new();
        // A member that has never joined is about to, and needs no reason.
        for ((name, worker), _) in self.group.iter().filter(|(_, it)| !it.is_away && it.subscription.is_some()) {
            if let Rejoin::Now(reason) = self.instances[name].members.rejoin(*worker, self.now) {
                self.output.push(format!("{} rejoins: {reason}", self.instances[name].label(*worker)));
                rejoins.push((name, reason));
            }
        }
        for (name, reason) in &rejoins {
            self.instances.get_mut(*name).expect("a member's instance").members.will_rejoin(*reason);
        }
        !rejoins.is_empty()
    }

    /// The first half of a round: every member subscribes, and the first of them leads.
    pub fn join(&mut self) {
        (self.generation, self.has_membership_changed) = (self.generation + 1, false);
        for (position, ((name, worker), member)) in self.group.iter_mut().filter(|(_, it)| !it.is_away).enumerate() {
            let instance = self.instances.get_mut(name).expect("a member's instance");
            member.subscription = Some(instance.subscribe(*worker, &self.catalog, self.now));
            instance.members.joined(*worker, self.generation, position == 0, self.now);
        }
        let subscriptions = self.group.values().map(|member| member.subscription.clone().expect("a member has joined"));
        let mut subscriptions: Vec<_> = subscriptions.collect();
        subscriptions.iter_mut().for_each(|subscription| subscription.discount_if_stale(self.generation));
        for _ in 0..MAX_PASSES {
            if !self.decide(&subscriptions) {
                break;
            }
        }
        self.inputs.drains.retain(|name, _| self.catalog.entry(name).is_some_and(|entry| entry.next.is_some()));
        self.work();
    }

    /// One pass of the leader, with the cleanup that follows it. Returns whether to decide again.
    fn decide(&mut self, subscriptions: &[Subscription]) -> bool {
        let decision = lead(&self.catalog, subscriptions, &self.inputs);
        for (member, assignment) in self.group.values_mut().zip(decision.assignments) {
            member.assignment = assignment;
        }
        let has_changed = !decision.changes.is_empty();
        decision.changes.into_iter().for_each(|change| self.catalog.apply(change));

        let unsteady: Vec<_> = self.catalog.entries().filter(|entry| !entry.is_steady()).cloned().collect();
        for entry in &unsteady {
            let Some(cleanup) = &entry.cleanup else { continue };
            let mut deleted: Vec<_> = cleanup.changelogs.iter().map(|step| format!("the state of {step}")).collect();
            deleted.extend(cleanup.repartitions.iter().map(|id| format!("the repartition topic {id}")));
            deleted.extend(cleanup.wipe.map(|_| "the progress".to_owned()));
            deleted.extend((cleanup.wipe == Some(Wipe::Purge)).then(|| "the catalog's entry".to_owned()));
            self.output.push(format!("the leader deletes from {}: {}", entry.name, deleted.join(", ")));
            self.catalog.cleanup_done(entry).into_iter().for_each(|change| self.catalog.apply(change));
        }
        has_changed && !unsteady.is_empty()
    }

    /// The second half of a round: every member gets its assignment.
    pub fn sync(&mut self) {
        for ((name, worker), member) in self.group.iter().filter(|(_, member)| !member.is_away) {
            let members = &mut self.instances.get_mut(name).expect("a member's instance").members;
            members.synced(*worker, member.assignment.clone(), &self.catalog, self.now);
        }
        self.work();
        self.assert_safe();
        self.requests.retain(|(name, description, request)| {
            let verdict = self.instances[name].members.verdict_on(request);
            self.output.extend(verdict.map(|it| format!("{description}: {}", if it { "granted" } else { "refused" })));
            verdict.is_none()
        });
    }

    /// A static member that has restarted joins without a rebalance, and is given its last assignment.
    pub fn reconnect(&mut self, (name, worker): &Worker) {
        let member = self.group.get_mut(&(name.clone(), *worker)).expect("a member of the group");
        let instance = self.instances.get_mut(name).expect("a member's instance");
        (member.subscription, member.is_away) = (Some(instance.subscribe(*worker, &self.catalog, self.now)), false);
        instance.members.joined(*worker, self.generation, false, self.now);
        instance.members.synced(*worker, member.assignment.clone(), &self.catalog, self.now);
    }

    /// Gives `task` to the workers in `roles` and to no others, as if the leader had, within the present generation.
    pub fn force_roles(&mut self, task: TaskKey, roles: &BTreeMap<Worker, Role>) {
        for (key @ (name, worker), member) in self.group.iter_mut().filter(|(_, member)| !member.is_away) {
            let instance = self.instances.get_mut(name).expect("a member's instance");
            let assignment = &mut member.assignment;
            assignment.answers = Some(instance.subscribe(*worker, &self.catalog, self.now).summary());
            assignment.rejoin = false;
            assignment.tasks.remove(&task);
            assignment.tasks.extend(roles.get(key).map(|role| (task, *role)));
            instance.members.synced(*worker, assignment.clone(), &self.catalog, self.now);
        }
        self.work();
    }

    /// Every script also checks A1, A2 and E6: among the members that can commit, a task has one active owner, a
    /// process has it open once, and a topology runs one layout.
    fn assert_safe(&self) {
        let (mut active, mut open, mut layouts) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
        for ((name, worker), _) in self.group.iter().filter(|(_, member)| !member.is_away) {
            for (_, task) in self.instances[name].members.member(*worker).owned() {
                let (id, layout) = (&task.assigned.id, task.assigned.layout);
                assert!(open.insert((name, id, layout)), "{name} has {id} open twice");
                if task.is_active {
                    assert!(active.insert(id), "{id} has two active owners");
                    assert_eq!(*layouts.entry(&id.topology).or_insert(layout), layout, "{id} has two layouts");
                }
            }
        }
    }

    /// Prints the generation and every worker's tasks.
    pub fn show(&mut self) {
        self.output.push(format!("generation {}", self.generation));
        let has_several_files =
            |name: &Name| self.files.iter().filter(|file| file.layout.topology == *name).count() > 1;
        let mut lines = Vec::new();
        for ((name, worker), member) in &self.group {
            let instance = &self.instances[name];
            if member.is_away {
                let owned = member.assignment.tasks.iter().filter(|(_, role)| **role == Role::Active);
                let ids = owned.filter_map(|(key, _)| self.catalog.entry_at(key.topology)?.task_id(*key));
                lines.extend(ids.map(|id| format!("{} is away, and owns {id}", instance.label(*worker))));
                continue;
            }
            let tasks = instance.describe_tasks(*worker, has_several_files);
            lines.extend(tasks.into_iter().map(|task| format!("{}: {task}", instance.label(*worker))));
        }
        if lines.is_empty() {
            lines.push("no worker has a task".into());
        }
        self.output.extend(lines);
    }

    /// How the output names a layout: by the first file that has it.
    pub fn name_of(&self, layout: LayoutId) -> &str {
        self.files.iter().find(|file| file.layout.id() == layout).map_or("an unknown layout", |file| file.name.as_str())
    }
}
