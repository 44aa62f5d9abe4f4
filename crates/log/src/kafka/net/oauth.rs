//! Bearer tokens, from a token endpoint (the client credentials grant) or a file.

use std::error::Error;
use std::net::IpAddr;
use std::time::Duration;

use reqwest::{Client, StatusCode, Url, redirect};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::tls;
use crate::Result;
use crate::kafka::codes::{refused, retry};
use crate::kafka::config::{Login, Secret, Settings, TokenSource};

/// The share of a token's life after which a new one is fetched.
const LIFE_SHARE: f32 = 0.8;
/// For an endpoint that does not say.
const ASSUMED_LIFE_SECONDS: u64 = 60;
const LONGEST_LIFE_SECONDS: u64 = 24 * 60 * 60;
const MAX_ANSWER_BYTES: usize = 1 << 20;

/// Caches one token for all connections, until it is due for renewal.
pub struct Tokens {
    http: Option<Client>,
    current: Mutex<Option<(Secret, Instant)>>,
}

impl Tokens {
    pub fn new(login: &Login, settings: &Settings) -> Result<Self> {
        let mut http = None;
        if let Login::OAuthBearer { source: TokenSource::Endpoint { url, .. }, .. } = login {
            let mut builder = Client::builder()
                .tls_backend_preconfigured(tls::for_https(settings.tls.as_ref()).map_err(refused)?)
                .redirect(redirect::Policy::none())
                // Less than a connection is given, so that the error names the endpoint and not the broker.
                .timeout(settings.connect_timeout.mul_f32(0.8));
            let host = host_of(url);
            if host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
                builder = builder.no_proxy();
            }
            http = Some(builder.build().map_err(|error| refused(format!("cannot set up HTTP: {error}")))?);
        }
        Ok(Self { http, current: Mutex::default() })
    }

    pub async fn get(&self, source: &TokenSource) -> Result<Secret> {
        let (url, client_id, client_secret, scope) = match source {
            TokenSource::Endpoint { url, client_id, client_secret, scope } => (url, client_id, client_secret, scope),
            TokenSource::File(path) => {
                let token = anabranch_types::encoding::read_to_string(path);
                let token = token.map_err(|e| refused(format!("cannot read the token in {}: {e}", path.display())))?;
                return Ok(Secret::new(token.trim()));
            }
        };
        let mut current = self.current.lock().await;
        if let Some((token, _)) = current.as_ref().filter(|(_, due)| Instant::now() < *due) {
            return Ok(token.clone());
        }
        let subject = format!("cannot get a token for client `{client_id}` from {}", host_of(url));
        let unreachable = |error: reqwest::Error| {
            let error = error.without_url();
            let cause = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source()).last();
            retry(format!("{subject}: {}", cause.unwrap_or(&error)))
        };
        let mut form = vec![("grant_type", "client_credentials")];
        form.extend(scope.as_deref().map(|scope| ("scope", scope)));
        let http = self.http.as_ref().expect("an endpoint's client is built with its login");
        let asked = Instant::now();
        let request = http.post(url.expose()).basic_auth(client_id, Some(client_secret.expose())).form(&form);
        let mut response = request.send().await.map_err(unreachable)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unreachable)?.filter(|_| body.len() < MAX_ANSWER_BYTES) {
            body.extend_from_slice(&chunk);
        }
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();

        let status = response.status();
        let Some(token) = answer["access_token"].as_str().filter(|_| status.is_success()).map(Secret::new) else {
            // Only the standard code is repeated: a description might quote the request.
            let code =
                answer["error"].as_str().filter(|code| code.bytes().all(|b| b.is_ascii_lowercase() || b == b'_'));
            let message = format!("{subject}: it answered {status} ({})", code.unwrap_or("no `access_token`"));
            let is_transient = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
            return Err(if is_transient { retry(message) } else { refused(message) });
        };
        let life = &answer["expires_in"];
        let life = life.as_u64().or_else(|| life.as_str()?.parse().ok()).unwrap_or(ASSUMED_LIFE_SECONDS);
        *current =
            Some((token.clone(), asked + Duration::from_secs(life.min(LONGEST_LIFE_SECONDS)).mul_f32(LIFE_SHARE)));
        Ok(token)
    }

    /// Drops a token that was refused, so that the next attempt fetches a new one.
    pub async fn forget(&self) {
        *self.current.lock().await = None;
    }
}

fn host_of(url: &Secret) -> String {
    Url::parse(url.expose()).ok().and_then(|url| url.host_str().map(str::to_owned)).unwrap_or_default()
}
