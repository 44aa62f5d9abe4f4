//! Cleans up in the background, in steps short enough not to hold up a commit.
//!
//! Every partition says when it is next due, so a round with nothing to do is one small read. Any process may do the
//! work, and a lease keeps two from cleaning the same partition.

use std::sync::Arc;
use std::time::Duration;

use super::batches::{self, Entry, Step};
use super::database::Database;
use super::fault::Outcome;
use super::partition::PartitionRow;
use super::policy::{Policy, SECOND, earlier};
use super::sql::Sql;
use super::transaction::{Durability, Tx};
use super::{compaction, writer};
use crate::{LogError, Recovery, Result};
use anabranch_types::{Millis, Offset};

pub const ROUND_INTERVAL: Duration = Duration::from_secs(5);
/// Renewed by every step. It is also the pause before a clean-up that failed is tried again.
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

/// Does all that is due. Trouble with one partition does not keep it from the others.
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

/// Deletes one step of the batches that are trimmed or too old. Returns whether more may be left.
fn drop_oldest(tx: &Tx, row: &mut PartitionRow) -> Outcome<bool> {
    let mut step = Step::default();
    let mut unwanted = Vec::new();
    batches::scan(tx, row, Offset(0), |entry| {
        let taken = drop_at(row, &entry).is_some_and(|time| time <= tx.now) && step.admits(entry.bytes);
        unwanted.extend(taken.then_some(entry));
        Ok(taken)
    })?;
    for entry in unwanted {
        entry.remove(tx, row)?;
        row.start = row.start.max(entry.next_offset);
    }
    Ok(step.is_full())
}

/// When a batch is to go as a whole.
fn drop_at(row: &PartitionRow, entry: &Entry) -> Option<Millis> {
    if entry.next_offset <= row.start { Some(0) } else { row.expiry_of(entry.written_at) }
}

/// The sole right to change a partition's stored batches. Commits go on adding to them.
pub struct Lease<'a> {
    pub db: &'a Database,
    /// As the last step left it. Its `leased_until` is the proof: whoever takes over must write a later time.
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
        work: impl FnOnce(&Tx, &mut PartitionRow) -> Outcome<T> + Send + 'static,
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

    /// Says when the partition is next due, from how it stands now: it may have been written, trimmed or deleted meanwhile.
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
