//! Why a client's call failed.

use anabranch_log::{LogError, Recovery};

/// Why a call of a [`Client`](super::Client) failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    /// A name, a partition or a setting that cannot be used, or a record that its topic refuses for its key or time.
    #[error("{0}")]
    Invalid(String),
    /// The named topic does not exist.
    #[error("topic `{0}` does not exist")]
    MissingTopic(String),
    /// One record is larger than its topic accepts. The producer can go on without it.
    #[error("{0}")]
    TooLarge(String),
    /// A commit got no answer, so either all of its records were written or none.
    #[error("{0}; either all of the records were written or none, so look before sending them again")]
    Uncertain(String),
    /// The log could not be reached, or refused.
    #[error("{0}")]
    Log(String),
}

impl ClientError {
    pub(crate) fn of_commit(error: LogError) -> Self {
        if error.recovery == Recovery::Unknown { Self::Uncertain(error.message) } else { error.into() }
    }
}

impl From<LogError> for ClientError {
    fn from(error: LogError) -> Self {
        Self::Log(error.message)
    }
}
