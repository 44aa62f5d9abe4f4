//! Cluster metadata: the brokers, the leader of each partition, and which broker to ask for them.
//!
//! Leaders are cached until a request to one fails. Concurrent lookups share one metadata request.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use foldhash::{HashMap, HashMapExt};
use futures_util::stream::{FuturesUnordered, StreamExt};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{MetadataRequest, MetadataResponse};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::codes::{refused, retry};
use super::config::Settings;
use super::inferred_rules::InferredRules;
use super::net::{Address, Api, Dialer, Pool, address, text};
use super::policy::RetentionWarnings;
use super::retry_budget::RetryBudget;
use super::route::{Leader, Route, Routes};
use crate::{LogError, Recovery, Result};
use anabranch_types::{Partition, Topic};

/// Metadata comes from one broker, so that an answer is never older than the one before. But that broker may be cut off
/// from its cluster, so errors lead to a random choice of broker once it has been asked for this long.
const MIN_ROTATION_INTERVAL: Duration = Duration::from_secs(10);
/// How many brokers must answer a cross-check. If one broker is cut off, at least one of two is not.
const CROSS_CHECK_BROKERS: usize = 2;

/// What every part of the client shares.
pub struct Cluster {
    pub settings: Settings,
    pub dialer: Arc<Dialer>,
    pub metadata_client: Arc<MetadataClient>,
    pub retention_warnings: RetentionWarnings,
    pub inferred_rules: InferredRules,
    lookups: mpsc::UnboundedSender<MetadataLookup>,
    _task: JoinSet<()>,
}

/// Sends metadata requests, and caches their answers.
pub struct MetadataClient {
    /// For requests that a broker answers at once.
    pub pool: Pool,
    bootstrap: Vec<Address>,
    known: Mutex<MetadataCache>,
    is_redpanda: AtomicBool,
}

struct MetadataCache {
    brokers: BTreeMap<i32, Address>,
    controller: Option<Address>,
    /// The broker that is asked first, and since when.
    metadata_broker: Address,
    metadata_broker_since: Instant,
    routes: HashMap<Topic, Arc<Route>>,
}

struct MetadataLookup {
    topics: Vec<Topic>,
    reply: oneshot::Sender<Result<Arc<Routes>>>,
}

impl Cluster {
    /// Makes one attempt at each bootstrap broker, so that a wrong address or password is reported at once.
    pub async fn connect(mut settings: Settings) -> Result<Self> {
        let login = settings.login.take();
        let dialer = Arc::new(Dialer::new(&settings, login)?);
        let bootstrap: Vec<_> = settings.bootstrap.iter().map(Address::new).collect();
        let known = MetadataCache {
            brokers: BTreeMap::new(),
            controller: None,
            metadata_broker: bootstrap.first().cloned().ok_or_else(|| refused("no broker is named"))?,
            metadata_broker_since: Instant::now(),
            routes: HashMap::new(),
        };
        let (pool, known) = (Pool::new(&dialer), Mutex::new(known));
        let metadata_client = Arc::new(MetadataClient { pool, bootstrap, known, is_redpanda: AtomicBool::new(false) });
        metadata_client.metadata(Some(Vec::new())).await?;
        let (lookups, queue) = mpsc::unbounded_channel();
        let mut task = JoinSet::new();
        task.spawn(metadata_client.clone().serve(queue));
        Ok(Self {
            settings,
            dialer,
            metadata_client,
            retention_warnings: RetentionWarnings::default(),
            inferred_rules: InferredRules::default(),
            lookups,
            _task: task,
        })
    }

    pub fn retry_budget(&self) -> RetryBudget {
        RetryBudget::new(self.settings.api_timeout)
    }

    /// Asks the cluster now. The answer has an entry for each of `topics`, and maybe more.
    pub async fn look_up(&self, topics: Vec<Topic>) -> Result<Arc<Routes>> {
        let (reply, replied) = oneshot::channel();
        let _ = self.lookups.send(MetadataLookup { topics, reply });
        replied.await.unwrap_or_else(|_| Err(retry("the Kafka client is shutting down")))
    }

    /// The leader of each partition, in order. Only those that are not cached are looked up.
    pub async fn leaders(&self, partitions: &[&Partition]) -> Result<Vec<Result<Leader>>> {
        let cached: Vec<_> = {
            let known = self.metadata_client.known.lock();
            partitions.iter().map(|partition| known.leader(partition)).collect()
        };
        let unknown = partitions.iter().zip(&cached).filter(|(_, leader)| leader.is_none());
        let unknown: Vec<_> = unknown.map(|(partition, _)| partition.topic.clone()).collect();
        let routes = if unknown.is_empty() { Arc::default() } else { self.look_up(unknown).await? };
        let answer = |(partition, cached): (&&Partition, Option<Leader>)| match cached {
            Some(leader) => Ok(leader),
            None => routes[&partition.topic].clone()?.leader(partition),
        };
        Ok(partitions.iter().zip(cached).map(answer).collect())
    }

    pub async fn leader(&self, partition: &Partition) -> Result<Leader> {
        let cached = self.metadata_client.known.lock().leader(partition);
        match cached {
            Some(leader) => Ok(leader),
            None => self.look_up_leader(partition).await,
        }
    }

    /// Like [`Self::leader`], but bypasses the cache.
    pub async fn look_up_leader(&self, partition: &Partition) -> Result<Leader> {
        self.look_up(vec![partition.topic.clone()]).await?[&partition.topic].clone()?.leader(partition)
    }

    /// Makes sure that the routes to `partitions` are no older than what two brokers know.
    ///
    /// A broker that is cut off from its cluster goes on answering clients as the leader that it was. A write to it
    /// fails, but a read succeeds, with an end that lacks every commit since.
    pub async fn cross_check(&self, partitions: &[&Partition]) -> Result<()> {
        let metadata_client = &self.metadata_client;
        let sources =
            fastrand::choose_multiple(metadata_client.known.lock().brokers.values().cloned(), CROSS_CHECK_BROKERS + 1);
        if sources.len() < CROSS_CHECK_BROKERS {
            return Ok(());
        }
        self.leaders(partitions).await?;
        let topics: BTreeSet<_> = partitions.iter().map(|partition| &partition.topic).collect();
        let request = MetadataRequest::default().with_topics(Some(topics.iter().map(named).collect()));
        let request = &request.with_allow_auto_topic_creation(false);
        // One more broker is asked than must answer, so that a single dead broker does not delay the check.
        let ask = |source: Address| async move {
            let response = metadata_client.pool.get(&source).await.ok()?.send(request).await.ok()?;
            Some((source, response))
        };
        let answers = sources.into_iter().map(ask).collect::<FuturesUnordered<_>>().filter_map(std::future::ready);
        for (source, response) in answers.take(CROSS_CHECK_BROKERS).collect::<Vec<_>>().await {
            metadata_client.known.lock().catch_up_with(source, &response);
        }
        Ok(())
    }

    /// Drops the cached route that `leader` came from, unless a newer route has already replaced it.
    pub fn invalidate_route(&self, topic: &Topic, leader: &Leader) {
        let mut known = self.metadata_client.known.lock();
        if known.routes.get(topic).is_some_and(|route| Arc::ptr_eq(route, &leader.route)) {
            known.routes.remove(topic);
            known.rotate_metadata_broker();
        }
    }
}

impl MetadataClient {
    /// Sends a request that any broker can answer, trying each once.
    pub async fn ask_any<R: Api>(&self, request: &R) -> Result<R::Response> {
        let mut tried = BTreeSet::new();
        let mut failure: Option<LogError> = None;
        for address in self.candidates().into_iter().filter(|address| tried.insert(address.clone())) {
            match async { self.pool.get(&address).await?.send(request).await }.await {
                Ok(response) => {
                    let mut known = self.known.lock();
                    if known.metadata_broker != address {
                        (known.metadata_broker, known.metadata_broker_since) = (address, Instant::now());
                    }
                    return Ok(response);
                }
                // A broker's refusal, such as a wrong password, is more useful to report than an unreachable broker.
                Err(error) if failure.is_none() || error.recovery != Recovery::Retry => failure = Some(error),
                Err(_) => {}
            }
        }
        Err(failure.expect("there is always a broker to try"))
    }

    /// Describes the given topics, or all, and learns the brokers.
    pub async fn metadata(&self, topics: Option<Vec<MetadataRequestTopic>>) -> Result<MetadataResponse> {
        let request = MetadataRequest::default().with_topics(topics).with_allow_auto_topic_creation(false);
        let response = self.ask_any(&request).await?;
        if response.brokers.is_empty() {
            return Err(retry("the Kafka cluster has no broker that is ready"));
        }
        let is_redpanda = response.cluster_id.as_ref().is_some_and(|id| id.starts_with("redpanda."));
        self.is_redpanda.store(is_redpanda, Ordering::Relaxed);
        let mut known = self.known.lock();
        known.brokers = brokers_in(&response);
        known.controller = known.brokers.get(&response.controller_id.0).cloned();
        Ok(response)
    }

    /// Whether the cluster is Redpanda, as its cluster id shows.
    pub fn is_redpanda(&self) -> bool {
        self.is_redpanda.load(Ordering::Relaxed)
    }

    /// The broker that takes changes to topics. Under KRaft any does, and the metadata names one at random.
    pub fn controller(&self) -> Address {
        let known = self.known.lock();
        known.controller.clone().unwrap_or_else(|| known.metadata_broker.clone())
    }

    pub fn rotate_metadata_broker(&self) {
        self.known.lock().rotate_metadata_broker();
    }

    fn candidates(&self) -> Vec<Address> {
        let known = self.known.lock();
        [&known.metadata_broker].into_iter().chain(known.brokers.values()).chain(&self.bootstrap).cloned().collect()
    }

    /// Answers all the lookups that have queued up with one metadata request, again and again.
    async fn serve(self: Arc<Self>, mut queue: mpsc::UnboundedReceiver<MetadataLookup>) {
        let mut lookups = Vec::new();
        while queue.recv_many(&mut lookups, usize::MAX).await > 0 {
            let wanted = lookups.iter().filter(|lookup| !lookup.reply.is_closed());
            let routes = self.refresh(wanted.flat_map(|lookup| &lookup.topics).collect()).await;
            for lookup in lookups.drain(..) {
                let _ = lookup.reply.send(routes.clone());
            }
        }
    }

    async fn refresh(&self, topics: BTreeSet<&Topic>) -> Result<Arc<Routes>> {
        let response = self.metadata(Some(topics.iter().map(named).collect())).await?;
        let answers: HashMap<_, _> =
            response.topics.iter().filter_map(|answer| Some((answer.name.as_ref()?.as_str(), answer))).collect();
        let mut known = self.known.lock();
        let mut routes = Routes::new();
        for topic in topics {
            let route = Route::of(topic, answers.get(topic.as_str()).copied(), &known.brokers);
            match &route {
                Ok(route) => known.routes.insert(topic.clone(), route.clone()),
                Err(_) => known.routes.remove(topic),
            };
            routes.insert(topic.clone(), route.map_err(|error| error.in_topic(topic)));
        }
        Ok(Arc::new(routes))
    }
}

impl MetadataCache {
    fn leader(&self, partition: &Partition) -> Option<Leader> {
        self.routes.get(&partition.topic)?.leader(partition).ok()
    }

    /// Adopts each route in `response` that has a higher leader epoch. The broker that knew better is asked from then
    /// on.
    fn catch_up_with(&mut self, source: Address, response: &MetadataResponse) {
        let brokers = brokers_in(response);
        for answer in &response.topics {
            let topic = Topic::new(answer.name.as_ref().map_or("", |name| name.as_str()));
            let Some(known) = self.routes.get_mut(&topic) else { continue };
            if known.is_behind(answer)
                && let Ok(route) = Route::of(&topic, Some(answer), &brokers)
                && route.id == known.id
            {
                *known = route;
                (self.metadata_broker, self.metadata_broker_since) = (source.clone(), Instant::now());
            }
        }
    }

    /// Picks a broker at random for later requests, unless the current one was picked only recently.
    fn rotate_metadata_broker(&mut self) {
        if self.metadata_broker_since.elapsed() > MIN_ROTATION_INTERVAL
            && let Some(other) = fastrand::choice(self.brokers.values())
        {
            (self.metadata_broker, self.metadata_broker_since) = (other.clone(), Instant::now());
        }
    }
}

fn brokers_in(response: &MetadataResponse) -> BTreeMap<i32, Address> {
    response.brokers.iter().map(|node| (node.node_id.0, address(&node.host, node.port))).collect()
}

fn named(topic: &&Topic) -> MetadataRequestTopic {
    MetadataRequestTopic::default().with_name(Some(text(topic.as_str())))
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::metadata_response::{
        MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
    };

    use super::*;

    /// The answer of a broker which believes that `leader` leads the topic `t`.
    fn view(leader: i32, epoch: i32) -> MetadataResponse {
        let broker =
            |id: i32| MetadataResponseBroker::default().with_node_id(id.into()).with_host(text("b")).with_port(id);
        let partition = MetadataResponsePartition::default().with_leader_id(leader.into()).with_leader_epoch(epoch);
        let topic = MetadataResponseTopic::default().with_name(Some(text("t"))).with_partitions(vec![partition]);
        MetadataResponse::default().with_brokers(vec![broker(1), broker(2)]).with_topics(vec![topic])
    }

    #[test]
    fn a_deposed_leader_is_outvoted_by_any_broker_that_knows_better() {
        let (topic, brokers) = (Topic::new("t"), BTreeMap::from([1, 2].map(|id| (id, address("b", id)))));
        let routes =
            [(topic.clone(), Route::of(&topic, view(1, 4).topics.first(), &brokers).unwrap())].into_iter().collect();
        let (metadata_broker, metadata_broker_since) = (address("b", 1), Instant::now());
        let mut known = MetadataCache { brokers, controller: None, metadata_broker, metadata_broker_since, routes };
        known.catch_up_with(address("b", 2), &view(2, 5));
        known.catch_up_with(address("b", 1), &view(1, 4));
        let leader = known.leader(&Partition::new(&topic, 0)).unwrap();
        assert_eq!((leader.address, leader.epoch, known.metadata_broker), (address("b", 2), 5, address("b", 2)));
    }
}
