//! Opens connections: TCP, then TLS, the broker's versions, and the login.

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::ApiVersionsRequest;
use kafka_protocol::protocol::StrBytes;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::handshake::{Handshake, Stream, cannot_connect};
use super::sasl::Authenticator;
use super::tls::Tls;
use super::{Address, Connection, text};
use crate::Result;
use crate::kafka::codes::{refused, retry};
use crate::kafka::config::{Login, Settings};

/// Holds the settings, certificates and credentials with which every connection is opened.
pub struct Dialer {
    client_id: StrBytes,
    pub(super) connect_timeout: Duration,
    pub(super) request_timeout: Duration,
    tls: Option<Tls>,
    authenticator: Option<Authenticator>,
    pub runtime: Handle,
}

impl Dialer {
    /// Reads the certificates and keys. It must be called on the runtime that is to do the I/O.
    pub fn new(settings: &Settings, login: Option<Login>) -> Result<Self> {
        Ok(Self {
            client_id: text(&settings.client_id),
            connect_timeout: settings.connect_timeout,
            request_timeout: settings.request_timeout,
            tls: settings.tls.as_ref().map(Tls::new).transpose().map_err(refused)?,
            authenticator: login.map(|login| Authenticator::new(login, settings)).transpose()?,
            runtime: Handle::current(),
        })
    }

    pub async fn dial(self: &Arc<Self>, address: &Address, client_id: Option<&StrBytes>) -> Result<Connection> {
        let opening = self.clone().open(address.clone(), client_id.unwrap_or(&self.client_id).clone());
        let mut task = JoinSet::new();
        task.spawn_on(opening, &self.runtime);
        match timeout(self.connect_timeout, task.join_next()).await {
            Ok(Some(Ok(opened))) => opened,
            Ok(_) => Err(retry(format!("cannot connect to broker {address}: the client is shutting down"))),
            Err(_) => {
                Err(retry(format!("cannot connect to broker {address}: no answer in {:?}", self.connect_timeout)))
            }
        }
    }

    async fn open(self: Arc<Self>, address: Address, client_id: StrBytes) -> Result<Connection> {
        let failed = |error| cannot_connect(&address, &error);
        let socket = TcpStream::connect(address.as_str()).await.map_err(failed)?;
        socket.set_nodelay(true).map_err(failed)?;
        let stream: Box<dyn Stream> = match &self.tls {
            Some(tls) => Box::new(tls.connect(&address, socket).await.map_err(failed)?),
            None => Box::new(socket),
        };
        let mut handshake = Handshake { stream, address, client_id };
        let hello = ApiVersionsRequest::default()
            .with_client_software_name("anabranch".into())
            .with_client_software_version(env!("CARGO_PKG_VERSION").into());
        let api_versions = handshake.exchange(&hello).await?;
        let login_due = self.log_in(&mut handshake).await?;
        Ok(Connection::start(self, handshake, api_versions, login_due))
    }

    /// Gives the time by which the connection must log in again, if ever.
    pub(super) async fn log_in(&self, handshake: &mut Handshake) -> Result<Option<Instant>> {
        match &self.authenticator {
            Some(authenticator) => authenticator.log_in(handshake).await,
            None => Ok(None),
        }
    }
}
