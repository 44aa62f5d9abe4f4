//! Keeps the instance's copy of each global table up to date, for as long as a task uses it.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::RuntimeContext;
use super::backoff::Backoff;
use anabranch_engine::definition::Start;
use anabranch_engine::format::Schemas;
use anabranch_engine::operator::table::GlobalTable;
use anabranch_log::{Fetch, LogError, Position, Recovery, Result};
use anabranch_types::batch::Chunk;
use anabranch_types::{Offset, Partition, TopicInfo};

const FETCH_BYTES: usize = 1 << 20;
/// How often a table's topics are checked for growth, and the table for being in use. The delay lets an unused copy
/// outlive a rebalance.
const CHECK_EVERY: Duration = Duration::from_secs(10);

const READING: &str = "read a global table";

/// Follows each global table that a task starts to use. Runs until the instance stops.
pub async fn keep(context: &RuntimeContext) {
    let (mut followed, mut followers) = (BTreeSet::new(), FuturesUnordered::new());
    loop {
        let new = context.globals.all().into_iter().filter(|table| followed.insert(table.spec.digest));
        followers.extend(new.map(|table| follow(context, table)));
        tokio::select! {
            biased;
            Some(digest) = followers.next() => drop(followed.remove(&digest)),
            () = context.globals.added() => {}
        }
    }
}

/// Keeps `table` up to date. Returns its digest once no task uses it.
async fn follow(context: &RuntimeContext, table: Arc<GlobalTable>) -> u64 {
    let unused = async {
        sleep(CHECK_EVERY).await;
        while !context.globals.release(&table) {
            sleep(CHECK_EVERY).await;
        }
    };
    let read_anew = async {
        let (retries, mut backoff) = (Mutex::new(context.event_log.track_retries(READING)), Backoff::default());
        loop {
            let outcome = read(context, &table, &|| retries.lock().succeed()).await;
            table.clear();
            if let Err(error) = outcome {
                retries.lock().fail(error);
                backoff.wait().await;
            }
        }
    };
    tokio::select! {
        biased;
        () = unused => table.spec.digest,
        never = read_anew => never,
    }
}

/// Reads every partition from the table's `start`. Returns when the topics have grown or were made again.
async fn read(context: &RuntimeContext, table: &GlobalTable, on_found: &(dyn Fn() + Sync)) -> Result<()> {
    let topics = &table.spec.topics;
    let infos = context.metadata.describe(topics.clone()).await?;
    let partitions: Vec<_> = (topics.iter().zip(&infos))
        .flat_map(|(topic, info)| (0..info.partitions).map(move |index| Partition::new(topic, index)))
        .collect();
    let offsets = |at| context.source.offsets(partitions.clone(), at);
    let start = if let Start::Time(time) = table.spec.start { Position::Time(time) } else { Position::Earliest };
    let (starts, ends) = tokio::try_join!(offsets(start), offsets(Position::End))?;
    on_found();
    let loading = AtomicUsize::new(partitions.len());
    let readers = partitions.iter().zip(starts.into_iter().zip(ends));
    let readers = readers.map(|(partition, range)| read_partition(context, table, partition, range, &loading));
    let shape = |infos: &[TopicInfo]| infos.iter().map(|info| (info.id, info.partitions)).collect::<Vec<_>>();
    let changed = async {
        sleep(CHECK_EVERY).await;
        while !context.metadata.describe(topics.clone()).await.is_ok_and(|now| shape(&now) != shape(&infos)) {
            sleep(CHECK_EVERY).await;
        }
    };
    tokio::select! {
        biased;
        () = changed => Ok(()),
        failed = try_join_all(readers) => failed.map(drop),
    }
}

/// `loading` counts the partitions that have not reached their `end`.
async fn read_partition(
    context: &RuntimeContext,
    table: &GlobalTable,
    partition: &Partition,
    (mut from, end): (Offset, Offset),
    loading: &AtomicUsize,
) -> Result<Infallible> {
    let mut schemas = Schemas::new(context.config.registry_access());
    let (mut is_loaded, mut retries, mut backoff) = (false, context.event_log.track_retries(READING), None::<Backoff>);
    loop {
        // The last partition to reach its end marks the whole table as loaded.
        if from >= end && !std::mem::replace(&mut is_loaded, true) && loading.fetch_sub(1, Ordering::SeqCst) == 1 {
            table.set_loaded();
        }
        // A retry must not wait for new records, or it would not show that the log is back.
        let wait = backoff.is_none();
        let fetched = context.source.fetch(Fetch { partition: partition.clone(), from, max_bytes: FETCH_BYTES, wait });
        let applied = match fetched.await {
            Ok(chunk) => apply(context, table, partition, &chunk, &mut schemas).await.map(|()| chunk.next),
            Err(error) => Err(error),
        };
        match applied {
            Ok(next) => {
                (from, backoff) = (next, None);
                retries.succeed();
                // If the log answers at once, a long topic would otherwise keep this thread busy.
                tokio::task::yield_now().await;
            }
            // The records that were trimmed may have included deletes, so the copy must be rebuilt.
            Err(error) if error.recovery == Recovery::OutOfRange => return Err(error),
            Err(error) => {
                retries.fail(error);
                backoff.get_or_insert_with(Backoff::default).wait().await;
            }
        }
    }
}

/// Applies `chunk`, after asking the registry for the schemas that it needs.
async fn apply(
    context: &RuntimeContext,
    table: &GlobalTable,
    partition: &Partition,
    chunk: &Chunk,
    schemas: &mut Schemas,
) -> Result<()> {
    let refused = |cause: String| LogError::new(Recovery::Refused, cause);
    schemas.expire(context.clock.now());
    while let Err(error) = table.apply(partition, chunk, schemas, context.clock.now()) {
        let (Some(request), Some(registry)) = (error.needed_schema(), &context.config.schema_registry) else {
            return Err(refused(error.to_string()));
        };
        schemas.learn(request.clone(), registry.ask(request).await.map_err(|error| refused(error.to_string()))?);
    }
    schemas.trim();
    schemas.expire(context.clock.now());
    Ok(())
}
