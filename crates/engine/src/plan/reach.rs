//! Walks the operators of a compiled plan, across its repartitions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Stage, Target};
use crate::operator::{NodeId, Wiring};
use anabranch_types::{Input, Name};

/// A node of a plan: its stage, and its position there.
pub type PlanNode<'a> = (&'a Name, NodeId);

/// The links between all the nodes of a plan.
pub struct PlanLinks<'a> {
    stages: &'a BTreeMap<Name, Arc<Stage>>,
    next: BTreeMap<PlanNode<'a>, Vec<PlanNode<'a>>>,
    previous: BTreeMap<PlanNode<'a>, Vec<PlanNode<'a>>>,
}

impl<'a> PlanLinks<'a> {
    pub fn of(stages: &'a BTreeMap<Name, Arc<Stage>>) -> Self {
        let mut links = Self { stages, next: BTreeMap::new(), previous: BTreeMap::new() };
        for (name, stage) in stages {
            for (id, node) in stage.nodes.iter().enumerate() {
                for feeder in node.wiring.feeders.iter().chain(&node.wiring.side) {
                    links.add((name, *feeder), (name, id));
                }
                if let Some(Target::Repartition(topic)) = stage.target_of(id) {
                    links.receivers(topic).into_iter().for_each(|receiver| links.add((name, id), receiver));
                }
            }
        }
        links
    }

    fn add(&mut self, from: PlanNode<'a>, to: PlanNode<'a>) {
        self.next.entry(from).or_default().push(to);
        self.previous.entry(to).or_default().push(from);
    }

    /// The nodes at which the records of the repartition topic `id` enter their stage.
    pub fn receivers(&self, id: &Name) -> Vec<PlanNode<'a>> {
        let input = Input::Repartition(id.clone());
        let readers = self.stages.iter().filter_map(|(name, stage)| Some((name, stage.entry_points.get(&input)?)));
        readers.flat_map(|(name, point)| point.ports().iter().map(move |port| (name, port.entry))).collect()
    }

    pub fn nodes(&self) -> impl Iterator<Item = PlanNode<'a>> + use<'a> {
        self.stages.iter().flat_map(|(name, stage)| (0..stage.nodes.len()).map(move |id| (name, id)))
    }

    pub fn stage(&self, (stage, _): PlanNode<'a>) -> &'a Stage {
        &self.stages[stage]
    }

    pub fn wiring(&self, node: PlanNode<'a>) -> &'a Wiring {
        &self.stage(node).nodes[node.1].wiring
    }

    /// The id of the state that `node` uses.
    pub fn state(&self, node: PlanNode<'a>) -> Option<&'a Name> {
        self.wiring(node).state.map(|at| &self.stage(node).states[at])
    }

    /// The id of the step, if `node` is one that follows a watermark.
    pub fn timed_step(&self, node: PlanNode<'a>) -> Option<&'a Name> {
        self.stage(node).timed_steps.iter().find(|(_, id)| *id == node.1).map(|(step, _)| step)
    }

    pub fn sends_events(&self, node: PlanNode<'a>) -> bool {
        self.stage(node).sends_events(node.1)
    }

    pub fn next(&self, node: PlanNode<'a>) -> &[PlanNode<'a>] {
        self.next.get(&node).map_or(&[], Vec::as_slice)
    }

    pub fn previous(&self, node: PlanNode<'a>) -> &[PlanNode<'a>] {
        self.previous.get(&node).map_or(&[], Vec::as_slice)
    }

    /// The nodes `from`, and all that they lead to along links that are `followed`.
    pub fn downstream(
        &self,
        from: impl IntoIterator<Item = PlanNode<'a>>,
        mut followed: impl FnMut(PlanNode<'a>, PlanNode<'a>) -> bool,
    ) -> BTreeSet<PlanNode<'a>> {
        let (mut found, mut waiting) = (BTreeSet::new(), Vec::from_iter(from));
        while let Some(node) = waiting.pop() {
            if found.insert(node) {
                waiting.extend(self.next(node).iter().filter(|next| followed(node, **next)));
            }
        }
        found
    }

    /// The nodes `to`, and all that lead to them.
    pub fn upstream(&self, to: impl IntoIterator<Item = PlanNode<'a>>) -> BTreeSet<PlanNode<'a>> {
        let (mut found, mut waiting) = (BTreeSet::new(), Vec::from_iter(to));
        while let Some(node) = waiting.pop() {
            if found.insert(node) {
                waiting.extend(self.previous(node));
            }
        }
        found
    }
}

impl Stage {
    /// The topic that the node `id` writes.
    pub fn target_of(&self, id: NodeId) -> Option<&Target> {
        self.nodes[id].wiring.output.map(|at| &self.targets[at])
    }

    /// The links that end in an output of events.
    pub fn event_links(&self) -> Vec<(NodeId, NodeId)> {
        let outputs = (0..self.nodes.len()).filter(|id| self.sends_events(*id));
        outputs.flat_map(|id| self.nodes[id].wiring.feeders.iter().map(move |feeder| (*feeder, id))).collect()
    }

    /// Whether the node `id` is an output of events: a `to` with a topic of events, or a `topic_from`.
    pub fn sends_events(&self, id: NodeId) -> bool {
        match self.target_of(id) {
            Some(Target::Topic(output)) => !output.rows,
            Some(Target::Repartition(_)) => false,
            None => self.nodes[id].operator.picks_topics(),
        }
    }
}
