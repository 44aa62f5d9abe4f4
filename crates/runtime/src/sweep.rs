//! Deletes the local state of steps that an edit dropped, of topologies that were purged, and of tasks long gone.

use std::time::Duration;

use tokio::time::sleep;

use super::{Board, Node};
use anabranch_coordination::{Entry, TaskKey};
use anabranch_engine::state::StateId;
use anabranch_log::TOMBSTONE_RETENTION;
use anabranch_types::Millis;

const SWEEP_EVERY: Duration = Duration::from_secs(5);

pub async fn run(node: &Node) {
    loop {
        sleep(SWEEP_EVERY).await;
        for id in node.store.holdings() {
            // Under the board's lock no task can be ordered, so none opens this state meanwhile.
            let forget = |board: &Board| is_waste(node, board, &id).then(|| node.store.try_forget(&id)).flatten();
            let Some(remains) = forget(&node.board.lock()) else { continue };
            if let Err(error) = remains.delete() {
                tracing::warn!(target: "anabranch::runtime::sweep", "cannot delete the old state of step `{}` of `{}`: {error}", id.1, id.0);
            }
            tokio::task::yield_now().await;
        }
    }
}

fn is_waste(node: &Node, board: &Board, id @ (topology, step, partition): &StateId) -> bool {
    let keeper =
        node.catalog(|catalog| catalog.entry(topology).cloned().zip(catalog.keeper_of(topology, step, *partition)));
    match keeper.filter(|(entry, task)| entry.task_id(*task).is_some()) {
        Some((entry, task)) => is_long_gone(node, board, &entry, task, id),
        None => !board.has_open(topology, step),
    }
}

/// Whether `task` belongs elsewhere, and its state here may have missed deletes, so that it would be rebuilt anyway.
fn is_long_gone(node: &Node, board: &Board, entry: &Entry, task: TaskKey, id: &StateId) -> bool {
    let is_stale = |time: Millis| node.clock.now().saturating_sub(time) >= TOMBSTONE_RETENTION;
    // Until this process has joined, the target was made without it.
    board.is_ready()
        && entry.place(task).is_some_and(|place| place.seats().all(|seat| seat.process != node.config.process))
        && node.store.followed_at(id).is_none_or(is_stale)
        && !board.may_use_state_of(&entry.name, task)
}
