//! An open connection as its users see it: requests are pipelined, each in the newest version that both sides speak.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use kafka_protocol::messages::ApiVersionsResponse;
use kafka_protocol::protocol::StrBytes;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::handshake::Handshake;
use super::line::{Awaited, Line};
use super::wire::{self, Api, Frame};
use super::{Address, Dialer};
use crate::Result;
use crate::kafka::codes::{refused, retry};

/// A connection, which closes when its last clone and its last awaited reply are dropped.
#[derive(Clone)]
pub struct Connection(Arc<Open>);

/// A request that is on its way. Dropping it does not take the request back.
pub type Reply<R> = Pin<Box<dyn Future<Output = Result<<R as Api>::Response>> + Send>>;

/// What sets a request apart from the usual.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    /// How long the broker may rightly hold it.
    pub wait: Duration,
    /// Shortens the usual request timeout, for a reply that is of no use later.
    pub limit: Option<Duration>,
    pub transactions_v2: bool,
}

struct Open {
    line: Arc<Line>,
    offer: ApiVersionsResponse,
    versions: HashMap<i16, (i16, i16)>,
    client_id: StrBytes,
    correlation_id: AtomicI32,
    jobs: mpsc::UnboundedSender<(Frame, Awaited)>,
    _task: JoinSet<()>,
}

impl Connection {
    /// Takes over a stream that has logged in, and must do so again at `login_due`.
    pub(super) fn start(
        dialer: Arc<Dialer>,
        handshake: Handshake,
        offer: ApiVersionsResponse,
        login_due: Option<Instant>,
    ) -> Self {
        let (line, client_id) = (Arc::new(Line::to(handshake.address.clone())), handshake.client_id.clone());
        let (jobs, queue) = mpsc::unbounded_channel();
        let mut task = JoinSet::new();
        task.spawn(line.clone().serve(dialer, handshake, login_due, queue));
        let versions = offer.api_keys.iter().map(|api| (api.api_key, (api.min_version, api.max_version))).collect();
        let correlation_id = AtomicI32::new(1);
        Self(Arc::new(Open { line, offer, versions, client_id, correlation_id, jobs, _task: task }))
    }

    pub fn address(&self) -> &Address {
        &self.0.line.address
    }

    pub fn is_open(&self) -> bool {
        !self.0.jobs.is_closed()
    }

    /// The level of a feature that the whole cluster has agreed on.
    pub fn feature(&self, name: &str) -> i16 {
        let feature = self.0.offer.finalized_features.iter().find(|feature| feature.name == *name);
        feature.map_or(0, |feature| feature.max_version_level)
    }

    /// Whether the broker takes this request as the second transaction protocol has it.
    pub fn takes_v2<R: Api>(&self) -> bool {
        self.version::<R>(Terms { transactions_v2: true, ..Terms::default() }).is_ok()
    }

    pub fn send<R: Api>(&self, request: &R) -> Reply<R> {
        self.send_on(Terms::default(), request)
    }

    pub fn send_on<R: Api>(&self, terms: Terms, request: &R) -> Reply<R> {
        self.send_encoded::<R>(terms, |frame, version| {
            request.encode(&mut frame.tail, version).map_err(io::Error::other)
        })
    }

    /// Queues a request behind the earlier ones at once, whether or not the reply is awaited.
    pub fn send_encoded<R: Api>(&self, terms: Terms, body: impl FnOnce(&mut Frame, i16) -> io::Result<()>) -> Reply<R> {
        let queued = self.version::<R>(terms).and_then(|version| {
            let correlation_id = self.0.correlation_id.fetch_add(1, Ordering::Relaxed);
            let frame = Frame::begin::<R>(version, correlation_id, &self.0.client_id)
                .and_then(|mut frame| body(&mut frame, version).map(|()| frame))
                .map_err(|error| refused(format!("cannot encode a {}: {error}", R::NAME)))?;
            let (reply, replied) = oneshot::channel();
            let _ = self.0.jobs.send((frame, Awaited { correlation_id, terms, reply }));
            Ok((version, replied))
        });
        let (open, asked) = (self.0.clone(), Instant::now());
        Box::pin(async move {
            let (version, replied) = queued?;
            let Line { address, quiet_until, failure } = &*open.line;
            let closed =
                || failure.get().cloned().unwrap_or_else(|| retry(format!("closed the connection to {address}")));
            let response = wire::decode_reply::<R>(replied.await.map_err(|_| closed())?, version)
                .map_err(|error| retry(format!("broker {address}: {error}")))?;
            tracing::trace!(target: "anabranch::log::kafka::net::connection", "broker {address} answered a {} in {:.1?}", R::NAME, asked.elapsed());
            if let Ok(millis @ 1..) = u64::try_from(R::throttle_millis(&response)) {
                tracing::debug!(target: "anabranch::log::kafka::net::connection", "broker {address} throttles this client for {millis} ms");
                *quiet_until.lock() = Instant::now() + Duration::from_millis(millis);
            }
            Ok(response)
        })
    }

    fn version<R: Api>(&self, terms: Terms) -> Result<i16> {
        let spoken = R::WITH_TRANSACTIONS_V2.filter(|_| terms.transactions_v2).map_or(R::SPOKEN, |v2| v2..=v2);
        let offered = self.0.versions.get(&R::KEY);
        let common = offered.and_then(|(oldest, newest)| spoken.clone().rfind(|v| (oldest..=newest).contains(&v)));
        common.ok_or_else(|| {
            refused(format!(
                "broker {} takes no {} in versions {} to {}: Kafka 3.0 or later is needed, or for commands other than \
                 `run` Redpanda 25.3 or later",
                self.address(),
                R::NAME,
                spoken.start(),
                spoken.end()
            ))
        })
    }
}
