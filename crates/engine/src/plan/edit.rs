//! Works out what an edit does to a topology's state: which steps keep theirs, and whether the edit is refused.
//!
//! The preview of an edit and the edit itself both use [`EditPlan::of`], so they cannot disagree.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Plan, Topology};
use anabranch_types::{AccumulatorCall, Description, Name, SizedLayout, Sizing};

/// What would happen if a definition replaced the one before it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct EditPlan {
    /// The topology's name.
    pub name: String,
    /// The revision that it would have.
    pub revision: String,
    /// The layout that it would have.
    pub layout: String,
    /// It behaves exactly as the one before.
    pub changes_nothing: bool,
    /// A rebalance would follow.
    pub rebalances: bool,
    /// Each stateful step and table of either definition, in order of id.
    pub steps: Vec<StepPlan>,
    /// The repartition topics, by id, that are read to their end and then deleted.
    pub drains: Vec<String>,
    /// What is allowed, and may still surprise.
    pub warnings: Vec<String>,
    /// Why the edit would be refused, with the ways out.
    pub refusal: Option<String>,
}

/// What an edit does to one step's state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct StepPlan {
    /// The step's id.
    pub id: String,
    /// What becomes of its state.
    pub fate: Fate,
    /// Why, unless it is simply kept or new.
    pub reason: Option<String>,
}

/// What becomes of a step's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fate {
    /// It goes on as it is.
    Kept,
    /// There is none yet.
    New,
    /// It goes on, but its fields or what they accumulate are no longer all the same.
    Changed,
    /// All of it, or one field's, is discarded.
    Lost,
    /// A fate of a later release, read over HTTP.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

/// The topology as it is before an edit, which the new plan is compared with.
pub struct EditBaseline<'a> {
    pub old: SizedLayout<'a>,
    pub description: Option<&'a Description>,
    /// The partition counts that the new definition would get.
    pub new_sizing: &'a Sizing,
}

type AccumulatorsByField = BTreeMap<String, Vec<AccumulatorCall>>;

impl Topology {
    /// What replacing `old` with this definition would do, if their topics keep their partition counts.
    pub fn plan_against(&self, old: &Topology) -> EditPlan {
        let (old, new) = (old.plan(), self.plan());
        let [old_sizing, new_sizing] = [old, new].map(|plan| plan.layout().size(|_| Some(1)).unwrap_or_default());
        let sized = SizedLayout { layout: old.layout(), sizing: &old_sizing };
        let new_sizing = sized.size_next(new.layout(), |_| Some(1)).unwrap_or(new_sizing);
        let baseline = EditBaseline { old: sized, description: Some(old.description()), new_sizing: &new_sizing };
        let is_same_name = old.name() == new.name();
        let mut edit = EditPlan::of(is_same_name.then_some(baseline), new);
        if !is_same_name {
            edit.warnings.push(format!("this is another topology than `{}`, and shares no state with it", old.name()));
        }
        EditPlan {
            changes_nothing: old.revision() == new.revision(),
            rebalances: old.layout_id() != new.layout_id(),
            ..edit
        }
    }
}

impl EditPlan {
    /// E9: compares `new` with `baseline`, which is `None` if no topology of this name is stored.
    #[doc(hidden)]
    pub fn of(baseline: Option<EditBaseline<'_>>, new: &Plan) -> Self {
        let mut edit = Self::named(new);

        // Every step starts as new. For a step that the old layout has too, the layouts decide whether its whole state
        // is lost. If it is not, an aggregate may still lose or change single fields.
        let mut fates: BTreeMap<&Name, _> = new.layout().steps().map(|step| (step, (Fate::New, None))).collect();
        if let Some(EditBaseline { old, description, new_sizing }) = baseline {
            let mut diff = old.diff(SizedLayout { layout: new.layout(), sizing: new_sizing });
            for step in old.layout.steps() {
                let fields = description
                    .and_then(|old| old.accumulators.get(step))
                    .zip(new.description().accumulators.get(step));
                let fate = match (diff.lost.remove(step), fields) {
                    (Some(reason), _) => (Fate::Lost, Some(reason)),
                    (None, Some((old, new))) => fate_of_fields(old, new),
                    (None, None) => (Fate::Kept, None),
                };
                fates.insert(step, fate);
            }
            edit.drains = diff.dropped.iter().map(Name::to_string).collect();
        }
        edit.steps =
            fates.into_iter().map(|(id, (fate, reason))| StepPlan { id: id.to_string(), fate, reason }).collect();

        // Losing state refuses the edit, unless the new definition allows that.
        let describe_steps = |fate| {
            let steps = edit.steps.iter().filter(move |step| step.fate == fate);
            steps
                .map(|step| format!("`{}` ({})", step.id, step.reason.as_deref().unwrap_or_default()))
                .collect::<Vec<_>>()
        };
        let (changed, lost) = (describe_steps(Fate::Changed), describe_steps(Fate::Lost));
        edit.warnings.extend(changed.iter().map(|step| format!("keeps the state of {step}")));
        if new.allows_state_loss() {
            edit.warnings.extend(lost.iter().map(|step| format!("discards the state of {step}")));
        } else if !lost.is_empty() {
            edit.refusal = Some(format!(
                "this would lose the state of {}. To go ahead, set `on_state_loss: allow`. To keep that state, leave \
                 the step as it is and add the new one under another `id`, or the new field under another name",
                lost.join(" and ")
            ));
        }
        edit
    }

    /// The result for a file that reaches an instance after the cluster has moved on from its layout. It changes
    /// nothing.
    #[doc(hidden)]
    pub fn outdated(new: &Plan) -> Self {
        let warning = "the cluster has moved on from this layout, so here the topology is `outdated`".to_owned();
        Self { warnings: vec![warning], ..Self::named(new) }
    }

    /// An empty result with only the name and the digests of `new`.
    fn named(new: &Plan) -> Self {
        let (revision, layout) = (new.revision().to_string(), new.layout_id().to_string());
        Self { name: new.name().to_string(), revision, layout, ..Self::default() }
    }
}

/// E8: compares the fields of an aggregate before and after an edit.
///
/// An accumulator is identified by its field and its function, not by its argument. So a new argument keeps the
/// accumulator, and a new function loses it.
fn fate_of_fields(old: &AccumulatorsByField, new: &AccumulatorsByField) -> (Fate, Option<String>) {
    let (mut lost, mut changed) = (Vec::new(), Vec::new());
    let functions = |calls: &[AccumulatorCall]| calls.iter().map(|call| call.function.clone()).collect::<Vec<_>>();
    for (field, calls) in new {
        let Some(before) = old.get(field) else {
            changed.push(format!("the new field `{field}` starts empty"));
            continue;
        };
        let (was, is) = (functions(before), functions(calls));
        let count = |all: &[String], function| all.iter().filter(|other| *other == function).count();
        if was.iter().any(|function| count(&is, function) < count(&was, function)) {
            lost.push(format!("`{field}` changes its function from `{}` to `{}`", was.join(", "), is.join(", ")));
        } else if is.len() > was.len() {
            changed.push(format!("the new call in `{field}` starts empty"));
        } else if before != calls {
            changed.push(format!("`{field}` goes on accumulating, with another argument"));
        }
    }
    changed.extend(
        old.keys().filter(|field| !new.contains_key(*field)).map(|field| format!("the field `{field}` is dropped")),
    );
    match (lost.is_empty(), changed.is_empty()) {
        (false, _) => (Fate::Lost, Some(lost.join("; "))),
        (true, false) => (Fate::Changed, Some(changed.join("; "))),
        (true, true) => (Fate::Kept, None),
    }
}

impl fmt::Display for Fate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kept => "kept",
            Self::New => "new",
            Self::Changed => "changed",
            Self::Lost => "lost",
            Self::Unknown => "unknown",
        })
    }
}
