//! The whole path of a record, from a topology's definition to the task that runs it.
//!
//! A [`definition`] is compiled into a [`plan`]. A [`task`] runs one partition of one of the plan's stages: it decodes
//! records with a [`mod@format`], and passes them through [`operator`]s, which evaluate [`expr`]essions and keep [`state`].
//! A task does no I/O but to its store. All this is one crate so that the compiler can inline across it.

// The build with all features finds what nothing uses.
#![cfg_attr(not(all(feature = "avro", feature = "protobuf")), allow(dead_code, unused_imports))]

pub mod builder;
pub mod definition;
pub mod expr;
pub mod format;
pub mod input;
pub mod operator;
pub mod plan;
pub mod record;
pub mod rig;
pub mod state;
pub mod task;
