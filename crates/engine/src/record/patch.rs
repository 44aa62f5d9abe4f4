//! Setting and removing fields without copying the rest of a record.

use std::borrow::Cow;
use std::fmt;

use smol_str::SmolStr;

use super::{Body, FieldSlot, MAX_RECORD_LEVELS, Map, Value, ValueError, excerpt};

/// A field, or with dots a field inside others: `a.b`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    first: SmolStr,
    rest: Vec<SmolStr>,
}

impl Path {
    /// Splits `text` at its dots.
    pub fn parse(text: &str) -> Result<Self, ValueError> {
        let mut rest: Vec<SmolStr> = text.split('.').map(SmolStr::new).collect();
        if rest.iter().any(SmolStr::is_empty) {
            return Err(ValueError::new(format!("{} is not a field such as `a` or `a.b`", excerpt(text))));
        }
        if rest.len() > MAX_RECORD_LEVELS {
            return Err(super::too_deep());
        }
        Ok(Self { first: rest.remove(0), rest })
    }

    /// The top-level field that a change at this path must read, and that should therefore be decoded: `a` for `a.b`.
    pub fn reads(&self) -> Option<&SmolStr> {
        (!self.rest.is_empty()).then_some(&self.first)
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.first)?;
        self.rest.iter().try_for_each(|name| write!(f, ".{name}"))
    }
}

/// Reusable space for one record's changes: `clear`, then `set` or `remove` for each path, then `over`, all with the
/// same base. The base is left as it is, so every expression can see the old value.
#[derive(Clone, Debug, Default)]
pub struct Patch {
    edits: Vec<FieldSlot>,
}

impl Patch {
    /// Forgets the last record's changes.
    pub fn clear(&mut self) {
        self.edits.clear();
    }

    /// Replaces a field in its place, or adds it at the end. Objects on the way are made where missing or null.
    pub fn set(&mut self, base: &Body<'_>, path: &Path, value: Value) -> Result<(), ValueError> {
        base.expect_object(&path.first)?;
        let value = match path.reads() {
            None => value,
            Some(first) => set_inside(self.current(base, first)?.as_deref(), &path.rest, value).map_err(|found| {
                ValueError::new(format!("cannot set `{path}`: it reaches inside {found}, not an object"))
            })?,
        };
        self.put(&path.first, Some(value));
        Ok(())
    }

    /// Removes a field. One that is not there is left alone.
    pub fn remove(&mut self, base: &Body<'_>, path: &Path) -> Result<(), ValueError> {
        if path.rest.is_empty() {
            if base.non_object_type().is_none() {
                self.put(&path.first, None);
            }
        } else if let Some(rest) = self.current(base, &path.first)?.and_then(|old| remove_inside(&old, &path.rest)) {
            self.put(&path.first, Some(rest));
        }
        Ok(())
    }

    /// `base` with the changes.
    pub fn over<'a>(&'a self, base: &'a Body<'a>) -> Body<'a> {
        if self.edits.is_empty() { *base } else { Body::Patched { base, edits: &self.edits } }
    }

    fn current<'a>(&'a self, base: &'a Body<'a>, name: &str) -> Result<Option<Cow<'a, Value>>, ValueError> {
        self.over(base).field(name)
    }

    fn put(&mut self, name: &SmolStr, value: Option<Value>) {
        match self.edits.iter_mut().find(|edit| edit.0 == *name) {
            Some(edit) => edit.1 = value,
            None => self.edits.push((name.clone(), value)),
        }
    }
}

/// Fails with the type of whatever is in the way.
fn set_inside(old: Option<&Value>, path: &[SmolStr], value: Value) -> Result<Value, &'static str> {
    let Some((name, rest)) = path.split_first() else { return Ok(value) };
    Ok(Value::Map(match old {
        Some(Value::Map(map)) => map.with(name, Some(set_inside(map.get(name), rest, value)?)),
        None | Some(Value::Null) => Map::from(vec![(name.clone(), set_inside(None, rest, value)?)]),
        Some(other) => return Err(other.type_name()),
    }))
}

/// `None` if there is nothing at `path`.
fn remove_inside(old: &Value, path: &[SmolStr]) -> Option<Value> {
    let (Value::Map(map), [name, rest @ ..]) = (old, path) else { return None };
    let inner = map.get(name)?;
    Some(Value::Map(map.with(name, if rest.is_empty() { None } else { Some(remove_inside(inner, rest)?) })))
}
