//! Requests about many partitions, split among their leaders and repeated for those that have moved.

use std::collections::BTreeMap;

use foldhash::HashMap;
use futures_util::future::join_all;
use kafka_protocol::protocol::StrBytes;

use super::cluster::Cluster;
use super::codes::{Reaction, check, reaction, unanswered};
use super::net::{Address, Connection, Pool};
use super::patience::Patience;
use super::route::Leader;
use crate::{LogError, Recovery, Result};
use anabranch_types::Partition;

/// One job for the leaders of some partitions, of which none may be named twice.
pub struct Errand<'a> {
    pub cluster: &'a Cluster,
    pub pool: &'a Pool,
    pub patience: Patience,
    /// Completes "cannot .. topic `t` partition 0".
    pub action: &'static str,
    pub partitions: Vec<&'a Partition>,
}

/// A partition to put in a request.
#[derive(Clone, Copy)]
pub struct Asked {
    /// Its place among the errand's partitions.
    pub place: usize,
    pub leader_epoch: i32,
}

/// What a reply says about one partition.
pub struct Answer<T> {
    pub code: i16,
    pub detail: Option<StrBytes>,
    pub value: T,
}

pub type Answers<T> = HashMap<Partition, Answer<T>>;

impl Errand<'_> {
    /// Calls `ask` for all leaders at once. Gives one outcome per partition, in order.
    pub async fn run<T, F>(mut self, ask: impl Fn(Connection, Vec<Asked>) -> F) -> Result<Vec<Result<T>>>
    where
        F: Future<Output = Result<Answers<T>>>,
    {
        let mut outcomes = BTreeMap::new();
        let mut open: Vec<_> = (0..self.partitions.len()).collect();
        loop {
            let partitions: Vec<_> = open.iter().map(|place| self.partitions[*place]).collect();
            let leaders = self.patience.keep_trying(|| self.cluster.leaders(&partitions)).await?;
            let mut in_motion = Vec::new();
            let mut shares = BTreeMap::<Address, Vec<(usize, Leader)>>::new();
            for (place, leader) in open.into_iter().zip(leaders) {
                match leader {
                    Ok(leader) => shares.entry(leader.address.clone()).or_default().push((place, leader)),
                    Err(error) if error.recovery == Recovery::Retry => in_motion.push((place, error)),
                    Err(error) => drop(outcomes.insert(place, Err(error))),
                }
            }
            let mut replies = Vec::new();
            for (address, share) in &shares {
                let asked = share.iter().map(|(place, leader)| Asked { place: *place, leader_epoch: leader.epoch });
                let (asked, ask, pool) = (asked.collect(), &ask, self.pool);
                replies.push(async move { ask(pool.get(address).await?, asked).await });
            }
            let replies = join_all(replies).await;
            for (share, mut reply) in shares.into_values().zip(replies) {
                for (place, leader) in share {
                    let partition = self.partitions[place];
                    match self.outcome(partition, &mut reply) {
                        (Err(error), true) => {
                            self.cluster.doubt(&partition.topic, &leader);
                            in_motion.push((place, error));
                        }
                        (outcome, _) => drop(outcomes.insert(place, outcome)),
                    }
                }
            }
            match in_motion.first() {
                Some((_, error)) if self.patience.pause(error.clone()).await.is_ok() => {
                    open = in_motion.into_iter().map(|(place, _)| place).collect();
                }
                _ => {
                    outcomes.extend(in_motion.into_iter().map(|(place, error)| (place, Err(error))));
                    return Ok(outcomes.into_values().collect());
                }
            }
        }
    }

    /// Also says whether to ask again.
    fn outcome<T>(&self, partition: &Partition, reply: &mut Result<Answers<T>>) -> (Result<T>, bool) {
        let subject = format_args!("cannot {} {partition}", self.action);
        let (outcome, again) = match reply.as_mut().map(|answers| answers.remove(partition)) {
            Ok(Some(Answer { code, detail, value })) => (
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
