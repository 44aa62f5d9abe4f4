//! Runs a topology in memory, on the tasks that an instance runs. It needs no broker, disk or runtime.
//!
//! Every topic has one partition, the wall clock stands still, and so no partition is ever idle. Any topic that a
//! `topic_from` allows is taken to exist.

mod cases;
mod compare;
mod driver;
#[cfg(test)]
mod tests;

pub use cases::{TestOutcome, run_tests};
pub use driver::{Driver, DriverError};
