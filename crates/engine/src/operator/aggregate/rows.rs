//! The half of an aggregate over rows that runs where the rows are.
//!
//! It stores what each row gave, exactly as it was sent, and sends that again to take it back. So a retraction needs
//! neither the row's old value nor the expressions of the revision that saw it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Spec;
use super::codec::{ROWS, put, take};
use super::contribution::Contribution;
use super::summary::{Call, MIN_SPLIT_ENTRIES, Summary, count_arrivals};
use crate::operator::stored::Encoded;
use crate::operator::{Context, Fault, Needs, Operator, Port, Record};
use crate::record::ValueError;
use crate::state::MAX_KEY_BYTES;

/// A row that was stored must also arrive, so two of these have to fit into any topic of the usual size.
const MAX_SHARE_BYTES: usize = 256 << 10;
/// A windowed row's key is its group's and a time.
const MAX_ROW_KEY_BYTES: usize = MAX_KEY_BYTES + 64;

/// What one version of a row gives to its group.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Share<'a> {
    /// Counts the sender's shares.
    pub number: u64,
    summary: &'a [u8],
}

/// What happens to one group when a row changes. A row that stays in its group is one change, so no result lacks it.
#[derive(Serialize, Deserialize)]
pub struct Change<'a> {
    pub sender: u32,
    #[serde(borrow)]
    pub taken: Option<Share<'a>>,
    #[serde(borrow)]
    pub given: Option<Share<'a>>,
}

impl<'a> Change<'a> {
    /// The group's key and the change that `record` carries. Its summaries are read into `given` and `taken`.
    pub fn decode(
        record: &Record<'a>,
        calls: &[Call],
        given: &mut Summary,
        taken: &mut Summary,
    ) -> Option<(&'a [u8], Self)> {
        let change: Self = take(&mut { record.attachment })?;
        for (share, summary) in [(change.given, given), (change.taken, taken)] {
            share.map_or(Some(()), |mut share| summary.decode(calls, &mut share.summary))?;
        }
        Some((record.key.filter(|key| key.len() <= MAX_KEY_BYTES)?, change))
    }
}

#[derive(Clone)]
pub struct Rows {
    spec: Arc<Spec>,
    next: Contribution,
    key: Vec<u8>,
    summary: Vec<u8>,
    buffer: Vec<u8>,
}

impl Rows {
    pub fn new(spec: Arc<Spec>) -> Self {
        let (key, summary, buffer) = Default::default();
        Self { next: Contribution::new(&spec), spec, key, summary, buffer }
    }

    /// Works out what a row gives, into `next` and `summary`, and returns that share's number.
    fn read(&mut self, record: &Record<'_>, cx: &mut Context<'_>) -> Result<u64, Fault> {
        self.next.read(&self.spec, record, cx)?;
        let number = count_arrivals(cx.state_mut(), 1)?;
        self.next.summary.stamp(&self.spec.calls, number);
        self.summary.clear();
        self.next.summary.encode(&self.spec.calls, &mut self.summary);
        if self.summary.len() > MAX_SHARE_BYTES {
            let limit = MAX_SHARE_BYTES >> 10;
            return Err(ValueError::new(format!("the row gives its group more than the limit of {limit} KiB")).into());
        }
        cx.check_room_for(self.key.len() + self.next.key.len() + self.summary.len() * MIN_SPLIT_ENTRIES)?;
        Ok(number)
    }
}

impl Operator for Rows {
    fn prepare(&mut self, after: Needs) -> Needs {
        after.of_another_value().reading(&self.spec.reads())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let key = record.key.filter(|key| key.len() <= MAX_ROW_KEY_BYTES);
        let refusal = || ValueError::new(format!("a row needs a key of at most {} KiB", MAX_KEY_BYTES >> 10));
        self.key.clear();
        self.key.push(ROWS);
        self.key.extend_from_slice(key.ok_or_else(refusal)?);
        let number = if record.value.is_null() { None } else { Some(self.read(record, cx)?) };
        let new = number.map(|number| (&self.next.key[..], Share { number, summary: &self.summary }));

        let state = cx.state_mut();
        let slot =
            state.find(&self.key, |bytes| take::<(&[u8], Share<'_>)>(&mut &*bytes).and(Encoded::decode(bytes)))?;
        let stored = state.get::<Encoded>(slot).is_some().then(|| state.take::<Encoded>(slot)).flatten();
        let old: Option<(&[u8], Share<'_>)> = stored.as_ref().and_then(|stored| take(&mut &stored.0[..]));
        if let Some(new) = &new {
            self.buffer.clear();
            put(new, &mut self.buffer);
            state.put(slot, Encoded(self.buffer.clone()));
        }

        let mut send = |group: &[u8], taken, given| {
            self.buffer.clear();
            put(&Change { sender: cx.work.task.partition, taken, given }, &mut self.buffer);
            // What is stored by now must not fail to be sent for want of steps.
            cx.work.budget.reset();
            let Record { time, watermark, .. } = *record;
            cx.emit(&Record { key: Some(group), time, watermark, attachment: &self.buffer, ..Record::default() })
        };
        // An earlier release may have stored the same group with its fields in another order.
        let is_same =
            |from: &[u8], to: &[u8]| from == to || self.spec.order.rewrite(from).is_some_and(|from| from == to);
        match (old, new) {
            (Some((from, taken)), Some((to, given))) if is_same(from, to) => send(to, Some(taken), Some(given)),
            _ => {
                old.map_or(Ok(()), |(from, taken)| send(from, Some(taken), None))?;
                new.map_or(Ok(()), |(to, given)| send(to, None, Some(given)))
            }
        }
    }

    /// What the row gave stays in its group, and will never be taken back.
    fn retire(&mut self, _: Port, row: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let Some(key) = row.key.filter(|key| key.len() <= MAX_ROW_KEY_BYTES) else { return Ok(()) };
        let slot = cx.state_mut().find(&[&[ROWS], key].concat(), Encoded::decode)?;
        if cx.state().get::<Encoded>(slot).is_some() {
            cx.state_mut().take::<Encoded>(slot);
        }
        Ok(())
    }
}
