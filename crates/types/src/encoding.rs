//! The bytes of a file as text: by its byte-order mark, else by the declared encoding, else as UTF-8.
//!
//! Nothing is guessed. UTF-16 with no mark is often valid UTF-8, so a file that names no encoding may hold no NUL.

use std::io;
use std::path::Path;

use encoding_rs::{DecoderResult, Encoding, UTF_8};

/// Why bytes are not text. `Display` completes "this line ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotText {
    #[error("is not valid {}", .0.name())]
    Malformed(&'static Encoding),
    #[error("holds a NUL, as UTF-16 with no byte-order mark does")]
    Nul,
}

/// Decodes one file, a block at a time.
pub struct Decoder {
    inner: encoding_rs::Decoder,
    refuses_nul: bool,
}

impl Decoder {
    /// For the file whose first bytes are `head`.
    pub fn new(head: &[u8], declared: Option<&'static Encoding>) -> Self {
        let named = Encoding::for_bom(head).map(|(marked, _)| marked).or(declared);
        Self { inner: named.unwrap_or(UTF_8).new_decoder_with_bom_removal(), refuses_nul: named.is_none() }
    }

    /// Appends the text of `block`. After an error, `text` ends where the fault is.
    pub fn decode(&mut self, block: &[u8], is_last: bool, text: &mut String) -> Result<(), NotText> {
        let start = text.len();
        let room = self.inner.max_utf8_buffer_length_without_replacement(block.len());
        text.reserve(room.expect("the text of bytes in memory has a length"));
        let (outcome, _) = self.inner.decode_to_string_without_replacement(block, text, is_last);
        if self.refuses_nul
            && let Some(nul) = memchr::memchr(0, &text.as_bytes()[start..])
        {
            text.truncate(start + nul);
            return Err(NotText::Nul);
        }
        match outcome {
            DecoderResult::InputEmpty => Ok(()),
            _ => Err(NotText::Malformed(self.inner.encoding())),
        }
    }
}

/// A file that is not text.
#[derive(Debug, thiserror::Error)]
#[error("line {} {cause}; save the file as UTF-8", before.matches('\n').count() + 1)]
pub struct DecodeError {
    /// The text up to the fault.
    pub before: String,
    pub cause: NotText,
}

/// The text of a whole file, for which no encoding can be declared.
pub fn decode(bytes: &[u8]) -> Result<String, DecodeError> {
    let mut text = String::new();
    match Decoder::new(bytes, None).decode(bytes, true, &mut text) {
        Ok(()) => {
            text.shrink_to_fit();
            Ok(text)
        }
        Err(cause) => Err(DecodeError { before: text, cause }),
    }
}

/// Like [`std::fs::read_to_string`], with [`decode`].
pub fn read_to_string(path: impl AsRef<Path>) -> io::Result<String> {
    // Only the message is kept, since the text may be a secret.
    decode(&std::fs::read(path)?).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error.to_string()))
}
