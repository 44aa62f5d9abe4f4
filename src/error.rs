//! Why a call on an instance failed.

use crate::http::{FileText, Replaces};
use anabranch_engine::definition::Diagnostic;
use anabranch_log::LogError;
use anabranch_types::Name;

/// A call that failed. Its text names the place and the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    diagnostic: Option<Box<Diagnostic>>,
    /// The files that are not what a save expected.
    pub(crate) conflicts: Vec<FileText>,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, a name or a definition is wrong.
    Invalid,
    /// There is no topology of that name.
    NotFound,
    /// The name is taken, or belongs to a file or a call other than this one.
    Conflict,
    /// It would lose state, or the cluster cannot do it as things stand.
    Refused,
    /// The embedded log or Kafka cannot be used.
    Log,
    /// A directory, a file or a port cannot be used.
    Io,
    /// Some input could not be processed.
    Unfinished,
    /// No instance can answer just now, as while a task restores.
    Unavailable,
    /// The instance has stopped.
    Stopped,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), diagnostic: None, conflicts: Vec::new() }
    }

    pub(crate) fn stopped() -> Self {
        Self::new(ErrorKind::Stopped, "the instance has stopped")
    }

    pub(crate) fn not_found(name: &Name) -> Self {
        Self::new(ErrorKind::NotFound, format!("there is no topology `{name}`"))
    }

    /// `action` completes "cannot ...".
    pub(crate) fn io(action: impl std::fmt::Display, cause: impl std::fmt::Display) -> Self {
        Self::new(ErrorKind::Io, format!("cannot {action}: {cause}"))
    }

    /// Fails if any of the `files` of `name` is not what `replaces` expects. A deletion has no `new` text.
    pub(crate) fn unless_expected(
        name: &str,
        replaces: &Replaces,
        files: &[FileText],
        new: Option<&[u8]>,
    ) -> Result<(), Self> {
        let conflicts = replaces.conflicts(files, new);
        let Some(FileText { file, text, .. }) = conflicts.first() else { return Ok(()) };
        let instances = conflicts.iter().map(|file| file.instance.as_str()).collect::<Vec<_>>().join(", ");
        let cause = match (replaces, text) {
            (_, None) => format!("`{name}` has been removed"),
            (Replaces::Nothing, _) => format!("`{name}` exists already, as {file} on {instances}"),
            _ => format!("{file} on {instances} is not the text that you meant to replace"),
        };
        Err(Self { conflicts, ..Self::new(ErrorKind::Conflict, format!("{cause}. Nothing was changed")) })
    }

    /// What kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The mistake in a definition, if that is the cause.
    pub fn diagnostic(&self) -> Option<&Diagnostic> {
        self.diagnostic.as_deref()
    }
}

impl From<Diagnostic> for Error {
    fn from(diagnostic: Diagnostic) -> Self {
        let error = Self::new(ErrorKind::Invalid, diagnostic.to_string());
        Self { diagnostic: Some(diagnostic.into()), ..error }
    }
}

impl From<LogError> for Error {
    fn from(error: LogError) -> Self {
        Self::new(ErrorKind::Log, error.message)
    }
}
