//! A file's bytes as a sliding window of text: unpacked, and in UTF-8.

use std::io::Read;

use encoding_rs::Encoding;

use super::error::FileFault;
use super::sniff::{self, Source, unreadable};
use crate::format::LineEnds;
use crate::record::MAX_RECORD_BYTES;
use anabranch_types::encoding::{Decoder, NotText};

/// How much is read at a time, and so how much of a file's start there is to judge it by.
const BLOCK_BYTES: usize = 64 << 10;

/// The text that has been read and not yet consumed.
pub(super) struct TextWindow<'a> {
    source: Source<'a>,
    decoder: Decoder,
    block: Vec<u8>,
    text: String,
    /// Where the unconsumed part of `text` starts.
    start: usize,
    /// The line that `start` is on.
    line: u64,
    /// `None` until the first has been read.
    line_ends: Option<LineEnds>,
    state: State,
}

enum State {
    Reading,
    Ended,
    /// What follows `text` cannot be read, for this reason. It is reported once a parser gets that far.
    Broken(String),
    /// Likewise, as it is not in the encoding.
    NotText(NotText),
}

impl<'a> TextWindow<'a> {
    pub fn open(source: Source<'a>, encoding: Option<&'static Encoding>) -> Result<Self, FileFault> {
        let (source, head) = sniff::open(source)?;
        let mut window = Self {
            source,
            decoder: Decoder::new(&head, encoding),
            block: Vec::new(),
            text: String::new(),
            start: 0,
            line: 1,
            line_ends: None,
            state: State::Reading,
        };
        window.read_block();
        // Report a wrong encoding now. A parser would see only the text before it, and blame something else.
        match window.state {
            State::NotText(cause) => Err(not_text(window.line_at(window.text.len()), cause)),
            _ => Ok(window),
        }
    }

    pub fn rest(&self) -> &str {
        &self.text[self.start..]
    }

    /// Whether [`Self::rest`] is all that is left of the file.
    pub fn is_last(&self) -> bool {
        matches!(self.state, State::Ended)
    }

    pub fn line_ends(&self) -> LineEnds {
        self.line_ends.unwrap_or_default()
    }

    /// The line on which [`Self::rest`] starts.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// The line of a byte of [`Self::rest`].
    pub fn line_at(&self, index: usize) -> u64 {
        self.line + self.line_ends().count(&self.rest().as_bytes()[..index]) as u64
    }

    pub fn consume(&mut self, bytes: usize) {
        self.line = self.line_at(bytes);
        self.start += bytes;
    }

    /// Reads on, for a record that does not end inside the window. The window doubles, so that parsing it again from
    /// its start stays linear. Returns false if there was nothing left to read.
    pub fn grow(&mut self) -> Result<bool, FileFault> {
        match &self.state {
            State::Ended => return Ok(false),
            State::Broken(cause) => return Err(FileFault::at(self.line_at(self.rest().len()), cause)),
            State::NotText(cause) => return Err(not_text(self.line_at(self.rest().len()), *cause)),
            State::Reading if self.rest().len() > MAX_RECORD_BYTES => return Err(too_large(self.line)),
            State::Reading => {}
        }
        self.text.drain(..self.start);
        self.start = 0;
        let wanted = (2 * self.text.len()).min(MAX_RECORD_BYTES + BLOCK_BYTES);
        while self.text.len() <= wanted && matches!(self.state, State::Reading) {
            self.read_block();
        }
        Ok(true)
    }

    /// Consumes white space, and the byte-order marks that joining files leaves. Returns the byte that follows.
    pub fn skip_space(&mut self) -> Result<Option<u8>, FileFault> {
        loop {
            let after = self.rest().trim_start_matches([' ', '\t', '\n', '\r', '\u{feff}']);
            let next = after.bytes().next();
            self.consume(self.rest().len() - after.len());
            if next.is_some() || !self.grow()? {
                return Ok(next);
            }
        }
    }

    /// Consumes one line, and returns it without its end.
    pub fn next_line(&mut self) -> Result<Option<&str>, FileFault> {
        let (length, with_end) = loop {
            let (bytes, ends) = (self.rest().as_bytes(), self.line_ends());
            if let Some(length) = ends.find(bytes) {
                break (length, length + ends.length(&bytes[length..]).unwrap_or(1));
            }
            if !self.grow()? {
                break (self.rest().len(), self.rest().len());
            }
        };
        let start = self.start;
        self.consume(with_end);
        Ok((with_end > 0).then(|| self.text[start..start + length].trim_end_matches('\r')))
    }

    fn read_block(&mut self) {
        self.block.clear();
        let read = self.source.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut self.block);
        let last = matches!(read, Ok(bytes) if bytes < BLOCK_BYTES);
        let known = self.text.len();
        let outcome = self.decoder.decode(&self.block, last, &mut self.text);
        self.line_ends = self.line_ends.or_else(|| LineEnds::of(&self.text[known..]));
        self.state = match (read, outcome) {
            (Err(error), _) => State::Broken(unreadable(&error)),
            (_, Err(cause)) => State::NotText(cause),
            _ if last => State::Ended,
            _ => State::Reading,
        };
    }
}

fn not_text(line: u64, cause: NotText) -> FileFault {
    let example = if cause == NotText::Nul { "utf-16le" } else { "windows-1252" };
    let advice = |option: &str| format!("save the file as UTF-8, or name its encoding, as in `{option} {example}`");
    FileFault::at(line, format!("this line {cause}")).advising(advice("--encoding"), advice("encoding:"))
}

pub(super) fn too_large(line: u64) -> FileFault {
    let limit = MAX_RECORD_BYTES >> 20;
    FileFault::at(line, format!("the record that starts here is over the limit of {limit} MiB, or is never closed"))
}
