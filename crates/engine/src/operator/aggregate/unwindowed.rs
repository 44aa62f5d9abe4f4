//! An aggregate with no window, over events or over rows.

use super::WindowStrategy;
use super::contribution::Contribution;
use super::expiry::GroupExpiry;
use super::group::Group;
use super::groups::Groups;
use super::handover::MovedGroup;
use super::rows::GroupChange;
use super::summary::{Keep, Summary};
use crate::operator::{Advance, OperatorContext, OperatorError, Record};
use crate::state::{CacheSlot, State, StateError};
use anabranch_types::Millis;

#[derive(Clone)]
pub struct Unwindowed {
    expiry: GroupExpiry,
    added: Summary,
    retracted: Summary,
}

impl Unwindowed {
    pub fn new(groups: &Groups) -> Self {
        let empty = Summary::empty(&groups.spec.calls);
        Self { expiry: GroupExpiry::new(groups.spec.ttl), added: empty.clone(), retracted: empty }
    }

    /// Applies the change of a row. It is never refused, because the sender has stored the contribution and will
    /// retract it later.
    pub fn change(
        &mut self,
        groups: &mut Groups,
        record: &Record<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let Self { expiry, added, retracted } = self;
        let change = GroupChange::decode(record, &groups.spec.calls, added, retracted);
        let (key, change) = change.ok_or_else(|| cx.stop(super::DAMAGED))?;
        let slot = groups.find_unwindowed(key, cx.state_mut())?;
        expiry.expire_if_due(groups, slot, cx.watermark_at(record), cx)?;

        let state = cx.state_mut();
        // A field that an edit brought back has started empty, and must not lose what rows contributed before then.
        if groups.field_history.version > 0 {
            change.added.map_or(Ok(()), |row_contribution| {
                groups.field_history.note_contribution(change.sender, row_contribution.number, state)
            })?;
            let (field_history, calls) = (&groups.field_history, &groups.spec.calls);
            change.retracted.map_or(Ok(()), |row_contribution| {
                field_history.upgrade_contribution(retracted, change.sender, row_contribution.number, calls)
            })?;
        }

        // Ignore the retraction of a contribution from before this group began: it went to a group that has expired.
        let since =
            state.get::<Group>(slot).and_then(|group| group.since.iter().find(|since| since.0 == change.sender));
        let since = since.map(|(_, first)| *first);
        let retracts =
            change.retracted.zip(since).is_some_and(|(row_contribution, first)| row_contribution.number >= first);
        match (change.added, since) {
            (None, _) if !retracts => return Ok(()),
            (Some(row_contribution), None) => {
                groups.get_mut(slot, state).since.push((change.sender, row_contribution.number))
            }
            _ => {}
        }
        let rows = groups.edit(slot, state, |summary, pages| {
            if change.added.is_some() {
                summary.add(added, &groups.spec.calls, Keep::All, pages)?;
            }
            if retracts {
                summary.subtract(retracted, &groups.spec.calls, pages)?;
            }
            summary.time = summary.time.max(record.time);
            Ok(summary.records)
        })?;
        if rows == 0 {
            return expiry.delete(groups, slot, record.time, cx);
        }
        groups.mark_pending(slot, record.time, state);
        Ok(expiry.ensure_timer(slot, state)?)
    }
}

impl WindowStrategy for Unwindowed {
    fn open(&mut self, state: &mut State) -> Result<(), StateError> {
        self.expiry.open(state)
    }

    #[inline]
    fn add(
        &mut self,
        groups: &mut Groups,
        next: &Contribution,
        record: &Record<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let slot = groups.find_unwindowed(&next.key, cx.state_mut())?;
        self.expiry.expire_if_due(groups, slot, cx.watermark_at(record), cx)?;
        groups.check(slot, &next.summary, cx.state())?;
        if groups.spec.needs_dry_run(cx) {
            groups.dry_run(&[slot], 0, next, cx)?;
        }
        groups.add(slot, &next.summary, cx.state_mut())?;
        Ok(self.expiry.ensure_timer(slot, cx.state_mut())?)
    }

    fn advance(&mut self, groups: &mut Groups, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        self.expiry.advance(groups, cx)
    }

    fn remove(
        &mut self,
        groups: &mut Groups,
        slot: CacheSlot,
        time: Millis,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        self.expiry.delete(groups, slot, time, cx)
    }

    fn merge_in(
        &mut self,
        groups: &mut Groups,
        moved: &MovedGroup<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let state = cx.state_mut();
        let slot = groups.find_unwindowed(moved.windowed.key, state)?;
        let since = &mut groups.get_mut(slot, state).since;
        for &(sender, first) in &moved.since {
            match since.iter_mut().find(|own| own.0 == sender) {
                Some(own) => own.1 = own.1.min(first),
                None => since.push((sender, first)),
            }
        }
        // Only groups of rows have senders, and only rows are ever retracted.
        let keep = if moved.since.is_empty() { Keep::Best } else { Keep::All };
        let time = groups.edit(slot, state, |own, pages| {
            own.add(&moved.summary, &groups.spec.calls, keep, pages).map(|()| own.time)
        })?;
        groups.mark_pending(slot, time, state);
        Ok(self.expiry.ensure_timer(slot, state)?)
    }

    fn earliest_final(&mut self, _: &mut State) -> Result<Option<Millis>, StateError> {
        Ok(None)
    }
}
