//! The operators that a topology's steps compile to, and the graph that runs them within one task.
//!
//! A task pushes each record through the [`Graph`] depth first, and the record is borrowed all the way. Between runs of
//! records, the task carries watermarks through the graph, which closes windows and fires timers. Operators do no I/O:
//! they change their state and append to the task's [`Outbox`], and the task commits both together.
//!
//! An operator holds only scratch space and what it can rebuild from its state, so after an edit or a discarded epoch
//! the task simply replaces the operator. Every operator has three duties:
//!
//! - Find every error in a record before changing state for that record, so that a skipped record leaves no trace.
//! - Never pass on a watermark that is later than a result still to come, or that result would be late downstream.
//! - Make the output depend on no hash order and no wall clock, so that a replay gives the same output.
//!
//! A *stream* carries events, which never change. A *table* carries changes to rows: a record with a key replaces that
//! key's row, and a null value deletes the row.
//!
//! The first byte of a key in a step's state is a **tag**, which fixes the type of the value. Each step numbers its own
//! tags from 0. These are reserved in every state: 249 for `follow`, 250 for `handover`, 251 for `reorder`, 252 for `floor`, 253 for
//! `backfill` and 254 for [`Timers`](crate::state::Timers).

pub mod aggregate;
mod backfill;
mod by_topic;
pub mod call;
mod changes;
mod context;
pub mod dead_letter;
mod dedupe;
mod expiry_scan;
mod failure;
mod field_order;
mod filter;
mod flat_map;
mod floor;
mod fold;
mod follow;
mod generator;
mod graph;
pub mod handover;
pub mod join;
mod key_by;
mod keyed;
mod labelled;
mod log;
pub mod lookup;
mod map;
mod outbox;
mod pass;
mod policy;
pub mod publisher;
mod queryable;
mod record;
mod reorder;
pub mod repartition;
mod request;
mod resend;
mod route;
pub mod rows;
pub mod scan;
mod set_fields;
mod set_headers;
mod sink;
mod source;
mod source_watermark;
mod staging;
mod stored;
pub mod table;
mod tap;

pub use changes::Changes;
pub use context::{Counters, InputPosition, OperatorContext, TaskContext};
pub use dedupe::Dedupe;
pub use failure::{OperatorError, StopReason, TaskFailure};
pub use field_order::{FieldOrder, KeyExpr};
pub use filter::Filter;
pub use flat_map::FlatMap;
pub use fold::{Fold, FoldSpec};
pub use follow::{ClosedBranch, CoveredBefore, FollowControl, NodeLimit, OldJoin, OldSessions};
pub use generator::Generator;
pub use graph::{Graph, NodeId, OrderUse, RowConsumer, Wiring};
pub use key_by::KeyBy;
pub use keyed::Rekey;
pub use labelled::{Label, Labelled};
pub use log::Log;
pub use map::Map;
pub use outbox::Outbox;
pub use pass::PassThrough;
pub use policy::{LATE_MESSAGE, Policy};
pub use record::{FilterMemo, Record, RowChange};
pub use reorder::{Reorder, ReorderControl};
pub use request::{Reply, Request};
pub use resend::{Rescannable, ScanContext, ScanRoute};
pub use route::{Route, RouteSpec};
pub use set_fields::SetFields;
pub use set_headers::SetHeaders;
pub use sink::Sink;
pub use source::{Source, SourceSpec};
pub use tap::{Sample, Tap, Taps};

use crate::format::Projection;
use anabranch_types::{Millis, OrderKey};
use queryable::QueryableState;

/// Which of an operator's inputs a record arrives on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Port(pub u8);

/// One node of a stage's graph. A plan holds an unused prototype, and each task runs a clone of that prototype.
pub trait Operator: CloneOperator + Send + Sync {
    /// Called once by the planner, from the last operator to the first. Takes what the downstream operators need, and
    /// returns what this operator needs from upstream.
    fn prepare(&mut self, after: Needs) -> Needs;

    /// Asks the operator to sort the fields of the keys that it computes. The planner calls this if a later step groups
    /// or matches records by those keys.
    fn order_key_fields(&mut self) {}

    /// Loads what the operator needs from its state. The task calls this before the first record or watermark.
    fn open(&mut self, _cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        Ok(())
    }

    /// Processes one record.
    fn push(&mut self, port: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError>;

    /// Does the work that the operator's watermark has made due, such as closing windows. Each result spends some of
    /// the slice's quota, and the operator must return once the quota has run out.
    fn advance(&mut self, cx: &mut OperatorContext<'_>) -> Result<Advance, OperatorError> {
        Ok(Advance { output_watermark: cx.watermark().time, done: true })
    }

    /// The earliest time of any result that still waits for the watermark. While the input is idle, downstream
    /// watermarks stop at this time, so that the result is not late when it comes.
    fn earliest_result(&mut self, _cx: &mut OperatorContext<'_>) -> Result<Option<Millis>, OperatorError> {
        Ok(None)
    }

    /// Learns that a row is **retired**: its window has closed, so the row will never change again. `row` has the row's
    /// key and the window's last instant.
    ///
    /// The default passes the notice on. An operator must override it if it stores something for the row, or if its
    /// output is not that row.
    fn retire(&mut self, _port: Port, row: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        cx.retire(row)
    }

    /// Emits the records that the operator has buffered in order to merge them. Called at least before each seal, and
    /// after the upstream operators have flushed.
    fn flush(&mut self, _cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        Ok(())
    }

    /// Writes to the state what the operator has kept only in memory. Called before each seal, after the last flush.
    fn save(&mut self, _cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        Ok(())
    }

    /// A lower bound on the order keys of the records that the operator has taken and not yet passed on. None if there
    /// are no such records.
    fn held(&self) -> Option<OrderKey> {
        None
    }

    /// For a rebuild: the `from` and `first_waiting` of the step's [`OpenWork`](anabranch_types::OpenWork), if its
    /// watermark alone does not tell which results it has emitted.
    fn open_work(&mut self, _cx: &mut OperatorContext<'_>) -> Result<Option<(Millis, Option<Millis>)>, OperatorError> {
        Ok(None)
    }

    /// Whether the operator writes each record to a topic that it picks for that record.
    fn picks_topics(&self) -> bool {
        false
    }

    /// What the operator does with a record's key. This is a hint for prefetching, and only affects speed.
    fn key_use(&self) -> KeyUse<'_> {
        KeyUse::Other
    }

    /// The view of the operator's state for interactive queries, if the state has rows to show.
    fn queryable(&self) -> Option<&dyn QueryableState> {
        None
    }

    /// Access to the operator's state for a [`handover`], if that state can move to other keys.
    fn movable(&mut self) -> Option<&mut dyn handover::MovableState> {
        None
    }

    /// Access to the operator's rows for the scan of a rebuild, if it stores any.
    fn rescannable(&mut self) -> Option<&mut dyn Rescannable> {
        None
    }

    /// The wall-clock time at which the operator wants a flush even if no record comes.
    fn flush_at(&self) -> Option<Millis> {
        None
    }
}

/// What an operator does with a record's key. With this, a task prefetches the state of its next records into the CPU
/// cache.
pub enum KeyUse<'a> {
    /// Every record goes on with its key unchanged.
    Keeps,
    /// The operator is likely to look in its state for this prefix followed by the record's key.
    Finds(&'a [u8]),
    Other,
}

/// What downstream operators need of the records and watermarks that reach them.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// The parts of the value that should be quick to read. Others can still be read, by decoding again.
    pub fields: Projection,
    /// Whether they use event time. Watermarks must then be sent across repartitions.
    pub time: bool,
    /// Whether they rely on each key being in the partition that its hash names. A source must then check each key.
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

/// Clones an operator behind a trait object, which `Clone` cannot do.
pub trait CloneOperator {
    fn fork(&self) -> Box<dyn Operator>;
}

impl<T: Operator + Clone + 'static> CloneOperator for T {
    fn fork(&self) -> Box<dyn Operator> {
        Box::new(self.clone())
    }
}

/// The outcome of [`Operator::advance`].
pub struct Advance {
    /// The event time that downstream operators may rely on.
    pub output_watermark: Millis,
    /// False if the slice's quota ran out before all due work was done.
    pub done: bool,
}
