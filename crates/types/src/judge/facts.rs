//! What the log and the catalog know of a topology's past, and that no definition can tell.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Millis, Name, StateSignature, StepLogic, Topic};

/// What stands in the way of reading a topology's input again. The default says that nothing does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReplayFacts {
    /// B3: the topics that have lost records which the topology read, each with what is lost in words for the user.
    pub gone: BTreeMap<Topic, String>,
    /// B3: the compacted topics from which the topology has read.
    pub compacted: BTreeSet<Topic>,
    /// B3: the windowed steps whose open windows all begin after the records that are `gone`, each with the event time
    /// from which its input is whole.
    pub whole_from: BTreeMap<Name, Millis>,
    /// B2: the steps whose state a replay of the running definition would not give.
    pub mixed: BTreeMap<Name, Mixture>,
    /// The steps that an earlier edit removed, and whose state was kept.
    pub retained: BTreeMap<Name, RetainedFacts>,
}

/// Why a step's state is not what a replay of its definition would give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mixture {
    Edited,
    AddedLater,
    Reset,
    Idleness,
    EarlierRelease,
}

/// The state of a removed step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RetainedFacts {
    pub signature: StateSignature,
    pub tasks: u32,
    /// `None` if it was not recorded.
    pub logic: Option<StepLogic>,
    /// Identifies the offsets at which it was removed. `None` if they were not recorded.
    pub offsets: Option<u64>,
    /// What the input has lost since those offsets, in words for the user.
    pub gone: Option<String>,
}

impl fmt::Display for Mixture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Edited => "an earlier edit left the old logic in its past",
            Self::AddedLater => "it began after some of its input had been read",
            Self::Reset => "a `reset --to` left out some of its input",
            Self::Idleness => "idleness has made records late for it, or fired its timers",
            Self::EarlierRelease => "an earlier release computed its state, and did not record how",
        })
    }
}
