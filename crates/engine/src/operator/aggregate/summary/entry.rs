//! The entries of a bag: their order and their encoding.

use std::cmp::Ordering;

use crate::operator::aggregate::codec::{put, take};
use crate::record::{Value, binary};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Ascending,
    Descending,
}

impl Direction {
    #[inline]
    pub fn apply(self, order: Ordering) -> Ordering {
        if self == Self::Ascending { order } else { order.reverse() }
    }
}

/// In a leaf, some equal items. Above the leaves, a link to a page whose entries sort no earlier than this one.
#[derive(Clone, Debug, Default)]
pub struct BagEntry {
    /// What the entry is sorted by.
    pub order: Value,
    /// The arrival number, which breaks ties in event time. Zero for functions that do not go by time.
    pub arrival: u64,
    /// What the result shows. Null if that is `order` itself.
    pub item: Value,
    /// How many items it stands for.
    pub count: u64,
    /// The page that the entry links to, or zero in a leaf.
    pub page: u64,
}

impl BagEntry {
    /// One item that is sorted by its own value.
    pub fn of(order: Value) -> Self {
        Self { order, count: 1, ..Self::default() }
    }

    pub fn shown(&self) -> &Value {
        if self.item.is_null() { &self.order } else { &self.item }
    }

    /// Whichever the direction, a tie goes to the item whose JSON sorts first.
    pub fn compare(&self, other: &Self, direction: Direction) -> Ordering {
        let order = by_value(&self.order, &other.order).then(self.arrival.cmp(&other.arrival));
        direction.apply(order).then_with(|| by_json(self.shown(), other.shown()))
    }

    pub fn weight(&self) -> usize {
        self.order.weight() + self.item.weight()
    }
}

/// Agrees with [`Value::compare`] where that tells values apart, and is total: a tree could lose entries otherwise.
#[inline]
pub fn by_value(a: &Value, b: &Value) -> Ordering {
    match (a, b) {
        (Value::Int(a), Value::Int(b)) => a.cmp(b),
        (Value::List(a), Value::List(b)) => {
            let mut orders = a.iter().zip(b.iter()).map(|(a, b)| by_value(a, b));
            orders.find(|order| order.is_ne()).unwrap_or(a.len().cmp(&b.len()))
        }
        _ => match (a.to_double(), b.to_double()) {
            // Several numbers share a double.
            (Some(x), Some(y)) if x == y && (a.is_long_decimal() || b.is_long_decimal()) => {
                a.compare_scalars(b).unwrap_or(Ordering::Equal)
            }
            (Some(x), Some(y)) if x == y => match (a.to_decimal(), b.to_decimal()) {
                (None, None) if x.abs() >= 1.0 => by_digits(a, b, x),
                (a, b) => a.cmp(&b),
            },
            (Some(x), Some(y)) => x.total_cmp(&y),
            _ => a.compare_scalars(b).unwrap_or_else(|| kind(a).cmp(kind(b))),
        },
    }
}

/// Orders two numbers near `double` that are too long for decimals.
#[cold]
fn by_digits(a: &Value, b: &Value, double: f64) -> Ordering {
    let digits = |number: &Value| match number {
        Value::Number(whole) if whole.is_integer() => number.to_string(),
        _ => format!("{double:.0}"),
    };
    let (a, b) = (digits(a), digits(b));
    let magnitudes = (a.len(), a).cmp(&(b.len(), b));
    if double < 0.0 { magnitudes.reverse() } else { magnitudes }
}

fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "",
        _ if value.to_double().is_some() => "number",
        _ => value.type_name(),
    }
}

/// The order of the values' JSON texts.
pub fn by_json(a: &Value, b: &Value) -> Ordering {
    let is_plain = |text: &str| text.bytes().all(|byte| byte >= b' ' && byte != b'"' && byte != b'\\');
    match (a, b) {
        (Value::Int(a), Value::Int(b)) if a == b => Ordering::Equal,
        (Value::Int(a), Value::Int(b)) => itoa::Buffer::new().format(*a).cmp(itoa::Buffer::new().format(*b)),
        (Value::Text(a), Value::Text(b)) if is_plain(a) && is_plain(b) => {
            a.bytes().chain([b'"']).cmp(b.bytes().chain([b'"']))
        }
        (Value::Bytes(a), Value::Bytes(b)) if a == b => Ordering::Equal,
        _ => a.to_string().cmp(&b.to_string()),
    }
}

pub fn heap_bytes(entries: &Vec<BagEntry>) -> usize {
    entries.capacity() * size_of::<BagEntry>() + entries.iter().map(BagEntry::weight).sum::<usize>()
}

pub fn encode(entries: &[BagEntry], out: &mut Vec<u8>) {
    put(&entries.len(), out);
    for entry in entries {
        put(&(entry.arrival, entry.count, entry.page), out);
        binary::write(&entry.order, out);
        binary::write(&entry.item, out);
    }
}

pub fn decode(input: &mut &[u8]) -> Option<Vec<BagEntry>> {
    let length: usize = take(input)?;
    let mut entries = Vec::with_capacity(length.min(input.len()));
    for _ in 0..length {
        let (arrival, count, page) = take(input)?;
        entries.push(BagEntry {
            order: binary::read(input).ok()?,
            item: binary::read(input).ok()?,
            arrival,
            count,
            page,
        });
    }
    Some(entries)
}
