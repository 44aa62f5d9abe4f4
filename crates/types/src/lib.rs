//! The types that every other crate shares: ids, layouts, progress and record batches.
//!
//! Nothing here reads a clock or uses the network, and only [`encoding::read_to_string`] reads a file. Whatever can be
//! serialized is stored or exchanged, and postcard encodes fields by position: adding, removing or reordering a field
//! changes a format.

pub mod batch;
mod description;
mod diff;
mod digest;
pub mod encoding;
mod format_level;
mod id;
mod judge;
mod layout;
mod logic;
mod order;
mod partitioner;
mod position;
mod progress;
mod publisher;
mod rebuild;
mod redrive;
mod storage;
mod switch_facts;
mod timestamps;
mod topics;
pub mod varint;
mod watermark;

pub use description::{AccumulatorCall, Accumulators, Description};
pub use diff::{LayoutDiff, SizedLayout};
pub use digest::digest_of;
pub use format_level::FormatLevel;
pub use id::{LayoutId, LogicDigest, Name, Offset, Partition, ProcessId, Revision, TaskId, Topic, TopicId};
pub use judge::{
    EditKind, Mixture, Refusal, ReplayFacts, Request, RetainedFacts, Verdict, Version, judge, refuse_copy,
};
pub use layout::{Input, Layout, Sizing, StageLayout, StateSignature};
pub use logic::{FieldLogic, Logic, OnEdit, OutputLogic, StepInput, StepLogic, TimeSpan};
pub use order::OrderKey;
pub use partitioner::partition_for;
pub use position::{Position, ResetTo};
pub use progress::{CatchUp, OpenWork, Progress};
pub use publisher::{PublishCounts, RowScan, publisher_id};
pub use rebuild::{Duty, RebuildDuty, RebuildScope};
pub use redrive::DeadLetterOffsets;
pub use storage::Storage;
pub use switch_facts::{Closing, Downstream, EventRoute, StepTiming, SwitchFacts, WindowShape};
pub use timestamps::{NO_TIMESTAMP, NO_TIMESTAMP_MESSAGE, TimestampTracker, WatermarkMove};
pub use topics::{InternalTopics, RecordRules, Retention, TopicInfo, TopologyTopics};
pub use watermark::Watermark;

/// A time in milliseconds since the Unix epoch, or a span of milliseconds.
pub type Millis = i64;
