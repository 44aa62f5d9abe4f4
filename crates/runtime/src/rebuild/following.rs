//! Reads the running version's committed progress, for the candidates and witnesses here that follow it.
//!
//! One loop reads for all workers, so the log gets the same few requests however many tasks follow.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::SWITCHING_POLL_EVERY;
use super::version::Version;
use crate::progress::ProgressMap;
use crate::{InstanceState, RuntimeContext};
use anabranch_coordination::Role;
use anabranch_coordination::member::AssignedTask;
use anabranch_types::{Duty, Name};

/// Each change makes a candidate commit, so it follows in steps that are far longer than the old version's commits.
const POLL_EVERY: Duration = Duration::from_millis(100);

/// By topology, the progress that was last read. A topology is listed only while a task here follows it.
#[derive(Default)]
pub struct FollowedProgress {
    latest: Mutex<BTreeMap<Name, Arc<ProgressMap>>>,
    /// Not a `watch` channel, which wakes its receivers in a random order that no seed can replay.
    changed: Notify,
}

impl FollowedProgress {
    /// Waits until the progress of `topology` is another than `last`.
    pub async fn after(&self, topology: &Name, last: Option<Arc<ProgressMap>>) -> Arc<ProgressMap> {
        loop {
            let changed = self.changed.notified();
            let latest = self.latest.lock().get(topology).cloned();
            if let Some(new) = latest.filter(|new| last.as_ref().is_none_or(|last| !Arc::ptr_eq(last, new))) {
                return new;
            }
            changed.await;
        }
    }
}

/// Whether `task` reads no further than the running version has committed.
pub fn follows(task: &AssignedTask) -> bool {
    task.duty.as_ref().is_some_and(|duty| matches!(duty.duty, Duty::Candidate | Duty::Witness))
}

/// Runs until the instance stops.
pub async fn keep(context: &RuntimeContext) {
    let shared = &context.followed_progress;
    loop {
        let wanted = followed(&context.instance.lock());
        let mut all = shared.latest.lock().clone();
        all.retain(|topology, _| wanted.contains_key(topology));
        for topology in wanted.keys() {
            let entry = context.catalog(|catalog| catalog.entry(topology).cloned());
            // The tasks' own requests meet the same error, and report it.
            if let Ok(Some(Version { progress, .. })) = Version::read_any(context, entry.as_deref()).await
                && all.get(topology).is_none_or(|last| **last != progress)
            {
                all.insert(topology.clone(), Arc::new(progress));
            }
        }
        *shared.latest.lock() = all;
        shared.changed.notify_waiters();

        let changed = context.instance.until(|instance| (followed(instance) != wanted).then_some(()));
        if wanted.is_empty() {
            changed.await;
        } else {
            let is_switching = wanted.values().any(|is_switching| *is_switching);
            let _ = timeout(if is_switching { SWITCHING_POLL_EVERY } else { POLL_EVERY }, changed).await;
        }
    }
}

/// The topologies that tasks here follow, each with whether it is switching.
fn followed(instance: &InstanceState) -> BTreeMap<Name, bool> {
    let mut followed = BTreeMap::new();
    // This runs at every change of the instance state, which may have thousands of tasks and seldom has a rebuild.
    if instance.members.entries().values().all(|entry| entry.rebuild.is_none()) {
        return followed;
    }
    for (_, task) in instance.members.assigned_tasks().filter(|(_, task)| task.role == Role::Active && follows(task)) {
        followed.insert(task.id.topology.clone(), task.duty.as_ref().is_some_and(|duty| duty.is_switching));
    }
    followed
}
