//! Positions in a file, and messages about them.

use std::fmt;
use std::ops::Deref;

use serde::Serialize;

/// A position in a topology file. Both numbers start at 1, and columns count characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct At {
    pub line: u32,
    pub column: u32,
}

impl At {
    /// The first character of a file.
    pub const START: Self = Self { line: 1, column: 1 };

    /// The position after `text`, if `text` starts here.
    pub(super) fn after(self, text: &str) -> Self {
        let mut at = self;
        let mut previous = ' ';
        for character in text.chars() {
            match character {
                '\n' if previous == '\r' => {}
                '\n' | '\r' => at = Self { line: at.line + 1, column: 1 },
                _ => at.column += 1,
            }
            previous = character;
        }
        at
    }

    pub(super) fn mistake(self, message: impl Into<String>) -> Mistake {
        Mistake { at: self, message: message.into() }
    }
}

/// A [`Diagnostic`] that does not know its file yet.
#[derive(Debug)]
pub(super) struct Mistake {
    pub at: At,
    pub message: String,
}

pub(super) type Result<T> = std::result::Result<T, Mistake>;

/// A value with the position at which it was written. It compares and serializes as the value alone.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(transparent)]
pub struct Located<T> {
    pub value: T,
    #[serde(skip)]
    pub at: At,
}

impl<T> Deref for Located<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: PartialEq> PartialEq for Located<T> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl<T: fmt::Display> fmt::Display for Located<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}

/// A mistake in a topology file, shown as ``broken.yaml:4:9: unknown step `fitler`; did you mean `filter`?``.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnostic {
    /// The file's name, unless the topology was given as text.
    pub file: Option<String>,
    /// The line, counted from 1.
    pub line: u32,
    /// The column in characters, counted from 1.
    pub column: u32,
    /// What is wrong, without the position.
    pub message: String,
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.file {
            Some(file) => write!(f, "{file}:{}:{}: {}", self.line, self.column, self.message),
            None => write!(f, "line {}, column {}: {}", self.line, self.column, self.message),
        }
    }
}

impl std::error::Error for Diagnostic {}
