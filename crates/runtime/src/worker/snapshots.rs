//! Takes the snapshots of the log with which a task merges partitions in event-time order.

use std::sync::Arc;

use super::jobs::on_io_runtime;
use crate::RuntimeContext;
use anabranch_engine::task::{LogSnapshot, WatchedPartition};
use anabranch_log::{Position, Result};
use anabranch_types::{Name, Offset, Partition};

/// Returns `None` if the log does not answer, or lacks a topic that another task is about to create.
pub async fn take(
    runtime: Arc<RuntimeContext>,
    progress_name: Name,
    watched: Arc<[WatchedPartition]>,
) -> Option<LogSnapshot> {
    let taken = on_io_runtime(async move { read(&runtime, &progress_name, &watched).await }).await;
    taken
        .inspect_err(|error| {
            tracing::debug!(target: "anabranch::runtime::worker::snapshots",
                "cannot tell how far the other partitions are: {error}"
            );
        })
        .ok()
}

/// One request after another, in the order that [`LogSnapshot`] explains.
async fn read(runtime: &RuntimeContext, progress_name: &Name, watched: &[WatchedPartition]) -> Result<LogSnapshot> {
    let partitions: Vec<Partition> = watched.iter().map(|watched| watched.partition.clone()).collect();
    let progress = runtime.progress.read(progress_name, &partitions).await?;
    let mut ends = vec![Offset::default(); watched.len()];
    for (is_source, at) in [(false, Position::End), (true, Position::Latest)] {
        let asked: Vec<usize> = (0..watched.len()).filter(|at| watched[*at].rank.is_some() == is_source).collect();
        let offsets = runtime.source.offsets(asked.iter().map(|at| partitions[*at].clone()).collect(), at).await?;
        asked.into_iter().zip(offsets).for_each(|(at, end)| ends[at] = end);
    }
    Ok(LogSnapshot { progress, ends: ends.into() })
}
