//! One partition's row, and the requests that read or trim it.

use rusqlite::{Connection, Row};

use super::batches;
use super::db_error::DbResult;
use super::policy::{Policy, earlier};
use super::sql::Sql;
use super::transaction::Tx;
use crate::{Fetch, LogError, Position, Recovery};
use anabranch_types::batch::Chunk;
use anabranch_types::{Millis, Offset, Partition, Topic, TopicId};

/// A row of `partitions`; the schema explains the fields.
#[derive(Clone, Debug)]
pub struct PartitionRow {
    pub id: i64,
    /// `None` once its topic is deleted.
    pub name: Option<Partition>,
    pub topic_id: TopicId,
    pub policy: Policy,
    pub start: Offset,
    pub end: Offset,
    pub clean_offset: Offset,
    pub clean_bytes: i64,
    pub dirty_bytes: i64,
    pub due_at: Option<Millis>,
    pub leased_until: Millis,
    retention: Option<Millis>,
}

impl PartitionRow {
    pub fn named(db: &Connection, partition: &Partition) -> DbResult<Self> {
        let Partition { topic, index } = partition;
        let row =
            db.first("SELECT * FROM partitions WHERE topic = ? AND number = ?", (topic.as_str(), index), Self::read)?;
        row.ok_or_else(|| {
            LogError::new(Recovery::MissingTopic, format!("{partition} does not exist")).in_topic(topic).into()
        })
    }

    pub fn with_id(db: &Connection, id: i64) -> DbResult<Option<Self>> {
        Ok(db.first("SELECT * FROM partitions WHERE id = ?", [id], Self::read)?)
    }

    fn read(row: &Row) -> rusqlite::Result<Self> {
        let (topic, index) = (row.get_ref(1)?.as_str_or_null()?, row.get(2)?);
        Ok(Self {
            id: row.get(0)?,
            name: topic.map(|topic| Partition { topic: Topic::new(topic), index }),
            topic_id: TopicId(row.get(3)?),
            policy: Policy::of(row.get(4)?),
            start: Offset(row.get(5)?),
            end: Offset(row.get(6)?),
            clean_offset: Offset(row.get(7)?),
            clean_bytes: row.get(8)?,
            dirty_bytes: row.get(9)?,
            due_at: row.get(10)?,
            leased_until: row.get(11)?,
            retention: row.get(12)?,
        })
    }

    /// Stores the fields that writing and cleaning change.
    pub fn save(&self, tx: &Tx) -> DbResult<()> {
        tx.run(
            "UPDATE partitions SET start_offset = ?, end_offset = ?, clean_offset = ?, clean_bytes = ?, dirty_bytes = ?,
             leased_until = ? WHERE id = ?",
            (self.start.0, self.end.0, self.clean_offset.0, self.clean_bytes, self.dirty_bytes, self.leased_until, self.id),
        )?;
        // A separate statement, because setting `due_at` rewrites a page of its index even if the value is the same.
        tx.run("UPDATE partitions SET due_at = ?1 WHERE id = ?2 AND due_at IS NOT ?1", (self.due_at, self.id))?;
        Ok(())
    }

    /// Accounts for a batch of `records` that is written at the end.
    pub fn grow(&mut self, now: Millis, records: i64, bytes: i64) {
        self.end.0 += records;
        self.dirty_bytes += bytes;
        self.due_at = earlier(self.due_at, self.expiry_of(now));
        if let Policy::Compact(compaction) = self.policy {
            self.due_at = earlier(self.due_at, compaction.due_at(now, self.clean_bytes, self.dirty_bytes));
        }
    }

    /// When a batch expires. Retention counts from the write, so that replayed old events are not deleted at once.
    pub fn expiry_of(&self, written_at: Millis) -> Option<Millis> {
        self.retention.map(|age| written_at.saturating_add(age))
    }

    fn out_of_range(&self, partition: &Partition, offset: Offset) -> LogError {
        let message = format!("{partition} has no offset {offset}: it runs from {} to {}", self.start, self.end);
        LogError::new(Recovery::OutOfRange, message).in_topic(&partition.topic)
    }
}

/// Reads from `request.from` on, at least one batch if there is any. It never waits, whatever `request.wait` says.
pub fn fetch(db: &Connection, request: &Fetch) -> DbResult<Chunk> {
    let row = PartitionRow::named(db, &request.partition)?;
    if !(row.start..=row.end).contains(&request.from) {
        return Err(row.out_of_range(&request.partition, request.from).into());
    }
    let mut chunk =
        Chunk { topic_id: row.topic_id, from: request.from, next: row.end, end: row.end, batches: Vec::new() };
    let mut bytes = 0;
    batches::scan(db, &row, request.from, |entry| {
        if bytes > 0 && bytes + entry.bytes as usize > request.max_bytes {
            chunk.next = entry.base_offset;
            return Ok(false);
        }
        let batch = match entry.load(db, &row) {
            // What comes before damage can still be read, and the next fetch gets the error.
            Err(_) if bytes > 0 => {
                chunk.next = entry.base_offset;
                return Ok(false);
            }
            loaded => loaded?,
        };
        bytes += batch.len_bytes();
        chunk.batches.push(batch);
        Ok(true)
    })?;
    Ok(chunk)
}

pub fn offset(db: &Connection, partition: &Partition, at: Position) -> DbResult<Offset> {
    let row = PartitionRow::named(db, partition)?;
    let time = match at {
        Position::Earliest => return Ok(row.start),
        Position::End | Position::Latest => return Ok(row.end),
        Position::Time(time) => time,
    };
    let mut found = None;
    batches::scan(db, &row, row.start, |entry| {
        if entry.max_timestamp >= time {
            for record in entry.load(db, &row)?.records() {
                let record = record.map_err(|error| batches::damaged(&row, error))?;
                if record.offset >= row.start && record.timestamp >= time {
                    found = Some(record.offset);
                    break;
                }
            }
        }
        Ok(found.is_none())
    })?;
    Ok(found.unwrap_or(row.end))
}

/// Moves the partition's start offset. The cleaner deletes the batches later.
pub fn trim(tx: &Tx, partition: &Partition, before: Offset) -> DbResult<()> {
    let mut row = PartitionRow::named(tx, partition)?;
    if before > row.end {
        return Err(row.out_of_range(partition, before).into());
    }
    if before > row.start {
        row.start = before;
        row.due_at = earlier(row.due_at, Some(tx.now));
        row.save(tx)?;
    }
    Ok(())
}
