//! What every kind of window does with its groups: finds, checks, adds to, emits and removes them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Spec;
use super::codec::{GROUPS, Place};
use super::contribution::Contribution;
use super::eras::Eras;
use super::group::Group;
use super::results::{Bounds, Results};
use super::summary::{Keep, Pages, Summary};
use crate::operator::{Context, Fault};
use crate::state::{Slot, State};
use anabranch_types::Millis;

#[derive(Clone)]
pub struct Groups {
    pub spec: Arc<Spec>,
    pub results: Results,
    pub eras: Eras,
    /// Groups with an update to emit, in the order of their first change.
    pending: Vec<Slot>,
    key: Vec<u8>,
}

impl Groups {
    pub fn new(spec: Arc<Spec>) -> Self {
        Self { results: Results::new(spec.clone()), spec, eras: Eras::default(), pending: Vec::new(), key: Vec::new() }
    }

    #[inline]
    pub fn find(&mut self, place: Place<'_>, state: &mut State) -> Result<Slot, Fault> {
        place.write(&mut self.key);
        self.find_stored(&self.key, state)
    }

    #[inline]
    pub fn find_unwindowed(&mut self, key: &[u8], state: &mut State) -> Result<Slot, Fault> {
        self.key.clear();
        self.key.push(GROUPS);
        self.key.extend_from_slice(key);
        self.find_stored(&self.key, state)
    }

    #[inline]
    pub fn find_stored(&self, stored: &[u8], state: &mut State) -> Result<Slot, Fault> {
        let slot = state.find(stored, |bytes| Group::decode(bytes, &self.spec.calls))?;
        if self.eras.now > 0 && state.get::<Group>(slot).is_some_and(|group| group.era < self.eras.now) {
            self.renew(slot, state)?;
        }
        Ok(slot)
    }

    #[cold]
    fn renew(&self, slot: Slot, state: &mut State) -> Result<(), Fault> {
        let Some(mut group) = state.take::<Group>(slot) else { return Ok(()) };
        let era = std::mem::replace(&mut group.era, self.eras.now);
        for summary in [&mut group.summary].into_iter().chain(group.carried.as_deref_mut()) {
            self.eras.renew(summary, era, &self.spec.calls, &mut Pages::Stored(state))?;
        }
        state.put(slot, *group);
        Ok(())
    }

    /// The group in `slot`, which is made if it is missing, and counts as changed.
    #[inline]
    pub fn get_mut<'s>(&self, slot: Slot, state: &'s mut State) -> &'s mut Group {
        state.get_or_put(slot, || Group::empty(&self.spec.calls, self.eras.now))
    }

    /// Lends out the summary in `slot` together with its pages.
    pub fn edit<T>(
        &self,
        slot: Slot,
        state: &mut State,
        action: impl FnOnce(&mut Summary, &mut Pages<'_>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let mut summary = std::mem::take(&mut self.get_mut(slot, state).summary);
        let outcome = action(&mut summary, &mut Pages::Stored(state));
        self.get_mut(slot, state).summary = summary;
        outcome
    }

    /// Whether `next` may join the group in `slot`.
    #[inline]
    pub fn check(&self, slot: Slot, next: &Summary, state: &State) -> Result<(), Fault> {
        Ok(state.get::<Group>(slot).map_or(Ok(()), |group| group.summary.check(next, &self.spec.calls))?)
    }

    /// Whether the groups in `slots` and `next` would give a result together, as the window at `window`.
    pub fn try_out(
        &mut self,
        slots: &[Slot],
        window: Millis,
        next: &Contribution,
        cx: &mut Context<'_>,
    ) -> Result<(), Fault> {
        let stored = slots.iter().filter_map(|slot| cx.state().get::<Group>(*slot));
        let mut others: Vec<_> = stored.map(|group| group.summary.clone()).collect();
        others.sort_by_key(|summary| summary.records);
        let mut trial = others.pop().unwrap_or_else(|| Summary::empty(&self.spec.calls));
        let mut pages = Pages::Trial(cx.state_mut(), BTreeMap::new());
        for other in others.iter().chain([&next.summary]) {
            trial.add(other, &self.spec.calls, Keep::Best, &mut pages)?;
        }
        self.results.gather(&trial, &mut pages)?;
        Ok(self.results.compute(&next.key, self.bounds(window, trial.time), cx)?)
    }

    /// Adds what can never be taken back, and notes the update if updates are emitted.
    #[inline]
    pub fn add(&mut self, slot: Slot, next: &Summary, state: &mut State) -> Result<(), Fault> {
        let mut group = self.get_mut(slot, state);
        if group.summary.is_flat() {
            group.summary.add(next, &self.spec.calls, Keep::Best, &mut Pages::Absent)?;
        } else {
            self.edit(slot, state, |summary, pages| summary.add(next, &self.spec.calls, Keep::Best, pages))?;
            group = self.get_mut(slot, state);
        }
        if self.spec.emits_updates && group.pending.replace(group.summary.time).is_none() {
            self.pending.push(slot);
        }
        Ok(())
    }

    /// Notes that the group in `slot` has an update of this `time` to emit.
    pub fn mark(&mut self, slot: Slot, time: Millis, state: &mut State) {
        if self.get_mut(slot, state).pending.replace(time).is_none() {
            self.pending.push(slot);
        }
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn flush(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        std::mem::take(&mut self.pending).into_iter().try_for_each(|slot| self.emit_update(slot, cx))
    }

    /// Emits the row of the group in `slot`, if it has changed since the last time.
    pub fn emit_update(&mut self, slot: Slot, cx: &mut Context<'_>) -> Result<(), Fault> {
        let Some(time) = cx.state().get::<Group>(slot).and_then(|group| group.pending) else { return Ok(()) };
        let summary = std::mem::take(&mut self.get_mut(slot, cx.state_mut()).summary);
        self.results.gather(&summary, &mut Pages::Stored(cx.state_mut()))?;
        let stored = cx.state().key(slot).clone();
        let (key, bounds) = self.identify(&stored, summary.time);
        let group = self.get_mut(slot, cx.state_mut());
        (group.summary, group.pending) = (summary, None);
        self.results.emit_row(slot, key, bounds, time, cx)
    }

    /// Emits the row of the group under `stored` once more, if it has one. No update may be pending.
    pub fn emit_again(&mut self, stored: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
        let slot = self.find_stored(stored, cx.state_mut())?;
        let Some(group) = cx.state().get::<Group>(slot).filter(|group| group.emitted) else { return Ok(()) };
        let time = group.summary.time;
        self.get_mut(slot, cx.state_mut()).pending = Some(time);
        self.emit_update(slot, cx)
    }

    /// Takes the group in `slot` out of the store, and emits its last update or its final result.
    pub fn close(&mut self, slot: Slot, cx: &mut Context<'_>) -> Result<(), Fault> {
        self.emit_update(slot, cx)?;
        let Some(group) = cx.state_mut().take::<Group>(slot) else { return Ok(()) };
        if !self.spec.emits_updates {
            self.results.gather(&group.summary, &mut Pages::Stored(cx.state_mut()))?;
            let stored = cx.state().key(slot).clone();
            if let (key, Some(bounds)) = self.identify(&stored, group.summary.time) {
                self.results.emit_final(key, bounds, cx)?;
            }
        } else if group.emitted && cx.has_consumers() {
            let stored = cx.state().key(slot).clone();
            if let (key, Some(bounds)) = self.identify(&stored, group.summary.time) {
                self.results.retire(key, bounds, cx)?;
            }
        }
        group.summary.discard(&mut Pages::Stored(cx.state_mut()))
    }

    /// Takes the group in `slot` out of the store, and emits the delete of its row. Its pages are the caller's.
    pub fn delete(&mut self, slot: Slot, time: Millis, cx: &mut Context<'_>) -> Result<Summary, Fault> {
        let Some(group) = cx.state_mut().take::<Group>(slot) else { return Ok(Summary::empty(&self.spec.calls)) };
        if group.emitted && self.spec.emits_updates {
            let stored = cx.state().key(slot).clone();
            let (key, bounds) = self.identify(&stored, group.summary.time);
            self.results.emit_delete((key, group.summary.wire_key.as_deref()), bounds, group.hidden_in, time, cx)?;
        }
        Ok(group.summary)
    }

    /// The key and the window of the group under `stored`, whose newest record is at `newest`.
    fn identify<'k>(&self, stored: &'k [u8], newest: Millis) -> (&'k [u8], Option<Bounds>) {
        if self.spec.window.is_none() {
            return (&stored[1..], None);
        }
        let place = Place::read(stored);
        (place.key, self.bounds(place.window, newest))
    }

    fn bounds(&self, window: Millis, newest: Millis) -> Option<Bounds> {
        self.spec.window.as_ref().map(|shape| shape.bounds(window, newest))
    }
}
