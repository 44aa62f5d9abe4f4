//! A topology's rebuild, as status and the event log tell of it.

use std::collections::BTreeMap;

use super::InstanceState;
use crate::rebuild::Estimate;
use crate::{EventKind, RebuildOutcome, RebuildPhase, RebuildStatus, TaskState, TaskStatus};
use anabranch_coordination::{FinishedRebuild, Phase, Rebuild, TopologyEntry};
use anabranch_types::{LayoutId, Name};

/// What the instance keeps of the rebuilds that are under way, by topology.
#[derive(Default)]
pub(super) struct RebuildViews {
    estimates: BTreeMap<Name, Estimate>,
    logged: BTreeMap<Name, Logged>,
}

/// What the event log last said of a rebuild.
struct Logged {
    build: Name,
    phase: RebuildPhase,
    held_up: Option<String>,
}

impl InstanceState {
    pub(crate) fn note_estimate(&mut self, topology: &Name, estimate: Estimate) {
        self.rebuilds.estimates.insert(topology.clone(), estimate);
    }

    /// The edits that wait for a rebuild of which a task here has failed on a stored row, each with that build.
    pub(crate) fn edits_behind_failures(&self) -> Vec<(Name, LayoutId)> {
        let mut edits = Vec::new();
        for entry in self.members.entries().values() {
            let Some((rebuild, queued)) = entry.rebuild.as_ref().zip(entry.queued) else { continue };
            let mut views = self.views.iter().flatten().filter(|(task, _)| task.topology == entry.index);
            if rebuild.phase == Phase::Rederiving && views.any(|(_, view)| view.can_skip) {
                edits.push((rebuild.build.clone(), queued));
            }
        }
        edits
    }

    /// `tasks` are those that run here beside the topology's own.
    pub(super) fn rebuild_status(&self, entry: &TopologyEntry, tasks: Vec<TaskStatus>) -> Option<RebuildStatus> {
        let rebuild = entry.rebuild.as_deref()?;
        let estimate = self.rebuilds.estimates.get(&entry.name);
        let estimate = estimate.filter(|estimate| estimate.build == rebuild.build && estimate.phase == rebuild.phase);
        let failed = tasks.iter().find_map(|task| Some(format!("{}: {}", task.id, task.error.as_ref()?)));
        let mut own_views = self.views.iter().flatten().filter(|(task, _)| task.topology == entry.index);
        let failed = failed.or_else(|| own_views.find_map(|(_, view)| view.next_plan_error.clone()));
        let waiting = tasks.iter().find_map(|task| Some(format!("{} {}", task.id, task.waiting.as_ref()?)));
        let parked = tasks.iter().find(|task| task.state == TaskState::Parked);
        let reason = match entry.controls.paused {
            true => Some("the topology is paused".to_owned()),
            false => (rebuild.held_up.clone().or(waiting))
                .or_else(|| parked.map(|task| format!("{} is parked, since no file here defines it", task.id)))
                .or_else(|| rebuild.awaits_copies.then(|| "it waits for its standbys to catch up".to_owned())),
        };
        Some(RebuildStatus {
            build: rebuild.build.split_build().1,
            phase: phase_of(rebuild),
            steps: steps_of(rebuild).map(Name::to_string).collect(),
            done: estimate.map_or(0.0, |estimate| estimate.done),
            seconds_left: estimate.and_then(|estimate| estimate.time_left).map(|left| left.as_secs()),
            is_held_up: rebuild.held_up.is_some(),
            reason,
            error: failed,
            tasks,
        })
    }

    /// Logs what the last rebalance has done to each rebuild.
    pub(crate) fn log_rebuilds(&mut self) {
        let (entries, mut earlier) = (self.members.entries(), std::mem::take(&mut self.rebuilds.logged));
        let emit = |kind, name: &Name, message| self.event_log.emit_plain(kind, Some(name), message, None);
        earlier.retain(|name, logged| {
            let entry = entries.get(name);
            if entry.and_then(|entry| entry.rebuild.as_ref()).is_some_and(|rebuild| rebuild.build == logged.build) {
                return true;
            }
            let finished = entry.and_then(|entry| entry.last_rebuild.as_ref());
            let message = match finished.filter(|finished| finished.build == logged.build) {
                Some(finished) => format!("rebuilt `{name}`: {}", outcome_of(finished)),
                None => format!("cancelled the rebuild of `{name}` as build {}", logged.build.split_build().1),
            };
            emit(EventKind::Rebuild, name, message);
            false
        });

        for (name, rebuild) in entries.iter().filter_map(|(name, entry)| Some((name, entry.rebuild.as_deref()?))) {
            let (logged, phase) = (earlier.get(name), phase_of(rebuild));
            if logged.is_none() {
                let steps: Vec<_> = steps_of(rebuild).map(|step| format!("`{step}`")).collect();
                let what = if steps.is_empty() { "the rows".to_owned() } else { steps.join(", ") };
                let number = rebuild.build.split_build().1;
                emit(EventKind::Rebuild, name, format!("rebuilding {what} of `{name}` as build {number}"));
            }
            if phase != logged.map_or(RebuildPhase::Building, |logged| logged.phase) {
                emit(EventKind::Rebuild, name, format!("the rebuild of `{name}` is {phase}"));
            }
            if let Some(why) = &rebuild.held_up
                && logged.is_none_or(|logged| logged.held_up != rebuild.held_up)
            {
                self.event_log.emit(
                    EventKind::Waiting,
                    Some(name),
                    format!("the rebuild of `{name}` is held up: {why}"),
                );
            }
            let logged = Logged { build: rebuild.build.clone(), phase, held_up: rebuild.held_up.clone() };
            self.rebuilds.logged.insert(name.clone(), logged);
        }
        self.rebuilds.estimates.retain(|name, _| self.rebuilds.logged.contains_key(name));
    }
}

pub(super) fn outcome_of(FinishedRebuild { build, counts }: &FinishedRebuild) -> RebuildOutcome {
    RebuildOutcome {
        build: build.split_build().1,
        rows_written: counts.written,
        rows_deleted: counts.deleted,
        rows_left: counts.left,
        new_failures: counts.failures,
    }
}

fn phase_of(rebuild: &Rebuild) -> RebuildPhase {
    match rebuild.phase {
        Phase::Building => RebuildPhase::Building,
        Phase::Switching | Phase::Closing => RebuildPhase::Switching,
        Phase::Rederiving => RebuildPhase::Rederiving,
        Phase::Publishing => RebuildPhase::Publishing,
        Phase::Retiring => RebuildPhase::Retiring,
    }
}

/// The steps that a user can name. An id with a dot is that of a state which belongs to another step.
fn steps_of(rebuild: &Rebuild) -> impl Iterator<Item = &Name> {
    rebuild.scope.rebuilt.union(&rebuild.scope.rederived).filter(|step| !step.as_str().contains('.'))
}
