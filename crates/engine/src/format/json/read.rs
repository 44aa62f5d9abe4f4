//! Reading JSON in one validating pass.

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, LinePosition, Peek};
use smol_str::SmolStr;

use super::mask::Masked;
use crate::record::{Decoded, FieldSlot, MAX_RECORD_LEVELS, Number, Value, ValueError, level_guard};

/// Decodes all of a JSON document.
pub fn parse(json: &[u8]) -> Result<Value, ValueError> {
    parse_masked(json, None)
}

/// As [`parse`], but it takes values that are [unreadable](crate::record::Unreadable).
pub fn parse_record(json: &[u8]) -> Result<Value, ValueError> {
    parse(json).or_else(|error| parse_again(json, error))
}

/// Gives `error`, which the strict parser gave, unless the document has unreadable values and the format level
/// takes them.
#[cold]
fn parse_again(json: &[u8], error: ValueError) -> Result<Value, ValueError> {
    let Some(masked) = Masked::of(json) else { return Err(error) };
    if !level_guard::has_lossless_values() {
        let hint = "NaN, infinity and broken text are accepted once every instance is upgraded";
        return Err(ValueError::new(format!("{error}; {hint}")));
    }
    parse_masked(&masked.json, Some(&masked))
}

fn parse_masked(json: &[u8], masked: Option<&Masked<'_>>) -> Result<Value, ValueError> {
    let mut reader = Jiter::new(json);
    let value = reader.peek().and_then(|next| value(&mut reader, next, 0, masked));
    value.and_then(|value| reader.finish().map(|()| value)).map_err(|error| describe(&error, json))
}

/// Fills the slots of `decoded` if `json` is an object, and decodes all of it otherwise.
pub(super) fn project(json: &[u8], decoded: &mut Decoded, scratch: &mut Vec<u8>) -> Result<(), ValueError> {
    if super::scan::project(json, &mut decoded.slots, &mut decoded.predictions).is_some() {
        return Ok(());
    }
    if json.trim_ascii_start().first() != Some(&b'{') {
        decoded.whole = Some(parse_record(json)?);
        return Ok(());
    }
    let mut reader = Jiter::with_tape(json, std::mem::take(scratch));
    let outcome = fill(&mut reader, &mut decoded.slots);
    *scratch = reader.into_tape();
    outcome.or_else(|error| parse_again(json, describe(&error, json)).map(|whole| decoded.whole = Some(whole)))
}

fn fill(reader: &mut Jiter<'_>, slots: &mut [FieldSlot]) -> Result<(), JiterError> {
    let mut field = reader.next_object()?;
    while let Some(name) = field {
        let slot = slots.iter_mut().find(|slot| slot.0 == name);
        let next = reader.peek()?;
        match slot {
            Some(slot) => slot.1 = Some(value(reader, next, 1, None)?),
            None => skip(reader, next, 1)?,
        }
        field = reader.next_key()?;
    }
    reader.finish()
}

/// Decodes the value that begins with `next`, inside `level` lists and objects.
fn value(reader: &mut Jiter<'_>, next: Peek, level: usize, masked: Option<&Masked<'_>>) -> Result<Value, JiterError> {
    if let Some(hidden) = masked.and_then(|masked| masked.hidden_at(reader.current_index())) {
        return skip(reader, next, level).map(|()| hidden);
    }
    match next {
        Peek::String => reader.known_str().map(Value::text),
        Peek::Null => reader.known_null().map(|()| Value::Null),
        Peek::True | Peek::False => reader.known_bool(next).map(Value::Bool),
        Peek::Array => {
            let level = descend(reader, level)?;
            let mut items = Vec::new();
            let mut item = reader.known_array()?;
            while let Some(next) = item {
                items.push(value(reader, next, level, masked)?);
                item = reader.array_step()?;
            }
            Ok(Value::List(items.into()))
        }
        Peek::Object => {
            let level = descend(reader, level)?;
            let mut fields = Vec::new();
            let mut field = reader.known_object()?.map(SmolStr::new);
            while let Some(name) = field {
                let next = reader.peek()?;
                fields.push((name, value(reader, next, level, masked)?));
                field = reader.next_key()?.map(SmolStr::new);
            }
            Ok(Value::Map(fields.into()))
        }
        _ => Number::parse(reader.known_number_bytes(next)?).ok_or_else(|| fault(reader, JsonErrorType::InvalidNumber)),
    }
}

/// Checks what [`value`] would. The parser's own skip checks neither UTF-8 nor our limit on depth.
#[inline]
pub(super) fn skip(reader: &mut Jiter<'_>, next: Peek, level: usize) -> Result<(), JiterError> {
    match next {
        Peek::String => reader.known_str().map(drop),
        Peek::Null => reader.known_null(),
        Peek::True | Peek::False => reader.known_bool(next).map(drop),
        Peek::Array | Peek::Object => skip_nested(reader, next, descend(reader, level)?),
        _ => reader.known_number_bytes(next).map(drop),
    }
}

fn skip_nested(reader: &mut Jiter<'_>, next: Peek, level: usize) -> Result<(), JiterError> {
    if next == Peek::Array {
        let mut item = reader.known_array()?;
        while let Some(next) = item {
            skip(reader, next, level)?;
            item = reader.array_step()?;
        }
    } else {
        let mut more = reader.known_object()?.is_some();
        while more {
            let next = reader.peek()?;
            skip(reader, next, level)?;
            more = reader.next_key()?.is_some();
        }
    }
    Ok(())
}

fn descend(reader: &Jiter<'_>, level: usize) -> Result<usize, JiterError> {
    if level < MAX_RECORD_LEVELS { Ok(level + 1) } else { Err(fault(reader, JsonErrorType::RecursionLimitExceeded)) }
}

fn fault(reader: &Jiter<'_>, cause: JsonErrorType) -> JiterError {
    JiterError { error_type: JiterErrorType::JsonError(cause), index: reader.current_index() }
}

#[cold]
pub(super) fn describe(error: &JiterError, json: &[u8]) -> ValueError {
    let cause = match &error.error_type {
        _ if json.trim_ascii().is_empty() => "the value is empty".to_owned(),
        JiterErrorType::JsonError(JsonErrorType::RecursionLimitExceeded) => crate::record::too_deep().to_string(),
        JiterErrorType::JsonError(JsonErrorType::InvalidUnicodeCodePoint) => "invalid UTF-8 or escape".to_owned(),
        JiterErrorType::JsonError(JsonErrorType::ExpectedSomeIdent) | JiterErrorType::WrongType { .. } => {
            "expected value".to_owned()
        }
        JiterErrorType::JsonError(cause) => cause.to_string().replace("EOF", "unexpected end"),
    };
    let LinePosition { line, column } = LinePosition::find(json, error.index);
    ValueError::new(format!("invalid JSON at line {line}, column {}: {cause}", column.max(1)))
}
