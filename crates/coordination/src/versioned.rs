//! The version that every stored or exchanged record begins with, so that a newer one is refused by name.

/// A stored or exchanged record that cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error("{what} has format version {found}, and this release reads up to {known}: upgrade this instance")]
    Newer { what: &'static str, found: u8, known: u8 },
    #[error("{what} is damaged: {cause}")]
    Damaged { what: &'static str, cause: String },
}

/// A version byte, then `value` in postcard's encoding.
pub fn encode_versioned(version: u8, value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_extend(value, vec![version]).expect("these types hold only text, numbers and collections")
}

/// Reads what [`encode_versioned`] wrote.
pub fn decode_versioned<T: serde::de::DeserializeOwned>(
    what: &'static str,
    known: u8,
    bytes: &[u8],
) -> Result<T, FormatError> {
    take_versioned(what, known, bytes).map(|(value, _)| value)
}

/// Like [`decode_versioned`], and also returns the bytes that follow the value.
pub(super) fn take_versioned<'a, T: serde::de::DeserializeOwned>(
    what: &'static str,
    known: u8,
    bytes: &'a [u8],
) -> Result<(T, &'a [u8]), FormatError> {
    match bytes {
        [found, ..] if *found > known => Err(FormatError::Newer { what, found: *found, known }),
        [_, body @ ..] => {
            postcard::take_from_bytes(body).map_err(|cause| FormatError::Damaged { what, cause: cause.to_string() })
        }
        [] => Err(FormatError::Damaged { what, cause: "it is empty".into() }),
    }
}
