//! The second pass over a YAML file: builds the tree from the values that `serde_yaml` reads.
//!
//! `serde_yaml` visits the nodes in the order in which the first pass listed their positions, so each node takes the
//! next position. At an alias, both jump back to the anchor.

use std::fmt;

use serde::de::{self, DeserializeSeed, EnumAccess, MapAccess, SeqAccess, Visitor};

use super::lines::Lines;
use super::positions::Positions;
use super::{skip_properties, traps};
use crate::definition::At;
use crate::definition::diagnostic::Mistake;
use crate::definition::tree::{Entry, Node, Scalar, ScalarKind, TreeBuilder, too_many_nodes};

/// How far `serde_yaml` may read past a syntax error. It needs a little lookahead to find the same error, and this
/// much is quick to parse whatever it holds.
const LOOKAHEAD_BYTES: usize = 4 << 10;

/// Reads the one document in `text`. Gives `None` if there is no document, or only empty ones.
pub fn load(text: &str) -> Result<Option<Node>, Mistake> {
    traps::check_characters(text)?;
    let lines = Lines::of(text);
    let positions = Positions::scan(&lines)?;
    Loader { lines, positions, next: 0, at: At::START, tree: TreeBuilder::new(), mistake: None }.only_document()
}

struct Loader<'text> {
    lines: Lines<'text>,
    positions: Positions,
    /// The index in `positions` of the next node.
    next: usize,
    /// The position of the node that was begun last.
    at: At,
    tree: TreeBuilder,
    /// Why the visitor failed. serde's errors carry only text, so the mistake waits here.
    mistake: Option<Mistake>,
}

impl Loader<'_> {
    fn only_document(&mut self) -> Result<Option<Node>, Mistake> {
        // The first pass has not checked the limits beyond a syntax error.
        let mut text = self.lines.text();
        if let Some(error) = &self.positions.syntax_error {
            text = &text[..text.floor_char_boundary(error.offset + LOOKAHEAD_BYTES)];
        }

        let mut found = None;
        for document in serde_yaml::Deserializer::from_str(text) {
            let node = self.node(document).map_err(|error| self.explain(&error))?;
            if node.is_null() {
                continue;
            }
            if found.is_some() {
                return Err(node.at.mistake("a second document starts here; a file holds one topology"));
            }
            found = Some(node);
        }

        // If only the first pass saw an error, the nodes after it have wrong positions, and the text may be cut short.
        match &self.positions.syntax_error {
            Some(error) => Err(self.lines.at(error.offset).mistake(format!("invalid YAML: {}", error.problem))),
            None => Ok(found),
        }
    }

    fn explain(&mut self, error: &serde_yaml::Error) -> Mistake {
        if let Some(mistake) = self.mistake.take() {
            return mistake;
        }
        let problem = error.to_string();
        let at = error.location().map_or(self.at, |at| At { line: at.line() as u32, column: at.column() as u32 });
        // `serde_yaml` has its own guard against aliases that multiply, which may trip before ours.
        if problem == "repetition limit exceeded" {
            return too_many_nodes(self.tree.latest_scalar());
        }
        let started_at = self.positions.syntax_error.as_ref().and_then(|error| error.started_at);
        traps::explain_syntax(&self.lines, at, &problem, started_at)
    }

    /// Turns a mistake into an error that makes `serde_yaml` stop.
    fn check<T, E: de::Error>(&mut self, result: Result<T, Mistake>) -> Result<T, E> {
        result.map_err(|mistake| {
            self.mistake = Some(mistake);
            E::custom("the loader has the mistake")
        })
    }

    fn node<'de, D: de::Deserializer<'de>>(&mut self, source: D) -> Result<Node, D::Error> {
        let counted = self.tree.count_node();
        self.check(counted)?;

        let own = self.next;
        let anchor = self.positions.nodes.get(own).and_then(|position| position.alias_of);
        let index = anchor.unwrap_or(own);
        // There is no position for an empty file, or past a syntax error.
        self.at = self.positions.nodes.get(index).map_or(self.at, |position| position.at);
        self.next = index + 1;
        let node = source.deserialize_any(&mut *self)?;
        if anchor.is_some() {
            self.next = own + 1;
        }
        Ok(node)
    }

    /// `text` is only given for text. Any other scalar takes its spelling from the file.
    fn scalar<E: de::Error>(&mut self, kind: ScalarKind, text: Option<&str>) -> Result<Node, E> {
        let (at, written) = (self.at, self.lines.from(self.at));
        let node = traps::check_tag(written, at).and_then(|()| self.tree.scalar(at, as_written(written, kind, text)));
        self.check(node)
    }

    fn number<E: de::Error>(&mut self, json: Option<String>) -> Result<Node, E> {
        self.scalar(ScalarKind::Number(json), None)
    }

    fn open<E: de::Error>(&mut self) -> Result<(), E> {
        let opened = self.tree.open(self.at);
        self.check(opened)
    }

    fn entry(&self, key: Node, value: Node, previous: Option<&Entry>) -> Result<Entry, Mistake> {
        let entry = Entry::new(key, value)?;
        traps::check_indentation(&self.lines, entry.at)?;
        traps::check_colon(&self.lines, &entry, previous)?;
        Ok(entry)
    }

    /// Moves a list or map from the position of its first child to the `bracket` just before it, if there is one.
    fn include_bracket(&self, mut collection: Node, bracket: char) -> Node {
        let before = self.lines.before(collection.at);
        if let Some(outside) = before.strip_suffix(' ').unwrap_or(before).strip_suffix(bracket) {
            collection.at.column -= (before.len() - outside.len()) as u32;
        }
        collection
    }
}

/// Completes a scalar from `written`, which is the file's text from the scalar's position on.
fn as_written(written: &str, mut kind: ScalarKind, text: Option<&str>) -> Scalar {
    let written = skip_properties(written);
    let text = text.unwrap_or_else(|| {
        // Only a tag can put a number in quotes, as in `!!int "7"`.
        let token = written.trim_start_matches(['"', '\'']);
        let end = token.find(|character: char| !character.is_ascii_alphanumeric() && !"+-.~".contains(character));
        match &token[..end.unwrap_or(token.len())] {
            token @ ("null" | "Null" | "NULL" | "~") => token,
            // An empty value has the position of whatever follows it.
            _ if kind == ScalarKind::Null => "",
            token => token,
        }
    });

    // `serde_yaml` has rounded the number to a float. The file still has all its digits.
    if let ScalarKind::Number(json) = &mut kind
        && serde_json::from_str::<serde_json::Number>(text).is_ok()
    {
        *json = Some(text.to_owned());
    }
    let next = written.strip_prefix(text).and_then(|rest| rest.trim_start_matches(' ').chars().next());
    Scalar { text: text.to_owned(), kind, ends_at_comma: next == Some(','), ends_at_comment: next == Some('#') }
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
        self.scalar(ScalarKind::Null, None)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Node, E> {
        self.scalar(ScalarKind::Bool(value), None)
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
        self.scalar(ScalarKind::Text, Some(text))
    }

    /// `serde_yaml` presents a node with a `!tag` as an enum.
    fn visit_enum<A: EnumAccess<'de>>(self, _tagged: A) -> Result<Node, A::Error> {
        self.check(Err(self.at.mistake(traps::TAG)))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        self.open()?;
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(&mut *self)? {
            items.push(item);
        }
        let is_empty = items.is_empty();
        let node = self.tree.close_list(items);
        Ok(if is_empty { node } else { self.include_bracket(node, '[') })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        self.open()?;
        let mut entries = Vec::new();
        while let Some(key) = map.next_key_seed(&mut *self)? {
            let value = map.next_value_seed(&mut *self)?;
            let entry = self.entry(key, value, entries.last());
            entries.push(self.check(entry)?);
        }
        let is_empty = entries.is_empty();
        let node = self.tree.close_map(entries);
        let node = self.check(node)?;
        Ok(if is_empty { node } else { self.include_bracket(node, '{') })
    }
}
