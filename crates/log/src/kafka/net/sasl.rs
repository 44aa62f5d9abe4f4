//! Logging in with SASL, on a new connection or again on an old one.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest};
use tokio::time::Instant;

use super::handshake::Handshake;
use super::oauth::Tokens;
use super::scram::Scram;
use crate::Result;
use crate::kafka::codes::{check, refused};
use crate::kafka::config::{Login, ScramHash, Settings};

/// The share of a session after which to log in again. A token is renewed earlier in its life than this.
const SESSION_SHARE: f32 = 0.85;
/// A broker hangs up on a client that logs in twice within a second.
const SHORTEST_SESSION: Duration = Duration::from_millis(1050);

pub struct Authenticator {
    login: Login,
    tokens: Tokens,
}

impl Authenticator {
    pub fn new(login: Login, settings: &Settings) -> Result<Self> {
        Ok(Self { tokens: Tokens::new(&login, settings)?, login })
    }

    /// Gives the time by which the connection must log in again, if the broker limits its session.
    pub async fn log_in(&self, handshake: &mut Handshake) -> Result<Option<Instant>> {
        let (mechanism, who) = match &self.login {
            Login::Plain { username, .. } => ("PLAIN", format!("as `{username}`")),
            Login::Scram { hash: ScramHash::Sha256, username, .. } => ("SCRAM-SHA-256", format!("as `{username}`")),
            Login::Scram { hash: ScramHash::Sha512, username, .. } => ("SCRAM-SHA-512", format!("as `{username}`")),
            Login::OAuthBearer { .. } => ("OAUTHBEARER", "with a token".to_owned()),
        };
        let subject = format!("cannot log in to broker {} {who} by {mechanism}", handshake.address);
        let offer = handshake.exchange(&SaslHandshakeRequest::default().with_mechanism(mechanism.into())).await?;
        if offer.error_code == ResponseError::UnsupportedSaslMechanism.code() {
            let offered: Vec<_> = offer.mechanisms.iter().map(|name| name.as_str()).collect();
            return Err(refused(format!("{subject}: it offers only {}", offered.join(", "))));
        }
        check(offer.error_code, None, &subject)?;

        let failed = |reason| refused(format!("{subject}: {reason}"));
        let last = match &self.login {
            Login::Plain { username, password } => {
                step(handshake, format!("\0{username}\0{}", password.expose()), &subject).await?
            }
            Login::Scram { hash, username, password, delegation_token } => {
                let scram = Scram::begin(*hash, username, *delegation_token).map_err(failed)?;
                let challenge = step(handshake, scram.first_message(), &subject).await?;
                let (proof, expected) = scram.answer(password, &challenge.auth_bytes).map_err(failed)?;
                let last = step(handshake, proof, &subject).await?;
                expected.check(&last.auth_bytes).map_err(failed)?;
                last
            }
            Login::OAuthBearer { source, extensions } => {
                let token = self.tokens.get(source).await?;
                let extensions: String =
                    extensions.iter().map(|(name, value)| format!("{name}={}\x01", value.expose())).collect();
                let message = format!("n,,\x01auth=Bearer {}\x01{extensions}\x01", token.expose());
                let verdict = step(handshake, message, &subject).await?;
                if !verdict.auth_bytes.is_empty() {
                    self.tokens.forget().await;
                    let status = String::from_utf8_lossy(&verdict.auth_bytes);
                    return Err(refused(format!("{subject}: the token was refused: {status}")));
                }
                verdict
            }
        };
        let session = u64::try_from(last.session_lifetime_ms).ok().filter(|millis| *millis > 0);
        let session = session.map(|millis| Duration::from_millis(millis).mul_f32(SESSION_SHARE).max(SHORTEST_SESSION));
        Ok(session.and_then(|session| Instant::now().checked_add(session)))
    }
}

async fn step(handshake: &mut Handshake, message: String, subject: &str) -> Result<SaslAuthenticateResponse> {
    let response =
        handshake.exchange(&SaslAuthenticateRequest::default().with_auth_bytes(Bytes::from(message))).await?;
    check(response.error_code, response.error_message.as_ref(), subject)?;
    Ok(response)
}
