//! Wakes those who wait for a partition or a group, and only those.
//!
//! A transaction names the subjects that it changed. Its own process wakes their waiters at once. Other processes find
//! them in the `changes` table, which one thread polls for all of its waiters.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::sql::Sql;
use super::suspension::InUse;
use anabranch_types::Partition;

/// A process that falls further behind wakes all its waiters.
const KEPT_CHANGES: i64 = 512;
/// Waking up is most of what an idle instance costs, so the first change after a silence may wait this long.
const IDLE_POLL: Duration = Duration::from_millis(50);
/// Used for `BRISK_PERIOD` after another process has woken someone here, since more is likely to follow. The period
/// spans the gaps in traffic as slow as a record a second.
const BRISK_POLL: Duration = Duration::from_millis(2);
const BRISK_PERIOD: Duration = Duration::from_millis(1500);

/// A digest of what is waited for. A collision costs only a needless look.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject(u64);

impl Subject {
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
    by_subject: Mutex<BTreeMap<Subject, Entry>>,
}

#[derive(Debug, Default)]
struct Entry {
    notify: Arc<Notify>,
    watches: usize,
}

/// An interest in one subject, which ends when this is dropped.
pub struct Watch {
    waiters: Arc<Waiters>,
    subject: Subject,
    notify: Arc<Notify>,
}

impl Waiters {
    pub fn new(origin: i64) -> Arc<Self> {
        Arc::new(Self { origin, by_subject: Mutex::default() })
    }

    pub fn watch(self: &Arc<Self>, subject: Subject) -> Watch {
        let mut by_subject = self.by_subject.lock();
        let entry = by_subject.entry(subject).or_default();
        entry.watches += 1;
        Watch { waiters: self.clone(), subject, notify: entry.notify.clone() }
    }

    /// Whether anyone was waiting.
    pub fn wake(&self, subjects: impl IntoIterator<Item = Subject>) -> bool {
        let by_subject = self.by_subject.lock();
        let entries = subjects.into_iter().filter_map(|subject| by_subject.get(&subject));
        entries.inspect(|entry| entry.notify.notify_waiters()).count() > 0
    }

    /// Tells other processes, as part of the transaction that made the change.
    pub fn publish(&self, transaction: &Connection, subjects: &[Subject]) -> rusqlite::Result<()> {
        let encoded: Vec<u8> = subjects.iter().flat_map(|subject| subject.0.to_be_bytes()).collect();
        transaction.run("INSERT INTO changes (origin, subjects) VALUES (?, ?)", (self.origin, encoded))?;
        transaction.run("DELETE FROM changes WHERE serial <= ?", [transaction.last_insert_rowid() - KEPT_CHANGES])?;
        Ok(())
    }

    /// Wakes for what others published after `seen`, and moves that on. Returns whether anyone was waiting.
    fn catch_up(&self, connection: &Connection, seen: &mut i64) -> rusqlite::Result<bool> {
        let changes: Vec<(i64, i64, Vec<u8>)> = connection.all(
            "SELECT serial, origin, subjects FROM changes WHERE serial > ? ORDER BY serial",
            [*seen],
            |row| row.try_into(),
        )?;
        let mut woke = false;
        for (serial, origin, subjects) in changes {
            if serial != *seen + 1 {
                self.by_subject.lock().values().for_each(|entry| entry.notify.notify_waiters());
            } else if origin != self.origin {
                woke |= self.wake(subjects.as_chunks().0.iter().map(|bytes| Subject(u64::from_be_bytes(*bytes))));
            }
            *seen = serial;
        }
        Ok(woke)
    }
}

impl Watch {
    /// Completes at the first change after this call, so call it before looking.
    pub fn changed(&self) -> Notified<'_> {
        self.notify.notified()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut by_subject = self.waiters.by_subject.lock();
        if let Some(entry) = by_subject.get_mut(&self.subject) {
            entry.watches -= 1;
            if entry.watches == 0 {
                by_subject.remove(&self.subject);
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
    let mut brisk_until = Instant::now();
    loop {
        std::thread::sleep(if Instant::now() < brisk_until { BRISK_POLL } else { IDLE_POLL });
        let Some(waiters) = waiters.upgrade() else { return };
        let _in_use = InUse::begin();
        match waiters.catch_up(connection, &mut seen) {
            Ok(true) => brisk_until = Instant::now() + BRISK_PERIOD,
            Ok(false) => {}
            // Nothing is missed, since `seen` has not moved. Requests report the same trouble to their callers.
            Err(error) => {
                tracing::debug!(target: "anabranch::log::embedded::wake", "cannot read the embedded log's changes: {error}")
            }
        }
    }
}
