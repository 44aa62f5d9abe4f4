//! Immutable lists and maps that know their own size, so that limits are checked without walking them.

use std::ops::Deref;
use std::sync::Arc;

use smol_str::SmolStr;

use super::Value;

/// Up to this many fields, a scan beats an index.
const MAX_SCANNED_FIELDS: usize = 16;

/// See [`Value::weight`] and [`Value::levels`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub weight: usize,
    pub levels: usize,
}

impl Extent {
    const EMPTY: Self = Self { weight: 1, levels: 1 };

    fn with(self, punctuation: usize, item: &Value) -> Self {
        Self {
            weight: self.weight.saturating_add(punctuation).saturating_add(item.weight()),
            levels: self.levels.max(item.levels() + 1),
        }
    }
}

/// A shared list. Build one with `collect` or from a `Vec`, and read it as a slice.
#[derive(Clone, Debug)]
pub struct List(Arc<(Vec<Value>, Extent)>);

impl List {
    pub(super) fn extent(&self) -> Extent {
        self.0.1
    }
}

impl From<Vec<Value>> for List {
    fn from(items: Vec<Value>) -> Self {
        let extent = items.iter().fold(Extent::EMPTY, |extent, item| extent.with(1, item));
        Self(Arc::new((items, extent)))
    }
}

impl FromIterator<Value> for List {
    fn from_iter<I: IntoIterator<Item = Value>>(items: I) -> Self {
        Vec::from_iter(items).into()
    }
}

impl Deref for List {
    type Target = [Value];

    fn deref(&self) -> &[Value] {
        &self.0.0
    }
}

/// A named value.
pub type Field = (SmolStr, Value);

/// `a == b` for names and keys. They are mostly short, so comparing two overlapping chunks is faster than calling
/// `memcmp`.
#[inline(always)]
pub fn same_name(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len()
        && match a.len() {
            4..8 => a.first_chunk::<4>() == b.first_chunk() && a.last_chunk::<4>() == b.last_chunk(),
            8..=16 => a.first_chunk::<8>() == b.first_chunk() && a.last_chunk::<8>() == b.last_chunk(),
            17..=32 => a.first_chunk::<16>() == b.first_chunk() && a.last_chunk::<16>() == b.last_chunk(),
            _ => a == b,
        }
}

/// What `fields` hold under `name`.
#[inline(always)]
pub fn find_named<'a, T>(fields: &'a [(SmolStr, T)], name: &str) -> Option<&'a T> {
    for (own, item) in fields {
        if same_name(own.as_bytes(), name.as_bytes()) {
            return Some(item);
        }
    }
    None
}

/// A shared map from text that keeps its order. Build one with `collect` or from a `Vec`: a name given twice keeps
/// its first place and its last value.
#[derive(Clone, Debug)]
pub struct Map(Arc<Fields>);

#[derive(Debug)]
struct Fields {
    in_order: Vec<Field>,
    /// Positions in `in_order`, sorted by name. Empty for a small map.
    by_name: Vec<usize>,
    extent: Extent,
}

impl Map {
    /// The value of the field `name`.
    pub fn get(&self, name: &str) -> Option<&Value> {
        let Fields { in_order, by_name, .. } = &*self.0;
        if by_name.is_empty() {
            return find_named(in_order, name);
        }
        let found = by_name.binary_search_by(|&at| in_order[at].0.as_str().cmp(name)).ok()?;
        Some(&in_order[by_name[found]].1)
    }

    /// The fields, in order.
    pub fn fields(&self) -> &[Field] {
        &self.0.in_order
    }

    /// A copy in which `name` is replaced in its place, added at the end, or removed for `None`.
    pub fn with(&self, name: &SmolStr, value: Option<Value>) -> Self {
        let fields = self.fields().iter().cloned();
        match value {
            Some(value) => fields.chain([(name.clone(), value)]).collect(),
            None => fields.filter(|field| field.0 != *name).collect(),
        }
    }

    pub(super) fn extent(&self) -> Extent {
        self.0.extent
    }
}

impl From<Vec<Field>> for Map {
    fn from(in_order: Vec<Field>) -> Self {
        let mut by_name = Vec::new();
        let repeats = if in_order.len() <= MAX_SCANNED_FIELDS {
            (1..in_order.len()).any(|at| in_order[..at].iter().any(|earlier| earlier.0 == in_order[at].0))
        } else {
            by_name.extend(0..in_order.len());
            by_name.sort_unstable_by_key(|&at| in_order[at].0.as_str());
            by_name.windows(2).any(|pair| in_order[pair[0]].0 == in_order[pair[1]].0)
        };
        if repeats {
            return without_repeats(in_order).into();
        }
        let extent = in_order.iter().fold(Extent::EMPTY, |extent, (name, item)| extent.with(name.len() + 4, item));
        Self(Arc::new(Fields { in_order, by_name, extent }))
    }
}

fn without_repeats(fields: Vec<Field>) -> Vec<Field> {
    let mut places = std::collections::BTreeMap::new();
    let mut unique: Vec<Field> = Vec::with_capacity(fields.len());
    for field in fields {
        let place = *places.entry(field.0.clone()).or_insert(unique.len());
        match unique.get_mut(place) {
            Some(earlier) => *earlier = field,
            None => unique.push(field),
        }
    }
    unique
}

impl FromIterator<Field> for Map {
    fn from_iter<I: IntoIterator<Item = Field>>(fields: I) -> Self {
        Vec::from_iter(fields).into()
    }
}
