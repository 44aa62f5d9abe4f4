//! B5: the pairs that a rebuild to a longer `within` **owes** to the outputs of events.
//!
//! A candidate makes pairs that the old version does not, and sends none of them. If the old version has yet to report
//! such a pair's event as unmatched, then after the switch nobody would report that event at all. So the candidate stores
//! the pair until the old version has covered the event, and the new version sends those that are left.

use super::damaged;
use crate::operator::expiry_scan::ExpiryScan;
use crate::operator::repartition::PackedRecord;
use crate::operator::stored::StoredBytes;
use crate::operator::{OperatorContext, OperatorError, Record};
use crate::record::binary;
use crate::state::sortable_time;
use anabranch_types::Millis;
use anabranch_types::batch::HeadersBuf;

/// The tag of the stored keys. The time of the event that is not covered follows, and the numbers of both events.
const OWED: u8 = 10;

/// A pair's key, its headers, and the rest of it.
type StoredPair<'a> = (Option<&'a [u8]>, Vec<(&'a [u8], Option<&'a [u8]>)>, PackedRecord<'a>);

#[derive(Clone)]
pub struct OwedPairs(ExpiryScan);

impl Default for OwedPairs {
    fn default() -> Self {
        Self(ExpiryScan::new(OWED))
    }
}

/// Stores `pair` if the old version does not make it. `times` and `numbers` are those of its left and its right event.
#[cold]
pub fn note_pair(
    pair: &Record<'_>,
    (times, numbers): ([Millis; 2], [u64; 2]),
    cx: &mut OperatorContext<'_>,
) -> Result<(), OperatorError> {
    let Some(old) = cx.old_join() else { return Ok(()) };
    let is_new = (0..2).any(|side| times[1 - side] > times[side].saturating_add(old.reach[side]));
    let time = if old.reports_right { times[0].max(times[1]) } else { times[0] };
    if !is_new || time < old.covered_before {
        return Ok(());
    }
    let (mut value, mut bytes) = (Vec::new(), Vec::new());
    let stored: StoredPair<'_> = (pair.key, pair.headers.iter().collect(), PackedRecord::of(pair, &mut value)?);
    binary::put(&stored, &mut bytes);
    cx.check_room_for(bytes.len()).map_err(|error| cx.stop(error))?;
    let key = [&[OWED][..], &sortable_time(time), &numbers[0].to_be_bytes(), &numbers[1].to_be_bytes()].concat();
    let slot = cx.state_mut().find(&key, StoredBytes::decode)?;
    cx.state_mut().put(slot, StoredBytes(bytes));
    Ok(())
}

impl OwedPairs {
    /// Before the switch, drops the pairs whose events are covered. After it, sends the rest. Returns false if the
    /// slice's quota ran out.
    pub fn advance(&mut self, cx: &mut OperatorContext<'_>) -> Result<bool, OperatorError> {
        let is_before_switch = cx.shared.following.is_some();
        let before =
            if is_before_switch { cx.old_join().map_or(Millis::MIN, |old| old.covered_before) } else { Millis::MAX };
        self.0.run(before, cx, |key, cx| {
            let slot = cx.state_mut().find(key, StoredBytes::decode)?;
            let Some(bytes) = cx.state_mut().take::<StoredBytes>(slot).filter(|_| !is_before_switch) else {
                return Ok(());
            };
            let (key, own_headers, packed): StoredPair<'_> = postcard::from_bytes(&bytes.0).map_err(|_| damaged(cx))?;
            let mut headers = HeadersBuf::default();
            own_headers.into_iter().for_each(|(name, value)| headers.push(name, value));
            let sent = packed.unpack((key, headers.as_wire()), None, |pair| cx.without_state(|cx| cx.emit(pair)));
            sent.map_err(|_| damaged(cx))?
        })
    }
}
