//! Places in a partition that a log can look up.

use serde::{Deserialize, Serialize};

use crate::Millis;

/// A place in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    Earliest,
    /// The high watermark, open transactions included. Reading up to it sees every commit that has been decided.
    End,
    /// Where a reader of only new records begins: the end, or else the first record of the oldest open transaction,
    /// which may yet commit.
    Latest,
    /// The first record with at least this timestamp, or the end.
    Time(Millis),
}

/// Where a topology's sources begin after a reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ResetTo {
    /// At the first record that each partition still has.
    Earliest,
    /// After the last record.
    Latest,
    /// At the first record with at least this timestamp, in milliseconds since the Unix epoch.
    Time(Millis),
}

impl From<ResetTo> for Position {
    fn from(reset: ResetTo) -> Self {
        match reset {
            ResetTo::Earliest => Self::Earliest,
            ResetTo::Latest => Self::Latest,
            ResetTo::Time(time) => Self::Time(time),
        }
    }
}
