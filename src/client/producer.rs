//! Writes records to one topic in one transaction.

use std::time::Duration;

use super::{Client, ClientError, InputRecord, parse_topic};
use anabranch_log::clock::WallClock;
use anabranch_log::{Log, TopicKind, TopicSpec, Writer};
use anabranch_types::batch::{Batch, BatchWriter, Compression, HeadersBuf};
use anabranch_types::partition_for;
use anabranch_types::{Partition, RecordRules, Topic, TopicInfo};

/// Records are handed to the log whenever this much has gathered, so memory does not grow with the input.
const BUFFER_BYTES: usize = 4 << 20;

/// The most that Kafka allows by default. Where a broker allows less, that is taken.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// One transaction on one topic. No reader sees any of it before [`Self::commit`].
///
/// Dropping it writes nothing either, but on Kafka the topic's readers then wait until the transaction times out, so
/// prefer [`Self::abort`].
pub struct Producer {
    writer: Box<dyn Writer>,
    buffers: Buffers,
    /// Set once records have been lost, so that what is left of the transaction cannot be committed.
    broken: Option<ClientError>,
}

/// Records on their way into batches, by partition.
struct Buffers {
    topic: Topic,
    rules: RecordRules,
    partitions: Vec<BatchWriter>,
    bytes: usize,
    headers: HeadersBuf,
    /// How many records it has ever taken.
    count: u64,
}

impl Producer {
    pub(super) async fn open(log: &dyn Log, topic: Topic, info: &TopicInfo) -> Result<Self, ClientError> {
        // A name of its own, so that producers do not fence one another.
        let name = format!("anabranch-produce-{:016x}", fastrand::u64(..));
        let writer = log.writer(&name, TRANSACTION_TIMEOUT).await?;
        Ok(Self { writer, buffers: Buffers::new(topic, info), broken: None })
    }

    /// How many partitions the topic has.
    pub fn partitions(&self) -> u32 {
        self.buffers.partitions.len() as u32
    }

    /// Adds a record. One with a key goes where Kafka's Java client would put it, and the others go to each partition
    /// in turn.
    pub async fn send(&mut self, record: &InputRecord) -> Result<(), ClientError> {
        self.buffers.push(record)?;
        if self.buffers.bytes >= BUFFER_BYTES {
            self.flush().await?;
        }
        Ok(())
    }

    /// Makes every record visible, and returns how many there were.
    pub async fn commit(mut self) -> Result<u64, ClientError> {
        if self.buffers.count == 0 {
            return Ok(0);
        }
        self.flush().await?;
        self.writer.commit(None).await.map_err(ClientError::of_commit)?;
        Ok(self.buffers.count)
    }

    /// Discards every record.
    pub async fn abort(mut self) -> Result<(), ClientError> {
        Ok(self.writer.abort().await?)
    }

    async fn flush(&mut self) -> Result<(), ClientError> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        let batches = self.buffers.finish();
        // Stays set if this future is dropped half-way.
        self.broken = Some(ClientError::Log("an earlier `send` was cancelled, so nothing can be committed".to_owned()));
        self.broken = self.writer.append(&batches).await.err().map(ClientError::from);
        self.broken.clone().map_or(Ok(()), Err)
    }
}

impl Client {
    /// What a [`Producer`] would write, for a caller that has a writer of its own.
    pub(crate) async fn batches(
        &self,
        name: &str,
        records: Vec<InputRecord>,
    ) -> Result<Vec<(Partition, Batch)>, ClientError> {
        let topic = parse_topic(name)?;
        let info = self.ensure(TopicSpec::new(topic.clone(), 1, TopicKind::Events)).await?;
        let mut buffers = Buffers::new(topic, &info);
        records.into_iter().try_for_each(|record| buffers.push(&record))?;
        Ok(buffers.finish())
    }
}

impl Buffers {
    fn new(topic: Topic, info: &TopicInfo) -> Self {
        let partitions = (0..info.partitions).map(|_| BatchWriter::new(Compression::None, info.max_batch_bytes));
        Self {
            topic,
            rules: info.rules,
            partitions: partitions.collect(),
            bytes: 0,
            headers: HeadersBuf::default(),
            count: 0,
        }
    }

    fn push(&mut self, record: &InputRecord) -> Result<(), ClientError> {
        let index = match &record.key {
            Some(key) => partition_for(key, self.partitions.len() as u32) as usize,
            None => (self.count % self.partitions.len() as u64) as usize,
        };
        self.headers.clear();
        for (name, value) in &record.headers {
            self.headers.push(name.as_bytes(), value.as_deref());
        }
        let now = WallClock::System.now();
        let time = record.time.unwrap_or(now);
        self.rules
            .check(time, record.key.is_some(), now)
            .map_err(|rule| ClientError::Invalid(format!("topic `{}` refuses the record: {rule}", self.topic)))?;
        let buffer = &mut self.partitions[index];
        let before = buffer.size_bytes();
        buffer
            .push(time, record.key.as_deref(), record.value.as_deref(), self.headers.as_wire())
            .map_err(|error| ClientError::TooLarge(error.to_string()))?;
        self.bytes += buffer.size_bytes() - before;
        self.count += 1;
        Ok(())
    }

    fn finish(&mut self) -> Vec<(Partition, Batch)> {
        let mut batches = Vec::new();
        for (index, buffer) in (0..).zip(&mut self.partitions) {
            batches.extend(buffer.finish().into_iter().map(|batch| (Partition::new(&self.topic, index), batch)));
        }
        self.bytes = 0;
        batches
    }
}
