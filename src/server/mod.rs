//! Serves the HTTP API and the web page.
//!
//! No other site that is open in the same browser can read or change anything, every body, page of results and stream
//! is bounded, and a slow client never slows a task.

mod connections;
mod guard;
mod metrics;
mod openapi;
#[cfg(feature = "web")]
mod page;
mod port;
mod routes;
mod stream;

use std::net::ToSocketAddrs;
use std::path::PathBuf;
use std::sync::Arc;

use crate::instance::InstanceBuilder;
use port::Addresses;

/// These need the feature `server`.
impl InstanceBuilder {
    /// Serves the API and the web page on the first of `addresses` that can be bound. Port 0 takes any free one, which
    /// [`Status::url`](crate::Status::url) then tells. An address beyond loopback needs [`tokens`](Self::tokens).
    pub fn listen(mut self, addresses: impl ToSocketAddrs) -> Self {
        self.network.listen = Some(Arc::new(Addresses::resolve(addresses)));
        self
    }

    /// The URL at which the other instances reach this one. The default is the address that it listens on.
    pub fn advertise(mut self, url: impl Into<String>) -> Self {
        self.network.advertise = Some(url.into());
        self
    }

    /// Serves HTTPS, with a certificate chain and its unencrypted key in PEM files.
    pub fn tls(mut self, certificates: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.network.identity = Some((certificates.into(), key.into()));
        self
    }
}
