//! The limits on a file's depth and number of values, and their check before the file is loaded.
//!
//! `serde_yaml` parses a whole document before it shows any of it, in memory for each node and in time that grows with
//! the square of the depth. So a port of the same parser, which gives one event at a time, counts first.

use libyaml_safer::{EventData, Parser};

use super::lines::Lines;
use crate::definition::At;
use crate::definition::diagnostic::Mistake;

pub const NODE_LIMIT: usize = 500_000;
pub const DEPTH_LIMIT_LEVELS: usize = 64;
/// The parser compares each `%TAG` line with all before it.
const TAG_DIRECTIVE_LIMIT: usize = 100;
/// A text this short is quick to load whatever it holds, and is checked as it is loaded.
const SHORT_BYTES: usize = 4 << 10;

pub fn too_many_nodes() -> String {
    "the file has too many values: the limit is 500,000 nodes after aliases".to_owned()
}

pub fn too_deep() -> String {
    format!("the file is nested too deeply: the limit is {DEPTH_LIMIT_LEVELS} levels")
}

/// Refuses a text that is past a limit even before its aliases are applied. Other mistakes are left to the loader.
pub fn check(text: &str) -> Result<(), Mistake> {
    if text.len() <= SHORT_BYTES {
        return Ok(());
    }
    if let Some((offset, _)) = text.match_indices("%TAG").nth(TAG_DIRECTIVE_LIMIT) {
        let message = format!("the file has too many `%TAG` lines: the limit is {TAG_DIRECTIVE_LIMIT}");
        return Err(At::START.after(&text[..offset]).mistake(message));
    }
    // The port panics at a comma right after a tag, and at a last line that has no end.
    let padded = text.replace(',', " ,") + "\n";
    let mut parser = Parser::new();
    parser.set_input(padded.as_bytes());
    let (mut nodes, mut depth) = (0, 0);
    for event in parser.map_while(Result::ok) {
        match event.data {
            EventData::Scalar { .. } | EventData::Alias { .. } => nodes += 1,
            EventData::SequenceStart { .. } | EventData::MappingStart { .. } => (nodes, depth) = (nodes + 1, depth + 1),
            EventData::SequenceEnd | EventData::MappingEnd => depth -= 1,
            _ => {}
        }
        if nodes >= NODE_LIMIT || depth > DEPTH_LIMIT_LEVELS {
            let at = At { line: event.start_mark.line as u32 + 1, column: event.start_mark.column as u32 + 1 };
            let padding = Lines::of(&padded).before(at).matches(" ,").count() as u32;
            let message = if nodes >= NODE_LIMIT { too_many_nodes() } else { too_deep() };
            return Err(At { column: at.column - padding, ..at }.mistake(message));
        }
    }
    Ok(())
}
