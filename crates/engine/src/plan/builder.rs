//! The graph of all a topology's operators, while it grows. Each kind of step adds its own `impl Builder`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use petgraph::graph::{DiGraph, NodeIndex};

use super::align::Alignment;
use super::route::Routed;
use super::stream::{Lineage, Placer, Stream};
use super::table::{Shared, TableState};
use super::{Extensions, Result, SourcePlan, Target, lower};
use crate::definition::{At, Definition, Diagnostic};
use crate::expr::Scope;
use crate::operator::handover::Respelling;
use crate::operator::repartition::Sender;
use crate::operator::table::GlobalSpec;
use crate::operator::{FieldOrder, Operator, Pass, Port};
use anabranch_types::{Accumulators, Name, StateSignature, Topic};

/// A record is pushed from step to step by calls, so this bounds the stack.
const MAX_DEPTH: usize = 200;

/// Nodes are added after all that feed them within their stage.
pub type Drafts = DiGraph<Draft, Link>;

pub struct Builder<'a> {
    pub definition: &'a Definition,
    pub extensions: &'a Extensions,
    pub graph: Drafts,
    pub routed: Vec<Routed>,
    /// The end of each source and flow so far.
    pub streams: BTreeMap<Name, Stream>,
    /// Has `vars` and the program's functions, and nothing of a record.
    pub scope: Scope,
    pub alignments: Vec<Alignment>,
    /// The tables that every instance holds whole.
    pub shared: BTreeMap<Name, Shared>,
    pub globals: Vec<Arc<GlobalSpec>>,
    /// By table.
    pub table_states: BTreeMap<Name, TableState>,
    /// The nodes that give each lookup its records and its rows.
    pub lookups: Vec<(NodeIndex, NodeIndex)>,
    /// The topics whose own partitions place rows that are looked up.
    pub looked_up_in_place: BTreeSet<Topic>,
    pub warnings: Vec<Diagnostic>,
    pub accumulators: Accumulators,
}

/// A node that has no stage yet.
pub struct Draft {
    pub operator: Box<dyn Operator>,
    pub site: Site,
    /// The source, step and flows whose records are those that it emits.
    pub points: Vec<String>,
    pub role: Role,
    pub lineage: Lineage,
    /// Whether a later node takes its records as rows.
    pub gives_rows: bool,
    /// If it holds rows that it can send again: the node that they then leave, which is mostly itself.
    pub refills: Option<NodeIndex>,
    /// If its keys may have changed since an earlier release: how, and the repartition topic that places them.
    pub respelt: Option<(Respelling, Name)>,
}

/// What a node has beside its operator.
pub enum Role {
    Plain,
    Source(Arc<SourcePlan>),
    /// Reads one port of the repartition topic with this id.
    Receiver(Name, Port),
    Stateful {
        id: Name,
        signature: StateSignature,
        uses_time: bool,
    },
    /// Uses the state of the step with this id.
    Reader(Name),
    /// Keeps records in the state of the step with this id, until it is their turn.
    Reorder(Name),
    /// Looks rows up in this one of the plan's global tables.
    Global(usize),
    Writer(Target),
}

#[derive(Clone, Copy)]
pub enum Link {
    Local(Port),
    /// Into the same stage, with no say in the watermark. Records take it only if it has a port.
    Side(Option<Port>),
    /// From a sender to its receiver.
    Repartition,
}

/// Where a node comes from, for messages.
#[derive(Clone)]
pub struct Site {
    pub flow: Option<Name>,
    pub step: String,
    pub at: At,
}

impl<'a> Builder<'a> {
    pub fn new(definition: &'a Definition, extensions: &'a Extensions) -> Result<Self> {
        let (streams, accumulators) = Default::default();
        let (scope, alignments) = (lower::scope(definition)?.with_functions(extensions.functions.clone()), Vec::new());
        let (shared, globals, table_states, lookups, warnings) = Default::default();
        Ok(Self {
            shared,
            globals,
            table_states,
            lookups,
            looked_up_in_place: BTreeSet::new(),
            warnings,
            definition,
            extensions,
            graph: Drafts::new(),
            routed: Vec::new(),
            streams,
            scope,
            alignments,
            accumulators,
        })
    }

    /// Adds a node with one input, and gives the input's stream as it leaves that node.
    pub fn then(&mut self, input: &Stream, site: &Site, operator: impl Operator + 'static) -> Result<Stream> {
        self.add(&[(input, Port::default())], site, Role::Plain, operator)
    }

    /// Adds a node with at least one input, which puts them all into one stage. It gives the first input's stream as
    /// it leaves that node, for the caller to correct.
    pub fn add(
        &mut self,
        inputs: &[(&Stream, Port)],
        site: &Site,
        role: Role,
        operator: impl Operator + 'static,
    ) -> Result<Stream> {
        // The limit is on the steps that users can count.
        let depth = usize::from(!matches!(role, Role::Reorder(_)))
            + inputs.iter().map(|(input, _)| input.depth).max().unwrap_or(0);
        if depth > MAX_DEPTH {
            return Err(self.error(&site.at, format!("a record would pass more than the limit of {MAX_DEPTH} steps")));
        }
        let (first, is_stateful) = (inputs[0].0, matches!(role, Role::Stateful { .. }));
        let lineage = if inputs.len() == 1 { first.lineage } else { Lineage::Mixed };
        let node = self.add_node(site, role, lineage, operator);
        for (input, port) in inputs {
            self.graph.add_edge(input.node, node, Link::Local(*port));
            self.graph[input.node].gives_rows |= input.rows;
        }
        let has_binary_keys = inputs.iter().any(|(input, _)| input.has_binary_keys);
        Ok(Stream {
            node,
            depth,
            has_binary_keys,
            lineage: if is_stateful { Lineage::Mixed } else { lineage },
            ..first.clone()
        })
    }

    pub fn add_node(
        &mut self,
        site: &Site,
        role: Role,
        lineage: Lineage,
        operator: impl Operator + 'static,
    ) -> NodeIndex {
        self.graph.add_node(Draft {
            operator: Box::new(operator),
            site: site.clone(),
            points: Vec::new(),
            role,
            lineage,
            gives_rows: false,
            refills: None,
            respelt: None,
        })
    }

    /// Notes that a step groups or matches `input` by its own keys, and expects their fields in `order`.
    pub fn order_own_keys(&mut self, input: &Stream, order: &FieldOrder) {
        if input.field_order == *order {
            input.keyed_at.iter().for_each(|node| self.graph[*node].operator.order_key_fields());
        }
    }

    /// Notes that the stateful `step` takes `placed` by keys whose fields have `order`.
    pub fn note_field_order(&mut self, step: &Stream, placed: &Stream, order: &FieldOrder) {
        if let (Some(Placer::Repartition(topic)), FieldOrder::Sorted(_)) = (&placed.placed_by, order) {
            self.graph[step.node].respelt = Some((Respelling::Ordered(order.clone()), topic.clone()));
        }
    }

    /// Notes that the node of `rows` holds them, and fills a step that an edit adds after it.
    pub fn refilling(&mut self, rows: Stream) -> Stream {
        self.graph[rows.node].refills = Some(rows.node);
        rows
    }

    /// Moves `input` to the partitions of its keys, through the repartition topic of the step `id`.
    ///
    /// A step may send several streams through its topic, on ports numbered from 0. They arrive in one stage.
    pub fn repartition(&mut self, input: &Stream, site: &Site, id: &Name, port: Port) -> Result<Stream> {
        self.send(input, site, id, port, Sender::new(port))
    }

    /// As [`Self::repartition`], with a `sender` that may choose partitions in its own way.
    pub fn send(&mut self, input: &Stream, site: &Site, id: &Name, port: Port, sender: Sender) -> Result<Stream> {
        let writer = Role::Writer(Target::Repartition(id.clone()));
        let sender = self.add(&[(input, Port::default())], site, writer, sender)?;
        let lineage = if input.lineage == Lineage::Mixed { Lineage::Mixed } else { Lineage::Topic };
        let node = self.add_node(site, Role::Receiver(id.clone(), port), lineage, Pass);
        self.graph.add_edge(sender.node, node, Link::Repartition);
        let placed_by = Some(Placer::Repartition(id.clone()));
        Ok(Stream { node, placed_by, has_source: false, lineage, depth: 1, ..sender })
    }

    /// The id of a further state or repartition topic of `owner`. No step can have it, since it holds a dot.
    pub fn derived_id(&self, owner: &Name, part: &str, at: &At) -> Result<Name> {
        let twin = format!("{owner}_{part}");
        let mut ids = self.definition.flows.iter().flat_map(|flow| &flow.steps).filter_map(|step| step.kind.id());
        if ids.any(|id| id.as_str() == twin) {
            let clash =
                format!("Kafka could not tell the internal topics of `{owner}` from those of the step `{twin}`");
            return Err(self.error(at, format!("{clash}; give that step another id")));
        }
        Ok(Name::new(format!("{owner}.{part}")))
    }

    pub fn expect_events(&self, input: &Stream, step: &str, site: &Site) -> Result<()> {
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
