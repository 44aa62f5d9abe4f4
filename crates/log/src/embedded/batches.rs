//! Stored record batches.
//!
//! A batch is two rows: a [`BatchRow`] gives its offsets in a partition, and a [`BatchBody`] holds its bytes. They are
//! separate so that a large transaction can write its bodies before it commits.

use std::fmt::Display;

use bytes::Bytes;
use rusqlite::Connection;

use super::db_error::{DbError, DbResult};
use super::partition::PartitionRow;
use super::sql::Sql;
use super::topics::MAX_BATCH_BYTES;
use super::transaction::Tx;
use anabranch_types::batch::{self, Batch};
use anabranch_types::{Millis, Offset};

/// A row of `batches`; the schema explains the fields.
#[derive(Clone, Copy, Debug)]
pub struct BatchRow {
    pub next_offset: Offset,
    pub base_offset: Offset,
    pub max_timestamp: Millis,
    pub written_at: Millis,
    pub tombstones_until: Option<Millis>,
    pub bytes: i64,
    pub body: i64,
}

/// A row of `bodies` that has not been given offsets in a partition yet.
#[derive(Clone, Copy, Debug)]
pub struct BatchBody {
    pub id: i64,
    pub bytes: i64,
    /// How many offsets the batch takes.
    offsets: i64,
    max_timestamp: Millis,
}

/// Visits the batches that end after `from`, in order, until `visit` returns false.
pub fn scan(
    db: &Connection,
    partition: &PartitionRow,
    from: Offset,
    mut visit: impl FnMut(BatchRow) -> DbResult<bool>,
) -> DbResult<()> {
    let mut statement = db.prepare_cached(
        "SELECT next_offset, base_offset, max_timestamp, written_at, tombstones_until, bytes, body
         FROM batches WHERE partition = ? AND next_offset > ? ORDER BY next_offset",
    )?;
    let mut rows = statement.query((partition.id, from.0))?;
    while let Some(row) = rows.next()? {
        let (next, base, max_timestamp, written_at, tombstones_until, bytes, body) = row.try_into()?;
        let (next_offset, base_offset) = (Offset(next), Offset(base));
        if !visit(BatchRow { next_offset, base_offset, max_timestamp, written_at, tombstones_until, bytes, body })? {
            break;
        }
    }
    Ok(())
}

impl BatchRow {
    /// The batch, checked and uncompressed.
    pub fn load(&self, db: &Connection, partition: &PartitionRow) -> DbResult<Batch> {
        let bytes = db.first("SELECT header, records FROM bodies WHERE id = ?", [self.body], |row| {
            Ok([row.get_ref(0)?.as_blob()?, row.get_ref(1)?.as_blob()?].concat())
        })?;
        let Some(batch) = batch::split(Bytes::from(bytes.unwrap_or_default())).next() else {
            return Err(damaged(partition, format!("the record batch at offset {} is cut off", self.base_offset)));
        };
        // A body is stored before its offsets are known, so the base offset is filled in here.
        batch
            .and_then(|batch| batch.at(self.base_offset).decompress(MAX_BATCH_BYTES))
            .map_err(|error| damaged(partition, batch::BatchError { offset: self.base_offset, ..error }))
    }

    pub fn save(&self, tx: &Tx, partition: &PartitionRow) -> DbResult<()> {
        let Self { next_offset, base_offset, max_timestamp, written_at, tombstones_until, bytes, body } = *self;
        tx.run(
            "INSERT OR REPLACE INTO batches VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (partition.id, next_offset.0, base_offset.0, max_timestamp, written_at, tombstones_until, bytes, body),
        )?;
        Ok(())
    }

    /// Deletes the batch. The caller saves `partition`.
    pub fn remove(&self, tx: &Tx, partition: &mut PartitionRow) -> DbResult<()> {
        tx.run("DELETE FROM batches WHERE partition = ? AND next_offset = ?", (partition.id, self.next_offset.0))?;
        *self.counted_in(partition) -= self.bytes;
        BatchBody::delete(tx, self.body)
    }

    /// Replaces the stored batch by `batch`, which covers the same offsets. The caller saves `partition`.
    pub fn replace(&self, tx: &Tx, partition: &mut PartitionRow, batch: &Batch) -> DbResult<()> {
        BatchBody::delete(tx, self.body)?;
        let BatchBody { id, bytes, max_timestamp, .. } = BatchBody::store(tx, batch)?;
        *self.counted_in(partition) += bytes - self.bytes;
        Self { body: id, bytes, max_timestamp, ..*self }.save(tx, partition)
    }

    /// The partition's byte count that includes this batch: the clean (compacted) one or the dirty one.
    fn counted_in<'a>(&self, partition: &'a mut PartitionRow) -> &'a mut i64 {
        if self.next_offset <= partition.clean_offset { &mut partition.clean_bytes } else { &mut partition.dirty_bytes }
    }
}

impl BatchBody {
    pub fn store(tx: &Tx, batch: &Batch) -> DbResult<Self> {
        let (header, records) = batch.encoded();
        tx.run("INSERT INTO bodies (header, records) VALUES (?, ?)", (header, &records[..]))?;
        Ok(Self {
            id: tx.last_insert_rowid(),
            bytes: batch.len_bytes() as i64,
            offsets: i64::from(batch.header().last_offset_delta) + 1,
            max_timestamp: batch.header().max_timestamp,
        })
    }

    pub fn delete(tx: &Tx, id: i64) -> DbResult<()> {
        tx.run("DELETE FROM bodies WHERE id = ?", [id])?;
        Ok(())
    }

    /// Gives the body the partition's next offsets. The caller saves `partition`.
    pub fn append_to(self, tx: &Tx, partition: &mut PartitionRow) -> DbResult<()> {
        let base_offset = partition.end;
        partition.grow(tx.now, self.offsets, self.bytes);
        let entry = BatchRow {
            next_offset: partition.end,
            base_offset,
            max_timestamp: self.max_timestamp,
            written_at: tx.now,
            tombstones_until: None,
            bytes: self.bytes,
            body: self.id,
        };
        entry.save(tx, partition)
    }
}

pub fn damaged(partition: &PartitionRow, cause: impl Display) -> DbError {
    DbError::Unreadable(match &partition.name {
        Some(name) => format!("in {name}, {cause}"),
        None => format!("in a deleted topic, {cause}"),
    })
}

/// Bounds the batches that one transaction, or one job of a reading thread, handles, so that others never wait long.
#[derive(Debug, Default)]
pub struct WorkBudget {
    batches: usize,
    bytes: i64,
}

impl WorkBudget {
    pub const MAX_BATCHES: usize = 1024;
    pub const MAX_BYTES: i64 = 4 << 20;

    /// Counts a batch against the budget. Returns false, and counts nothing, if the budget is already used up.
    pub fn admits(&mut self, bytes: i64) -> bool {
        if self.is_full() {
            return false;
        }
        self.batches += 1;
        self.bytes += bytes;
        true
    }

    pub fn is_full(&self) -> bool {
        self.batches >= Self::MAX_BATCHES || self.bytes >= Self::MAX_BYTES
    }
}
