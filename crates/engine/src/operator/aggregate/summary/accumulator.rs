//! The running state of one aggregate call, such as `sum(value.total)`.
//!
//! A record becomes an accumulator of one item, and everything after that is adding and subtracting accumulators. Bad
//! data cannot make either fail. `check` finds a bad combination beforehand or, where it cannot, `result` does.

use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;

use super::bag::Bag;
use super::condense::{identity, rounded};
use super::entry::{BagEntry, by_json, by_value};
use super::function::{CompiledCall, Function};
use super::pages::Pages;
use super::total::ExactSum;
use crate::operator::OperatorError;
use crate::operator::aggregate::codec::{put, take};
use crate::record::{MAX_RECORD_BYTES, Value, ValueError, binary, inexact, too_large};
use anabranch_types::Millis;

/// The first byte of a stored accumulator, so that a reader can pass over a function that it does not know.
const COUNT: u8 = 0;
const TOTAL: u8 = 1;
const EXTREME: u8 = 2;
const BAG: u8 = 3;

#[derive(Clone, Debug)]
pub enum Accumulator {
    Count(i64),
    ExactSum(ExactSum),
    /// The best value so far for `min` or `max`, or null if there is none. It becomes a bag when values may be
    /// retracted.
    Extreme(Value),
    Bag(Bag),
}

impl Accumulator {
    pub fn empty(function: Function) -> Self {
        match function {
            Function::Count | Function::CountIf => Self::Count(0),
            Function::Sum | Function::Avg => Self::ExactSum(ExactSum::default()),
            Function::Min | Function::Max => Self::Extreme(Value::Null),
            _ => Self::Bag(Bag::default()),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Count(count) => *count == 0,
            Self::ExactSum(total) => total.is_empty(),
            Self::Extreme(best) => best.is_null(),
            Self::Bag(bag) => bag.count() == 0,
        }
    }

    /// Empties an accumulator that has no pages, and keeps its allocation.
    #[inline]
    pub fn clear(&mut self) {
        match self {
            Self::Count(count) => *count = 0,
            Self::ExactSum(total) => total.clear(),
            Self::Extreme(best) => *best = Value::Null,
            Self::Bag(bag) => bag.reset(None),
        }
    }

    /// The fast path of [`Self::start`], for one integer. Returns false for a bag, which has no fast path.
    #[inline(always)]
    pub fn start_plain(&mut self, int: i64) -> bool {
        match self {
            Self::Count(count) => *count = int,
            Self::ExactSum(total) => total.start_over(int),
            Self::Extreme(best) => best.assign(&Value::Int(int)),
            Self::Bag(_) => return false,
        }
        true
    }

    /// Gives an empty accumulator its first record. No argument of the call may be null.
    #[inline]
    pub fn start(
        &mut self,
        function: Function,
        item: Value,
        order: Option<Value>,
        time: Millis,
    ) -> Result<(), ValueError> {
        let refuse = |needs, found: &Value| ValueError::new(format!("{needs}, not {}", found.type_name()));
        let item = match (&*self, item) {
            // A sum would take it for a double.
            (Self::ExactSum(_), long) if long.is_long_decimal() => {
                Value::Decimal(long.to_decimal().ok_or_else(inexact)?)
            }
            (_, item) => item,
        };
        match (self, function, item) {
            (Self::Count(count), Function::CountIf, Value::Bool(holds)) => *count = holds.into(),
            (Self::Count(_), Function::CountIf, other) => return Err(refuse("`count_if` needs true or false", &other)),
            (Self::Count(count), ..) => *count = 1,
            (Self::ExactSum(total), Function::Sum, term) => {
                if !total.start(&term) {
                    return Err(refuse("`sum` needs a finite number", &term));
                }
                // Arithmetic refuses an integer beyond 64 bits, which a double would round.
                if matches!(&term, Value::Number(number) if number.is_integer()) {
                    Value::Int(0).add(&term)?;
                }
            }
            (Self::ExactSum(total), _, term) => {
                if matches!(term, Value::Duration(_)) || !total.start(&term) {
                    return Err(refuse("`avg` needs a finite number", &term));
                }
            }
            (Self::Extreme(best), _, value) => *best = value.compare(&value).map(|_| value)?,
            (Self::Bag(bag), Function::CountDistinct, item) => bag.reset(Some(BagEntry::of(identity(item)?))),
            (Self::Bag(bag), Function::Percentile, item) => {
                let rounded = rounded(&item).ok_or_else(|| refuse("`percentile` needs a finite number", &item))?;
                bag.reset(Some(BagEntry::of(rounded)));
            }
            (Self::Bag(bag), _, item) => {
                let order = order.unwrap_or(Value::Int(time));
                order.compare(&order)?;
                bag.reset(Some(BagEntry { item, ..BagEntry::of(order) }));
            }
        }
        Ok(())
    }

    /// Fails if adding `other` would make the result fail, as far as that shows without reading pages.
    #[inline]
    pub fn check(&self, other: &Self, function: Function) -> Result<(), ValueError> {
        match (self, other) {
            (Self::ExactSum(a), Self::ExactSum(b)) => {
                a.check(b, if function == Function::Sum { ExactSum::sum } else { ExactSum::mean })
            }
            (Self::Count(_), _) | (Self::Extreme(Value::Int(_)), Self::Extreme(Value::Int(_))) => Ok(()),
            _ if function.compares() => {
                self.sample().zip(other.sample()).map_or(Ok(()), |(a, b)| a.compare(b).map(drop))
            }
            _ => Ok(()),
        }
    }

    #[inline]
    fn sample(&self) -> Option<&Value> {
        match self {
            Self::Extreme(best) => Some(best),
            Self::Bag(bag) => bag.sample().map(|entry| &entry.order),
            _ => None,
        }
    }

    /// Adds `other`. With a `limit`, keeps only what a result of that many items needs. With none, keeps everything, so
    /// that `subtract` can undo the addition.
    #[inline]
    pub fn add(
        &mut self,
        other: &Self,
        function: Function,
        limit: Option<u64>,
        pages: &mut Pages<'_>,
    ) -> Result<(), OperatorError> {
        match (&mut *self, other) {
            (Self::Count(a), Self::Count(b)) => *a = a.saturating_add(*b),
            (Self::ExactSum(a), Self::ExactSum(b)) => a.add(b, 1),
            (Self::Extreme(Value::Int(best)), Self::Extreme(Value::Int(rival))) if limit.is_some() => {
                *best = if function == Function::Max { *rival.max(best) } else { *rival.min(best) };
            }
            (_, Self::Extreme(Value::Null)) => {}
            (Self::Extreme(best @ Value::Null), Self::Extreme(rival)) => *best = rival.clone(),
            (Self::Extreme(best), Self::Extreme(rival)) if limit.is_some() => {
                if function.direction().apply(by_value(rival, best)).then_with(|| by_json(rival, best)).is_lt() {
                    *best = rival.clone();
                }
            }
            _ => return self.add_entries(other, function, limit, pages),
        }
        Ok(())
    }

    fn add_entries(
        &mut self,
        other: &Self,
        function: Function,
        limit: Option<u64>,
        pages: &mut Pages<'_>,
    ) -> Result<(), OperatorError> {
        let (Some(bag), direction) = (self.as_bag(), function.direction()) else { return Ok(()) };
        other.for_each(pages, |entry, pages| match limit {
            // A value that is known already then changes no page.
            Some(_) if function == Function::CountDistinct => match bag.rank(entry, direction, pages)? {
                (_, true) => Ok(()),
                (_, false) => bag.insert(entry, direction, pages),
            },
            Some(limit) => bag.offer(entry, limit, direction, pages),
            None => bag.insert(entry, direction, pages),
        })
    }

    /// Takes back what was added with no limit.
    pub fn subtract(&mut self, other: &Self, function: Function, pages: &mut Pages<'_>) -> Result<(), OperatorError> {
        match (&mut *self, other) {
            (Self::Count(a), Self::Count(b)) => *a = a.saturating_sub(*b),
            (Self::ExactSum(a), Self::ExactSum(b)) => a.add(b, -1),
            _ => {
                if let Some(bag) = self.as_bag() {
                    other.for_each(pages, |entry, pages| bag.remove(entry, function.direction(), pages))?;
                }
            }
        }
        Ok(())
    }

    fn as_bag(&mut self) -> Option<&mut Bag> {
        if let Self::Extreme(best) = self {
            let mut bag = Bag::default();
            bag.reset((!best.is_null()).then(|| BagEntry::of(std::mem::take(best))));
            *self = Self::Bag(bag);
        }
        if let Self::Bag(bag) = self { Some(bag) } else { None }
    }

    fn for_each(
        &self,
        pages: &mut Pages<'_>,
        mut action: impl FnMut(&BagEntry, &mut Pages<'_>) -> Result<(), OperatorError>,
    ) -> Result<(), OperatorError> {
        match self {
            Self::Extreme(best) if !best.is_null() => action(&BagEntry::of(best.clone()), pages),
            Self::Bag(bag) => bag.for_each(pages, action),
            _ => Ok(()),
        }
    }

    pub fn result(&self, call: &CompiledCall, pages: &mut Pages<'_>) -> Result<Value, OperatorError> {
        match self {
            Self::Count(count) => Ok(Value::Int(*count)),
            Self::ExactSum(total) if call.function == Function::Sum => Ok(total.sum()?),
            Self::ExactSum(total) => Ok(total.mean()?),
            Self::Extreme(best) => Ok(best.clone()),
            Self::Bag(bag) => select(bag, call, pages),
        }
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Count(_) => 0,
                Self::ExactSum(total) => total.heap_bytes(),
                Self::Extreme(best) => best.weight(),
                Self::Bag(bag) => bag.heap_bytes(),
            }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Count(count) => put(&(COUNT, count), out),
            Self::ExactSum(total) => put(&(TOTAL, total), out),
            Self::Extreme(best) => {
                out.push(EXTREME);
                binary::write(best, out);
            }
            Self::Bag(bag) => {
                out.push(BAG);
                bag.encode(out);
            }
        }
    }

    /// Reads over an empty one, in place if it can.
    #[inline]
    pub fn decode_over(&mut self, input: &mut &[u8]) -> Option<()> {
        match (&mut *self, *input) {
            (Self::Count(count), [COUNT, rest @ ..]) => (*count, *input) = postcard::take_from_bytes(rest).ok()?,
            (Self::ExactSum(total), [TOTAL, rest @ ..]) => *input = total.decode_over(rest)?,
            _ => *self = Self::decode(input)?,
        }
        Some(())
    }

    pub fn decode(input: &mut &[u8]) -> Option<Self> {
        match *input.split_off_first()? {
            COUNT => take(input).map(Self::Count),
            TOTAL => take(input).map(Self::ExactSum),
            EXTREME => binary::read(input).ok().map(Self::Extreme),
            BAG => Bag::decode(input).map(Self::Bag),
            _ => None,
        }
    }
}

/// The result of a call whose accumulator is a bag.
fn select(bag: &Bag, call: &CompiledCall, pages: &mut Pages<'_>) -> Result<Value, OperatorError> {
    // Values of one type sort together, so a mix of types shows at the ends.
    if call.function.compares()
        && bag.distinct() > 1
        && let Some((first, last)) = bag.nth(0, pages)?.zip(bag.last(pages)?)
    {
        first.order.compare(&last.order)?;
    }
    let rank = match call.function {
        Function::CountDistinct => return Ok(Value::Int(bag.distinct().cast_signed())),
        Function::Top | Function::Collect => {
            // Each item takes a byte and a comma.
            if bag.count().min(call.limit) > MAX_RECORD_BYTES as u64 / 2 {
                return Err(too_large().into());
            }
            let mut items = Vec::new();
            bag.read(0, call.limit, pages, |entry| items.push(entry.shown().clone()))?;
            return Ok(Value::List(items.into()).within_limits()?);
        }
        Function::Percentile => {
            let nearest = (call.percent * Decimal::from(bag.count()) / Decimal::ONE_HUNDRED).ceil();
            nearest.to_u64().unwrap_or(0).saturating_sub(1)
        }
        _ => 0,
    };
    Ok(bag.nth(rank, pages)?.map(|entry| entry.shown().clone()).unwrap_or_default())
}
