//! Reads the committed records of one topic.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};

use super::positions::Positions;
use super::{ClientError, OutputRecord, only_answer};
use anabranch_engine::input::output_record;
use anabranch_log::{self as log, Fetch, Log, Position, Recovery};
use anabranch_types::batch::Chunk;
use anabranch_types::{Offset, Partition};

const FETCH_BYTES: usize = 1 << 20;

/// How long a read up to the end waits for a transaction that is open before that end.
const OPEN_TRANSACTION_WAIT: Duration = Duration::from_secs(10);

/// How long a consumer with `follow` waits before it retries an unreachable log.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Which records to read. By default: all of them, up to the present end.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConsumeOptions {
    /// Only this partition.
    pub partition: Option<u32>,
    /// Where to start in each partition.
    pub from: ConsumeFrom,
    /// Wait for new records instead of ending.
    pub follow: bool,
    /// Go on from where the last reader of this name [committed](Consumer::commit), and use `from` only the first time.
    /// The name is no Kafka consumer group, and readers do not share its records: the later takes the earlier's place.
    pub group: Option<String>,
}

/// Where to start in a partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConsumeFrom {
    /// At its oldest record.
    #[default]
    Earliest,
    /// After its newest record.
    Latest,
    /// At the first record with at least this offset.
    Offset(i64),
}

/// The offsets that a partition had when the reader started.
pub(super) struct Extent {
    pub partition: Partition,
    pub start: Offset,
    pub end: Offset,
    /// Where [`ConsumeFrom::Latest`] begins, which is before any open transaction.
    pub latest: Offset,
}

/// A topic's committed records. Up to the end they come partition by partition, and when following, as they arrive.
pub struct Consumer {
    records: BoxStream<'static, Result<Vec<OutputRecord>, ClientError>>,
    positions: Option<Positions>,
    follows: bool,
}

impl Consumer {
    pub(super) fn new(
        log: &Arc<dyn Log>,
        extents: impl Iterator<Item = Extent>,
        options: &ConsumeOptions,
        mut positions: Option<Positions>,
    ) -> Self {
        let mut partitions = Vec::new();
        for Extent { partition, start, end, latest } in extents {
            let from = positions.as_ref().map_or(options.from, |positions| positions.start(&partition, end, options));
            let (first, end) = match from {
                ConsumeFrom::Earliest => (start, end),
                ConsumeFrom::Latest => (latest, latest),
                ConsumeFrom::Offset(offset) => (Offset(offset), end),
            };
            let next = first.max(start).min(end);
            if let Some(positions) = &mut positions {
                if positions.knows(partition.index) && first < start {
                    warn_of_deleted(&partition, first, start);
                }
                positions.advance(partition.index, next);
            }
            let cursor = Cursor { log: Arc::clone(log), partition, first, next, end: (!options.follow).then_some(end) };
            let read = |mut cursor: Cursor| async { Ok(cursor.read().await?.map(|read| (read, cursor))) };
            partitions.push(stream::try_unfold(cursor, read).boxed());
        }
        let records = match options.follow {
            true => stream::select_all(partitions).boxed(),
            false => stream::iter(partitions).flatten().boxed(),
        };
        Self { records, positions, follows: options.follow }
    }

    /// Notes that the caller has finished with `record`, and with those before it in its partition.
    pub fn mark_done(&mut self, record: &OutputRecord) {
        if let Some(positions) = &mut self.positions {
            positions.advance(record.partition, Offset(record.offset).next());
        }
    }

    /// Stores the [group's](ConsumeOptions::group) position: after the records that were [marked](Self::mark_done).
    /// It fails if a later reader has taken this one's place. Without a group, it does nothing.
    pub async fn commit(&mut self) -> Result<(), ClientError> {
        let Some(positions) = &mut self.positions else { return Ok(()) };
        let mut warned = false;
        loop {
            match positions.commit().await {
                Err(error) if self.follows && matches!(error.recovery, Recovery::Retry | Recovery::Unknown) => {
                    if !std::mem::replace(&mut warned, true) {
                        tracing::warn!("cannot store the position: {error}; trying again");
                    }
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                committed => return committed.map_err(|error| positions.explain(error)),
            }
        }
    }

    /// One or more records of one partition, in order, or `None` at the end. Cancelling the call loses nothing.
    pub async fn next(&mut self) -> Result<Option<Vec<OutputRecord>>, ClientError> {
        self.records.next().await.transpose()
    }
}

/// A position in one partition.
struct Cursor {
    log: Arc<dyn Log>,
    partition: Partition,
    /// The lowest offset wanted, which the partition may not have reached yet.
    first: Offset,
    next: Offset,
    /// `None` when following.
    end: Option<Offset>,
}

impl Cursor {
    async fn read(&mut self) -> Result<Option<Vec<OutputRecord>>, ClientError> {
        let mut warned = false;
        while self.end.is_none_or(|end| self.next < end) {
            match self.fetch().await {
                Ok(None) => {
                    let Self { partition, next, .. } = self;
                    tracing::warn!("{partition}: stopped at offset {next}, where a transaction is still open");
                    break;
                }
                Ok(Some(chunk)) => {
                    let records = self.records_of(&chunk)?;
                    self.next = chunk.next;
                    if !records.is_empty() {
                        return Ok(Some(records));
                    }
                }
                Err(error) if error.recovery == Recovery::OutOfRange => self.pass_deleted(error).await?,
                Err(error) if error.recovery == Recovery::Retry && self.end.is_none() => {
                    if !std::mem::replace(&mut warned, true) {
                        tracing::warn!("{error}; trying again");
                    }
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(None)
    }

    /// A chunk that advances the position, or `None` if an open transaction keeps the read from reaching its end.
    async fn fetch(&self) -> log::Result<Option<Chunk>> {
        let request = |wait| Fetch { partition: self.partition.clone(), from: self.next, max_bytes: FETCH_BYTES, wait };
        // The first request has no deadline, so that a slow log is never taken for the end of the topic.
        let chunk = self.log.fetch(request(self.end.is_none())).await?;
        if chunk.next > self.next {
            return Ok(Some(chunk));
        }
        tokio::time::timeout(OPEN_TRANSACTION_WAIT, self.log.fetch(request(true))).await.ok().transpose()
    }

    /// Goes on at the oldest record left, when retention has overtaken the read.
    async fn pass_deleted(&mut self, error: log::LogError) -> log::Result<()> {
        let start = only_answer(self.log.offsets(std::slice::from_ref(&self.partition), Position::Earliest).await?)?;
        if start <= self.next {
            return Err(error);
        }
        warn_of_deleted(&self.partition, self.next, start);
        self.next = start;
        Ok(())
    }

    fn records_of(&self, chunk: &Chunk) -> Result<Vec<OutputRecord>, ClientError> {
        let mut records = Vec::new();
        for record in chunk.records() {
            let record = record.map_err(|error| ClientError::Log(format!("{}: {error}", self.partition)))?;
            if record.offset >= self.first && self.end.is_none_or(|end| record.offset < end) {
                records.push(output_record(&self.partition, &record));
            }
        }
        Ok(records)
    }
}

fn warn_of_deleted(partition: &Partition, from: Offset, to: Offset) {
    tracing::warn!("{partition}: offsets from {from} up to {to} were deleted before they were read");
}
