//! Arithmetic on values. Integers stay integers until they meet a double, and a decimal makes the result exact.

use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;

use super::number::nearest_double;
use super::{Duration, Number, Timestamp, Value, ValueError, parse_decimal};

/// Two numbers brought to one kind.
enum Operands {
    Ints(i64, i64),
    Doubles(f64, f64),
    Decimals(Decimal, Decimal),
}

impl Operands {
    fn of(left: &Value, operator: &str, right: &Value) -> Result<Self, ValueError> {
        let (Some(a), Some(b)) = (left.to_double(), right.to_double()) else {
            let (left, right) = (left.type_name(), right.type_name());
            return Err(ValueError::new(format!("cannot compute {left} {operator} {right}")));
        };
        match (left, right) {
            (Value::Int(a), Value::Int(b)) => Ok(Self::Ints(*a, *b)),
            _ if left.is_decimal() || right.is_decimal() => {
                left.to_decimal().zip(right.to_decimal()).map(|(a, b)| Self::Decimals(a, b)).ok_or_else(inexact)
            }
            _ => {
                left.refuse_wide_integer()?;
                right.refuse_wide_integer()?;
                Ok(Self::Doubles(a, b))
            }
        }
    }
}

/// The error for a result beyond 64 bits.
pub fn overflow() -> ValueError {
    ValueError::new("integer overflow: the result does not fit in 64 bits")
}

/// The error for a decimal that would have to be rounded.
pub fn inexact() -> ValueError {
    ValueError::new(
        "decimal overflow: the exact result needs more than 28 digits; use `round(x, N)` or `double(x)` first",
    )
}

fn by_zero() -> ValueError {
    ValueError::new("division by zero")
}

/// `rust_decimal` rounds a result that is too long, which shows as a smaller scale than the operands call for.
fn exactly(
    (a, b): (Decimal, Decimal),
    operation: fn(Decimal, Decimal) -> Option<Decimal>,
    scale: fn(u32, u32) -> u32,
) -> Result<Value, ValueError> {
    let attempt = |a: Decimal, b: Decimal| {
        operation(a, b).filter(|result| a.is_zero() || b.is_zero() || result.scale() == scale(a.scale(), b.scale()))
    };
    attempt(a, b).or_else(|| attempt(a.normalize(), b.normalize())).map(Value::Decimal).ok_or_else(inexact)
}

impl Value {
    /// The nearest double, if this is a number of any kind.
    #[inline]
    pub fn to_double(&self) -> Option<f64> {
        match self {
            Self::Int(int) => Some(*int as f64),
            Self::Double(double) => Some(*double),
            Self::Number(number) => Some(number.to_double()),
            Self::Decimal(decimal) => Some(nearest_double(decimal.mantissa(), decimal.scale())),
            _ => None,
        }
    }

    /// This number as a decimal, if one can hold it. A double gives its shortest digits, so `0.1` is one tenth.
    pub fn to_decimal(&self) -> Option<Decimal> {
        match self {
            Self::Int(int) => Some((*int).into()),
            Self::Double(double) => parse_decimal(zmij::Buffer::new().format(*double)).map(|exact| exact.normalize()),
            Self::Number(number) => number.to_decimal(),
            Self::Decimal(decimal) => Some(*decimal),
            _ => None,
        }
    }

    /// This as an integer, if it is a whole number of any kind that fits in 64 bits.
    pub fn to_whole(&self) -> Option<i64> {
        match self {
            Self::Int(int) => Some(*int),
            Self::Double(double) if double.fract() == 0.0 => (*double as i128).try_into().ok(),
            _ => self.to_decimal().filter(Decimal::is_integer)?.to_i64(),
        }
    }

    /// Computing with an integer beyond 64 bits as a double would lose digits silently.
    fn refuse_wide_integer(&self) -> Result<(), ValueError> {
        match self {
            Self::Number(number) if number.is_integer() && number.to_double() != 0.0 => Err(ValueError::new(
                "integer overflow: the number does not fit in 64 bits; convert it with decimal() or double()",
            )),
            _ => Ok(()),
        }
    }

    /// The sum of two numbers, two durations, or a timestamp and a duration.
    pub fn add(&self, other: &Self) -> Result<Self, ValueError> {
        match (self, other) {
            (Self::Timestamp(time), Self::Duration(span)) | (Self::Duration(span), Self::Timestamp(time)) => {
                Timestamp::from_nanos(time.nanos() + i128::from(span.nanos)).map(Self::Timestamp)
            }
            (Self::Duration(a), Self::Duration(b)) => {
                Duration::from_nanos(i128::from(a.nanos) + i128::from(b.nanos)).map(Self::Duration)
            }
            _ => match Operands::of(self, "+", other)? {
                Operands::Ints(a, b) => a.checked_add(b).map(Self::Int).ok_or_else(overflow),
                Operands::Doubles(a, b) => Ok(Self::Double(a + b)),
                Operands::Decimals(a, b) => exactly((a, b), Decimal::checked_add, u32::max),
            },
        }
    }

    /// The difference of two numbers, durations or timestamps, or a timestamp less a duration.
    pub fn subtract(&self, other: &Self) -> Result<Self, ValueError> {
        match (self, other) {
            (Self::Timestamp(a), Self::Timestamp(b)) => Duration::from_nanos(a.nanos() - b.nanos()).map(Self::Duration),
            (Self::Timestamp(time), Self::Duration(span)) => {
                Timestamp::from_nanos(time.nanos() - i128::from(span.nanos)).map(Self::Timestamp)
            }
            (Self::Duration(a), Self::Duration(b)) => {
                Duration::from_nanos(i128::from(a.nanos) - i128::from(b.nanos)).map(Self::Duration)
            }
            _ => match Operands::of(self, "-", other)? {
                Operands::Ints(a, b) => a.checked_sub(b).map(Self::Int).ok_or_else(overflow),
                Operands::Doubles(a, b) => Ok(Self::Double(a - b)),
                Operands::Decimals(a, b) => exactly((a, b), Decimal::checked_sub, u32::max),
            },
        }
    }

    /// The product of two numbers.
    pub fn multiply(&self, other: &Self) -> Result<Self, ValueError> {
        match Operands::of(self, "*", other)? {
            Operands::Ints(a, b) => a.checked_mul(b).map(Self::Int).ok_or_else(overflow),
            Operands::Doubles(a, b) => Ok(Self::Double(a * b)),
            Operands::Decimals(a, b) => exactly((a, b), Decimal::checked_mul, |a, b| a + b),
        }
    }

    /// The quotient of two numbers, always as a double. Only a double may be divided by zero.
    pub fn divide(&self, other: &Self) -> Result<Self, ValueError> {
        match Operands::of(self, "/", other)? {
            Operands::Ints(_, 0) => Err(by_zero()),
            Operands::Ints(a, b) => Ok(Self::Double(a as f64 / b as f64)),
            Operands::Doubles(a, b) => Ok(Self::Double(a / b)),
            Operands::Decimals(_, b) if b.is_zero() => Err(by_zero()),
            Operands::Decimals(a, b) => {
                a.checked_div(b).and_then(|q| Self::Decimal(q).to_double()).map(Self::Double).ok_or_else(inexact)
            }
        }
    }

    /// The quotient of two numbers as an integer, rounded towards zero.
    pub fn divide_whole(&self, other: &Self) -> Result<Self, ValueError> {
        let quotient = match Operands::of(self, "div", other)? {
            _ if other.to_double() == Some(0.0) => return Err(by_zero()),
            Operands::Ints(a, b) => a.checked_div(b),
            Operands::Doubles(a, b) => Self::Double((a / b).trunc()).to_whole(),
            Operands::Decimals(a, b) => a.checked_div(b).and_then(|quotient| quotient.trunc().to_i64()),
        };
        quotient.map(Self::Int).ok_or_else(overflow)
    }

    /// What is left after [`Value::divide_whole`]. It has the sign of `self`.
    pub fn remainder(&self, other: &Self) -> Result<Self, ValueError> {
        match Operands::of(self, "%", other)? {
            _ if other.to_double() == Some(0.0) => Err(by_zero()),
            Operands::Ints(a, b) => a.checked_rem(b).map(Self::Int).ok_or_else(overflow),
            Operands::Doubles(a, b) => Ok(Self::Double(a % b)),
            Operands::Decimals(a, b) => a.checked_rem(b).map(Self::Decimal).ok_or_else(inexact),
        }
    }

    /// A number or duration with its sign turned.
    pub fn negate(&self) -> Result<Self, ValueError> {
        match self {
            Self::Int(int) => int.checked_neg().map(Self::Int).ok_or_else(overflow),
            Self::Double(double) => Ok(Self::Double(-double)),
            Self::Number(number) if self.is_long_decimal() => {
                let text = self.to_string();
                match text.strip_prefix('-') {
                    Some(unsigned) => Number::parse_any_decimal(unsigned),
                    None if number.to_decimal().is_some_and(|decimal| decimal.is_zero()) => Some(self.clone()),
                    None => Number::parse_any_decimal(&format!("-{text}")),
                }
                .ok_or_else(inexact)
            }
            Self::Number(number) => self.refuse_wide_integer().map(|()| Self::Double(-number.to_double())),
            Self::Decimal(decimal) => Ok(Self::Decimal(if decimal.is_zero() { *decimal } else { -decimal })),
            Self::Duration(span) => Duration::from_nanos(-i128::from(span.nanos)).map(Self::Duration),
            _ => Err(ValueError::new(format!("cannot negate {}", self.type_name()))),
        }
    }
}
