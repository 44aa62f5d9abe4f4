//! Topologies written in Rust. The root crate's `builder` module describes this and makes it public.
//!
//! The methods only collect options, under the keys that a file has for them. They cannot check or convert anything,
//! since a name or a topic may hold a `${var}` that is defined later. `build` turns the options into a [`Definition`]
//! with the code that does so for a file, so a default or a check is written once.

/// Makes methods that each set one key of the JSON object in `self.0`.
macro_rules! options {
    ($($(#[$doc:meta])+ $method:ident($($name:ident: $type:ty),*) => $key:literal: $value:expr;)+) => {
        $(
            $(#[$doc])+
            pub fn $method(mut self, $($name: $type),*) -> Self {
                self.0[$key] = $value.into();
                self
            }
        )+
    };
}

mod flow;
mod source;
mod steps;
#[cfg(test)]
mod tests;

use std::time::Duration;

use serde_json::{Value, json};

pub use flow::{Flow, Sink};
pub use source::{Format, Generator, KeyFormat, Source, Start, TimeUnit};
pub use steps::{Aggregate, Call, Dedupe, Fold, Join, Lookup, Window};

use crate::definition::{Definition, Diagnostic, Variables};
use crate::plan::{Extensions, Topology};

/// A topology in the making. [`Topology::builder`] starts one.
#[derive(Clone, Debug)]
#[must_use]
pub struct TopologyBuilder(Value, Parts);

/// What a builder holds beside the options.
#[derive(Clone, Debug, Default)]
struct Parts {
    extensions: Extensions,
    files: Vec<(String, Vec<u8>)>,
    /// The first name that was given twice, which a JSON map would hide.
    repeated: Option<String>,
}

/// A codec for a topology's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Compression {
    /// The default.
    None,
    /// LZ4.
    Lz4,
    /// Zstandard.
    Zstd,
    /// Snappy.
    Snappy,
    /// Gzip.
    Gzip,
}

impl Topology {
    /// Begins a topology called `name`, to be written in Rust. The `builder` module has an example.
    pub fn builder(name: &str) -> TopologyBuilder {
        TopologyBuilder(json!({"name": name}), Parts::default())
    }
}

impl TopologyBuilder {
    options! {
        /// Free text.
        description(text: &str) => "description": text;
        /// Counts and drops a record that fails, where the default is to stop its task.
        skip_errors() => "errors": "skip";
        /// Writes a record that fails, or is late, to `topic`.
        dead_letter(topic: &str) => "errors": json!({"dead_letter": topic});
        /// Like [`dead_letter`](Self::dead_letter), but with only the headers.
        dead_letter_without_payload(topic: &str) => "errors": json!({"dead_letter": topic, "payload": false});
        /// Rebuilds for every edit that could change a stored result.
        rebuild_on_edit() => "on_edit": "rebuild";
        /// Applies every edit from now on, and reads no input again.
        forward_on_edit() => "on_edit": "forward";
        /// Takes over the state and progress of the topology `name`.
        renamed_from(name: &str) => "renamed_from": name;
        /// Lets a step start empty where the edit would otherwise be refused.
        allow_state_loss() => "on_state_loss": "allow";
    }

    /// Defines `vars.NAME` for expressions and `${NAME}` for other text. This is how data that the program did not
    /// write itself should get into an expression.
    pub fn var(self, name: &str, value: impl Into<Value>) -> Self {
        self.define("vars", name, value.into())
    }

    /// Adds a source of events.
    pub fn source(self, name: &str, source: Source) -> Self {
        self.define("sources", name, source.0)
    }

    /// Adds a table of rows.
    pub fn table(self, name: &str, table: Source) -> Self {
        self.define("tables", name, table.0)
    }

    /// Gives the content of a file that the topology refers to as `path`. The builder reads no disk.
    pub fn file(mut self, path: &str, content: impl Into<Vec<u8>>) -> Self {
        self.1.files.push((path.into(), content.into()));
        self
    }

    /// Adds a flow.
    pub fn flow(self, name: &str, flow: Flow) -> Self {
        self.define("flows", name, flow.0)
    }

    /// Compresses what the topology writes.
    pub fn compression(self, compression: Compression) -> Self {
        self.setting("compression", json!(compression))
    }

    /// Keeps this many standby copies of each stateful task, whatever the instance's own setting.
    pub fn standbys(self, copies: u32) -> Self {
        self.setting("standbys", copies.into())
    }

    /// Limits how fast the topology reads.
    pub fn max_records_per_second(self, rate: u32) -> Self {
        self.setting("max_records_per_second", rate.into())
    }

    /// Lets the topology use these functions and processors.
    pub fn extensions(mut self, extensions: Extensions) -> Self {
        self.1.extensions = extensions;
        self
    }

    /// Checks and compiles the topology. The error is its first mistake, and quotes the option that has it.
    pub fn build(self) -> Result<Topology, Diagnostic> {
        let Self(options, Parts { extensions, files, repeated }) = self;
        if let Some(message) = repeated {
            return Err(Diagnostic { file: None, line: 1, column: 1, message });
        }
        let (mut document, definition) = Definition::from_options(&options);
        for (path, content) in files {
            document = document.with_file(path, content);
        }
        definition
            .and_then(|definition| {
                Topology::from_definition(definition, document.clone(), &Variables::default(), &extensions)
            })
            .map_err(|mistake| quote_option(mistake, &document.text))
    }

    fn define(mut self, section: &str, name: &str, value: Value) -> Self {
        if self.0[section].get(name).is_some() {
            self.1.repeated.get_or_insert_with(|| format!("`{name}` is in `{section}` twice"));
        }
        self.0[section][name] = value;
        self
    }

    fn setting(mut self, name: &str, value: Value) -> Self {
        self.0["settings"][name] = value;
        self
    }
}

/// Adds the line of `text` that `mistake` points at to its message. The caller has never seen that text, so a line
/// number alone would not help.
fn quote_option(mistake: Diagnostic, text: &str) -> Diagnostic {
    let line = text.lines().nth(mistake.line as usize - 1).unwrap_or_default();
    match line.trim_matches([' ', ',', ':', '{', '[']) {
        "" => mistake,
        option => Diagnostic { message: format!("{} (at {option})", mistake.message), ..mistake },
    }
}

/// A duration as a file has it. What is less than a millisecond is dropped.
fn millis(duration: Duration) -> String {
    format!("{}ms", duration.as_millis())
}
