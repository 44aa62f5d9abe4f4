//! Finds what an edit changes about each stateful step. It decides nothing.

use std::collections::{BTreeMap, BTreeSet};

use super::{ReplayFacts, Version};
use crate::{AccumulatorCall, Description, Logic, LogicDigest, Name, OnEdit, OutputLogic, StepInput, StepLogic};
use crate::{SwitchFacts, Topic};

/// Two definitions, compared step by step.
pub struct Comparison<'a> {
    pub old: Logic,
    pub new: Logic,
    pub facts: &'a ReplayFacts,
    /// `None` if release 0.1.0 described the definition.
    pub old_switch: Option<&'a SwitchFacts>,
    pub new_switch: Option<&'a SwitchFacts>,
    /// The topics that the old definition reads.
    pub old_topics: BTreeSet<Topic>,
    /// An earlier release computed the state, and did not record under which logic.
    pub is_unrecorded: bool,
    /// For each step of the new definition.
    pub changes: BTreeMap<Name, StepChange>,
    /// For a step with a new id: the old step whose place it takes.
    pub replaces: BTreeMap<Name, Name>,
    /// The old steps that are gone, and whose place no other takes.
    pub removed: BTreeSet<Name>,
}

/// How one step differs from the one before it. Each text is a reason, in words for the user.
#[derive(Default)]
pub struct StepChange {
    pub origin: Origin,
    /// Kinds 3 and 4: what it stores changes.
    pub stores: Option<String>,
    /// Its old state cannot even be carried on with.
    pub loses_state: bool,
    /// One of its fields cannot be carried on with.
    pub loses_field: bool,
    /// Kind 2: the logic before it changes, or a variable in it.
    pub past: Option<String>,
    /// Anything at all changes that could change its state.
    pub differs: bool,
    pub dropped_fields: Vec<String>,
}

/// Where the state of a step comes from.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Origin {
    /// The running definition, perhaps under another id.
    #[default]
    Running,
    /// An earlier edit removed the step, and its state was kept.
    Retained,
    New,
}

impl<'a> Comparison<'a> {
    pub fn of(old: Version<'a>, new: Version<'a>, facts: &'a ReplayFacts) -> Self {
        let recorded = |version: Version<'_>| version.description.and_then(|description| description.logic.clone());
        let new_logic = recorded(new).unwrap_or_else(|| Logic::sketch(new.sized.layout));
        let old_logic = recorded(old).unwrap_or_else(|| assumed_logic(old, new.description, &new_logic));
        let mut comparison = Self {
            is_unrecorded: old.sized.layout.logic.is_none(),
            removed: old_logic.steps.keys().filter(|id| !new_logic.steps.contains_key(*id)).cloned().collect(),
            old: old_logic,
            new: new_logic,
            facts,
            old_switch: old.description.and_then(|description| description.switch.as_ref()),
            new_switch: new.description.and_then(|description| description.switch.as_ref()),
            old_topics: old.sized.layout.topics().cloned().collect(),
            changes: BTreeMap::new(),
            replaces: BTreeMap::new(),
        };
        comparison.pair_new_ids(old, new);

        let mut lost = old.sized.diff(new.sized).lost;
        for (id, step) in &comparison.new.steps {
            let mut change = StepChange { origin: Origin::New, differs: true, ..StepChange::default() };
            let mut loss = None;
            if let Some(before) = comparison.old.steps.get(id) {
                let calls = [old, new].map(|version| version.description.and_then(|it| it.accumulators.get(id)));
                (change, loss) = (compare(before, step, calls), lost.remove(id));
            } else if let Some(replaced) = comparison.replaces.get(id) {
                change = compare(&comparison.old.steps[replaced], step, [None, None]);
                loss = Some(format!("it takes the place of `{replaced}`"));
            } else if let Some(retained) = facts.retained.get(id) {
                change = compare(retained.logic.as_ref().unwrap_or(step), step, [None, None]);
                change.origin = Origin::Retained;
                let shape = new.sized.layout.stage_with_state(id);
                let shape = shape.map(|(stage, signature)| (signature, new.sized.sizing.tasks_of(stage)));
                loss = (shape != Some((&retained.signature, retained.tasks)))
                    .then(|| "it differs from the removed step whose state was kept".to_owned());
            }
            if loss.is_some() {
                (change.stores, change.loses_state, change.differs) = (loss, true, true);
            }
            // A field that is dropped may have failed on records, which the other fields then missed too.
            change.differs |= comparison.new.on_edit == OnEdit::Rebuild && !change.dropped_fields.is_empty();
            comparison.changes.insert(id.clone(), change);
        }
        comparison
    }

    /// Takes a step that is added for one that is removed, if they are of one kind. The closest likeness goes first.
    fn pair_new_ids(&mut self, old: Version<'_>, new: Version<'_>) {
        // The two states of one step have the same kind, and only the ends of their ids tell them apart.
        let kind_of = |version: Version<'_>, id: &Name| {
            let kind = version.sized.layout.stage_with_state(id).map(|(_, signature)| signature.kind.clone());
            (kind, id.as_str().split_once('.').map(|(_, part)| part.to_owned()))
        };
        let is_added = |id: &Name| !self.old.steps.contains_key(id) && !self.facts.retained.contains_key(id);
        let mut pairs = Vec::new();
        for (id, step) in self.new.steps.iter().filter(|(id, _)| is_added(id)) {
            for gone in self.removed.iter().filter(|gone| kind_of(old, gone) == kind_of(new, id)) {
                let before = &self.old.steps[gone];
                if !before.topics.is_disjoint(&step.topics) || before.topics == step.topics {
                    let unlikeness =
                        (before.stores != step.stores, before.feed != step.feed, before.fields != step.fields);
                    pairs.push((unlikeness, id.clone(), gone.clone()));
                }
            }
        }
        pairs.sort();
        for (_, id, gone) in pairs {
            if !self.replaces.contains_key(&id) && self.removed.remove(&gone) {
                self.replaces.insert(id, gone);
            }
        }
    }

    /// The steps of the new definition, each with its change.
    pub fn steps(&self) -> impl Iterator<Item = (&Name, &StepLogic, &StepChange)> {
        self.new.steps.iter().map(|(id, step)| (id, step, &self.changes[id]))
    }

    /// The id that the step `id` of the new definition had before.
    pub fn old_id<'b>(&'b self, id: &'b Name) -> &'b Name {
        self.replaces.get(id).unwrap_or(id)
    }
}

type CallsByField = BTreeMap<String, Vec<AccumulatorCall>>;

/// `calls` has the aggregate functions of both, where they are known.
fn compare(old: &StepLogic, new: &StepLogic, calls: [Option<&CallsByField>; 2]) -> StepChange {
    let mut change = StepChange { differs: !new.continues(old), ..StepChange::default() };
    change.dropped_fields = old.fields.keys().filter(|name| !new.fields.contains_key(*name)).cloned().collect();
    let mut reasons = Vec::new();
    for (name, field) in &new.fields {
        let Some(before) = old.fields.get(name) else {
            reasons.push(format!("the field `{name}` is new"));
            continue;
        };
        if before.resolved == field.resolved {
            continue;
        }
        if before.formula == field.formula {
            change.past = Some(format!("a variable in `{name}` has another value"));
            continue;
        }
        // E8: an accumulator is identified by its field and its function, so only another function loses it.
        let [was, is] = calls.map(|fields| {
            let calls = fields.and_then(|fields| fields.get(name)).into_iter().flatten();
            calls.map(|call| call.function.as_str()).collect::<Vec<_>>()
        });
        let count = |all: &[&str], function: &str| all.iter().filter(|other| **other == function).count();
        if was.iter().any(|function| count(&is, function) < count(&was, function)) {
            change.loses_field = true;
            reasons.push(format!("`{name}` changes its function from `{}` to `{}`", was.join(", "), is.join(", ")));
        } else {
            reasons.push(format!("`{name}` accumulates something else"));
        }
    }
    if reasons.is_empty() && (old.stores, &old.holders) != (new.stores, &new.holders) {
        reasons.push(match new.input {
            StepInput::Table => "its topic is read in another way".to_owned(),
            _ if new.holders.is_empty() => "its options change what it stores".to_owned(),
            _ => "its rows are computed in another way".to_owned(),
        });
    }
    change.stores = (!reasons.is_empty()).then(|| reasons.join("; "));
    if old.before != new.before {
        change.past = Some("the steps or sources before it change".to_owned());
    }
    change
}

/// The logic of a definition that release 0.1.0 described. It is taken to be that of `new` wherever the little that was
/// recorded agrees. B2 keeps a rebuild from relying on that.
fn assumed_logic(old: Version<'_>, new: Option<&Description>, new_logic: &Logic) -> Logic {
    let mut logic = Logic { outputs: new_logic.outputs.clone(), ..Logic::sketch(old.sized.layout) };
    for (id, step) in &mut logic.steps {
        let Some(like) = new_logic.steps.get(id) else { continue };
        *step = like.clone();
        let [was, is] = [old.description, new].map(|description| description.and_then(|it| it.accumulators.get(id)));
        let Some((was, is)) = was.zip(is) else { continue };
        step.fields.retain(|name, _| was.contains_key(name));
        for (_, field) in step.fields.iter_mut().filter(|(name, _)| was.get(*name) != is.get(*name)) {
            *field = Default::default();
        }
    }
    // The rows that a step of another id wrote came from the old steps.
    let old_steps = OutputLogic {
        writers: logic.steps.keys().map(|id| (id.clone(), LogicDigest::default())).collect(),
        obstacle: None,
    };
    let is_replaced = logic.steps.keys().any(|id| !new_logic.steps.contains_key(id));
    for output in logic.outputs.values_mut() {
        if is_replaced && output.writers.iter().any(|(holder, _)| !logic.steps.contains_key(holder)) {
            *output = old_steps.clone();
        }
    }
    logic
}
