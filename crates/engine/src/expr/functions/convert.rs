//! Conversions between types, and optionals.

use super::{Args, EvalResult, Function};
use crate::record::{Duration, Timestamp, Value, excerpt, overflow, parse_decimal, spells_date};

pub(super) const FUNCTIONS: &[Function] = &[
    Function::global("dyn", 1..=1, |args| Ok(args.values[0].clone())).in_constant_time(),
    Function::global("type", 1..=1, |args| Ok(Value::text(args.values[0].type_name()))).in_constant_time(),
    Function::global("bool", 1..=1, bool),
    Function::global("int", 1..=1, |args| int(args).map(Value::Int)),
    Function::global("uint", 1..=1, |args| match int(args)? {
        ..0 => Err(args.error("the number is negative")),
        int => Ok(Value::Int(int)),
    }),
    Function::global("double", 1..=1, double),
    Function::global("decimal", 1..=1, decimal),
    Function::global("string", 1..=1, string),
    Function::global("bytes", 1..=1, |args| Ok(Value::Bytes(args.bytes(0)?.into()))),
    Function::global("timestamp", 1..=1, timestamp).checking(0, |text| Timestamp::parse(text).map(drop)),
    Function::global("duration", 1..=1, duration).checking(0, |text| Duration::parse(text).map(drop)),
    Function::global("optional.none", 0..=0, |_| Ok(Value::Optional(None))),
    Function::global("optional.of", 1..=1, |args| Ok(Value::Optional(Some(args.values[0].clone().into())))),
    Function::global("optional.ofNonZeroValue", 1..=1, |args| {
        Ok(Value::Optional((!is_zero(&args.values[0])).then(|| args.values[0].clone().into())))
    }),
    Function::method("hasValue", 1..=1, |args| Ok(Value::Bool(held(args)?.is_some()))),
    Function::method("value", 1..=1, |args| held(args)?.cloned().ok_or_else(|| args.error("the optional is empty"))),
];

fn unreadable(args: &Args<'_>, text: &str) -> crate::expr::EvalError {
    args.error(format!("cannot convert {}", excerpt(text)))
}

fn bool(args: &Args<'_>) -> EvalResult {
    match &args.values[0] {
        Value::Bool(flag) => Ok(Value::Bool(*flag)),
        Value::Text(text) => match text.as_str() {
            "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(Value::Bool(true)),
            "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(Value::Bool(false)),
            _ => Err(unreadable(args, text)),
        },
        _ => Err(args.wrong_type(0, "a bool or a string")),
    }
}

fn int(args: &Args<'_>) -> EvalResult<i64> {
    let value = &args.values[0];
    let exact = match value {
        Value::Int(int) => return Ok(*int),
        // pandas writes the whole numbers of a column that has gaps like `7.0`.
        Value::Text(text) => {
            return text.strip_suffix(".0").unwrap_or(text).parse().map_err(|_| unreadable(args, text));
        }
        Value::Timestamp(time) => return Ok(time.seconds()),
        Value::Decimal(_) | Value::Number(_) => value.for_rounding(0),
        _ => None,
    };
    let whole = match (exact, value.to_double()) {
        (Some(exact), _) => Value::Decimal(exact.trunc()).to_whole(),
        // CEL leaves out both ends of the range, since a double there may have been rounded into it.
        (_, Some(double)) => Value::Double(double.trunc()).to_whole().filter(|&int| int != i64::MIN),
        _ => return Err(args.wrong_type(0, "a number, a string or a timestamp")),
    };
    whole.ok_or_else(overflow)
}

fn double(args: &Args<'_>) -> EvalResult {
    match &args.values[0] {
        Value::Text(text) => match text.parse::<f64>() {
            Ok(double) if double.is_finite() || !text.contains(|c: char| c.is_ascii_digit()) => {
                Ok(Value::Double(double))
            }
            _ => Err(unreadable(args, text)),
        },
        _ => args.double(0).map(Value::Double),
    }
}

fn decimal(args: &Args<'_>) -> EvalResult {
    let decimal = match &args.values[0] {
        long if long.is_long_decimal() => return Ok(long.clone()),
        Value::Text(text) => parse_decimal(text).ok_or_else(|| unreadable(args, text))?,
        number => {
            args.double(0)?;
            number.to_decimal().ok_or_else(|| args.error("the number does not fit in 28 digits"))?
        }
    };
    Ok(Value::Decimal(decimal))
}

/// A double as CEL writes it in text: whole ones have no point, and only extreme ones an exponent.
pub(super) fn double_text(double: f64) -> String {
    match double.abs() {
        f64::INFINITY => if double > 0.0 { "Infinity" } else { "-Infinity" }.to_owned(),
        size if size >= 1e21 || (size < 1e-6 && size > 0.0) => zmij::Buffer::new().format(double).to_owned(),
        _ => double.to_string(),
    }
}

fn string(args: &Args<'_>) -> EvalResult {
    match &args.values[0] {
        text @ Value::Text(_) => Ok(text.clone()),
        Value::Int(int) => Ok(Value::text(itoa::Buffer::new().format(*int))),
        Value::Double(double) => Ok(Value::text(double_text(*double))),
        Value::Bytes(bytes) => std::str::from_utf8(bytes).map(Value::text).map_err(|_| args.error("invalid UTF-8")),
        Value::Timestamp(time) => Ok(Value::text(time.to_string())),
        Value::Duration(span) => Ok(Value::text(span.to_string())),
        scalar @ (Value::Bool(_) | Value::Number(_) | Value::Decimal(_)) => Ok(Value::text(scalar.to_string())),
        other => Err(args.error(format!("cannot convert {}; `to_json` can", other.type_name()))),
    }
}

fn timestamp(args: &Args<'_>) -> EvalResult {
    let time = match &args.values[0] {
        Value::Timestamp(time) => *time,
        Value::Text(text) => Timestamp::parse(text)?,
        Value::Int(seconds) if spells_date(*seconds) => {
            return Err(
                args.error("the number looks like a date; use `parse_time(string(x), '%Y%m%d')`, or `from_millis`")
            );
        }
        Value::Int(seconds) => Timestamp::from_millis(seconds.saturating_mul(1000))
            .map_err(|error| args.error(format!("{error}; a number counts seconds, so see `from_millis`")))?,
        _ => return Err(args.wrong_type(0, "a string or whole seconds")),
    };
    Ok(Value::Timestamp(time))
}

fn duration(args: &Args<'_>) -> EvalResult {
    match &args.values[0] {
        Value::Duration(span) => Ok(Value::Duration(*span)),
        _ => Duration::parse(args.text(0)?).map(Value::Duration),
    }
}

fn held<'a>(args: &Args<'a>) -> EvalResult<Option<&'a Value>> {
    match &args.values[0] {
        Value::Optional(inner) => Ok(inner.as_deref()),
        _ => Err(args.wrong_type(0, "an optional such as `a.?b`")),
    }
}

fn is_zero(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) | Value::Optional(None) => true,
        Value::Text(text) => text.is_empty(),
        Value::Bytes(bytes) => bytes.is_empty(),
        Value::List(items) => items.is_empty(),
        Value::Map(map) => map.fields().is_empty(),
        Value::Duration(span) => span.nanos == 0,
        Value::Timestamp(time) => time.nanos() == 0,
        _ => value.to_double() == Some(0.0),
    }
}
