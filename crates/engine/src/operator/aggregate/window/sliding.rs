//! Sliding windows.
//!
//! The records of one group and time are a **slice**, which also stands for the window that ends there. Each group has
//! one running sum, of the window that gave its last result. It is moved to another by adding and subtracting the slices
//! in which the two differ, so from one window to the next a slice is added once and subtracted once.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::times::{Times, find_timeline};
use super::{FAR, Frontier, less_grace, passing};
use crate::operator::aggregate::Keeper;
use crate::operator::aggregate::codec::{EMITTED_TO, GROUPS, Place, load, put, save, take};
use crate::operator::aggregate::contribution::Contribution;
use crate::operator::aggregate::group::Group;
use crate::operator::aggregate::groups::Groups;
use crate::operator::aggregate::moving::Moved;
use crate::operator::aggregate::results::Bounds;
use crate::operator::aggregate::summary::{Call, Keep, Pages, Summary};
use crate::operator::scan::{SCAN_KEYS, rest_from};
use crate::operator::{Advance, Context, Fault, Record};
use crate::state::{Slot, State, StateError, Stored};
use anabranch_types::Millis;

/// What is stored for a group beside its slices.
struct Timeline {
    running: Running,
    /// The times of records whose updates are yet to be emitted. There are none when an epoch is sealed.
    pending: Vec<Millis>,
    calls: Arc<[Call]>,
}

#[derive(Default)]
struct Running {
    times: Times,
    /// Of the slices that the window at `end` covers.
    sum: Summary,
    end: Millis,
    era: u32,
}

impl Timeline {
    fn new(running: Running, calls: &Arc<[Call]>) -> Self {
        Self { running, pending: Vec::new(), calls: calls.clone() }
    }

    fn get_mut<'s>(slot: Slot, calls: &Arc<[Call]>, state: &'s mut State) -> &'s mut Self {
        state.get_or_put(slot, || {
            Self::new(Running { times: Times::default(), sum: Summary::empty(calls), end: -FAR, era: 0 }, calls)
        })
    }

    fn decode(input: &mut &[u8], calls: &Arc<[Call]>) -> Option<Self> {
        let (times, sum, (end, era)) = (Times::decode(input)?, Summary::decoded(calls, input)?, take(input)?);
        Some(Self::new(Running { times, sum, end, era }, calls))
    }
}

impl Stored for Timeline {
    fn encode(&self, out: &mut Vec<u8>) {
        self.running.times.encode(out);
        self.running.sum.encode(&self.calls, out);
        put(&(self.running.end, self.running.era), out);
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.running.times.size_bytes() + self.running.sum.size_bytes()
    }
}

#[derive(Clone)]
pub struct Sliding {
    size: Millis,
    grace: Millis,
    frontier: Frontier,
    /// The windows before this key have given their last result. It is stored, since their slices outlive them.
    emitted_to: Vec<u8>,
    /// No slice is stored before this key.
    freed_to: Vec<u8>,
    /// Timelines with updates to emit.
    pending: Vec<Slot>,
    key: Vec<u8>,
}

impl Sliding {
    pub fn new(size: Millis, grace: Millis) -> Self {
        let first = less_grace(Millis::MIN, grace);
        let (emitted_to, freed_to) = (Place::before(first), Place::before(first - size));
        Self { size, grace, frontier: Frontier(first), emitted_to, freed_to, pending: Vec::new(), key: Vec::new() }
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Emits the row of each window that covers a new record.
    pub fn flush(&mut self, groups: &mut Groups, cx: &mut Context<'_>) -> Result<(), Fault> {
        for slot in std::mem::take(&mut self.pending) {
            let stored = cx.state().key(slot).clone();
            let timeline = Timeline::get_mut(slot, &groups.spec.calls, cx.state_mut());
            let (mut running, mut times) =
                (std::mem::take(&mut timeline.running), std::mem::take(&mut timeline.pending));
            times.sort_unstable();
            let (key, mut from) = (&stored[1..], Millis::MIN);
            for time in times {
                for end in
                    running.times.within(from.max(time)..=time + self.size, &mut Pages::Stored(cx.state_mut()))?
                {
                    self.gather(groups, &mut running, Place::group(end, key), cx.state_mut())?;
                    let slice = groups.find(Place::group(end, key), cx.state_mut())?;
                    groups.results.emit_row(slice, key, Some(self.bounds(end)), end, cx)?;
                }
                from = time + self.size + 1;
            }
            Timeline::get_mut(slot, &groups.spec.calls, cx.state_mut()).running = running;
        }
        Ok(())
    }

    /// Emits the row of the window under `stored` once more, if it has one.
    pub fn emit_again(&mut self, groups: &mut Groups, stored: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
        let (place, slice) = (Place::read(stored), groups.find_stored(stored, cx.state_mut())?);
        // The slices that a closed window covered may be gone.
        if stored < &self.emitted_to[..] || !cx.state().get::<Group>(slice).is_some_and(|slice| slice.emitted) {
            return Ok(());
        }
        let (slot, mut running) = self.borrow(groups, place.key, cx.state_mut())?;
        self.gather(groups, &mut running, place, cx.state_mut())?;
        Timeline::get_mut(slot, &groups.spec.calls, cx.state_mut()).running = running;
        groups.results.emit_row(slice, place.key, Some(self.bounds(place.window)), place.window, cx)
    }

    fn bounds(&self, end: Millis) -> Bounds {
        Bounds { start: end - self.size, end, last_instant: end }
    }

    fn covered(&self, end: Millis) -> RangeInclusive<Millis> {
        end - self.size..=end
    }

    /// Moves the running sum to the window at `place`, and begins that window's result.
    fn gather(
        &self,
        groups: &mut Groups,
        running: &mut Running,
        place: Place<'_>,
        state: &mut State,
    ) -> Result<(), Fault> {
        let only_in = |end: Millis, other: Millis| match end < other {
            true => end - self.size..=end.min(other - self.size - 1),
            false => (end - self.size).max(other + 1)..=end,
        };
        let (old, new) = (std::mem::replace(&mut running.end, place.window), place.window);
        for (range, enters) in [(only_in(old, new), false), (only_in(new, old), true)] {
            for time in running.times.within(range, &mut Pages::Stored(state))? {
                let slot = groups.find(Place::group(time, place.key), state)?;
                let Some(slice) = state.get::<Group>(slot).map(|slice| slice.summary.clone()) else { continue };
                let (sum, calls, pages) = (&mut running.sum, &groups.spec.calls, &mut Pages::Stored(state));
                if enters { sum.add(&slice, calls, Keep::All, pages) } else { sum.subtract(&slice, calls, pages) }?;
            }
        }
        groups.results.gather(&running.sum, &mut Pages::Stored(state))
    }

    /// Takes the running sum of the group `key` out of its timeline, to be given back.
    fn borrow(&mut self, groups: &Groups, key: &[u8], state: &mut State) -> Result<(Slot, Running), Fault> {
        let calls = &groups.spec.calls;
        let slot = find_timeline(key, &mut self.key, state, |input| Timeline::decode(input, calls))?;
        let mut running = std::mem::take(&mut Timeline::get_mut(slot, calls, state).running);
        let era = std::mem::replace(&mut running.era, groups.eras.now);
        groups.eras.renew(&mut running.sum, era, calls, &mut Pages::Stored(state))?;
        Ok((slot, running))
    }

    /// Emits the final results of some windows before the key `to`.
    fn close(&mut self, groups: &mut Groups, to: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
        let limit = cx.turns_left().min(SCAN_KEYS);
        let keys =
            if groups.spec.emits_updates { Vec::new() } else { cx.state_mut().keys(&self.emitted_to, to, limit)? };
        for place in keys.iter().map(|stored| Place::read(stored)) {
            cx.take_turn();
            let (slot, mut running) = self.borrow(groups, place.key, cx.state_mut())?;
            self.gather(groups, &mut running, place, cx.state_mut())?;
            Timeline::get_mut(slot, &groups.spec.calls, cx.state_mut()).running = running;
            groups.results.emit_final(place.key, self.bounds(place.window), cx)?;
        }
        self.emitted_to = rest_from(&keys, limit).unwrap_or_else(|| to.to_vec());
        Ok(save(cx.state_mut(), EMITTED_TO, &self.emitted_to)?)
    }

    fn add_to_slice(
        &mut self,
        groups: &Groups,
        slice: Slot,
        summary: &Summary,
        state: &mut State,
    ) -> Result<(), Fault> {
        let stored = state.key(slice).clone();
        let Place { window: time, key, .. } = Place::read(&stored);
        let (is_new, calls) = (state.get::<Group>(slice).is_none(), &groups.spec.calls);
        groups.edit(slice, state, |own, pages| own.add(summary, calls, Keep::All, pages))?;
        let (slot, mut running) = self.borrow(groups, key, state)?;
        if is_new {
            running.times.insert(time, &mut Pages::Stored(state))?;
        }
        if self.covered(running.end).contains(&time) {
            running.sum.add(summary, calls, Keep::All, &mut Pages::Stored(state))?;
        }
        let timeline = Timeline::get_mut(slot, calls, state);
        timeline.running = running;
        if groups.spec.emits_updates {
            self.pending.extend(timeline.pending.is_empty().then_some(slot));
            // A slice that has moved here can be older than any open window.
            timeline.pending.push(time.max(self.frontier.0));
        }
        Ok(())
    }

    /// Takes the slice at `place`, which has been deleted, out of its group's timeline.
    fn forget(&mut self, groups: &Groups, place: Place<'_>, slice: &Summary, state: &mut State) -> Result<(), Fault> {
        let calls = &groups.spec.calls;
        let (slot, mut running) = self.borrow(groups, place.key, state)?;
        let pages = &mut Pages::Stored(state);
        if self.covered(running.end).contains(&place.window) {
            running.sum.subtract(slice, calls, pages)?;
        }
        slice.discard(pages)?;
        running.times.remove(place.window, pages)?;
        if running.times.is_empty() {
            state.take::<Timeline>(slot);
        } else {
            Timeline::get_mut(slot, calls, state).running = running;
        }
        Ok(())
    }

    /// Deletes some of the slices before the key `to`.
    fn free(&mut self, groups: &mut Groups, to: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
        let limit = cx.turns_left().min(SCAN_KEYS);
        let keys = cx.state_mut().keys(&self.freed_to, to, limit)?;
        if !keys.is_empty() {
            self.flush(groups, cx)?;
        }
        for stored in &keys {
            cx.take_turn();
            let (place, state) = (Place::read(stored), cx.state_mut());
            let slot = groups.find_stored(stored, state)?;
            let Some(slice) = state.take::<Group>(slot) else { continue };
            self.forget(groups, place, &slice.summary, state)?;
            if slice.emitted && cx.has_consumers() {
                groups.results.retire(place.key, self.bounds(place.window), cx)?;
            }
        }
        self.freed_to = rest_from(&keys, limit).unwrap_or_else(|| to.to_vec());
        Ok(())
    }
}

impl Keeper for Sliding {
    fn open(&mut self, state: &mut State) -> Result<(), StateError> {
        if let Some(stored) = load(state, EMITTED_TO)? {
            self.emitted_to = stored;
        }
        self.frontier.open(state)
    }

    fn add(
        &mut self,
        groups: &mut Groups,
        next: &Contribution,
        record: &Record<'_>,
        cx: &mut Context<'_>,
    ) -> Result<(), Fault> {
        let (time, state) = (next.span.first, cx.state_mut());
        if time < self.frontier.0 {
            return cx.late(record, next.summary.records);
        }
        let slice = groups.find(Place::group(time, &next.key), state)?;
        groups.check(slice, &next.summary, state)?;

        self.add_to_slice(groups, slice, &next.summary, state)
    }

    fn advance(&mut self, groups: &mut Groups, cx: &mut Context<'_>) -> Result<Advance, Fault> {
        let watermark = cx.watermark().time;
        self.frontier.raise(less_grace(watermark, self.grace), cx.state_mut())?;
        let closed_to = Place::before(self.frontier.0);
        loop {
            let earliest = Place::read(&self.emitted_to).window;
            let needed_from = Place::before(earliest - self.size);
            let done = self.freed_to >= needed_from && self.emitted_to >= closed_to;
            if done || cx.turns_left() == 0 {
                return Ok(passing(watermark, earliest, done));
            } else if self.freed_to < needed_from {
                self.free(groups, &needed_from, cx)?;
            } else {
                self.close(groups, &closed_to, cx)?;
            }
        }
    }

    fn remove(&mut self, groups: &mut Groups, slot: Slot, time: Millis, cx: &mut Context<'_>) -> Result<(), Fault> {
        self.flush(groups, cx)?;
        let stored = cx.state().key(slot).clone();
        // The row of a window that has closed stays.
        groups.get_mut(slot, cx.state_mut()).emitted &= *stored >= *self.emitted_to;
        let slice = groups.delete(slot, time, cx)?;
        self.forget(groups, Place::read(&stored), &slice, cx.state_mut())
    }

    fn merge_in(&mut self, groups: &mut Groups, moved: &Moved<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        self.freed_to = std::mem::take(&mut self.freed_to).min(Place::before(moved.place.window));
        let slice = groups.find(moved.place, cx.state_mut())?;
        self.add_to_slice(groups, slice, &moved.summary, cx.state_mut())
    }

    fn earliest_final(&mut self, state: &mut State) -> Result<Option<Millis>, StateError> {
        Ok(state.keys(&self.emitted_to, &[GROUPS + 1], 1)?.pop().map(|stored| Place::read(&stored).window))
    }
}
