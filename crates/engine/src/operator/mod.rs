//! The steps, one to a file, and the graph that runs them.
//!
//! A record is pushed through the graph depth first, borrowed all the way. An operator holds only scratch space and
//! what it can work out again from its state, so an edit or a discarded epoch just replaces it. Three duties:
//!
//! - It finds every fault of a record before it changes state for that record.
//! - It passes on no watermark later than a result that it may still emit.
//! - Its output depends on no hash order and no wall clock.
//!
//! The first byte of a key in a step's state fixes the type of its value. Each step numbers its own from 0, and these
//! are taken in every state: 250 by `handover`, 251 by `reorder`, 252 by `floor`, 253 by `refill` and 254 by
//! [`Timers`](crate::state::Timers).

pub mod aggregate;
mod browse;
mod by_topic;
pub mod call;
mod changes;
mod context;
mod dedupe;
mod failure;
mod field_order;
mod filter;
mod flat_map;
mod floor;
mod fold;
mod generator;
mod graph;
pub mod handover;
pub mod join;
mod key_by;
mod keyed;
mod log;
pub mod lookup;
mod map;
mod outbox;
mod pass;
mod policy;
mod record;
mod refill;
mod reorder;
pub mod repartition;
mod route;
pub mod rows;
mod scan;
mod set_fields;
mod set_headers;
mod sink;
mod source;
mod source_watermark;
mod stored;
mod sweep;
pub mod table;
mod tap;

pub use changes::Changes;
pub use context::{Context, Counters, Reading, Workspace};
pub use dedupe::Dedupe;
pub use failure::{Failure, Fault};
pub use field_order::{FieldOrder, KeyExpr};
pub use filter::Filter;
pub use flat_map::FlatMap;
pub use fold::{Fold, FoldSpec};
pub use generator::Generator;
pub use graph::{Consumer, Graph, NodeId, OrderUse, Wiring};
pub use key_by::KeyBy;
pub use keyed::Rekey;
pub use log::Log;
pub use map::Map;
pub use outbox::Outbox;
pub use pass::Pass;
pub use policy::Policy;
pub use record::{Record, Row, RowMemo};
pub use reorder::{Reorder, ReorderControl};
pub use route::{Route, RouteSpec};
pub use set_fields::SetFields;
pub use set_headers::SetHeaders;
pub use sink::Sink;
pub use source::{Source, SourceSpec};
pub use tap::{Sample, Tap, Taps};

use crate::format::Projection;
use anabranch_types::{Millis, OrderKey};
use browse::Browse;

/// Which of an operator's inputs a record arrives on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Port(pub u8);

/// One step. A plan holds it unused, and each task runs a clone.
pub trait Operator: Fork + Send + Sync {
    /// Called once by the planner, from the last step to the first: learns what the steps after it need, and says
    /// what it needs of those before.
    fn prepare(&mut self, after: Needs) -> Needs;

    /// Called by the planner if a later step groups or matches records by the key that this one computes.
    fn order_key_fields(&mut self) {}

    /// Reads what it needs from its state, before anything else is called.
    fn open(&mut self, _cx: &mut Context<'_>) -> Result<(), Fault> {
        Ok(())
    }

    /// Takes one record.
    fn push(&mut self, port: Port, record: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault>;

    /// Does what the step's watermark has made due, taking one turn for each result while turns are left.
    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Advance, Fault> {
        Ok(Advance { passed: cx.watermark().time, done: true })
    }

    /// No result that waits for its watermark is before this time. Idleness takes the steps after it no further.
    fn earliest_result(&mut self, _cx: &mut Context<'_>) -> Result<Option<Millis>, Fault> {
        Ok(None)
    }

    /// Learns that a row will not change again, since its window has closed. `row` has its key and the window's last
    /// instant. A step that keeps something for the row, or whose output is not that row, must not just pass this on.
    fn retire(&mut self, _port: Port, row: &Record<'_>, cx: &mut Context<'_>) -> Result<(), Fault> {
        cx.retire(row)
    }

    /// Emits all that it has held back to merge. Called at least before each seal, after the steps before it.
    fn flush(&mut self, _cx: &mut Context<'_>) -> Result<(), Fault> {
        Ok(())
    }

    /// Writes to its state what it has kept only in memory. Called before each seal, after the last flush.
    fn save(&mut self, _cx: &mut Context<'_>) -> Result<(), Fault> {
        Ok(())
    }

    /// No record that it has taken and is yet to pass on has a lower order key, if it holds any.
    fn held(&self) -> Option<OrderKey> {
        None
    }

    /// What it does with a record's key. Only speed depends on this.
    fn key_use(&self) -> KeyUse<'_> {
        KeyUse::Other
    }

    /// What queries see of its state, if that holds anything of interest.
    fn browse(&self) -> Option<&dyn Browse> {
        None
    }

    /// Its state, if that can move to other keys.
    fn movable(&mut self) -> Option<&mut dyn handover::Movable> {
        None
    }

    /// The wall-clock time at which it wants a flush even if no record comes.
    fn flush_at(&self) -> Option<Millis> {
        None
    }
}

/// Lets a task bring the state of its next records into the processor's cache before their turn.
pub enum KeyUse<'a> {
    /// Every record goes on under its key.
    Keeps,
    /// It is likely to find these bytes and then the key in its state.
    Finds(&'a [u8]),
    Other,
}

/// What some steps need of the records and watermarks that reach them.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// The parts of the value that should be quick to read. Others can still be read, by decoding again.
    pub fields: Projection,
    /// Watermarks, which must then cross repartitions.
    pub time: bool,
    /// That each key is in its own partition, which a source must then check.
    pub placement: bool,
}

impl Needs {
    /// These needs, and `fields` too.
    pub fn reading(mut self, fields: &Projection) -> Self {
        self.fields.merge(fields);
        self
    }

    /// These needs, as seen from before a step that replaces the value.
    pub fn of_another_value(self) -> Self {
        Self { fields: Projection::default(), ..self }
    }

    /// The needs of two branches.
    pub fn and(self, other: &Self) -> Self {
        Self {
            time: self.time || other.time,
            placement: self.placement || other.placement,
            ..self.reading(&other.fields)
        }
    }
}

/// Clones a boxed operator.
pub trait Fork {
    fn fork(&self) -> Box<dyn Operator>;
}

impl<T: Operator + Clone + 'static> Fork for T {
    fn fork(&self) -> Box<dyn Operator> {
        Box::new(self.clone())
    }
}

/// How far an operator has followed its watermark.
pub struct Advance {
    /// The time that the steps after it may rely on.
    pub passed: Millis,
    /// False if it ran out of turns.
    pub done: bool,
}
