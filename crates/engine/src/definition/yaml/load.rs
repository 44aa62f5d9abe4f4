//! Builds the tree from `serde_yaml`'s events, in one pass that also enforces the limits.
//!
//! `serde_yaml` tells a node's place only in an error. So the visitor sets each scalar aside and fails, and the seed
//! that called it reads the place from the error and carries on. A list or map takes its place from its first child.

use std::collections::{HashMap, HashSet};
use std::fmt;

use serde::de::{self, DeserializeSeed, EnumAccess, MapAccess, SeqAccess, Visitor};

use super::lines::Lines;
use super::size::{self, DEPTH_LIMIT_LEVELS, NODE_LIMIT, too_deep, too_many_nodes};
use super::{skip_properties, traps};
use crate::definition::At;
use crate::definition::diagnostic::Mistake;
use crate::definition::tree::{Content, Entry, Node, Scalar, ScalarKind};
use crate::definition::wording::quote;

/// Few nodes can still be much text, if they are aliases of a long scalar.
const TEXT_LIMIT_BYTES: usize = 32 << 20;
const KEY_LIMIT_BYTES: usize = 1024;

/// Reads the one document in `text`. With none, or only empty ones, there is no node.
pub fn load(text: &str) -> Result<Option<Node>, Mistake> {
    traps::check_characters(text)?;
    traps::check_anchors(text)?;
    size::check(text)?;
    Loader::new(text).only_document()
}

struct Loader<'text> {
    lines: Lines<'text>,
    nodes: usize,
    text_bytes: usize,
    depth: usize,
    /// The place of the latest scalar, for collections that have no child to take one from.
    latest: At,
    /// Why the visitor has just failed. With none, the failure is `serde_yaml`'s own.
    interruption: Option<Interruption>,
}

enum Interruption {
    /// Not a failure: a scalar that waits for its place, with its text if it is text.
    Scalar(ScalarKind, Option<String>),
    Tag,
    Limit(String),
    Mistake(Mistake),
}

impl<'text> Loader<'text> {
    fn new(text: &'text str) -> Self {
        let lines = Lines::of(text);
        Self { lines, nodes: 0, text_bytes: 0, depth: 0, latest: At::START, interruption: None }
    }

    fn only_document(&mut self) -> Result<Option<Node>, Mistake> {
        let mut found = None;
        for document in serde_yaml::Deserializer::from_str(self.lines.text()) {
            let node = match self.node(document) {
                Ok(node) => node,
                Err(error) => return Err(self.explain(&error)),
            };
            if node.is_null() {
                continue;
            }
            if found.is_some() {
                return Err(node.at.mistake("a second document starts here; a file holds one topology"));
            }
            found = Some(node);
        }
        Ok(found)
    }

    fn explain(&mut self, error: &serde_yaml::Error) -> Mistake {
        let problem = error.to_string();
        let at = error.location().map_or(self.latest, |at| At { line: at.line() as u32, column: at.column() as u32 });
        let limit = match self.interruption.take() {
            Some(Interruption::Mistake(mistake)) => return mistake,
            Some(Interruption::Tag) => return at.mistake(traps::TAG),
            Some(Interruption::Limit(message)) => message,
            // Its own guard against aliases may trip before ours.
            _ if problem == "repetition limit exceeded" => too_many_nodes(),
            _ => return traps::explain_syntax(&self.lines, at, &problem),
        };
        at.mistake(limit)
    }

    fn interrupt<T, E: de::Error>(&mut self, interruption: Interruption) -> Result<T, E> {
        self.interruption = Some(interruption);
        Err(E::custom(""))
    }

    fn check<T, E: de::Error>(&mut self, result: Result<T, Mistake>) -> Result<T, E> {
        result.or_else(|mistake| self.interrupt(Interruption::Mistake(mistake)))
    }

    fn limit<T, E: de::Error>(&mut self, message: String) -> Result<T, E> {
        self.interrupt(Interruption::Limit(message))
    }

    fn node<'de, D: de::Deserializer<'de>>(&mut self, source: D) -> Result<Node, D::Error> {
        self.nodes += 1;
        if self.nodes >= NODE_LIMIT {
            return self.limit(too_many_nodes());
        }
        let error = match source.deserialize_any(&mut *self) {
            Ok(collection) => return Ok(collection),
            Err(error) => error,
        };
        match self.interruption.take() {
            Some(Interruption::Scalar(kind, text)) => {
                self.latest = place_in(&error.to_string()).unwrap_or(At::START);
                let scalar = scalar(self.lines.from(self.latest), kind, text).map_err(|why| self.latest.mistake(why));
                let scalar = self.check(scalar)?;
                self.text_bytes += scalar.text.len();
                if self.text_bytes > TEXT_LIMIT_BYTES {
                    let limit = TEXT_LIMIT_BYTES >> 20;
                    return self.limit(format!("the file has too much text: the limit is {limit} MiB after aliases"));
                }
                Ok(Node { at: self.latest, content: Content::Scalar(scalar) })
            }
            other => {
                self.interruption = other;
                Err(error)
            }
        }
    }

    fn number<E: de::Error>(&mut self, json: Option<String>) -> Result<Node, E> {
        self.interrupt(Interruption::Scalar(ScalarKind::Number(json), None))
    }

    fn descend<E: de::Error>(&mut self) -> Result<(), E> {
        self.depth += 1;
        if self.depth > DEPTH_LIMIT_LEVELS {
            return self.limit(too_deep());
        }
        Ok(())
    }

    /// Ends a collection. It stands at its first child, or at the `bracket` just before that.
    fn ascend(&mut self, first_child: Option<At>, bracket: char, content: Content) -> Node {
        self.depth -= 1;
        let at = first_child.map_or(self.latest, |child| {
            let before = self.lines.before(child);
            let bracketed = before.strip_suffix(' ').unwrap_or(before).strip_suffix(bracket);
            let width = bracketed.map_or(0, |outside| before.len() - outside.len());
            At { column: child.column - width as u32, ..child }
        });
        Node { at, content }
    }

    fn entry(&self, key: Node, value: Node, previous: Option<&Entry>) -> Result<Entry, Mistake> {
        let at = key.at;
        let Content::Scalar(Scalar { text: key, .. }) = key.content else {
            return Err(at.mistake("a key must be text; if this is an expression, put it in double quotes"));
        };
        if key.len() > KEY_LIMIT_BYTES {
            return Err(at.mistake(format!("this key is too long: the limit is {KEY_LIMIT_BYTES} bytes")));
        }
        traps::check_indentation(&self.lines, at)?;
        let entry = Entry { key, at, value };
        traps::check_colon(&self.lines, &entry, previous)?;
        Ok(entry)
    }
}

/// The place that ends an error's text. A seed cannot name the error's type, and so cannot ask it. The text has no
/// place for the start of the file.
pub fn place_in(error: &str) -> Option<At> {
    let (line, column) = error.rsplit_once(" at line ")?.1.split_once(" column ")?;
    Some(At { line: line.parse().ok()?, column: column.parse().ok()? })
}

/// Completes a scalar from what is `written` at its place.
fn scalar(written: &str, mut kind: ScalarKind, text: Option<String>) -> Result<Scalar, &'static str> {
    traps::check_tag(written)?;
    let written = skip_properties(written);
    let text = text.unwrap_or_else(|| {
        let token = written.trim_start_matches(['"', '\'']);
        let end = token.find(|character: char| !character.is_ascii_alphanumeric() && !"+-.~".contains(character));
        match &token[..end.unwrap_or(token.len())] {
            token @ ("null" | "Null" | "NULL" | "~") => token.to_owned(),
            // An empty value has the place of whatever follows it.
            _ if kind == ScalarKind::Null => String::new(),
            token => token.to_owned(),
        }
    });
    if let ScalarKind::Number(json) = &mut kind
        && serde_json::from_str::<serde_json::Number>(&text).is_ok()
    {
        *json = Some(text.clone());
    }
    let next = written.strip_prefix(&text).and_then(|rest| rest.trim_start_matches(' ').chars().next());
    Ok(Scalar { text, kind, ends_at_comma: next == Some(','), ends_at_comment: next == Some('#') })
}

/// Refuses duplicate keys, and replaces `<<` by those entries of its maps that this map lacks.
fn merge(entries: Vec<Entry>) -> Result<Vec<Entry>, Mistake> {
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

impl<'de> DeserializeSeed<'de> for &mut Loader<'_> {
    type Value = Node;

    fn deserialize<D: de::Deserializer<'de>>(self, source: D) -> Result<Node, D::Error> {
        self.node(source)
    }
}

impl<'de> Visitor<'de> for &mut Loader<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any YAML value")
    }

    fn visit_none<E: de::Error>(self) -> Result<Node, E> {
        self.visit_unit()
    }

    fn visit_unit<E: de::Error>(self) -> Result<Node, E> {
        self.interrupt(Interruption::Scalar(ScalarKind::Null, None))
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Node, E> {
        self.interrupt(Interruption::Scalar(ScalarKind::Bool(value), None))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Node, E> {
        self.number(Some(value.to_string()))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Node, E> {
        self.number(Some(value.to_string()))
    }

    fn visit_i128<E: de::Error>(self, value: i128) -> Result<Node, E> {
        self.number(Some(value.to_string()))
    }

    fn visit_u128<E: de::Error>(self, value: u128) -> Result<Node, E> {
        self.number(Some(value.to_string()))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Node, E> {
        self.number(serde_json::Number::from_f64(value).map(|number| number.to_string()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Node, E> {
        self.interrupt(Interruption::Scalar(ScalarKind::Text, Some(text.to_owned())))
    }

    fn visit_enum<A: EnumAccess<'de>>(self, _tagged: A) -> Result<Node, A::Error> {
        self.interrupt(Interruption::Tag)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        self.descend()?;
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(&mut *self)? {
            items.push(item);
        }
        Ok(self.ascend(items.first().map(|item| item.at), '[', Content::List(items)))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        self.descend()?;
        let mut entries = Vec::new();
        while let Some(key) = map.next_key_seed(&mut *self)? {
            let value = map.next_value_seed(&mut *self)?;
            let entry = self.entry(key, value, entries.last());
            entries.push(self.check(entry)?);
        }
        let first_child = entries.first().map(|entry| entry.at);
        let entries = self.check(merge(entries))?;
        Ok(self.ascend(first_child, '{', Content::Map(entries)))
    }
}
