//! The aggregate calls in an expression. The `aggregate` operator computes their results.

use std::ops::RangeInclusive;

use super::Expr;

/// A call such as `sum(value.q + 5)`, lifted out of a field's expression.
#[derive(Clone, Debug)]
pub struct AggregateCall {
    /// One of the names in `FUNCTIONS`.
    pub function: &'static str,
    /// As many as the function takes. [`Expr::constant`] gives a limit or a percentile.
    pub args: Vec<Expr>,
    /// Where the call is in the text, in bytes.
    pub offset: usize,
}

/// Every aggregate function, and how many arguments it takes.
pub(super) const FUNCTIONS: [(&str, RangeInclusive<usize>); 14] = [
    ("count", 0..=1),
    ("count_if", 1..=1),
    ("sum", 1..=1),
    ("avg", 1..=1),
    ("min", 1..=1),
    ("max", 1..=1),
    ("first", 1..=1),
    ("last", 1..=1),
    ("min_by", 2..=2),
    ("max_by", 2..=2),
    ("top", 3..=3),
    ("count_distinct", 1..=1),
    ("collect", 2..=2),
    ("percentile", 2..=2),
];
