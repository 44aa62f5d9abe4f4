//! The syntax tree of a topology: scalars, lists and maps that know their positions.

use super::At;
use super::wording::quote;

/// A scalar, list or map. One that came through an alias has the place of its anchor.
#[derive(Debug)]
pub struct Node {
    pub at: At,
    pub content: Content,
}

#[derive(Debug)]
pub enum Content {
    Scalar(Scalar),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Debug)]
pub struct Scalar {
    /// The text itself; for any other type, its spelling in the file.
    pub text: String,
    pub kind: ScalarKind,
    /// It has no quotes and a comma follows it, so it may be the first half of what the author meant.
    pub ends_at_comma: bool,
    /// The same for a `#`.
    pub ends_at_comment: bool,
}

#[derive(Debug, PartialEq)]
pub enum ScalarKind {
    Null,
    Bool(bool),
    /// The number as JSON writes it, which has no spelling for `.inf` and `.nan`.
    Number(Option<String>),
    Text,
}

#[derive(Debug)]
pub struct Entry {
    pub key: String,
    pub at: At,
    pub value: Node,
}

impl Node {
    pub fn scalar(&self) -> Option<&Scalar> {
        match &self.content {
            Content::Scalar(scalar) => Some(scalar),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        self.scalar().is_some_and(|scalar| scalar.kind == ScalarKind::Null)
    }

    /// Nothing at all was written, not even `null`.
    pub fn is_blank(&self) -> bool {
        self.scalar().is_some_and(|scalar| scalar.kind == ScalarKind::Null && scalar.text.is_empty())
    }

    /// What a message calls it.
    pub fn describe(&self) -> String {
        match &self.content {
            Content::Scalar(scalar) if scalar.text.is_empty() => "nothing".to_owned(),
            Content::Scalar(scalar) => quote(&scalar.text),
            Content::List(_) => "a list".to_owned(),
            Content::Map(_) => "a map".to_owned(),
        }
    }
}
