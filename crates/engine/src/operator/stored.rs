//! The types of stored values that several steps share. Changing the encoding of any of them changes the changelog's
//! format.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::OperatorContext;
use crate::format::RetainedValue;
use crate::record::{Value, ValueError, binary};
use crate::state::Stored;
use anabranch_types::Millis;

/// The most bytes that a value's stored form takes for each unit of its weight.
const MAX_BYTES_PER_WEIGHT: usize = 32;

/// A value that is stored in postcard's encoding.
pub trait PostcardValue: Serialize + DeserializeOwned + Send + 'static {
    /// Roughly the heap memory that the value owns.
    fn heap_bytes(&self) -> usize {
        0
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

impl<T: PostcardValue> Stored for T {
    fn encode(&self, out: &mut Vec<u8>) {
        binary::put(self, out);
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.heap_bytes()
    }
}

impl PostcardValue for u64 {}

impl PostcardValue for Value {
    fn heap_bytes(&self) -> usize {
        self.memory_bytes()
    }
}

/// A time, in eight bytes.
pub struct StoredTime(pub Millis);

impl StoredTime {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Some(Self(Millis::from_be_bytes(bytes.try_into().ok()?)))
    }
}

impl Stored for StoredTime {
    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.0.to_be_bytes());
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>()
    }
}

/// A value that stays encoded in the cache too.
pub struct StoredBytes(pub Vec<u8>);

impl StoredBytes {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Some(Self(bytes.into()))
    }
}

impl Stored for StoredBytes {
    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.0);
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.0.capacity()
    }
}

/// Refuses a value that the changelog could not take. Only one that may be too large is encoded to find out.
pub fn check_size(key_bytes: usize, value: &Value, cx: &OperatorContext<'_>) -> Result<(), ValueError> {
    if cx.has_room_for(key_bytes + value.weight() * MAX_BYTES_PER_WEIGHT) {
        return Ok(());
    }
    let mut encoded = Vec::new();
    binary::write(value, &mut encoded);
    cx.check_room_for(key_bytes + encoded.len())
}

/// Like [`check_size`], for a record's value. If the value only fits without its original bytes, those are dropped.
/// So they are at a format level that keeps none.
#[inline]
pub fn fit_to_changelog(
    key: &[u8],
    kept: RetainedValue,
    cx: &OperatorContext<'_>,
) -> Result<RetainedValue, ValueError> {
    let kept = if cx.shared.level.keeps_original_bytes() { kept } else { kept.without_original() };
    if cx.has_room_for(key.len() + kept.value().weight() * MAX_BYTES_PER_WEIGHT + kept.wire_bytes()) {
        return Ok(kept);
    }
    let check = |kept: RetainedValue| {
        let mut encoded = Vec::new();
        binary::put(&kept, &mut encoded);
        cx.check_room_for(key.len() + encoded.len()).map(|()| kept)
    };
    let bare = kept.without_original();
    check(kept).or_else(|_| check(bare))
}
