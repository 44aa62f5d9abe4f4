//! A copy in memory of one partition of a compacted topic.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use anabranch_coordination::FormatError;
use anabranch_log::{Fetch, Log, LogError, Position, Recovery, Result};
use anabranch_types::{Offset, Partition, TopicId};

const FETCH_BYTES: usize = 1 << 20;

/// What the records of a compacted partition add up to.
pub trait Table: Default + Send {
    fn apply(&mut self, key: &[u8], value: Option<&[u8]>) -> std::result::Result<(), FormatError>;
}

/// Reads on only when asked to.
pub struct Tail<T> {
    log: Arc<dyn Log>,
    partition: Partition,
    copy: Mutex<Read<T>>,
    /// Counts the calls of `catch_up`.
    asked: AtomicU64,
    /// Held by the one caller that reads. It holds the count of calls that have been served.
    served: tokio::sync::Mutex<u64>,
}

#[derive(Default)]
struct Read<T> {
    table: T,
    next: Offset,
    topic_id: Option<TopicId>,
}

impl<T: Table> Tail<T> {
    pub fn new(log: &Arc<dyn Log>, partition: Partition) -> Self {
        let (copy, asked, served) = Default::default();
        Self { log: log.clone(), partition, copy, asked, served }
    }

    pub fn partition(&self) -> &Partition {
        &self.partition
    }

    /// The copy as far as it has been read.
    pub fn table(&self) -> MappedMutexGuard<'_, T> {
        MutexGuard::map(self.copy.lock(), |copy| &mut copy.table)
    }

    /// The offset after the last record that was read.
    pub fn next(&self) -> Offset {
        self.copy.lock().next
    }

    /// Reads every commit that was decided before this call, waiting for open transactions to end.
    pub async fn catch_up(&self) -> Result<()> {
        let call = self.asked.fetch_add(1, Ordering::SeqCst) + 1;
        let mut served = self.served.lock().await;
        if *served < call {
            let waiting = self.asked.load(Ordering::SeqCst);
            let end = self.offset(Position::End).await?;
            if end < self.next() {
                self.start_anew().await?;
            }
            self.read_to(end).await?;
            *served = waiting;
        }
        Ok(())
    }

    /// Reads at least up to `end`.
    pub async fn reach(&self, end: Offset) -> Result<()> {
        if self.next() >= end {
            return Ok(());
        }
        let _turn = self.served.lock().await;
        self.read_to(end).await
    }

    async fn start_anew(&self) -> Result<()> {
        let next = self.offset(Position::Earliest).await?;
        let old = std::mem::replace(&mut *self.copy.lock(), Read { next, ..Read::default() });
        if old.topic_id.is_some() && next <= old.next {
            tracing::error!(target: "anabranch::runtime::tail",
                "{} has lost records that were read, or was made anew; reading what is left",
                self.partition
            );
        }
        Ok(())
    }

    async fn offset(&self, at: Position) -> Result<Offset> {
        self.log.offsets(std::slice::from_ref(&self.partition), at).await?.remove(0)
    }

    async fn read_to(&self, end: Offset) -> Result<()> {
        while self.next() < end {
            let fetch =
                Fetch { partition: self.partition.clone(), from: self.next(), max_bytes: FETCH_BYTES, wait: true };
            let chunk = match self.log.fetch(fetch).await {
                // A broker may move the start of a compacted partition past records that later ones replaced.
                Err(error) if error.recovery == Recovery::OutOfRange => {
                    let from = self.next();
                    self.start_anew().await?;
                    if self.next() == from {
                        return Err(error);
                    }
                    continue;
                }
                Ok(chunk) if self.copy.lock().topic_id.is_some_and(|id| id != chunk.topic_id) => {
                    self.start_anew().await?;
                    continue;
                }
                fetched => fetched?,
            };
            let mut copy = self.copy.lock();
            for record in chunk.records() {
                let record = record.map_err(|error| self.unreadable(error))?;
                copy.table
                    .apply(record.key.unwrap_or_default(), record.value)
                    .map_err(|error| self.unreadable(error))?;
            }
            (copy.next, copy.topic_id) = (chunk.next, Some(chunk.topic_id));
        }
        Ok(())
    }

    pub fn unreadable(&self, cause: impl std::fmt::Display) -> LogError {
        LogError::new(Recovery::Refused, format!("in {}, {cause}", self.partition))
    }
}
