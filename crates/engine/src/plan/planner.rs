//! The logical graph of all the operators of a topology, and the [`Planner`] that builds it.
//!
//! This file has the primitives: adding a node, and adding a repartition. Each kind of step uses them in an `impl
//! Planner` of its own, which takes the step's input [`Stream`] and returns its output.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use petgraph::graph::{DiGraph, NodeIndex};

use super::copartition::CopartitionCheck;
use super::logic::CompiledExprs;
use super::route::DynamicOutput;
use super::stream::{Partitioning, Stream, WatermarkOrigin};
use super::table::{ReplicatedTable, TableState};
use super::{Extensions, Result, SourcePlan, Target, lower};
use crate::definition::{At, Definition, Diagnostic};
use crate::expr::Scope;
use crate::operator::handover::KeyChange;
use crate::operator::repartition::RepartitionSender;
use crate::operator::table::GlobalSpec;
use crate::operator::{FieldOrder, Operator, PassThrough, Port};
use anabranch_types::{Accumulators, FormatLevel, Name, StateSignature, Topic};

/// Each step pushes a record to the next by a nested call, so this limit bounds the depth of the stack.
const MAX_DEPTH: usize = 200;

/// A node is always added after the nodes that feed it, so the order of the indices is a topological order.
pub type LogicalGraph = DiGraph<LogicalNode, Edge>;

/// The logical graph so far, and everything else that planning collects for the [`Plan`](super::Plan).
pub struct Planner<'a> {
    pub level: FormatLevel,
    pub definition: &'a Definition,
    pub extensions: &'a Extensions,
    pub graph: LogicalGraph,
    pub dynamic_outputs: Vec<DynamicOutput>,
    /// The output of each source, table and flow that has been planned.
    pub streams: BTreeMap<Name, Stream>,
    /// What every expression can see: `vars` and the program's functions, but nothing of a record.
    pub scope: Scope,
    pub copartition_checks: Vec<CopartitionCheck>,
    /// The tables of which every instance holds a full copy.
    pub shared: BTreeMap<Name, ReplicatedTable>,
    pub globals: Vec<Arc<GlobalSpec>>,
    /// The state of each partitioned table, by the table's name.
    pub table_states: BTreeMap<Name, TableState>,
    /// For each lookup in a partitioned table: the node that supplies its records, and the node that supplies its rows.
    pub lookups: Vec<(NodeIndex, NodeIndex)>,
    /// The table topics that are looked up without a repartition, so that their producer's partitioning is relied on.
    pub looked_up_in_place: BTreeSet<Topic>,
    pub warnings: Vec<Diagnostic>,
    pub accumulators: Accumulators,
    pub exprs: CompiledExprs,
}

/// An operator in the logical graph, before it is assigned to a stage.
pub struct LogicalNode {
    pub operator: Box<dyn Operator>,
    pub site: StepSite,
    /// The names of the source, step and flows whose output is this node's output. Taps and counters use them.
    pub points: Vec<String>,
    pub role: NodeRole,
    /// Where the watermarks of the records that reach this node come from.
    pub watermark_origin: WatermarkOrigin,
    /// Whether a later node takes this node's output as rows, rather than as events.
    pub emits_rows: bool,
    /// Set if this node stores rows and can send them again, to backfill a step that an edit adds. The value is the
    /// node from which those rows emerge: this one, except in a foreign-key lookup.
    pub backfill_outlet: Option<NodeIndex>,
    /// Set if an earlier release may have stored this node's state under other keys. It says how the keys have changed,
    /// and through which repartition topic the state moves to its new tasks.
    pub key_migration: Option<(KeyChange, Name)>,
}

/// What a node is connected to, apart from other nodes: a topic, a state or a global table.
pub enum NodeRole {
    Plain,
    Source(Arc<SourcePlan>),
    /// Reads one port of the repartition topic with this id.
    Receiver(Name, Port),
    /// Owns the state with this id, and so a changelog.
    Stateful {
        id: Name,
        signature: StateSignature,
        uses_time: bool,
    },
    /// Uses the state with this id, which another node of the stage owns.
    Reader(Name),
    /// Buffers records in the state of the step with this id, to release them in event-time order.
    Reorder(Name),
    /// Looks rows up in the global table with this index in the plan.
    Global(usize),
    /// Writes to an output topic or a repartition topic.
    Writer(Target),
}

/// How one node feeds another.
#[derive(Clone, Copy)]
pub enum Edge {
    /// Within a stage. It carries records and the watermark.
    Local(Port),
    /// A side input: it puts both nodes in one stage, but does not hold back the watermark. It carries records only if
    /// it has a port.
    Side(Option<Port>),
    /// Through a repartition topic, from its sender to its receiver. Stages are cut at these edges.
    Repartition,
}

/// The step of the topology file that a node was made for. Messages name it.
#[derive(Clone)]
pub struct StepSite {
    pub flow: Option<Name>,
    pub step: String,
    pub at: At,
}

impl<'a> Planner<'a> {
    pub fn new(level: FormatLevel, definition: &'a Definition, extensions: &'a Extensions) -> Result<Self> {
        let (streams, accumulators) = Default::default();
        let (scope, copartition_checks) =
            (lower::scope(definition)?.with_functions(extensions.functions.clone()), Vec::new());
        let (shared, globals, table_states, lookups, warnings) = Default::default();
        Ok(Self {
            level,
            shared,
            globals,
            table_states,
            lookups,
            looked_up_in_place: BTreeSet::new(),
            warnings,
            definition,
            extensions,
            graph: LogicalGraph::new(),
            dynamic_outputs: Vec::new(),
            streams,
            scope,
            copartition_checks,
            accumulators,
            exprs: CompiledExprs::default(),
        })
    }

    /// Adds a stateless node after `input`, and returns its output.
    pub fn append(&mut self, input: &Stream, site: &StepSite, operator: impl Operator + 'static) -> Result<Stream> {
        self.add(&[(input, Port::default())], site, NodeRole::Plain, operator)
    }

    /// Adds a node with one or more inputs, which puts all of them in one stage.
    ///
    /// The returned stream has the properties of the first input. The caller overrides those that the step changes.
    pub fn add(
        &mut self,
        inputs: &[(&Stream, Port)],
        site: &StepSite,
        role: NodeRole,
        operator: impl Operator + 'static,
    ) -> Result<Stream> {
        // A reorder buffer is not a step that the user wrote, so it does not count towards the limit.
        let depth = usize::from(!matches!(role, NodeRole::Reorder(_)))
            + inputs.iter().map(|(input, _)| input.depth).max().unwrap_or(0);
        if depth > MAX_DEPTH {
            return Err(self.error(&site.at, format!("a record would pass more than the limit of {MAX_DEPTH} steps")));
        }
        let (first, is_stateful) = (inputs[0].0, matches!(role, NodeRole::Stateful { .. }));
        let watermark_origin = if inputs.len() == 1 { first.watermark_origin } else { WatermarkOrigin::Mixed };
        let node = self.add_node(site, role, watermark_origin, operator);
        for (input, port) in inputs {
            self.graph.add_edge(input.node, node, Edge::Local(*port));
            self.graph[input.node].emits_rows |= input.rows;
        }
        let has_binary_keys = inputs.iter().any(|(input, _)| input.has_binary_keys);
        Ok(Stream {
            node,
            depth,
            has_binary_keys,
            watermark_origin: if is_stateful { WatermarkOrigin::Mixed } else { watermark_origin },
            ..first.clone()
        })
    }

    /// Adds a node with no edges yet.
    pub fn add_node(
        &mut self,
        site: &StepSite,
        role: NodeRole,
        watermark_origin: WatermarkOrigin,
        operator: impl Operator + 'static,
    ) -> NodeIndex {
        self.graph.add_node(LogicalNode {
            operator: Box::new(operator),
            site: site.clone(),
            points: Vec::new(),
            role,
            watermark_origin,
            emits_rows: false,
            backfill_outlet: None,
            key_migration: None,
        })
    }

    /// Call this when a step groups or matches `input` by its existing key, and expects the key's fields in `order`.
    ///
    /// The nodes that compute the key then sort its fields, so that `{a, b}` and `{b, a}` are the same key.
    pub fn sort_key_fields(&mut self, input: &Stream, order: &FieldOrder) {
        if self.level.sorts_key_fields() && input.field_order == *order {
            input.key_nodes.iter().for_each(|node| self.graph[*node].operator.order_key_fields());
        }
    }

    /// Marks the state of `step` for a key migration, if its input is repartitioned by keys with sorted fields. An
    /// earlier release did not sort them, so it may have left a key's state in another task.
    pub fn mark_key_migration(&mut self, step: &Stream, partitioned: &Stream, order: &FieldOrder) {
        if let (Some(Partitioning::Repartition(topic)), FieldOrder::Sorted(_)) = (&partitioned.partitioning, order) {
            self.graph[step.node].key_migration = Some((KeyChange::Ordered(order.clone()), topic.clone()));
        }
    }

    /// Marks the node of `rows` as one that stores its rows, and so can backfill a step that an edit adds after it.
    pub fn mark_backfill_source(&mut self, rows: Stream) -> Stream {
        self.graph[rows.node].backfill_outlet = Some(rows.node);
        rows
    }

    /// Partitions `input` by its keys, through the repartition topic of the step `id`.
    ///
    /// A step may send several streams through its topic, on ports numbered from 0. They all arrive in one stage.
    pub fn repartition(&mut self, input: &Stream, site: &StepSite, id: &Name, port: Port) -> Result<Stream> {
        self.repartition_with(input, site, id, port, RepartitionSender::new(port))
    }

    /// As [`Self::repartition`], with a `sender` that may choose partitions in its own way.
    pub fn repartition_with(
        &mut self,
        input: &Stream,
        site: &StepSite,
        id: &Name,
        port: Port,
        sender: RepartitionSender,
    ) -> Result<Stream> {
        let writer = NodeRole::Writer(Target::Repartition(id.clone()));
        let sender = self.add(&[(input, Port::default())], site, writer, sender)?;
        let watermark_origin = if input.watermark_origin == WatermarkOrigin::Mixed {
            WatermarkOrigin::Mixed
        } else {
            WatermarkOrigin::Topic
        };
        let node = self.add_node(site, NodeRole::Receiver(id.clone(), port), watermark_origin, PassThrough);
        self.graph.add_edge(sender.node, node, Edge::Repartition);

        // The depth starts again, since the receiver is called by its own task and not by the sender.
        let partitioning = Some(Partitioning::Repartition(id.clone()));
        Ok(Stream { node, partitioning, has_source: false, watermark_origin, depth: 1, ..sender })
    }

    /// The id for an additional state or repartition topic of `owner`. It contains a dot, which no step's id can.
    pub fn derived_id(&self, owner: &Name, part: &str, at: &At) -> Result<Name> {
        // Kafka treats `.` and `_` in topic names as the same character.
        let twin = format!("{owner}_{part}");
        let mut ids = self.definition.flows.iter().flat_map(|flow| &flow.steps).filter_map(|step| step.kind.id());
        if ids.any(|id| id.as_str() == twin) {
            let clash =
                format!("Kafka could not tell the internal topics of `{owner}` from those of the step `{twin}`");
            return Err(self.error(at, format!("{clash}; give that step another id")));
        }
        Ok(Name::new(format!("{owner}.{part}")))
    }

    /// Refuses rows as the input of a step that only takes events.
    pub fn expect_events(&self, input: &Stream, step: &str, site: &StepSite) -> Result<()> {
        if input.rows {
            let message =
                format!("`{step}` needs events, and here the flow carries rows; `changes` turns them into events");
            return Err(self.error(&site.at, message));
        }
        Ok(())
    }

    pub fn error(&self, at: &At, message: impl Into<String>) -> Diagnostic {
        self.definition.diagnostic(at, message)
    }
}
