//! The text of a topology file, however it was encoded.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::PathBuf;

use bytes::Bytes;

use super::{At, Diagnostic};
use anabranch_types::encoding;

/// A file of this size or more is refused.
const FILE_LIMIT_BYTES: usize = 4 << 20;

/// The text of a topology file, and the content of the files that it refers to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Document {
    /// The file's name as messages show it. Empty for text that came from no file.
    pub file: String,
    /// The YAML or JSON.
    pub text: String,
    /// The content of each file that the text refers to, by its path as written.
    #[doc(hidden)]
    pub referenced: BTreeMap<PathBuf, Bytes>,
}

impl Document {
    /// A document that refers to no file so far.
    pub fn new(file: impl Into<String>, text: impl Into<String>) -> Self {
        Self { file: file.into(), text: text.into(), referenced: BTreeMap::new() }
    }

    /// Adds the `content` of a lookup table or schema, which the text refers to as `path`.
    #[must_use]
    pub fn with_file(mut self, path: impl Into<PathBuf>, content: impl Into<Vec<u8>>) -> Self {
        self.referenced.insert(path.into(), content.into().into());
        self
    }

    /// Decodes UTF-8, or UTF-16 with a byte-order mark. Either may be packed with gzip.
    pub fn from_bytes(file: impl Into<String>, bytes: &[u8]) -> Result<Self, Diagnostic> {
        let mut document = Self::new(file, "");
        document.check_size(bytes.len())?;
        let mut unpacked = Vec::new();
        let bytes = if bytes.starts_with(&[0x1f, 0x8b]) {
            // A small compressed file can expand without bound, so stop at the limit.
            let read =
                flate2::read::MultiGzDecoder::new(bytes).take(FILE_LIMIT_BYTES as u64).read_to_end(&mut unpacked);
            let damaged = |error| format!("the file is packed with gzip, and cannot be unpacked: {error}");
            read.map_err(|error| document.diagnostic(At::START, damaged(error)))?;
            document.check_size(unpacked.len())?;
            &unpacked
        } else {
            bytes
        };
        document.text = encoding::decode(bytes).map_err(|error| {
            document.diagnostic(At::START.after(&error.before), format!("this {}; save the file as UTF-8", error.cause))
        })?;
        Ok(document)
    }

    /// The topology's `name`, read without checking the rest.
    pub fn name(&self) -> Result<String, Diagnostic> {
        self.check_size(self.text.len())?;
        super::read::name(self).map_err(|mistake| self.diagnostic(mistake.at, mistake.message))
    }

    /// The text without a byte-order mark. Text that the caller decoded may still start with one.
    pub(super) fn yaml(&self) -> &str {
        self.text.trim_start_matches('\u{feff}')
    }

    /// The text from `at` on.
    pub(super) fn text_from(&self, at: At) -> Option<&str> {
        let mut rest = self.yaml();
        for _ in 1..at.line {
            let end = &rest[rest.find(['\r', '\n'])?..];
            rest = end.strip_prefix("\r\n").unwrap_or(&end[1..]);
        }
        let (start, _) = rest.char_indices().nth(at.column.checked_sub(1)? as usize)?;
        Some(&rest[start..])
    }

    pub(super) fn check_size(&self, bytes: usize) -> Result<(), Diagnostic> {
        if bytes < FILE_LIMIT_BYTES {
            return Ok(());
        }
        Err(self.diagnostic(At::START, format!("the file is too large: the limit is {} MiB", FILE_LIMIT_BYTES >> 20)))
    }

    pub(super) fn diagnostic(&self, at: At, message: impl Into<String>) -> Diagnostic {
        let file = (!self.file.is_empty()).then(|| self.file.clone());
        Diagnostic { file, line: at.line, column: at.column, message: message.into() }
    }
}
