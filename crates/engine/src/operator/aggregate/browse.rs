//! An aggregate's groups as queries see them.

use super::codec::{GROUPS, Phase, Place};
use super::eras::Eras;
use super::group::Group;
use super::summary::Pages;
use super::{Aggregate, Window};
use crate::expr::Budget;
use crate::operator::Fault;
use crate::operator::browse::{Browse, KeyFinder, StateRow};
use crate::record::Value;
use crate::state::State;

impl Browse for Aggregate {
    fn tags(&self) -> &[u8] {
        &[GROUPS]
    }

    fn key_range(&self) -> Option<KeyFinder> {
        self.has_windows().then_some(|stored| stored.len() - Place::read(stored).key.len()..stored.len())
    }

    fn has_windows(&self) -> bool {
        self.groups.spec.window.is_some()
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, Fault> {
        let (spec, slot) = (&self.groups.spec, self.groups.find_stored(stored, state)?);
        let Some(group) = state.get::<Group>(slot).filter(|group| group.summary.records > 0) else { return Ok(None) };
        let (mut summary, era) = (group.summary.clone(), group.era);
        Eras::load(state)?.renew(&mut summary, era, &spec.calls, &mut Pages::Absent)?;
        let place = Place::read(stored);
        let (key, window) = match (&spec.window, place.phase) {
            (None, _) => (&stored[1..], 0),
            (_, Phase::Leaving { first }) => (place.key, first),
            _ => (place.key, place.window),
        };
        let bounds = spec.window.as_ref().map(|shape| shape.bounds(window, summary.time));
        let mut results = self.groups.results.clone();
        results.gather(&summary, &mut Pages::Stored(state))?;
        // A field that cannot be computed yet is null.
        let _ = results.compute_within(key, bounds, &Budget::default());
        let is_slice = match &spec.window {
            Some(Window::Fixed(grid)) => grid.overlaps() && !spec.emits_updates,
            window => matches!(window, Some(Window::Sliding { .. })),
        };
        let fields = results.into_fields().into_iter().chain(is_slice.then(|| ("slice".into(), Value::Bool(true))));
        Ok(Some(StateRow { value: Value::Map(fields.collect()), start: bounds.map(|bounds| bounds.start) }))
    }
}
