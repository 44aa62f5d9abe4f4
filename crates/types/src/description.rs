//! What the catalog records of a revision, so that an edit can be checked without the old file.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{LayoutId, Logic, Name, Revision, SwitchFacts};

/// The parts of a definition that its state depends on, beyond the layout.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    pub layout: LayoutId,
    #[serde(default)]
    revision: Option<Revision>,
    #[serde(default)]
    digest_version: u8,
    /// By aggregate, then by field: the calls that accumulate for it, in order.
    #[serde(default)]
    pub accumulators: Accumulators,
    /// `None` if release 0.1.0 wrote the description. That release passes over this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logic: Option<Logic>,
    /// `None` if release 0.1.0 wrote the description.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switch: Option<SwitchFacts>,
}

pub type Accumulators = BTreeMap<Name, BTreeMap<String, Vec<AccumulatorCall>>>;

/// One call of an aggregate function.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccumulatorCall {
    pub function: String,
    /// In their canonical form, or a digest of that if it is long or holds a variable.
    pub arguments: String,
}

impl Description {
    /// Goes into every revision. Raise it when the same definition would get another digest. A new option with a
    /// default does not cause that.
    pub const DIGEST_VERSION: u8 = 2;

    pub fn new(layout: LayoutId, revision: Revision, accumulators: Accumulators) -> Self {
        Self {
            layout,
            revision: Some(revision),
            digest_version: Self::DIGEST_VERSION,
            accumulators,
            logic: None,
            switch: None,
        }
    }

    pub fn with_logic(self, logic: Logic) -> Self {
        Self { logic: Some(logic), ..self }
    }

    /// One digest of all that could change a stored result.
    pub fn lineage(&self) -> u64 {
        self.logic.as_ref().map_or(0, Logic::lineage)
    }

    /// B11: the topology whose state and progress this one takes over.
    pub fn renamed_from(&self) -> Option<&Name> {
        self.logic.as_ref()?.renamed_from.as_ref()
    }

    /// E5: whether this description is known to be of `revision`. A recorded revision that is missing, or that another
    /// digest version made, cannot be compared and gives false.
    pub fn is_of(&self, revision: Revision) -> bool {
        self.digest_version == Self::DIGEST_VERSION && self.revision == Some(revision)
    }

    /// Whether this recorded description may be of the same definition as `current`. If the recorded revision cannot be
    /// compared, as after an upgrade, that is decided by the layout and the accumulators (E5).
    pub fn may_be_of(&self, current: &Self) -> bool {
        if self.digest_version == current.digest_version && self.revision.is_some() {
            return self.revision == current.revision;
        }
        self.layout == current.layout && self.accumulators == current.accumulators
    }
}
