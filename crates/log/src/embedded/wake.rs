//! Wakes the callers that wait for a change of a partition or a group.
//!
//! A transaction names the [`WatchKey`] of each thing that it changed, and its own process wakes their waiters at once.
//! Other processes find the keys in the `changes` table, which one thread in each process polls.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::sql::Sql;
use super::suspension::SuspendGuard;
use anabranch_types::Partition;

/// How many rows the `changes` table keeps. A process that falls further behind wakes all its waiters.
const KEPT_CHANGES: i64 = 512;
/// Polling is most of what an idle instance costs, so the first change after a quiet time may wait this long.
const IDLE_POLL: Duration = Duration::from_millis(50);
/// Used for `FAST_PERIOD` after another process has woken someone here, since more is likely to follow. The period
/// spans the gaps in traffic as slow as a record a second.
const FAST_POLL: Duration = Duration::from_millis(2);
const FAST_PERIOD: Duration = Duration::from_millis(1500);

/// A hash of the partition or group that is waited for. A collision costs only a needless read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WatchKey(u64);

impl WatchKey {
    pub fn partition(partition: &Partition) -> Self {
        Self::new(partition.topic.as_str(), partition.index)
    }

    pub fn group(name: &str) -> Self {
        Self::new(name, u32::MAX)
    }

    fn new(name: &str, number: u32) -> Self {
        Self(u64::from(crc_fast::crc32_iscsi(name.as_bytes())) << 32 | u64::from(number))
    }
}

/// The waiters of one open log.
#[derive(Debug)]
pub struct Waiters {
    /// Tells this log's changes from those made through other connections to the file.
    origin: i64,
    by_key: Mutex<BTreeMap<WatchKey, WatchEntry>>,
}

#[derive(Debug, Default)]
struct WatchEntry {
    notify: Arc<Notify>,
    watches: usize,
}

/// A subscription to one key, which ends when this is dropped.
pub struct Watch {
    waiters: Arc<Waiters>,
    key: WatchKey,
    notify: Arc<Notify>,
}

impl Waiters {
    pub fn new(origin: i64) -> Arc<Self> {
        Arc::new(Self { origin, by_key: Mutex::default() })
    }

    pub fn watch(self: &Arc<Self>, key: WatchKey) -> Watch {
        let mut by_key = self.by_key.lock();
        let entry = by_key.entry(key).or_default();
        entry.watches += 1;
        Watch { waiters: self.clone(), key, notify: entry.notify.clone() }
    }

    /// Wakes the waiters of `keys`. Returns whether there were any.
    pub fn wake(&self, keys: impl IntoIterator<Item = WatchKey>) -> bool {
        let by_key = self.by_key.lock();
        let entries = keys.into_iter().filter_map(|key| by_key.get(&key));
        entries.inspect(|entry| entry.notify.notify_waiters()).count() > 0
    }

    /// Tells other processes, as part of the transaction that made the change.
    pub fn publish(&self, transaction: &Connection, keys: &[WatchKey]) -> rusqlite::Result<()> {
        let encoded: Vec<u8> = keys.iter().flat_map(|key| key.0.to_be_bytes()).collect();
        transaction.run("INSERT INTO changes (origin, subjects) VALUES (?, ?)", (self.origin, encoded))?;
        transaction.run("DELETE FROM changes WHERE serial <= ?", [transaction.last_insert_rowid() - KEPT_CHANGES])?;
        Ok(())
    }

    /// Wakes the waiters of what other processes published after `seen`, and advances `seen`. Returns whether there
    /// were any.
    fn catch_up(&self, connection: &Connection, seen: &mut i64) -> rusqlite::Result<bool> {
        let changes: Vec<(i64, i64, Vec<u8>)> = connection.all(
            "SELECT serial, origin, subjects FROM changes WHERE serial > ? ORDER BY serial",
            [*seen],
            |row| row.try_into(),
        )?;
        let mut woke = false;
        for (serial, origin, keys) in changes {
            // A gap means that changes were deleted before this process read them, so any waiter may be concerned.
            if serial != *seen + 1 {
                self.by_key.lock().values().for_each(|entry| entry.notify.notify_waiters());
            } else if origin != self.origin {
                woke |= self.wake(keys.as_chunks().0.iter().map(|bytes| WatchKey(u64::from_be_bytes(*bytes))));
            }
            *seen = serial;
        }
        Ok(woke)
    }
}

impl Watch {
    /// Completes at the first change after this call, so call it before reading the database.
    pub fn changed(&self) -> Notified<'_> {
        self.notify.notified()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut by_key = self.waiters.by_key.lock();
        if let Some(entry) = by_key.get_mut(&self.key) {
            entry.watches -= 1;
            if entry.watches == 0 {
                by_key.remove(&self.key);
            }
        }
    }
}

/// The serial number of the latest change.
pub fn latest_change(connection: &Connection) -> rusqlite::Result<i64> {
    connection.query_row("SELECT coalesce(max(serial), 0) FROM changes", [], |row| row.get(0))
}

/// Follows other processes' changes after `seen`, until the log is closed.
pub fn poll(connection: &Connection, waiters: &Weak<Waiters>, mut seen: i64) {
    let mut fast_until = Instant::now();
    loop {
        std::thread::sleep(if Instant::now() < fast_until { FAST_POLL } else { IDLE_POLL });
        let Some(waiters) = waiters.upgrade() else { return };
        let _suspend_guard = SuspendGuard::begin();
        match waiters.catch_up(connection, &mut seen) {
            Ok(true) => fast_until = Instant::now() + FAST_PERIOD,
            Ok(false) => {}
            // Nothing is missed, since `seen` has not moved. Requests report the same trouble to their callers.
            Err(error) => {
                tracing::debug!(target: "anabranch::log::embedded::wake", "cannot read the embedded log's changes: {error}")
            }
        }
    }
}
