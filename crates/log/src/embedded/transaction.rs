//! Runs transactions on a connection, and shares SQLite's one write lock fairly between processes.

use std::fs::File;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::Connection;

use super::db_error::{DbError, DbResult, is_busy};
use super::sql::Sql;
use super::suspension::{SuspendGuard, describe_holder};
use super::wake::{Waiters, WatchKey};
use crate::clock::WallClock;
use anabranch_types::Millis;

/// How long a write may wait for the lock, its time in this process's queue included.
const LOCK_TIMEOUT: Duration = Duration::from_secs(15);
/// A waiter tries again after a fiftieth of the time that it has waited, within these bounds.
const MIN_LOCK_POLL: Duration = Duration::from_micros(200);
const MAX_LOCK_POLL: Duration = Duration::from_millis(2);
/// How long a process lets waiting processes go first. It is longer than `MAX_LOCK_POLL`, so that they get a turn, and
/// bounded because a waiter may be suspended.
const MAX_GIVE_WAY: Duration = Duration::from_millis(3);
/// No ordinary transaction takes this long, so a waiter reports who holds the lock at this interval.
const REPORT_HOLDER_EVERY: Duration = Duration::from_secs(2);

const CHECKPOINT_PAGES: u32 = 2048;
/// The write-ahead log is cut back to this whenever it starts over.
const KEPT_WAL_BYTES: u64 = 32 << 20;
/// Overlapping readers can keep the write-ahead log from ever starting over. Past this size, the writer waits for them.
const MAX_WAL_BYTES: u64 = 2 * KEPT_WAL_BYTES;
const CHECKPOINT_TIMEOUT: Duration = Duration::from_millis(100);
const WAL_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// What a write survives. Every write survives the end of its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Survives power loss, and so does every write before it.
    Synced,
    /// Power loss may undo it as a whole, with the writes after it.
    Unsynced,
}

/// An open write transaction.
pub struct Tx<'a> {
    connection: &'a Connection,
    /// The time at which the write lock was taken.
    pub now: Millis,
    changed: Vec<WatchKey>,
}

impl Tx<'_> {
    /// Wakes everyone who watches `key`, in every process, if this transaction commits.
    pub fn announce(&mut self, key: WatchKey) {
        self.changed.push(key);
    }
}

impl Deref for Tx<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection
    }
}

/// Runs `work` on one snapshot.
pub fn read<T>(connection: &Connection, work: impl FnOnce(&Connection) -> DbResult<T>) -> DbResult<T> {
    let _suspend_guard = SuspendGuard::begin();
    connection.run("BEGIN", [])?;
    let _end = RollbackGuard(connection);
    work(connection)
}

/// Rolls the transaction back when dropped, unless a commit or an error has already ended it.
struct RollbackGuard<'a>(&'a Connection);

impl Drop for RollbackGuard<'_> {
    fn drop(&mut self) {
        if !self.0.is_autocommit()
            && let Err(error) = self.0.run("ROLLBACK", [])
        {
            tracing::warn!(target: "anabranch::log::embedded::transaction", "cannot roll back a transaction of the embedded log: {error}");
        }
    }
}

/// The one connection through which a process writes.
pub struct WriteConnection {
    connection: Connection,
    clock: WallClock,
    waiters: Arc<Waiters>,
    durability: Option<Durability>,
    /// `None` for a database in memory.
    files: Option<SideFiles>,
}

/// Describes the holder of the write lock. It is set after a long wait, and cleared when this process gets the lock.
pub type StallReason = Arc<Mutex<Option<String>>>;

/// The files beside the database.
pub struct SideFiles {
    /// Always empty. A process holds a shared lock on it while it waits for the write lock.
    waiting: File,
    database: PathBuf,
    /// The write-ahead log's index, which has SQLite's locks.
    index: PathBuf,
    wal: PathBuf,
    wal_checked_at: Instant,
    stall_reason: StallReason,
}

impl SideFiles {
    pub fn of(database: &Path) -> std::io::Result<Self> {
        let beside = |suffix| {
            let mut name = database.as_os_str().to_owned();
            name.push(suffix);
            PathBuf::from(name)
        };
        let waiting = File::options().read(true).append(true).create(true).open(beside("-waiting"))?;
        let (database, index, wal) = (database.to_owned(), beside("-shm"), beside("-wal"));
        Ok(Self { waiting, database, index, wal, wal_checked_at: Instant::now(), stall_reason: StallReason::default() })
    }

    pub fn stall_reason(&self) -> StallReason {
        self.stall_reason.clone()
    }

    /// Begins a write transaction, taking turns with other processes.
    ///
    /// SQLite's lock has no queue, so a busy process would take it again before any waiter noticed that it was free.
    /// The `waiting` file only adds fairness, so it is no error if the file system cannot lock it.
    fn lock_in_turn(&self, connection: &Connection, asked_at: Instant) -> DbResult<SuspendGuard> {
        let (mut suspend_guard, started) = (SuspendGuard::begin(), Instant::now());
        // Let the waiting processes go first. Their shared locks make this exclusive lock fail.
        while matches!(self.waiting.try_lock(), Err(std::fs::TryLockError::WouldBlock))
            && started.elapsed() < MAX_GIVE_WAY
        {
            sleep(MIN_LOCK_POLL);
        }
        self.waiting.unlock().ok();
        // Then poll for SQLite's lock, and show the others that this process is waiting.
        let (mut queued, mut looked_at) = (false, started);
        let outcome = loop {
            match connection.run("BEGIN IMMEDIATE", []) {
                Ok(_) => break Ok(suspend_guard),
                Err(error) if !is_busy(&error) => break Err(error.into()),
                Err(_) if asked_at.elapsed() >= LOCK_TIMEOUT => {
                    break Err(DbError::Locked(describe_holder(&self.index)));
                }
                Err(_) => {}
            }
            // Waiting for another process must not hold off Ctrl-Z, and a suspended process must not keep its turn.
            if suspend_guard.should_pause() {
                self.waiting.unlock().ok();
                queued = false;
                suspend_guard.pause();
            }
            queued = queued || self.waiting.try_lock_shared().is_ok();
            if looked_at.elapsed() >= REPORT_HOLDER_EVERY {
                self.report_holder();
                looked_at = Instant::now();
            }
            sleep((started.elapsed() / 50).clamp(MIN_LOCK_POLL, MAX_LOCK_POLL));
        };
        if queued {
            self.waiting.unlock().ok();
        }
        if outcome.is_ok() && self.stall_reason.lock().take().is_some() {
            tracing::info!(target: "anabranch::log::embedded::transaction", "able to write to the embedded log again");
        }
        outcome
    }

    fn report_holder(&self) {
        let (database, holder) = (self.database.display(), describe_holder(&self.index));
        let message = format!("waiting to write to the embedded log `{database}`: {holder}");
        if self.stall_reason.lock().replace(message.clone()).is_none_or(|known| known != message) {
            tracing::warn!(target: "anabranch::log::embedded::transaction", "{message}");
        }
    }
}

impl WriteConnection {
    pub fn new(
        connection: Connection,
        clock: WallClock,
        waiters: Arc<Waiters>,
        files: Option<SideFiles>,
    ) -> DbResult<Self> {
        connection.busy_timeout(Duration::ZERO)?;
        connection.pragma_update(None, "wal_autocheckpoint", CHECKPOINT_PAGES)?;
        connection.pragma_update(None, "journal_size_limit", KEPT_WAL_BYTES as i64)?;
        Ok(Self { connection, clock, waiters, durability: None, files })
    }

    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Runs `work` as one transaction.
    pub fn write<T>(
        &mut self,
        durability: Durability,
        asked_at: Instant,
        work: impl FnOnce(&mut Tx) -> DbResult<T>,
    ) -> DbResult<T> {
        let _suspend_guard = self.begin(durability, asked_at)?;
        let _end = RollbackGuard(&self.connection);
        let mut tx = Tx { connection: &self.connection, now: self.clock.now(), changed: Vec::new() };
        let value = work(&mut tx)?;
        // Other processes learn of the changes through the transaction itself. Local waiters are woken after the
        // commit, so that they find the changes when they read.
        if !tx.changed.is_empty() {
            self.waiters.publish(&tx, &tx.changed)?;
        }
        tx.run("COMMIT", []).map_err(DbError::of_commit)?;
        self.waiters.wake(tx.changed);
        Ok(value)
    }

    fn begin(&mut self, durability: Durability, asked_at: Instant) -> DbResult<Option<SuspendGuard>> {
        let Some(files) = &self.files else { return Ok(self.connection.run("BEGIN IMMEDIATE", []).map(|_| None)?) };
        if self.durability != Some(durability) {
            self.connection.execute_batch(match durability {
                Durability::Synced => "PRAGMA synchronous = FULL",
                Durability::Unsynced => "PRAGMA synchronous = NORMAL",
            })?;
            self.durability = Some(durability);
        }
        files.lock_in_turn(&self.connection, asked_at).map(Some)
    }

    /// Makes the write-ahead log start over if it has outgrown its bound. Call it between transactions.
    pub fn bound_wal(&mut self) -> rusqlite::Result<()> {
        let Some(files) = self.files.as_mut().filter(|files| files.wal_checked_at.elapsed() >= WAL_CHECK_INTERVAL)
        else {
            return Ok(());
        };
        let mut outcome = Ok(());
        if std::fs::metadata(&files.wal).is_ok_and(|wal| wal.len() > MAX_WAL_BYTES) {
            let _suspend_guard = SuspendGuard::begin();
            self.connection.busy_timeout(CHECKPOINT_TIMEOUT)?;
            outcome = self.connection.execute_batch("PRAGMA wal_checkpoint(RESTART)");
            self.connection.busy_timeout(Duration::ZERO)?;
        }
        files.wal_checked_at = Instant::now();
        outcome
    }
}
