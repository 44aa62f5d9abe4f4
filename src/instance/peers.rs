//! The other instances of the application, as the catalog lists them.

use std::sync::OnceLock;
use std::time::Duration;

use futures_util::future::join_all;

use super::Instance;
use crate::http::{ApiError, Cluster, Code, Credentials, Member, Remote};
use anabranch_runtime::Status;
use anabranch_types::ProcessId;

/// The timeout for requests that a healthy instance answers at once. A stalled one must not delay the others' answers.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(2);

/// Keeps the connections to the other instances.
pub struct Peers {
    credentials: Credentials,
    /// Without TLS and with it, each made when it is first needed.
    clients: [OnceLock<Remote>; 2],
}

/// Another instance, and the client with which to call it.
pub struct Peer {
    pub process: ProcessId,
    pub name: String,
    url: Option<String>,
    pub remote: Result<Remote, ApiError>,
}

impl Peers {
    pub fn new(credentials: Credentials) -> Self {
        Self { credentials, clients: Default::default() }
    }

    fn remote(&self, url: &str, process: ProcessId) -> Result<Remote, ApiError> {
        let client = &self.clients[usize::from(url.starts_with("https:"))];
        match client.get() {
            Some(client) => client.at(url, process),
            None => Remote::new(url, self.credentials.clone()).map(|new| client.get_or_init(|| new))?.at(url, process),
        }
    }
}

impl Peer {
    /// All but `instance` itself.
    pub fn all(instance: &Instance) -> Vec<Self> {
        let roster = instance.context().catalog(|catalog| catalog.roster().clone());
        let peer = |(process, anabranch_coordination::Peer { name, url, .. })| {
            let not_listening = || Code::Unreachable.because(format!("instance `{name}` does not listen on any port"));
            let remote =
                url.as_deref().ok_or_else(not_listening).and_then(|url| instance.core.peers.remote(url, process));
            Self { process, name, url, remote }
        };
        roster.into_iter().filter(|(process, _)| *process != instance.context().config.process).map(peer).collect()
    }

    /// Sends a request, and waits for at most `timeout`.
    pub async fn call<T: serde::de::DeserializeOwned>(
        &self,
        timeout: Duration,
        (method, path): (&str, &[&str]),
        query: &[(&str, String)],
        body: &[u8],
    ) -> Result<T, ApiError> {
        let remote = self.remote.as_ref().map_err(Clone::clone)?;
        let answer = tokio::time::timeout(timeout, remote.call(method, path, query, body.to_vec())).await;
        answer.unwrap_or_else(|_| Err(remote.unreachable(format_args!("no answer in {} s", timeout.as_secs()))))
    }

    async fn member(self, query: &[(&str, String)]) -> Member {
        let process = self.process.to_string();
        let error = match self.call::<Status>(PEER_TIMEOUT, ("GET", &["v1", "status"]), query, &[]).await {
            Ok(status) => return Member { status, reachable: true, error: None },
            Err(error) => error.message,
        };
        let mut status = Status::default();
        (status.instance, status.process, status.url) = (self.name, process, self.url);
        Member { status, reachable: false, error: Some(error) }
    }
}

/// This instance's status, `own`, together with the status that each other instance gives for `query`.
pub async fn cluster(instance: &Instance, own: Status, query: &[(&str, String)]) -> Cluster {
    let mut instances = join_all(Peer::all(instance).into_iter().map(|peer| peer.member(query))).await;
    instances.push(Member { status: own, reachable: true, error: None });
    instances.sort_by(|a, b| (&a.status.instance, &a.status.process).cmp(&(&b.status.instance, &b.status.process)));
    Cluster { instances }
}
