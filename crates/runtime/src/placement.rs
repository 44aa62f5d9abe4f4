//! Reads the keys of the tables that are looked up in place, for as long as a task uses their [`PlacementCheck`].

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep;

use super::Node;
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

pub async fn keep(node: &Node) {
    let (checks, mut followed, mut followers) = (node.globals.placement(), Vec::new(), FuturesUnordered::new());
    loop {
        for check in checks.all() {
            if !followed.contains(&check.of) {
                followed.push(check.of.clone());
                followers.push(follow(node, check));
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
async fn follow(node: &Node, check: Arc<PlacementCheck>) -> PlacedTopic {
    let unused = async {
        sleep(UNUSED_AFTER).await;
        while !node.globals.placement().release(&check) {
            sleep(UNUSED_AFTER).await;
        }
    };
    let partitions = (0..check.of.partitions).map(|index| follow_partition(node, &check, index));
    tokio::select! {
        biased;
        () = unused => {}
        _ = join_all(partitions) => {}
    }
    check.of.clone()
}

async fn follow_partition(node: &Node, check: &PlacementCheck, index: u32) {
    let (partition, mut backoff) = (Partition::new(&check.of.topic, index), Backoff::default());
    // The partition's own task meets the same errors, and reports them.
    while let Err(error) = read(node, check, &partition).await {
        tracing::debug!(target: "anabranch::runtime::placement", "cannot check the keys of {partition}: {error}");
        backoff.wait().await;
    }
}

async fn read(node: &Node, check: &PlacementCheck, partition: &Partition) -> Result<()> {
    let start = match check.of.start {
        Start::Earliest => Position::Earliest,
        Start::Latest => Position::End,
        Start::Time(time) => Position::Time(time),
    };
    let offset = |at| node.directory.offset(partition, at);
    let (committed, earliest, end) =
        tokio::try_join!(committed(node, check, partition), offset(Position::Earliest), offset(Position::End))?;
    let mut from = match committed {
        Some(committed) => committed.max(earliest),
        None => offset(start).await?,
    };
    loop {
        if from >= end {
            check.set_passed(partition.index, true);
        }
        let fetch = Fetch { partition: partition.clone(), from, max_bytes: FETCH_BYTES, wait: true };
        let chunk = node.log.fetch(fetch).await?;
        from = chunk.next;
        if let Some(misplaced) = check.first_misplaced(partition.index, &chunk) {
            check.set_passed(partition.index, false);
            while self::committed(node, check, partition).await? <= Some(misplaced) {
                sleep(SKIP_POLL).await;
            }
            from = misplaced.next();
        }
        // A log that answers at once would let a long topic keep the thread.
        tokio::task::yield_now().await;
    }
}

/// The partition's own task has checked the keys before this offset.
async fn committed(node: &Node, check: &PlacementCheck, partition: &Partition) -> Result<Option<Offset>> {
    let progress = node.progress.read(&check.of.topology, std::slice::from_ref(partition)).await?.pop().flatten();
    Ok(progress.filter(|progress| progress.table == check.of.table).map(|progress| progress.next))
}
