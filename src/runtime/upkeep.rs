//! What an instance does beside running tasks: publishing, watching its sources, and tidying up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::sleep;

use super::backoff::Backoff;
use super::directory::spec_of;
use super::{Board, Node, drain, globals};
use crate::cluster::{Action, Entry, TaskKey};
use crate::log::{Result, TOMBSTONE_RETENTION, TopicSpec};
use crate::model::{Input, Millis, SizedLayout, Topic};
use crate::plan::Plan;
use crate::state::StateId;

const LOOK_FOR_MISSING_EVERY: Duration = Duration::from_millis(250);
const TIDY_EVERY: Duration = Duration::from_secs(5);

const PUBLISHING: &str = "write to the catalog";

pub fn start(node: &Arc<Node>, services: &mut JoinSet<()>) {
    let node = node.clone();
    services.spawn(async move {
        tokio::join!(
            publish(&node),
            await_topics(&node),
            drain::watch(&node),
            tidy(&node),
            follow(&node),
            sweep(&node),
            globals::keep(&node)
        );
    });
}

/// Puts each new definition in the catalog, so that a leader without the file can place its tasks.
async fn publish(node: &Node) {
    let mut backoff = Backoff::default();
    loop {
        let unpublished = node.board.until(|board| {
            let found: Vec<_> = board.unpublished().map(|(plan, changes)| (plan.clone(), changes)).collect();
            (!found.is_empty()).then_some(found)
        });
        let (plans, changes): (Vec<_>, Vec<_>) = unpublished.await.into_iter().unzip();
        match node.catalog.commit(&changes.concat(), Vec::new(), None).await {
            Ok(()) => {
                node.board.update(|board| board.published(&plans));
                node.journal.recovered(PUBLISHING);
                backoff = Backoff::default();
            }
            Err(error) => {
                node.journal.trouble(PUBLISHING, error);
                backoff.wait().await;
            }
        }
    }
}

/// Looks for the topics that keep a topology from being placed.
async fn await_topics(node: &Node) {
    loop {
        let unplaced =
            node.board.until(|board| Some(board.unplaced().cloned().collect::<Vec<_>>()).filter(|all| !all.is_empty()));
        let plans = unplaced.await;
        if let Ok(mut counts) = count_partitions(node, &plans).await {
            for plan in &plans {
                let own = own_inputs(plan, &counts);
                let made = node.directory.ensure(own.clone()).await.unwrap_or_default();
                counts.extend(own.into_iter().zip(made).map(|(spec, info)| (spec.topic, info.partitions)));
            }
            node.board.update(|board| {
                for plan in &plans {
                    board.found_missing(
                        plan,
                        plan.layout().topics().find(|topic| !counts.contains_key(*topic)).cloned(),
                    );
                }
            });
        }
        let is_new = |plan: &Arc<Plan>| plans.iter().all(|old| old.layout_id() != plan.layout_id());
        let newcomer = node.board.until(|board| board.unplaced().any(is_new).then_some(()));
        let _ = tokio::time::timeout(LOOK_FOR_MISSING_EVERY, newcomer).await;
    }
}

/// The missing topics that one flow of `plan` writes and another reads, if no other is missing. Nothing else would
/// create them.
fn own_inputs(plan: &Plan, counts: &BTreeMap<Topic, u32>) -> Vec<TopicSpec> {
    let (layout, mut counts, mut specs) = (plan.layout(), counts.clone(), Vec::new());
    // A source comes after those that feed it, so each is sized by what is known by then.
    for topic in plan.sources().iter().flat_map(|source| &source.inputs).filter_map(Input::topic) {
        if counts.contains_key(topic) {
            continue;
        }
        let sizing = layout.size(|topic| Some(counts.get(topic).copied().unwrap_or(1))).unwrap_or_default();
        let written = |stage| {
            plan.outputs(stage)
                .find(|output| output.topic == *topic)
                .map(|output| spec_of(output, sizing.tasks_of(stage)))
        };
        let Some(spec) = layout.stages.keys().find_map(written) else { return Vec::new() };
        counts.insert(topic.clone(), spec.partitions);
        specs.push(spec);
    }
    specs
}

/// Of the topics that `plans` read and that exist.
async fn count_partitions(node: &Node, plans: &[Arc<Plan>]) -> Result<BTreeMap<Topic, u32>> {
    let topics: BTreeSet<_> = plans.iter().flat_map(|plan| plan.layout().topics()).cloned().collect();
    let topics: Vec<_> = topics.into_iter().collect();
    let infos = node.log.describe_topics(&topics).await?;
    Ok(topics.into_iter().zip(infos).filter_map(|(topic, info)| Some((topic, info.ok()?.partitions))).collect())
}

async fn tidy(node: &Node) {
    node.board.until(|board| board.is_ready().then_some(())).await;
    loop {
        check_sources(node).await;
        sleep(TIDY_EVERY).await;
        node.advances.publish(node).await;
    }
}

/// Counts the partitions of the running topologies' sources again.
pub async fn check_sources(node: &Node) {
    let is_running = |plan: &Plan, entry: &Entry| entry.is_steady() && entry.layout == plan.layout_id();
    let (plans, entries): (Vec<_>, Vec<_>) = {
        let board = node.board.lock();
        let placed = board.plans().filter_map(|(plan, entry)| Some((plan.clone(), entry?.clone())));
        placed.filter(|(plan, entry)| is_running(plan, entry)).unzip()
    };
    if let Ok(counts) = count_partitions(node, &plans).await {
        plans.iter().zip(&entries).for_each(|(plan, entry)| check_growth(node, plan, entry, &counts));
    }
}

/// A source with new partitions gets new tasks, unless state is placed by the old ones.
fn check_growth(node: &Node, plan: &Plan, entry: &Entry, counts: &BTreeMap<Topic, u32>) {
    let has_grown = |(topic, count): &(&Topic, &u32)| counts.get(*topic).is_some_and(|now| now > count);
    let Some((topic, count)) = entry.sizing.topics.iter().find(has_grown) else { return };
    let old = SizedLayout { layout: plan.layout(), sizing: &entry.sizing };
    let Ok(sizing) = old.size_next(old.layout, |topic| counts.get(topic).copied()) else { return };
    match old.diff(SizedLayout { sizing: &sizing, ..old }).lost.into_keys().next() {
        None => drop(node.board.update(|board| board.request(&entry.name, Some(entry.birth), Action::Resize))),
        Some(step) => {
            let fault = format!(
                "topic `{topic}` has grown from {count} to {} partitions, which moves keys away from the state of \
                 `{step}`; run `anabranch reset {}` to build that state anew",
                counts[topic], entry.name
            );
            node.board.update(|board| board.found_fault(plan, Some(fault.into())));
        }
    }
}

/// Deletes the local state of steps that an edit dropped, of topologies that were purged, and of tasks long gone.
async fn sweep(node: &Node) {
    loop {
        sleep(TIDY_EVERY).await;
        for id in node.store.holdings() {
            // Under the board's lock no task can be ordered, so none opens this state meanwhile.
            let forget = |board: &Board| is_waste(node, board, &id).then(|| node.store.try_forget(&id)).flatten();
            let Some(remains) = forget(&node.board.lock()) else { continue };
            if let Err(error) = remains.delete() {
                tracing::warn!("cannot delete the old state of step `{}` of `{}`: {error}", id.1, id.0);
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
    let place = entry.target.as_ref().and_then(|target| target.get(task.stage as usize)?.get(task.partition as usize));
    let is_stale = |time: Millis| node.clock.now().saturating_sub(time) >= TOMBSTONE_RETENTION;
    // Until this process has joined, the target was made without it.
    board.is_ready()
        && place.is_some_and(|place| place.seats().all(|seat| seat.process != node.config.process))
        && node.store.followed_at(id).is_none_or(is_stale)
        && !board.may_use_state_of(&entry.name, task)
}

async fn follow(node: &Node) {
    loop {
        sleep(TIDY_EVERY).await;
        // Whoever needs the progress meets the same error, and reports it.
        let _ = node.progress.follow().await;
    }
}
