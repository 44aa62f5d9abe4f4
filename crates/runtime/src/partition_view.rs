//! An in-memory view of one partition of a compacted topic. The catalog and the progress are read this way.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use anabranch_coordination::FormatError;
use anabranch_log::{Fetch, Log, LogError, Position, Recovery, Result};
use anabranch_types::{Offset, Partition, TopicId};

const FETCH_BYTES: usize = 1 << 20;

/// The data that results from applying a compacted partition's records in order.
pub trait Table: Default + Send {
    fn apply(&mut self, key: &[u8], value: Option<&[u8]>) -> std::result::Result<(), FormatError>;

    /// Returns true if the table keeps only the offset of the record with `key`, which is then not applied.
    fn index(&mut self, _key: &[u8], _offset: Offset) -> bool {
        false
    }
}

/// A [`Table`] built from one partition. It does not follow the partition by itself, and reads only when asked to.
pub struct PartitionView<T> {
    log: Arc<dyn Log>,
    partition: Partition,
    state: Mutex<ViewState<T>>,
    /// Counts the calls of `catch_up`.
    asked: AtomicU64,
    /// Locked by the one caller that is reading. The value is the number of calls that have been served.
    served: tokio::sync::Mutex<u64>,
}

#[derive(Default)]
struct ViewState<T> {
    table: T,
    next: Offset,
    topic_id: Option<TopicId>,
}

impl<T: Table> PartitionView<T> {
    pub fn new(log: &Arc<dyn Log>, partition: Partition) -> Self {
        let (state, asked, served) = Default::default();
        Self { log: log.clone(), partition, state, asked, served }
    }

    pub fn partition(&self) -> &Partition {
        &self.partition
    }

    /// The copy as far as it has been read.
    pub fn table(&self) -> MappedMutexGuard<'_, T> {
        MutexGuard::map(self.state.lock(), |state| &mut state.table)
    }

    /// The offset after the last record that was read.
    pub fn next(&self) -> Offset {
        self.state.lock().next
    }

    /// Reads every commit that was decided before this call, waiting for open transactions to end.
    pub async fn catch_up(&self) -> Result<()> {
        let call = self.asked.fetch_add(1, Ordering::SeqCst) + 1;
        let mut served = self.served.lock().await;
        // Concurrent callers share one read. A read serves only the calls made before it asked for the end offset, so a
        // later caller still sees every commit that was decided before its call.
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

    /// Empties the view, to read the partition again from its start.
    async fn start_anew(&self) -> Result<()> {
        let next = self.offset(Position::Earliest).await?;
        let old = std::mem::replace(&mut *self.state.lock(), ViewState { next, ..ViewState::default() });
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
                Ok(chunk) if self.state.lock().topic_id.is_some_and(|id| id != chunk.topic_id) => {
                    self.start_anew().await?;
                    continue;
                }
                fetched => fetched?,
            };
            let mut state = self.state.lock();
            for record in chunk.records() {
                let record = record.map_err(|error| self.unreadable(error))?;
                let key = record.key.unwrap_or_default();
                if record.value.is_none() || !state.table.index(key, record.offset) {
                    state.table.apply(key, record.value).map_err(|error| self.unreadable(error))?;
                }
            }
            (state.next, state.topic_id) = (chunk.next, Some(chunk.topic_id));
        }
        Ok(())
    }

    pub fn unreadable(&self, cause: impl std::fmt::Display) -> LogError {
        LogError::new(Recovery::Refused, format!("in {}, {cause}", self.partition))
    }
}
