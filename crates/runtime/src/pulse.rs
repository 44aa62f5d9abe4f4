//! Tells a worker that is stuck from one that is only busy or idle, and takes the store back from one that is.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use anabranch_engine::state::Store;

/// A slice of work takes milliseconds. This leaves room for a slow disk.
const MIN_PATIENCE: Duration = Duration::from_secs(30);
/// Silence is counted in steps, so that a time in which the whole process stood still counts as one.
const STEPS: u32 = 6;

/// Between one worker and its member of the group.
pub struct Pulse {
    question: Notify,
    answer: Notify,
    store: Mutex<Store>,
    pub patience: Duration,
}

impl Pulse {
    pub fn new(store: &Store, session_timeout: Duration) -> Self {
        let (question, answer, patience) = (Notify::new(), Notify::new(), session_timeout.max(MIN_PATIENCE));
        Self { question, answer, store: Mutex::new(store.lend()), patience }
    }

    /// For the worker to poll between its turns. Cancel-safe.
    pub async fn answer(&self) {
        self.question.notified().await;
        self.answer.notify_one();
    }

    /// Returns when the worker has left a question unanswered for too long.
    pub async fn stops(&self) {
        let step = self.patience / STEPS;
        loop {
            sleep(step).await;
            self.question.notify_one();
            let mut silent = 0;
            while timeout(step, self.answer.notified()).await.is_err() {
                silent += 1;
                if silent == STEPS {
                    return;
                }
            }
        }
    }

    /// Returns when it answers after all.
    pub async fn resumes(&self) {
        self.answer.notified().await;
    }

    /// What the worker opens its tasks with.
    pub fn store(&self) -> Store {
        self.store.lock().clone()
    }

    /// The tasks that the worker has open will write nothing more, so a sibling may open them.
    pub fn recall_store(&self) {
        let mut store = self.store.lock();
        store.recall();
        *store = store.lend();
    }
}
