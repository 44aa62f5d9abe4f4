//! A writer's requests to its transaction coordinator and group coordinator, under both transaction protocols.
//!
//! Under v1, a transaction registers its partitions before it writes to them, and successive transactions share one
//! producer epoch. Under v2 (KIP-890) the brokers register the partitions, and the end of every transaction bumps the
//! epoch.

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
use super::coordinator::{Coordinator, CoordinatorKey, first_error};
use super::naming::by_topic;
use super::net::{Connection, Pool, RequestOptions, millis, text};
use crate::{Fence, LogError, Recovery, Result};
use anabranch_types::Partition;

/// After this long, a transaction's markers have nearly always been written.
const MARKER_WRITE_TIME: Duration = Duration::from_millis(50);
/// Tools show no lag for this, and nothing reads the anchor's offset.
const NO_OFFSET: i64 = -1;
/// The most that Kafka allows by default.
const EXTENDED_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// A timeout that the broker refuses is halved, as long as it is above this.
const LEAST_TIMEOUT: Duration = Duration::from_secs(1);

/// The producer id and epoch by which the brokers know a writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
}

/// Proof that the group coordinator accepted the fence, without which `commit` cannot be called. Kafka itself would
/// commit the transaction even after refusing the fence.
pub struct FencePassed(());

/// Begins and ends the transactions of one transactional id.
pub struct TransactionManager {
    cluster: Arc<Cluster>,
    pool: Arc<Pool>,
    coordinator: Coordinator,
    group: Option<Coordinator>,
    id: TransactionalId,
    timeouts: Timeouts,
    pub options: RequestOptions,
    pub producer: Producer,
    pending: PendingCleanup,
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
enum PendingCleanup {
    Nothing,
    /// The last transaction failed, and may still be open.
    Abort,
    /// v1: a request of the last transaction may still be on its way, or its sequence numbers have a gap. A new epoch
    /// makes the brokers refuse such a request, and restarts the sequence numbers.
    NewEpoch,
    /// v2: the last transaction's markers may not be written yet. The broker would hold a write for 20 ms then, whereas
    /// repeating this request succeeds as soon as they are written.
    Markers(EndTxnRequest, Instant),
}

impl TransactionManager {
    /// Fences any earlier writer of this name, and waits until its transaction has ended.
    pub async fn open(cluster: &Arc<Cluster>, id: &str, timeout: Duration) -> Result<Self> {
        let pool = Arc::new(Pool::new(&cluster.dialer));
        let mut coordinator = Coordinator::new(cluster, &pool, CoordinatorKey::Transaction(id.to_owned()));
        let mut retry_budget = cluster.retry_budget();
        let has_v2 = loop {
            match coordinator.connection().await {
                Ok(connection) => break offers_v2(&connection),
                Err(error) => retry_budget.pause(error).await?,
            }
        };
        let mut this = Self {
            cluster: cluster.clone(),
            pool,
            coordinator,
            group: None,
            id: text(id),
            timeouts: Timeouts { usual: timeout, wanted: timeout, granted: None, is_extended: false },
            options: RequestOptions {
                transactions_v2: has_v2 && cluster.settings.transaction_version >= 2,
                ..RequestOptions::default()
            },
            producer: Producer { id: -1, epoch: -1 },
            pending: PendingCleanup::NewEpoch,
            has_renewed_id: false,
        };
        this.finish_pending().await?;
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
    pub async fn finish_pending(&mut self) -> Result<()> {
        loop {
            self.pending = match &self.pending {
                PendingCleanup::Nothing => return Ok(()),
                PendingCleanup::Abort => self.abort().await?,
                PendingCleanup::NewEpoch => self.bump_epoch().await?,
                PendingCleanup::Markers(_, since) if since.elapsed() > MARKER_WRITE_TIME => PendingCleanup::Nothing,
                PendingCleanup::Markers(end, _) => {
                    self.coordinator.require("go on with", self.options, end, |r| (r.error_code, None)).await?;
                    PendingCleanup::Nothing
                }
            };
        }
    }

    /// Finishes the pending clean-up, and tells the broker of a new timeout. Call it only between transactions.
    pub async fn prepare(&mut self) -> Result<()> {
        self.finish_pending().await?;
        if self.timeouts.granted != Some(self.timeouts.wanted) {
            self.pending = PendingCleanup::NewEpoch;
        }
        self.finish_pending().await
    }

    /// Waits for the last transaction's markers, if nothing else is pending. A failure shows in the next transaction.
    pub async fn await_markers(&mut self) {
        if matches!(self.pending, PendingCleanup::Markers(..)) {
            let _ = tokio::time::timeout(MARKER_WRITE_TIME, self.finish_pending()).await;
        }
    }

    /// Gives up the open transaction. [`Self::finish_pending`] tells the coordinator.
    pub fn abandon(&mut self) {
        self.pending = PendingCleanup::Abort;
    }

    /// Announces the partitions that the transaction is about to write for the first time.
    pub async fn add(&mut self, partitions: Vec<&Partition>) -> Result<()> {
        if self.options.transactions_v2 || partitions.is_empty() {
            return Ok(());
        }
        let topics = by_topic(partitions.iter().map(|partition| (partition.topic.as_str(), partition.index as i32)));
        let topic = |(name, indexes)| AddPartitionsToTxnTopic::default().with_name(text(name)).with_partitions(indexes);
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.id.clone())
            .with_v3_and_below_producer_id(self.producer.id.into())
            .with_v3_and_below_producer_epoch(self.producer.epoch)
            .with_v3_and_below_topics(topics.into_iter().map(topic).collect());
        let status = |response: &AddPartitionsToTxnResponse| {
            first_error(response.results_by_topic_v3_and_below.iter().flat_map(|topic| {
                let answers = topic.results_by_partition.iter();
                answers.map(|answer| (topic.name.as_str(), answer.partition_index, answer.partition_error_code))
            }))
        };
        self.coordinator.require("write as", self.options, &request, status).await.map(drop)
    }

    /// Has the group coordinator check the membership, by committing a dummy offset in the transaction.
    ///
    /// Call it only once every record is acknowledged. A writer that passed the fence first could lose its tasks, and
    /// then write to a partition that the next owner has already read to its end.
    pub async fn check_fence(&mut self, fence: Option<&Fence>) -> Result<FencePassed> {
        let Some(Fence { membership, anchor }) = fence else { return Ok(FencePassed(())) };
        let key = CoordinatorKey::Group(membership.group.clone());
        // The broker would take this for a writer that uses no group, and check nothing.
        if membership.generation < 0 || membership.member.0.is_empty() {
            return Err(LogError::new(Recovery::Fenced, format!("cannot commit for {key} without being its member")));
        }
        if !self.options.transactions_v2 {
            let request = AddOffsetsToTxnRequest::default()
                .with_transactional_id(self.id.clone())
                .with_producer_id(self.producer.id.into())
                .with_producer_epoch(self.producer.epoch)
                .with_group_id(text(&membership.group));
            let action = format!("commit for {key} as");
            self.coordinator.require(&action, self.options, &request, |r| (r.error_code, None)).await?;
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
        let status = |response: &TxnOffsetCommitResponse| (code(response).unwrap_or(0), Some(anchor.clone()));
        let response = group.require("commit for", self.options, &request, status).await?;
        code(&response)
            .map(|_| FencePassed(()))
            .ok_or_else(|| unanswered(format_args!("cannot commit for {}", group.key)))
    }

    /// Any error but [`Recovery::Unknown`] means that the transaction did not commit, and never will.
    pub async fn commit(&mut self, _: FencePassed) -> Result<()> {
        let request = self.end(true);
        self.coordinator.in_doubt = false;
        match self.coordinator.call(self.options, &request, |r| (r.error_code, None)).await {
            Ok(response) if response.error_code == 0 => {
                self.pending = self.ended(request, &response, self.coordinator.in_doubt);
                Ok(())
            }
            Ok(response) => self.coordinator.check_status("commit as", (response.error_code, None)).map_err(|error| {
                // An earlier attempt may have committed, and so may this one if the broker failed half-way.
                if self.coordinator.in_doubt || error.recovery == Recovery::Retry { unknown(error) } else { error }
            }),
            Err(error) => Err(if self.coordinator.in_doubt { unknown(error) } else { error }),
        }
    }

    async fn abort(&mut self) -> Result<PendingCleanup> {
        let request = self.end(false);
        let response = self.coordinator.call(self.options, &request, |r| (r.error_code, None)).await?;
        // The broker forgets an id that is idle for `transactional.id.expiration.ms`. If another writer has the name
        // instead, the new epoch is refused.
        if response.error_code == ResponseError::InvalidProducerIdMapping.code() {
            let pending = self.bump_epoch().await?;
            self.has_renewed_id = true;
            return Ok(pending);
        }
        // v1 says this of a transaction that failed before it began.
        if self.options.transactions_v2 || response.error_code != ResponseError::InvalidTxnState.code() {
            self.coordinator.check_status("abort as", (response.error_code, None))?;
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

    /// What must happen before the next transaction, now that this one has ended. `has_stray_requests` says that some
    /// of its requests may still be on their way.
    fn ended(&mut self, request: EndTxnRequest, response: &EndTxnResponse, has_stray_requests: bool) -> PendingCleanup {
        if !self.options.transactions_v2 {
            return if has_stray_requests { PendingCleanup::NewEpoch } else { PendingCleanup::Nothing };
        }
        // When the epochs are used up, the id changes too.
        self.producer = Producer { id: response.producer_id.0, epoch: response.producer_epoch };
        PendingCleanup::Markers(request, Instant::now())
    }

    /// Gets a new producer epoch. The request names the current epoch, so a writer that was replaced cannot take the
    /// transactional id back.
    async fn bump_epoch(&mut self) -> Result<PendingCleanup> {
        let mut request = InitProducerIdRequest::default()
            .with_transactional_id(Some(self.id.clone()))
            .with_producer_id(self.producer.id.into())
            .with_producer_epoch(self.producer.epoch);
        let response = loop {
            request.transaction_timeout_ms = millis(self.timeouts.wanted);
            let response = self.coordinator.call(self.options, &request, |r| (r.error_code, None)).await?;
            if response.error_code != ResponseError::InvalidTransactionTimeout.code() || !self.timeouts.lower() {
                break response;
            }
        };
        self.coordinator.check_status("write as", (response.error_code, None))?;
        self.timeouts.granted = Some(self.timeouts.wanted);
        self.producer = Producer { id: response.producer_id.0, epoch: response.producer_epoch };
        Ok(PendingCleanup::Nothing)
    }
}

impl Timeouts {
    /// Lowers the wanted timeout after a refusal, since the broker does not say what its `transaction.max.timeout.ms`
    /// is. Returns false if it cannot go lower.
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
