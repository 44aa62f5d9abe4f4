//! What [`Instance::diff`](crate::Instance::diff) is asked, and what it answers.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How much of each topic a diff reads. A topic that feeds a lookup's table is always read whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DiffRange {
    /// This many of the latest records, over all its partitions. The default is 10,000.
    Last(u64),
    /// Every record that the topic still has.
    All,
}

impl DiffRange {
    pub(super) const DEFAULT_RECORDS: u64 = 10_000;
}

impl Default for DiffRange {
    fn default() -> Self {
        Self::Last(Self::DEFAULT_RECORDS)
    }
}

/// How the output of an edited topology differs from that of the running version, on the same input.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Diff {
    /// The topology's name.
    pub name: String,
    /// What was read, by topic.
    pub inputs: BTreeMap<String, DiffInput>,
    /// What would be written differently, by topic.
    pub outputs: BTreeMap<String, OutputDiff>,
    /// The records on which the edited version would fail.
    pub failures: DiffFailures,
    /// What a reader must know to interpret the counts.
    pub notes: Vec<String>,
}

/// What a diff read of one topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct DiffInput {
    /// How many records.
    pub records: u64,
    /// Whether those are all that it has.
    pub whole: bool,
}

/// The difference in one output. Events are compared one by one, and rows as they stand at the end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct OutputDiff {
    /// Whether the counts are of rows, and not of events.
    pub rows: bool,
    /// Only the edited version writes these.
    pub added: u64,
    /// Both versions write these, with different contents.
    pub changed: u64,
    /// Only the running version writes these.
    pub dropped: u64,
    /// Both versions write these alike.
    pub same: u64,
    /// Up to three of each kind of difference.
    pub examples: Vec<DiffExample>,
}

/// One event or row that differs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct DiffExample {
    /// `added`, `changed` or `dropped`.
    pub change: String,
    /// Its key, as text.
    pub key: Option<String>,
    /// An event's time, in milliseconds since the Unix epoch. It tells the windows of one key apart.
    pub time: Option<i64>,
    /// The record that it was made from, as `TOPIC/PARTITION@OFFSET`, if that is known.
    pub input: Option<String>,
    /// The first 20 fields that differ.
    pub fields: Vec<FieldDiff>,
}

/// One field of an example. Its values are JSON text, cut at 300 characters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct FieldDiff {
    /// Such as `value.customer.city`, `headers.trace`, `key` or `time`.
    pub field: String,
    /// What the running version writes, unless it has no such field.
    pub old: Option<String>,
    /// What the edited version writes, unless it has no such field.
    pub new: Option<String>,
}

/// The failures of the edited version. A diff passes over each, whatever the topology's `errors` says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct DiffFailures {
    /// How often it fails.
    pub count: u64,
    /// How many of those failures are on records that the running version processes.
    pub new: u64,
    /// How many of the running version's failures are on records that the edited version processes.
    pub fixed: u64,
    /// Whether the first failure would stop a task, as it does under `errors: fail`.
    pub stops: bool,
    /// Up to five, the new ones first.
    pub examples: Vec<FailedRecord>,
}

/// A record on which the edited version would fail.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct FailedRecord {
    /// The input record as `TOPIC/PARTITION@OFFSET`, unless the failure comes after a repartition.
    pub input: Option<String>,
    /// The flow, the step and the cause.
    pub message: String,
    /// The record's key, as text.
    pub key: Option<String>,
    /// The record's value, cut at 300 characters.
    pub value: Option<String>,
}
