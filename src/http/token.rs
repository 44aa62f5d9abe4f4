//! The secret that admits a request.

use std::fmt;
use std::path::Path;

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::error::{Error, ErrorKind};
use anabranch_types::encoding;

const MAX_BYTES: usize = 4096;

/// A bearer token. Its `Debug` hides it.
#[derive(Clone)]
pub struct Token {
    text: String,
    digest: [u8; 32],
}

impl Token {
    /// Takes `text` without the white space around it. The rest must be visible ASCII, as a header needs.
    pub fn new(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        if !(1..=MAX_BYTES).contains(&text.len()) || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            let message = format!("a token must be 1 to {MAX_BYTES} visible ASCII characters, with no spaces");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        Ok(Self { text: text.to_owned(), digest: Sha256::digest(text).into() })
    }

    /// Reads a file that holds only the token.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = path.as_ref().display();
        let text = encoding::read_to_string(&path).map_err(|error| Error::io(format_args!("read {file}"), error))?;
        Self::new(&text).map_err(|error| Error::new(error.kind(), format!("{file}: {error}")))
    }

    /// Compares digests, so that the time taken tells neither the token's length nor how much of it was right.
    pub(crate) fn matches(&self, offered: &Self) -> bool {
        self.digest[..].ct_eq(&offered.digest[..]).into()
    }

    pub(super) fn expose(&self) -> &str {
        &self.text
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}
