//! SCRAM (RFC 5802) as Kafka speaks it. Unlike SASL libraries, Kafka hashes a password without normalising it, and
//! marks a delegation token with an extension of its own.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::rand::{SecureRandom, SystemRandom};
use ring::{digest, hmac, pbkdf2};

use crate::kafka::config::{ScramHash, Secret};

/// Fewer would let a false broker guess the password cheaply, and many more would let it stall the client.
const ITERATIONS: RangeInclusive<u32> = 4096..=1 << 20;

type Result<T> = std::result::Result<T, &'static str>;

pub struct Scram {
    hash: ScramHash,
    nonce: String,
    first: String,
}

/// Checks the broker's final message, which only a broker that knows the password can produce.
pub struct ServerProof {
    key: hmac::Key,
    transcript: String,
}

impl Scram {
    pub fn begin(hash: ScramHash, username: &str, delegation_token: bool) -> Result<Self> {
        let mut nonce = [0; 24];
        SystemRandom::new().fill(&mut nonce).map_err(|_| "the system gives no random numbers")?;
        Ok(Self::with_nonce(hash, username, delegation_token, BASE64_STANDARD.encode(nonce)))
    }

    fn with_nonce(hash: ScramHash, username: &str, delegation_token: bool, nonce: String) -> Self {
        let name = username.replace('=', "=3D").replace(',', "=2C");
        let extension = if delegation_token { ",tokenauth=true" } else { "" };
        Self { hash, first: format!("n={name},r={nonce}{extension}"), nonce }
    }

    pub fn first_message(&self) -> String {
        format!("n,,{}", self.first)
    }

    /// The final message, and what the broker must answer to it.
    pub fn answer(&self, password: &Secret, challenge: &[u8]) -> Result<(String, ServerProof)> {
        const BAD_CHALLENGE: &str = "its challenge is not valid";
        let challenge = str::from_utf8(challenge).map_err(|_| BAD_CHALLENGE)?;
        let field = |name| challenge.split(',').find_map(|field| field.strip_prefix(name));
        let nonce = field("r=").filter(|nonce| nonce.starts_with(&self.nonce)).ok_or(BAD_CHALLENGE)?;
        let salt = field("s=").and_then(|salt| BASE64_STANDARD.decode(salt).ok()).ok_or(BAD_CHALLENGE)?;
        let iterations = field("i=").and_then(|count| count.parse::<NonZeroU32>().ok());
        let iterations = iterations.filter(|count| ITERATIONS.contains(&count.get())).ok_or(BAD_CHALLENGE)?;

        let (derivation, mac) = match self.hash {
            ScramHash::Sha256 => (pbkdf2::PBKDF2_HMAC_SHA256, hmac::HMAC_SHA256),
            ScramHash::Sha512 => (pbkdf2::PBKDF2_HMAC_SHA512, hmac::HMAC_SHA512),
        };
        let sign = |key: &[u8], message: &str| hmac::sign(&hmac::Key::new(mac, key), message.as_bytes());
        let mut salted = vec![0; mac.digest_algorithm().output_len()];
        pbkdf2::derive(derivation, iterations, &salt, password.expose().as_bytes(), &mut salted);

        let unsigned = format!("c=biws,r={nonce}");
        let transcript = format!("{},{challenge},{unsigned}", self.first);
        let client_key = sign(&salted, "Client Key");
        let signature = sign(digest::digest(mac.digest_algorithm(), client_key.as_ref()).as_ref(), &transcript);
        let proof: Vec<_> = client_key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b).collect();
        let key = hmac::Key::new(mac, sign(&salted, "Server Key").as_ref());
        Ok((format!("{unsigned},p={}", BASE64_STANDARD.encode(proof)), ServerProof { key, transcript }))
    }
}

impl ServerProof {
    pub fn check(&self, message: &[u8]) -> Result<()> {
        let signature = message.split(|byte| *byte == b',').find_map(|field| field.strip_prefix(b"v="));
        let signature = signature.and_then(|signature| BASE64_STANDARD.decode(signature).ok()).unwrap_or_default();
        hmac::verify(&self.key, self.transcript.as_bytes(), &signature)
            .map_err(|_| "it did not prove that it knows the password")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONCE: &str = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";

    fn answer(nonce: &str, iterations: u32) -> Result<(String, ServerProof)> {
        let scram = Scram::with_nonce(ScramHash::Sha256, "user", false, NONCE[..20].to_owned());
        let challenge = format!("r={nonce},s=W22ZaJ0SNY7soEsUEjb6gQ==,i={iterations}");
        scram.answer(&Secret::new("pencil"), challenge.as_bytes())
    }

    #[test]
    fn gives_the_exchange_of_rfc_7677() {
        let (message, expected) = answer(NONCE, 4096).unwrap();
        assert_eq!(message, format!("c=biws,r={NONCE},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="));
        assert!(expected.check(b"v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=").is_ok());
        assert!(expected.check(b"v=7rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=").is_err());
        assert!(expected.check(b"").is_err());
    }

    #[test]
    fn refuses_a_foreign_nonce_and_a_weak_hash() {
        assert!(answer("another", 4096).is_err());
        assert!(answer(NONCE, 1).is_err());
    }
}
