//! Decides what a redrive does with a dead letter: in which task, and at which nodes, its record goes on.
//!
//! The instance that takes the request and each task ask the same question here, so the request's counts are what the
//! tasks do.

use std::collections::BTreeSet;

use petgraph::Direction::Incoming;
use petgraph::graph::NodeIndex;
use petgraph::visit::EdgeRef;

use super::planner::{Edge, LogicalGraph, NodeRole};
use super::{EntryPoint, Plan, Stage, Target};
use crate::operator::dead_letter::{DeadLetter, LetterForm, Obstacle, StepInput};
use crate::operator::{NodeId, Policy, Wiring};
use anabranch_types::{Input, Name, Sizing, Storage, Topic};

/// What a redrive must know of a node.
#[derive(Clone, Copy, Debug, Default)]
pub struct RedriveFacts {
    /// The node is a table's source, or gets changes to rows.
    pub is_on_rows: bool,
    /// A source's record reaches the node at most once, and changes no state on the way. So it can be sent again.
    pub is_repeatable: bool,
}

/// What a redrive does with one dead letter.
pub enum LetterFate<'a> {
    Deliver(Delivery<'a>),
    /// A rebuild has read the record again since it failed.
    Rebuilt,
    Left(Obstacle),
}

/// Where a dead letter's record goes on.
pub struct Delivery<'a> {
    pub stage: &'a Name,
    pub partition: u32,
    /// The source's node, if the record is read again from there.
    pub source: Option<NodeId>,
    /// The nodes that the record has yet to pass.
    pub nodes: Vec<NodeId>,
}

impl RedriveFacts {
    pub(super) fn of(graph: &LogicalGraph, node: NodeIndex) -> Self {
        let is_table = |node: NodeIndex| matches!(&graph[node].role, NodeRole::Source(source) if source.is_table);
        let feeds = |node| graph.edges_directed(node, Incoming).filter(|edge| !matches!(edge.weight(), Edge::Side(_)));
        let is_on_rows = is_table(node) || feeds(node).any(|edge| graph[edge.source()].emits_rows);

        let (mut seen, mut pending) = (BTreeSet::new(), vec![node]);
        while let Some(next) = pending.pop() {
            for feeder in feeds(next).map(|edge| edge.source()) {
                let is_stateless = matches!(
                    graph[feeder].role,
                    NodeRole::Source(_) | NodeRole::Plain | NodeRole::Reader(_) | NodeRole::Global(_)
                );
                let multiplies = is_kind(&graph[feeder].site.step, "flat_map");
                // A feeder that is met twice has two paths to the node.
                if !is_stateless || multiplies || is_table(feeder) || !seen.insert(feeder) {
                    return Self { is_on_rows, is_repeatable: false };
                }
                pending.push(feeder);
            }
        }
        Self { is_on_rows, is_repeatable: !is_on_rows }
    }
}

impl Plan {
    /// The topic of the topology's `errors`, if it has one.
    pub fn dead_letter_topic(&self) -> Option<&Topic> {
        let stage = self.stages.values().next()?;
        let Policy::DeadLetter { output, .. } = stage.policy else { return None };
        stage.topic_of(output)
    }

    /// What a redrive does with `letter`, which this topology wrote.
    pub fn fate_of(&self, letter: &DeadLetter<'_>, sizing: &Sizing, storage: &Storage) -> LetterFate<'_> {
        let delivery = match &letter.form {
            LetterForm::Unfit(obstacle) => return LetterFate::Left(*obstacle),
            LetterForm::Step(encoded) => self.delivery_to_step(letter, encoded, sizing),
            LetterForm::Source | LetterForm::Whole | LetterForm::Unmarked => self.delivery_from_source(letter, sizing),
        };
        // Where the step is not known, its flow stands for it: the edit that moved the step may have been the rebuild.
        let starts: Vec<_> = match &delivery {
            Ok(delivery) => delivery.nodes.iter().map(|node| (delivery.stage, *node)).collect(),
            Err(_) => self.nodes_where(|wiring| letter.flow.is_some() && letter.is_in_flow(wiring.flow.as_ref())),
        };
        if storage.latest_build() > letter.build
            && self.states_of_events_after(starts).iter().any(|step| storage.owner(step).split_build().1 > letter.build)
        {
            return LetterFate::Rebuilt;
        }
        delivery.map_or_else(LetterFate::Left, LetterFate::Deliver)
    }

    fn delivery_from_source(&self, letter: &DeadLetter<'_>, sizing: &Sizing) -> Result<Delivery<'_>, Obstacle> {
        let is_unmarked = matches!(letter.form, LetterForm::Unmarked);
        let lost = if is_unmarked { Obstacle::Unmarked } else { Obstacle::StepGone };
        let source = self.source_of(&letter.partition.topic).ok_or(lost)?;
        if source.is_table {
            return Err(Obstacle::Row);
        }
        let input = source.inputs.iter().find(|input| input.topic().is_none_or(|it| *it == letter.partition.topic));
        let input = input.ok_or(lost)?;
        let found = self.stages.iter().find_map(|(name, stage)| match stage.entry_points.get(input)? {
            EntryPoint::Source { entry, .. } => Some((name, stage, *entry)),
            EntryPoint::Repartition(_) => None,
        });
        let (name, stage, entry) = found.ok_or(lost)?;
        let partitions = match input {
            Input::Generator { partitions, .. } => *partitions,
            _ => sizing.topics.get(&letter.partition.topic).copied().unwrap_or(0),
        };
        if letter.partition.index >= partitions {
            return Err(Obstacle::StepGone);
        }
        let delivery = |nodes| Delivery { stage: name, partition: letter.partition.index, source: Some(entry), nodes };
        if matches!(letter.form, LetterForm::Whole) || letter.flow.is_none() {
            return Ok(delivery(vec![entry]));
        }

        let wiring = |node: &NodeId| &*stage.nodes[*node].wiring;
        let mut in_flow = stage.nodes_from(entry);
        in_flow.retain(|node| letter.is_in_flow(wiring(node).flow.as_ref()));
        let mut nodes = self.first_nodes_of_step(letter, stage, in_flow.iter().copied())?;
        // A step with state also writes letters for its results, and 0.1.0 does not say which it wrote.
        let is_certain = |node: &NodeId| wiring(node).redrive.is_repeatable && wiring(node).state.is_none();
        if is_unmarked && !nodes.iter().all(is_certain) {
            return Err(Obstacle::Unmarked);
        }
        if letter.step != "to" && (nodes.is_empty() || !nodes.iter().all(|node| wiring(node).redrive.is_repeatable)) {
            // An edit has moved the step. The steps before it left no trace, so the record can begin the flow again.
            if is_unmarked
                && !in_flow.iter().all(|node| wiring(node).step == "to" || wiring(node).redrive.is_repeatable)
            {
                return Err(Obstacle::Unmarked);
            }
            let is_first = |node: &NodeId| {
                wiring(node).feeders.iter().all(|feeder| !letter.is_in_flow(wiring(feeder).flow.as_ref()))
            };
            nodes = in_flow.into_iter().filter(|node| is_first(node) && wiring(node).step != "to").collect();
        }
        let is_found = !nodes.is_empty() && nodes.iter().all(|node| wiring(node).redrive.is_repeatable);
        is_found.then(|| delivery(nodes)).ok_or(Obstacle::StepGone)
    }

    fn delivery_to_step(
        &self,
        letter: &DeadLetter<'_>,
        encoded: &[u8],
        sizing: &Sizing,
    ) -> Result<Delivery<'_>, Obstacle> {
        let input: StepInput<'_> = postcard::from_bytes(encoded).map_err(|_| Obstacle::Other)?;
        for (name, stage) in &self.stages {
            let nodes = self.first_nodes_of_step(letter, stage, 0..stage.nodes.len())?;
            if !nodes.is_empty() {
                // If the step begins in an earlier stage than the record failed in, it begins with a repartition, and
                // any task will do.
                let partition = input.task % sizing.tasks_of(name).max(1);
                return Ok(Delivery { stage: name, partition, source: None, nodes });
            }
        }
        Err(Obstacle::StepGone)
    }

    /// Those of `nodes` at which events enter the step where `letter` failed.
    fn first_nodes_of_step(
        &self,
        letter: &DeadLetter<'_>,
        stage: &Stage,
        nodes: impl Iterator<Item = NodeId>,
    ) -> Result<Vec<NodeId>, Obstacle> {
        let mut signatures = self.layout.stages.values().filter_map(|stage| stage.state.get(letter.step));
        if signatures.any(|signature| signature.kind == "join") {
            return Err(Obstacle::Join);
        }
        let is_its = |wiring: &Wiring| letter.is_in_flow(wiring.flow.as_ref()) && wiring.step == letter.step;
        let is_first = |node: &NodeId| {
            let wiring = &*stage.nodes[*node].wiring;
            let output = wiring.output.and_then(|output| stage.topic_of(output)).map(Topic::as_str);
            is_its(wiring)
                && !wiring.redrive.is_on_rows
                && wiring.feeders.iter().any(|feeder| !is_its(&stage.nodes[*feeder].wiring))
                && (output == letter.output || matches!(letter.form, LetterForm::Unmarked))
        };
        let first: Vec<_> = nodes.filter(is_first).collect();
        // The other outputs of the flow have had the record.
        if letter.step == "to" && first.len() > 1 { Err(Obstacle::Other) } else { Ok(first) }
    }

    fn nodes_where(&self, is_wanted: impl Fn(&Wiring) -> bool) -> Vec<(&Name, NodeId)> {
        let mut found = Vec::new();
        for (name, stage) in &self.stages {
            found.extend(
                (0..stage.nodes.len()).filter(|node| is_wanted(&stage.nodes[*node].wiring)).map(|it| (name, it)),
            );
        }
        found
    }

    /// The stateful steps that get events from `starts`, in any stage. A step on rows is left out, since a change to a
    /// row replaces what that row gave it before.
    fn states_of_events_after<'a>(&'a self, starts: Vec<(&'a Name, NodeId)>) -> BTreeSet<&'a Name> {
        let mut pending: Vec<_> = starts.into_iter().map(|(stage, node)| (stage, node, false)).collect();
        let (mut seen, mut states) = (BTreeSet::new(), BTreeSet::new());
        while let Some((name, node, follows_rows)) = pending.pop() {
            if !seen.insert((name, node, follows_rows)) {
                continue;
            }
            let (stage, wiring) = (&self.stages[name], &self.stages[name].nodes[node].wiring);
            let is_on_rows = (follows_rows || wiring.redrive.is_on_rows) && !is_kind(&wiring.step, "changes");
            // A lookup's state is a table, which events do not change.
            let owned = wiring.state.map(|state| &stage.states[state]).filter(|id| id.as_str() == wiring.step);
            states.extend(owned.filter(|_| !is_on_rows));
            pending.extend(wiring.targets.iter().map(|(target, _)| (name, *target, is_on_rows)));
            if let Some(Target::Repartition(id)) = wiring.output.map(|output| &stage.targets[output]) {
                for (name, stage) in &self.stages {
                    let entry_point = stage.entry_points.get(&Input::Repartition(id.clone()));
                    let ports = entry_point.map_or(&[][..], EntryPoint::ports);
                    pending.extend(ports.iter().map(|port| (name, port.entry, is_on_rows)));
                }
            }
        }
        states
    }
}

impl Stage {
    /// The links to close so that a source's record reaches `nodes`, and no other branch on its way there.
    pub fn links_away_from(&self, nodes: &[NodeId]) -> Vec<(NodeId, NodeId)> {
        let (mut before, mut pending) = (BTreeSet::new(), nodes.to_vec());
        while let Some(node) = pending.pop() {
            pending.extend(self.nodes[node].wiring.feeders.iter().filter(|feeder| before.insert(**feeder)));
        }
        let links = before.iter().flat_map(|from| self.nodes[*from].wiring.targets.iter().map(|(to, _)| (*from, *to)));
        links.filter(|(_, to)| !before.contains(to) && !nodes.contains(to)).collect()
    }

    /// `entry` and the nodes that its records can reach, in order.
    fn nodes_from(&self, entry: NodeId) -> Vec<NodeId> {
        let mut reached = BTreeSet::from([entry]);
        for node in entry..self.nodes.len() {
            if reached.contains(&node) {
                reached.extend(self.nodes[node].wiring.targets.iter().map(|(target, _)| *target));
            }
        }
        reached.into_iter().collect()
    }

    fn topic_of(&self, output: usize) -> Option<&Topic> {
        if let Target::Topic(output) = &self.targets[output] { Some(&output.topic) } else { None }
    }
}

/// Whether `step` names a step of this `kind` by its position.
fn is_kind(step: &str, kind: &str) -> bool {
    step.split_once(" #").is_some_and(|(own, _)| own == kind)
}
