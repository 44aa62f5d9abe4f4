//! Expires stored keys in order of time. Each key must be a tag, then a time, then anything else.

use super::scan::SCAN_KEYS;
use super::{OperatorContext, OperatorError};
use crate::state::{sortable_time, split_sortable_time};
use anabranch_types::Millis;

/// A scan that only moves forward, so it never passes over deleted keys twice. Its position is not stored, because
/// starting over is always correct. A step that stores a key behind the position must start a new scan.
#[derive(Clone)]
pub struct ExpiryScan {
    kind: u8,
    from: Vec<u8>,
}

impl ExpiryScan {
    pub fn new(kind: u8) -> Self {
        Self { kind, from: [&[kind][..], &sortable_time(Millis::MIN)].concat() }
    }

    /// The time before which no key is left.
    pub fn reached(&self) -> Millis {
        split_sortable_time(&self.from[1..]).map_or(Millis::MIN, |(time, _)| time)
    }

    /// Hands each key with a time below `before` to `remove`. Returns false if the slice's quota ran out.
    pub fn run(
        &mut self,
        before: Millis,
        cx: &mut OperatorContext<'_>,
        mut remove: impl FnMut(&[u8], &mut OperatorContext<'_>) -> Result<(), OperatorError>,
    ) -> Result<bool, OperatorError> {
        while self.reached() < before && cx.quota_left() > 0 {
            let (to, limit) = ([&[self.kind][..], &sortable_time(before)].concat(), cx.quota_left().min(SCAN_KEYS));
            let keys = cx.state_mut().keys(&self.from, &to, limit)?;
            for key in &keys {
                cx.spend_quota();
                remove(key, cx)?;
            }
            self.from = keys.last().filter(|_| keys.len() == limit).map_or(to, |last| last.to_vec());
        }
        Ok(self.reached() >= before)
    }
}
