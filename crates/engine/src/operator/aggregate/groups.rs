//! The operations on groups that every kind of window shares: find, check, add to, emit and remove.
//!
//! An update is not emitted at once. The group is marked as pending and emitted at the next flush, so all the changes
//! to one group until then merge into one update.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::AggregateSpec;
use super::codec::{GROUPS, WindowedKey};
use super::contribution::Contribution;
use super::field_history::FieldHistory;
use super::group::Group;
use super::results::{ResultBuilder, WindowBounds};
use super::summary::{Keep, Pages, Summary};
use crate::operator::{OperatorContext, OperatorError};
use crate::state::{CacheSlot, State};
use anabranch_types::Millis;

#[derive(Clone)]
pub struct Groups {
    pub spec: Arc<AggregateSpec>,
    pub results: ResultBuilder,
    pub field_history: FieldHistory,
    /// Groups with an update to emit, in the order of their first change.
    pending: Vec<CacheSlot>,
    key: Vec<u8>,
}

impl Groups {
    pub fn new(spec: Arc<AggregateSpec>) -> Self {
        Self {
            results: ResultBuilder::new(spec.clone()),
            spec,
            field_history: FieldHistory::default(),
            pending: Vec::new(),
            key: Vec::new(),
        }
    }

    #[inline]
    pub fn find(&mut self, windowed: WindowedKey<'_>, state: &mut State) -> Result<CacheSlot, OperatorError> {
        windowed.write(&mut self.key);
        self.find_stored(&self.key, state)
    }

    #[inline]
    pub fn find_unwindowed(&mut self, key: &[u8], state: &mut State) -> Result<CacheSlot, OperatorError> {
        self.key.clear();
        self.key.push(GROUPS);
        self.key.extend_from_slice(key);
        self.find_stored(&self.key, state)
    }

    #[inline]
    pub fn find_stored(&self, stored: &[u8], state: &mut State) -> Result<CacheSlot, OperatorError> {
        let slot = state.find(stored, |bytes| Group::decode(bytes, &self.spec.calls))?;
        if self.field_history.version > 0
            && state.get::<Group>(slot).is_some_and(|group| group.fields_version < self.field_history.version)
        {
            self.upgrade(slot, state)?;
        }
        Ok(slot)
    }

    #[cold]
    fn upgrade(&self, slot: CacheSlot, state: &mut State) -> Result<(), OperatorError> {
        let Some(mut group) = state.take::<Group>(slot) else { return Ok(()) };
        let fields_version = std::mem::replace(&mut group.fields_version, self.field_history.version);
        for summary in [&mut group.summary].into_iter().chain(group.carried.as_deref_mut()) {
            self.field_history.upgrade(summary, fields_version, &self.spec.calls, &mut Pages::Stored(state))?;
        }
        state.put(slot, *group);
        Ok(())
    }

    /// The group in `slot`, which is made if it is missing, and counts as changed.
    #[inline]
    pub fn get_mut<'s>(&self, slot: CacheSlot, state: &'s mut State) -> &'s mut Group {
        state.get_or_put(slot, || Group::empty(&self.spec.calls, self.field_history.version))
    }

    /// Calls `action` with the summary in `slot` and its pages. The summary is moved out of the state meanwhile,
    /// because the pages borrow that same state.
    pub fn edit<T>(
        &self,
        slot: CacheSlot,
        state: &mut State,
        action: impl FnOnce(&mut Summary, &mut Pages<'_>) -> Result<T, OperatorError>,
    ) -> Result<T, OperatorError> {
        let mut summary = std::mem::take(&mut self.get_mut(slot, state).summary);
        let outcome = action(&mut summary, &mut Pages::Stored(state));
        self.get_mut(slot, state).summary = summary;
        outcome
    }

    /// Fails if `next` cannot be added to the group in `slot`.
    #[inline]
    pub fn check(&self, slot: CacheSlot, next: &Summary, state: &State) -> Result<(), OperatorError> {
        Ok(state.get::<Group>(slot).map_or(Ok(()), |group| group.summary.check(next, &self.spec.calls))?)
    }

    /// Computes the result that the groups in `slots` and `next` would give together in `window`, and changes nothing.
    /// Fails if that result would.
    pub fn dry_run(
        &mut self,
        slots: &[CacheSlot],
        window: Millis,
        next: &Contribution,
        cx: &mut OperatorContext<'_>,
    ) -> Result<(), OperatorError> {
        let stored = slots.iter().filter_map(|slot| cx.state().get::<Group>(*slot));
        let mut others: Vec<_> = stored.map(|group| group.summary.clone()).collect();
        others.sort_by_key(|summary| summary.records);
        let mut combined = others.pop().unwrap_or_else(|| Summary::empty(&self.spec.calls));
        let mut pages = Pages::DryRun(cx.state_mut(), BTreeMap::new());
        for other in others.iter().chain([&next.summary]) {
            combined.add(other, &self.spec.calls, Keep::Best, &mut pages)?;
        }
        self.results.gather(&combined, &mut pages)?;
        Ok(self.results.compute(&next.key, self.bounds(window, combined.time), cx)?)
    }

    /// Adds a summary that will never be retracted. Under `emit: updates`, marks the group as pending.
    #[inline]
    pub fn add(&mut self, slot: CacheSlot, next: &Summary, state: &mut State) -> Result<(), OperatorError> {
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
    pub fn mark_pending(&mut self, slot: CacheSlot, time: Millis, state: &mut State) {
        if self.get_mut(slot, state).pending.replace(time).is_none() {
            self.pending.push(slot);
        }
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn flush(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        std::mem::take(&mut self.pending).into_iter().try_for_each(|slot| self.emit_update(slot, cx))
    }

    /// Emits the row of the group in `slot`, if it has changed since the last time.
    pub fn emit_update(&mut self, slot: CacheSlot, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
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
    pub fn emit_again(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let slot = self.find_stored(stored, cx.state_mut())?;
        let Some(group) = cx.state().get::<Group>(slot).filter(|group| group.emitted) else { return Ok(()) };
        let time = group.summary.time;
        self.get_mut(slot, cx.state_mut()).pending = Some(time);
        self.emit_update(slot, cx)
    }

    /// Like [`Self::emit_again`] for the scan of a rebuild, which must not write every group to the changelog. A group
    /// with a pending update is passed over, since the next flush emits it.
    pub fn resend(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let slot = self.find_stored(stored, cx.state_mut())?;
        // A group with no window has a row even if none was emitted, because the old fields could not be computed.
        let has_row = |group: &&Group| group.pending.is_none() && (group.emitted || self.spec.window.is_none());
        let Some(group) = cx.state().get::<Group>(slot).filter(has_row) else { return Ok(()) };
        let summary = group.summary.clone();
        self.results.gather(&summary, &mut Pages::Stored(cx.state_mut()))?;
        let (key, bounds) = self.identify(stored, summary.time);
        self.results.emit_row(slot, key, bounds, summary.time, cx)
    }

    /// Takes the group in `slot` out of the store, and emits its last update or its final result.
    pub fn close(&mut self, slot: CacheSlot, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.emit_update(slot, cx)?;
        let Some(group) = cx.state_mut().take::<Group>(slot) else { return Ok(()) };
        if !self.spec.emits_updates {
            self.results.gather(&group.summary, &mut Pages::Stored(cx.state_mut()))?;
            let stored = cx.state().key(slot).clone();
            if let (key, Some(bounds)) = self.identify(&stored, group.summary.time) {
                self.results.emit_final(key, bounds, cx)?;
            }
        } else if group.emitted && cx.wants_retirements() {
            let stored = cx.state().key(slot).clone();
            if let (key, Some(bounds)) = self.identify(&stored, group.summary.time) {
                self.results.retire(key, bounds, cx)?;
            }
        }
        group.summary.discard(&mut Pages::Stored(cx.state_mut()))
    }

    /// Takes the group in `slot` out of the store, and emits the delete of its row. The caller must discard the pages
    /// of the returned summary.
    pub fn delete(
        &mut self,
        slot: CacheSlot,
        time: Millis,
        cx: &mut OperatorContext<'_>,
    ) -> Result<Summary, OperatorError> {
        let Some(group) = cx.state_mut().take::<Group>(slot) else { return Ok(Summary::empty(&self.spec.calls)) };
        if group.emitted && self.spec.emits_updates {
            let stored = cx.state().key(slot).clone();
            let (key, bounds) = self.identify(&stored, group.summary.time);
            self.results.emit_delete((key, group.summary.wire_key.as_deref()), bounds, group.hidden_in, time, cx)?;
        }
        Ok(group.summary)
    }

    /// The key and the window of the group under `stored`, whose newest record is at `newest`.
    fn identify<'k>(&self, stored: &'k [u8], newest: Millis) -> (&'k [u8], Option<WindowBounds>) {
        if self.spec.window.is_none() {
            return (&stored[1..], None);
        }
        let windowed = WindowedKey::read(stored);
        (windowed.key, self.bounds(windowed.window, newest))
    }

    fn bounds(&self, window: Millis, newest: Millis) -> Option<WindowBounds> {
        self.spec.window.as_ref().map(|shape| shape.bounds(window, newest))
    }
}
