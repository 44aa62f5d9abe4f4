//! The times at which one group has sessions or slices, in order.

use std::ops::RangeInclusive;

use crate::operator::OperatorError;
use crate::operator::aggregate::codec::TIMELINES;
use crate::operator::aggregate::summary::{Bag, BagEntry, Direction, Pages};
use crate::record::Value;
use crate::state::{CacheSlot, State, StateError, Stored};
use anabranch_types::Millis;

#[derive(Clone, Default)]
pub struct SortedTimes(Bag);

impl SortedTimes {
    pub fn is_empty(&self) -> bool {
        self.0.count() == 0
    }

    pub fn has_pages(&self) -> bool {
        self.0.has_pages()
    }

    pub fn insert(&mut self, time: Millis, pages: &mut Pages<'_>) -> Result<(), OperatorError> {
        self.0.insert(&entry(time), Direction::Ascending, pages)
    }

    pub fn remove(&mut self, time: Millis, pages: &mut Pages<'_>) -> Result<(), OperatorError> {
        self.0.remove(&entry(time), Direction::Ascending, pages)
    }

    pub fn within(&self, range: RangeInclusive<Millis>, pages: &mut Pages<'_>) -> Result<Vec<Millis>, OperatorError> {
        let mut times = Vec::new();
        if !range.is_empty() {
            let (from, to) = (self.before(*range.start(), pages)?, self.before(range.end() + 1, pages)?);
            self.0.read(from, to - from, pages, |entry| times.extend(entry.order.to_whole()))?;
        }
        Ok(times)
    }

    /// The last time up to `limit`, and the one before that.
    pub fn last_two(&self, limit: Millis, pages: &mut Pages<'_>) -> Result<[Option<Millis>; 2], OperatorError> {
        let (to, mut last) = (self.before(limit + 1, pages)?, [None; 2]);
        self.0.read(to.saturating_sub(2), to.min(2), pages, |entry| last = [entry.order.to_whole(), last[0]])?;
        Ok(last)
    }

    fn before(&self, time: Millis, pages: &mut Pages<'_>) -> Result<u64, OperatorError> {
        Ok(self.0.rank(&entry(time), Direction::Ascending, pages)?.0)
    }

    pub fn decode(input: &mut &[u8]) -> Option<Self> {
        Bag::decode(input).map(Self)
    }
}

impl Stored for SortedTimes {
    fn encode(&self, out: &mut Vec<u8>) {
        self.0.encode(out);
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.0.heap_bytes()
    }
}

fn entry(time: Millis) -> BagEntry {
    BagEntry::of(Value::Int(time))
}

/// Finds the value that holds the times of the group `key`. `buffer` is scratch space.
pub fn find_timeline<T: Stored>(
    key: &[u8],
    buffer: &mut Vec<u8>,
    state: &mut State,
    decode: impl FnOnce(&mut &[u8]) -> Option<T>,
) -> Result<CacheSlot, StateError> {
    buffer.clear();
    buffer.push(TIMELINES);
    buffer.extend_from_slice(key);
    state.find(buffer, |mut bytes| decode(&mut bytes))
}
