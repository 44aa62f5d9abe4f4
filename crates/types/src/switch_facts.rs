//! What a rebuild must know of the version that it replaces, so that no result is lost or sent twice at the switch (B5).

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Millis, Name, Topic};

/// The part of a [`Description`](super::Description) that says when a version's results come, and where they go.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SwitchFacts {
    /// The steps that follow a watermark.
    pub timed: BTreeMap<Name, StepTiming>,
    /// By the id of a repartition topic: what its records lead to.
    pub repartitions: BTreeMap<Name, Downstream>,
    /// The steps that can cause an event in an output.
    pub before_events: BTreeSet<Name>,
    /// The topics whose records can.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub topics_before_events: BTreeSet<Topic>,
    /// The steps whose results reach an output of events with no aggregate on the way.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub event_routes: BTreeMap<Name, EventRoute>,
    /// The names of the flows, which dead letters carry.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub flows: BTreeSet<Name>,
}

/// What lies between a step and any of its outputs of events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventRoute {
    pub passes_repartition: bool,
    /// A stateful step other than a lookup.
    pub passes_state: bool,
}

/// How one step follows its watermark.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepTiming {
    /// A digest of the step's key and partitioning. Steps with the same digest keep each key in the same partition.
    pub placement: u64,
    pub closing: Closing,
}

/// What a step's watermark makes due.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Closing {
    Windows {
        shape: WindowShape,
        grace: Millis,
        is_final: bool,
    },
    /// Both arrays have the left side first. `reach` is how much later than an event its match may be.
    Join {
        reach: [Millis; 2],
        grace: Millis,
        emits_unmatched: [bool; 2],
    },
    /// The `timeout` of a `fold` that has `on_timeout`.
    Timeout(Millis),
    /// A lookup at event time, whose events wait for the table's watermark.
    Lookup,
    /// A `ttl`, the expiry of a `dedupe`, or the timers of a processor.
    Other,
}

impl Closing {
    /// Whether the step has results that only its watermark causes, and that it gives once.
    pub fn has_final_results(&self) -> bool {
        match self {
            Self::Windows { is_final, .. } => *is_final,
            Self::Join { emits_unmatched, .. } => emits_unmatched.contains(&true),
            Self::Timeout(_) => true,
            Self::Lookup | Self::Other => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WindowShape {
    Fixed { size: Millis, every: Millis, zone: Option<String> },
    Session { gap: Millis },
    Sliding { size: Millis },
}

/// What comes after a point of a topology.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Downstream {
    pub steps: BTreeSet<Name>,
    /// Whether any output of events does.
    pub has_events: bool,
}
