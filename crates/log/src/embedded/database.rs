//! The database as async code sees it: work is handed to its threads, or run in place in a simulation.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::fault::Outcome;
use super::schema;
use super::suspension::InUse;
use super::transaction::{self, Durability, Obstacle, SideFiles, Tx, WriteConnection};
use super::wake::{self, Subject, Waiters, Watch};
use crate::clock::WallClock;
use crate::{LogError, Recovery, Result};
use anabranch_types::Millis;

/// At least two, so that one long read does not hold up the others.
const READ_THREADS: std::ops::RangeInclusive<usize> = 2..=4;

type ReadJob = Box<dyn FnOnce(&Connection) + Send>;
type WriteJob = Box<dyn FnOnce(&mut WriteConnection) + Send>;

/// Its threads end when it is dropped.
pub struct Database {
    path: PathBuf,
    clock: WallClock,
    waiters: Arc<Waiters>,
    obstacle: Obstacle,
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
    pub fn open(path: &Path) -> Outcome<Self> {
        let clock = WallClock::System;
        let waiters = Waiters::new(fastrand::i64(..));
        let _in_use = InUse::begin();
        let files = SideFiles::of(path)?;
        let obstacle = files.obstacle();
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
        Ok(Self { path: path.to_owned(), clock, waiters, obstacle, runner: Runner::Threads { reads, writes } })
    }

    pub fn in_memory(clock: WallClock) -> Outcome<Self> {
        let waiters = Waiters::new(0);
        let writer = WriteConnection::new(schema::open_in_memory()?, clock, waiters.clone(), None)?;
        Ok(Self {
            path: ":memory:".into(),
            clock,
            waiters,
            obstacle: Obstacle::default(),
            runner: Runner::InPlace(Box::new(Mutex::new(writer))),
        })
    }

    pub fn now(&self) -> Millis {
        self.clock.now()
    }

    /// Who has the write lock, while this process has been waiting long for it.
    pub fn obstacle(&self) -> Option<String> {
        self.obstacle.lock().clone()
    }

    pub fn watch(&self, subject: Subject) -> Watch {
        self.waiters.watch(subject)
    }

    /// Runs `work` on a snapshot. It never waits for a write.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Outcome<T> + Send + 'static,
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

    /// Like [`Self::write_once`], for work that does no harm if it is repeated. Its outcome is thus never unknown.
    pub async fn write<T: Send + 'static>(
        &self,
        durability: Durability,
        work: impl FnOnce(&mut Tx) -> Outcome<T> + Send + 'static,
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
        work: impl FnOnce(&mut Tx) -> Outcome<T> + Send + 'static,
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

    async fn receive<T>(&self, answer: oneshot::Receiver<Outcome<T>>, if_lost: Recovery) -> Result<T> {
        let lost =
            |_| LogError::new(if_lost, format!("the embedded log `{}`: its thread has died", self.path.display()));
        answer.await.map_err(lost)?.map_err(|fault| fault.at(&self.path))
    }
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(body).map(drop)
}
