//! The pool of writers with which an instance appends the records that clients send it.
//!
//! The writers are few and named after the process. So the broker keeps few transactional ids, and the next start of
//! the process, or the leader, can end a transaction that a crash left open.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{RuntimeConfig, RuntimeContext};
use anabranch_log::{Log, Recovery, Result, Writer};
use anabranch_types::batch::Batch;
use anabranch_types::{Partition, ProcessId};

const WRITERS: u32 = 4;
/// Enough for the largest request. Readers wait this long only if no instance outlives or follows one that dies.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(30);

/// A fixed pool of transactional writers.
pub struct Appenders {
    log: Arc<dyn Log>,
    /// One permit for each in `idle`.
    permits: Semaphore,
    idle: Mutex<Vec<Appender>>,
}

struct Appender {
    id: String,
    writer: Option<Box<dyn Writer>>,
}

impl Appenders {
    pub fn new(context: &RuntimeContext) -> Self {
        let idle = Self::writer_ids(&context.config, context.config.process).map(|id| Appender { id, writer: None });
        Self { log: context.log.clone(), permits: Semaphore::new(WRITERS as usize), idle: Mutex::new(idle.collect()) }
    }

    /// The names of the writers that `process` uses.
    pub(super) fn writer_ids(config: &RuntimeConfig, process: ProcessId) -> impl Iterator<Item = String> {
        (0..WRITERS).map(move |number| format!("{}-{process}-append-{number}", config.app))
    }

    /// Ends the transactions that this process left open when it last ran. They would time out anyway, so errors are
    /// ignored.
    pub async fn end_earlier_transactions(&self) {
        let _all = self.permits.acquire_many(WRITERS).await;
        let ids = Vec::from_iter(self.idle.lock().iter().filter(|one| one.writer.is_none()).map(|one| one.id.clone()));
        join_all(ids.iter().map(|id| self.log.writer(id, TRANSACTION_TIMEOUT))).await;
    }

    /// Commits `batches` in one transaction. It runs to its end even if the caller gives up, and gives `None`
    /// if the instance stops first.
    pub async fn commit(self: Arc<Self>, batches: Vec<(Partition, Batch)>) -> Option<Result<()>> {
        let transaction = tokio::spawn(async move {
            let _permit = self.permits.acquire().await;
            let mut appender = self.idle.lock().pop().expect("there is a writer for each permit");
            let mut outcome = appender.commit(&*self.log, &batches).await;
            // A leader that believed this process dead has fenced its writers. Nothing was committed, so a retry is
            // safe.
            if outcome.as_ref().is_err_and(|error| error.recovery == Recovery::Fenced) {
                outcome = appender.commit(&*self.log, &batches).await;
            }
            self.idle.lock().push(appender);
            outcome
        });
        transaction.await.ok()
    }
}

impl Appender {
    async fn commit(&mut self, log: &dyn Log, batches: &[(Partition, Batch)]) -> Result<()> {
        let mut writer = match self.writer.take() {
            Some(writer) => writer,
            None => log.writer(&self.id, TRANSACTION_TIMEOUT).await?,
        };
        let outcome = match writer.append(batches).await {
            Ok(()) => writer.commit(None).await.map(drop),
            Err(error) => Err(error),
        };
        self.writer = match outcome.as_ref().map_err(|error| error.recovery) {
            // A new writer settles the transaction, which readers would otherwise wait for.
            Err(Recovery::Fenced | Recovery::Unknown) => log.writer(&self.id, TRANSACTION_TIMEOUT).await.ok(),
            _ => Some(writer),
        };
        outcome
    }
}
