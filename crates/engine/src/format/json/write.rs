//! Writing bodies as JSON. Fields that no step touched are copied as the bytes they came in.

use jiter::{Jiter, JiterError};
use smol_str::SmolStr;

use super::mask::Masked;
use super::{Json, document, read};
use crate::record::{
    Body, Encoding, MAX_RECORD_LEVELS, Value, ValueError, too_deep, write_json_object, write_json_string,
};

/// Appends `body`, which sits inside `level` objects.
pub(super) fn body(body: &Body<'_>, level: usize, out: &mut Vec<u8>) -> Result<(), ValueError> {
    match body {
        Body::Object(fields) => {
            fields.iter().try_for_each(|(_, value)| check_levels(value, level + 1))?;
            write_json_object(fields, out)
        }
        Body::Owned(owned) => value(owned, level, out),
        Body::Null => value(&Value::Null, level, out),
        _ if body.non_object_type().is_some() => value(&body.to_value()?, level, out),
        _ => object(body, level + 1, out),
    }
}

fn value(value: &Value, level: usize, out: &mut Vec<u8>) -> Result<(), ValueError> {
    check_levels(value, level)?;
    value.write_json(out)
}

fn check_levels(value: &Value, level: usize) -> Result<(), ValueError> {
    if level + value.levels() > MAX_RECORD_LEVELS { Err(too_deep()) } else { Ok(()) }
}

/// One field of an object that is being written.
enum Member<'a> {
    /// Its name, colon and value, already as JSON.
    Encoded(&'a [u8]),
    Body(&'a Body<'a>),
}

type Visit<'v> = &'v mut dyn FnMut(&str, Member<'_>) -> Result<(), ValueError>;

/// Appends an object whose fields are at `level`.
fn object(object: &Body<'_>, level: usize, out: &mut Vec<u8>) -> Result<(), ValueError> {
    out.push(b'{');
    let start = out.len();
    members(object, level, &mut |name, member| {
        if out.len() > start {
            out.push(b',');
        }
        match member {
            Member::Encoded(json) => out.extend_from_slice(json),
            Member::Body(inner) => {
                write_json_string(name, out);
                out.push(b':');
                body(inner, level, out).map_err(|error| ValueError::new(format!("field `{name}`: {error}")))?;
            }
        }
        Ok(())
    })?;
    out.push(b'}');
    Ok(())
}

/// Visits the fields of `object` in order.
fn members(object: &Body<'_>, level: usize, visit: Visit<'_>) -> Result<(), ValueError> {
    match *object {
        Body::Raw(raw) if raw.encoding.name() == Json.name() => encoded_members(document(raw.bytes), level, visit),
        Body::Patched { base, edits } if edits.len() <= u64::BITS as usize => {
            let edit = |at: usize| (&edits[at].0, edits[at].1.as_ref().map(Body::Owned));
            edited_members(base, edits.len(), &edit, level, visit)
        }
        Body::Edited(original) if original.name() == Json.name() => {
            members(&Body::Patched { base: &Body::Raw(original.raw()), edits: &original.edits() }, level, visit)
        }
        Body::Joined { base, name, other } => edited_members(base, 1, &|_| (name, Some(*other)), level, visit),
        Body::Object(fields) => {
            fields.iter().try_for_each(|(name, item)| visit(name, Member::Body(&Body::Owned(item))))
        }
        _ => match object.to_value()? {
            Value::Map(map) => members(&Body::Object(map.fields()), level, visit),
            _ => Ok(()),
        },
    }
}

/// Visits the fields of `base` under `count` edits, at most 64. A field keeps its place, and new ones come last.
fn edited_members<'a>(
    base: &Body<'_>,
    count: usize,
    edit: &impl Fn(usize) -> (&'a SmolStr, Option<Body<'a>>),
    level: usize,
    visit: Visit<'_>,
) -> Result<(), ValueError> {
    let mut applied = 0_u64;
    let mut apply = |at: usize, visit: Visit<'_>| {
        let is_first = applied & (1 << at) == 0;
        applied |= 1 << at;
        match edit(at) {
            (name, Some(new)) if is_first => visit(name, Member::Body(&new)),
            _ => Ok(()),
        }
    };
    members(base, level, &mut |name, member| match (0..count).find(|&at| edit(at).0 == name) {
        Some(at) => apply(at, visit),
        None => visit(name, member),
    })?;
    (0..count).try_for_each(|at| apply(at, visit))
}

/// Why not all members were visited.
enum Stop {
    Invalid(JiterError),
    /// By the visitor.
    Refused(ValueError),
}

fn encoded_members(json: &[u8], level: usize, visit: Visit<'_>) -> Result<(), ValueError> {
    let mut visited_to = 0;
    match members_after(&mut visited_to, (json, json), level, visit) {
        Err(Stop::Invalid(_)) if let Some(masked) = Masked::of(json) => {
            members_after(&mut visited_to, (json, &masked.json), level, visit)
        }
        outcome => outcome,
    }
    .map_err(|stop| match stop {
        Stop::Invalid(error) => read::describe(&error, json),
        Stop::Refused(error) => error,
    })
}

/// Visits the members of `json` that end after `visited_to`, and moves that on. They are found in `masked`.
fn members_after(
    visited_to: &mut usize,
    (json, masked): (&[u8], &[u8]),
    level: usize,
    visit: Visit<'_>,
) -> Result<(), Stop> {
    let mut reader = Jiter::new(masked);
    let mut start = 0;
    let mut field = reader.next_object().map_err(Stop::Invalid)?.map(SmolStr::new);
    while let Some(name) = field {
        reader.peek().and_then(|next| read::skip(&mut reader, next, level)).map_err(Stop::Invalid)?;
        let end = reader.current_index();
        if end > *visited_to {
            // After the brace or comma before it.
            visit(&name, Member::Encoded(json[start..end].trim_ascii_start()[1..].trim_ascii_start()))
                .map_err(Stop::Refused)?;
            *visited_to = end;
        }
        start = end;
        field = reader.next_key().map_err(Stop::Invalid)?.map(SmolStr::new);
    }
    Ok(())
}
