//! The whole path of a record, from a topology's definition to the task that runs it.
//!
//! A [`definition`] is compiled into a [`plan`]. A [`task`] runs one partition of one of the plan's stages: it decodes
//! records with a [`mod@format`], and passes them through [`operator`]s, which evaluate [`expr`]essions and keep
//! [`state`]. A task does no I/O except on its local store, so [`in_memory`] can run a whole topology without a log or
//! a cluster.
//!
//! To follow a record, start at [`task`] and go on to [`operator`]. All this is one crate so that the compiler can
//! inline across it.

// The build with all features finds what nothing uses.
#![cfg_attr(not(all(feature = "avro", feature = "protobuf")), allow(dead_code, unused_imports))]

pub mod builder;
pub mod definition;
pub mod expr;
pub mod format;
pub mod in_memory;
pub mod input;
pub mod operator;
pub mod plan;
pub mod record;
pub mod state;
pub mod task;
