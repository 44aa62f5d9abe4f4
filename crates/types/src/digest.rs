//! The digest behind layout ids, revisions and the marks that steps leave in their state.

use serde::Serialize;
use sha2::{Digest, Sha256};

/// The first 8 bytes of the SHA-256 of the postcard encoding of `data`. Its results are stored, so it is frozen.
pub fn digest_of(data: &impl Serialize) -> u64 {
    let encoded = postcard::to_stdvec(data).expect("only plain data is digested");
    Sha256::digest(encoded).iter().take(8).fold(0, |id, byte| id << 8 | u64::from(*byte))
}
