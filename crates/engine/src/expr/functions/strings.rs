//! CEL's functions on text, and its strings extension. Positions count code points.

use smol_str::StrExt;

use super::{Args, EvalResult, Function, allow_bytes};
use crate::record::Value;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::method("contains", 2..=2, |args| match &args.values[0] {
        Value::List(_) | Value::Map(_) => Err(args.error("it searches text; for a list or map write `x in y`")),
        _ => Ok(Value::Bool(args.text(0)?.contains(args.text(1)?))),
    }),
    Function::method("startsWith", 2..=2, |args| Ok(Value::Bool(args.text(0)?.starts_with(args.text(1)?)))),
    Function::method("endsWith", 2..=2, |args| Ok(Value::Bool(args.text(0)?.ends_with(args.text(1)?)))),
    Function::method("charAt", 2..=2, |args| {
        let rest = &args.text(0)?[byte_offset(args, 1)?..];
        Ok(Value::text(&rest[..rest.ceil_char_boundary(1)]))
    }),
    Function::method("indexOf", 2..=3, index_of),
    Function::method("lastIndexOf", 2..=3, last_index_of),
    Function::method("lowerAscii", 1..=1, |args| Ok(Value::Text(args.text(0)?.to_ascii_lowercase_smolstr()))),
    Function::method("upperAscii", 1..=1, |args| Ok(Value::Text(args.text(0)?.to_ascii_uppercase_smolstr()))),
    Function::method("trim", 1..=1, |args| Ok(Value::text(args.text(0)?.trim()))),
    Function::method("substring", 2..=3, substring),
    Function::method("replace", 3..=4, replace),
    Function::method("split", 2..=3, split),
    Function::method("join", 1..=2, join),
    Function::global("strings.quote", 1..=1, quote),
];

/// Where in the receiver the code point is that the argument `at` counts to. The end is a valid place.
fn byte_offset(args: &Args<'_>, at: usize) -> EvalResult<usize> {
    let (text, index) = (args.text(0)?, args.int(at)?);
    let mut offsets = text.char_indices().map(|(offset, _)| offset).chain([text.len()]);
    usize::try_from(index).ok().and_then(|index| offsets.nth(index)).ok_or_else(|| {
        args.error(format!("index {index} is out of range: the size of the text is {}", text.chars().count()))
    })
}

fn position(text: &str, byte_offset: Option<usize>) -> Value {
    Value::Int(byte_offset.map_or(-1, |offset| text[..offset].chars().count() as i64))
}

fn index_of(args: &Args<'_>) -> EvalResult {
    let (text, wanted) = (args.text(0)?, args.text(1)?);
    let start = if args.has(2) { byte_offset(args, 2)? } else { 0 };
    Ok(position(text, text[start..].find(wanted).map(|offset| start + offset)))
}

fn last_index_of(args: &Args<'_>) -> EvalResult {
    let (text, wanted) = (args.text(0)?, args.text(1)?);
    let last_start = if args.has(2) { byte_offset(args, 2)? } else { text.len() };
    Ok(position(text, text[..text.floor_char_boundary(last_start + wanted.len())].rfind(wanted)))
}

fn substring(args: &Args<'_>) -> EvalResult {
    let (text, start) = (args.text(0)?, byte_offset(args, 1)?);
    let end = if args.has(2) { byte_offset(args, 2)? } else { text.len() };
    text.get(start..end).map(Value::text).ok_or_else(|| args.error("the start is after the end"))
}

/// The optional count at `at`. A negative one is no limit.
fn limit(args: &Args<'_>, at: usize) -> EvalResult<usize> {
    Ok(if args.has(at) { args.int(at)?.try_into().unwrap_or(usize::MAX) } else { usize::MAX })
}

fn replace(args: &Args<'_>) -> EvalResult {
    let (text, old, new) = (args.text(0)?, args.text(1)?, args.text(2)?);
    let count = text.matches(old).take(limit(args, 3)?).count();
    args.budget.spend(count)?;
    allow_bytes(count.saturating_mul(new.len()))?;
    Ok(if count == 0 { args.values[0].clone() } else { Value::Text(text.replacen_smolstr(old, new, count)) })
}

fn split(args: &Args<'_>) -> EvalResult {
    let (text, separator, limit) = (args.text(0)?, args.text(1)?, limit(args, 2)?);
    let item = |part: &str| args.budget.spend(2).map(|()| Value::text(part));
    let parts: EvalResult<_> = if separator.is_empty() {
        let characters = text.char_indices().take(limit).enumerate();
        characters
            .map(|(n, (at, c))| item(&text[at..if n + 1 == limit { text.len() } else { at + c.len_utf8() }]))
            .collect()
    } else {
        text.splitn(limit, separator).map(item).collect()
    };
    parts.map(Value::List)
}

fn join(args: &Args<'_>) -> EvalResult {
    let items = args.list(0)?;
    let separator = if args.has(1) { args.text(1)? } else { "" };
    allow_bytes(items.len().saturating_mul(separator.len()))?;
    let mut joined = String::new();
    for (at, item) in items.iter().enumerate() {
        let Value::Text(text) = item else {
            return Err(args.error(format!("item {at} is {}; convert it with string()", item.type_name())));
        };
        joined.push_str(if at > 0 { separator } else { "" });
        joined.push_str(text);
    }
    Ok(Value::text(joined))
}

fn quote(args: &Args<'_>) -> EvalResult {
    let mut quoted = String::from('"');
    for character in args.text(0)?.chars() {
        match character {
            '\x07' => quoted.push_str("\\a"),
            '\x08' => quoted.push_str("\\b"),
            '\x0b' => quoted.push_str("\\v"),
            '\x0c' => quoted.push_str("\\f"),
            '\n' | '\r' | '\t' | '\\' | '"' => quoted.extend(character.escape_default()),
            _ => quoted.push(character),
        }
    }
    quoted.push('"');
    Ok(Value::text(quoted))
}
