//! Which inputs wait for which, so that a table is loaded before anything is looked up in it.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::Direction::Incoming;
use petgraph::graph::NodeIndex;
use petgraph::visit::EdgeRef;

use super::Target;
use super::builder::{Drafts, Link, Role};
use crate::operator::Port;
use anabranch_types::{Input, Name, Topic};

type Inputs = BTreeSet<Input>;

#[derive(Default)]
pub struct Loading {
    /// For an input, those of its stage that go first. No input waits, even by way of others, for what it feeds.
    pub waits: BTreeMap<Input, Inputs>,
    /// The senders that must tell their readers when they have loaded all that feeds them.
    pub senders: Vec<Announcer>,
    /// The topics whose own partitions place rows that are looked up.
    pub in_place: BTreeSet<Topic>,
}

pub struct Announcer {
    pub repartition: Name,
    pub port: Port,
    /// What feeds it within its stage.
    pub inputs: Inputs,
}

impl Loading {
    /// `lookups` has the nodes that give each lookup its records and its rows.
    pub fn of(graph: &Drafts, lookups: &[(NodeIndex, NodeIndex)], in_place: BTreeSet<Topic>) -> Self {
        if lookups.is_empty() {
            return Self::default();
        }
        let (fed_by, senders) = (local_inputs(graph), senders(graph));
        let mut needs = BTreeMap::<_, Inputs>::new();
        for (node, id, _) in &senders {
            needs.entry(Input::Repartition(id.clone())).or_default().extend(fed_by[node.index()].iter().cloned());
        }
        let mut waits = BTreeMap::<_, Inputs>::new();
        for (records, rows) in lookups {
            for (waiting, first) in pairs(&fed_by[records.index()], &fed_by[rows.index()]) {
                if !all_needed([first], &needs).contains(waiting) {
                    needs.entry(waiting.clone()).or_default().insert(first.clone());
                    waits.entry(waiting.clone()).or_default().insert(first.clone());
                }
            }
        }
        let awaited = all_needed(waits.values().flatten(), &needs);
        let announcers = senders.into_iter().filter(|(_, id, _)| awaited.contains(&Input::Repartition(id.clone())));
        let senders = announcers.map(|(node, repartition, port)| Announcer {
            repartition,
            port,
            inputs: fed_by[node.index()].clone(),
        });
        Self { senders: senders.collect(), waits, in_place }
    }
}

fn pairs<'a>(one: &'a Inputs, other: &'a Inputs) -> impl Iterator<Item = (&'a Input, &'a Input)> {
    one.iter().flat_map(move |one| other.iter().map(move |other| (one, other)))
}

/// By node: the inputs of its own stage whose records bear on it.
fn local_inputs(graph: &Drafts) -> Vec<Inputs> {
    let mut fed_by: Vec<Inputs> = Vec::new();
    for node in graph.node_indices() {
        let inputs = match &graph[node].role {
            Role::Source(source) => source.inputs.iter().cloned().collect(),
            Role::Receiver(id, _) => [Input::Repartition(id.clone())].into(),
            _ => graph.neighbors_directed(node, Incoming).flat_map(|feeder| fed_by[feeder.index()].clone()).collect(),
        };
        fed_by.push(inputs);
    }
    fed_by
}

fn senders(graph: &Drafts) -> Vec<(NodeIndex, Name, Port)> {
    let links = graph.edge_references().filter(|link| matches!(link.weight(), Link::Repartition));
    let sender = |from: NodeIndex, to: NodeIndex| match (&graph[from].role, &graph[to].role) {
        (Role::Writer(Target::Repartition(id)), Role::Receiver(_, port)) => Some((from, id.clone(), *port)),
        _ => None,
    };
    links.filter_map(|link| sender(link.source(), link.target())).collect()
}

/// `inputs`, and all that must be read before they can be.
fn all_needed<'a>(inputs: impl IntoIterator<Item = &'a Input>, needs: &'a BTreeMap<Input, Inputs>) -> Inputs {
    let (mut found, mut waiting) = (Inputs::new(), Vec::from_iter(inputs));
    while let Some(input) = waiting.pop() {
        if found.insert(input.clone()) {
            waiting.extend(needs.get(input).into_iter().flatten());
        }
    }
    found
}
