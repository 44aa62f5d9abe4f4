//! A topology's `vars`, and the values that override them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::wording::{advice, quote};
use super::{Document, Json, Outline};

const ENVIRONMENT_PREFIX: &str = "ANABRANCH_VAR_";

/// Values that override the defaults under `vars`.
///
/// Names match whatever their case, and `-` matches `_`. A topology ignores the names that it does not declare.
/// `TOPOLOGY.NAME` is for one topology, spelt as its `name` is, and wins over a plain `NAME`.
/// Values may be secrets, so neither `Debug` nor any message about a file shows them.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Variables {
    /// The key is the topology, if the override is for only one, and the variable's normalized name.
    overrides: BTreeMap<(Option<String>, String), Override>,
    /// Whether a variable that must be supplied may have no value yet.
    leaves_to_tests: bool,
}

#[derive(Clone)]
struct Override {
    /// The name as it was given.
    name: String,
    text: String,
    is_from_environment: bool,
}

/// An override of a variable that no topology declares. `Display` says so, with the name that was probably meant.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnusedOverride {
    /// Its name as it was given.
    pub name: String,
    /// The override comes from the environment, which all commands share, and is not a likely typo of a declared name.
    pub may_be_for_others: bool,
    cause: String,
}

impl Variables {
    /// Reads every `ANABRANCH_VAR_NAME` of the environment.
    pub fn from_env() -> Self {
        let mut variables = Self::default();
        for (name, text) in std::env::vars_os() {
            if let Some(name) = name.to_str().and_then(|name| name.strip_prefix(ENVIRONMENT_PREFIX)) {
                variables.insert(name, text.to_string_lossy().into_owned(), true);
            }
        }
        variables
    }

    /// Overrides `name`, which is `NAME` or `TOPOLOGY.NAME`. The text is read as the type of the variable's default.
    pub fn set(&mut self, name: impl AsRef<str>, text: impl Into<String>) -> &mut Self {
        self.insert(name.as_ref(), text.into(), false);
        self
    }

    /// Lets a topology compile without the variables that must be supplied, for the sake of
    /// `testing::run_tests`. Each test must then give them in its own `vars`, or it fails.
    pub fn leave_to_tests(&mut self) -> &mut Self {
        self.leaves_to_tests = true;
        self
    }

    /// The overrides that none of `documents` declares, and that would therefore be ignored.
    pub fn unused<'a>(&self, documents: impl IntoIterator<Item = &'a Document>) -> Vec<UnusedOverride> {
        if self.is_empty() {
            return Vec::new();
        }
        self.unused_by(&Vec::from_iter(documents.into_iter().map(|document| Outline::of(document, self))))
    }

    /// Like [`unused`](Self::unused), for files that have been read already.
    #[doc(hidden)]
    pub fn unused_by<'a>(&self, files: impl IntoIterator<Item = &'a Outline> + Clone) -> Vec<UnusedOverride> {
        let mut unused = Vec::new();
        for ((topology, normalized), given) in &self.overrides {
            let name_of = |file: &'a Outline| file.name.as_ref().map(|name| name.as_str());
            let is_meant = |file: &&'a Outline| topology.is_none() || name_of(file) == topology.as_deref();
            let meant: Vec<_> = files.clone().into_iter().filter(is_meant).collect();
            let declared: BTreeSet<_> = meant.iter().flat_map(|file| &file.vars).map(String::as_str).collect();
            if declared.iter().any(|name| normalize(name) == *normalized) {
                continue;
            }
            let variable = given.name.split_once('.').map_or(given.name.as_str(), |(_, variable)| variable);
            let near = advice(variable, declared.iter().copied());
            let cause = match topology {
                None => format!("no topology has that name under `vars`{near}"),
                Some(topology) if meant.is_empty() => {
                    let names = files.clone().into_iter().filter_map(name_of);
                    format!("there is no topology {}{}", quote(topology), advice(topology, names))
                }
                Some(topology) => format!("{} has no {} under `vars`{near}", quote(topology), quote(variable)),
            };
            let is_typo = declared.iter().any(|name| strsim::osa_distance(&normalize(name), normalized) == 1);
            let may_be_for_others = given.is_from_environment && !is_typo;
            unused.push(UnusedOverride { name: given.name.clone(), may_be_for_others, cause });
        }
        unused
    }

    #[doc(hidden)]
    pub fn is_empty(&self) -> bool {
        self.overrides.is_empty()
    }

    pub(super) fn leaves_to_tests(&self) -> bool {
        self.leaves_to_tests
    }

    /// Whether any override is for one topology only.
    pub(super) fn has_topologies(&self) -> bool {
        self.overrides.keys().any(|(topology, _)| topology.is_some())
    }

    /// The overrides that apply to the topology called `name`, all under plain names.
    pub(super) fn of_topology(&self, name: Option<&str>) -> Self {
        // The overrides for all topologies sort first, so the topology's own overrides replace them.
        let applying =
            self.overrides.iter().filter(|((topology, _), _)| topology.is_none() || topology.as_deref() == name);
        let mut own = Self::default();
        own.overrides.extend(applying.map(|((_, normalized), given)| ((None, normalized.clone()), given.clone())));
        own
    }

    pub(super) fn get(&self, name: &str, must_be_supplied: bool) -> Option<&str> {
        let given = self.overrides.get(&(None, normalize(name)))?;
        // Scripts and container files set a variable to nothing when they have no value for it.
        let is_unset = must_be_supplied && given.text.is_empty();
        (!is_unset).then_some(&given.text)
    }

    fn insert(&mut self, name: &str, text: String, is_from_environment: bool) {
        let key = match name.split_once('.') {
            Some((topology, variable)) => (Some(topology.to_owned()), normalize(variable)),
            None => (None, normalize(name)),
        };
        self.overrides.insert(key, Override { name: name.to_owned(), text, is_from_environment });
    }
}

impl PartialEq for Override {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Override {}

impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.overrides.values().map(|given| &given.name)).finish()
    }
}

impl fmt::Display for UnusedOverride {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "nothing uses the override {}: {}", quote(&self.name), self.cause)
    }
}

/// The spelling under which the names of variables are compared.
pub(super) fn normalize(name: &str) -> String {
    name.to_ascii_uppercase().replace('-', "_")
}

/// The value of one variable.
#[derive(Clone, Serialize)]
pub struct Variable {
    pub value: Json,
    /// The value came from outside the file, and must not be shown.
    #[serde(skip)]
    pub overridden: bool,
}

impl fmt::Debug for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.overridden { "(overridden)" } else { self.value.as_str() })
    }
}
