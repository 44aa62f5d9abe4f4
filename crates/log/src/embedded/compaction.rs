//! Removes the records of a partition that a later one with the same key has replaced.
//!
//! A pass first notes the latest offset of each key in the part that is dirty, then goes through everything up to there
//! and rewrites the batches that lose a record. It goes from the oldest to the newest, so wherever it is cut short, no
//! tombstone is gone or timed before the records that it deletes are. Only the rewriting takes the write lock.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use rusqlite::Connection;

use super::batches::{self, Entry, Step, damaged};
use super::fault::Outcome;
use super::janitor::Lease;
use super::partition::PartitionRow;
use super::policy::{Compaction, TOMBSTONE_RETENTION, earlier};
use super::transaction::Tx;
use crate::Result;
use anabranch_types::batch::Batch;
use anabranch_types::{Millis, Offset};

/// A pass stops taking batches at this many keys, which take about 25 MiB. The next pass goes on from there.
const MAX_KEYS: usize = 750_000;

/// Runs one pass. Returns when the first of the tombstones that it kept may go.
pub async fn compact(lease: &mut Lease<'_>, rules: Compaction) -> Result<Option<Millis>> {
    let mut pass = Box::new(Pass::new(&lease.row, lease.db.now(), rules));
    let mut more = true;
    while more {
        let row = lease.row.clone();
        (more, pass) = lease.db.read(move |db| Ok((pass.note_keys(db, &row)?, pass))).await?;
        lease.step(|_, _| Ok(())).await?;
    }
    more = true;
    while more {
        let (row, sifted);
        row = lease.row.clone();
        ((sifted, more), pass) = lease.db.read(move |db| Ok((pass.sift(db, &row)?, pass))).await?;
        lease.step(move |tx, row| sifted.into_iter().try_for_each(|batch| batch.apply(tx, row))).await?;
    }
    Ok(pass.tombstones_due_at)
}

struct Pass {
    started_at: Millis,
    /// Batches written after this are left alone.
    cutoff: Millis,
    /// Keys are held as 128-bit keyed digests, so that long ones take no more room.
    hashers: [RandomState; 2],
    latest: HashMap<[u64; 2], Offset, foldhash::fast::FixedState>,
    noted_to: Offset,
    sifted_to: Offset,
    tombstones_due_at: Option<Millis>,
}

/// What is to become of one batch.
struct Sifted {
    entry: Entry,
    verdict: Verdict,
}

enum Verdict {
    Keep,
    /// It keeps every record, and its tombstones are timed from now on.
    TimeTombstones,
    Shrink(Batch),
    Remove,
}

impl Pass {
    fn new(row: &PartitionRow, now: Millis, rules: Compaction) -> Self {
        Self {
            started_at: now,
            cutoff: now - rules.lag,
            hashers: Default::default(),
            latest: HashMap::default(),
            noted_to: row.clean_offset,
            sifted_to: Offset(0),
            tombstones_due_at: None,
        }
    }

    fn digest(&self, key: &[u8]) -> [u64; 2] {
        self.hashers.each_ref().map(|hasher| hasher.hash_one(key))
    }

    /// Notes the keys of one step of dirty batches. Returns whether more may be left.
    fn note_keys(&mut self, db: &Connection, row: &PartitionRow) -> Outcome<bool> {
        let mut step = Step::default();
        batches::scan(db, row, self.noted_to, |entry| {
            if entry.written_at > self.cutoff || self.latest.len() >= MAX_KEYS || !step.admits(entry.bytes) {
                return Ok(false);
            }
            for record in entry.load(db, row)?.records() {
                let record = record.map_err(|error| damaged(row, error))?;
                self.latest.insert(self.digest(record.key.unwrap_or_default()), record.offset);
            }
            self.noted_to = entry.next_offset;
            Ok(true)
        })?;
        Ok(step.is_full())
    }

    /// Judges one step of batches. Also returns whether more may be left.
    fn sift(&mut self, db: &Connection, row: &PartitionRow) -> Outcome<(Vec<Sifted>, bool)> {
        let mut step = Step::default();
        let mut sifted = Vec::new();
        batches::scan(db, row, self.sifted_to, |entry| {
            if entry.next_offset > self.noted_to || !step.admits(entry.bytes) {
                return Ok(false);
            }
            sifted.push(self.judge(entry, &entry.load(db, row)?).map_err(|error| damaged(row, error))?);
            self.sifted_to = entry.next_offset;
            Ok(true)
        })?;
        Ok((sifted, step.is_full()))
    }

    fn judge(
        &mut self,
        mut entry: Entry,
        batch: &Batch,
    ) -> std::result::Result<Sifted, anabranch_types::batch::BatchError> {
        let was_timed = entry.tombstones_until.is_some();
        let until = entry.tombstones_until.unwrap_or(self.started_at + TOMBSTONE_RETENTION);
        let mut has_tombstones = false;
        let kept = batch.retain(|record| {
            let latest = self.latest.get(&self.digest(record.key.unwrap_or_default()));
            let keep = latest.is_none_or(|latest| *latest == record.offset)
                && (record.value.is_some() || until > self.started_at);
            has_tombstones |= keep && record.value.is_none();
            keep
        })?;
        entry.tombstones_until = has_tombstones.then_some(until);
        self.tombstones_due_at = earlier(self.tombstones_due_at, entry.tombstones_until);
        let verdict = match kept.record_count() {
            0 => Verdict::Remove,
            count if count < batch.record_count() => Verdict::Shrink(kept),
            _ if has_tombstones && !was_timed => Verdict::TimeTombstones,
            _ => Verdict::Keep,
        };
        Ok(Sifted { entry, verdict })
    }
}

impl Sifted {
    fn apply(self, tx: &Tx, row: &mut PartitionRow) -> Outcome<()> {
        let Self { entry, verdict } = self;
        if entry.next_offset > row.clean_offset {
            row.clean_offset = entry.next_offset;
            row.dirty_bytes -= entry.bytes;
            row.clean_bytes += entry.bytes;
        }
        match verdict {
            Verdict::Keep => Ok(()),
            Verdict::TimeTombstones => entry.save(tx, row),
            Verdict::Shrink(batch) => entry.replace(tx, row, &batch),
            Verdict::Remove => entry.remove(tx, row),
        }
    }
}
