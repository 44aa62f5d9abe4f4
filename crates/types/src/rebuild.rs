//! What a rebuild computes, and the part that each task plays in it.
//!
//! The leader stores these types in the catalog as JSON, and tasks act on them. `docs/rules.md` has the B rules.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Description, Millis, Name, Sizing, Topic};

/// The state and the outputs that an edit makes anew.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RebuildScope {
    /// The steps of the new layout that the candidate computes from the input. They keep that state at the switch.
    pub rebuilt: BTreeSet<Name>,
    /// B10: the steps that keep the running state, and that the candidate replays only to feed `rebuilt` steps.
    pub scratch: BTreeSet<Name>,
    /// The tables and aggregates that keep their state, and send all their rows again after the switch.
    pub rescanned: BTreeSet<Name>,
    /// The steps on rows that are made anew from the rows of the `rescanned` steps.
    pub rederived: BTreeSet<Name>,
    /// B6: the outputs of rows that get the difference.
    pub outputs: BTreeSet<Topic>,
    /// B5: the topic that gets the candidate's new failures at the switch.
    pub dead_letters: Option<Topic>,
    /// B7: the windowed steps of the old layout that the witness replays, since closed windows are not stored.
    pub witnessed: BTreeSet<Name>,
    /// B3: the windowed steps that have lost some input. Only their windows whose input is whole are computed again.
    /// Each has the event time from which that is so: no lost record has that time or a later one.
    pub partial: BTreeMap<Name, Millis>,
    /// The `rebuilt` steps that an earlier edit removed, and that go on from the state and offsets which were kept.
    pub resumed: BTreeSet<Name>,
    /// For a `rebuilt` or `rederived` step with a new id: the old step whose place it takes.
    pub replaces: BTreeMap<Name, Name>,
    /// E7: the other old steps that must first process every record on its way to them, since they are removed or move.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub drained: BTreeSet<Name>,
    /// B1: the topics that lead to a queue which the switch empties. Their partitions first catch up with each other in
    /// event time, so that the queue gives up no record before an earlier one.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub merged_topics: BTreeSet<Topic>,
    /// The candidate reads what is left of the input, although some of it is gone.
    pub is_forced: bool,
}

impl RebuildScope {
    /// Whether any input is read again.
    pub fn needs_candidate(&self) -> bool {
        !self.rebuilt.is_empty()
    }

    /// Whether the old version's `step` is computed again, for good or as scratch state.
    pub fn affects(&self, step: &Name) -> bool {
        [&self.rebuilt, &self.scratch, &self.rederived].iter().any(|steps| steps.contains(step))
            || self.replaces.values().any(|old| old == step)
    }

    pub fn needs_publisher(&self) -> bool {
        !self.outputs.is_empty() || self.dead_letters.is_some()
    }
}

/// A task's part in a rebuild. A task of a topology that is not being rebuilt has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RebuildDuty {
    pub duty: Duty,
    /// The name of the build that is being made.
    pub build: Name,
    /// The build under which the staging topics are stored. That is `build`, unless this rebuild has taken the place of a
    /// failed one and uses its claims (B9).
    pub staging: Name,
    pub scope: Arc<RebuildScope>,
    /// The publisher's sizing, which gives the partition counts of the staging topics.
    pub publisher: Arc<Sizing>,
    /// The description of the version that ran when the rebuild began.
    pub old: Option<Arc<Description>>,
    /// The switch is near. The old version reads no sources and lets no idleness move its watermarks, and every task
    /// commits at once what it would otherwise hold back.
    pub is_switching: bool,
}

/// What a task does differently during a rebuild.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Duty {
    /// The old version. It runs as ever, and also tells the publisher which rows it has written.
    Claim,
    /// The new version before the switch. It follows the old one through the input, sends no events, and writes its
    /// rows and dead letters to the staging topics.
    Candidate,
    /// The old version once more. It replays the input, only to tell the publisher which rows it wrote.
    Witness,
    /// The new version just after the switch. It reads no sources, and sends the rows of the `rescanned` steps again.
    Rederive,
    /// The new version while the difference is published. It writes its rows to the staging topics.
    Stage,
    /// The publisher before its turn. It reads the outputs and the staging topics, and writes nothing to the outputs.
    Compare,
    /// The publisher. It writes the difference, and passes on the rows that the new version stages meanwhile.
    Publish,
}
