//! Async access to the SQLite database.
//!
//! SQLite's calls block, so they run on one writing thread and a few reading threads. In a simulation they run on the
//! caller's thread instead, which keeps the simulation deterministic.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::db_error::DbResult;
use super::schema;
use super::suspension::SuspendGuard;
use super::transaction::{self, Durability, SideFiles, StallReason, Tx, WriteConnection};
use super::wake::{self, Waiters, Watch, WatchKey};
use crate::clock::WallClock;
use crate::{LogError, Recovery, Result};
use anabranch_types::Millis;

/// At least two, so that one long read does not hold up the others.
const READ_THREADS: std::ops::RangeInclusive<usize> = 2..=4;

type ReadJob = Box<dyn FnOnce(&Connection) + Send>;
type WriteJob = Box<dyn FnOnce(&mut WriteConnection) + Send>;

/// An open database. Its threads end when it is dropped.
pub struct Database {
    path: PathBuf,
    clock: WallClock,
    waiters: Arc<Waiters>,
    stall_reason: StallReason,
    runner: Runner,
}

enum Runner {
    /// Each caller awaits its answer, so the queues are no longer than there are callers.
    Threads {
        reads: mpsc::Sender<ReadJob>,
        writes: mpsc::Sender<WriteJob>,
    },
    InPlace(Box<Mutex<WriteConnection>>),
}

impl Database {
    pub fn open(path: &Path) -> DbResult<Self> {
        let clock = WallClock::System;
        let waiters = Waiters::new(fastrand::i64(..));
        let _suspend_guard = SuspendGuard::begin();
        let files = SideFiles::of(path)?;
        let stall_reason = files.stall_reason();
        let mut writer = WriteConnection::new(schema::open(path)?, clock, waiters.clone(), Some(files))?;
        let (writes, jobs) = mpsc::channel::<WriteJob>();
        spawn("log-write", move || {
            for job in jobs {
                job(&mut writer);
                if let Err(error) = writer.bound_wal() {
                    tracing::debug!(target: "anabranch::log::embedded::database", "cannot checkpoint the embedded log: {error}");
                }
            }
        })?;

        let (reads, jobs) = mpsc::channel::<ReadJob>();
        let jobs = Arc::new(Mutex::new(jobs));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        for _ in 0..cores.clamp(*READ_THREADS.start(), *READ_THREADS.end()) {
            let (connection, jobs) = (schema::connect(path)?, jobs.clone());
            let next_job = move || jobs.lock().recv().ok();
            spawn("log-read", move || std::iter::from_fn(next_job).for_each(|job| job(&connection)))?;
        }

        let (connection, polled) = (schema::connect(path)?, Arc::downgrade(&waiters));
        let seen = wake::latest_change(&connection)?;
        spawn("log-poll", move || wake::poll(&connection, &polled, seen))?;
        Ok(Self { path: path.to_owned(), clock, waiters, stall_reason, runner: Runner::Threads { reads, writes } })
    }

    pub fn in_memory(clock: WallClock) -> DbResult<Self> {
        let waiters = Waiters::new(0);
        let writer = WriteConnection::new(schema::open_in_memory()?, clock, waiters.clone(), None)?;
        Ok(Self {
            path: ":memory:".into(),
            clock,
            waiters,
            stall_reason: StallReason::default(),
            runner: Runner::InPlace(Box::new(Mutex::new(writer))),
        })
    }

    pub fn now(&self) -> Millis {
        self.clock.now()
    }

    /// Describes the holder of the write lock, if this process has been waiting long for the lock.
    pub fn stall_reason(&self) -> Option<String> {
        self.stall_reason.lock().clone()
    }

    pub fn watch(&self, key: WatchKey) -> Watch {
        self.waiters.watch(key)
    }

    /// Runs `work` on a snapshot. It never waits for a write.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> DbResult<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let job = move |connection: &Connection| {
            if !reply.is_closed() {
                reply.send(transaction::read(connection, work)).ok();
            }
        };
        match &self.runner {
            Runner::Threads { reads, .. } => drop(reads.send(Box::new(job))),
            Runner::InPlace(writer) => job(writer.lock().connection()),
        }
        self.receive(answer, Recovery::Refused).await
    }

    /// Like [`Self::write_once`], for idempotent work. An unknown outcome is reported as one that can be retried.
    pub async fn write<T: Send + 'static>(
        &self,
        durability: Durability,
        work: impl FnOnce(&mut Tx) -> DbResult<T> + Send + 'static,
    ) -> Result<T> {
        self.write_once(durability, work).await.map_err(|error| match error.recovery {
            Recovery::Unknown => LogError { recovery: Recovery::Retry, ..error },
            _ => error,
        })
    }

    /// Runs `work` as one transaction. Writes run in the order they were asked for, even if the future is dropped.
    pub async fn write_once<T: Send + 'static>(
        &self,
        durability: Durability,
        work: impl FnOnce(&mut Tx) -> DbResult<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let asked_at = Instant::now();
        let job = move |writer: &mut WriteConnection| drop(reply.send(writer.write(durability, asked_at, work)));
        match &self.runner {
            Runner::Threads { writes, .. } => drop(writes.send(Box::new(job))),
            Runner::InPlace(writer) => job(&mut writer.lock()),
        }
        self.receive(answer, Recovery::Unknown).await
    }

    async fn receive<T>(&self, answer: oneshot::Receiver<DbResult<T>>, if_lost: Recovery) -> Result<T> {
        let lost =
            |_| LogError::new(if_lost, format!("the embedded log `{}`: its thread has died", self.path.display()));
        answer.await.map_err(lost)?.map_err(|db_error| db_error.at(&self.path))
    }
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(body).map(drop)
}
