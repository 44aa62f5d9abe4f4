//! Analyses the graph for the steps that take their records in event-time order: `fold`, `dedupe` and a stateful
//! `call`.
//!
//! Such a step may only take a record once no earlier one can still arrive. To know that, its task must know every
//! input whose records can reach the step, and the repartitions on the way. That is worked out here.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::Direction::Incoming;
use petgraph::graph::NodeIndex;
use petgraph::visit::EdgeRef;

use super::planner::{Edge, LogicalGraph, NodeRole};
use super::{Plan, Target};
use crate::operator::OrderUse;
use anabranch_types::{Input, Millis, Name, Sizing};

/// The inputs whose records can reach one step that needs event-time order.
pub struct OrderedStepInputs {
    pub step: Name,
    /// The inputs of the step's own stage. A task of that stage gets only its own partition of each.
    pub local: BTreeSet<Input>,
    /// The inputs of earlier stages, in levels. Level 0 has the sources, and each repartition topic is in a later level
    /// than everything that feeds it.
    pub remote: Vec<BTreeSet<Input>>,
    /// Set if all records come along one path from one ordered stream. It lists the stages that repartition on that
    /// path.
    single_path: Option<Vec<Name>>,
    /// Whether a lookup waits for rows that are computed from this step's output.
    pub feeds_lookup: bool,
}

impl OrderedStepInputs {
    /// The longest `idle_after` among the sources.
    pub fn idle_after(&self, plan: &Plan) -> Millis {
        let is_upstream = |input: &Input| self.local.contains(input) || self.remote[0].contains(input);
        let sources = plan.sources().iter().filter(|source| source.inputs.iter().any(is_upstream));
        sources.map(|source| source.idle_after).max().unwrap_or(0)
    }

    /// Whether the records already arrive in order, so that none need be buffered. They do if there is a single path,
    /// and only one task writes to each repartition topic on it.
    pub fn is_in_order(&self, sizing: &Sizing) -> bool {
        self.single_path.as_ref().is_some_and(|senders| senders.iter().all(|stage| sizing.tasks_of(stage) <= 1))
    }
}

/// The result of the analysis, for a whole topology.
pub struct OrderAnalysis {
    pub upstreams: Vec<OrderedStepInputs>,
    /// By node: what the ordered steps after that node need from it.
    pub uses: Vec<OrderUse>,
}

impl OrderAnalysis {
    /// `lookups` is [`Planner::lookups`](super::planner::Planner::lookups).
    pub fn of(graph: &LogicalGraph, lookups: &[(NodeIndex, NodeIndex)], stage_of: impl Fn(NodeIndex) -> Name) -> Self {
        // From the outputs back to the sources: mark every node that is upstream of an ordered step, or of the rows of
        // a lookup.
        let mut uses = vec![OrderUse::None; graph.node_count()];
        let mut feeds_lookup = vec![false; graph.node_count()];
        lookups.iter().for_each(|(_, rows)| feeds_lookup[rows.index()] = true);
        for node in graph.node_indices().rev() {
            let own = match (&graph[node].role, uses[node.index()]) {
                (NodeRole::Reorder(_), OrderUse::None) => OrderUse::Keys,
                (NodeRole::Stateful { uses_time: true, .. }, OrderUse::Keys) => OrderUse::KeysAndWatermarks,
                (_, after) => after,
            };
            for (feeder, _) in feeders(graph, node) {
                uses[feeder.index()] = uses[feeder.index()].max(own);
            }
            for feeder in graph.neighbors_directed(node, Incoming) {
                feeds_lookup[feeder.index()] |= feeds_lookup[node.index()];
            }
        }

        // A node's depth is the most repartitions that a record can have crossed on its way there.
        let mut depths = Vec::new();
        for node in graph.node_indices() {
            let through = feeders(graph, node).map(|(feeder, crosses)| depths[feeder.index()] + usize::from(crosses));
            depths.push(through.max().unwrap_or(0));
        }
        let upstreams = graph.node_indices().filter_map(|node| {
            let NodeRole::Reorder(step) = &graph[node].role else { return None };
            let (local, remote) = inputs_of(graph, node, &depths);
            let single_path = single_path(graph, node).map(|senders| senders.into_iter().map(&stage_of).collect());
            Some(OrderedStepInputs {
                step: step.clone(),
                local,
                remote,
                single_path,
                feeds_lookup: feeds_lookup[node.index()],
            })
        });
        Self { upstreams: upstreams.collect(), uses }
    }
}

/// The nodes that feed `node`, each with whether the edge is a repartition. Side inputs are left out.
fn feeders(graph: &LogicalGraph, node: NodeIndex) -> impl Iterator<Item = (NodeIndex, bool)> {
    graph.edges_directed(node, Incoming).filter_map(|edge| match edge.weight() {
        Edge::Local(_) => Some((edge.source(), false)),
        Edge::Repartition => Some((edge.source(), true)),
        Edge::Side(_) => None,
    })
}

/// Walks upstream from `step`, and returns its [`OrderedStepInputs::local`] and [`OrderedStepInputs::remote`].
fn inputs_of(graph: &LogicalGraph, step: NodeIndex, depths: &[usize]) -> (BTreeSet<Input>, Vec<BTreeSet<Input>>) {
    let (mut local, mut remote) = (BTreeSet::new(), BTreeMap::from([(0, BTreeSet::new())]));
    let (mut seen, mut to_visit) = (BTreeSet::new(), vec![(step, false)]);
    while let Some((node, is_remote)) = to_visit.pop() {
        if !seen.insert((node, is_remote)) {
            continue;
        }
        let inputs = match &graph[node].role {
            NodeRole::Source(source) => source.inputs.clone(),
            NodeRole::Receiver(id, _) => vec![Input::Repartition(id.clone())],
            _ => Vec::new(),
        };
        for input in inputs {
            if is_remote { remote.entry(depths[node.index()]).or_default() } else { &mut local }.insert(input);
        }
        to_visit.extend(feeders(graph, node).map(|(feeder, crosses)| (feeder, is_remote || crosses)));
    }
    (local, remote.into_values().collect())
}

/// The repartition senders on the path to `node`, if there is only one path and it starts at a single topic or at a
/// reorder buffer.
fn single_path(graph: &LogicalGraph, mut node: NodeIndex) -> Option<Vec<NodeIndex>> {
    let mut senders = Vec::new();
    loop {
        let [(feeder, _)] = feeders(graph, node).collect::<Vec<_>>()[..] else { return None };
        match &graph[feeder].role {
            NodeRole::Source(source) => return (source.inputs.len() == 1).then_some(senders),
            NodeRole::Reorder(_) => return Some(senders),
            NodeRole::Writer(Target::Repartition(_)) => senders.push(feeder),
            _ => {}
        }
        node = feeder;
    }
}

/// Whether each row that leaves `node` stands for one record of one table's topic. The rows of an aggregate or of a
/// join do not.
pub fn is_one_table(graph: &LogicalGraph, mut node: NodeIndex) -> bool {
    loop {
        match &graph[node].role {
            NodeRole::Source(_) => return true,
            NodeRole::Stateful { signature, .. } => return signature.kind == "table",
            NodeRole::Reader(_) => return false,
            _ => {}
        }
        let [(feeder, _)] = feeders(graph, node).collect::<Vec<_>>()[..] else { return false };
        node = feeder;
    }
}
