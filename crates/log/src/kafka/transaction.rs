//! A writer's dealings with its coordinators, under both transaction protocols.
//!
//! Under v1 a transaction names its partitions beforehand, and all share one epoch. Under v2 (KIP-890) the brokers add
//! them, and every end raises the epoch.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;
use tokio::time::Instant;

use super::cluster::Cluster;
use super::codes::unanswered;
use super::coordinator::{Coordinator, Key, first_error};
use super::naming::by_topic;
use super::net::{Connection, Pool, Terms, millis, text};
use crate::{Fence, LogError, Recovery, Result};
use anabranch_types::Partition;

/// After this long, a transaction's markers have nearly always been written.
const MARKERS_TAKE: Duration = Duration::from_millis(50);
/// Tools show no lag for this, and nothing reads the anchor's offset.
const NO_OFFSET: i64 = -1;
/// The most that Kafka allows by default.
const EXTENDED_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// A timeout that the broker refuses is halved, as long as it is above this.
const LEAST_TIMEOUT: Duration = Duration::from_secs(1);

/// What the brokers know a writer by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
}

/// Proof that the open transaction may commit. Kafka itself would commit after a refused fence.
pub struct Cleared(());

pub struct Transactions {
    cluster: Arc<Cluster>,
    pool: Arc<Pool>,
    coordinator: Coordinator,
    group: Option<Coordinator>,
    id: TransactionalId,
    timeouts: Timeouts,
    pub terms: Terms,
    pub producer: Producer,
    owed: Owed,
    has_renewed_id: bool,
}

/// How long a transaction may stay open. The broker learns that with each new epoch.
struct Timeouts {
    usual: Duration,
    /// Longer than the usual one while a quota slows the writer.
    wanted: Duration,
    granted: Option<Duration>,
    is_extended: bool,
}

/// What must happen before the next transaction begins.
enum Owed {
    Nothing,
    /// The last one failed, and may be open.
    Abort,
    /// v1: a request of the last one may still be on its way, or its sequence numbers have a gap.
    NewEpoch,
    /// v2: a write that meets unwritten markers is held for 20 ms, whereas repeating this tells at once when they are.
    Markers(EndTxnRequest, Instant),
}

impl Transactions {
    /// Fences any earlier writer of this name, and waits until its transaction has ended.
    pub async fn open(cluster: &Arc<Cluster>, id: &str, timeout: Duration) -> Result<Self> {
        let pool = Arc::new(Pool::new(&cluster.dialer));
        let mut coordinator = Coordinator::new(cluster, &pool, Key::Transaction(id.to_owned()));
        let mut patience = cluster.patience();
        let has_v2 = loop {
            match coordinator.connection().await {
                Ok(connection) => break offers_v2(&connection),
                Err(error) => patience.pause(error).await?,
            }
        };
        let mut this = Self {
            cluster: cluster.clone(),
            pool,
            coordinator,
            group: None,
            id: text(id),
            timeouts: Timeouts { usual: timeout, wanted: timeout, granted: None, is_extended: false },
            terms: Terms { transactions_v2: has_v2 && cluster.settings.transaction_version >= 2, ..Terms::default() },
            producer: Producer { id: -1, epoch: -1 },
            owed: Owed::NewEpoch,
            has_renewed_id: false,
        };
        this.settle().await?;
        Ok(this)
    }

    /// The usual timeout, which is less than was asked for if the broker allows no more.
    pub fn timeout(&self) -> Duration {
        self.timeouts.usual
    }

    pub fn is_timeout_extended(&self) -> bool {
        self.timeouts.is_extended
    }

    /// Gives the transactions after the open one the longest timeout that the broker allows, or the usual one again.
    pub fn set_timeout_extended(&mut self, is_extended: bool) {
        let timeouts = &mut self.timeouts;
        if mem::replace(&mut timeouts.is_extended, is_extended) != is_extended {
            timeouts.wanted = if is_extended { EXTENDED_TIMEOUT.max(timeouts.usual) } else { timeouts.usual };
        }
    }

    /// Whether, since the last call, the transactional id turned out to have expired and was registered again.
    pub fn take_renewal(&mut self) -> bool {
        mem::take(&mut self.has_renewed_id)
    }

    /// Does what the last transaction left to do. It can be dropped, and called again after an error.
    pub async fn settle(&mut self) -> Result<()> {
        loop {
            self.owed = match &self.owed {
                Owed::Nothing => return Ok(()),
                Owed::Abort => self.abort().await?,
                Owed::NewEpoch => self.raise_epoch().await?,
                Owed::Markers(_, since) if since.elapsed() > MARKERS_TAKE => Owed::Nothing,
                Owed::Markers(end, _) => {
                    self.coordinator.require("go on with", self.terms, end, |r| (r.error_code, None)).await?;
                    Owed::Nothing
                }
            };
        }
    }

    /// Settles, and tells the broker of a new timeout. Only between transactions.
    pub async fn prepare(&mut self) -> Result<()> {
        self.settle().await?;
        if self.timeouts.granted != Some(self.timeouts.wanted) {
            self.owed = Owed::NewEpoch;
        }
        self.settle().await
    }

    /// Settles early, if the last transaction has only its markers to be written. A failure shows in the next one.
    pub async fn await_markers(&mut self) {
        if matches!(self.owed, Owed::Markers(..)) {
            let _ = tokio::time::timeout(MARKERS_TAKE, self.settle()).await;
        }
    }

    /// Gives up the open transaction. [`Self::settle`] tells the coordinator.
    pub fn abandon(&mut self) {
        self.owed = Owed::Abort;
    }

    /// Announces the partitions that the transaction is about to write for the first time.
    pub async fn add(&mut self, partitions: Vec<&Partition>) -> Result<()> {
        if self.terms.transactions_v2 || partitions.is_empty() {
            return Ok(());
        }
        let topics = by_topic(partitions.iter().map(|partition| (partition.topic.as_str(), partition.index as i32)));
        let topic = |(name, indexes)| AddPartitionsToTxnTopic::default().with_name(text(name)).with_partitions(indexes);
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.id.clone())
            .with_v3_and_below_producer_id(self.producer.id.into())
            .with_v3_and_below_producer_epoch(self.producer.epoch)
            .with_v3_and_below_topics(topics.into_iter().map(topic).collect());
        let verdict = |response: &AddPartitionsToTxnResponse| {
            first_error(response.results_by_topic_v3_and_below.iter().flat_map(|topic| {
                let answers = topic.results_by_partition.iter();
                answers.map(|answer| (topic.name.as_str(), answer.partition_index, answer.partition_error_code))
            }))
        };
        self.coordinator.require("write as", self.terms, &request, verdict).await.map(drop)
    }

    /// Has the group check the membership. Call it only once every record is acknowledged: a writer that passed the
    /// fence first could be replaced, and then write where its successor has already read.
    pub async fn pass(&mut self, fence: Option<&Fence>) -> Result<Cleared> {
        let Some(Fence { membership, anchor }) = fence else { return Ok(Cleared(())) };
        let key = Key::Group(membership.group.clone());
        // The broker would take this for a writer that uses no group, and check nothing.
        if membership.generation < 0 || membership.member.0.is_empty() {
            return Err(LogError::new(Recovery::Fenced, format!("cannot commit for {key} without being its member")));
        }
        if !self.terms.transactions_v2 {
            let request = AddOffsetsToTxnRequest::default()
                .with_transactional_id(self.id.clone())
                .with_producer_id(self.producer.id.into())
                .with_producer_epoch(self.producer.epoch)
                .with_group_id(text(&membership.group));
            let action = format!("commit for {key} as");
            self.coordinator.require(&action, self.terms, &request, |r| (r.error_code, None)).await?;
        }
        let offset = TxnOffsetCommitRequestPartition::default()
            .with_partition_index(anchor.index as i32)
            .with_committed_offset(NO_OFFSET);
        let topic = TxnOffsetCommitRequestTopic::default().with_name(text(anchor.topic.as_str()));
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.producer.id.into())
            .with_producer_epoch(self.producer.epoch)
            .with_group_id(text(&membership.group))
            .with_member_id(text(&membership.member.0))
            .with_generation_id(membership.generation)
            .with_topics(vec![topic.with_partitions(vec![offset])]);
        let code = |response: &TxnOffsetCommitResponse| Some(response.topics.first()?.partitions.first()?.error_code);
        let group = self.group.take().filter(|group| group.key == key);
        let group = self.group.insert(group.unwrap_or_else(|| Coordinator::new(&self.cluster, &self.pool, key)));
        let verdict = |response: &TxnOffsetCommitResponse| (code(response).unwrap_or(0), Some(anchor.clone()));
        let response = group.require("commit for", self.terms, &request, verdict).await?;
        code(&response).map(|_| Cleared(())).ok_or_else(|| unanswered(format_args!("cannot commit for {}", group.key)))
    }

    /// Any error but [`Recovery::Unknown`] means that the transaction did not commit, and never will.
    pub async fn commit(&mut self, _: Cleared) -> Result<()> {
        let request = self.end(true);
        self.coordinator.in_doubt = false;
        match self.coordinator.call(self.terms, &request, |r| (r.error_code, None)).await {
            Ok(response) if response.error_code == 0 => {
                self.owed = self.ended(request, &response, self.coordinator.in_doubt);
                Ok(())
            }
            Ok(response) => self.coordinator.judge("commit as", (response.error_code, None)).map_err(|error| {
                // A broker that fails in its own way may have got anywhere.
                if self.coordinator.in_doubt || error.recovery == Recovery::Retry { unknown(error) } else { error }
            }),
            Err(error) => Err(if self.coordinator.in_doubt { unknown(error) } else { error }),
        }
    }

    async fn abort(&mut self) -> Result<Owed> {
        let request = self.end(false);
        let response = self.coordinator.call(self.terms, &request, |r| (r.error_code, None)).await?;
        // The broker forgets an id that is idle for `transactional.id.expiration.ms`. If another writer has the name
        // instead, the new epoch is refused.
        if response.error_code == ResponseError::InvalidProducerIdMapping.code() {
            let owed = self.raise_epoch().await?;
            self.has_renewed_id = true;
            return Ok(owed);
        }
        // v1 says this of a transaction that failed before it began.
        if self.terms.transactions_v2 || response.error_code != ResponseError::InvalidTxnState.code() {
            self.coordinator.judge("abort as", (response.error_code, None))?;
        }
        Ok(self.ended(request, &response, true))
    }

    fn end(&self, committed: bool) -> EndTxnRequest {
        EndTxnRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.producer.id.into())
            .with_producer_epoch(self.producer.epoch)
            .with_committed(committed)
    }

    fn ended(&mut self, request: EndTxnRequest, response: &EndTxnResponse, troubled: bool) -> Owed {
        if !self.terms.transactions_v2 {
            return if troubled { Owed::NewEpoch } else { Owed::Nothing };
        }
        // When the epochs are used up, the id changes too.
        self.producer = Producer { id: response.producer_id.0, epoch: response.producer_epoch };
        Owed::Markers(request, Instant::now())
    }

    /// Naming the present epoch keeps a writer that was replaced from taking the name back.
    async fn raise_epoch(&mut self) -> Result<Owed> {
        let mut request = InitProducerIdRequest::default()
            .with_transactional_id(Some(self.id.clone()))
            .with_producer_id(self.producer.id.into())
            .with_producer_epoch(self.producer.epoch);
        let response = loop {
            request.transaction_timeout_ms = millis(self.timeouts.wanted);
            let response = self.coordinator.call(self.terms, &request, |r| (r.error_code, None)).await?;
            if response.error_code != ResponseError::InvalidTransactionTimeout.code() || !self.timeouts.lower() {
                break response;
            }
        };
        self.coordinator.judge("write as", (response.error_code, None))?;
        self.timeouts.granted = Some(self.timeouts.wanted);
        self.producer = Producer { id: response.producer_id.0, epoch: response.producer_epoch };
        Ok(Owed::Nothing)
    }
}

impl Timeouts {
    /// Wants less, since the broker does not say what its `transaction.max.timeout.ms` is. False if there is no less.
    fn lower(&mut self) -> bool {
        if self.wanted <= LEAST_TIMEOUT {
            return false;
        }
        self.wanted = if self.wanted > self.usual { self.usual.max(self.wanted / 2) } else { self.wanted / 2 };
        self.usual = self.usual.min(self.wanted);
        true
    }
}

/// A proxy in front of the brokers may offer older requests than the cluster's protocol needs.
fn offers_v2(connection: &Connection) -> bool {
    connection.feature("transaction.version") >= 2
        && connection.takes_v2::<InitProducerIdRequest>()
        && connection.takes_v2::<ProduceRequest>()
        && connection.takes_v2::<TxnOffsetCommitRequest>()
        && connection.takes_v2::<EndTxnRequest>()
}

fn unknown(error: LogError) -> LogError {
    LogError::new(Recovery::Unknown, format!("a commit may or may not have happened: {error}"))
}
