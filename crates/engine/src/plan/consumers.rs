//! Finds the stateful steps that consume the rows of a table or an aggregate.
//!
//! When an edit adds such a step, the node that stores the rows backfills it. The rows must go only down the path to
//! the new step, or the other steps would see them twice. So each consumer comes with its path.

use petgraph::graph::NodeIndex;
use petgraph::visit::EdgeRef;

use super::Target;
use super::planner::{Edge, LogicalGraph, NodeRole};
use crate::operator::{NodeId, RowConsumer};

/// The consumers of the rows that `holder` stores, if it stores any. `id` gives a node's position in its stage.
pub fn of(graph: &LogicalGraph, holder: NodeIndex, id: impl Fn(NodeIndex) -> NodeId) -> Vec<RowConsumer> {
    match graph[holder].backfill_outlet {
        None => Vec::new(),
        Some(outlet) if outlet == holder => after(graph, outlet, id),
        // The rows emerge in another stage, whose paths this node cannot open or close.
        Some(outlet) => {
            let remote = |consumer: RowConsumer| RowConsumer { path: Vec::new(), forks: Vec::new(), ..consumer };
            after(graph, outlet, id).into_iter().map(remote).collect()
        }
    }
}

/// Searches depth first from `outlet`, and ends each path at the first state that it reaches.
fn after(graph: &LogicalGraph, outlet: NodeIndex, id: impl Fn(NodeIndex) -> NodeId) -> Vec<RowConsumer> {
    let edges = |from: NodeIndex| {
        let delivers = graph.edges(from).filter(|edge| matches!(edge.weight(), Edge::Local(_) | Edge::Side(Some(_))));
        delivers.map(move |edge| (from, edge.target()))
    };
    let ids = |(from, to)| (id(from), id(to));
    // Rows are never merged, so the stateless steps after them are a tree.
    let (mut consumers, mut paths) = (Vec::new(), edges(outlet).map(|edge| vec![edge]).collect::<Vec<_>>());
    while let Some(path) = paths.pop() {
        let (_, node) = path[path.len() - 1];
        if let Some(digest) = state_at(graph, node) {
            let forks = path.iter().flat_map(|(from, _)| edges(*from)).map(ids).collect();
            consumers.push(RowConsumer { digest, path: path.into_iter().map(ids).collect(), forks });
        } else if graph[node].emits_rows {
            paths.extend(edges(node).map(|edge| [&path[..], &[edge]].concat()));
        }
    }
    consumers
}

/// Identifies the state that `node` owns. For a repartition, it is the first state on the receiving side.
fn state_at(graph: &LogicalGraph, node: NodeIndex) -> Option<u64> {
    match &graph[node].role {
        NodeRole::Stateful { id, signature, .. } => Some(RowConsumer::digest_of(id, signature)),
        NodeRole::Writer(Target::Repartition(_)) | NodeRole::Receiver(..) => {
            graph.neighbors(node).filter_map(|next| state_at(graph, next)).min()
        }
        _ => None,
    }
}
