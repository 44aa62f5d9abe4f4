//! Which parts of a record's value are read.

use std::collections::BTreeSet;

use smol_str::SmolStr;

/// Some top-level fields of a value, or all of it. The default is nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Projection {
    whole: bool,
    fields: BTreeSet<SmolStr>,
}

impl Projection {
    /// All of the value.
    pub fn whole() -> Self {
        Self { whole: true, fields: BTreeSet::new() }
    }

    /// Adds one field.
    pub fn add(&mut self, field: &str) {
        self.fields.insert(field.into());
    }

    /// Adds all that `other` reads.
    pub fn merge(&mut self, other: &Self) {
        self.whole |= other.whole;
        self.fields.extend(other.fields.iter().cloned());
    }

    /// Whether all of the value is read.
    pub fn is_whole(&self) -> bool {
        self.whole
    }

    /// The fields that are read by name.
    pub fn fields(&self) -> impl Iterator<Item = &SmolStr> {
        self.fields.iter()
    }
}
