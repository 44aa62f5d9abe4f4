//! A priority queue of encoded records, which is kept in a step's state between epochs.
//!
//! New records are sorted in memory, so a record that leaves in the epoch in which it came never touches the state. The
//! records that remain at a seal are stored in sorted blocks, each under the key of its first record. A block is read
//! back only when that record is next, so memory holds only the blocks that overlap at the head of the queue.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use serde::{Deserialize, Serialize};

use crate::operator::stored::{PostcardValue, StoredBytes};
use crate::record::binary;
use crate::state::{State, StateError, sortable_time, split_sortable_time};
use anabranch_types::{Offset, OrderKey};

/// The whole key of the [`QueueMetadata`] in the state, and the first byte of a block's.
const QUEUE: u8 = 251;
const BLOCK_BYTES: usize = 32 << 10;
/// More than a block adds to each record.
pub const MAX_OVERHEAD_BYTES: usize = 96;

/// A record's position in the queue. Records with the same order key leave in the order in which they came.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Priority {
    order: OrderKey,
    arrival: u64,
}

impl Priority {
    /// Bytes that sort as ranks do.
    fn block_key(self) -> Vec<u8> {
        let OrderKey { watermark, topic, partition, offset } = self.order;
        let (topic, partition, arrival) = (topic.to_be_bytes(), partition.to_be_bytes(), self.arrival.to_be_bytes());
        [&[QUEUE][..], &sortable_time(watermark), &topic, &partition, &sortable_time(offset.0), &arrival].concat()
    }

    fn of_block_key(key: &[u8]) -> Option<Self> {
        let (watermark, rest) = split_sortable_time(key.get(1..)?)?;
        let (topic, rest) = rest.split_first_chunk()?;
        let (partition, rest) = rest.split_first_chunk()?;
        let (offset, arrival) = split_sortable_time(rest)?;
        let (topic, partition) = (u32::from_be_bytes(*topic), u32::from_be_bytes(*partition));
        let order = OrderKey { watermark, topic, partition, offset: Offset(offset) };
        Some(Self { order, arrival: u64::from_be_bytes(arrival.try_into().ok()?) })
    }
}

/// A record in memory: where its bytes are in the queue's buffer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct HeapEntry {
    priority: Priority,
    start: usize,
    end: usize,
}

/// What is stored about the queue as a whole. It is reset whenever the queue is empty.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct QueueMetadata {
    len: u64,
    arrivals: u64,
    highest: Option<OrderKey>,
    /// For each task that sends [changes of rows](OrderKey::CHANGES), the key of its latest, in order of task.
    latest_changes: Vec<OrderKey>,
}

impl PostcardValue for QueueMetadata {}

#[derive(Clone, Default)]
pub struct ReorderQueue {
    metadata: QueueMetadata,
    /// The summary as the state has it.
    saved: QueueMetadata,
    entries: BinaryHeap<Reverse<HeapEntry>>,
    buffer: Vec<u8>,
    first_block: Option<Priority>,
}

impl ReorderQueue {
    pub fn open(&mut self, state: &mut State) -> Result<(), StateError> {
        let slot = state.find(&[QUEUE], QueueMetadata::decode)?;
        self.metadata = state.get::<QueueMetadata>(slot).cloned().unwrap_or_default();
        self.saved = self.metadata.clone();
        if self.is_empty() { Ok(()) } else { self.find_first_block(&[QUEUE, 0], state) }
    }

    pub fn len(&self) -> u64 {
        self.metadata.len
    }

    pub fn is_empty(&self) -> bool {
        self.metadata.len == 0
    }

    pub fn first(&self) -> Option<OrderKey> {
        self.first_in_memory().into_iter().chain(self.first_block).min().map(|priority| priority.order)
    }

    /// The lowest key, and one that no other exceeds.
    pub fn range(&self) -> Option<(OrderKey, OrderKey)> {
        self.first().zip(self.metadata.highest)
    }

    /// Returns the memory that the record takes until the next [`Self::save`].
    pub fn push(&mut self, mut order: OrderKey, record: &[u8]) -> usize {
        let metadata = &mut self.metadata;
        if order.topic == OrderKey::CHANGES {
            // A row's later value may have an earlier time, and must not overtake the value that it replaces.
            let latest = &mut metadata.latest_changes;
            match latest.binary_search_by_key(&order.partition, |latest| latest.partition) {
                Ok(at) => (order, latest[at]) = (order.max(latest[at]), order.max(latest[at])),
                Err(at) => latest.insert(at, order),
            }
        }
        let priority = Priority { order, arrival: metadata.arrivals };
        (metadata.len, metadata.arrivals) = (metadata.len + 1, metadata.arrivals + 1);
        metadata.highest = metadata.highest.max(Some(order));
        self.keep(priority, record)
    }

    /// Writes the first record over `record`. Gives its key and the memory that reading blocks took, or None if the
    /// state is damaged.
    pub fn pop(&mut self, record: &mut Vec<u8>, state: &mut State) -> Result<Option<(OrderKey, usize)>, StateError> {
        let mut loaded_bytes = 0;
        if let Some(block) = self.first_block.filter(|block| self.first_in_memory().is_none_or(|own| *block < own)) {
            let Some(bytes) = self.load(block, state)? else { return Ok(None) };
            loaded_bytes = bytes;
        }
        let Some(Reverse(HeapEntry { priority, start, end })) = self.entries.pop() else { return Ok(None) };
        record.clear();
        record.extend_from_slice(&self.buffer[start..end]);
        self.metadata.len = self.metadata.len.saturating_sub(1);
        if self.is_empty() {
            self.metadata = QueueMetadata::default();
        }
        Ok(Some((priority.order, loaded_bytes)))
    }

    /// Moves what is in memory to the state, in blocks that a changelog of batches of `max_bytes` takes.
    pub fn save(&mut self, max_bytes: usize, state: &mut State) -> Result<(), StateError> {
        let (mut entries, buffer) = (std::mem::take(&mut self.entries).into_vec(), std::mem::take(&mut self.buffer));
        entries.sort_unstable_by_key(|Reverse(entry)| entry.priority);
        let (mut rest, block_bytes) = (&entries[..], BLOCK_BYTES.min(max_bytes / 2));
        while let Some(Reverse(first)) = rest.first() {
            let mut block = Vec::new();
            while let Some((Reverse(HeapEntry { priority, start, end }), later)) = rest.split_first()
                && (block.is_empty() || block.len() + (end - start) + MAX_OVERHEAD_BYTES <= block_bytes)
            {
                binary::put(&(priority, end - start), &mut block);
                block.extend_from_slice(&buffer[*start..*end]);
                rest = later;
            }
            block.shrink_to_fit();
            let slot = state.find(&first.priority.block_key(), StoredBytes::decode)?;
            state.put(slot, StoredBytes(block));
            self.first_block = self.first_block.into_iter().chain([first.priority]).min();
        }

        if self.metadata != self.saved {
            self.saved = self.metadata.clone();
            let slot = state.find(&[QUEUE], QueueMetadata::decode)?;
            if self.is_empty() {
                state.take::<QueueMetadata>(slot);
            } else {
                state.put(slot, self.saved.clone());
            }
        }
        Ok(())
    }

    fn first_in_memory(&self) -> Option<Priority> {
        self.entries.peek().map(|Reverse(entry)| entry.priority)
    }

    fn keep(&mut self, priority: Priority, record: &[u8]) -> usize {
        let start = self.buffer.len();
        self.buffer.extend_from_slice(record);
        self.entries.push(Reverse(HeapEntry { priority, start, end: self.buffer.len() }));
        record.len() + size_of::<HeapEntry>()
    }

    /// Moves a block from the state to memory. Gives the memory that it takes, or None if it is damaged.
    fn load(&mut self, block: Priority, state: &mut State) -> Result<Option<usize>, StateError> {
        let key = block.block_key();
        let slot = state.find(&key, StoredBytes::decode)?;
        let Some(block) = state.take::<StoredBytes>(slot) else { return Ok(None) };
        let (mut rest, mut bytes) = (&block.0[..], 0);
        while !rest.is_empty() {
            let Ok(((priority, record), later)) = postcard::take_from_bytes::<(Priority, &[u8])>(rest) else {
                return Ok(None);
            };
            bytes += self.keep(priority, record);
            rest = later;
        }
        self.find_first_block(&key, state).map(|()| Some(bytes))
    }

    fn find_first_block(&mut self, from: &[u8], state: &mut State) -> Result<(), StateError> {
        self.first_block = state.keys(from, &[QUEUE + 1], 1)?.first().and_then(|key| Priority::of_block_key(key));
        Ok(())
    }
}
