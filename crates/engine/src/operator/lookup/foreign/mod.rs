//! `lookup` from the rows of a table by a foreign key, like the foreign-key join of Kafka Streams.
//!
//! 1. [`Subscribe`] sends each left row to the task of the right row that it refers to.
//! 2. [`Match`] keeps the left row there, and answers whenever either row changes.
//! 3. [`Resolve`] gets the answers in the task that the left row came from, where it shares the state of `Subscribe`.
//!
//! While a left row moves to another foreign key, answers come from two tasks in any order. So each subscription has a
//! number, and `Resolve` drops an answer whose number is lower than the last one's.

mod matching;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use matching::Match;

use super::LookupSpec;
use super::held::EmittedRow;
use super::slot::{TypedSlot, next_number};
use crate::operator::backfill::only_towards;
use crate::operator::queryable::{QueryableState, StateRow, object};
use crate::operator::stored::PostcardValue;
use crate::operator::table::check_key;
use crate::operator::{Needs, Operator, OperatorContext, OperatorError, Port, Record, Rescannable};
use crate::record::{Body, Value, ValueError};
use crate::state::{MAX_KEY_BYTES, State};

/// The tag of a subscription in the state of `Subscribe`. The left row's key follows.
const SUBSCRIPTIONS: u8 = 0;
/// The whole key of the counter that numbers subscriptions.
const COUNT: u8 = 1;

/// In place of a subscription's number, this asks for the last answer again, for the scan of a rebuild. That answer has
/// it in place of the digests of new steps.
const RESEND: u64 = u64::MAX;

/// Identifies the subscription that a message belongs to. It starts the attachment, in both directions. On the way out,
/// the left key follows. On the way back, a backfill's answer goes on with the digests of the new steps.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct SubscriptionId {
    /// The left row's partition. It comes first, where a replying sender looks for it.
    home: u32,
    number: u64,
}

impl SubscriptionId {
    /// Whether it is a later subscription than `other`, which is of the same left row.
    fn follows(self, other: Self) -> bool {
        self.home == other.home && self.number > other.number
    }

    fn write(self, then: &[u8], out: &mut Vec<u8>) {
        out.clear();
        out.extend(self.home.to_be_bytes());
        out.extend(self.number.to_be_bytes());
        out.extend_from_slice(then);
    }

    fn read<'a>(record: &Record<'a>, cx: &OperatorContext<'_>) -> Result<(Self, &'a [u8]), OperatorError> {
        let parts = record.attachment.split_first_chunk().and_then(|(home, rest)| {
            let (number, rest) = rest.split_first_chunk()?;
            Some((Self { home: u32::from_be_bytes(*home), number: u64::from_be_bytes(*number) }, rest))
        });
        parts.ok_or_else(|| cx.stop("the repartition record is damaged"))
    }
}

/// What is known of a left row in its own task.
#[derive(Serialize, Deserialize)]
struct ForeignKeySubscription {
    foreign_key: Option<Vec<u8>>,
    number: u64,
    /// The row is deleted, and this is kept only until the answer to that comes.
    has_ended: bool,
    /// An answer with a lower number is stale.
    answered: u64,
    emitted: EmittedRow,
}

impl PostcardValue for ForeignKeySubscription {
    fn heap_bytes(&self) -> usize {
        self.foreign_key.as_ref().map_or(0, Vec::len)
    }
}

/// Sends a left row under its foreign key, null for its delete, and a retraction to a foreign key that it has left.
#[derive(Clone)]
pub struct Subscribe {
    spec: Arc<LookupSpec>,
    /// It ends the subscriptions of closed windows.
    retires: bool,
    key: Vec<u8>,
    buffer: Vec<u8>,
}

impl Subscribe {
    pub fn new(spec: LookupSpec, retires: bool) -> Self {
        Self { spec: Arc::new(spec), retires, key: Vec::new(), buffer: Vec::new() }
    }
}

impl QueryableState for Subscribe {
    fn tags(&self) -> &[u8] {
        &[SUBSCRIPTIONS]
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, OperatorError> {
        let text = |key: &[u8]| Value::text(String::from_utf8_lossy(key));
        let live =
            TypedSlot::<ForeignKeySubscription>::find(stored, state)?.get(state).filter(|found| !found.has_ended);
        Ok(live.map(|found| object([("looks_up", found.foreign_key.as_deref().map(text).unwrap_or_default())]).into()))
    }
}

/// The values are stored in the tasks of the right rows. The scan still begins here, because the answers come back here,
/// and only this task knows that it has the duty to act on them.
impl Rescannable for Subscribe {
    fn row_tag(&self) -> u8 {
        SUBSCRIPTIONS
    }

    fn resend(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let slot = TypedSlot::<ForeignKeySubscription>::find(stored, cx.state_mut())?;
        let Some(known) = slot.get(cx.state()).filter(|known| !known.has_ended) else { return Ok(()) };
        let foreign_key = known.foreign_key.clone();
        SubscriptionId { home: cx.shared.task.partition, number: RESEND }.write(&stored[1..], &mut self.buffer);
        cx.emit(&Record { key: foreign_key.as_deref(), attachment: &self.buffer, ..Record::default() })
    }
}

impl Operator for Subscribe {
    fn prepare(&mut self, after: Needs) -> Needs {
        self.spec.needs(after)
    }

    fn rescannable(&mut self) -> Option<&mut dyn Rescannable> {
        Some(self)
    }

    fn queryable(&self) -> Option<&dyn QueryableState> {
        Some(self)
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (own_key, home, is_delete) = (check_key(record.key)?, cx.shared.task.partition, record.value.is_null());
        let foreign_key = if is_delete { None } else { self.spec.key_of(record, &mut self.key, cx)?.0 };
        if own_key.len() + foreign_key.map_or(0, <[u8]>::len) > MAX_KEY_BYTES {
            let limit = MAX_KEY_BYTES >> 10;
            let cause = format!("the row's key and its foreign key together are longer than the limit of {limit} KiB");
            return Err(ValueError::new(cause).into());
        }
        let slot =
            TypedSlot::<ForeignKeySubscription>::at(SUBSCRIPTIONS, &[own_key], &mut self.buffer, cx.state_mut())?;
        let mut send = |key: Option<&[u8]>, number, message: &Record<'_>, cx: &mut OperatorContext<'_>| {
            SubscriptionId { home, number }.write(own_key, &mut self.buffer);
            cx.emit(&Record { key, attachment: &self.buffer, row: None, ..*message })
        };

        // If the foreign key is unchanged, the new value goes out under the same subscription.
        let current = slot.get(cx.state()).filter(|known| !known.has_ended);
        if let Some(known) = current.filter(|known| !is_delete && known.foreign_key.as_deref() == foreign_key) {
            return send(foreign_key, known.number, record, cx);
        }

        // Otherwise end the old subscription. A delete waits for its answer, which emits the delete in order with
        // earlier answers. A move to another key needs no answer from the old one.
        match current.map(|known| (known.foreign_key.clone(), known.number)) {
            None if is_delete => return Ok(()),
            Some((old_key, number)) if is_delete => {
                slot.get_mut(cx.state_mut()).into_iter().for_each(|known| known.has_ended = true);
                return send(old_key.as_deref(), number, record, cx);
            }
            Some((old_key, number)) => {
                send(old_key.as_deref(), number, &Record { value: Body::Null, retraction: true, ..*record }, cx)?;
            }
            None => {}
        }

        // Subscribe to the new foreign key.
        let number = next_number(COUNT, cx.state_mut())?;
        let (answered, emitted) =
            slot.take(cx.state_mut()).map_or((number, EmittedRow::default()), |old| (old.answered, old.emitted));
        let subscription = ForeignKeySubscription {
            foreign_key: foreign_key.map(Vec::from),
            number,
            has_ended: false,
            answered,
            emitted,
        };
        slot.put(subscription, cx.state_mut());
        send(foreign_key, number, record, cx)
    }

    /// Sends the notice by way of the right row's task. The subscription is kept until the notice has come back, behind
    /// every answer that is under way.
    fn retire(&mut self, _: Port, row: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (Ok(own_key), true) = (check_key(row.key), self.retires) else { return Ok(()) };
        let slot =
            TypedSlot::<ForeignKeySubscription>::at(SUBSCRIPTIONS, &[own_key], &mut self.buffer, cx.state_mut())?;
        let Some(known) = slot.get(cx.state()).filter(|known| !known.has_ended) else { return Ok(()) };
        SubscriptionId { home: cx.shared.task.partition, number: known.number }.write(own_key, &mut self.buffer);
        let foreign_key = known.foreign_key.clone();
        cx.retire(&Record { key: foreign_key.as_deref(), attachment: &self.buffer, ..*row })
    }
}

/// Turns the answers into changes of rows, and drops stale answers. The answer to a delete is a retraction.
#[derive(Clone, Default)]
pub struct Resolve {
    stored_key: Vec<u8>,
}

/// Emits an answer that the scan of a rebuild has asked for, unless that rebuild has been cancelled since.
#[cold]
fn resend_row(
    slot: &TypedSlot<ForeignKeySubscription>,
    row: &Record<'_>,
    cx: &mut OperatorContext<'_>,
) -> Result<(), OperatorError> {
    let Some(known) = slot.get(cx.state()).filter(|_| cx.shared.scan.routes.contains_key(&cx.info.id)) else {
        return Ok(());
    };
    let emitted = known.emitted.clone();
    if let Some(emitted) = cx.resending(|cx| emitted.resend(row, cx))?
        && let Some(known) = slot.get_mut(cx.state_mut())
    {
        known.emitted = emitted;
    }
    Ok(())
}

impl Operator for Resolve {
    fn prepare(&mut self, after: Needs) -> Needs {
        after.of_another_value()
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (SubscriptionId { number, .. }, digests) = SubscriptionId::read(record, cx)?;
        let key = check_key(record.key)?;
        let slot =
            TypedSlot::<ForeignKeySubscription>::at(SUBSCRIPTIONS, &[key], &mut self.stored_key, cx.state_mut())?;
        if slot.get(cx.state()).is_none_or(|known| number < known.answered) {
            return Ok(());
        }
        if digests == RESEND.to_be_bytes() {
            return resend_row(&slot, &Record { attachment: &[], ..*record }, cx);
        }
        let Some(known) = slot.take(cx.state_mut()) else { return Ok(()) };
        let emit_joined = |cx: &mut OperatorContext<'_>| {
            known.emitted.update(&Record { attachment: &[], retraction: false, ..*record }, cx)
        };
        let digests = Vec::from_iter(digests.as_chunks().0.iter().copied().map(u64::from_be_bytes));
        let emitted = if digests.is_empty() { emit_joined(cx) } else { only_towards(&digests, cx, emit_joined) }?;
        // The answer to the row's delete ends the subscription, unless the row has been put back since.
        if !(record.retraction && number == known.number) {
            slot.put(ForeignKeySubscription { answered: number, emitted, ..known }, cx.state_mut());
        }
        Ok(())
    }

    fn retire(&mut self, _: Port, row: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let (key, state) = (check_key(row.key)?, cx.state_mut());
        TypedSlot::<ForeignKeySubscription>::at(SUBSCRIPTIONS, &[key], &mut self.stored_key, state)?.take(state);
        cx.retire(&Record { attachment: &[], ..*row })
    }
}
