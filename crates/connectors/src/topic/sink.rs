//! Commits epochs to the topics of a log.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::{Sink, TaskEpoch};
use anabranch_log::{Fence, Log, LogError, Membership, Recovery, Result, Writer};
use anabranch_types::batch::Batch;
use anabranch_types::{Offset, Partition};

/// Turns the progress of some epochs into batches for the progress topic. The format of those records belongs to the
/// code that reads them back.
pub type ProgressEncoder = Box<dyn Fn(&[TaskEpoch<'_>]) -> Result<Vec<(Partition, Batch)>> + Send>;

/// What a [`TopicSink`] needs besides its log.
pub struct TopicSinkConfig {
    /// Names the worker. It must be the same at every start, so that a new sink can fence the worker's earlier ones.
    pub transactional_id: String,
    /// A transaction that is still open after this long may be aborted.
    pub transaction_timeout: Duration,
    /// A partition that is sure to exist: see [`Fence::anchor`].
    pub anchor: Partition,
    pub encode_progress: ProgressEncoder,
}

/// The topics of a log, as a [`Sink`]. Progress is written to a topic too, so one transaction of the log covers it and
/// the output.
pub struct TopicSink {
    log: Arc<dyn Log>,
    config: TopicSinkConfig,
    /// `None` unless the last `open` succeeded.
    writer: Option<Box<dyn Writer>>,
}

impl TopicSink {
    /// The log is not contacted until [`Sink::open`].
    pub fn new(log: Arc<dyn Log>, config: TopicSinkConfig) -> Self {
        Self { log, config, writer: None }
    }

    fn writer(&mut self) -> Result<&mut Box<dyn Writer>> {
        self.writer.as_mut().ok_or_else(|| LogError::new(Recovery::Fenced, "the sink is not open"))
    }
}

#[async_trait]
impl Sink for TopicSink {
    async fn open(&mut self) -> Result<()> {
        // Even an attempt that fails may have fenced the old writer.
        self.writer = None;
        self.writer = Some(self.log.writer(&self.config.transactional_id, self.config.transaction_timeout).await?);
        Ok(())
    }

    async fn write(&mut self, epochs: &[TaskEpoch<'_>]) -> Result<()> {
        let mut batches = (self.config.encode_progress)(epochs)?;
        batches.extend(epochs.iter().flat_map(|epoch| epoch.writes).cloned());
        self.writer()?.append(&batches).await
    }

    async fn commit(&mut self, membership: Membership) -> Result<Vec<(Partition, Offset)>> {
        let fence = Fence { membership, anchor: self.config.anchor.clone() };
        self.writer()?.commit(Some(&fence)).await
    }

    async fn await_readiness(&mut self) {
        if let Some(writer) = &mut self.writer {
            writer.await_readiness().await;
        }
    }
}
