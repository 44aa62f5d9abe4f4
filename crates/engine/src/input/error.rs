//! What is wrong with a data file, and where.

use std::fmt;

/// A fault in a data file, or a warning about one. Shown as `orders.csv:12: ...`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InputError {
    /// The name that the reader was given.
    pub file: String,
    /// From 1. `None` when the fault is in the file as a whole.
    pub line: Option<u64>,
    /// The cause and, where there is one, the way out.
    pub message: String,
}

impl fmt::Display for InputError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}: {}", self.file, self.message),
            None => write!(f, "{}: {}", self.file, self.message),
        }
    }
}

impl std::error::Error for InputError {}

/// An [`InputError`] before it has the file's name.
#[derive(Debug)]
pub(super) struct FileFault {
    line: Option<u64>,
    message: String,
    /// The advice in two wordings: for a command's flags, and for the options of a file table.
    advice: Option<(String, String)>,
}

impl FileFault {
    pub fn at(line: u64, message: impl Into<String>) -> Self {
        Self { line: Some(line), message: message.into(), advice: None }
    }

    pub fn whole(message: impl Into<String>) -> Self {
        Self { line: None, message: message.into(), advice: None }
    }

    pub fn advising(self, with_flags: impl Into<String>, without: impl Into<String>) -> Self {
        Self { advice: Some((with_flags.into(), without.into())), ..self }
    }

    pub fn in_file(self, file: &str, has_flags: bool) -> InputError {
        let message = match self.advice {
            Some((with_flags, without)) => {
                format!("{}; {}", self.message, if has_flags { with_flags } else { without })
            }
            None => self.message,
        };
        InputError { file: file.to_owned(), line: self.line, message }
    }
}

/// The start of the first line of `text`, short enough to quote in a message.
pub(super) fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 40;
    let mut chars = text.chars().take_while(|c| !['\r', '\n'].contains(c));
    let mut shown: String = chars.by_ref().take(MAX_CHARS).collect();
    if chars.next().is_some() {
        shown.push_str("...");
    }
    shown
}
