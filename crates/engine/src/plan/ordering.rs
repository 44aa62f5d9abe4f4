//! For each step that depends on order, the inputs whose records can reach it, and by which way.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::Direction::Incoming;
use petgraph::graph::NodeIndex;
use petgraph::visit::EdgeRef;

use super::builder::{Drafts, Link, Role};
use super::{Plan, Target};
use crate::operator::OrderUse;
use anabranch_types::{Input, Millis, Name, Sizing};

/// All that feeds one `fold`, `dedupe` or `call`.
pub struct Upstream {
    pub step: Name,
    /// The inputs of the step's own stage. A task of that stage gets only its own partition of each.
    pub local: BTreeSet<Input>,
    /// The inputs before a repartition: first the sources, and then the repartition topics, each after all that feed it.
    pub remote: Vec<BTreeSet<Input>>,
    /// If all records come by one way from one ordered stream: the stages that send them on that way.
    only_way: Option<Vec<Name>>,
    /// A lookup waits for rows that are made from the step's results.
    pub feeds_lookup: bool,
}

impl Upstream {
    /// The longest `idle_after` among the sources.
    pub fn idle_after(&self, plan: &Plan) -> Millis {
        let is_upstream = |input: &Input| self.local.contains(input) || self.remote[0].contains(input);
        let sources = plan.sources().iter().filter(|source| source.inputs.iter().any(is_upstream));
        sources.map(|source| source.idle_after).max().unwrap_or(0)
    }

    /// Whether records reach the step in order without waiting.
    pub fn is_in_order(&self, sizing: &Sizing) -> bool {
        self.only_way.as_ref().is_some_and(|senders| senders.iter().all(|stage| sizing.tasks_of(stage) <= 1))
    }
}

/// What the steps that depend on order need of a topology's graph.
pub struct Orderings {
    pub upstreams: Vec<Upstream>,
    /// By node.
    pub uses: Vec<OrderUse>,
}

impl Orderings {
    /// `lookups` has the nodes that give each lookup its records and its rows.
    pub fn of(graph: &Drafts, lookups: &[(NodeIndex, NodeIndex)], stage_of: impl Fn(NodeIndex) -> Name) -> Self {
        let mut uses = vec![OrderUse::None; graph.node_count()];
        let mut feeds_lookup = vec![false; graph.node_count()];
        lookups.iter().for_each(|(_, rows)| feeds_lookup[rows.index()] = true);
        for node in graph.node_indices().rev() {
            let own = match (&graph[node].role, uses[node.index()]) {
                (Role::Reorder(_), OrderUse::None) => OrderUse::Keys,
                (Role::Stateful { uses_time: true, .. }, OrderUse::Keys) => OrderUse::KeysAndWatermarks,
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
            let Role::Reorder(step) = &graph[node].role else { return None };
            let (local, remote) = inputs_of(graph, node, &depths);
            let only_way = only_way(graph, node).map(|senders| senders.into_iter().map(&stage_of).collect());
            Some(Upstream { step: step.clone(), local, remote, only_way, feeds_lookup: feeds_lookup[node.index()] })
        });
        Self { upstreams: upstreams.collect(), uses }
    }
}

/// The nodes whose records `node` passes on, each with whether they cross a repartition. A looked-up table is none.
fn feeders(graph: &Drafts, node: NodeIndex) -> impl Iterator<Item = (NodeIndex, bool)> {
    graph.edges_directed(node, Incoming).filter_map(|link| match link.weight() {
        Link::Local(_) => Some((link.source(), false)),
        Link::Repartition => Some((link.source(), true)),
        Link::Side(_) => None,
    })
}

/// [`Upstream::local`] and [`Upstream::remote`].
fn inputs_of(graph: &Drafts, step: NodeIndex, depths: &[usize]) -> (BTreeSet<Input>, Vec<BTreeSet<Input>>) {
    let (mut local, mut remote) = (BTreeSet::new(), BTreeMap::from([(0, BTreeSet::new())]));
    let (mut seen, mut to_visit) = (BTreeSet::new(), vec![(step, false)]);
    while let Some((node, is_remote)) = to_visit.pop() {
        if !seen.insert((node, is_remote)) {
            continue;
        }
        let inputs = match &graph[node].role {
            Role::Source(source) => source.inputs.clone(),
            Role::Receiver(id, _) => vec![Input::Repartition(id.clone())],
            _ => Vec::new(),
        };
        for input in inputs {
            if is_remote { remote.entry(depths[node.index()]).or_default() } else { &mut local }.insert(input);
        }
        to_visit.extend(feeders(graph, node).map(|(feeder, crosses)| (feeder, is_remote || crosses)));
    }
    (local, remote.into_values().collect())
}

/// The senders on the way to `node`, if it is the only one, and begins at one topic or at a stream that is in order.
fn only_way(graph: &Drafts, mut node: NodeIndex) -> Option<Vec<NodeIndex>> {
    let mut senders = Vec::new();
    loop {
        let [(feeder, _)] = feeders(graph, node).collect::<Vec<_>>()[..] else { return None };
        match &graph[feeder].role {
            Role::Source(source) => return (source.inputs.len() == 1).then_some(senders),
            Role::Reorder(_) => return Some(senders),
            Role::Writer(Target::Repartition(_)) => senders.push(feeder),
            _ => {}
        }
        node = feeder;
    }
}

/// Whether the rows that leave `node` are those of one table, as its topic has them.
pub fn is_one_table(graph: &Drafts, mut node: NodeIndex) -> bool {
    loop {
        match &graph[node].role {
            Role::Source(_) => return true,
            Role::Stateful { signature, .. } => return signature.kind == "table",
            Role::Reader(_) => return false,
            _ => {}
        }
        let [(feeder, _)] = feeders(graph, node).collect::<Vec<_>>()[..] else { return false };
        node = feeder;
    }
}
