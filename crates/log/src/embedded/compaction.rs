//! Log compaction: removes each record that a later record with the same key has replaced.
//!
//! As in Kafka's log cleaner, a pass has two phases. The first indexes the latest offset of each key in the *dirty*
//! part of the partition, which is the part not yet compacted. The second goes through all batches up to the end of
//! that part, and rewrites those that lose a record. Only the rewriting of batches holds the write lock for any length
//! of time.
//!
//! The second phase goes from oldest to newest. So even if a pass is interrupted, the records that a tombstone deletes
//! are gone before the tombstone's own retention starts.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use rusqlite::Connection;

use super::batches::{self, BatchRow, WorkBudget, damaged};
use super::cleaner::Lease;
use super::db_error::DbResult;
use super::partition::PartitionRow;
use super::policy::{Compaction, TOMBSTONE_RETENTION, earlier};
use super::transaction::Tx;
use crate::Result;
use anabranch_types::batch::Batch;
use anabranch_types::{Millis, Offset};

/// A pass stops taking batches at this many keys, which take about 25 MiB. The next pass goes on from there.
const MAX_KEYS: usize = 750_000;

/// Runs one pass. Returns the earliest time at which a tombstone that the pass kept may be removed.
pub async fn compact(lease: &mut Lease<'_>, rules: Compaction) -> Result<Option<Millis>> {
    let mut pass = Box::new(CompactionPass::new(&lease.row, lease.db.now(), rules));
    let mut more = true;
    while more {
        let row = lease.row.clone();
        (more, pass) = lease.db.read(move |db| Ok((pass.index_keys(db, &row)?, pass))).await?;
        // An empty step renews the lease.
        lease.step(|_, _| Ok(())).await?;
    }
    more = true;
    while more {
        let (row, filtered);
        row = lease.row.clone();
        ((filtered, more), pass) = lease.db.read(move |db| Ok((pass.filter_batches(db, &row)?, pass))).await?;
        lease.step(move |tx, row| filtered.into_iter().try_for_each(|batch| batch.apply(tx, row))).await?;
    }
    Ok(pass.tombstones_due_at)
}

/// The progress of one compaction pass over one partition.
struct CompactionPass {
    started_at: Millis,
    /// Batches written after this are left alone.
    cutoff: Millis,
    /// Keys are held as 128-bit keyed digests, so that long ones take no more room.
    hashers: [RandomState; 2],
    /// The latest offset of each key in the dirty batches that have been indexed.
    latest: HashMap<[u64; 2], Offset, foldhash::fast::FixedState>,
    indexed_to: Offset,
    filtered_to: Offset,
    tombstones_due_at: Option<Millis>,
}

/// One batch, and what the pass has decided to do with it.
struct FilteredBatch {
    entry: BatchRow,
    action: BatchAction,
}

enum BatchAction {
    Keep,
    /// The batch keeps every record, and the retention of its tombstones starts now.
    SetDeleteHorizon,
    Shrink(Batch),
    Remove,
}

impl CompactionPass {
    fn new(row: &PartitionRow, now: Millis, rules: Compaction) -> Self {
        Self {
            started_at: now,
            cutoff: now - rules.lag,
            hashers: Default::default(),
            latest: HashMap::default(),
            indexed_to: row.clean_offset,
            filtered_to: Offset(0),
            tombstones_due_at: None,
        }
    }

    fn digest(&self, key: &[u8]) -> [u64; 2] {
        self.hashers.each_ref().map(|hasher| hasher.hash_one(key))
    }

    /// Indexes the keys of as many dirty batches as one budget allows. Returns whether more may be left.
    fn index_keys(&mut self, db: &Connection, row: &PartitionRow) -> DbResult<bool> {
        let mut budget = WorkBudget::default();
        batches::scan(db, row, self.indexed_to, |entry| {
            if entry.written_at > self.cutoff || self.latest.len() >= MAX_KEYS || !budget.admits(entry.bytes) {
                return Ok(false);
            }
            for record in entry.load(db, row)?.records() {
                let record = record.map_err(|error| damaged(row, error))?;
                self.latest.insert(self.digest(record.key.unwrap_or_default()), record.offset);
            }
            self.indexed_to = entry.next_offset;
            Ok(true)
        })?;
        Ok(budget.is_full())
    }

    /// Decides what to do with as many batches as one budget allows. Also returns whether more may be left.
    fn filter_batches(&mut self, db: &Connection, row: &PartitionRow) -> DbResult<(Vec<FilteredBatch>, bool)> {
        let mut budget = WorkBudget::default();
        let mut filtered = Vec::new();
        batches::scan(db, row, self.filtered_to, |entry| {
            if entry.next_offset > self.indexed_to || !budget.admits(entry.bytes) {
                return Ok(false);
            }
            filtered.push(self.filter_batch(entry, &entry.load(db, row)?).map_err(|error| damaged(row, error))?);
            self.filtered_to = entry.next_offset;
            Ok(true)
        })?;
        Ok((filtered, budget.is_full()))
    }

    fn filter_batch(
        &mut self,
        mut entry: BatchRow,
        batch: &Batch,
    ) -> std::result::Result<FilteredBatch, anabranch_types::batch::BatchError> {
        let had_delete_horizon = entry.tombstones_until.is_some();
        let until = entry.tombstones_until.unwrap_or(self.started_at + TOMBSTONE_RETENTION);
        let mut has_tombstones = false;
        let kept = batch.retain(|record| {
            let latest = self.latest.get(&self.digest(record.key.unwrap_or_default()));
            // Keep a record unless the index has another offset for its key, or it is a tombstone that has expired.
            let keep = latest.is_none_or(|latest| *latest == record.offset)
                && (record.value.is_some() || until > self.started_at);
            has_tombstones |= keep && record.value.is_none();
            keep
        })?;
        entry.tombstones_until = has_tombstones.then_some(until);
        self.tombstones_due_at = earlier(self.tombstones_due_at, entry.tombstones_until);
        let action = match kept.record_count() {
            0 => BatchAction::Remove,
            count if count < batch.record_count() => BatchAction::Shrink(kept),
            _ if has_tombstones && !had_delete_horizon => BatchAction::SetDeleteHorizon,
            _ => BatchAction::Keep,
        };
        Ok(FilteredBatch { entry, action })
    }
}

impl FilteredBatch {
    fn apply(self, tx: &Tx, row: &mut PartitionRow) -> DbResult<()> {
        let Self { entry, action } = self;
        // Count the batch as clean first, because `replace` and `remove` adjust the count that it is in.
        if entry.next_offset > row.clean_offset {
            row.clean_offset = entry.next_offset;
            row.dirty_bytes -= entry.bytes;
            row.clean_bytes += entry.bytes;
        }
        match action {
            BatchAction::Keep => Ok(()),
            BatchAction::SetDeleteHorizon => entry.save(tx, row),
            BatchAction::Shrink(batch) => entry.replace(tx, row, &batch),
            BatchAction::Remove => entry.remove(tx, row),
        }
    }
}
