//! Sends a table's existing rows to a step that an edit has added downstream.
//!
//! The rows go only down the branches that lead to a new step, so no other step sees a change twice. The backfill runs
//! before any new record is read. After a restart it begins again with the first row, which is harmless because a step
//! on rows gives the same result if it gets a row twice.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::scan::{SCAN_KEYS, rest_from};
use super::stored::PostcardValue;
use super::{NodeId, OperatorContext, OperatorError};
use crate::state::{Blob, CacheSlot, State, StateError};

/// The whole key of [`Filled`] in the state of the step that holds the rows.
const FILLED: u8 = 253;

/// The [`RowConsumer::digest`](super::Consumer::digest) of each step that has every row.
#[derive(Serialize, Deserialize)]
struct Filled(Vec<u64>);

impl PostcardValue for Filled {
    fn heap_bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }
}

fn find_filled(state: &mut State) -> Result<CacheSlot, StateError> {
    state.find(&[FILLED], Filled::decode)
}

/// The progress of a backfill, held by the step that has the rows.
#[derive(Clone, Default)]
pub struct Backfill {
    /// The digests of the steps that lack rows. With none, there is nothing to do.
    unfilled: Vec<u64>,
    /// The tag of the rows' stored keys.
    kind: u8,
    /// The stored key to go on from.
    from: Blob,
}

impl Backfill {
    /// For the rows whose stored keys begin with `kind`.
    pub fn open(kind: u8, cx: &mut OperatorContext<'_>) -> Result<Self, StateError> {
        let (slot, consumers) = (find_filled(cx.state_mut())?, &cx.info.wiring.consumers);
        let known = cx.state().get::<Filled>(slot).map_or(&[][..], |filled| &filled.0);
        let is_filled = |digest: &u64| known.contains(digest) || cx.shared.scan.filled.contains(digest);
        let (filled, unfilled): (Vec<_>, Vec<_>) =
            consumers.iter().map(|consumer| consumer.digest).partition(is_filled);
        // A step that an edit has removed has lost its state, so it needs a backfill if it comes back.
        if known.iter().any(|digest| !filled.contains(digest)) || filled.iter().any(|digest| !known.contains(digest)) {
            cx.state_mut().put(slot, Filled(filled));
        }
        let mut backfill = Self { unfilled, kind, from: [kind][..].into() };
        // With no rows there is nothing to send. Rows that an earlier step is about to backfill reach every branch
        // anyway.
        if backfill.is_due() && cx.state_mut().keys(&[kind], &[kind + 1], 1)?.is_empty() {
            backfill.finish(cx)?;
        }
        Ok(backfill)
    }

    pub fn is_due(&self) -> bool {
        !self.unfilled.is_empty()
    }

    pub fn unfilled_steps(&self) -> &[u64] {
        &self.unfilled
    }

    /// Hands stored keys to `send` while the slice has quota left. Returns whether the backfill is complete.
    pub fn run(
        &mut self,
        cx: &mut OperatorContext<'_>,
        mut send: impl FnMut(&[u8], &mut OperatorContext<'_>) -> Result<(), OperatorError>,
    ) -> Result<bool, OperatorError> {
        while self.is_due() && cx.quota_left() > 0 {
            let limit = cx.quota_left().min(SCAN_KEYS);
            let keys = cx.state_mut().keys(&self.from, &[self.kind + 1], limit)?;
            only_towards(&self.unfilled, cx, |cx| {
                keys.iter().try_for_each(|key| {
                    cx.spend_quota();
                    send(key, cx)
                })
            })?;
            match rest_from(&keys, limit) {
                Some(from) => self.from = from.into(),
                None => self.finish(cx)?,
            }
        }
        Ok(!self.is_due())
    }

    fn finish(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), StateError> {
        let slot = find_filled(cx.state_mut())?;
        let all = cx.info.wiring.consumers.iter().map(|consumer| consumer.digest).collect();
        cx.state_mut().put(slot, Filled(all));
        self.unfilled.clear();
        Ok(())
    }
}

/// Runs `emit` with only those branches open that lead to the consumers with these digests.
pub fn only_towards<T>(
    digests: &[u64],
    cx: &mut OperatorContext<'_>,
    emit: impl FnOnce(&mut OperatorContext<'_>) -> T,
) -> T {
    let consumers = &cx.info.wiring.consumers;
    let wanted = consumers.iter().filter(|consumer| digests.contains(&consumer.digest));
    let open: BTreeSet<&(NodeId, NodeId)> = wanted.flat_map(|consumer| &consumer.path).collect();
    let forks = consumers.iter().flat_map(|consumer| &consumer.forks);
    let closed_before = cx.shared.closed_links.len();
    cx.shared.closed_links.extend(forks.filter(|link| !open.contains(link)));
    let outcome = emit(cx);
    cx.shared.closed_links.truncate(closed_before);
    outcome
}
