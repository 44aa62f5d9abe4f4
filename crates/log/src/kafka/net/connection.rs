//! The handle to an open connection. Requests are pipelined, each in the newest version that both sides support.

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
use super::io_task::{InFlightRequest, IoTask};
use super::wire::{self, Api, Frame};
use super::{Address, Dialer};
use crate::Result;
use crate::kafka::codes::{refused, retry};

/// A connection, which closes when its last clone and its last awaited reply are dropped.
#[derive(Clone)]
pub struct Connection(Arc<ConnectionState>);

/// A request that is on its way. Dropping it does not take the request back.
pub type Reply<R> = Pin<Box<dyn Future<Output = Result<<R as Api>::Response>> + Send>>;

/// Options for one request.
#[derive(Clone, Copy, Default)]
pub struct RequestOptions {
    /// How long the broker is allowed to hold the request. This is added to the timeout.
    pub wait: Duration,
    /// Shortens the usual request timeout, for a reply that is of no use later.
    pub limit: Option<Duration>,
    /// Send the version of the request that selects the second transaction protocol (KIP-890).
    pub transactions_v2: bool,
}

struct ConnectionState {
    io_task: Arc<IoTask>,
    api_versions: ApiVersionsResponse,
    versions: HashMap<i16, (i16, i16)>,
    client_id: StrBytes,
    correlation_id: AtomicI32,
    jobs: mpsc::UnboundedSender<(Frame, InFlightRequest)>,
    _task: JoinSet<()>,
}

impl Connection {
    /// Takes over a stream that has logged in, and must do so again at `login_due`.
    pub(super) fn start(
        dialer: Arc<Dialer>,
        handshake: Handshake,
        api_versions: ApiVersionsResponse,
        login_due: Option<Instant>,
    ) -> Self {
        let (io_task, client_id) = (Arc::new(IoTask::to(handshake.address.clone())), handshake.client_id.clone());
        let (jobs, queue) = mpsc::unbounded_channel();
        let mut task = JoinSet::new();
        task.spawn(io_task.clone().serve(dialer, handshake, login_due, queue));
        let versions =
            api_versions.api_keys.iter().map(|api| (api.api_key, (api.min_version, api.max_version))).collect();
        let correlation_id = AtomicI32::new(1);
        Self(Arc::new(ConnectionState {
            io_task,
            api_versions,
            versions,
            client_id,
            correlation_id,
            jobs,
            _task: task,
        }))
    }

    pub fn address(&self) -> &Address {
        &self.0.io_task.address
    }

    pub fn is_open(&self) -> bool {
        !self.0.jobs.is_closed()
    }

    /// The level of a feature that the whole cluster has agreed on.
    pub fn feature(&self, name: &str) -> i16 {
        let feature = self.0.api_versions.finalized_features.iter().find(|feature| feature.name == *name);
        feature.map_or(0, |feature| feature.max_version_level)
    }

    /// Whether the broker supports the version of this request that the second transaction protocol needs.
    pub fn takes_v2<R: Api>(&self) -> bool {
        self.version::<R>(RequestOptions { transactions_v2: true, ..RequestOptions::default() }).is_ok()
    }

    pub fn send<R: Api>(&self, request: &R) -> Reply<R> {
        self.send_with(RequestOptions::default(), request)
    }

    pub fn send_with<R: Api>(&self, options: RequestOptions, request: &R) -> Reply<R> {
        self.send_encoded::<R>(options, |frame, version| {
            request.encode(&mut frame.tail, version).map_err(io::Error::other)
        })
    }

    /// Queues a request behind the earlier ones at once, whether or not the reply is awaited.
    pub fn send_encoded<R: Api>(
        &self,
        options: RequestOptions,
        body: impl FnOnce(&mut Frame, i16) -> io::Result<()>,
    ) -> Reply<R> {
        let queued = self.version::<R>(options).and_then(|version| {
            let correlation_id = self.0.correlation_id.fetch_add(1, Ordering::Relaxed);
            let frame = Frame::begin::<R>(version, correlation_id, &self.0.client_id)
                .and_then(|mut frame| body(&mut frame, version).map(|()| frame))
                .map_err(|error| refused(format!("cannot encode a {}: {error}", R::NAME)))?;
            let (reply, replied) = oneshot::channel();
            let _ = self.0.jobs.send((frame, InFlightRequest { correlation_id, options, reply }));
            Ok((version, replied))
        });
        let (open, asked) = (self.0.clone(), Instant::now());
        Box::pin(async move {
            let (version, replied) = queued?;
            let IoTask { address, throttled_until, failure } = &*open.io_task;
            let closed =
                || failure.get().cloned().unwrap_or_else(|| retry(format!("closed the connection to {address}")));
            let response = wire::decode_reply::<R>(replied.await.map_err(|_| closed())?, version)
                .map_err(|error| retry(format!("broker {address}: {error}")))?;
            tracing::trace!(target: "anabranch::log::kafka::net::connection", "broker {address} answered a {} in {:.1?}", R::NAME, asked.elapsed());
            if let Ok(millis @ 1..) = u64::try_from(R::throttle_millis(&response)) {
                tracing::debug!(target: "anabranch::log::kafka::net::connection", "broker {address} throttles this client for {millis} ms");
                *throttled_until.lock() = Instant::now() + Duration::from_millis(millis);
            }
            Ok(response)
        })
    }

    /// The newest version of the request that both this client and the broker support.
    fn version<R: Api>(&self, options: RequestOptions) -> Result<i16> {
        let supported =
            R::WITH_TRANSACTIONS_V2.filter(|_| options.transactions_v2).map_or(R::SUPPORTED_VERSIONS, |v2| v2..=v2);
        let offered = self.0.versions.get(&R::KEY);
        let common = offered.and_then(|(oldest, newest)| supported.clone().rfind(|v| (oldest..=newest).contains(&v)));
        common.ok_or_else(|| {
            refused(format!(
                "broker {} takes no {} in versions {} to {}: Kafka 3.0 or later is needed, or for commands other than \
                 `run` Redpanda 25.3 or later",
                self.address(),
                R::NAME,
                supported.start(),
                supported.end()
            ))
        })
    }
}
