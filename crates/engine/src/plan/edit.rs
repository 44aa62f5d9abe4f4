//! What an edit would do, in the form that the library, HTTP and `anabranch plan` give.
//!
//! It is made from the verdict of [`judge`], which decides the edit itself too.

use std::collections::BTreeSet;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Plan, Topology};
use anabranch_types::{
    EditKind, Name, RebuildScope, ReplayFacts, Request, SizedLayout, Sizing, Topic, Verdict, Version,
};
use anabranch_types::{judge, refuse_copy};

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
    /// The kinds of change that it makes. Empty if there is no topology to edit.
    pub cases: Vec<EditCase>,
    /// A rebuild would follow, while the running version goes on.
    pub rebuilds: bool,
    /// The topics that the rebuild would read again.
    pub reads: Vec<String>,
    /// The outputs of rows that would get the difference.
    pub publishes: Vec<String>,
    /// The topology whose state and progress it would take over.
    pub renames: Option<String>,
    /// Each stateful step and table of either definition, in order of id.
    pub steps: Vec<StepPlan>,
    /// The repartition topics, by id, that are read to their end and then deleted.
    pub drains: Vec<String>,
    /// What is allowed, and may still surprise.
    pub warnings: Vec<String>,
    /// Why the edit would be refused, with the ways out.
    pub refusal: Option<String>,
}

/// A kind of change that an edit makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EditCase {
    /// Nothing that is stored: only steps on events with no state after them, or settings.
    Events,
    /// The steps on events before a stateful step or a variable in it, or it adds a stateful step on events.
    BeforeState,
    /// A step on rows, or an output of rows.
    Rows,
    /// What a stateful step stores.
    Stored,
    /// It removes a stateful step.
    Removal,
    /// It brings back a step whose state was kept.
    Return,
    /// A case of a later release, read over HTTP.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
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
    /// It goes on, and the new logic applies to it only from now on.
    Changed,
    /// All of it, or one field's, is discarded.
    Lost,
    /// It is computed again from the input.
    Rebuilt,
    /// It is computed again from the rows that other steps store.
    Rederived,
    /// It is deleted once a step with another id has been computed in its place.
    Replaced,
    /// The step is removed, and its state is kept in case it returns.
    Retained,
    /// The step returns, and catches up from the state that was kept.
    Resumed,
    /// A fate of a later release, read over HTTP.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

/// The topology as it is before an edit, which the new plan is compared with.
pub struct EditBaseline<'a> {
    pub old: Version<'a>,
    /// The partition counts that the new definition would get.
    pub new_sizing: &'a Sizing,
    pub facts: &'a ReplayFacts,
}

impl Topology {
    /// What replacing `old` with this definition would do, if their topics keep their partition counts, all their input
    /// is still there, and `old` has run unedited.
    pub fn plan_against(&self, old: &Topology) -> EditPlan {
        let (old, new) = (old.plan(), self.plan());
        let [old_sizing, new_sizing] = [old, new].map(|plan| plan.layout().size(|_| Some(1)).unwrap_or_default());
        let sized = SizedLayout { layout: old.layout(), sizing: &old_sizing };
        let new_sizing = sized.size_next(new.layout(), |_| Some(1)).unwrap_or(new_sizing);
        let (version, facts) = (Version { sized, description: Some(old.description()) }, ReplayFacts::default());
        let baseline = EditBaseline { old: version, new_sizing: &new_sizing, facts: &facts };
        let is_edit = old.name() == new.name() || new.description().renamed_from() == Some(old.name());
        let mut edit = EditPlan::of(is_edit.then_some(baseline), new);
        if !is_edit {
            edit.warnings.push(format!("this is another topology than `{}`, and shares no state with it", old.name()));
            edit.refusal = refuse_copy(new.description(), [(old.name(), &**old.description())]);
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
        let Some(EditBaseline { old, new_sizing, facts }) = baseline else {
            let step = |id: &Name| StepPlan { id: id.to_string(), fate: Fate::New, reason: None };
            edit.steps = new.layout().steps().collect::<BTreeSet<_>>().into_iter().map(step).collect();
            return edit;
        };
        let sized = SizedLayout { layout: new.layout(), sizing: new_sizing };
        let verdict = judge(old, Version { sized, description: Some(new.description()) }, facts, Request::Edit);
        for id in old.sized.layout.steps().chain(new.layout().steps()).collect::<BTreeSet<_>>() {
            let has_state = old.sized.layout.stage_with_state(id).is_some() || facts.retained.contains_key(id);
            let (fate, reason) = fate_of(id, has_state, &verdict);
            edit.steps.push(StepPlan { id: id.to_string(), fate, reason });
        }
        edit.cases = verdict.kinds.iter().map(|kind| case_of(*kind)).collect();
        if edit.cases.is_empty() {
            edit.cases.push(EditCase::Events);
        }
        edit.drains = old.sized.diff(sized).dropped.iter().map(Name::to_string).collect();
        if let Some(scope) = &verdict.scope {
            edit.rebuilds = true;
            edit.reads = verdict.reads.iter().map(Topic::to_string).collect();
            edit.publishes = scope.outputs.iter().map(Topic::to_string).collect();
        }
        let from = &old.sized.layout.topology;
        edit.renames = (from != new.name()).then(|| from.to_string());
        edit.refusal = verdict.refusal.map(|refusal| refusal.message);
        edit.warnings = if edit.refusal.is_none() { verdict.warnings } else { Vec::new() };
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

/// What becomes of the step `id` of either definition. For a refused edit, that is what the edit would need.
fn fate_of(id: &Name, has_state: bool, verdict: &Verdict) -> (Fate, Option<String>) {
    let in_scope = |steps: fn(&RebuildScope) -> &BTreeSet<Name>| verdict.scope.iter().any(|it| steps(it).contains(id));
    let reason_or = |other: &str| Some(verdict.reasons.get(id).cloned().unwrap_or_else(|| other.to_owned()));
    let successor = verdict.scope.iter().flat_map(|scope| &scope.replaces).find(|(_, old)| *old == id);
    if let Some(reason) = verdict.lost.get(id).or(verdict.lost_fields.get(id)) {
        (Fate::Lost, Some(reason.clone()))
    } else if verdict.retained.contains(id) {
        (Fate::Retained, Some("the step is gone, and its state is kept until `purge`".into()))
    } else if let Some((successor, _)) = successor {
        (Fate::Replaced, Some(format!("`{successor}` takes its place")))
    } else if in_scope(|scope| &scope.resumed) {
        (Fate::Resumed, Some("it catches up from where it was removed".into()))
    } else if in_scope(|scope| &scope.rebuilt) {
        (Fate::Rebuilt, reason_or(if has_state { "its results are needed anew" } else { "it is new" }))
    } else if in_scope(|scope| &scope.rederived) {
        (Fate::Rederived, reason_or("the rows that it takes are sent again"))
    } else if let Some(reason) = verdict.changed.get(id) {
        (Fate::Changed, Some(reason.clone()))
    } else if in_scope(|scope| &scope.scratch) {
        (Fate::Kept, Some("a copy of it is replayed, to feed the steps that are rebuilt".into()))
    } else if in_scope(|scope| &scope.rescanned) && has_state {
        (Fate::Kept, Some("it sends its stored rows again".into()))
    } else {
        (if has_state { Fate::Kept } else { Fate::New }, None)
    }
}

fn case_of(kind: EditKind) -> EditCase {
    match kind {
        EditKind::BeforeState => EditCase::BeforeState,
        EditKind::Rows => EditCase::Rows,
        EditKind::Stored => EditCase::Stored,
        EditKind::Removal => EditCase::Removal,
        EditKind::Return => EditCase::Return,
    }
}

impl fmt::Display for Fate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kept => "kept",
            Self::New => "new",
            Self::Changed => "changed",
            Self::Lost => "lost",
            Self::Rebuilt => "rebuilt",
            Self::Rederived => "rederived",
            Self::Replaced => "replaced",
            Self::Retained => "retained",
            Self::Resumed => "resumed",
            Self::Unknown => "unknown",
        })
    }
}

impl fmt::Display for EditCase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Events => "changes nothing that is stored",
            Self::BeforeState => "changes the events that reach a stateful step, or adds such a step",
            Self::Rows => "changes how rows are computed",
            Self::Stored => "changes what a stateful step stores",
            Self::Removal => "removes a stateful step",
            Self::Return => "brings back a removed step",
            Self::Unknown => "changes something that this release does not know",
        })
    }
}
