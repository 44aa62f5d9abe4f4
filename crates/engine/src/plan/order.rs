//! Who reads what: puts sources and flows into an order in which each follows all that feeds it.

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
pub enum Part<'a> {
    Source(&'a Source),
    Flow(&'a Flow),
}

impl<'a> Part<'a> {
    fn name(self) -> &'a Name {
        match self {
            Self::Source(source) => &source.name,
            Self::Flow(flow) => &flow.name,
        }
    }
}

/// Where the file says that one part feeds another, and through which topic if it is not by name.
type Feed<'a> = (At, Option<&'a Topic>);

/// As near to the file's order as can be, because branches run in this order.
pub fn sort(definition: &Definition) -> Result<Vec<Part<'_>>> {
    let graph = feeds(definition)?;
    refuse_cycles(definition, &graph)?;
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
    let graph = feeds(definition)?;
    let start = graph.node_indices().find(|part| Some(graph[*part].name()) == flow);
    let feeders = start.into_iter().flat_map(|start| Dfs::new(Reversed(&graph), start).iter(Reversed(&graph)));
    let feeders: BTreeSet<_> = feeders.map(|part| graph[part].name()).collect();
    let read = readers(definition)?.into_iter().filter(|(_, reader)| feeders.contains(reader));
    Ok(read.map(|(topic, _)| topic.clone()).collect())
}

/// Warns of sources that nothing reads, and of flows that leave no trace.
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

fn feeds(definition: &Definition) -> Result<DiGraph<Part<'_>, Feed<'_>>> {
    let mut graph = DiGraph::new();
    let parts = definition.sources.iter().map(Part::Source).chain(definition.flows.iter().map(Part::Flow));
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

/// The source that reads each topic.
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

fn refuse_cycles(definition: &Definition, graph: &DiGraph<Part<'_>, Feed<'_>>) -> Result<()> {
    let mut component = vec![0; graph.node_count()];
    for (number, parts) in kosaraju_scc(graph).iter().enumerate() {
        parts.iter().for_each(|part| component[part.index()] = number);
    }
    let in_cycles =
        graph.edge_references().filter(|feed| component[feed.source().index()] == component[feed.target().index()]);
    let Some(feed) = in_cycles.min_by_key(|feed| (feed.weight().1.is_none(), feed.weight().0)) else { return Ok(()) };
    let (from, to) = (graph[feed.source()].name(), graph[feed.target()].name());
    let message = match feed.weight().1 {
        Some(topic) => format!("`{from}` writes to topic `{topic}`, which feeds it through `{to}`; that is a cycle"),
        None if from == to => format!("`{to}` reads itself; that is a cycle"),
        None => format!("`{to}` reads `{from}`, which is itself fed by `{to}`; that is a cycle"),
    };
    Err(definition.diagnostic(&feed.weight().0, message))
}
