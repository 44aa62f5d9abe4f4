//! The forms of stored values that several steps share. A change to any of them is a change of the changelog's format.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Context;
use crate::format::Kept;
use crate::record::{Value, ValueError, binary};
use crate::state::Stored;
use anabranch_types::Millis;

/// The most bytes that a value's stored form takes for each unit of its weight.
const MAX_BYTES_PER_WEIGHT: usize = 32;

/// A value whose stored form is postcard's.
pub trait Plain: Serialize + DeserializeOwned + Send + 'static {
    /// Roughly the memory that it holds beside itself.
    fn heap_bytes(&self) -> usize {
        0
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

impl<T: Plain> Stored for T {
    fn encode(&self, out: &mut Vec<u8>) {
        binary::put(self, out);
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.heap_bytes()
    }
}

impl Plain for u64 {}

impl Plain for Value {
    fn heap_bytes(&self) -> usize {
        self.memory_bytes()
    }
}

/// A time, in eight bytes.
pub struct Time(pub Millis);

impl Time {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Some(Self(Millis::from_be_bytes(bytes.try_into().ok()?)))
    }
}

impl Stored for Time {
    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.0.to_be_bytes());
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>()
    }
}

/// A value that is kept as it is written.
pub struct Encoded(pub Vec<u8>);

impl Encoded {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Some(Self(bytes.into()))
    }
}

impl Stored for Encoded {
    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.0);
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.0.capacity()
    }
}

/// Refuses a value that the changelog could not take. Only one that may be too large is encoded to find out.
pub fn check_size(key_bytes: usize, value: &Value, cx: &Context<'_>) -> Result<(), ValueError> {
    if cx.has_room_for(key_bytes + value.weight() * MAX_BYTES_PER_WEIGHT) {
        return Ok(());
    }
    let mut encoded = Vec::new();
    binary::write(value, &mut encoded);
    cx.check_room_for(key_bytes + encoded.len())
}

/// The same for `kept`. It gives up its original bytes if only they are too much.
#[inline]
pub fn fit(key: &[u8], kept: Kept, cx: &Context<'_>) -> Result<Kept, ValueError> {
    if cx.has_room_for(key.len() + kept.value().weight() * MAX_BYTES_PER_WEIGHT + kept.wire_bytes()) {
        return Ok(kept);
    }
    let check = |kept: Kept| {
        let mut encoded = Vec::new();
        binary::put(&kept, &mut encoded);
        cx.check_room_for(key.len() + encoded.len()).map(|()| kept)
    };
    let bare = kept.without_original();
    check(kept).or_else(|_| check(bare))
}
