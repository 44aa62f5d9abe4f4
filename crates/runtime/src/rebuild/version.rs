//! One set of tasks in a rebuild, with all that it has committed.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::RuntimeContext;
use crate::progress::{ProgressMap, first_read_key};
use anabranch_coordination::TopologyEntry;
use anabranch_engine::task::VersionProgress;
use anabranch_log::{LogError, Recovery, Result};
use anabranch_types::{CatchUp, Description, StepInput, Topic};
use anabranch_types::{Input, InternalTopics, Layout, Millis, Name, Offset, Partition, Sizing, TaskId, TopologyTopics};

/// The topology's own tasks, or its candidate, witness or publisher.
pub struct Version {
    /// The name of its progress.
    pub name: Name,
    pub layout: Arc<Layout>,
    /// A stage that the rebuild does not need has no tasks here.
    pub sizing: Sizing,
    pub topics: TopologyTopics,
    /// In the inputs of its tasks.
    pub progress: ProgressMap,
    /// The rest of what is stored under its name: where it first read each source, and the inputs of earlier layouts.
    other_progress: ProgressMap,
}

impl Version {
    pub async fn read(context: &RuntimeContext, entry: &TopologyEntry) -> Result<Self> {
        let (name, layout) = (entry.progress_name().clone(), context.catalog(|catalog| catalog.layout_of(entry)));
        let layout = layout.ok_or_else(|| LogError::new(Recovery::Retry, format!("the layout of {name} is gone")))?;
        let tasks = layout.stages.keys().map(|stage| (stage.clone(), entry.tasks_of(stage))).collect();
        let sizing = Sizing { tasks, topics: entry.sizing.topics.clone() };
        let topics = context.config.topics_in(&entry.storage());
        let mut other_progress = context.progress.all_of(&name).await?;
        let inputs = VersionProgress::inputs_of(&layout, &sizing, &topics);
        let progress = inputs.iter().filter_map(|input| other_progress.remove_entry(input)).collect();
        let mut version = Self { name, layout, sizing, topics, progress, other_progress };
        if entry.rebuild.as_ref().is_some_and(|rebuild| rebuild.is_old_lost) {
            // B8: nothing can run the old version, so neither the switch nor the candidate may wait for it to read on.
            version.progress.values_mut().for_each(|progress| progress.catch_up = Some(CatchUp::To(Millis::MAX)));
        }
        Ok(version)
    }

    pub async fn read_any(context: &RuntimeContext, entry: Option<&TopologyEntry>) -> Result<Option<Self>> {
        match entry {
            Some(entry) => Self::read(context, entry).await.map(Some),
            None => Ok(None),
        }
    }

    pub fn as_progress(&self) -> VersionProgress<'_> {
        VersionProgress { layout: &self.layout, sizing: &self.sizing, topics: &self.topics, progress: &self.progress }
    }

    /// Each task, under the name of the progress, with the partitions in which it may have progress.
    pub fn tasks(&self) -> impl Iterator<Item = (TaskId, Vec<Partition>)> {
        self.sizing.task_ids(&self.name).map(|task| {
            let topic = |input: &Input| match input {
                Input::Topic(topic) => topic.clone(),
                Input::Generator { source, .. } => InternalTopics::generator(source),
                Input::Repartition(id) => self.topics.repartition(id),
            };
            let inputs = self.layout.stages[&task.stage].inputs.iter();
            let inputs = inputs.map(|input| Partition::new(&topic(input), task.partition)).collect();
            (task, inputs)
        })
    }

    /// The offset at which it began to read `input`.
    pub fn first_offset(&self, input: &Partition) -> Offset {
        self.other_progress.get(&first_read_key(input)).map_or(Offset(0), |first| first.next)
    }

    /// The partitions that its tasks read of topics from outside.
    pub fn sources(&self) -> BTreeSet<Partition> {
        let inputs = VersionProgress::inputs_of(&self.layout, &self.sizing, &self.topics);
        inputs.into_iter().filter(|input| self.sizing.topics.contains_key(&input.topic)).collect()
    }

    /// The source and repartition topics that it must read in order to compute `steps`.
    pub fn topics_before(&self, steps: &BTreeSet<Name>, description: &Description) -> BTreeSet<Topic> {
        let mut topics = BTreeSet::new();
        let all_steps = description.logic.iter().flat_map(|logic| &logic.steps);
        for (id, step) in all_steps.filter(|(id, _)| steps.contains(*id)) {
            topics.extend(step.topics.iter().cloned());
            // The events that only look a table up count as leading to it too, and are not needed to compute it.
            if step.input != StepInput::Table {
                let repartitions = description.switch.iter().flat_map(|facts| &facts.repartitions);
                let leading_here = repartitions.filter(|(_, after)| after.steps.contains(id));
                topics.extend(leading_here.map(|(repartition, _)| self.topics.repartition(repartition)));
            }
        }
        topics
    }

    /// The partitions that its tasks read of repartition topics. The publisher's are the staging topics.
    pub fn repartitions(&self) -> Vec<Partition> {
        let mut partitions = Vec::new();
        for (name, stage) in &self.layout.stages {
            for topic in stage.repartitions().map(|id| self.topics.repartition(id)) {
                partitions.extend((0..self.sizing.tasks_of(name)).map(|index| Partition::new(&topic, index)));
            }
        }
        partitions
    }
}
