//! Works out from the plan which partitions a task must watch to keep event-time order.

use std::collections::{BTreeMap, BTreeSet};

use super::EventTimeOrdering;
use super::catch_up::MergedPartitions;
use super::lead::LeadLimiter;
use super::merge::{LocalInput, ReleaseTracker};
use super::snapshot::WatchedPartition;
use crate::operator::ReorderControl;
use crate::plan::OrderedStepInputs;
use crate::task::Task;
use anabranch_types::Partition;

impl Task {
    /// Sets up the ordering for the task's present plan, with nothing known of other tasks.
    pub(in crate::task) fn plan_ordering(&mut self) {
        let mut watch = WatchListBuilder { task: self, watched: Vec::new(), positions: BTreeMap::new() };
        let in_order = ReorderControl { is_in_order: true, ..ReorderControl::default() };
        let mut controls = vec![in_order; self.stage.states.len()];
        let upstreams: Vec<_> = self
            .plan
            .upstreams()
            .iter()
            .filter(|it| !it.is_in_order(&self.sizing) && self.runs_step(&it.step))
            .collect();

        let (mut merges, mut loads) = (Vec::new(), Vec::new());
        for upstream in &upstreams {
            let Ok(state) = self.stage.states.binary_search(&upstream.step) else { continue };
            let inputs = (0..self.inputs.len()).filter(|at| upstream.local.contains(&self.inputs[*at].key));
            let inputs: Vec<_> = inputs.collect();
            controls[state] = ReorderControl {
                topics: self.plan.ranked_inputs().into_iter().map(|input| input.topic().cloned()).collect(),
                idle_after: upstream.idle_after(&self.plan),
                ..ReorderControl::default()
            };
            if upstream.feeds_lookup {
                loads.extend(inputs.iter().map(|input| super::QueuedTableLoad { input: *input, state, highest: None }));
            }
            merges.push(watch.merge(upstream, state, &inputs));
        }
        let leads = (0..self.inputs.len()).filter_map(|input| watch.lead(input, &upstreams)).collect();
        let merged = watch.merged_partitions(!merges.is_empty());

        let watched = watch.watched.into();
        let max_lead_bytes = self.ordering.max_lead_bytes;
        self.ordering =
            EventTimeOrdering { watched, merges, leads, loads, merged, max_lead_bytes, ..EventTimeOrdering::default() };
        self.shared.reorders = controls;
    }
}

/// Collects the watched partitions, each once, while the trackers and limiters that refer to them are made.
struct WatchListBuilder<'a> {
    task: &'a Task,
    watched: Vec<WatchedPartition>,
    positions: BTreeMap<Partition, usize>,
}

impl WatchListBuilder<'_> {
    fn merge(&mut self, upstream: &OrderedStepInputs, state: usize, inputs: &[usize]) -> ReleaseTracker {
        let mut levels = Vec::new();
        for level in &upstream.remote {
            levels.push(level.iter().flat_map(|input| self.partitions(input, false)).collect::<Vec<_>>());
        }
        let mut local = Vec::new();
        for &input in inputs {
            let own = &self.task.inputs[input];
            for watched in self.partitions(&own.key, true) {
                levels[0].extend(own.is_source().then_some(watched));
                local.push(LocalInput { input, watched, is_source: own.is_source() });
            }
        }
        let repartitions = upstream.remote.iter().flatten().chain(&upstream.local).filter_map(|input| match input {
            anabranch_types::Input::Repartition(id) => Some(id.clone()),
            _ => None,
        });
        ReleaseTracker::new(state, levels, repartitions.collect(), local)
    }

    /// None unless `input` is a source's partition that is merged with others.
    fn lead(&mut self, input: usize, merged: &[&OrderedStepInputs]) -> Option<LeadLimiter> {
        let own = &self.task.inputs[input].key;
        let anabranch_types::Input::Topic(_) = own else { return None };
        let mut peers = BTreeSet::new();
        for upstream in merged {
            let is_remote = upstream.remote[0].contains(own);
            if !is_remote && !upstream.local.contains(own) {
                continue;
            }
            for source in &upstream.remote[0] {
                peers.extend(self.partitions(source, false));
            }
            for source in upstream.local.iter().filter(|local| matches!(local, anabranch_types::Input::Topic(_))) {
                peers.extend(self.partitions(source, !is_remote));
            }
        }
        let partition = self.task.inputs[input].partition();
        peers.retain(|at| self.watched[*at].partition != *partition);
        (!peers.is_empty()).then(|| LeadLimiter::new(input, self.task.plan.rank_of(own), peers.into_iter().collect()))
    }

    /// Watches the merged topics of a rebuild, if the task reads one of them or `has_queues`.
    fn merged_partitions(&mut self, has_queues: bool) -> MergedPartitions {
        let (task, mut merged) = (self.task, MergedPartitions::default());
        let topics = Vec::from_iter(task.merged_topics().cloned().map(anabranch_types::Input::Topic));
        for (at, input) in task.inputs.iter().enumerate().filter(|(_, input)| topics.contains(&input.key)) {
            merged.inputs.extend(self.partitions(&input.key, true).into_iter().map(|watched| (at, watched)));
        }
        if has_queues || !merged.inputs.is_empty() {
            let read =
                topics.iter().filter(|input| input.topic().is_some_and(|it| task.sizing.topics.contains_key(it)));
            merged.partitions = read.flat_map(|topic| self.partitions(topic, false)).collect();
        }
        merged
    }

    /// Watches the partitions of `input`, or only the task's own, and gives their positions.
    fn partitions(&mut self, input: &anabranch_types::Input, only_own: bool) -> Vec<usize> {
        let Task { plan, sizing, internal, .. } = self.task;
        let (topic, count, rank) = match input {
            anabranch_types::Input::Topic(topic) => {
                (topic.clone(), sizing.topics.get(topic).copied().unwrap_or(0), Some(plan.rank_of(input)))
            }
            anabranch_types::Input::Repartition(id) => {
                let count = plan.layout().reader_of(id).map_or(0, |stage| sizing.tasks_of(stage));
                (internal.repartition(id), count, None)
            }
            // A generator makes each record when it is due, and so never has unread ones.
            anabranch_types::Input::Generator { .. } => return Vec::new(),
        };
        let own = self.task.id().partition;
        let mut positions = Vec::new();
        for index in (0..count).filter(|index| !only_own || *index == own) {
            positions.push(*self.positions.entry(Partition::new(&topic, index)).or_insert_with_key(|partition| {
                self.watched.push(WatchedPartition { partition: partition.clone(), rank });
                self.watched.len() - 1
            }));
        }
        positions
    }
}
