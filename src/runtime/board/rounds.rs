//! What a member reports, what it does with the answer, and when it starts another round.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::{Arrival, Board, Desk, Grant, Life};
use crate::cluster::{Action, Answered, Assignment, Catalog, Hold, ProcessReport, Report, Request, Role, TaskKey};
use crate::cluster::{Entry, MAX_STORED_TASKS, TopologyIndex};
use crate::log::Membership;
use crate::model::{LayoutId, Name};
use crate::runtime::EventKind;
use crate::runtime::journal::tasks;

/// Counts the times that a worker has lost its tasks. Work of an earlier tenure is never committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tenure(u64);

/// When a member should join again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejoin {
    /// To finish what a rebalance began.
    Now,
    /// To ask for something new, at this time.
    Request(Instant),
    Never,
}

/// A report that is under way.
pub(super) struct Sent {
    report: Answered,
    tenure: Tenure,
    is_first: bool,
    /// It carried what the whole process has in common.
    speaks: bool,
    layouts: BTreeSet<LayoutId>,
    overdue: BTreeSet<TopologyIndex>,
    requests: Vec<Request>,
}

impl Desk {
    pub(super) fn is_stable(&self) -> bool {
        self.sent.is_none() && self.has_been_answered
    }

    pub(super) fn end_tenure(&mut self) {
        self.tenure.0 += 1;
        (self.membership, self.has_been_answered, self.must_rejoin) = (None, false, true);
        self.assigned.clear();
    }

    /// Whether the worker still has a task, or a role, that it has been told to give up.
    fn is_releasing(&self) -> bool {
        self.live.iter().any(|(task, live)| match self.assigned.get(task) {
            Some(grant) => live.is_active && grant.role != Role::Active,
            None => true,
        })
    }

    fn has_warmed_up(&self) -> bool {
        let mut awaited = self.assigned.iter().filter(|(_, grant)| matches!(grant.role, Role::Warmup | Role::Heir));
        awaited.any(|(task, _)| {
            self.live.get(task).and_then(|live| live.least_lag.get()).is_some_and(|lag| lag <= self.acceptable_lag)
        })
    }

    /// Whether a warm-up has failed, and the leader still keeps a slot for it.
    fn wastes_a_slot(&self) -> bool {
        let mut warmups = self.assigned.iter().filter(|(_, grant)| grant.role == Role::Warmup);
        warmups.any(|(task, _)| {
            self.live.get(task).is_some_and(|live| live.view.status.error.is_some() && !live.was_reported_failed)
        })
    }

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

impl Board {
    /// A process joins with all that it starts with, so that the leader places it all at once.
    pub(in crate::runtime) fn may_join(&self, worker: u16) -> bool {
        self.desk(worker).generation.is_some() || self.known.values().all(|known| known.is_published)
    }

    /// Begins a round. `stored` gives the tasks whose state is on disk.
    pub(in crate::runtime) fn report(&mut self, worker: u16, stored: impl FnOnce() -> BTreeSet<TaskKey>) -> Report {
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

    pub(in crate::runtime) fn joined(&mut self, worker: u16, membership: Membership, leads: bool) {
        // The group keeps a static member that misses a round, and the leader may then give its tasks away.
        let missed_a_round =
            self.desk(worker).membership.as_ref().is_some_and(|last| last.generation + 1 < membership.generation);
        if missed_a_round && self.config.instance_id.is_some() {
            self.lose(worker, self.tenure(worker), "it missed a rebalance");
        }
        let desk = self.desk_mut(worker);
        (desk.generation, desk.has_led) = (Some(membership.generation), leads);
        desk.membership = Some(membership);
    }

    /// Ends a round. `catalog` has been read as far as the assignment asks.
    pub(in crate::runtime) fn synced(&mut self, worker: u16, assignment: Assignment, catalog: &Catalog) {
        let Some(sent) = self.desk_mut(worker).sent.take() else { return };
        if sent.tenure != self.desk(worker).tenure {
            return;
        }
        // A static member that restarts is given its old assignment, whatever it has just reported.
        let fits = |old: Answered| {
            let is_listed = |peer: &crate::cluster::Peer| peer.url == self.config.url;
            (old.seat, old.workers, old.standbys) == (sent.report.seat, sent.report.workers, sent.report.standbys)
                && catalog.roster().get(&old.seat.process).is_some_and(is_listed)
                // The leader may have been this process, and have had a change to see through.
                && catalog.entries().all(|entry| entry.is_steady())
        };
        let is_answered = assignment.answers == Some(sent.report);
        let kept = assignment.answers.filter(|old| sent.is_first && fits(*old));
        let mut assigned = grants(&assignment, catalog);
        let granted = assigned.len();
        let siblings = || (0..).zip(&self.desks).filter(|(number, _)| *number != worker);
        assigned.retain(|task, _| siblings().all(|(_, sibling)| !sibling.assigned.contains_key(task)));

        let desk = self.desk_mut(worker);
        desk.must_rejoin |= !is_answered && kept.is_none() || assigned.len() < granted;
        desk.has_been_answered |= is_answered || kept.is_some();
        (desk.assigned, desk.synced) = (assigned, desk.generation.unwrap_or(0));
        (desk.rejoin_once_released, desk.acceptable_lag) = (assignment.rejoin, assignment.acceptable_lag);
        if sent.speaks {
            self.take_in(catalog);
            if is_answered {
                self.requests.retain(|request| !sent.requests.contains(request));
                // Whatever the leader left parked has a new wait before it.
                self.parked_since
                    .iter_mut()
                    .filter(|(at, _)| sent.overdue.contains(at))
                    .for_each(|(_, since)| *since = Instant::now());
            }
            if is_answered || kept.is_some_and(|old| old.digest == sent.report.digest) {
                self.note_answered(&sent.layouts);
            }
        }
        if self.is_between_rebalances() {
            let (generation, count) = (self.generation(), self.grants().count());
            let instances = catalog.roster().len();
            let message =
                format!("rebalanced: generation {generation}, instances: {instances}, here: {}", tasks(count));
            self.journal.tell(EventKind::Rebalanced, None, message);
        }
        self.review();
    }

    fn take_in(&mut self, catalog: &Catalog) {
        let earlier = std::mem::take(&mut self.entries);
        self.expected.clear();
        for entry in catalog.entries() {
            let seats = entry.places().flat_map(|(_, place)| place.seats());
            let count = seats.filter(|seat| seat.process == self.config.process).count();
            if count > 0 && entry.next.is_none() {
                self.expected.insert(entry.layout, count);
            }
            let is_renewed = earlier.get(&entry.name).is_some_and(|old| old.index != entry.index);
            if let Some(known) = self.known.get_mut(&entry.name) {
                known.missing.take_if(|_| entry.seen.contains(&known.plan.layout_id()));
                known.fault.take_if(|_| is_renewed);
            }
            self.entries.insert(entry.name.clone(), entry.clone());
        }
        // A purge may have taken a layout that was being published just then.
        for known in self.known.values_mut().filter(|known| catalog.layout(known.plan.layout_id()).is_none()) {
            (known.is_published, known.is_answered) = (false, false);
        }
    }

    fn note_answered(&mut self, layouts: &BTreeSet<LayoutId>) {
        let generation = self.generation();
        for known in
            self.known.values_mut().filter(|known| known.is_published && layouts.contains(&known.plan.layout_id()))
        {
            known.is_answered = true;
            known.edited_from.clear();
            known.arrival.get_or_insert(Arrival::Rebalanced { generation });
        }
    }

    pub(in crate::runtime) fn rejoin(&self, worker: u16) -> Rejoin {
        let desk = self.desk(worker);
        if self.life > Life::Working {
            return Rejoin::Never;
        }
        let has_released = desk.rejoin_once_released && !desk.is_releasing();
        if desk.must_rejoin || has_released || desk.has_warmed_up() || desk.wastes_a_slot() {
            return Rejoin::Now;
        }
        if worker != self.speaker() {
            return Rejoin::Never;
        }
        let mut unheard = self.known.values().filter(|known| known.is_published && !known.is_answered);
        if !self.requests.is_empty() || unheard.any(|known| !self.expected.contains_key(&known.plan.layout_id())) {
            return Rejoin::Request(Instant::now());
        }
        self.parked_since
            .values()
            .min()
            .map_or(Rejoin::Never, |since| Rejoin::Request(*since + self.config.park_timeout))
    }

    /// The other members here join too, rather than hear of it with their next heartbeat.
    pub(in crate::runtime) fn request_rebalance(&mut self) {
        self.rebalances_requested += 1;
        self.desks.iter_mut().filter(|desk| desk.is_stable()).for_each(|desk| desk.must_rejoin = true);
    }

    /// Starts a round, so that the leader looks again at something that it waits for.
    pub(in crate::runtime) fn call_round(&mut self) {
        self.desk_mut(self.speaker()).must_rejoin = true;
    }

    pub(in crate::runtime) fn request(&mut self, topology: &Name, birth: Option<u64>, action: Action) -> Request {
        let request = Request { id: self.next_id(), topology: topology.clone(), birth, action };
        self.requests.push(request.clone());
        request
    }

    /// Whether the leader has acted on `request`, once it has answered.
    pub(in crate::runtime) fn verdict_on(&self, request: &Request) -> Option<bool> {
        let entry = self.entries.get(&request.topology).filter(|entry| Some(entry.birth) == request.birth);
        let is_granted = entry.map_or(request.action == Action::Purge, |entry| entry.handled.contains(&request.id));
        (!self.requests.contains(request)).then_some(is_granted)
    }

    pub(in crate::runtime) fn tenure(&self, worker: u16) -> Tenure {
        self.desk(worker).tenure
    }

    /// What a commit of `tenure` is fenced with.
    pub(in crate::runtime) fn membership(&self, worker: u16, tenure: Tenure) -> Option<&Membership> {
        let desk = self.desk(worker);
        desk.membership.as_ref().filter(|_| desk.tenure == tenure)
    }

    /// Takes every task from a worker that can no longer tell whether they are its own.
    pub(in crate::runtime) fn lose(&mut self, worker: u16, tenure: Tenure, cause: impl std::fmt::Display) {
        let desk = self.desk_mut(worker);
        if desk.tenure != tenure {
            return;
        }
        let count = desk.assigned.len();
        desk.end_tenure();
        if count > 0 {
            let message =
                format!("worker {worker} dropped its {} and rejoins, with nothing lost: {cause}", tasks(count));
            self.journal.tell(EventKind::Migrated, None, message);
        }
        self.review();
    }

    pub(super) fn generation(&self) -> i32 {
        self.desks.iter().map(|desk| desk.synced).max().unwrap_or(0)
    }

    pub(in crate::runtime) fn leads(&self) -> bool {
        self.desks.iter().any(|desk| desk.has_led)
    }

    /// Whether every member has its assignment of the same generation.
    pub(in crate::runtime) fn is_between_rebalances(&self) -> bool {
        let speaker = self.desk(self.speaker());
        speaker.is_stable() && self.working().all(|(_, desk)| desk.is_stable() && desk.synced == speaker.synced)
    }

    /// Whether, beyond that, no member has a reason to rejoin soon.
    pub(in crate::runtime) fn is_calm(&self) -> bool {
        let is_content = |(worker, _)| match self.rejoin(worker) {
            Rejoin::Now => false,
            Rejoin::Request(at) => at > Instant::now(),
            Rejoin::Never => !self.desk(worker).rejoin_once_released,
        };
        self.is_between_rebalances() && self.unpublished().next().is_none() && self.working().all(is_content)
    }
}

/// A task that the catalog no longer has is from a round that another has overtaken, and is left out.
fn grants(assignment: &Assignment, catalog: &Catalog) -> BTreeMap<TaskKey, Arc<Grant>> {
    let grant = |(&task, &role): (&TaskKey, &Role)| Some((task, Arc::new(Grant::of(task, role, catalog)?)));
    assignment.tasks.iter().filter_map(grant).collect()
}
