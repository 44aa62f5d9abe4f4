//! One task's operators, in an order in which records only move forward.

use std::sync::Arc;

use super::handover::{Gate, Handover};
use super::{Context, Fault, KeyUse, Operator, Port, Record, Workspace};
use crate::record::ValueError;
use anabranch_types::{Millis, Name, OrderKey, Watermark};

/// A node's position in its stage.
pub type NodeId = usize;

/// A node's place in its stage, shared by all the stage's tasks.
#[derive(Debug, Default)]
pub struct Wiring {
    /// None for a source.
    pub flow: Option<Name>,
    /// What messages call it: its id, or its kind and position.
    pub step: String,
    /// The source, step and flows whose records are those that it emits, for taps and counts.
    pub points: Vec<String>,
    /// Later nodes.
    pub targets: Vec<(NodeId, Port)>,
    /// Earlier nodes. With none, the task feeds it records and sets its watermark.
    pub feeders: Vec<NodeId>,
    /// An earlier node whose rows it looks up, and whose watermark does not hold it back.
    pub side: Option<NodeId>,
    /// If the step holds rows: the later steps that keep state from them.
    pub consumers: Vec<Consumer>,
    /// An index into the workspace's states.
    pub state: Option<usize>,
    /// An index into the outbox.
    pub output: Option<usize>,
    /// If an earlier release may have kept the step's state under other keys.
    pub handover: Option<Handover>,
    pub order_use: OrderUse,
}

/// What the steps after a node need, in order to take its records in event-time order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum OrderUse {
    /// None of them depends on order.
    #[default]
    None,
    /// The order key of each record.
    Keys,
    /// Beside that, a step on the way gives results by its watermark.
    KeysAndWatermarks,
}

/// A step that keeps state from another's rows.
#[derive(Debug)]
pub struct Consumer {
    /// Of its id and signature.
    pub digest: u64,
    /// The links from those rows to it.
    pub path: Vec<(NodeId, NodeId)>,
    /// Every link that leaves a node on that path.
    pub forks: Vec<(NodeId, NodeId)>,
}

pub(super) struct Node {
    pub operator: Box<dyn Operator>,
    pub place: Place,
    /// The watermark that it has passed on.
    passed: Watermark,
    /// The lowest order key that it, or a node before it, still holds back.
    held: OrderKey,
    gate: Gate,
}

/// What a [`Context`] knows of its own node.
pub(super) struct Place {
    pub id: NodeId,
    pub wiring: Arc<Wiring>,
    pub watermark: Watermark,
    pub side_watermark: Watermark,
    /// The lowest order key that the nodes before it still hold back.
    pub held_before: OrderKey,
    /// All its records come from one source partition, or are merged as if they did.
    pub has_one_origin: bool,
}

#[derive(Default)]
pub struct Graph {
    nodes: Vec<Node>,
}

impl Graph {
    /// Appends a node, whose watermark starts at `time`.
    pub fn add(&mut self, operator: Box<dyn Operator>, wiring: Arc<Wiring>, time: Millis, has_one_origin: bool) {
        let (watermark, side_watermark) = (Watermark::new(time, false), Watermark::START);
        let held = OrderKey::LAST;
        let place =
            Place { id: self.nodes.len(), wiring, watermark, side_watermark, held_before: held, has_one_origin };
        self.nodes.push(Node { operator, place, passed: Watermark::START, held, gate: Gate::Open });
    }

    pub fn open(&mut self, work: &mut Workspace) -> Result<(), Fault> {
        for id in 0..self.nodes.len() {
            self.nodes[id].gate = self.with(id, work, |operator, cx| {
                operator.open(cx)?;
                cx.place.wiring.handover.as_ref().map_or(Ok(Gate::Open), |handover| handover.open(cx))
            })?;
        }
        Ok(())
    }

    /// Gives `step` what one of its stage's tasks has sent it.
    pub fn hand_over(&mut self, step: &str, key: &[u8], message: &[u8], work: &mut Workspace) -> Result<(), Fault> {
        let is_its = |node: &Node| node.place.wiring.handover.as_ref().is_some_and(|own| own.step.as_str() == step);
        let Some(id) = self.nodes.iter().position(is_its) else { return Ok(()) };
        work.begin_record();
        self.with(id, work, |operator, cx| {
            cx.place.wiring.handover.as_ref().map_or(Ok(()), |handover| handover.receive(operator, key, message, cx))
        })
    }

    /// Whether state is still on its way through the repartition topic `id`.
    pub fn awaits_handover(&self, id: &Name) -> bool {
        let holding = self.nodes.iter().filter(|node| node.gate == Gate::Holding);
        holding.filter_map(|node| node.place.wiring.handover.as_ref()).any(|handover| handover.topic == *id)
    }

    /// Takes one record through every step that it reaches.
    #[inline]
    pub fn push(&mut self, entry: NodeId, record: &Record<'_>, work: &mut Workspace) -> Result<(), Fault> {
        work.begin_record();
        if let Some(failure) = work.over_budget.take() {
            return self.with(entry, work, |_, cx| cx.apply_policy(record, *failure));
        }
        deliver(&mut self.nodes[entry..], Port::default(), record, work)
    }

    /// Tells the steps after `entry` that a row will not change again.
    pub fn retire(&mut self, entry: NodeId, row: &Record<'_>, work: &mut Workspace) -> Result<(), Fault> {
        work.begin_record();
        self.with(entry, work, |_, cx| cx.retire(row))
    }

    /// Applies the error policy to a record that could not even be made.
    pub fn reject(
        &mut self,
        entry: NodeId,
        record: &Record<'_>,
        error: &ValueError,
        work: &mut Workspace,
    ) -> Result<(), Fault> {
        self.with(entry, work, |_, cx| cx.reject(record, error))
    }

    /// Carries watermarks from the entries to the ends, and returns whether all that was due is done.
    ///
    /// With `flush`, each node also emits what it holds, so that its records go before the watermark that follows them.
    pub fn advance(
        &mut self,
        entry_watermark: impl Fn(NodeId) -> Watermark,
        flush: bool,
        work: &mut Workspace,
    ) -> Result<bool, Fault> {
        let mut all_done = true;
        work.can_take_back = false;
        for id in 0..self.nodes.len() {
            let held_before = self.nodes[id].place.wiring.feeders.iter().map(|feeder| self.nodes[*feeder].held).min();
            let (held_before, mut held) = (held_before.unwrap_or(OrderKey::LAST), None);
            self.nodes[id].place.held_before = held_before;
            if self.nodes[id].gate == Gate::Holding {
                all_done &= self.advance_handover(id, work)?;
            }
            let is_holding = self.nodes[id].gate == Gate::Holding;
            let feeders = self.nodes[id].place.wiring.feeders.iter().map(|feeder| self.nodes[*feeder].passed);
            let watermark = feeders.reduce(Watermark::merge).unwrap_or_else(|| entry_watermark(id)).limited();
            let watermark = if is_holding { Watermark::START } else { watermark };
            self.nodes[id].place.watermark.follow(watermark);
            if let Some(side) = self.nodes[id].place.wiring.side {
                self.nodes[id].place.side_watermark =
                    if is_holding { Watermark::START } else { self.nodes[side].passed };
            }
            self.nodes[id].passed = self.with(id, work, |operator, cx| {
                if flush {
                    cx.work.begin_record();
                    operator.flush(cx)?;
                }
                let advance = operator.advance(cx)?;
                all_done &= advance.done;
                held = operator.held().or((!advance.done).then_some(OrderKey::first_at(advance.passed)));
                if !(watermark.idle && advance.done) {
                    return Ok(Watermark::new(advance.passed, false));
                }
                let pending = operator.earliest_result(cx)?.map_or(watermark.pending, |own| own.min(watermark.pending));
                Ok::<_, Fault>(Watermark { time: advance.passed, idle: true, pending })
            })?;
            let held = if is_holding { Some(OrderKey::FIRST) } else { held };
            self.nodes[id].held = held.map_or(held_before, |own| own.min(held_before));
        }
        if flush {
            work.held_bytes = 0;
        }
        Ok(all_done)
    }

    /// Returns false if the turns ran out.
    #[cold]
    fn advance_handover(&mut self, id: NodeId, work: &mut Workspace) -> Result<bool, Fault> {
        let (gate, done) = self.with(id, work, |operator, cx| match &cx.place.wiring.handover {
            Some(handover) => handover.advance(operator, cx),
            None => Ok((Gate::Open, true)),
        })?;
        self.nodes[id].gate = gate;
        Ok(done)
    }

    pub fn save(&mut self, work: &mut Workspace) -> Result<(), Fault> {
        work.queued_bytes = 0;
        (0..self.nodes.len()).try_for_each(|id| self.with(id, work, |operator, cx| operator.save(cx)))
    }

    /// The lowest order key that is still on its way to the node `id`, if any record is.
    pub fn held(&self, id: NodeId) -> Option<OrderKey> {
        self.nodes.get(id).map(|node| node.held).filter(|held| *held != OrderKey::LAST)
    }

    /// The state in which the records that enter at `id` find their key, and the bytes before it there.
    pub fn keyed_state(&self, mut id: NodeId) -> Option<(usize, &[u8])> {
        loop {
            let Node { operator, place, .. } = self.nodes.get(id)?;
            match operator.key_use() {
                KeyUse::Keeps => id = place.wiring.targets.first()?.0,
                KeyUse::Finds(prefix) => return Some((place.wiring.state?, prefix)),
                KeyUse::Other => return None,
            }
        }
    }

    pub fn flush_at(&self) -> Option<Millis> {
        self.nodes.iter().filter_map(|node| node.operator.flush_at()).min()
    }

    pub fn watermark(&self, id: NodeId) -> Watermark {
        self.nodes.get(id).map_or(Watermark::START, |node| node.place.watermark)
    }

    /// The entry that holds back the watermark of `id`, unless all are idle.
    pub fn slowest_entry(&self, mut id: NodeId) -> Option<NodeId> {
        loop {
            let feeders = &self.nodes.get(id)?.place.wiring.feeders;
            if feeders.is_empty() {
                return Some(id);
            }
            let holders = feeders.iter().filter_map(|feeder| Some((self.nodes[*feeder].passed.holds_to()?, *feeder)));
            id = holders.min_by_key(|(time, _)| *time)?.1;
        }
    }

    fn with<T>(
        &mut self,
        id: NodeId,
        work: &mut Workspace,
        action: impl FnOnce(&mut dyn Operator, &mut Context<'_>) -> T,
    ) -> T {
        let (node, later) = self.nodes[id..].split_first_mut().expect("node ids come from the same plan");
        action(node.operator.as_mut(), &mut Context { place: &node.place, later, work })
    }
}

/// Pushes a record into the first of `nodes`. A fault of the record ends its way there, and other branches go on.
#[inline]
pub(super) fn deliver(nodes: &mut [Node], port: Port, record: &Record<'_>, work: &mut Workspace) -> Result<(), Fault> {
    let (node, later) = nodes.split_first_mut().expect("node ids come from the same plan");
    let mut cx = Context { place: &node.place, later, work };
    let pushed = if node.gate != Gate::Open
        && let Some(handover) = &node.place.wiring.handover
    {
        handover.push(node.operator.as_mut(), port, record, &mut cx)
    } else {
        node.operator.push(port, record, &mut cx)
    };
    match pushed {
        Err(Fault::Record(error)) => cx.reject(record, &error),
        outcome => outcome,
    }
}

impl Context<'_> {
    /// Calls [`Operator::retire`] on every branch.
    pub fn retire(&mut self, row: &Record<'_>) -> Result<(), Fault> {
        for &(target, port) in &self.place.wiring.targets {
            let nodes = &mut self.later[target - self.place.id - 1..];
            let (node, later) = nodes.split_first_mut().expect("node ids come from the same plan");
            let mut cx = Context { place: &node.place, later, work: self.work };
            match node.operator.retire(port, row, &mut cx) {
                Err(Fault::Record(error)) => cx.reject(row, &error)?,
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Whether any later step keeps state from this one's rows.
    pub fn has_consumers(&self) -> bool {
        !self.place.wiring.consumers.is_empty()
    }
}
