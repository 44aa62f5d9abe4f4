//! The log cleaner: deletes expired and trimmed batches, and compacts, in steps too short to hold up a commit.
//!
//! Each partition stores when it is next due, so a round with nothing to do only reads. Any process may do the work,
//! and a lease keeps two processes from cleaning the same partition.

use std::sync::Arc;
use std::time::Duration;

use super::batches::{self, BatchRow, WorkBudget};
use super::database::Database;
use super::db_error::DbResult;
use super::partition::PartitionRow;
use super::policy::{Policy, SECOND, earlier};
use super::sql::Sql;
use super::transaction::{Durability, Tx};
use super::{compaction, writer};
use crate::{LogError, Recovery, Result};
use anabranch_types::{Millis, Offset};

pub const ROUND_INTERVAL: Duration = Duration::from_secs(5);
/// How long a lease lasts; every step renews it. It is also the pause before a failed clean-up is tried again.
const LEASE: Millis = 60 * SECOND;

/// Runs until it is aborted.
pub async fn run(db: Arc<Database>) {
    let mut last_trouble = None;
    loop {
        tokio::time::sleep(ROUND_INTERVAL).await;
        if let Err(error) = round(&db).await
            && last_trouble.replace(error.message.clone()).as_ref() != Some(&error.message)
        {
            tracing::warn!(target: "anabranch::log::embedded::janitor", "cannot clean up: {error}");
        }
    }
}

/// Does all the work that is due. An error in one partition does not stop the clean-up of the others.
pub async fn round(db: &Database) -> Result<()> {
    let now = db.now();
    let survey = move |db: &rusqlite::Connection| {
        let due: Vec<i64> = db.all(
            "SELECT id FROM partitions WHERE due_at <= ?1 AND leased_until <= ?1 ORDER BY due_at",
            [now],
            |row| row.get(0),
        )?;
        Ok((due, writer::needs_sweep(db, now)?))
    };
    let (due, mut needs_sweep) = db.read(survey).await?;
    while needs_sweep {
        needs_sweep = db.write(Durability::Unsynced, writer::sweep).await?;
    }
    let mut outcome = Ok(());
    for partition in due {
        outcome = outcome.and(clean(db, partition).await);
    }
    outcome
}

async fn clean(db: &Database, partition: i64) -> Result<()> {
    let Some(mut lease) = Lease::take(db, partition).await? else { return Ok(()) };
    while lease.step(drop_oldest).await? {}
    let tombstones_due_at = match lease.row.policy {
        Policy::Compact(rules) if lease.row.name.is_some() => compaction::compact(&mut lease, rules).await?,
        _ => None,
    };
    lease.release(tombstones_due_at).await
}

/// Deletes the oldest batches that are trimmed or expired, up to one budget. Returns whether more may be left.
fn drop_oldest(tx: &Tx, row: &mut PartitionRow) -> DbResult<bool> {
    let mut budget = WorkBudget::default();
    let mut unwanted = Vec::new();
    batches::scan(tx, row, Offset(0), |entry| {
        let taken = drop_at(row, &entry).is_some_and(|time| time <= tx.now) && budget.admits(entry.bytes);
        unwanted.extend(taken.then_some(entry));
        Ok(taken)
    })?;
    for entry in unwanted {
        entry.remove(tx, row)?;
        row.start = row.start.max(entry.next_offset);
    }
    Ok(budget.is_full())
}

/// When a whole batch may be deleted: at once if it was trimmed, and otherwise when its retention ends.
fn drop_at(row: &PartitionRow, entry: &BatchRow) -> Option<Millis> {
    if entry.next_offset <= row.start { Some(0) } else { row.expiry_of(entry.written_at) }
}

/// The exclusive right to change a partition's stored batches. Commits can still append to the partition.
pub struct Lease<'a> {
    pub db: &'a Database,
    /// The partition as the last step left it. `leased_until` is the fencing token: a process that takes the lease over
    /// writes a later time, which makes this holder's next step fail.
    pub row: PartitionRow,
}

impl<'a> Lease<'a> {
    async fn take(db: &'a Database, partition: i64) -> Result<Option<Self>> {
        let work = move |tx: &mut Tx| {
            let is_free_and_due =
                |row: &PartitionRow| row.leased_until <= tx.now && row.due_at.is_some_and(|due| due <= tx.now);
            let Some(mut row) = PartitionRow::with_id(tx, partition)?.filter(is_free_and_due) else { return Ok(None) };
            row.leased_until = tx.now + LEASE;
            row.save(tx)?;
            Ok(Some(row))
        };
        Ok(db.write(Durability::Unsynced, work).await?.map(|row| Self { db, row }))
    }

    /// Runs `work` as one transaction if the lease still holds, renews it, and saves the row.
    pub async fn step<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&Tx, &mut PartitionRow) -> DbResult<T> + Send + 'static,
    ) -> Result<T> {
        let PartitionRow { id, leased_until, .. } = self.row;
        let guarded = move |tx: &mut Tx| {
            let lost = || LogError::new(Recovery::Retry, "another process took over a partition's clean-up");
            let mut row =
                PartitionRow::with_id(tx, id)?.filter(|row| row.leased_until == leased_until).ok_or_else(lost)?;
            row.leased_until = leased_until.max(tx.now + LEASE);
            let value = work(tx, &mut row)?;
            row.save(tx)?;
            Ok((value, row))
        };
        let (value, row) = self.db.write(Durability::Unsynced, guarded).await?;
        self.row = row;
        Ok(value)
    }

    /// Gives up the lease, and computes when the partition is next due from its current row, because it may have been
    /// written, trimmed or deleted meanwhile.
    async fn release(mut self, tombstones_due_at: Option<Millis>) -> Result<()> {
        self.step(move |tx, row| {
            let mut oldest = None;
            batches::scan(tx, row, Offset(0), |entry| {
                oldest = Some(entry);
                Ok(false)
            })?;
            row.leased_until = 0;
            row.due_at = earlier(tombstones_due_at, oldest.and_then(|entry| drop_at(row, &entry)));
            if let Policy::Compact(rules) = row.policy {
                row.due_at = earlier(row.due_at, rules.due_at(tx.now, row.clean_bytes, row.dirty_bytes));
            }
            if row.name.is_none() && oldest.is_none() {
                tx.run("DELETE FROM partitions WHERE id = ?", [row.id])?;
            }
            Ok(())
        })
        .await
    }
}
