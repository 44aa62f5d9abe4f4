//! The group coordinator and the catalog topic, which carry the members' messages to the leader and back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use crate::files::File;
use crate::instance::{Instance, label_of};
use crate::stored::{self, Stored};
use anabranch_coordination::member::{OpenTask, Rejoin};
use anabranch_coordination::{
    Assignment, Catalog, CatalogChange, ControlRequest, LeaderInputs, PhaseReport, ProgressMove, Rebuild, Role,
    Subscription, TaskKey, WarmupConfig, Wipe, lead, topics_to_size, topologies_to_judge,
};
use anabranch_types::{FormatLevel, LayoutId, Name, ReplayFacts, RetainedFacts};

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
    /// What the script has said of the past, which holds for every topology.
    pub facts: ReplayFacts,
    pub stored: BTreeSet<Stored>,
    /// Whether the leader gets round to deleting garbage after each round.
    pub deletes_garbage: bool,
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

/// What the group coordinator keeps of a member.
#[derive(Default)]
pub struct GroupMember {
    pub subscription: Option<Subscription>,
    pub assignment: Assignment,
    /// A static member that is down or stalled. A round uses its last subscription, and keeps its assignment for it.
    pub is_away: bool,
}

impl Cluster {
    pub fn new() -> Self {
        let warmup_config = WarmupConfig { max_warmups: 2, acceptable_lag: 100 };
        let mut catalog = Catalog::default();
        catalog.apply(CatalogChange::FormatLevel(FormatLevel::LATEST));
        Self {
            // An `Instant` has no other constructor. Only `wait` moves this one.
            now: Instant::now(),
            catalog,
            facts: ReplayFacts::default(),
            stored: BTreeSet::new(),
            deletes_garbage: true,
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
        let used: Vec<_> = self.owned().flat_map(|(_, task)| stored::used_by(&task.assigned, &self.catalog)).collect();
        self.stored.extend(used);
    }

    /// The open tasks of the members that can commit, each with its instance.
    fn owned(&self) -> impl Iterator<Item = (&String, &OpenTask)> {
        self.group.iter().filter(|(_, member)| !member.is_away).flat_map(|((name, worker), _)| {
            self.instances[name].members.member(*worker).owned().map(move |(_, task)| (name, task))
        })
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
        self.inputs.rebuilds.retain(|name, PhaseReport { build, phase, .. }| {
            let rebuild = self.catalog.entry(name).and_then(|entry| entry.rebuild.as_ref());
            rebuild.is_some_and(|rebuild| (&rebuild.build, rebuild.phase) == (build, *phase))
        });
        if self.deletes_garbage {
            self.delete_garbage();
        }
        self.work();
    }

    /// One pass of the leader, with the cleanup that follows it. Returns whether to decide again.
    fn decide(&mut self, subscriptions: &[Subscription]) -> bool {
        let decision = lead(&self.catalog, subscriptions, &self.inputs_for(subscriptions));
        for (member, assignment) in self.group.values_mut().zip(decision.assignments) {
            member.assignment = assignment;
        }
        let has_changed = !decision.changes.is_empty();
        for change in decision.changes {
            let decoded = CatalogChange::decode(change.key().as_bytes(), change.encode().as_deref());
            self.catalog.apply(decoded.expect("a record that can be read back"));
        }
        for change in &decision.moves {
            let line = stored::move_progress(change, &mut self.stored);
            self.output.push(line);
        }

        let unsteady: Vec<_> = self.catalog.entries().filter(|entry| !entry.is_steady()).cloned().collect();
        for entry in &unsteady {
            let Some(cleanup) = &entry.cleanup else { continue };
            let mut deleted: Vec<_> = cleanup.changelogs.iter().map(|step| format!("the state of {step}")).collect();
            deleted.extend(cleanup.repartitions.iter().map(|id| format!("the repartition topic {id}")));
            deleted.extend(cleanup.wipe.map(|_| "the progress".to_owned()));
            deleted.extend((cleanup.wipe == Some(Wipe::Purge)).then(|| "the catalog's entry".to_owned()));
            self.output.push(format!("the leader deletes from {}: {}", entry.name, deleted.join(", ")));
            self.delete(&stored::in_cleanup(entry));
            self.catalog.cleanup_done(entry).into_iter().for_each(|change| self.catalog.apply(change));
        }
        let mut rebuilds = self.catalog.entries().filter_map(|entry| entry.rebuild.as_deref());
        let has_renamed = decision.moves.iter().any(|change| matches!(change, ProgressMove::Rename { .. }));
        has_changed && (!unsteady.is_empty() || has_renamed || rebuilds.any(Rebuild::lacks_publisher))
    }

    /// Only what the leader asks for, so that the scripts also show that it asks for enough.
    fn inputs_for(&self, subscriptions: &[Subscription]) -> LeaderInputs {
        let (mut inputs, topics) = (self.inputs.clone(), topics_to_size(&self.catalog, subscriptions));
        inputs.partitions.retain(|topic, _| topics.contains(topic));
        for name in topologies_to_judge(&self.catalog, subscriptions) {
            let (entry, mut facts) = (self.catalog.entry(&name).expect("an entry to judge by"), self.facts.clone());
            for (step, (signature, tasks)) in entry.retained_state.clone() {
                let offsets = entry.retained_at.get(&step).map(|at| at.build.split_build().1.into());
                let at = entry.retained_at.get(&step).and_then(|at| self.catalog.description(at.layout));
                let logic = at.and_then(|description| description.logic.as_ref()?.steps.get(&step).cloned());
                let gone = facts.gone.values().next().cloned();
                facts.retained.insert(step, RetainedFacts { signature, tasks, logic, offsets, gone });
            }
            inputs.facts.insert(name, facts);
        }
        inputs
    }

    fn delete_garbage(&mut self) {
        let due: Vec<_> = self.catalog.entries().filter(|entry| entry.garbage.is_due()).cloned().collect();
        for entry in due {
            let mut garbage = stored::in_garbage(&entry.garbage);
            garbage.retain(|stored| self.stored.contains(stored));
            self.output.extend(garbage.iter().map(|stored| format!("the leader deletes {stored}")));
            let kept = stored::kept_by(&entry, &self.catalog);
            assert_eq!(garbage.iter().find(|stored| kept.contains(stored)), None, "it is deleted, and still needed");
            self.delete(&garbage);
            let change = self.catalog.garbage_deleted(&entry.name, &entry.garbage);
            self.catalog.apply(change.expect("an entry with garbage"));
        }
    }

    fn delete(&mut self, deleted: &[Stored]) {
        for (name, task) in self.owned() {
            let used = stored::used_by(&task.assigned, &self.catalog).into_iter().find(|used| deleted.contains(used));
            assert_eq!(used, None, "it is deleted while {name} has {} open", label_of(&task.assigned));
        }
        self.stored.retain(|stored| !deleted.contains(stored));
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

    /// Every script also checks A1, A2 and E6 among the members that can commit. A task has one active owner, and a process
    /// has it open once. So has each partition of a state, whichever tasks use it. One layout writes a build's progress.
    pub fn assert_safe(&self) {
        let (mut active, mut open, mut layouts) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
        for (name, OpenTask { assigned: task, is_active, .. }) in self.owned() {
            let states = stored::stage_of(task, &self.catalog).state.into_keys();
            let states =
                states.map(|step| format!("the state {}/{step}/{}", task.storage.owner(&step), task.id.partition));
            let id = format!("the task {}/{}/{}", task.progress_name, task.id.stage, task.id.partition);
            for held in states.chain([id]) {
                assert!(open.insert((name, held.clone())), "{name} has {held} open twice");
                assert!(!is_active || active.insert(held.clone()), "{held} has two active owners");
            }
            if *is_active {
                let layout = *layouts.entry(&task.progress_name).or_insert(task.layout);
                assert_eq!(layout, task.layout, "{} has two layouts", task.progress_name);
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
