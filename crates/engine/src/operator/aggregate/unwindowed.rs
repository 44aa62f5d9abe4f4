//! An aggregate with no window, over events or over rows.

use super::Keeper;
use super::contribution::Contribution;
use super::expiry::Expiry;
use super::group::Group;
use super::groups::Groups;
use super::moving::Moved;
use super::rows::Change;
use super::summary::{Keep, Summary};
use crate::operator::{Advance, Context, Fault, Record};
use crate::state::{Slot, State, StateError};
use anabranch_types::Millis;

#[derive(Clone)]
pub struct Unwindowed {
    expiry: Expiry,
    given: Summary,
    taken: Summary,
}

impl Unwindowed {
    pub fn new(groups: &Groups) -> Self {
        let empty = Summary::empty(&groups.spec.calls);
        Self { expiry: Expiry::new(groups.spec.ttl), given: empty.clone(), taken: empty }
    }

    /// Applies the change of a row. It is never refused, because the sender counts on taking it back later.
    pub fn change(&mut self, groups: &mut Groups, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let Self { expiry, given, taken } = self;
        let change = Change::decode(record, &groups.spec.calls, given, taken);
        let (key, change) = change.ok_or_else(|| cx.stop(super::DAMAGED))?;
        let slot = groups.find_unwindowed(key, cx.state_mut())?;
        expiry.expire_if_due(groups, slot, cx.watermark_at(record), cx)?;

        let state = cx.state_mut();
        if groups.eras.now > 0 {
            change.given.map_or(Ok(()), |share| groups.eras.note_share(change.sender, share.number, state))?;
            let (eras, calls) = (&groups.eras, &groups.spec.calls);
            change.taken.map_or(Ok(()), |share| eras.renew_share(taken, change.sender, share.number, calls))?;
        }
        let since =
            state.get::<Group>(slot).and_then(|group| group.since.iter().find(|since| since.0 == change.sender));
        let since = since.map(|(_, first)| *first);
        let takes = change.taken.zip(since).is_some_and(|(share, first)| share.number >= first);
        match (change.given, since) {
            (None, _) if !takes => return Ok(()),
            (Some(share), None) => groups.get_mut(slot, state).since.push((change.sender, share.number)),
            _ => {}
        }
        let rows = groups.edit(slot, state, |summary, pages| {
            if change.given.is_some() {
                summary.add(given, &groups.spec.calls, Keep::All, pages)?;
            }
            if takes {
                summary.subtract(taken, &groups.spec.calls, pages)?;
            }
            summary.time = summary.time.max(record.time);
            Ok(summary.records)
        })?;
        if rows == 0 {
            return expiry.delete(groups, slot, record.time, cx);
        }
        groups.mark(slot, record.time, state);
        Ok(expiry.watch(slot, state)?)
    }
}

impl Keeper for Unwindowed {
    fn open(&mut self, state: &mut State) -> Result<(), StateError> {
        self.expiry.open(state)
    }

    #[inline]
    fn add(
        &mut self,
        groups: &mut Groups,
        next: &Contribution,
        record: &Record<'_>,
        cx: &mut Context<'_>,
    ) -> Result<(), Fault> {
        let slot = groups.find_unwindowed(&next.key, cx.state_mut())?;
        self.expiry.expire_if_due(groups, slot, cx.watermark_at(record), cx)?;
        groups.check(slot, &next.summary, cx.state())?;
        if groups.spec.needs_trial(cx) {
            groups.try_out(&[slot], 0, next, cx)?;
        }
        groups.add(slot, &next.summary, cx.state_mut())?;
        Ok(self.expiry.watch(slot, cx.state_mut())?)
    }

    fn advance(&mut self, groups: &mut Groups, cx: &mut Context<'_>) -> Result<Advance, Fault> {
        self.expiry.advance(groups, cx)
    }

    fn remove(&mut self, groups: &mut Groups, slot: Slot, time: Millis, cx: &mut Context<'_>) -> Result<(), Fault> {
        self.expiry.delete(groups, slot, time, cx)
    }

    fn merge_in(&mut self, groups: &mut Groups, moved: &Moved<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        let state = cx.state_mut();
        let slot = groups.find_unwindowed(moved.place.key, state)?;
        let since = &mut groups.get_mut(slot, state).since;
        for &(sender, first) in &moved.since {
            match since.iter_mut().find(|own| own.0 == sender) {
                Some(own) => own.1 = own.1.min(first),
                None => since.push((sender, first)),
            }
        }
        // Only rows have senders, and only they are taken back.
        let keep = if moved.since.is_empty() { Keep::Best } else { Keep::All };
        let time = groups.edit(slot, state, |own, pages| {
            own.add(&moved.summary, &groups.spec.calls, keep, pages).map(|()| own.time)
        })?;
        groups.mark(slot, time, state);
        Ok(self.expiry.watch(slot, state)?)
    }

    fn earliest_final(&mut self, _: &mut State) -> Result<Option<Millis>, StateError> {
        Ok(None)
    }
}
