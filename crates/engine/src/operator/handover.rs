//! Moves a step's state to the keys that its records now have, once, after an upgrade.
//!
//! Earlier releases kept the fields of an object in a key in the order in which they came. The ordered key can belong to
//! another task, so the tasks of the stage exchange state through the repartition topic that they read:
//!
//! 1. A task sends itself a mark. Records with old keys that come before it still go to the old state.
//! 2. It takes the state of each old key out, sends it to the new key's task, and then tells every task that it has.
//! 3. It merges what it is sent into its own state. Until all tasks have finished it holds its watermark, and stores the
//!    records whose state may be on its way.
//!
//! All of this is committed with the task's epochs, so it survives a crash at any point.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::repartition::Packed;
use super::scan::{SCAN_KEYS, rest_from};
use super::stored::{Encoded, Plain};
use super::table::unwrapped_key;
use super::{Context, Fault, FieldOrder, Operator, Policy, Port, Record, repartition};
use crate::record::{Body, Value, ValueError, binary, excerpt};
use crate::state::{State, StateError};
use anabranch_types::batch::HeadersBuf;
use anabranch_types::{Name, OrderKey};

/// The whole key of the [`Status`], and the first byte of the others.
const HANDOVER: u8 = 250;
/// Then a number: a record that waits.
const HELD: [u8; 2] = [HANDOVER, 0];
/// Then an old key whose state has moved.
const MOVED: [u8; 2] = [HANDOVER, 1];

/// A step whose state can move to other keys.
pub trait Movable {
    /// The first bytes of the stored keys that belong to records' keys, from the first to the last.
    fn tags(&self) -> [u8; 2];

    /// Whether `port` takes the rows of an earlier step, which moves those itself.
    fn follows_rows(&self, _port: Port) -> bool {
        false
    }

    /// The record key that `stored` belongs to.
    fn key_of(&mut self, stored: &[u8], _state: &mut State) -> Result<Vec<u8>, Fault> {
        Ok(stored[1..].to_vec())
    }

    /// Removes what is under `stored`, and gives it in parts that each fit into a record.
    fn take_out(&mut self, stored: &[u8], cx: &mut Context<'_>) -> Result<Vec<Vec<u8>>, Fault>;

    /// Merges one such part into the state of `key`.
    fn take_in(&mut self, key: &[u8], part: &[u8], cx: &mut Context<'_>) -> Result<(), Fault>;
}

/// How a step's keys have changed.
#[derive(Clone, Debug)]
pub enum Respelling {
    Ordered(FieldOrder),
    /// Those of a Debezium table have lost Kafka Connect's wrapping.
    Unwrapped,
}

impl Respelling {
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
    pub respelling: Respelling,
    /// The repartition topic that places the step's records.
    pub topic: Name,
    /// That topic's index in the outbox.
    pub output: usize,
}

/// What a step's records and watermark must go through.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Gate {
    #[default]
    Open,
    /// The handover is under way.
    Holding,
    /// Some state has moved away, and a record with its old key must follow it.
    Forwarding,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Status {
    phase: Phase,
    /// The tasks that have sent all that they had.
    finished: BTreeSet<u32>,
    /// The numbers of the first record that waits, and of the next.
    held: (u64, u64),
    has_moved: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
enum Phase {
    #[default]
    Unmarked,
    AwaitingMark,
    Marked,
    /// Records from before the mark may still wait for event-time order, up to this key.
    Draining(OrderKey),
    /// From this stored key on.
    Sending(Vec<u8>),
    Receiving,
    Done,
}

impl Plain for Status {}

/// The order of the variants is stored.
#[derive(Serialize, Deserialize)]
enum Message {
    Mark,
    Part(Vec<u8>),
    Record(Vec<u8>),
    /// A task that began with no state takes no part, and so must be asked.
    Finished {
        task: u32,
        wants_answer: bool,
    },
}

/// A record that is stored or sent on.
#[derive(Serialize, Deserialize)]
struct Carried<'a> {
    port: u8,
    key: &'a [u8],
    headers: Vec<(&'a [u8], Option<&'a [u8]>)>,
    order: OrderKey,
    packed: Packed<'a>,
}

fn pack(port: Port, key: &[u8], record: &Record<'_>, cx: &Context<'_>) -> Result<Vec<u8>, Fault> {
    let (mut value, headers, order) = (Vec::new(), record.headers.iter().collect(), cx.order_of(record));
    Ok(encode(&Carried { port: port.0, key, headers, order, packed: Packed::of(record, &mut value)? }))
}

/// Gives a record from [`pack`] to `take`, and applies the error policy if it fails.
fn unpack(
    bytes: &[u8],
    cx: &mut Context<'_>,
    take: impl FnOnce(Port, &Record<'_>, &mut Context<'_>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let Carried { port, key, headers, order, packed } = postcard::from_bytes(bytes).map_err(|_| damaged(cx))?;
    let mut buffer = HeadersBuf::default();
    headers.into_iter().for_each(|(name, value)| buffer.push(name, value));
    let taken =
        packed.unpack((Some(key), buffer.as_wire()), Some(&order), |record| match take(Port(port), record, cx) {
            Err(Fault::Record(error)) => cx.reject(record, &error),
            outcome => outcome,
        });
    taken.map_err(|_| damaged(cx))?
}

impl Status {
    fn load(state: &mut State) -> Result<Self, StateError> {
        let slot = state.find(&[HANDOVER], Self::decode)?;
        Ok(state.get(slot).cloned().unwrap_or_default())
    }

    fn save(self, state: &mut State) -> Result<(), StateError> {
        state.find(&[HANDOVER], Self::decode).map(|slot| state.put(slot, self))
    }

    fn gate(&self) -> Gate {
        match self.phase {
            Phase::Done if self.has_moved => Gate::Forwarding,
            Phase::Done => Gate::Open,
            _ => Gate::Holding,
        }
    }
}

impl Handover {
    pub fn open(&self, cx: &mut Context<'_>) -> Result<Gate, Fault> {
        let status = Status::load(cx.state_mut())?;
        if status.phase != Phase::Unmarked || !cx.work.is_new {
            return Ok(status.gate());
        }
        Status { phase: Phase::Done, ..status }.save(cx.state_mut())?;
        Ok(Gate::Open)
    }

    /// Takes a record for `step`, whose gate is not open.
    #[cold]
    pub fn push(
        &self,
        step: &mut dyn Operator,
        port: Port,
        record: &Record<'_>,
        cx: &mut Context<'_>,
    ) -> Result<(), Fault> {
        let Some(key) = record.key.filter(|key| self.respelling.may_have_moved(key)) else {
            return step.push(port, record, cx);
        };
        if step.movable().is_some_and(|step| step.follows_rows(port)) {
            // So a moved row is in place before what looks it up arrives, and is never seen to be deleted.
            if self.respelling.new_key(key).is_none() {
                return step.push(port, record, cx);
            }
            if cx.work.is_moving_out && record.value.is_null() {
                return Ok(());
            }
        }
        let mut status = Status::load(cx.state_mut())?;
        match status.phase {
            Phase::Done => self.pass(step, port, record, cx),
            Phase::Unmarked | Phase::AwaitingMark | Phase::Marked | Phase::Draining(_)
                if self.respelling.new_key(key).is_some() =>
            {
                step.push(port, record, cx)
            }
            _ => {
                let (held, state) = (Encoded(pack(port, key, record, cx)?), cx.state_mut());
                state.find(&held_key(status.held.1), Encoded::decode).map(|slot| state.put(slot, held))?;
                status.held.1 += 1;
                Ok(status.save(state)?)
            }
        }
    }

    /// An old key can still come: it takes back what a row once gave, or it is text that only looks like an object.
    fn pass(
        &self,
        step: &mut dyn Operator,
        port: Port,
        record: &Record<'_>,
        cx: &mut Context<'_>,
    ) -> Result<(), Fault> {
        let (old, state) = (record.key.unwrap_or_default(), cx.state_mut());
        let slot = state.find(&[&MOVED, old].concat(), Encoded::decode)?;
        match state.get::<Encoded>(slot).map(|new| new.0.clone()) {
            Some(new) => self.send_to_owner(&new, &Message::Record(pack(port, &new, record, cx)?), cx),
            None => step.push(port, record, cx),
        }
    }

    /// Takes what another task, or this one, has sent.
    pub fn receive(
        &self,
        step: &mut dyn Operator,
        key: &[u8],
        message: &[u8],
        cx: &mut Context<'_>,
    ) -> Result<(), Fault> {
        let mut status = Status::load(cx.state_mut())?;
        match postcard::from_bytes(message).map_err(|_| damaged(cx))? {
            Message::Mark if status.phase == Phase::AwaitingMark => status.phase = Phase::Marked,
            Message::Mark => return Ok(()),
            Message::Part(part) => {
                return match movable(step, cx)?.take_in(key, &part, cx) {
                    Err(Fault::Record(error)) => cx.reject(&Record { key: Some(key), ..Record::default() }, &error),
                    outcome => outcome,
                };
            }
            Message::Record(record) => {
                return unpack(&record, cx, |port, record, cx| self.push(step, port, record, cx));
            }
            Message::Finished { task, wants_answer } if status.phase == Phase::Done => {
                let answer = Message::Finished { task: cx.work.task.partition, wants_answer: false };
                return if wants_answer { self.send(task, None, &answer, cx) } else { Ok(()) };
            }
            Message::Finished { task, .. } => drop(status.finished.insert(task)),
        }
        Ok(status.save(cx.state_mut())?)
    }

    /// Does what it can of a handover that is under way. Gives the gate from now on, and false if the turns ran out.
    #[cold]
    pub fn advance(&self, step: &mut dyn Operator, cx: &mut Context<'_>) -> Result<(Gate, bool), Fault> {
        let (own, tasks) = (cx.work.task.partition, cx.work.outbox.partitions(self.output));
        loop {
            let mut status = Status::load(cx.state_mut())?;
            let is_complete = (0..tasks).all(|task| status.finished.contains(&task));
            match &status.phase {
                Phase::Done | Phase::AwaitingMark => return Ok((status.gate(), true)),
                Phase::Receiving if !is_complete => return Ok((Gate::Holding, true)),
                Phase::Draining(last) if cx.held_before() <= *last => return Ok((Gate::Holding, true)),
                _ if cx.turns_left() == 0 => return Ok((Gate::Holding, false)),
                Phase::Unmarked => {
                    self.send(own, None, &Message::Mark, cx)?;
                    status.phase = Phase::AwaitingMark;
                }
                Phase::Marked => {
                    let waiting = cx.work.reorders.iter().filter_map(|queue| Some(queue.range?.1)).max();
                    status.phase = waiting.map_or(Phase::Sending(Vec::new()), Phase::Draining);
                }
                Phase::Draining(_) => status.phase = Phase::Sending(Vec::new()),
                Phase::Sending(from) => {
                    let rest = self.send_some(movable(step, cx)?, from, &mut status.has_moved, cx)?;
                    if rest.is_none() {
                        let finished = Message::Finished { task: own, wants_answer: true };
                        (0..tasks).try_for_each(|task| self.send(task, None, &finished, cx))?;
                    }
                    status.phase = rest.map_or(Phase::Receiving, Phase::Sending);
                }
                Phase::Receiving if status.held.0 < status.held.1 => {
                    cx.take_turn();
                    let slot = cx.state_mut().find(&held_key(status.held.0), Encoded::decode)?;
                    let record = cx.state_mut().take::<Encoded>(slot).ok_or_else(|| damaged(cx))?;
                    unpack(&record.0, cx, |port, record, cx| self.pass(step, port, record, cx))?;
                    status.held.0 += 1;
                }
                Phase::Receiving => {
                    status = Status { phase: Phase::Done, has_moved: status.has_moved, ..Status::default() };
                }
            }
            status.save(cx.state_mut())?;
        }
    }

    /// Sends what must move of some stored keys, and gives the key to go on from.
    fn send_some(
        &self,
        step: &mut dyn Movable,
        from: &[u8],
        has_moved: &mut bool,
        cx: &mut Context<'_>,
    ) -> Result<Option<Vec<u8>>, Fault> {
        let ([first, last], limit) = (step.tags(), cx.turns_left().min(SCAN_KEYS));
        let keys = cx.state_mut().keys(from.max(&[first]), &[last + 1], limit)?;
        for stored in &keys {
            cx.take_turn();
            let old = step.key_of(stored, cx.state_mut())?;
            let Some(new) = self.respelling.new_key(&old) else { continue };
            cx.work.is_moving_out = true;
            let parts = step.take_out(stored, cx);
            cx.work.is_moving_out = false;
            for part in parts? {
                self.send_part(&new, part, cx)?;
            }
            let slot = cx.state_mut().find(&[&MOVED, &old[..]].concat(), Encoded::decode)?;
            cx.state_mut().put(slot, Encoded(new));
            *has_moved = true;
        }
        Ok(rest_from(&keys, limit))
    }

    /// Has the task that owns `key` [take in](Movable::take_in) `part`.
    pub fn send_part(&self, key: &[u8], part: Vec<u8>, cx: &mut Context<'_>) -> Result<(), Fault> {
        self.send_to_owner(key, &Message::Part(part), cx)
    }

    fn send_to_owner(&self, key: &[u8], message: &Message, cx: &mut Context<'_>) -> Result<(), Fault> {
        self.send(cx.work.outbox.place(self.output, Some(key), 0), Some(key), message, cx)
    }

    fn send(&self, task: u32, key: Option<&[u8]>, message: &Message, cx: &mut Context<'_>) -> Result<(), Fault> {
        let sent = repartition::hand_over((self.output, task), &self.step, key, &encode(message), cx.work);
        sent.map_err(|error| cx.stop(format_args!("cannot move the state of a key to its new task: {error}")))
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    binary::put(value, &mut bytes);
    bytes
}

pub fn damaged(cx: &Context<'_>) -> Fault {
    cx.stop("the state that another task has sent is damaged")
}

/// Says that two states met under one key, and that the one that holds `dropped` was given up.
pub fn report_dropped(key: &[u8], dropped: &Value, cx: &mut Context<'_>) -> Result<(), Fault> {
    let shown = excerpt(&dropped.to_string());
    let cause = format!(
        "two states now have the key {}, since the order of an object's fields no longer counts; one was kept, and \
         this one dropped: {shown}",
        String::from_utf8_lossy(key),
    );
    tracing::warn!(target: "anabranch::operator::handover", "{}: step {}: {}", cx.work.task, cx.place.wiring.step, cx.work.secrets.hide(cause.clone()));
    if matches!(cx.work.policy, Policy::DeadLetter { .. }) {
        let record = Record { key: Some(key), value: Body::Owned(dropped), time: cx.work.now, ..Record::default() };
        cx.reject(&record, &ValueError::new(cause))?;
    }
    Ok(())
}

fn movable<'a>(step: &'a mut dyn Operator, cx: &Context<'_>) -> Result<&'a mut dyn Movable, Fault> {
    step.movable().ok_or_else(|| damaged(cx))
}

fn held_key(number: u64) -> Vec<u8> {
    [&HELD[..], &number.to_be_bytes()].concat()
}
