//! Works out from the plan what a candidate or witness runs, and which old step each of its steps keeps pace with.

use std::collections::{BTreeMap, BTreeSet};

use super::coverage::gap_of;
use crate::operator::NodeId;
use crate::plan::{EntryPoint, Plan, PlanLinks, PlanNode, Target};
use anabranch_types::{Closing, Duty, Millis, Name, RebuildDuty, StepTiming};

/// One stage's part in following the old version.
pub struct FollowedBranches {
    /// By node: whether it leads to a step or an output that is being rebuilt.
    pub is_open: Vec<bool>,
    /// The states of the open nodes, in all stages.
    pub open_steps: BTreeSet<Name>,
    pub timed: Vec<TimedStep>,
    /// For the entry of each source: what its watermark reaches first, in any stage.
    pub first_reached: BTreeMap<NodeId, Vec<WatermarkUse>>,
    /// The nodes whose records can cause an event in an output, or reach a step that is not rebuilt. The candidate runs
    /// neither, so what it alone read there would be lost.
    pub serves_others: BTreeSet<NodeId>,
}

/// An open step that follows a watermark.
pub struct TimedStep {
    pub node: NodeId,
    pub timing: StepTiming,
    /// The step of the old version that it stands for.
    pub old: Option<(Name, StepTiming)>,
    /// Whether its final results become events in an output, and its state outlives the switch.
    pub sends_final_results: bool,
    /// Whether its state outlives the switch, and it leads to no output of events and no lookup at event time. Those
    /// must not get anything that the old version still holds.
    pub may_pass_cap: bool,
    /// Whether every timed step before it closes as in the old version. Otherwise such a step may still hold results
    /// that the old watermark has passed.
    pub has_same_upstream: bool,
    /// Whether no step after it follows a watermark.
    pub is_last_timed: bool,
    /// B3: windows that start before this time have lost some input.
    pub whole_from: Millis,
}

/// What a source's watermark is used for, with the id of the old step.
pub enum WatermarkUse {
    Step(Name),
    /// It tells the events of a lookup at event time that they need wait no longer.
    Table(Option<Name>),
}

impl FollowedBranches {
    pub fn of(plan: &Plan, stage: &Name, duty: &RebuildDuty) -> Self {
        let analysis = Analysis { plan, links: plan.links(), duty };
        let (open, links) = (analysis.open_nodes(), &analysis.links);
        let own = || links.nodes().filter(|node| node.0 == stage);
        let sources = plan.stage(stage).into_iter().flat_map(|stage| stage.entry_points.values());
        let entries = sources.filter_map(|point| match point {
            EntryPoint::Source { entry, .. } => own().nth(*entry),
            EntryPoint::Repartition(_) => None,
        });
        let is_kept =
            |node| links.state(node).is_some_and(|step| !analysis.is_rebuilt(step) && !analysis.only_reads(node));
        let serves_others = links.upstream(links.nodes().filter(|node| links.sends_events(*node) || is_kept(*node)));
        Self {
            serves_others: own().filter(|node| serves_others.contains(node)).map(|node| node.1).collect(),
            is_open: own().map(|node| open.contains(&node)).collect(),
            open_steps: open.iter().filter_map(|node| links.state(*node)).cloned().collect(),
            timed: own().filter(|node| open.contains(node)).filter_map(|node| analysis.timed_step(node)).collect(),
            first_reached: entries.map(|entry| (entry.1, analysis.first_reached(entry, &open))).collect(),
        }
    }
}

struct Analysis<'a> {
    plan: &'a Plan,
    links: PlanLinks<'a>,
    duty: &'a RebuildDuty,
}

impl<'a> Analysis<'a> {
    /// B4: the steps that are computed again, their outputs of rows, and all that leads to either. No output of events
    /// is among them.
    fn open_nodes(&self) -> BTreeSet<PlanNode<'a>> {
        let (links, scope) = (&self.links, &self.duty.scope);
        let goals = if self.duty.duty == Duty::Witness { &scope.witnessed } else { &scope.rebuilt };
        let is_goal = |node: PlanNode<'a>| links.state(node).is_some_and(|step| goals.contains(step));
        let steps = Vec::from_iter(links.nodes().filter(|node| is_goal(*node) && !self.only_reads(*node)));
        let is_staged = |node: &PlanNode<'a>| match links.stage(*node).target_of(node.1) {
            Some(Target::Topic(output)) => output.rows && scope.outputs.contains(&output.topic),
            _ => false,
        };
        let outputs = links.downstream(steps.iter().copied(), |_, _| true).into_iter().filter(is_staged);
        links.upstream(outputs.chain(steps.iter().copied()))
    }

    /// Whether `node` is a lookup that only reads a table. It has no state of its own, and so nothing to rebuild or keep.
    fn only_reads(&self, node: PlanNode<'a>) -> bool {
        let links = &self.links;
        links.wiring(node).side.is_some_and(|side| links.state((node.0, side)) == links.state(node))
    }

    fn timing(&self, node: PlanNode<'a>) -> Option<(&'a Name, &'a StepTiming)> {
        self.plan.description().switch.as_ref()?.timed.get_key_value(self.links.timed_step(node)?)
    }

    fn is_rebuilt(&self, step: &Name) -> bool {
        self.duty.duty == Duty::Candidate && self.duty.scope.rebuilt.contains(step)
    }

    fn old_step(&self, node: PlanNode<'a>) -> Option<(Name, StepTiming)> {
        let (step, timing) = self.timing(node)?;
        if self.duty.duty == Duty::Witness {
            return Some((step.clone(), timing.clone()));
        }
        let id = self.duty.scope.replaces.get(step).unwrap_or(step);
        match self.duty.old.as_ref().and_then(|old| old.switch.as_ref()) {
            Some(facts) => Some((id.clone(), facts.timed.get(id)?.clone())),
            // An earlier release recorded no timing. It did record the watermarks, which then apply as they are.
            None => Some((id.clone(), timing.clone())),
        }
    }

    fn timed_step(&self, node: PlanNode<'a>) -> Option<TimedStep> {
        let (links, (step, timing)) = (&self.links, self.timing(node)?);
        let closes_as_before = |other: PlanNode<'a>| {
            let old = self.old_step(other).map(|(_, old)| old.closing);
            self.timing(other).is_none_or(|(_, new)| old.as_ref() == Some(&new.closing))
        };
        // What an aggregate makes of the results is that aggregate's to cover.
        let is_aggregate = |node: PlanNode<'a>| {
            let states = &self.plan.layout().stages[node.0].state;
            links.state(node).is_some_and(|step| states[step].kind.starts_with("aggregate"))
        };
        let after = links.downstream([node], |_, next| !is_aggregate(next));
        let must_follow = |node: PlanNode<'a>| {
            links.sends_events(node) || self.timing(node).is_some_and(|(_, timing)| timing.closing == Closing::Lookup)
        };
        // A witness must leave out the same windows, or their rows would be deleted. It knows the step by its old id.
        let scope = &self.duty.scope;
        let renamed = scope.replaces.iter().find(|(_, old)| *old == step && self.duty.duty == Duty::Witness);
        let whole_from = match (scope.partial.get(renamed.map_or(step, |(new, _)| new)), &timing.closing) {
            (Some(time), Closing::Windows { shape, .. }) => time.saturating_add(gap_of(shape)),
            _ => Millis::MIN,
        };
        Some(TimedStep {
            node: node.1,
            timing: timing.clone(),
            old: self.old_step(node),
            sends_final_results: self.is_rebuilt(step)
                && timing.closing.has_final_results()
                && after.into_iter().any(|node| links.sends_events(node)),
            may_pass_cap: self.is_rebuilt(step) && !links.downstream([node], |_, _| true).into_iter().any(must_follow),
            has_same_upstream: links.upstream(links.previous(node).iter().copied()).into_iter().all(closes_as_before),
            is_last_timed: links
                .downstream([node], |_, _| true)
                .into_iter()
                .all(|it| it == node || self.timing(it).is_none()),
            whole_from,
        })
    }

    fn first_reached(&self, entry: PlanNode<'a>, open: &BTreeSet<PlanNode<'a>>) -> Vec<WatermarkUse> {
        let mut uses = Vec::new();
        self.links.downstream([entry], |from, to| {
            if !open.contains(&to) {
                return false;
            }
            let old = self.old_step(to).map(|(id, _)| id);
            if from.0 == to.0 && self.links.wiring(to).side == Some(from.1) {
                uses.extend(self.timing(to).map(|_| WatermarkUse::Table(old)));
                return false;
            }
            let goes_on = old.is_none();
            uses.extend(old.map(WatermarkUse::Step));
            goes_on
        });
        uses
    }
}
