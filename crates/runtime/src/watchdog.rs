//! Detects a worker that is stuck, as opposed to busy or idle, and revokes its access to the store.
//!
//! Heartbeats come from another thread, so without this a stuck worker would keep its tasks for ever.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use anabranch_engine::state::Store;

/// A slice of work takes milliseconds. This leaves room for a slow disk.
const MIN_STUCK_TIMEOUT: Duration = Duration::from_secs(30);
/// The timeout is counted in steps, so that a pause of the whole process, however long, counts as only one step.
const STEPS: u32 = 6;

/// Shared by one worker and its group member. The member pings, and the worker answers between slices of work.
pub struct WorkerWatchdog {
    ping: Notify,
    answer: Notify,
    store: Mutex<Store>,
    pub stuck_timeout: Duration,
}

impl WorkerWatchdog {
    pub fn new(store: &Store, session_timeout: Duration) -> Self {
        let (ping, answer, stuck_timeout) = (Notify::new(), Notify::new(), session_timeout.max(MIN_STUCK_TIMEOUT));
        Self { ping, answer, store: Mutex::new(store.with_new_lease()), stuck_timeout }
    }

    /// Waits for a ping and answers it. The worker polls this in its main loop. Cancel-safe.
    pub async fn answer(&self) {
        self.ping.notified().await;
        self.answer.notify_one();
    }

    /// Pings the worker at intervals. Returns when a ping has gone unanswered for the whole timeout.
    pub async fn until_stuck(&self) {
        let step = self.stuck_timeout / STEPS;
        loop {
            sleep(step).await;
            self.ping.notify_one();
            let mut silent = 0;
            while timeout(step, self.answer.notified()).await.is_err() {
                silent += 1;
                if silent == STEPS {
                    return;
                }
            }
        }
    }

    /// Returns when a stuck worker answers after all.
    pub async fn until_responsive(&self) {
        self.answer.notified().await;
    }

    /// The store handle with which the worker opens its tasks.
    pub fn store(&self) -> Store {
        self.store.lock().clone()
    }

    /// Revokes the worker's store handle and makes a new one. The tasks that the worker has open can write nothing
    /// more, so another worker may open them.
    pub fn revoke_store(&self) {
        let mut store = self.store.lock();
        store.revoke_lease();
        *store = store.with_new_lease();
    }
}
