//! The syntax tree of a topology: scalars, lists and maps that know their positions.
//!
//! Every way to write a topology produces this tree through a [`TreeBuilder`], so all have the same limits. The tree
//! has its `<<` merge keys applied, and has no duplicate keys. Scalars keep their spelling, so `1.10` is not `1.1`.

use std::collections::{HashMap, HashSet};

use super::At;
use super::diagnostic::{Mistake, Result};
use super::wording::quote;

pub const NODE_LIMIT: usize = 500_000;
pub const DEPTH_LIMIT_LEVELS: usize = 64;
pub const KEY_LIMIT_BYTES: usize = 1024;
/// Few nodes can still be much text, if they are aliases of a long scalar.
const TEXT_LIMIT_BYTES: usize = 32 << 20;

/// A scalar, list or map. One that came through an alias has the position of its anchor.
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
    /// The scalar has no quotes and a comma follows it, so it may be only the first half of what the author meant.
    pub ends_at_comma: bool,
    /// The scalar has no quotes and a `#` follows it.
    pub ends_at_comment: bool,
}

#[derive(Debug, PartialEq)]
pub enum ScalarKind {
    Null,
    Bool(bool),
    /// The number as JSON writes it. `None` for `.inf` and `.nan`, which JSON cannot write.
    Number(Option<String>),
    Text,
}

/// A key of a map, its position, and its value.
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

    /// Whether nothing at all was written, not even `null`.
    pub fn is_blank(&self) -> bool {
        self.scalar().is_some_and(|scalar| scalar.kind == ScalarKind::Null && scalar.text.is_empty())
    }

    /// What a message calls this node.
    pub fn describe(&self) -> String {
        match &self.content {
            Content::Scalar(scalar) if scalar.text.is_empty() => "nothing".to_owned(),
            Content::Scalar(scalar) => quote(&scalar.text),
            Content::List(_) => "a list".to_owned(),
            Content::Map(_) => "a map".to_owned(),
        }
    }
}

impl Entry {
    pub(super) fn new(key: Node, value: Node) -> Result<Self> {
        let at = key.at;
        let Content::Scalar(Scalar { text: key, .. }) = key.content else {
            return Err(at.mistake("a key must be text; if this is an expression, put it in double quotes"));
        };
        if key.len() > KEY_LIMIT_BYTES {
            return Err(key_too_long(at));
        }
        Ok(Self { key, at, value })
    }
}

/// Makes the nodes of one tree, and refuses a tree that grows past a limit.
///
/// The caller goes through the nodes in the order in which they are written. It calls `count_node` for each, and then
/// either `scalar`, or `open` and, after the children, `close_list` or `close_map`.
pub struct TreeBuilder {
    nodes: usize,
    text_bytes: usize,
    /// Where the lists and maps that are still open start, the outermost first.
    open: Vec<At>,
    latest_scalar: At,
}

impl TreeBuilder {
    pub fn new() -> Self {
        Self { nodes: 0, text_bytes: 0, open: Vec::new(), latest_scalar: At::START }
    }

    pub fn count_node(&mut self) -> Result<()> {
        self.nodes += 1;
        if self.nodes >= NODE_LIMIT { Err(too_many_nodes(self.parent())) } else { Ok(()) }
    }

    pub fn scalar(&mut self, at: At, scalar: Scalar) -> Result<Node> {
        self.latest_scalar = at;
        self.text_bytes += scalar.text.len();
        if self.text_bytes > TEXT_LIMIT_BYTES {
            let message =
                format!("the file has too much text: the limit is {} MiB after aliases", TEXT_LIMIT_BYTES >> 20);
            return Err(self.parent().mistake(message));
        }
        Ok(Node { at, content: Content::Scalar(scalar) })
    }

    pub fn open(&mut self, at: At) -> Result<()> {
        self.open.push(at);
        if self.open.len() > DEPTH_LIMIT_LEVELS { Err(too_deep(at)) } else { Ok(()) }
    }

    /// The list takes the position of its first item. An empty one takes that of the scalar before it, which is usually
    /// its key, so that a message points at a line that says something.
    pub fn close_list(&mut self, items: Vec<Node>) -> Node {
        self.open.pop();
        Node { at: items.first().map_or(self.latest_scalar, |item| item.at), content: Content::List(items) }
    }

    /// The map takes its position as a list does.
    pub fn close_map(&mut self, entries: Vec<Entry>) -> Result<Node> {
        self.open.pop();
        let at = entries.first().map_or(self.latest_scalar, |entry| entry.at);
        Ok(Node { at, content: Content::Map(merge(entries)?) })
    }

    pub fn latest_scalar(&self) -> At {
        self.latest_scalar
    }

    fn parent(&self) -> At {
        self.open.last().copied().unwrap_or(self.latest_scalar)
    }
}

/// Refuses duplicate keys, and replaces `<<` by those entries of its maps that this map lacks.
fn merge(entries: Vec<Entry>) -> Result<Vec<Entry>> {
    let mut lines = HashMap::with_capacity(entries.len());
    for entry in &entries {
        if let Some(line) = lines.insert(entry.key.as_str(), entry.at.line) {
            return Err(entry.at.mistake(format!("duplicate key {}; it is also on line {line}", quote(&entry.key))));
        }
    }
    if !lines.contains_key("<<") {
        return Ok(entries);
    }
    let mut taken: HashSet<String> = lines.into_keys().map(str::to_owned).collect();
    let mut merged = Vec::new();
    for entry in entries {
        if entry.key != "<<" {
            merged.push(entry);
            continue;
        }
        let maps = match entry.value.content {
            Content::List(nodes) => nodes.into_iter().map(|node| node.content).collect(),
            content => vec![content],
        };
        for map in maps {
            let Content::Map(inherited) = map else {
                return Err(entry.at.mistake("`<<` takes a map or a list of maps, as in `<<: *defaults`"));
            };
            merged.extend(inherited.into_iter().filter(|entry| taken.insert(entry.key.clone())));
        }
    }
    Ok(merged)
}

pub fn too_many_nodes(at: At) -> Mistake {
    at.mistake("the file has too many values: the limit is 500,000 nodes after aliases")
}

pub fn too_deep(at: At) -> Mistake {
    at.mistake(format!("the file is nested too deeply: the limit is {DEPTH_LIMIT_LEVELS} levels"))
}

pub fn key_too_long(at: At) -> Mistake {
    at.mistake(format!("this key is too long: the limit is {KEY_LIMIT_BYTES} bytes"))
}
