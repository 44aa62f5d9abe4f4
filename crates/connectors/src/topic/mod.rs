//! The source and the sink for the topics of a log, whether that is Kafka or the embedded log.

mod sink;
mod source;
#[cfg(test)]
mod tests;

pub use sink::{ProgressEncoder, TopicSink, TopicSinkConfig};
pub use source::TopicSource;
