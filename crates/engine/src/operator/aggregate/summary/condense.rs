//! Smaller stand-ins for values, which bound the state of `count_distinct` and `percentile`.

use sha2::{Digest, Sha256};

use crate::record::{Duration, Value, ValueError};

/// The longest text that a value holds without allocating.
const MAX_INLINE_TEXT_BYTES: usize = 23;
const DIGEST_BYTES: usize = 16;

/// A small value that two values share if they are equal, as `7` and `7.0` are, or maps in different orders.
pub fn identity(value: Value) -> Result<Value, ValueError> {
    match &value {
        Value::Int(_) | Value::Bool(_) => return Ok(value),
        Value::Text(text) if text.len() <= MAX_INLINE_TEXT_BYTES => return Ok(value),
        _ => {}
    }
    if let Some(whole) = value.to_whole() {
        return Ok(Value::Int(whole));
    }
    // Text is written without quotes, so the first byte keeps it apart from what it spells.
    let mut text = vec![u8::from(matches!(value, Value::Text(_)))];
    with_sorted_maps(&value).write_key(&mut text)?;
    Ok(Value::Bytes(Sha256::digest(text)[..DIGEST_BYTES].into()))
}

fn with_sorted_maps(value: &Value) -> Value {
    match value {
        Value::List(items) if value.levels() > 1 => Value::List(items.iter().map(with_sorted_maps).collect()),
        Value::Map(map) => {
            let mut fields: Vec<_> =
                map.fields().iter().map(|(name, item)| (name.clone(), with_sorted_maps(item))).collect();
            fields.sort_by(|a, b| a.0.cmp(&b.0));
            Value::Map(fields.into())
        }
        _ => value.clone(),
    }
}

/// A finite number or a duration, rounded to three significant digits. That is off by 0.5% at most, and leaves 900
/// values for each power of ten.
pub fn rounded(value: &Value) -> Option<Value> {
    match value {
        Value::Int(int) => Some(Value::Int(round_integer(*int))),
        Value::Duration(span) => Some(Value::Duration(Duration { nanos: round_integer(span.nanos) })),
        _ => {
            let double = value.to_double().filter(|double| double.is_finite())?;
            let short = smol_str::format_smolstr!("{double:.2e}").parse::<f64>().ok()?;
            let short = Value::Double(short.clamp(f64::MIN, f64::MAX));
            Some(short.to_whole().map_or(short, |whole| Value::Int(round_integer(whole))))
        }
    }
}

fn round_integer(int: i64) -> i64 {
    let step = 10_u64.pow(int.unsigned_abs().checked_ilog10().unwrap_or(0).saturating_sub(2));
    // The largest integers begin with 922 and then 3, so none is rounded out of range.
    ((int.unsigned_abs() + step / 2) / step * step) as i64 * int.signum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::json::parse;

    #[test]
    fn only_equal_values_share_an_identity() {
        let classes: [&[&str]; 7] = [
            &["7", "7.0", "0.7e1"],
            &[r#""7""#],
            &["0.5", "0.50"],
            &["0.99999999999999999"],
            &[r#"{"a":[{"x":1,"y":2.0}],"b":2}"#, r#"{"b":2,"a":[{"y":2,"x":1}]}"#],
            &["[1000000000,2000000000,3000000000]"],
            &[r#""[1000000000,2000000000,3000000000]""#],
        ];
        let all = || (0..).zip(classes).flat_map(|(class, texts)| texts.iter().map(move |text| (class, text)));
        let of = |text: &str| identity(parse(text.as_bytes()).unwrap()).unwrap();
        for ((a_class, a), (b_class, b)) in all().flat_map(|a| all().map(move |b| (a, b))) {
            assert_eq!(of(a) == of(b), a_class == b_class, "{a} and {b}");
        }
    }

    #[test]
    fn rounding_stays_within_half_a_percent() {
        let mut random = fastrand::Rng::with_seed(2);
        let ends = [Value::Int(i64::MIN), Value::Int(i64::MAX), Value::Int(0), Value::Double(f64::MAX)];
        let others = (0..2000).flat_map(|_| {
            [
                Value::Int(random.i64(..) >> random.u32(..64)),
                Value::Double(random.f64() * 10_f64.powi(random.i32(-30..30))),
            ]
        });
        for value in others.chain(ends) {
            let (exact, short) = (value.to_double().unwrap(), rounded(&value).unwrap().to_double().unwrap());
            assert!((short - exact).abs() <= exact.abs() * 0.005, "{exact} became {short}");
        }
    }
}
