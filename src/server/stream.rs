//! Server-sent events, from this instance alone or from all.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Serialize;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::{AbortHandle, JoinSet};

use crate::http::{ApiError, Code, Remote};
use crate::instance::Instance;
use crate::instance::peers::Peer;
use anabranch_types::ProcessId;

pub const MAX_STREAMS: usize = 64;
const BUFFERED_EVENTS: usize = 64;
/// How soon an instance that is new, or back, is heard from.
const RELAY_EVERY: Duration = Duration::from_secs(1);
/// This also bounds how long a client that has gone keeps its permit.
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(5);

/// The segments of a path, and the parameters.
type Route = (Vec<String>, Vec<(&'static str, String)>);

/// A stream of server-sent events to one client. The tasks that feed it are aborted when the connection ends.
pub struct EventStream {
    sender: EventSender,
    receiver: mpsc::Receiver<String>,
    feeders: JoinSet<()>,
}

/// Takes the events of a stream, and waits while the client is slow.
#[derive(Clone)]
pub struct EventSender(mpsc::Sender<String>);

impl EventSender {
    pub async fn send(&self, event: &impl Serialize) {
        if let Ok(json) = serde_json::to_string(event) {
            self.send_json(json).await;
        }
    }

    async fn send_json(&self, json: String) {
        // With the client gone, the caller is about to be aborted.
        let _ = self.0.send(json).await;
    }
}

impl EventStream {
    /// Takes one of `permits`, or fails if there is none, and spawns `feed`.
    pub fn open<F>(permits: &Arc<Semaphore>, feed: impl FnOnce(EventSender) -> F) -> Result<Self, ApiError>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let busy = |_| Code::Busy.because(format!("this instance serves at most {MAX_STREAMS} streams at once"));
        let permit = permits.clone().try_acquire_owned().map_err(busy)?;
        let ((sender, receiver), mut feeders) = (mpsc::channel(BUFFERED_EVENTS), JoinSet::new());
        let feeding = feed(EventSender(sender.clone()));
        feeders.spawn(async move {
            feeding.await;
            drop(permit);
        });
        Ok(Self { sender: EventSender(sender), receiver, feeders })
    }

    /// Adds what every other instance streams at `path`, as they come and go.
    pub fn relay(&mut self, instance: Instance, path: Vec<String>, query: Vec<(&'static str, String)>) {
        let (sender, route) = (self.sender.clone(), Arc::new((path, query)));
        self.feeders.spawn(async move {
            let (mut relays, mut open) = (JoinSet::new(), BTreeMap::<ProcessId, AbortHandle>::new());
            loop {
                let peers = Peer::all(&instance);
                while relays.try_join_next().is_some() {}
                open.retain(|process, relay| {
                    if peers.iter().all(|peer| peer.process != *process) {
                        relay.abort();
                    }
                    !relay.is_finished()
                });
                for (process, remote) in peers.into_iter().filter_map(|peer| Some((peer.process, peer.remote.ok()?))) {
                    open.entry(process).or_insert_with(|| relays.spawn(forward(remote, route.clone(), sender.clone())));
                }
                tokio::time::sleep(RELAY_EVERY).await;
            }
        });
    }
}

async fn forward(peer: Remote, route: Arc<Route>, sender: EventSender) -> Option<()> {
    let path: Vec<_> = route.0.iter().map(String::as_str).collect();
    let mut events = peer.events(&path, &route.1).await.ok()?;
    loop {
        sender.send_json(events.next().await.ok()?).await;
    }
}

impl IntoResponse for EventStream {
    fn into_response(self) -> Response {
        let events = stream::unfold((self.receiver, self.feeders), |(mut receiver, feeders)| async {
            let event = Event::default().data(receiver.recv().await?);
            Some((Ok::<_, Infallible>(event), (receiver, feeders)))
        });
        Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE_EVERY)).into_response()
    }
}
