//! Tumbling and hopping windows. Groups are stored by window and then by key, so closing windows is one scan.
//!
//! Under `emit: updates`, a record is added to each of its windows, because each gives a result at once.
//!
//! Under `emit: final`, a record in several windows is added only to a **slice**: the records of its group that have
//! the same windows. As windows close, a running sum is carried from each window to the next. A slice enters that sum
//! at its first window, and leaves the sum after its last. So a record is stored once, however many windows cover it.

use super::{Frontier, Grid, WindowRange, advance_up_to};
use crate::operator::aggregate::WindowStrategy;
use crate::operator::aggregate::codec::{GROUPS, HAS_SLICES, WindowPhase, WindowedKey, load, save};
use crate::operator::aggregate::contribution::Contribution;
use crate::operator::aggregate::group::Group;
use crate::operator::aggregate::groups::Groups;
use crate::operator::aggregate::handover::MovedGroup;
use crate::operator::aggregate::summary::{Keep, Pages, Summary};
use crate::operator::scan::{SCAN_KEYS, rest_from};
use crate::operator::{Advance, OperatorContext, OperatorError, Record};
use crate::state::{CacheSlot, State, StateError};
use anabranch_types::Millis;

#[derive(Clone)]
pub struct Fixed {
    grid: Grid,
    emits_updates: bool,
    /// The first window that is open.
    frontier: Frontier,
    /// Nothing is stored before this key.
    closed_to: Vec<u8>,
    has_slices: bool,
    /// After an edit to `emit: updates`: the slices from this key on have yet to be added to each of their windows.
    spread_to: Option<Vec<u8>>,
    slots: Vec<CacheSlot>,
    /// The last window that a record was added to alone, and how the keys of its groups begin.
    last: (Millis, Vec<u8>),
}

/// Why a scan goes through the windows.
#[derive(Clone, Copy)]
enum ScanPurpose {
    Close,
    Spread,
}

impl Fixed {
    pub fn new(grid: Grid, emits_updates: bool) -> Self {
        let first = grid.first_open(Millis::MIN);
        let (frontier, closed_to) = (Frontier(first), WindowedKey::before(first));
        Self {
            grid,
            emits_updates,
            frontier,
            closed_to,
            has_slices: false,
            spread_to: None,
            slots: Vec::new(),
            last: (Millis::MIN, Vec::new()),
        }
    }

    /// How the stored key of the next record is likely to begin.
    pub fn last_prefix(&self) -> Option<&[u8]> {
        Some(&self.last.1[..]).filter(|prefix| !prefix.is_empty())
    }

    fn add_to_slice(
        &mut self,
        groups: &mut Groups,
        span: WindowRange,
        next: &Contribution,
        state: &mut State,
    ) -> Result<(), OperatorError> {
        let windowed =
            WindowedKey { window: span.first, phase: WindowPhase::Entering { last: span.last }, key: &next.key };
        let slot = groups.find(windowed, state)?;
        groups.check(slot, &next.summary, state)?;
        if !std::mem::replace(&mut self.has_slices, true) {
            save(state, HAS_SLICES, &true)?;
        }
        groups.add(slot, &next.summary, state)
    }

    /// Closes or spreads some of the keys in `from..to`, and returns the key to go on from.
    fn sweep(
        &self,
        groups: &mut Groups,
        from: &[u8],
        to: &[u8],
        purpose: ScanPurpose,
        cx: &mut OperatorContext<'_>,
    ) -> Result<Vec<u8>, OperatorError> {
        let (mut from, mut to) = (from.to_vec(), to.to_vec());
        if self.has_slices {
            // Dealing with one phase stores keys for later phases, so a scan must end with its own phase or it would
            // miss them.
            let Some(first) = cx.state_mut().keys(&from, &to, 1)?.pop() else { return Ok(to) };
            (from, to) = (first.to_vec(), first.iter().copied().take(WindowedKey::PHASE_BYTES).collect());
            to.last_mut().into_iter().for_each(|phase| *phase = phase.saturating_add(1));
        }
        let limit = cx.quota_left().min(SCAN_KEYS);
        let keys = cx.state_mut().keys(&from, &to, limit)?;
        for stored in &keys {
            cx.spend_quota();
            let (slot, windowed) = (groups.find_stored(stored, cx.state_mut())?, WindowedKey::read(stored));
            match windowed.phase {
                WindowPhase::Entering { last } => enter(groups, slot, windowed, last, cx.state_mut())?,
                WindowPhase::Group => self.process_group(groups, slot, windowed, purpose, cx)?,
                WindowPhase::Leaving { .. } => leave(groups, slot, self.next_of(windowed), cx.state_mut())?,
            }
        }
        Ok(rest_from(&keys, limit).unwrap_or(to))
    }

    /// Closes one group, or adds the carried slices to it. Then hands the carried sum on to the next window.
    fn process_group(
        &self,
        groups: &mut Groups,
        slot: CacheSlot,
        windowed: WindowedKey<'_>,
        purpose: ScanPurpose,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let (spec, state) = (&*groups.spec, cx.state_mut());
        let carried = state.get::<Group>(slot).is_some_and(|group| group.carried.is_some());
        let Some(mut carried) = carried.then(|| groups.get_mut(slot, state).carried.take()).flatten() else {
            return match purpose {
                ScanPurpose::Close if self.grid.exists(windowed.window) => {
                    groups.close(slot, cx)?;
                    // Under `emit: updates` the slot may still be listed as pending, so it must stay valid.
                    if !self.emits_updates {
                        cx.state_mut().release(slot);
                    }
                    Ok(())
                }
                ScanPurpose::Close => discard(slot, state),
                ScanPurpose::Spread => Ok(()),
            };
        };
        match purpose {
            _ if !self.grid.exists(windowed.window) => discard(slot, state)?,
            ScanPurpose::Spread => {
                let time = groups.edit(slot, state, |own, pages| {
                    own.add(&carried, &spec.calls, Keep::Best, pages).map(|()| own.time)
                })?;
                groups.mark_pending(slot, time, state);
                groups.emit_update(slot, cx)?;
            }
            ScanPurpose::Close => {
                // The group's own records belong to this window only, so they join the carried sum just for the result.
                let own = std::mem::take(&mut groups.get_mut(slot, state).summary);
                state.take::<Group>(slot);
                let pages = &mut Pages::Stored(state);
                carried.add(&own, &spec.calls, Keep::All, pages)?;
                groups.results.gather(&carried, pages)?;
                carried.subtract(&own, &groups.spec.calls, pages)?;
                own.discard(pages)?;
                groups.results.emit_final(windowed.key, self.grid.bounds(windowed.window), cx)?;
            }
        }
        let (state, next) = (cx.state_mut(), self.next_of(windowed));
        let next = groups.find(next, state)?;
        // The next window only has a carried sum already if `emit` was edited back while slices were being spread.
        if let Some(other) = groups.get_mut(next, state).carried.take() {
            carried.add(&other, &groups.spec.calls, Keep::All, &mut Pages::Stored(state))?;
            other.discard(&mut Pages::Stored(state))?;
        }
        groups.get_mut(next, state).carried = Some(carried);
        Ok(())
    }

    fn next_of<'k>(&self, windowed: WindowedKey<'k>) -> WindowedKey<'k> {
        WindowedKey::group(windowed.window + self.grid.every, windowed.key)
    }
}

fn discard(slot: CacheSlot, state: &mut State) -> Result<(), OperatorError> {
    state.take::<Group>(slot).map_or(Ok(()), |group| group.summary.discard(&mut Pages::Stored(state)))
}

/// Adds the slice in `slot` to the carried sum of its first window, and stores the slice under its `last` window, where
/// it will leave.
fn enter(
    groups: &mut Groups,
    slot: CacheSlot,
    windowed: WindowedKey<'_>,
    last: Millis,
    state: &mut State,
) -> Result<(), OperatorError> {
    let Some(slice) = state.take::<Group>(slot) else { return Ok(()) };
    let first = groups.find(WindowedKey::group(windowed.window, windowed.key), state)?;
    let leaving = groups.find(
        WindowedKey { window: last, phase: WindowPhase::Leaving { first: windowed.window }, ..windowed },
        state,
    )?;
    let calls = &groups.spec.calls;
    let mut carried = groups.get_mut(first, state).carried.take().unwrap_or_else(|| Summary::empty(calls).into());
    carried.add(&slice.summary, calls, Keep::All, &mut Pages::Stored(state))?;
    groups.get_mut(first, state).carried = Some(carried);
    if state.get::<Group>(leaving).is_none() {
        state.put(leaving, *slice);
        return Ok(());
    }
    groups.edit(leaving, state, |earlier, pages| {
        earlier.add(&slice.summary, calls, Keep::All, pages)?;
        slice.summary.discard(pages)
    })
}

/// Takes the slice in `slot` out of what is carried to the group at `next`.
fn leave(groups: &mut Groups, slot: CacheSlot, next: WindowedKey<'_>, state: &mut State) -> Result<(), OperatorError> {
    let Some(slice) = state.take::<Group>(slot) else { return Ok(()) };
    let next = groups.find(next, state)?;
    if let Some(mut carried) = state.get_mut::<Group>(next).and_then(|group| group.carried.take()) {
        if carried.records > slice.summary.records {
            carried.subtract(&slice.summary, &groups.spec.calls, &mut Pages::Stored(state))?;
            groups.get_mut(next, state).carried = Some(carried);
        } else {
            carried.discard(&mut Pages::Stored(state))?;
            if groups.get_mut(next, state).summary.records == 0 {
                state.take::<Group>(next);
            }
        }
    }
    slice.summary.discard(&mut Pages::Stored(state))
}

impl WindowStrategy for Fixed {
    fn open(&mut self, state: &mut State) -> Result<(), StateError> {
        self.has_slices = load(state, HAS_SLICES)?.unwrap_or(false);
        self.spread_to = (self.has_slices && self.emits_updates).then(|| self.closed_to.clone());
        self.frontier.open(state)
    }

    fn add(
        &mut self,
        groups: &mut Groups,
        next: &Contribution,
        record: &Record<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        // The record was in time by its own partition's watermark, but this task may have closed some of its windows.
        let WindowRange { first, last } = WindowRange { first: next.span.first.max(self.frontier.0), ..next.span };
        if first > next.span.first {
            cx.note_timing_dependence();
        }
        if first > last {
            return cx.late(record, next.summary.records);
        }
        if first < last {
            if !self.emits_updates {
                return self.add_to_slice(groups, WindowRange { first, last }, next, cx.state_mut());
            }
            // Charge the record for its windows: each stores the key once, and its update has the key twice.
            let windows = ((last - first) / self.grid.every) as usize;
            cx.spend(windows)?;
            cx.spend_on_bytes(windows * 3 * next.key.len())?;
        }
        if first == last && self.last.0 != last {
            self.last.0 = last;
            WindowedKey::group(last, &[]).write(&mut self.last.1);
        }

        // Check every window before changing any, so that the record is added to all or to none.
        self.slots.clear();
        let windows = std::iter::successors(Some(first), |at| Some(at + self.grid.every).filter(|at| *at <= last));
        // The last window holds the record, so it is sure to exist.
        for window in windows.filter(|window| *window == last || self.grid.exists(*window)) {
            let slot = groups.find(WindowedKey::group(window, &next.key), cx.state_mut())?;
            groups.check(slot, &next.summary, cx.state())?;
            if groups.spec.needs_dry_run(cx) {
                groups.dry_run(&[slot], window, next, cx)?;
            }
            self.slots.push(slot);
        }
        self.slots.iter().try_for_each(|slot| groups.add(*slot, &next.summary, cx.state_mut()))
    }

    fn advance(&mut self, groups: &mut Groups, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        let watermark = cx.watermark().time;
        self.frontier.raise(self.grid.first_open(watermark), cx.state_mut())?;
        while cx.quota_left() > 0
            && let Some(from) = &self.spread_to
        {
            let next = self.sweep(groups, from, &[GROUPS + 1], ScanPurpose::Spread, cx)?;
            self.spread_to = (next[0] == GROUPS).then_some(next);
            if self.spread_to.is_none() {
                self.has_slices = false;
                save(cx.state_mut(), HAS_SLICES, &false)?;
            }
        }
        let to = WindowedKey::before(self.frontier.0);
        while cx.quota_left() > 0 && self.closed_to < to {
            self.closed_to = self.sweep(groups, &self.closed_to, &to, ScanPurpose::Close, cx)?;
        }
        // The first window that is not closed bounds the output watermark. An update can have any time within that
        // window, and a final result has its last instant.
        let bounds = self.grid.bounds(WindowedKey::read(&self.closed_to).window);
        let earliest = if self.emits_updates { bounds.start } else { bounds.last_instant };
        Ok(advance_up_to(watermark, earliest, self.spread_to.is_none() && self.closed_to >= to))
    }

    fn remove(
        &mut self,
        groups: &mut Groups,
        slot: CacheSlot,
        time: Millis,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        groups.delete(slot, time, cx)?.discard(&mut Pages::Stored(cx.state_mut()))
    }

    fn merge_in(
        &mut self,
        groups: &mut Groups,
        moved: &MovedGroup<'_>,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let (MovedGroup { windowed, summary, .. }, state) = (moved, cx.state_mut());
        let (slot, calls) = (groups.find(*windowed, state)?, groups.spec.calls.clone());
        // The task that had the group may not have closed as many windows as this one.
        self.closed_to = std::mem::take(&mut self.closed_to).min(WindowedKey::before(windowed.window));
        if (moved.is_carried || windowed.phase != WindowPhase::Group) && !std::mem::replace(&mut self.has_slices, true)
        {
            save(state, HAS_SLICES, &true)?;
        }
        match windowed.phase {
            _ if moved.is_carried => {
                let mut carried =
                    groups.get_mut(slot, state).carried.take().unwrap_or_else(|| Summary::empty(&calls).into());
                carried.add(summary, &calls, Keep::All, &mut Pages::Stored(state))?;
                groups.get_mut(slot, state).carried = Some(carried);
                Ok(())
            }
            WindowPhase::Leaving { .. } => {
                groups.edit(slot, state, |own, pages| own.add(summary, &calls, Keep::All, pages))
            }
            WindowPhase::Entering { .. } | WindowPhase::Group => groups.add(slot, summary, state),
        }
    }

    fn earliest_final(&mut self, state: &mut State) -> Result<Option<Millis>, StateError> {
        let first = state.keys(&self.closed_to, &[GROUPS + 1], 1)?.pop();
        Ok(first.map(|stored| self.grid.bounds(WindowedKey::read(&stored).window).last_instant))
    }
}
