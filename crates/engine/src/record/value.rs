//! The data that records hold and expressions compute.

use std::sync::Arc;

use rust_decimal::Decimal;
use smol_str::SmolStr;

use super::{Bytes, Duration, List, Map, Number, Timestamp, Unreadable, ValueError};

/// The most bytes in a record's value.
pub const MAX_RECORD_BYTES: usize = 16 << 20;
/// The most levels of lists and maps in a record's value.
pub const MAX_RECORD_LEVELS: usize = 128;

/// A value that owns its data. Cloning takes constant time.
///
/// `==` is the expression language's: numbers of any kind compare by value, and maps whatever their order.
/// `Display` gives compact JSON, and serde sees the [binary](super::binary) form.
#[derive(Clone, Debug, Default)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    Int(i64),
    Double(f64),
    /// A number that was read and is not a 64-bit integer. It is written as it was read, and computes as a double
    /// unless it is a [long decimal](Value::is_long_decimal).
    Number(Number),
    Decimal(Decimal),
    Text(SmolStr),
    Bytes(Bytes),
    Timestamp(Timestamp),
    Duration(Duration),
    List(List),
    Map(Map),
    /// CEL's optional. It is written as what it holds, or as null.
    Optional(Option<Arc<Value>>),
    /// It can be passed on, and is written as it was read, but no expression can read it.
    Unreadable(Unreadable),
}

impl Value {
    /// Text, which up to 23 bytes needs no allocation.
    pub fn text(text: impl AsRef<str>) -> Self {
        Self::Text(SmolStr::new(text))
    }

    /// Becomes a copy of `other`. A number is written in place, which is much quicker than making and moving one.
    #[inline(always)]
    pub fn assign(&mut self, other: &Self) {
        match (self, other) {
            (Self::Int(own), Self::Int(int)) => *own = *int,
            (own @ Self::Null, Self::Int(int)) => *own = Self::Int(*int),
            (own, _) => *own = other.clone(),
        }
    }

    /// Whether this is null.
    #[inline]
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// The name of this value's type, as CEL spells it.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "bool",
            Self::Int(_) => "int",
            Self::Number(_) if self.is_long_decimal() => "decimal",
            Self::Number(number) if number.is_integer() => "int",
            Self::Double(_) | Self::Number(_) => "double",
            Self::Decimal(_) => "decimal",
            Self::Text(_) => "string",
            Self::Bytes(_) => "bytes",
            Self::Timestamp(_) => "timestamp",
            Self::Duration(_) => "duration",
            Self::List(_) => "list",
            Self::Map(_) => "map",
            Self::Optional(_) => "optional",
            Self::Unreadable(unreadable) => unreadable.name(),
        }
    }

    /// A lower bound on the bytes of this value's JSON, in constant time. Shared parts count each time they appear.
    #[inline]
    pub fn weight(&self) -> usize {
        match self {
            Self::Text(text) => text.len() + 2,
            Self::Bytes(bytes) => bytes.len() + 2,
            Self::Number(number) => number.weight(),
            Self::Unreadable(Unreadable(json)) => json.len(),
            Self::List(list) => list.extent().weight,
            Self::Map(map) => map.extent().weight,
            Self::Optional(Some(inner)) => inner.weight(),
            _ => 1,
        }
    }

    /// Roughly the memory that this value holds beside itself, in the time that its top level takes to count.
    pub fn memory_bytes(&self) -> usize {
        const ALLOCATION_BYTES: usize = 48;
        match self {
            // What is nested is not counted item by item, and takes several times its JSON.
            _ if self.levels() > 1 => 6 * self.weight(),
            Self::Map(map) => ALLOCATION_BYTES + size_of_val(map.fields()) + self.weight(),
            Self::List(items) => ALLOCATION_BYTES + items.len() * size_of::<Self>() + self.weight(),
            _ => self.weight(),
        }
    }

    /// How deeply lists and maps nest, in constant time. A scalar has no levels.
    #[inline]
    pub fn levels(&self) -> usize {
        match self {
            Self::List(list) => list.extent().levels,
            Self::Map(map) => map.extent().levels,
            Self::Optional(Some(inner)) => inner.levels() + 1,
            _ => 0,
        }
    }

    /// Refuses a value that could never be a record. Whatever wraps values without bound must pass through here.
    pub fn within_limits(self) -> Result<Self, ValueError> {
        if self.levels() > MAX_RECORD_LEVELS {
            return Err(too_deep());
        }
        if self.weight() > MAX_RECORD_BYTES {
            return Err(too_large());
        }
        Ok(self)
    }
}

/// The error for passing [`MAX_RECORD_BYTES`].
pub fn too_large() -> ValueError {
    ValueError::new(format!("the value is larger than the limit of {} MiB", MAX_RECORD_BYTES >> 20))
}

/// The error for passing [`MAX_RECORD_LEVELS`].
pub fn too_deep() -> ValueError {
    ValueError::new(format!("the value is nested deeper than the limit of {MAX_RECORD_LEVELS} levels"))
}

impl From<&serde_json::Value> for Value {
    fn from(json: &serde_json::Value) -> Self {
        use serde_json::Value as Json;
        match json {
            Json::Null => Self::Null,
            Json::Bool(flag) => Self::Bool(*flag),
            Json::Number(number) => Number::parse(number.to_string().as_bytes()).unwrap_or_default(),
            Json::String(text) => Self::text(text),
            Json::Array(items) => Self::List(items.iter().map(Self::from).collect()),
            Json::Object(fields) => Self::Map(fields.iter().map(|(name, item)| (name.into(), item.into())).collect()),
        }
    }
}
