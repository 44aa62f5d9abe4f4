//! A log under test, and short ways to use it.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use crate::{Fetch, Log, Member, MemberConfig, Position, Recovery, Result, TopicKind, TopicSpec, Writer};
use anabranch_types::batch::{Batch, BatchWriter, Chunk, Compression, WireHeaders, WireRecord};
use anabranch_types::{Millis, Offset, Partition, Topic, TopicInfo};

/// No case takes this long unless it hangs.
const DEADLINE: Duration = Duration::from_secs(180);
/// For sessions and transactions that must not run out.
pub const LONG: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(20);

/// Records carry the present, because a broker deletes those that are old and refuses those far ahead.
pub fn now() -> Millis {
    crate::clock::WallClock::System.now()
}

/// A log, and names that no other test uses on it.
pub struct Fixture {
    pub log: Arc<dyn Log>,
    /// The shortest session timeout that the log takes.
    pub min_session: Duration,
    prefix: String,
}

impl Fixture {
    pub fn new(log: Arc<dyn Log>, min_session: Duration) -> Self {
        Self { log, min_session, prefix: format!("contract-{:016x}", fastrand::u64(..)) }
    }

    /// The same names through another connection.
    pub fn through(&self, log: Arc<dyn Log>) -> Self {
        Self { log, min_session: self.min_session, prefix: self.prefix.clone() }
    }

    pub fn name(&self, name: &str) -> String {
        format!("{}-{name}", self.prefix)
    }

    pub fn topic(&self, name: &str) -> Topic {
        Topic::new(self.name(name))
    }

    pub fn spec(&self, name: &str, partitions: u32, kind: TopicKind) -> TopicSpec {
        TopicSpec::new(self.topic(name), partitions, kind)
    }

    pub async fn ensure(&self, name: &str, partitions: u32, kind: TopicKind) -> Result<TopicInfo> {
        self.log.ensure_topics(&[self.spec(name, partitions, kind)]).await.unwrap().remove(0)
    }

    pub async fn describe(&self, topic: &Topic) -> Result<TopicInfo> {
        self.log.describe_topics(std::slice::from_ref(topic)).await.unwrap().remove(0)
    }

    /// The partitions of a new topic.
    pub async fn create<const N: usize>(&self, name: &str, kind: TopicKind) -> [Partition; N] {
        self.ensure(name, N as u32, kind).await.unwrap();
        std::array::from_fn(|index| Partition::new(&self.topic(name), index as u32))
    }

    pub async fn writer(&self, name: &str) -> Box<dyn Writer> {
        self.log.writer(&self.name(name), LONG).await.unwrap()
    }

    pub fn member(&self, client_id: &str, session_timeout: Duration) -> Box<dyn Member> {
        self.log.clone().member(self.member_config(client_id, session_timeout))
    }

    pub fn member_config(&self, client_id: &str, session_timeout: Duration) -> MemberConfig {
        MemberConfig { group: self.name("group"), client_id: client_id.into(), instance_id: None, session_timeout }
    }

    pub async fn delete(&self, topic: &Topic) {
        let id = self.describe(topic).await.unwrap().id;
        self.log.delete_topics(&[(topic.clone(), id)]).await.unwrap();
    }

    pub async fn offset(&self, partition: &Partition, at: Position) -> Offset {
        self.log.offsets(std::slice::from_ref(partition), at).await.unwrap().remove(0).unwrap()
    }

    pub async fn fetch(&self, partition: &Partition, from: Offset, wait: bool) -> Result<Chunk> {
        self.log.fetch(Fetch { partition: partition.clone(), from, max_bytes: 1 << 20, wait }).await
    }

    /// From `from` to the high watermark, as a new owner reads. It waits for any open transaction to end.
    pub async fn chunks(&self, partition: &Partition, mut from: Offset) -> Vec<Chunk> {
        let end = self.offset(partition, Position::End).await;
        let mut chunks = Vec::new();
        while from < end {
            let chunk = self.fetch(partition, from, true).await.unwrap();
            assert!(chunk.from == from && from < chunk.next && chunk.next <= chunk.end, "asked for {from}: {chunk:?}");
            from = chunk.next;
            chunks.push(chunk);
        }
        chunks
    }

    /// Every record as [`show`] gives it, with its offset.
    pub async fn placed(&self, partition: &Partition) -> Vec<(Offset, String)> {
        let chunks = self.chunks(partition, self.offset(partition, Position::Earliest).await).await;
        let records = chunks.iter().flat_map(Chunk::records).map(|record| record.unwrap());
        records.map(|record| (record.offset, show(record))).collect()
    }

    /// Every record as [`show`] gives it, with spaces between.
    pub async fn read(&self, partition: &Partition) -> String {
        shown(&self.chunks(partition, self.offset(partition, Position::Earliest).await).await)
    }
}

/// Fails a case that hangs.
pub async fn in_time<T>(case: impl Future<Output = T>) -> T {
    tokio::time::timeout(DEADLINE, case).await.expect("the case hangs")
}

/// Waits for what a log may take a moment to show. The case's deadline bounds it.
pub async fn eventually(mut holds: impl AsyncFnMut() -> bool) {
    while !holds().await {
        tokio::time::sleep(POLL).await;
    }
}

/// The recovery that a call which must fail asks for.
#[track_caller]
pub fn recovery<T: Debug>(outcome: Result<T>) -> Recovery {
    outcome.unwrap_err().recovery
}

/// One batch of records with spaces between: `key=value`, a `value` with no key, or the tombstone `key=`.
pub fn batch(records: &str) -> Batch {
    batch_at(now(), records)
}

/// Like [`batch`], with times that rise by 10 from `first`.
pub fn batch_at(first: Millis, records: &str) -> Batch {
    let mut writer = BatchWriter::new(Compression::None, usize::MAX);
    for (record, time) in records.split(' ').zip((first..).step_by(10)) {
        let (key, value) = record.split_once('=').map_or((None, record), |(key, value)| (Some(key.as_bytes()), value));
        writer.push(time, key, (!value.is_empty()).then_some(value.as_bytes()), WireHeaders::default()).unwrap();
    }
    let [batch] = writer.finish().try_into().expect("these records take several batches");
    batch
}

/// A record as [`batch`] reads it.
pub fn show(record: WireRecord<'_>) -> String {
    let value = String::from_utf8_lossy(record.value.unwrap_or_default());
    record.key.map_or(value.to_string(), |key| format!("{}={value}", String::from_utf8_lossy(key)))
}

pub fn shown(chunks: &[Chunk]) -> String {
    chunks.iter().flat_map(Chunk::records).map(|record| show(record.unwrap())).collect::<Vec<_>>().join(" ")
}

pub async fn append(writer: &mut Box<dyn Writer>, partition: &Partition, records: &str) -> Result<()> {
    writer.append(&[(partition.clone(), batch(records))]).await
}

/// One whole transaction with no fence. A log may find a fault at either step. Returns the offset after it.
pub async fn write(writer: &mut Box<dyn Writer>, partition: &Partition, records: &str) -> Result<Offset> {
    append(writer, partition, records).await?;
    Ok(writer.commit(None).await?[0].1)
}
