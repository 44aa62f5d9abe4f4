//! Reads the topics of a log.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::task::JoinSet;

use crate::{CommittedPosition, Source};
use anabranch_log::{Fetch, Log, RequestBatcher, Result};
use anabranch_types::batch::Chunk;
use anabranch_types::{Offset, Partition, Position};

/// The topics of a log, as a [`Source`]. Lookups of offsets are batched, so that a thousand tasks that open at once
/// make only a few requests. Nothing is cached.
pub struct TopicSource {
    log: Arc<dyn Log>,
    earliest: RequestBatcher<Partition, Offset>,
    end: RequestBatcher<Partition, Offset>,
    latest: RequestBatcher<Partition, Offset>,
}

impl TopicSource {
    /// The batching runs in `services`, and ends with them.
    pub fn start(log: &Arc<dyn Log>, services: &mut JoinSet<()>) -> Self {
        let [earliest, end, latest] = [Position::Earliest, Position::End, Position::Latest].map(|at| {
            let shared = log.clone();
            RequestBatcher::start(services, Partition::clone, move |partitions| {
                let log = shared.clone();
                async move { log.offsets(&partitions, at).await }
            })
        });
        Self { log: log.clone(), earliest, end, latest }
    }
}

#[async_trait]
impl Source for TopicSource {
    async fn offsets(&self, partitions: Vec<Partition>, at: Position) -> Result<Vec<Offset>> {
        match at {
            Position::Earliest => self.earliest.ask(partitions).await,
            Position::End => self.end.ask(partitions).await,
            Position::Latest => self.latest.ask(partitions).await,
            // A request names one time, so calls with different times could not share it.
            Position::Time(_) => self.log.offsets(&partitions, at).await?.into_iter().collect(),
        }
    }

    async fn fetch(&self, request: Fetch) -> Result<Chunk> {
        self.log.fetch(request).await
    }

    async fn release(&self, positions: &[CommittedPosition]) -> Result<()> {
        if positions.is_empty() {
            return Ok(());
        }
        // The log trims by name. If an edit or a reset has made a topic anew, its records are unread and must stay.
        let mut topics: Vec<_> = positions.iter().map(|position| position.partition.topic.clone()).collect();
        topics.dedup();
        let infos = self.log.describe_topics(&topics).await?;
        let ids: BTreeMap<_, _> =
            topics.iter().zip(infos).filter_map(|(topic, info)| Some((topic, info.ok()?.id))).collect();
        let mut before = Vec::new();
        for CommittedPosition { partition, topic_id, next } in positions {
            if ids.get(&partition.topic) == Some(topic_id) {
                before.push((partition.clone(), *next));
            }
        }
        self.log.trim(&before).await
    }
}
