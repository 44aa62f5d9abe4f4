//! Decimals as Avro and Kafka Connect write them: a scale, and the digits as a big-endian two's complement integer.

use rust_decimal::Decimal;

use crate::record::{Number, Value};

/// About 300 digits. Converting takes time that is quadratic in this.
pub const MAX_BYTES: usize = 128;
pub const MAX_SCALE: u32 = 1000;

/// A decimal that keeps all of its digits. `bytes` and `scale` are within the limits.
pub fn read(bytes: &[u8], scale: u32) -> Value {
    let bytes = shortest(bytes);
    let is_negative = bytes.first().is_some_and(|first| *first >= 0x80);
    if bytes.len() <= size_of::<i128>() {
        let units = bytes.iter().fold(-i128::from(is_negative), |units, byte| units << 8 | i128::from(*byte));
        if let Ok(decimal) = Decimal::try_from_i128_with_scale(units, scale) {
            return Value::Decimal(decimal);
        }
    }
    let mut magnitude = bytes.to_vec();
    if is_negative {
        negate(&mut magnitude);
    }
    let mut text = Vec::new();
    for place in 0.. {
        if place > scale && magnitude.iter().all(|byte| *byte == 0) {
            break;
        }
        text.extend((place == scale && scale > 0).then_some(b'.'));
        let remainder = magnitude.iter_mut().fold(0, |carry: u16, byte| {
            let dividend = carry << 8 | u16::from(*byte);
            *byte = (dividend / 10) as u8;
            dividend % 10
        });
        text.push(b'0' + remainder as u8);
    }
    text.extend(is_negative.then_some(b'-'));
    text.reverse();
    Number::parse_any_decimal(&String::from_utf8_lossy(&text)).unwrap_or_default()
}

/// A number as digits and the place of their point.
pub struct Digits {
    is_negative: bool,
    /// In ASCII, with no leading zero.
    digits: Vec<u8>,
    /// How many of them follow the point. Below zero, so many zeros follow them.
    scale: i64,
}

impl Digits {
    /// `None` unless `number` is a finite number.
    pub fn of(number: &Value) -> Option<Self> {
        number.to_double()?;
        let mut json = Vec::new();
        number.write_json(&mut json).ok()?;
        let text = str::from_utf8(&json).ok()?;
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let fraction = mantissa.split_once('.').map_or(0, |(_, fraction)| fraction.len());
        Some(Self {
            is_negative: text.starts_with('-'),
            digits: mantissa.bytes().filter(u8::is_ascii_digit).skip_while(|digit| *digit == b'0').collect(),
            scale: fraction as i64 - i64::from(exponent.parse::<i32>().ok()?),
        })
    }

    /// The least scale at which no written digit is lost.
    pub fn scale(&self) -> u32 {
        self.scale.clamp(0, MAX_SCALE.into()) as u32
    }

    /// The shortest bytes for this number at `scale`, if it loses no digit and has at most `precision` of them.
    pub fn write(mut self, scale: u32, precision: u32) -> Result<Vec<u8>, String> {
        let length = if self.digits.is_empty() { 0 } else { self.digits.len() as i64 + i64::from(scale) - self.scale };
        if self.digits.iter().skip(length.max(0) as usize).any(|digit| *digit != b'0') {
            return Err(format!("it has more than {scale} digits after the point; use `round(x, {scale})`"));
        }
        let precision = precision.min(MAX_BYTES as u32 * 2);
        if length > precision.into() {
            return Err(format!("it has more than {precision} digits"));
        }
        self.digits.resize(length.max(0) as usize, b'0');
        let mut bytes = vec![0; self.digits.len() / 2 + 2];
        for digit in &self.digits {
            bytes.iter_mut().rev().fold(u16::from(digit - b'0'), |carry, byte| {
                let sum = u16::from(*byte) * 10 + carry;
                *byte = sum as u8;
                sum >> 8
            });
        }
        if self.is_negative {
            negate(&mut bytes);
        }
        Ok(shortest(&bytes).to_vec())
    }
}

/// Without the leading bytes that only repeat the sign.
fn shortest(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.windows(2).take_while(|pair| matches!(pair, [0, 0..=0x7f] | [0xff, 0x80..=0xff])).count()..]
}

fn negate(bytes: &mut [u8]) {
    bytes.iter_mut().rev().fold(true, |carry, byte| {
        let (sum, overflow) = (!*byte).overflowing_add(carry.into());
        *byte = sum;
        overflow
    });
}
