//! Numbers of any length, as their digits. This keeps a decimal of more than 28 digits exact.

use std::cmp::Ordering;

use rust_decimal::Decimal;

use super::{Value, parse_decimal};

/// A number in its plainest form: `0.DIGITS` times ten to the power of `point`.
pub struct ExactNumber {
    is_negative: bool,
    /// With no zero at either end, so zero has none.
    digits: String,
    point: i64,
}

impl ExactNumber {
    /// `None` unless `number` is a finite number. A double gives its shortest digits.
    pub fn of(number: &Value) -> Option<Self> {
        number.to_double()?;
        let mut json = Vec::new();
        number.write_json(&mut json).ok()?;
        Self::parse(str::from_utf8(&json).ok()?)
    }

    /// `text` is a JSON number.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let unsigned = mantissa.trim_start_matches('-');
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let all = [whole, fraction].concat();
        let significant = all.trim_start_matches('0');
        if significant.is_empty() {
            return Some(Self { is_negative: false, digits: String::new(), point: 0 });
        }
        Some(Self {
            is_negative: mantissa.starts_with('-'),
            digits: significant.trim_end_matches('0').to_owned(),
            point: significant.len() as i64 - fraction.len() as i64 + i64::from(exponent.parse::<i32>().ok()?),
        })
    }

    pub fn compare(&self, other: &Self) -> Ordering {
        let magnitudes = match (self.digits.is_empty(), other.digits.is_empty()) {
            (false, false) => (self.point, &self.digits).cmp(&(other.point, &other.digits)),
            (is_zero, other_is_zero) => other_is_zero.cmp(&is_zero),
        };
        let signs = other.is_negative.cmp(&self.is_negative);
        signs.then(if self.is_negative { magnitudes.reverse() } else { magnitudes })
    }

    /// The same number as a decimal, if one can hold it.
    pub fn to_decimal(&self) -> Option<Decimal> {
        self.decimal_of(&self.digits)
    }

    /// A decimal that gives the same result as this number when it is rounded to `places` after the point.
    pub fn for_rounding(&self, places: u32) -> Option<Decimal> {
        // The first digit that goes decides, and of the others it only counts that they are not all zero.
        let kept = self.point + i64::from(places) + 1;
        match usize::try_from(kept) {
            Ok(kept) if kept >= self.digits.len() => self.to_decimal(),
            Ok(kept) => self.decimal_of(&format!("{}1", &self.digits[..kept])),
            Err(_) => Self { digits: "1".into(), point: -i64::from(places) - 1, ..*self }.to_decimal(),
        }
    }

    fn decimal_of(&self, digits: &str) -> Option<Decimal> {
        let sign = if self.is_negative { "-" } else { "" };
        parse_decimal(&format!("{sign}0{digits}e{}", self.point - digits.len() as i64))
    }

    /// Appends it as a JSON number, with an exponent only where that saves very many zeros.
    pub fn write(&self, out: &mut Vec<u8>) {
        const MAX_ZEROS: i64 = 1000;
        let (digits, length) = (&self.digits, self.digits.len() as i64);
        let zeros = |count: i64| "0".repeat(count as usize);
        let text = match self.point {
            _ if digits.is_empty() => "0".to_owned(),
            point if point.abs() > MAX_ZEROS => format!("0.{digits}e{point}"),
            point @ ..=0 => format!("0.{}{digits}", zeros(-point)),
            point if point >= length => format!("{digits}{}", zeros(point - length)),
            point => format!("{}.{}", &digits[..point as usize], &digits[point as usize..]),
        };
        out.extend(self.is_negative.then_some(b'-'));
        out.extend_from_slice(text.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use rust_decimal::RoundingStrategy::{MidpointAwayFromZero, MidpointNearestEven, ToNegativeInfinity};

    use super::*;

    #[test]
    fn digits_compare_round_and_print_as_decimals_do() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut decimal =
            || Decimal::new(random.i64(-3000..3000) * random.choice([0, 1, 50]).unwrap(), random.u32(..9));
        for _ in 0..5000 {
            let (a, b) = (decimal(), decimal());
            let [exact, other] = [a, b].map(|decimal| ExactNumber::of(&Value::Decimal(decimal)).unwrap());
            assert_eq!((exact.compare(&other), exact.to_decimal()), (a.cmp(&b), Some(a)), "{a} {b}");
            let mut text = Vec::new();
            exact.write(&mut text);
            assert_eq!(text, a.normalize().to_string().as_bytes());
            for (places, strategy) in [(0, ToNegativeInfinity), (1, MidpointNearestEven), (3, MidpointAwayFromZero)] {
                let round = |decimal: Decimal| decimal.round_dp_with_strategy(places, strategy);
                assert_eq!(round(exact.for_rounding(places).unwrap()), round(a), "{a} to {places}");
            }
        }
    }
}
