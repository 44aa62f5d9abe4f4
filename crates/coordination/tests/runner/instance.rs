//! One process: real members, and workers that open and close tasks at once unless a script holds them back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use crate::stored::stage_of;
use anabranch_coordination::member::{
    AssignedTask, DesiredTask, Halt, LocalMembers, MemberEvent, OwnershipEpoch, ParkCause, ProcessConfig, TaskProgress,
};
use anabranch_coordination::{Catalog, Role, Subscription, TaskKey};
use anabranch_types::{Duty, Name, TaskId};

/// A script's plan is the name of its file.
pub type Plan = String;

pub struct Instance {
    pub config: ProcessConfig,
    pub members: LocalMembers<Plan>,
    pub is_running: bool,
    /// The file of each topology. The files and the disk outlast a restart.
    pub files: BTreeMap<Name, String>,
    /// The files that edits have replaced.
    pub retired: BTreeSet<String>,
    /// The state on disk, as build, step and partition.
    pub disk: BTreeSet<(Name, Name, u32)>,
    /// By task id. An entry is dropped when its task closes.
    pub conditions: BTreeMap<String, Condition>,
    /// The ownership epoch of the work that the first worker is about to commit.
    pub uncommitted: Option<OwnershipEpoch>,
    /// What has happened here in this block of the script.
    pub log: Vec<String>,
    /// By worker, the tasks that it has open, as they were last desired.
    open: Vec<BTreeMap<TaskKey, DesiredTask<Plan>>>,
}

/// What a script has said of one copy of a task.
#[derive(Clone, Copy, Default)]
pub struct Condition {
    pub lag: Option<u64>,
    /// As an active copy, it has not started yet.
    pub is_restoring: bool,
    /// It has a commit in flight, so it can neither close nor become a standby.
    pub is_committing: bool,
    pub has_failed: bool,
}

/// How the output and the commands name a task: by its id, or with its part if it runs beside the topology.
pub fn label_of(task: &AssignedTask) -> String {
    let TaskId { topology, stage, partition } = &task.id;
    match task.duty.as_ref().map(|duty| (duty.duty, &duty.build)) {
        Some((Duty::Candidate, build)) => format!("{build}/{stage}/{partition}"),
        Some((Duty::Witness, _)) => format!("{topology}:witness/{stage}/{partition}"),
        Some((Duty::Compare | Duty::Publish, build)) => format!("{build}:publisher/{partition}"),
        _ => task.id.to_string(),
    }
}

impl Instance {
    pub fn new(config: ProcessConfig) -> Self {
        Self {
            members: LocalMembers::new(config.clone()),
            is_running: true,
            files: BTreeMap::new(),
            retired: BTreeSet::new(),
            disk: BTreeSet::new(),
            conditions: BTreeMap::new(),
            uncommitted: None,
            log: Vec::new(),
            open: vec![BTreeMap::new(); config.workers.into()],
            config,
        }
    }

    /// How the output names a worker: `a`, or `a.0` if the instance has several.
    pub fn label(&self, worker: u16) -> String {
        if self.config.workers == 1 { self.config.name.clone() } else { format!("{}.{worker}", self.config.name) }
    }

    pub fn subscribe(&mut self, worker: u16, catalog: &Catalog, now: Instant) -> Subscription {
        let stored = self.disk.iter().filter_map(|(topology, step, at)| catalog.task_with_state(topology, step, *at));
        self.members.subscribe(worker, || stored.collect(), now)
    }

    /// Does what the runtime does after each change: publishes definitions, and lets the workers follow the members.
    pub fn work(&mut self, catalog: &mut Catalog, now: Instant) {
        self.log_events();
        let unpublished = self.members.registry().unpublished();
        let unpublished: Vec<_> = unpublished
            .map(|(new, records)| (new.plan.clone(), new.name().clone(), new.layout_id, new.revision, records))
            .collect();
        for (file, topology, layout, revision, records) in unpublished {
            records.into_iter().for_each(|record| catalog.apply(record));
            self.members.published(&topology, layout, revision);
            self.log.push(format!("describes {file} in the catalog"));
        }
        // One worker may wait for another to close a task, so each gets a second turn.
        for worker in (0..self.config.workers).chain(0..self.config.workers) {
            self.run_worker(worker, catalog, now);
        }
        self.log_events();
    }

    fn run_worker(&mut self, worker: u16, catalog: &Catalog, now: Instant) {
        let open = &mut self.open[usize::from(worker)];
        let member = self.members.member(worker);
        for (_, task) in open.extract_if(.., |key, _| !member.owns(*key)) {
            self.conditions.remove(&label_of(&task.assigned));
            self.log.push(format!("drops {} without committing", label_of(&task.assigned)));
        }

        let desired = self.members.desired_tasks(worker).tasks;
        let undesired: Vec<_> = open.keys().copied().filter(|key| !desired.contains_key(key)).collect();
        for key in undesired {
            let id = label_of(&open[&key].assigned);
            if !self.conditions.get(&id).is_some_and(|condition| condition.is_committing) {
                open.remove(&key);
                self.conditions.remove(&id);
                self.members.release(worker, &[key]);
                self.log.push(format!("closes {id}"));
            }
        }

        for (key, task) in desired {
            let (AssignedTask { role, storage, .. }, id) = (&*task.assigned, label_of(&task.assigned));
            let condition = self.conditions.entry(id.clone()).or_default();
            let has_started = *role == Role::Active && !condition.is_restoring;
            if has_started {
                condition.lag = Some(0);
            }
            let progress = TaskProgress {
                has_started,
                is_passive: *role != Role::Active && !condition.is_committing,
                has_failed: condition.has_failed,
                lag: condition.lag.filter(|_| !has_started),
                ..TaskProgress::default()
            };
            self.members.observe(worker, key, progress, now);

            let (steps, partition) = (stage_of(&task.assigned, catalog).state.into_keys(), task.assigned.id.partition);
            self.disk.extend(steps.map(|step| (storage.owner(&step).clone(), step, partition)));
            match open.insert(key, task.clone()) {
                None => self.log.push(format!("opens {id}")),
                Some(old) if old.plan != task.plan => self.log.push(format!("hands {} to {id}", task.plan)),
                Some(_) => {}
            }
        }
    }

    fn log_events(&mut self) {
        let counted = |tasks| if tasks == 1 { "1 task".to_owned() } else { format!("{tasks} tasks") };
        for event in self.members.take_events() {
            self.log.push(match event {
                MemberEvent::DesiredTasksChanged | MemberEvent::Rebalanced { .. } => continue,
                MemberEvent::Added { topology, .. } => format!("added {topology}"),
                MemberEvent::Edited { topology, new_layout: None, .. } => format!("edited {topology}: new revision"),
                MemberEvent::Edited { topology, .. } => format!("edited {topology}: new layout"),
                MemberEvent::Removed { topology } => format!("removed {topology}"),
                MemberEvent::Parked { topology, tasks, cause } => {
                    let cause = match cause {
                        ParkCause::NoDefinition => "no file",
                        ParkCause::OutdatedLayout => "its file is outdated",
                        ParkCause::UnreportedLayout => "its file has a layout that the leader has not heard of",
                    };
                    format!("parked {} of {topology}: {cause}", counted(tasks))
                }
                MemberEvent::Unparked { topology, tasks } => format!("unparked {} of {topology}", counted(tasks)),
                MemberEvent::TopicMissing { topology, topic } => format!("{topology} waits for topic {topic}"),
                MemberEvent::Faulted { topology, fault } => format!("{topology} has stopped: {fault}"),
                MemberEvent::Migrated { tasks, cause, .. } => format!("lost {}: {cause}", counted(tasks)),
            });
        }
    }

    /// What `worker` does with each task that it is assigned or has open. `names_file` says which topologies have
    /// several files, so that the output must say which one runs.
    pub fn describe_tasks(&self, worker: u16, names_file: impl Fn(&Name) -> bool) -> Vec<String> {
        let (member, open) = (self.members.member(worker), &self.open[usize::from(worker)]);
        let mut lines = Vec::new();
        for (key, task) in open.iter().filter(|(key, _)| !member.assigned().contains_key(key)) {
            assert!(member.owns(*key), "a worker drops the tasks of an ended ownership epoch at once");
            lines.push(format!("{} closing", label_of(&task.assigned)));
        }
        for (key, assigned) in member.assigned() {
            let (id, duty) = (label_of(assigned), assigned.duty.as_ref().map(|duty| duty.duty));
            let is_switching = assigned.duty.as_ref().is_some_and(|duty| duty.is_switching);
            let condition = self.conditions.get(&id).copied().unwrap_or_default();
            let role = match assigned.role {
                Role::Active if duty == Some(Duty::Claim) && is_switching => "draining",
                Role::Active if duty == Some(Duty::Rederive) => "rederiving",
                Role::Active if duty == Some(Duty::Stage) => "staging",
                Role::Active if duty == Some(Duty::Compare) => "comparing",
                Role::Active if duty == Some(Duty::Publish) => "publishing",
                Role::Active if assigned.drains.is_some() => "draining",
                Role::Active if condition.is_restoring => "restoring",
                Role::Active => "running",
                Role::Standby => "standby",
                Role::PromotingStandby if duty == Some(Duty::Candidate) => "standby that the switch waits for",
                Role::PromotingStandby => "standby that will take over",
                Role::Warmup => "warm-up",
            };
            let is_active = assigned.role == Role::Active;
            let state = match (self.members.registry().definition_for(assigned), open.get(key)) {
                (None, Some(_)) => "closing".to_owned(),
                (None, None) if is_active => "parked".to_owned(),
                (None, None) => format!("parked {role}"),
                (Some(_), None) => "waits for another worker to close it".to_owned(),
                (Some(_), Some(task)) => {
                    let state = match task.halt {
                        Some(Halt::Paused) => "paused".to_owned(),
                        Some(Halt::Fault(_)) => "stopped".to_owned(),
                        None if condition.has_failed => format!("{} (failed)", if is_active { "active" } else { role }),
                        None if !is_active && condition.is_committing => format!("committing, then {role}"),
                        None => role.to_owned(),
                    };
                    let is_publisher = matches!(duty, Some(Duty::Compare | Duty::Publish));
                    if names_file(&assigned.id.topology) && !is_publisher {
                        format!("{state} {}", task.plan)
                    } else {
                        state
                    }
                }
            };
            lines.push(format!("{id} {state}"));
        }
        lines.sort();
        lines
    }
}
