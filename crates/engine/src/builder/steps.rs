//! The steps that have options. Each `new` takes those that are required.

use std::time::Duration;

use serde_json::{Value, json};

use super::millis;

/// The step `aggregate`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Aggregate(pub(super) Value);

impl Aggregate {
    /// Groups by the record's key, with no window and no fields.
    pub fn new(id: &str) -> Self {
        Self(json!({"id": id}))
    }

    /// Adds a field to the result: an expression over calls such as `count()` and `sum(value.total)`.
    pub fn field(mut self, name: &str, expression: &str) -> Self {
        self.0["fields"][name] = expression.into();
        self
    }

    options! {
        /// Groups by an expression, or by a map of them whose fields go into the result.
        by(group: impl Into<Value>) => "by": group;
        /// Cuts each group into windows.
        window(window: Window) => "window": window.0;
        /// Gives one event when a window closes, in place of a row for each change.
        emit_final() => "emit": "final";
        /// Deletes a group once the watermark is this far past its newest input.
        ttl(age: Duration) => "ttl": millis(age);
    }
}

/// The `window` of an [`Aggregate`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Window(Value);

impl Window {
    /// Windows that follow one another.
    pub fn tumbling(size: Duration) -> Self {
        Self(json!({"tumbling": millis(size)}))
    }

    /// Windows that overlap: one starts at each multiple of `every`.
    pub fn hopping(size: Duration, every: Duration) -> Self {
        Self(json!({"hopping": millis(size), "every": millis(every)}))
    }

    /// A window for each run of records that are at most `gap` apart.
    pub fn session(gap: Duration) -> Self {
        Self(json!({"session": millis(gap)}))
    }

    /// A window that ends at each record.
    pub fn sliding(size: Duration) -> Self {
        Self(json!({"sliding": millis(size)}))
    }

    options! {
        /// How long a window waits for records that are out of order.
        grace(wait: Duration) => "grace": millis(wait);
        /// Aligns the windows to local time in a zone such as `Europe/Paris`.
        zone(name: &str) => "zone": name;
    }
}

/// The step `lookup`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Lookup(pub(super) Value);

impl Lookup {
    /// Adds the latest row of `table` that has the record's key as `field`, and drops a record that has none.
    pub fn new(table: &str, field: &str) -> Self {
        Self(json!({"table": table, "as": field}))
    }

    options! {
        /// Names the step, in place of the table's name.
        id(id: &str) => "id": id;
        /// An expression for the row's key.
        key(expression: &str) => "key": expression;
        /// Keeps a record that has no row, with the field null.
        left() => "kind": "left";
        /// Sees the row as it was at the event's time, for which the table keeps this much history.
        at_event_time(history: Duration) => "at": json!({"event_time": millis(history)});
    }
}

/// The step `join`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Join(pub(super) Value);

impl Join {
    /// Adds as `field` each event of the source or flow `with` that has the same key, and is at most `before` earlier
    /// or `after` later.
    pub fn new(id: &str, with: &str, field: &str, before: Duration, after: Duration) -> Self {
        Self(json!({"id": id, "with": with, "as": field, "within": {"before": millis(before), "after": millis(after)}}))
    }

    options! {
        /// An expression for the join key of this flow's events.
        key(expression: &str) => "key": expression;
        /// An expression for the join key of the other side's events.
        with_key(expression: &str) => "with_key": expression;
        /// How far out of order an event may be.
        grace(wait: Duration) => "grace": millis(wait);
        /// Also emits this flow's unmatched events.
        left() => "kind": "left";
        /// Also emits the unmatched events of both sides.
        outer() => "kind": "outer";
    }
}

/// The step `dedupe`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Dedupe(pub(super) Value);

impl Dedupe {
    /// Drops an event if one with the same key passed at most `within` away in time.
    pub fn new(id: &str, within: Duration) -> Self {
        Self(json!({"id": id, "within": millis(within)}))
    }

    options! {
        /// Compares an expression, or a map of them, in place of the key.
        by(group: impl Into<Value>) => "by": group;
    }
}

/// The step `fold`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Fold(pub(super) Value);

impl Fold {
    /// For each event, replaces its key's state with the shape `update`, which sees `state`, and adds that as `field`.
    pub fn new(id: &str, update: impl Into<Value>, field: &str) -> Self {
        Self(json!({"id": id, "update": update.into(), "as": field}))
    }

    options! {
        /// Keeps the state by an expression, or a map of them, in place of the key.
        by(group: impl Into<Value>) => "by": group;
        /// The shape that a state begins as, in place of null.
        start(shape: impl Into<Value>) => "start": shape;
        /// Deletes a state once the watermark is more than this past its newest event.
        timeout(silence: Duration) => "timeout": millis(silence);
        /// The shape to emit then. It sees `key` and `state`.
        on_timeout(shape: impl Into<Value>) => "on_timeout": shape;
    }
}

/// The step `call`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Call(pub(super) Value);

impl Call {
    /// Runs the processor that is registered under this name.
    pub fn new(processor: &str) -> Self {
        Self(json!({"processor": processor}))
    }

    options! {
        /// Names the step's state, and so gives the processor a store and timers.
        id(id: &str) => "id": id;
        /// The processor's settings: data, not expressions.
        with(settings: impl Into<Value>) => "with": settings;
    }
}
