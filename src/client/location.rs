//! Which log to use.

use std::path::PathBuf;
use std::sync::Arc;

use anabranch_log::embedded::{self, Embedded};
use anabranch_log::kafka::{Kafka, KafkaConfig};
use anabranch_log::{self as log, Log};

/// Where the topics are.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Location {
    /// The embedded log in this data directory, which is created if it is missing.
    Embedded(PathBuf),
    /// A Kafka cluster.
    Kafka(KafkaConfig),
}

impl Location {
    /// Runs `action` once this process has no transaction open on any embedded log, and begins none until it returns.
    /// It blocks the thread meanwhile.
    ///
    /// A process that is suspended in the middle of a write stops all others that use the log. So a program that handles
    /// Ctrl-Z suspends itself inside `action`, as the `anabranch` command does.
    pub fn between_embedded_transactions<T>(action: impl FnOnce() -> T) -> T {
        embedded::between_transactions(action)
    }

    pub(crate) async fn connect(&self) -> log::Result<Arc<dyn Log>> {
        match self {
            Self::Embedded(data_dir) => Ok(Embedded::open(data_dir)?),
            Self::Kafka(config) => Ok(Kafka::connect(config).await?),
        }
    }
}
