//! A log's errors, sorted by what the caller must do next.

use anabranch_types::Topic;

/// A failed request to the log.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct LogError {
    pub recovery: Recovery,
    /// The topic at fault, when there is one. It tells a worker which of its tasks a refused write belongs to.
    pub topic: Option<Topic>,
    /// Says where the error happened and why. It never holds a secret.
    pub message: String,
}

/// What a caller can do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// Nothing was changed, and the same request may work later: the broker is away, or the disk is full.
    Retry,
    /// The group is in another generation. The member keeps its id, and must join and sync again.
    Rejoin,
    /// The member was removed from its group, or the writer was replaced or timed out.
    Fenced,
    /// A later member has joined with this member's instance id. This member must stop, or the two would fence each
    /// other in turn.
    Replaced,
    /// A commit may or may not have happened. Open a new writer, then read back.
    Unknown,
    /// The topic or partition does not exist.
    MissingTopic,
    /// The offset is before the partition's start or past its end.
    OutOfRange,
    /// The request will fail until someone changes something: a denied access, a batch that is too large, a bad
    /// setting, damaged data or a format from a newer release.
    Refused,
}

impl LogError {
    pub fn new(recovery: Recovery, message: impl Into<String>) -> Self {
        Self { recovery, topic: None, message: message.into() }
    }

    /// The refusal to give an internal topic a retention.
    pub(super) fn internal_retention(topic: &Topic) -> Self {
        let message = format!("topic `{topic}` is internal, and a retention would lose an application's state");
        Self::new(Recovery::Refused, message).in_topic(topic)
    }

    pub fn in_topic(self, topic: &Topic) -> Self {
        Self { topic: Some(topic.clone()), ..self }
    }
}
