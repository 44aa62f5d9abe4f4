//! Session windows.
//!
//! Each session is stored under its start, which does not change while records come in order. Each has a timer for
//! closing. A group's **timeline** lists the starts of its sessions, so that a record finds its neighbours without a
//! scan of the store. A record that falls between two sessions merges them.

use std::collections::BTreeSet;

use super::times::{SortedTimes, find_timeline};
use super::{FAR_FUTURE, Frontier, advance_up_to, late_before};
use crate::operator::aggregate::WindowStrategy;
use crate::operator::aggregate::codec::{GROUPS, WindowedKey};
use crate::operator::aggregate::contribution::Contribution;
use crate::operator::aggregate::group::Group;
use crate::operator::aggregate::groups::Groups;
use crate::operator::aggregate::handover::MovedGroup;
use crate::operator::aggregate::summary::{Keep, Pages};
use crate::operator::scan::SCAN_KEYS;
use crate::operator::{Advance, OldSessions, OperatorContext, OperatorError, Record};
use crate::state::{CacheSlot, State, StateError, Timers};
use anabranch_types::Millis;

#[derive(Clone)]
pub struct Sessions {
    gap: Millis,
    grace: Millis,
    frontier: Frontier,
    /// No session starts before this time, now or later.
    open_from: Millis,
    timers: Timers,
    /// The sessions that the current record belongs to, latest first. Sessions are more than a gap apart, so there are
    /// two at most.
    near: Vec<CacheSlot>,
    key: Vec<u8>,
}

impl Sessions {
    pub fn new(gap: Millis, grace: Millis) -> Self {
        let (timers, near, key) = Default::default();
        Self {
            gap,
            grace,
            frontier: Frontier(late_before(Millis::MIN, grace)),
            open_from: -FAR_FUTURE,
            timers,
            near,
            key,
        }
    }

    /// A time before which every record's session has closed.
    pub fn open_from(&mut self, state: &mut State) -> Result<Millis, StateError> {
        let first = state.keys(&WindowedKey::before(self.open_from), &[GROUPS + 1], 1)?.pop();
        self.open_from = first.map_or(Millis::MAX, |stored| WindowedKey::read(&stored).window).min(self.frontier.0);
        Ok(self.open_from)
    }

    /// Fills `near` for a record at `time`, and gives the start and the last time of the session that they would make.
    fn find_near(
        &mut self,
        groups: &mut Groups,
        key: &[u8],
        time: Millis,
        state: &mut State,
    ) -> Result<(Millis, Millis), OperatorError> {
        let timeline = find_timeline(key, &mut self.key, state, SortedTimes::decode)?;
        let starts = match state.get::<SortedTimes>(timeline) {
            None => [None; 2],
            Some(starts) if starts.has_pages() => {
                starts.clone().last_two(time + self.gap, &mut Pages::Stored(state))?
            }
            Some(starts) => starts.last_two(time + self.gap, &mut Pages::Absent)?,
        };
        self.near.clear();
        let (mut first, mut last) = (time, time);
        for start in starts.into_iter().flatten() {
            let slot = groups.find(WindowedKey::group(start, key), state)?;
            if let Some(session) = state.get::<Group>(slot).filter(|session| session.summary.time + self.gap >= time) {
                (first, last) = (first.min(start), last.max(session.summary.time));
                self.near.push(slot);
            }
            if start <= time {
                break;
            }
        }
        Ok((first, last))
    }

    /// Adds the session in `slot` to its group's timeline, or removes it.
    fn set_in_timeline(&mut self, slot: CacheSlot, is_listed: bool, state: &mut State) -> Result<(), OperatorError> {
        let stored = state.key(slot).clone();
        let WindowedKey { window: start, key, .. } = WindowedKey::read(&stored);
        let timeline = find_timeline(key, &mut self.key, state, SortedTimes::decode)?;
        let mut starts = std::mem::take(state.get_or_put(timeline, SortedTimes::default));
        let pages = &mut Pages::Stored(state);
        if is_listed { starts.insert(start, pages) } else { starts.remove(start, pages) }?;
        if starts.is_empty() {
            state.take::<SortedTimes>(timeline);
        } else {
            *state.get_or_put(timeline, SortedTimes::default) = starts;
        }
        Ok(())
    }

    fn close(
        &mut self,
        groups: &mut Groups,
        slot: CacheSlot,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        self.set_in_timeline(slot, false, cx.state_mut())?;
        groups.close(slot, cx)
    }

    /// B5: closes `session`, which ends at `end`, with the sessions before it that were one with it under the `old` gap.
    /// If that old session went on and may have been sent, they all wait, with no timer, for the one that ends it.
    #[cold]
    fn close_run(
        &mut self,
        groups: &mut Groups,
        session: WindowedKey<'_>,
        end: Millis,
        old: OldSessions,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let timeline = find_timeline(session.key, &mut self.key, cx.state_mut(), SortedTimes::decode)?;
        let starts = cx.state().get::<SortedTimes>(timeline).cloned().unwrap_or_default();
        let (may_be_sent, pages) = (end < old.sent_before, &mut Pages::Stored(cx.state_mut()));
        if may_be_sent && !starts.within(end + 1..=end + old.gap, pages)?.is_empty() {
            return Ok(());
        }
        for start in starts.within(-FAR_FUTURE..=session.window, pages)? {
            cx.spend_quota();
            let slot = groups.find(WindowedKey::group(start, session.key), cx.state_mut())?;
            match may_be_sent {
                true => cx.without_events(|cx| self.close(groups, slot, cx))?,
                false => self.close(groups, slot, cx)?,
            }
        }
        Ok(())
    }

    /// Deletes the session in `from`, and adds what it held to the one in `into`.
    fn merge(
        &mut self,
        groups: &mut Groups,
        from: CacheSlot,
        into: CacheSlot,
        time: Millis,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        Group::cancel_timer(from, &mut self.timers, cx.state_mut())?;
        self.set_in_timeline(from, false, cx.state_mut())?;
        let mut other = groups.delete(from, time, cx)?;
        groups.edit(into, cx.state_mut(), |own, pages| {
            // The smaller is added to the larger, so an item is moved only when its session at least doubles.
            if other.records > own.records {
                std::mem::swap(own, &mut other);
            }
            own.add(&other, &groups.spec.calls, Keep::Best, pages)?;
            other.discard(pages)
        })
    }
}

impl WindowStrategy for Sessions {
    fn open(&mut self, state: &mut State) -> Result<(), StateError> {
        self.frontier.open(state)
    }

    fn add(
        &mut self,
        groups: &mut Groups,
        next: &Contribution,
        record: &Record<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let time = next.span.first;
        if time < self.frontier.0 {
            cx.note_timing_dependence();
            return cx.late(record, next.summary.records);
        }
        let (start, last) = self.find_near(groups, &next.key, time, cx.state_mut())?;
        self.near.iter().try_for_each(|slot| groups.check(*slot, &next.summary, cx.state()))?;
        if groups.spec.needs_dry_run(cx) {
            groups.dry_run(&self.near, start, next, cx)?;
        }

        // Nothing can be refused from here on. Merge the neighbours into the session with the earliest start.
        let slot = groups.find(WindowedKey::group(start, &next.key), cx.state_mut())?;
        if !self.near.contains(&slot) {
            self.set_in_timeline(slot, true, cx.state_mut())?;
        }
        while let Some(other) = self.near.pop() {
            if other != slot {
                self.merge(groups, other, slot, last, cx)?;
            }
        }
        groups.add(slot, &next.summary, cx.state_mut())?;
        Ok(Group::ensure_timer(slot, &mut self.timers, cx.state_mut())?)
    }

    fn advance(&mut self, groups: &mut Groups, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        let watermark = cx.watermark().time;
        self.frontier.raise(late_before(watermark, self.grace), cx.state_mut())?;
        // A session can grow as long as a record within a gap of its end would be in time.
        let old = cx.old_sessions();
        // B5: before the switch, a session stays until it is known whether the old version's session went on.
        let open_from =
            self.frontier.0 - old.filter(|old| old.sent_before == Millis::MAX).map_or(self.gap, |old| old.gap);
        loop {
            let limit = cx.quota_left().clamp(1, SCAN_KEYS);
            let mut due = BTreeSet::from_iter(self.timers.due(cx.state_mut(), open_from - 1, limit)?);
            match due.first() {
                None => return Ok(advance_up_to(watermark, open_from, true)),
                Some((time, _)) if cx.quota_left() == 0 => return Ok(advance_up_to(watermark, *time, false)),
                Some(_) => {}
            }
            while cx.quota_left() > 0
                && let Some((time, stored)) = due.pop_first()
            {
                cx.spend_quota();
                let slot = groups.find_stored(&stored, cx.state_mut())?;
                self.timers.cancel(cx.state_mut(), time, &stored)?;
                let Some(session) = cx.state_mut().get_mut::<Group>(slot) else { continue };
                session.timer = None;
                let moved = (session.summary.time, stored);
                if moved.0 == time {
                    match old {
                        None => self.close(groups, slot, cx)?,
                        Some(old) => self.close_run(groups, WindowedKey::read(&moved.1), time, old, cx)?,
                    }
                    continue;
                }
                // The session has grown since its timer was set. Results must come in order of time, so it goes back
                // among the due timers if it ends before the last of them.
                Group::ensure_timer(slot, &mut self.timers, cx.state_mut())?;
                if due.last().is_some_and(|last| moved < *last) {
                    due.insert(moved);
                }
            }
        }
    }

    fn remove(
        &mut self,
        groups: &mut Groups,
        slot: CacheSlot,
        time: Millis,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        Group::cancel_timer(slot, &mut self.timers, cx.state_mut())?;
        self.set_in_timeline(slot, false, cx.state_mut())?;
        groups.delete(slot, time, cx)?.discard(&mut Pages::Stored(cx.state_mut()))
    }

    fn merge_in(
        &mut self,
        groups: &mut Groups,
        moved: &MovedGroup<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        // Unlike one record, a session can reach any number of others.
        let (WindowedKey { window: mut start, key, .. }, mut last) = (moved.windowed, moved.summary.time);
        let timeline = find_timeline(key, &mut self.key, cx.state_mut(), SortedTimes::decode)?;
        let starts = cx.state().get::<SortedTimes>(timeline).cloned().unwrap_or_default();
        let mut near = Vec::new();
        for other in starts.within(-FAR_FUTURE..=last + self.gap, &mut Pages::Stored(cx.state_mut()))? {
            let slot = groups.find(WindowedKey::group(other, key), cx.state_mut())?;
            let end = cx.state().get::<Group>(slot).map(|session| session.summary.time);
            if let Some(end) = end.filter(|end| end + self.gap >= moved.windowed.window) {
                (start, last) = (start.min(other), last.max(end));
                near.push(slot);
            }
        }
        let slot = groups.find(WindowedKey::group(start, key), cx.state_mut())?;
        if !near.contains(&slot) {
            self.set_in_timeline(slot, true, cx.state_mut())?;
        }
        for other in near.into_iter().filter(|other| *other != slot) {
            self.merge(groups, other, slot, last, cx)?;
        }
        groups.add(slot, &moved.summary, cx.state_mut())?;
        Ok(Group::ensure_timer(slot, &mut self.timers, cx.state_mut())?)
    }

    fn earliest_final(&mut self, state: &mut State) -> Result<Option<Millis>, StateError> {
        Ok(self.timers.due(state, Millis::MAX, 1)?.pop().map(|(time, _)| time))
    }
}
