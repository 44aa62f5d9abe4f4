//! The names under which a topology's state and repartition topics are stored.
//!
//! A rebuild computes new state beside the running state, so the two need different names. Each **build** of a topology
//! has a name of its own: the topology's name for the first, and `NAME@2` and so on for later ones. A step's changelog,
//! repartition topic and local state stay under the name of the build that computed them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Name;

/// Which build owns each step's state and each repartition topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Storage {
    /// The owner of everything that `rebuilt` does not list.
    pub base: Name,
    /// By the id of a step or of a repartition topic.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rebuilt: BTreeMap<Name, Name>,
}

impl Storage {
    /// Everything under the name of one build.
    pub fn of(build: &Name) -> Self {
        Self { base: build.clone(), rebuilt: BTreeMap::new() }
    }

    /// The build under whose name the step or repartition topic `id` is stored.
    pub fn owner(&self, id: &Name) -> &Name {
        self.rebuilt.get(id).unwrap_or(&self.base)
    }

    /// The highest number among the builds that own anything.
    pub fn latest_build(&self) -> u32 {
        self.rebuilt.values().fold(self.base.split_build().1, |latest, build| latest.max(build.split_build().1))
    }
}

impl Name {
    /// The name of this topology's build `number`. No topology can have such a name.
    pub fn of_build(&self, number: u32) -> Self {
        if number <= 1 { self.clone() } else { Self::new(format!("{self}@{number}")) }
    }

    /// The topology and the number in the name of a build.
    pub fn split_build(&self) -> (&str, u32) {
        let parts = self.as_str().split_once('@').and_then(|(name, number)| Some((name, number.parse().ok()?)));
        parts.unwrap_or((self.as_str(), 1))
    }
}
