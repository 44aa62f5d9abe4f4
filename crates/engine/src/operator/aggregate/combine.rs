//! Pre-aggregation: the half of an aggregate that runs before its repartition.
//!
//! Like a combiner in MapReduce, it merges the records of one group and window into a summary, and sends the summaries
//! at the next flush. It has no state. When few records merge, it stops buffering for a while.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::AggregateSpec;
use super::contribution::Contribution;
use super::summary::{Keep, Pages};
use super::window::Window;
use crate::operator::{Needs, Operator, OperatorContext, OperatorError, Policy, Port, Record};

/// A summary this large is sent at once, so that if the topic refuses it, the error policy gets the record at fault.
const MAX_HELD_BYTES: usize = 16 << 10;
/// Once this many summaries are held, holding stops unless a quarter as many records have merged into them.
const SAMPLE_SUMMARIES: usize = 8192;
/// How many records are then sent one by one before holding is tried again.
const UNHELD_RECORDS: usize = 64 * SAMPLE_SUMMARIES;

#[derive(Clone)]
pub struct Combine {
    spec: Arc<AggregateSpec>,
    counts_arrivals: bool,
    /// The contribution of the current record.
    next: Contribution,
    /// In order of arrival, which is the order of sending.
    held: Vec<Contribution>,
    /// Indexes into `held`, hashed by group and window.
    positions: HashTable<usize>,
    hasher: RandomState,
    buffer: Vec<u8>,
    /// How many records were merged into those that are held.
    merged: usize,
    unheld_left: usize,
}

impl Combine {
    pub fn new(spec: Arc<AggregateSpec>) -> Self {
        let (held, positions, hasher, buffer) = Default::default();
        let (counts_arrivals, next) = (spec.counts_arrivals(), Contribution::new(&spec));
        Self { spec, counts_arrivals, next, held, positions, hasher, buffer, merged: 0, unheld_left: 0 }
    }

    fn hold_next(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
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
        // Two summaries that clash, as when their values cannot be compared, are sent apart. Only the task that owns
        // the group can tell which is at fault, and it must skip no more than that one.
        let fits = size_bytes <= MAX_HELD_BYTES
            && summary.check(&next.summary, &spec.calls).is_ok()
            && (cx.shared.policy == Policy::Fail || summary.compares_like(&next.summary, &spec.calls));
        if fits {
            self.merged += 1;
            if self.counts_arrivals {
                next.summary.shift_arrivals(&spec.calls, summary.records);
            }
            summary.add(&next.summary, &spec.calls, Keep::Best, &mut Pages::Absent)?;
            if size_bytes > 0 {
                cx.hold(summary.size_bytes().saturating_sub(size_bytes));
            }
            Ok(())
        } else if self.counts_arrivals {
            // `first`, `last` and `collect` break ties by arrival, so nothing may overtake what is held.
            self.send_held(cx)?;
            self.hold_next(cx)
        } else {
            send(spec, &std::mem::replace(&mut held[at], next.clone()), None, buffer, cx)
        }
    }

    fn send_held(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        (self.positions, self.merged) = (HashTable::new(), 0);
        std::mem::take(&mut self.held).iter().try_for_each(|contribution| {
            cx.shared.budget.reset();
            send(&self.spec, contribution, None, &mut self.buffer, cx)
        })
    }
}

impl Operator for Combine {
    fn prepare(&mut self, after: Needs) -> Needs {
        after.of_another_value().reading(&self.spec.reads())
    }

    fn push(&mut self, _: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        if !self.next.read(&self.spec, record, cx)? {
            return Ok(());
        }
        // Some records must be sent one by one. A dead letter needs the whole record, in case the group's task refuses
        // it. A ttl must see the gaps between records, sessions and sliding windows need each record's time, and a dry
        // run needs each record's effect.
        self.unheld_left = self.unheld_left.saturating_sub(1);
        let alone = self.unheld_left > 0
            || matches!(cx.shared.policy, Policy::DeadLetter { .. })
            || self.spec.ttl.is_some()
            || matches!(self.spec.window, Some(Window::Session { .. } | Window::Sliding { .. }))
            || self.spec.needs_dry_run(cx)
            || self.next.key.len() + self.next.summary.size_bytes() > MAX_HELD_BYTES;
        if !alone {
            return self.hold_next(cx);
        }
        if self.counts_arrivals {
            self.send_held(cx)?;
        }
        let carrier = match cx.shared.policy {
            Policy::DeadLetter { payload: true, .. } => *record,
            _ => Record { time: record.time, watermark: record.watermark, ..Record::default() },
        };
        send(&self.spec, &self.next, Some(&carrier), &mut self.buffer, cx)
    }

    fn flush(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.send_held(cx)
    }
}

fn send(
    spec: &AggregateSpec,
    contribution: &Contribution,
    carrier: Option<&Record<'_>>,
    buffer: &mut Vec<u8>,
    cx: &mut OperatorContext<'_>,
) -> Result<(), OperatorError> {
    let time = contribution.summary.time;
    let record = carrier.copied().unwrap_or(Record { time, watermark: time, ..Record::default() });
    contribution.encode(spec, record.key, buffer);
    cx.emit(&Record { key: Some(&contribution.key), attachment: buffer, ..record })
}
