//! Finds out whether a topology has processed and committed all of its input, wherever its tasks run.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::unread::Unread;
use super::{RuntimeContext, TopologyState, sources};
use anabranch_coordination::{Catalog, TopologyEntry};
use anabranch_types::{Layout, Name, Partition};

const POLL_EVERY: Duration = Duration::from_millis(20);

/// How a wait for idleness ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Idleness {
    /// The topologies that have input left and cannot go on, each with the reason.
    pub stuck: Vec<String>,
}

/// Whether this is the only instance, so that the leader will soon fall back to its layout of `name`.
fn is_alone(catalog: &Catalog, name: &str) -> bool {
    let may_fall_back = |entry: &TopologyEntry| entry.refused.is_empty() && entry.renamed_to.is_none();
    catalog.roster().len() == 1 && catalog.entry(&Name::new(name)).is_some_and(|entry| may_fall_back(entry))
}

impl RuntimeContext {
    /// Waits until every topology here has either committed all of its input or come to a stop. A rebuild counts as
    /// input.
    pub async fn idle(&self) -> Idleness {
        let mut last = None;
        loop {
            tokio::time::sleep(POLL_EVERY).await;
            let seen = self.check_idle().await;
            // One topology may feed another, so the result counts only when two checks in a row agree.
            match seen {
                Some((_, stuck)) if seen == last => return Idleness { stuck },
                _ => last = seen,
            }
        }
    }

    /// Returns `None` while any work is under way. Otherwise returns where each topology's input ends, and the
    /// topologies that are stuck.
    async fn check_idle(&self) -> Option<(Vec<Unread>, Vec<String>)> {
        if self.instance.lock().are_tasks_idle() {
            sources::check_all(self).await;
        }
        let (status, mut plans) = {
            let instance = self.instance.lock();
            let plans = instance.plans().map(|(plan, entry)| (plan.clone(), entry.cloned()));
            (instance.is_group_stable() && instance.are_tasks_idle())
                .then(|| (instance.status(), plans.collect::<Vec<_>>()))?
        };
        // A topology that cannot go on is reported as stuck, and its input is not waited for.
        let waiting = self.upgrade.waiting().into_iter();
        let mut stuck: Vec<_> = waiting.map(|(name, reason)| format!("`{name}`: {reason}")).collect();
        // A program that exits now would leave the topics of an ended build behind.
        let has_garbage = self.catalog(|catalog| {
            catalog.entries().any(|entry| entry.garbage.is_due() && entry.is_steady() && entry.rebuild.is_none())
        });
        if status.leader && has_garbage && status.troubles.is_empty() {
            return None;
        }
        for topology in &status.topologies {
            // This comes before the topology's state, since the rebuild may be the cure for a failure.
            if let Some(rebuild) = topology.rebuild.as_ref().filter(|_| topology.revision.is_some()) {
                let entry = self.catalog(|catalog| catalog.entry(&Name::new(&topology.name)).cloned())?;
                let recorded = entry.rebuild.as_ref()?;
                // After the switch, the tasks that have failed are the new version's, and only a later edit cures them.
                let is_beyond_cure = recorded.has_switched() && entry.queued.is_none();
                match (rebuild.error.as_ref().or(recorded.held_up.as_ref()), topology.state) {
                    (Some(why), _) => stuck.push(format!("the rebuild of `{}` has stopped: {why}", topology.name)),
                    (None, TopologyState::Paused) => {}
                    (None, TopologyState::Failed) if is_beyond_cure || entry.controls.paused => {}
                    (None, _) => return None,
                }
            }
            match topology.state {
                TopologyState::Running | TopologyState::Parked | TopologyState::Removed => continue,
                TopologyState::Starting => return None,
                TopologyState::Outdated if self.catalog(|catalog| is_alone(catalog, &topology.name)) => return None,
                TopologyState::Waiting if topology.tasks.iter().any(|task| task.waiting.is_some()) => {}
                TopologyState::Waiting => {
                    // If all its topics exist by now, the topology is about to start.
                    let (plan, _) = plans.iter().find(|(plan, _)| plan.name().as_str() == topology.name)?;
                    self.metadata.describe(plan.layout().topics().cloned().collect()).await.err()?;
                }
                TopologyState::Failed | TopologyState::Paused | TopologyState::Outdated | TopologyState::Unknown => {}
            }
            let why = topology.error.as_ref().or(topology.reason.as_ref()).map(|why| format!(": {why}"));
            stuck.push(format!("`{}` is {}{}", topology.name, topology.state, why.unwrap_or_default()));
            plans.retain(|(plan, _)| plan.name().as_str() != topology.name);
        }
        // Until a rebuild switches, the layout that runs is not that of the file.
        let inputs =
            |entry: &TopologyEntry| Some(self.inputs(&*self.catalog(|catalog| catalog.layout_of(entry))?, entry));
        let unread = plans.iter().filter_map(|(plan, entry)| Some((plan, inputs(entry.as_ref()?)?)));
        let unread = unread.map(|(plan, inputs)| async move { Unread::of(self, plan.name(), &inputs).await });
        let unread = try_join_all(unread).await.ok()?;
        unread.iter().all(Unread::is_empty).then_some((unread, stuck))
    }

    fn inputs(&self, layout: &Layout, entry: &TopologyEntry) -> Vec<Partition> {
        let repartitions = layout.stages.iter().flat_map(|(name, stage)| {
            let topic = |id| (self.config.topics_in(&entry.storage()).repartition(id), entry.sizing.tasks_of(name));
            stage.repartitions().map(topic)
        });
        let topics = entry.sizing.topics.iter().map(|(topic, count)| (topic.clone(), *count)).chain(repartitions);
        topics.flat_map(|(topic, count)| (0..count).map(move |index| Partition::new(&topic, index))).collect()
    }
}
