//! `ttl`: deletes a group once the watermark is that far past the group's newest input.
//!
//! A group has one timer. The timer is set for an input's time and not for the deadline, so the ttl can be edited.

use super::codec::{ALL_TIMED, GROUPS, load, save};
use super::group::Group;
use super::groups::Groups;
use super::summary::Pages;
use crate::operator::scan::{SCAN_KEYS, rest_from};
use crate::operator::{Advance, OperatorContext, OperatorError};
use crate::state::{CacheSlot, State, StateError, Timers};
use anabranch_types::{Millis, Watermark};

#[derive(Clone)]
pub struct GroupExpiry {
    ttl: Option<Millis>,
    timers: Timers,
    /// Groups from here on may date from a revision with no ttl, and so have no timer.
    untimed_from: Option<Vec<u8>>,
}

impl GroupExpiry {
    pub fn new(ttl: Option<Millis>) -> Self {
        Self { ttl, timers: Timers::default(), untimed_from: None }
    }

    pub fn open(&mut self, state: &mut State) -> Result<(), StateError> {
        match (self.ttl, load(state, ALL_TIMED)?.unwrap_or(false)) {
            (Some(_), false) => self.untimed_from = Some(vec![GROUPS]),
            (None, true) => save(state, ALL_TIMED, &false)?,
            _ => {}
        }
        Ok(())
    }

    /// Makes sure that the group in `slot` will expire.
    #[inline]
    pub fn ensure_timer(&mut self, slot: CacheSlot, state: &mut State) -> Result<(), StateError> {
        if self.ttl.is_some() { Group::ensure_timer(slot, &mut self.timers, state) } else { Ok(()) }
    }

    /// Deletes the group in `slot` if its ttl has passed at `watermark`. This is also called before a record is added,
    /// so that the outcome does not depend on when timers fire.
    #[inline]
    pub fn expire_if_due(
        &mut self,
        groups: &mut Groups,
        slot: CacheSlot,
        watermark: Millis,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let deadline = self.ttl.and_then(|ttl| Some(cx.state().get::<Group>(slot)?.summary.time.saturating_add(ttl)));
        let Some(deadline) = deadline.filter(|deadline| *deadline <= watermark && watermark != Watermark::END.time)
        else {
            return Ok(());
        };
        // The group's last value goes out before its delete.
        groups.emit_update(slot, cx)?;
        self.delete(groups, slot, deadline, cx)
    }

    /// Deletes the group in `slot`, with its timer and its row.
    pub fn delete(
        &mut self,
        groups: &mut Groups,
        slot: CacheSlot,
        time: Millis,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        Group::cancel_timer(slot, &mut self.timers, cx.state_mut())?;
        groups.delete(slot, time, cx)?.discard(&mut Pages::Stored(cx.state_mut()))
    }

    pub fn advance(&mut self, groups: &mut Groups, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        let watermark = cx.watermark().time;
        // The end of a finite input closes windows, but is no reason to delete what it has added up.
        let Some(ttl) = self.ttl.filter(|_| watermark != Watermark::START.time && watermark != Watermark::END.time)
        else {
            return Ok(Advance { output_watermark: watermark, done: true });
        };
        // Until every group has a timer, the next deadline is unknown, so the output watermark must not move.
        while let Some(from) = self.untimed_from.clone() {
            if cx.quota_left() == 0 {
                return Ok(Advance { output_watermark: Millis::MIN, done: false });
            }
            self.time_old_groups(groups, &from, cx)?;
        }
        loop {
            let limit = cx.quota_left().clamp(1, SCAN_KEYS);
            let due = self.timers.due(cx.state_mut(), watermark.saturating_sub(ttl), limit)?;
            match due.first() {
                None => return Ok(Advance { output_watermark: watermark, done: true }),
                Some((time, _)) if cx.quota_left() == 0 => {
                    return Ok(Advance { output_watermark: time + ttl, done: false });
                }
                Some(_) => {}
            }
            for (time, key) in due {
                cx.spend_quota();
                self.timers.cancel(cx.state_mut(), time, &key)?;
                let slot = groups.find_stored(&key, cx.state_mut())?;
                if let Some(group) = cx.state_mut().get_mut::<Group>(slot) {
                    group.timer = None;
                }
                // The group may have had newer input since the timer was set. It then gets a new timer.
                self.expire_if_due(groups, slot, watermark, cx)?;
                if cx.state().get::<Group>(slot).is_none() {
                    cx.note_expiry(time + ttl);
                }
                self.ensure_timer(slot, cx.state_mut())?;
            }
        }
    }

    fn time_old_groups(
        &mut self,
        groups: &Groups,
        from: &[u8],
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let limit = cx.quota_left().min(SCAN_KEYS);
        let keys = cx.state_mut().keys(from, &[GROUPS + 1], limit)?;
        for key in &keys {
            cx.spend_quota();
            let slot = groups.find_stored(key, cx.state_mut())?;
            self.ensure_timer(slot, cx.state_mut())?;
        }
        self.untimed_from = rest_from(&keys, limit);
        if self.untimed_from.is_none() {
            save(cx.state_mut(), ALL_TIMED, &true)?;
        }
        Ok(())
    }
}
