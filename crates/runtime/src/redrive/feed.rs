//! Feeds the letters of each pending redrive to the tasks on this instance.
//!
//! Nothing is remembered from one pass to the next. A task's committed progress says which letters it needs, so a pass
//! after a crash or a rebalance is like any other. The instance that first sees every task finished ends the request.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use parking_lot::Mutex;

use super::FETCH_BYTES;
use crate::RuntimeContext;
use crate::backoff::Backoff;
use anabranch_coordination::{Catalog, Redrives, TaskKey, TopologyEntry};
use anabranch_engine::task::{DeadLetterRun, task_inputs};
use anabranch_log::{Fetch, Position, Result};
use anabranch_types::{DeadLetterOffsets, Layout, Name, Offset, Partition, Topic};

/// The letters that wait for the worker of each task to pick them up.
#[derive(Default)]
pub struct OfferedLetters(Mutex<BTreeMap<TaskKey, DeadLetterRun>>);

impl OfferedLetters {
    /// Takes out the letters of the tasks for which `is_own` holds.
    pub fn take(&self, is_own: impl Fn(&TaskKey) -> bool) -> Vec<(TaskKey, DeadLetterRun)> {
        self.0.lock().extract_if(.., |task, _| is_own(task)).collect()
    }
}

/// Runs for as long as the instance does.
pub async fn feed(context: &RuntimeContext) {
    let (mut backoff, mut last_needs) = (Backoff::default(), Vec::new());
    loop {
        let pending = context.instance.until(|instance| {
            let mut pending = context.catalog(pending_topologies);
            // A letter that fails again needs a dead-letter topic, so the request waits while the file names none.
            pending.retain(|name| instance.plan(name).is_some_and(|plan| plan.dead_letter_topic().is_some()));
            (!pending.is_empty()).then_some(pending)
        });
        let mut needs = Vec::new();
        for name in pending.await {
            match feed_once(context, &name).await {
                Ok(more) => needs.extend(more),
                Err(error) => {
                    tracing::warn!(target: "anabranch::runtime::redrive", "cannot redrive `{name}`: {error}; trying again")
                }
            }
        }
        // A task that has failed or is parked may keep a request pending for long.
        if needs != last_needs {
            (backoff, last_needs) = (Backoff::default(), needs);
        }
        backoff.wait().await;
        context.offered_letters.0.lock().clear();
    }
}

/// Whether `entry`'s tasks will stay as they are.
pub(super) fn is_settled(entry: &TopologyEntry) -> bool {
    entry.is_steady() && entry.rebuild.is_none()
}

fn pending_topologies(catalog: &Catalog) -> Vec<Name> {
    catalog.redrives().values().filter(|it| it.pending.is_some()).map(|it| it.topology.clone()).collect()
}

/// Offers each task here its next letters. Returns the partition and offset that each unfinished task needs, wherever
/// the task is.
async fn feed_once(context: &RuntimeContext, name: &Name) -> Result<Vec<(TaskKey, u32, Offset)>> {
    context.refresh_catalog().await?;
    let redrives = context.redrives_of(name);
    let running = context.catalog(|catalog| {
        let entry = catalog.entry(name).filter(|entry| is_settled(entry))?;
        Some((entry.clone(), catalog.layout(entry.layout)?.clone()))
    });
    let (Some((topic, ends)), Some((entry, layout))) = (&redrives.pending, running) else { return Ok(Vec::new()) };
    // If the topic was deleted, its letters are gone and the request is over.
    let has_topic = context.ends_of(topic).await?.is_some_and(|now| now.topic_id == ends.topic_id);
    let needs =
        if has_topic { needs_of_tasks(context, &entry, &layout, &redrives, topic, ends).await? } else { Vec::new() };
    if needs.is_empty() {
        // Another instance or a reset may have changed the record meanwhile.
        context.refresh_catalog().await?;
        if context.redrives_of(name) == redrives {
            context.write_redrives(redrives.clone().passing(topic, ends)).await?;
        }
    }
    // The tasks mostly keep in step, and then share one fetch.
    let mut runs = BTreeMap::new();
    for &(task, index, from) in &needs {
        let Some(worker) = context.instance.lock().worker_with(task) else { continue };
        let run: &DeadLetterRun = match runs.entry((index, from)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let partition = Partition::new(topic, index);
                let start = context.source.offset(&partition, Position::Earliest).await?.max(from);
                let fetch = Fetch { partition, from: start, max_bytes: FETCH_BYTES, wait: false };
                let chunk = context.source.fetch(fetch).await?;
                let (passed, until) = (
                    redrives.first_offset(topic, ends.topic_id, index),
                    chunk.next.min(ends.get(ends.topic_id, index)),
                );
                unknown.insert(DeadLetterRun { partition: index, passed, from, until, chunk })
            }
        };
        context.offered_letters.0.lock().insert(task, run.clone());
        context.instance.wake_worker(worker);
    }
    Ok(needs)
}

/// Each task that has not committed all letters before `ends`, with the first partition and offset that it lacks.
async fn needs_of_tasks(
    context: &RuntimeContext,
    entry: &TopologyEntry,
    layout: &Layout,
    redrives: &Redrives,
    topic: &Topic,
    ends: &DeadLetterOffsets,
) -> Result<Vec<(TaskKey, u32, Offset)>> {
    let (names, mut needs) = (context.config.topics_in(&entry.storage()), Vec::new());
    // One read of the log serves all the tasks.
    context.progress.read(&entry.name, &[]).await?;
    for (position, (stage, &tasks)) in entry.sizing.tasks.iter().enumerate() {
        for task in 0..tasks {
            let inputs = task_inputs(layout, &entry.sizing, &names, (stage, task));
            let own: Vec<_> = inputs.into_iter().map(|(_, partition)| partition).collect();
            let progress = context.progress.last_read(&entry.name, &own)?;
            let lacking = (0..).zip(&ends.offsets).find_map(|(index, end)| {
                let each =
                    progress.iter().map(|it| it.as_ref().map_or(Offset(0), |it| it.next_letter(ends.topic_id, index)));
                let next = each.min()?.max(redrives.first_offset(topic, ends.topic_id, index));
                (next < *end).then(|| (entry.key(position, task as usize), index, next))
            });
            needs.extend(lacking);
        }
    }
    Ok(needs)
}
