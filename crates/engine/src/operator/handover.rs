//! Moves a step's state to the keys that its records now have, once, after an upgrade.
//!
//! Earlier releases kept the fields of an object in a key in the order in which they came. The sorted key can belong to
//! another task, so the tasks of the stage exchange state through the repartition topic that they read:
//!
//! 1. Each task sends itself a barrier. Records with old keys that come before the barrier still go to the old state.
//! 2. The task removes the state of each old key, and sends that state to the task that owns the new key. Then it tells
//!    every task that it has finished.
//! 3. The task merges the state that it receives into its own. Until all tasks have finished, it holds its watermark
//!    back, and stores the records whose state may still be on its way.
//!
//! All of this is committed with the task's epochs, so a handover survives a crash at any point.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::repartition::PackedRecord;
use super::scan::{SCAN_KEYS, rest_from};
use super::stored::{PostcardValue, StoredBytes};
use super::table::unwrapped_key;
use super::{FieldOrder, Operator, OperatorContext, OperatorError, Policy, Port, Record, repartition};
use crate::record::{Body, Value, ValueError, binary, excerpt};
use crate::state::{State, StateError};
use anabranch_types::batch::HeadersBuf;
use anabranch_types::{Name, OrderKey};

/// The whole key of the [`HandoverStatus`], and the tag of the other keys.
const HANDOVER: u8 = 250;
/// The prefix for a record that waits until the handover ends. A sequence number follows.
const HELD: [u8; 2] = [HANDOVER, 0];
/// The prefix for an old key whose state has moved. The old key follows, and the value is the new key.
const MOVED: [u8; 2] = [HANDOVER, 1];

/// A step whose state can move to other keys.
pub trait MovableState {
    /// The first and the last tag of the stored keys that belong to record keys.
    fn tags(&self) -> [u8; 2];

    /// Whether `port` takes the rows of an earlier step, which moves those itself.
    fn follows_rows(&self, _port: Port) -> bool {
        false
    }

    /// The record key that `stored` belongs to.
    fn key_of(&mut self, stored: &[u8], _state: &mut State) -> Result<Vec<u8>, OperatorError> {
        Ok(stored[1..].to_vec())
    }

    /// Removes what is stored under `stored`, and returns it in parts that each fit into a record.
    fn extract(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<Vec<Vec<u8>>, OperatorError>;

    /// Merges one part from [`Self::extract`] into the state of `key`.
    fn merge_part(&mut self, key: &[u8], part: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError>;
}

/// How a step's keys have changed since the release that stored them.
#[derive(Clone, Debug)]
pub enum KeyChange {
    /// The fields of objects are now in this order.
    Ordered(FieldOrder),
    /// The keys of a Debezium table have lost Kafka Connect's wrapping.
    Unwrapped,
}

impl KeyChange {
    fn new_key(&self, old: &[u8]) -> Option<Vec<u8>> {
        match self {
            Self::Ordered(order) => order.rewrite(old),
            Self::Unwrapped => unwrapped_key(old),
        }
    }

    fn may_have_moved(&self, key: &[u8]) -> bool {
        matches!((self, key), (Self::Unwrapped, _) | (_, [b'{' | b'[', ..]))
    }
}

/// The plan of one step's handover.
#[derive(Clone, Debug)]
pub struct Handover {
    pub step: Name,
    pub key_change: KeyChange,
    /// The repartition topic that partitions the step's records.
    pub topic: Name,
    /// That topic's index in the outbox.
    pub output: usize,
}

/// Whether a step's records and watermark must go through its [`Handover`].
#[derive(Clone, Copy, Default, PartialEq)]
pub enum HandoverGate {
    /// Records go straight to the step.
    #[default]
    Open,
    /// The handover is under way.
    Holding,
    /// Some state has moved away, and a record with its old key must follow it.
    Forwarding,
}

/// How far one task has come in the handover. It is kept in the step's state.
#[derive(Clone, Default, Serialize, Deserialize)]
struct HandoverStatus {
    phase: HandoverPhase,
    /// The tasks that have sent all that they had.
    finished: BTreeSet<u32>,
    /// The sequence numbers of the first record that waits, and of the next to be stored.
    held: (u64, u64),
    has_moved: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
enum HandoverPhase {
    #[default]
    NotStarted,
    AwaitingBarrier,
    BarrierReceived,
    /// Records from before the barrier may still be in a reorder queue, with order keys up to this one.
    Draining(OrderKey),
    /// The stored keys from this one on have yet to be sent.
    Sending(Vec<u8>),
    /// The task waits for the others to finish, and then processes the records that it has held.
    Receiving,
    Done,
}

impl PostcardValue for HandoverStatus {}

/// What the tasks send each other. Variants are encoded by position, so their order must not change.
#[derive(Serialize, Deserialize)]
enum HandoverMessage {
    Barrier,
    Part(Vec<u8>),
    Record(Vec<u8>),
    /// The sender has sent all its state. A task that began with no state takes no part in the handover, so it only
    /// says this when `wants_answer` asks it to.
    Finished {
        task: u32,
        wants_answer: bool,
    },
}

/// A record that is stored until the handover ends, or forwarded to its new task.
#[derive(Serialize, Deserialize)]
struct CarriedRecord<'a> {
    port: u8,
    key: &'a [u8],
    headers: Vec<(&'a [u8], Option<&'a [u8]>)>,
    order: OrderKey,
    packed: PackedRecord<'a>,
}

fn pack(port: Port, key: &[u8], record: &Record<'_>, cx: &OperatorContext<'_>) -> Result<Vec<u8>, OperatorError> {
    let (mut value, headers, order) = (Vec::new(), record.headers.iter().collect(), cx.order_of(record));
    Ok(encode(&CarriedRecord { port: port.0, key, headers, order, packed: PackedRecord::of(record, &mut value)? }))
}

/// Gives a record from [`pack`] to `take`, and applies the error policy if it fails.
fn unpack(
    bytes: &[u8],
    cx: &mut OperatorContext<'_>,
    take: impl FnOnce(Port, &Record<'_>, &mut OperatorContext<'_>) -> Result<(), OperatorError>,
) -> Result<(), OperatorError> {
    let CarriedRecord { port, key, headers, order, packed } = postcard::from_bytes(bytes).map_err(|_| damaged(cx))?;
    let mut buffer = HeadersBuf::default();
    headers.into_iter().for_each(|(name, value)| buffer.push(name, value));
    let taken =
        packed.unpack((Some(key), buffer.as_wire()), Some(&order), |record| match take(Port(port), record, cx) {
            Err(OperatorError::Record(error)) => cx.reject(record, &error),
            outcome => outcome,
        });
    taken.map_err(|_| damaged(cx))?
}

impl HandoverStatus {
    fn load(state: &mut State) -> Result<Self, StateError> {
        let slot = state.find(&[HANDOVER], Self::decode)?;
        Ok(state.get(slot).cloned().unwrap_or_default())
    }

    fn save(self, state: &mut State) -> Result<(), StateError> {
        state.find(&[HANDOVER], Self::decode).map(|slot| state.put(slot, self))
    }

    fn gate(&self) -> HandoverGate {
        match self.phase {
            HandoverPhase::Done if self.has_moved => HandoverGate::Forwarding,
            HandoverPhase::Done => HandoverGate::Open,
            _ => HandoverGate::Holding,
        }
    }
}

impl Handover {
    pub fn open(&self, cx: &mut OperatorContext<'_>) -> Result<HandoverGate, OperatorError> {
        let status = HandoverStatus::load(cx.state_mut())?;
        if status.phase != HandoverPhase::NotStarted || !cx.shared.is_new {
            return Ok(status.gate());
        }
        // A new task has no old keys to move.
        HandoverStatus { phase: HandoverPhase::Done, ..status }.save(cx.state_mut())?;
        Ok(HandoverGate::Open)
    }

    /// Takes a record for `step`, whose gate is not open.
    #[cold]
    pub fn push(
        &self,
        step: &mut dyn Operator,
        port: Port,
        record: &Record<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let Some(key) = record.key.filter(|key| self.key_change.may_have_moved(key)) else {
            return step.push(port, record, cx);
        };
        if step.movable().is_some_and(|step| step.follows_rows(port)) {
            // Changes to rows are not held, so that a moved row is in place before the records that look it up. The
            // delete of a row that is only moving is dropped.
            if self.key_change.new_key(key).is_none() {
                return step.push(port, record, cx);
            }
            if cx.shared.is_moving_out && record.value.is_null() {
                return Ok(());
            }
        }
        let mut status = HandoverStatus::load(cx.state_mut())?;
        match status.phase {
            HandoverPhase::Done => self.push_or_forward(step, port, record, cx),
            HandoverPhase::NotStarted
            | HandoverPhase::AwaitingBarrier
            | HandoverPhase::BarrierReceived
            | HandoverPhase::Draining(_)
                if self.key_change.new_key(key).is_some() =>
            {
                step.push(port, record, cx)
            }
            _ => {
                // The state for this record may be on its way, so the record waits.
                let (held, state) = (StoredBytes(pack(port, key, record, cx)?), cx.state_mut());
                state.find(&held_key(status.held.1), StoredBytes::decode).map(|slot| state.put(slot, held))?;
                status.held.1 += 1;
                Ok(status.save(state)?)
            }
        }
    }

    /// Gives a record to the step, or forwards it if the state of its key has moved. An old key can come even after the
    /// handover: it may retract what a row once contributed, or be text that only looks like an object.
    fn push_or_forward(
        &self,
        step: &mut dyn Operator,
        port: Port,
        record: &Record<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let (old, state) = (record.key.unwrap_or_default(), cx.state_mut());
        let slot = state.find(&[&MOVED, old].concat(), StoredBytes::decode)?;
        match state.get::<StoredBytes>(slot).map(|new| new.0.clone()) {
            Some(new) => self.send_to_owner(&new, &HandoverMessage::Record(pack(port, &new, record, cx)?), cx),
            None => step.push(port, record, cx),
        }
    }

    /// Takes what another task, or this one, has sent.
    pub fn receive(
        &self,
        step: &mut dyn Operator,
        key: &[u8],
        message: &[u8],
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let mut status = HandoverStatus::load(cx.state_mut())?;
        match postcard::from_bytes(message).map_err(|_| damaged(cx))? {
            HandoverMessage::Barrier if status.phase == HandoverPhase::AwaitingBarrier => {
                status.phase = HandoverPhase::BarrierReceived
            }
            HandoverMessage::Barrier => return Ok(()),
            HandoverMessage::Part(part) => {
                return match movable(step, cx)?.merge_part(key, &part, cx) {
                    Err(OperatorError::Record(error)) => {
                        cx.reject_result(&Record { key: Some(key), ..Record::default() }, &error)
                    }
                    outcome => outcome,
                };
            }
            HandoverMessage::Record(record) => {
                return unpack(&record, cx, |port, record, cx| self.push(step, port, record, cx));
            }
            HandoverMessage::Finished { task, wants_answer } if status.phase == HandoverPhase::Done => {
                let answer = HandoverMessage::Finished { task: cx.shared.task.partition, wants_answer: false };
                return if wants_answer { self.send(task, None, &answer, cx) } else { Ok(()) };
            }
            HandoverMessage::Finished { task, .. } => drop(status.finished.insert(task)),
        }
        Ok(status.save(cx.state_mut())?)
    }

    /// Takes the handover as far as it can go now. Returns the new gate, and false if the slice's quota ran out.
    #[cold]
    pub fn advance(
        &self,
        step: &mut dyn Operator,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(HandoverGate, bool), OperatorError> {
        let (own, tasks) = (cx.shared.task.partition, cx.shared.outbox.partitions(self.output));
        loop {
            let mut status = HandoverStatus::load(cx.state_mut())?;
            let is_complete = (0..tasks).all(|task| status.finished.contains(&task));
            match &status.phase {
                HandoverPhase::Done | HandoverPhase::AwaitingBarrier => return Ok((status.gate(), true)),
                HandoverPhase::Receiving if !is_complete => return Ok((HandoverGate::Holding, true)),
                HandoverPhase::Draining(last) if cx.held_before() <= *last => return Ok((HandoverGate::Holding, true)),
                _ if cx.quota_left() == 0 => return Ok((HandoverGate::Holding, false)),
                HandoverPhase::NotStarted => {
                    self.send(own, None, &HandoverMessage::Barrier, cx)?;
                    status.phase = HandoverPhase::AwaitingBarrier;
                }
                HandoverPhase::BarrierReceived => {
                    let waiting = cx.shared.reorders.iter().filter_map(|queue| Some(queue.range?.1)).max();
                    status.phase = waiting.map_or(HandoverPhase::Sending(Vec::new()), HandoverPhase::Draining);
                }
                HandoverPhase::Draining(_) => status.phase = HandoverPhase::Sending(Vec::new()),
                HandoverPhase::Sending(from) => {
                    let rest = self.send_some(movable(step, cx)?, from, &mut status.has_moved, cx)?;
                    if rest.is_none() {
                        let finished = HandoverMessage::Finished { task: own, wants_answer: true };
                        (0..tasks).try_for_each(|task| self.send(task, None, &finished, cx))?;
                    }
                    status.phase = rest.map_or(HandoverPhase::Receiving, HandoverPhase::Sending);
                }
                HandoverPhase::Receiving if status.held.0 < status.held.1 => {
                    cx.spend_quota();
                    let slot = cx.state_mut().find(&held_key(status.held.0), StoredBytes::decode)?;
                    let record = cx.state_mut().take::<StoredBytes>(slot).ok_or_else(|| damaged(cx))?;
                    unpack(&record.0, cx, |port, record, cx| self.push_or_forward(step, port, record, cx))?;
                    status.held.0 += 1;
                }
                HandoverPhase::Receiving => {
                    status = HandoverStatus {
                        phase: HandoverPhase::Done,
                        has_moved: status.has_moved,
                        ..HandoverStatus::default()
                    };
                }
            }
            status.save(cx.state_mut())?;
        }
    }

    /// Scans some stored keys, and sends the state of those that must move. Returns the key to go on from, if any.
    fn send_some(
        &self,
        step: &mut dyn MovableState,
        from: &[u8],
        has_moved: &mut bool,
        cx: &mut OperatorContext<'_>,
    ) -> Result<Option<Vec<u8>>, OperatorError> {
        let ([first, last], limit) = (step.tags(), cx.quota_left().min(SCAN_KEYS));
        let keys = cx.state_mut().keys(from.max(&[first]), &[last + 1], limit)?;
        for stored in &keys {
            cx.spend_quota();
            let old = step.key_of(stored, cx.state_mut())?;
            let Some(new) = self.key_change.new_key(&old) else { continue };
            cx.shared.is_moving_out = true;
            let parts = step.extract(stored, cx);
            cx.shared.is_moving_out = false;
            for part in parts? {
                self.send_part(&new, part, cx)?;
            }
            let slot = cx.state_mut().find(&[&MOVED, &old[..]].concat(), StoredBytes::decode)?;
            cx.state_mut().put(slot, StoredBytes(new));
            *has_moved = true;
        }
        Ok(rest_from(&keys, limit))
    }

    /// Sends `part` to the task that owns `key`, which [merges](MovableState::merge_part) it.
    pub fn send_part(&self, key: &[u8], part: Vec<u8>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.send_to_owner(key, &HandoverMessage::Part(part), cx)
    }

    fn send_to_owner(
        &self,
        key: &[u8],
        message: &HandoverMessage,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        self.send(cx.shared.outbox.choose_partition(self.output, Some(key), 0), Some(key), message, cx)
    }

    fn send(
        &self,
        task: u32,
        key: Option<&[u8]>,
        message: &HandoverMessage,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let sent = repartition::hand_over((self.output, task), &self.step, key, &encode(message), cx.shared);
        sent.map_err(|error| cx.stop(format_args!("cannot move the state of a key to its new task: {error}")))
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    binary::put(value, &mut bytes);
    bytes
}

pub fn damaged(cx: &OperatorContext<'_>) -> OperatorError {
    cx.stop("the state that another task has sent is damaged")
}

/// Reports that two states now have the same key and cannot be merged, so that the value `dropped` was given up.
pub fn report_dropped(key: &[u8], dropped: &Value, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
    let shown = excerpt(&dropped.to_string());
    let cause = format!(
        "two states now have the key {}, since the order of an object's fields no longer counts; one was kept, and \
         this one dropped: {shown}",
        String::from_utf8_lossy(key),
    );
    tracing::warn!(target: "anabranch::operator::handover", "{}: step {}: {}", cx.shared.task, cx.info.wiring.step, cx.shared.secrets.hide(cause.clone()));
    if matches!(cx.shared.policy, Policy::DeadLetter { .. }) {
        let record = Record { key: Some(key), value: Body::Owned(dropped), time: cx.shared.now, ..Record::default() };
        cx.reject_result(&record, &ValueError::new(cause))?;
    }
    Ok(())
}

fn movable<'a>(
    step: &'a mut dyn Operator,
    cx: &OperatorContext<'_>,
) -> Result<&'a mut dyn MovableState, OperatorError> {
    step.movable().ok_or_else(|| damaged(cx))
}

fn held_key(number: u64) -> Vec<u8> {
    [&HELD[..], &number.to_be_bytes()].concat()
}
