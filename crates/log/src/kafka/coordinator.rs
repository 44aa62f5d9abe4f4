//! Requests to the broker that coordinates a group or a transactional id, wherever it has moved.

use std::fmt;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FindCoordinatorRequest;

use super::cluster::Cluster;
use super::codes::{Reaction, check, reaction};
use super::naming::partition_named;
use super::net::{Address, Api, Connection, Pool, Terms, address, text};
use crate::Result;
use anabranch_types::Partition;

#[derive(Clone)]
pub struct Coordinator {
    cluster: Arc<Cluster>,
    pool: Arc<Pool>,
    pub key: Key,
    address: Option<Address>,
    /// Set when a request's fate is unknown: it may have taken effect, or may yet. Only the owner clears it.
    pub in_doubt: bool,
    /// How many requests got no reply.
    pub unanswered: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    Group(String),
    Transaction(String),
}

/// The code that decides what to do about a response, and the partition that it is about, if any.
pub type Verdict = (i16, Option<Partition>);

impl Coordinator {
    pub fn new(cluster: &Arc<Cluster>, pool: &Arc<Pool>, key: Key) -> Self {
        Self { cluster: cluster.clone(), pool: pool.clone(), key, address: None, in_doubt: false, unanswered: 0 }
    }

    /// One attempt to reach the coordinator.
    pub async fn connection(&mut self) -> Result<Connection> {
        let address = match self.address.take() {
            Some(address) => address,
            None => self.find().await?,
        };
        let connection = self.pool.get(&address).await?;
        self.address = Some(address);
        Ok(connection)
    }

    fn forget(&mut self) {
        self.address = None;
        self.cluster.directory.doubt_informant();
    }

    /// Repeats `request` while things are in motion, and gives the first response that is final, good or bad.
    pub async fn call<R: Api>(
        &mut self,
        terms: Terms,
        request: &R,
        verdict: impl Fn(&R::Response) -> Verdict,
    ) -> Result<R::Response> {
        let mut patience = self.cluster.patience();
        loop {
            let connection = match self.connection().await {
                Ok(connection) => connection,
                Err(error) => {
                    patience.pause(error).await?;
                    continue;
                }
            };
            let error = match connection.send_on(terms, request).await {
                Err(error) => {
                    self.unanswered += 1;
                    error
                }
                Ok(response) => {
                    let (code, partition) = verdict(&response);
                    let error = match (reaction(code), check(code, None, &self.key)) {
                        (None | Some(Reaction::Report(_)), _) | (_, Ok(())) => return Ok(response),
                        (Some(Reaction::Wait), Err(error)) => {
                            patience.pause_briefly(error).await?;
                            continue;
                        }
                        (Some(Reaction::Reroute), Err(error)) => error,
                    };
                    match partition.filter(|_| code == ResponseError::UnknownTopicOrPartition.code()) {
                        Some(partition) => self.cluster.look_up_leader(&partition).await.err().unwrap_or(error),
                        None => error,
                    }
                }
            };
            self.in_doubt = true;
            self.forget();
            patience.pause(error).await?;
        }
    }

    /// Like [`Self::call`], where any code is an error.
    pub async fn require<R: Api>(
        &mut self,
        action: &str,
        terms: Terms,
        request: &R,
        verdict: impl Fn(&R::Response) -> Verdict,
    ) -> Result<R::Response> {
        let response = self.call(terms, request, &verdict).await?;
        self.judge(action, verdict(&response))?;
        Ok(response)
    }

    pub fn judge(&self, action: &str, verdict: Verdict) -> Result<()> {
        match verdict {
            (code, Some(partition)) if code == ResponseError::TopicAuthorizationFailed.code() => {
                check(code, None, format_args!("cannot {action} {} for {partition}", self.key))
                    .map_err(|error| error.in_topic(&partition.topic))
            }
            (code, _) => check(code, None, format_args!("cannot {action} {}", self.key)),
        }
    }

    async fn find(&self) -> Result<Address> {
        let (key_type, key) = match &self.key {
            Key::Group(group) => (0, group),
            Key::Transaction(id) => (1, id),
        };
        let request = FindCoordinatorRequest::default().with_key_type(key_type).with_key(text(key));
        let response = self.cluster.directory.ask_any(&request).await?;
        check(response.error_code, None, format_args!("cannot find the coordinator of {}", self.key))?;
        Ok(address(&response.host, response.port))
    }
}

/// The verdict of a response that answers partition by partition.
pub fn first_error<'a>(answers: impl IntoIterator<Item = (&'a str, i32, i16)>) -> Verdict {
    // When one partition is refused, the others are marked as not attempted.
    let skipped = ResponseError::OperationNotAttempted.code();
    let failed = answers.into_iter().filter(|(.., code)| *code != 0).min_by_key(|(.., code)| *code == skipped);
    failed.map_or((0, None), |(topic, index, code)| (code, Some(partition_named(topic, index))))
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Group(group) => write!(f, "group `{group}`"),
            Self::Transaction(id) => write!(f, "transactional id `{id}`"),
        }
    }
}
