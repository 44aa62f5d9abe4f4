//! The embedded log's transactional writer.
//!
//! Opening a writer gives its name a new epoch, which fences the earlier writer of that name.
//!
//! A transaction's batches are buffered in memory, and written by its commit. A large transaction *stages* them
//! instead: it writes their bodies in short SQLite transactions beforehand, and the commit only gives them offsets.
//! That keeps the write lock from being held for long.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::batches::{BatchBody, WorkBudget};
use super::database::Database;
use super::db_error::DbResult;
use super::group::Group;
use super::partition::PartitionRow;
use super::policy::{DAY, HOUR};
use super::sql::Sql;
use super::topics::MAX_BATCH_BYTES;
use super::transaction::{Durability, Tx};
use super::wake::WatchKey;
use crate::{Fence, LogError, Recovery, Result, Writer};
use anabranch_types::batch::Batch;
use anabranch_types::{Millis, Offset, Partition};

/// An open transaction blocks no reader in this log, so it times out late, and only to free the bodies that it staged.
const MIN_STAGING_IDLE: Millis = HOUR;
/// A writer that is not used for this long is forgotten, and so fenced.
const MAX_WRITER_IDLE: Millis = 7 * DAY;

pub struct EmbeddedWriter {
    db: Arc<Database>,
    identity: WriterIdentity,
    staging_idle: Millis,
    open: OpenTransaction,
    /// Stays set after a call that was dropped or whose outcome is unknown, since `open` cannot be trusted then.
    in_doubt: bool,
}

/// A writer and its open transaction, as the database knows them.
#[derive(Clone, Debug)]
struct WriterIdentity {
    name: Arc<str>,
    epoch: i64,
    /// Numbers the writer's transactions.
    serial: i64,
}

/// The batches of the open transaction, in order: first the staged ones, then those still in memory.
#[derive(Default)]
struct OpenTransaction {
    staged: Vec<(Partition, BatchBody)>,
    buffered: Vec<(Partition, Batch)>,
    buffer_budget: WorkBudget,
}

impl EmbeddedWriter {
    pub async fn open(db: Arc<Database>, name: &str, timeout: Duration) -> Result<Self> {
        let name: Arc<str> = name.into();
        let stored_name = name.clone();
        // Synced, so that a commit whose sync failed is settled for good before anyone reads back.
        let epoch = db
            .write(Durability::Synced, move |tx| {
                let row = (&*stored_name, tx.now + MAX_WRITER_IDLE);
                tx.run("INSERT OR REPLACE INTO writers (name, expires_at) VALUES (?, ?)", row)?;
                Ok(tx.last_insert_rowid())
            })
            .await?;
        let staging_idle = timeout.as_millis().clamp(MIN_STAGING_IDLE as u128, MAX_WRITER_IDLE as u128) as Millis;
        Ok(Self {
            db,
            identity: WriterIdentity { name, epoch, serial: 0 },
            staging_idle,
            open: OpenTransaction::default(),
            in_doubt: false,
        })
    }

    async fn buffer(&mut self, batches: &[(Partition, Batch)]) -> Result<()> {
        for (partition, batch) in batches {
            while !self.open.buffer_budget.admits(batch.len_bytes() as i64) {
                self.stage().await?;
            }
            self.open.buffered.push((partition.clone(), batch.clone()));
        }
        Ok(())
    }

    /// Writes the bodies of the buffered batches. Readers cannot see them until the commit gives them offsets.
    async fn stage(&mut self) -> Result<()> {
        let (identity, idle, buffered) = (self.identity.clone(), self.staging_idle, mem::take(&mut self.open.buffered));
        self.open.buffer_budget = WorkBudget::default();
        let work = move |tx: &mut Tx| {
            identity.check(tx)?;
            let WriterIdentity { epoch, serial, .. } = identity;
            tx.run("UPDATE writers SET staging = ?, expires_at = ? WHERE epoch = ?", (serial, tx.now + idle, epoch))?;
            let bodies = TargetPartitions::default().store(tx, buffered)?;
            for (_, body) in &bodies {
                tx.run("INSERT INTO staged VALUES (?, ?, ?, ?)", (epoch, serial, body.id, body.bytes))?;
            }
            Ok(bodies)
        };
        self.open.staged.extend(self.db.write(Durability::Unsynced, work).await?);
        Ok(())
    }

    fn begin_call(&mut self) -> Result<()> {
        if mem::replace(&mut self.in_doubt, true) {
            let message = format!("writer `{}` cannot go on after a call whose outcome is unknown", self.identity.name);
            return Err(LogError::new(Recovery::Fenced, message));
        }
        Ok(())
    }

    /// Ends the open transaction without committing it. None of it is visible, so this cannot fail: staged bodies that
    /// cannot be freed now are left to the cleaner.
    async fn discard(&mut self, has_staged: bool) {
        self.open = OpenTransaction::default();
        self.identity.serial += 1;
        if has_staged {
            let identity = self.identity.clone();
            let released = self.db.write(Durability::Unsynced, move |tx| identity.mark_not_staging(tx)).await;
            while released.is_ok() && matches!(self.db.write(Durability::Unsynced, sweep).await, Ok(true)) {}
        }
    }
}

#[async_trait]
impl Writer for EmbeddedWriter {
    async fn append(&mut self, batches: &[(Partition, Batch)]) -> Result<()> {
        self.begin_call()?;
        let outcome = self.buffer(batches).await;
        if outcome.is_err() {
            self.discard(!self.open.staged.is_empty()).await;
        }
        self.in_doubt = false;
        outcome
    }

    async fn commit(&mut self, fence: Option<&Fence>) -> Result<Vec<(Partition, Offset)>> {
        self.begin_call()?;
        let (identity, fence, open) = (self.identity.clone(), fence.cloned(), mem::take(&mut self.open));
        let has_staged = !open.staged.is_empty();
        let outcome = self.db.write_once(Durability::Synced, move |tx| commit(tx, &identity, fence, open)).await;
        match &outcome {
            Ok(_) => self.identity.serial += 1,
            Err(error) if error.recovery == Recovery::Unknown => return outcome,
            Err(_) => self.discard(has_staged).await,
        }
        self.in_doubt = false;
        outcome
    }

    async fn abort(&mut self) -> Result<()> {
        self.begin_call()?;
        self.discard(!self.open.staged.is_empty()).await;
        self.in_doubt = false;
        Ok(())
    }
}

fn commit(
    tx: &mut Tx,
    identity: &WriterIdentity,
    fence: Option<Fence>,
    open: OpenTransaction,
) -> DbResult<Vec<(Partition, Offset)>> {
    // The epoch and the generation are checked in the same SQLite transaction as the writes, so no new writer and no
    // rebalance can come in between.
    identity.check(tx)?;
    if let Some(Fence { membership, anchor }) = fence {
        Group::load(tx, &membership.group)?.check(&membership)?;
        PartitionRow::named(tx, &anchor)?;
    }
    if !open.staged.is_empty() {
        tx.run("DELETE FROM staged WHERE epoch = ? AND serial = ?", (identity.epoch, identity.serial))?;
    }
    identity.mark_not_staging(tx)?;

    let mut targets = TargetPartitions::default();
    let stored = targets.store(tx, open.buffered)?;
    for (partition, body) in open.staged.into_iter().chain(stored) {
        body.append_to(tx, targets.row(tx, &partition)?)?;
    }
    let mut ends = Vec::with_capacity(targets.0.len());
    for (partition, row) in targets.0 {
        row.save(tx)?;
        tx.announce(WatchKey::partition(&partition));
        ends.push((partition, row.end));
    }
    Ok(ends)
}

impl WriterIdentity {
    /// Fails if this writer is fenced. Opening a newer writer of the same name replaces the row with this epoch.
    fn check(&self, tx: &Tx) -> DbResult<()> {
        let fenced = || LogError::new(Recovery::Fenced, format!("writer `{}` was replaced or timed out", self.name));
        Ok(tx.first("SELECT 1 FROM writers WHERE epoch = ?", [self.epoch], |_| Ok(()))?.ok_or_else(fenced)?)
    }

    /// Records that the writer is in use and stages nothing. The row usually says so already, and then is not written.
    fn mark_not_staging(&self, tx: &Tx) -> DbResult<()> {
        tx.run(
            "UPDATE writers SET staging = NULL, expires_at = ?1
             WHERE epoch = ?2 AND (staging IS NOT NULL OR expires_at < ?1 - ?3)",
            (tx.now + MAX_WRITER_IDLE, self.epoch, HOUR),
        )?;
        Ok(())
    }
}

/// The partitions that one SQLite transaction writes to, each read once.
#[derive(Default)]
struct TargetPartitions(BTreeMap<Partition, PartitionRow>);

impl TargetPartitions {
    fn row(&mut self, tx: &Tx, partition: &Partition) -> DbResult<&mut PartitionRow> {
        Ok(match self.0.entry(partition.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(PartitionRow::named(tx, partition)?),
        })
    }

    fn store(&mut self, tx: &Tx, batches: Vec<(Partition, Batch)>) -> DbResult<Vec<(Partition, BatchBody)>> {
        let mut bodies = Vec::with_capacity(batches.len());
        for (partition, batch) in batches {
            check_batch(&batch, self.row(tx, &partition)?).map_err(|why| {
                LogError::new(Recovery::Refused, format!("cannot write to {partition}: {why}"))
                    .in_topic(&partition.topic)
            })?;
            bodies.push((partition, BatchBody::store(tx, &batch)?));
        }
        Ok(bodies)
    }
}

/// Refuses a batch that Kafka would refuse, or that could not be read back.
fn check_batch(batch: &Batch, target: &PartitionRow) -> std::result::Result<(), String> {
    if batch.len_bytes() > MAX_BATCH_BYTES {
        return Err(format!("a batch takes {} bytes, and the limit is {MAX_BATCH_BYTES}", batch.len_bytes()));
    }
    let plain = batch.clone().decompress(MAX_BATCH_BYTES).map_err(|error| format!("a batch {}", error.flaw))?;
    if target.policy.compacts() && plain.records().any(|record| record.is_ok_and(|record| record.key.is_none())) {
        return Err("the topic is compacted, so every record needs a key".into());
    }
    Ok(())
}

/// Whether [`sweep`] would find anything.
pub fn needs_sweep(db: &rusqlite::Connection, now: Millis) -> DbResult<bool> {
    let expired = db.first("SELECT 1 FROM writers WHERE expires_at <= ?", [now], |_| Ok(()))?;
    Ok(expired.is_some() || !abandoned(db)?.is_empty())
}

/// Forgets idle writers, and frees one budget of staged bodies that will never be committed. Returns whether more may
/// be left.
pub fn sweep(tx: &mut Tx) -> DbResult<bool> {
    tx.run("DELETE FROM writers WHERE expires_at <= ?", [tx.now])?;
    let mut budget = WorkBudget::default();
    for (epoch, serial, body, _) in abandoned(tx)?.into_iter().take_while(|(.., bytes)| budget.admits(*bytes)) {
        tx.run("DELETE FROM staged WHERE epoch = ? AND serial = ? AND body = ?", (epoch, serial, body))?;
        BatchBody::delete(tx, body)?;
    }
    Ok(budget.is_full())
}

fn abandoned(db: &rusqlite::Connection) -> rusqlite::Result<Vec<(i64, i64, i64, i64)>> {
    db.all(
        "SELECT epoch, serial, body, bytes FROM staged
         WHERE NOT EXISTS (SELECT 1 FROM writers WHERE writers.epoch = staged.epoch AND staging = serial) LIMIT ?",
        [WorkBudget::MAX_BATCHES as i64],
        |row| row.try_into(),
    )
}
