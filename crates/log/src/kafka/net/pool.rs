//! At most one connection to each broker, opened when it is needed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::protocol::StrBytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Address, Connection, Dialer, text};
use crate::{LogError, Result};

/// For this long after a failure to connect, callers get the same error, so that many callers make only one attempt.
const RECONNECT_BACKOFF: Duration = Duration::from_millis(50);

/// A set of connections. A broker serves one request of a connection at a time, so each kind of request that may block
/// has a pool of its own.
pub struct Pool {
    dialer: Arc<Dialer>,
    client_id: Option<StrBytes>,
    slots: Mutex<HashMap<Address, Arc<tokio::sync::Mutex<PoolEntry>>>>,
}

#[derive(Default)]
enum PoolEntry {
    #[default]
    Empty,
    Open(Connection),
    Failed(Instant, LogError),
}

impl Pool {
    pub fn new(dialer: &Arc<Dialer>) -> Self {
        Self { dialer: dialer.clone(), client_id: None, slots: Mutex::default() }
    }

    pub fn with_client_id(self, client_id: &str) -> Self {
        Self { client_id: Some(text(client_id)), ..self }
    }

    pub async fn get(&self, address: &Address) -> Result<Connection> {
        let slot = self.slots.lock().entry(address.clone()).or_default().clone();
        let mut slot = slot.lock().await;
        match &*slot {
            PoolEntry::Open(connection) if connection.is_open() => return Ok(connection.clone()),
            PoolEntry::Failed(at, error) if at.elapsed() < RECONNECT_BACKOFF => return Err(error.clone()),
            _ => {}
        }
        let dialed = self.dialer.dial(address, self.client_id.as_ref()).await;
        *slot = dialed.clone().map_or_else(|error| PoolEntry::Failed(Instant::now(), error), PoolEntry::Open);
        dialed
    }

    /// Lets go of every connection, and of whatever request may be blocking one.
    pub fn clear(&self) {
        self.slots.lock().clear();
    }
}
