//! Rust code for topologies to use: functions in expressions, and processors in `call` steps.
//!
//! Gather them in [`Extensions`], and give that to whatever compiles the topology.
//!
//! # A function
//!
//! ```
//! use anabranch::extension::Extensions;
//! use anabranch::{InputRecord, Topology, testing::Driver};
//!
//! let extensions = Extensions::new()
//!     .function("is_loopback", |address: std::net::IpAddr| Ok(address.is_loopback()))
//!     .function("bit", |flags: u64, at: u8| Ok(flags.checked_shr(at.into()).ok_or("no such bit")? & 1));
//! let file = "{name: probes, sources: {hits: {topic: hits}},
//!              flows: {f: {from: hits, steps: [map: [is_loopback(value), 'bit(6, 1)']], to: out}}}";
//!
//! let mut driver = Driver::new(&Topology::from_yaml_with(file, &extensions)?)?;
//! driver.push("hits", &InputRecord { value: Some(br#""::1""#.to_vec()), ..InputRecord::default() })?;
//! assert_eq!(driver.take_output()[0].value.as_deref(), Some(&b"[true,1]"[..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # A processor
//!
//! ```
//! use anabranch::extension::{Context, Error, Event, Extensions, Processor};
//! use anabranch::{Topology, testing::run_tests};
//!
//! /// Holds a key's events back for a while, and then emits them as one list.
//! #[derive(serde::Deserialize)]
//! struct Bundle {
//!     wait_ms: i64,
//! }
//!
//! impl Processor for Bundle {
//!     fn process(&self, event: &Event<'_>, cx: &mut Context<'_>) -> Result<(), Error> {
//!         let mut held: Vec<String> = cx.get("held")?.unwrap_or_default();
//!         if held.is_empty() {
//!             cx.set_timer(cx.time() + self.wait_ms)?;
//!         }
//!         held.push(event.value()?);
//!         cx.put("held", &held)
//!     }
//!
//!     fn on_timer(&self, cx: &mut Context<'_>) -> Result<(), Error> {
//!         let held: Option<Vec<String>> = cx.get("held")?;
//!         cx.delete("held")?;
//!         cx.emit(&held)
//!     }
//! }
//!
//! let extensions = Extensions::new().processor("bundle", |bundle: Bundle| Ok(bundle));
//! let file = "
//! name: digests
//! sources: {notes: {topic: notes}}
//! flows:
//!   digests: {from: notes, steps: [call: {processor: bundle, id: held, with: {wait_ms: 100}}], to: digests}
//! tests:
//!   - name: bundles what comes in time
//!     input: [{key: ann, value: a, time: 0}, {key: ann, value: b, time: 100}, {key: ann, value: c, time: 101}]
//!     expect: {digests: [{value: [a, b], time: 100}, {value: [c], time: 201}]}";
//! assert_eq!(run_tests(&Topology::from_yaml_with(file, &extensions)?)[0].failure, None);
//! # Ok::<(), Error>(())
//! ```

pub use anabranch_engine::operator::call::{Error, Event, Processor, ProcessorContext as Context};
pub use anabranch_engine::plan::{Extensions, Function};
