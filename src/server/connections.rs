//! The open connections. When there are too many, the one that has been idle longest is closed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::timeout;

/// The state and the log need file descriptors too.
const MAX_CONNECTIONS: usize = 512;
/// A client has this long to send its request, even while other clients wait to connect.
const MIN_IDLE: Duration = Duration::from_millis(250);
const EVICTION_WAIT: Duration = Duration::from_millis(25);

#[derive(Default)]
pub struct Connections {
    tasks: JoinSet<()>,
    open: HashMap<Id, (AbortHandle, Activity)>,
}

/// Since when a connection has been waiting for its client, if it is.
#[derive(Clone)]
pub struct Activity(Arc<Mutex<Option<Instant>>>);

impl Activity {
    /// It is the client's turn, to send more or to read an answer.
    pub fn await_client(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    /// The instance is working on an answer, or sending a stream.
    pub fn serve(&self) {
        *self.0.lock() = None;
    }
}

impl Connections {
    /// Runs a new connection. At the limit it takes the place of the one that has been silent longest, so that idle
    /// clients cannot keep a health probe out.
    pub async fn admit<F>(&mut self, serve_http: impl FnOnce(Activity) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        while self.open.len() >= MAX_CONNECTIONS {
            self.make_room().await;
        }
        let activity = Activity(Arc::new(Mutex::new(Some(Instant::now()))));
        let task = self.tasks.spawn(serve_http(activity.clone()));
        self.open.insert(task.id(), (task, activity));
    }

    /// Closes the connection that has been silent longest, if any has been for long enough, and waits briefly for one
    /// to end. Returns whether one has.
    pub async fn make_room(&mut self) -> bool {
        let silent = self.open.values().filter_map(|(task, activity)| Some((task, (*activity.0.lock())?)));
        if let Some((task, since)) = silent.min_by_key(|(_, since)| *since)
            && since.elapsed() >= MIN_IDLE
        {
            task.abort();
        }
        timeout(EVICTION_WAIT, self.forget_ended()).await.is_ok()
    }

    /// Waits until a connection has ended. Cancel-safe.
    pub async fn forget_ended(&mut self) {
        let Some(ended) = self.tasks.join_next_with_id().await else { return std::future::pending().await };
        self.open.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
    }
}
