//! The product on real brokers. `tests/kafka/run` starts them.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking too")]
#![allow(missing_docs, clippy::new_without_default, reason = "shared helpers are public, as no crate uses them all")]

mod access;
mod appends;
mod chaos;
mod cluster;
mod commands;
#[path = "../product/counting.rs"]
pub mod counting;
mod failover;
mod formats;
#[path = "../product/groups.rs"]
mod groups;
mod history;
mod lag;
#[path = "../product/process.rs"]
pub mod process;
mod rebuilds;
#[path = "../product/sandbox.rs"]
pub mod sandbox;
mod security;
pub mod support;
mod topics;
