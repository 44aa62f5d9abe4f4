//! The operators of one task, as a directed acyclic graph.
//!
//! The nodes are kept in topological order, so records only move to higher positions, and one pass from first to last
//! carries watermarks through the whole graph. A node that the task feeds directly is an **entry**.

use std::sync::Arc;

use super::handover::{Handover, HandoverGate};
use super::{CoveredBefore, KeyUse, Operator, OperatorContext, OperatorError, Port, Record, TaskContext};
use crate::plan::RedriveFacts;
use crate::record::ValueError;
use anabranch_types::{Millis, Name, OrderKey, StateSignature, Watermark, digest_of};

/// A node's position in its stage.
pub type NodeId = usize;

/// How a node is connected within its stage. All the stage's tasks share this.
#[derive(Debug, Default)]
pub struct Wiring {
    /// None for a source.
    pub flow: Option<Name>,
    /// What messages call the step: its id, or its kind and position.
    pub step: String,
    /// The names of the source, step and flows whose output this node emits. Taps and counts go by these names.
    pub points: Vec<String>,
    /// The nodes that this one emits to.
    pub targets: Vec<(NodeId, Port)>,
    /// The nodes that emit to this one. With none, this is an entry: the task feeds it records and sets its watermark.
    pub feeders: Vec<NodeId>,
    /// The node whose rows this one looks up. That node's watermark does not hold this node's back.
    pub side: Option<NodeId>,
    /// If the step holds rows: the later steps that keep state from them.
    pub consumers: Vec<RowConsumer>,
    /// An index into the task's states.
    pub state: Option<usize>,
    /// An index into the outbox.
    pub output: Option<usize>,
    /// Set if an earlier release may have kept the step's state under other keys.
    pub handover: Option<Handover>,
    pub order_use: OrderUse,
    pub redrive: RedriveFacts,
}

/// What the steps after a node need, in order to take its records in event-time order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum OrderUse {
    /// No later step depends on order.
    #[default]
    None,
    /// The order key of each record.
    Keys,
    /// The order keys, and watermarks that reach every task together: a step on the way emits results by its watermark.
    KeysAndWatermarks,
}

/// A step that keeps state derived from another step's rows, and so needs a backfill when an edit adds it.
#[derive(Debug)]
pub struct RowConsumer {
    /// A digest of the step's id and signature.
    pub digest: u64,
    /// The links from the step that holds the rows to this step.
    pub path: Vec<(NodeId, NodeId)>,
    /// Every link that leaves a node on that path.
    pub forks: Vec<(NodeId, NodeId)>,
}

impl RowConsumer {
    pub fn digest_of(id: &Name, signature: &StateSignature) -> u64 {
        digest_of(&(id, signature))
    }
}

pub(super) struct GraphNode {
    pub operator: Box<dyn Operator>,
    pub info: NodeInfo,
    /// The watermark that this node has passed on.
    output_watermark: Watermark,
    /// The lowest order key that this node, or a node before it, still holds back.
    held: OrderKey,
    gate: HandoverGate,
}

/// What an [`OperatorContext`] knows of its own node.
pub(super) struct NodeInfo {
    pub id: NodeId,
    pub wiring: Arc<Wiring>,
    pub watermark: Watermark,
    pub side_watermark: Watermark,
    /// B2: how far the watermark could have come if no partition were ever idle.
    pub watermark_without_idleness: Millis,
    pub covered_before: CoveredBefore,
    /// The lowest order key that the nodes before it still hold back.
    pub held_before: OrderKey,
    /// Whether all the node's records come from one source partition, or are merged as if they did.
    pub has_one_origin: bool,
}

/// The running operators of one task.
#[derive(Default)]
pub struct Graph {
    nodes: Vec<GraphNode>,
}

impl Graph {
    /// Appends a node, whose watermark starts at `time`.
    pub fn add(&mut self, operator: Box<dyn Operator>, wiring: Arc<Wiring>, time: Millis, has_one_origin: bool) {
        let (watermark, side_watermark) = (Watermark::new(time, false), Watermark::START);
        let held = OrderKey::LAST;
        let info = NodeInfo {
            id: self.nodes.len(),
            wiring,
            watermark,
            side_watermark,
            watermark_without_idleness: Millis::MAX,
            covered_before: CoveredBefore::NOTHING,
            held_before: held,
            has_one_origin,
        };
        self.nodes.push(GraphNode {
            operator,
            info,
            output_watermark: Watermark::START,
            held,
            gate: HandoverGate::Open,
        });
    }

    pub fn open(&mut self, shared: &mut TaskContext) -> Result<(), OperatorError> {
        for id in 0..self.nodes.len() {
            if let Some(state) = self.nodes[id].info.wiring.state {
                self.nodes[id].info.covered_before = CoveredBefore::load(&mut shared.states[state])?;
            }
            self.nodes[id].gate = self.with(id, shared, |operator, cx| {
                operator.open(cx)?;
                cx.info.wiring.handover.as_ref().map_or(Ok(HandoverGate::Open), |handover| handover.open(cx))
            })?;
        }
        Ok(())
    }

    /// Gives `step` a handover message that a task of the same stage has sent.
    pub fn hand_over(
        &mut self,
        step: &str,
        key: &[u8],
        message: &[u8],
        shared: &mut TaskContext,
    ) -> Result<(), OperatorError> {
        let is_its = |node: &GraphNode| node.info.wiring.handover.as_ref().is_some_and(|own| own.step.as_str() == step);
        let Some(id) = self.nodes.iter().position(is_its) else { return Ok(()) };
        shared.begin_record();
        self.with(id, shared, |operator, cx| {
            cx.info.wiring.handover.as_ref().map_or(Ok(()), |handover| handover.receive(operator, key, message, cx))
        })
    }

    /// Whether state is still on its way through the repartition topic `id`.
    pub fn awaits_handover(&self, id: &Name) -> bool {
        let holding = self.nodes.iter().filter(|node| node.gate == HandoverGate::Holding);
        holding.filter_map(|node| node.info.wiring.handover.as_ref()).any(|handover| handover.topic == *id)
    }

    /// Takes one record through every step that it reaches.
    #[inline]
    pub fn push(&mut self, entry: NodeId, record: &Record<'_>, shared: &mut TaskContext) -> Result<(), OperatorError> {
        shared.begin_record();
        if let Some(failure) = shared.over_budget.take() {
            return self.with(entry, shared, |_, cx| cx.apply_policy(record, *failure));
        }
        deliver(&mut self.nodes[entry..], Port::default(), record, shared)
    }

    /// Tells the steps after `entry` that a row will not change again.
    pub fn retire(&mut self, entry: NodeId, row: &Record<'_>, shared: &mut TaskContext) -> Result<(), OperatorError> {
        shared.begin_record();
        self.with(entry, shared, |_, cx| cx.retire(row))
    }

    /// Applies the error policy to a record that could not even be made.
    pub fn reject(
        &mut self,
        entry: NodeId,
        record: &Record<'_>,
        error: &ValueError,
        shared: &mut TaskContext,
    ) -> Result<(), OperatorError> {
        self.with(entry, shared, |_, cx| cx.reject(record, error))
    }

    /// Carries watermarks from the entries to the ends, and returns whether all that was due is done.
    ///
    /// `entry_watermark` gives an entry's watermark, and the time that it would have without idleness. With `flush`, each
    /// node also emits what it holds, so that its records go before the watermark that follows them.
    pub fn advance(
        &mut self,
        entry_watermark: impl Fn(NodeId) -> (Watermark, Millis),
        flush: bool,
        shared: &mut TaskContext,
    ) -> Result<bool, OperatorError> {
        let mut all_done = true;
        shared.can_replay_record = false;
        for id in 0..self.nodes.len() {
            let held_before = self.nodes[id].info.wiring.feeders.iter().map(|feeder| self.nodes[*feeder].held).min();
            let (held_before, mut held) = (held_before.unwrap_or(OrderKey::LAST), None);
            self.nodes[id].info.held_before = held_before;

            // During a handover the node's state is incomplete, so its watermark must not move: no window may close
            // yet.
            if self.nodes[id].gate == HandoverGate::Holding {
                all_done &= self.advance_handover(id, shared)?;
            }
            let is_holding = self.nodes[id].gate == HandoverGate::Holding;

            // The input watermark is the lowest of the feeders'. They come earlier, so this pass has already updated
            // them.
            let feeders = self.nodes[id].info.wiring.feeders.iter().map(|feeder| &self.nodes[*feeder]);
            let (watermark, without_idleness) = feeders
                .map(|feeder| (feeder.output_watermark, feeder.info.watermark_without_idleness))
                .reduce(|one, other| (one.0.merge(other.0), one.1.min(other.1)))
                .unwrap_or_else(|| entry_watermark(id));
            let mut watermark = if is_holding { Watermark::START } else { watermark.limited() };
            self.nodes[id].info.watermark_without_idleness = without_idleness;
            if let Some(side) = self.nodes[id].info.wiring.side {
                self.nodes[id].info.side_watermark =
                    if is_holding { Watermark::START } else { self.nodes[side].output_watermark };
            }
            if let Some(following) = &mut shared.following {
                watermark = following.limit(&mut self.nodes[id].info, watermark);
            }
            self.nodes[id].info.watermark.follow(watermark);

            // Let the operator catch up, and work out its output watermark.
            self.nodes[id].output_watermark = self.with(id, shared, |operator, cx| {
                if flush {
                    cx.shared.begin_record();
                    operator.flush(cx)?;
                }
                let advance = operator.advance(cx)?;
                all_done &= advance.done;
                if let Some(following) = &mut cx.shared.following {
                    following.note_advance(cx.info, advance.done, &cx.shared.reorders);
                }
                held = operator
                    .held()
                    .filter(|_| !cx.keeps_events_past_switch())
                    .or((!advance.done).then_some(OrderKey::first_at(advance.output_watermark)));
                // Idleness is only passed on once all due work is done. It then names the earliest result still to
                // come, so that downstream watermarks stop there.
                if !(watermark.idle && advance.done) {
                    return Ok(Watermark::new(advance.output_watermark, false));
                }
                let pending = operator.earliest_result(cx)?.map_or(watermark.pending, |own| own.min(watermark.pending));
                Ok::<_, OperatorError>(Watermark { time: advance.output_watermark, idle: true, pending })
            })?;
            let held = if is_holding { Some(OrderKey::FIRST) } else { held };
            self.nodes[id].held = held.map_or(held_before, |own| own.min(held_before));
        }
        if flush {
            shared.held_bytes = 0;
        }
        Ok(all_done)
    }

    /// Returns false if the slice's quota ran out.
    #[cold]
    fn advance_handover(&mut self, id: NodeId, shared: &mut TaskContext) -> Result<bool, OperatorError> {
        let (gate, done) = self.with(id, shared, |operator, cx| match &cx.info.wiring.handover {
            Some(handover) => handover.advance(operator, cx),
            None => Ok((HandoverGate::Open, true)),
        })?;
        self.nodes[id].gate = gate;
        Ok(done)
    }

    pub fn save(&mut self, shared: &mut TaskContext) -> Result<(), OperatorError> {
        shared.queued_bytes = 0;
        (0..self.nodes.len()).try_for_each(|id| self.with(id, shared, |operator, cx| operator.save(cx)))
    }

    /// See [`Operator::open_work`].
    pub fn open_work(
        &mut self,
        id: NodeId,
        shared: &mut TaskContext,
    ) -> Result<Option<(Millis, Option<Millis>)>, OperatorError> {
        self.with(id, shared, |operator, cx| operator.open_work(cx))
    }

    /// The lowest order key that is still on its way to the node `id`, if any record is.
    pub fn held(&self, id: NodeId) -> Option<OrderKey> {
        self.nodes.get(id).map(|node| node.held).filter(|held| *held != OrderKey::LAST)
    }

    /// For prefetching: the state in which records that enter at `id` will look their key up, and the key's prefix
    /// there.
    pub fn keyed_state(&self, mut id: NodeId) -> Option<(usize, &[u8])> {
        loop {
            let GraphNode { operator, info, .. } = self.nodes.get(id)?;
            match operator.key_use() {
                KeyUse::Keeps => id = info.wiring.targets.first()?.0,
                KeyUse::Finds(prefix) => return Some((info.wiring.state?, prefix)),
                KeyUse::Other => return None,
            }
        }
    }

    /// A task that has discarded its epoch has no operators until it rewinds.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn flush_at(&self) -> Option<Millis> {
        self.nodes.iter().filter_map(|node| node.operator.flush_at()).min()
    }

    pub fn watermark(&self, id: NodeId) -> Watermark {
        self.nodes.get(id).map_or(Watermark::START, |node| node.info.watermark)
    }

    /// The entry that holds back the watermark of `id`, unless all are idle.
    pub fn slowest_entry(&self, mut id: NodeId) -> Option<NodeId> {
        loop {
            let feeders = &self.nodes.get(id)?.info.wiring.feeders;
            if feeders.is_empty() {
                return Some(id);
            }
            let holders =
                feeders.iter().filter_map(|feeder| Some((self.nodes[*feeder].output_watermark.holds_to()?, *feeder)));
            id = holders.min_by_key(|(time, _)| *time)?.1;
        }
    }

    /// Calls `action` with the operator at `id` and a context for it.
    pub(super) fn with<T>(
        &mut self,
        id: NodeId,
        shared: &mut TaskContext,
        action: impl FnOnce(&mut dyn Operator, &mut OperatorContext<'_>) -> T,
    ) -> T {
        let (node, downstream) = self.nodes[id..].split_first_mut().expect("node ids come from the same plan");
        action(node.operator.as_mut(), &mut OperatorContext { info: &node.info, downstream, shared })
    }
}

/// Pushes a record into the first of `nodes`. If the record is bad, the error policy is applied at that node. Unless
/// the policy stops the task, the record still goes down the other branches.
#[inline]
pub(super) fn deliver(
    nodes: &mut [GraphNode],
    port: Port,
    record: &Record<'_>,
    shared: &mut TaskContext,
) -> Result<(), OperatorError> {
    let (node, downstream) = nodes.split_first_mut().expect("node ids come from the same plan");
    let mut cx = OperatorContext { info: &node.info, downstream, shared };
    let pushed = if node.gate != HandoverGate::Open
        && let Some(handover) = &node.info.wiring.handover
    {
        handover.push(node.operator.as_mut(), port, record, &mut cx)
    } else {
        node.operator.push(port, record, &mut cx)
    };
    match pushed {
        Err(OperatorError::Record(error)) => cx.reject(record, &error),
        outcome => outcome,
    }
}

impl OperatorContext<'_> {
    /// Calls [`Operator::retire`] on every branch.
    pub fn retire(&mut self, row: &Record<'_>) -> Result<(), OperatorError> {
        for &(target, port) in &self.info.wiring.targets {
            let nodes = &mut self.downstream[target - self.info.id - 1..];
            let (node, downstream) = nodes.split_first_mut().expect("node ids come from the same plan");
            let mut cx = OperatorContext { info: &node.info, downstream, shared: self.shared };
            match node.operator.retire(port, row, &mut cx) {
                Err(OperatorError::Record(error)) => cx.reject(row, &error)?,
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Whether any later step keeps state from this one's rows.
    pub fn has_consumers(&self) -> bool {
        !self.info.wiring.consumers.is_empty()
    }
}
