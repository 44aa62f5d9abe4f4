//! Deletes local state that is no longer needed: of steps that an edit dropped or rebuilt, of purged topologies, and of tasks that
//! moved away long ago.

use std::time::Duration;

use tokio::time::sleep;

use super::{InstanceState, RuntimeContext};
use anabranch_coordination::{TaskKey, TopologyEntry};
use anabranch_engine::state::StateId;
use anabranch_log::TOMBSTONE_RETENTION;
use anabranch_types::Millis;

const CLEAN_EVERY: Duration = Duration::from_secs(5);

pub async fn run(context: &RuntimeContext) {
    loop {
        sleep(CLEAN_EVERY).await;
        for id in context.store.stored_states() {
            // While the instance state is locked no worker can be given a task, so none opens this state meanwhile.
            let forget = |instance: &InstanceState| {
                is_obsolete(context, instance, &id).then(|| context.store.try_forget(&id)).flatten()
            };
            let Some(files) = forget(&context.instance.lock()) else { continue };
            if let Err(error) = files.delete() {
                tracing::warn!(target: "anabranch::runtime::sweep",
                    "cannot delete the old state of step `{}` of `{}`: {error}", id.1, id.0
                );
            }
            tokio::task::yield_now().await;
        }
    }
}

fn is_obsolete(context: &RuntimeContext, instance: &InstanceState, id @ (build, step, partition): &StateId) -> bool {
    let owner = context.catalog(|catalog| {
        let task = catalog.task_with_state(build, step, *partition)?;
        Some((catalog.entry_at(task.topology)?.clone(), task))
    });
    match owner.filter(|(entry, task)| entry.task_id(*task).is_some()) {
        Some((entry, task)) => is_long_gone(context, instance, &entry, task, id),
        None => !instance.has_open(build, step),
    }
}

/// Whether `task` belongs to other processes, and its state here is older than the changelog's tombstones. Such state
/// may have missed deletes, so it would be rebuilt anyway.
fn is_long_gone(
    context: &RuntimeContext,
    instance: &InstanceState,
    entry: &TopologyEntry,
    task: TaskKey,
    id: &StateId,
) -> bool {
    let is_stale = |time: Millis| context.clock.now().saturating_sub(time) >= TOMBSTONE_RETENTION;
    // Until this process has joined, the target was computed without it, and the task may yet come back.
    instance.members.is_ready()
        && entry.placement(task).is_some_and(|placement| {
            placement.worker_ids().all(|worker_id| worker_id.process != context.config.process)
        })
        && context.store.caught_up_at(id).is_none_or(is_stale)
        && !instance.may_use_state_of(&entry.name, task)
}
