//! How far each named reader has come in each partition.
//!
//! Positions are records of one compacted topic, which works alike on both logs and touches no consumer group. A
//! record's key is `GROUP/TOPIC/PARTITION`, and its value a [`Stored`] in JSON. A reader writes under a transactional id
//! made of its group and its topic, so a second reader with the same name fences the first.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Client, ClientError, ConsumeFrom, ConsumeOptions};
use anabranch_log::clock::WallClock;
use anabranch_log::{self as log, Fetch, Log, Position, Recovery, TopicKind, TopicSpec, Writer};
use anabranch_types::batch::{BatchWriter, Compression, WireHeaders};
use anabranch_types::{Offset, Partition, Topic, TopicId, TopicInfo};

const TOPIC: &str = "anabranch.consume.positions";
const VERSION: u32 = 1;
const MAX_GROUP_BYTES: usize = 64;
const FETCH_BYTES: usize = 1 << 20;

/// Short, because a reader that is killed in a commit keeps the readers of other groups from starting for this long.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// In hexadecimal. A position is void in a topic that was deleted and made again.
    topic_id: String,
    /// The offset of the first record that is still to be read.
    next: i64,
}

/// The positions of one group in one topic.
pub struct Positions {
    log: Arc<dyn Log>,
    store: Partition,
    max_batch_bytes: usize,
    writer_id: String,
    /// `None` after a commit that left the writer unusable.
    writer: Option<Box<dyn Writer>>,
    group: String,
    topic: Topic,
    topic_id: String,
    stored: BTreeMap<u32, Stored>,
    uncommitted: BTreeMap<u32, Offset>,
}

/// Checks the name of a [group](ConsumeOptions::group).
pub fn check_group_name(name: &str) -> Result<(), ClientError> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=MAX_GROUP_BYTES).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    Err(ClientError::Invalid(format!("a group's name is 1 to {MAX_GROUP_BYTES} letters, digits, `.`, `_` or `-`")))
}

impl Positions {
    /// Takes the place of any other reader of `group` in `topic`, and then reads what that has committed.
    pub async fn open(
        client: &Client,
        group: &str,
        (topic, info): (&Topic, &TopicInfo),
        partition: Option<u32>,
    ) -> Result<Self, ClientError> {
        check_group_name(group)?;
        let store = Partition::new(&Topic::new(TOPIC), 0);
        if *topic == store.topic {
            return Err(ClientError::Invalid(format!("a group cannot read `{TOPIC}`, where its own position is kept")));
        }
        let store_info = client.ensure(TopicSpec::new(store.topic.clone(), 1, TopicKind::Control)).await?;
        let only = partition.map(|index| format!("/{index}")).unwrap_or_default();
        let writer_id = format!("anabranch-consume-{group}/{topic}{only}");
        let mut positions = Self {
            log: client.log.clone(),
            store,
            max_batch_bytes: store_info.max_batch_bytes,
            writer: Some(client.log.writer(&writer_id, TRANSACTION_TIMEOUT).await?),
            writer_id,
            group: group.to_owned(),
            topic: topic.clone(),
            topic_id: hexadecimal(info.id),
            stored: BTreeMap::new(),
            uncommitted: BTreeMap::new(),
        };
        positions.read(client).await?;
        Ok(positions)
    }

    async fn read(&mut self, client: &Client) -> Result<(), ClientError> {
        let store = std::slice::from_ref(&self.store);
        let mut from = client.offsets(store, Position::Earliest).await?[0];
        let end = client.offsets(store, Position::End).await?[0];
        let prefix = format!("{}/{}/", self.group, self.topic);
        let mut latest = BTreeMap::new();
        while from < end {
            let request = Fetch { partition: self.store.clone(), from, max_bytes: FETCH_BYTES, wait: true };
            let chunk = self.log.fetch(request).await?;
            for record in chunk.records() {
                let record = record.map_err(|error| ClientError::Log(format!("{}: {error}", self.store)))?;
                let key = record.key.and_then(|key| str::from_utf8(key).ok());
                if let Some(index) = key.and_then(|key| key.strip_prefix(&prefix)?.parse::<u32>().ok()) {
                    latest.insert(index, record.value.map(<[u8]>::to_vec));
                }
            }
            from = chunk.next;
        }
        for (index, value) in latest {
            let Some(value) = value else { continue };
            let stored = serde_json::from_slice(&value).ok().filter(|stored: &Stored| stored.version == VERSION);
            let unreadable = || {
                ClientError::Log(format!(
                    "the position `{prefix}{index}` in `{TOPIC}` is damaged, or was written by a later release"
                ))
            };
            self.stored.insert(index, stored.ok_or_else(unreadable)?);
        }
        Ok(())
    }

    /// Where the group goes on in `partition`, whose records end at `end`.
    pub fn start(&self, partition: &Partition, end: Offset, options: &ConsumeOptions) -> ConsumeFrom {
        match self.stored.get(&partition.index) {
            Some(stored) if stored.topic_id == self.topic_id && stored.next <= end.0 => {
                ConsumeFrom::Offset(stored.next)
            }
            Some(_) => {
                tracing::warn!("{partition}: the topic was made anew, so group `{}` reads it all", self.group);
                ConsumeFrom::Earliest
            }
            // The partition was added since the group began, so all its records are new.
            None if options.partition.is_none() && !self.stored.is_empty() => ConsumeFrom::Earliest,
            None => options.from,
        }
    }

    /// Whether the group has a position in this very partition, and not in a deleted one of the same name.
    pub fn knows(&self, index: u32) -> bool {
        self.stored.get(&index).is_some_and(|stored| stored.topic_id == self.topic_id)
    }

    pub fn advance(&mut self, index: u32, next: Offset) {
        self.uncommitted.insert(index, next);
    }

    /// Stores the positions that have advanced. After an error they are still to be stored.
    pub async fn commit(&mut self) -> log::Result<()> {
        if self.uncommitted.is_empty() {
            return Ok(());
        }
        let mut batch = BatchWriter::new(Compression::None, self.max_batch_bytes);
        for (index, next) in &self.uncommitted {
            let key = format!("{}/{}/{index}", self.group, self.topic);
            let stored = Stored { version: VERSION, topic_id: self.topic_id.clone(), next: next.0 };
            let value = serde_json::json!(stored).to_string();
            batch
                .push(WallClock::System.now(), Some(key.as_bytes()), Some(value.as_bytes()), WireHeaders::default())
                .map_err(|error| log::LogError::new(Recovery::Refused, error.to_string()))?;
        }
        let batches = Vec::from_iter(batch.finish().into_iter().map(|batch| (self.store.clone(), batch)));

        // It is taken out, because a writer whose call was dropped half-way cannot be used again.
        let mut writer = match self.writer.take() {
            Some(writer) => writer,
            None => self.log.writer(&self.writer_id, TRANSACTION_TIMEOUT).await?,
        };
        let committed = match writer.append(&batches).await {
            Ok(()) => writer.commit(None).await.map(drop),
            failed => failed,
        };
        // A fenced writer stays, so that this reader never takes its place back.
        if !committed.as_ref().is_err_and(|error| error.recovery == Recovery::Unknown) {
            self.writer = Some(writer);
        }
        committed.inspect(|()| self.uncommitted.clear())
    }

    pub fn explain(&self, error: log::LogError) -> ClientError {
        let Self { group, topic, .. } = self;
        ClientError::Log(match error.recovery {
            Recovery::Fenced => format!(
                "another reader of `{topic}` has started with the group `{group}`, and takes this one's place; give \
                 each reader its own group, or its own partition ({error})"
            ),
            _ => format!("cannot store the position of group `{group}`, so its last records will come again: {error}"),
        })
    }
}

fn hexadecimal(id: TopicId) -> String {
    format!("{:032x}", u128::from_be_bytes(id.0))
}
