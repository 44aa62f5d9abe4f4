//! A sum that is never rounded until it is read.
//!
//! Every term is a whole number of some unit, such as a power of two or of ten, and each unit is summed in an integer
//! of its own. So the result does not depend on the order or grouping of the terms. Retracting a term leaves no trace,
//! even in the result's type.

use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use crate::record::{Duration, Value, ValueError, overflow};

/// Doubles whose exponents lie this close share a unit, which leaves room for 2^58 of them.
const EXPONENTS_PER_UNIT: i16 = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExactSum {
    terms: i64,
    integers: i128,
    /// Sorted by unit. Each has at least one term.
    parts: Vec<UnitSum>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct UnitSum {
    unit: Unit,
    terms: i64,
    units: i128,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Unit {
    /// Two to this power.
    Binary(i16),
    /// This many places after the point.
    Decimal(u32),
    Nanosecond,
}

impl ExactSum {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.terms == 0
    }

    #[inline]
    pub fn clear(&mut self) {
        (self.terms, self.integers) = (0, 0);
        self.parts.clear();
    }

    #[inline]
    pub fn start_over(&mut self, int: i64) {
        (self.terms, self.integers) = (1, int.into());
        self.parts.clear();
    }

    /// Reads its serialized form over an empty one, and gives the rest of `input`.
    #[inline]
    pub fn decode_over<'a>(&mut self, input: &'a [u8]) -> Option<&'a [u8]> {
        let mut rest;
        ((self.terms, self.integers), rest) = postcard::take_from_bytes(input).ok()?;
        match rest {
            [0, after @ ..] => rest = after,
            _ => (self.parts, rest) = postcard::take_from_bytes(rest).ok()?,
        }
        Some(rest)
    }

    /// Gives an empty total its one term. Returns false for what is neither a finite number nor a duration.
    #[inline]
    pub fn start(&mut self, term: &Value) -> bool {
        self.terms = 1;
        let (unit, units) = match term {
            Value::Int(int) => {
                self.integers = (*int).into();
                return true;
            }
            Value::Decimal(decimal) => (Unit::Decimal(decimal.scale()), decimal.mantissa()),
            Value::Duration(span) => (Unit::Nanosecond, span.nanos.into()),
            _ => match term.to_double() {
                Some(double) if double.is_finite() => split(double),
                _ => return false,
            },
        };
        self.parts.push(UnitSum { unit, terms: 1, units });
        true
    }

    /// Adds `other` with a `sign` of 1, or takes it back with -1. Wrapping is undone by the retraction.
    #[inline]
    pub fn add(&mut self, other: &Self, sign: i64) {
        let signed = |units: i128| if sign < 0 { units.wrapping_neg() } else { units };
        self.terms = self.terms.wrapping_add(other.terms.wrapping_mul(sign));
        self.integers = self.integers.wrapping_add(signed(other.integers));
        for part in &other.parts {
            let at = self.parts.binary_search_by_key(&part.unit, |own| own.unit).unwrap_or_else(|at| {
                self.parts.insert(at, UnitSum { terms: 0, units: 0, ..*part });
                at
            });
            let own = &mut self.parts[at];
            own.terms = own.terms.wrapping_add(part.terms.wrapping_mul(sign));
            own.units = own.units.wrapping_add(signed(part.units));
            if own.terms == 0 {
                self.parts.remove(at);
            }
        }
    }

    /// Fails if `read` would fail once `other` is added.
    #[inline]
    pub fn check(&self, other: &Self, read: fn(&Self) -> Result<Value, ValueError>) -> Result<(), ValueError> {
        let is_modest = |part: &UnitSum| match part.unit {
            Unit::Binary(exponent) => exponent < 800,
            Unit::Decimal(scale) => scale <= 9 && part.units.unsigned_abs() < 1 << 60,
            Unit::Nanosecond => false,
        };
        if i64::try_from(self.integers.wrapping_add(other.integers)).is_ok()
            && self.parts.iter().chain(&other.parts).all(is_modest)
        {
            return Ok(());
        }
        let mut both = self.clone();
        both.add(other, 1);
        read(&both).map(drop)
    }

    /// An integer if all terms are, exact if any is a decimal, and otherwise a double.
    pub fn sum(&self) -> Result<Value, ValueError> {
        let (mut double, mut exact) = (None, None::<Value>);
        // Largest first, so that what cancels out does so before anything small is added.
        for part in self.parts.iter().rev() {
            let value = match part.unit {
                Unit::Binary(exponent) => {
                    // In two steps, since the unit itself may be too small for a double.
                    let halves = [exponent / 2, exponent - exponent / 2].map(|half| 2_f64.powi(half.into()));
                    *double.get_or_insert(0.0) += part.units as f64 * halves[0] * halves[1];
                    continue;
                }
                Unit::Decimal(scale) => decimal(part.units, scale)?,
                Unit::Nanosecond => Value::Duration(Duration::from_nanos(part.units)?),
            };
            exact = Some(exact.map_or(Ok(value.clone()), |sum| sum.add(&value))?);
        }
        let integers = i64::try_from(self.integers).map(Value::Int);
        match (exact, double.map(|double| double + self.integers as f64)) {
            (None, None) => integers.map_err(|_| overflow()),
            (None, Some(sum)) if sum.is_finite() => Ok(Value::Double(sum)),
            (None, Some(_)) => Err(ValueError::new("overflow: the sum is too large for a double")),
            (Some(mut sum), _) => {
                if self.terms > self.parts.iter().map(|part| part.terms).fold(0, i64::wrapping_add) {
                    sum = sum.add(&integers.or_else(|_| decimal(self.integers, 0))?)?;
                }
                double.map_or(Ok(sum.clone()), |double| sum.add(&Value::Double(double)))
            }
        }
    }

    pub fn mean(&self) -> Result<Value, ValueError> {
        // The mean is a double, so a sum that outgrows an integer is no trouble.
        let sum = if self.parts.is_empty() { Some(self.integers as f64) } else { self.sum()?.to_double() };
        Ok(sum.filter(|_| self.terms > 0).map_or(Value::Null, |sum| Value::Double(sum / self.terms as f64)))
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        self.parts.capacity() * size_of::<UnitSum>()
    }
}

/// A finite double as a whole number of its unit.
fn split(double: f64) -> (Unit, i128) {
    let (biased, fraction) = ((double.to_bits() >> 52 & 0x7ff) as i16, double.to_bits() & ((1 << 52) - 1));
    let (mantissa, exponent) = if biased == 0 { (fraction, -1074) } else { (fraction | 1 << 52, biased - 1075) };
    let shift = exponent.rem_euclid(EXPONENTS_PER_UNIT);
    let units = i128::from(mantissa) << shift;
    (Unit::Binary(exponent - shift), if double < 0.0 { -units } else { units })
}

fn decimal(units: i128, scale: u32) -> Result<Value, ValueError> {
    let decimal = Decimal::try_from_i128_with_scale(units, scale);
    decimal
        .map(Value::Decimal)
        .map_err(|_| ValueError::new("decimal overflow: the exact sum needs more than 28 digits"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn total(terms: &[Value]) -> ExactSum {
        let mut total = ExactSum::default();
        for term in terms {
            let mut one = ExactSum::default();
            assert!(one.start(term));
            total.add(&one, 1);
        }
        total
    }

    #[test]
    fn every_double_comes_back_as_it_was() {
        let mut random = fastrand::Rng::with_seed(1);
        let doubles = (0..5000).map(|_| f64::from_bits(random.u64(..))).filter(|double| double.is_finite());
        for double in doubles.chain([0.0, f64::MAX, f64::MIN, f64::MIN_POSITIVE, 5e-324]) {
            assert_eq!(total(&[Value::Double(double)]).sum(), Ok(Value::Double(double)));
        }
    }

    #[test]
    fn a_term_that_is_taken_back_leaves_no_trace() {
        let advance_up_to = [Value::Double(1e300), Value::Double(0.1), Value::Int(i64::MAX), decimal(1, 28).unwrap()];
        for (kept, expected) in [(Value::Int(7), "7"), (Value::Double(0.3), "0.3"), (decimal(250, 2).unwrap(), "2.50")]
        {
            let mut sum = total(&advance_up_to);
            sum.add(&total(&[kept]), 1);
            sum.add(&total(&advance_up_to), -1);
            assert_eq!(sum.sum().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_sum_that_cannot_be_read_is_foreseen() {
        let second = Value::Duration(Duration { nanos: 1_000_000_000 });
        let largest = Value::Decimal(Decimal::MAX);
        for (a, b, cause) in [
            (Value::Int(i64::MAX), Value::Int(1), "integer overflow"),
            (Value::Double(f64::MAX), Value::Double(f64::MAX), "too large for a double"),
            (largest.clone(), largest, "decimal overflow"),
            (second, Value::Int(0), "cannot compute duration + int"),
        ] {
            let error = total(&[a]).check(&total(&[b]), ExactSum::sum).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
        assert_eq!(total(&[Value::Int(i64::MAX)]).check(&total(&[Value::Int(1)]), ExactSum::mean), Ok(()));
    }
}
