//! Passes over a run of records that fail, until one succeeds.
//!
//! Each record is skipped as `skip` does it, and is remembered for rebuilds in the same way (B5). Only the tasks that have
//! failed take part, so a run needs no rebalance.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};

use crate::RuntimeContext;
use anabranch_engine::task::Task;
use anabranch_log::{Position, Result};
use anabranch_types::{Name, Offset, Partition};

/// A file that fails on every record would otherwise skip a live topic for ever.
const MAX_RUN_TIME: Duration = Duration::from_secs(30);
/// How much longer a request waits for a worker that is stuck, or a commit that is.
const GRACE: Duration = Duration::from_secs(5);

/// The requests that a worker has yet to take, each for one topology.
#[derive(Default)]
pub struct SkipRequests(Mutex<Vec<(Name, SkipRun)>>);

/// One task's part in a request. The request ends when all its parts have been dropped.
#[derive(Clone)]
pub struct SkipRun {
    /// Gets a message for each record.
    skipped: mpsc::UnboundedSender<()>,
    /// Where the failed inputs ended when the request came. A task that has stopped does not see its input grow.
    ends: Arc<BTreeMap<Partition, Offset>>,
    ends_at: Instant,
    /// The task's [`successes`] after the last skip.
    successes: Option<u64>,
}

impl SkipRequests {
    pub fn take(&self) -> Vec<(Name, SkipRun)> {
        std::mem::take(&mut self.0.lock())
    }
}

impl SkipRun {
    /// Skips the record at which `task` has stopped, if it has. Returns whether the run goes on.
    pub fn drive(&mut self, task: &mut Task) -> bool {
        if Instant::now() >= self.ends_at || self.skipped.is_closed() {
            return false;
        }
        // The counts are final only once the epoch is sealed, since a failure takes the open epoch back.
        if task.has_unsealed() && self.successes.is_some() {
            return true;
        }
        if self.successes.is_some_and(|before| before != successes(task)) {
            return false;
        }
        if !task.can_skip() {
            return task.failure().is_none() && !(task.is_settled_or_held() && self.has_reached_ends(task));
        }
        task.skip();
        self.successes = Some(successes(task));
        self.skipped.send(()).is_ok()
    }

    fn has_reached_ends(&self, task: &Task) -> bool {
        let mut inputs = task.inputs().into_iter().enumerate();
        inputs.all(|(at, input)| self.ends.get(&input.partition).is_none_or(|end| task.position(at) >= *end))
    }
}

/// A number that grows with each record or result that `task` processes without failing.
fn successes(task: &Task) -> u64 {
    let counters = task.report().counters;
    counters.records_in + counters.emitted.iter().sum::<u64>()
}

impl RuntimeContext {
    /// Has each failed task of `topology` on this instance skip until a record succeeds. Returns how many were skipped.
    pub async fn skip_runs(&self, topology: &Name) -> Result<u64> {
        let inputs = self.instance.lock().failed_inputs_of(topology);
        let ends =
            if inputs.is_empty() { Vec::new() } else { self.source.offsets(inputs.clone(), Position::Latest).await? };
        let (sender, mut skipped) = mpsc::unbounded_channel();
        let (ends, ends_at) = (Arc::new(inputs.into_iter().zip(ends).collect()), Instant::now() + MAX_RUN_TIME);
        let run = SkipRun { skipped: sender, ends, ends_at, successes: None };
        for (worker, requests) in self.skip_requests.iter().enumerate() {
            requests.0.lock().push((topology.clone(), run.clone()));
            self.instance.wake_worker(worker);
        }
        drop(run);
        let mut count = 0;
        let counting = async {
            while skipped.recv().await.is_some() {
                count += 1;
            }
        };
        // Dropping the receiver ends the runs that are left.
        let _ = timeout(MAX_RUN_TIME + GRACE, counting).await;
        Ok(count)
    }
}
