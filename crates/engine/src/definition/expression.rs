//! Expressions, shapes and literal data, as the file gives them.

use std::fmt;

use serde::Serialize;

use super::{At, Document, yaml};

/// The text of a CEL expression, not yet checked, and never blank. If the file has a YAML number, boolean or null
/// here, this is the CEL for that value. Use
/// [`Definition::expression_diagnostic`](super::Definition::expression_diagnostic) to point inside it.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct Expression {
    pub text: String,
    #[serde(skip)]
    pub at: At,
}

impl Expression {
    /// Where byte `offset` of the text stands in the file.
    ///
    /// YAML folds white space and adds quotes and escapes, but keeps the other characters in order, so the two texts
    /// are walked side by side. Gives `None` after an escape such as `\u00e9`, whose character is not in the file.
    pub(super) fn locate(&self, offset: usize, document: &Document) -> Option<At> {
        let written = document.text_from(self.at)?;
        let mut rest = yaml::skip_properties(written);
        if rest.starts_with(['|', '>']) {
            rest = &rest[rest.find(['\r', '\n'])?..];
        } else {
            rest = rest.strip_prefix(['"', '\'']).unwrap_or(rest);
        }
        for (index, wanted) in self.text.char_indices().filter(|(_, character)| !character.is_whitespace()) {
            // Look a few characters ahead, to step over a backslash or a doubled quote.
            let visible = rest.char_indices().filter(|(_, character)| !character.is_whitespace());
            let (skipped, _) = visible.take(4).find(|(_, character)| *character == wanted)?;
            rest = &rest[skipped..];
            if index >= offset {
                break;
            }
            rest = &rest[wanted.len_utf8()..];
        }
        Some(self.at.after(&written[..written.len() - rest.len()]))
    }

    /// Advice on writing this as a string literal, if it is only words, as in `status: on hold`.
    pub(super) fn quoting_hint(&self) -> Option<String> {
        const NAMES: [&str; 7] = ["key", "value", "timestamp", "headers", "vars", "source", "state"];
        let text = self.text.trim();
        let is_wordy = |character: char| character.is_alphanumeric() || " _-".contains(character);
        let is_words = text.len() <= 64 && text.chars().all(is_wordy);
        let starts_with_name = text.split([' ', '-']).next().is_some_and(|word| NAMES.contains(&word));
        (is_words && !starts_with_name).then(|| format!("if it is meant as text, quote it twice: \"'{text}'\""))
    }
}

/// A value to build for each record.
#[derive(Clone, Debug, Serialize)]
pub enum Shape {
    Expression(Expression),
    /// A YAML number, boolean or null, which stands for itself.
    Literal(Json),
    /// Fields in the file's order, with distinct names. A `.` in a name is just a character.
    Map(Vec<Field<Shape>>),
    List(Vec<Shape>),
}

impl Shape {
    pub(super) fn is_null(&self) -> bool {
        matches!(self, Self::Literal(json) if json.as_str() == "null")
    }
}

/// One entry of a map whose names the author chooses.
#[derive(Clone, Debug, Serialize)]
pub struct Field<T, N = String> {
    pub name: N,
    /// Where the name is.
    #[serde(skip)]
    pub at: At,
    pub value: T,
}

/// A field such as `a.b`, split at its dots. It has at least one part, and no empty one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct FieldPath(pub Vec<String>);

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("."))
    }
}

/// Valid, compact JSON text. Maps keep the file's order, and numbers their digits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Json(pub(super) String);

impl Json {
    pub(super) fn text(text: &str) -> Self {
        Self(serde_json::Value::from(text).to_string())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}
