//! Builds a [`Topology`](crate::Topology) in Rust.
//!
//! Each method stands for a key of a topology file, with the same meaning and default. It has the key's name, or one
//! for the value that it sets: `emit_final` is `emit: final`. A built topology goes through the same checks as a file,
//! and gets the same layout and revision, so one can take over the other's state.
//!
//! Expressions are text. A shape is an expression, a number, or a `serde_json::json!` map or list of shapes.
//!
//! ```
//! use std::time::Duration;
//!
//! use anabranch::builder::{Aggregate, Flow, Source, Window};
//! use anabranch::{InputRecord, Topology, testing::Driver};
//!
//! let hourly = Aggregate::new("by_country")
//!     .by("value.country")
//!     .window(Window::tumbling(Duration::from_secs(3600)))
//!     .emit_final()
//!     .field("revenue", "sum(value.total)");
//! let topology = Topology::builder("revenue")
//!     .var("minimum", 10)
//!     .source("orders", Source::topic("orders"))
//!     .flow(
//!         "hourly",
//!         Flow::from("orders").filter("value.total >= vars.minimum").aggregate(hourly).map("value.revenue").to("revenue"),
//!     )
//!     .build()?;
//!
//! let mut driver = Driver::new(&topology)?;
//! for total in [30, 5, 12] {
//!     let order = format!(r#"{{"country": "FR", "total": {total}}}"#);
//!     driver.push("orders", &InputRecord { value: Some(order.into()), ..InputRecord::default() })?;
//! }
//! driver.finish()?;
//! assert_eq!(driver.take_output()[0].value.as_deref(), Some(&b"42"[..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub use anabranch_engine::builder::*;
