//! `'%s: %.2f'.format([a, b])`, from CEL's strings extension.

use rust_decimal::RoundingStrategy;

use super::convert::double_text;
use super::encoding::hex;
use super::{Args, EvalResult, Function, allow_bytes};
use crate::expr::EvalError;
use crate::record::Value;

const DEFAULT_PRECISION: usize = 6;
const MAX_PRECISION: usize = 100;

pub(super) const FUNCTIONS: &[Function] = &[Function::method("format", 2..=2, format).checking(0, check)];

/// A `%` and what follows it.
struct Clause {
    verb: char,
    precision: usize,
}

/// Splits off the text before the next clause, and that clause.
fn next_clause<'a>(rest: &mut &'a str) -> EvalResult<(&'a str, Option<Clause>)> {
    let Some((before, mut after)) = rest.split_once('%') else { return Ok((std::mem::take(rest), None)) };
    let mut precision = Some(DEFAULT_PRECISION);
    if let Some(digits) = after.strip_prefix('.') {
        after = digits.trim_start_matches(|c: char| c.is_ascii_digit());
        precision = digits[..digits.len() - after.len()].parse().ok().filter(|&digits| digits <= MAX_PRECISION);
    }
    let (Some(verb), Some(precision)) = (after.chars().next().filter(|&verb| "%sdfebxXo".contains(verb)), precision)
    else {
        return Err(EvalError::new(format!(
            "`format`: after % write one of s d f e b o x X %, perhaps with a precision up to {MAX_PRECISION}: %.2f"
        )));
    };
    *rest = &after[1..];
    Ok((before, Some(Clause { verb, precision })))
}

fn check(mut template: &str) -> EvalResult<()> {
    while !template.is_empty() {
        next_clause(&mut template)?;
    }
    Ok(())
}

fn format(args: &Args<'_>) -> EvalResult {
    let (mut template, mut items) = (args.text(0)?, args.list(1)?.iter());
    args.budget.spend_walk(&args.values[1])?;
    let mut out = String::new();
    while !template.is_empty() {
        let (before, clause) = next_clause(&mut template)?;
        out.push_str(before);
        match clause {
            None => {}
            Some(Clause { verb: '%', .. }) => out.push('%'),
            Some(clause) => {
                let item =
                    items.next().ok_or_else(|| args.error("the text has more clauses than the list has items"))?;
                let unfit = || args.error(format!("%{} cannot write {}", clause.verb, item.type_name()));
                out.push_str(&clause.apply(item).ok_or_else(unfit)?);
            }
        }
        allow_bytes(out.len())?;
    }
    Ok(Value::text(out))
}

impl Clause {
    /// `None` if the clause does not take this type.
    fn apply(&self, item: &Value) -> Option<String> {
        let precision = self.precision;
        let sign = |int: i64| if int < 0 { "-" } else { "" };
        Some(match (self.verb, item) {
            (_, Value::Unreadable(_)) => return None,
            ('s', _) => plain(item),
            ('d' | 'f' | 'e', Value::Double(double)) if !double.is_finite() => double_text(*double),
            ('d', _) => item.to_double().map(|_| item.to_whole().map_or_else(|| plain(item), |int| int.to_string()))?,
            ('f', _) if item.is_decimal() || matches!(item, Value::Int(_)) => {
                let exact = item
                    .for_rounding(precision as u32)?
                    .round_dp_with_strategy(precision as u32, RoundingStrategy::MidpointNearestEven);
                let point = if exact.scale() == 0 && precision > 0 { "." } else { "" };
                format!("{exact}{point}{}", "0".repeat(precision - exact.scale() as usize))
            }
            ('f', _) => format!("{:.precision$}", item.to_double()?),
            ('e', _) => {
                let text = format!("{:.precision$e}", item.to_double()?);
                let (digits, exponent) = text.split_once('e')?;
                format!("{digits}e{:+03}", exponent.parse::<i32>().ok()?)
            }
            ('b', Value::Bool(flag)) => u8::from(*flag).to_string(),
            ('b', &Value::Int(int)) => format!("{}{:b}", sign(int), int.unsigned_abs()),
            ('o', &Value::Int(int)) => format!("{}{:o}", sign(int), int.unsigned_abs()),
            ('x', &Value::Int(int)) => format!("{}{:x}", sign(int), int.unsigned_abs()),
            ('x', Value::Text(text)) => hex(text.as_bytes()),
            ('x', Value::Bytes(bytes)) => hex(bytes),
            ('X', _) => Self { verb: 'x', precision }.apply(item)?.to_ascii_uppercase(),
            _ => return None,
        })
    }
}

/// What `%s` writes: text has no quotes, even inside a list, and a map's keys are sorted.
fn plain(value: &Value) -> String {
    match value {
        Value::Text(text) => text.to_string(),
        Value::Bytes(bytes) => String::from_utf8_lossy(bytes).into_owned(),
        Value::Double(double) => double_text(*double),
        Value::Timestamp(time) => time.to_string(),
        Value::Duration(span) => span.to_string(),
        Value::Optional(Some(inner)) => plain(inner),
        Value::List(items) => format!("[{}]", items.iter().map(plain).collect::<Vec<_>>().join(", ")),
        Value::Map(map) => {
            let mut fields: Vec<_> = map.fields().iter().collect();
            fields.sort_by_key(|field| &field.0);
            let entries: Vec<_> = fields.iter().map(|(name, item)| format!("{name}: {}", plain(item))).collect();
            format!("{{{}}}", entries.join(", "))
        }
        _ => value.to_string(),
    }
}
