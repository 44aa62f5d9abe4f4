//! The catalog topic: this instance's copy of it, and the writer that adds to it.

use std::sync::Arc;

use super::RuntimeConfig;
use super::partition_view::{PartitionView, Table};
use anabranch_coordination::{Catalog, CatalogChange, FormatError};
use anabranch_log::clock::WallClock;
use anabranch_log::{Fence, Log, LogError, Membership, Recovery, Result, TopicKind, TopicSpec, Writer};
use anabranch_types::batch::{Batch, BatchWriter, Compression, WireHeaders};
use anabranch_types::{Offset, Partition, ProcessId, Topic, TopicInfo};

/// The catalog topic, as this instance reads and writes it.
pub struct CatalogTopic {
    pub view: PartitionView<Catalog>,
    log: Arc<dyn Log>,
    config: Arc<RuntimeConfig>,
    clock: WallClock,
    max_batch_bytes: usize,
    writer: Arc<tokio::sync::Mutex<Option<Box<dyn Writer>>>>,
}

impl Table for Catalog {
    fn apply(&mut self, key: &[u8], value: Option<&[u8]>) -> std::result::Result<(), FormatError> {
        CatalogChange::decode(key, value).map(|change| Catalog::apply(self, change))
    }

    fn index(&mut self, key: &[u8], offset: Offset) -> bool {
        self.history_mut().note(key, Some(offset))
    }
}

impl CatalogTopic {
    pub fn spec(topic: Topic) -> TopicSpec {
        TopicSpec::new(topic, 1, TopicKind::Control)
    }

    /// The name of the writer that `process` uses.
    pub fn writer_id(config: &RuntimeConfig, process: ProcessId) -> String {
        format!("{}-{process}-catalog", config.app)
    }

    /// Ends whatever this process left open when it last ran, and reads the catalog.
    pub async fn open(
        log: &Arc<dyn Log>,
        config: &Arc<RuntimeConfig>,
        clock: WallClock,
        info: &TopicInfo,
    ) -> Result<Self> {
        let catalog = Self {
            view: PartitionView::new(log, Partition::new(&config.topics().catalog(), 0)),
            log: log.clone(),
            config: config.clone(),
            clock,
            max_batch_bytes: info.max_batch_bytes,
            writer: Arc::new(Some(new_writer(&**log, config).await?).into()),
        };
        catalog.view.catch_up().await?;
        Ok(catalog)
    }

    /// Commits `changes` and the batches in `also` in one transaction, and reads the catalog back. With `leader`, the
    /// commit is fenced: it fails unless that membership is of the group's current generation.
    pub async fn commit(
        &self,
        changes: &[CatalogChange],
        also: Vec<(Partition, Batch)>,
        leader: Option<&Membership>,
    ) -> Result<()> {
        let partition = self.view.partition();
        let mut batches = also;
        batches.extend(self.encode(changes)?.into_iter().map(|batch| (partition.clone(), batch)));
        let fence = leader.map(|membership| Fence { membership: membership.clone(), anchor: partition.clone() });

        // The transaction is spawned so that it finishes even if the caller gives up. Left open, it would keep the next
        // leader from reading the catalog.
        let (mut idle, log, config) = (self.writer.clone().lock_owned().await, self.log.clone(), self.config.clone());
        let transaction = tokio::spawn(async move {
            let mut writer = match idle.take() {
                Some(writer) => writer,
                None => new_writer(&*log, &config).await?,
            };
            let committed = match writer.append(&batches).await {
                Ok(()) => writer.commit(fence.as_ref()).await.map(drop),
                Err(error) => Err(error),
            };
            match committed {
                // Only the writer may have been fenced, and not the member. A new writer settles the transaction, and
                // the caller's retry shows whether the membership still holds.
                Err(error) if matches!(error.recovery, Recovery::Fenced | Recovery::Unknown) => {
                    *idle = new_writer(&*log, &config).await.ok();
                    Err(LogError { recovery: Recovery::Retry, ..error })
                }
                committed => {
                    *idle = Some(writer);
                    committed
                }
            }
        });
        transaction.await.map_err(|error| LogError::new(Recovery::Retry, error.to_string()))??;
        self.view.catch_up().await
    }

    fn encode(&self, changes: &[CatalogChange]) -> Result<Vec<Batch>> {
        let mut writer = BatchWriter::new(Compression::None, self.max_batch_bytes);
        for change in changes {
            let (key, value) = (change.key(), change.encode());
            let pushed = writer.push(self.clock.now(), Some(key.as_bytes()), value.as_deref(), WireHeaders::default());
            pushed.map_err(|error| {
                LogError::new(Recovery::Refused, format!("cannot put {key} in the catalog: {error}"))
            })?;
        }
        Ok(writer.finish())
    }
}

async fn new_writer(log: &dyn Log, config: &RuntimeConfig) -> Result<Box<dyn Writer>> {
    log.writer(&CatalogTopic::writer_id(config, config.process), config.session_timeout).await
}
