//! Walks once, in order of time, over stored keys that are a kind, a time and anything else.

use super::scan::SCAN_KEYS;
use super::{Context, Fault};
use crate::state::{ordered, unordered};
use anabranch_types::Millis;

/// It remembers only how far it has come, so a new one is always correct. Nothing may be stored behind it.
#[derive(Clone)]
pub struct Sweep {
    kind: u8,
    from: Vec<u8>,
}

impl Sweep {
    pub fn new(kind: u8) -> Self {
        Self { kind, from: [&[kind][..], &ordered(Millis::MIN)].concat() }
    }

    /// No key is left with an earlier time.
    pub fn reached(&self) -> Millis {
        unordered(&self.from[1..]).map_or(Millis::MIN, |(time, _)| time)
    }

    /// Hands each key with a time below `before` to `remove`, at one turn each. Returns false if the turns ran out.
    pub fn run(
        &mut self,
        before: Millis,
        cx: &mut Context<'_>,
        mut remove: impl FnMut(&[u8], &mut Context<'_>) -> Result<(), Fault>,
    ) -> Result<bool, Fault> {
        while self.reached() < before && cx.turns_left() > 0 {
            let (to, limit) = ([&[self.kind][..], &ordered(before)].concat(), cx.turns_left().min(SCAN_KEYS));
            let keys = cx.state_mut().keys(&self.from, &to, limit)?;
            for key in &keys {
                cx.take_turn();
                remove(key, cx)?;
            }
            self.from = keys.last().filter(|_| keys.len() == limit).map_or(to, |last| last.to_vec());
        }
        Ok(self.reached() >= before)
    }
}
