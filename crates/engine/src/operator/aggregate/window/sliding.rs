//! Sliding windows.
//!
//! The records of one group with the same time form a **slice**, which also stands for the window that ends at that
//! time. Each group has one running sum, for the window that gave its last result. The sum moves to another window by
//! adding and subtracting the slices in which the two differ. So as windows close in order, each slice is added once
//! and subtracted once.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::times::{SortedTimes, find_timeline};
use super::{FAR_FUTURE, Frontier, advance_up_to, late_before};
use crate::operator::aggregate::WindowStrategy;
use crate::operator::aggregate::codec::{EMITTED_TO, GROUPS, WindowedKey, load, put, save, take};
use crate::operator::aggregate::contribution::Contribution;
use crate::operator::aggregate::group::Group;
use crate::operator::aggregate::groups::Groups;
use crate::operator::aggregate::handover::MovedGroup;
use crate::operator::aggregate::results::WindowBounds;
use crate::operator::aggregate::summary::{CompiledCall, Keep, Pages, Summary};
use crate::operator::scan::{SCAN_KEYS, rest_from};
use crate::operator::{Advance, OperatorContext, OperatorError, Record};
use crate::state::{CacheSlot, State, StateError, Stored};
use anabranch_types::Millis;

/// What is stored for a group beside its slices.
struct Timeline {
    running: RunningSum,
    /// The times of records whose updates are yet to be emitted. There are none when an epoch is sealed.
    pending: Vec<Millis>,
    calls: Arc<[CompiledCall]>,
}

/// The times of a group's slices, and the sum for one of its windows.
#[derive(Default)]
struct RunningSum {
    times: SortedTimes,
    /// The sum of the slices that the window at `end` covers.
    sum: Summary,
    end: Millis,
    fields_version: u32,
}

impl Timeline {
    fn new(running: RunningSum, calls: &Arc<[CompiledCall]>) -> Self {
        Self { running, pending: Vec::new(), calls: calls.clone() }
    }

    fn get_mut<'s>(slot: CacheSlot, calls: &Arc<[CompiledCall]>, state: &'s mut State) -> &'s mut Self {
        state.get_or_put(slot, || {
            Self::new(
                RunningSum {
                    times: SortedTimes::default(),
                    sum: Summary::empty(calls),
                    end: -FAR_FUTURE,
                    fields_version: 0,
                },
                calls,
            )
        })
    }

    fn decode(input: &mut &[u8], calls: &Arc<[CompiledCall]>) -> Option<Self> {
        let (times, sum, (end, fields_version)) =
            (SortedTimes::decode(input)?, Summary::decoded(calls, input)?, take(input)?);
        Some(Self::new(RunningSum { times, sum, end, fields_version }, calls))
    }
}

impl Stored for Timeline {
    fn encode(&self, out: &mut Vec<u8>) {
        self.running.times.encode(out);
        self.running.sum.encode(&self.calls, out);
        put(&(self.running.end, self.running.fields_version), out);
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
    /// The windows before this key have given their last result. This is stored, because a closed window's slice stays
    /// for as long as later windows cover it.
    emitted_to: Vec<u8>,
    /// No slice is stored before this key.
    freed_to: Vec<u8>,
    /// Timelines with updates to emit.
    pending: Vec<CacheSlot>,
    key: Vec<u8>,
}

impl Sliding {
    pub fn new(size: Millis, grace: Millis) -> Self {
        let first = late_before(Millis::MIN, grace);
        let (emitted_to, freed_to) = (WindowedKey::before(first), WindowedKey::before(first - size));
        Self { size, grace, frontier: Frontier(first), emitted_to, freed_to, pending: Vec::new(), key: Vec::new() }
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Emits the row of each window that covers a new record.
    pub fn flush(&mut self, groups: &mut Groups, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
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
                    self.gather(groups, &mut running, WindowedKey::group(end, key), cx.state_mut())?;
                    let slice = groups.find(WindowedKey::group(end, key), cx.state_mut())?;
                    groups.results.emit_row(slice, key, Some(self.bounds(end)), end, cx)?;
                }
                from = time + self.size + 1;
            }
            Timeline::get_mut(slot, &groups.spec.calls, cx.state_mut()).running = running;
        }
        Ok(())
    }

    /// Emits the row of the window under `stored` once more, if it has one.
    pub fn emit_again(
        &mut self,
        groups: &mut Groups,
        stored: &[u8],
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let (windowed, slice) = (WindowedKey::read(stored), groups.find_stored(stored, cx.state_mut())?);
        // The slices that a closed window covered may be gone.
        if stored < &self.emitted_to[..] || !cx.state().get::<Group>(slice).is_some_and(|slice| slice.emitted) {
            return Ok(());
        }
        let (slot, mut running) = self.take_running_sum(groups, windowed.key, cx.state_mut())?;
        self.gather(groups, &mut running, windowed, cx.state_mut())?;
        Timeline::get_mut(slot, &groups.spec.calls, cx.state_mut()).running = running;
        groups.results.emit_row(slice, windowed.key, Some(self.bounds(windowed.window)), windowed.window, cx)
    }

    fn bounds(&self, end: Millis) -> WindowBounds {
        WindowBounds { start: end - self.size, end, last_instant: end }
    }

    fn covered(&self, end: Millis) -> RangeInclusive<Millis> {
        end - self.size..=end
    }

    /// Moves the running sum to the window at `windowed`, and begins that window's result.
    fn gather(
        &self,
        groups: &mut Groups,
        running: &mut RunningSum,
        windowed: WindowedKey<'_>,
        state: &mut State,
    ) -> Result<(), OperatorError> {
        // The times that the window at `end` covers and the window at `other` does not.
        let only_in = |end: Millis, other: Millis| match end < other {
            true => end - self.size..=end.min(other - self.size - 1),
            false => (end - self.size).max(other + 1)..=end,
        };
        let (old, new) = (std::mem::replace(&mut running.end, windowed.window), windowed.window);
        for (range, enters) in [(only_in(old, new), false), (only_in(new, old), true)] {
            for time in running.times.within(range, &mut Pages::Stored(state))? {
                let slot = groups.find(WindowedKey::group(time, windowed.key), state)?;
                let Some(slice) = state.get::<Group>(slot).map(|slice| slice.summary.clone()) else { continue };
                let (sum, calls, pages) = (&mut running.sum, &groups.spec.calls, &mut Pages::Stored(state));
                if enters { sum.add(&slice, calls, Keep::All, pages) } else { sum.subtract(&slice, calls, pages) }?;
            }
        }
        groups.results.gather(&running.sum, &mut Pages::Stored(state))
    }

    /// Takes the running sum of the group `key` out of its timeline. The caller must put it back.
    fn take_running_sum(
        &mut self,
        groups: &Groups,
        key: &[u8],
        state: &mut State,
    ) -> Result<(CacheSlot, RunningSum), OperatorError> {
        let calls = &groups.spec.calls;
        let slot = find_timeline(key, &mut self.key, state, |input| Timeline::decode(input, calls))?;
        let mut running = std::mem::take(&mut Timeline::get_mut(slot, calls, state).running);
        let fields_version = std::mem::replace(&mut running.fields_version, groups.field_history.version);
        groups.field_history.upgrade(&mut running.sum, fields_version, calls, &mut Pages::Stored(state))?;
        Ok((slot, running))
    }

    /// Emits the final results of some windows before the key `to`.
    fn close(&mut self, groups: &mut Groups, to: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let limit = cx.quota_left().min(SCAN_KEYS);
        let keys =
            if groups.spec.emits_updates { Vec::new() } else { cx.state_mut().keys(&self.emitted_to, to, limit)? };
        for windowed in keys.iter().map(|stored| WindowedKey::read(stored)) {
            cx.spend_quota();
            let (slot, mut running) = self.take_running_sum(groups, windowed.key, cx.state_mut())?;
            self.gather(groups, &mut running, windowed, cx.state_mut())?;
            Timeline::get_mut(slot, &groups.spec.calls, cx.state_mut()).running = running;
            groups.results.emit_final(windowed.key, self.bounds(windowed.window), cx)?;
        }
        self.emitted_to = rest_from(&keys, limit).unwrap_or_else(|| to.to_vec());
        Ok(save(cx.state_mut(), EMITTED_TO, &self.emitted_to)?)
    }

    fn add_to_slice(
        &mut self,
        groups: &Groups,
        slice: CacheSlot,
        summary: &Summary,
        state: &mut State,
    ) -> Result<(), OperatorError> {
        let stored = state.key(slice).clone();
        let WindowedKey { window: time, key, .. } = WindowedKey::read(&stored);
        let (is_new, calls) = (state.get::<Group>(slice).is_none(), &groups.spec.calls);
        groups.edit(slice, state, |own, pages| own.add(summary, calls, Keep::All, pages))?;
        let (slot, mut running) = self.take_running_sum(groups, key, state)?;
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

    /// Takes the slice at `windowed`, which has been deleted, out of its group's timeline.
    fn forget(
        &mut self,
        groups: &Groups,
        windowed: WindowedKey<'_>,
        slice: &Summary,
        state: &mut State,
    ) -> Result<(), OperatorError> {
        let calls = &groups.spec.calls;
        let (slot, mut running) = self.take_running_sum(groups, windowed.key, state)?;
        let pages = &mut Pages::Stored(state);
        if self.covered(running.end).contains(&windowed.window) {
            running.sum.subtract(slice, calls, pages)?;
        }
        slice.discard(pages)?;
        running.times.remove(windowed.window, pages)?;
        if running.times.is_empty() {
            state.take::<Timeline>(slot);
        } else {
            Timeline::get_mut(slot, calls, state).running = running;
        }
        Ok(())
    }

    /// Deletes some of the slices before the key `to`.
    fn free(&mut self, groups: &mut Groups, to: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let limit = cx.quota_left().min(SCAN_KEYS);
        let keys = cx.state_mut().keys(&self.freed_to, to, limit)?;
        // Pending updates may still need the slices that are about to go.
        if !keys.is_empty() {
            self.flush(groups, cx)?;
        }
        for stored in &keys {
            cx.spend_quota();
            let (windowed, state) = (WindowedKey::read(stored), cx.state_mut());
            let slot = groups.find_stored(stored, state)?;
            let Some(slice) = state.take::<Group>(slot) else { continue };
            self.forget(groups, windowed, &slice.summary, state)?;
            if slice.emitted && cx.wants_retirements() {
                groups.results.retire(windowed.key, self.bounds(windowed.window), cx)?;
            }
        }
        self.freed_to = rest_from(&keys, limit).unwrap_or_else(|| to.to_vec());
        Ok(())
    }
}

impl WindowStrategy for Sliding {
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
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let (time, state) = (next.span.first, cx.state_mut());
        if time < self.frontier.0 {
            cx.note_timing_dependence();
            return cx.late(record, next.summary.records);
        }
        let slice = groups.find(WindowedKey::group(time, &next.key), state)?;
        groups.check(slice, &next.summary, state)?;

        self.add_to_slice(groups, slice, &next.summary, state)
    }

    fn advance(&mut self, groups: &mut Groups, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        let watermark = cx.watermark().time;
        self.frontier.raise(late_before(watermark, self.grace), cx.state_mut())?;
        let closed_to = WindowedKey::before(self.frontier.0);
        loop {
            let earliest = WindowedKey::read(&self.emitted_to).window;
            let needed_from = WindowedKey::before(earliest - self.size);
            let done = self.freed_to >= needed_from && self.emitted_to >= closed_to;
            if done || cx.quota_left() == 0 {
                return Ok(advance_up_to(watermark, earliest, done));
            } else if self.freed_to < needed_from {
                self.free(groups, &needed_from, cx)?;
            } else {
                self.close(groups, &closed_to, cx)?;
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
        self.flush(groups, cx)?;
        let stored = cx.state().key(slot).clone();
        // The row of a window that has closed stays.
        groups.get_mut(slot, cx.state_mut()).emitted &= *stored >= *self.emitted_to;
        let slice = groups.delete(slot, time, cx)?;
        self.forget(groups, WindowedKey::read(&stored), &slice, cx.state_mut())
    }

    fn merge_in(
        &mut self,
        groups: &mut Groups,
        moved: &MovedGroup<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        self.freed_to = std::mem::take(&mut self.freed_to).min(WindowedKey::before(moved.windowed.window));
        let slice = groups.find(moved.windowed, cx.state_mut())?;
        self.add_to_slice(groups, slice, &moved.summary, cx.state_mut())
    }

    fn earliest_final(&mut self, state: &mut State) -> Result<Option<Millis>, StateError> {
        Ok(state.keys(&self.emitted_to, &[GROUPS + 1], 1)?.pop().map(|stored| WindowedKey::read(&stored).window))
    }
}
