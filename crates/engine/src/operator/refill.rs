//! Gives a step that an edit has added after some rows those that are there already.
//!
//! The rows go only down the branches that lead to such a step, so no other sees a change twice. They go before any
//! new record is read, and after a restart they go again from the first, which changes nothing in a step on rows.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::scan::{SCAN_KEYS, rest_from};
use super::stored::Plain;
use super::{Context, Fault, NodeId};
use crate::state::{Blob, Slot, State, StateError};

/// Its whole key in the state of the step that holds the rows.
const FILLED: u8 = 253;

/// The [`Consumer::digest`](super::Consumer::digest) of each step that has every row.
#[derive(Serialize, Deserialize)]
struct Filled(Vec<u64>);

impl Plain for Filled {
    fn heap_bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }
}

fn find_filled(state: &mut State) -> Result<Slot, StateError> {
    state.find(&[FILLED], Filled::decode)
}

#[derive(Clone, Default)]
pub struct Refill {
    /// The digests of the steps that lack rows. With none, there is nothing to do.
    empty: Vec<u64>,
    /// The first byte of the rows' keys.
    kind: u8,
    from: Blob,
}

impl Refill {
    /// For the rows whose stored keys begin with `kind`.
    pub fn open(kind: u8, cx: &mut Context<'_>) -> Result<Self, StateError> {
        let (slot, consumers) = (find_filled(cx.state_mut())?, &cx.place.wiring.consumers);
        let known = cx.state().get::<Filled>(slot).map_or(&[][..], |filled| &filled.0);
        let (filled, empty): (Vec<_>, Vec<_>) =
            consumers.iter().map(|consumer| consumer.digest).partition(|digest| known.contains(digest));
        // A step that is gone has lost its state, even if it comes back.
        if known.iter().any(|digest| !filled.contains(digest)) {
            cx.state_mut().put(slot, Filled(filled));
        }
        let mut refill = Self { empty, kind, from: [kind][..].into() };
        // Rows that an earlier step is about to fill in reach every branch anyway.
        if refill.is_due() && cx.state_mut().keys(&[kind], &[kind + 1], 1)?.is_empty() {
            refill.finish(cx)?;
        }
        Ok(refill)
    }

    pub fn is_due(&self) -> bool {
        !self.empty.is_empty()
    }

    pub fn empty_steps(&self) -> &[u64] {
        &self.empty
    }

    /// Hands stored keys to `send` while turns are left, and returns whether that was all of them.
    pub fn run(
        &mut self,
        cx: &mut Context<'_>,
        mut send: impl FnMut(&[u8], &mut Context<'_>) -> Result<(), Fault>,
    ) -> Result<bool, Fault> {
        while self.is_due() && cx.turns_left() > 0 {
            let limit = cx.turns_left().min(SCAN_KEYS);
            let keys = cx.state_mut().keys(&self.from, &[self.kind + 1], limit)?;
            only_towards(&self.empty, cx, |cx| {
                keys.iter().try_for_each(|key| {
                    cx.take_turn();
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

    fn finish(&mut self, cx: &mut Context<'_>) -> Result<(), StateError> {
        let slot = find_filled(cx.state_mut())?;
        let all = cx.place.wiring.consumers.iter().map(|consumer| consumer.digest).collect();
        cx.state_mut().put(slot, Filled(all));
        self.empty.clear();
        Ok(())
    }
}

/// Runs `emit` with only those branches open that lead to the consumers with these digests.
pub fn only_towards<T>(digests: &[u64], cx: &mut Context<'_>, emit: impl FnOnce(&mut Context<'_>) -> T) -> T {
    let consumers = &cx.place.wiring.consumers;
    let wanted = consumers.iter().filter(|consumer| digests.contains(&consumer.digest));
    let open: BTreeSet<&(NodeId, NodeId)> = wanted.flat_map(|consumer| &consumer.path).collect();
    let forks = consumers.iter().flat_map(|consumer| &consumer.forks);
    cx.work.closed = forks.filter(|link| !open.contains(link)).copied().collect();
    let outcome = emit(cx);
    cx.work.closed.clear();
    outcome
}
