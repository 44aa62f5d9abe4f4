//! The shape of a rebuild's publisher, and what tasks commit of their work on rows.
//!
//! The **publisher** writes the difference between an output and the new version's rows (B6). It has one stage for each
//! such output, and one for the dead-letter topic. A stage reads the output and the output's **staging topic**, to
//! which both versions write. A staging topic is a repartition topic of the publisher's layout, and so is created,
//! trimmed and deleted like any other.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::{Duty, Input, Layout, Name, Progress, RebuildDuty, RebuildScope, Sizing, StageLayout, StateSignature};
use super::{Topic, digest_of};

/// How far a task has scanned its stored rows for its duty in a rebuild.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowScan {
    pub build: Name,
    pub duty: Duty,
    /// The step and the stored key to go on from. None once every row has been visited.
    pub next: Option<(Name, Vec<u8>)>,
    /// Every row has been visited, and the task holds back nothing that they caused.
    pub is_complete: bool,
    /// For the publisher: what it has done so far.
    pub counts: PublishCounts,
}

/// What publishing the difference has done. Rows that the new version changed meanwhile are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PublishCounts {
    /// Rows that were new or had changed.
    pub written: u64,
    /// Rows that the old version wrote and the new one does not have.
    pub deleted: u64,
    /// B7: rows that the new version does not have, and that stay because the old one is not known to have written them.
    pub left: u64,
    /// B5: dead letters that the old version had not written.
    pub failures: u64,
}

impl AddAssign for PublishCounts {
    fn add_assign(&mut self, other: Self) {
        self.written += other.written;
        self.deleted += other.deleted;
        self.left += other.left;
        self.failures += other.failures;
    }
}

impl Progress {
    /// Whether the task has finished the scan that `duty` asks of it for `build`: that of its rows under `Claim`,
    /// `Candidate` and `Rederive`, and that of the difference under `Publish`. Only a task's first input says so.
    pub fn has_scanned(&self, build: &Name, duty: Duty) -> bool {
        self.scan.as_ref().is_some_and(|scan| scan.build == *build && scan.duty == duty && scan.is_complete)
    }

    /// What a task of the publisher has done. The sum over all its inputs is the task's total.
    pub fn published(&self) -> PublishCounts {
        self.scan.as_ref().map(|scan| scan.counts).unwrap_or_default()
    }
}

/// The id of the publisher's stage for `output`, which also names that stage's state and its staging topic.
pub fn publisher_id(output: &Topic) -> Name {
    Name::new(format!("publish.{:016x}", digest_of(output)))
}

impl RebuildScope {
    /// The topics that the publisher writes.
    pub fn published(&self) -> impl Iterator<Item = &Topic> {
        self.outputs.iter().chain(self.dead_letters.iter().filter(|topic| !self.outputs.contains(*topic)))
    }

    /// The publisher's layout. Its storage must be that of [`RebuildDuty::staging`].
    pub fn publisher_layout(&self, topology: &Name) -> Layout {
        let stage = |output: &Topic| {
            let id = publisher_id(output);
            let signature = StateSignature {
                kind: "publisher".into(),
                keyed_by: "key".into(),
                partitioned_by: format!("topic {output}"),
                window: String::new(),
            };
            let inputs = [Input::Topic(output.clone()), Input::Repartition(id.clone())].into();
            (id.clone(), StageLayout { inputs, state: [(id, signature)].into(), ..StageLayout::default() })
        };
        Layout { topology: topology.clone(), stages: self.published().map(stage).collect(), logic: None }
    }

    /// The publisher's sizing, which must not change during the rebuild: one task for each partition of each output.
    ///
    /// An output that does not exist yet has nothing to compare with. No partition of it is read, and its stage is as
    /// wide as the widest of the `new` version.
    pub fn publisher_sizing(&self, new: &Sizing, partitions_of: impl Fn(&Topic) -> Option<u32>) -> Sizing {
        let (mut sizing, widest) = (Sizing::default(), new.tasks.values().copied().max().unwrap_or(1));
        for output in self.published() {
            let partitions = partitions_of(output);
            sizing.topics.insert(output.clone(), partitions.unwrap_or(0));
            sizing.tasks.insert(publisher_id(output), partitions.unwrap_or(widest));
        }
        sizing
    }
}

impl RebuildDuty {
    /// Whether a task with this duty needs `topic`, which its layout reads, to exist. The publisher does not need a new
    /// output until it writes, and by then the new version has created it.
    pub fn needs_input(&self, topic: &Topic) -> bool {
        self.duty != Duty::Compare || self.publisher.topics.get(topic) != Some(&0)
    }
}
