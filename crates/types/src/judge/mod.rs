//! Decides what an edit does to a topology's state: what is kept, what is made anew, or why the edit is refused.
//!
//! [`judge`] is a pure function of what the catalog records and of a few facts about the log. The preview of an edit,
//! the instance that admits it and the leader that carries it out all call it, so they cannot disagree.
//!
//! 1. `compare` finds what changes about each stateful step.
//! 2. `scope` works out what else must be made anew with the steps that change.
//! 3. `objections` checks that against the rules B2 and B3.
//! 4. `switch` finds the results that the switch would lose or repeat (B5).

mod compare;
mod facts;
mod objections;
mod scope;
mod switch;

use std::collections::{BTreeMap, BTreeSet};

pub use facts::{Mixture, ReplayFacts, RetainedFacts};

use crate::{Description, Name, OnEdit, RebuildScope, SizedLayout, StepInput, TimeSpan, Topic};
use compare::{Comparison, Origin};

/// One definition of a topology, as the catalog records it.
#[derive(Clone, Copy)]
pub struct Version<'a> {
    pub sized: SizedLayout<'a>,
    pub description: Option<&'a Description>,
}

/// What is to be judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Edit,
    /// A rebuild with no edit, so both versions are the running one.
    Rebuild {
        force: bool,
    },
}

/// What an edit does.
///
/// Each old step whose state the new layout cannot keep is in exactly one place: the scope's `rebuilt`, `rederived` or
/// the values of its `replaces`, or else `lost` or `retained`. A verdict never has both a scope and lost steps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// Empty if only steps on events change, with no state after them.
    pub kinds: BTreeSet<EditKind>,
    /// What is made anew. With `None`, this is an ordinary change of layout or of revision.
    pub scope: Option<RebuildScope>,
    /// The steps whose state is deleted, each with the reason. That can be more than the layouts alone would lose.
    pub lost: BTreeMap<Name, String>,
    /// The aggregates that keep their state but for a field whose function changes, each with the reason.
    pub lost_fields: BTreeMap<Name, String>,
    /// The removed steps, whose state and offsets are kept.
    pub retained: BTreeSet<Name>,
    /// The steps that keep their state although their logic changes, each with the reason.
    pub changed: BTreeMap<Name, String>,
    /// For the steps of the scope that the edit itself changes: the reason.
    pub reasons: BTreeMap<Name, String>,
    /// The topics that are read again.
    pub reads: BTreeSet<Topic>,
    /// What is allowed, and may still surprise.
    pub warnings: Vec<String>,
    /// If set, nothing else of the verdict may be carried out.
    pub refusal: Option<Refusal>,
}

/// What an edit changes, beyond the steps on events that have no state after them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EditKind {
    /// Kind 2: the steps on events before a stateful step or a variable in it, or it adds such a step.
    BeforeState,
    /// Kind 3: a step on rows or an output of rows.
    Rows,
    /// Kind 4: what a stateful step stores.
    Stored,
    /// Kind 5: it removes a stateful step.
    Removal,
    /// It brings back a step whose state was kept.
    Return,
}

/// Why an edit or a rebuild is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The steps concerned, each with the cause.
    pub steps: BTreeMap<Name, String>,
    /// For the user: the causes, and the ways out.
    pub message: String,
}

/// Decides what `request` does, if `new` replaces `old`.
pub fn judge(old: Version<'_>, new: Version<'_>, facts: &ReplayFacts, request: Request) -> Verdict {
    let edit = Comparison::of(old, new, facts);
    let mut verdict = match request {
        Request::Rebuild { force } => edit.rebuild_all(force),
        Request::Edit if edit.new.on_edit == OnEdit::Forward => edit.go_forward(),
        Request::Edit => match edit.rebuild_changes(old.sized.layout.logic != new.sized.layout.logic) {
            Verdict { refusal: Some(_), .. } if edit.new.allows_state_loss => edit.go_forward(),
            verdict => verdict,
        },
    };
    edit.explain(&mut verdict);
    if let Some(scope) = &mut verdict.scope {
        let drained = old.sized.diff(new.sized).drained_steps;
        scope.drained = drained.into_iter().filter(|step| !scope.affects(step)).collect();
        scope.merged_topics = switch::merged_topics(old.sized.layout, &edit.old, scope);
        scope.merged_topics.extend(switch::merged_topics(new.sized.layout, &edit.new, scope));
    }

    // A step that stores rows knows its consumers by their signatures, and gives all its rows to one that looks new.
    for (id, _, change) in edit.steps().filter(|(_, step, _)| step.input == StepInput::Rows) {
        let [was, is] = [old, new].map(|version| version.sized.layout.stage_with_state(id).map(|(_, it)| it));
        if change.origin == Origin::Running && was != is && !verdict.makes_anew(id) && !verdict.lost.contains_key(id) {
            verdict
                .warnings
                .push(format!("`{id}` moves behind a repartition, and writes its rows once more, unchanged"));
        }
    }

    // B11: a rename moves state as it is, in one step.
    let (from, to) = (&old.sized.layout.topology, &new.sized.layout.topology);
    if from != to && verdict.scope.is_some() && verdict.refusal.is_none() {
        let message =
            format!("this both renames `{from}` and needs a rebuild. Save the rename first, and the rest after it");
        verdict.refusal = Some(Refusal { steps: verdict.reasons.clone(), message });
    }
    verdict
}

/// B11: refuses a topology that has no state yet, if it is one of `others` under a new name.
pub fn refuse_copy<'a>(
    new: &Description,
    others: impl IntoIterator<Item = (&'a Name, &'a Description)>,
) -> Option<String> {
    let nameless = new.logic.as_ref()?.nameless?;
    let is_same = |other: &Description| other.logic.as_ref().is_some_and(|logic| logic.nameless == Some(nameless));
    let (name, _) = others.into_iter().find(|(_, other)| is_same(other))?;
    Some(format!(
        "this is the topology `{name}` under another name, and would send everything again. To carry its state and \
         progress over, set `renamed_from: {name}`. To start afresh, remove `{name}`, run `anabranch purge {name}` \
         and save this file again. To read only new records, set `start: latest` on the sources"
    ))
}

impl Comparison<'_> {
    fn rebuild_all(&self, force: bool) -> Verdict {
        let request = Request::Rebuild { force };
        let mut scope = RebuildScope { is_forced: force, ..self.scope_of(self.new.steps.keys().cloned().collect()) };
        let objections = self.objections(&mut scope, request);
        let refusal = if scope.rebuilt.is_empty() {
            Some(Refusal { steps: BTreeMap::new(), message: "it has no state, so there is nothing to rebuild".into() })
        } else {
            (!objections.is_empty()).then(|| self.refusal(&objections, &scope, request))
        };
        Verdict { scope: Some(scope), refusal, ..Verdict::default() }
    }

    /// The verdict by default, and under `on_edit: rebuild`.
    fn rebuild_changes(&self, has_other_logic: bool) -> Verdict {
        let follows_all = self.new.on_edit == OnEdit::Rebuild;
        // What an earlier release did not record may have changed too.
        let doubts_all = follows_all && self.is_unrecorded && has_other_logic;
        let mut rebuilt = BTreeSet::new();
        for (id, step, change) in self.steps() {
            let must = change.stores.is_some() || change.origin == Origin::Retained;
            // A new table reads its topic from the start anyway.
            let may = change.differs && (step.input, change.origin) != (StepInput::Table, Origin::New);
            if doubts_all || step.input != StepInput::Rows && (must || follows_all && may) {
                rebuilt.insert(id.clone());
            }
        }
        let mut scope = self.scope_of(rebuilt.clone());

        // Closed windows are not stored, so rows that come from them need a replay. Without one they stay as they are,
        // unless a later step has accumulated them and would lose them (B3).
        let required = if follows_all { self.missing_windows(&scope) } else { self.accumulated_windows(&scope) };
        rebuilt.extend(required);
        scope = self.scope_of(rebuilt.clone());
        let mut warnings = Vec::new();
        for window in self.missing_windows(&scope) {
            let mut wider = self.scope_of(&rebuilt | &BTreeSet::from([window.clone()]));
            match self.objections(&mut wider, Request::Edit).first() {
                Some(objection) => warnings.push(closed_windows_stay(&window, &objection.cause)),
                None => {
                    rebuilt.insert(window);
                    scope = wider;
                }
            }
        }
        warnings.extend(self.replay_returning_windows(&mut scope, rebuilt));
        let objections = self.objections(&mut scope, Request::Edit);
        let refusal = (!objections.is_empty()).then(|| self.refusal(&objections, &scope, Request::Edit));
        Verdict { scope: unless_empty(scope), refusal, warnings, ..Verdict::default() }
    }

    /// B1: kept state has only the open windows, and the rows of the closed ones may have been deleted since. So such a
    /// step returns with a replay from the start. Where it cannot, this leaves `scope` as it is and gives warnings.
    fn replay_returning_windows(&self, scope: &mut RebuildScope, rebuilt: BTreeSet<Name>) -> Vec<String> {
        let windows = scope.rescanned.iter().flat_map(|id| &self.new.steps[id].open_windows_of);
        let windows = BTreeSet::from_iter(windows.filter(|id| scope.resumed.contains(*id)));
        if windows.is_empty() {
            return Vec::new();
        }
        let mut wider = self.scope_from_start(rebuilt);
        let known = self.switch_warnings(scope);
        let repeats = self.switch_warnings(&wider).into_iter().find(|warning| !known.contains(warning));
        let objection = self.objections(&mut wider, Request::Edit).into_iter().next();
        match objection.map(|it| it.cause).or(repeats.map(|warning| format!("in a full replay {warning}"))) {
            Some(cause) => windows.into_iter().map(|window| closed_windows_stay(window, &cause)).collect(),
            None => {
                *scope = wider;
                Vec::new()
            }
        }
    }

    /// The verdict that reads no input again: under `on_edit: forward`, or where a rebuild is refused and the file has
    /// `on_state_loss: allow`.
    fn go_forward(&self) -> Verdict {
        let is_chosen = self.new.on_edit == OnEdit::Forward;
        let mut verdict = Verdict::default();
        let mut scope = self.scope_of(BTreeSet::new());
        let mut rows_stay = scope.needs_candidate() || !self.accumulated_windows(&scope).is_empty();
        for (id, step, change) in self.steps().filter(|(_, step, _)| step.input != StepInput::Rows) {
            let gone = self.facts.retained.get(id).and_then(|retained| retained.gone.as_ref());
            let reason = change.stores.as_ref().or(gone.filter(|_| change.origin == Origin::Retained));
            // A table is read again only if its signature changes, so it cannot start empty for any other reason.
            let starts_empty = change.loses_state || !is_chosen && step.input == StepInput::Events;
            if let Some(reason) = reason.filter(|_| starts_empty) {
                verdict.lost.insert(self.old_id(id).clone(), reason.clone());
            }
            // Its stored rows are not the new file's either, so there is no gain in sending them again.
            rows_stay |= reason.is_some();
        }

        // Stored rows can still be sent again, which reads no input.
        let is_publishable = |topic: &Topic| self.new.outputs[topic].obstacle.is_none();
        for topic in scope.outputs.extract_if(.., |topic| rows_stay || !is_publishable(topic)) {
            verdict.warnings.push(format!("a row in `{topic}` gets the new logic only when that row next changes"));
        }
        if rows_stay {
            for (id, _, change) in self.steps().filter(|(.., change)| change.loses_state) {
                verdict.lost.insert(self.old_id(id).clone(), change.stores.clone().unwrap_or_default());
            }
        } else {
            let windows = self.missing_windows(&scope);
            verdict.warnings.extend(windows.iter().map(|window| closed_windows_stay(window, "no input is read again")));
            verdict.scope = unless_empty(scope);
        }

        // E9: state is lost only if the file allows that.
        let mut losses = verdict.lost.clone();
        for (id, _, change) in self.steps().filter(|(id, _, change)| change.loses_field && !verdict.makes_anew(id)) {
            losses.entry(id.clone()).or_insert_with(|| change.stores.clone().unwrap_or_default());
        }
        verdict.lost_fields = losses.clone().into_iter().filter(|(id, _)| !verdict.lost.contains_key(id)).collect();
        let described: Vec<_> = losses.iter().map(|(id, reason)| format!("`{id}` ({reason})")).collect();
        if self.new.allows_state_loss {
            verdict.warnings.extend(described.iter().map(|step| format!("discards the state of {step}")));
        } else if !losses.is_empty() {
            let message = format!(
                "this would lose the state of {}. To compute it again from the input, replace `on_edit: forward` with \
                 `on_edit: rebuild`. To start it empty, set `on_state_loss: allow`",
                described.join(" and ")
            );
            verdict.refusal = Some(Refusal { steps: losses, message });
        }
        verdict
    }

    /// Fills in the parts of `verdict` that follow from its scope and its losses.
    fn explain(&self, verdict: &mut Verdict) {
        verdict.retained = self.removed.clone();
        let removed =
            self.removed.iter().map(|id| format!("`{id}` is removed, and its state is kept in case it returns"));
        verdict.warnings.extend(removed);
        verdict.kinds.extend((!self.removed.is_empty()).then_some(EditKind::Removal));
        for (topic, output) in &self.new.outputs {
            // The rows of a step that is new, or stores something else, change as a matter of course.
            let is_as_before =
                |id: &Name| self.changes[id].origin == Origin::Running && self.changes[id].stores.is_none();
            if self.old.outputs.get(topic) != Some(output) && output.writers.iter().all(|(id, _)| is_as_before(id)) {
                verdict.kinds.insert(EditKind::Rows);
            }
        }
        for (id, step, change) in self.steps() {
            let on_events = step.input == StepInput::Events;
            verdict.kinds.extend(match change.origin {
                Origin::Retained => Some(EditKind::Return),
                Origin::New if on_events => Some(EditKind::BeforeState),
                Origin::New => Some(EditKind::Rows),
                Origin::Running if step.input == StepInput::Rows => change.stores.as_ref().map(|_| EditKind::Rows),
                Origin::Running => change.stores.as_ref().map(|_| EditKind::Stored),
            });
            let is_before = change.origin != Origin::New && step.input != StepInput::Rows && change.differs;
            let is_only_before = is_before && change.stores.is_none() && !self.follows_stored_change(id);
            verdict
                .kinds
                .extend((on_events && change.past.is_some() || is_only_before).then_some(EditKind::BeforeState));

            let reason = change.stores.clone().or(change.past.clone());
            if verdict.makes_anew(id) {
                verdict.reasons.extend(reason.map(|reason| (id.clone(), reason)));
                verdict.warnings.extend(self.overlap(id));
                if change.differs && verdict.scope.as_ref().is_some_and(|scope| scope.resumed.contains(id)) {
                    verdict.warnings.push(format!("the past of `{id}` keeps the old logic, up to its removal"));
                }
            } else if !verdict.lost.contains_key(self.old_id(id)) && !verdict.lost_fields.contains_key(id) {
                self.explain_kept(id, reason, is_before, verdict);
            }
        }
        let Some(scope) = &verdict.scope else { return };
        verdict.warnings.extend(self.switch_warnings(scope));
        verdict.reads = self.topics_of(scope.rebuilt.union(&scope.scratch));
        verdict.reads.extend(scope.witnessed.iter().flat_map(|id| &self.old.steps[id].topics).cloned());
        for id in scope.partial.keys() {
            verdict.warnings.push(format!("the windows of `{id}` whose input is no longer whole stay as they are"));
        }
    }

    /// Says what a step that is neither made anew nor lost goes on with.
    fn explain_kept(&self, id: &Name, reason: Option<String>, is_before: bool, verdict: &mut Verdict) {
        let (step, change) = (&self.new.steps[id], &self.changes[id]);
        if change.origin == Origin::Retained {
            verdict
                .warnings
                .push(format!("`{id}` goes on from its kept state, without the records read since its removal"));
        } else if change.origin == Origin::New {
            let was_read = |topic: &Topic| self.old.event_topics.contains(topic);
            if step.input == StepInput::Events && step.topics.iter().any(was_read) {
                verdict.warnings.push(format!(
                    "`{id}` starts empty, and does not see the events that have been read. With `on_edit: rebuild` it would"
                ));
            }
        } else if is_before || change.stores.is_some() {
            let reason = reason.unwrap_or_else(|| "its options, or the logic before it, change".to_owned());
            verdict.warnings.push(format!("the past of `{id}` keeps the old logic ({reason})"));
            verdict.changed.insert(id.clone(), reason);
        } else if let Some(field) = change.dropped_fields.first() {
            verdict.changed.insert(id.clone(), format!("the field `{field}` is dropped"));
        }
    }

    fn follows_stored_change(&self, id: &Name) -> bool {
        self.new.steps[id].upstream.iter().any(|earlier| self.changes[earlier].stores.is_some())
    }

    /// B5: names the events that both versions of a step cover, because its windows change.
    fn overlap(&self, id: &Name) -> Option<String> {
        let (old, new) = (self.old.steps.get(self.old_id(id))?, &self.new.steps[id]);
        let (was, is) = (old.span.as_ref()?, new.span.as_ref()?);
        // A new window that lies within one old window is either covered by the old version or not at all.
        let fits = match (was, is) {
            (
                TimeSpan::Fixed { size, every, zone, .. },
                TimeSpan::Fixed { size: new_size, every: new_every, zone: new_zone, .. },
            ) => {
                let is_same = (size, every) == (new_size, new_every);
                zone == new_zone && (is_same || size == every && new_size == new_every && size % new_size == 0)
            }
            (TimeSpan::Session { gap: was, .. }, TimeSpan::Session { gap: is, .. })
            | (TimeSpan::Sliding { size: was, .. }, TimeSpan::Sliding { size: is, .. }) => was == is,
            _ => false,
        };
        (old.emits_final && new.emits_final && !fits).then(|| {
            format!(
                "the first windows of `{id}` after the switch can overlap windows whose final results have been sent, so \
                 the events in that overlap are counted in both"
            )
        })
    }
}

impl Verdict {
    /// Whether the step `id` is rebuilt or derived again.
    pub fn makes_anew(&self, id: &Name) -> bool {
        self.scope.as_ref().is_some_and(|scope| scope.rebuilt.contains(id) || scope.rederived.contains(id))
    }
}

fn unless_empty(scope: RebuildScope) -> Option<RebuildScope> {
    (scope.needs_candidate() || !scope.rederived.is_empty() || !scope.outputs.is_empty()).then_some(scope)
}

fn closed_windows_stay(window: &Name, cause: &str) -> String {
    format!("the closed windows of `{window}` stay as they are, because {cause}")
}
