//! What the client knows of its cluster, and which broker it asks. Lookups that are wanted at once share one request.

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
use super::net::{Address, Api, Dialer, Pool, address, text};
use super::patience::Patience;
use super::policy::Retentions;
use super::refusals::Refusals;
use super::route::{Leader, Route, Routes};
use crate::{LogError, Recovery, Result};
use anabranch_types::{Partition, Topic};

/// Asking one broker keeps answers from going back in time. If they stay wrong this long, it may be cut off.
const LOYALTY: Duration = Duration::from_secs(10);
/// At least one of two is not the broker that was cut off.
const WITNESSES: usize = 2;

/// What every part of the client shares.
pub struct Cluster {
    pub settings: Settings,
    pub dialer: Arc<Dialer>,
    pub directory: Arc<Directory>,
    pub retentions: Retentions,
    pub refusals: Refusals,
    lookups: mpsc::UnboundedSender<Lookup>,
    _task: JoinSet<()>,
}

/// The brokers, and the answers that they have given.
pub struct Directory {
    /// For requests that a broker answers at once.
    pub pool: Pool,
    bootstrap: Vec<Address>,
    known: Mutex<Known>,
    is_redpanda: AtomicBool,
}

struct Known {
    brokers: BTreeMap<i32, Address>,
    controller: Option<Address>,
    /// The broker that answered last, and since when it has been the one to ask.
    informant: Address,
    informant_since: Instant,
    routes: HashMap<Topic, Arc<Route>>,
}

struct Lookup {
    topics: Vec<Topic>,
    reply: oneshot::Sender<Result<Arc<Routes>>>,
}

impl Cluster {
    /// Makes one attempt at each bootstrap broker, so that a wrong address or password is told at once.
    pub async fn connect(mut settings: Settings) -> Result<Self> {
        let login = settings.login.take();
        let dialer = Arc::new(Dialer::new(&settings, login)?);
        let bootstrap: Vec<_> = settings.bootstrap.iter().map(Address::new).collect();
        let known = Known {
            brokers: BTreeMap::new(),
            controller: None,
            informant: bootstrap.first().cloned().ok_or_else(|| refused("no broker is named"))?,
            informant_since: Instant::now(),
            routes: HashMap::new(),
        };
        let (pool, known) = (Pool::new(&dialer), Mutex::new(known));
        let directory = Arc::new(Directory { pool, bootstrap, known, is_redpanda: AtomicBool::new(false) });
        directory.metadata(Some(Vec::new())).await?;
        let (lookups, queue) = mpsc::unbounded_channel();
        let mut task = JoinSet::new();
        task.spawn(directory.clone().serve(queue));
        Ok(Self {
            settings,
            dialer,
            directory,
            retentions: Retentions::default(),
            refusals: Refusals::default(),
            lookups,
            _task: task,
        })
    }

    pub fn patience(&self) -> Patience {
        Patience::new(self.settings.api_timeout)
    }

    /// Asks the cluster now. The answer has an entry for each of `topics`, and maybe more.
    pub async fn look_up(&self, topics: Vec<Topic>) -> Result<Arc<Routes>> {
        let (reply, replied) = oneshot::channel();
        let _ = self.lookups.send(Lookup { topics, reply });
        replied.await.unwrap_or_else(|_| Err(retry("the Kafka client is shutting down")))
    }

    /// One answer per partition, in order, from memory where it can be.
    pub async fn leaders(&self, partitions: &[&Partition]) -> Result<Vec<Result<Leader>>> {
        let remembered: Vec<_> = {
            let known = self.directory.known.lock();
            partitions.iter().map(|partition| known.leader(partition)).collect()
        };
        let unknown = partitions.iter().zip(&remembered).filter(|(_, leader)| leader.is_none());
        let unknown: Vec<_> = unknown.map(|(partition, _)| partition.topic.clone()).collect();
        let routes = if unknown.is_empty() { Arc::default() } else { self.look_up(unknown).await? };
        let answer = |(partition, remembered): (&&Partition, Option<Leader>)| match remembered {
            Some(leader) => Ok(leader),
            None => routes[&partition.topic].clone()?.leader(partition),
        };
        Ok(partitions.iter().zip(remembered).map(answer).collect())
    }

    pub async fn leader(&self, partition: &Partition) -> Result<Leader> {
        let remembered = self.directory.known.lock().leader(partition);
        match remembered {
            Some(leader) => Ok(leader),
            None => self.look_up_leader(partition).await,
        }
    }

    /// Like [`Self::leader`], but never from memory.
    pub async fn look_up_leader(&self, partition: &Partition) -> Result<Leader> {
        self.look_up(vec![partition.topic.clone()]).await?[&partition.topic].clone()?.leader(partition)
    }

    /// Makes sure that the routes to `partitions` are no older than what two brokers know.
    ///
    /// A broker that is cut off from its cluster goes on answering clients as the leader that it was. A write to it
    /// fails, but a read succeeds, with an end that lacks every commit since.
    pub async fn cross_check(&self, partitions: &[&Partition]) -> Result<()> {
        let directory = &self.directory;
        let witnesses = fastrand::choose_multiple(directory.known.lock().brokers.values().cloned(), WITNESSES + 1);
        if witnesses.len() < WITNESSES {
            return Ok(());
        }
        self.leaders(partitions).await?;
        let topics: BTreeSet<_> = partitions.iter().map(|partition| &partition.topic).collect();
        let request = MetadataRequest::default().with_topics(Some(topics.iter().map(named).collect()));
        let request = &request.with_allow_auto_topic_creation(false);
        let ask = |witness: Address| async move {
            let response = directory.pool.get(&witness).await.ok()?.send(request).await.ok()?;
            Some((witness, response))
        };
        let answers = witnesses.into_iter().map(ask).collect::<FuturesUnordered<_>>().filter_map(std::future::ready);
        for (witness, response) in answers.take(WITNESSES).collect::<Vec<_>>().await {
            directory.known.lock().catch_up_with(witness, &response);
        }
        Ok(())
    }

    /// Forgets the route that `leader` came from, unless a newer one has taken its place.
    pub fn doubt(&self, topic: &Topic, leader: &Leader) {
        let mut known = self.directory.known.lock();
        if known.routes.get(topic).is_some_and(|route| Arc::ptr_eq(route, &leader.route)) {
            known.routes.remove(topic);
            known.doubt_informant();
        }
    }
}

impl Directory {
    /// Sends a request that any broker can answer, trying each once.
    pub async fn ask_any<R: Api>(&self, request: &R) -> Result<R::Response> {
        let mut tried = BTreeSet::new();
        let mut failure: Option<LogError> = None;
        for address in self.candidates().into_iter().filter(|address| tried.insert(address.clone())) {
            match async { self.pool.get(&address).await?.send(request).await }.await {
                Ok(response) => {
                    let mut known = self.known.lock();
                    if known.informant != address {
                        (known.informant, known.informant_since) = (address, Instant::now());
                    }
                    return Ok(response);
                }
                // A refusal says more than an absence.
                Err(error) if failure.is_none() || error.recovery != Recovery::Retry => failure = Some(error),
                Err(_) => {}
            }
        }
        Err(failure.expect("there is always an informant to try"))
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

    /// Redpanda tells of itself in the cluster's id.
    pub fn is_redpanda(&self) -> bool {
        self.is_redpanda.load(Ordering::Relaxed)
    }

    /// The broker that takes changes to topics. Under KRaft any does, and the metadata names one at random.
    pub fn controller(&self) -> Address {
        let known = self.known.lock();
        known.controller.clone().unwrap_or_else(|| known.informant.clone())
    }

    pub fn doubt_informant(&self) {
        self.known.lock().doubt_informant();
    }

    fn candidates(&self) -> Vec<Address> {
        let known = self.known.lock();
        [&known.informant].into_iter().chain(known.brokers.values()).chain(&self.bootstrap).cloned().collect()
    }

    async fn serve(self: Arc<Self>, mut queue: mpsc::UnboundedReceiver<Lookup>) {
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

impl Known {
    fn leader(&self, partition: &Partition) -> Option<Leader> {
        self.routes.get(&partition.topic)?.leader(partition).ok()
    }

    /// Takes each route in `response` that has a later leader, and from then on asks the broker that knew of it.
    fn catch_up_with(&mut self, witness: Address, response: &MetadataResponse) {
        let brokers = brokers_in(response);
        for answer in &response.topics {
            let topic = Topic::new(answer.name.as_ref().map_or("", |name| name.as_str()));
            let Some(known) = self.routes.get_mut(&topic) else { continue };
            if known.is_behind(answer)
                && let Ok(route) = Route::of(&topic, Some(answer), &brokers)
                && route.id == known.id
            {
                *known = route;
                (self.informant, self.informant_since) = (witness.clone(), Instant::now());
            }
        }
    }

    fn doubt_informant(&mut self) {
        if self.informant_since.elapsed() > LOYALTY
            && let Some(other) = fastrand::choice(self.brokers.values())
        {
            (self.informant, self.informant_since) = (other.clone(), Instant::now());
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

    /// What a broker says that takes `leader` for the leader of the topic `t`.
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
        let (informant, informant_since) = (address("b", 1), Instant::now());
        let mut known = Known { brokers, controller: None, informant, informant_since, routes };
        known.catch_up_with(address("b", 2), &view(2, 5));
        known.catch_up_with(address("b", 1), &view(1, 4));
        let leader = known.leader(&Partition::new(&topic, 0)).unwrap();
        assert_eq!((leader.address, leader.epoch, known.informant), (address("b", 2), 5, address("b", 2)));
    }
}
