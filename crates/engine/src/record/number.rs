//! Numbers that keep the digits they were read with.

use std::sync::Arc;

use rust_decimal::Decimal;

use super::{ExactNumber, Value, level_guard};

/// Any run of this many digits fits in an `i64`.
const MAX_SHORT_DIGITS: usize = 18;
/// A double holds every integer up to this one.
const MAX_EXACT_DOUBLE: u128 = 1 << 53;
const POWERS_OF_TEN: [f64; MAX_SHORT_DIGITS] =
    [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17];

/// A JSON number that an `i64` would not write back the same: `10.0`, `1e3`, `-0`, or an integer beyond 64 bits.
#[derive(Clone, Debug)]
pub struct Number(Digits);

#[derive(Clone, Debug)]
enum Digits {
    /// `units` with a point before its last `scale` digits. The usual case, which needs no allocation.
    Short { units: i64, scale: u8 },
    /// The text, and the nearest double.
    Long(Arc<(Box<str>, f64)>),
    /// The same for a decimal that [`Decimal`] has no room for.
    LongDecimal(Arc<(Box<str>, f64)>),
}

impl Number {
    /// The [`Value::Int`] or [`Value::Number`] that `text` spells, if it is a JSON number.
    pub fn parse(text: &[u8]) -> Option<Value> {
        Self::parse_short(text).or_else(|| Self::parse_long(text))
    }

    /// The decimal that `text` spells, however many digits it has. At format level 1 a long one is a plain number.
    pub fn parse_any_decimal(text: &str) -> Option<Value> {
        if let Some(decimal) = parse_decimal(text) {
            return Some(Value::Decimal(decimal));
        }
        let plain = Self::parse(text.as_bytes())?;
        if !level_guard::has_lossless_values() {
            return Some(plain);
        }
        let double = plain.to_double()?;
        Some(Value::Number(Self(Digits::LongDecimal(Arc::new((text.into(), double))))))
    }

    fn parse_short(text: &[u8]) -> Option<Value> {
        let digits = text.strip_prefix(b"-").unwrap_or(text);
        let negative = digits.len() < text.len();
        if digits.len() > MAX_SHORT_DIGITS || matches!(digits, [] | [b'.', ..] | [.., b'.'] | [b'0', b'0'..=b'9', ..]) {
            return None;
        }
        let (mut units, mut scale) = (0_i64, 0);
        for (at, &byte) in digits.iter().enumerate() {
            match byte {
                b'0'..=b'9' => units = units * 10 + i64::from(byte - b'0'),
                b'.' if scale == 0 => scale = (digits.len() - at - 1) as u8,
                _ => return None,
            }
        }
        if negative && units == 0 {
            return None;
        }
        let units = if negative { -units } else { units };
        Some(if scale == 0 { Value::Int(units) } else { Value::Number(Self(Digits::Short { units, scale })) })
    }

    fn parse_long(text: &[u8]) -> Option<Value> {
        // Rust's own grammar is wider than JSON's in just these ways.
        let digits = text.strip_prefix(b"-").unwrap_or(text);
        let bare_point = digits.split(|&byte| byte == b'.').any(|part| !part.first().is_some_and(u8::is_ascii_digit));
        if bare_point || matches!(digits, [b'0', b'0'..=b'9', ..]) {
            return None;
        }
        let text = std::str::from_utf8(text).ok()?;
        match text.parse() {
            Ok(int) if text != "-0" => Some(Value::Int(int)),
            _ => Some(Value::Number(Self(Digits::Long(Arc::new((text.into(), text.parse().ok()?)))))),
        }
    }

    /// The nearest double.
    #[inline]
    pub fn to_double(&self) -> f64 {
        match self.0 {
            Digits::Short { units, scale } => nearest_double(units.into(), scale.into()),
            Digits::Long(ref long) | Digits::LongDecimal(ref long) => long.1,
        }
    }

    /// The same number as a decimal, if one can hold it exactly.
    pub fn to_decimal(&self) -> Option<Decimal> {
        match &self.0 {
            Digits::Short { units, scale } => Some(Decimal::new(*units, u32::from(*scale))),
            Digits::Long(long) => parse_decimal(&long.0),
            // It may be too long only by the zeros at its end.
            Digits::LongDecimal(long) => ExactNumber::parse(&long.0)?.to_decimal(),
        }
    }

    /// Whether it was written with no fraction or exponent.
    pub fn is_integer(&self) -> bool {
        matches!(&self.0, Digits::Long(long) if !long.0.contains(['.', 'e', 'E']))
    }

    pub(super) fn weight(&self) -> usize {
        match &self.0 {
            Digits::Short { .. } => 3,
            Digits::Long(long) | Digits::LongDecimal(long) => long.0.len(),
        }
    }

    /// Appends the text that it was read from.
    pub fn write(&self, out: &mut Vec<u8>) {
        match &self.0 {
            Digits::Short { units, scale } => {
                let mut buffer = itoa::Buffer::new();
                let digits = buffer.format(units.unsigned_abs()).as_bytes();
                let scale = usize::from(*scale);
                let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale));
                if *units < 0 {
                    out.push(b'-');
                }
                out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
                out.push(b'.');
                out.resize(out.len() + scale - fraction.len(), b'0');
                out.extend_from_slice(fraction);
            }
            Digits::Long(long) | Digits::LongDecimal(long) => out.extend_from_slice(long.0.as_bytes()),
        }
    }
}

impl Value {
    /// Whether this is a decimal of more than 28 digits. What is computed from one is exact, or an error.
    #[inline]
    pub fn is_long_decimal(&self) -> bool {
        matches!(self, Self::Number(Number(Digits::LongDecimal(_))))
    }

    /// Whether this is a decimal of any length.
    #[inline]
    pub fn is_decimal(&self) -> bool {
        matches!(self, Self::Decimal(_)) || self.is_long_decimal()
    }

    /// A decimal that rounds to `places` after the point as this number does, if one can hold that many digits.
    pub fn for_rounding(&self, places: u32) -> Option<Decimal> {
        self.to_decimal().or_else(|| ExactNumber::of(self).filter(|_| self.is_long_decimal())?.for_rounding(places))
    }
}

/// The double nearest to `units` with a point before its last `scale` digits.
#[inline]
pub(super) fn nearest_double(units: i128, scale: u32) -> f64 {
    match POWERS_OF_TEN.get(scale as usize) {
        // Both sides are exact, so the division rounds once, as parsing would.
        Some(power) if units.unsigned_abs() <= MAX_EXACT_DOUBLE => units as i64 as f64 / power,
        _ => smol_str::format_smolstr!("{units}e-{scale}").parse().unwrap_or(f64::NAN),
    }
}

/// The decimal that `text` spells, with or without an exponent, if one can hold it exactly.
pub fn parse_decimal(text: &str) -> Option<Decimal> {
    let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let mut decimal = Decimal::from_str_exact(digits).ok()?;
    let scale = i64::from(decimal.scale()) - i64::from(exponent.parse::<i32>().ok()?);
    if scale >= 0 {
        decimal.set_scale(u32::try_from(scale).ok()?).ok()?;
        return Some(decimal);
    }
    let units = decimal.mantissa().checked_mul(10_i128.checked_pow(u32::try_from(-scale).ok()?)?)?;
    Decimal::try_from_i128_with_scale(units, 0).ok()
}
