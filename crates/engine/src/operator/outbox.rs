//! What the open epoch has written.

use super::route::Routes;
use crate::record::ValueError;
use anabranch_types::batch::{Batch, BatchWriter, Compression, WireHeaders};
use anabranch_types::partition_for;
use anabranch_types::{Millis, Partition, RecordRules, Topic, TopicInfo};

/// Batches by topic and partition. It holds no buffer between epochs.
#[derive(Default)]
pub struct Outbox {
    pub routes: Routes,
    outputs: Vec<Output>,
    compression: Compression,
    size_bytes: usize,
}

struct Output {
    topic: Topic,
    info: TopicInfo,
    /// Empty, or one for each partition.
    writers: Vec<BatchWriter>,
}

impl Outbox {
    pub fn new(topics: impl IntoIterator<Item = (Topic, TopicInfo)>, compression: Compression) -> Self {
        let outputs = topics.into_iter().map(|(topic, info)| Output { topic, info, writers: Vec::new() }).collect();
        Self { routes: Routes::default(), outputs, compression, size_bytes: 0 }
    }

    /// The index of `topic`. One that is here already keeps its own, so that its records stay in order.
    pub fn add(&mut self, topic: &Topic, info: TopicInfo) -> usize {
        self.outputs.iter().position(|output| output.topic == *topic).unwrap_or_else(|| {
            self.outputs.push(Output { topic: topic.clone(), info, writers: Vec::new() });
            self.outputs.len() - 1
        })
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub fn topic(&self, output: usize) -> &Topic {
        &self.outputs[output].topic
    }

    pub fn partitions(&self, output: usize) -> u32 {
        self.outputs[output].info.partitions
    }

    pub fn rules(&self, output: usize) -> RecordRules {
        self.outputs[output].info.rules
    }

    /// Refuses a record that its topic would, while that can still be blamed on the record.
    #[inline]
    pub fn check(&self, output: usize, time: Millis, has_key: bool, now: Millis) -> Result<(), ValueError> {
        let Output { topic, info, .. } = &self.outputs[output];
        info.rules
            .check(time, has_key, now)
            .map_err(|rule| ValueError::new(format!("topic `{topic}` refuses the record: {rule}")))
    }

    /// The partition for `key` or, with none, for the input partition `own`.
    #[inline]
    pub fn place(&self, output: usize, key: Option<&[u8]>, own: u32) -> u32 {
        match (self.partitions(output), key) {
            (..=1, _) => 0,
            (partitions, Some(key)) => partition_for(key, partitions),
            (partitions, None) => own % partitions,
        }
    }

    #[inline]
    pub fn write(
        &mut self,
        output: usize,
        partition: u32,
        time: Millis,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: WireHeaders<'_>,
    ) -> Result<(), ValueError> {
        let Output { topic, info, writers } = &mut self.outputs[output];
        if writers.is_empty() {
            let count = info.partitions.max(partition + 1) as usize;
            writers.resize_with(count, || BatchWriter::new(self.compression, info.max_batch_bytes));
        }
        let writer = &mut writers[partition as usize];
        let before = writer.size_bytes();
        let pushed = writer.push(time, key, value, headers);
        self.size_bytes += writer.size_bytes() - before;
        pushed.map_err(|error| ValueError::new(format!("too large for topic `{topic}`: {error}")))
    }

    /// Empties it.
    pub fn take(&mut self) -> Vec<(Partition, Batch)> {
        self.size_bytes = 0;
        let mut writes = Vec::new();
        for output in &mut self.outputs {
            for (index, mut writer) in (0..).zip(std::mem::take(&mut output.writers)) {
                writes.extend(writer.finish().into_iter().map(|batch| (Partition::new(&output.topic, index), batch)));
            }
        }
        writes
    }

    pub fn discard(&mut self) {
        self.size_bytes = 0;
        self.outputs.iter_mut().for_each(|output| output.writers = Vec::new());
    }
}
