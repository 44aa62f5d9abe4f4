//! Works out all that must be made anew once some steps are: the steps after them, the steps that feed them, and the
//! outputs.

use std::collections::BTreeSet;

use super::compare::{Comparison, Origin};
use crate::{Logic, Name, OnEdit, RebuildScope, StepInput, StepLogic, Topic};

impl Comparison<'_> {
    /// The scope of a rebuild that computes at least the steps `rebuilt` from the input, and derives again the rows
    /// whose logic changes.
    pub fn scope_of(&self, rebuilt: BTreeSet<Name>) -> RebuildScope {
        let resumed = self.resumable(&rebuilt);
        let scope = self.close(RebuildScope { rebuilt: rebuilt.clone(), resumed, ..RebuildScope::default() });

        // A candidate reads events either from the start or from the offsets that were kept, but not both. A table that
        // is only looked up can be loaded beside them.
        let replays_events = !self.topics_of(&scope.scratch).is_disjoint(&self.new.event_topics);
        let is_mixed = !scope.resumed.is_empty() && (scope.resumed != scope.rebuilt || replays_events);
        if is_mixed { self.scope_from_start(rebuilt) } else { scope }
    }

    /// As [`Self::scope_of`], but no step goes on from the state that was kept when it was removed.
    pub fn scope_from_start(&self, rebuilt: BTreeSet<Name>) -> RebuildScope {
        self.close(RebuildScope { rebuilt, ..RebuildScope::default() })
    }

    /// Those of `rebuilt` that can go on from the state and the offsets that were kept when they were removed.
    fn resumable(&self, rebuilt: &BTreeSet<Name>) -> BTreeSet<Name> {
        let offsets = |id: &Name| self.facts.retained.get(id).and_then(|retained| retained.offsets);
        let mut resumed = BTreeSet::new();
        for (id, _, change) in self.steps().filter(|(id, ..)| rebuilt.contains(*id)) {
            let is_unchanged = change.stores.is_none() && !(change.differs && self.new.on_edit == OnEdit::Rebuild);
            // A step on its rows would get only those that change from now on.
            let holds_for_a_step = self.new.steps.values().any(|step| step.holders.contains(id));
            if change.origin == Origin::Retained && is_unchanged && !holds_for_a_step && offsets(id).is_some() {
                resumed.insert(id.clone());
            }
        }
        let removals: BTreeSet<_> = resumed.iter().map(offsets).collect();
        if removals.len() > 1 { BTreeSet::new() } else { resumed }
    }

    /// Grows `scope` until nothing more follows from it.
    fn close(&self, mut scope: RebuildScope) -> RebuildScope {
        loop {
            let size = (scope.rebuilt.len(), scope.rederived.len(), scope.outputs.len());
            for (id, step, change) in self.steps() {
                let follows_rebuilt =
                    step.upstream.iter().any(|id| scope.rebuilt.contains(id) && !scope.resumed.contains(id));
                let feeds_rebuilt = scope.rebuilt.iter().any(|later| self.new.steps[later].upstream.contains(id));
                // B10: only a step that keeps its running state can be replayed into scratch state.
                let is_kept = change.origin == Origin::Running && !scope.rederived.contains(id);
                let is_awaited = change.origin == Origin::New && self.is_holder_in(&scope, id);
                if follows_rebuilt || feeds_rebuilt && !is_kept || is_awaited && step.input == StepInput::Table {
                    scope.rebuilt.insert(id.clone());
                }
                if step.input == StepInput::Rows && (is_awaited || self.has_other_rows(id, step, &scope)) {
                    scope.rederived.insert(id.clone());
                }
            }
            let outputs = self.new.outputs.keys().filter(|topic| self.gets_other_rows(topic, &scope));
            scope.outputs = outputs.cloned().collect();
            if size == (scope.rebuilt.len(), scope.rederived.len(), scope.outputs.len()) {
                break;
            }
        }
        scope.rederived.retain(|id| !scope.rebuilt.contains(id));
        for (id, ..) in self.steps() {
            let is_made_anew = scope.rebuilt.contains(id) || scope.rederived.contains(id);
            if !is_made_anew && scope.rebuilt.iter().any(|later| self.new.steps[later].upstream.contains(id)) {
                scope.scratch.insert(id.clone());
            }
            // A step that resumes sends only the rows that change while it catches up.
            if (!is_made_anew || scope.resumed.contains(id)) && self.is_holder_in(&scope, id) {
                scope.rescanned.insert(id.clone());
            }
        }
        scope.witnessed = self.witnessed(&scope);
        scope.replaces = self.replaces.clone();
        scope.dead_letters = self.new.dead_letters.clone();
        scope
    }

    /// Whether the step on rows `id` would store other rows than it has.
    fn has_other_rows(&self, id: &Name, step: &StepLogic, scope: &RebuildScope) -> bool {
        let change = &self.changes[id];
        let is_twin = |other: &Name| step.upstream.contains(other) && self.new.steps[other].upstream.contains(id);
        change.stores.is_some()
            || change.origin == Origin::Retained
            || change.origin == Origin::Running && change.differs && self.new.on_edit == OnEdit::Rebuild
            || scope.rederived.iter().any(|other| step.holders.contains(other) || is_twin(other))
    }

    /// Whether the output `topic` needs the difference. A new output of new steps does not, since they write every row
    /// as they get it.
    fn gets_other_rows(&self, topic: &Topic, scope: &RebuildScope) -> bool {
        let writers = &self.new.outputs[topic].writers;
        let mut holders = writers.iter().map(|(holder, _)| holder);
        if holders.clone().any(|id| scope.rebuilt.contains(id) || scope.rederived.contains(id)) {
            return true;
        }
        match self.old.outputs.get(topic) {
            Some(old) => old.writers != *writers,
            None => holders.any(|id| self.changes[id].origin != Origin::New),
        }
    }

    /// Whether an output in `scope`, or a step that is derived again, takes its rows straight from `id`.
    fn is_holder_in(&self, scope: &RebuildScope, id: &Name) -> bool {
        let mut writers = scope.outputs.iter().flat_map(|topic| &self.new.outputs[topic].writers);
        writers.any(|(holder, _)| holder == id)
            || scope.rederived.iter().any(|later| self.new.steps[later].holders.contains(id))
    }

    /// B7: the old windowed steps whose closed windows are in an output, and may have to be deleted there.
    fn witnessed(&self, scope: &RebuildScope) -> BTreeSet<Name> {
        let windows_in = |logic: &Logic, topic: &Topic| -> BTreeSet<Name> {
            let writers = logic.outputs.get(topic).into_iter().flat_map(|output| &output.writers);
            let holders = writers.filter_map(|(holder, _)| logic.steps.get(holder));
            holders.flat_map(|holder| &holder.open_windows_of).cloned().collect()
        };
        let mut witnessed = BTreeSet::new();
        for topic in scope.outputs.iter().filter(|_| self.new.on_edit != OnEdit::Forward) {
            // The closed windows of a step that goes on writing there, with its state, stay as they are.
            let staying = &windows_in(&self.new, topic) - &scope.rebuilt;
            witnessed.extend(&windows_in(&self.old, topic) - &staying);
        }
        // The logic that is assumed for release 0.1.0 can name steps of the new definition.
        witnessed.retain(|id| self.old.steps.contains_key(id));
        witnessed
    }

    /// The windowed aggregates whose closed windows are missing from the rows that `scope` derives again, or from those
    /// that a new step starts with.
    pub fn missing_windows(&self, scope: &RebuildScope) -> BTreeSet<Name> {
        let added =
            self.steps().filter(|(_, step, change)| step.input == StepInput::Rows && change.origin == Origin::New);
        let holders = scope.rescanned.iter().chain(added.flat_map(|(_, step, _)| &step.holders));
        let windows = holders.flat_map(|id| &self.new.steps[id].open_windows_of);
        windows.filter(|id| self.changes[*id].origin != Origin::New && !scope.rebuilt.contains(*id)).cloned().collect()
    }

    /// B3: those of the missing windows whose results a step in `scope` has accumulated, and would lose.
    pub fn accumulated_windows(&self, scope: &RebuildScope) -> BTreeSet<Name> {
        let mut windows = BTreeSet::new();
        for id in scope.rederived.iter().filter(|id| self.changes[*id].origin != Origin::New) {
            let step = &self.new.steps[id];
            let taken = step.holders.iter().flat_map(|holder| &self.new.steps[holder].open_windows_of);
            windows.extend(taken.filter(|window| !step.open_windows_of.contains(*window)).cloned());
        }
        &windows & &self.missing_windows(scope)
    }

    pub fn topics_of<'b>(&self, steps: impl IntoIterator<Item = &'b Name>) -> BTreeSet<Topic> {
        steps.into_iter().flat_map(|id| &self.new.steps[id].topics).cloned().collect()
    }
}
