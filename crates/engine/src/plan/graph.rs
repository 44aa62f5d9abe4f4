//! The graph that is shown to users: the sources, steps and outputs of a topology, as its file has them.
//!
//! It is drawn from the definition, so it omits the operators that the planner adds.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::dependencies::{self, SourceOrFlow};
use super::{Result, Topology};
use crate::definition::{At, Definition, Destination, Flow, Origin, Shape, Source, SourceKind, StepKind, WindowKind};
use anabranch_types::{Input, Layout, Millis, Name};

const MAX_DETAIL_BYTES: usize = 120;

/// What a topology's records pass through.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Graph {
    /// The steps of a flow are in order.
    pub nodes: Vec<GraphNode>,
    /// How records go between them.
    pub edges: Vec<GraphEdge>,
    /// The flows' names, as the file orders them.
    pub flows: Vec<String>,
}

/// A source, a table, a step or an output.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct GraphNode {
    /// A source's or table's name, `FLOW/STEP`, or `topic NAME`. Taps, status and metrics use the first two.
    pub id: String,
    /// `source`, `table`, the kind of step, `topic` or `topic_from`.
    pub kind: String,
    /// Its name, id or topic, if it has one.
    pub name: Option<String>,
    /// What it does, in a few words.
    pub detail: String,
    /// The flow of a step.
    pub flow: Option<String>,
    /// Where the file has it.
    pub line: u32,
    /// The id by which its state is queried, if it keeps any.
    pub state: Option<String>,
    /// Whether its records come through a repartition topic.
    pub repartitions: bool,
    /// Of an output: the flows that write to it. A failure there is at `FLOW/to`.
    pub writers: Vec<String>,
}

/// Records go from one node to another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct GraphEdge {
    /// The id of the node that they leave.
    pub from: String,
    /// The id of the node that they reach.
    pub to: String,
    /// They are the rows that it looks up, or the other side of its join.
    pub side: bool,
}

impl Graph {
    /// The names that can be tapped: flows, sources, tables and steps.
    #[doc(hidden)]
    pub fn points(&self) -> impl Iterator<Item = &str> {
        let nodes = self.nodes.iter().filter(|node| !node.kind.starts_with("topic"));
        self.flows.iter().chain(nodes.map(|node| &node.id)).map(String::as_str)
    }
}

impl Topology {
    /// Its graph, in which no override of a variable is shown.
    pub fn graph(&self) -> Result<Graph> {
        let definition = self.definition()?;
        let graph =
            Graph { flows: definition.flows.iter().map(|flow| flow.name.to_string()).collect(), ..Graph::default() };
        let mut builder =
            GraphBuilder { definition: &definition, layout: self.plan().layout(), graph, ends: BTreeMap::new() };
        for part in dependencies::sort(&definition)? {
            match part {
                SourceOrFlow::Source(source) => builder.source(source),
                SourceOrFlow::Flow(flow) => builder.flow(flow),
            }
        }
        Ok(builder.graph)
    }
}

/// The name of a step in messages, taps and metrics: its id, or else its kind and its `position`, counted from 1.
pub(super) fn step_name(kind: &StepKind, position: usize) -> String {
    kind.id().map_or_else(|| format!("{} #{position}", kind.name()), ToString::to_string)
}

struct GraphBuilder<'a> {
    definition: &'a Definition,
    layout: &'a Layout,
    graph: Graph,
    /// For each source and flow, the nodes that produce its output. A flow with no steps has those of its inputs.
    ends: BTreeMap<Name, BTreeSet<String>>,
}

impl GraphBuilder<'_> {
    fn source(&mut self, source: &Source) {
        let (id, is_table) = (source.name.to_string(), matches!(source.kind, SourceKind::Table { .. }));
        let detail = match &source.origin.value {
            Origin::Topics(topics) => list(topics.iter().map(|topic| self.redacted(topic.as_str()))),
            Origin::Generate(generator) => format!("made every {}", self.duration(generator.every)),
            Origin::File(path) => self.redacted(&path.to_string_lossy()),
        };
        let kind = if is_table { "table" } else { "source" };
        let node = GraphNode {
            name: Some(id.clone()),
            state: is_table.then(|| id.clone()),
            ..node(&id, kind, detail, source.at)
        };
        self.graph.nodes.push(node);
        self.ends.insert(source.name.clone(), [id].into());
    }

    fn flow(&mut self, flow: &Flow) {
        let mut ends: BTreeSet<_> = flow.from.iter().flat_map(|name| self.ends_of(name)).collect();
        for (position, step) in (1..).zip(&flow.steps) {
            let (id, name) = (format!("{}/{}", flow.name, step_name(&step.kind, position)), step.kind.id());
            let stages =
                || name.into_iter().flat_map(|name| self.layout.stages.values().map(move |stage| (name, stage)));
            self.graph.nodes.push(GraphNode {
                name: name.map(ToString::to_string),
                flow: Some(flow.name.to_string()),
                state: stages()
                    .find(|(name, stage)| stage.state.contains_key(&name.value))
                    .map(|(name, _)| name.to_string()),
                repartitions: stages()
                    .any(|(name, stage)| stage.inputs.contains(&Input::Repartition(name.value.clone()))),
                ..node(&id, step.kind.name(), self.detail(&step.kind), step.at)
            });
            self.connect(&ends, &id, false);
            match &step.kind {
                StepKind::Lookup(lookup) => self.connect(&self.ends_of(&lookup.table), &id, true),
                StepKind::Join(join) => self.connect(&self.ends_of(&join.with), &id, true),
                _ => {}
            }
            ends = [id].into();
        }
        for (position, sink) in (1..).zip(&flow.to) {
            let output = match &sink.destination {
                Destination::Topic { topic, .. } => {
                    let topic = self.redacted(topic.as_str());
                    let output = node(&format!("topic {topic}"), "topic", sink.format.name().to_owned(), sink.at);
                    GraphNode { name: Some(topic), ..output }
                }
                Destination::Computed { topic_from, .. } => {
                    node(&format!("topic {}/{position}", flow.name), "topic_from", topic_from.text.clone(), sink.at)
                }
            };
            self.connect(&ends, &output.id, false);
            match self.graph.nodes.iter_mut().find(|known| known.id == output.id) {
                Some(known) => known.writers.push(flow.name.to_string()),
                None => self.graph.nodes.push(GraphNode { writers: vec![flow.name.to_string()], ..output }),
            }
        }
        self.ends.insert(flow.name.clone(), ends);
    }

    fn ends_of(&self, name: &Name) -> BTreeSet<String> {
        self.ends.get(name).cloned().unwrap_or_default()
    }

    fn connect(&mut self, ends: &BTreeSet<String>, to: &str, side: bool) {
        self.graph.edges.extend(ends.iter().map(|from| GraphEdge { from: from.clone(), to: to.to_owned(), side }));
    }

    fn detail(&self, kind: &StepKind) -> String {
        match kind {
            StepKind::Filter(expression) | StepKind::FlatMap(expression) | StepKind::KeyBy(expression) => {
                expression.text.clone()
            }
            StepKind::Map(shape) | StepKind::Log(shape) => match shape {
                Shape::Expression(expression) => expression.text.clone(),
                Shape::Literal(json) => json.as_str().to_owned(),
                Shape::List(_) => "[..]".to_owned(),
                Shape::Map(fields) => list(fields.iter().map(|field| &field.name)),
            },
            StepKind::Set(fields) => list(fields.iter().map(|field| &field.name)),
            StepKind::Drop(fields) => list(fields.iter().map(|field| self.redacted(&field.to_string()))),
            StepKind::SetHeaders(headers) => list(headers.iter().map(|header| &header.name)),
            StepKind::Changes => "rows to events".to_owned(),
            StepKind::Call(call) => self.redacted(call.processor.as_str()),
            StepKind::Aggregate(aggregate) => {
                let window = aggregate.window.as_ref().map(|window| match window.kind {
                    WindowKind::Tumbling { size, .. } => format!("tumbling {}: ", self.duration(size)),
                    WindowKind::Hopping { size, .. } => format!("hopping {}: ", self.duration(size)),
                    WindowKind::Session { gap } => format!("session {}: ", self.duration(gap)),
                    WindowKind::Sliding { size } => format!("sliding {}: ", self.duration(size)),
                });
                window.unwrap_or_default() + &list(aggregate.fields.iter().map(|field| &field.name))
            }
            StepKind::Lookup(lookup) => format!("by {}", lookup.key.as_ref().map_or("key", |key| &key.text)),
            StepKind::Join(join) => format!("within {}", self.duration(join.before.max(join.after))),
            StepKind::Dedupe(dedupe) => format!("within {}", self.duration(dedupe.within)),
            StepKind::Fold(fold) => format!("as {}", self.redacted(&fold.field)),
        }
    }

    /// `text`, made safe to show. If it came from an override, which may be a secret, this is what the file has
    /// instead.
    fn redacted(&self, text: &str) -> String {
        // Diagnostics already hide overrides in what they quote, so pass the text through one.
        let quoted = crate::definition::wording::quote(text);
        let hidden = self.definition.diagnostic(&At::START, &quoted).message;
        if hidden == quoted { text.to_owned() } else { hidden.trim_matches('`').to_owned() }
    }

    /// Formats a duration. A parsed duration does not show whether it came from an override, so all durations are
    /// hidden if any variable is overridden.
    fn duration(&self, millis: Millis) -> String {
        if self.definition.vars.values().any(|variable| variable.overridden) {
            return "..".to_owned();
        }
        let duration = jiff::SignedDuration::try_from(Duration::from_millis(millis.unsigned_abs())).unwrap_or_default();
        format!("{duration:#}").replace(' ', "")
    }
}

fn node(id: &str, kind: &str, detail: String, at: At) -> GraphNode {
    let mut detail = detail.split_whitespace().collect::<Vec<_>>().join(" ");
    if detail.len() > MAX_DETAIL_BYTES {
        detail.replace_range(detail.floor_char_boundary(MAX_DETAIL_BYTES).., "..");
    }
    GraphNode { id: id.to_owned(), kind: kind.to_owned(), detail, line: at.line, ..GraphNode::default() }
}

fn list(items: impl Iterator<Item = impl ToString>) -> String {
    items.map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
