//! JSON in text, base64 and digests.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use super::Function;
use crate::format::json;
use crate::record::Value;

/// What a digest of even the shortest text costs.
const DIGEST_STEPS: usize = 16;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::global("parse_json", 1..=1, |args| {
        args.budget.spend(args.bytes(0)?.len() / 4)?;
        match json::parse_record(args.bytes(0)?) {
            Ok(Value::Unreadable(unreadable)) => Err(args.error(unreadable.refusal("the text"))),
            parsed => parsed.map_err(|error| args.error(error)),
        }
    }),
    Function::global("to_json", 1..=1, |args| {
        args.budget.spend_walk(&args.values[0])?;
        let mut json = Vec::new();
        args.values[0].write_json(&mut json).map_err(|error| args.error(error))?;
        Ok(Value::text(String::from_utf8_lossy(&json)))
    }),
    Function::global("base64.encode", 1..=1, |args| Ok(Value::text(BASE64_STANDARD.encode(args.bytes(0)?)))),
    Function::global("base64.decode", 1..=1, |args| {
        let bytes = BASE64_STANDARD_NO_PAD.decode(args.text(0)?.trim_end_matches('='));
        bytes.map(|bytes| Value::Bytes(bytes.into())).map_err(|_| args.error("the text is not base64"))
    }),
    Function::global("sha256", 1..=1, |args| {
        args.budget.spend(DIGEST_STEPS)?;
        Ok(Value::text(hex(&Sha256::digest(args.bytes(0)?))))
    }),
    Function::global("hmac_sha256", 2..=2, |args| {
        args.budget.spend(DIGEST_STEPS)?;
        let mac = Hmac::<Sha256>::new_from_slice(args.bytes(0)?).map_err(|error| args.error(error))?;
        Ok(Value::text(hex(&mac.chain_update(args.bytes(1)?).finalize().into_bytes())))
    }),
];

pub(super) fn hex(bytes: &[u8]) -> String {
    let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
    bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 0xf)]).collect()
}
