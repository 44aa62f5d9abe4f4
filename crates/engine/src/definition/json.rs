//! Turns options that a program has put together into a [syntax tree](super::tree), without parsing anything.
//!
//! Such a topology still needs a document: an instance stores it to run the topology after a restart, the HTTP API
//! shows it, and messages point into it. So one walk over the options makes the tree and writes indented JSON, and
//! gives each node its position in that text. Loading the text as YAML gives the same tree.

use std::fmt::Write;

use serde_json::{Map, Value};

use super::At;
use super::diagnostic::Result;
use super::tree::{Entry, KEY_LIMIT_BYTES, Node, Scalar, ScalarKind, TreeBuilder, key_too_long};

/// The document's text, and its tree. If the tree cannot be made, the text ends at the mistake.
pub fn text_and_tree(options: &Value) -> (String, Result<Node>) {
    let mut writer = Writer { text: String::new(), at: At::START, tree: TreeBuilder::new() };
    let root = writer.node(options, 0);
    (writer.text + "\n", root)
}

struct Writer {
    text: String,
    /// The position of the end of `text`.
    at: At,
    tree: TreeBuilder,
}

impl Writer {
    fn node(&mut self, value: &Value, depth: usize) -> Result<Node> {
        self.tree.count_node()?;
        let kind = match value {
            Value::Array(items) => return self.list(items, depth),
            Value::Object(entries) => return self.map(entries, depth),
            Value::String(text) => return self.scalar(ScalarKind::Text, text),
            Value::Number(number) => ScalarKind::Number(Some(number.to_string())),
            Value::Bool(flag) => ScalarKind::Bool(*flag),
            Value::Null => ScalarKind::Null,
        };
        self.scalar(kind, &value.to_string())
    }

    fn scalar(&mut self, kind: ScalarKind, text: &str) -> Result<Node> {
        let at = self.at;
        if kind == ScalarKind::Text {
            self.write(&quoted(text));
        } else {
            self.write(text);
        }
        self.tree.scalar(at, Scalar { text: text.to_owned(), kind, ends_at_comma: false, ends_at_comment: false })
    }

    fn list(&mut self, values: &[Value], depth: usize) -> Result<Node> {
        self.open("[")?;
        let mut items = Vec::new();
        for value in values {
            self.begin_child(items.is_empty(), depth + 1);
            items.push(self.node(value, depth + 1)?);
        }
        self.close("]", items.is_empty(), depth);
        Ok(self.tree.close_list(items))
    }

    fn map(&mut self, values: &Map<String, Value>, depth: usize) -> Result<Node> {
        self.open("{")?;
        let mut entries = Vec::new();
        for (key, value) in values {
            self.begin_child(entries.is_empty(), depth + 1);
            let key = self.key(key)?;
            self.write(": ");
            entries.push(Entry::new(key, self.node(value, depth + 1)?)?);
        }
        self.close("}", entries.is_empty(), depth);
        self.tree.close_map(entries)
    }

    fn key(&mut self, key: &str) -> Result<Node> {
        // YAML counts the quotes and escapes too, so it could not load the document with a longer key.
        if quoted(key).len() > KEY_LIMIT_BYTES {
            return Err(key_too_long(self.at));
        }
        self.tree.count_node()?;
        self.scalar(ScalarKind::Text, key)
    }

    fn open(&mut self, bracket: &str) -> Result<()> {
        self.tree.open(self.at)?;
        self.write(bracket);
        Ok(())
    }

    fn begin_child(&mut self, is_first: bool, depth: usize) {
        if !is_first {
            self.write(",");
        }
        self.new_line(depth);
    }

    fn close(&mut self, bracket: &str, is_empty: bool, depth: usize) {
        if !is_empty {
            self.new_line(depth);
        }
        self.write(bracket);
    }

    fn new_line(&mut self, depth: usize) {
        self.write("\n");
        self.write(&"  ".repeat(depth));
    }

    fn write(&mut self, text: &str) {
        self.text.push_str(text);
        self.at = self.at.after(text);
    }
}

/// `text` as a JSON string. It also escapes what JSON allows as it is, but YAML refuses or takes for a line break.
fn quoted(text: &str) -> String {
    let mut quoted = String::new();
    for character in Value::from(text).to_string().chars() {
        if character.is_control() || matches!(character, '\u{2028}' | '\u{2029}' | '\u{fffe}' | '\u{ffff}') {
            write!(quoted, "\\u{:04x}", u32::from(character)).expect("a string takes any text");
        } else {
            quoted.push(character);
        }
    }
    quoted
}
