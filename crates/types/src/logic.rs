//! What each stateful step and each output of rows is computed from, as digests that two definitions can compare.
//!
//! The catalog stores this in a [`Description`](super::Description), so that the leader can judge an edit without
//! either file. It holds no expression, and so no value of a variable.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Input, Layout, LogicDigest, Millis, Name, Topic, digest_of};

/// The logic of one definition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Logic {
    #[serde(skip_serializing_if = "is_default")]
    pub on_edit: OnEdit,
    /// The file says `on_state_loss: allow`.
    #[serde(skip_serializing_if = "is_default")]
    pub allows_state_loss: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub renamed_from: Option<Name>,
    /// B11: the definition without its name. `None` if it reads no old records, and so could send nothing again.
    pub nameless: Option<LogicDigest>,
    /// By the id of the state, as in the layout.
    pub steps: BTreeMap<Name, StepLogic>,
    /// The topics that get rows. All `topic_from` outputs of rows share the entry `topic_from *`.
    pub outputs: BTreeMap<Topic, OutputLogic>,
    /// The topics whose records it takes as events: those of `sources`, and those of tables before a `changes`.
    pub event_topics: BTreeSet<Topic>,
    #[serde(skip_serializing_if = "is_default")]
    pub dead_letters: Option<Topic>,
}

/// Whether an edit may read input again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnEdit {
    /// Only if the edit changes what a step stores, and the rebuild is faithful.
    #[default]
    Auto,
    /// Whenever the edit could change a stored result.
    Rebuild,
    /// Never.
    Forward,
}

/// What one step's state is computed from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepLogic {
    pub input: StepInput,
    /// The step's own options that decide what it stores, apart from `fields`. If it takes rows, this also covers the
    /// steps between it and its `holders`.
    pub stores: LogicDigest,
    /// What it accumulates: the fields of an aggregate, or the expressions of a fold.
    #[serde(skip_serializing_if = "is_default")]
    pub fields: BTreeMap<String, FieldLogic>,
    /// The sources and the steps on events before it. It leaves out what makes keys, which the signature covers, and
    /// what the stateful steps among them store, which is their own matter.
    pub before: LogicDigest,
    /// Everything before it, and its own options such as `grace`, with the values of variables and files.
    pub feed: LogicDigest,
    /// Every stateful step whose results reach it. The two states of one step list each other.
    #[serde(skip_serializing_if = "is_default")]
    pub upstream: BTreeSet<Name>,
    /// The nearest steps before it that store the rows which it takes.
    #[serde(skip_serializing_if = "is_default")]
    pub holders: BTreeSet<Name>,
    /// The windowed aggregates of which it stores only the rows of open windows. That includes the aggregate itself.
    #[serde(skip_serializing_if = "is_default")]
    pub open_windows_of: BTreeSet<Name>,
    /// The topics whose records reach it.
    pub topics: BTreeSet<Topic>,
    /// B3: those of `topics` of which it needs every record, and not only the last of each key.
    #[serde(skip_serializing_if = "is_default")]
    pub history: BTreeSet<Topic>,
    /// A generator whose records reach it.
    #[serde(skip_serializing_if = "is_default")]
    pub generator: Option<Name>,
    /// B2: the step on its way that makes its state depend on when it ran, in words for the user.
    #[serde(skip_serializing_if = "is_default")]
    pub timing: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub span: Option<TimeSpan>,
    /// It is a windowed aggregate with `emit: final`.
    #[serde(skip_serializing_if = "is_default")]
    pub emits_final: bool,
}

/// What a state is made from, which decides how it can be made again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepInput {
    /// Events, or the versions of rows. Only a replay of the input gives them again.
    #[default]
    Events,
    /// The records of a table's topic.
    Table,
    /// The rows that other steps store.
    Rows,
}

/// What one field accumulates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FieldLogic {
    /// With the names of variables.
    pub formula: LogicDigest,
    /// With their values.
    pub resolved: LogicDigest,
}

/// How long in event time a step keeps a record's effect open.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeSpan {
    /// Tumbling windows have `every` equal to `size`.
    Fixed {
        size: Millis,
        every: Millis,
        zone: Option<String>,
        grace: Millis,
    },
    Session {
        gap: Millis,
        grace: Millis,
    },
    Sliding {
        size: Millis,
        grace: Millis,
    },
    Join {
        before: Millis,
        after: Millis,
        grace: Millis,
    },
    Dedupe {
        within: Millis,
    },
}

/// What the rows of one topic are computed from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct OutputLogic {
    /// For each flow that writes it: the nearest step that stores its rows, and a digest of the way from there.
    pub writers: BTreeSet<(Name, LogicDigest)>,
    /// Why the difference cannot be published there, in words for the user.
    #[serde(skip_serializing_if = "is_default")]
    pub obstacle: Option<String>,
}

impl Logic {
    /// The value of [`Layout::logic`]: a digest that changes with every edit for which the leader must do something.
    /// A topology without state has none. It goes into layout ids, so it is frozen.
    pub fn layout_digest(&self) -> Option<u64> {
        let follows_all = self.on_edit == OnEdit::Rebuild;
        let mut steps = Vec::new();
        for (id, step) in &self.steps {
            let formulas: Vec<_> = step.fields.iter().map(|(name, field)| (name, field.formula)).collect();
            steps.push((id, step.stores, formulas, &step.holders, follows_all.then(|| step.lineage())));
        }
        let outputs: Vec<_> = self.outputs.iter().map(|(topic, output)| (topic, &output.writers)).collect();
        (!steps.is_empty()).then(|| digest_of(&(steps, outputs)))
    }

    /// One digest of all that could change a stored result.
    pub fn lineage(&self) -> u64 {
        let steps: Vec<_> = self.steps.iter().map(|(id, step)| (id, step.lineage())).collect();
        digest_of(&(steps, self.layout_digest()))
    }

    /// Whether `id` is one of the two states of a foreign-key lookup.
    pub fn has_two_states(&self, id: &Name) -> bool {
        let upstream_of = |id: &Name| self.steps.get(id).into_iter().flat_map(|step| &step.upstream);
        upstream_of(id).any(|other| upstream_of(other).any(|it| it == id))
    }

    /// The little that a layout alone tells: every step is taken to follow the steps and topics of the stages that feed
    /// its own. It stands in where no logic is recorded, and tests start from it.
    pub fn sketch(layout: &Layout) -> Self {
        let mut logic = Self::default();
        for stage in layout.stages.values() {
            let (mut stages, mut visited) = (vec![stage], 0);
            while let Some(reader) = stages.get(visited).copied() {
                for feeder in layout.stages.values() {
                    if reader.repartitions().any(|id| feeder.feeds.contains(id)) && !stages.contains(&feeder) {
                        stages.push(feeder);
                    }
                }
                visited += 1;
            }
            let topics: BTreeSet<_> =
                stages.iter().flat_map(|stage| &stage.inputs).filter_map(Input::topic).cloned().collect();
            let upstream: BTreeSet<_> = stages[1..].iter().flat_map(|stage| stage.state.keys()).cloned().collect();
            for (id, signature) in &stage.state {
                let is_windowed = signature.kind == "aggregate" && !signature.window.is_empty();
                let step = StepLogic {
                    upstream: upstream.clone(),
                    open_windows_of: is_windowed.then(|| id.clone()).into_iter().collect(),
                    topics: topics.clone(),
                    history: topics.clone(),
                    ..StepLogic::default()
                };
                logic.steps.insert(id.clone(), step);
            }
        }
        logic
    }
}

impl StepLogic {
    /// Whether state that was computed under `old` is what this logic would have computed. A field that only `old` has
    /// makes no difference.
    pub fn continues(&self, old: &Self) -> bool {
        (self.stores, self.feed) == (old.stores, old.feed)
            && self
                .fields
                .iter()
                .all(|(name, field)| old.fields.get(name).is_some_and(|old| old.resolved == field.resolved))
    }

    fn lineage(&self) -> u64 {
        let fields: Vec<_> = self.fields.iter().map(|(name, field)| (name, field.resolved)).collect();
        digest_of(&(self.stores, self.feed, fields))
    }
}

impl LogicDigest {
    pub fn of(data: &impl Serialize) -> Self {
        Self(digest_of(data))
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
