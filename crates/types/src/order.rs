//! The order in which `fold`, `dedupe` and `call` take the records of several partitions.

use serde::{Deserialize, Serialize};

use super::{Millis, Offset};

/// A record's place in event-time order. A partition's watermark never goes back, so its own records keep their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct OrderKey {
    /// The watermark of the record's source partition when the record was read.
    pub watermark: Millis,
    /// The rank of the record's topic, by name, among the topics that the topology reads.
    pub topic: u32,
    pub partition: u32,
    pub offset: Offset,
}

impl OrderKey {
    pub const FIRST: Self = Self::first_at(Millis::MIN);
    pub const LAST: Self = Self::last_at(Millis::MAX);

    /// The `topic` of records that a step emits by itself, such as a window's result. They sort after the input records
    /// with the same watermark.
    pub const RESULTS: u32 = u32::MAX - 1;
    /// The `topic` of the changes of computed rows, which must stay in the order in which their task made them.
    pub const CHANGES: u32 = u32::MAX - 2;

    /// A lower bound for the keys of all records with this watermark.
    #[inline]
    pub const fn first_at(watermark: Millis) -> Self {
        Self { watermark, topic: 0, partition: 0, offset: Offset(i64::MIN) }
    }

    /// An upper bound for the keys of all records with this watermark.
    #[inline]
    pub const fn last_at(watermark: Millis) -> Self {
        Self { watermark, topic: u32::MAX, partition: u32::MAX, offset: Offset(i64::MAX) }
    }

    /// The lowest key that is higher than this one.
    #[inline]
    pub fn next(self) -> Self {
        Self { offset: Offset(self.offset.0.saturating_add(1)), ..self }
    }
}
