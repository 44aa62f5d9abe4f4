//! Describes and creates topics. Calls are batched, so that a thousand tasks that open at once make only a few
//! requests. Nothing is cached.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task::JoinSet;

use anabranch_engine::definition::Start;
use anabranch_engine::plan::Output;
use anabranch_log::{Log, Position, Recovery, RequestBatcher, Result, TopicKind, TopicSpec};
use anabranch_types::{Retention, Topic, TopicInfo};

/// The instance's shared client for topic metadata.
pub struct TopicMetadata {
    log: Arc<dyn Log>,
    described: RequestBatcher<Topic, TopicInfo>,
    ensured: RequestBatcher<TopicSpec, TopicInfo>,
    /// The retentions that files ask for and that could not be set, kept so that each is warned about once.
    unmet: Mutex<BTreeSet<(Topic, Retention)>>,
}

impl TopicMetadata {
    pub fn start(log: &Arc<dyn Log>, services: &mut JoinSet<()>) -> Self {
        let shared = log.clone();
        let described = RequestBatcher::start(services, Topic::clone, move |topics| {
            let log = shared.clone();
            async move { log.describe_topics(&topics).await }
        });
        let shared = log.clone();
        let topic_of = |spec: &TopicSpec| spec.topic.clone();
        let ensured = RequestBatcher::start(services, topic_of, move |specs| {
            let log = shared.clone();
            async move { log.ensure_topics(&specs).await }
        });
        Self { log: log.clone(), described, ensured, unmet: Mutex::default() }
    }

    pub async fn describe(&self, topics: Vec<Topic>) -> Result<Vec<TopicInfo>> {
        self.described.ask(topics).await
    }

    /// The partition counts of those `topics` that can be described. Unlike [`Self::describe`], this does not fail for
    /// a missing topic.
    pub async fn count_partitions(&self, topics: BTreeSet<Topic>) -> Result<BTreeMap<Topic, u32>> {
        let topics = Vec::from_iter(topics);
        let infos = self.log.describe_topics(&topics).await?;
        Ok(topics.into_iter().zip(infos).filter_map(|(topic, info)| Some((topic, info.ok()?.partitions))).collect())
    }

    /// Creates the topics that are missing, and lengthens retentions that are shorter than their spec's.
    pub async fn ensure(&self, specs: Vec<TopicSpec>) -> Result<Vec<TopicInfo>> {
        let mut infos = self.ensured.ask(specs.clone()).await?;
        for (spec, info) in specs.iter().zip(&mut infos) {
            if let Some(wanted) = spec.retention.filter(|wanted| info.retention != Some(*wanted)) {
                self.lengthen_retention(&spec.topic, info, wanted).await?;
            }
        }
        Ok(infos)
    }

    /// A file never shortens the retention of a topic that exists: that would delete records which others may need.
    async fn lengthen_retention(&self, topic: &Topic, info: &mut TopicInfo, wanted: Retention) -> Result<()> {
        let obstacle = match info.retention {
            None => "its settings cannot be read".to_owned(),
            Some(present) if present > wanted => format!("it has {present}, which a file does not shorten"),
            Some(_) => match self.log.set_retention(topic, wanted).await {
                Err(error) if error.recovery == Recovery::Refused => error.message,
                outcome => return outcome.map(|()| info.retention = Some(wanted)),
            },
        };
        if self.unmet.lock().insert((topic.clone(), wanted)) {
            tracing::warn!(target: "anabranch::runtime::directory",
                "topic `{topic}` is to have a retention of {wanted}, but {obstacle}; \
                 `anabranch topics alter {topic} --retention {wanted}` sets it"
            );
        }
        Ok(())
    }
}

/// How a missing output of a stage with this many tasks is created.
pub fn spec_of(output: &Output, tasks: u32) -> TopicSpec {
    let kind = if output.rows { TopicKind::Rows } else { TopicKind::Events };
    TopicSpec {
        topic: output.topic.clone(),
        partitions: output.partitions.unwrap_or(tasks),
        kind,
        retention: output.retention,
    }
}

pub fn start_position(start: Start) -> Position {
    match start {
        Start::Earliest => Position::Earliest,
        Start::Latest => Position::Latest,
        Start::Time(time) => Position::Time(time),
    }
}
