//! Watches an edit's drain: the repartition topics that it drops and the buffers of the steps that it removes must be
//! empty before the new layout starts. Only the leader does this.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::unread::Unread;
use super::{EventKind, InstanceState, RuntimeContext};
use anabranch_coordination::{Catalog, DrainStatus, TopologyEntry};
use anabranch_log::Result;
use anabranch_types::{Input, InternalTopics, Name, Partition};

const POLL_EVERY: Duration = Duration::from_millis(50);
const POLL_WHEN_STALLED_EVERY: Duration = Duration::from_secs(2);

/// For each topology that is draining: what was unread at the last check, and when that last changed.
#[derive(Default)]
pub struct DrainTracker(Mutex<BTreeMap<Name, (Option<Unread>, Instant)>>);

impl DrainTracker {
    /// E7: checks every drain, and returns the topologies whose drain has finished or stalled.
    pub async fn examine(&self, context: &RuntimeContext) -> BTreeMap<Name, DrainStatus> {
        let draining: BTreeMap<_, _> = context.catalog(|catalog| {
            catalog
                .entries()
                .filter_map(|entry| Some((entry.name.clone(), DrainScope::of(context, catalog, entry)?)))
                .collect()
        });
        self.0.lock().retain(|name, _| draining.contains_key(name));
        let mut ended = BTreeMap::new();
        for (name, scope) in draining {
            // A topic that cannot be read is not known to be empty.
            let unread = scope.unread(context, &name).await.ok();
            let is_empty = unread.as_ref().is_some_and(Unread::is_empty);
            let mut seen = self.0.lock();
            let (last, since) = seen.entry(name.clone()).or_insert((None, Instant::now()));
            let is_paused = context.catalog(|catalog| catalog.entry(&name).is_some_and(|entry| entry.controls.paused));
            // Progress restarts the timeout. So does a pause, during which no progress is expected.
            if *last != unread || is_paused {
                (*last, *since) = (unread, Instant::now());
            }
            if is_empty {
                ended.insert(name, DrainStatus::Empty);
            } else if since.elapsed() >= context.config.park_timeout {
                ended.insert(name, DrainStatus::Stalled);
            }
        }
        ended
    }
}

/// Starts a round when a drain has finished or stalled, and at intervals while a cleanup is still to be retried.
pub async fn watch(context: &RuntimeContext) {
    let mut reported = BTreeMap::new();
    loop {
        let is_needed = |instance: &InstanceState| {
            instance.members.leads()
                && instance.is_group_stable()
                && instance.members.entries().values().any(|entry| !entry.is_steady())
        };
        context.instance.until(|instance| is_needed(instance).then_some(())).await;
        let ended = context.drains.examine(context).await;
        let is_left_over = context.catalog(|catalog| catalog.entries().any(|entry| entry.cleanup.is_some()));
        // A stall that the leader already knows of needs no further round.
        let is_stalled =
            ended == reported && !ended.is_empty() && ended.values().all(|drain| *drain == DrainStatus::Stalled);
        if is_left_over || !is_stalled && !ended.is_empty() {
            context.instance.update(InstanceState::start_round);
        }
        for (name, _) in
            ended.iter().filter(|(name, drain)| **drain == DrainStatus::Stalled && reported.get(*name) != Some(drain))
        {
            let message = format!(
                "nothing has drained the repartition topics that the edit of `{name}` drops; their unread records are \
                 discarded if its file says `on_state_loss: allow`"
            );
            context.event_log.emit(EventKind::Failed, Some(name), message);
        }
        reported = ended;
        tokio::time::sleep(if is_stalled || is_left_over { POLL_WHEN_STALLED_EVERY } else { POLL_EVERY }).await;
    }
}

/// What an edit has to drain.
struct DrainScope {
    /// The partitions of the repartition topics that the edit drops.
    partitions: Vec<Partition>,
    /// The steps whose buffers must be emptied.
    steps: BTreeSet<Name>,
    /// The other inputs of the draining stages, whose progress also counts the buffered records.
    inputs: Vec<Partition>,
}

impl DrainScope {
    fn of(context: &RuntimeContext, catalog: &Catalog, entry: &TopologyEntry) -> Option<Self> {
        let diff = catalog.pending_diff(entry).filter(|diff| !diff.draining_stages.is_empty())?;
        let (mut partitions, mut inputs) = (Vec::new(), Vec::new());
        for (name, stage) in
            catalog.layout(entry.layout)?.stages.iter().filter(|it| diff.draining_stages.contains(it.0))
        {
            for input in &stage.inputs {
                let (topic, is_dropped) = match input {
                    Input::Repartition(id) => {
                        (context.config.topics_in(&entry.storage()).repartition(id), diff.dropped.contains(id))
                    }
                    Input::Topic(topic) => (topic.clone(), false),
                    Input::Generator { source, .. } => (InternalTopics::generator(source), false),
                };
                let own = (0..entry.sizing.tasks_of(name)).map(|index| Partition::new(&topic, index));
                if is_dropped { &mut partitions } else { &mut inputs }.extend(own);
            }
        }
        Some(Self { partitions, steps: diff.drained_steps, inputs })
    }

    /// What is left to drain. Records buffered by other steps do not count, since the next layout goes on with them.
    async fn unread(&self, context: &RuntimeContext, topology: &Name) -> Result<Unread> {
        let mut unread = Unread::of(context, topology, &self.partitions).await?;
        unread.add_waiting(&context.progress.read(topology, &self.inputs).await?);
        Ok(unread.waiting_for(|step| self.steps.contains(step)))
    }
}
