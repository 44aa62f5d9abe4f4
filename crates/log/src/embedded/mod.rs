//! The log that needs no broker: one SQLite database, shared by the processes of one machine.
//!
//! A commit is one SQLite transaction, which checks the writer's epoch and the group's generation and survives power
//! loss. A partition holds only committed records, so the only gaps in its offsets are those that compaction leaves.
//! Reads never wait for a write, and still work when the disk is full.
//!
//! SQLite has one write lock. No transaction here holds the lock for long, but a process that is suspended while it
//! holds the lock stops all writing until it resumes or ends. No member's session expires because of such a stall.

mod batches;
mod cleaner;
mod compaction;
mod database;
mod db_error;
mod group;
mod member;
mod partition;
mod policy;
mod schema;
mod sql;
mod suspension;
#[cfg(test)]
mod tests;
mod topics;
mod transaction;
mod wake;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::task::AbortHandle;

use super::{Fetch, Log, Member, MemberConfig, Position, Result, TopicSpec, Writer};
use anabranch_types::batch::Chunk;
use anabranch_types::{Offset, Partition, Retention, Topic, TopicId, TopicInfo};
use database::Database;
use db_error::{DbError, DbResult};
use member::EmbeddedMember;
pub use suspension::between_transactions;
use transaction::Durability;
use wake::WatchKey;
use writer::EmbeddedWriter;

const FILE_NAME: &str = "log.sqlite";

/// An open embedded log. It cleans up in the background until it is dropped.
pub struct Embedded {
    db: Arc<Database>,
    cleaner: AbortHandle,
}

impl Embedded {
    /// Opens the log in `data_dir`, and creates both if need be.
    ///
    /// Call it inside a tokio runtime. It blocks while it opens the file; all later work is on the log's own threads.
    pub fn open(data_dir: &Path) -> Result<Arc<Self>> {
        let path = data_dir.join(FILE_NAME);
        let db = create_dir(data_dir).map_err(DbError::from).and_then(|()| Database::open(&path));
        db.map(Self::start).map_err(|db_error| db_error.at(&path))
    }

    /// The same log in memory and without threads, so that it is deterministic on tokio's paused clock.
    pub fn simulated(clock: crate::clock::WallClock) -> Arc<Self> {
        Self::start(Database::in_memory(clock).expect("a new database in memory has nothing that could fail"))
    }

    fn start(db: Database) -> Arc<Self> {
        let db = Arc::new(db);
        Arc::new(Self { cleaner: tokio::spawn(cleaner::run(db.clone())).abort_handle(), db })
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.cleaner.abort();
    }
}

#[async_trait]
impl Log for Embedded {
    async fn list_topics(&self) -> Result<Vec<Topic>> {
        self.db.read(topics::list).await
    }

    async fn describe_topics(&self, topics: &[Topic]) -> Result<Vec<Result<TopicInfo>>> {
        let names = topics.to_vec();
        self.db.read(move |db| answer_each(&names, |topic| topics::describe(db, topic))).await
    }

    async fn ensure_topics(&self, specs: &[TopicSpec]) -> Result<Vec<Result<TopicInfo>>> {
        // Most calls find that every topic exists, and so need neither the write lock nor room on the disk.
        let specs: Arc<[TopicSpec]> = specs.into();
        let wanted = specs.clone();
        let found = self.db.read(move |db| answer_each(&wanted, |spec| topics::existing(db, spec))).await?;
        match found.into_iter().map(Result::transpose).collect() {
            Some(answers) => Ok(answers),
            None => {
                self.db.write(Durability::Synced, move |tx| answer_each(&specs, |spec| topics::ensure(tx, spec))).await
            }
        }
    }

    async fn set_retention(&self, topic: &Topic, retention: Retention) -> Result<()> {
        let topic = topic.clone();
        self.db.write(Durability::Synced, move |tx| topics::set_retention(tx, &topic, retention)).await
    }

    async fn delete_topics(&self, topics: &[(Topic, TopicId)]) -> Result<()> {
        let doomed = topics.to_vec();
        let delete_each =
            move |tx: &mut transaction::Tx| doomed.iter().try_for_each(|(topic, id)| topics::delete(tx, topic, *id));
        self.db.write(Durability::Synced, delete_each).await
    }

    async fn offsets(&self, partitions: &[Partition], at: Position) -> Result<Vec<Result<Offset>>> {
        let partitions = partitions.to_vec();
        self.db.read(move |db| answer_each(&partitions, |partition| partition::offset(db, partition, at))).await
    }

    async fn fetch(&self, request: Fetch) -> Result<Chunk> {
        let watch = self.db.watch(WatchKey::partition(&request.partition));
        loop {
            // Subscribe before reading, or a commit between the read and the wait would wake nobody.
            let changed = watch.changed();
            let attempt = request.clone();
            let chunk = self.db.read(move |db| partition::fetch(db, &attempt)).await?;
            if !request.wait || chunk.next > chunk.from {
                return Ok(chunk);
            }
            changed.await;
        }
    }

    async fn trim(&self, before: &[(Partition, Offset)]) -> Result<()> {
        let before = before.to_vec();
        let trim_each = move |tx: &mut transaction::Tx| {
            answer_each(&before, |(partition, offset)| partition::trim(tx, partition, *offset))
        };
        self.db.write(Durability::Unsynced, trim_each).await?.into_iter().collect()
    }

    /// No lag tool can read this log, so there is nobody to publish to.
    async fn mirror_offsets(&self, _group: &str, _offsets: &[(Partition, Offset)]) -> Result<()> {
        Ok(())
    }

    async fn writer(&self, id: &str, timeout: Duration) -> Result<Box<dyn Writer>> {
        Ok(Box::new(EmbeddedWriter::open(self.db.clone(), id, timeout).await?))
    }

    fn stall_reason(&self) -> Option<String> {
        self.db.stall_reason()
    }

    fn member(self: Arc<Self>, config: MemberConfig) -> Box<dyn Member> {
        Box::new(EmbeddedMember::new(self.db.clone(), config))
    }
}

/// One answer per item. An error in one item's request becomes that item's answer; a database error fails the call.
fn answer_each<I, T>(items: &[I], mut answer: impl FnMut(&I) -> DbResult<T>) -> DbResult<Vec<Result<T>>> {
    let sort = |item| match answer(item) {
        Ok(value) => Ok(Ok(value)),
        Err(DbError::Request(error)) => Ok(Err(error)),
        Err(db_error) => Err(db_error),
    };
    items.iter().map(sort).collect()
}

/// SQLite syncs the directory that holds its files, but power loss could still take a new directory itself.
fn create_dir(dir: &Path) -> std::io::Result<()> {
    let dir = std::path::absolute(dir)?;
    let missing = dir.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    std::fs::create_dir_all(&dir)?;
    for parent in dir.ancestors().skip(1).take(missing) {
        // Not every system can open a directory, or sync one.
        std::fs::File::open(parent).and_then(|parent| parent.sync_all()).ok();
    }
    Ok(())
}
