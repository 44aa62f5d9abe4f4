//! Bytes as a value.

use std::ops::Deref;
use std::sync::Arc;

use super::{Value, level_guard};

/// Shared bytes. Build them with `into`, and read them as a slice.
#[derive(Clone, Debug)]
pub struct Bytes(Arc<Content>);

#[derive(Debug)]
struct Content {
    bytes: Box<[u8]>,
    is_verbatim: bool,
}

impl Bytes {
    /// The bytes of a key or a header that is not UTF-8.
    pub fn verbatim(bytes: &[u8]) -> Self {
        Self(Arc::new(Content { bytes: bytes.into(), is_verbatim: true }))
    }

    /// Whether these bytes are used unchanged as a key. Other bytes become a key as their base64.
    pub fn is_verbatim(&self) -> bool {
        self.0.is_verbatim
    }
}

impl<T: Into<Box<[u8]>>> From<T> for Bytes {
    fn from(bytes: T) -> Self {
        Self(Arc::new(Content { bytes: bytes.into(), is_verbatim: false }))
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl PartialEq for Bytes {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Value {
    /// A key or a header: text if it is UTF-8, and otherwise its bytes. Format level 1 has no such bytes, and gives
    /// text with replacement characters.
    pub fn text_or_bytes(bytes: &[u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self::text(text),
            Err(_) if level_guard::has_lossless_values() => Self::Bytes(Bytes::verbatim(bytes)),
            Err(_) => Self::text(String::from_utf8_lossy(bytes)),
        }
    }
}
