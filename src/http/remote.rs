//! A client of the API, for the commands and for instances that ask each other.

use std::error::Error as _;
use std::path::Path;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use reqwest::{Method, Response, Url};
use rustls::pki_types::CertificateDer;
use serde::de::DeserializeOwned;

use super::error::{Code, Failure};
use super::{ApiError, Change, Replaces, Save, Token};
use crate::error::{Error, ErrorKind};
use crate::instance::{Diff, DiffRange};
use anabranch_engine::plan::EditPlan;
use anabranch_log::tls;
use anabranch_types::ProcessId;

/// Names the process that one instance means to ask, since an address may be shared, or have passed to another.
pub const PROCESS_HEADER: &str = "anabranch-process";
/// How long an instance waits for a handshake, and for the head of each request. So it also ends idle connections.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A quiet stream is kept alive far more often than this.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 256 << 20;

type Result<T> = std::result::Result<T, ApiError>;

/// What a client offers an instance, and whom it trusts to be one.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    token: Option<Token>,
    authorities: Vec<CertificateDer<'static>>,
}

/// The API of a running instance. It follows no redirect and uses no proxy, so the token goes nowhere else.
#[derive(Clone, Debug)]
pub struct Remote {
    client: reqwest::Client,
    base: Url,
    token: Option<Token>,
    /// If set, only this process may answer.
    process: Option<ProcessId>,
}

/// A stream of server-sent events.
#[derive(Debug)]
pub struct Events {
    remote: Remote,
    response: Response,
    unread: BytesMut,
}

impl Credentials {
    /// Offers `token`, and trusts the system's certificate authorities.
    pub fn new(token: Option<Token>) -> Self {
        Self { token, authorities: Vec::new() }
    }

    /// Also trusts the authorities in a PEM file.
    pub fn trusting(mut self, file: impl AsRef<Path>) -> std::result::Result<Self, Error> {
        self.authorities.extend(tls::certificates(file.as_ref()).map_err(|cause| Error::new(ErrorKind::Io, cause))?);
        Ok(self)
    }
}

impl Events {
    /// The JSON of the next event. A stream has no end but an error. Cancel-safe.
    pub async fn next(&mut self) -> Result<String> {
        loop {
            while let Some(end) = memchr::memchr(b'\n', &self.unread) {
                if let Some(data) = self.unread.split_to(end + 1).strip_prefix(b"data:") {
                    return Ok(String::from_utf8_lossy(data).trim().to_owned());
                }
            }
            let chunk = tokio::time::timeout(SILENCE_TIMEOUT, self.response.chunk()).await;
            match chunk.map_err(|_| self.remote.unreachable("it has fallen silent"))? {
                Ok(Some(chunk)) if self.unread.len() < MAX_ANSWER_BYTES => self.unread.extend_from_slice(&chunk),
                _ => return Err(self.remote.unreachable("it has ended the stream")),
            }
        }
    }
}

impl Remote {
    /// A client of the instance at `url`. Nothing is sent yet.
    pub fn new(url: &str, Credentials { token, authorities }: Credentials) -> Result<Self> {
        let base = parse_url(url).map_err(|message| Code::Invalid.because(message))?;
        let unusable = |error: &dyn std::fmt::Display| Code::Io.because(format!("cannot make an HTTP client: {error}"));
        let tls = tls::client(authorities, base.scheme() == "https").map_err(|error| unusable(&error))?;
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(tls.with_no_client_auth())
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            // Otherwise a request could be sent just as the instance closes the connection.
            .pool_idle_timeout(HANDSHAKE_TIMEOUT / 2)
            .connect_timeout(CONNECT_TIMEOUT);
        Ok(Self { client: client.build().map_err(|error| unusable(&error))?, base, token, process: None })
    }

    /// The same client, with its connections, for the instance `process` at `url`.
    pub(crate) fn at(&self, url: &str, process: ProcessId) -> Result<Self> {
        let base = parse_url(url).map_err(|message| Code::Unreachable.because(message))?;
        Ok(Self { base, process: Some(process), ..self.clone() })
    }

    /// The same client, offering `token`.
    pub(crate) fn offering(self, token: Option<Token>) -> Self {
        Self { token, ..self }
    }

    /// Sends `GET` to the route with the segments `path`, such as `["v1", "status"]`, and reads the JSON answer.
    pub async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &[(&str, String)]) -> Result<T> {
        self.call("GET", path, query, Vec::new()).await
    }

    /// Like [`get`](Self::get), with any method and a body.
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &[&str],
        query: &[(&str, String)],
        body: Vec<u8>,
    ) -> Result<T> {
        self.answer(self.send(method, path, query, body.into(), &Replaces::Anything).await?).await
    }

    /// Saves a topology's file on every instance. If that failed on some, [`Change::error`] says so.
    pub async fn save(&self, name: &str, save: &Save) -> Result<Change> {
        self.put(name, save, &[("all", true.to_string())]).await
    }

    /// What [`save`](Self::save) would do.
    pub async fn plan(&self, name: &str, save: &Save) -> Result<EditPlan> {
        self.put(name, save, &[("all", true.to_string()), ("dry_run", true.to_string())]).await
    }

    /// Sends `save` with the parameters `all` and `dry_run` as `query` has them.
    #[doc(hidden)]
    pub async fn put<T: DeserializeOwned>(&self, name: &str, save: &Save, query: &[(&str, String)]) -> Result<T> {
        // An earlier release refuses the parameters that it does not know, so they are sent only if they matter.
        let flags = [
            ("replace_files", save.replace_files && !save.files.is_empty()),
            ("partial", save.partial && save.is_checked_first()),
        ];
        let flags = flags.into_iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| (flag, true.to_string()));
        self.upload("PUT", &["v1", "topologies", name], save, &Vec::from_iter(query.iter().cloned().chain(flags))).await
    }

    async fn upload<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &[&str],
        save: &Save,
        query: &[(&str, String)],
    ) -> Result<T> {
        let (body, own) = save.to_request()?;
        match self.answer(self.send(method, path, &[&own, query].concat(), body.into(), &save.replaces).await?).await {
            // Release 0.1.0 has no code of its own for a parameter that it does not know.
            Err(error) if error.is(Code::Invalid) && error.message.contains("unknown field `bundle`") => {
                Err(Code::Invalid.because(
                    "the instance runs an earlier release, which takes no files along. Put the files into its folder, and \
                     send only the text with `--no-files`",
                ))
            }
            answer => answer,
        }
    }

    /// Deletes the file on this instance alone.
    pub(crate) async fn delete(&self, name: &str, replaces: &Replaces) -> Result<Change> {
        self.answer(self.send("DELETE", &["v1", "topologies", name], &[], Bytes::new(), replaces).await?).await
    }

    async fn answer<T: DeserializeOwned>(&self, response: Response) -> Result<T> {
        let (status, answer) = (response.status(), self.read(response).await?);
        // A change that failed on some instances still tells of each, and one that failed after the save tells of that.
        let is_partial =
            || serde_json::from_slice::<Change>(&answer).is_ok_and(|it| !it.instances.is_empty() || it.etag.is_some());
        if !status.is_success() && !is_partial() {
            return Err(self.refusal(status, &answer));
        }
        serde_json::from_slice(&answer)
            .map_err(|error| self.unreachable(format_args!("its answer is strange: {error}")))
    }

    /// Has the instance compare the file `text` with the running version of `name`, as
    /// [`Instance::diff`](crate::Instance::diff) does.
    pub async fn diff(&self, name: &str, text: &str, range: DiffRange) -> Result<Diff> {
        self.diff_with_files(name, &Save::new(text), range).await
    }

    /// Like [`diff`](Self::diff), with the text and the files of `save`.
    pub async fn diff_with_files(&self, name: &str, save: &Save, range: DiffRange) -> Result<Diff> {
        let range = match range {
            DiffRange::Last(count) => ("last", count.to_string()),
            DiffRange::All => ("all", true.to_string()),
        };
        self.upload("POST", &["v1", "topologies", name, "diff"], save, &[range]).await
    }

    /// Opens the stream at `path`.
    pub async fn events(&self, path: &[&str], query: &[(&str, String)]) -> Result<Events> {
        let response = self.send("GET", path, query, Bytes::new(), &Replaces::Anything).await?;
        match response.status() {
            status if status.is_success() => Ok(Events { remote: self.clone(), response, unread: BytesMut::new() }),
            status => Err(self.refusal(status, &self.read(response).await?)),
        }
    }

    async fn send(
        &self,
        method: &str,
        path: &[&str],
        query: &[(&str, String)],
        body: Bytes,
        replaces: &Replaces,
    ) -> Result<Response> {
        let method = Method::from_bytes(method.as_bytes()).map_err(|error| Code::Invalid.because(error.to_string()))?;
        if let Some(segment) = path.iter().find(|segment| matches!(**segment, "" | "." | "..")) {
            return Err(Code::Invalid.because(format!("`{segment}` is not a valid name")));
        }
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        let mut request = self.client.request(method, url).body(body);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.expose());
        }
        if let Some(process) = self.process {
            request = request.header(PROCESS_HEADER, process.to_string());
        }
        if let Some((name, value)) = replaces.header() {
            request = request.header(name, value);
        }
        request.send().await.map_err(|error| self.broken(&error))
    }

    async fn read(&self, mut response: Response) -> Result<Vec<u8>> {
        let mut answer = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| self.broken(&error))? {
            if answer.len() + chunk.len() > MAX_ANSWER_BYTES {
                return Err(self.unreachable(format_args!("its answer is over {} MiB", MAX_ANSWER_BYTES >> 20)));
            }
            answer.extend_from_slice(&chunk);
        }
        Ok(answer)
    }

    fn refusal(&self, status: reqwest::StatusCode, answer: &[u8]) -> ApiError {
        let foreign = |_| self.unreachable(format_args!("something else answers there, with {status}"));
        serde_json::from_slice(answer).map_or_else(foreign, |failure: Failure| failure.error)
    }

    /// Reports the innermost cause of `error`. The outer ones only say that a request failed.
    fn broken(&self, error: &reqwest::Error) -> ApiError {
        match std::iter::successors(error.source(), |&cause| cause.source()).last() {
            Some(cause) => self.unreachable(cause),
            None => self.unreachable(error),
        }
    }

    pub(crate) fn unreachable(&self, cause: impl std::fmt::Display) -> ApiError {
        let url = self.base.as_str().trim_end_matches('/');
        Code::Unreachable.because(format!("cannot reach an instance at {url}: {cause}"))
    }
}

pub fn parse_url(text: &str) -> std::result::Result<Url, String> {
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && (url.password(), url.query(), url.fragment()) == (None, None, None)
    };
    // The message does not quote the URL, which may hold a password.
    Url::parse(text).ok().filter(is_plain).ok_or_else(|| "an instance's URL is like http://HOST:7420".to_owned())
}
