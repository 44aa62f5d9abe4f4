//! Decides which inputs of a task wait for which others, so that a table is loaded before anything is looked up in it.
//!
//! A wait that would deadlock is left out, as when the table is computed from the records that look it up.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::Direction::Incoming;
use petgraph::graph::NodeIndex;
use petgraph::visit::EdgeRef;

use super::Target;
use super::planner::{Edge, LogicalGraph, NodeRole};
use crate::operator::Port;
use anabranch_types::{Input, Name, Topic};

type Inputs = BTreeSet<Input>;

/// The order in which the inputs of a topology are loaded.
#[derive(Default)]
pub struct LoadOrder {
    /// For each input, the inputs of its stage that go first. No input waits, even indirectly, for an input that it
    /// feeds.
    pub waits: BTreeMap<Input, Inputs>,
    /// The repartition senders that some input waits for.
    pub senders: Vec<LoadAnnouncer>,
    /// The other repartition senders. Only a candidate's announce anything.
    pub other_senders: Vec<LoadAnnouncer>,
    /// The table topics that are looked up without a repartition, and whose partitioning must therefore be checked.
    pub in_place: BTreeSet<Topic>,
}

/// A repartition sender that must tell its receivers once it has loaded its own inputs. They cannot tell that from the
/// end of the repartition topic, to which more may be coming.
pub struct LoadAnnouncer {
    pub repartition: Name,
    pub port: Port,
    /// The inputs that feed the sender within its stage.
    pub inputs: Inputs,
}

impl LoadOrder {
    /// `lookups` is `Planner::lookups`.
    pub fn of(graph: &LogicalGraph, lookups: &[(NodeIndex, NodeIndex)], in_place: BTreeSet<Topic>) -> Self {
        let (fed_by, senders) = (local_inputs(graph), senders(graph));

        // `needs` has what must be read before each input can be. A repartition topic needs the inputs of its senders.
        let mut needs = BTreeMap::<_, Inputs>::new();
        for (node, id, _) in &senders {
            needs.entry(Input::Repartition(id.clone())).or_default().extend(fed_by[node.index()].iter().cloned());
        }

        // The records of each lookup wait for its rows, unless the rows already need those records. Each new wait goes
        // into `needs` too, so that several lookups cannot form a cycle together.
        let mut waits = BTreeMap::<_, Inputs>::new();
        for (records, rows) in lookups {
            for (waiting, first) in pairs(&fed_by[records.index()], &fed_by[rows.index()]) {
                if !all_needed([first], &needs).contains(waiting) {
                    needs.entry(waiting.clone()).or_default().insert(first.clone());
                    waits.entry(waiting.clone()).or_default().insert(first.clone());
                }
            }
        }

        // Only the repartition topics that are waited for, directly or not, need announcements.
        let awaited = all_needed(waits.values().flatten(), &needs);
        let announcers = senders.into_iter().map(|(node, repartition, port)| LoadAnnouncer {
            repartition,
            port,
            inputs: fed_by[node.index()].clone(),
        });
        let (senders, other_senders) =
            announcers.partition(|sender| awaited.contains(&Input::Repartition(sender.repartition.clone())));
        Self { senders, other_senders, waits, in_place }
    }
}

fn pairs<'a>(one: &'a Inputs, other: &'a Inputs) -> impl Iterator<Item = (&'a Input, &'a Input)> {
    one.iter().flat_map(move |one| other.iter().map(move |other| (one, other)))
}

/// By node: the inputs of its own stage that affect its output.
fn local_inputs(graph: &LogicalGraph) -> Vec<Inputs> {
    let mut fed_by: Vec<Inputs> = Vec::new();
    for node in graph.node_indices() {
        let inputs = match &graph[node].role {
            NodeRole::Source(source) => source.inputs.iter().cloned().collect(),
            NodeRole::Receiver(id, _) => [Input::Repartition(id.clone())].into(),
            _ => graph.neighbors_directed(node, Incoming).flat_map(|feeder| fed_by[feeder.index()].clone()).collect(),
        };
        fed_by.push(inputs);
    }
    fed_by
}

/// Every repartition sender, with the id of its topic and its port.
fn senders(graph: &LogicalGraph) -> Vec<(NodeIndex, Name, Port)> {
    let edges = graph.edge_references().filter(|edge| matches!(edge.weight(), Edge::Repartition));
    let sender = |from: NodeIndex, to: NodeIndex| match (&graph[from].role, &graph[to].role) {
        (NodeRole::Writer(Target::Repartition(id)), NodeRole::Receiver(_, port)) => Some((from, id.clone(), *port)),
        _ => None,
    };
    edges.filter_map(|edge| sender(edge.source(), edge.target())).collect()
}

/// The transitive closure of `inputs` under `needs`.
fn all_needed<'a>(inputs: impl IntoIterator<Item = &'a Input>, needs: &'a BTreeMap<Input, Inputs>) -> Inputs {
    let (mut found, mut waiting) = (Inputs::new(), Vec::from_iter(inputs));
    while let Some(input) = waiting.pop() {
        if found.insert(input.clone()) {
            waiting.extend(needs.get(input).into_iter().flatten());
        }
    }
    found
}
