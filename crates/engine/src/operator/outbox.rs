//! Buffers the records that the open epoch has written, until the task seals the epoch.

use super::route::Routes;
use crate::record::ValueError;
use anabranch_types::batch::{Batch, BatchWriter, Compression, WireHeaders};
use anabranch_types::partition_for;
use anabranch_types::{Millis, Partition, RecordRules, Topic, TopicInfo};

/// Record batches by topic and partition. An *output* is the index of a topic here. No buffer is kept between epochs,
/// so an idle task holds no memory for its output.
#[derive(Default)]
pub struct Outbox {
    pub routes: Routes,
    outputs: Vec<OutputTopic>,
    compression: Compression,
    size_bytes: usize,
}

struct OutputTopic {
    topic: Topic,
    info: TopicInfo,
    /// Empty, or one for each partition.
    writers: Vec<BatchWriter>,
    /// During a rebuild: the index of its staging topic.
    staging: Option<usize>,
}

impl Outbox {
    pub fn new(topics: impl IntoIterator<Item = (Topic, TopicInfo)>, compression: Compression) -> Self {
        let outputs = topics
            .into_iter()
            .map(|(topic, info)| OutputTopic { topic, info, writers: Vec::new(), staging: None })
            .collect();
        Self { routes: Routes::default(), outputs, compression, size_bytes: 0 }
    }

    /// Adds `topic` if it is new, and returns its index. A topic has only one index, so that its records stay in order.
    pub fn add(&mut self, topic: &Topic, info: TopicInfo) -> usize {
        self.find(topic).unwrap_or_else(|| {
            self.outputs.push(OutputTopic { topic: topic.clone(), info, writers: Vec::new(), staging: None });
            self.outputs.len() - 1
        })
    }

    pub fn find(&self, topic: &Topic) -> Option<usize> {
        self.outputs.iter().position(|output| output.topic == *topic)
    }

    /// Adds `staging` as the staging topic of `output`.
    pub fn stage_through(&mut self, output: usize, staging: &Topic, info: TopicInfo) {
        self.outputs[output].staging = Some(self.add(staging, info));
    }

    pub fn staging_of(&self, output: usize) -> Option<usize> {
        self.outputs[output].staging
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

    /// Fails if the topic would refuse the record. Checking now lets the error policy deal with the record, whereas at
    /// the commit the whole epoch would be refused.
    #[inline]
    pub fn check(&self, output: usize, time: Millis, has_key: bool, now: Millis) -> Result<(), ValueError> {
        let OutputTopic { topic, info, .. } = &self.outputs[output];
        info.rules
            .check(time, has_key, now)
            .map_err(|rule| ValueError::new(format!("topic `{topic}` refuses the record: {rule}")))
    }

    /// Fails if a record that the publisher will write later is too large for the topic.
    pub fn check_size(
        &self,
        output: usize,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: WireHeaders<'_>,
    ) -> Result<(), ValueError> {
        let OutputTopic { topic, info, .. } = &self.outputs[output];
        // Only a record that may be too large is encoded to find out.
        if key.map_or(0, <[u8]>::len) + value.map_or(0, <[u8]>::len) + headers.len_bytes() < info.max_batch_bytes / 2 {
            return Ok(());
        }
        let pushed = BatchWriter::new(self.compression, info.max_batch_bytes).push(0, key, value, headers);
        pushed.map_err(|error| ValueError::new(format!("too large for topic `{topic}`: {error}")))
    }

    /// The partition for `key`. A record with no key goes by `own`, the number of its input partition.
    #[inline]
    pub fn choose_partition(&self, output: usize, key: Option<&[u8]>, own: u32) -> u32 {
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
        let OutputTopic { topic, info, writers, .. } = &mut self.outputs[output];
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

    /// Removes and returns all batches, for a seal.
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
