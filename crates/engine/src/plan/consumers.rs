//! Finds the steps that keep state from another's rows, so that it can fill a new one.

use petgraph::graph::NodeIndex;
use petgraph::visit::EdgeRef;

use super::Target;
use super::builder::{Drafts, Link, Role};
use crate::operator::{Consumer, NodeId};
use anabranch_types::digest_of;

/// The consumers of the rows that `holder` holds, if any. `id` gives a node's position in its stage.
pub fn of(graph: &Drafts, holder: NodeIndex, id: impl Fn(NodeIndex) -> NodeId) -> Vec<Consumer> {
    match graph[holder].refills {
        None => Vec::new(),
        Some(outlet) if outlet == holder => after(graph, outlet, id),
        // The links are those of another stage.
        Some(outlet) => {
            let remote = |consumer: Consumer| Consumer { path: Vec::new(), forks: Vec::new(), ..consumer };
            after(graph, outlet, id).into_iter().map(remote).collect()
        }
    }
}

fn after(graph: &Drafts, outlet: NodeIndex, id: impl Fn(NodeIndex) -> NodeId) -> Vec<Consumer> {
    let links = |from: NodeIndex| {
        let delivers = graph.edges(from).filter(|link| matches!(link.weight(), Link::Local(_) | Link::Side(Some(_))));
        delivers.map(move |link| (from, link.target()))
    };
    let ids = |(from, to)| (id(from), id(to));
    // Rows are never merged, so the stateless steps after them are a tree.
    let (mut consumers, mut paths) = (Vec::new(), links(outlet).map(|link| vec![link]).collect::<Vec<_>>());
    while let Some(path) = paths.pop() {
        let (_, node) = path[path.len() - 1];
        if let Some(digest) = state_at(graph, node) {
            let forks = path.iter().flat_map(|(from, _)| links(*from)).map(ids).collect();
            consumers.push(Consumer { digest, path: path.into_iter().map(ids).collect(), forks });
        } else if graph[node].gives_rows {
            paths.extend(links(node).map(|link| [&path[..], &[link]].concat()));
        }
    }
    consumers
}

/// A digest of the state that `node` keeps or, if it sends its records away, of the first that they reach.
fn state_at(graph: &Drafts, node: NodeIndex) -> Option<u64> {
    match &graph[node].role {
        Role::Stateful { id, signature, .. } => Some(digest_of(&(id, signature))),
        Role::Writer(Target::Repartition(_)) | Role::Receiver(..) => {
            graph.neighbors(node).filter_map(|next| state_at(graph, next)).min()
        }
        _ => None,
    }
}
