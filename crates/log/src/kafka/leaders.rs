//! Requests about many partitions, split among their leaders and repeated for those that have moved.

use std::collections::BTreeMap;

use foldhash::HashMap;
use futures_util::future::join_all;
use kafka_protocol::protocol::StrBytes;

use super::cluster::Cluster;
use super::codes::{Reaction, check, reaction, unanswered};
use super::net::{Address, Connection, Pool};
use super::retry_budget::RetryBudget;
use super::route::Leader;
use crate::{LogError, Recovery, Result};
use anabranch_types::Partition;

/// One operation on many partitions, sent to each partition's leader. No partition may be named twice.
pub struct LeaderRequest<'a> {
    pub cluster: &'a Cluster,
    pub pool: &'a Pool,
    pub retry_budget: RetryBudget,
    /// Completes "cannot .. topic `t` partition 0".
    pub action: &'static str,
    pub partitions: Vec<&'a Partition>,
}

/// A partition to put in a request.
#[derive(Clone, Copy)]
pub struct RequestedPartition {
    /// The partition's index in [`LeaderRequest::partitions`].
    pub position: usize,
    pub leader_epoch: i32,
}

/// What a reply says about one partition.
pub struct PartitionResponse<T> {
    pub code: i16,
    pub detail: Option<StrBytes>,
    pub value: T,
}

pub type PartitionResponses<T> = HashMap<Partition, PartitionResponse<T>>;

impl LeaderRequest<'_> {
    /// Calls `ask` for all leaders at once. Gives one outcome per partition, in order.
    pub async fn run<T, F>(mut self, ask: impl Fn(Connection, Vec<RequestedPartition>) -> F) -> Result<Vec<Result<T>>>
    where
        F: Future<Output = Result<PartitionResponses<T>>>,
    {
        let mut outcomes = BTreeMap::new();
        let mut open: Vec<_> = (0..self.partitions.len()).collect();
        loop {
            // Group the partitions that still lack an outcome by their leader.
            let partitions: Vec<_> = open.iter().map(|position| self.partitions[*position]).collect();
            let leaders = self.retry_budget.keep_trying(|| self.cluster.leaders(&partitions)).await?;
            let mut retriable = Vec::new();
            let mut by_broker = BTreeMap::<Address, Vec<(usize, Leader)>>::new();
            for (position, leader) in open.into_iter().zip(leaders) {
                match leader {
                    Ok(leader) => by_broker.entry(leader.address.clone()).or_default().push((position, leader)),
                    Err(error) if error.recovery == Recovery::Retry => retriable.push((position, error)),
                    Err(error) => drop(outcomes.insert(position, Err(error))),
                }
            }
            // Ask all those leaders at once, and sort their answers into final and retriable ones.
            let mut replies = Vec::new();
            for (address, share) in &by_broker {
                let asked = share
                    .iter()
                    .map(|(position, leader)| RequestedPartition { position: *position, leader_epoch: leader.epoch });
                let (asked, ask, pool) = (asked.collect(), &ask, self.pool);
                replies.push(async move { ask(pool.get(address).await?, asked).await });
            }
            let replies = join_all(replies).await;
            for (share, mut reply) in by_broker.into_values().zip(replies) {
                for (position, leader) in share {
                    let partition = self.partitions[position];
                    match self.outcome(partition, &mut reply) {
                        (Err(error), true) => {
                            self.cluster.invalidate_route(&partition.topic, &leader);
                            retriable.push((position, error));
                        }
                        (outcome, _) => drop(outcomes.insert(position, outcome)),
                    }
                }
            }
            // Try the retriable ones again. Once the budget is used up, their errors are final.
            match retriable.first() {
                Some((_, error)) if self.retry_budget.pause(error.clone()).await.is_ok() => {
                    open = retriable.into_iter().map(|(position, _)| position).collect();
                }
                _ => {
                    outcomes.extend(retriable.into_iter().map(|(position, error)| (position, Err(error))));
                    return Ok(outcomes.into_values().collect());
                }
            }
        }
    }

    /// The outcome for `partition` in a broker's reply, and whether to ask again.
    fn outcome<T>(&self, partition: &Partition, reply: &mut Result<PartitionResponses<T>>) -> (Result<T>, bool) {
        let subject = format_args!("cannot {} {partition}", self.action);
        let (outcome, again) = match reply.as_mut().map(|answers| answers.remove(partition)) {
            Ok(Some(PartitionResponse { code, detail, value })) => (
                check(code, detail.as_ref(), subject).map(|()| value),
                matches!(reaction(code), Some(Reaction::Reroute | Reaction::Wait)),
            ),
            Ok(None) => (Err(unanswered(subject)), true),
            Err(LogError { recovery, message, .. }) => {
                (Err(LogError::new(*recovery, format!("{subject}: {message}"))), *recovery == Recovery::Retry)
            }
        };
        (outcome.map_err(|error| error.in_topic(&partition.topic)), again)
    }
}
