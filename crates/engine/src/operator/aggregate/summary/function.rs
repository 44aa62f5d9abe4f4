//! The aggregate functions, and their calls.

use rust_decimal::Decimal;

use super::entry::Direction;
use crate::expr::Expr;
use crate::operator::aggregate::codec::put;
use crate::record::{Value, ValueError};

/// An aggregate function. The numbers are stored, and are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    Count = 0,
    CountIf = 1,
    Sum = 2,
    Avg = 3,
    Min = 4,
    Max = 5,
    First = 6,
    Last = 7,
    MinBy = 8,
    MaxBy = 9,
    Top = 10,
    CountDistinct = 11,
    Collect = 12,
    Percentile = 13,
}

const NAMES: [(&str, Function); 14] = [
    ("count", Function::Count),
    ("count_if", Function::CountIf),
    ("sum", Function::Sum),
    ("avg", Function::Avg),
    ("min", Function::Min),
    ("max", Function::Max),
    ("first", Function::First),
    ("last", Function::Last),
    ("min_by", Function::MinBy),
    ("max_by", Function::MaxBy),
    ("top", Function::Top),
    ("count_distinct", Function::CountDistinct),
    ("collect", Function::Collect),
    ("percentile", Function::Percentile),
];

impl Function {
    pub(super) fn numbered(number: u8) -> Option<Self> {
        NAMES.iter().map(|(_, function)| *function).find(|function| *function as u8 == number)
    }

    /// Which way the function's entries are sorted, so that those in its result come first.
    pub(super) fn direction(self) -> Direction {
        match self {
            Self::Max | Self::Last | Self::MaxBy | Self::Top => Direction::Descending,
            _ => Direction::Ascending,
        }
    }

    pub fn goes_by_time(self) -> bool {
        matches!(self, Self::First | Self::Last | Self::Collect)
    }

    /// Whether it sorts by values of the user's, which may turn out to have no order between them.
    #[inline]
    pub(super) fn compares(self) -> bool {
        matches!(self, Self::Min | Self::Max | Self::MinBy | Self::MaxBy | Self::Top | Self::Percentile)
    }
}

/// One call of a function in a field.
pub struct CompiledCall {
    pub function: Function,
    /// None only for `count()`.
    pub item: Option<Expr>,
    pub order: Option<Expr>,
    /// How many entries the result needs.
    pub limit: u64,
    pub(super) percent: Decimal,
    field: String,
    /// Identifies the call's accumulator wherever that is stored or sent, because revisions with different fields read
    /// each other's data. It encodes the function, the call's number among that function's calls in the field, and the
    /// field's name.
    pub tag: Vec<u8>,
}

impl CompiledCall {
    /// The call of `name` that follows the `earlier` ones in `field`. The number of arguments has been checked.
    pub fn new(name: &str, arguments: &[Expr], field: &str, earlier: &[CompiledCall]) -> Result<Self, String> {
        let known = NAMES.iter().find(|(known, _)| *known == name);
        let &(_, function) = known.ok_or_else(|| format!("`{name}` is not an aggregate function"))?;
        let constant = arguments.last().and_then(Expr::constant);
        let (mut limit, mut percent) = (1, Decimal::ZERO);
        match function {
            Function::Top | Function::Collect => {
                let items = constant.and_then(Value::to_whole).filter(|items| *items > 0);
                let refusal = || format!("the last argument of `{name}` must be a constant whole number, at least 1");
                limit = items.ok_or_else(refusal)?.unsigned_abs();
            }
            Function::Percentile => {
                let within = |percent: &Decimal| (Decimal::ZERO..=Decimal::ONE_HUNDRED).contains(percent);
                let given = constant.and_then(Value::to_decimal).filter(within);
                percent = given.ok_or("the last argument of `percentile` must be a constant number from 0 to 100")?;
                limit = u64::MAX;
            }
            _ => {}
        }
        let has_order = matches!(function, Function::MinBy | Function::MaxBy | Function::Top);
        let (item, order) = (arguments.first().cloned(), arguments.get(1).filter(|_| has_order).cloned());
        let mut tag = Vec::new();
        put(&(function as u8, earlier.iter().filter(|call| call.function == function).count(), field), &mut tag);
        Ok(Self { function, item, order, limit, percent, field: field.into(), tag })
    }

    /// Says in which field `error` arose.
    pub fn in_field(&self, error: ValueError) -> ValueError {
        ValueError::new(format!("in `{}`: {error}", self.field))
    }
}
