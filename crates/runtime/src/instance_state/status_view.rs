//! Builds the instance's status from its members' state and its workers' views.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::rebuild_view::outcome_of;
use super::{AssignedTask, InstanceState, is_beside, shown_id};
use crate::{Measures, Status, TaskRole, TaskState, TaskStatus, TopologyState, TopologyStatus};
use anabranch_coordination::{Role, TaskKey, TopologyEntry};
use anabranch_engine::plan::Plan;
use anabranch_types::{Name, TaskId};

fn stalled_step(task: &TaskStatus) -> Option<String> {
    let (id, step) = task.steps.iter().find(|(_, step)| step.is_stalled)?;
    Some(format!("`{id}` waits for {}, which has unread records and is not being read", step.held_by.as_ref()?))
}

impl InstanceState {
    pub fn status(&self) -> Status {
        let mut tasks: BTreeMap<&Name, BTreeMap<&TaskId, TaskStatus>> = BTreeMap::new();
        tasks.extend(self.listed_names().map(|name| (name, BTreeMap::new())));
        // Finding a candidate's plan takes a digest of its logic, so it is done once for all the tasks that share it.
        let mut plans = BTreeMap::new();
        let mut beside: BTreeMap<&Name, BTreeMap<TaskId, TaskStatus>> = BTreeMap::new();
        for (worker, member) in self.members.members() {
            for (task, assigned) in member.assigned() {
                let plan = *plans.entry((worker, task.topology, task.stage)).or_insert_with(|| self.plan_for(assigned));
                let status = self.task_status(worker, *task, assigned, plan);
                let own = tasks.entry(&assigned.id.topology).or_default();
                if is_beside(assigned) {
                    beside.entry(&assigned.id.topology).or_default().insert(shown_id(assigned), status);
                } else {
                    own.insert(&assigned.id, status);
                }
            }
        }
        let topology = |(name, tasks): (&Name, BTreeMap<_, _>)| {
            let beside = beside.remove(name).unwrap_or_default();
            self.topology_status(name, tasks.into_values().collect(), beside.into_values().collect())
        };
        Status {
            instance: self.config.name.clone(),
            app: self.config.app.to_string(),
            process: self.config.process.to_string(),
            url: self.config.url.clone(),
            ready: self.members.is_ready(),
            leader: self.members.leads(),
            workers: self.config.workers,
            generation: self.members.generation(),
            rebalances_requested: self.members.rebalances_requested(),
            topologies: tasks.into_iter().map(topology).collect(),
            troubles: self.event_log.troubles(),
            ..Status::default()
        }
    }

    /// The topologies that status lists even if they have no task here. A name can occur more than once.
    pub(super) fn listed_names(&self) -> impl Iterator<Item = &Name> {
        let removed = self.members.entries().iter().filter(|(_, entry)| entry.target.is_none()).map(|(name, _)| name);
        self.members.registry().names().chain(removed)
    }

    fn task_status(&self, worker: u16, task: TaskKey, assigned: &AssignedTask, plan: Option<&Arc<Plan>>) -> TaskStatus {
        let role = match assigned.role {
            Role::Active => TaskRole::Active,
            Role::Standby | Role::PromotingStandby => TaskRole::Standby,
            Role::Warmup => TaskRole::Warmup,
        };
        let view = self.view(worker, task);
        let seen = match view {
            Some(view) => TaskStatus { record: view.sample.clone().flatten().map(|it| *it), ..view.status.clone() },
            None if plan.is_some() => TaskStatus::default(),
            None => TaskStatus { state: TaskState::Parked, ..TaskStatus::default() },
        };
        let mut status = TaskStatus { id: shown_id(assigned).to_string(), worker, role, ..seen };
        if role == TaskRole::Active {
            self.input_lags.add_to(&mut status, task, assigned, plan, view);
        }
        status
    }

    fn topology_status(&self, name: &Name, tasks: Vec<TaskStatus>, beside: Vec<TaskStatus>) -> TopologyStatus {
        let (plan, entry) = (self.plan(name), self.members.entries().get(name));
        let layout = plan.map(|plan| plan.layout_id()).or(entry.map(|entry| entry.wanted()));
        let (state, why) = self.state_of(name, entry.map(|entry| &**entry), &tasks);
        let is_error = matches!(state, TopologyState::Failed | TopologyState::Waiting);
        let (error, reason) = if is_error { (why, None) } else { (None, why) };
        let is_queued = entry.is_some_and(|entry| entry.queued.is_some() && entry.queued == layout);
        let reason = reason.or_else(|| is_queued.then(|| "the last edit starts when the rebuild has ended".to_owned()));
        let add = |(lag, seconds): (u64, f64), task: &TaskStatus| (lag + task.lag, seconds.max(task.lag_seconds));
        let (lag, lag_seconds) = tasks.iter().fold(self.unplaced_lag(name), add);
        TopologyStatus {
            name: name.to_string(),
            state,
            paused: entry.is_some_and(|entry| entry.controls.paused),
            revision: plan.map(|plan| plan.revision().to_string()),
            layout: layout.map(|layout| layout.to_string()).unwrap_or_default(),
            lag,
            measures: Measures { lag, lag_seconds, ..Measures::default() },
            attention: None,
            error,
            reason,
            tasks,
            rebuild: entry.and_then(|entry| self.rebuild_status(entry, beside)),
            last_rebuild: entry.and_then(|entry| entry.last_rebuild.as_ref()).map(outcome_of),
        }
    }

    fn state_of(
        &self,
        name: &Name,
        entry: Option<&TopologyEntry>,
        tasks: &[TaskStatus],
    ) -> (TopologyState, Option<String>) {
        use TopologyState::{Failed, Outdated, Parked, Paused, Removed, Running, Starting, Waiting};
        let Some(known) = self.members.registry().current(name) else {
            return match entry.filter(|_| !tasks.is_empty()) {
                Some(entry) => (Parked, Some(format!("no file here defines it with layout {}", entry.layout))),
                None => {
                    let new_name = entry.and_then(|entry| entry.renamed_to.as_ref());
                    (Removed, new_name.map(|new_name| format!("it was renamed to `{new_name}`, which has its state")))
                }
            };
        };
        if let Some(topic) = &known.missing_topic {
            return (Waiting, Some(format!("topic `{topic}` does not exist")));
        }
        let layout = known.definition.layout_id;
        let failed = tasks.iter().find(|task| task.state == TaskState::Failed);
        let failure = failed.map(|task| format!("{}: {}", task.id, task.error.as_deref().unwrap_or_default()));
        if let Some(refusal) = entry.and_then(|entry| entry.refusals.get(&layout)) {
            return (Outdated, Some(refusal.clone()));
        }
        if let Some(new_name) = entry.and_then(|entry| entry.renamed_to.as_ref()) {
            return (
                Outdated,
                Some(format!(
                    "it was renamed to `{new_name}`, which has its state; remove this file, or purge `{name}`"
                )),
            );
        }
        if let Some(lost) = entry.and_then(|entry| entry.refused.get(&layout)) {
            let lost: Vec<_> = lost.iter().map(|(step, why)| format!("`{step}` ({why})")).collect();
            let ways_out = "put the file back that the cluster ran, or set `on_state_loss: allow`";
            return (Outdated, Some(format!("this file would lose the state of {}; {ways_out}", lost.join(" and "))));
        }
        if entry.and_then(|entry| entry.next.as_ref()).is_some_and(|next| next.is_stalled) {
            let cause = failure.unwrap_or_else(|| "no task is reading them".into());
            let why = format!(
                "the new layout waits for the old one to drain its repartition topics ({cause}). Put the old layout \
                 back with the cause mended, or give up the unread records with `on_state_loss: allow`"
            );
            return (Failed, Some(why));
        }
        if failure.is_some() {
            return (Failed, failure);
        }
        let is_placed = |entry: &&TopologyEntry| known.arrival.is_some() && entry.seen.contains(&layout);
        let Some(entry) = entry.filter(is_placed) else { return (Starting, Some("waits for a rebalance".into())) };
        let is_opening = |task: &&TaskStatus| task.role == TaskRole::Active && task.state < TaskState::Running;
        match tasks.iter().find(is_opening) {
            // While a pause holds a change of layout back, no other file would help.
            _ if entry.wanted() != layout && !(entry.controls.paused && entry.next.is_some()) => {
                (Outdated, Some(format!("the file here has layout {layout}, and the cluster runs {}", entry.wanted())))
            }
            _ if entry.controls.paused => (
                Paused,
                entry.next.as_ref().map(|_| "the new layout starts after a resume has let the old one drain".into()),
            ),
            _ if entry.next.is_some() => (Starting, Some("waits for the old tasks to drain and close".into())),
            _ if entry.cleanup.is_some() => (Starting, Some("waits for old internal topics to be deleted".into())),
            _ if let Some((task, why)) = tasks.iter().find_map(|task| Some((task, task.waiting.as_ref()?))) => {
                (Waiting, Some(format!("{} {why}", task.id)))
            }
            Some(task) => (Starting, Some(format!("{} is {}", task.id, task.state))),
            None => (Running, tasks.iter().find_map(stalled_step)),
        }
    }
}
