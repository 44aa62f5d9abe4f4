//! Topics as a user sees them: list, create, change, produce and consume, the same on every log.
//!
//! What a [`Producer`] sends becomes visible all at once or never, and a [`Consumer`] sees only committed records.
//!
//! ```
//! use anabranch::client::{Client, ConsumeOptions};
//! use anabranch::{InputRecord, Location};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! let client = Client::connect(&Location::Embedded(folder.path().into())).await?;
//! let mut producer = client.producer("greetings", 1).await?;
//! producer.send(&InputRecord { value: Some(b"hello".to_vec()), ..InputRecord::default() }).await?;
//! producer.commit().await?;
//!
//! let mut consumer = client.consumer("greetings", &ConsumeOptions::default()).await?;
//! while let Some(records) = consumer.next().await? {
//!     assert_eq!(records[0].value.as_deref(), Some(&b"hello"[..]));
//! }
//! # Ok(()) }
//! ```

mod consumer;
mod convert;
mod error;
mod location;
mod positions;
mod producer;

use std::sync::Arc;

use serde::Serialize;

use consumer::Extent;
pub use consumer::{ConsumeFrom, ConsumeOptions, Consumer};
pub use convert::{ConvertError, Converter, TopicFormats};
pub use error::ClientError;
pub use location::Location;
pub use positions::check_group_name;
pub use producer::Producer;

pub use anabranch_engine::input::{InputRecord, OutputRecord};
use anabranch_log::{Log, Position, Recovery, TopicKind, TopicSpec};
pub use anabranch_types::Retention;
use anabranch_types::{Offset, Partition, Topic, TopicInfo};
use positions::Positions;

/// More than this in one topic is probably a typing error, and would take a log very long to create.
const MAX_PARTITIONS: u32 = 10_000;

/// A connection to the embedded log or to Kafka. Clones share it.
#[derive(Clone)]
pub struct Client {
    log: Arc<dyn Log>,
}

/// One line of a list of topics.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TopicSummary {
    /// The topic's name.
    pub name: String,
    /// How many partitions it has.
    pub partitions: u32,
    /// How many offsets its partitions span, which is at least its number of records: compaction and Kafka's
    /// transaction markers leave gaps. `None` if a partition did not answer.
    pub offsets: Option<u64>,
    /// The age in milliseconds at which it deletes a record, if it is known to have one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retention_ms: Option<u64>,
}

impl Client {
    /// Opens the log at `location`.
    pub async fn connect(location: &Location) -> Result<Self, ClientError> {
        Ok(Self { log: location.connect().await? })
    }

    pub(crate) fn of(log: Arc<dyn Log>) -> Self {
        Self { log }
    }

    /// All topics, sorted by name.
    pub async fn topics(&self) -> Result<Vec<TopicSummary>, ClientError> {
        let names = self.log.list_topics().await?;
        let mut topics = Vec::new();
        for (topic, info) in names.iter().zip(self.log.describe_topics(&names).await?) {
            match info {
                Ok(info) => topics.push((topic, info)),
                // Deleted since it was listed.
                Err(error) if error.recovery == Recovery::MissingTopic => {}
                Err(error) => return Err(error.into()),
            }
        }
        let partitions: Vec<_> = topics.iter().flat_map(|(topic, info)| partitions_of(topic, info)).collect();
        let starts = self.log.offsets(&partitions, Position::Earliest).await?;
        let ends = self.log.offsets(&partitions, Position::End).await?;
        let mut spans = starts.into_iter().zip(ends).map(|(start, end)| Some(start.ok()?.distance_to(end.ok()?)));
        let summarize = |(topic, info): (&Topic, TopicInfo)| {
            let spans: Vec<_> = spans.by_ref().take(info.partitions as usize).collect();
            TopicSummary {
                name: topic.to_string(),
                partitions: info.partitions,
                offsets: spans.into_iter().sum(),
                retention_ms: info.retention.and_then(Retention::millis).map(i64::unsigned_abs),
            }
        };
        Ok(topics.into_iter().map(summarize).collect())
    }

    /// Creates a topic. Returns false if it exists already with that many partitions; with another number, that is an
    /// error. A `compacted` topic keeps the latest record of each key for ever, as the rows of a table need.
    pub async fn create_topic(&self, name: &str, partitions: u32, compacted: bool) -> Result<bool, ClientError> {
        self.create(name, partitions, compacted, None).await
    }

    /// Like [`Self::create_topic`], for a topic with its own `retention`. If it exists with another, that is an error.
    ///
    /// Without one, the embedded log keeps a topic's records for ever, and Kafka takes the broker's default.
    pub async fn create_topic_with_retention(
        &self,
        name: &str,
        partitions: u32,
        compacted: bool,
        retention: Retention,
    ) -> Result<bool, ClientError> {
        self.create(name, partitions, compacted, Some(checked(retention)?)).await
    }

    async fn create(
        &self,
        name: &str,
        partitions: u32,
        compacted: bool,
        retention: Option<Retention>,
    ) -> Result<bool, ClientError> {
        let topic = parse_topic(name)?;
        let existed = self.describe(&topic).await.is_ok();
        let kind = if compacted { TopicKind::Rows } else { TopicKind::Events };
        let info = self.ensure(TopicSpec { topic: topic.clone(), partitions, kind, retention }).await?;
        if info.partitions != partitions {
            let message = format!("topic `{topic}` exists with {} partitions, not {partitions}", info.partitions);
            return Err(ClientError::Invalid(message));
        }
        if let Some((present, wanted)) = info.retention.zip(retention).filter(|(present, wanted)| present != wanted) {
            return Err(ClientError::Invalid(format!(
                "topic `{topic}` exists with a retention of {present}, not {wanted}; `anabranch topics alter` changes it"
            )));
        }
        Ok(!existed)
    }

    /// Sets how long a topic keeps its records. Those that are older already are soon deleted.
    pub async fn set_retention(&self, name: &str, retention: Retention) -> Result<(), ClientError> {
        let topic = parse_topic(name)?;
        match self.log.set_retention(&topic, checked(retention)?).await {
            Err(error) if error.recovery == Recovery::MissingTopic => Err(ClientError::MissingTopic(topic.to_string())),
            outcome => Ok(outcome?),
        }
    }

    /// Begins one transaction on a topic, which is created with `partitions` if it is missing.
    pub async fn producer(&self, name: &str, partitions: u32) -> Result<Producer, ClientError> {
        let topic = parse_topic(name)?;
        let info = self.ensure(TopicSpec::new(topic.clone(), partitions, TopicKind::Events)).await?;
        Producer::open(&*self.log, topic, &info).await
    }

    /// Starts to read a topic.
    pub async fn consumer(&self, name: &str, options: &ConsumeOptions) -> Result<Consumer, ClientError> {
        let topic = parse_topic(name)?;
        let info = self.describe(&topic).await?;
        let partitions: Vec<_> = match options.partition {
            None => partitions_of(&topic, &info).collect(),
            Some(index) if index < info.partitions => vec![Partition::new(&topic, index)],
            Some(index) => {
                let message = format!("topic `{topic}` has no partition {index}; its last is {}", info.partitions - 1);
                return Err(ClientError::Invalid(message));
            }
        };
        let positions = match &options.group {
            Some(group) => Some(Positions::open(self, group, (&topic, &info), options.partition).await?),
            None => None,
        };
        let starts = self.offsets(&partitions, Position::Earliest).await?;
        let ends = self.offsets(&partitions, Position::End).await?;
        let latest = match options.from {
            ConsumeFrom::Latest => self.offsets(&partitions, Position::Latest).await?,
            _ => ends.clone(),
        };
        let extents = partitions.into_iter().enumerate().map(|(at, partition)| Extent {
            partition,
            start: starts[at],
            end: ends[at],
            latest: latest[at],
        });
        let mut consumer = Consumer::new(&self.log, extents, options, positions);
        // Otherwise a group that begins at the latest record would miss all that is written before its next run.
        consumer.commit().await?;
        Ok(consumer)
    }

    async fn offsets(&self, partitions: &[Partition], at: Position) -> Result<Vec<Offset>, ClientError> {
        Ok(self.log.offsets(partitions, at).await?.into_iter().collect::<Result<_, _>>()?)
    }

    async fn describe(&self, topic: &Topic) -> Result<TopicInfo, ClientError> {
        match only_answer(self.log.describe_topics(std::slice::from_ref(topic)).await?) {
            Err(error) if error.recovery == Recovery::MissingTopic => Err(ClientError::MissingTopic(topic.to_string())),
            answer => Ok(answer?),
        }
    }

    async fn ensure(&self, spec: TopicSpec) -> Result<TopicInfo, ClientError> {
        let partitions = spec.partitions;
        if !(1..=MAX_PARTITIONS).contains(&partitions) {
            return Err(ClientError::Invalid(format!(
                "a topic has 1 to {MAX_PARTITIONS} partitions, not {partitions}"
            )));
        }
        Ok(only_answer(self.log.ensure_topics(&[spec]).await?)?)
    }
}

/// Checks a topic's name by Kafka's rules, which hold on every log.
pub fn check_topic_name(name: &str) -> Result<(), ClientError> {
    parse_topic(name).map(drop)
}

fn parse_topic(name: &str) -> Result<Topic, ClientError> {
    Topic::parse(name).map_err(ClientError::Invalid)
}

/// In whole milliseconds, as the logs keep it.
fn checked(retention: Retention) -> Result<Retention, ClientError> {
    match retention.millis() {
        Some(0) => Err(ClientError::Invalid("a retention must be longer than zero; `forever` deletes nothing".into())),
        age => Ok(Retention::from_millis(age)),
    }
}

fn partitions_of(topic: &Topic, info: &TopicInfo) -> impl Iterator<Item = Partition> {
    (0..info.partitions).map(|index| Partition::new(topic, index))
}

fn only_answer<T>(mut answers: Vec<T>) -> T {
    answers.pop().expect("a log gives one answer for each thing asked")
}
