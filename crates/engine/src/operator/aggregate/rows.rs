//! The half of an aggregate over rows that runs in the task that has the rows.
//!
//! When a row changes, its old contribution must be retracted from its group. This operator stores each contribution
//! exactly as it was sent, and sends it again as the retraction. So a retraction needs neither the row's old value nor
//! the expressions of the revision that saw it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::AggregateSpec;
use super::codec::{ROWS, put, take};
use super::contribution::Contribution;
use super::summary::{CompiledCall, MIN_SPLIT_ENTRIES, Summary, count_arrivals};
use crate::operator::stored::StoredBytes;
use crate::operator::{Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::record::ValueError;
use crate::state::MAX_KEY_BYTES;

/// A contribution that was stored must also be sent. One record can carry two, and must fit into a topic with the usual
/// size limit.
const MAX_CONTRIBUTION_BYTES: usize = 256 << 10;
/// A windowed row's key is its group's and a time.
const MAX_ROW_KEY_BYTES: usize = MAX_KEY_BYTES + 64;

/// What one version of a row contributes to its group.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RowContribution<'a> {
    /// The position among all contributions of the sending task.
    pub number: u64,
    summary: &'a [u8],
}

/// What happens to one group when a row changes. If the row stays in its group, the retraction and the addition travel
/// together, so that no result is emitted without the row.
#[derive(Serialize, Deserialize)]
pub struct GroupChange<'a> {
    pub sender: u32,
    #[serde(borrow)]
    pub retracted: Option<RowContribution<'a>>,
    #[serde(borrow)]
    pub added: Option<RowContribution<'a>>,
}

impl<'a> GroupChange<'a> {
    /// The group's key and the change that `record` carries. Its summaries are read into `added` and `retracted`.
    pub fn decode(
        record: &Record<'a>,
        calls: &[CompiledCall],
        added: &mut Summary,
        retracted: &mut Summary,
    ) -> Option<(&'a [u8], Self)> {
        let change: Self = take(&mut { record.attachment })?;
        for (row_contribution, summary) in [(change.added, added), (change.retracted, retracted)] {
            row_contribution
                .map_or(Some(()), |mut row_contribution| summary.decode(calls, &mut row_contribution.summary))?;
        }
        Some((record.key.filter(|key| key.len() <= MAX_KEY_BYTES)?, change))
    }
}

/// Turns each change of a row into a retraction from its old group and an addition to its new one.
#[derive(Clone)]
pub struct RowContributor {
    spec: Arc<AggregateSpec>,
    next: Contribution,
    key: Vec<u8>,
    summary: Vec<u8>,
    buffer: Vec<u8>,
}

impl RowContributor {
    pub fn new(spec: Arc<AggregateSpec>) -> Self {
        let (key, summary, buffer) = Default::default();
        Self { next: Contribution::new(&spec), spec, key, summary, buffer }
    }

    /// Computes a row's contribution into `next` and `summary`, and returns the contribution's number.
    fn read(&mut self, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<u64, OperatorError> {
        self.next.read(&self.spec, record, cx)?;
        let number = count_arrivals(cx.state_mut(), 1)?;
        self.next.summary.shift_arrivals(&self.spec.calls, number);
        self.summary.clear();
        self.next.summary.encode(&self.spec.calls, &mut self.summary);
        if self.summary.len() > MAX_CONTRIBUTION_BYTES {
            let limit = MAX_CONTRIBUTION_BYTES >> 10;
            return Err(ValueError::new(format!("the row gives its group more than the limit of {limit} KiB")).into());
        }
        cx.check_room_for(self.key.len() + self.next.key.len() + self.summary.len() * MIN_SPLIT_ENTRIES)?;
        Ok(number)
    }
}

impl Operator for RowContributor {
    fn prepare(&mut self, after: Needs) -> Needs {
        after.of_another_value().reading(&self.spec.reads())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        // Compute the new contribution first, because that can fail.
        let key = record.key.filter(|key| key.len() <= MAX_ROW_KEY_BYTES);
        let refusal = || ValueError::new(format!("a row needs a key of at most {} KiB", MAX_KEY_BYTES >> 10));
        self.key.clear();
        self.key.push(ROWS);
        self.key.extend_from_slice(key.ok_or_else(refusal)?);
        let number = if record.value.is_null() { None } else { Some(self.read(record, cx)?) };
        let new = number.map(|number| (&self.next.key[..], RowContribution { number, summary: &self.summary }));

        // Replace the stored contribution, and keep the old one for the retraction.
        let state = cx.state_mut();
        let slot = state.find(&self.key, |bytes| {
            take::<(&[u8], RowContribution<'_>)>(&mut &*bytes).and(StoredBytes::decode(bytes))
        })?;
        let stored = state.get::<StoredBytes>(slot).is_some().then(|| state.take::<StoredBytes>(slot)).flatten();
        let old: Option<(&[u8], RowContribution<'_>)> = stored.as_ref().and_then(|stored| take(&mut &stored.0[..]));
        if let Some(new) = &new {
            self.buffer.clear();
            put(new, &mut self.buffer);
            state.put(slot, StoredBytes(self.buffer.clone()));
        }

        let mut send = |group: &[u8], retracted, added| {
            self.buffer.clear();
            put(&GroupChange { sender: cx.shared.task.partition, retracted, added }, &mut self.buffer);
            // The contribution is already stored, so sending it must not fail for lack of budget.
            cx.shared.budget.reset();
            let Record { time, watermark, .. } = *record;
            cx.emit(&Record { key: Some(group), time, watermark, attachment: &self.buffer, ..Record::default() })
        };
        // An earlier release may have stored the same group with its fields in another order.
        let is_same =
            |from: &[u8], to: &[u8]| from == to || self.spec.order.rewrite(from).is_some_and(|from| from == to);
        match (old, new) {
            (Some((from, retracted)), Some((to, added))) if is_same(from, to) => send(to, Some(retracted), Some(added)),
            _ => {
                old.map_or(Ok(()), |(from, retracted)| send(from, Some(retracted), None))?;
                new.map_or(Ok(()), |(to, added)| send(to, None, Some(added)))
            }
        }
    }

    /// Forgets the row's contribution. It stays in its group, and will never be retracted.
    fn retire(&mut self, _: Port, row: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let Some(key) = row.key.filter(|key| key.len() <= MAX_ROW_KEY_BYTES) else { return Ok(()) };
        let slot = cx.state_mut().find(&[&[ROWS], key].concat(), StoredBytes::decode)?;
        if cx.state().get::<StoredBytes>(slot).is_some() {
            cx.state_mut().take::<StoredBytes>(slot);
        }
        Ok(())
    }
}
