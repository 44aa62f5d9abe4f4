//! Takes the snapshots of the log with which a task merges partitions in event-time order.

use std::sync::Arc;

use super::jobs::on_io_runtime;
use crate::Node;
use anabranch_engine::task::{Snapshot, Watched};
use anabranch_log::{Position, Result};
use anabranch_types::{Name, Offset, Partition};

/// Returns `None` if the log does not answer, or lacks a topic that another task is about to create.
pub async fn take(runtime: Arc<Node>, topology: Name, watched: Arc<[Watched]>) -> Option<Snapshot> {
    let taken = on_io_runtime(async move { read(&runtime, &topology, &watched).await }).await;
    taken
        .inspect_err(|error| {
            tracing::debug!(target: "anabranch::runtime::worker::snapshots",
                "cannot tell how far the other partitions are: {error}"
            );
        })
        .ok()
}

/// One request after another, in the order that [`Snapshot`] explains.
async fn read(runtime: &Node, topology: &Name, watched: &[Watched]) -> Result<Snapshot> {
    let partitions: Vec<Partition> = watched.iter().map(|watched| watched.partition.clone()).collect();
    let progress = runtime.progress.read(topology, &partitions).await?;
    let mut ends = vec![Offset::default(); watched.len()];
    for (is_source, at) in [(false, Position::End), (true, Position::Latest)] {
        let asked: Vec<usize> = (0..watched.len()).filter(|at| watched[*at].rank.is_some() == is_source).collect();
        let offsets = runtime.metadata.offsets(asked.iter().map(|at| partitions[*at].clone()).collect(), at).await?;
        asked.into_iter().zip(offsets).for_each(|(at, end)| ends[at] = end);
    }
    Ok(Snapshot { progress, ends: ends.into() })
}
