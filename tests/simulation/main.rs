//! The tests that need several layers at once, and no process or socket. A seed replays any of them.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking too")]

mod aggregates;
mod cases;
mod cluster;
mod compatibility;
mod fuzzing;
mod judging;
mod shuffle;
mod tasks;
