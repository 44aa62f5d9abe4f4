//! Where a task's records come from, and where its output goes.
//!
//! A task does no I/O. Its worker reads for it from a [`Source`], and commits each of its epochs to a [`Sink`]:
//!
//! ```text
//! Source::fetch ──> task ──> Sink::write ──> Sink::commit ──> Source::release
//! ```
//!
//! Processing is exactly once because of one promise from each side. A source can be read again from any offset that
//! it still has. A sink commits an epoch's output together with the input offsets that produced it, or commits
//! neither. So after a crash, a task resumes from the committed offsets and repeats only work that nobody has seen.
//!
//! [`TopicSource`] and [`TopicSink`] implement the traits for the topics of a [`Log`](anabranch_log::Log). A generator
//! is not a `Source`: its records are computed inside the task from their offsets, with nothing to fetch.
//!
//! Both traits move whole batches, so there is one dynamic call for a fetch or a commit, and none for a record. Their
//! errors are the log's, whose [`Recovery`](anabranch_log::Recovery) tells the caller what to do next.

mod sink;
mod source;
mod topic;

pub use sink::{Sink, TaskEpoch};
pub use source::{CommittedPosition, Source};
pub use topic::{ProgressEncoder, TopicSink, TopicSinkConfig, TopicSource};
