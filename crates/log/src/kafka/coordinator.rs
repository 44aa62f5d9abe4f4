//! Requests to the broker that coordinates a group or a transactional id, wherever it has moved.

use std::fmt;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FindCoordinatorRequest;

use super::cluster::Cluster;
use super::codes::{Reaction, check, reaction};
use super::naming::partition_named;
use super::net::{Address, Api, Connection, Pool, RequestOptions, address, text};
use crate::Result;
use anabranch_types::Partition;

/// The client's handle to one coordinator. It finds the broker, and finds it again after a transient error.
#[derive(Clone)]
pub struct Coordinator {
    cluster: Arc<Cluster>,
    pool: Arc<Pool>,
    pub key: CoordinatorKey,
    address: Option<Address>,
    /// Set when a request's outcome is unknown: it may have taken effect, or may yet. Only the owner clears this flag.
    pub in_doubt: bool,
    /// How many requests got no reply.
    pub unanswered: u64,
}

/// What a coordinator is responsible for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CoordinatorKey {
    Group(String),
    Transaction(String),
}

/// The code that decides what to do about a response, and the partition that it is about, if any.
pub type ResponseStatus = (i16, Option<Partition>);

impl Coordinator {
    pub fn new(cluster: &Arc<Cluster>, pool: &Arc<Pool>, key: CoordinatorKey) -> Self {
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
        self.cluster.metadata_client.rotate_metadata_broker();
    }

    /// Repeats `request` after transient errors, and returns the first final response, whether it is a success or not.
    /// `status` extracts the error code from a response.
    pub async fn call<R: Api>(
        &mut self,
        options: RequestOptions,
        request: &R,
        status: impl Fn(&R::Response) -> ResponseStatus,
    ) -> Result<R::Response> {
        let mut retry_budget = self.cluster.retry_budget();
        loop {
            let connection = match self.connection().await {
                Ok(connection) => connection,
                Err(error) => {
                    retry_budget.pause(error).await?;
                    continue;
                }
            };
            let error = match connection.send_with(options, request).await {
                Err(error) => {
                    self.unanswered += 1;
                    error
                }
                Ok(response) => {
                    let (code, partition) = status(&response);
                    let error = match (reaction(code), check(code, None, &self.key)) {
                        (None | Some(Reaction::Fail(_)), _) | (_, Ok(())) => return Ok(response),
                        (Some(Reaction::Wait), Err(error)) => {
                            retry_budget.pause_briefly(error).await?;
                            continue;
                        }
                        (Some(Reaction::Reroute), Err(error)) => error,
                    };
                    // Only the metadata can tell whether the topic was deleted, which would end the retries.
                    match partition.filter(|_| code == ResponseError::UnknownTopicOrPartition.code()) {
                        Some(partition) => self.cluster.look_up_leader(&partition).await.err().unwrap_or(error),
                        None => error,
                    }
                }
            };
            self.in_doubt = true;
            self.forget();
            retry_budget.pause(error).await?;
        }
    }

    /// Like [`Self::call`], but a response with an error code becomes an `Err`.
    pub async fn require<R: Api>(
        &mut self,
        action: &str,
        options: RequestOptions,
        request: &R,
        status: impl Fn(&R::Response) -> ResponseStatus,
    ) -> Result<R::Response> {
        let response = self.call(options, request, &status).await?;
        self.check_status(action, status(&response))?;
        Ok(response)
    }

    /// Turns an error code into an error that says "cannot `action`".
    pub fn check_status(&self, action: &str, status: ResponseStatus) -> Result<()> {
        match status {
            (code, Some(partition)) if code == ResponseError::TopicAuthorizationFailed.code() => {
                check(code, None, format_args!("cannot {action} {} for {partition}", self.key))
                    .map_err(|error| error.in_topic(&partition.topic))
            }
            (code, _) => check(code, None, format_args!("cannot {action} {}", self.key)),
        }
    }

    async fn find(&self) -> Result<Address> {
        let (key_type, key) = match &self.key {
            CoordinatorKey::Group(group) => (0, group),
            CoordinatorKey::Transaction(id) => (1, id),
        };
        let request = FindCoordinatorRequest::default().with_key_type(key_type).with_key(text(key));
        let response = self.cluster.metadata_client.ask_any(&request).await?;
        check(response.error_code, None, format_args!("cannot find the coordinator of {}", self.key))?;
        Ok(address(&response.host, response.port))
    }
}

/// The status of a response that has an error code for each partition.
pub fn first_error<'a>(answers: impl IntoIterator<Item = (&'a str, i32, i16)>) -> ResponseStatus {
    // When one partition is refused, the others are marked as not attempted.
    let skipped = ResponseError::OperationNotAttempted.code();
    let failed = answers.into_iter().filter(|(.., code)| *code != 0).min_by_key(|(.., code)| *code == skipped);
    failed.map_or((0, None), |(topic, index, code)| (code, Some(partition_named(topic, index))))
}

impl fmt::Display for CoordinatorKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Group(group) => write!(f, "group `{group}`"),
            Self::Transaction(id) => write!(f, "transactional id `{id}`"),
        }
    }
}
