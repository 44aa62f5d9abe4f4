//! A topology as typed data, and errors that point into its file.
//!
//! ```text
//! YAML or JSON text ── yaml ──┐
//!                             ├─> syntax tree ── read ──> Definition ── canonical ──> revision
//! the Rust builder ─── json ──┘
//! ```
//!
//! Every way to write a topology produces the same syntax `tree`, and only `read` knows the keys, their defaults and
//! which of them go together.
//!
//! A [`Definition`] has its defaults, overrides and `${name}` references applied. Every name in it is valid, unique
//! and refers to something that the file declares, and every combination of options makes sense. The planner checks
//! what needs the graph or the expression language: cycles, steps that need events but get rows, topics that are read
//! twice, and the expressions themselves, which are still text here.

mod canonical;
mod diagnostic;
mod document;
mod expression;
mod flow;
mod json;
mod overrides;
mod read;
pub mod reference;
mod schema;
mod source;
mod step;
mod test_case;
#[cfg(test)]
mod tests;
mod tree;
mod variables;
pub mod wording;
mod yaml;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;

pub use diagnostic::{At, Diagnostic, Located};
pub use document::Document;
pub use expression::{Expression, Field, FieldPath, Json, Shape};
pub use flow::{Destination, Flow, Sink};
pub use schema::json_schema;
pub use source::{
    Envelope, FileOptions, Format, Generator, KeyFormat, Origin, Source, SourceKind, Start, TimeUnit, Tombstones,
};
pub use step::{
    Aggregate, Call, Dedupe, Emit, Fold, GroupBy, Join, JoinKind, Lookup, LookupKind, LookupTime, Step, StepKind,
    Window, WindowKind,
};
pub use test_case::{Expectation, ExpectedRecord, Header, Payload, TestCase, TestInput};
pub use variables::{UnusedOverride, Variable, Variables};

use anabranch_types::{Name, OnEdit, Topic};
use canonical::is_default;

/// One topology. It serializes as the canonical form that [`Definition::revision`] is a digest of.
///
/// E2, E4: every field is therefore part of the revision, unless it is marked `serde(skip)`.
#[derive(Clone, Debug, Serialize)]
pub struct Definition {
    pub name: Name,
    #[serde(skip)]
    pub description: Option<String>,
    /// What expressions read as `vars.NAME`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub vars: BTreeMap<String, Variable>,
    /// Everything under `sources` and then everything under `tables`, each in the file's order.
    pub sources: Vec<Source>,
    /// In the file's order. Only a topology with a table may have none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub flows: Vec<Flow>,
    #[serde(skip_serializing_if = "is_default")]
    pub errors: ErrorPolicy,
    #[serde(skip_serializing_if = "is_default")]
    pub on_state_loss: OnStateLoss,
    #[serde(skip_serializing_if = "is_default")]
    pub on_edit: OnEdit,
    /// The topology whose state and progress this one takes over. Never its own name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<Name>,
    #[serde(skip_serializing_if = "is_default")]
    pub settings: Settings,
    /// The content of the files that the topology refers to, by their paths as written. The planner fills this in.
    #[serde(skip_serializing_if = "BTreeMap::is_empty", serialize_with = "canonical::serialize_files")]
    pub files: BTreeMap<PathBuf, Bytes>,
    #[serde(skip)]
    pub tests: Vec<TestCase>,
    #[serde(skip)]
    document: Arc<Document>,
    #[serde(skip)]
    secrets: read::Secrets,
}

/// The parts of a file that can be read even if the file has mistakes.
#[derive(Debug, Default)]
pub struct Outline {
    pub name: Option<Name>,
    /// The names under `vars`.
    pub vars: Vec<String>,
}

impl Outline {
    pub fn of(document: &Document, overrides: &Variables) -> Self {
        read::outline(document, overrides)
    }
}

/// What happens to a record that cannot be processed.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub enum ErrorPolicy {
    #[default]
    Fail,
    Skip,
    DeadLetter {
        topic: Located<Topic>,
        /// Whether the key and value are written too, as they are by default.
        #[serde(skip_serializing_if = "is_default_payload")]
        payload: bool,
    },
}

fn is_default_payload(payload: &bool) -> bool {
    *payload
}

/// Whether an edit may discard state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum OnStateLoss {
    #[default]
    Refuse,
    Allow,
}

/// The `settings` section.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Settings {
    #[serde(skip_serializing_if = "is_default")]
    pub compression: Compression,
    /// With `None`, the instance's own setting applies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standbys: Option<Located<u32>>,
    /// At least 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_records_per_second: Option<Located<u32>>,
}

/// How a topology's output batches are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum Compression {
    #[default]
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

impl Definition {
    /// Reads `document`, or reports its first mistake.
    pub fn parse(document: &Document, overrides: &Variables) -> Result<Self, Diagnostic> {
        document.check_size(document.text.len())?;
        Self::from_tree(read::tree(document), document, overrides)
    }

    /// Reads `options`, which have the keys of a topology file, or reports their first mistake. Also returns the
    /// document that stands for them, and that every position refers to.
    pub(crate) fn from_options(options: &serde_json::Value) -> (Document, Result<Self, Diagnostic>) {
        let (text, root) = json::text_and_tree(options);
        let document = Document::new("", text);
        let definition = document
            .check_size(document.text.len())
            .and_then(|()| Self::from_tree(root, &document, &Variables::default()));
        (document, definition)
    }

    /// Every way to write a topology ends here, so all get the same defaults and the same checks.
    fn from_tree(
        root: diagnostic::Result<tree::Node>,
        document: &Document,
        overrides: &Variables,
    ) -> Result<Self, Diagnostic> {
        root.and_then(|root| read::definition(&root, document, overrides))
            .map_err(|mistake| document.diagnostic(mistake.at, mistake.message))
    }

    /// The source or table called `name`.
    pub fn source(&self, name: &Name) -> Option<&Source> {
        self.sources.iter().find(|source| source.name == *name)
    }

    /// An error or warning about the position `at`. An override may be a secret, so quoted text that came from one is
    /// shown as the file wrote it, with its `${name}`.
    pub fn diagnostic(&self, at: &At, message: impl Into<String>) -> Diagnostic {
        self.document.diagnostic(*at, self.secrets.hide(message.into()))
    }

    /// An error at byte `offset` of an expression's text. Where the expression looks like words that were meant as
    /// text, a hint to quote them is added to the message.
    pub fn expression_diagnostic(
        &self,
        expression: &Expression,
        offset: usize,
        message: impl Into<String>,
    ) -> Diagnostic {
        let at = expression.locate(offset, &self.document).unwrap_or(expression.at);
        let message = message.into();
        match expression.quoting_hint().filter(|_| !message.contains("quote")) {
            Some(hint) if message.ends_with('?') => self.diagnostic(&at, format!("{message} Or, {hint}")),
            Some(hint) => self.diagnostic(&at, format!("{message}; {hint}")),
            None => self.diagnostic(&at, message),
        }
    }
}
