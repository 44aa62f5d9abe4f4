//! Checks that the keys of a table's topic are in the partitions where lookups expect them.
//!
//! This is for tables that are looked up without a repartition. Every partition is read for as long as a task uses the
//! table's [`PlacementCheck`].

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep;

use super::RuntimeContext;
use super::backoff::Backoff;
use anabranch_engine::definition::Start;
use anabranch_engine::operator::table::{PlacedTopic, PlacementCheck};
use anabranch_log::{Fetch, Position, Result};
use anabranch_types::{Offset, Partition};

const FETCH_BYTES: usize = 1 << 20;
/// A check stays this long without a task, and so outlives a rebalance.
const UNUSED_AFTER: Duration = Duration::from_secs(10);
/// How often to look whether a misplaced record has been skipped.
const SKIP_POLL: Duration = Duration::from_secs(1);

pub async fn keep(context: &RuntimeContext) {
    let (checks, mut followed, mut followers) = (context.globals.placement(), Vec::new(), FuturesUnordered::new());
    loop {
        for check in checks.all() {
            if !followed.contains(&check.of) {
                followed.push(check.of.clone());
                followers.push(follow(context, check));
            }
        }
        tokio::select! {
            biased;
            Some(ended) = followers.next() => followed.retain(|topic| *topic != ended),
            () = checks.added() => {}
        }
    }
}

/// Returns once no task uses the check.
async fn follow(context: &RuntimeContext, check: Arc<PlacementCheck>) -> PlacedTopic {
    let unused = async {
        sleep(UNUSED_AFTER).await;
        while !context.globals.placement().release(&check) {
            sleep(UNUSED_AFTER).await;
        }
    };
    let partitions = (0..check.of.partitions).map(|index| follow_partition(context, &check, index));
    tokio::select! {
        biased;
        () = unused => {}
        _ = join_all(partitions) => {}
    }
    check.of.clone()
}

async fn follow_partition(context: &RuntimeContext, check: &PlacementCheck, index: u32) {
    let (partition, mut backoff) = (Partition::new(&check.of.topic, index), Backoff::default());
    // The partition's own task meets the same errors, and reports them.
    while let Err(error) = read(context, check, &partition).await {
        tracing::debug!(target: "anabranch::runtime::placement", "cannot check the keys of {partition}: {error}");
        backoff.wait().await;
    }
}

/// Checks the keys of one partition, from where its own task has got to. Returns only with an error.
async fn read(context: &RuntimeContext, check: &PlacementCheck, partition: &Partition) -> Result<()> {
    let start = match check.of.start {
        Start::Earliest => Position::Earliest,
        Start::Latest => Position::End,
        Start::Time(time) => Position::Time(time),
    };
    let offset = |at| context.source.offset(partition, at);
    let (committed, earliest, end) =
        tokio::try_join!(committed(context, check, partition), offset(Position::Earliest), offset(Position::End))?;
    let mut from = match committed {
        Some(committed) => committed.max(earliest),
        None => offset(start).await?,
    };
    loop {
        if from >= end {
            check.set_passed(partition.index, true);
        }
        let fetch = Fetch { partition: partition.clone(), from, max_bytes: FETCH_BYTES, wait: true };
        let chunk = context.source.fetch(fetch).await?;
        from = chunk.next;
        if let Some(misplaced) = check.first_misplaced(partition.index, &chunk) {
            // The check fails until the partition's own task has committed past the record, as it does after a skip.
            check.set_passed(partition.index, false);
            while self::committed(context, check, partition).await? <= Some(misplaced) {
                sleep(SKIP_POLL).await;
            }
            from = misplaced.next();
        }
        // If the log answers at once, a long topic would otherwise keep this thread busy.
        tokio::task::yield_now().await;
    }
}

/// The partition's own task has checked the keys before this offset.
async fn committed(context: &RuntimeContext, check: &PlacementCheck, partition: &Partition) -> Result<Option<Offset>> {
    let progress = context.progress.read(&check.of.topology, std::slice::from_ref(partition)).await?.pop().flatten();
    Ok(progress.filter(|progress| progress.table == check.of.table).map(|progress| progress.next))
}
