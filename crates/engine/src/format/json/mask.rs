//! Lets the strict parser pass over the values that are [`Unreadable`], by hiding them in a copy of the document.

use std::ops::Range;

use crate::record::{Unreadable, Value};

/// A document with valid JSON of the same length in the place of each such value, so that positions are the same.
pub(super) struct Masked<'a> {
    original: &'a [u8],
    pub json: Vec<u8>,
    /// In order.
    hidden: Vec<Range<usize>>,
}

impl<'a> Masked<'a> {
    /// `None` if there is nothing to hide.
    #[cold]
    pub fn of(original: &'a [u8]) -> Option<Self> {
        let (mut masked, mut at) = (Self { original, json: original.to_vec(), hidden: Vec::new() }, 0);
        while let Some(rest) = original.get(at..).filter(|rest| !rest.is_empty()) {
            at = match ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| rest.starts_with(word.as_bytes())) {
                Some(word) => masked.word(at..at + word.len()),
                None if rest[0] == b'"' => masked.string(at),
                None => at + 1,
            };
        }
        (!masked.hidden.is_empty()).then_some(masked)
    }

    /// The value that is hidden at `start`, if one is.
    pub fn hidden_at(&self, start: usize) -> Option<Value> {
        let found = self.hidden.binary_search_by_key(&start, |range| range.start).ok()?;
        let json = String::from_utf8_lossy(&self.original[self.hidden[found].clone()]);
        Some(Value::Unreadable(Unreadable(json.into())))
    }

    /// An empty list is valid only where a value may stand, and cannot become part of a number before it.
    fn word(&mut self, range: Range<usize>) -> usize {
        self.json[range.clone()].fill(b' ');
        (self.json[range.start], self.json[range.end - 1]) = (b'[', b']');
        self.hidden.push(range.clone());
        range.end
    }

    /// Passes the string that begins at `start`, and turns each half of a surrogate pair into U+FFFD.
    fn string(&mut self, start: usize) -> usize {
        let (mut at, mut is_broken) = (start + 1, false);
        while let Some(byte) = self.original.get(at).filter(|byte| **byte != b'"') {
            at += match (byte, self.escaped_unit(at)) {
                (_, Some(0xd800..=0xdbff)) if matches!(self.escaped_unit(at + 6), Some(0xdc00..=0xdfff)) => 12,
                (_, Some(0xd800..=0xdfff)) => {
                    self.json[at..at + 6].copy_from_slice(br"\ufffd");
                    is_broken = true;
                    6
                }
                (b'\\', _) => 2,
                _ => 1,
            };
        }
        let end = self.original.len().min(at + 1);
        self.hidden.extend(is_broken.then_some(start..end));
        end
    }

    /// The UTF-16 unit of the `\u` escape at `at`, if there is one.
    fn escaped_unit(&self, at: usize) -> Option<u32> {
        let digits = self.original.get(at..at + 6)?.strip_prefix(br"\u")?;
        digits.iter().try_fold(0, |unit, digit| Some(unit << 4 | char::from(*digit).to_digit(16)?))
    }
}
