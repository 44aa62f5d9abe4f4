//! Which broker leads each partition of a topic.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;

use super::codes::{check, retry, unanswered};
use super::net::Address;
use crate::{LogError, Recovery, Result};
use anabranch_types::{Partition, Topic, TopicId};

/// A topic as the metadata last showed it.
#[derive(Debug)]
pub struct Route {
    pub id: TopicId,
    /// By partition, each with its leader epoch.
    leaders: Vec<Option<(Address, i32)>>,
}

/// Where to send a partition's requests.
#[derive(Clone)]
pub struct Leader {
    pub address: Address,
    pub epoch: i32,
    pub route: Arc<Route>,
}

pub type Routes = HashMap<Topic, Result<Arc<Route>>>;

impl Route {
    pub fn of(
        topic: &Topic,
        answer: Option<&MetadataResponseTopic>,
        brokers: &BTreeMap<i32, Address>,
    ) -> Result<Arc<Self>> {
        let subject = format!("cannot describe topic `{topic}`");
        let answer = answer.ok_or_else(|| unanswered(&subject))?;
        if answer.error_code == ResponseError::UnknownTopicOrPartition.code() {
            return Err(LogError::new(Recovery::MissingTopic, format!("topic `{topic}` does not exist")));
        }
        check(answer.error_code, None, subject)?;
        let mut leaders = vec![None; answer.partitions.len()];
        for partition in &answer.partitions {
            if let Some(leader) = leaders.get_mut(partition.partition_index as usize) {
                *leader = brokers.get(&partition.leader_id.0).map(|address| (address.clone(), partition.leader_epoch));
            }
        }
        Ok(Arc::new(Self { id: TopicId(answer.topic_id.into_bytes()), leaders }))
    }

    /// Whether `answer` has a higher leader epoch for any partition.
    pub fn is_behind(&self, answer: &MetadataResponseTopic) -> bool {
        answer.partitions.iter().any(|partition| {
            let leader = self.leaders.get(partition.partition_index as usize).and_then(Option::as_ref);
            leader.is_some_and(|(_, epoch)| *epoch < partition.leader_epoch)
        })
    }

    pub fn partitions(&self) -> u32 {
        self.leaders.len() as u32
    }

    pub fn leader(self: &Arc<Self>, partition: &Partition) -> Result<Leader> {
        let error = match self.leaders.get(partition.index as usize) {
            Some(Some((address, epoch))) => {
                return Ok(Leader { address: address.clone(), epoch: *epoch, route: self.clone() });
            }
            Some(None) => retry(format!("{partition} has no leader")),
            None => LogError::new(Recovery::MissingTopic, format!("{partition} does not exist")),
        };
        Err(error.in_topic(&partition.topic))
    }
}
