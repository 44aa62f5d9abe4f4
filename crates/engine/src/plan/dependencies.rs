//! The dependencies between the sources and flows of a topology: their topological order, cycles, and unused parts.
//!
//! A flow depends on what it names in `from`, `lookup` and `join`. A source depends on the flows that write its topic.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::Direction::Incoming;
use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, EdgeRef, Reversed, Walker};

use super::Result;
use crate::definition::{
    At, Definition, Destination, Diagnostic, ErrorPolicy, Flow, Located, Origin, Source, StepKind,
};
use anabranch_types::{Name, Topic};

#[derive(Clone, Copy)]
pub enum SourceOrFlow<'a> {
    Source(&'a Source),
    Flow(&'a Flow),
}

impl<'a> SourceOrFlow<'a> {
    fn name(self) -> &'a Name {
        match self {
            Self::Source(source) => &source.name,
            Self::Flow(flow) => &flow.name,
        }
    }
}

/// An edge: the place in the file that creates the dependency, and the topic if the dependency is through one.
type Dependency<'a> = (At, Option<&'a Topic>);

/// Sorts the sources and flows so that each comes after everything that feeds it, or refuses a cycle.
pub fn sort(definition: &Definition) -> Result<Vec<SourceOrFlow<'_>>> {
    let graph = dependency_graph(definition)?;
    refuse_cycles(definition, &graph)?;

    // Kahn's algorithm. Of the parts that are ready it takes the first in the file, because branches run in this order.
    let mut waiting: Vec<_> = graph.node_indices().map(|part| graph.edges_directed(part, Incoming).count()).collect();
    let mut ready: BTreeSet<_> = graph.externals(Incoming).collect();
    let mut order = Vec::new();
    while let Some(part) = ready.pop_first() {
        order.push(graph[part]);
        for next in graph.neighbors(part) {
            waiting[next.index()] -= 1;
            if waiting[next.index()] == 0 {
                ready.insert(next);
            }
        }
    }
    Ok(order)
}

/// The topics whose records can reach `flow`, also by way of other topics.
pub fn topics_feeding(definition: &Definition, flow: Option<&Name>) -> Result<BTreeSet<Topic>> {
    let graph = dependency_graph(definition)?;
    let start = graph.node_indices().find(|part| Some(graph[*part].name()) == flow);
    let feeders = start.into_iter().flat_map(|start| Dfs::new(Reversed(&graph), start).iter(Reversed(&graph)));
    let feeders: BTreeSet<_> = feeders.map(|part| graph[part].name()).collect();
    let read = readers(definition)?.into_iter().filter(|(_, reader)| feeders.contains(reader));
    Ok(read.map(|(topic, _)| topic.clone()).collect())
}

/// Warns of sources that nothing reads, and of flows that have no output, state or `log` and that nothing reads.
pub fn unused(definition: &Definition) -> Vec<Diagnostic> {
    let read: BTreeSet<_> = definition.flows.iter().flat_map(inputs_of).map(|name| &name.value).collect();
    let has_effect = |flow: &Flow| {
        !flow.to.is_empty()
            || flow.steps.iter().any(|step| step.kind.id().is_some() || matches!(step.kind, StepKind::Log(_)))
    };
    let sources = definition.sources.iter().filter(|source| !read.contains(&source.name));
    let flows = definition.flows.iter().filter(|flow| !read.contains(&flow.name) && !has_effect(flow));
    let sources = sources.map(|source| (source.at, format!("no flow reads `{}`", source.name)));
    let flows =
        flows.map(|flow| (flow.at, format!("the flow `{}` has no `to`, and no other flow reads it", flow.name)));
    sources.chain(flows).map(|(at, message)| definition.diagnostic(&at, message)).collect()
}

fn inputs_of(flow: &Flow) -> impl Iterator<Item = &Located<Name>> {
    flow.from.iter().chain(flow.steps.iter().filter_map(|step| match &step.kind {
        StepKind::Lookup(lookup) => Some(&lookup.table),
        StepKind::Join(join) => Some(&join.with),
        _ => None,
    }))
}

/// The dependency graph. Each edge points in the direction in which records flow.
fn dependency_graph(definition: &Definition) -> Result<DiGraph<SourceOrFlow<'_>, Dependency<'_>>> {
    let mut graph = DiGraph::new();
    let parts =
        definition.sources.iter().map(SourceOrFlow::Source).chain(definition.flows.iter().map(SourceOrFlow::Flow));
    let nodes: BTreeMap<&Name, NodeIndex> = parts.map(|part| (part.name(), graph.add_node(part))).collect();
    let readers = readers(definition)?;
    for flow in &definition.flows {
        for input in inputs_of(flow) {
            graph.add_edge(nodes[&input.value], nodes[&flow.name], (input.at, None));
        }
        for sink in &flow.to {
            if let Destination::Topic { topic, .. } = &sink.destination
                && let Some(reader) = readers.get(topic)
            {
                graph.add_edge(nodes[&flow.name], nodes[reader], (sink.at, Some(topic)));
            }
        }
    }
    Ok(graph)
}

/// The source that reads each topic. Refuses a topic with two readers, and a reader of the dead-letter topic.
fn readers(definition: &Definition) -> Result<BTreeMap<&Topic, &Name>> {
    let mut readers = BTreeMap::new();
    for source in &definition.sources {
        let Origin::Topics(topics) = &source.origin.value else { continue };
        for topic in topics {
            if let Some(other) = readers.insert(&topic.value, &source.name) {
                let advice = format!("to use it twice, give two flows `from: {other}`");
                return Err(
                    definition.diagnostic(&topic.at, format!("`{other}` already reads topic `{topic}`; {advice}"))
                );
            }
        }
    }
    if let ErrorPolicy::DeadLetter { topic, .. } = &definition.errors
        && let Some(reader) = readers.get(&topic.value)
    {
        let message =
            format!("`{reader}` reads the dead-letter topic `{topic}`, so a bad record could go round for ever");
        return Err(definition.diagnostic(&topic.at, message));
    }
    Ok(readers)
}

fn refuse_cycles(definition: &Definition, graph: &DiGraph<SourceOrFlow<'_>, Dependency<'_>>) -> Result<()> {
    // An edge is on a cycle exactly if both its ends are in the same strongly connected component.
    let mut component = vec![0; graph.node_count()];
    for (number, parts) in kosaraju_scc(graph).iter().enumerate() {
        parts.iter().for_each(|part| component[part.index()] = number);
    }
    let in_cycles =
        graph.edge_references().filter(|edge| component[edge.source().index()] == component[edge.target().index()]);

    // Report an edge through a topic if there is one, and otherwise the first edge in the file.
    let Some(edge) = in_cycles.min_by_key(|edge| (edge.weight().1.is_none(), edge.weight().0)) else { return Ok(()) };
    let (from, to) = (graph[edge.source()].name(), graph[edge.target()].name());
    let message = match edge.weight().1 {
        Some(topic) => format!("`{from}` writes to topic `{topic}`, which feeds it through `{to}`; that is a cycle"),
        None if from == to => format!("`{to}` reads itself; that is a cycle"),
        None => format!("`{to}` reads `{from}`, which is itself fed by `{to}`; that is a cycle"),
    };
    Err(definition.diagnostic(&edge.weight().0, message))
}
