//! The other instances of the application, as the catalog lists them.

use std::sync::OnceLock;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::Instance;
use crate::http::{Access, ApiError, Cluster, Code, Credentials, Member, Remote};
use anabranch_runtime::Status;
use anabranch_types::ProcessId;

/// The timeout for requests that a healthy instance answers at once. A stalled one must not delay the others' answers.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(2);
/// A change may take a rebalance, and that may wait for a dead member's session to end.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(60);
/// How often a request that takes long checks that the instances which it waits for still answer.
const PROBE_EVERY: Duration = Duration::from_secs(1);
/// An instance that has died is dropped from the group after its session timeout, and by default that is worth waiting for.
const WAIT_FOR_DEAD: Duration = Duration::from_secs(15);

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

/// What a quick request shows of an instance.
#[derive(PartialEq)]
enum Probe {
    MayBeWell,
    Hangs,
    IsGone,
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
            // A request that is passed on keeps its caller's token, and so its name and role.
            let remote = remote.map(|remote| match &instance.caller {
                Some(caller) => remote.offering(caller.token.clone()),
                None => remote,
            });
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

    /// Makes a request that may take long, and gives it up within seconds if the instance hangs.
    pub async fn patiently<T, F>(&self, request: impl FnOnce(Remote) -> F) -> Result<T, ApiError>
    where
        F: Future<Output = Result<T, ApiError>>,
    {
        let remote = self.remote.as_ref().map_err(Clone::clone)?;
        let (began, request) = (Instant::now(), request(remote.clone()));
        let hangs = async {
            sleep(PROBE_EVERY).await;
            while self.probe().await != Probe::Hangs && began.elapsed() < CHANGE_TIMEOUT {
                sleep(PROBE_EVERY).await;
            }
        };
        tokio::select! {
            biased;
            answer = request => answer,
            () = hangs => Err(remote.unreachable(format_args!("no answer in {} s", began.elapsed().as_secs()))),
        }
    }

    async fn probe(&self) -> Probe {
        let Ok(remote) = &self.remote else { return Probe::MayBeWell };
        match timeout(PEER_TIMEOUT, remote.get::<Access>(&["v1", "access"], &[])).await {
            Ok(Err(error)) if error.is(Code::Unreachable) => Probe::IsGone,
            Ok(_) => Probe::MayBeWell,
            Err(_) => Probe::Hangs,
        }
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
    Cluster::of(instances)
}

/// Waits for `work`, which may need a rebalance, and so every instance. If some do not answer, this gives their names
/// instead, and drops `work`.
pub async fn unless_hung<T>(instance: &Instance, work: impl Future<Output = T>) -> Result<T, Vec<String>> {
    let began = Instant::now();
    let hung = async {
        loop {
            sleep(PROBE_EVERY).await;
            let peers = Peer::all(instance);
            let probes = join_all(peers.iter().map(Peer::probe)).await;
            let is_overdue = began.elapsed() >= WAIT_FOR_DEAD && !instance.context().instance.lock().is_group_stable();
            let holds_up = |probe: &Probe| *probe == Probe::Hangs || *probe == Probe::IsGone && is_overdue;
            let names = peers.into_iter().zip(probes).filter(|(_, probe)| holds_up(probe)).map(|(peer, _)| peer.name);
            let names: Vec<_> = names.collect();
            if !names.is_empty() {
                return names;
            }
        }
    };
    tokio::select! {
        biased;
        done = work => Ok(done),
        names = hung => Err(names),
    }
}
