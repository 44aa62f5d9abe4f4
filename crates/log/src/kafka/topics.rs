//! Lists, describes, creates, changes and deletes topics.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{
    CreateTopicsRequest, DeleteTopicsRequest, DescribeConfigsRequest, IncrementalAlterConfigsRequest,
};

use super::Kafka;
use super::codes::{check, refused, retry, unanswered};
use super::net::{Api, RequestOptions, millis, text};
use super::policy::{self, TopicSettings};
use super::route::Route;
use crate::{Fetch, LogError, Recovery, Result, TopicKind, TopicSpec};
use anabranch_types::{InternalTopics, Name, Offset, Partition, RecordRules, Retention, Topic, TopicId, TopicInfo};

/// The controller refuses a request that makes more than 10,000 records, counting each partition and each setting.
const RECORDS_PER_REQUEST: u64 = 4_000;
const RECORDS_PER_TOPIC: u64 = 8;
const DELETIONS_PER_REQUEST: usize = 500;
const TOPIC_RESOURCE: i8 = 2;

/// A topic that exists. This client may lack the permission to read its settings.
#[derive(Clone)]
struct Description {
    route: Arc<Route>,
    settings: Result<TopicSettings>,
    rules: RecordRules,
}

type Descriptions = BTreeMap<Topic, Result<Description>>;

pub async fn list(kafka: &Kafka) -> Result<Vec<Topic>> {
    let all = kafka.cluster.retry_budget().keep_trying(|| kafka.cluster.metadata_client.metadata(None)).await?.topics;
    let names = all.into_iter().filter(|topic| !topic.is_internal).filter_map(|topic| topic.name);
    Ok(names.map(|name| Topic::new(name.as_str())).collect::<BTreeSet<_>>().into_iter().collect())
}

pub async fn describe(kafka: &Kafka, topics: &[Topic]) -> Result<Vec<Result<TopicInfo>>> {
    let found = inspect(kafka, topics.iter().cloned().collect(), Recovery::Retry).await?;
    Ok(topics.iter().map(|topic| found[topic].as_ref().map(Description::info).map_err(Clone::clone)).collect())
}

pub async fn ensure(kafka: &Kafka, specs: &[TopicSpec]) -> Result<Vec<Result<TopicInfo>>> {
    let mut found = inspect(kafka, specs.iter().map(|spec| spec.topic.clone()).collect(), Recovery::Retry).await?;
    let mut missing = BTreeMap::new();
    for spec in specs.iter().filter(|spec| fails_with(&found[&spec.topic], Recovery::MissingTopic)) {
        missing.entry(&spec.topic).or_insert(spec);
    }
    // Create the missing topics, in requests that stay under the controller's limit.
    let mut made = BTreeSet::new();
    let mut rest = &Vec::from_iter(missing.into_values())[..];
    while !rest.is_empty() {
        let mut records = 0;
        let fitting = rest.iter().take_while(|spec| {
            records += RECORDS_PER_TOPIC + u64::from(spec.partitions);
            records <= RECORDS_PER_REQUEST
        });
        let (now, later) = rest.split_at(fitting.count().max(1));
        for (topic, outcome) in create(kafka, now.to_vec()).await? {
            match outcome {
                Ok(()) => drop(made.insert(topic)),
                Err(error) => drop(found.insert(topic.clone(), Err(error.in_topic(&topic)))),
            }
        }
        rest = later;
    }
    // The caller may use the topics at once, so wait until the metadata shows them and their leaders serve them.
    let made = inspect(kafka, made, Recovery::MissingTopic).await?;
    await_leaders(kafka, &made).await;
    found.extend(made);
    Ok(specs.iter().map(|spec| found[&spec.topic].clone()?.serving(spec)).collect())
}

pub async fn set_retention(kafka: &Kafka, topic: &Topic, retention: Retention) -> Result<()> {
    let read_settings =
        || async { inspect(kafka, [topic.clone()].into(), Recovery::Retry).await?[topic].clone()?.settings };
    let settings = read_settings().await?;
    if is_internal(topic, &settings) {
        return Err(LogError::internal_retention(topic));
    }
    let change =
        |(name, value): (&str, String)| AlterableConfig::default().with_name(text(name)).with_value(Some(text(&value)));
    let resource = AlterConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(text(topic.as_str()))
        .with_configs(settings.changes_for(retention).into_iter().map(change).collect());
    let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
    let subject = format!("cannot set the retention of topic `{topic}`");
    let ask = || async {
        let answer = ask_controller(kafka, &request).await?.responses.pop().ok_or_else(|| unanswered(&subject))?;
        check(answer.error_code, answer.error_message.as_ref(), &subject).map_err(|error| error.in_topic(topic))
    };
    kafka.cluster.retry_budget().keep_trying(ask).await?;
    // The brokers hear of the change a moment after the controller has taken it.
    let shown = || async {
        let is_shown = read_settings().await?.retention().millis() == retention.millis();
        if is_shown { Ok(()) } else { Err(retry(format!("{subject}: the brokers do not show it yet"))) }
    };
    kafka.cluster.retry_budget().keep_trying(shown).await
}

/// Kafka does not record who owns a topic, so this goes by the name and the settings together.
fn is_internal(topic: &Topic, settings: &TopicSettings) -> bool {
    let app = Name::new(topic.as_str().split('.').next().unwrap_or_default());
    let fits = |kind| settings.incompatibility(kind).is_none();
    InternalTopics::of(&app).includes(topic) && (fits(TopicKind::Changelog) || fits(TopicKind::Repartition))
}

pub async fn delete(kafka: &Kafka, topics: &[(Topic, TopicId)]) -> Result<()> {
    let cluster = &kafka.cluster;
    let topics: Vec<_> = BTreeSet::from_iter(topics).into_iter().collect();
    let uuid = |id: &TopicId| uuid::Uuid::from_bytes(id.0);
    for topics in topics.chunks(DELETIONS_PER_REQUEST) {
        let request = DeleteTopicsRequest::default()
            .with_topics(topics.iter().map(|(_, id)| DeleteTopicState::default().with_topic_id(uuid(id))).collect())
            .with_timeout_ms(millis(cluster.settings.api_timeout));
        let ask = || async {
            let answers = ask_controller(kafka, &request).await?.responses;
            let is_gone = |code| {
                [ResponseError::UnknownTopicId, ResponseError::UnknownTopicOrPartition]
                    .iter()
                    .any(|gone| gone.code() == code)
            };
            for (topic, id) in topics {
                let subject = format!("cannot delete topic `{topic}`");
                match answers.iter().find(|answer| answer.topic_id == uuid(id)) {
                    Some(answer) if is_gone(answer.error_code) => Ok(()),
                    Some(answer) => check(answer.error_code, answer.error_message.as_ref(), subject),
                    None => Err(unanswered(subject)),
                }
                .map_err(|error| error.in_topic(topic))?;
            }
            Ok(())
        };
        cluster.retry_budget().keep_trying(ask).await?;
        // Until the metadata shows it, making the topic anew would find the old one.
        let gone = || async {
            let after = cluster.look_up(topics.iter().map(|(topic, _)| topic.clone()).collect()).await?;
            match topics.iter().find(|(topic, id)| after[topic].as_ref().is_ok_and(|found| found.id == *id)) {
                Some((topic, _)) => Err(retry(format!("topic `{topic}` is still being deleted")).in_topic(topic)),
                None => Ok(()),
            }
        };
        cluster.retry_budget().keep_trying(gone).await?;
        topics.iter().for_each(|(topic, _)| cluster.retention_warnings.forget(topic));
    }
    Ok(())
}

/// Describes each topic. It asks again after a transient error, and after an error of the kind `also_retried`: a topic
/// that was just created is missing until the metadata shows it.
async fn inspect(kafka: &Kafka, mut open: BTreeSet<Topic>, also_retried: Recovery) -> Result<Descriptions> {
    let mut retry_budget = kafka.cluster.retry_budget();
    let mut found = Descriptions::new();
    while !open.is_empty() {
        found.extend(retry_budget.keep_trying(|| inspect_once(kafka, &open)).await?);
        open.retain(|topic| fails_with(&found[topic], Recovery::Retry) || fails_with(&found[topic], also_retried));
        if !open.is_empty() && retry_budget.pause(retry("")).await.is_err() {
            break;
        }
    }
    Ok(found)
}

async fn inspect_once(kafka: &Kafka, topics: &BTreeSet<Topic>) -> Result<Descriptions> {
    let (legal, illegal): (Vec<_>, Vec<_>) = topics.iter().cloned().partition(|t| Topic::parse(t.as_str()).is_ok());
    let routes = kafka.cluster.look_up(legal.clone()).await?;
    let resource = |topic: &Topic| {
        DescribeConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(text(topic.as_str()))
            .with_configuration_keys(Some(policy::READ.map(text).into()))
    };
    let existing = legal.iter().filter(|topic| routes[*topic].is_ok());
    let request = DescribeConfigsRequest::default().with_resources(existing.map(resource).collect());
    let mut answers = HashMap::new();
    if !request.resources.is_empty() {
        let results = kafka.cluster.metadata_client.ask_any(&request).await?.results;
        answers.extend(results.into_iter().map(|answer| (Topic::new(answer.resource_name.as_str()), answer)));
    }
    let mut describe = |topic: &Topic| {
        let route = routes[topic].clone()?;
        let subject = format_args!("cannot read the settings of topic `{topic}`");
        let answer = answers.remove(topic).ok_or_else(|| unanswered(subject))?;
        let settings = match check(answer.error_code, None, subject) {
            Err(error) if error.recovery == Recovery::Retry => return Err(error),
            checked => checked.map(|()| {
                let told =
                    answer.configs.iter().filter_map(|s| Some((s.name.to_string(), s.value.as_ref()?.to_string())));
                TopicSettings(told.collect())
            }),
        };
        settings.iter().for_each(|settings| kafka.cluster.retention_warnings.learn(topic, settings));
        let rules =
            settings.as_ref().map_or_else(|_| kafka.cluster.inferred_rules.rules_of(topic), TopicSettings::rules);
        Ok(Description { route, settings, rules })
    };
    let mut found = Descriptions::new();
    for topic in legal {
        let description = describe(&topic).map_err(|error| error.in_topic(&topic));
        found.insert(topic, description);
    }
    for topic in illegal {
        let reason = Topic::parse(topic.as_str()).err().unwrap_or_default();
        found.insert(topic.clone(), Err(refused(reason).in_topic(&topic)));
    }
    Ok(found)
}

/// Creates topics, falling back to simpler settings if the broker declines. A topic that already exists is a success.
async fn create(kafka: &Kafka, specs: Vec<&TopicSpec>) -> Result<BTreeMap<Topic, Result<()>>> {
    let settings = &kafka.cluster.settings;
    let mut retry_budget = kafka.cluster.retry_budget();
    let mut outcomes = BTreeMap::new();
    // Each topic with the choices of settings that the broker has not declined for it.
    let mut open: Vec<_> = specs.into_iter().map(|spec| (spec, policy::choices_for(spec))).collect();
    loop {
        let creatable = |(spec, choices): &(&TopicSpec, Vec<policy::Settings>)| {
            let configs = choices[0].iter().map(|(name, value)| {
                CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
            });
            CreatableTopic::default()
                .with_name(text(spec.topic.as_str()))
                .with_num_partitions(spec.partitions.try_into().unwrap_or(i32::MAX))
                .with_replication_factor(settings.replication_factor)
                .with_configs(configs.collect())
        };
        let request = CreateTopicsRequest::default()
            .with_topics(open.iter().map(creatable).collect())
            .with_timeout_ms(millis(settings.api_timeout));
        let answers = retry_budget.keep_trying(|| ask_controller(kafka, &request)).await?.topics;
        let answers: HashMap<_, _> = answers.iter().map(|answer| (answer.name.as_str(), answer)).collect();
        let mut has_new_choice = false;
        for (TopicSpec { topic, .. }, choices) in &mut open {
            let subject = format!("cannot create topic `{topic}`");
            let outcome = match answers.get(topic.as_str()).map(|a| (ResponseError::try_from_code(a.error_code), a)) {
                None => Err(unanswered(subject)),
                Some((Some(ResponseError::TopicAlreadyExists), _)) => Ok(()),
                Some((Some(ResponseError::InvalidConfig | ResponseError::PolicyViolation), _)) if choices.len() > 1 => {
                    choices.remove(0);
                    has_new_choice = true;
                    Err(retry(format!("{subject}: the broker declined its settings")))
                }
                Some((_, answer)) => check(answer.error_code, answer.error_message.as_ref(), subject),
            };
            outcomes.insert(topic.clone(), outcome);
        }
        open.retain(|(spec, _)| fails_with(&outcomes[&spec.topic], Recovery::Retry));
        if open.is_empty() || (!has_new_choice && retry_budget.pause(retry("")).await.is_err()) {
            return Ok(outcomes);
        }
    }
}

/// Waits until the leader of each new partition serves it.
///
/// A fetch names its topic by id, so an answer shows that the leader has this very topic, and not a deleted one of the
/// same name. Errors are ignored: the first real use will report them.
async fn await_leaders(kafka: &Kafka, topics: &Descriptions) {
    let mut awaited = Vec::new();
    for (topic, description) in topics {
        let count = description.as_ref().map_or(0, |description| description.route.partitions());
        awaited.extend((0..count).map(|index| Partition::new(topic, index)));
    }
    let is_unready = |partition: &Partition| {
        let read = Fetch { partition: partition.clone(), from: Offset(0), max_bytes: 1, wait: false };
        async { fails_with(&kafka.fetcher.fetch_within(read, Duration::ZERO).await, Recovery::Retry) }
    };
    // A broker opens new partitions together, and polling each of them would only slow it down. So poll one, and check
    // the rest when that one is ready.
    let mut retry_budget = kafka.cluster.retry_budget();
    while let Some(watched) = awaited.pop() {
        while is_unready(&watched).await {
            if retry_budget.pause_briefly(retry("")).await.is_err() {
                return;
            }
        }
        let mut unready = join_all(awaited.iter().map(is_unready)).await.into_iter();
        awaited.retain(|_| unready.next() == Some(true));
    }
}

async fn ask_controller<R: Api>(kafka: &Kafka, request: &R) -> Result<R::Response> {
    let metadata_client = &kafka.cluster.metadata_client;
    metadata_client.metadata(Some(Vec::new())).await?;
    let options = RequestOptions { wait: kafka.cluster.settings.api_timeout, ..RequestOptions::default() };
    kafka.admin.get(&metadata_client.controller()).await?.send_with(options, request).await
}

fn fails_with<T>(outcome: &Result<T>, recovery: Recovery) -> bool {
    outcome.as_ref().is_err_and(|error| error.recovery == recovery)
}

impl Description {
    fn info(&self) -> TopicInfo {
        let max_batch_bytes = self.settings.as_ref().unwrap_or(&TopicSettings::default()).max_batch_bytes();
        let retention = self.settings.as_ref().ok().map(TopicSettings::retention);
        TopicInfo {
            id: self.route.id,
            partitions: self.route.partitions(),
            max_batch_bytes,
            retention,
            rules: self.rules,
        }
    }

    /// The topic's description, or a refusal if the topic cannot be used as `spec` says.
    fn serving(self, spec: &TopicSpec) -> Result<TopicInfo> {
        let info = self.info();
        if matches!(spec.kind, TopicKind::Events | TopicKind::Rows) {
            return Ok(info);
        }
        let blame = |error: LogError| error.in_topic(&spec.topic);
        let miscount = (info.partitions != spec.partitions)
            .then(|| format!("it exists with {} partitions, and needs {}", info.partitions, spec.partitions));
        match self.settings.map_err(blame)?.incompatibility(spec.kind).or(miscount) {
            Some(reason) => Err(blame(refused(format!("cannot use topic `{}`: {reason}", spec.topic)))),
            None => Ok(info),
        }
    }
}
