//! B9: tries an edit of rows on the stored rows, while the old version still runs.
//!
//! Such an edit has no candidate, so a new step would otherwise meet the rows only after the switch, when a failure stops
//! the topology. Before it claims its rows, each old task therefore sends them through the new plan's operators, and
//! throws away all that those do. The switch waits for the claims, and so does not happen while a row fails.
//!
//! A row goes no further than the first stateful step or output on its way. What follows a stateful step depends on
//! other rows too, and could fail here on a partial result that the real run would never write.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::{Task, TaskFailure};
use crate::operator::scan::{SCAN_KEYS, rest_from};
use crate::operator::{ClosedBranch, Graph, OperatorError, Outbox, Policy, ScanRoute, TaskContext};
use crate::plan::{Plan, RowHolder, Stage};
use crate::state::{State, Store};
use anabranch_types::{Duty, Millis, Name, RebuildDuty, TopicId};

/// How far an old task has tried its rows. A task that reopens begins again.
pub struct DryRun {
    plan: Arc<Plan>,
    /// The duty that the new version will have.
    duty: RebuildDuty,
    /// The steps whose rows are still to be tried, as a stage of `plan` and an index into its row holders. The last is
    /// under way.
    holders: Vec<(Arc<Stage>, usize)>,
    /// The stored key to go on from.
    from: Vec<u8>,
    /// Lends empty states to the steps that the old task does not have.
    store: Store,
    /// What the row at `from` has failed with.
    failure: Option<TaskFailure>,
    /// The task has committed since the failure, and so may have changed that row.
    may_retry: bool,
}

impl DryRun {
    pub fn is_due(&self) -> bool {
        !self.holders.is_empty() && (self.failure.is_none() || self.may_retry)
    }

    pub fn has_passed(&self) -> bool {
        self.holders.is_empty()
    }

    pub fn note_commit(&mut self) {
        self.may_retry = true;
    }
}

impl Task {
    /// Gives the old version's task the plan that is to replace it, if the instance has that.
    pub fn set_next_plan(&mut self, plan: Option<&Arc<Plan>>) {
        let duty = self.shared.duty.as_ref().filter(|duty| duty.duty == Duty::Claim && !self.shared.scan.has_ended);
        // A run outlives its file here, since the rebuild goes on for as long as another instance has that file.
        self.dry_run.take_if(|run| duty.is_none_or(|duty| duty.build != run.duty.build));
        let Some((plan, duty)) = plan.zip(duty).filter(|(_, duty)| !duty.scope.rescanned.is_empty()) else { return };
        if self.dry_run.as_ref().is_some_and(|run| Arc::ptr_eq(&run.plan, plan)) {
            return;
        }
        let (duty, mut holders) = (RebuildDuty { duty: Duty::Rederive, ..duty.clone() }, Vec::new());
        let stages = plan.layout().stages.keys().filter_map(|name| plan.stage(name));
        // Under another policy, no row can stop the new version.
        for stage in stages.filter(|stage| stage.policy == Policy::Fail) {
            // The rows of a foreign-key lookup emerge only after two repartitions.
            for (at, holder) in stage.row_holders.iter().enumerate().filter(|(_, it)| it.node == it.outlet) {
                if self.kept_state(&holder.step, plan, &duty).is_some() && holder.route(stage, &duty).is_some() {
                    holders.push((stage.clone(), at));
                }
            }
        }
        let (plan, store) = (plan.clone(), Store::in_memory());
        let run = DryRun { plan, duty, holders, from: Vec::new(), store, failure: None, may_retry: false };
        self.dry_run = Some(Box::new(run));
    }

    /// Why the next plan cannot take this task's rows, if it cannot.
    pub fn next_plan_failure(&self) -> Option<&TaskFailure> {
        self.dry_run.as_ref()?.failure.as_ref()
    }

    /// The index of this task's state of `step`, if the `next` plan goes on with that state.
    fn kept_state(&self, step: &Name, next: &Plan, duty: &RebuildDuty) -> Option<usize> {
        let [old, new] = [&*self.plan, next].map(|plan| plan.layout().stage_with_state(step).map(|(_, shape)| shape));
        let is_kept = old == new && !duty.scope.rebuilt.contains(step) && !duty.scope.rederived.contains(step);
        self.stage.states.binary_search(step).ok().filter(|_| is_kept)
    }

    /// Tries one slice of rows.
    pub(super) fn continue_dry_run(&mut self) {
        let Some(mut run) = self.dry_run.take() else { return };
        if let Some((stage, holder)) = run.holders.last().cloned() {
            (run.failure, run.may_retry) = (None, false);
            match self.try_slice(&mut run, &stage, &stage.row_holders[holder]) {
                Ok(Some(rest)) => run.from = rest,
                Err(OperatorError::Stop(failure)) if failure.is_by_policy => {
                    run.failure = Some(TaskFailure { record: None, ..*failure });
                }
                // Any other trouble is not the row's fault, and must not hold the edit up.
                Ok(None) | Err(_) => {
                    run.holders.pop();
                    run.from.clear();
                }
            }
        }
        // The leader must see progress. No step has the empty name, so the claims will start from their first row.
        self.record_scan(Duty::Claim, Some((Name::new(""), run.from.clone())));
        self.dry_run = Some(run);
    }

    /// Returns the key to go on from, if there may be more to try.
    fn try_slice(
        &mut self,
        run: &mut DryRun,
        stage: &Stage,
        holder: &RowHolder,
    ) -> Result<Option<Vec<u8>>, OperatorError> {
        let mut shared = TaskContext::new(self.id().clone(), Policy::Fail, Outbox::new([], run.plan.compression()));
        (shared.duty, shared.now, shared.replaying) = (Some(run.duty.clone()), self.shared.now, true);
        shared.secrets = run.plan.secrets().clone();
        shared.counters.emitted.resize(stage.nodes.len(), 0);
        let Some((route, first)) = holder.route(stage, &run.duty).zip(self.inputs.first()) else { return Ok(None) };
        shared.position = first.position();
        for step in &stage.states {
            let id = (run.duty.build.clone(), step.clone(), self.id().partition);
            shared.states.push(State::open(&run.store, id, TopicId::default())?);
        }

        // The kept states are lent as of the last seal. Their open epochs stay here, and what the steps change is dropped.
        let mut lent = Vec::new();
        for (there, step) in stage.states.iter().enumerate() {
            if let Some(here) = self.kept_state(step, &run.plan, &run.duty) {
                lent.push((here, there, self.shared.states[here].take_open_epoch()));
                std::mem::swap(&mut self.shared.states[here], &mut shared.states[there]);
            }
        }
        let sent = catch_unwind(AssertUnwindSafe(|| send_rows(stage, holder, route, &mut run.from, &mut shared)));
        for (here, there, open_epoch) in lent {
            std::mem::swap(&mut self.shared.states[here], &mut shared.states[there]);
            self.shared.states[here].replace_open_epoch(open_epoch);
        }
        sent.unwrap_or(Ok(None))
    }
}

/// Sends the rows of `holder` from the key `from` on. If one fails, `from` is left at that row.
fn send_rows(
    stage: &Stage,
    holder: &RowHolder,
    route: ScanRoute,
    from: &mut Vec<u8>,
    shared: &mut TaskContext,
) -> Result<Option<Vec<u8>>, OperatorError> {
    let (mut graph, reached) = (Graph::default(), BTreeSet::from_iter(holder.nodes()));
    for (id, node) in stage.nodes.iter().enumerate() {
        let runs = reached.contains(&id) && node.wiring.output.is_none();
        let operator = if runs { node.operator.fork() } else { Box::new(ClosedBranch) };
        graph.add(operator, node.wiring.clone(), Millis::MIN, false);
    }
    shared.scan.routes.insert(holder.outlet, route);
    graph.open(shared)?;
    let sent = graph.with_rescannable(holder.node, shared, |rows, cx| {
        let (first, end) = ([rows.row_tag()], [rows.row_tag() + 1]);
        let keys = cx.state_mut().keys(from.as_slice().max(first.as_slice()), &end, SCAN_KEYS)?;
        for key in &keys {
            key[..].clone_into(from);
            cx.spend_quota();
            cx.resending(|cx| rows.resend(key, cx))?;
        }
        Ok(rest_from(&keys, SCAN_KEYS))
    });
    sent.unwrap_or(Ok(None))
}
