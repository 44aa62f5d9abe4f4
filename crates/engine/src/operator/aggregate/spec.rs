//! A compiled `aggregate`.

use std::ops::Range;
use std::sync::Arc;

use smol_str::SmolStr;

use super::summary::CompiledCall;
use super::window::Window;
use crate::expr::Expr;
use crate::format::Projection;
use crate::operator::{FieldOrder, OperatorContext, Policy};
use anabranch_types::Millis;

/// The options of one `aggregate`, which all its operators share.
pub struct AggregateSpec {
    pub grouping: Grouping,
    pub order: FieldOrder,
    /// Every aggregate call in `fields`.
    pub calls: Arc<[CompiledCall]>,
    pub fields: Vec<(SmolStr, FieldSource)>,
    pub window: Option<Window>,
    pub emits_updates: bool,
    pub ttl: Option<Millis>,
}

/// The forms of `by`.
pub enum Grouping {
    Key,
    Expression(Expr),
    Fields(Vec<(SmolStr, Expr)>),
}

impl Grouping {
    /// The expression that gives the group's key, if there is just one.
    pub fn only_expr(&self) -> Option<&Expr> {
        match self {
            Self::Expression(expr) => Some(expr),
            Self::Fields(fields) if fields.len() == 1 => Some(&fields[0].1),
            _ => None,
        }
    }

    /// The order of fields in the group's key, for records whose own keys have the order `own`.
    pub fn order(&self, own: &FieldOrder) -> FieldOrder {
        match (self.only_expr(), self) {
            _ if self.is_own_key() => own.clone(),
            (None, Self::Fields(fields)) => FieldOrder::Sorted(fields.iter().map(|(name, _)| name.clone()).collect()),
            (expr, _) => expr.map_or(FieldOrder::AsGiven, FieldOrder::of),
        }
    }

    /// Whether a record's group is its own key.
    pub fn is_own_key(&self) -> bool {
        matches!(self, Self::Key) || self.only_expr().is_some_and(|expr| expr.canonical() == "key")
    }
}

/// Where the value of a result's field comes from.
pub enum FieldSource {
    /// The result of the call with this index.
    CompiledCall(usize),
    /// An expression over these calls.
    Computed(Expr, Range<usize>),
}

impl AggregateSpec {
    /// The parts of a record's value that it reads.
    pub(super) fn reads(&self) -> Projection {
        let mut reads = Projection::default();
        match &self.grouping {
            Grouping::Key => {}
            Grouping::Expression(expr) => reads.merge(expr.reads()),
            Grouping::Fields(fields) => fields.iter().for_each(|(_, expr)| reads.merge(expr.reads())),
        }
        self.calls
            .iter()
            .flat_map(|call| call.item.iter().chain(&call.order))
            .for_each(|expr| reads.merge(expr.reads()));
        reads
    }

    pub fn uses_time(&self) -> bool {
        self.window.is_some() || self.ttl.is_some()
    }

    /// Whether one stored value may hold the items of several records. Over rows it always may.
    pub(super) fn keeps_several(&self) -> bool {
        let subtracts = match &self.window {
            Some(Window::Fixed(grid)) => grid.overlaps(),
            window => matches!(window, Some(Window::Sliding { .. })),
        };
        subtracts || self.calls.iter().any(|call| call.limit > 1)
    }

    /// Whether records must be numbered as they arrive.
    pub(super) fn counts_arrivals(&self) -> bool {
        self.calls.iter().any(|call| call.function.goes_by_time())
    }

    /// Whether each event's update must be computed in a dry run before the event is added. A computed field can fail
    /// when the update is emitted, and only under `errors: fail` does a replay then undo the event.
    pub(super) fn needs_dry_run(&self, cx: &OperatorContext<'_>) -> bool {
        cx.shared.policy != Policy::Fail
            && self.emits_updates
            && self.fields.iter().any(|(_, output)| matches!(output, FieldSource::Computed(..)))
    }
}
