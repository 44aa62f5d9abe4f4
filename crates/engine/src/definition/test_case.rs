//! The `tests` of a topology file.

use super::{At, Json, Located, Variables};
use anabranch_types::{Millis, Name, Topic};

/// One test.
#[derive(Clone, Debug)]
pub struct TestCase {
    pub name: String,
    pub at: At,
    /// For a test with `vars`: the overrides to parse the document with again, those already in force included.
    /// The test's own `${name}` references have been replaced with them.
    pub variables: Option<Variables>,
    pub input: Vec<TestInput>,
    pub close_windows: bool,
    pub expectation: Expectation,
}

/// A record to feed in.
#[derive(Clone, Debug)]
pub struct TestInput {
    pub at: At,
    /// A source or table of the definition.
    pub source: Name,
    /// Converted to text as a computed key is, so `7` and `"7"` are the same. `None` if absent or null.
    pub key: Option<String>,
    /// `Payload::Null` if absent.
    pub value: Payload,
    /// The previous record's time, unless the file gives one.
    pub time: Millis,
    pub headers: Vec<Header>,
}

/// A header's name and text. Null is a header with no value in an input, and no such header in an expectation.
pub type Header = (String, Option<String>);

/// The value of a record in a test.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Payload {
    /// A tombstone.
    Null,
    /// `value`, to be encoded in the topic's format. Never `null`.
    Value(Json),
    /// `raw`: the bytes themselves.
    Raw(String),
}

/// What must happen for a test to pass.
#[derive(Clone, Debug)]
pub enum Expectation {
    /// `expect`. Whether the definition writes these topics is for the test runner to check: a stale test must not
    /// keep a topology from running.
    Output { topics: Vec<(Located<Topic>, Vec<ExpectedRecord>)>, any_order: bool, latest_only: bool },
    /// `expect_error`: a task stops with a message that contains this.
    Error(String),
}

/// A record that must come out. A part that is `None` is not compared.
#[derive(Clone, Debug)]
pub struct ExpectedRecord {
    pub at: At,
    /// `Some(None)` expects no key.
    pub key: Option<Option<String>>,
    pub value: Option<Payload>,
    pub time: Option<Millis>,
    /// Only these headers are compared.
    pub headers: Vec<Header>,
}
