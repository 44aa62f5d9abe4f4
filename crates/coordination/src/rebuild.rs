//! What the catalog records of a rebuild, and of the topics and progress that builds leave behind.
//!
//! A rebuild runs up to three sets of tasks beside the topology's own. Each set has a **nested entry**: a
//! [`TopologyEntry`] with the topology's name, and with an index, a target and progress of its own. So the assignor,
//! the refiner and the reconciler treat these tasks as any others. `leader/rebuild.rs` moves a rebuild through its
//! phases.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{TopologyEntry, TopologyIndex};
use anabranch_types::{Description, Duty, LayoutId, Name, PublishCounts, RebuildDuty, RebuildScope, Sizing};

/// A rebuild that is under way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rebuild {
    /// The name of the new build, such as `revenue@2`. No other rebuild of the topology has the same.
    pub build: Name,
    /// The new layout. From the switch on, it is also the topology's.
    pub layout: LayoutId,
    pub sizing: Arc<Sizing>,
    /// The new version's [`Description::lineage`]. The candidate runs with no definition that has another.
    pub lineage: u64,
    pub scope: Arc<RebuildScope>,
    /// The description of the version that ran when the rebuild began.
    pub old: Option<Arc<Description>>,
    /// The old steps that the new layout lacks, and whose state is retained at the switch.
    pub retained: BTreeSet<Name>,
    pub phase: Phase,
    /// Why the rebuild does not go on, in words for the user.
    pub held_up: Option<String>,
    /// The build is complete, but a copy of a candidate task has yet to catch up. Its member rejoins when it has.
    pub awaits_copies: bool,
    /// B8: the old version cannot run, because no instance has had its definition for the park timeout, or because its
    /// own rebuild is unfinished. The switch is at its last commit, and waits for no claim, drain or witness.
    pub is_old_lost: bool,
    /// Until the switch, if the scope has steps to rebuild.
    pub candidate: Option<Arc<TopologyEntry>>,
    /// Until the switch, if the scope has steps to witness.
    pub witness: Option<Arc<TopologyEntry>>,
    /// If the scope has something to publish. The leader adds it once it has counted the outputs' partitions, and until
    /// then no task has a duty.
    pub publisher: Option<Arc<TopologyEntry>>,
}

/// How far a rebuild has come.
///
/// ```text
/// Building ──> Switching ──> Closing ──(the switch)──> Rederiving ──> Publishing ──> Retiring
///     ^            │ ^          │
///     └── held up ─┘ └─ moved ──┘
/// ```
///
/// A phase after the switch is left out if the scope gives it nothing to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// B4: the old version runs, and the candidate catches up with it.
    Building,
    /// B5: the old version reads no more input, so that the candidate can reach exactly its offsets.
    Switching,
    /// The tasks of both versions are revoked. Once they are released, their offsets cannot move any more.
    Closing,
    /// The new version reads no input yet, and sends its stored rows through the steps that have changed.
    Rederiving,
    /// B6: the new version runs, and the publisher writes the difference.
    Publishing,
    /// The new version's tasks are revoked while the publisher writes the last of what they staged.
    Retiring,
}

/// What sets a nested entry apart from a topology's own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Nested {
    pub part: Part,
    /// The name under which its progress is stored.
    pub progress_name: Name,
    /// The stages that have no tasks. The sizing still counts them, as it gives the topics' partitions too.
    pub unused_stages: BTreeSet<Name>,
}

/// The sets of tasks that run beside a topology's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// The new layout, which computes the new state.
    Candidate,
    /// B7: the old layout, replayed to show which rows it wrote.
    Witness,
    /// Its entry names the new layout, whose plan makes the publisher's. Its own is
    /// [`RebuildScope::publisher_layout`].
    Publisher,
}

/// How the last rebuild ended, for status.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FinishedRebuild {
    pub build: Name,
    pub counts: PublishCounts,
}

/// B9: the publisher of a rebuild that was given up after its switch. Its state and staging topics have the claims of the
/// version that wrote the outputs, which can no longer run. So the next rebuild's publisher goes on from them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeptPublisher {
    /// The build under which it is stored.
    pub build: Name,
    /// Of every stage that it has had.
    pub sizing: Sizing,
}

/// Where a removed step stopped, so that it can catch up if it returns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RetainedAt {
    /// The last layout that had the step. The catalog keeps its description until the topology is purged.
    pub layout: LayoutId,
    /// The build under whose name the offsets are kept. Steps that were removed together share it.
    pub build: Name,
}

/// B9: internal topics and progress that no task will use again. Their names are never given out again, so they can be
/// deleted while the topology runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Garbage {
    /// Each as the build that owns it, and the step.
    pub changelogs: BTreeSet<(Name, Name)>,
    /// Each as the build that owns it, and its id.
    pub repartitions: BTreeSet<(Name, Name)>,
    /// The names whose progress is deleted.
    pub progress: BTreeSet<Name>,
    /// The nested entries that have ended, and whose tasks members still hold. Such a task could create a topic again
    /// or commit progress, so nothing is deleted until it is released.
    pub held_by: BTreeSet<TopologyIndex>,
}

impl Rebuild {
    /// The nested entries.
    pub fn entries(&self) -> impl Iterator<Item = &Arc<TopologyEntry>> {
        [&self.candidate, &self.witness, &self.publisher].into_iter().flatten()
    }

    pub(crate) fn entries_mut(&mut self) -> impl Iterator<Item = &mut TopologyEntry> {
        [&mut self.candidate, &mut self.witness, &mut self.publisher].into_iter().flatten().map(Arc::make_mut)
    }

    /// Whether the topology's own tasks run the new layout.
    pub fn has_switched(&self) -> bool {
        self.phase > Phase::Closing
    }

    /// Whether the leader has yet to add the publisher, without which nobody knows the staging topics' partitions.
    pub fn lacks_publisher(&self) -> bool {
        self.scope.needs_publisher() && self.publisher.is_none()
    }

    /// What the tasks of `part` do in this phase, or the topology's own tasks if there is no part.
    pub fn duty_of(&self, part: Option<Part>) -> RebuildDuty {
        let duty = match (part, self.phase) {
            (Some(Part::Candidate), _) => Duty::Candidate,
            (Some(Part::Witness), _) => Duty::Witness,
            (Some(Part::Publisher), Phase::Publishing | Phase::Retiring) => Duty::Publish,
            (Some(Part::Publisher), _) => Duty::Compare,
            (None, Phase::Building | Phase::Switching | Phase::Closing) => Duty::Claim,
            (None, Phase::Rederiving) => Duty::Rederive,
            (None, Phase::Publishing | Phase::Retiring) => Duty::Stage,
        };
        RebuildDuty {
            duty,
            build: self.build.clone(),
            staging: self.publisher.as_ref().map_or_else(|| self.build.clone(), |it| it.storage().base.clone()),
            scope: self.scope.clone(),
            publisher: self.publisher.as_ref().map(|publisher| publisher.sizing.clone()).unwrap_or_default(),
            old: self.old.clone(),
            is_switching: match self.phase {
                Phase::Switching | Phase::Closing => duty != Duty::Compare,
                Phase::Retiring => true,
                Phase::Building | Phase::Rederiving | Phase::Publishing => false,
            },
        }
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Building => "building",
            Self::Switching => "switching",
            Self::Closing => "closing",
            Self::Rederiving => "rederiving",
            Self::Publishing => "publishing",
            Self::Retiring => "retiring",
        })
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Candidate => "candidate",
            Self::Witness => "witness",
            Self::Publisher => "publisher",
        })
    }
}

impl Garbage {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether there is something to delete, and no task that could still use it.
    pub fn is_due(&self) -> bool {
        self.held_by.is_empty() && !self.is_empty()
    }
}
