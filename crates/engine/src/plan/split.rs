//! Splits the logical graph into stages at its repartitions, and describes the stages in a [`Layout`].
//!
//! The result must be the same on every instance, so nothing here depends on the order of a hash map.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use petgraph::Direction::Incoming;
use petgraph::graph::NodeIndex;
use petgraph::unionfind::UnionFind;
use petgraph::visit::EdgeRef;

use super::event_order::{OrderAnalysis, OrderedStepInputs};
use super::planner::{Edge, LogicalGraph, NodeRole};
use super::stage::StageNode;
use super::{EntryPoint, Output, PortPlan, Stage, Target, consumers, row_holders};
use crate::definition::{Definition, ErrorPolicy};
use crate::operator::handover::Handover;
use crate::operator::{Needs, NodeId, OrderUse, Policy, Wiring};
use anabranch_types::{Input, Layout, Name, StageLayout, Topic};

/// What is known about the whole graph, from which each stage is then built.
struct StageSplitter {
    graph: LogicalGraph,
    /// By node: the name of its stage, and its position in that stage.
    stage_positions: BTreeMap<NodeIndex, (Name, NodeId)>,
    /// By node: what that node and all the nodes after it need of their input.
    needs: Vec<Needs>,
    order_uses: Vec<OrderUse>,
    /// The settings of each output topic, merged over all the flows that write it.
    outputs: BTreeMap<Topic, Output>,
}

/// Returns the layout, the stages by name, and the inputs of each step that needs event-time order.
///
/// `lookups` is [`Planner::lookups`](super::planner::Planner::lookups).
pub fn into_stages(
    definition: &Definition,
    mut graph: LogicalGraph,
    lookups: &[(NodeIndex, NodeIndex)],
) -> (Layout, BTreeMap<Name, Arc<Stage>>, Vec<OrderedStepInputs>) {
    let (needs, components, outputs) = (prepare(&mut graph), group_into_stages(&graph), outputs(definition, &graph));
    let stage_positions = components
        .iter()
        .flat_map(|(name, nodes)| nodes.iter().enumerate().map(|(id, node)| (*node, (name.clone(), id))));
    let stage_positions: BTreeMap<_, _> = stage_positions.collect();
    let OrderAnalysis { upstreams, uses } = OrderAnalysis::of(&graph, lookups, |node| stage_positions[&node].0.clone());
    let splitter = StageSplitter { stage_positions, graph, needs, order_uses: uses, outputs };
    let layouts = components.iter().map(|(name, nodes)| (name.clone(), splitter.layout(nodes)));
    let layout = Layout { topology: definition.name.clone(), stages: layouts.collect(), logic: None };
    let stages = components
        .iter()
        .map(|(name, nodes)| (name.clone(), Arc::new(splitter.stage(nodes, &layout.stages[name], &definition.errors))));
    let stages = stages.collect();
    (layout, stages, upstreams)
}

/// Tells each operator what the operators after it need, from the outputs back to the sources. This is projection
/// pushdown: a source learns which fields to decode, and whether any step needs its watermark.
fn prepare(graph: &mut LogicalGraph) -> Vec<Needs> {
    let mut needs = vec![Needs::default(); graph.node_count()];
    for node in graph.node_indices().rev() {
        let after = graph.neighbors(node).fold(Needs::default(), |after, next| after.and(&needs[next.index()]));
        needs[node.index()] = graph[node].operator.prepare(after);
    }
    needs
}

/// Groups the nodes into stages, and names each stage. The nodes of a stage are in topological order.
fn group_into_stages(graph: &LogicalGraph) -> BTreeMap<Name, Vec<NodeIndex>> {
    // A stage is a connected component of the graph without its repartition edges.
    let mut joined = UnionFind::new(graph.node_count());
    for edge in graph.edge_references().filter(|edge| !matches!(edge.weight(), Edge::Repartition)) {
        joined.union(edge.source(), edge.target());
    }

    // One stage reads a repartition topic, so the receivers of all its ports go together.
    let mut receivers = BTreeMap::new();
    for node in graph.node_indices() {
        if let NodeRole::Receiver(id, _) = &graph[node].role {
            joined.union(*receivers.entry(id).or_insert(node), node);
        }
    }
    let mut components = BTreeMap::<_, Vec<_>>::new();
    graph.node_indices().for_each(|node| components.entry(joined.find_mut(node)).or_default().push(node));

    // A stage is named after its alphabetically first source or, if it has none, its first repartition topic. So the
    // order of the file does not matter, and sources get the first choice of names.
    let candidate_name = |node: &NodeIndex| match &graph[*node].role {
        NodeRole::Source(source) => Some((0, source.name.clone())),
        NodeRole::Receiver(id, _) => Some((1, id.clone())),
        _ => None,
    };
    let candidates =
        components.into_values().filter_map(|nodes| Some((nodes.iter().filter_map(candidate_name).min()?, nodes)));
    let mut named = BTreeMap::new();
    for ((_, mut name), nodes) in candidates.collect::<BTreeMap<_, _>>() {
        // A step may have the same name as a source.
        while named.contains_key(&name) {
            name = Name::new(format!("{name}-step"));
        }
        named.insert(name, nodes);
    }
    named
}

/// Merges the settings of all the writers of each topic: the most partitions and the longest retention. The topic holds
/// rows only if every writer sends rows.
fn outputs(definition: &Definition, graph: &LogicalGraph) -> BTreeMap<Topic, Output> {
    let written = graph.node_weights().filter_map(|logical| match &logical.role {
        NodeRole::Writer(Target::Topic(output)) => Some(output.clone()),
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

/// The topics that a stage writes, without duplicates. A node refers to one by its position.
#[derive(Default)]
struct Targets {
    in_order: Vec<Target>,
    positions: BTreeMap<Input, usize>,
}

impl Targets {
    /// The position of `target`, which is added if it is new.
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

impl StageSplitter {
    /// The part of a stage that all instances must agree on: what it reads, repartitions and stores.
    fn layout(&self, nodes: &[NodeIndex]) -> StageLayout {
        let (mut inputs, mut feeds, mut state) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
        for node in nodes {
            match &self.graph[*node].role {
                NodeRole::Source(source) => inputs.extend(source.inputs.iter().cloned()),
                NodeRole::Receiver(id, _) => inputs.extend([Input::Repartition(id.clone())]),
                NodeRole::Writer(Target::Repartition(id)) => feeds.extend([id.clone()]),
                NodeRole::Stateful { id, signature, .. } => state.extend([(id.clone(), signature.clone())]),
                NodeRole::Plain
                | NodeRole::Reader(_)
                | NodeRole::Reorder(_)
                | NodeRole::Global(_)
                | NodeRole::Writer(Target::Topic(_)) => {}
            }
        }
        StageLayout { inputs, feeds, state }
    }

    /// Builds the stage of the nodes `members`, and resolves their states and topics from names to indices.
    fn stage(&self, members: &[NodeIndex], layout: &StageLayout, errors: &ErrorPolicy) -> Stage {
        let states: Vec<_> = layout.state.keys().cloned().collect();
        let mut targets = Targets::default();
        let mut globals = Vec::new();
        let (mut nodes, mut timed_steps, mut committed_watermarks) = (Vec::new(), Vec::new(), Vec::new());
        let mut ordered_senders = Vec::new();
        for (id, node) in members.iter().enumerate() {
            let (logical, mut wiring) = (&self.graph[*node], self.wiring(*node));
            match &logical.role {
                NodeRole::Stateful { id: step, uses_time, .. } => {
                    wiring.state = states.binary_search(step).ok();
                    wiring.handover = logical.key_migration.clone().map(|(key_change, topic)| {
                        let output = targets.position(Target::Repartition(topic.clone()));
                        Handover { step: step.clone(), key_change, topic, output }
                    });
                    timed_steps.extend(uses_time.then(|| (step.clone(), id)));
                }
                NodeRole::Reader(step) | NodeRole::Reorder(step) => wiring.state = states.binary_search(step).ok(),
                NodeRole::Global(table) => globals.push(*table),
                NodeRole::Writer(Target::Topic(output)) => {
                    wiring.output = Some(targets.position(self.target(&output.topic)))
                }
                NodeRole::Writer(target @ Target::Repartition(topic)) => {
                    wiring.output = Some(targets.position(target.clone()));
                    ordered_senders.extend((wiring.order_use != OrderUse::None).then(|| (topic.clone(), id)));
                }
                NodeRole::Source(source) if source.advance_when_idle && self.needs[node.index()].time => {
                    committed_watermarks.push((Name::new(&logical.site.step), id));
                }
                _ => {}
            }
            nodes.push(StageNode {
                operator: logical.operator.fork(),
                wiring: Arc::new(wiring),
                watermark_origin: logical.watermark_origin,
            });
        }
        committed_watermarks.extend(timed_steps.iter().cloned());
        let policy = match errors {
            ErrorPolicy::Fail => Policy::Fail,
            ErrorPolicy::Skip => Policy::Skip,
            ErrorPolicy::DeadLetter { topic, payload } => {
                Policy::DeadLetter { output: targets.position(self.target(topic)), payload: *payload }
            }
        };
        let uses_time = members.iter().any(|node| self.needs[node.index()].time);
        let (entry_points, targets) = (self.entry_points(members), targets.in_order);
        Stage {
            nodes,
            entry_points,
            states,
            globals,
            targets,
            policy,
            uses_time,
            timed_steps,
            committed_watermarks,
            ordered_senders,
            row_holders: row_holders::of(&self.graph, members, |node| self.stage_positions[&node].1),
        }
    }

    fn target(&self, topic: &Topic) -> Target {
        Target::Topic(self.outputs[topic].clone())
    }

    /// Translates the edges of `node` into positions in its stage. The caller fills in the state and the output.
    fn wiring(&self, node: NodeIndex) -> Wiring {
        let port = |edge: &Edge| if let Edge::Local(port) | Edge::Side(Some(port)) = edge { Some(*port) } else { None };
        let targets = self
            .graph
            .edges(node)
            .filter_map(|edge| Some((self.stage_positions[&edge.target()].1, port(edge.weight())?)));
        let mut targets: Vec<_> = targets.collect();

        // Branches run in this order, which is the order in which they were planned.
        targets.sort_unstable_by_key(|(id, port)| (*id, port.0));
        let from = |is_wanted: fn(&Edge) -> bool| {
            let edges = self.graph.edges_directed(node, Incoming).filter(move |edge| is_wanted(edge.weight()));
            edges.map(|edge| self.stage_positions[&edge.source()].1)
        };
        let site = &self.graph[node].site;
        Wiring {
            flow: site.flow.clone(),
            step: site.step.clone(),
            points: self.graph[node].points.clone(),
            targets,
            feeders: from(|edge| matches!(edge, Edge::Local(_))).collect(),
            side: from(|edge| matches!(edge, Edge::Side(_))).next(),
            consumers: consumers::of(&self.graph, node, |node| self.stage_positions[&node].1),
            state: None,
            output: None,
            order_use: self.order_uses[node.index()],
            handover: None,
            redrive: super::RedriveFacts::of(&self.graph, node),
        }
    }

    /// For each input of the stage, the node at which its records enter.
    fn entry_points(&self, members: &[NodeIndex]) -> BTreeMap<Input, EntryPoint> {
        let (mut entry_points, mut ports) = (BTreeMap::new(), BTreeMap::<_, BTreeMap<_, _>>::new());
        for (entry, node) in members.iter().enumerate() {
            match &self.graph[*node].role {
                NodeRole::Source(source) => {
                    let entry_point = EntryPoint::Source { source: source.clone(), entry };
                    entry_points.extend(source.inputs.iter().map(|input| (input.clone(), entry_point.clone())));
                }
                NodeRole::Receiver(id, port) => {
                    let senders = self
                        .graph
                        .neighbors_directed(*node, Incoming)
                        .map(|sender| self.stage_positions[&sender].0.clone());
                    ports.entry(id).or_default().extend(senders.map(|sender| (port.0, PortPlan { sender, entry })));
                }
                _ => {}
            }
        }
        for (id, ports) in ports {
            entry_points.insert(Input::Repartition(id.clone()), EntryPoint::Repartition(ports.into_values().collect()));
        }
        entry_points
    }
}
