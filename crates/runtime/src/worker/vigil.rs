//! Finds out now and then where an open task's changelogs end.
//!
//! That dates its local state, also when nothing is written. Being open proves nothing: the machine may have slept, or
//! the log been out of reach, while another worker ran the task.

use std::sync::Arc;
use std::time::Duration;

use super::context::Context;
use super::jobs::{Done, Job};
use crate::Node;
use anabranch_engine::task::Task;
use anabranch_log::Fetch;
use anabranch_types::{Millis, Offset, Partition};

/// Far less than tombstones are kept for.
const LOOK_EVERY: Duration = Duration::from_secs(15 * 60);

/// At `time`, the changelog at this position in the task's list had no record from `end` on.
pub struct Sighting {
    pub changelog: usize,
    pub end: Offset,
    pub time: Millis,
}

/// The next look, if the task has any state.
pub fn keep(task: &Task, cx: &mut Context<'_>) -> Option<Job> {
    let changelogs = Some(task.changelogs()).filter(|changelogs| !changelogs.is_empty())?;
    Some(cx.start(look(cx.node.clone(), changelogs)))
}

async fn look(node: Arc<Node>, changelogs: Vec<(Partition, Option<Offset>)>) -> Done {
    tokio::time::sleep(LOOK_EVERY).await;
    let mut sightings = Vec::new();
    for (changelog, (partition, local)) in changelogs.into_iter().enumerate() {
        let (from, time) = (local.unwrap_or_default(), node.clock.now());
        // An error is for the task's other requests to report.
        if let Ok(chunk) = node.log.fetch(Fetch { partition, from, max_bytes: 1, wait: false }).await {
            // An active task never reads past the marker that follows its own last commit.
            let is_empty = chunk.next >= chunk.end && chunk.records().next().is_none();
            sightings.push(Sighting { changelog, end: if is_empty { from } else { chunk.end }, time });
        }
    }
    Done::Sighted(sightings)
}
