//! Cuts the graph of operators into stages at its repartitions, and describes them in a layout.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use petgraph::Direction::Incoming;
use petgraph::graph::NodeIndex;
use petgraph::unionfind::UnionFind;
use petgraph::visit::EdgeRef;

use super::builder::{Drafts, Link, Role};
use super::ordering::{Orderings, Upstream};
use super::stage::Node;
use super::{Inlet, Output, PortPlan, Stage, Target, consumers};
use crate::definition::{Definition, ErrorPolicy};
use crate::operator::handover::Handover;
use crate::operator::{Needs, NodeId, OrderUse, Policy, Wiring};
use anabranch_types::{Input, Layout, Name, StageLayout, Topic};

struct Cut {
    graph: Drafts,
    /// By node: its stage, and its position there.
    homes: BTreeMap<NodeIndex, (Name, NodeId)>,
    /// By node: what it and the steps after it need.
    needs: Vec<Needs>,
    order_uses: Vec<OrderUse>,
    /// What all the flows that write a topic make of it together.
    outputs: BTreeMap<Topic, Output>,
}

/// `lookups` has the nodes that give each lookup its records and its rows.
pub fn into_stages(
    definition: &Definition,
    mut graph: Drafts,
    lookups: &[(NodeIndex, NodeIndex)],
) -> (Layout, BTreeMap<Name, Arc<Stage>>, Vec<Upstream>) {
    let (needs, pieces, outputs) = (prepare(&mut graph), pieces(&graph), outputs(definition, &graph));
    let homes =
        pieces.iter().flat_map(|(name, nodes)| nodes.iter().enumerate().map(|(id, node)| (*node, (name.clone(), id))));
    let homes: BTreeMap<_, _> = homes.collect();
    let Orderings { upstreams, uses } = Orderings::of(&graph, lookups, |node| homes[&node].0.clone());
    let cut = Cut { homes, graph, needs, order_uses: uses, outputs };
    let layouts = pieces.iter().map(|(name, nodes)| (name.clone(), cut.layout(nodes)));
    let layout = Layout { topology: definition.name.clone(), stages: layouts.collect() };
    let stages = pieces
        .iter()
        .map(|(name, nodes)| (name.clone(), Arc::new(cut.stage(nodes, &layout.stages[name], &definition.errors))));
    let stages = stages.collect();
    (layout, stages, upstreams)
}

/// Tells each operator what the ones after it need.
fn prepare(graph: &mut Drafts) -> Vec<Needs> {
    let mut needs = vec![Needs::default(); graph.node_count()];
    for node in graph.node_indices().rev() {
        let after = graph.neighbors(node).fold(Needs::default(), |after, next| after.and(&needs[next.index()]));
        needs[node.index()] = graph[node].operator.prepare(after);
    }
    needs
}

/// The nodes of each stage, in order.
fn pieces(graph: &Drafts) -> BTreeMap<Name, Vec<NodeIndex>> {
    let mut joined = UnionFind::new(graph.node_count());
    for link in graph.edge_references().filter(|link| !matches!(link.weight(), Link::Repartition)) {
        joined.union(link.source(), link.target());
    }
    let mut receivers = BTreeMap::new();
    for node in graph.node_indices() {
        if let Role::Receiver(id, _) = &graph[node].role {
            joined.union(*receivers.entry(id).or_insert(node), node);
        }
    }
    let mut pieces = BTreeMap::<_, Vec<_>>::new();
    graph.node_indices().for_each(|node| pieces.entry(joined.find_mut(node)).or_default().push(node));

    // A stage is named after its first source in the alphabet or, with none, after the first step that it receives for.
    let claim = |node: &NodeIndex| match &graph[*node].role {
        Role::Source(source) => Some((0, source.name.clone())),
        Role::Receiver(id, _) => Some((1, id.clone())),
        _ => None,
    };
    let claims = pieces.into_values().filter_map(|nodes| Some((nodes.iter().filter_map(claim).min()?, nodes)));
    let mut named = BTreeMap::new();
    for ((_, mut name), nodes) in claims.collect::<BTreeMap<_, _>>() {
        // A step may have the name of a source.
        while named.contains_key(&name) {
            name = Name::new(format!("{name}-step"));
        }
        named.insert(name, nodes);
    }
    named
}

fn outputs(definition: &Definition, graph: &Drafts) -> BTreeMap<Topic, Output> {
    let written = graph.node_weights().filter_map(|draft| match &draft.role {
        Role::Writer(Target::Topic(output)) => Some(output.clone()),
        _ => None,
    });
    let dead_letters = match &definition.errors {
        ErrorPolicy::DeadLetter { topic, .. } => {
            Some(Output { topic: topic.value.clone(), partitions: None, retention: None, rows: false, encoding: None })
        }
        _ => None,
    };
    let mut outputs = BTreeMap::new();
    for output in written.chain(dead_letters) {
        let (partitions, retention, rows) = (output.partitions, output.retention, output.rows);
        let known = outputs.entry(output.topic.clone()).or_insert(output);
        (known.partitions, known.rows) = (known.partitions.max(partitions), known.rows && rows);
        known.retention = known.retention.max(retention);
    }
    outputs
}

/// A stage's targets, each once.
#[derive(Default)]
struct Targets {
    in_order: Vec<Target>,
    positions: BTreeMap<Input, usize>,
}

impl Targets {
    fn position(&mut self, target: Target) -> usize {
        let key = match &target {
            Target::Topic(output) => Input::Topic(output.topic.clone()),
            Target::Repartition(id) => Input::Repartition(id.clone()),
        };
        *self.positions.entry(key).or_insert_with(|| {
            self.in_order.push(target);
            self.in_order.len() - 1
        })
    }
}

impl Cut {
    fn layout(&self, nodes: &[NodeIndex]) -> StageLayout {
        let (mut inputs, mut feeds, mut state) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
        for node in nodes {
            match &self.graph[*node].role {
                Role::Source(source) => inputs.extend(source.inputs.iter().cloned()),
                Role::Receiver(id, _) => inputs.extend([Input::Repartition(id.clone())]),
                Role::Writer(Target::Repartition(id)) => feeds.extend([id.clone()]),
                Role::Stateful { id, signature, .. } => state.extend([(id.clone(), signature.clone())]),
                Role::Plain | Role::Reader(_) | Role::Reorder(_) | Role::Global(_) | Role::Writer(Target::Topic(_)) => {
                }
            }
        }
        StageLayout { inputs, feeds, state }
    }

    fn stage(&self, members: &[NodeIndex], layout: &StageLayout, errors: &ErrorPolicy) -> Stage {
        let states: Vec<_> = layout.state.keys().cloned().collect();
        let mut targets = Targets::default();
        let mut globals = Vec::new();
        let (mut nodes, mut timed_steps, mut kept_watermarks) = (Vec::new(), Vec::new(), Vec::new());
        let mut ordered_senders = Vec::new();
        for (id, node) in members.iter().enumerate() {
            let (draft, mut wiring) = (&self.graph[*node], self.wiring(*node));
            match &draft.role {
                Role::Stateful { id: step, uses_time, .. } => {
                    wiring.state = states.binary_search(step).ok();
                    wiring.handover = draft.respelt.clone().map(|(respelling, topic)| {
                        let output = targets.position(Target::Repartition(topic.clone()));
                        Handover { step: step.clone(), respelling, topic, output }
                    });
                    timed_steps.extend(uses_time.then(|| (step.clone(), id)));
                }
                Role::Reader(step) | Role::Reorder(step) => wiring.state = states.binary_search(step).ok(),
                Role::Global(table) => globals.push(*table),
                Role::Writer(Target::Topic(output)) => {
                    wiring.output = Some(targets.position(self.target(&output.topic)))
                }
                Role::Writer(target @ Target::Repartition(topic)) => {
                    wiring.output = Some(targets.position(target.clone()));
                    ordered_senders.extend((wiring.order_use != OrderUse::None).then(|| (topic.clone(), id)));
                }
                Role::Source(source) if source.advance_when_idle && self.needs[node.index()].time => {
                    kept_watermarks.push((Name::new(&draft.site.step), id));
                }
                _ => {}
            }
            nodes.push(Node { operator: draft.operator.fork(), wiring: Arc::new(wiring), lineage: draft.lineage });
        }
        kept_watermarks.extend(timed_steps.iter().cloned());
        let policy = match errors {
            ErrorPolicy::Fail => Policy::Fail,
            ErrorPolicy::Skip => Policy::Skip,
            ErrorPolicy::DeadLetter { topic, payload } => {
                Policy::DeadLetter { output: targets.position(self.target(topic)), payload: *payload }
            }
        };
        let uses_time = members.iter().any(|node| self.needs[node.index()].time);
        let (inlets, targets) = (self.inlets(members), targets.in_order);
        Stage {
            nodes,
            inlets,
            states,
            globals,
            targets,
            policy,
            uses_time,
            timed_steps,
            kept_watermarks,
            ordered_senders,
        }
    }

    fn target(&self, topic: &Topic) -> Target {
        Target::Topic(self.outputs[topic].clone())
    }

    fn wiring(&self, node: NodeIndex) -> Wiring {
        let port = |link: &Link| if let Link::Local(port) | Link::Side(Some(port)) = link { Some(*port) } else { None };
        let targets =
            self.graph.edges(node).filter_map(|link| Some((self.homes[&link.target()].1, port(link.weight())?)));
        let mut targets: Vec<_> = targets.collect();
        targets.sort_unstable_by_key(|(id, port)| (*id, port.0));
        let from = |is_wanted: fn(&Link) -> bool| {
            let links = self.graph.edges_directed(node, Incoming).filter(move |link| is_wanted(link.weight()));
            links.map(|link| self.homes[&link.source()].1)
        };
        let site = &self.graph[node].site;
        Wiring {
            flow: site.flow.clone(),
            step: site.step.clone(),
            points: self.graph[node].points.clone(),
            targets,
            feeders: from(|link| matches!(link, Link::Local(_))).collect(),
            side: from(|link| matches!(link, Link::Side(_))).next(),
            consumers: consumers::of(&self.graph, node, |node| self.homes[&node].1),
            state: None,
            output: None,
            order_use: self.order_uses[node.index()],
            handover: None,
        }
    }

    fn inlets(&self, members: &[NodeIndex]) -> BTreeMap<Input, Inlet> {
        let (mut inlets, mut ports) = (BTreeMap::new(), BTreeMap::<_, BTreeMap<_, _>>::new());
        for (entry, node) in members.iter().enumerate() {
            match &self.graph[*node].role {
                Role::Source(source) => {
                    let inlet = Inlet::Source { source: source.clone(), entry };
                    inlets.extend(source.inputs.iter().map(|input| (input.clone(), inlet.clone())));
                }
                Role::Receiver(id, port) => {
                    let senders =
                        self.graph.neighbors_directed(*node, Incoming).map(|sender| self.homes[&sender].0.clone());
                    ports.entry(id).or_default().extend(senders.map(|sender| (port.0, PortPlan { sender, entry })));
                }
                _ => {}
            }
        }
        for (id, ports) in ports {
            inlets.insert(Input::Repartition(id.clone()), Inlet::Repartition(ports.into_values().collect()));
        }
        inlets
    }
}
