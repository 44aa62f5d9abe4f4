//! Why a value cannot be read, computed or written.

use std::fmt;

use super::SchemaRequest;

/// A problem with one record's data. One pointer wide, so that results on the hot path stay small.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValueError(Box<Cause>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Cause {
    message: String,
    kind: CauseKind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum CauseKind {
    Invalid,
    Missing,
    NeedsSchema(SchemaRequest),
}

impl ValueError {
    /// An error with this message.
    #[cold]
    pub fn new(message: impl Into<String>) -> Self {
        Self(Box::new(Cause { message: message.into(), kind: CauseKind::Invalid }))
    }

    /// An error that says that a field or item is not there, which `coalesce` forgives.
    #[cold]
    pub fn missing(message: impl Into<String>) -> Self {
        Self(Box::new(Cause { message: message.into(), kind: CauseKind::Missing }))
    }

    /// A codec's way to say that the value is not at fault, and can be tried again once the Schema Registry has
    /// answered `request`. In a task, this blocks the task before the error policy can apply.
    #[cold]
    pub fn needs_schema(request: SchemaRequest) -> Self {
        let message = format!("{request} has not been fetched from the Schema Registry");
        Self(Box::new(Cause { message, kind: CauseKind::NeedsSchema(request) }))
    }

    /// The request given to [`ValueError::needs_schema`].
    pub fn needed_schema(&self) -> Option<&SchemaRequest> {
        match &self.0.kind {
            CauseKind::NeedsSchema(request) => Some(request),
            CauseKind::Invalid | CauseKind::Missing => None,
        }
    }

    /// The same error, with `place` before its message.
    #[cold]
    pub fn within(mut self, place: &str) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }

    /// Whether this came from [`ValueError::missing`].
    pub fn is_missing(&self) -> bool {
        matches!(self.0.kind, CauseKind::Missing)
    }
}

impl fmt::Display for ValueError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for ValueError {}

/// The start of `text` in quotes, short enough for a message.
pub fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
