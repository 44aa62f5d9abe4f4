//! What a member tells the leader when it joins.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::{Board, Desk, Tenure};
use anabranch_coordination::{
    Answered, Entry, Hold, MAX_STORED_TASKS, ProcessReport, Report, Request, Role, TaskKey, TopologyIndex,
};
use anabranch_types::LayoutId;

/// A report that is under way.
pub(super) struct Sent {
    pub report: Answered,
    pub tenure: Tenure,
    pub is_first: bool,
    /// It carried what the whole process has in common.
    pub speaks: bool,
    pub layouts: BTreeSet<LayoutId>,
    pub overdue: BTreeSet<TopologyIndex>,
    pub requests: Vec<Request>,
}

impl Board {
    /// Begins a round. `stored` gives the tasks whose state is on disk.
    pub fn report(&mut self, worker: u16, stored: impl FnOnce() -> BTreeSet<TaskKey>) -> Report {
        // A round has gone by without the speaker, and the leader would take the process for one that knows nothing.
        let stands_in = self.desk(worker).generation.is_some() && self.desk(self.speaker()).generation.is_none();
        let speaks = worker == self.speaker() || stands_in;
        let process = speaks.then(|| self.process_report(stored()));
        let (seat, workers, serial) = (self.config.seat(worker), self.config.workers, self.next_id());
        let desk = self.desk_mut(worker);
        let (generation, newcomer) = (desk.generation, !desk.has_been_answered);
        let report = Report { seat, workers, serial, generation, newcomer, held: desk.holdings(), process };
        let ProcessReport { known: layouts, overdue, requests, .. } = report.process.clone().unwrap_or_default();
        let (tenure, is_first) = (desk.tenure, generation.is_none());
        desk.sent = Some(Sent { report: report.answered(), tenure, is_first, speaks, layouts, overdue, requests });
        desk.must_rejoin = false;
        report
    }

    fn process_report(&self, mut stored: BTreeSet<TaskKey>) -> ProcessReport {
        stored.retain(|task| self.desks.iter().all(|desk| !desk.assigned.contains_key(task)));
        let live = self.desks.iter().flat_map(|desk| &desk.live);
        let mut report = ProcessReport {
            can_skip: live.filter(|(_, live)| live.view.can_skip).map(|(task, _)| task.topology).collect(),
            name: self.config.name.clone(),
            url: self.config.url.clone(),
            retired: self.retired.values().flatten().map(|plan| plan.layout_id()).collect(),
            overdue: self.overdue(Instant::now()),
            stored: stored.into_iter().take(MAX_STORED_TASKS).collect(),
            standbys: self.config.standbys,
            requests: self.requests.clone(),
            ..ProcessReport::default()
        };
        for (name, known) in self.known.iter().filter(|(_, known)| known.is_published) {
            let layout = known.plan.layout_id();
            report.known.insert(layout);
            report.edits.extend((!known.edited_from.is_empty()).then(|| (layout, known.edited_from.clone())));
            report.standbys_of.extend(known.plan.standbys().map(|count| (layout, count)));
            let is_pending = |entry: &Arc<Entry>| entry.layout != layout || entry.next.is_some();
            if known.plan.allows_state_loss() && self.entries.get(name).is_none_or(is_pending) {
                report.may_lose.insert(layout);
            }
        }
        report
    }
}

impl Desk {
    fn holdings(&mut self) -> BTreeMap<TaskKey, Hold> {
        let mut held = BTreeMap::new();
        for (task, grant) in &self.assigned {
            let live = self.live.get_mut(task);
            let has_started = live.as_ref().is_some_and(|live| live.view.has_started);
            let lag = live.as_ref().and_then(|live| live.least_lag.get());
            let has_failed =
                grant.role == Role::Warmup && live.as_ref().is_some_and(|live| live.view.status.error.is_some());
            live.into_iter().for_each(|live| live.was_reported_failed = has_failed);
            let hold = match grant.role {
                Role::Active if has_started => Hold::Running,
                Role::Active => Hold::Starting(lag),
                Role::Standby | Role::Heir => Hold::Standby(lag),
                // Its error stays until it has read all, and it may be close enough before that.
                Role::Warmup if has_failed && lag.is_none_or(|lag| lag > self.acceptable_lag) => Hold::FailedWarmup,
                Role::Warmup => Hold::Warmup(lag),
            };
            held.insert(*task, hold);
        }
        for (task, live) in self.live.iter().filter(|(_, live)| live.tenure == self.tenure) {
            let hold = held.entry(*task).or_insert(Hold::Standby(None));
            if live.is_active && !hold.is_active() {
                *hold = Hold::Releasing;
            }
        }
        held
    }
}
