//! Finds the steps that hold rows, and what each one's rows lead to. A rebuild scans those that its scope needs.

use std::collections::BTreeSet;

use petgraph::graph::NodeIndex;
use petgraph::visit::EdgeRef;

use super::planner::{Edge, LogicalGraph, NodeRole};
use super::{Stage, Target};
use crate::operator::{NodeId, ScanRoute};
use anabranch_types::{Duty, Name, RebuildDuty, Topic};

/// A step whose stored keys a task scans during a rebuild.
pub struct RowHolder {
    /// The id of its state.
    pub step: Name,
    pub node: NodeId,
    /// The node from which its rows emerge. It is `node`, except in a foreign-key lookup.
    pub outlet: NodeId,
    pub branches: Vec<RowBranch>,
}

/// One way that rows take through stateless steps.
pub struct RowBranch {
    links: Vec<(NodeId, NodeId)>,
    /// The output at its end, if it has one.
    output: Option<Topic>,
    /// The stateful steps at its end, which may be across a repartition.
    steps: Vec<Name>,
}

/// The holders among `members`, which are the nodes of one stage, in the order of their ids.
pub fn of(graph: &LogicalGraph, members: &[NodeIndex], id: impl Fn(NodeIndex) -> NodeId) -> Vec<RowHolder> {
    let mut holders = Vec::new();
    for &outlet in members.iter().filter(|node| graph[**node].backfill_outlet == Some(**node)) {
        let (NodeRole::Stateful { id: step, .. } | NodeRole::Reader(step)) = &graph[outlet].role else { continue };
        let owns_it = |node: &&NodeIndex| matches!(&graph[**node].role, NodeRole::Stateful { id, .. } if id == step);
        let Some(&node) = members.iter().find(owns_it) else { continue };
        let branches = branches(graph, outlet, &id);
        holders.push(RowHolder { step: step.clone(), node: id(node), outlet: id(outlet), branches });
    }
    holders.sort_by(|one, other| one.step.cmp(&other.step));
    holders
}

/// Rows are never merged, so the stateless steps after `outlet` are a tree. Each of its leaves ends one branch.
fn branches(graph: &LogicalGraph, outlet: NodeIndex, id: impl Fn(NodeIndex) -> NodeId) -> Vec<RowBranch> {
    let (mut branches, mut open) = (Vec::new(), vec![(outlet, Vec::new())]);
    while let Some((from, path)) = open.pop() {
        for edge in graph.edges(from).filter(|edge| matches!(edge.weight(), Edge::Local(_) | Edge::Side(Some(_)))) {
            let node = edge.target();
            let (links, steps) = ([&path[..], &[(id(from), id(node))]].concat(), steps_at(graph, node));
            match &graph[node].role {
                NodeRole::Writer(Target::Topic(output)) => {
                    branches.push(RowBranch { links, output: Some(output.topic.clone()), steps });
                }
                _ if steps.is_empty() && graph[node].emits_rows => open.push((node, links)),
                _ => branches.push(RowBranch { links, output: None, steps }),
            }
        }
    }
    branches
}

/// The step whose state `node` owns. For a repartition, the first stateful steps on the receiving side.
fn steps_at(graph: &LogicalGraph, node: NodeIndex) -> Vec<Name> {
    match &graph[node].role {
        NodeRole::Stateful { id, .. } => vec![id.clone()],
        NodeRole::Writer(Target::Repartition(_)) | NodeRole::Receiver(..) => {
            graph.neighbors(node).flat_map(|next| steps_at(graph, next)).collect()
        }
        _ => Vec::new(),
    }
}

impl RowHolder {
    /// Its own node, and those on its branches. Some may come more than once.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        let links = self.branches.iter().flat_map(|branch| &branch.links);
        links.map(|(_, to)| *to).chain([self.node])
    }

    /// Where its rows go in the scan of a task with `duty`. None if they are not scanned.
    pub fn route(&self, stage: &Stage, duty: &RebuildDuty) -> Option<ScanRoute> {
        let scope = &duty.scope;
        let (to_outputs, to_steps) = match duty.duty {
            Duty::Claim | Duty::Candidate => (true, false),
            // A rederived step emits each row as it gets it, and the candidate has staged those of a rebuilt one.
            Duty::Rederive if !scope.rederived.contains(&self.step) => (!scope.rebuilt.contains(&self.step), true),
            Duty::Publish => return Some(ScanRoute::default()),
            Duty::Rederive | Duty::Witness | Duty::Stage | Duty::Compare => return None,
        };
        let is_wanted = |branch: &&RowBranch| {
            to_outputs && branch.output.as_ref().is_some_and(|topic| scope.outputs.contains(topic))
                || to_steps && branch.steps.iter().any(|step| scope.rederived.contains(step))
        };
        let open: BTreeSet<_> = self.branches.iter().filter(is_wanted).flat_map(|branch| &branch.links).collect();
        if open.is_empty() {
            return None;
        }
        let closed = &self.branches.iter().flat_map(|branch| &branch.links).collect::<BTreeSet<_>>() - &open;
        let flows = |links: &BTreeSet<&(NodeId, NodeId)>| -> BTreeSet<Name> {
            links.iter().filter_map(|(_, to)| stage.nodes[*to].wiring.flow.clone()).collect()
        };
        let unreached_flows = Vec::from_iter(&flows(&closed) - &flows(&open));
        Some(ScanRoute { closed_links: closed.into_iter().copied().collect(), unreached_flows })
    }
}
