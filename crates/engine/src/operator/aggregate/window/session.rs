//! Sessions. Each is stored under its start, which records that come in order leave alone, and has a timer.

use std::collections::BTreeSet;

use super::times::{Times, find_timeline};
use super::{FAR, Frontier, less_grace, passing};
use crate::operator::aggregate::Keeper;
use crate::operator::aggregate::codec::Place;
use crate::operator::aggregate::contribution::Contribution;
use crate::operator::aggregate::group::Group;
use crate::operator::aggregate::groups::Groups;
use crate::operator::aggregate::moving::Moved;
use crate::operator::aggregate::summary::{Keep, Pages};
use crate::operator::scan::SCAN_KEYS;
use crate::operator::{Advance, Context, Fault, Record};
use crate::state::{Slot, State, StateError, Timers};
use anabranch_types::Millis;

#[derive(Clone)]
pub struct Sessions {
    gap: Millis,
    grace: Millis,
    frontier: Frontier,
    timers: Timers,
    /// The sessions that the record at hand belongs to, latest first. They are over a gap apart, so two at most.
    near: Vec<Slot>,
    key: Vec<u8>,
}

impl Sessions {
    pub fn new(gap: Millis, grace: Millis) -> Self {
        let (timers, near, key) = Default::default();
        Self { gap, grace, frontier: Frontier(less_grace(Millis::MIN, grace)), timers, near, key }
    }

    /// Fills `near` for a record at `time`, and gives the start and the last time of the session that they would make.
    fn find_near(
        &mut self,
        groups: &mut Groups,
        key: &[u8],
        time: Millis,
        state: &mut State,
    ) -> Result<(Millis, Millis), Fault> {
        let timeline = find_timeline(key, &mut self.key, state, Times::decode)?;
        let starts = match state.get::<Times>(timeline) {
            None => [None; 2],
            Some(starts) if starts.has_pages() => {
                starts.clone().last_two(time + self.gap, &mut Pages::Stored(state))?
            }
            Some(starts) => starts.last_two(time + self.gap, &mut Pages::Absent)?,
        };
        self.near.clear();
        let (mut first, mut last) = (time, time);
        for start in starts.into_iter().flatten() {
            let slot = groups.find(Place::group(start, key), state)?;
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

    /// Enters the session in `slot` among its group's, or strikes it out.
    fn list(&mut self, slot: Slot, is_listed: bool, state: &mut State) -> Result<(), Fault> {
        let stored = state.key(slot).clone();
        let Place { window: start, key, .. } = Place::read(&stored);
        let timeline = find_timeline(key, &mut self.key, state, Times::decode)?;
        let mut starts = std::mem::take(state.get_or_put(timeline, Times::default));
        let pages = &mut Pages::Stored(state);
        if is_listed { starts.insert(start, pages) } else { starts.remove(start, pages) }?;
        if starts.is_empty() {
            state.take::<Times>(timeline);
        } else {
            *state.get_or_put(timeline, Times::default) = starts;
        }
        Ok(())
    }

    /// Deletes the session in `from`, and adds what it held to the one in `into`.
    fn merge(
        &mut self,
        groups: &mut Groups,
        from: Slot,
        into: Slot,
        time: Millis,
        cx: &mut Context<'_>,
    ) -> Result<(), Fault> {
        Group::unwatch(from, &mut self.timers, cx.state_mut())?;
        self.list(from, false, cx.state_mut())?;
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

impl Keeper for Sessions {
    fn open(&mut self, state: &mut State) -> Result<(), StateError> {
        self.frontier.open(state)
    }

    fn add(
        &mut self,
        groups: &mut Groups,
        next: &Contribution,
        record: &Record<'_>,
        cx: &mut Context<'_>,
    ) -> Result<(), Fault> {
        let time = next.span.first;
        if time < self.frontier.0 {
            return cx.late(record, next.summary.records);
        }
        let (start, last) = self.find_near(groups, &next.key, time, cx.state_mut())?;
        self.near.iter().try_for_each(|slot| groups.check(*slot, &next.summary, cx.state()))?;
        if groups.spec.needs_trial(cx) {
            groups.try_out(&self.near, start, next, cx)?;
        }

        let slot = groups.find(Place::group(start, &next.key), cx.state_mut())?;
        if !self.near.contains(&slot) {
            self.list(slot, true, cx.state_mut())?;
        }
        while let Some(other) = self.near.pop() {
            if other != slot {
                self.merge(groups, other, slot, last, cx)?;
            }
        }
        groups.add(slot, &next.summary, cx.state_mut())?;
        Ok(Group::watch(slot, &mut self.timers, cx.state_mut())?)
    }

    fn advance(&mut self, groups: &mut Groups, cx: &mut Context<'_>) -> Result<Advance, Fault> {
        let watermark = cx.watermark().time;
        self.frontier.raise(less_grace(watermark, self.grace), cx.state_mut())?;
        let open_from = self.frontier.0 - self.gap;
        loop {
            let limit = cx.turns_left().clamp(1, SCAN_KEYS);
            let mut due = BTreeSet::from_iter(self.timers.due(cx.state_mut(), open_from - 1, limit)?);
            match due.first() {
                None => return Ok(passing(watermark, open_from, true)),
                Some((time, _)) if cx.turns_left() == 0 => return Ok(passing(watermark, *time, false)),
                Some(_) => {}
            }
            while cx.turns_left() > 0
                && let Some((time, stored)) = due.pop_first()
            {
                cx.take_turn();
                let slot = groups.find_stored(&stored, cx.state_mut())?;
                self.timers.cancel(cx.state_mut(), time, &stored)?;
                let Some(session) = cx.state_mut().get_mut::<Group>(slot) else { continue };
                session.timer = None;
                let moved = (session.summary.time, stored);
                if moved.0 == time {
                    self.list(slot, false, cx.state_mut())?;
                    groups.close(slot, cx)?;
                    continue;
                }
                // The session has grown. It may still be due before others that were found with it.
                Group::watch(slot, &mut self.timers, cx.state_mut())?;
                if due.last().is_some_and(|last| moved < *last) {
                    due.insert(moved);
                }
            }
        }
    }

    fn remove(&mut self, groups: &mut Groups, slot: Slot, time: Millis, cx: &mut Context<'_>) -> Result<(), Fault> {
        Group::unwatch(slot, &mut self.timers, cx.state_mut())?;
        self.list(slot, false, cx.state_mut())?;
        groups.delete(slot, time, cx)?.discard(&mut Pages::Stored(cx.state_mut()))
    }

    fn merge_in(&mut self, groups: &mut Groups, moved: &Moved<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        // Unlike one record, a session can reach any number of others.
        let (Place { window: mut start, key, .. }, mut last) = (moved.place, moved.summary.time);
        let timeline = find_timeline(key, &mut self.key, cx.state_mut(), Times::decode)?;
        let starts = cx.state().get::<Times>(timeline).cloned().unwrap_or_default();
        let mut near = Vec::new();
        for other in starts.within(-FAR..=last + self.gap, &mut Pages::Stored(cx.state_mut()))? {
            let slot = groups.find(Place::group(other, key), cx.state_mut())?;
            let end = cx.state().get::<Group>(slot).map(|session| session.summary.time);
            if let Some(end) = end.filter(|end| end + self.gap >= moved.place.window) {
                (start, last) = (start.min(other), last.max(end));
                near.push(slot);
            }
        }
        let slot = groups.find(Place::group(start, key), cx.state_mut())?;
        if !near.contains(&slot) {
            self.list(slot, true, cx.state_mut())?;
        }
        for other in near.into_iter().filter(|other| *other != slot) {
            self.merge(groups, other, slot, last, cx)?;
        }
        groups.add(slot, &moved.summary, cx.state_mut())?;
        Ok(Group::watch(slot, &mut self.timers, cx.state_mut())?)
    }

    fn earliest_final(&mut self, state: &mut State) -> Result<Option<Millis>, StateError> {
        Ok(self.timers.due(state, Millis::MAX, 1)?.pop().map(|(time, _)| time))
    }
}
