//! A minimal log in memory. It has no transactions: whatever is appended is committed.

use std::collections::{BTreeMap, VecDeque};

use anabranch_types::batch::{Batch, BatchError, Chunk};
use anabranch_types::{Offset, Partition, TopicId};

#[derive(Default)]
pub struct MemoryLog {
    partitions: BTreeMap<Partition, Batches>,
}

#[derive(Default)]
struct Batches {
    kept: VecDeque<Batch>,
    end: Offset,
}

impl MemoryLog {
    /// Returns the batch as it is stored.
    pub fn append(&mut self, partition: &Partition, batch: Batch) -> Result<Batch, BatchError> {
        let batches = self.partitions.entry(partition.clone()).or_default();
        let batch = batch.decompress(i32::MAX as usize)?.at(batches.end);
        batches.end = batch.header().next_offset();
        batches.kept.push_back(batch.clone());
        Ok(batch)
    }

    /// Fills an empty partition with uncompressed `batches` from another log, which keep their offsets.
    pub fn preload(&mut self, partition: &Partition, batches: &[Batch]) {
        let end = batches.last().map_or(Offset(0), |batch| batch.header().next_offset());
        self.partitions.insert(partition.clone(), Batches { kept: batches.iter().cloned().collect(), end });
    }

    pub fn end(&self, partition: &Partition) -> Offset {
        self.partitions.get(partition).map_or(Offset(0), |batches| batches.end)
    }

    pub fn read(&self, partition: &Partition, from: Offset, max_records: u32) -> Chunk {
        let end = self.end(partition);
        let next = end.min(Offset(from.0 + i64::from(max_records)));
        let batches = self.partitions.get(partition).map_or(Vec::new(), |Batches { kept, .. }| {
            let first = kept.partition_point(|batch| batch.header().next_offset() <= from);
            kept.range(first..).take_while(|batch| batch.header().base_offset < next).cloned().collect()
        });
        Chunk { topic_id: TopicId::default(), from, next, end, batches }
    }

    pub fn trim_partition(&mut self, partition: &Partition) {
        self.partitions.get_mut(partition).into_iter().for_each(|batches| batches.kept.clear());
    }

    /// Forgets every record, and keeps the offsets.
    pub fn trim(&mut self) {
        self.partitions.values_mut().for_each(|batches| batches.kept.clear());
    }
}
