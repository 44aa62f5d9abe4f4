//! The first pass over a YAML file: where each node starts, and whether the file is safe to deserialize.
//!
//! `serde_yaml` gives no positions, so they come from `libyaml-safer`. Both are ports of libyaml, and see the same
//! nodes in the same order. A YAML 1.2 parser would not: the two dialects disagree about line breaks, tabs and the
//! names of anchors, among other things.
//!
//! `serde_yaml` also parses a whole document before it hands over any of it, in time that grows with the square of
//! the depth. This pass takes one event at a time, so it can stop at a limit.

use std::collections::{HashMap, HashSet};

use libyaml_safer::{Encoding, EventData, Mark, Parser};

use super::lines::{Lines, is_line_break};
use crate::definition::At;
use crate::definition::diagnostic::Result;
use crate::definition::tree::{DEPTH_LIMIT_LEVELS, NODE_LIMIT, too_deep, too_many_nodes};
use crate::definition::wording::quote;

/// The parser compares each `%TAG` line with all before it.
const TAG_DIRECTIVE_LIMIT: usize = 100;

/// What the first pass found.
pub struct Positions {
    /// Each node, in the order in which the file has them: a list or map comes before its children.
    pub nodes: Vec<Position>,
    /// Why the pass ended early. A mistake among the nodes before it is reported first.
    pub syntax_error: Option<SyntaxError>,
}

#[derive(Clone, Copy)]
pub struct Position {
    pub at: At,
    /// For an alias: the index of the node that has its anchor.
    pub alias_of: Option<usize>,
}

pub struct SyntaxError {
    pub problem: &'static str,
    /// The byte at which the parser gave up.
    pub offset: usize,
    /// The start of what the parser was reading, such as an opening quote.
    pub started_at: Option<At>,
}

impl Positions {
    /// Refuses a file that is past a limit even before its aliases are expanded.
    pub fn scan(lines: &Lines<'_>) -> Result<Self> {
        check_tag_directives(lines)?;
        let padded = PaddedText::of(lines.text());
        let mut parser = Parser::new();
        parser.set_encoding(Encoding::Utf8);
        parser.set_input(padded.text.as_bytes());

        let (mut nodes, mut anchors, mut depth) = (Vec::new(), Anchors::default(), 0);
        for event in parser {
            let event = match event {
                Ok(event) => event,
                Err(error) => {
                    let offset = error.problem_mark().map_or(0, |mark| padded.original_offset(mark));
                    let started_at = error.context_mark().map(|mark| lines.at(padded.original_offset(mark)));
                    let syntax_error = Some(SyntaxError { problem: error.problem(), offset, started_at });
                    return Ok(Self { nodes, syntax_error });
                }
            };
            let at = lines.at(padded.original_offset(event.start_mark));
            let (anchor, alias_of) = match event.data {
                EventData::Scalar { anchor, .. } => (anchor, None),
                EventData::Alias { anchor } => (None, anchors.resolve(&anchor, at)?),
                EventData::SequenceStart { anchor, .. } | EventData::MappingStart { anchor, .. } => {
                    depth += 1;
                    (anchor, None)
                }
                EventData::SequenceEnd | EventData::MappingEnd => {
                    depth -= 1;
                    continue;
                }
                _ => continue,
            };
            if let Some(name) = anchor {
                anchors.define(name, nodes.len());
            }
            nodes.push(Position { at, alias_of });
            if nodes.len() >= NODE_LIMIT {
                return Err(too_many_nodes(at));
            }
            if depth > DEPTH_LIMIT_LEVELS {
                return Err(too_deep(at));
            }
        }
        Ok(Self { nodes, syntax_error: None })
    }
}

fn check_tag_directives(lines: &Lines<'_>) -> Result<()> {
    let text = lines.text();
    let starts_line = |offset: &usize| *offset == 0 || text[..*offset].ends_with(is_line_break);
    let mut directives = text.match_indices("%TAG").map(|(offset, _)| offset).filter(starts_line);
    let Some(offset) = directives.nth(TAG_DIRECTIVE_LIMIT) else { return Ok(()) };
    Err(lines.at(offset).mistake(format!("the file has too many `%TAG` lines: the limit is {TAG_DIRECTIVE_LIMIT}")))
}

#[derive(Default)]
struct Anchors {
    /// The index of the node that has each anchor.
    nodes: HashMap<String, usize>,
    repeated: HashSet<String>,
}

impl Anchors {
    fn define(&mut self, name: String, node: usize) {
        if self.nodes.insert(name.clone(), node).is_some() {
            self.repeated.insert(name);
        }
    }

    /// The node that an alias stands for. `serde_yaml` reports an alias that has none.
    fn resolve(&self, name: &str, alias: At) -> Result<Option<usize>> {
        // YAML means the latest anchor of a name, but `serde_yaml` can pick an unrelated node instead.
        if self.repeated.contains(name) {
            return Err(alias.mistake(format!("two anchors are called {}; give each its own name", quote(name))));
        }
        Ok(self.nodes.get(name).copied())
    }
}

/// The text with white space added where `libyaml-safer` would panic without it: between a tag and a comma, as in
/// `[!a, b]`, and at the end. That can change the text of a scalar, but this pass reads none.
struct PaddedText {
    text: String,
    /// The offsets in `text` of the spaces that were added.
    spaces: Vec<usize>,
    original_bytes: usize,
}

impl PaddedText {
    fn of(original: &str) -> Self {
        let (mut text, mut spaces) = (String::with_capacity(original.len() + 1), Vec::new());
        let mut may_be_in_tag = false;
        for character in original.chars() {
            // The long form of a tag is `!<..>`. It may hold commas, which must stay as they are.
            if character == ',' && (may_be_in_tag || text.ends_with('>')) {
                spaces.push(text.len());
                text.push(' ');
            }
            let ends_tag = matches!(character, ',' | '<') || character.is_whitespace();
            may_be_in_tag = character == '!' || may_be_in_tag && !ends_tag;
            text.push(character);
        }
        text.push('\n');
        Self { text, spaces, original_bytes: original.len() }
    }

    fn original_offset(&self, mark: Mark) -> usize {
        let offset = mark.index as usize;
        (offset - self.spaces.partition_point(|space| *space < offset)).min(self.original_bytes)
    }
}
