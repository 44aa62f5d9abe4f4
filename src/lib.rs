//! A stateful, exactly-once stream processor whose topologies are added, edited and removed while it runs.
//!
//! A [`Topology`] says what to read, compute and write. An [`Instance`] runs any number of them, on Kafka or on an
//! embedded log, and shares their tasks with the other instances of its application.
//!
//! ```
//! use anabranch::{Instance, Query, Topology};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let data_dir = tempfile::tempdir()?;
//! let visits = Topology::from_yaml(
//!     r#"
//! name: visits
//! sources:
//!   views: {generate: {every: 1ms, count: 3, value: {page: "'home'"}}}
//! flows:
//!   counted:
//!     from: views
//!     steps: [aggregate: {id: per_page, by: value.page, fields: {views: count()}}]
//!     to: view-counts"#,
//! )?;
//! let instance = Instance::builder("shop").embedded(data_dir.path()).start().await?;
//! instance.add_named_topology(visits).await?;
//! instance.until_idle().await?;
//!
//! let page = instance.query("visits", "per_page", Query::key("home")).await?;
//! assert_eq!(page.rows[0].value.get(), r#"{"views":3}"#);
//! instance.shutdown().await?;
//! # Ok(()) }
//! ```
//!
//! # Features
//!
//! All of these are on by default. With `default-features = false`, topologies still run on Kafka and on the embedded
//! log, with every step and with the formats JSON, CSV, text and bytes.
//!
//! | Feature | Adds | Without it |
//! |---|---|---|
//! | `cli` | The `anabranch` command, and `web` | There is only the library. |
//! | `web` | The web page, and `server` | `GET /` finds nothing. |
//! | `server` | The HTTP API: [`InstanceBuilder::listen`] | Other instances cannot query this one's state. |
//! | `avro`, `protobuf` | That format | A topology that uses it is rejected. |
//!
//! # Compatibility
//!
//! Later releases add fields and variants to what is marked `#[non_exhaustive]`. To make such a struct, start from its
//! `new` or `default`, and set its fields. The only other crates in this API are `serde`, `serde_json` and `tokio`,
//! each at version 1. The implementations of `schemars::JsonSchema` are there to make `/openapi.json`, and are no part
//! of the API.

#![warn(missing_docs)]
// The build with all features finds what nothing uses.
#![cfg_attr(not(all(feature = "avro", feature = "protobuf", feature = "server")), allow(dead_code, unused_imports))]

pub mod builder;
pub mod client;
mod error;
pub mod extension;
pub mod http;
pub mod input;
mod instance;
#[cfg(feature = "server")]
mod server;
pub mod testing;
mod watch;

pub use anabranch_coordination::ResetTo;
pub use anabranch_engine::definition::{Diagnostic, Document, UnusedOverride, Variables, json_schema};
pub use anabranch_engine::expr::{ExpressionError, evaluate};
pub use anabranch_engine::plan::{EditCase, EditPlan, Fate, Graph, GraphEdge, GraphNode, StepPlan, Topology};
pub use anabranch_log::kafka::{KafkaConfig, KafkaConfigError};
pub use anabranch_runtime::registry::{RegistryConfig, RegistryError, SchemaRegistry};
pub use anabranch_runtime::{Attention, AttentionKind, InputSample, MeasureHistory, Measures};
pub use anabranch_runtime::{Event, EventKind, Events, Rejected, Status, StepStatus, TaskRole, TaskState, TaskStatus};
pub use anabranch_runtime::{RebuildOutcome, RebuildPhase, RebuildStatus, TopologyState, TopologyStatus};
pub use client::{InputRecord, Location, OutputRecord};
pub use error::{Error, ErrorKind};
pub use instance::{Added, Instance, InstanceBuilder, Outcome, Query, Row, Rows};
pub use instance::{Diff, DiffExample, DiffFailures, DiffInput, DiffRange, FailedRecord, FieldDiff, OutputDiff};
pub use instance::{History, HistoryEntry, LeftLetters, Redrive, ResetInput, ResetOutput, ResetPlan};

/// The Kafka client as the engine uses it, for `benches/floor.rs`. It is no part of the API.
#[cfg(feature = "unstable-raw")]
#[doc(hidden)]
pub mod raw {
    pub use anabranch_log::kafka::Kafka;
    pub use anabranch_log::{Fetch, Log, Position, TopicKind, TopicSpec};
    pub use anabranch_types::batch::{Batch, BatchWriter, Chunk, Compression};
    pub use anabranch_types::{Offset, Partition, Topic};
}

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct LibraryManual;
