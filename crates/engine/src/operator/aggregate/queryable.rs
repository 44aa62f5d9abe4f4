//! Shows an aggregate's groups to interactive queries.

use super::codec::{GROUPS, WindowPhase, WindowedKey};
use super::field_history::FieldHistory;
use super::group::Group;
use super::summary::Pages;
use super::{Aggregate, Window};
use crate::expr::EvalBudget;
use crate::operator::OperatorError;
use crate::operator::queryable::{KeyFinder, QueryableState, StateRow};
use crate::record::Value;
use crate::state::State;

impl QueryableState for Aggregate {
    fn tags(&self) -> &[u8] {
        &[GROUPS]
    }

    fn key_range(&self) -> Option<KeyFinder> {
        self.has_windows().then_some(|stored| stored.len() - WindowedKey::read(stored).key.len()..stored.len())
    }

    fn has_windows(&self) -> bool {
        self.groups.spec.window.is_some()
    }

    fn row(&self, stored: &[u8], state: &mut State) -> Result<Option<StateRow>, OperatorError> {
        let (spec, slot) = (&self.groups.spec, self.groups.find_stored(stored, state)?);
        let Some(group) = state.get::<Group>(slot).filter(|group| group.summary.records > 0) else { return Ok(None) };
        let (mut summary, fields_version) = (group.summary.clone(), group.fields_version);
        FieldHistory::load(state)?.upgrade(&mut summary, fields_version, &spec.calls, &mut Pages::Absent)?;
        let windowed = WindowedKey::read(stored);
        let (key, window) = match (&spec.window, windowed.phase) {
            (None, _) => (&stored[1..], 0),
            (_, WindowPhase::Leaving { first }) => (windowed.key, first),
            _ => (windowed.key, windowed.window),
        };
        let bounds = spec.window.as_ref().map(|shape| shape.bounds(window, summary.time));
        let mut results = self.groups.results.clone();
        results.gather(&summary, &mut Pages::Stored(state))?;
        // A field that cannot be computed yet is null.
        let _ = results.compute_within(key, bounds, &EvalBudget::default());
        let is_slice = match &spec.window {
            Some(Window::Fixed(grid)) => grid.overlaps() && !spec.emits_updates,
            window => matches!(window, Some(Window::Sliding { .. })),
        };
        let fields = results.into_fields().into_iter().chain(is_slice.then(|| ("slice".into(), Value::Bool(true))));
        Ok(Some(StateRow { value: Value::Map(fields.collect()), start: bounds.map(|bounds| bounds.start) }))
    }
}
