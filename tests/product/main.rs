//! Tests of the product as its users meet it, through the real binary. They share one crate, so they link once.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking too")]

mod cluster;
mod commands;
mod contexts;
mod counting;
mod data_files;
mod files;
mod folder;
mod formats;
mod groups;
mod http;
mod isolation;
mod library;
#[cfg(target_os = "linux")]
mod names;
mod on_call;
mod ordering;
mod process;
mod records;
mod registry;
mod reports;
mod sandbox;
mod steering;
mod tables;
mod top;
