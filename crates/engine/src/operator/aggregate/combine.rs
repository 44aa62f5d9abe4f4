//! The half of an aggregate that runs before its repartition: it sends summaries instead of records.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::Spec;
use super::contribution::Contribution;
use super::summary::{Keep, Pages};
use super::window::Window;
use crate::operator::{Context, Fault, Needs, Operator, Policy, Port, Record};

/// A summary this large is sent at once, while a topic that refuses it can still be blamed on its record.
const MAX_HELD_BYTES: usize = 16 << 10;
/// Once this many summaries are held, holding stops unless a quarter as many records have merged into them.
const SAMPLE_SUMMARIES: usize = 8192;
/// How many records then go alone before it is tried again.
const UNHELD_RECORDS: usize = 64 * SAMPLE_SUMMARIES;

#[derive(Clone)]
pub struct Combine {
    spec: Arc<Spec>,
    counts_arrivals: bool,
    next: Contribution,
    /// In order of arrival, which is the order of sending.
    held: Vec<Contribution>,
    positions: HashTable<usize>,
    hasher: RandomState,
    buffer: Vec<u8>,
    /// How many records were merged into those that are held.
    merged: usize,
    unheld_left: usize,
}

impl Combine {
    pub fn new(spec: Arc<Spec>) -> Self {
        let (held, positions, hasher, buffer) = Default::default();
        let (counts_arrivals, next) = (spec.counts_arrivals(), Contribution::new(&spec));
        Self { spec, counts_arrivals, next, held, positions, hasher, buffer, merged: 0, unheld_left: 0 }
    }

    fn hold_next(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        let Self { spec, next, held, positions, hasher, buffer, .. } = self;
        let hash = |contribution: &Contribution| hasher.hash_one((&contribution.key, contribution.span.last));
        let Some(&at) = positions.find(hash(next), |at| held[*at].span == next.span && held[*at].key == next.key)
        else {
            cx.hold(size_of::<Contribution>() + next.key.len() + next.summary.size_bytes());
            held.push(next.clone());
            positions.insert_unique(hash(next), held.len() - 1, |at| hash(&held[*at]));
            if held.len() == SAMPLE_SUMMARIES && self.merged < SAMPLE_SUMMARIES / 4 {
                self.unheld_left = UNHELD_RECORDS;
            }
            return Ok(());
        };
        let summary = &mut held[at].summary;
        let size_bytes = if summary.is_flat() { 0 } else { summary.size_bytes() };
        // Only the group's owner can tell which of two that clash is at fault, and what it skips must be just that.
        let fits = size_bytes <= MAX_HELD_BYTES
            && summary.check(&next.summary, &spec.calls).is_ok()
            && (cx.work.policy == Policy::Fail || summary.compares_like(&next.summary, &spec.calls));
        if fits {
            self.merged += 1;
            if self.counts_arrivals {
                next.summary.stamp(&spec.calls, summary.records);
            }
            summary.add(&next.summary, &spec.calls, Keep::Best, &mut Pages::Absent)?;
            if size_bytes > 0 {
                cx.hold(summary.size_bytes().saturating_sub(size_bytes));
            }
            Ok(())
        } else if self.counts_arrivals {
            self.send_held(cx)?;
            self.hold_next(cx)
        } else {
            send(spec, &std::mem::replace(&mut held[at], next.clone()), None, buffer, cx)
        }
    }

    fn send_held(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        (self.positions, self.merged) = (HashTable::new(), 0);
        std::mem::take(&mut self.held).iter().try_for_each(|contribution| {
            cx.work.budget.reset();
            send(&self.spec, contribution, None, &mut self.buffer, cx)
        })
    }
}

impl Operator for Combine {
    fn prepare(&mut self, after: Needs) -> Needs {
        after.of_another_value().reading(&self.spec.reads())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        if !self.next.read(&self.spec, record, cx)? {
            return Ok(());
        }
        // The owner may yet refuse the record, and a dead letter needs all of it. A ttl must see the gaps between
        // records, sessions and sliding windows each one's time, and a trial each one's effect.
        self.unheld_left = self.unheld_left.saturating_sub(1);
        let alone = self.unheld_left > 0
            || matches!(cx.work.policy, Policy::DeadLetter { .. })
            || self.spec.ttl.is_some()
            || matches!(self.spec.window, Some(Window::Session { .. } | Window::Sliding { .. }))
            || self.spec.needs_trial(cx)
            || self.next.key.len() + self.next.summary.size_bytes() > MAX_HELD_BYTES;
        if !alone {
            return self.hold_next(cx);
        }
        if self.counts_arrivals {
            self.send_held(cx)?;
        }
        let carrier = match cx.work.policy {
            Policy::DeadLetter { payload: true, .. } => *record,
            _ => Record { time: record.time, watermark: record.watermark, ..Record::default() },
        };
        send(&self.spec, &self.next, Some(&carrier), &mut self.buffer, cx)
    }

    fn flush(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        self.send_held(cx)
    }
}

fn send(
    spec: &Spec,
    contribution: &Contribution,
    carrier: Option<&Record<'_>>,
    buffer: &mut Vec<u8>,
    cx: &mut Context<'_>,
) -> Result<(), Fault> {
    let time = contribution.summary.time;
    let record = carrier.copied().unwrap_or(Record { time, watermark: time, ..Record::default() });
    contribution.encode(spec, record.key, buffer);
    cx.emit(&Record { key: Some(&contribution.key), attachment: buffer, ..record })
}
