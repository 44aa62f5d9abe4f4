//! Something that is wrong with a file, or worth telling of it.

use std::fmt::Display;
use std::path::Path;

use anabranch::{Diagnostic, Document};
use serde::Serialize;

use super::excerpt;
use super::failure::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
    Notice,
}

#[derive(Clone, Debug, Serialize)]
pub struct Problem {
    pub severity: Severity,
    #[serde(skip)]
    pub file: String,
    /// From 1, as is the column. Neither is set if the problem is with the file as a whole.
    pub line: Option<u32>,
    pub column: Option<u32>,
    /// Without the place.
    pub message: String,
    /// For people: with the place, and the line itself.
    #[serde(skip)]
    pub shown: String,
}

impl Problem {
    /// An error with a whole file or folder. `message` names it.
    pub fn with(path: &Path, message: impl Display) -> Self {
        let (file, message) = (path.display().to_string(), message.to_string());
        Self { severity: Severity::Error, file, line: None, column: None, shown: message.clone(), message }
    }

    pub fn unreadable(path: &Path, error: &std::io::Error) -> Self {
        Self::with(path, format!("cannot read {}: {error}", path.display()))
    }

    /// An error at a place in `document`.
    pub fn at(found: &Diagnostic, document: &Document) -> Self {
        Self::placed(document, (found.line, found.column), &found.message, found)
    }

    /// The same, where `headline` is the message with its place.
    pub fn placed(document: &Document, (line, column): (u32, u32), message: &str, headline: impl Display) -> Self {
        let text = document.text.replace("\r\n", "\n").replace('\r', "\n");
        Self {
            severity: Severity::Error,
            file: document.file.clone(),
            line: Some(line),
            column: Some(column),
            message: message.to_owned(),
            shown: format!("{headline}{}", excerpt::point_at(&text, line as usize, column as usize)),
        }
    }

    pub fn of_severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self::Failed(problem.shown)
    }
}
