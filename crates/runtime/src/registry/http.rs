//! One request to the registry, and what its reply means.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{Client, Method, StatusCode, Url, redirect};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::RegistryConfig;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 16 << 20;
const MAX_SHOWN_CHARS: usize = 300;
const MEDIA_TYPE: &str = "application/vnd.schemaregistry.v1+json";
/// The codes for a subject, a version and a schema that are not there. A bare 404 is more likely a wrong URL.
const NOT_FOUND: [u32; 3] = [40401, 40402, 40403];

pub struct Http {
    client: Client,
    urls: Vec<Url>,
    user: Option<(String, String)>,
    token_file: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Refusal {
    error_code: u32,
    message: String,
}

impl Http {
    pub fn new(config: &RegistryConfig) -> Result<Self, String> {
        let parse = |url: &str| Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let urls: Option<Vec<_>> = config.url.split(',').map(parse).collect();
        let urls = urls.ok_or("the Schema Registry's URL is not one such as http://localhost:8081")?;
        let user =
            config.user.as_ref().map(|user| user.split_once(':').ok_or("write the registry's user as USER:PASSWORD"));
        let user = user.transpose()?.map(|(name, password)| (name.to_owned(), password.to_owned()));
        let ways = [user.is_some(), config.token_file.is_some(), urls.iter().any(|url| !url.username().is_empty())];
        if ways.into_iter().filter(|is_given| *is_given).count() > 1 {
            return Err("give the Schema Registry's credentials once: in its URL, as a user, or as a token".into());
        }
        config.token_file.as_deref().map(token).transpose()?;
        let tls = config.tls(urls.iter().any(|url| url.scheme() == "https"))?;
        // Requests are rare and come from several runtimes, so no connection is kept. A redirect could lose a request's
        // body, or take its credentials elsewhere.
        let client = Client::builder().tls_backend_preconfigured(tls).pool_max_idle_per_host(0).timeout(TIMEOUT);
        let client = client.redirect(redirect::Policy::none()).build().map_err(|error| error.to_string())?;
        Ok(Self { client, urls, user, token_file: config.token_file.clone() })
    }

    /// Whether its URL names a context, as `/contexts/.eu` does. The registry then keeps every request within that.
    pub fn is_within_context(&self) -> bool {
        self.urls.iter().any(|url| url.path().contains("/contexts/"))
    }

    /// Gets `path`, or posts `body` to it. `None` if the registry says that there is no such thing. One replica may
    /// lag, so the other URLs are asked before that is believed.
    pub async fn call<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<&serde_json::Value>,
    ) -> Result<Option<T>, String> {
        let (mut causes, mut is_absent) = (Vec::new(), false);
        for url in &self.urls {
            match self.call_at(url.clone(), path, query, body).await {
                Ok(None) => is_absent = true,
                Ok(reply) => return Ok(reply),
                Err(cause) => {
                    let (origin, path) = (url.origin().ascii_serialization(), url.path().trim_end_matches('/'));
                    causes.push(format!("the Schema Registry at {origin}{path} {cause}"));
                }
            }
        }
        if is_absent { Ok(None) } else { Err(causes.join("; ")) }
    }

    async fn call_at<T: DeserializeOwned>(
        &self,
        mut url: Url,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<&serde_json::Value>,
    ) -> Result<Option<T>, String> {
        url.path_segments_mut().map_err(|()| "has a URL with no path")?.pop_if_empty().extend(path);
        for (name, value) in query {
            url.query_pairs_mut().append_pair(name, value);
        }
        let mut request = self.client.request(if body.is_some() { Method::POST } else { Method::GET }, url);
        request = request.header(ACCEPT, format!("{MEDIA_TYPE}, application/json"));
        if let Some(body) = body {
            request = request.header(CONTENT_TYPE, MEDIA_TYPE).body(body.to_string());
        }
        if let Some((name, password)) = &self.user {
            request = request.basic_auth(name, Some(password));
        }
        if let Some(file) = &self.token_file {
            request = request.bearer_auth(token(file).map_err(|cause| format!("was not asked: {cause}"))?);
        }
        let (mut response, mut reply) = (request.send().await.map_err(unreachable)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            reply.extend_from_slice(&chunk);
            if reply.len() > MAX_REPLY_BYTES {
                return Err(format!("sent more than the limit of {} MiB", MAX_REPLY_BYTES >> 20));
            }
        }
        interpret(response.status(), &reply)
    }
}

fn interpret<T: DeserializeOwned>(status: StatusCode, reply: &[u8]) -> Result<Option<T>, String> {
    const CHECK_URL: &str = "check the URL, which for Apicurio ends in a path such as /apis/ccompat/v7";
    if status.is_success() {
        return serde_json::from_slice(reply)
            .map(Some)
            .map_err(|_| format!("did not answer as a registry: {CHECK_URL}"));
    }
    let Refusal { error_code, message } = serde_json::from_slice(reply).unwrap_or_default();
    let said: String = message.chars().filter(|c| !c.is_control()).take(MAX_SHOWN_CHARS).collect();
    match status.as_u16() {
        404 if NOT_FOUND.contains(&error_code) => Ok(None),
        300..=399 | 404 => Err(format!("answered {status}: {CHECK_URL}")),
        401 | 403 => Err(format!("answered {status}: check its credentials, and what they permit")),
        _ if said.is_empty() => Err(format!("answered {status}")),
        _ => Err(format!("answered {status}: {said}")),
    }
}

fn token(file: &Path) -> Result<String, String> {
    let text = anabranch_types::encoding::read_to_string(file)
        .map_err(|error| format!("cannot read {}: {error}", file.display()))?;
    let token = text.trim().to_owned();
    let is_valid = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    if is_valid { Ok(token) } else { Err(format!("{} does not hold a token on one line", file.display())) }
}

fn unreachable(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return format!("did not answer within {} s", TIMEOUT.as_secs());
    }
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |cause| (*cause).source());
    match causes.last().map(ToString::to_string).unwrap_or_default() {
        cause if cause.contains("UnknownIssuer") => {
            "has a certificate that is not trusted: name its authority with --schema-registry-ca".to_owned()
        }
        cause => format!("cannot be reached: {cause}"),
    }
}
