//! A stateful, exactly-once stream processor whose unit is the named topology.

pub mod builder;
pub mod client;
mod clock;
mod cluster;
mod definition;
mod error;
mod expr;
pub mod extension;
mod format;
pub mod http;
pub mod input;
mod instance;
#[allow(missing_docs, reason = "only `raw` shows it")]
mod log;
#[allow(missing_docs, reason = "only `raw` shows it")]
mod model;
mod operator;
mod plan;
#[allow(missing_docs, reason = "only `raw` shows it")]
mod record;
mod registry;
mod runtime;
mod server;
mod state;
mod task;
pub mod testing;
mod tls;
mod watch;

pub use client::{InputRecord, Location, OutputRecord};

pub use cluster::ResetTo;
pub use definition::{Diagnostic, Document, Variables, json_schema};
pub use error::{Error, ErrorKind};
pub use expr::{ExpressionError, evaluate};
pub use instance::{Added, Instance, InstanceBuilder, Outcome, Query, Row, Rows};
pub use log::kafka::{KafkaConfig, KafkaConfigError};
pub use plan::{EditPlan, Fate, Graph, GraphEdge, GraphNode, StepPlan, Topology};
pub use registry::{RegistryConfig, RegistryError, SchemaRegistry};
pub use runtime::{Event, EventKind, Rejected, Status, StepStatus, TaskRole, TaskState, TaskStatus};
pub use runtime::{TopologyState, TopologyStatus};

/// The Kafka client as the engine uses it, for `benches/floor.rs`. It is no part of the API.
#[doc(hidden)]
pub mod raw {
    pub use crate::log::kafka::Kafka;
    pub use crate::log::{Fetch, Log, Position, TopicKind, TopicSpec};
    pub use crate::model::{Offset, Partition, Topic};
    pub use crate::record::batch::{Batch, BatchWriter, Chunk, Compression};
}

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct LibraryManual;
