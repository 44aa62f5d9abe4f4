//! Converts between byte offsets and positions without scanning the text, however long its lines are.

use crate::definition::At;

pub struct Lines<'text> {
    text: &'text str,
    /// The byte offset of each character.
    offsets: Vec<u32>,
    /// The index in `offsets` at which each line starts.
    starts: Vec<usize>,
}

impl<'text> Lines<'text> {
    pub fn of(text: &'text str) -> Self {
        let mut lines = Self { text, offsets: Vec::with_capacity(text.len()), starts: vec![0] };
        for (offset, character) in text.char_indices() {
            lines.offsets.push(offset as u32);
            if is_line_break(character) && !text[offset..].starts_with("\r\n") {
                lines.starts.push(lines.offsets.len());
            }
        }
        lines
    }

    pub fn text(&self) -> &'text str {
        self.text
    }

    /// The position of the byte at `offset`.
    pub fn at(&self, offset: usize) -> At {
        let character = self.offsets.partition_point(|start| (*start as usize) < offset);
        let line = self.starts.partition_point(|start| *start <= character);
        At { line: line as u32, column: (character - self.starts[line - 1]) as u32 + 1 }
    }

    /// The rest of the text from `at`.
    pub fn from(&self, at: At) -> &'text str {
        &self.text[self.offset(at)..]
    }

    /// The part of its line that comes before `at`.
    pub fn before(&self, at: At) -> &'text str {
        &self.text[self.offset(At { column: 1, ..at })..self.offset(at)]
    }

    /// A whole line, without its end.
    pub fn line(&self, line: u32) -> &'text str {
        self.from(At { line, column: 1 }).split(['\r', '\n']).next().unwrap_or_default()
    }

    fn offset(&self, at: At) -> usize {
        let start = self.starts.get(at.line as usize - 1);
        let offset = start.and_then(|start| self.offsets.get(start + at.column as usize - 1));
        offset.map_or(self.text.len(), |offset| *offset as usize)
    }
}

/// libyaml follows YAML 1.1, in which three Unicode separators end a line too.
pub fn is_line_break(character: char) -> bool {
    matches!(character, '\n' | '\r' | '\u{85}' | '\u{2028}' | '\u{2029}')
}
