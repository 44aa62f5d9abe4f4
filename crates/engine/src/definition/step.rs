//! The steps of a flow.

use serde::Serialize;

use super::canonical::is_default;
use super::{At, Expression, Field, FieldPath, Json, Located, Shape};
use anabranch_types::{Millis, Name};

/// An item of `steps`.
#[derive(Clone, Debug, Serialize)]
pub struct Step {
    #[serde(skip)]
    pub at: At,
    pub kind: StepKind,
}

/// What a step does.
#[derive(Clone, Debug, Serialize)]
pub enum StepKind {
    Filter(Expression),
    Map(Shape),
    /// At least one field. None lies inside another.
    Set(Vec<Field<Shape, FieldPath>>),
    /// At least one field.
    Drop(Vec<FieldPath>),
    FlatMap(Expression),
    KeyBy(Expression),
    /// At least one header. An expression that gives null removes its header.
    SetHeaders(Vec<Field<Expression>>),
    Log(Shape),
    Changes,
    Call(Call),
    Aggregate(Aggregate),
    Lookup(Lookup),
    Join(Join),
    Dedupe(Dedupe),
    Fold(Fold),
}

impl StepKind {
    /// The word that the file uses for it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Filter(_) => "filter",
            Self::Map(_) => "map",
            Self::Set(_) => "set",
            Self::Drop(_) => "drop",
            Self::FlatMap(_) => "flat_map",
            Self::KeyBy(_) => "key_by",
            Self::SetHeaders(_) => "set_headers",
            Self::Log(_) => "log",
            Self::Changes => "changes",
            Self::Call(_) => "call",
            Self::Aggregate(_) => "aggregate",
            Self::Lookup(_) => "lookup",
            Self::Join(_) => "join",
            Self::Dedupe(_) => "dedupe",
            Self::Fold(_) => "fold",
        }
    }

    /// The id of a stateful step. No other step has it, though a source, table or flow may have the same name.
    pub fn id(&self) -> Option<&Located<Name>> {
        match self {
            Self::Aggregate(Aggregate { id, .. })
            | Self::Lookup(Lookup { id, .. })
            | Self::Join(Join { id, .. })
            | Self::Dedupe(Dedupe { id, .. })
            | Self::Fold(Fold { id, .. }) => Some(id),
            Self::Call(call) => call.id.as_ref(),
            _ => None,
        }
    }
}

/// Runs a processor that the embedding program registered.
#[derive(Clone, Debug, Serialize)]
pub struct Call {
    pub processor: Located<Name>,
    /// Only a processor that keeps state needs one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<Located<Name>>,
    /// The processor's own settings: plain data, not expressions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub with: Option<Json>,
}

/// Groups records and computes fields over each group.
#[derive(Clone, Debug, Serialize)]
pub struct Aggregate {
    pub id: Located<Name>,
    #[serde(skip_serializing_if = "GroupBy::is_key")]
    pub by: GroupBy,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<Window>,
    /// `Final` only with a window.
    #[serde(skip_serializing_if = "is_default")]
    pub emit: Emit,
    /// Expressions over aggregate calls. Their names differ from those of `by` and of the window's bounds.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fields: Vec<Field<Expression>>,
    /// Only without a window; never zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Millis>,
}

/// What makes a group.
#[derive(Clone, Debug, Serialize)]
pub enum GroupBy {
    /// No `by`: the record's key.
    Key,
    /// `by: EXPR`.
    Expression(Expression),
    /// `by: {NAME: EXPR, ..}`, whose fields are copied into the output. With no fields, there is one group,
    /// with the key `all`.
    Fields(Vec<Field<Expression>>),
}

impl GroupBy {
    fn is_key(&self) -> bool {
        matches!(self, Self::Key)
    }
}

/// When an aggregate gives results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum Emit {
    #[default]
    Updates,
    Final,
}

/// The window of an aggregate.
#[derive(Clone, Debug, Serialize)]
pub struct Window {
    #[serde(skip)]
    pub at: At,
    pub kind: WindowKind,
    /// The default depends on the window's size, so the canonical form always has this.
    pub grace: Millis,
}

/// The type of a window, and its size. Sizes, steps and gaps are never zero, and a zone is one that the time zone
/// database knows. No duration in a definition is over 1,000 years, so sums of a few cannot overflow.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum WindowKind {
    Tumbling {
        size: Millis,
        #[serde(skip_serializing_if = "Option::is_none")]
        zone: Option<String>,
    },
    /// `every` is at most `size`, and a record falls into at most 10,000 windows.
    Hopping {
        size: Millis,
        every: Millis,
        #[serde(skip_serializing_if = "Option::is_none")]
        zone: Option<String>,
    },
    Session {
        gap: Millis,
    },
    Sliding {
        size: Millis,
    },
}

/// Adds a table's row to each record.
#[derive(Clone, Debug, Serialize)]
pub struct Lookup {
    /// The table's name unless the file gives one.
    pub id: Located<Name>,
    /// A table or a flow, never a source.
    pub table: Located<Name>,
    /// The key to look up. With `None`, it is the record's key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Expression>,
    /// The field that takes the result, which the file calls `as`.
    pub field: String,
    #[serde(skip_serializing_if = "is_default")]
    pub kind: LookupKind,
    /// The file calls this `at`.
    #[serde(skip_serializing_if = "is_default")]
    pub time: LookupTime,
}

/// What a lookup does on a miss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum LookupKind {
    #[default]
    Inner,
    Left,
}

/// Which version of a row a lookup sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum LookupTime {
    #[default]
    Latest,
    EventTime {
        history: Millis,
    },
}

/// Pairs events that are close in time: left - `before` <= right <= left + `after`.
#[derive(Clone, Debug, Serialize)]
pub struct Join {
    pub id: Located<Name>,
    /// A source or a flow, never a table.
    pub with: Located<Name>,
    /// The join key. With `None`, it is the record's key. The same goes for `with_key`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Expression>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub with_key: Option<Expression>,
    pub before: Millis,
    pub after: Millis,
    /// The default depends on the bounds, so the canonical form always has this.
    pub grace: Millis,
    #[serde(skip_serializing_if = "is_default")]
    pub kind: JoinKind,
    /// The field that takes the result, which the file calls `as`.
    pub field: String,
}

/// Which unmatched events a join emits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum JoinKind {
    #[default]
    Inner,
    Left,
    Outer,
}

/// Drops repeated events.
#[derive(Clone, Debug, Serialize)]
pub struct Dedupe {
    pub id: Located<Name>,
    #[serde(skip_serializing_if = "GroupBy::is_key")]
    pub by: GroupBy,
    pub within: Millis,
}

/// Custom keyed state.
#[derive(Clone, Debug, Serialize)]
pub struct Fold {
    pub id: Located<Name>,
    #[serde(skip_serializing_if = "GroupBy::is_key")]
    pub by: GroupBy,
    /// Null unless the file gives one.
    #[serde(skip_serializing_if = "Shape::is_null")]
    pub start: Shape,
    pub update: Shape,
    /// The field that takes the result, which the file calls `as`.
    pub field: String,
    /// Never zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Millis>,
    /// Only with a timeout.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_timeout: Option<Shape>,
}
