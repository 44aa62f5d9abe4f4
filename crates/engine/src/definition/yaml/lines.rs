//! Finds the text at a line and column in constant time, however long the lines are.

use crate::definition::At;

pub struct Lines<'text> {
    text: &'text str,
    /// The byte offset of each character.
    offsets: Vec<u32>,
    /// The index in `offsets` at which each line starts.
    starts: Vec<usize>,
}

impl<'text> Lines<'text> {
    /// Counts lines as the YAML parser does, which also breaks them at three Unicode separators.
    pub fn of(text: &'text str) -> Self {
        let mut lines = Self { text, offsets: Vec::with_capacity(text.len()), starts: vec![0] };
        for (offset, character) in text.char_indices() {
            lines.offsets.push(offset as u32);
            let is_lone_return = character == '\r' && !text[offset + 1..].starts_with('\n');
            if is_lone_return || matches!(character, '\n' | '\u{85}' | '\u{2028}' | '\u{2029}') {
                lines.starts.push(lines.offsets.len());
            }
        }
        lines
    }

    pub fn text(&self) -> &'text str {
        self.text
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
