//! Rounding, powers and extremes.

use std::cmp::Ordering;

use rust_decimal::{Decimal, RoundingStrategy};

use super::{Args, EvalResult, Function};
use crate::record::{Value, inexact, overflow};

/// The most digits that `round` can keep, and can take away before the point.
const MAX_DIGITS: u32 = Decimal::MAX_SCALE;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::global("div", 2..=2, |args| args.values[0].divide_whole(&args.values[1])),
    Function::global("round", 1..=2, |args| match args.has(1) {
        true => round_to_digits(args),
        false => whole(args, f64::round, RoundingStrategy::MidpointAwayFromZero),
    }),
    Function::global("floor", 1..=1, |args| whole(args, f64::floor, RoundingStrategy::ToNegativeInfinity)),
    Function::global("ceil", 1..=1, |args| whole(args, f64::ceil, RoundingStrategy::ToPositiveInfinity)),
    Function::global("abs", 1..=1, |args| {
        let is_negative = match &args.values[0] {
            Value::Duration(span) => span.nanos < 0,
            _ => args.double(0)?.is_sign_negative(),
        };
        if is_negative { args.values[0].negate() } else { Ok(args.values[0].clone()) }
    }),
    Function::global("sqrt", 1..=1, |args| finite(args, args.double(0)?.sqrt())),
    Function::global("pow", 2..=2, |args| finite(args, args.double(0)?.powf(args.double(1)?))),
    Function::global("log", 1..=1, |args| finite(args, args.double(0)?.ln())),
    Function::global("least", 1..=usize::MAX, |args| extreme(args, Ordering::Less)),
    Function::global("greatest", 1..=usize::MAX, |args| extreme(args, Ordering::Greater)),
];

/// Failing here names the function, which failing when the result is written could not.
fn finite(args: &Args<'_>, result: f64) -> EvalResult {
    if result.is_finite() {
        return Ok(Value::Double(result));
    }
    let given: Vec<_> = args.values.iter().map(Value::to_string).collect();
    Err(args.error(format!("there is no finite result for {}", given.join(" and "))))
}

/// Rounds to an integer. A number that was read is rounded by its digits, so `floor(0.99999999999999999)` is 0.
fn whole(args: &Args<'_>, round: fn(f64) -> f64, strategy: RoundingStrategy) -> EvalResult {
    let rounded = match &args.values[0] {
        Value::Int(int) => return Ok(Value::Int(*int)),
        Value::Double(double) => Value::Double(round(*double)),
        number => match number.for_rounding(0) {
            Some(exact) => Value::Decimal(exact.round_dp_with_strategy(0, strategy)),
            None => Value::Double(round(args.double(0)?)),
        },
    };
    finite(args, rounded.to_double().unwrap_or_default())?;
    rounded.to_whole().map(Value::Int).ok_or_else(overflow)
}

/// Rounds the digits that the number is written with, so `round(2.675, 2)` is 2.68. The type stays.
fn round_to_digits(args: &Args<'_>) -> EvalResult {
    let (number, double, digits) = (&args.values[0], args.double(0)?, args.int(1)?);
    if digits.unsigned_abs() > MAX_DIGITS.into() {
        return Err(args.error(format!("the digits must be from -{MAX_DIGITS} to {MAX_DIGITS}")));
    }
    let Some(exact) = number.for_rounding(digits.max(0) as u32) else {
        if number.is_long_decimal() {
            return Err(inexact());
        }
        // It is beyond 28 digits on one side of the point.
        let scale = 10_f64.powi(digits as i32);
        return finite(args, if double.abs() < 1.0 { (double * scale).round() / scale } else { double });
    };
    let round = |exact: Decimal, digits| exact.round_dp_with_strategy(digits, RoundingStrategy::MidpointAwayFromZero);
    let mut rounded = match u32::try_from(digits) {
        Ok(digits) => round(exact, digits),
        Err(_) => {
            let unit = Decimal::from_i128_with_scale(10_i128.pow(digits.unsigned_abs() as u32), 0);
            round(exact / unit, 0).checked_mul(unit).ok_or_else(overflow)?
        }
    };
    if rounded.is_zero() {
        rounded.set_sign_positive(true);
    }
    match number {
        _ if number.is_decimal() => {
            rounded.rescale(digits.max(0) as u32);
            Ok(Value::Decimal(rounded))
        }
        _ if number.type_name() == "int" => Value::Decimal(rounded).to_whole().map(Value::Int).ok_or_else(overflow),
        _ => finite(args, Value::Decimal(rounded).to_double().unwrap_or(double)),
    }
}

/// `least` and `greatest`, of the arguments or of the items of one list. Nulls are skipped, and the first wins a tie.
fn extreme(args: &Args<'_>, wanted: Ordering) -> EvalResult {
    let items = match args.values {
        [Value::List(items)] => items,
        values => values,
    };
    let mut best = &Value::Null;
    for item in items.iter().filter(|item| !item.is_null()) {
        args.budget.spend_walk(item)?;
        if best.is_null() || item.compare(best).map_err(|error| args.error(error))? == wanted {
            best = item;
        }
    }
    Ok(best.clone())
}
