//! Polls the end offsets of an open task's changelogs.
//!
//! State that has not followed its changelog for longer than tombstones are kept must be rebuilt. A sample shows that
//! the state was up to date at a known time, even if nothing is being written. That the task is open does not show
//! this: the machine may have slept, or the log been unreachable, while another worker ran the task.

use std::sync::Arc;
use std::time::Duration;

use super::context::WorkerContext;
use super::jobs::{Job, JobResult};
use crate::RuntimeContext;
use anabranch_engine::task::Task;
use anabranch_log::Fetch;
use anabranch_types::{Millis, Offset, Partition};

/// Far shorter than tombstones are kept.
const POLL_EVERY: Duration = Duration::from_secs(15 * 60);

/// At `time`, the changelog at this position in the task's list had no record from `end` on.
pub struct EndOffsetSample {
    pub changelog: usize,
    pub end: Offset,
    pub time: Millis,
}

/// Schedules the next poll, if the task has any state.
pub fn schedule(task: &Task, cx: &mut WorkerContext<'_>) -> Option<Job> {
    let changelogs = Some(task.changelogs()).filter(|changelogs| !changelogs.is_empty())?;
    Some(cx.start(poll(cx.runtime.clone(), changelogs)))
}

async fn poll(runtime: Arc<RuntimeContext>, changelogs: Vec<(Partition, Option<Offset>)>) -> JobResult {
    tokio::time::sleep(POLL_EVERY).await;
    let mut samples = Vec::new();
    for (changelog, (partition, local)) in changelogs.into_iter().enumerate() {
        let (from, time) = (local.unwrap_or_default(), runtime.clock.now());
        // An error is for the task's other requests to report.
        if let Ok(chunk) = runtime.source.fetch(Fetch { partition, from, max_bytes: 1, wait: false }).await {
            // An active task's offset stops before the marker of its own last commit. If only markers follow, the state
            // is up to date.
            let is_empty = chunk.next >= chunk.end && chunk.records().next().is_none();
            samples.push(EndOffsetSample { changelog, end: if is_empty { from } else { chunk.end }, time });
        }
    }
    JobResult::EndOffsetsSampled(samples)
}
