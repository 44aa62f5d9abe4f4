//! What an operator can ask of the world outside its task.
//!
//! Operators do no I/O. One that needs something from outside returns
//! [`OperatorError::Blocked`](super::OperatorError::Blocked) with a [`Request`]. The task then stops before the record,
//! and processes that record again once its caller has brought the [`Reply`].

use std::fmt;

use crate::format::Answer;
use crate::record::SchemaRequest;
use anabranch_types::{Topic, TopicInfo};

/// What a blocked task needs in order to go on. `Display` names it, as in "waits for schema 17".
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// A schema, or a schema's id, from the Schema Registry.
    Schema(SchemaRequest),
    /// The description of a topic that `topic_from` has picked.
    Topic(Topic),
}

/// The answer to a [`Request`]. It repeats the question, so that a task can ignore a reply that it no longer needs.
pub enum Reply {
    Schema(SchemaRequest, Answer),
    /// Has `None` if the topic does not exist.
    Topic(Topic, Option<TopicInfo>),
}

impl Reply {
    /// Whether this is the reply to `request`.
    pub fn answers(&self, request: &Request) -> bool {
        match self {
            Self::Schema(asked, _) => matches!(request, Request::Schema(needed) if needed == asked),
            Self::Topic(asked, _) => matches!(request, Request::Topic(needed) if needed == asked),
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Schema(request) => request.fmt(f),
            Self::Topic(topic) => write!(f, "the description of topic `{topic}`"),
        }
    }
}
