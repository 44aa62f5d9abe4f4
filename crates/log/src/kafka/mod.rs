//! The log on Apache Kafka, through a thin client of our own.
//!
//! A transaction commits only after every record is acknowledged and the group coordinator has then accepted the
//! writer's membership. No request of one transaction can take effect in the next. A read returns only committed
//! records, as slices of the broker's reply.
//!
//! Nothing is buffered here, so memory does not grow while the brokers are unreachable: calls return
//! [`Recovery::Retry`](super::Recovery) after `default.api.timeout.ms`. No error message holds a secret.

mod cluster;
mod codes;
mod config;
mod coordinator;
mod fetch;
mod inferred_rules;
mod leaders;
mod member;
mod naming;
mod net;
mod offsets;
mod policy;
mod produce;
mod retry_budget;
mod route;
#[cfg(test)]
mod tests;
mod topics;
mod transaction;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

pub use config::{KafkaConfig, KafkaConfigError};

use super::{Fetch, Log, Member, MemberConfig, Position, Result, TopicSpec, Writer};
use anabranch_types::batch::Chunk;
use anabranch_types::{Offset, Partition, Retention, Topic, TopicId, TopicInfo};
use cluster::Cluster;
use config::Settings;
use fetch::Fetcher;
use member::KafkaMember;
use net::Pool;
use writer::KafkaWriter;

/// A connection to a Kafka cluster.
pub struct Kafka {
    cluster: Arc<Cluster>,
    fetcher: Fetcher,
    /// For making and deleting topics, which can hold a connection for seconds.
    admin: Pool,
    /// For trimming and mirroring, which wait for replicas.
    maintenance: Arc<Pool>,
}

impl Kafka {
    /// Checks the settings and reaches one broker. All I/O then runs on the calling runtime.
    pub async fn connect(config: &KafkaConfig) -> Result<Arc<Self>> {
        let settings = Settings::of(config.clone()).map_err(codes::refused)?;
        settings.warnings.iter().for_each(|warning| tracing::warn!(target: "anabranch::log::kafka", "{warning}"));
        let cluster = Arc::new(Cluster::connect(settings).await?);
        let (admin, maintenance) = (Pool::new(&cluster.dialer), Arc::new(Pool::new(&cluster.dialer)));
        Ok(Arc::new(Self { fetcher: Fetcher::new(&cluster), cluster, admin, maintenance }))
    }
}

#[async_trait]
impl Log for Kafka {
    async fn list_topics(&self) -> Result<Vec<Topic>> {
        topics::list(self).await
    }

    async fn describe_topics(&self, topics: &[Topic]) -> Result<Vec<Result<TopicInfo>>> {
        topics::describe(self, topics).await
    }

    async fn ensure_topics(&self, specs: &[TopicSpec]) -> Result<Vec<Result<TopicInfo>>> {
        topics::ensure(self, specs).await
    }

    async fn set_retention(&self, topic: &Topic, retention: Retention) -> Result<()> {
        topics::set_retention(self, topic, retention).await
    }

    async fn delete_topics(&self, topics: &[(Topic, TopicId)]) -> Result<()> {
        topics::delete(self, topics).await
    }

    async fn offsets(&self, partitions: &[Partition], at: Position) -> Result<Vec<Result<Offset>>> {
        offsets::find(self, partitions, at).await
    }

    async fn fetch(&self, request: Fetch) -> Result<Chunk> {
        self.fetcher.fetch(request).await
    }

    async fn trim(&self, before: &[(Partition, Offset)]) -> Result<()> {
        offsets::trim(self, before).await
    }

    async fn mirror_offsets(&self, group: &str, offsets: &[(Partition, Offset)]) -> Result<()> {
        offsets::mirror(self, group, offsets).await
    }

    async fn writer(&self, id: &str, timeout: Duration) -> Result<Box<dyn Writer>> {
        Ok(Box::new(KafkaWriter::open(&self.cluster, id, timeout).await?))
    }

    fn member(self: Arc<Self>, config: MemberConfig) -> Box<dyn Member> {
        Box::new(KafkaMember::new(&self.cluster, config))
    }
}
