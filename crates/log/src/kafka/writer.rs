//! The transactional writer on Kafka. A transaction writes its records, passes the fence, and then commits.
//!
//! During a transaction's first call, the writer still has all of its records. So that call can restart the
//! transaction, unseen by the caller, if the transactional id has expired or a quota needs a longer timeout.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, timeout};

use super::cluster::Cluster;
use super::produce::Sender;
use super::transaction::TransactionManager;
use crate::{Fence, LogError, Recovery, Result, Writer};
use anabranch_types::batch::Batch;
use anabranch_types::{Offset, Partition};

/// However short the transaction timeout, writes are retried for this long, so that a leader change can finish.
const LEAST_BUDGET: Duration = Duration::from_secs(2);
/// Once for an expired id, and once for a quota.
const MAX_RESTARTS: u8 = 2;

pub struct KafkaWriter {
    cluster: Arc<Cluster>,
    id: String,
    transactions: TransactionManager,
    sender: Sender,
    /// How long a write is retried: half the transaction timeout, so that a stuck partition leaves time to abort before
    /// the broker fences the writer.
    budget: Duration,
    /// The open transaction's partitions, each with the offset after its last record.
    open: Option<BTreeMap<Partition, Offset>>,
    /// Stays set after a call that was dropped, or whose outcome is unknown.
    in_doubt: bool,
}

impl KafkaWriter {
    pub async fn open(cluster: &Arc<Cluster>, id: &str, timeout: Duration) -> Result<Self> {
        let transactions = TransactionManager::open(cluster, id, timeout).await?;
        let budget = (transactions.timeout() / 2).max(LEAST_BUDGET).min(cluster.settings.api_timeout);
        Ok(Self {
            transactions,
            sender: Sender::new(cluster, id, budget),
            cluster: cluster.clone(),
            id: id.to_owned(),
            budget,
            open: None,
            in_doubt: false,
        })
    }

    async fn write(&mut self, batches: &[(Partition, Batch)]) -> Result<()> {
        self.cluster.retention_warnings.check(batches);
        let batches: Vec<_> = batches.iter().filter(|(_, batch)| batch.record_count() > 0).collect();
        if batches.is_empty() {
            return Ok(());
        }
        if self.open.is_some() {
            return self.send(&batches, None).await;
        }
        let mut restarts = 0..MAX_RESTARTS;
        loop {
            // The pause that the last transaction has earned must not count against this one's timeout.
            self.sender.await_quota().await;
            if !self.sender.was_throttled_lately() {
                self.transactions.set_timeout_extended(false);
            }
            self.transactions.prepare().await?;
            let halfway = Instant::now() + self.transactions.timeout() / 2;
            let deadline = (!self.transactions.is_timeout_extended()).then_some(halfway);
            let Err(error) = self.send(&batches, deadline).await else { return Ok(()) };

            // The first call failed. Abort, and begin again if a longer timeout or a renewed id can help.
            let needs_time = error.recovery == Recovery::Retry
                && deadline.is_some_and(|deadline| self.sender.is_throttled_past(deadline));
            if needs_time {
                self.transactions.set_timeout_extended(true);
            }
            let may_restart = self.discard().await.is_ok() && (self.transactions.take_renewal() || needs_time);
            if !may_restart || restarts.next().is_none() {
                return Err(error);
            }
        }
    }

    async fn send(&mut self, batches: &[&(Partition, Batch)], deadline: Option<Instant>) -> Result<()> {
        let open = self.open.get_or_insert_default();
        let new: BTreeSet<_> =
            batches.iter().map(|(partition, _)| partition).filter(|p| !open.contains_key(p)).collect();
        self.transactions.add(new.into_iter().collect()).await?;
        let ends =
            self.sender.send(self.transactions.producer, self.transactions.options, batches.to_vec(), deadline).await?;
        open.extend(ends.into_iter().map(|(partition, end)| (partition.clone(), end)));
        Ok(())
    }

    async fn end(&mut self, fence: Option<&Fence>) -> Result<Vec<(Partition, Offset)>> {
        if self.open.is_none() && fence.is_none() {
            return Ok(Vec::new());
        }
        self.transactions.finish_pending().await?;
        let is_first_call = self.open.is_none();
        self.open.get_or_insert_default();
        // Every record has been acknowledged by now, as the fence requires.
        let mut passed = self.transactions.check_fence(fence).await;
        // A transaction with no records meets an expired transactional id here. The abort renews the id, and nothing is
        // lost by trying again.
        if passed.is_err() && is_first_call && self.discard().await.is_ok() && self.transactions.take_renewal() {
            self.open.get_or_insert_default();
            passed = self.transactions.check_fence(fence).await;
        }
        let passed = passed?;
        self.transactions.commit(passed).await?;
        Ok(self.open.take().into_iter().flatten().collect())
    }

    /// Aborts the open transaction. If the coordinator cannot be reached now, the abort is sent before the next
    /// transaction, or the broker times this one out.
    async fn discard(&mut self) -> Result<()> {
        if self.open.take().is_none() {
            return Ok(());
        }
        self.transactions.abandon();
        match timeout(self.budget, self.transactions.finish_pending()).await {
            Ok(Err(error)) if error.recovery != Recovery::Retry => Err(error),
            _ => Ok(()),
        }
    }

    /// Sets `in_doubt` until `end_call` clears it, so that a call that is dropped half-way leaves the flag set.
    fn begin_call(&mut self) -> Result<()> {
        if mem::replace(&mut self.in_doubt, true) {
            let message = format!("writer `{}` cannot go on after a call whose outcome is unknown", self.id);
            return Err(LogError::new(Recovery::Fenced, message));
        }
        Ok(())
    }

    async fn end_call<T>(&mut self, outcome: Result<T>) -> Result<T> {
        match &outcome {
            Ok(_) => {}
            Err(error) if error.recovery == Recovery::Unknown => return outcome,
            // An abort that is refused stays pending, so the next call reports it.
            Err(_) => drop(self.discard().await),
        }
        self.in_doubt = false;
        outcome
    }
}

#[async_trait]
impl Writer for KafkaWriter {
    async fn append(&mut self, batches: &[(Partition, Batch)]) -> Result<()> {
        self.begin_call()?;
        let outcome = self.write(batches).await;
        self.end_call(outcome).await
    }

    async fn commit(&mut self, fence: Option<&Fence>) -> Result<Vec<(Partition, Offset)>> {
        self.begin_call()?;
        let outcome = self.end(fence).await;
        self.end_call(outcome).await
    }

    async fn abort(&mut self) -> Result<()> {
        self.begin_call()?;
        let outcome = self.discard().await;
        self.end_call(outcome).await
    }

    async fn await_readiness(&mut self) {
        self.transactions.await_markers().await;
    }
}
