//! What instances must agree on to share a topology: enough to assign its tasks without its file.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{LayoutId, Name, TaskId, Topic, digest_of};

/// A topology's stages. Every collection is ordered, so that equal layouts have equal encodings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub topology: Name,
    pub stages: BTreeMap<Name, StageLayout>,
    /// A [digest of the logic](super::Logic::layout_digest) that stored results depend on, so that an edit which needs
    /// a rebuild has another layout. It is `None` at format level 1, and the id is then that of release 0.1.0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logic: Option<u64>,
}

/// The part of a topology between two repartitions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StageLayout {
    pub inputs: BTreeSet<Input>,
    /// The repartition topics that this stage writes, by id.
    pub feeds: BTreeSet<Name>,
    /// The stateful steps, by id. Each has a changelog with one partition per task.
    pub state: BTreeMap<Name, StateSignature>,
}

/// Something that a stage reads. Task N reads partition N of each input that has one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Input {
    Topic(Topic),
    Generator { source: Name, partitions: u32 },
    Repartition(Name),
}

/// What must stay the same for a step's state to outlive an edit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateSignature {
    pub kind: String,
    pub keyed_by: String,
    pub partitioned_by: String,
    pub window: String,
}

/// A layout's partition counts, which the leader fixes and the catalog records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sizing {
    /// Partitions of each topic that the layout reads from outside.
    pub topics: BTreeMap<Topic, u32>,
    /// Tasks of each stage. Its changelogs and the repartition topics it reads have as many partitions.
    pub tasks: BTreeMap<Name, u32>,
}

impl Input {
    /// The topic, if this is one from outside.
    pub fn topic(&self) -> Option<&Topic> {
        if let Self::Topic(topic) = self { Some(topic) } else { None }
    }
}

impl Layout {
    /// The layout's digest. Instances of different releases compare digests, so the fields of a layout and their order
    /// must never change.
    pub fn id(&self) -> LayoutId {
        LayoutId(digest_of(self))
    }

    /// The topics that the layout reads from outside.
    pub fn topics(&self) -> impl Iterator<Item = &Topic> {
        self.stages.values().flat_map(|stage| &stage.inputs).filter_map(Input::topic)
    }

    /// Counts each stage's tasks, or names a topic that `partitions_of` does not know.
    ///
    /// A stage has as many tasks as its widest outside input or, with none, as the widest stage that feeds it.
    pub fn size(&self, partitions_of: impl Fn(&Topic) -> Option<u32>) -> Result<Sizing, Topic> {
        let mut sizing = Sizing::default();
        for topic in self.topics() {
            sizing.topics.insert(topic.clone(), partitions_of(topic).ok_or_else(|| topic.clone())?);
        }
        let mut fed = Vec::new();
        for (name, stage) in &self.stages {
            let widest = stage.inputs.iter().filter_map(|input| match input {
                Input::Topic(topic) => sizing.topics.get(topic).copied(),
                Input::Generator { partitions, .. } => Some(*partitions),
                Input::Repartition(_) => None,
            });
            let widest = widest.max();
            sizing.tasks.insert(name.clone(), widest.unwrap_or(1));
            if widest.is_none() {
                fed.push((name, stage));
            }
        }
        // Each pass carries the counts one stage further, and stages may form a cycle.
        for _ in 0..fed.len() {
            for (name, stage) in &fed {
                let widest = self.feeders_of(stage).map(|feeder| sizing.tasks_of(feeder)).max();
                sizing.tasks.insert((*name).clone(), widest.unwrap_or(1));
            }
        }
        Ok(sizing)
    }

    fn feeders_of<'a>(&'a self, stage: &'a StageLayout) -> impl Iterator<Item = &'a Name> {
        let reads = |id: &Name| stage.inputs.contains(&Input::Repartition(id.clone()));
        self.stages.iter().filter(move |(_, other)| other.feeds.iter().any(reads)).map(|(name, _)| name)
    }
}

impl Sizing {
    /// How many tasks `stage` has.
    pub fn tasks_of(&self, stage: &Name) -> u32 {
        self.tasks.get(stage).copied().unwrap_or(0)
    }

    /// Every task of `topology`, in order.
    pub fn task_ids<'a>(&'a self, topology: &'a Name) -> impl Iterator<Item = TaskId> + 'a {
        self.tasks.iter().flat_map(move |(stage, count)| {
            (0..*count).map(move |partition| TaskId { topology: topology.clone(), stage: stage.clone(), partition })
        })
    }
}
