//! Flows, their stateless steps and their outputs.

use serde_json::{Map, Value, json};

use super::{Aggregate, Call, Dedupe, Fold, Format, Join, KeyFormat, Lookup};
use anabranch_types::Retention;

/// Records from somewhere, through steps in the order of the calls, to any number of outputs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Flow(pub(super) Value);

/// An output of a flow. A topic's name converts into one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sink(Value);

impl Flow {
    /// Reads the source, table or flow called `name`.
    pub fn from(name: &str) -> Self {
        Self::merge([name])
    }

    /// Reads the events of several sources or flows.
    pub fn merge(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(json!({"from": list(names)}))
    }

    /// Keeps the records for which the expression is true.
    pub fn filter(self, condition: &str) -> Self {
        self.step("filter", condition)
    }

    /// Replaces the value with a shape.
    pub fn map(self, shape: impl Into<Value>) -> Self {
        self.step("map", shape)
    }

    /// Adds or replaces fields, each with a shape that sees the old value.
    pub fn set(self, fields: impl IntoIterator<Item = (impl Into<String>, impl Into<Value>)>) -> Self {
        self.step("set", map(fields))
    }

    /// Removes fields.
    pub fn drop(self, fields: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.step("drop", list(fields))
    }

    /// Makes an event of each item of the list that the expression gives.
    pub fn flat_map(self, list: &str) -> Self {
        self.step("flat_map", list)
    }

    /// Replaces the key with what the expression gives.
    pub fn key_by(self, key: &str) -> Self {
        self.step("key_by", key)
    }

    /// Sets headers to what their expressions give, and removes those for which that is null.
    pub fn set_headers(self, headers: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        self.step("set_headers", map(headers.into_iter().map(|(name, value)| (name, Into::<String>::into(value)))))
    }

    /// Prints a shape, and passes the record on.
    pub fn log(self, shape: impl Into<Value>) -> Self {
        self.step("log", shape)
    }

    /// Turns rows into events.
    pub fn changes(self) -> Self {
        self.push("steps", "changes".into())
    }

    /// Groups records, and computes fields over each group.
    pub fn aggregate(self, step: Aggregate) -> Self {
        self.step("aggregate", step.0)
    }

    /// Adds a table's row to each record.
    pub fn lookup(self, step: Lookup) -> Self {
        self.step("lookup", step.0)
    }

    /// Pairs each event with those of another stream that are close in time.
    pub fn join(self, step: Join) -> Self {
        self.step("join", step.0)
    }

    /// Drops repeated events.
    pub fn dedupe(self, step: Dedupe) -> Self {
        self.step("dedupe", step.0)
    }

    /// Keeps a state for each key, and adds it to each event.
    pub fn fold(self, step: Fold) -> Self {
        self.step("fold", step.0)
    }

    /// Runs a [`Processor`](crate::operator::call::Processor).
    pub fn call(self, step: Call) -> Self {
        self.step("call", step.0)
    }

    /// Writes what leaves the last step to one more output.
    pub fn to(self, sink: impl Into<Sink>) -> Self {
        self.push("to", sink.into().0)
    }

    fn step(self, kind: &str, options: impl Into<Value>) -> Self {
        self.push("steps", json!({kind: options.into()}))
    }

    fn push(mut self, list: &str, item: Value) -> Self {
        match &mut self.0[list] {
            Value::Array(items) => items.push(item),
            none => *none = json!([item]),
        }
        self
    }
}

impl Sink {
    /// Writes to `topic`, which is created if it is missing.
    pub fn topic(topic: &str) -> Self {
        Self(json!({"topic": topic}))
    }

    /// Writes each record to the topic that the expression gives, which must exist and match the pattern `allow`.
    pub fn topic_from(expression: &str, allow: &str) -> Self {
        Self(json!({"topic_from": expression, "allow": allow}))
    }

    options! {
        /// How values are written.
        format(format: Format) => "format": json!(format);
        /// How keys are written.
        key_format(format: KeyFormat) => "key_format": json!(format);
        /// How many partitions a missing topic is created with.
        partitions(count: u32) => "partitions": count;
        /// How long the topic keeps a record: a `Duration`, or [`Retention::Forever`]. One that exists is only ever
        /// made to keep them longer.
        retention(retention: impl Into<Retention>) => "retention": Into::<Retention>::into(retention).to_string();
    }
}

impl From<&str> for Sink {
    fn from(topic: &str) -> Self {
        Self::topic(topic)
    }
}

fn list(items: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}

fn map(entries: impl IntoIterator<Item = (impl Into<String>, impl Into<Value>)>) -> Map<String, Value> {
    entries.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}
