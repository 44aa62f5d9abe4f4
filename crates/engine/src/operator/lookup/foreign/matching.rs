//! The part of a foreign-key lookup that runs in the task of the right rows.
//!
//! It stores each right row and its **subscribers**: the left rows that refer to it. A change on the left is answered
//! at once. A change on the right **fans out** to all subscribers, over several slices if there are many.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{RESEND, SubscriptionId};
use crate::operator::backfill::Backfill;
use crate::operator::handover::{MovableState, damaged, encode};
use crate::operator::lookup::held::StoredRecord;
use crate::operator::lookup::slot::{TypedSlot, length_of};
use crate::operator::lookup::{LookupSpec, TABLE};
use crate::operator::scan::{SCAN_KEYS, after, beyond};
use crate::operator::stored::PostcardValue;
use crate::operator::table::storable;
use crate::operator::{Advance, Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::record::Value;
use crate::state::{State, StateError};
use anabranch_types::Millis;
use anabranch_types::batch::HeadersBuf;

/// The tag of a right row. The row's key follows.
const RIGHT: u8 = 0;
/// The tag of a subscriber. The length of the foreign key, the foreign key and the left key follow.
const SUBSCRIBERS: u8 = 1;
/// The tag of an unfinished fan-out. The right row's key follows.
const FAN_OUTS: u8 = 2;

/// In place of the length of a foreign key that is null. Such a row is kept only to be sent to a new step.
const NO_KEY: [u8; 2] = [u8::MAX; 2];

/// How many subscribers are answered as soon as a right row changes. The rest are answered under the slices' quota, so
/// that epochs stay bounded.
const ANSWERED_AT_ONCE: usize = 32;

#[derive(Serialize, Deserialize)]
struct Subscriber {
    subscription_id: SubscriptionId,
    time: Millis,
    held: StoredRecord,
}

impl PostcardValue for Subscriber {
    fn heap_bytes(&self) -> usize {
        self.held.heap_bytes()
    }
}

/// A change of a right row, on its way through that row's subscribers.
#[derive(Serialize, Deserialize)]
struct FanOut {
    /// The left key to go on from.
    from: Vec<u8>,
    time: Millis,
    watermark: Millis,
}

impl PostcardValue for FanOut {
    fn heap_bytes(&self) -> usize {
        self.from.len()
    }
}

#[derive(Clone)]
pub struct Match {
    spec: Arc<LookupSpec>,
    /// No unfinished fan-out is stored before this key. None if there is none at all.
    fan_outs_from: Option<Vec<u8>>,
    /// The watermark passed on. It stands still during a fan-out, or the remaining answers would be late.
    output_watermark: Millis,
    backfill: Backfill,
    buffer: Vec<u8>,
    headers: HeadersBuf,
}

impl Match {
    pub fn new(spec: LookupSpec) -> Self {
        let (backfill, buffer, headers) = Default::default();
        Self {
            spec: Arc::new(spec),
            fan_outs_from: Some(vec![FAN_OUTS]),
            output_watermark: Millis::MIN,
            backfill,
            buffer,
            headers,
        }
    }

    fn subscriber(
        &mut self,
        key: Option<&[u8]>,
        left: &[u8],
        state: &mut State,
    ) -> Result<TypedSlot<Subscriber>, StateError> {
        TypedSlot::at(
            SUBSCRIBERS,
            &[&key.map_or(NO_KEY, length_of), key.unwrap_or_default(), left],
            &mut self.buffer,
            state,
        )
    }

    fn right(&mut self, key: Option<&[u8]>, state: &mut State) -> Result<Option<Value>, StateError> {
        let Some(key) = key else { return Ok(None) };
        Ok(TypedSlot::<Value>::at(RIGHT, &[key], &mut self.buffer, state)?.get(state).cloned())
    }

    /// Stores or removes a subscriber. It is answered, unless it has only moved to another foreign key.
    fn subscribe(&mut self, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (subscription_id, left_key) = SubscriptionId::read(record, cx)?;
        if subscription_id.number == RESEND {
            self.subscriber(record.key, left_key, cx.state_mut())?;
            let stored = self.buffer.clone();
            return self.answer_again(&stored, &RESEND.to_be_bytes(), cx);
        }
        let (held, mut row, state) = (StoredRecord::of(record, cx)?, None, cx.state_mut());
        let slot = self.subscriber(record.key, left_key, state)?;
        // A subscription that a handover has forwarded from an old key may have been overtaken by a newer one.
        if slot.get(state).is_some_and(|known| known.subscription_id.follows(subscription_id)) {
            return Ok(());
        }
        if record.value.is_null() {
            slot.take(state);
        } else {
            slot.put(Subscriber { subscription_id, time: record.time, held }, state);
            row = self.right(record.key, state)?;
        }
        subscription_id.write(&[], &mut self.buffer);
        let answer = Record { key: Some(left_key), attachment: &self.buffer, ..*record };
        match (record.retraction, record.value.is_null()) {
            (true, _) => Ok(()),
            (false, true) => cx.emit(&Record { retraction: true, ..answer }),
            _ => self.spec.join(&record.value, row.as_ref(), cx, |value, cx| cx.emit(&Record { value, ..answer })),
        }
    }

    /// Answers a subscriber once more, for only the new steps with these `digests` if there are any.
    fn answer_again(
        &mut self,
        stored: &[u8],
        digests: &[u8],
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let (Some((key, left_key)), state) = (keys_of(stored), cx.state_mut()) else { return Ok(()) };
        let row = self.right(key, state)?;
        let Some(Subscriber { subscription_id, time, held }) = TypedSlot::find(stored, state)?.get(state) else {
            return Ok(());
        };
        subscription_id.write(digests, &mut self.buffer);
        let (time, held) = (*time, held.clone());
        let left = held.record(time, time, &mut self.headers);
        let answer = Record { key: Some(left_key), attachment: &self.buffer, ..left };
        self.spec.join(&left.value, row.as_ref(), cx, |value, cx| cx.emit(&Record { value, ..answer }))
    }

    /// Answers the next `limit` subscribers of the right row `key`, and stores the fan-out if there may be more.
    fn answer_subscribers(
        &mut self,
        key: &[u8],
        fan_out: FanOut,
        limit: usize,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let state = cx.state_mut();
        let row = TypedSlot::<Value>::at(RIGHT, &[key], &mut self.buffer, state)?.get(state).cloned();
        let prefix = [&[SUBSCRIBERS][..], &length_of(key), key].concat();
        let subscribers = state.keys(&[&prefix[..], &fan_out.from].concat(), &beyond(&prefix), limit)?;
        for stored_key in &subscribers {
            cx.spend_quota();
            let slot = TypedSlot::<Subscriber>::find(stored_key, cx.state_mut())?;
            let Some(Subscriber { subscription_id, held, .. }) = slot.get(cx.state()) else { continue };
            subscription_id.write(&[], &mut self.buffer);
            let held = held.clone();
            let left = held.record(fan_out.time, fan_out.watermark, &mut self.headers);
            let answer = Record { key: Some(&stored_key[prefix.len()..]), attachment: &self.buffer, ..left };
            self.spec.join(&left.value, row.as_ref(), cx, |value, cx| cx.emit(&Record { value, ..answer }))?;
        }

        let next = subscribers.last().filter(|_| subscribers.len() == limit);
        if next.is_some() || self.fan_outs_from.is_some() {
            let slot = TypedSlot::at(FAN_OUTS, &[key], &mut self.buffer, cx.state_mut())?;
            slot.take(cx.state_mut());
            if let Some(last) = next {
                slot.put(FanOut { from: after(&last[prefix.len()..]), ..fan_out }, cx.state_mut());
                self.fan_outs_from = self.fan_outs_from.take().into_iter().chain([self.buffer.clone()]).min();
            }
        }
        Ok(())
    }
}

/// The foreign key and the left key of a stored subscriber.
fn keys_of(stored: &[u8]) -> Option<(Option<&[u8]>, &[u8])> {
    stored[1..].split_first_chunk().and_then(|(length, keys)| match *length {
        NO_KEY => Some((None, keys)),
        length => keys.split_at_checked(u16::from_be_bytes(length).into()).map(|(key, left)| (Some(key), left)),
    })
}

impl MovableState for Match {
    fn tags(&self) -> [u8; 2] {
        [RIGHT, SUBSCRIBERS]
    }

    fn follows_rows(&self, port: Port) -> bool {
        port == TABLE
    }

    fn key_of(&mut self, stored: &[u8], _: &mut State) -> Result<Vec<u8>, OperatorError> {
        let key = if stored[0] == RIGHT { Some(&stored[1..]) } else { keys_of(stored).and_then(|(key, _)| key) };
        Ok(key.unwrap_or_default().to_vec())
    }

    fn extract(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<Vec<Vec<u8>>, OperatorError> {
        let state = cx.state_mut();
        if stored[0] == RIGHT {
            TypedSlot::<Value>::find(stored, state)?.take(state);
            return Ok(Vec::new());
        }
        let (left_key, subscriber) =
            (keys_of(stored).map(|(_, left)| left), TypedSlot::<Subscriber>::find(stored, state)?.take(state));
        Ok(left_key.zip(subscriber).iter().map(encode).collect())
    }

    /// The subscriber is answered, since the new key may have another row than the old one had.
    fn merge_part(&mut self, key: &[u8], part: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (left_key, moved): (Vec<u8>, Subscriber) = postcard::from_bytes(part).map_err(|_| damaged(cx))?;
        let slot = self.subscriber(Some(key), &left_key, cx.state_mut())?;
        if slot.get(cx.state()).is_some_and(|known| known.subscription_id.follows(moved.subscription_id)) {
            return Ok(());
        }
        slot.put(moved, cx.state_mut());
        let stored = self.buffer.clone();
        self.answer_again(&stored, &[], cx)
    }
}

impl Operator for Match {
    fn prepare(&mut self, after: Needs) -> Needs {
        Needs { placement: true, ..after }
    }

    fn open(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.backfill = Backfill::open(SUBSCRIBERS, cx)?;
        Ok(())
    }

    fn movable(&mut self) -> Option<&mut dyn MovableState> {
        Some(self)
    }

    fn retire(&mut self, port: Port, row: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        if port == TABLE {
            return Ok(());
        }
        let ((subscription_id, left_key), state) = (SubscriptionId::read(row, cx)?, cx.state_mut());
        self.subscriber(row.key, left_key, state)?.take(state);
        subscription_id.write(&[], &mut self.buffer);
        cx.retire(&Record { key: Some(left_key), attachment: &self.buffer, ..*row })
    }

    fn push(&mut self, port: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        if port != TABLE {
            return self.subscribe(record, cx);
        }
        let (key, value) = storable(record, cx)?;
        if !TypedSlot::<Value>::at(RIGHT, &[key], &mut self.buffer, cx.state_mut())?.replace(value, cx.state_mut()) {
            return Ok(());
        }
        self.answer_subscribers(
            key,
            FanOut { from: Vec::new(), time: record.time, watermark: record.watermark },
            ANSWERED_AT_ONCE,
            cx,
        )
    }

    fn advance(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        while let Some(from) = self.fan_outs_from.take() {
            let Some(stored_key) = cx.state_mut().keys(&from, &[FAN_OUTS + 1], 1)?.pop() else { break };
            self.fan_outs_from = Some(stored_key.to_vec());
            if cx.quota_left() == 0 {
                return Ok(Advance { output_watermark: self.output_watermark, done: false });
            }
            if let Some(fan_out) = TypedSlot::<FanOut>::find(&stored_key, cx.state_mut())?.take(cx.state_mut()) {
                self.answer_subscribers(&stored_key[1..], fan_out, cx.quota_left().min(SCAN_KEYS), cx)?;
            }
        }
        // Backfill only after the fan-outs. Otherwise it would tell the new steps of a change that the other steps have
        // not seen.
        let mut backfill = std::mem::take(&mut self.backfill);
        let digests = Vec::from_iter(backfill.unfilled_steps().iter().flat_map(|digest| digest.to_be_bytes()));
        let done = backfill.run(cx, |stored, cx| self.answer_again(stored, &digests, cx))?;
        self.backfill = backfill;
        if done {
            self.output_watermark = cx.watermark().time;
        }
        Ok(Advance { output_watermark: self.output_watermark, done })
    }
}
